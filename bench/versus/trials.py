"""Single runs of the table's rows. Each gives its figures, by name."""

import shlex
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from compat import wire
from compat.checks import Failure
from compat.cluster import START_S, Cluster
from compat.probe import Probe
from compat.records import Record, encode_batch

from . import machine
from .results import Figures
from .rig import COMMITS, QUICK_RETRIES, Report, Rig, Side, millis, pids

Trial = Callable[[Rig, Side], Figures]

MB, RECORDS, CPU = "MB/s", "records/s", "CPU-s per GB"
P50, P99, P999 = "ack p50, ms", "ack p99, ms", "ack p99.9, ms"
COMMIT_RATE, COMMIT_CPU = "commits/s", "CPU-ms per commit"
UNAVAILABLE, RESTART, IDLE_MEMORY = "unavailable, ms", "restart to first ack, ms", "idle memory, MB"

# A batch of this size repeats no line of a file that is as large.
LOG_BATCH_BYTES = 128 << 10
# With idempotence, librdkafka keeps one batch of a partition in flight, and spins on a core while another waits.
# So at full speed it pipelines as Java's producer does. At a fixed rate, the larger batches of idempotence suit Kafka.
PIPELINING = "-K enable.idempotence=false -K max.in.flight=5"
# How long a killed leader stays down after its partitions have new ones.
DOWN_S = 1.5
INTERNAL_TOPICS = ["__transaction_state", "__consumer_offsets"]


def figures(report: Report) -> Figures:
    latency, records = report["latency_ms"], report["records"]
    found = {MB: report["throughput"]["mb_per_s"], RECORDS: report["throughput"]["records_per_s"]}
    if report["brokers"]["cpu_s_per_gb"] is None:
        raise Failure("no record was acknowledged while measuring")
    found[CPU] = report["brokers"]["cpu_s_per_gb"]
    if report["workload"]["rate"] == "max":
        found["generator's CPU-s per GB"] = report["generator"]["cpu_s"] * 1e9 / records["acked"] / size(report)
    else:
        found |= {P50: latency["ack"]["p50"], P99: latency["ack"]["p99"], P999: latency["ack"]["p999"]}
        found["end-to-end p99, ms"] = latency["end_to_end"]["p99"]
    return found


def size(report: Report) -> int:
    return int(report["workload"]["size"])


def times(rig: Rig) -> list[str]:
    return ["--warmup", millis(rig.options.lead_in), "--duration", millis(rig.options.seconds)]


def steady(brokers: int, load: str, *more: str) -> Trial:
    def trial(rig: Rig, side: Side) -> Figures:
        client = PIPELINING.split() if side.driver == "kafka" and "--rate max" in load else []
        with rig.cluster(side, brokers) as cluster:
            return figures(rig.generate(cluster, side, [*load.split(), *more, *times(rig), *client]))

    return trial


def commits(brokers: int) -> Trial:
    def trial(rig: Rig, side: Side) -> Figures:
        load = f"{COMMITS} --partitions 12 {QUICK_RETRIES if side.driver == 'kafka' else ''}"
        with rig.cluster(side, brokers, {"durability": side.durability}) as cluster:
            if side.product == "kafka":
                flush_internal_topics(cluster, side.durability == "fsync")
            report = rig.generate(cluster, side, [*load.split(), *times(rig)])
        if not (rate := report["transactions"]["commits_per_s"]):
            raise Failure("no transaction was committed while measuring")
        latency, generator_ms = report["latency_ms"]["ack"], report["generator"]["cpu_s"] * 1000
        return {
            COMMIT_RATE: rate,
            COMMIT_CPU: report["brokers"]["cpu_s"] * 1000 / (rate * report["measured_s"]),
            "generator's CPU-ms per commit": generator_ms / report["transactions"]["committed"],
            P50: latency["p50"],
            P99: latency["p99"],
        }

    return trial


def flush_internal_topics(kafka: Cluster, is_synced: bool) -> None:
    """A commit is only as durable as the coordinators' own records."""
    setting = {"name": "flush.messages", "operation": 0, "value": str(1 if is_synced else 2**63 - 1)}
    resources = [{"name": topic, "settings": [setting]} for topic in INTERNAL_TOPICS]
    Probe(kafka).insist(0, wire.CHANGE_CONFIGS, {"resources": resources, "validate_only": 0})


