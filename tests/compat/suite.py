"""Which case runs with which client, and in what order."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from itertools import zip_longest

from .cases import (
    admin,
    connect,
    failover,
    groups,
    mirror,
    records,
    refusals,
    security,
    streams,
    tools,
    transaction_refusals,
    transactions,
)
from .cluster import Settings
from .driver import Driver
from .lab import Lab
from .probe import Probe
from .records import CODECS
from .results import PASSED, Case, run_all
from .secured import Secured, secured

# Cases mostly wait, so more of them than cores run at once.
AT_ONCE = 8
SETTINGS: Settings = {
    "group.initial.rebalance.delay.ms": 0,
    "offsets.topic.num.partitions": 6,
    "transaction.state.log.num.partitions": 6,
    "transaction.abort.timed.out.transaction.cleanup.interval.ms": 500,
    # Leaders move only when a case moves them, however busy the machine is. These two are Kafka's defaults.
    "broker.session.timeout.ms": 9000,
    "replica.lag.time.max.ms": 30_000,
    "auto.leader.rebalance.enable": "false",
}
WITHOUT_ADMIN = {"kcat", "franz-go"}
# Its one assignor has a name that no other client knows.
KEEPS_TO_ITSELF = {"kafkajs"}
ASSIGNORS = ["range", "roundrobin", "sticky", "cooperative-sticky"]
TRANSACTIONAL = {"java", "confluent-kafka", "franz-go"}
SECURE = ["java", "confluent-kafka", "kcat"]
# Each has a cluster of its own.
APPLICATIONS = {
    "Streams counts exactly once": streams.word_count,
    "MirrorMaker 2 copies from Kafka": mirror.migrate,
    "Connect rides out kills": connect.pipeline,
}
AFTER_KILL = {
    "idempotent producer, leader killed": failover.Traffic.check_producer,
    "group, coordinator killed": failover.Traffic.check_group,
}


def client_cases(probe: Probe, client: Driver, java: Driver, native: Driver | None) -> Iterator[Case]:
    def case(row: str, check: Callable[..., None], *more: object, applies: bool = True) -> Case:
        return Case(row, client.name, partial(check, probe, client, *more) if applies else None)

    for codec in CODECS:
        yield case(f"codec {codec}", records.codec, codec)
    yield case("keys and headers", records.keys_and_headers)
    yield case("topic created by its first record", records.first_record)
    yield case("seek by offset", records.seek_offset)
    yield case("seek by time", records.seek_time)
    yield case("to and from the native protocol", records.across_protocols, native, applies=native is not None)
    yield case("group", groups.share, client)
    mixes = client is not java and client.name not in KEEPS_TO_ITSELF
    yield case("group with a Java member", partial(groups.share, assignor="range"), java, applies=mixes)
    yield case("admin: topics", admin.topics, applies=client.name not in WITHOUT_ADMIN)
    yield case("admin: groups", admin.groups, applies=client.name not in WITHOUT_ADMIN)
    for name, check in transactions.CASES.items() if client.name in TRANSACTIONAL else []:
        yield case(f"transaction: {name}", check)


def other_cases(probe: Probe, java: Driver, native: Driver | None) -> Iterator[Case]:
    for assignor in ASSIGNORS:
        # The elder member computes the assignment.
        for first, second, leader in [(java, native, "Java"), (native, java, "native")]:
            check = partial(groups.share, probe, first, second, assignor=assignor) if first and second else None
            yield Case(f"{assignor}, assigned by {leader}", "Java and native members", check)
    for name, tool in tools.CASES.items():
        yield Case(name, "Kafka's tools", partial(tool, tools.Tools(probe, java)))
    yield Case("TransactionsCommand", "Kafka's tools", partial(transactions.command, tools.Tools(probe, java)))
    for name, refusal in (refusals.CASES | transaction_refusals.CASES).items():
        yield Case(name, "error codes", partial(refusal, probe))


def run_secured(lab: Lab, clients: Mapping[str, Driver], only: str) -> list[Case]:
    checks: list[tuple[Case, Callable[[Secured], None]]] = [
        (Case(f"TLS: {row}", "Kafka's tools", None), check) for row, check in security.TOOL_CASES.items()
    ]
    checks += [
        (Case(f"TLS: {row}", name, None), partial(check, client=clients[name]))
        for row, check in security.CLIENT_CASES.items()
        for name in SECURE
    ]
    if cases := [case for case, _ in checks if case.matches(only)]:
        with secured(lab, clients["java"]) as site:
            for case, check in checks:
                # librdkafka before 2.6.1 repeats its nonce, which Kafka 4 refuses.
                refused = lab.is_kafka and case.column == "kcat" and "SCRAM" in case.row
                case.check = None if refused else partial(check, site)
            run_all(cases, AT_ONCE)
    return cases


def run(lab: Lab, probe: Probe, clients: Mapping[str, Driver], native: Driver | None, only: str) -> list[Case]:
    java = clients["java"]
    by_client = [client_cases(probe, client, java, native) for client in clients.values()]
    every = [*(case for row in zip_longest(*by_client) for case in row if case), *other_cases(probe, java, native)]
    cases = [case for case in every if case.matches(only)]
    run_all(cases, AT_ONCE)

    cases += run_secured(lab, clients, only)

    apart = [Case(name, "applications", partial(check, lab, java)) for name, check in APPLICATIONS.items()]
    apart = [case for case in apart if case.matches(only)]
    run_all(apart, lab.at_once)
    cases += apart

    # Last, because it leaves a broker dead.
    last = [case for row in AFTER_KILL for name in clients if (case := Case(row, name, None)).matches(only)]
    if names := list(dict.fromkeys(case.column for case in last)):
        with failover.Scene(probe, [clients[name] for name in names]) as scene:
            cases.append(kill := Case("a broker is killed under load", "failure", scene.kill))
            kill.run()
            for case in last if kill.outcome == PASSED else []:
                case.check = partial(AFTER_KILL[case.row], scene.flows[case.column])
                cases.append(case)
            run_all([case for case in last if case.check], len(names))
    return cases
