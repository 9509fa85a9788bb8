"""Wrong requests get Kafka's error codes, by which clients decide whether to try again."""

from collections.abc import Callable

from .. import wire
from ..checks import expect
from ..probe import Probe
from ..records import Record, encode_batch, numbered
from ..wire import Api, Message, one

ERRORS = {
    0: "NONE",
    1: "OFFSET_OUT_OF_RANGE",
    2: "CORRUPT_MESSAGE",
    3: "UNKNOWN_TOPIC_OR_PARTITION",
    6: "NOT_LEADER_OR_FOLLOWER",
    10: "MESSAGE_TOO_LARGE",
    12: "OFFSET_METADATA_TOO_LARGE",
    16: "NOT_COORDINATOR",
    17: "INVALID_TOPIC_EXCEPTION",
    21: "INVALID_REQUIRED_ACKS",
    22: "ILLEGAL_GENERATION",
    23: "INCONSISTENT_GROUP_PROTOCOL",
    24: "INVALID_GROUP_ID",
    25: "UNKNOWN_MEMBER_ID",
    26: "INVALID_SESSION_TIMEOUT",
    32: "INVALID_TIMESTAMP",
    36: "TOPIC_ALREADY_EXISTS",
    37: "INVALID_PARTITIONS",
    38: "INVALID_REPLICATION_FACTOR",
    39: "INVALID_REPLICA_ASSIGNMENT",
    40: "INVALID_CONFIG",
    42: "INVALID_REQUEST",
    45: "OUT_OF_ORDER_SEQUENCE_NUMBER",
    47: "INVALID_PRODUCER_EPOCH",
    48: "INVALID_TXN_STATE",
    49: "INVALID_PRODUCER_ID_MAPPING",
    50: "INVALID_TRANSACTION_TIMEOUT",
    55: "OPERATION_NOT_ATTEMPTED",
    68: "NON_EMPTY_GROUP",
    69: "GROUP_ID_NOT_FOUND",
    70: "FETCH_SESSION_ID_NOT_FOUND",
    75: "UNKNOWN_LEADER_EPOCH",
    79: "MEMBER_ID_REQUIRED",
    82: "FENCED_INSTANCE_ID",
    84: "ELECTION_NOT_NEEDED",
    86: "GROUP_SUBSCRIBED_TO_TOPIC",
    87: "INVALID_RECORD",
    88: "UNSTABLE_OFFSET_COMMIT",
    90: "PRODUCER_FENCED",
    105: "TRANSACTIONAL_ID_NOT_FOUND",
    120: "TRANSACTION_ABORTABLE",
}

# What is wrong, the request, and the error for it.
Row = tuple[str, Api, Message, str]


def check(probe: Probe, broker: int, *rows: Row) -> None:
    codes = [(what, wire.error(probe.call(broker, api, request)), wanted) for what, api, request, wanted in rows]
    wrong = [
        f"{what}: {seen}, not {wanted}" for what, code, wanted in codes if (seen := ERRORS.get(code, code)) != wanted
    ]
    expect("wrong errors", wrong, [])


