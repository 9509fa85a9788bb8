"""Each client's admin interface."""

from ..checks import eventually, expect
from ..driver import Driver
from ..probe import Probe


def topics(probe: Probe, client: Driver) -> None:
    topic = probe.name("admin")
    client.ask("admin", action="create", name=topic)
    probe.await_topic(topic, 2)
    client.ask("admin", action="grow", name=topic)
    probe.await_topic(topic, 3)
    client.ask("admin", action="set", name=topic, value="7200000")
    probe.await_setting(topic, "retention.ms", "7200000")
    expect("the setting that it reads", client.ask("admin", action="get", name=topic), "7200000")
    client.ask("admin", action="delete", name=topic)
    probe.await_topic(topic, 0)


def groups(probe: Probe, client: Driver) -> None:
    topic, group = probe.create("admin"), probe.name("admin")
    probe.commit(group, topic, 0)
    with client.start("join", topic=topic, group=group):
        eventually(f"the assignments of {group}", lambda: probe.assignments(group), [[0]])
        expect("the group is listed", group in client.ask("admin", action="list-groups", name=""), True)
        expect("its members", client.ask("admin", action="describe-group", name=group), 1)
    eventually(f"the state of {group}", lambda: probe.group(group)["state"], "Empty")
    client.ask("admin", action="delete-group", name=group)
    eventually("the offsets of the deleted group", lambda: probe.committed(group, topic), [-1])
