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
# Below the kernel's range for outgoing connections, one of which could take the port of a broker that is down.
# None is given out twice, since clusters run side by side.
UNUSED_PORTS = iter(random.sample(range(10_000, 32_000), 22_000))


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
    ports = []
    for port in UNUSED_PORTS:
        try:
            socket.create_server(("127.0.0.1", port)).close()
        except OSError:
            continue
        ports.append(port)
        if len(ports) == count:
            return ports
    raise Failure("there are no free ports")


def addresses(ports: Sequence[int]) -> str:
    return ",".join(f"127.0.0.1:{port}" for port in ports)


def write_properties(path: Path, settings: Settings) -> Path:
    path.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
    return path


class Cluster:
    """Every broker is a voter. Broker i has `directory/broker-i`, whose data is removed at the end and log is kept.

    Each has the listener PLAINTEXT, and the others that `listeners` names.
    """

    def __init__(
        self, product: Product, directory: Path, settings: Settings, brokers: int = 3, listeners: Sequence[str] = ()
    ) -> None:
        self.product, self.directory, self.ids = product, directory, range(brokers)
        self.ports, peer_ports = free_ports(brokers), free_ports(brokers)
        others = {name: free_ports(brokers) for name in listeners}
        self.bootstrap = addresses(self.ports)
        self.listeners = {name: addresses(ports) for name, ports in others.items()}
        self.processes: dict[int, subprocess.Popen[bytes]] = {}
        voters = ",".join(f"{broker}@127.0.0.1:{port}" for broker, port in enumerate(peer_ports))
        for broker in self.ids:
            shutil.rmtree(self.home(broker), ignore_errors=True)
            self.home(broker).mkdir(parents=True)
            lines: Settings = {"node.id": broker, "controller.quorum.voters": voters, "log.dirs": self.data(broker)}
            lines |= product.settings(self.ports[broker], peer_ports[broker], brokers) | settings
            more = "".join(f",{name}://127.0.0.1:{ports[broker]}" for name, ports in others.items())
            write_properties(self.config(broker), lines | {"listeners": f"{lines['listeners']}{more}"})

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
