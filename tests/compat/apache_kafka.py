"""Apache Kafka from Maven's jars, as a product for `Cluster`: `with Cluster(ApacheKafka(), directory, {}) as kafka`.

Set JAVA_HOME to choose the JDK.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from .cluster import Settings
from .install import QUICK_JVM, java, kafka_jars, run

CLUSTER_ID = "bWlsbHJhY2UtY29tcGF0MQ"
# The collector that Kafka's manual recommends, with a heap that lets three brokers share a machine.
PRODUCTION_JVM = ("-Xms2G", "-Xmx2G", "-XX:+UseG1GC", "-XX:MaxGCPauseMillis=20", "-XX:G1HeapRegionSize=16M")


@dataclass(frozen=True)
class ApacheKafka:
    """Give it `QUICK_JVM` when its speed is not being measured."""

    jvm: Sequence[str] = PRODUCTION_JVM

    def settings(self, client_port: int, peer_port: int, brokers: int) -> Settings:
        return {
            "process.roles": "broker,controller",
            "listeners": f"PLAINTEXT://127.0.0.1:{client_port},CONTROLLER://127.0.0.1:{peer_port}",
            "controller.listener.names": "CONTROLLER",
            # Millrace's defaults, so that both give the same guarantee.
            "default.replication.factor": min(3, brokers),
            "offsets.topic.replication.factor": min(3, brokers),
            "transaction.state.log.replication.factor": min(3, brokers),
            "transaction.state.log.min.isr": 2 if brokers >= 3 else 1,
            "min.insync.replicas": 2 if brokers >= 3 else 1,
            # Kafka is faster when the kernel sizes these.
            "socket.send.buffer.bytes": -1,
            "socket.receive.buffer.bytes": -1,
            "replica.socket.receive.buffer.bytes": -1,
        }

    def prepare(self, configs: Sequence[Path]) -> None:
        tool = [*java(kafka_jars(), QUICK_JVM), "kafka.tools.StorageTool", "format", "--cluster-id", CLUSTER_ID]
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda config: run(*tool, "--config", config), configs))

    def command(self, config: Path) -> list[str]:
        return [*java(kafka_jars(), self.jvm), "kafka.Kafka", str(config)]
