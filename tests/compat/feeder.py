"""A steady load."""

import threading
from collections.abc import Callable
from typing import Self

from .records import Record, numbered


class Feeder:
    """Hands 50 new records a second to `deliver`, until it is stopped."""

    def __init__(self, deliver: Callable[[list[Record]], None]) -> None:
        self.deliver = deliver
        self.sent: list[Record] = []
        self.enough = threading.Event()
        self.thread = threading.Thread(target=self.feed, daemon=True)
        self.thread.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def feed(self) -> None:
        while not self.enough.wait(0.1):
            self.deliver(records := numbered(str(len(self.sent)), 5, padding=200))
            self.sent += records

    def stop(self) -> None:
        self.enough.set()
        self.thread.join()
