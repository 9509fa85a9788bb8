"""A transaction's request in the wrong state gets Kafka's error code, and changes nothing."""

from collections.abc import Callable

from .. import wire
from ..checks import eventually, expect
from ..probe import TRANSACTION, Probe
from ..records import TRANSACTIONAL, Record, encode_batch
from ..wire import Api, Message, one
from .refusals import Row, check


class Producer:
    """Makes the requests of one transactional id, whose coordinator leads its topic."""

    def __init__(self, probe: Probe) -> None:
        self.probe, self.name = probe, probe.name("refusing")
        given = probe.ask_coordinator(self.name, wire.INIT_PRODUCER_ID, {"transaction": self.name}, TRANSACTION)
        self.broker, self.id = given["broker"], given["producer"]
        self.topic = probe.create("refusing", [[self.broker]])

    def request(self, epoch: int, **fields: object) -> Message:
        return {"transaction": self.name, "producer": self.id, "epoch": epoch} | fields

    def add(self, epoch: int, topic: str | None = None, **fields: object) -> tuple[Api, Message]:
        topics = [{"name": topic or self.topic, "partitions": [0]}]
        return wire.ADD_PARTITIONS, self.request(epoch, topics=topics, **fields)

    def write(self, epoch: int, sequence: int, value: str = "refused", api: Api = wire.PRODUCE) -> tuple[Api, Message]:
        header = {"attributes": TRANSACTIONAL, "producer": self.id, "epoch": epoch, "sequence": sequence}
        return api, {"transaction": self.name} | one(self.topic, records=encode_batch([Record(None, value)], **header))

    def end(self, epoch: int, commit: bool, api: Api = wire.END_TRANSACTION, **fields: object) -> tuple[Api, Message]:
        return api, self.request(epoch, commit=commit, **fields)

    def check(self, *rows: Row) -> None:
        check(self.probe, self.broker, *rows)

    def await_state(self, state: str, epoch: int) -> None:
        def seen() -> object:
            described = self.probe.transaction(self.name)
            return described["state"], described["epoch"]

        eventually(f"the state and epoch of {self.name}", seen, (state, epoch))

    def has_written(self, committed: list[str], aborted: list[str]) -> None:
        for outcome, values in [("committed", committed), ("aborted", aborted), ("open", [])]:
            expect(f"the {outcome} records", [r.value for r in self.probe.outcome(self.topic, outcome)], values)


def one_epoch(probe: Probe) -> None:
    p, init = Producer(probe), wire.INIT_PRODUCER_ID
    p.check(
        ("empty id", init, {"transaction": ""}, "INVALID_REQUEST"),
        ("no timeout", init, {"transaction": p.name, "timeout": 0}, "INVALID_TRANSACTION_TIMEOUT"),
        ("long timeout", init, {"transaction": p.name, "timeout": 900_001}, "INVALID_TRANSACTION_TIMEOUT"),
        ("producer without an epoch", init, p.request(-1), "INVALID_REQUEST"),
        ("another's producer", init, p.request(0, producer=p.id + 1), "PRODUCER_FENCED"),
        ("commit of nothing", *p.end(0, True), "INVALID_TXN_STATE"),
        ("abort of nothing", *p.end(0, False), "INVALID_TXN_STATE"),
        ("write before adding", *p.write(0, 0), "INVALID_TXN_STATE"),
        ("adding no topic", *p.add(0, "missing"), "UNKNOWN_TOPIC_OR_PARTITION"),
        ("adding as another producer", *p.add(0, producer=p.id + 1), "INVALID_PRODUCER_ID_MAPPING"),
        ("adding in a later epoch", *p.add(1), "PRODUCER_FENCED"),
    )
    check(probe, (p.broker + 1) % 3, ("other broker", *p.end(0, True), "NOT_COORDINATOR"))
    p.await_state("Empty", 0)
    p.check(
        ("adding", *p.add(0), "NONE"),
        ("write", *p.write(0, 0, "kept"), "NONE"),
        ("gap", *p.write(0, 5), "OUT_OF_ORDER_SEQUENCE_NUMBER"),
        ("end by another producer", *p.end(0, False, producer=p.id + 1), "INVALID_PRODUCER_ID_MAPPING"),
        ("end in a later epoch", *p.end(1, False), "PRODUCER_FENCED"),
        ("commit", *p.end(0, True), "NONE"),
    )
    p.await_state("CompleteCommit", 0)
    p.check(
        ("commit again", *p.end(0, True), "NONE"),
        ("abort after it", *p.end(0, False), "INVALID_TXN_STATE"),
        ("write after it", *p.write(0, 1), "INVALID_TXN_STATE"),
        ("adding again", *p.add(0), "NONE"),
        ("next write", *p.write(0, 1, "dropped"), "NONE"),
    )
    epoch = probe.insist(p.broker, init, {"transaction": p.name})["epoch"]
    p.check(
        ("zombie's write", *p.write(0, 2), "INVALID_PRODUCER_EPOCH"),
        ("zombie's adding", *p.add(0), "PRODUCER_FENCED"),
        ("zombie's offsets", wire.ADD_OFFSETS, p.request(0, group=p.name), "PRODUCER_FENCED"),
        ("zombie's commit", *p.end(0, True), "PRODUCER_FENCED"),
        ("zombie's new start", init, p.request(0), "PRODUCER_FENCED"),
    )
    p.await_state("Empty", epoch)
    p.has_written(committed=["kept"], aborted=["dropped"])


