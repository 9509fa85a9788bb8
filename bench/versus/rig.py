"""Gives each run a cluster with the machine to itself, and runs the load generator on it."""

import json
import os
import shutil
import subprocess
import time
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import cycle
from typing import Any

from compat.apache_kafka import ApacheKafka
from compat.checks import Failure, eventually
from compat.cluster import Cluster, Millrace, Settings

from . import machine

Report = dict[str, Any]

HOUR_MS = 3_600_000
PROMPT_DELETION: Settings = {"log.segment.delete.delay.ms": 100, "log.initial.task.delay.ms": 100}
# A cluster that is frozen between its runs must not take that for a failure.
PATIENT: Settings = {"broker.session.timeout.ms": HOUR_MS, "controller.quorum.fetch.timeout.ms": HOUR_MS}
KAFKA_PROFILES: dict[str, Settings] = {
    "warm": PATIENT,
    "commits": PATIENT,
    "default": {},
    "short": {
        "broker.session.timeout.ms": 1500,
        "broker.heartbeat.interval.ms": 300,
        "controller.quorum.fetch.timeout.ms": 1000,
        "controller.quorum.election.timeout.ms": 500,
    },
}
COMMITS = "--rate max --transactional 32 --transaction-size 3 --abort-ratio 0 --linger 0"
# Kafka tells a transaction that follows another too closely to try again. That must not cost it the driver's 50 ms.
QUICK_RETRIES = "-K retry.backoff.ms=2 -K retry.backoff.max.ms=20"
# Full queues would take a slow broker longer to empty than a run lasts, and their records would time out.
SHORT_QUEUES = "-K queue.buffering.max.kbytes=128 --delivery-timeout 2m"
# For the profiles whose clusters are warmed up, kept and frozen.
WARM_UP_LOADS = {
    "warm": [
        "--rate max -K enable.idempotence=false -K max.in.flight=5",
        "--rate 10000",
        "--rate max --size 200 --random-ratio 0.3 --compression zstd",
        f"--rate max --batch-size 4KiB -c flush.messages=1 {SHORT_QUEUES}",
    ],
    "commits": [f"{COMMITS} {QUICK_RETRIES}", f"{COMMITS} {QUICK_RETRIES} -c flush.messages=1"],
}
WARM_UP_STEP_S = 10
# Otherwise glibc returns librdkafka's buffers to the kernel, and faults them in again, at the brokers' expense.
ALLOCATOR = {"MALLOC_TRIM_THRESHOLD_": str(1 << 30), "MALLOC_MMAP_THRESHOLD_": str(32 << 20)}


@dataclass(frozen=True)
class Side:
    """What one run measures."""

    product: str
    durability: str
    driver: str = "kafka"
    # Of Kafka's settings.
    profile: str = "warm"

    @property
    def name(self) -> str:
        variant = "-native" if self.driver == "native" else "-short" if self.profile == "short" else ""
        return f"{self.product}{variant} {self.durability}"

    @property
    def topic_settings(self) -> dict[str, str]:
        if self.product == "millrace":
            return {"durability": self.durability}
        return {"flush.messages": "1"} if self.durability == "fsync" else {}


def pids(cluster: Cluster) -> list[int]:
    return [process.pid for process in cluster.processes.values()]


