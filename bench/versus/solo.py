"""Runs that have no counterpart in Kafka: the machine's limits, Millrace's shards, and retention over time."""

import gzip
import random
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO
from statistics import mean, median

from compat import wire
from compat.checks import Failure, expect
from compat.probe import Probe
from compat.records import CODECS, HEADER, Record, crc32c, encode_batch

from . import machine
from .results import Figures
from .rig import Rig, Side, millis, pids
from .trials import CPU, MB, RECORDS, Trial

NATIVE = Side("millrace", "fsync", "native")
LIMIT_S = 3
BATCH_RECORDS = 2000
IN_FLIGHT = 4
PERIODS = 10


def disk(synced: bool) -> Trial:
    return lambda rig, _: {MB: machine.fio(rig.options.dir, 4, min(rig.options.seconds, LIMIT_S), synced=synced)}


def network(rig: Rig, _: Side) -> Figures:
    return {MB: machine.loopback(min(rig.options.seconds, LIMIT_S) / 3)}


def gzip_batch() -> bytes:
    numbers = random.Random(0)
    values = [" ".join(f"field{at}={numbers.randrange(100)}" for at in range(12)) for _ in range(BATCH_RECORDS)]
    plain = encode_batch([Record(None, value) for value in values])
    body = gzip.compress(plain[HEADER.size :])
    offset, length, epoch, magic, _, _, *rest = HEADER.unpack_from(plain)
    length += HEADER.size + len(body) - len(plain)
    # The checksum covers everything from the attributes on.
    checked = struct.pack(">hiqqqhii", CODECS.index("gzip"), *rest) + body
    return struct.pack(">qiibI", offset, length, epoch, magic, crc32c(checked)) + checked


def replay(port: int, request: wire.Message, until: float) -> int:
    """Sends one produce request again and again, and returns how often it was acknowledged."""
    head = struct.pack(">hhih", wire.PRODUCE.key, wire.PRODUCE.version, 0, -1)
    frame = wire.encode("bytes", head + wire.encode(wire.parse(wire.PRODUCE.request), request))
    shape, sent, answered = wire.parse(wire.PRODUCE.response), 0, 0
    with socket.create_connection(("127.0.0.1", port), 60) as peer, peer.makefile("rb") as answers:
        while True:
            while sent - answered < IN_FLIGHT and time.monotonic() < until:
                peer.sendall(frame)
                sent += 1
            if answered == sent:
                return answered
            if not (answer := answers.read(int.from_bytes(answers.read(4)))):
                raise Failure("the broker closed the connection")
            expect("the error from a produce", wire.error(wire.decode(shape, BytesIO(answer[4:]))), 0)
            answered += 1


def scaling(shards: int) -> Trial:
    """A client that builds its batches would be the limit on a small machine, so one batch is sent again and again."""

    def trial(rig: Rig, _: Side) -> Figures:
        with rig.millrace(1, {"shards": shards}) as cluster, ThreadPoolExecutor(8) as pool:
            probe, batch = Probe(cluster), gzip_batch()
            topic = probe.create("scaling", 8, durability="written")
            requests = [wire.one(topic, index=index, records=batch) for index in range(8)]
            began, before = time.monotonic(), machine.cpu_seconds(pids(cluster))
            counts = list(pool.map(lambda it: replay(cluster.ports[0], it, began + rig.options.seconds), requests))
            seconds, used = time.monotonic() - began, machine.cpu_seconds(pids(cluster)) - before
            expect("the partitions' ends", probe.ends(topic), [count * BATCH_RECORDS for count in counts])
        return {RECORDS: sum(counts) * BATCH_RECORDS / seconds, "cores that the broker used": used / seconds}

    return trial


def many_shards(rig: Rig, _: Side) -> Figures:
    cluster = rig.millrace(3, {"shards": 2, "cpus": "none"})
    cluster.config(0).write_text(cluster.config(0).read_text().replace("\nshards=2\n", "\nshards=32\n"))
    with cluster:
        found, idle_s = {}, min(rig.options.seconds, 5)
        time.sleep(1)
        for name, pid in zip(["32 shards", "2 shards"], pids(cluster), strict=False):
            found[f"idle CPU with {name}, % of a core"] = machine.cores_used([pid], idle_s) * 100
            found[f"idle memory with {name}, MB"] = machine.resident_mb(pid)
        load = f"--rate 5000 --partitions 96 --duration {millis(rig.options.seconds)}"
        report = rig.generate(cluster, NATIVE, load.split())
        expect("the brokers' shards", sorted(broker["shards"] for broker in report["cluster"]["brokers"]), [2, 2, 32])
        return found | {"records audited": report["audit"]["log"]["read"]}


def retention(rig: Rig) -> list[Figures]:
    """The figures of each tenth of one long run."""
    period = rig.options.retention_minutes * 60 / PERIODS
    samples: list[tuple[float, float, float, float]] = []

    def sample() -> None:
        if time.monotonic() >= began + len(samples) * period:
            use = machine.cpu_seconds(pids(cluster)), machine.resident_mb(pids(cluster)[0])
            samples.append((time.monotonic(), *use, machine.disk_mb(cluster.data(0))))

    # A short run keeps less, so that it deletes too.
    kept = min(64 << 20, max(2 << 20, int(rig.options.retention_rate * 1024 * period / 8)))
    load = f"--rate {rig.options.retention_rate} --partitions 8 --no-read-back -c retention.bytes={kept}"
    # It goes on a little longer, so that the last sample is taken under load.
    load += f" -c segment.bytes={max(1 << 20, kept // 4)} --duration {millis(period * PERIODS + 1)}"
    with rig.millrace(1, {"log.retention.check.interval.ms": 1000}) as cluster:
        began = time.monotonic()
        report = rig.generate(cluster, NATIVE, load.split(), sample)
    if len(samples) <= PERIODS:
        raise Failure("the run was too short to be sampled: raise --retention-minutes")
    if not report["brokers"]["counters"].get("retention_deleted_bytes"):
        raise Failure("retention deleted nothing: the run is too short or too slow, or retention is broken")
    found, written = [], 0.0
    for at in range(PERIODS):
        points = [point for point in report["timeline"] if at * period < point["at_s"] <= (at + 1) * period]
        acks = [point["latency_ms"]["ack"] for point in points]
        (start, cpu_before, _, _), (end, cpu, memory, stored) = samples[at : at + 2]
        if not (rate := mean(point["mb_per_s"] for point in points) if points else 0):
            raise Failure(f"no record was acknowledged in period {at + 1}")
        written += rate * period
        row = {"minute": (at + 1) * period / 60, MB: rate, CPU: (cpu - cpu_before) * 1000 / (rate * (end - start))}
        row["median of the steps' ack p99, ms"] = median(ack["p99"] for ack in acks if ack["count"])
        row["slowest ack, ms"] = max(ack["max"] for ack in acks)
        found.append(row | {"memory, MB": memory, "written, MB": written, "on disk, MB": stored})
    return found
