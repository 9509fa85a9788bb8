"""The table: each row's load, who is measured under it, and what Millrace must reach."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from . import solo, trials
from .results import Figures, Target
from .rig import SHORT_QUEUES, Rig, Side
from .trials import COMMIT_RATE, CPU, IDLE_MEMORY, MB, P99, RECORDS, RESTART, UNAVAILABLE, Trial, steady

DURABILITIES = ["written", "fsync"]
KILLS = 10


@dataclass(frozen=True)
class Entry:
    """One side of a row."""

    name: str
    # Most give one set of figures for each run.
    run: Callable[[Rig], list[Figures]]
    # The option that says how often, or None for once.
    count: str | None = "runs"


@dataclass(frozen=True)
class Row:
    name: str
    title: str
    entries: Sequence[Entry]
    targets: Sequence[Target] = ()
    note: str = ""
    # Kafka cannot be frozen between runs whose subject is its timeouts, so each side then has all of its in a row.
    alternates: bool = True
    is_default: bool = True
    # Its figures are of successive periods, not of repeated runs.
    is_timeline: bool = False


def entry(trial: Trial, side: Side, name: str | None = None, count: str | None = "runs") -> Entry:
    return Entry(name or side.name, lambda rig: [trial(rig, side)], count)


def both(trial: Trial) -> list[Entry]:
    return [entry(trial, Side(product, durability)) for durability in DURABILITIES for product in ["kafka", "millrace"]]


def commits(name: str, title: str, brokers: int, note: str = "") -> Row:
    trial = trials.commits(brokers)
    sides = [Side(product, it, profile="commits") for it in DURABILITIES for product in ["kafka", "millrace"]]
    return Row(
        name,
        title,
        [*(entry(trial, side) for side in sides), *ours(trial, "native")],
        against(COMMIT_RATE, "≥", 2),
        "Each of 32 producers commits one transaction after another, of three records for three of 12 partitions and "
        "one offset for a group. A live consumer reads them under read_committed. The internal topics are as durable "
        f"as the records, and latency runs to the commit. {note}".strip(),
    )


def against(figure: str, relation: str, factor: float, durabilities: Sequence[str] = DURABILITIES) -> list[Target]:
    return [Target(figure, f"millrace {it}", relation, factor, f"kafka {it}") for it in durabilities]


def synced_against_unsynced(figure: str, relation: str) -> Target:
    return Target(figure, "millrace fsync", relation, 1, "kafka written")


def ours(trial: Trial, driver: str, count: str = "runs") -> list[Entry]:
    return [entry(trial, Side("millrace", durability, driver), count=count) for durability in DURABILITIES]


def against_unsynced(figure: str, relation: str, factor: float, peer: str = "kafka written") -> list[Target]:
    return [Target(figure, f"millrace {it}", relation, factor, peer) for it in DURABILITIES]


NATIVE = Side("millrace", "written", "native")
PLAIN_KAFKA = Side("kafka", "written", profile="default")
ONE_BROKER = steady(1, "--rate max --partitions 8")
LATENCY = [*against(P99, "≤", 1 / 3, ["written"]), *against(P99, "≤", 1 / 10, ["fsync"])]
LATENCY.append(synced_against_unsynced(P99, "≤"))
SMALL_RECORDS = [*against(RECORDS, "≥", 1), *against(CPU, "<", 1)]
MANY = "--rate max --partitions 1000 --producers 50 --batch-size 16KiB --sticky"
CROWDED = "Three JVMs on a few cores go on getting faster for minutes, so Kafka's figures say much about the machine."
limit = partial(entry, side=NATIVE)

# In the order in which they run, which lets rows share a warmed Kafka cluster.
ROWS = [
    Row(
        "machine",
        "The machine's limits",
        [
            limit(solo.disk(synced=False), name="fio direct"),
            limit(solo.disk(synced=True), name="fio direct and synced"),
            limit(solo.network, name="loopback TCP"),
        ],
        note="fio makes sequential 1 MiB writes, four at a time, to a preallocated file.",
    ),
    Row(
        "one-broker",
        "One broker, 8 partitions, as fast as possible",
        [*both(ONE_BROKER), entry(ONE_BROKER, NATIVE)],
        [
            *against(CPU, "≤", 1 / 2),
            *against(MB, "≥", 1.2),
            Target(MB, NATIVE.name, "≥", 2, "kafka written", best=True),
            Target(MB, NATIVE.name, "≥", 0.7, "fio direct", peer_row="machine"),
        ],
    ),
    Row(
        "latency-one", "One broker at 20,000 records a second", both(steady(1, "--rate 20000 --partitions 8")), LATENCY
    ),
    Row(
        "small-records",
        "100-byte records",
        both(steady(1, "--rate max --partitions 8 --size 100")),
        SMALL_RECORDS,
    ),
    Row(
        "log-lines",
        "zstd batches of real log lines",
        both(trials.log_lines),
        SMALL_RECORDS,
        "Values are 200-byte slices of a log file. MB and GB count them before compression.",
    ),
    Row(
        "backlog",
        "A cold backlog read from disk",
        both(trials.backlog),
        [*against(MB, "≥", 1), *against(P99, "≤", 1)],
        "The files are dropped from the page cache, and Millrace's tail cache is cut to 8 MiB a shard. "
        "The latency is that of 5,000 live records a second while the backlog drains.",
    ),
    Row(
        "many-partitions",
        "1,000 partitions, 50 producers, small batches",
        [*both(steady(1, f"{MANY} {SHORT_QUEUES}")), entry(steady(1, MANY), Side("millrace", "fsync", "native"))],
        [*against(MB, "≥", 2), synced_against_unsynced(MB, "≥")],
        "Each producer sends a batch of 15 records to every partition in turn.",
    ),
    Row(
        "three-brokers",
        "Three brokers, three replicas, 12 partitions, as fast as possible",
        both(steady(3, "--rate max --partitions 12")),
        [*against(CPU, "≤", 1 / 3), *against(MB, "≥", 1.5)],
        CROWDED,
    ),
    Row(
        "latency-three",
        "Three brokers at 2,000 records a second",
        both(steady(3, "--rate 2000 --partitions 12")),
        LATENCY,
        CROWDED,
    ),
    commits("commits-three", "Transactions on three brokers, with three replicas", 3, CROWDED),
    commits("commits-one", "Transactions on one broker", 1),
    Row(
        "failover",
        "A partition leader is killed",
        [
            entry(trials.failover, PLAIN_KAFKA),
            entry(trials.failover, Side("kafka", "written", profile="short")),
            *ours(trials.failover, "kafka"),
            *ours(trials.failover, "native", count="kills"),
        ],
        [
            *(Target(UNAVAILABLE, f"millrace-native {it}", "<", 200, runs=KILLS) for it in DURABILITIES),
            *against_unsynced(UNAVAILABLE, "≤", 1 / 10),
            *against_unsynced(UNAVAILABLE, "<", 1, "kafka-short written"),
        ],
        "Three brokers at 2,000 records a second. The victim is started again 1.5 s after its partitions have new "
        "leaders. Kafka's gap is set by its timeouts, so it has a short warm-up and no syncs. kafka-short has a "
        "session timeout of 1.5 s and a quorum fetch timeout of 1 s.",
        alternates=False,
    ),
    Row(
        "restart",
        "Restart to first acknowledgement, and memory when idle",
        [entry(trials.restart, PLAIN_KAFKA), *ours(trials.restart, "kafka")],
        [*against_unsynced(RESTART, "≤", 1 / 20), *against_unsynced(IDLE_MEMORY, "≤", 1 / 10)],
        "One broker with 8 small partitions, timed from its start after SIGTERM. Memory is resident 2 s later.",
        alternates=False,
    ),
    Row(
        "shards",
        "From one shard to two",
        [limit(solo.scaling(1), name="millrace 1 shard"), limit(solo.scaling(2), name="millrace 2 shards")],
        note="Eight connections send one prepared gzip batch again and again, so that checking it is the limit.",
    ),
    Row(
        "many-shards",
        "A 32-shard broker beside two with 2 shards",
        [limit(solo.many_shards, name="millrace", count=None)],
        note="Idle figures are from before the load. A run that fails its audit gives no figures.",
    ),
    Row(
        "retention",
        "A long run with retention deleting",
        [Entry("millrace", solo.retention, None)],
        note="One broker, the native client and fsync. Each of 8 partitions keeps 64 MiB, or less in a short run. "
        "A step is 100 ms. The live consumer's reading is audited.",
        is_default=False,
        is_timeline=True,
    ),
]
