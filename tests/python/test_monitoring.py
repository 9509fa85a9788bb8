"""Real brokers in front of a real Prometheus, with the configuration, alerts and dashboard of docs/monitoring."""

import json
import os
import random
import re
import signal
import socket
import subprocess
import tempfile
import time
import unittest
import urllib.parse
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
MONITORING = ROOT / "docs/monitoring"
BINARY = os.environ.get("MILLRACE", ROOT / "target/debug/millrace")
PATIENCE_S = 90
METRICS_PORTS = 72
OUTAGES = {"BrokerDown", "VoterDown", "UnderReplicated", "OfflinePartitions", "UnderMinIsr"}
QUORUM_OUTAGES = {"BrokerNotReady", "NoController", "QuorumWithoutLeader"}
DISK_SHORTAGES = {"DiskFull", "DiskFilling"}
LOCAL = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def claim_ports() -> tuple[int, socket.socket]:
    """A hundred, held by the last of them, as the other tests' clusters hold theirs."""
    for first in random.sample(range(10_000, 32_000, 100), 50):
        try:
            for port in range(first, first + 99):
                socket.create_server(("127.0.0.1", port)).close()
            return first, socket.create_server(("127.0.0.1", first + 99))
        except OSError:
            continue
    raise OSError("there are no free ports")


def get(port: int, path: str) -> bytes:
    with LOCAL.open(f"http://127.0.0.1:{port}{path}", timeout=PATIENCE_S) as response:
        return response.read()