def epoch_each(probe: Probe) -> None:
    p, adding, bumping = Producer(probe), wire.PRODUCE_ADDING, wire.END_AND_BUMP
    p.check(
        ("commit of nothing", *p.end(0, True, bumping), "INVALID_TXN_STATE"),
        ("write in a later epoch", *p.write(3, 0, api=adding), "INVALID_PRODUCER_EPOCH"),
        ("write", *p.write(0, 0, "kept", adding), "NONE"),
        ("commit", *p.end(0, True, bumping), "NONE"),
    )
    p.await_state("CompleteCommit", 1)
    expect("the epoch from a repeated commit", probe.call(p.broker, *p.end(0, True, bumping))["epoch"], 1)
    p.check(
        ("abort after it", *p.end(0, False, bumping), "INVALID_TXN_STATE"),
        ("late write", *p.write(0, 1, api=adding), "INVALID_PRODUCER_EPOCH"),
        ("next commit of nothing", *p.end(1, True, bumping), "INVALID_TXN_STATE"),
        ("next write", *p.write(1, 0, "dropped", adding), "NONE"),
        ("late commit", *p.end(0, True, bumping), "PRODUCER_FENCED"),
        ("abort", *p.end(1, False, bumping), "NONE"),
    )
    p.await_state("CompleteAbort", 2)
    p.check(
        ("commit after it", *p.end(1, True, bumping), "PRODUCER_FENCED"),
        ("abort of nothing", *p.end(2, False, bumping), "NONE"),
    )
    p.await_state("CompleteAbort", 3)
    p.has_written(committed=["kept"], aborted=["dropped"])


def offsets(probe: Probe) -> None:
    p, group = Producer(probe), probe.name("refusing")
    broker, asked = probe.coordinator(group), {"group": group, "topics": [{"name": p.topic, "partitions": [0]}]}

    def commit(offset: int, epoch: int = 0, topic: str = p.topic, **fields: object) -> tuple[Api, Message]:
        return wire.TRANSACTION_COMMIT, p.request(epoch, group=group, **one(topic, offset=offset), **fields)

    probe.commit(group, p.topic, 1)
    check(probe, broker, ("before adding", *commit(9), "INVALID_TXN_STATE"))
    p.check(("adding", wire.ADD_OFFSETS, p.request(0, group=group), "NONE"))
    check(
        probe,
        broker,
        ("later epoch", *commit(9, epoch=1), "INVALID_PRODUCER_EPOCH"),
        ("no topic", *commit(9, topic="missing"), "UNKNOWN_TOPIC_OR_PARTITION"),
        ("stranger", *commit(9, member="x", generation=1), "UNKNOWN_MEMBER_ID"),
        ("fetch with none pending", wire.STABLE_OFFSET_FETCH, asked, "NONE"),
        ("offsets", *commit(2), "NONE"),
        ("fetch with one pending", wire.STABLE_OFFSET_FETCH, asked, "UNSTABLE_OFFSET_COMMIT"),
    )
    check(probe, (broker + 1) % 3, ("other broker", *commit(9), "NOT_COORDINATOR"))
    expect("the offsets before the commit", probe.committed(group, p.topic), [1])
    p.check(("commit", *p.end(0, True), "NONE"))
    p.await_state("CompleteCommit", 0)
    check(probe, broker, ("after the commit", *commit(9), "INVALID_TXN_STATE"))
    expect("the stable offset", wire.only(probe.insist(broker, wire.STABLE_OFFSET_FETCH, asked))["offset"], 2)


CASES: dict[str, Callable[[Probe], None]] = {
    "transactions in one epoch": one_epoch,
    "transactions with an epoch each": epoch_each,
    "offsets in transactions": offsets,
}
