"""Kafka's own tools."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from ..checks import brief, eventually, expect, shows
from ..driver import Driver
from ..probe import EARLIEST, Probe
from ..records import numbered
from .records import timeline

GROUPS = "consumer.group.ConsumerGroupCommand"
REASSIGN = "reassign.ReassignPartitionsCommand"


@dataclass
class Tools:
    probe: Probe
    java: Driver
    # Another listener than the probe's.
    brokers: str | None = None

    def offline(self, tool: str, *arguments: object, status: int = 0) -> str:
        fields = {"class": f"org.apache.kafka.tools.{tool}", "arguments": list(map(str, arguments))}
        result = self.java.ask("tool", **fields)
        output = str(result["output"])
        expect(f"the status of {tool} {fields['arguments']}, which printed {brief(output)}", result["status"], status)
        return output

    def run(self, tool: str, words: str, *more: object, status: int = 0) -> str:
        return self.offline(
            tool,
            "--bootstrap-server",
            self.brokers or self.probe.cluster.bootstrap,
            *words.split(),
            *more,
            status=status,
        )

    def file(self, content: object) -> Path:
        path = self.probe.cluster.directory / f"{self.probe.name('input')}.json"
        path.write_text(json.dumps(content))
        return path


def topic_command(tools: Tools) -> None:
    probe, topic = tools.probe, tools.probe.name("tool")
    create = f"--create --topic {topic} --replica-assignment 0:1:2,1:2:0 --config retention.ms=7200000"
    tools.run("TopicCommand", create)
    probe.await_topic(topic, 2)
    shows(tools.run("TopicCommand", create, status=1), "already exists")
    shows(tools.run("TopicCommand", "--list"), f"^{topic}$")
    described = tools.run("TopicCommand", f"--describe --topic {topic}")
    shows(described, r"PartitionCount: 2\s+ReplicationFactor: 3\s+Configs: .*retention.ms=7200000")
    shows(described, r"Partition: 1\s+Leader: 1\s+Replicas: 1,2,0\s+Isr: \d,\d,\d")
    tools.run("TopicCommand", f"--alter --topic {topic} --partitions 5")
    probe.await_topic(topic, 5)
    tools.run("TopicCommand", f"--delete --topic {topic}")
    probe.await_topic(topic, 0)


def get_offset_shell(tools: Tools) -> None:
    topic, records = timeline(tools.probe)
    for time, offset in [("earliest", 0), ("latest", 30), ("max-timestamp", 29), (records[12].timestamp, 12)]:
        shows(tools.run("GetOffsetShell", f"--topic {topic} --time {time}"), f"^{topic}:0:{offset}$")


def perform(tools: Tools, topic: str, count: int) -> None:
    load = f"--topic {topic} --num-records {count} --record-size 1000 --throughput -1"
    shows(tools.run("ProducerPerformance", load), f"^{count} records sent")
    expect("the records stored", sum(tools.probe.ends(topic)), count)


def producer_performance(tools: Tools) -> None:
    perform(tools, tools.probe.create("tool", 3), 5000)


def consumer_performance(tools: Tools) -> None:
    perform(tools, topic := tools.probe.create("tool", 3), 2000)
    words = f"--topic {topic} --num-records 2000 --group {topic} --timeout 50000"
    shows(tools.run("ConsumerPerformance", words), r"^[^,]+, [^,]+, 1\.907\d, [^,]+, 2000, ")


def dump_log_segments(tools: Tools) -> None:
    perform(tools, topic := tools.probe.create("tool", [[0]], segment_bytes=1 << 20), 1500)
    first, second = sorted(tools.probe.cluster.data(0).glob(f"{topic}-0/*.log"))

    def dump(suffix: str, *options: str) -> str:
        output = tools.offline("DumpLogSegments", "--files", first.with_suffix(suffix), *options)
        complaint = re.search(r"(?i).*(mismatch|invalid|non-consecutive|out of order|not found|exception).*", output)
        expect(f"a complaint about {suffix}", complaint and complaint[0], None)
        return output

    log = dump(".log", "--deep-iteration")
    expect(
        "the offsets dumped", list(map(int, re.findall(r"^\| offset: (\d+)", log, re.M))), [*range(int(second.stem))]
    )
    batches = re.findall(r"lastOffset: (\d+) .* position: (\d+) CreateTime: (\d+) .* isvalid: (\w+)", log)
    expect("the batches' checksums", {valid for *_, valid in batches}, {"true"})
    for suffix, pattern, known in [
        (".index", r"^offset: (\d+) position: (\d+)", {(last, position) for last, position, _, _ in batches}),
        (".timeindex", r"^timestamp: (\d+) offset: (\d+)", {(time, last) for last, _, time, _ in batches}),
    ]:
        entries = set(re.findall(pattern, dump(suffix), re.M))
        expect(f"{suffix} has entries", bool(entries), True)
        expect(f"the entries of {suffix} that are no batch's", entries - known, set())
        shows(dump(suffix, "--index-sanity-check"), "passed sanity check")


def consumer_group_command(tools: Tools) -> None:
    probe, (topic, records), group = tools.probe, timeline(tools.probe), tools.probe.name("tool")
    probe.commit(group, topic, 12)
    shows(tools.run(GROUPS, "--list"), f"^{group}$")
    shows(tools.run(GROUPS, f"--describe --group {group}"), rf"{group}\s+{topic}\s+0\s+12\s+30\s+18\s")
    for how, offset in [("--to-earliest", 0), ("--shift-by 7", 7), ("--to-latest", 30), ("--to-offset 25", 25)]:
        tools.run(GROUPS, f"--reset-offsets --group {group} --topic {topic} {how} --execute")
        expect(f"the offsets after {how}", probe.committed(group, topic), [offset])
    with tools.java.start("join", topic=topic, group=group) as member:
        member.wait("record", 5)
        expect("the records read after a reset", member.records(), records[25:])
        shows(tools.run(GROUPS, f"--describe --group {group} --state"), r"range\s+Stable\s+1")
        shows(tools.run(GROUPS, f"--describe --group {group} --members --verbose"), rf"/127.0.0.1\s.*{topic}:0")
        shows(tools.run(GROUPS, f"--delete --group {group}"), "GroupNotEmptyException")
    eventually(f"the state of {group}", lambda: probe.group(group)["state"], "Empty")
    probe.commit(group, other := probe.create("tool"), 0)
    shows(tools.run(GROUPS, f"--delete-offsets --group {group} --topic {topic}"), "Successful")
    expect("the offsets left", probe.committed(group, topic) + probe.committed(group, other), [-1, 0])
    shows(tools.run(GROUPS, f"--delete --group {group}"), "was successful")
    expect("the offsets of the deleted group", probe.committed(group, other), [-1])


def offsets_formatter(tools: Tools) -> None:
    probe, topic, group = tools.probe, tools.probe.create("tool"), tools.probe.name("tool")
    probe.commit(group, topic, 41, metadata="a note")
    with tools.java.start("join", topic=probe.create("tool"), group=group):
        eventually(f"the assignments of {group}", lambda: probe.assignments(group), [[0]])
    java_hash = sum(ord(letter) * 31**power for power, letter in enumerate(reversed(group)))
    index = abs((java_hash + 2**31) % 2**32 - 2**31) % len(probe.partitions("__consumer_offsets"))

    def formatted(formatter: str) -> list[dict[str, object]]:
        words = f"--topic __consumer_offsets --partition {index} --offset earliest --formatter"
        count = probe.offset("__consumer_offsets", index)
        name = f"org.apache.kafka.tools.consumer.{formatter}"
        output = tools.run("consumer.ConsoleConsumer", words, name, "--max-messages", count)
        decoder, starts = json.JSONDecoder(), re.finditer(r'\{"key":', output)
        lines = [decoder.raw_decode(output, start.start())[0] for start in starts]
        return [line["key"]["data"] | line["value"]["data"] for line in lines if line["key"]["data"]["group"] == group]

    commit = formatted("OffsetsMessageFormatter")[0]
    expect(
        "the commit", [commit[name] for name in ("topic", "partition", "offset", "metadata")], [topic, 0, 41, "a note"]
    )
    states = [(state["protocolType"], state["protocol"]) for state in formatted("GroupMetadataMessageFormatter")]
    expect(f"the group's records, which are {states}, have its protocol", ("consumer", "range") in states, True)


def config_command(tools: Tools) -> None:
    probe, topic = tools.probe, tools.probe.create("tool")
    tools.run("ConfigCommand", f"--topic {topic} --alter --add-config retention.ms=5000000,max.message.bytes=2000")
    probe.await_setting(topic, "max.message.bytes", "2000")
    shows(tools.run("ConfigCommand", f"--topic {topic} --describe"), "retention.ms=5000000 .*DYNAMIC_TOPIC_CONFIG")
    shows(tools.run("ConfigCommand", f"--topic {topic} --alter --add-config retention.ms=soon", status=1), "soon")
    tools.run("ConfigCommand", f"--topic {topic} --alter --delete-config retention.ms")
    probe.await_setting(topic, "retention.ms", "604800000")

    def describes(owner: str, line: str) -> bool:
        return line in tools.run("ConfigCommand", f"{owner} --describe")

    for owner, value, source in [("--broker-defaults", 14000, "DEFAULT_BROKER"), ("--broker 1", 13000, "BROKER")]:
        tools.run("ConfigCommand", f"{owner} --alter --add-config log.cleaner.backoff.ms={value}")
        line = f"DYNAMIC_{source}_CONFIG:log.cleaner.backoff.ms={value}"
        eventually(f"whether {owner} shows {line}", partial(describes, owner, line), True)
    shows(tools.run("ConfigCommand", "--broker 2 --describe --all"), "^ *broker.id=2 ")


def move(tools: Tools, topic: str, replicas: list[int], *options: object) -> None:
    plan = tools.file({"version": 1, "partitions": [{"topic": topic, "partition": 0, "replicas": replicas}]})
    shows(
        tools.run(REASSIGN, "--execute --additional --reassignment-json-file", plan, *options), "Successfully started"
    )

    def placed() -> object:
        return [tools.probe.partitions(topic, broker)[0]["replicas"] for broker in tools.probe.cluster.ids]

    eventually(f"the replicas of {topic}", placed, [replicas] * 3)
    if options:
        verified = tools.run(REASSIGN, "--verify --reassignment-json-file", plan)
        shows(verified, f"{topic}-0 is complete")
        shows(verified, "Clearing broker-level throttles")


def reassign_partitions_command(tools: Tools) -> None:
    probe, topic, records = tools.probe, tools.probe.create("tool", [[0]]), numbered("moved", 50)
    probe.append(topic, records)
    wanted = tools.file({"version": 1, "topics": [{"topic": topic}]})
    shows(tools.run(REASSIGN, "--generate --broker-list 2 --topics-to-move-json-file", wanted), r'"replicas":\[2\]')
    move(tools, topic, [1, 2], "--throttle", 10_000_000)
    expect("the records after the move", probe.records(topic), records)
    expect("the move is still listed", f"{topic}-0" in tools.run(REASSIGN, "--list"), False)


def leader_election_command(tools: Tools) -> None:
    probe, topic = tools.probe, tools.probe.create("tool", [[0, 1, 2]])
    elect = f"--election-type preferred --topic {topic} --partition 0"
    shows(tools.run("LeaderElectionCommand", elect), "Valid replica already elected")
    move(tools, topic, [2, 1, 0])
    expect("the leader before", probe.partitions(topic)[0]["leader"], 0)
    shows(tools.run("LeaderElectionCommand", elect), "Successfully completed leader election")
    eventually("the leader after", lambda: probe.partitions(topic)[0]["leader"], 2)


def log_dirs_command(tools: Tools) -> None:
    probe, topic = tools.probe, tools.probe.create("tool", [[0, 2]])
    probe.append(topic, numbered("sized", 20, padding=500))
    size = sum(batch.size for batch in probe.batches(topic))
    report = json.loads(re.findall(r"^\{.*", tools.run("LogDirsCommand", f"--describe --topic-list {topic}"), re.M)[0])
    sizes = {
        (broker["broker"], Path(directory["logDir"]), partition["partition"], partition["size"])
        for broker in report["brokers"]
        for directory in broker["logDirs"]
        for partition in directory["partitions"]
    }
    expect("the replicas", sizes, {(broker, probe.cluster.data(broker), f"{topic}-0", size) for broker in (0, 2)})


def delete_records_command(tools: Tools) -> None:
    topic, records = timeline(tools.probe)
    plan = tools.file({"version": 1, "partitions": [{"topic": topic, "partition": 0, "offset": 14}]})
    shows(tools.run("DeleteRecordsCommand", "--offset-json-file", plan), rf"{topic}-0\s+low_watermark: 14")
    expect("the first offset", tools.probe.offset(topic, time=EARLIEST), 14)
    with tools.java.start("join", topic=topic, group=topic) as member:
        member.wait("record", 16)
    expect("the records left", member.records(), records[14:])


CASES: dict[str, Callable[[Tools], None]] = {
    "ConsumerGroupCommand": consumer_group_command,
    "ConfigCommand": config_command,
    "TopicCommand": topic_command,
    "GetOffsetShell": get_offset_shell,
    "ProducerPerformance": producer_performance,
    "ConsumerPerformance": consumer_performance,
    "DumpLogSegments": dump_log_segments,
    "__consumer_offsets formatters": offsets_formatter,
    "ReassignPartitionsCommand": reassign_partitions_command,
    "LeaderElectionCommand": leader_election_command,
    "LogDirsCommand": log_dirs_command,
    "DeleteRecordsCommand": delete_records_command,
}
