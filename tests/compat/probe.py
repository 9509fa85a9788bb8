"""Prepares topics and looks at what a cluster holds, with requests of its own."""

import itertools
from collections.abc import Callable, Sequence
from io import BytesIO

from . import wire
from .checks import eventually, expect
from .cluster import Cluster
from .records import Batch, Record, by_outcome, encode_batch, split_batches
from .wire import Api, Message, one, only

EARLIEST, LATEST = -2, -1
# The kinds of coordinator.
GROUP, TRANSACTION = 0, 1


def first_success(what: str, ask: Callable[[], Message]) -> Message:
    answers = []

    def error() -> int:
        answers.append(ask())
        return wire.error(answers[-1])

    eventually(f"the error from {what}", error, 0)
    return answers[-1]


class Probe:
    def __init__(self, cluster: Cluster) -> None:
        self.cluster = cluster
        self.serial = itertools.count()

    def name(self, prefix: str) -> str:
        return f"{prefix}-{next(self.serial)}"

    def call(self, broker: int | None, api: Api, request: Message) -> Message:
        """With None, any running broker is asked."""
        return wire.call(self.cluster.ports[min(self.cluster.processes) if broker is None else broker], api, request)

    def insist(self, broker: int, api: Api, request: Message) -> Message:
        """For requests that are safe to repeat: it asks until the broker answers without an error."""
        return first_success(f"request {api.key}", lambda: self.call(broker, api, request))

    def partitions(self, topic: str, broker: int | None = None) -> list[Message]:
        found = self.call(broker, wire.METADATA, {"topics": [topic]})["topics"][0]["partitions"]
        return sorted(found, key=lambda partition: partition["index"])

    def create(self, prefix: str, replicas: Sequence[Sequence[int]] | int = 1, **settings: object) -> str:
        """A new topic with these replicas, or this many partitions. An underscore in a setting stands for a dot."""
        topic = self.name(prefix)
        new: Message = {"name": topic}
        new["settings"] = [{"name": name.replace("_", "."), "value": str(value)} for name, value in settings.items()]
        if isinstance(replicas, int):
            count = new["partitions"] = replicas
        else:
            count = len(replicas)
            new["assignments"] = [{"index": index, "brokers": brokers} for index, brokers in enumerate(replicas)]
        (answer,) = self.call(None, wire.CREATE_TOPICS, {"topics": [new]})["topics"]
        expect(f"creating {topic} ({answer['message']})", answer["code"], 0)
        self.await_topic(topic, count)
        return topic

    def await_topic(self, topic: str, count: int) -> None:
        def known() -> set[int]:
            return {len(self.partitions(topic, broker)) for broker in self.cluster.processes}

        eventually(f"the partitions of {topic} on each broker", known, {count})
        self.ends(topic)

    def ask_leader(self, api: Api, topic: str, index: int, isolation: int = 0, **fields: object) -> Message:
        def ask() -> Message:
            if (leader := self.partitions(topic)[index]["leader"]) not in self.cluster.processes:
                return {"code": "no leader"}
            return only(self.call(leader, api, one(topic, index=index, **fields) | {"isolation": isolation}))

        return first_success(f"the leader of {topic}-{index}", ask)

    def offset(self, topic: str, index: int = 0, time: int = LATEST) -> int:
        return int(self.ask_leader(wire.LIST_OFFSETS, topic, index, time=time)["offset"])

    def stable_offset(self, topic: str, index: int = 0) -> int:
        return int(self.ask_leader(wire.LIST_OFFSETS, topic, index, isolation=1)["offset"])

    def ends(self, topic: str) -> list[int]:
        return [self.offset(topic, partition["index"]) for partition in self.partitions(topic)]

    def append(self, topic: str, records: Sequence[Record], index: int = 0) -> None:
        leader = self.partitions(topic)[index]["leader"]
        response = self.call(leader, wire.PRODUCE, one(topic, index=index, records=encode_batch(records)))
        expect(f"the error from appending to {topic}-{index}", wire.error(response), 0)

    def batches(self, topic: str, index: int = 0) -> list[Batch]:
        found: list[Batch] = []
        offset, end = self.offset(topic, index, EARLIEST), self.offset(topic, index)
        while offset < end:
            more = list(split_batches(self.ask_leader(wire.FETCH, topic, index, offset=offset)["records"]))
            expect(f"a fetch of {topic}-{index} at {offset}, before its end at {end}, has a batch", bool(more), True)
            found += more
            offset = found[-1].offset + found[-1].count
        return found

    def records(self, topic: str, index: int = 0) -> list[Record]:
        return [record for batch in self.batches(topic, index) for record in batch.records()]

    def outcome(self, topic: str, outcome: str) -> list[Record]:
        """The records that are `committed`, `aborted` or `open`, one partition after another."""
        indexes = range(len(self.partitions(topic)))
        return [record for index in indexes for record in by_outcome(self.batches(topic, index))[outcome]]

    def await_in_sync(self) -> None:
        def lacking() -> list[str]:
            topics = self.call(None, wire.METADATA, {"topics": None})["topics"]
            return [t["name"] for t in topics if any(len(p["isr"]) < len(p["replicas"]) for p in t["partitions"])]

        eventually("the topics with replicas out of sync", lacking, [])

    def settings(self, topic: str, broker: int | None = None) -> dict[str, str]:
        (resource,) = self.call(broker, wire.DESCRIBE_CONFIGS, {"resources": [{"name": topic}]})["resources"]
        return {setting["name"]: setting["value"] for setting in resource["settings"]}

    def await_setting(self, topic: str, name: str, value: str) -> None:
        def known() -> set[str | None]:
            return {self.settings(topic, broker).get(name) for broker in self.cluster.processes}

        eventually(f"{name} of {topic} on each broker", known, {value})

    def ask_coordinator(self, key: str, api: Api, request: Message, kind: int = GROUP) -> Message:
        """The answer also names its `broker`."""

        def ask() -> Message:
            found = self.call(None, wire.FIND_COORDINATOR, {"key": key, "kind": kind})
            if found["code"] or found["id"] not in self.cluster.processes:
                return {"code": f"no coordinator: {found}"}
            return self.call(found["id"], api, request) | {"broker": found["id"]}

        return first_success(f"the coordinator of {key}", ask)

    def coordinator(self, group: str) -> int:
        return int(self.ask_coordinator(group, wire.OFFSET_FETCH, {"group": group})["broker"])

    def commit(self, group: str, topic: str, offset: int, index: int = 0, metadata: str = "") -> None:
        request = {"group": group, **one(topic, index=index, offset=offset, metadata=metadata)}
        self.ask_coordinator(group, wire.OFFSET_COMMIT, request)

    def committed(self, group: str, topic: str) -> list[int]:
        """For each partition, with -1 for none."""
        indexes = list(range(len(self.partitions(topic))))
        request = {"group": group, "topics": [{"name": topic, "partitions": indexes}]}
        answers = self.ask_coordinator(group, wire.OFFSET_FETCH, request)["topics"][0]["partitions"]
        return [answer["offset"] for answer in sorted(answers, key=lambda answer: answer["index"])]

    def group(self, group: str) -> Message:
        described: Message = self.ask_coordinator(group, wire.DESCRIBE_GROUPS, {"groups": [group]})["groups"][0]
        return described

    def transaction(self, name: str) -> Message:
        """The answer also names its coordinator, as `broker`."""
        answer = self.ask_coordinator(name, wire.DESCRIBE_TRANSACTIONS, {"transactions": [name]}, TRANSACTION)
        described: Message = answer["transactions"][0] | {"broker": answer["broker"]}
        return described

    def assignments(self, group: str) -> list[list[int]]:
        """Each member's partitions, once the group is stable."""
        described, shape = self.group(group), wire.parse("version:i16 topics:[name:str partitions:[i32]]")
        members = described["members"] if described["state"] == "Stable" else []
        shares = [wire.decode(shape, BytesIO(member["assignment"]))["topics"] for member in members]
        return [[index for topic in share for index in topic["partitions"]] for share in shares]
