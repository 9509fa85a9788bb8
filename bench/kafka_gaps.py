#!/usr/bin/env python3
"""Measures how long Kafka's producers go without an acknowledgement when their leader is killed or frozen.

Millrace and Apache Kafka each get three brokers with their default settings. The Java client and librdkafka, each at
its defaults and tuned, write to partitions that the victim leads. A run takes about two minutes, most of it spent
waiting for the default timeouts, and three runs make each broker the victim once.
"""

import argparse
import signal
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from compat.apache_kafka import ApacheKafka
from compat.checks import Failure, eventually, expect
from compat.cluster import Cluster, Millrace, Product, Settings
from compat.driver import Driver, Job
from compat.install import CLIENTS, ROOT, TARGET, program
from compat.probe import Probe
from compat.records import Record

SHARED_TUNING: Settings = {
    "request.timeout.ms": 2000,
    "socket.connection.setup.timeout.ms": 1000,
    "retry.backoff.ms": 10,
    "retry.backoff.max.ms": 100,
    "reconnect.backoff.ms": 10,
    "reconnect.backoff.max.ms": 100,
}
LIBRDKAFKA_TUNING: Settings = {"socket.timeout.ms": 2000, "topic.metadata.refresh.interval.ms": 500}
PRODUCERS: dict[str, tuple[str, Settings]] = {
    "Java, default": ("java", {}),
    "Java, tuned": ("java", SHARED_TUNING),
    "librdkafka, default": ("confluent-kafka", {}),
    "librdkafka, tuned": ("confluent-kafka", SHARED_TUNING | LIBRDKAFKA_TUNING),
}
INTERVAL_S = 0.01
WARM_UP_RECORDS = 300
# Below the 120 s after which the Java client gives a record up.
LIMIT_S = 110


class Bed:
    """A cluster with its clients."""

    def __init__(self, stack: ExitStack, name: str, product: Product, settings: Settings) -> None:
        self.name, directory = name, TARGET / f"gaps-{name.lower()}"
        self.cluster = stack.enter_context(Cluster(product, directory, settings))
        self.probe = Probe(self.cluster)
        self.drivers = {
            client: stack.enter_context(Driver(client, CLIENTS[client](), self.cluster.bootstrap, directory))
            for client in {client for client, _ in PRODUCERS.values()}
        }

    def trial(self, fault: str, victim: int) -> dict[str, float]:
        """Each producer's longest gap in seconds. The fault lasts until all of them have recovered."""
        replicas = [(victim + step) % 3 for step in range(3)]
        topics = {name: self.probe.create("gap", [replicas]) for name in PRODUCERS}
        jobs = {
            name: self.drivers[client].producer(topics[name], settings=settings)
            for name, (client, settings) in PRODUCERS.items()
        }
        sent: list[Record] = []

        def send_until_acked(count: int) -> None:
            deadline = time.monotonic() + LIMIT_S
            while late := [name for name, job in jobs.items() if job.counts["acked"] < count]:
                if time.monotonic() > deadline:
                    raise Failure(f"{self.name}, {fault}: still no acknowledgement after {LIMIT_S} s for {late}")
                sent.append(Record(None, str(len(sent))))
                for job in jobs.values():
                    job.send(sent[-1:])
                time.sleep(INTERVAL_S)

        send_until_acked(WARM_UP_RECORDS)
        for topic in topics.values():
            (state,) = self.probe.partitions(topic)
            expect(f"the leader and the ISR's size of {topic}", (state["leader"], len(state["isr"])), (victim, 3))
        began = time.monotonic()
        (self.cluster.kill if fault == "kill" else self.cluster.freeze)(victim)
        send_until_acked(len(sent) + 50)
        for job in jobs.values():
            job.stop()
        if fault == "freeze":
            self.cluster.thaw(victim)
            self.await_recovery(topics["Java, default"])
        for name, topic in topics.items():
            expect(f"what {name} stored", self.probe.records(topic), sent)
        return {name: longest_gap(job, began) for name, job in jobs.items()}

    def await_recovery(self, topic: str) -> None:
        def views() -> set[tuple[int, ...]]:
            states = (self.probe.partitions(topic, broker)[0] for broker in self.cluster.ids)
            return {(state["epoch"] > 0, len(state["isr"])) for state in states}

        eventually(f"whether each broker knows of a new leader of {topic}, and the ISR's size", views, {(True, 3)})


def longest_gap(job: Job, since: float) -> float:
    times: list[float] = [event["at"] for event in job.seen("acked")]
    return max(later - earlier for earlier, later in pairwise(times) if later > since)


def table(gaps: dict[tuple[str, str, str], list[float]], columns: list[tuple[str, str]]) -> str:
    def cell(values: list[float]) -> str:
        return " to ".join(dict.fromkeys(f"{value:.2f}" for value in (min(values), max(values)))) + " s"

    rows = [["Producer", *(f"{fault.capitalize()}, {name}" for fault, name in columns)], ["---"] * (1 + len(columns))]
    rows += [[producer, *(cell(gaps[producer, *column]) for column in columns)] for producer in PRODUCERS]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def measure(products: dict[str, tuple[Product, Settings]], runs: int) -> str:
    gaps: dict[tuple[str, str, str], list[float]] = defaultdict(list)

    def trial(bed: Bed, fault: str, victim: int) -> None:
        for producer, gap in bed.trial(fault, victim).items():
            print(f"{bed.name}, {fault} of broker {victim}, {producer}: {gap:.2f} s", file=sys.stderr)
            gaps[producer, fault, bed.name].append(gap)

    # The clusters end first, which ends any trial that the pool would wait for.
    with ThreadPoolExecutor() as pool, ExitStack() as stack:
        beds = [Bed(stack, name, *product) for name, product in products.items()]
        for run in range(runs):
            victim = run % 3
            # A freeze is a long, idle wait for timeouts, so the clusters share it. A kill is short, so they do not.
            for frozen in [pool.submit(trial, bed, "freeze", victim) for bed in beds]:
                frozen.result()
            for bed in reversed(beds):
                trial(bed, "kill", victim)
            for bed in beds if run + 1 < runs else []:
                bed.cluster.start(victim)
    return table(gaps, [(fault, name) for fault in ("kill", "freeze") for name in products])


def setting(text: str) -> tuple[str, str]:
    name, value = text.split("=", 1)
    return name, value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millrace", type=Path, default=ROOT / "target/release/millrace", metavar="BINARY")
    parser.add_argument("--runs", type=int, choices=range(1, 31), default=1, metavar="N", help="default: 1")
    parser.add_argument(
        "-X", type=setting, action="append", default=[], metavar="NAME=VALUE", help="for Kafka's brokers"
    )
    parser.add_argument("--without-kafka", action="store_true")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        millrace = Millrace(Path(program(arguments.millrace.absolute())))
        products: dict[str, tuple[Product, Settings]] = {"Millrace": (millrace, {})}
        if not arguments.without_kafka:
            products["Kafka"] = ApacheKafka(), dict(arguments.X)
        print(measure(products, arguments.runs))
    except Failure as failure:
        sys.exit(f"error: {failure}")


if __name__ == "__main__":
    main()
