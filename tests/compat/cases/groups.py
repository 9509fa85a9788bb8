"""Each client consumes in a group."""

from ..checks import eventually, expect
from ..driver import Driver, Job
from ..probe import Probe
from ..records import numbered

PARTITIONS = 4


def fill(probe: Probe, topic: str, wave: str) -> list[str]:
    """Adds five records to each partition, and returns their keys, sorted."""
    keys = []
    for index in range(PARTITIONS):
        probe.append(topic, records := numbered(f"{wave}-{index}", 5), index)
        keys += [str(record.key) for record in records]
    return sorted(keys)


def keys(wave: str, *members: Job) -> list[str]:
    read = (str(record.key) for member in members for record in member.records())
    return sorted(key for key in read if key.startswith(wave))


def consume_wave(probe: Probe, group: str, topic: str, wave: str, *members: Job) -> None:
    """Once the members have equal shares, each new record is read by exactly one of them, and committed."""

    def shares() -> list[int]:
        for member in members:
            member.seen("record")  # Fails if it has.
        return sorted(map(len, probe.assignments(group)))

    eventually(f"the sizes of the shares in {group}", shares, [PARTITIONS // len(members)] * len(members))
    written = fill(probe, topic, wave)
    eventually(f"the records of the wave {wave!r} that {group} read", lambda: keys(wave, *members), written)
    expect("how many each member read", {len(keys(wave, member)) for member in members}, {len(written) // len(members)})
    eventually(f"the offsets of {group}", lambda: probe.committed(group, topic), probe.ends(topic))


def share(probe: Probe, first: Driver, second: Driver, **fields: str) -> None:
    """A member joins another, takes over when that leaves, and is followed by one that resumes from its commits."""
    topic, group = probe.create("group", PARTITIONS), probe.name(f"{first.name}+{second.name}")

    def join(client: Driver) -> Job:
        return client.start("join", topic=topic, group=group, **fields)

    with join(first) as elder:
        consume_wave(probe, group, topic, "alone", elder)
        with join(second) as younger:
            consume_wave(probe, group, topic, "shared", elder, younger)
            elder.stop()
            consume_wave(probe, group, topic, "inherited", younger)
    expect("what the second member read again", keys("alone", younger), [])
    written = fill(probe, topic, "missed")
    with join(first) as successor:
        eventually("what a later member read", lambda: keys("", successor), written)
