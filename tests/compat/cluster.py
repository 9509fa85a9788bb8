"""Brokers as child processes on loopback, which can be killed, frozen and started again."""

import random
import shutil
import signal
import socket
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, Self

from . import wire
from .checks import Failure, eventually

Settings = dict[str, object]

START_S = 180


class Product(Protocol):
    """What differs between Millrace and Apache Kafka."""

    def settings(self, client_port: int, peer_port: int, brokers: int) -> Settings: ...

    def prepare(self, configs: Sequence[Path]) -> None: ...

    def command(self, config: Path) -> list[str]: ...


@dataclass(frozen=True)
class Millrace:
    binary: Path

    def settings(self, client_port: int, peer_port: int, brokers: int) -> Settings:
        return {"listeners": f"PLAINTEXT://127.0.0.1:{client_port}", "cpus": "none", "delete.topic.enable": "true"}

    def prepare(self, configs: Sequence[Path]) -> None:
        """A broker makes its own directory."""

    def command(self, config: Path) -> list[str]:
        return [str(self.binary), "serve", "--config", str(config)]


def free_ports(count: int) -> list[int]:
    """Below the kernel's range for outgoing connections, one of which could take the port of a broker that is down."""
    ports = []
    for port in random.sample(range(10_000, 32_000), 1000):
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        ports.append(port)
        if len(ports) == count:
            return ports
    raise Failure("there are no free ports")


class Cluster:
    """Every broker is a voter. Broker i has `directory/broker-i`, whose data is removed at the end and log is kept."""

    def __init__(self, product: Product, directory: Path, settings: Settings, brokers: int = 3) -> None:
        self.product, self.directory, self.ids = product, directory, range(brokers)
        ports = free_ports(2 * brokers)
        self.ports, peer_ports = ports[:brokers], ports[brokers:]
        self.bootstrap = ",".join(f"127.0.0.1:{port}" for port in self.ports)
        self.processes: dict[int, subprocess.Popen[bytes]] = {}
        voters = ",".join(f"{broker}@127.0.0.1:{port}" for broker, port in enumerate(peer_ports))
        for broker in self.ids:
            shutil.rmtree(self.home(broker), ignore_errors=True)
            self.home(broker).mkdir(parents=True)
            lines: Settings = {"node.id": broker, "controller.quorum.voters": voters, "log.dirs": self.data(broker)}
            lines |= product.settings(self.ports[broker], peer_ports[broker], brokers) | settings
            self.config(broker).write_text("".join(f"{name}={value}\n" for name, value in lines.items()))

    def home(self, broker: int) -> Path:
        return self.directory / f"broker-{broker}"

    def config(self, broker: int) -> Path:
        return self.home(broker) / "server.properties"

    def data(self, broker: int) -> Path:
        return self.home(broker) / "data"

    def __enter__(self) -> Self:
        try:
            self.product.prepare([self.config(broker) for broker in self.ids])
            self.start(*self.ids)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        for broker in list(self.processes):
            self.kill(broker)
        for broker in self.ids:
            shutil.rmtree(self.data(broker), ignore_errors=True)

    def start(self, *brokers: int) -> None:
        """Returns once every running broker lists every other."""
        for broker in brokers:
            with (self.home(broker) / "server.log").open("a") as log:
                command = self.product.command(self.config(broker))
                self.processes[broker] = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        for broker in self.processes:
            self.await_members(broker)

    def await_members(self, broker: int) -> None:
        def listed() -> set[int]:
            self.check_running()
            try:
                return {entry["id"] for entry in wire.call(self.ports[broker], wire.METADATA, {}, 5)["brokers"]}
            except OSError:
                return set()

        eventually(f"the brokers that broker {broker} lists", listed, set(self.processes), START_S)

    def check_running(self) -> None:
        for broker, process in self.processes.items():
            if process.poll() is not None:
                last = "\n".join((self.home(broker) / "server.log").read_text().splitlines()[-10:])
                raise Failure(f"broker {broker} ended with status {process.returncode}:\n{last}")

    def kill(self, broker: int) -> None:
        process = self.processes.pop(broker)
        process.kill()
        process.wait()

    def freeze(self, broker: int) -> None:
        self.processes[broker].send_signal(signal.SIGSTOP)

    def thaw(self, broker: int) -> None:
        self.processes[broker].send_signal(signal.SIGCONT)
