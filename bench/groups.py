#!/usr/bin/env python3
"""Measures how long a group takes to settle after a member joins, and prints the times as Markdown.

The members are `millrace consume` processes. The clock runs from the start of the last one's process until every
partition has one owner and every member its share, with the committed offsets fetched. It fails if any join takes
longer than a heartbeat interval plus 200 ms.
"""

import argparse
import os
import queue
import random
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parent.parent
ASSIGNORS = ["range", "roundrobin", "sticky", "cooperative-sticky"]
ALLOWANCE_MS = 200
PATIENCE_S = 120

Process = subprocess.Popen[str]


class Group:
    def __init__(self, args: argparse.Namespace, assignor: str) -> None:
        self.partitions: int = args.partitions
        self.command = [args.binary, "consume", "t", "-b", f"127.0.0.1:{args.port}", "--group", assignor]
        self.command += ["--assignor", assignor, "--heartbeat-ms", str(args.heartbeat_ms), "--show-rebalances"]
        self.shares: dict[Process, set[str]] = {}
        self.lines: queue.Queue[tuple[Process, float, str]] = queue.Queue()

    def join(self) -> Process:
        member = subprocess.Popen(self.command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        self.shares[member] = set()
        threading.Thread(target=self.listen, args=[member], daemon=True).start()
        return member

    def listen(self, member: Process) -> None:
        for line in member.stderr or []:
            self.lines.put((member, time.monotonic(), line.strip()))

    def leave(self, member: Process) -> None:
        del self.shares[member]
        member.terminate()
        if member.wait() != 0:
            sys.exit("a member did not leave cleanly")

    def kill(self) -> None:
        for member in self.shares:
            member.kill()
            member.wait()

    def is_settled(self) -> bool:
        sizes = [len(share) for share in self.shares.values()]
        owned = len(set().union(*self.shares.values()))
        return sum(sizes) == owned == self.partitions and max(sizes) - min(sizes) <= 1

    def settle(self) -> float:
        """Returns when the line came that completed the rebalance."""
        last = 0.0
        while not self.is_settled():
            try:
                member, at, line = self.lines.get(timeout=PATIENCE_S)
            except queue.Empty:
                sys.exit(f"the group did not settle: its shares are {[len(it) for it in self.shares.values()]}")
            verb, _, numbers = line.partition(" ")
            partitions, last = set(numbers.split(",")) - {""}, max(last, at)
            if verb not in ("assigned", "revoked", "lost"):
                print(line, file=sys.stderr)
            elif member in self.shares and verb == "assigned":
                self.shares[member] |= partitions
            elif member in self.shares:
                self.shares[member] -= partitions
        return last


def measure(args: argparse.Namespace, assignor: str) -> list[float]:
    group, times = Group(args, assignor), []
    try:
        for _ in range(args.members - 1):
            group.join()
        for _ in range(args.runs):
            group.settle()
            # A join must fall anywhere between two heartbeats, and after the brisk ones that follow a rebalance.
            time.sleep(args.heartbeat_ms / 1000 * random.uniform(4, 5))
            began = time.monotonic()
            member = group.join()
            times.append((group.settle() - began) * 1000)
            group.leave(member)
    finally:
        group.kill()
    return times


def start_cluster(args: argparse.Namespace, stack: ExitStack) -> None:
    home = stack.enter_context(tempfile.TemporaryDirectory(dir=args.dir))
    command = [args.binary, "cluster", "--brokers", "3", "--dir", home, "--port", str(args.port)]
    cluster = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
    stack.callback(cluster.terminate)
    if not any(line.startswith("ready") for line in cluster.stdout or []):
        sys.exit("the cluster ended before it was ready")
    create = [args.binary, "topic", "create", "t", "-p", str(args.partitions), "-b", f"127.0.0.1:{args.port}"]
    subprocess.run(create, check=True, stdout=subprocess.DEVNULL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--assignor", action="append", choices=ASSIGNORS, help="may be repeated; all by default")
    parser.add_argument("--members", type=int, default=10, help="with the one that joins")
    parser.add_argument("--partitions", type=int, default=1000)
    parser.add_argument("--heartbeat-ms", type=int, default=500)
    parser.add_argument("--runs", type=int, default=10, help="joins for each assignor")
    parser.add_argument("--port", type=int, default=19400, help="the first of 100 that the cluster may use")
    parser.add_argument("--dir", type=Path, default=ROOT / "target/figures", help="for data")
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/millrace")
    args = parser.parse_args()
    if not 2 <= args.members <= args.partitions or args.runs < 1:
        parser.error("give at least 2 members, a partition for each, and 1 run")
    if not os.access(args.binary, os.X_OK):
        sys.exit(f"{args.binary} is missing: run cargo build --release")
    args.dir.mkdir(parents=True, exist_ok=True)

    target_ms, worst_ms = args.heartbeat_ms + ALLOWANCE_MS, 0.0
    with ExitStack() as stack:
        start_cluster(args, stack)
        print(f"{args.members} members, {args.partitions} partitions, heartbeats every {args.heartbeat_ms} ms\n")
        print("| Assignor | Least, ms | Median, ms | Most, ms | Target, ms |\n|---|---|---|---|---|")
        for assignor in args.assignor or ASSIGNORS:
            times = measure(args, assignor)
            worst_ms = max(worst_ms, *times)
            cells = " | ".join(f"{figure:.0f}" for figure in (min(times), median(times), max(times), target_ms))
            print(f"| {assignor} | {cells} |", flush=True)
    if worst_ms > target_ms:
        sys.exit(f"a join took {worst_ms:.0f} ms to settle, over the target of {target_ms} ms")


if __name__ == "__main__":
    main()
