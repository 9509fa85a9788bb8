"""Clients over TLS, and Kafka's tools for users, ACLs and quotas."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from .. import wire
from ..certificates import Authority
from ..checks import Failure, eventually, expect, shows
from ..driver import Driver
from ..feeder import Feeder
from ..records import numbered
from ..secured import ADMIN, MECHANISMS, PASSWORD, SESSION_S, Access, Secured
from . import transactions
from .records import write

BAD_LOGIN = r"SaslAuthenticationException|SASL authentication error"


def round_trip(site: Secured, access: Access) -> None:
    """The batches are much larger than a TLS record."""
    topic, records = site.probe.create("secured"), numbered("secured", 20, padding=20_000)
    expect("the acknowledged offsets", write(access.client, topic, records, **access.fields), list(range(20)))
    expect("the records read", access.client.read(topic, 20, offset=0, **access.fields), records)


def login(mechanism: str, site: Secured, client: Driver) -> None:
    round_trip(site, site.login(client, ADMIN, mechanism))


def wrong_password(site: Secured, client: Driver) -> None:
    for mechanism in MECHANISMS:
        shows(site.login(client, ADMIN, mechanism, "wrong").error(), BAD_LOGIN)
    shows(site.login(client, "nobody").error(), BAD_LOGIN)


def long_session(site: Secured, client: Driver) -> None:
    """A client logs in again, or connects again, when the broker's limit on a session comes."""
    topic, access = (
        site.probe.create("secured"),
        site.login(client, ADMIN, "PLAIN" if client.name == "kcat" else "SCRAM-SHA-256"),
    )
    with client.start("consume", topic=topic, offset=0, **access.fields) as reader:
        with client.producer(topic, **access.fields) as producer, Feeder(producer.send) as feeder:
            producer.wait("acked", 1)
            time.sleep(SESSION_S + 1)
        reader.wait("record", len(feeder.sent))
    expect("the records read", reader.records(), feeder.sent)


def certificate(site: Secured, client: Driver) -> None:
    round_trip(site, site.certified(client, site.identity))


def foreign_certificate(site: Secured, client: Driver) -> None:
    """Its issuer has the trusted one's name, or the client would not even send it."""
    forger = Authority(site.probe.cluster.directory / site.probe.name("forger"))
    shows(site.certified(client, forger.issue("client")).error(), r"(?i)alert")


def users(site: Secured) -> None:
    site.add_user("bob")
    site.tool("ConfigCommand", "--user bob --alter --add-config SCRAM-SHA-512=[iterations=8192,password=other]")
    eventually("the error with a second mechanism", site.login(site.java, "bob", "SCRAM-SHA-512", "other").error, None)
    described = site.tool("ConfigCommand", "--user bob --describe")
    shows(described, "'bob' are .*SCRAM-SHA-256=iterations=4096")
    shows(described, "'bob' are .*SCRAM-SHA-512=iterations=8192")
    change = f"--user {ADMIN} --alter --add-config SCRAM-SHA-256=[password=mine]"
    shows(site.tool("ConfigCommand", change, user="bob", status=1), "ClusterAuthorizationException")
    site.tool("ConfigCommand", "--user bob --alter --add-config SCRAM-SHA-256=[password=changed]")
    site.await_logins("bob", password="changed")
    shows(site.login(site.java, "bob", password=PASSWORD).error(), BAD_LOGIN)
    site.tool("ConfigCommand", "--user bob --alter --delete-config SCRAM-SHA-256")
    site.await_logins("bob", works=False, password="changed")


