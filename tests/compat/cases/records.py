"""Each client writes and reads records."""

from dataclasses import replace

from ..checks import expect
from ..driver import Driver
from ..probe import Probe
from ..records import CODECS, Record, numbered

HEADERS = (("trace", "4bf92f35"), ("größe", "五"))
AN_HOUR_MS = 3_600_000


def write(client: Driver, topic: str, records: list[Record], **fields: object) -> list[int]:
    with client.producer(topic, **fields) as job:
        job.send(records)
    return sorted(event["offset"] for event in job.seen("acked"))


def codec(probe: Probe, client: Driver, name: str) -> None:
    topic, records = probe.create("codec"), numbered(name, 50, padding=600)
    expect("the acknowledged offsets", write(client, topic, records, codec=name), list(range(50)))
    expect("the stored codecs", {batch.codec for batch in probe.batches(topic)}, {name})
    expect("the records read", client.read(topic, 50, offset=0), records)


def keys_and_headers(probe: Probe, client: Driver) -> None:
    pairs = [("clé", "värde"), (None, "no key"), ("no value", None), ("long", "x" * 70_000)]
    topic, records = probe.create("keys"), [Record(key, value, HEADERS) for key, value in pairs]
    write(client, topic, records, headers=HEADERS)
    stored, read = probe.records(topic), client.read(topic, len(records), offset=0)
    expect("the stored records", stored, records)
    expect("the records read", read, records)
    expect("their timestamps", [record.timestamp for record in read], [record.timestamp for record in stored])


def first_record(probe: Probe, client: Driver) -> None:
    topic, records = probe.name("unheard-of"), numbered("first", 20)
    expect("the acknowledged offsets", write(client, topic, records), list(range(20)))
    probe.await_topic(topic, 1)
    expect("the stored records", probe.records(topic), records)


def timeline(probe: Probe) -> tuple[str, list[Record]]:
    """Three batches of ten records, which are a second apart."""
    topic, records = probe.create("seek"), numbered("seek", 30)
    start = records[0].timestamp - AN_HOUR_MS
    records = [replace(record, timestamp=start + 1000 * n) for n, record in enumerate(records)]
    for first in range(0, 30, 10):
        probe.append(topic, records[first : first + 10])
    return topic, records


def seek_offset(probe: Probe, client: Driver) -> None:
    topic, records = timeline(probe)
    read = client.read(topic, 16, offset=14)
    expect("the records from the middle of a batch", read, records[14:])
    expect("their offsets", [record.offset for record in read], list(range(14, 30)))


def seek_time(probe: Probe, client: Driver) -> None:
    topic, records = timeline(probe)
    expect("the records after a time", client.read(topic, 13, time=records[16].timestamp + 1), records[17:])


def across_protocols(probe: Probe, client: Driver, native: Driver) -> None:
    """Each reads what the other wrote, with every codec."""
    topic, written = probe.create("across"), []
    for writer in (client, native):
        for name in CODECS:
            records = [replace(record, headers=HEADERS) for record in numbered(f"{writer.name} {name}", 3, padding=600)]
            write(writer, topic, records, codec=name, headers=HEADERS)
            written += records
    stored = [batch.codec for batch in probe.batches(topic) for _ in range(batch.count)]
    expect("each record's stored codec", stored, [name for name in CODECS * 2 for _ in range(3)])
    for reader in (client, native):
        expect(f"the records that {reader.name} read", reader.read(topic, len(written), offset=0), written)
