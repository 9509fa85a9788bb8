#!/usr/bin/env python3
"""Commits offsets to a few keys of one group, then measures how far the cleaner shrinks __consumer_offsets.

The brokers have default settings, and each commit is a request of its own. It fails if the topic stays too large, or if
a restart of every broker loses a key's last commit.
"""

import argparse
import selectors
import socket
import struct
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from io import BytesIO
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT / "tests"))

from compat import wire  # noqa: E402
from compat.checks import PATIENCE_S, Failure, eventually, expect  # noqa: E402
from compat.cluster import Cluster, Millrace  # noqa: E402
from compat.probe import Probe  # noqa: E402

GROUP = "commits"
LIMIT_MB = 32


class Committer:
    """A connection that commits 1, 2, 3 and so on to one partition."""

    def __init__(self, port: int, topic: str, index: int) -> None:
        self.socket = socket.create_connection(("127.0.0.1", port), PATIENCE_S)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.offset = 0
        api, marker = wire.OFFSET_COMMIT, 0x7172737475767778
        head = struct.pack(">hhi", api.key, api.version, 0) + wire.encode("str", "bench")
        body = wire.encode(wire.parse(api.request), {"group": GROUP} | wire.one(topic, index=index, offset=marker))
        self.before, self.after = wire.encode("bytes", head + body).split(marker.to_bytes(8))
        success = wire.encode(wire.parse(api.response), wire.one(topic, index=index))
        self.success = wire.encode("bytes", bytes(4) + success)

    def send(self) -> None:
        self.offset += 1
        self.socket.sendall(self.before + self.offset.to_bytes(8) + self.after)

    def receive(self) -> None:
        response = b""
        while len(response) < len(self.success):
            if not (piece := self.socket.recv(len(self.success) - len(response))):
                raise Failure("the coordinator closed a connection")
            response += piece
        if response != self.success:
            raise Failure(
                f"a commit failed: {wire.decode(wire.parse(wire.OFFSET_COMMIT.response), BytesIO(response[8:]))}"
            )


def commit(port: int, topic: str, keys: int, each: int) -> None:
    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        for index in range(keys):
            committer = Committer(port, topic, index)
            selector.register(stack.enter_context(committer.socket), selectors.EVENT_READ, committer)
            committer.send()
        while selector.get_map():
            if not (ready := selector.select(PATIENCE_S)):
                raise Failure(f"no commit was answered in {PATIENCE_S} s")
            for key, _ in ready:
                key.data.receive()
                if key.data.offset < each:
                    key.data.send()
                else:
                    selector.unregister(key.fileobj)


def coordinator(cluster: Cluster) -> int:
    """Its port, or -1."""
    return int(wire.call(cluster.ports[0], wire.FIND_COORDINATOR, {"key": GROUP})["port"])


def committed(cluster: Cluster, topic: str, keys: int) -> list[int]:
    """The first answer without an error."""
    request = {"group": GROUP, "topics": [{"name": topic, "partitions": list(range(keys))}]}
    answers = []

    def is_answered() -> bool:
        if (port := coordinator(cluster)) < 0:
            return False
        answers.append(wire.call(port, wire.OFFSET_FETCH, request))
        return wire.error(answers[-1]) == 0

    eventually("an answer from the coordinator", is_answered, True)
    return [partition["offset"] for partition in answers[-1]["topics"][0]["partitions"]]


def size_mb(cluster: Cluster) -> float:
    """On the broker that has most, with indexes and preallocated space."""
    sizes = dict.fromkeys(cluster.ids, 0)
    for broker in cluster.ids:
        for file in cluster.data(broker).glob("__consumer_offsets-*/*"):
            with suppress(FileNotFoundError):
                status = file.stat()
                sizes[broker] += max(status.st_size, status.st_blocks * 512)
    return max(sizes.values()) / 1e6


def measure(cluster: Cluster, keys: int, each: int, wait_s: float) -> None:
    topic = Probe(cluster).create("commits", keys)
    expect("the offsets at first", committed(cluster, topic, keys), [-1] * keys)
    began = time.monotonic()
    commit(coordinator(cluster), topic, keys, each)
    ended = time.monotonic()
    print(f"{keys * each:,} commits to {keys} keys in {ended - began:.1f} s ({keys * each / (ended - began):,.0f}/s)")
    print(f"__consumer_offsets at the last commit: {size_mb(cluster):.2f} MB a broker", flush=True)
    time.sleep(wait_s)
    size = size_mb(cluster)
    print(f"__consumer_offsets {wait_s:g} s later: {size:.2f} MB a broker (the limit is {LIMIT_MB})")
    if not 0 < size < LIMIT_MB:
        raise Failure(f"__consumer_offsets takes {size:.2f} MB")

    for broker in cluster.ids:
        cluster.kill(broker)
    cluster.start(*cluster.ids)
    expect("the offsets after a restart", committed(cluster, topic, keys), [each] * keys)
    print("every key has its last commit after all brokers were killed")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/millrace")
    parser.add_argument("--brokers", type=int, default=3)
    parser.add_argument("--commits", type=int, default=1_000_000)
    parser.add_argument("--keys", type=int, default=100)
    parser.add_argument("--wait", type=float, default=30, help="seconds that the cleaner gets after the last commit")
    options = parser.parse_args()
    if not (0 < options.keys <= options.commits and options.brokers > 0 and options.wait >= 0):
        parser.error("it needs a broker, a key, a commit for each key, and a wait of 0 or more")
    try:
        with (
            tempfile.TemporaryDirectory(dir=ROOT / "target") as directory,
            Cluster(Millrace(options.binary), Path(directory), {}, options.brokers) as cluster,
        ):
            measure(cluster, options.keys, options.commits // options.keys, options.wait)
    except (Failure, OSError) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
