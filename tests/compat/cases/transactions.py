"""Each client's transactions, and Kafka's tool for them."""

from collections.abc import Callable
from functools import partial

from ..checks import eventually, expect, shows
from ..driver import Driver, Job
from ..probe import Probe
from ..records import Record, numbered
from .tools import Tools

COMMITTED, UNCOMMITTED = "read_committed", "read_uncommitted"
# librdkafka keeps its epoch from one transaction to the next.
EPOCH_EACH = {"java", "franz-go"}
FENCED = r"(?i)fenced|old epoch|INVALID_PRODUCER_EPOCH"


def producer(client: Driver, name: str, timeout_ms: int = 600_000, **fields: object) -> Job:
    job = client.start("transact", id=name, timeout=timeout_ms, **fields)
    job.take("init")
    return job


def begin(job: Job, value: str, *topics: str) -> None:
    job.take("begin")
    for topic in topics:
        job.take("write", topic=topic, value=value)


def reader(client: Driver, topic: str, isolation: str) -> Job:
    return client.start("consume", topic=topic, offset=0, settings={"isolation.level": isolation})


def reads(job: Job, *wanted: str) -> None:
    job.wait("record", len(wanted))
    expect(f"what {job.title} read", [record.value for record in job.records()], list(wanted))


def commit_and_abort(probe: Probe, client: Driver) -> None:
    """Each transaction spans two brokers."""
    topics = [probe.create("transaction", replicas) for replicas in ([[0, 1, 2]], [[1, 2, 0]])]
    with producer(client, probe.name("transaction")) as job:
        for value, end in [("first", "commit"), ("second", "abort"), ("third", "commit")]:
            begin(job, value, *topics)
            job.take(end)
    for topic in topics:
        with reader(client, topic, COMMITTED) as careful, reader(client, topic, UNCOMMITTED) as eager:
            reads(careful, "first", "third")
            reads(eager, "first", "second", "third")
        batches = probe.batches(topic)
        expect("which batches are markers", [batch.is_marker for batch in batches], [False, True] * 3)
        if client.name in EPOCH_EACH:
            expect("the epochs of the batches and markers", [batch.epoch for batch in batches], [0, 1, 1, 2, 2, 3])


def holds_back(probe: Probe, client: Driver) -> None:
    """An open transaction hides even the plain records behind it."""
    topic = probe.create("transaction")
    probe.append(topic, [Record(None, "before")])
    with producer(client, probe.name("transaction")) as job:
        begin(job, "open", topic)
        probe.append(topic, [Record(None, "behind")])
        with reader(client, topic, COMMITTED) as careful, reader(client, topic, UNCOMMITTED) as eager:
            reads(eager, "before", "open", "behind")
            reads(careful, "before")
            expect("the last stable offset", probe.stable_offset(topic), 1)
            job.take("commit")
            reads(careful, "before", "open", "behind")


def offsets(probe: Probe, client: Driver) -> None:
    source, target, name = probe.create("transaction"), probe.create("transaction"), probe.name("transaction")
    copy = partial(client.ask, "copy", topic=source, to=target, group=name, id=name, count=10)
    records = numbered("copied", 20)
    probe.append(source, records[:10])
    copy(step="commit")
    eventually("the offsets after a commit", lambda: probe.committed(name, source), [10])
    probe.append(source, records[10:])
    copy(step="abort")
    eventually("the state after an abort", lambda: probe.transaction(name)["state"], "CompleteAbort")
    expect("the offsets after it", probe.committed(name, source), [10])
    copy(step="commit")
    eventually("the offsets after the next commit", lambda: probe.committed(name, source), [20])
    expect("the copies", client.read(target, 20, offset=0, settings={"isolation.level": COMMITTED}), records)
    expect("the aborted copies", probe.outcome(target, "aborted"), records[10:])


def fencing(probe: Probe, client: Driver) -> None:
    topic, name = probe.create("transaction"), probe.name("transaction")
    with producer(client, name) as zombie:
        begin(zombie, "zombie", topic)
        with producer(client, name) as successor:
            begin(successor, "successor", topic)
            shows(zombie.attempt("commit"), FENCED)
            successor.take("commit")
    with reader(client, topic, COMMITTED) as careful:
        reads(careful, "successor")


def bad_timeout(probe: Probe, client: Driver) -> None:
    with client.start("transact", id=probe.name("transaction"), timeout=900_001) as job:
        shows(job.attempt("init"), "timeout is larger than the maximum")


def timeout(probe: Probe, client: Driver) -> None:
    topic = probe.create("transaction")
    with producer(client, probe.name("transaction"), timeout_ms=8000) as job:
        begin(job, "late", topic)
        probe.append(topic, [Record(None, "behind")])
        with reader(client, topic, COMMITTED) as careful:
            reads(careful, "behind")
        shows(job.attempt("commit"), FENCED)
    expect("the aborted records", probe.outcome(topic, "aborted"), [Record(None, "late")])


def command(tools: Tools) -> None:
    probe, topic, name = tools.probe, tools.probe.create("tool"), tools.probe.name("tool")
    run, partition = partial(tools.run, "TransactionsCommand"), f"--topic {topic} --partition 0"
    with producer(tools.java, name) as job:
        begin(job, "stuck", topic)
        (batch,), coordinator = probe.batches(topic), probe.transaction(name)["broker"]
        shows(run("list"), rf"^{name}\s+{coordinator}\s+{batch.producer}\s+Ongoing")
        expect("it is listed as an hour old", f"{name}\t" in run("list --duration-filter 3600000"), False)
        described = run(f"describe --transactional-id {name}")
        shows(described, rf"^{coordinator}\s+{name}\s+{batch.producer}\s+0\s+Ongoing\s+600000\s.*\s{topic}-0")
        shows(run(f"describe-producers {partition}"), rf"^{batch.producer}\s+0\s+-?\d+\s+0\s+\d{{13}}\s+0\s*$")
        # Every open transaction is old enough, so it asks the coordinator whether this one is known.
        hanging = run(f"find-hanging {partition} --max-transaction-timeout 0")
        expect("the hanging transactions", hanging.splitlines()[1:], [])
        run(f"abort {partition} --start-offset 0")
        eventually("the last stable offset", lambda: probe.stable_offset(topic), 2)
        expect("the aborted records", probe.outcome(topic, "aborted"), [Record(None, "stuck")])
        run(f"forceTerminateTransaction --transactionalId {name}")
        shows(job.attempt("commit"), FENCED)
    shows(run("describe --transactional-id unheard-of", status=1), "could not be found|NotFound")


CASES: dict[str, Callable[[Probe, Driver], None]] = {
    "aborted on timeout": timeout,
    "commit and abort": commit_and_abort,
    "open": holds_back,
    "with offsets": offsets,
    "fenced": fencing,
    "bad timeout": bad_timeout,
}