class Rig(ExitStack):
    """Millrace starts afresh for each run. One Kafka cluster is kept for as long as the rows can use it."""

    def __init__(self, options: Namespace) -> None:
        super().__init__()
        self.options = options
        self.kept: tuple[tuple[int, str], Cluster] | None = None

    def drop_kafka(self) -> None:
        self.kept = None
        self.close()

    @contextmanager
    def cluster(self, side: Side, brokers: int, settings: Settings | None = None) -> Iterator[Cluster]:
        """`settings` are for Millrace."""
        if side.product == "millrace":
            with self.millrace(brokers, settings or {}) as cluster:
                yield cluster
            return
        try:
            cluster = self.kafka(brokers, side.profile)
            yield cluster
            settle(cluster, side.profile)
        except BaseException:
            self.drop_kafka()
            raise
        if side.profile in WARM_UP_LOADS:
            for broker in cluster.ids:
                cluster.freeze(broker)

    def millrace(self, brokers: int, settings: Settings) -> Cluster:
        """It starts when it is entered."""
        if self.kept and self.kept[0][1] not in WARM_UP_LOADS:
            self.drop_kafka()
        os.sync()
        share: Settings = {"shards": max(1, machine.cores() // brokers), "cpus": "auto" if brokers == 1 else "none"}
        settings = share | dict(self.options.settings) | settings
        return Cluster(Millrace(self.options.binary), self.options.dir / "millrace", settings, brokers)

    def kafka(self, brokers: int, profile: str) -> Cluster:
        if self.kept and self.kept[0] == (brokers, profile):
            cluster = self.kept[1]
            for broker in cluster.ids:
                cluster.thaw(broker)
        else:
            self.drop_kafka()
            print(f"  starting Kafka, with {brokers} in the cluster", flush=True)
            settings = PROMPT_DELETION | KAFKA_PROFILES[profile]
            cluster = self.enter_context(Cluster(ApacheKafka(), self.options.dir / "kafka", settings, brokers))
            self.kept = (brokers, profile), cluster
            if profile in WARM_UP_LOADS:
                self.warm_up(cluster, WARM_UP_LOADS[profile])
            elif brokers > 1:
                # A heavy load could expire its short sessions.
                load = f"--rate 2000 --partitions 12 --duration {millis(max(1, self.options.warmup / 3))}"
                self.generate(cluster, Side("kafka", "written"), load.split(), is_warm_up=True)
        settle(cluster, profile)
        return cluster

    def warm_up(self, cluster: Cluster, each: Sequence[str]) -> None:
        """Even the shortest makes Kafka create the internal topics that the loads use."""
        left, loads = max(1, self.options.warmup * len(cluster.ids)), cycle(each)
        while left > 0:
            print(f"  warming Kafka up: {left:.0f} s to go", flush=True)
            step = min(left, WARM_UP_STEP_S)
            load = f"{next(loads)} --partitions 12 --no-read-back --duration {millis(step)}"
            self.generate(cluster, Side("kafka", "written"), load.split(), is_warm_up=True)
            left -= step

    def generate(
        self,
        cluster: Cluster,
        side: Side,
        load: Sequence[str],
        meanwhile: Callable[[], None] | None = None,
        is_warm_up: bool = False,
    ) -> Report:
        """Fails unless the run was whole and its audit clean. `meanwhile` is called ten times a second."""
        result, log = self.options.dir / "run.json", self.options.dir / "run.log"
        result.unlink(missing_ok=True)
        command = [self.options.binary, "loadgen", "-b", cluster.bootstrap, "--driver", side.driver, "--json", result]
        command += [f"--topic-config={name}={value}" for name, value in side.topic_settings.items()]
        command += [f"--broker-pid={pid}" for pid in pids(cluster)]
        if "--no-read-back" not in load:
            command.append(f"--max-disk={shutil.disk_usage(self.options.dir).free // 2}")
        command += load
        if side.driver == "kafka":
            command += [f"--client-config={name}={value}" for name, value in self.options.client_settings]
        with log.open("w") as output:
            generator = subprocess.Popen(command, stdout=output, stderr=output, env=os.environ | ALLOCATOR)
            try:
                while meanwhile and generator.poll() is None:
                    meanwhile()
                    time.sleep(0.1)
                status = generator.wait()
            finally:
                generator.kill()
                generator.wait()
        if not result.exists():
            raise Failure(f"the generator ended with status {status}: {log.read_text()[-500:].strip()}")
        report: Report = json.loads(result.read_text())
        if status != 0 or report["stopped_early"] or not report["audit"]["passed"]:
            kept = log.rename(log.with_name(f"failed-{report['started_unix_ms']}.log"))
            raise Failure(f"{'; '.join(report['problems']) or report['stopped_early']} (see {kept.name})")
        # The latency of a refusal says nothing of a broker.
        if (unserved := report["records"]["failed"] + report["records"]["unsent"]) and not is_warm_up:
            raise Failure(f"{unserved} records failed or were never sent")
        return report


def millis(seconds: float) -> str:
    return f"{seconds * 1000:.0f}ms"


def settle(cluster: Cluster, profile: str) -> None:
    """Waits until Kafka has removed its topics and stopped compiling, so that neither lands in the next run."""

    def left() -> int:
        return sum(len(list(cluster.data(broker).glob("loadgen-*"))) for broker in cluster.ids)

    cluster.check_running()
    # A broker that was killed can leave a directory behind, and those clusters hold too little to matter.
    if profile in WARM_UP_LOADS:
        eventually("the partitions that Kafka has still to remove", left, 0, patience_s=120)
    os.sync()
    for _ in range(25):
        if machine.cores_used(pids(cluster), 0.2) < 0.15:
            return
