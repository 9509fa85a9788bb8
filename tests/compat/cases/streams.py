"""A Kafka Streams application counts words exactly once, while it and the brokers are killed."""

import shutil
import signal
import time
from collections import Counter

from ..checks import expect
from ..cluster import Settings, write_properties
from ..driver import Driver
from ..feeder import Feeder
from ..install import java_program
from ..lab import Application, Lab, killed
from ..probe import Probe

SETTINGS: Settings = {
    "application.id": "word-count",
    "processing.guarantee": "exactly_once_v2",
    # Every count is written, so that one too many or too few shows.
    "statestore.cache.max.bytes": 0,
    "commit.interval.ms": 300,
    # Its next life takes its place in the group at once.
    "group.instance.id": "only",
}
WORDS, STORE = "word-count-words-repartition", "word-count-counts-changelog"


def kill_in_transaction(probe: Probe, application: Application, counts: str) -> None:
    def frozen_with_open_counts() -> bool:
        application.process.send_signal(signal.SIGSTOP)
        # For a commit that is on its way.
        time.sleep(0.5)
        if not (caught := bool(probe.outcome(counts, "open"))):
            application.process.send_signal(signal.SIGCONT)
        return caught

    application.eventually("whether it is inside a transaction", frozen_with_open_counts, True)
    application.kill()


def word_count(lab: Lab, java: Driver) -> None:
    home = lab.home("streams")
    with lab.cluster(home) as probe:
        lines, counts, brokers = probe.create("lines"), probe.create("counts", 3), probe.cluster.bootstrap
        settings = SETTINGS | {"bootstrap.servers": brokers, "state.dir": home / "state"}
        command = [*java_program("WordCount"), str(write_properties(home / "streams.properties", settings))]

        def counted() -> int:
            return len(probe.outcome(counts, "committed"))

        with Application([*command, lines, counts], home / "streams.log") as application:
            with java.producer(lines, brokers=brokers) as producer, Feeder(producer.send) as feeder:
                application.await_at_least("the first counts", counted, 100)
                for broker in probe.cluster.ids:
                    with killed(probe, broker):
                        if broker != 0:
                            kill_in_transaction(probe, application, counts)
                            if broker == 2:
                                # It must rebuild the store from its changelog, which has aborted records.
                                for task in home.glob("state/word-count/*_*"):
                                    shutil.rmtree(task)
                            application.start()
                        # Past whatever was committed or under way at the kill.
                        goal = sum(len(str(line.value).split()) for line in feeder.sent) + 100
                        application.await_at_least(f"the counts without broker {broker}", counted, goal)
            words = Counter(word for line in feeder.sent for word in str(line.value).split())
            application.await_at_least("the last counts", counted, words.total())

        read: dict[str, list[int]] = {word: [] for word in words}
        isolation = {"isolation.level": "read_committed"}
        with java.start("join", topic=counts, group="reader", brokers=brokers, settings=isolation) as reader:
            reader.wait("record", words.total())
        for record in reader.records():
            read[str(record.key)].append(int(str(record.value)))
        for word, total in words.items():
            expect(f"the counts of {word!r}", read[word], list(range(1, total + 1)))
        expect("the committed counts", counted(), words.total())
        for topic in (counts, STORE):
            expect(f"{topic} has aborted records", bool(probe.outcome(topic, "aborted")), True)
        expect("the partitions of the repartition", len(probe.partitions(WORDS)), 3)