def produce(probe: Probe) -> None:
    topic, records = probe.create("refusing", [[0, 1]], max_message_bytes=2000), numbered("refused", 3)
    compacted, valid = probe.create("refusing", [[0]], cleanup_policy="compact"), encode_batch(records)

    def batch(what: str, data: bytes, wanted: str, to: str = topic) -> Row:
        return what, wire.PRODUCE, one(to, records=data), wanted

    check(
        probe,
        0,
        batch("checksum", encode_batch(records, crc=1), "CORRUPT_MESSAGE"),
        batch("count", encode_batch(records, count=2), "INVALID_RECORD"),
        batch("last offset", encode_batch(records, last_delta=7), "INVALID_RECORD"),
        batch("old format", encode_batch(records, magic=1), "INVALID_RECORD"),
        batch("two batches", valid + valid, "INVALID_RECORD"),
        batch("no batch", b"", "INVALID_RECORD"),
        batch("control batch", encode_batch(records, attributes=0x20), "INVALID_RECORD"),
        batch("size", encode_batch(numbered("large", 1, padding=3000)), "MESSAGE_TOO_LARGE"),
        batch("future time", encode_batch([Record("k", "v", timestamp=1 << 50)]), "INVALID_TIMESTAMP"),
        batch("no key", encode_batch([Record(None, "v")]), "INVALID_RECORD", compacted),
        batch("topic", valid, "UNKNOWN_TOPIC_OR_PARTITION", "missing"),
        ("partition", wire.PRODUCE, one(topic, index=5, records=valid), "UNKNOWN_TOPIC_OR_PARTITION"),
        ("acks", wire.PRODUCE, one(topic, records=valid) | {"acks": 2}, "INVALID_REQUIRED_ACKS"),
    )
    for broker in (1, 2):
        check(probe, broker, batch(f"broker {broker}", valid, "NOT_LEADER_OR_FOLLOWER"))
    expect("the records stored", probe.ends(topic), [0])

    producer = probe.insist(0, wire.INIT_PRODUCER_ID, {})["producer"]
    check(
        probe,
        0,
        batch("first", encode_batch(records, producer=producer, epoch=1, sequence=0), "NONE"),
        batch("again", encode_batch(records, producer=producer, epoch=1, sequence=0), "NONE"),
        batch("gap", encode_batch(records, producer=producer, epoch=1, sequence=4), "OUT_OF_ORDER_SEQUENCE_NUMBER"),
        batch("old epoch", encode_batch(records, producer=producer, epoch=0, sequence=3), "INVALID_PRODUCER_EPOCH"),
        # As old versions of sarama send it.
        batch("no largest time", encode_batch(records, max_time=-1), "NONE"),
    )
    latest = max(record.timestamp for record in records)
    expect("the batches' largest times", [stored.max_time for stored in probe.batches(topic)], [latest] * 2)


def fetch(probe: Probe) -> None:
    topic = probe.create("refusing", [[0, 1]])
    check(
        probe,
        0,
        ("past the end", wire.FETCH, one(topic, offset=1), "OFFSET_OUT_OF_RANGE"),
        ("negative", wire.FETCH, one(topic, offset=-1), "OFFSET_OUT_OF_RANGE"),
        ("topic", wire.FETCH, one("missing"), "UNKNOWN_TOPIC_OR_PARTITION"),
        ("epoch", wire.FETCH, one(topic, epoch=9999), "UNKNOWN_LEADER_EPOCH"),
        ("session", wire.FETCH, one(topic) | {"session": 12345, "session_epoch": 1}, "FETCH_SESSION_ID_NOT_FOUND"),
        ("offsets of a topic", wire.LIST_OFFSETS, one("missing"), "UNKNOWN_TOPIC_OR_PARTITION"),
        ("offsets in an epoch", wire.LIST_OFFSETS, one(topic, epoch=9999), "UNKNOWN_LEADER_EPOCH"),
        ("end of an epoch", wire.EPOCH_END, one(topic, epoch=9999), "UNKNOWN_LEADER_EPOCH"),
        ("deleting past the end", wire.DELETE_RECORDS, one(topic, offset=5), "OFFSET_OUT_OF_RANGE"),
    )
    check(probe, 2, ("no replica", wire.FETCH, one(topic), "NOT_LEADER_OR_FOLLOWER"))
    check(probe, 1, ("offsets from a follower", wire.LIST_OFFSETS, one(topic), "NOT_LEADER_OR_FOLLOWER"))


def topics(probe: Probe) -> None:
    topic, new = probe.create("refusing", 2), probe.name("refused")

    def create(what: str, wanted: str, **fields: object) -> Row:
        return what, wire.CREATE_TOPICS, {"topics": [{"name": new} | fields]}, wanted

    def change(what: str, wanted: str, name: str, value: str, of: str = topic) -> Row:
        request = {"resources": [{"name": of, "settings": [{"name": name, "value": value}]}]}
        return what, wire.CHANGE_CONFIGS, request, wanted

    check(
        probe,
        1,
        create("taken", "TOPIC_ALREADY_EXISTS", name=topic),
        create("name", "INVALID_TOPIC_EXCEPTION", name="a/b"),
        create("no partitions", "INVALID_PARTITIONS", partitions=0),
        create("replicas", "INVALID_REPLICATION_FACTOR", replicas=4),
        create("repeated replica", "INVALID_REPLICA_ASSIGNMENT", assignments=[{"brokers": [1, 1]}]),
        create("unknown broker", "INVALID_REPLICA_ASSIGNMENT", assignments=[{"brokers": [9]}]),
        create("count and assignment", "INVALID_REQUEST", partitions=1, assignments=[{"brokers": [1]}]),
        create("setting", "INVALID_CONFIG", settings=[{"name": "retension.ms", "value": "1"}]),
        change("value", "INVALID_CONFIG", "retention.ms", "soon"),
        change("settings of a topic", "UNKNOWN_TOPIC_OR_PARTITION", "retention.ms", "1", new),
        ("describing", wire.DESCRIBE_CONFIGS, {"resources": [{"name": new}]}, "UNKNOWN_TOPIC_OR_PARTITION"),
        ("metadata", wire.METADATA, {"topics": [new]}, "UNKNOWN_TOPIC_OR_PARTITION"),
        ("metadata by a bad name", wire.METADATA, {"topics": ["a b"]}, "INVALID_TOPIC_EXCEPTION"),
        ("shrinking", wire.CREATE_PARTITIONS, {"topics": [{"name": topic, "count": 1}]}, "INVALID_PARTITIONS"),
        ("deleting", wire.DELETE_TOPICS, {"topics": [new]}, "UNKNOWN_TOPIC_OR_PARTITION"),
        ("electing", wire.ELECT_LEADERS, {"topics": [{"name": topic, "partitions": [0]}]}, "ELECTION_NOT_NEEDED"),
    )


