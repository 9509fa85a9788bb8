"""Moves from Apache Kafka as docs/migrating.md says, with that page's settings for MirrorMaker 2."""

import re
from dataclasses import replace
from functools import partial

from .. import wire
from ..apache_kafka import ApacheKafka
from ..checks import expect
from ..driver import Driver
from ..install import QUICK_JVM, ROOT, connect_program
from ..lab import Application, Lab
from ..probe import Probe
from ..records import Record, numbered
from . import transactions
from .records import HEADERS

SETTINGS = {"cleanup.policy": "compact", "min.compaction.lag.ms": "3600000", "max.message.bytes": "500000"}


def documented_settings(**clusters: Probe) -> str:
    text: str = re.findall(r"```properties\n(.*?)```", (ROOT / "docs/migrating.md").read_text(), re.DOTALL)[0]
    for name, probe in clusters.items():
        text, count = re.subn(rf"(?m)^({name}\.bootstrap\.servers=).*", rf"\g<1>{probe.cluster.bootstrap}", text)
        expect(f"the lines with the address of {name}", count, 1)
    return text


def topics(probe: Probe) -> set[str]:
    return {topic["name"] for topic in probe.call(None, wire.METADATA, {"topics": None})["topics"]}


def content(probe: Probe, topic: str) -> list[tuple[Record, int]]:
    return [(record, record.timestamp) for record in probe.outcome(topic, "committed")]


def migrate(lab: Lab, java: Driver) -> None:
    home, source = lab.home("mirror"), replace(lab, product=ApacheKafka(QUICK_JVM))
    with source.cluster(home / "kafka", brokers=1) as old, lab.cluster(home / "millrace") as new:
        # Millrace would refuse this topic's compression.type.
        orders, profiles = old.create("orders", compression_type="uncompressed"), old.create("profiles", 3, **SETTINGS)
        for index in range(3):
            old.append(profiles, [replace(r, headers=HEADERS) for r in numbered(f"profile-{index}", 20)], index)
        old.append(profiles, [Record("profile-0-0", None)])
        # Deleted and aborted records are not copied, so offsets differ between the clusters.
        old.append(orders, numbered("deleted", 30))
        old.insist(0, wire.DELETE_RECORDS, wire.one(orders, offset=30))
        with transactions.producer(java, "writer", brokers=old.cluster.bootstrap) as writer:
            transactions.begin(writer, "aborted", orders)
            writer.take("abort")
        old.append(orders, numbered("order", 50))
        old.commit("finished", orders, old.offset(orders))
        old.commit("behind", orders, old.offset(orders) - 10)
        before = topics(old)

        (properties := home / "mm2.properties").write_text(documented_settings(kafka=old, millrace=new))
        with Application(
            [*connect_program("mirror.MirrorMaker"), properties, "--clusters", "millrace"], home / "mm2.log"
        ) as mirror:
            mirror.eventually("the topics not copied", lambda: {orders, profiles} - topics(new), set())
            for topic in (orders, profiles):
                new.await_topic(topic, len(old.partitions(topic)))
                mirror.eventually(f"the copy of {topic}", partial(content, new, topic), content(old, topic))
            expect("the records in each partition", new.ends(profiles), old.ends(profiles))
            expect("the aborted records that were copied", new.offset(orders), 50)
            expect("the replicas", len(new.partitions(orders)[0]["replicas"]), 3)
            expect("the settings", {name: new.settings(profiles)[name] for name in SETTINGS}, SETTINGS)
            mirror.eventually("the offset of a group at the end", lambda: new.committed("finished", orders), [50])

            # Both follow while the applications still use Kafka.
            old.append(orders, numbered("later", 5))
            old.commit("finished", orders, old.offset(orders))
            old.commit("behind", orders, old.offset(orders) - 3)
            mirror.eventually("the group's next offset", lambda: new.committed("finished", orders), [55])
            mirror.await_at_least("the offset of a group that is behind", lambda: new.committed("behind", orders)[0], 1)
            expect("that group skips records", new.committed("behind", orders)[0] > 52, False)
        expect("the topics made in Kafka", topics(old) - before, set())

        new.append(orders, fresh := numbered("moved", 5))
        with java.start("join", topic=orders, group="finished", brokers=new.cluster.bootstrap) as member:
            member.wait("record", 5)
        expect("what the group read after the move", member.records(), fresh)
