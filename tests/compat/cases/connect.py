"""Distributed Kafka Connect copies a file into a topic exactly once, and on to a file, while brokers are killed."""

import json
from functools import partial
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from ..checks import PATIENCE_S, Failure, expect
from ..cluster import Settings, free_ports, write_properties
from ..driver import Driver
from ..feeder import Feeder
from ..install import connect_program
from ..lab import Application, Lab, killed
from ..records import Record

TEXT = "org.apache.kafka.connect.storage.StringConverter"
SETTINGS: Settings = {
    "group.id": "connect",
    "config.storage.topic": "connect-configs",
    "offset.storage.topic": "connect-offsets",
    "status.storage.topic": "connect-status",
    "offset.storage.partitions": 3,
    "status.storage.partitions": 3,
    "key.converter": TEXT,
    "value.converter": TEXT,
    "exactly.once.source.support": "enabled",
    "offset.flush.interval.ms": 500,
    # Scanning every jar for plugins takes many seconds.
    "plugin.discovery": "service_load",
}


def rest(port: int, path: str, body: object = None) -> Any:
    """Puts `body` if there is one. Gives None until the worker is ready to answer."""
    data, method = (None, "GET") if body is None else (json.dumps(body).encode(), "PUT")
    request = Request(f"http://127.0.0.1:{port}/{path}", data, {"Content-Type": "application/json"}, method=method)
    try:
        with build_opener(ProxyHandler({})).open(request, timeout=PATIENCE_S) as response:
            return json.load(response)
    except OSError as error:
        if isinstance(error, HTTPError) and error.code == 400:
            raise Failure(f"{path} is refused: {error.read()!r}") from error
        return None


def pipeline(lab: Lab, java: Driver) -> None:
    home, (port,) = lab.home("connect"), free_ports(1)
    source, sink = home / "source.txt", home / "sink.txt"
    source.touch()
    sink.touch()

    def append(records: list[Record]) -> None:
        with source.open("a") as file:
            file.writelines(f"{record.value}\n" for record in records)

    def create(name: str, connector: object) -> bool:
        return rest(port, f"connectors/{name}/config", connector) is not None

    def task_states(name: str) -> list[str]:
        tasks = (rest(port, f"connectors/{name}/status") or {}).get("tasks", [])
        return [task.get("trace", task["state"]) for task in tasks]

    def await_copies() -> None:
        """Of all that has been written so far."""
        lines = set(source.read_text().split("\n")[:-1])
        worker.eventually("the lines not copied", lambda: len(lines - set(sink.read_text().splitlines())), 0)

    with lab.cluster(home) as probe:
        topic = probe.create("lines")
        settings = SETTINGS | {"bootstrap.servers": probe.cluster.bootstrap, "listeners": f"http://127.0.0.1:{port}"}
        settings |= {"consumer.isolation.level": "read_committed"}
        command = connect_program("cli.ConnectDistributed")
        connectors = {
            "source": {"connector.class": "FileStreamSource", "file": str(source), "topic": topic},
            "sink": {"connector.class": "FileStreamSink", "file": str(sink), "topics": topic},
        }
        properties = write_properties(home / "worker.properties", settings)
        with Application([*command, properties], home / "worker.log") as worker:
            worker.eventually("the worker's health", lambda: (rest(port, "health") or {}).get("status"), "healthy")
            for name, connector in connectors.items():
                worker.eventually(f"whether {name} is created", partial(create, name, connector), True)
            with Feeder(append) as feeder:
                worker.await_at_least("the first copies", lambda: sink.stat().st_size, 1)
                for broker in probe.cluster.ids:
                    with killed(probe, broker):
                        worker.await_at_least("the lines written", lambda: len(feeder.sent), len(feeder.sent) + 10)
                        await_copies()
            await_copies()
            expect(
                "the committed lines", probe.outcome(topic, "committed"), [Record(None, r.value) for r in feeder.sent]
            )
            expect("the tasks", [task_states(name) for name in connectors], [["RUNNING"]] * 2)
            stored = [{"partition": {"filename": str(source)}, "offset": {"position": source.stat().st_size}}]
            worker.eventually(
                "the source's offsets", lambda: rest(port, "connectors/source/offsets"), {"offsets": stored}
            )
