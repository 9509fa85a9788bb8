"""What the drivers in Python share. driver.py describes the interface."""

import json
import os
import queue
import signal
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable, Iterable, Iterator
from typing import Any

OUTPUT = threading.Lock()
PROCESSES: list[subprocess.Popen[bytes]] = []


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

    def spawn(
        self,
        command: list[str],
        on_record: Callable[[Any], None] = lambda _: None,
        on_log: Callable[[str], object] = sys.stderr.write,
        lines: Iterable[bytes] | None = None,
    ) -> None:
        """Runs a command that prints JSON lines, until it has been fed `lines`, or else until the job is stopped."""
        pipe = subprocess.PIPE
        process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe)
        PROCESSES.append(process)

        def steer() -> None:
            if lines is None:
                self.stopped.wait()
                return process.terminate()
            assert process.stdin
            with process.stdin as sink:
                for line in lines:
                    sink.write(line + b"\n")
                    sink.flush()

        def read() -> None:
            for line in process.stdout or []:
                on_record(json.loads(line))

        reader, last = threading.Thread(target=read), ""
        reader.start()
        threading.Thread(target=steer).start()
        for last in map(bytes.decode, process.stderr or []):
            on_log(last)
        reader.join()
        if process.wait() not in (0, -signal.SIGTERM, 128 + signal.SIGTERM):
            raise RuntimeError(f"{command[0]} ended with status {process.returncode}: {last}")

    def run(self, command: Callable[["Job"], object]) -> None:
        try:
            self.report("done", result=command(self))
        except Exception as error:
            traceback.print_exc()
            self.fail(error)


def serve(*commands: Callable[[Job], object]) -> None:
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
    for process in PROCESSES:
        process.kill()
    os._exit(0)