def log_file(named: Path | None) -> Path:
    """The user's file, or else the largest of this machine's own logs."""

    def is_usable(path: Path) -> bool:
        try:
            with path.open("rb") as file:
                sample = file.read(LOG_BATCH_BYTES)
        except OSError:
            return False
        return len(sample) == LOG_BATCH_BYTES and b"\0" not in sample

    found = [named] if named else [*Path("/var/log").rglob("*.log"), Path("/var/log/syslog"), Path("/var/log/messages")]
    if not (usable := list(filter(is_usable, found))):
        raise Failure(f"{named or '/var/log'} gives no readable text of 128 KiB or more: name a log with --log-file")
    return max(usable, key=lambda path: path.stat().st_size)


def log_lines(rig: Rig, side: Side) -> Figures:
    load = f"--rate max --partitions 8 --size 200 --compression zstd --batch-size {LOG_BATCH_BYTES} --linger 5ms"
    return steady(1, load, "--payload-file", str(log_file(rig.options.log_file)))(rig, side)


def backlog(rig: Rig, side: Side) -> Figures:
    # The tail cache cannot be emptied from outside, so it is kept too small to matter.
    with rig.cluster(side, 1, {"shard.cache.bytes": 8 << 20}) as cluster:
        evict = shlex.join([sys.executable, "-P", machine.__file__, str(cluster.directory)])
        load = f"--partitions 8 --backlog {rig.options.backlog_mb}MB --prefill --rate 5000 --duration 1s"
        lag = rig.generate(cluster, side, [*load.split(), "--backlog-cmd", evict])["consumer_lag"]
    if not lag["backlog_ack_ms"]["count"]:
        raise Failure("the backlog was gone before a live record was acknowledged: raise --backlog-mb")
    latency = lag["backlog_ack_ms"]
    return {MB: rig.options.backlog_mb / lag["backlog_drain_s"], P50: latency["p50"], P99: latency["p99"]}


def failover(rig: Rig, side: Side) -> Figures:
    def revive() -> None:
        for victim in [broker for broker, process in cluster.processes.items() if process.poll() is not None]:
            cluster.kill(victim)
            deadline = time.monotonic() + 30
            while leads(cluster, victim) and time.monotonic() < deadline:
                time.sleep(0.2)
            time.sleep(DOWN_S)
            cluster.start(victim)

    with rig.cluster(side, 3) as cluster:
        for broker, process in cluster.processes.items():
            (cluster.home(broker) / "pid").write_text(str(process.pid))
        kill = f'kill -KILL "$(cat {shlex.quote(str(cluster.directory))}/broker-"$MILLRACE_VICTIM_ID"/pid)"'
        # A JVM takes a while to die, and the generator must see that it has within the fault's length.
        load = "--rate 2000 --partitions 12 --warmup 1s --duration 4s --fault kill-leader@500ms+2s"
        report = rig.generate(cluster, side, [*load.split(), "--fault-cmd", kill], revive)
    return {UNAVAILABLE: report["faults"][0]["unavailable_ms"]}


def leads(cluster: Cluster, broker: int) -> bool:
    topics = Probe(cluster).call(None, wire.METADATA, {"topics": None})["topics"]
    return any(partition["leader"] == broker for topic in topics for partition in topic["partitions"])


def restart(rig: Rig, side: Side) -> Figures:
    rig.drop_kafka()
    with rig.cluster(side, 1) as cluster:
        probe, records = Probe(cluster), [Record(None, "x" * 1024)]
        topic = probe.create(f"restart-{time.time_ns()}", 8, **side.topic_settings)
        for index in range(8):
            probe.append(topic, records * 10, index)
        cluster.processes[0].terminate()
        cluster.processes[0].wait(START_S)
        cluster.kill(0)
        with ThreadPoolExecutor() as pool:
            request = wire.one(topic, records=encode_batch(records))
            waited = pool.submit(first_ack_s, cluster.ports[0], request, time.monotonic())
            cluster.start(0)
        time.sleep(2)
        return {RESTART: waited.result() * 1000, IDLE_MEMORY: machine.resident_mb(pids(cluster)[0])}


def first_ack_s(port: int, request: wire.Message, began: float) -> float:
    while (waited := time.monotonic() - began) < START_S:
        try:
            if not wire.error(wire.call(port, wire.PRODUCE, request)):
                return time.monotonic() - began
        except OSError:
            pass
        # Within 1% of the time so far, without taking the CPU from a slow start.
        time.sleep(max(0.001, waited / 100))
    raise Failure(f"no record was acknowledged within {START_S} s of the restart")
