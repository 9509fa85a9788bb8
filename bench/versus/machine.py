"""What this machine can do, and what its processes use. As a program, it drops a directory from the page cache."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from pathlib import Path


def fio(directory: Path, in_flight: int, seconds: float, *, synced: bool) -> float:
    """MB/s of sequential, direct 1 MiB writes to a preallocated file."""
    with tempfile.TemporaryDirectory(dir=directory) as scratch:
        job = f"--name=limit --rw=write --bs=1M --size=16G --direct=1 --runtime={seconds * 1000:.0f}ms"
        engine = f"--sync={'dsync' if synced else 'none'} --ioengine=io_uring --iodepth={in_flight}"
        command = ["fio", *job.split(), *engine.split(), "--output-format=json"]
        run = subprocess.run(command, cwd=scratch, capture_output=True, check=True)
    return float(json.loads(run.stdout)["jobs"][0]["write"]["bw_bytes"]) / 1e6


def loopback(seconds: float) -> float:
    """MB/s over one TCP connection."""

    def send() -> None:
        block = bytes(1 << 20)
        with sender:
            while time.monotonic() < began + seconds:
                sender.sendall(block)

    with socket.create_server(("127.0.0.1", 0)) as server:
        sender = socket.create_connection(server.getsockname())
        receiver, _ = server.accept()
    buffer, total, began = bytearray(1 << 20), 0, time.monotonic()
    threading.Thread(target=send, daemon=True).start()
    with receiver:
        while count := receiver.recv_into(buffer):
            total += count
    return total / 1e6 / (time.monotonic() - began)


def cores() -> int:
    return len(os.sched_getaffinity(0))


def cpu_seconds(pids: Iterable[int]) -> float:
    """Of all their threads, past and present, by Linux's clock for each process."""
    return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids)


def cores_used(pids: list[int], seconds: float) -> float:
    before = cpu_seconds(pids)
    time.sleep(seconds)
    return (cpu_seconds(pids) - before) / seconds


def resident_mb(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def files_under(directory: Path) -> Iterator[Path]:
    for parent, _, names in os.walk(directory):
        yield from (Path(parent, name) for name in names)


def disk_mb(directory: Path) -> float:
    blocks = 0
    for file in files_under(directory):
        with contextlib.suppress(FileNotFoundError):
            blocks += file.stat().st_blocks
    return blocks * 512 / 1e6


def evict(directory: Path) -> None:
    # Only clean pages can be dropped.
    os.sync()
    for path in files_under(directory):
        with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def describe() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), os.uname().machine)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30
    return f"{model}, {cores()} cores, {memory:.0f} GiB, Linux {os.uname().release}"


def newest_jdk() -> Path | None:
    def version(release: Path) -> list[int]:
        return [int(part) for part in jdk_version(release.parent).split(".") if part.isdigit()]

    found = sorted(Path("/usr/lib/jvm").glob("*/release"), key=version)
    return found[-1].parent if found else None


def jdk_version(home: Path) -> str:
    lines = (home / "release").read_text().splitlines() if (home / "release").exists() else []
    return next((line.split("=")[1].strip('"') for line in lines if line.startswith("JAVA_VERSION=")), "unknown")


if __name__ == "__main__":
    evict(Path(sys.argv[1]))