class Monitoring(unittest.TestCase):
    def start(self, *command: object, **options: Any) -> subprocess.Popen[bytes]:
        process = self.enterContext(subprocess.Popen(list(map(str, command)), **options))
        self.addCleanup(process.terminate)
        return process

    def millrace(self, words: str, lines: bytes = b"") -> bytes:
        command = [BINARY, *words.split(" "), "-b", f"127.0.0.1:{self.port}"]
        return subprocess.run(command, input=lines, stdout=subprocess.PIPE, check=True).stdout

    def ask(self, path: str, **parameters: str) -> Any:
        return json.loads(get(self.port + 98, f"/api/v1/{path}?{urllib.parse.urlencode(parameters)}"))["data"]

    def query(self, expression: str) -> list[Any]:
        return self.ask("query", query=expression)["result"]

    def wait_for(self, look: Callable[[], object], wanted: object) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while True:
            try:
                seen = look()
            except OSError as error:
                seen = error
            if seen == wanted or time.monotonic() > deadline:
                return self.assertEqual(seen, wanted)
            time.sleep(0.1)

    def firing(self, among: set[str]) -> set[str]:
        """Others may fire for the state of the machine, such as its free space."""
        alerts = [alert for alert in self.ask("alerts")["alerts"] if alert["state"] == "firing"]
        self.assertNotRegex(str([alert["annotations"] for alert in alerts]), "error expanding|<no value>")
        return {alert["labels"]["alertname"].removeprefix("Millrace") for alert in alerts} & among

    def kill(self, broker: int) -> None:
        os.kill(int((self.home / f"broker-{broker}/pid").read_text()), signal.SIGKILL)

    def start_cluster(self) -> None:
        self.home = Path(self.enterContext(tempfile.TemporaryDirectory(dir=ROOT / "target")))
        self.port, claim = claim_ports()
        self.enterContext(claim)
        settings = [
            "shards=1",
            "cpus=none",
            "broker.session.timeout.ms=3000",
            "group.initial.rebalance.delay.ms=0",
            "offsets.topic.num.partitions=3",
            f"disk.fault.file={self.home}/drill",
        ]
        command = [BINARY, "--log-level=error", "cluster", "--dir", self.home, "--port", self.port]
        cluster = self.start(*command, *(f"-X{setting}" for setting in settings), stdout=subprocess.PIPE)
        self.assertTrue(cluster.stdout.readline().startswith(b"ready"))

    def start_prometheus(self) -> None:
        """It looks once a second, and no alert waits."""
        config = (MONITORING / "prometheus.yml").read_text().replace("15s", "1s")
        config = re.sub(r"(?<=127\.0\.0\.1:)\d+", lambda port: str(int(port[0]) - 9092 + self.port), config)
        (self.home / "prometheus.yml").write_text(config)
        (self.home / "alerts.yml").write_text(re.sub(r"for: \w+", "for: 0s", (MONITORING / "alerts.yml").read_text()))
        self.start(
            "prometheus",
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=series",
            "--log.level=error",
            f"--web.listen-address=127.0.0.1:{self.port + 98}",
            cwd=self.home,
        )

    def test_promtool_accepts_the_configuration_and_the_alerts(self) -> None:
        for kind, name in [("config", "prometheus.yml"), ("rules", "alerts.yml")]:
            subprocess.run(["promtool", "check", kind, MONITORING / name], stdout=subprocess.DEVNULL, check=True)

    def test_every_other_alert_fires_on_made_up_series(self) -> None:
        cases = Path(__file__).with_name("alerts.yml")
        subprocess.run(["promtool", "test", "rules", cases], check=True)
        made_up = set(re.findall(r'alertname="Millrace(\w+)"', cases.read_text()))
        alerts = set(re.findall(r"alert: Millrace(\w+)", (MONITORING / "alerts.yml").read_text()))
        self.assertEqual(alerts - made_up, OUTAGES | QUORUM_OUTAGES | DISK_SHORTAGES | {"Failover"})

    def test_the_dashboard_has_data_and_failures_fire_the_alerts_until_they_are_mended(self) -> None:
        self.start_cluster()
        self.start_prometheus()
        group = 'a"b\\c\né'
        for topic in ["events -p 6 -r 3", "strict -r 3 -c min.insync.replicas=3", "lonely -p 3 -r 1"]:
            self.millrace(f"topic create {topic}")
        self.millrace("produce events", b"record\n" * 10)
        self.millrace(f"consume events --group {group} --from start -n 10")
        self.wait_for(lambda: [it["metric"]["group"] for it in self.query("millrace_group_lag_records")], [group])
        for broker in range(3):
            page = get(self.port + METRICS_PORTS + broker, "/metrics")
            subprocess.run(["promtool", "check", "metrics"], input=page, check=True)

        dashboard = (MONITORING / "dashboard.json").read_text()
        for variable, value in [("$job", "millrace"), ("$instance", ".*"), ("$__rate_interval", "1m")]:
            dashboard = dashboard.replace(variable, value)
        queries = [target["expr"] for panel in json.loads(dashboard)["panels"] for target in panel.get("targets", [])]
        self.wait_for(lambda: [expression for expression in queries if not self.query(expression)], [])

        watched = OUTAGES | QUORUM_OUTAGES | {"DiskFull", "UncleanElection", "DamagedReplicas"}
        self.wait_for(lambda: (len(self.query("rate(millrace_ready[1m])")), self.firing(watched)), (3, set()))
        self.kill(0)
        self.wait_for(lambda: self.firing(watched | {"Failover"}), OUTAGES | {"Failover"})
        self.kill(1)
        self.wait_for(lambda: self.firing(watched), QUORUM_OUTAGES | {"BrokerDown"})
        for broker in [0, 1]:
            config = self.home / f"broker-{broker}/server.properties"
            self.start(BINARY, "serve", "--config", config, stderr=subprocess.DEVNULL)
        self.wait_for(lambda: self.firing(watched), set())
        (self.home / "drill").write_text("full")
        self.wait_for(lambda: self.firing(DISK_SHORTAGES), DISK_SHORTAGES)
        rules = [rule for group in self.ask("rules")["groups"] for rule in group["rules"]]
        self.assertEqual([rule["name"] for rule in rules if rule["health"] != "ok"], [])
