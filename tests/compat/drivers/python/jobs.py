"""What the drivers in Python share. driver.py describes the interface."""

import json
import os
import queue
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any

OUTPUT = threading.Lock()


def encode(text: str | None) -> bytes | None:
    return None if text is None else text.encode()


def decode(data: bytes | None) -> str | None:
    return None if data is None else data.decode()


class Job:
    def __init__(self, fields: dict[str, Any]) -> None:
        self.fields = fields
        self.inbox: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self.stopped = threading.Event()

    def __getitem__(self, name: str) -> Any:
        return self.fields[name]

    def records(self) -> Iterator[tuple[bytes | None, bytes | None]]:
        while "stop" not in (message := self.inbox.get()):
            yield from ((encode(record["key"]), encode(record["value"])) for record in message["records"])

    def headers(self) -> list[tuple[str, bytes]]:
        return [(name, value.encode()) for name, value in self["headers"]]

    def report(self, event: str, **details: object) -> None:
        with OUTPUT:
            print(json.dumps({"job": self["job"], "event": event, **details}), flush=True)

    def report_record(
        self, key: bytes | None, value: bytes | None, headers: Iterable[tuple[str, bytes]], **position: int
    ) -> None:
        texts = [(name, decode(data)) for name, data in headers]
        self.report("record", key=decode(key), value=decode(value), headers=texts, **position)

    def fail(self, error: object) -> None:
        self.report("failed", error=repr(error))

    def run(self, command: Callable[["Job"], object]) -> None:
        try:
            self.report("done", result=command(self))
        except Exception as error:
            traceback.print_exc()
            self.fail(error)


def serve(*commands: Callable[[Job], object], clean_up: Callable[[], None] = lambda: None) -> None:
    """Each function is named after its command."""
    named, jobs = {command.__name__: command for command in commands}, {}
    for message in map(json.loads, sys.stdin):
        if "command" in message:
            job = jobs[message["job"]] = Job(message)
            threading.Thread(target=job.run, args=[named[message["command"]]]).start()
        else:
            jobs[message["job"]].inbox.put(message)
            if "stop" in message:
                jobs[message["job"]].stopped.set()
    clean_up()
    os._exit(0)
