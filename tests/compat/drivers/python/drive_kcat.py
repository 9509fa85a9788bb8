"""Drives kcat, which is an old librdkafka. Each job is a process."""

import json
import re
import subprocess
import sys
from typing import Any

from .jobs import Job, serve


def version(job: Job) -> str:
    banner = subprocess.run(["kcat", "-V"], capture_output=True, text=True, check=True).stdout
    return "{} (librdkafka {})".format(*re.findall(r"Version (\S+).*librdkafka (\S+)", banner)[0])


def impatient_kcat(job: Job, *settings: str) -> list[str]:
    every = [*settings, *(f"{name}={value}" for name, value in job["settings"].items())]
    return ["kcat", "-b", job["brokers"], *(word for setting in every for word in ["-X", setting])]


def kcat(job: Job, *settings: str) -> list[str]:
    # Without -E it gives up as soon as it has no connection, even for a moment.
    return [*impatient_kcat(job, *settings), "-E"]


def produce(job: Job) -> None:
    def log(line: str) -> None:
        if delivered := re.search(r"Message delivered to partition 0 \(offset (-?\d+)\)", line):
            job.report("acked", offset=int(delivered[1]))
        else:
            sys.stderr.write(line)

    command = kcat(job, "enable.idempotence=true", f"compression.codec={job['codec']}")
    command += ["-P", "-t", job["topic"], "-p", "0", "-K", "\t", "-Z", "-vv"]
    command += [word for name, value in job["headers"] for word in ["-H", f"{name}={value}"]]
    job.spawn(command, on_log=log, lines=((key or b"") + b"\t" + (value or b"") for key, value in job.records()))


def read(job: Job, command: list[str], *arguments: str) -> None:
    def report(record: Any) -> None:
        flat = record.get("headers", [])
        position = {"partition": record["partition"], "offset": record["offset"], "timestamp": record["ts"]}
        headers = list(zip(flat[::2], flat[1::2], strict=True))
        job.report("record", key=record["key"], value=record["payload"], headers=headers, **position)

    job.spawn([*command, "-J", "-u", *arguments], report)


def consume(job: Job) -> None:
    start = f"s@{job['time']}" if "time" in job.fields else str(job["offset"])
    read(job, kcat(job), "-C", "-t", job["topic"], "-p", "0", "-o", start)


def join(job: Job) -> None:
    command = kcat(job, "auto.offset.reset=earliest", "auto.commit.interval.ms=1000", "heartbeat.interval.ms=300")
    read(job, command, "-G", job["group"], job["topic"])


def topics(job: Job) -> list[str]:
    done = subprocess.run([*impatient_kcat(job), "-L", "-J"], capture_output=True, text=True)
    if done.returncode != 0:
        raise RuntimeError(done.stderr)
    return [topic["topic"] for topic in json.loads(done.stdout)["topics"]]


serve(version, produce, consume, join, topics)
