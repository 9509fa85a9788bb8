"""The interface of the drivers, which are one long-lived process for each client.

Both directions carry a JSON object a line, whose `job` is a number. Jobs run at the same time. The first line of a job
has `brokers`, a `command` and that command's fields. Later ones have `records`, and the last has `stop`.

    version  `result` is the client's version.
    produce  Writes each of the `records` (key, value) that it is sent to partition 0 of `topic`, idempotently, with
             `codec` and `headers`. Reports `acked` with the `offset` of each. Flushes when it is stopped.
    consume  Reads partition 0 of `topic` from `offset`, or from `time` if that is given, until it is stopped.
             Reports each `record` with its partition, offset, timestamp, key, value and headers.
    join     Reads `topic` in `group` until it is stopped, from the start unless the group has committed, and commits
             automatically. Reports each `record`. Java takes any `assignor`, and franz-go takes `range`.
    transact A producer with the transactional `id` and `timeout` in ms. Each later line has a `step`: init, begin,
             commit, abort, or write, to flush `value` to partition 0 of `topic`. Reports `step`, with any `error`.
    copy     Reads `count` records of `topic` in `group`. In one transaction of `id`, writes them to `to` and commits
             the group's offsets. Ends that with the `step` commit or abort.
    topics   `result` has the names of all that it may see.
    admin    Does `action` to the topic or group `name`: create (with 2 partitions), grow (to 3), set (retention.ms
             to `value`), get (`result` is retention.ms), delete, list-groups (`result` has their names),
             describe-group (`result` is its number of members) or delete-group.
    tool     Java only: runs the main method of `class` with `arguments`. `result` has its `status` and `output`.

A report's kind is in `event`. A job ends with `done`, which has any `result`, or with `failed` and an `error`. The
drivers of Java and librdkafka hand any `settings` to their clients, and franz-go heeds `isolation.level` there.
"""

import itertools
import json
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from .checks import PATIENCE_S, Failure, brief, expect
from .records import Record

Event = dict[str, Any]


class Job:
    def __init__(self, write: Callable[[Event], None], title: str) -> None:
        self.write, self.title = write, title
        self.events: list[Event] = []
        self.counts: Counter[str] = Counter()
        self.end: Event | None = None
        self.changed = threading.Condition()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is None:
            self.stop()
        else:
            self.write({"stop": True})

    def receive(self, event: Event) -> None:
        with self.changed:
            self.events.append(event | {"at": time.monotonic()})
            self.counts[event["event"]] += 1
            if event["event"] in ("done", "failed"):
                self.end = self.end or event
            self.changed.notify_all()

    def seen(self, kind: str) -> list[Event]:
        if self.end and self.end["event"] == "failed":
            raise Failure(f"{self.title} failed: {self.end['error']}")
        return [event for event in self.events if event["event"] == kind]

    def wait(self, kind: str, count: int, patience_s: float = PATIENCE_S) -> list[Event]:
        with self.changed:
            self.changed.wait_for(lambda: self.end or self.counts[kind] >= count, patience_s)
        if len(seen := self.seen(kind)) < count:
            raise Failure(f"{self.title} reported {len(seen)} of {count} `{kind}`, and last {brief(self.events[-1:])}")
        return seen

    def send(self, records: Iterable[Record]) -> None:
        self.write({"records": [{"key": record.key, "value": record.value} for record in records]})

    def attempt(self, step: str, **fields: object) -> str | None:
        """The client's error, if there is one."""
        count = self.counts["step"] + 1
        self.write({"step": step, **fields})
        error: str | None = self.wait("step", count)[-1].get("error")
        return error

    def take(self, step: str, **fields: object) -> None:
        expect(f"the error from {step} in {self.title}", self.attempt(step, **fields), None)

    def error(self) -> str | None:
        """Stops a job that may fail."""
        self.write({"stop": True})
        with self.changed:
            if not (end := self.changed.wait_for(lambda: self.end, PATIENCE_S)):
                raise Failure(f"{self.title} did not end")
        return end.get("error")

    def records(self) -> list[Record]:
        return [Record.from_json(event) for event in self.seen("record")]

    def stop(self) -> Any:
        self.write({"stop": True})
        return self.wait("done", 1)[0].get("result")


class Driver:
    """The client's own log goes to `directory/NAME.log`."""

    def __init__(self, name: str, command: list[str], brokers: str, directory: Path) -> None:
        self.name, self.brokers, self.log = name, brokers, directory / f"{name}.log"
        self.jobs: dict[int, Job] = {}
        self.numbers, self.writing = itertools.count(), threading.Lock()
        with self.log.open("w") as log:
            pipe = subprocess.PIPE
            self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, text=True)
        threading.Thread(target=self.listen, daemon=True).start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # At the end of its input a driver stops whatever it has started.
        with suppress(OSError, subprocess.TimeoutExpired):
            assert self.process.stdin
            self.process.stdin.close()
            self.process.wait(5)
        self.process.kill()
        self.process.wait()

    def listen(self) -> None:
        for line in self.process.stdout or []:
            event = json.loads(line)
            self.jobs[event["job"]].receive(event)
        for job in list(self.jobs.values()):
            job.receive({"event": "failed", "error": f"the driver ended: see {self.log}"})

    def write(self, message: Event) -> None:
        try:
            with self.writing:
                print(json.dumps(message), file=self.process.stdin, flush=True)
        except (OSError, ValueError) as error:
            raise Failure(f"the driver of {self.name} ended: see {self.log}") from error

    def start(self, command: str, **fields: object) -> Job:
        number = next(self.numbers)
        title = f"{self.name}'s {command} {fields.get('topic') or fields.get('action') or ''}".strip()
        job = self.jobs[number] = Job(lambda message: self.write({"job": number, **message}), title)
        job.write({"command": command, "brokers": self.brokers, "settings": {}, **fields})
        return job

    def ask(self, command: str, **fields: object) -> Any:
        return self.start(command, **fields).stop()

    def producer(self, topic: str, **fields: object) -> Job:
        defaults: Event = {"topic": topic, "codec": "none", "headers": []}
        return self.start("produce", **defaults | fields)

    def read(self, topic: str, count: int, **start: object) -> list[Record]:
        """At least `count` records of partition 0."""
        with self.start("consume", topic=topic, **start) as job:
            job.wait("record", count)
        return job.records()
