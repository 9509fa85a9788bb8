#!/usr/bin/env python3
"""Measures the figures of docs/performance.md that are of Millrace alone, and prints them as Markdown.

It runs one thing at a time, and nothing else should run meanwhile. It fails if any audit does.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from versus.machine import cores_used, fio
from versus.results import spread

ROOT = Path(__file__).resolve().parent.parent
FAULTS = ["kill-leader", "kill-follower", "kill-controller", "freeze-leader", "freeze-follower"]
FIO_SECONDS = 10
IDLE_SECONDS = 10

Json = dict[str, Any]


def row(cells: Iterable[object]) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def table(*headings: str) -> None:
    print()
    row(headings)
    print("|---" * len(headings) + "|")


def loadgen(args: argparse.Namespace, name: str, *options: str) -> Json:
    result = args.dir / f"{name}.json"
    command = [args.binary, "loadgen", "--local", "3", "--dir", args.dir, "--json", result, *options]
    run = subprocess.run(command, capture_output=True, text=True, check=False)
    if run.returncode != 0:
        sys.exit(f"{name} failed with status {run.returncode}:\n{run.stdout}{run.stderr}")
    report: Json = json.loads(result.read_text())
    return report


def faults(args: argparse.Namespace) -> None:
    times = ["New leaders, ms", "Unavailable, ms", "Slowest ack before, ms"]
    table("Fault", "Victim's other roles", *times, "Acknowledged", "Lost, duplicated, reordered")
    for kind in FAULTS:
        options = ["--duration", f"{args.seconds}s", "--fault", f"{kind}@{args.seconds * 400}ms"]
        reports = [loadgen(args, f"{kind}-{run}", *options) for run in range(args.runs)]
        hits = [report["faults"][0] for report in reports]
        held = {role: sum(role in hit["victim"]["roles"] for hit in hits) for role in ["controller", "Raft leader"]}
        roles = ", ".join(f"{role} in {runs}" for role, runs in held.items() if runs) or "none"
        columns = [
            [hit["anatomy"]["leader_and_isr_ms"] for hit in hits],
            [hit["unavailable_ms"] for hit in hits],
            [hit["latency_ms"]["before"]["ack"]["max"] for hit in hits],
        ]
        counts = ["acked", "lost", "duplicated", "reordered"]
        acked, *wrong = [f"{sum(report['records'][count] for report in reports):,}" for count in counts]
        seen = [spread([value for value in column if value is not None]) for column in columns]
        row([f"`{kind}`", roles, *seen, acked, ", ".join(wrong)])


def latency(args: argparse.Namespace) -> None:
    table("Durability", "Latency, ms", "p50", "p99", "p99.9")
    for durability in ["fsync", "written"]:
        options = ["--duration", f"{args.seconds}s", "-X", f"durability={durability}"]
        reports = [loadgen(args, f"steady-{durability}-{run}", *options) for run in range(3)]
        for kind in ["ack", "end_to_end"]:
            columns = [[report["latency_ms"][kind][p] for report in reports] for p in ["p50", "p99", "p999"]]
            row([f"`{durability}`", kind.replace("_", " "), *(spread(column) for column in columns)])


def throughput(args: argparse.Namespace) -> None:
    limits = {depth: [fio(args.dir, depth, FIO_SECONDS, synced=True)] for depth in [1, 4]}
    report = loadgen(args, "max", "--rate", "max", "--duration", f"{args.seconds * 3}s")
    for depth, rates in limits.items():
        rates.append(fio(args.dir, depth, FIO_SECONDS, synced=True))
    stored = report["throughput"]["stored_mb_per_s"]
    table("Figure", "Value")
    row(["Measured for", f"{report['measured_s']:.0f} s"])
    row(["Acknowledged", f"{report['throughput']['mb_per_s']:,.0f} MB/s"])
    row(["Consumed", f"{report['throughput']['consumed_mb_per_s']:,.0f} MB/s"])
    row(["Stored by the three brokers", f"{stored:,.0f} MB/s"])
    for depth, (before, after) in limits.items():
        share = f"the brokers store {stored / max(before, after):.0%} of the higher"
        row([f"fio, {depth} in flight, before and after", f"{before:,.0f} and {after:,.0f} MB/s: {share}"])
    row(["Broker CPU", f"{report['brokers']['cpu_s_per_gb']:.1f} s per GB acknowledged"])
    row(["Peak memory of one broker", f"{report['brokers']['peak_memory_bytes'] / 1e6:,.0f} MB"])
    row(["Sessions expired", report["brokers"]["sessions_expired"]])


def start_once(args: argparse.Namespace, idle: bool) -> float:
    """Milliseconds until a new broker is ready, or with `idle` the percentage of a core that it then uses."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        listener = f"listeners=PLAINTEXT://127.0.0.1:{free.getsockname()[1]}"
    with tempfile.TemporaryDirectory(dir=args.dir) as home:
        began = time.monotonic()
        command = [args.binary, "serve", "-X", listener]
        with subprocess.Popen(command, cwd=home, stderr=subprocess.PIPE, text=True) as broker:
            try:
                if not any(" is ready on " in line for line in broker.stderr or []):
                    sys.exit("the broker ended before it was ready")
                if not idle:
                    return (time.monotonic() - began) * 1000
                return cores_used([broker.pid], IDLE_SECONDS) * 100
            finally:
                broker.terminate()


def start_up(args: argparse.Namespace) -> None:
    table("Figure", "Value")
    row(["From exec to ready, ms", spread([start_once(args, idle=False) for _ in range(args.runs)])])
    row(["CPU when idle", f"{start_once(args, idle=True):.2f}% of a core"])


PARTS: dict[str, Callable[[argparse.Namespace], None]] = {
    "faults": faults,
    "latency": latency,
    "throughput": throughput,
    "start-up": start_up,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=PARTS, help="one part; may be repeated")
    parser.add_argument("--runs", type=int, default=10, help="of each fault, and of start-up")
    parser.add_argument("--seconds", type=int, default=20, help="of each run; the throughput run takes three times it")
    parser.add_argument("--dir", type=Path, default=ROOT / "target/figures", help="for data, and each run's JSON")
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/millrace")
    args = parser.parse_args()
    args.dir, args.binary = args.dir.resolve(), args.binary.resolve()
    if not os.access(args.binary, os.X_OK):
        sys.exit(f"{args.binary} is missing: run cargo build --release")
    args.dir.mkdir(parents=True, exist_ok=True)
    for part in args.only or PARTS:
        PARTS[part](args)


if __name__ == "__main__":
    main()
