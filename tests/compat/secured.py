"""A cluster with TLS, logins and ACLs, and the settings that its clients need."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .cases.tools import Tools
from .certificates import Authority
from .checks import eventually
from .cluster import Settings, write_properties
from .driver import Driver
from .lab import Lab
from .probe import Probe

MECHANISMS = ["SCRAM-SHA-256", "SCRAM-SHA-512", "PLAIN"]
ADMIN, PASSWORD = "admin", "correct-horse-battery"
CERTIFIED = "CN=client,O=Example"
SESSION_S = 8
LOGIN_MODULES = {
    "SCRAM": "org.apache.kafka.common.security.scram.ScramLoginModule",
    "PLAIN": "org.apache.kafka.common.security.plain.PlainLoginModule",
}


@dataclass(frozen=True)
class Access:
    """How a client gets in, as the fields of its jobs."""

    client: Driver
    brokers: str
    settings: Settings

    @property
    def fields(self) -> dict[str, Any]:
        return {"brokers": self.brokers, "settings": self.settings}

    def error(self, command: str = "topics", **fields: object) -> str | None:
        return self.client.start(command, **self.fields | fields).error()


@dataclass(frozen=True)
class Secured:
    """The probe is a super user, on a listener without TLS."""

    probe: Probe
    java: Driver
    authority: Authority
    # The key and certificate of a super user.
    identity: Path

    def trusting(self, client: Driver, protocol: str, java: Settings, librdkafka: Settings) -> Access:
        trusted = str(self.authority.certificate)
        java = {"ssl.truststore.type": "PEM", "ssl.truststore.location": trusted, **java}
        settings = java if client is self.java else {"ssl.ca.location": trusted, **librdkafka}
        return Access(client, self.probe.cluster.listeners[protocol], {"security.protocol": protocol, **settings})

    def login(self, client: Driver, user: str, mechanism: str = MECHANISMS[0], password: str = PASSWORD) -> Access:
        jaas = f'{LOGIN_MODULES[mechanism[:5]]} required username="{user}" password="{password}";'
        java: Settings = {"sasl.mechanism": mechanism, "sasl.jaas.config": jaas}
        librdkafka: Settings = {"sasl.mechanism": mechanism, "sasl.username": user, "sasl.password": password}
        return self.trusting(client, "SASL_SSL", java, librdkafka)

    def certified(self, client: Driver, identity: Path) -> Access:
        java: Settings = {"ssl.keystore.type": "PEM", "ssl.keystore.location": str(identity)}
        librdkafka: Settings = {"ssl.certificate.location": str(identity), "ssl.key.location": str(identity)}
        return self.trusting(client, "SSL", java, librdkafka)

    def tool(self, tool: str, words: str, user: str = ADMIN, status: int = 0) -> str:
        access = self.login(self.java, user)
        file = write_properties(self.probe.cluster.directory / f"{self.probe.name(user)}.properties", access.settings)
        return Tools(self.probe, self.java, access.brokers).run(tool, words, "--command-config", file, status=status)

    def await_logins(self, user: str, works: bool = True, password: str = PASSWORD) -> None:
        def working() -> set[bool]:
            access = self.login(self.java, user, password=password)
            return {access.error(brokers=broker) is None for broker in access.brokers.split(",")}

        eventually(f"whether {user} can log in", working, {works})

    def add_user(self, user: str) -> None:
        self.tool("ConfigCommand", f"--user {user} --alter --add-config SCRAM-SHA-256=[password={PASSWORD}]")
        self.await_logins(user)


@contextmanager
def secured(lab: Lab, java: Driver) -> Iterator[Secured]:
    home = lab.home("security")
    authority = Authority(home / "certificates")
    settings: Settings = {
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": authority.issue("broker"),
        "ssl.truststore.type": "PEM",
        "ssl.truststore.location": authority.certificate,
        "ssl.client.auth": "required",
        "sasl.enabled.mechanisms": ",".join(MECHANISMS),
        "connections.max.reauth.ms": SESSION_S * 1000,
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": f"User:ANONYMOUS;User:{ADMIN};User:{CERTIFIED}",
    }
    if lab.is_kafka:
        settings["listener.security.protocol.map"] = (
            "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SSL:SSL,SASL_SSL:SASL_SSL"
        )
        for mechanism in MECHANISMS:
            jaas = f'{LOGIN_MODULES[mechanism[:5]]} required user_{ADMIN}="{PASSWORD}";'
            settings[f"listener.name.sasl_ssl.{mechanism.lower()}.sasl.jaas.config"] = jaas
    else:
        (home / "password").write_text(PASSWORD)
        settings |= {"initial.user": ADMIN, "initial.user.password.file": home / "password"}
    with lab.cluster(home, settings, listeners=["SSL", "SASL_SSL"]) as probe:
        for mechanism in MECHANISMS[:2] if lab.is_kafka else []:
            Tools(probe, java).run(
                "ConfigCommand", f"--user {ADMIN} --alter --add-config {mechanism}=[password={PASSWORD}]"
            )
        site = Secured(probe, java, authority, authority.issue("client"))
        site.await_logins(ADMIN)
        yield site
