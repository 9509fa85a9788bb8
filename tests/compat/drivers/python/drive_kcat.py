"""Drives kcat, which is an old librdkafka. Each job is a process."""

import json
import re
import subprocess
import sys
import threading
from collections.abc import Callable

from jobs import Job, serve

PROCESSES: list[subprocess.Popen[bytes]] = []


def version(job: Job) -> str:
    banner = subprocess.run(["kcat", "-V"], capture_output=True, text=True, check=True).stdout
    return "{} (librdkafka {})".format(*re.findall(r"Version (\S+).*librdkafka (\S+)", banner)[0])


def run(job: Job, arguments: list[str], steer: Callable[[subprocess.Popen[bytes]], None]) -> None:
    """Reports what kcat prints, while `steer` feeds it and makes it end."""
    pipe = subprocess.PIPE
    # Without -E it gives up as soon as it has no connection, even for a moment.
    process = subprocess.Popen(["kcat", "-b", job["brokers"], "-E", *arguments], stdin=pipe, stdout=pipe, stderr=pipe)
    PROCESSES.append(process)

    def read_records() -> None:
        for record in map(json.loads, process.stdout or []):
            flat = record.get("headers", [])
            position = {"partition": record["partition"], "offset": record["offset"], "timestamp": record["ts"]}
            headers = list(zip(flat[::2], flat[1::2], strict=True))
            job.report("record", key=record["key"], value=record["payload"], headers=headers, **position)

    records = threading.Thread(target=read_records)
    records.start()
    threading.Thread(target=steer, args=[process]).start()
    last = ""
    for line in map(bytes.decode, process.stderr or []):
        if delivered := re.search(r"Message delivered to partition 0 \(offset (-?\d+)\)", line):
            job.report("acked", offset=int(delivered[1]))
            continue
        if rebalanced := re.search(r"rebalanced \(memberid .*\): (assigned|revoked): (.*)", line):
            owned = re.findall(r"\[(\d+)\]", rebalanced[2]) if rebalanced[1] == "assigned" else []
            job.report("owns", partitions=list(map(int, owned)))
        sys.stderr.write(last := line)
    records.join()
    if process.wait() != 0:
        raise RuntimeError(f"kcat ended with status {process.returncode}: {last}")


def produce(job: Job) -> None:
    def feed(process: subprocess.Popen[bytes]) -> None:
        assert process.stdin
        with process.stdin as lines:
            for key, value in job.records():
                lines.write((key or b"") + b"\t" + (value or b"") + b"\n")
                lines.flush()

    options = ["-P", "-t", job["topic"], "-p", "0", "-K", "\t", "-Z", "-vv", "-X", "enable.idempotence=true"]
    options += ["-X", f"compression.codec={job['codec']}"]
    run(job, options + [word for name, value in job["headers"] for word in ["-H", f"{name}={value}"]], feed)


def read(job: Job, arguments: list[str]) -> None:
    def stop(process: subprocess.Popen[bytes]) -> None:
        job.stopped.wait()
        process.terminate()

    run(job, ["-J", "-u", *arguments], stop)


def consume(job: Job) -> None:
    start = f"s@{job['time']}" if "time" in job.fields else str(job["offset"])
    read(job, ["-C", "-t", job["topic"], "-p", "0", "-o", start])


def join(job: Job) -> None:
    settings = ["auto.offset.reset=earliest", "auto.commit.interval.ms=200", "heartbeat.interval.ms=300"]
    if "assignor" in job.fields:
        settings.append(f"partition.assignment.strategy={job['assignor']}")
    read(job, [*(word for setting in settings for word in ["-X", setting]), "-G", job["group"], job["topic"]])


def kill_all() -> None:
    for process in PROCESSES:
        process.kill()


serve(version, produce, consume, join, clean_up=kill_all)
