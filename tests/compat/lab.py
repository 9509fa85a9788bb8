"""For the cases that need a cluster of their own, and programs beside it."""

import shutil
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from .apache_kafka import ApacheKafka
from .checks import Failure, eventually
from .cluster import START_S, Cluster, Product, Settings
from .probe import Probe


@dataclass(frozen=True)
class Lab:
    product: Product
    directory: Path
    settings: Settings

    @property
    def is_kafka(self) -> bool:
        return isinstance(self.product, ApacheKafka)

    @property
    def at_once(self) -> int:
        """How many clusters a small machine bears."""
        return 1 if self.is_kafka else 3

    def home(self, name: str) -> Path:
        """An empty directory."""
        shutil.rmtree(self.directory / name, ignore_errors=True)
        (self.directory / name).mkdir()
        return self.directory / name

    @contextmanager
    def cluster(
        self, home: Path, more: Settings | None = None, brokers: int = 3, listeners: Sequence[str] = ()
    ) -> Iterator[Probe]:
        with Cluster(self.product, home, self.settings | (more or {}), brokers, listeners) as cluster:
            yield Probe(cluster)
            cluster.check_running()


class Application:
    """A program that should run until it is killed."""

    def __init__(self, command: Sequence[str | Path], log: Path) -> None:
        self.command, self.log = command, log
        self.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()

    def start(self) -> None:
        with self.log.open("a") as log:
            self.process = subprocess.Popen(self.command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def eventually(self, what: str, look: Callable[[], object], wanted: object) -> None:
        """Allows for a JVM's start, leaves it the processor, and gives up at once if it ends."""

        def look_while_running() -> object:
            if self.process.poll() is not None:
                raise Failure(f"the program ended with status {self.process.returncode}: see {self.log}")
            time.sleep(0.2)
            return look()

        eventually(what, look_while_running, wanted, START_S)

    def await_at_least(self, what: str, count: Callable[[], int], goal: int) -> None:
        self.eventually(what, lambda: min(count(), goal), goal)


@contextmanager
def killed(probe: Probe, broker: int) -> Iterator[None]:
    """Afterwards the broker is back, and in sync."""
    probe.cluster.kill(broker)
    yield
    probe.cluster.start(broker)
    probe.await_in_sync()
