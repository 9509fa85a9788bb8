#!/usr/bin/env python3
"""Measures produce latency with and without retention and compaction at work, and prints it as Markdown.

Every run has a new cluster of three one-shard brokers and the same writes: the load generator's, which are
measured and audited, and keyed records for two more topics. With cleaning, one of those is compacted and the other is
cut by size. It fails if an audit does, if nothing was cleaned, or if cleaning more than doubles the median p99.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

from figures import ROOT, Json, row, table

sys.path.insert(0, str(ROOT / "tests"))

from compat.cluster import Cluster, Millrace, Settings

LIMIT = 2.0
WARMUP_SECONDS = 3
KEYS = 10_000
VALUE_BYTES = 1000
SEGMENT_BYTES = 4 << 20
TOPICS = {"compacted": "cleanup.policy=compact", "expiring": f"retention.bytes={SEGMENT_BYTES}"}
SETTINGS: Settings = {"shards": 1, "log.retention.check.interval.ms": 1000, "log.cleaner.backoff.ms": 1000}
COUNTERS = ["retention_deleted_bytes", "compaction_read_bytes", "compaction_removed_bytes"]


@contextmanager
def writer(args: argparse.Namespace, brokers: str, topic: str) -> Iterator[None]:
    """Sends records with random keys at a steady rate."""
    command = [args.binary, "produce", topic, "-b", brokers, "--key-separator", ":"]
    stop = threading.Event()
    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:

        def feed() -> None:
            assert process.stdin
            choose, started, sent = random.Random(1), time.monotonic(), 0
            while not stop.wait(0.02):
                due = int((time.monotonic() - started) * args.cleaned_rate)
                lines = (b"%d:%s\n" % (choose.randrange(KEYS), b"x" * VALUE_BYTES) for _ in range(sent, due))
                process.stdin.write(b"".join(lines))
                process.stdin.flush()
                sent = due

        feeder = threading.Thread(target=feed)
        feeder.start()
        try:
            yield
        finally:
            stop.set()
            feeder.join()
    if process.returncode != 0:
        sys.exit(f"the writer of {topic} failed")


def measure(args: argparse.Namespace, cleaning: bool) -> Json:
    with ExitStack() as stack:
        directory = stack.enter_context(tempfile.TemporaryDirectory(dir=args.dir))
        brokers = stack.enter_context(Cluster(Millrace(args.binary), Path(directory), SETTINGS)).bootstrap
        for topic, setting in TOPICS.items():
            command = [args.binary, "topic", "create", topic, "-b", brokers, "-p", "3", "-r", "3"]
            command += ["-c", f"segment.bytes={SEGMENT_BYTES}", *(["-c", setting] if cleaning else [])]
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            stack.enter_context(writer(args, brokers, topic))
        result = Path(directory) / "report.json"
        command = [args.binary, "loadgen", "-b", brokers, "--json", result, "--rate", str(args.rate)]
        command += ["--warmup", f"{WARMUP_SECONDS}s", "--duration", f"{args.seconds}s"]
        run = subprocess.run(command, capture_output=True, text=True, check=False)
        if run.returncode != 0:
            sys.exit(f"the load generator failed with status {run.returncode}:\n{run.stdout}{run.stderr}")
        report: Json = json.loads(result.read_text())
        return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/millrace")
    parser.add_argument("--dir", type=Path, default=ROOT / "target", help="on the disk to be measured")
    parser.add_argument("--runs", type=int, default=3, help="of each kind, in turn")
    parser.add_argument("--seconds", type=int, default=15, help="of each run")
    parser.add_argument("--rate", type=int, default=10_000, help="measured records a second")
    parser.add_argument("--cleaned-rate", type=int, default=5000, help="records a second for each cleaned topic")
    args = parser.parse_args()
    if not args.binary.is_file():
        parser.error(f"{args.binary} is missing: run cargo build --release")
    if min(args.runs, args.seconds, args.rate, args.cleaned_rate) < 1:
        parser.error("runs, seconds and rates must be at least 1")

    table("Cleaning", "Ack p50, ms", "p99", "p99.9", "Deleted, MB", "Compacted, MB", "Removed by that, MB")
    p99: dict[bool, list[float]] = {False: [], True: []}
    for cleaning in [False, True] * args.runs:
        report = measure(args, cleaning)
        ack, cleaned = report["latency_ms"]["ack"], [report["brokers"]["counters"][name] for name in COUNTERS]
        latencies = [f"{ack[name]:.2f}" for name in ["p50", "p99", "p999"]]
        row(["on" if cleaning else "off", *latencies, *(f"{count / 1e6:,.0f}" for count in cleaned)])
        if any((count > 0) != cleaning for count in cleaned):
            sys.exit("that run does not show what it should: with cleaning on, it needs more seconds or records")
        p99[cleaning].append(ack["p99"])
    off, on = median(p99[False]), median(p99[True])
    print(f"\nMedian p99: {on:.2f} ms with cleaning and {off:.2f} ms without, {on / off:.2f} times as long.")
    if on > LIMIT * off:
        sys.exit(f"that is over {LIMIT:g} times")


if __name__ == "__main__":
    main()
