"""One broker is killed while it leads every client's partition and coordinates every client's group."""

import time
from collections.abc import Sequence
from typing import Self

from ..checks import eventually, expect
from ..driver import Driver
from ..feeder import Feeder
from ..probe import Probe

VICTIM, SUCCESSOR, LAGGARD = 0, 1, 2
# Acknowledgements before the kill, and again after it.
STRETCH = 100


class Traffic:
    """An idempotent producer, and a member of a group that reads its records."""

    def __init__(self, probe: Probe, client: Driver) -> None:
        self.probe, self.topic = probe, probe.create("failover", [[VICTIM, SUCCESSOR, LAGGARD]])
        names = (probe.name("failover") for _ in range(200))
        self.group = next(name for name in names if probe.coordinator(name) == VICTIM)
        self.producer = client.producer(self.topic)
        self.member = client.start("join", topic=self.topic, group=self.group)
        self.sent_at_kill = self.acked_at_kill = 0
        self.feeder = Feeder(self.producer.send)
        self.sent = self.feeder.sent

    def await_flow(self) -> None:
        self.producer.wait("acked", STRETCH)
        self.member.wait("record", STRETCH)

    def note_kill(self) -> None:
        self.sent_at_kill, self.acked_at_kill = len(self.sent), self.producer.counts["acked"]

    def finish(self) -> None:
        try:
            self.producer.wait("acked", self.sent_at_kill + STRETCH)
        finally:
            self.feeder.stop()
        self.producer.stop()

    def check_producer(self) -> None:
        self.finish()
        expect("records were both acknowledged and waiting", 0 < self.acked_at_kill < self.sent_at_kill, True)
        expect("the stored records", self.probe.records(self.topic), self.sent)
        expect("the acknowledgements", len(self.producer.seen("acked")), len(self.sent))
        expect("a batch has no producer id", any(batch.producer < 0 for batch in self.probe.batches(self.topic)), False)

    def check_group(self) -> None:
        with self.member:
            self.finish()
            eventually("the records not read", lambda: len(set(self.sent) - set(self.member.records())), 0)
            ends = self.probe.ends(self.topic)
            eventually(f"the offsets of {self.group}", lambda: self.probe.committed(self.group, self.topic), ends)


class Scene:
    def __init__(self, probe: Probe, clients: Sequence[Driver]) -> None:
        self.probe, self.clients = probe, clients
        self.flows: dict[str, Traffic] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for flow in self.flows.values():
            flow.feeder.stop()

    def kill(self) -> None:
        probe, cluster, flows = self.probe, self.probe.cluster, self.flows.values()
        for client in self.clients:
            self.flows[client.name] = Traffic(probe, client)
        for flow in flows:
            flow.await_flow()
        expect("the leaders", {probe.partitions(flow.topic)[0]["leader"] for flow in flows}, {VICTIM})
        expect("the coordinators", {probe.coordinator(flow.group) for flow in flows}, {VICTIM})
        # Batches now reach the successor without being acknowledged, so it must know them when they come again.
        cluster.freeze(LAGGARD)
        time.sleep(0.7)
        for flow in flows:
            flow.note_kill()
        cluster.kill(VICTIM)
        cluster.thaw(LAGGARD)
