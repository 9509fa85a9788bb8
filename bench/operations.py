#!/usr/bin/env python3
"""Measures a rolling restart, and a cluster with very many partitions, and prints the figures as Markdown.

Each part starts three brokers of its own. Nothing else should run meanwhile. It fails if a record is lost.
"""

import argparse
import contextlib
import json
import os
import random
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from figures import ROOT, Json, loadgen, row, table
from versus.results import spread

BROKERS = 3
PATIENCE_S = 40
TOPIC = "wide"


@dataclass
class Cluster:
    binary: Path
    home: Path
    port: int

    def command(self, *words: str) -> list[str]:
        brokers = ",".join(f"127.0.0.1:{self.port + broker}" for broker in range(BROKERS))
        return [str(self.binary), *words, "-b", brokers, "--timeout-ms", str(PATIENCE_S * 1000)]

    def run(self, *words: str) -> str:
        run = subprocess.run(self.command(*words), capture_output=True, text=True, timeout=2 * PATIENCE_S, check=False)
        if run.returncode != 0:
            sys.exit(f"millrace {' '.join(words)} failed with status {run.returncode}:\n{run.stderr}")
        return run.stdout

    def ask(self, *words: str) -> Json:
        answer: Json = json.loads(self.run(*words, "--format", "json"))
        return answer

    def wait_for_partitions(self, what: str, wanted: Callable[[Json], bool]) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while not all(map(wanted, self.ask("topic", "describe", TOPIC)["partitions"])):
            if time.monotonic() > deadline:
                sys.exit(f"after {PATIENCE_S} s, not every partition {what}")
            time.sleep(0.05)

    def wait_for_records(self, count: int) -> None:
        self.wait_for_partitions(f"holds exactly {count} records", lambda state: state["high_watermark"] == count)

    def kill(self, broker: int) -> None:
        os.kill(int((self.home / f"broker-{broker}/pid").read_text()), signal.SIGKILL)


def free_ports() -> int:
    """The first of a hundred, below those that the kernel gives to outgoing connections."""
    for first in random.sample(range(10_000, 30_000, 100), 50):
        with contextlib.suppress(OSError):
            for port in range(first, first + 100):
                socket.create_server(("127.0.0.1", port)).close()
            return first
    sys.exit("found no hundred free ports in a row")


@contextlib.contextmanager
def started(args: argparse.Namespace) -> Iterator[Cluster]:
    with tempfile.TemporaryDirectory(dir=args.dir) as home:
        cluster = Cluster(args.binary, Path(home), free_ports())
        command = [args.binary, "cluster", "--brokers", str(BROKERS), "--dir", home, "--port", str(cluster.port)]
        with subprocess.Popen([*command, "--log-level", "error"], stdout=subprocess.PIPE, text=True) as process:
            try:
                if not any(line.startswith("ready") for line in process.stdout or []):
                    sys.exit("the cluster ended before it was ready")
                yield cluster
            finally:
                process.terminate()


def create(args: argparse.Namespace, cluster: Cluster) -> float:
    """Seconds until every replica exists and every leader serves."""
    began = time.monotonic()
    cluster.run("topic", "create", TOPIC, "-p", str(args.partitions), "-r", str(BROKERS))
    cluster.wait_for_partitions("has all its replicas", lambda state: len(state["logs"]) == BROKERS)
    return time.monotonic() - began


def fail_over(args: argparse.Namespace, controller: bool) -> float:
    """Milliseconds from a SIGKILL until a running producer has had a further record acknowledged by every partition."""
    records = ({"partition": index, "value": "x" * 100} for index in range(args.partitions))
    lines = "".join(json.dumps(record) + "\n" for record in records).encode()
    with started(args) as cluster:
        create(args, cluster)
        with subprocess.Popen(cluster.command("produce", TOPIC, "--format", "json"), stdin=subprocess.PIPE) as producer:
            try:
                assert producer.stdin
                producer.stdin.write(lines)
                producer.stdin.flush()
                cluster.wait_for_records(1)
                cluster.run("cluster", "health", "--wait", f"{PATIENCE_S}s")
                victim = (cluster.ask("cluster", "info")["controller"] + (0 if controller else 1)) % BROKERS
                began = time.monotonic()
                cluster.kill(victim)
                producer.stdin.write(lines)
                producer.stdin.close()
                # Without a timeout, which would poll. The producer has its own.
                if producer.wait() != 0:
                    sys.exit("a send failed")
                taken = time.monotonic() - began
            finally:
                producer.kill()
        cluster.wait_for_records(2)
        return taken * 1000


def rolling_restart(args: argparse.Namespace) -> None:
    faults = [f"--fault=restart@{(turn + 1) * args.interval}s" for turn in range(BROKERS)]
    options = ["--rate", str(args.rate), "--duration", f"{(BROKERS + 1) * args.interval}s", *faults]
    reports = [loadgen(args, f"rolling-restart-{run}", *options) for run in range(args.runs)]
    failed, acked = (sum(report["records"][count] for report in reports) for count in ["failed", "acked"])
    row(["Rolling restart: failed sends", f"{failed:,} of {failed + acked:,}", "none"])
    longest = [max(fault["unavailable_ms"] for fault in report["faults"]) for report in reports]
    row(["Rolling restart: longest that a partition is unavailable, ms", spread(longest), "100"])


def creation(args: argparse.Namespace) -> None:
    def once() -> float:
        with started(args) as cluster:
            return create(args, cluster)

    row([f"{args.partitions:,} partitions: creation, s", spread([once() for _ in range(args.runs)]), "10"])


def kill(args: argparse.Namespace, controller: bool) -> None:
    victim = "the controller" if controller else "another broker"
    times = [fail_over(args, controller) for _ in range(args.runs)]
    row([f"{args.partitions:,} partitions: from SIGKILL of {victim} to a write on each, ms", spread(times), "1,000"])


PARTS: dict[str, Callable[[argparse.Namespace], None]] = {
    "rolling-restart": rolling_restart,
    "creation": creation,
    "kill-controller": lambda args: kill(args, controller=True),
    "kill-broker": lambda args: kill(args, controller=False),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=PARTS, help="one part; may be repeated")
    parser.add_argument("--runs", type=int, default=3, help="of each part")
    parser.add_argument("--partitions", type=int, default=10_000, help="of three replicas each")
    parser.add_argument("--rate", type=int, default=20_000, help="records a second during the rolling restart")
    parser.add_argument("--interval", type=int, default=5, help="seconds from one restart to the next")
    parser.add_argument("--dir", type=Path, default=ROOT / "target/operations", help="for data, and each run's JSON")
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/millrace")
    args = parser.parse_args()
    args.dir, args.binary = args.dir.resolve(), args.binary.resolve()
    if not os.access(args.binary, os.X_OK):
        sys.exit(f"{args.binary} is missing: run cargo build --release")
    if min(args.runs, args.partitions, args.rate, args.interval) < 1:
        parser.error("--runs, --partitions, --rate and --interval must be at least 1")
    args.dir.mkdir(parents=True, exist_ok=True)
    table("Figure", "Median (least to most)", "Target")
    for part in args.only or PARTS:
        PARTS[part](args)


if __name__ == "__main__":
    main()
