"""Drives the `millrace` command that the argument names, which speaks the native protocol. It reports no `acked`."""

import json
import sys
from typing import Any

from .jobs import Job, decode, serve


def millrace(job: Job, command: str, *options: str) -> list[str]:
    return [sys.argv[1], command, job["topic"], "--brokers", job["brokers"], "--format", "json", *options]


def produce(job: Job) -> None:
    command = millrace(job, "produce", "--partition", "0", "--compression", job["codec"])
    command += [f"--header={name}={value}" for name, value in job["headers"]]
    records = ({"key": decode(key), "value": decode(value)} for key, value in job.records())
    job.spawn(command, lines=(json.dumps(record).encode() for record in records))


def read(job: Job, *options: str) -> None:
    def report(record: Any) -> None:
        job.report("record", **record | {"headers": [(entry["key"], entry["value"]) for entry in record["headers"]]})

    job.spawn(millrace(job, "consume", *options), report)


def consume(job: Job) -> None:
    read(job, "--partition", "0", "--from", str(job["offset"]))


def join(job: Job) -> None:
    read(job, "--group", job["group"], "--assignor", job["assignor"], "--heartbeat-ms", "300")


serve(produce, consume, join)