def acls(site: Secured) -> None:
    site.add_user("alice")
    probe, alice, acl = site.probe, site.login(site.java, "alice"), partial(site.tool, "AclCommand")
    topic, secret, record = probe.create("shop-orders"), probe.create("shop-secret"), numbered("allowed", 1)

    def change(words: str, count: int) -> None:
        acl(words)

        def known() -> set[int]:
            answers = (
                probe.call(broker, wire.DESCRIBE_ACLS, {"principal": "User:alice"}) for broker in probe.cluster.ids
            )
            return {sum(len(resource["acls"]) for resource in answer["resources"]) for answer in answers}

        eventually("alice's ACLs on each broker", known, {count})

    def writing(to: str) -> str | None:
        job = site.java.producer(to, **alice.fields)
        job.send(record)
        return job.error()

    def joining() -> str | None:
        job = site.java.start("join", topic=topic, group="shoppers", **alice.fields)
        with suppress(Failure):
            job.wait("record", 1)
        return job.error()

    expect("the topics that she sees at first", site.java.ask("topics", **alice.fields), [])
    shows(writing(topic), "AuthorizationException")
    shows(acl("--list", user="alice", status=1), "ClusterAuthorizationException")

    change("--add --allow-principal User:alice --producer --topic shop- --resource-pattern-type prefixed", 3)
    expect("the topics that she sees", sorted(site.java.ask("topics", **alice.fields)), [topic, secret])
    change(f"--add --deny-principal User:alice --operation Write --topic {secret}", 4)
    expect("the error from an allowed write", writing(topic), None)
    shows(writing(secret), "TopicAuthorizationException")
    expect("the records stored", probe.ends(topic) + probe.ends(secret), [1, 0])
    listed = acl(f"--list --topic {secret} --resource-pattern-type match")
    shows(listed, r"name=shop-, patternType=PREFIXED")
    shows(listed, r"principal=User:alice, host=\*, operation=WRITE, permissionType=DENY")

    shows(joining(), "GroupAuthorizationException")
    change(f"--add --allow-principal User:alice --consumer --topic {topic} --group shoppers", 7)
    expect("the error from an allowed group", joining(), None)

    with site.java.start("transact", id="till", timeout=60_000, **alice.fields) as job:
        shows(job.attempt("init"), "TransactionalIdAuthorizationException")
    change("--add --allow-principal User:alice --operation Write --transactional-id till", 8)
    with transactions.producer(site.java, "till", 60_000, **alice.fields) as job:
        transactions.begin(job, "paid", topic)
        job.take("commit")

    change(f"--remove --force --topic {secret}", 7)
    expect("the error once the denial is gone", writing(secret), None)


def quotas(site: Secured) -> None:
    site.add_user("carol")
    topic, config = site.probe.create("limited"), partial(site.tool, "ConfigCommand")
    site.tool("AclCommand", f"--add --allow-principal User:carol --producer --consumer --topic {topic} --group *")
    carol = site.login(site.java, "carol")
    eventually("the topics that she sees", lambda: site.java.ask("topics", **carol.fields), [topic])

    def throttled(tool: str, words: str) -> bool:
        output = site.tool(tool, f"--topic {topic} --num-records 1 --print-metrics {words}", user="carol")
        (longest,) = re.findall(r"-throttle-time-max:\S+\s*: (\S+)", output)
        return float(longest) > 0

    def both() -> list[bool]:
        """One record each way, which alone is more than the quota saves up."""
        read = f"--group {site.probe.name('limited')} --timeout 50000"
        return [
            throttled("ProducerPerformance", "--record-size 600000 --throughput -1"),
            throttled("ConsumerPerformance", read),
        ]

    expect("which are throttled without a quota", both(), [False, False])
    config("--user carol --alter --add-config producer_byte_rate=50000,consumer_byte_rate=50000")
    eventually(
        "the quota is described", lambda: "producer_byte_rate=50000.0" in config("--user carol --describe"), True
    )
    eventually("which are throttled", both, [True, True])
    config("--user carol --alter --delete-config producer_byte_rate,consumer_byte_rate")
    eventually("which are throttled after it", both, [False, False])

    config("--user carol --client-defaults --alter --add-config consumer_byte_rate=7000000")
    line = "user-principal 'carol', the default client-id are consumer_byte_rate=7000000.0"
    eventually("a default is described", lambda: line in config("--user carol --client-defaults --describe"), True)


CLIENT_CASES: dict[str, Callable[..., None]] = {
    "session outlived": long_session,
    **{mechanism: partial(login, mechanism) for mechanism in MECHANISMS},
    "wrong password": wrong_password,
    "client certificate": certificate,
    "foreign certificate": foreign_certificate,
}
TOOL_CASES: dict[str, Callable[[Secured], None]] = {
    "AclCommand": acls,
    "ConfigCommand for users": users,
    "ConfigCommand for quotas": quotas,
}