def groups(probe: Probe) -> None:
    topic, group = probe.create("refusing"), probe.name("refusing")
    broker, named = probe.coordinator(group), {"group": group}
    subscription = wire.encode(wire.parse("version:i16 topics:[str] data:bytes"), {"topics": [topic]})
    join = named | {"protocols": [{"name": "range", "metadata": subscription}]}
    check(
        probe,
        broker,
        ("deleting no group", wire.DELETE_GROUPS, {"groups": [group]}, "GROUP_ID_NOT_FOUND"),
        ("heartbeat to no group", wire.HEARTBEAT, named | {"member": "x"}, "UNKNOWN_MEMBER_ID"),
        ("no name", wire.JOIN_GROUP, join | {"group": ""}, "INVALID_GROUP_ID"),
        ("session", wire.JOIN_GROUP, join | {"session": 10}, "INVALID_SESSION_TIMEOUT"),
        ("no protocol", wire.JOIN_GROUP, named, "INCONSISTENT_GROUP_PROTOCOL"),
    )
    joined = probe.insist(broker, wire.JOIN_GROUP, join | {"instance": "static"})
    member = named | {"member": joined["member"], "generation": joined["generation"], "instance": "static"}
    probe.insist(broker, wire.SYNC_GROUP, member)
    check(
        probe,
        broker,
        ("heartbeat", wire.HEARTBEAT, member, "NONE"),
        ("generation", wire.HEARTBEAT, member | {"generation": 99}, "ILLEGAL_GENERATION"),
        ("impostor", wire.HEARTBEAT, member | {"member": "x"}, "FENCED_INSTANCE_ID"),
        ("stale sync", wire.SYNC_GROUP, member | {"generation": 99}, "ILLEGAL_GENERATION"),
        ("stale commit", wire.OFFSET_COMMIT, member | one(topic) | {"generation": 0}, "ILLEGAL_GENERATION"),
        ("outsider's commit", wire.OFFSET_COMMIT, named | one(topic), "UNKNOWN_MEMBER_ID"),
        ("commit to no topic", wire.OFFSET_COMMIT, member | one("missing"), "UNKNOWN_TOPIC_OR_PARTITION"),
        ("long note", wire.OFFSET_COMMIT, member | one(topic, metadata="x" * 5000), "OFFSET_METADATA_TOO_LARGE"),
        ("offsets in use", wire.OFFSET_DELETE, named | one(topic), "GROUP_SUBSCRIBED_TO_TOPIC"),
        ("deleting", wire.DELETE_GROUPS, {"groups": [group]}, "NON_EMPTY_GROUP"),
        ("other kind", wire.JOIN_GROUP, join | {"kind": "connect"}, "INCONSISTENT_GROUP_PROTOCOL"),
        ("stranger leaves", wire.LEAVE_GROUP, named | {"members": [{"member": "x"}]}, "UNKNOWN_MEMBER_ID"),
        ("first join", wire.JOIN_GROUP, join, "MEMBER_ID_REQUIRED"),
    )
    check(probe, (broker + 1) % 3, ("other broker", wire.HEARTBEAT, member, "NOT_COORDINATOR"))


CASES: dict[str, Callable[[Probe], None]] = {"produce": produce, "fetch": fetch, "topics": topics, "groups": groups}
