"""Installs what the manifests in `drivers` pin, under target/compat, and gives the command that starts each driver."""

import hashlib
import os
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from pathlib import Path

from .checks import Failure

ROOT = Path(__file__).resolve().parents[2]
DRIVERS = ROOT / "tests/compat/drivers"
TARGET = ROOT / "target/compat"
# For a JVM that starts quickly and costs little, at the price of its top speed.
QUICK_JVM = ("-Xmx768M", "-XX:+UseSerialGC", "-XX:TieredStopAtLevel=1", "-XX:-UsePerfData")

LOCKS: dict[str, threading.Lock] = {}
# Two runs would write to the same local repository.
MAVEN = threading.Lock()


def program(name: str | Path) -> str:
    if (found := shutil.which(name)) is None:
        raise Failure(f"{name} is not installed, or not on PATH")
    return found


def run(name: str | Path, *arguments: str | Path, cwd: Path = ROOT) -> None:
    command = [program(name), *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=900)
    if done.returncode != 0:
        raise Failure(f"{' '.join(command)} ended with status {done.returncode}:\n{done.stdout}{done.stderr}")


def built(name: str, sources: Sequence[Path], build: Callable[[Path], None]) -> Path:
    """The directory `name`, which `build` fills again whenever `sources` have changed."""
    directory, digest = TARGET / name, hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()
    stamp = directory / f"built-from-{digest[:16]}"
    with LOCKS.setdefault(name, threading.Lock()):
        if not stamp.exists():
            shutil.rmtree(directory, ignore_errors=True)
            directory.mkdir(parents=True)
            build(directory)
            stamp.touch()
    return directory


def jdk(name: str) -> str:
    return program(Path(os.environ["JAVA_HOME"], "bin", name) if os.environ.get("JAVA_HOME") else name)


def java(classpath: str, flags: Sequence[str]) -> list[str]:
    quiet = ["--enable-native-access=ALL-UNNAMED", "-Dorg.slf4j.simpleLogger.defaultLogLevel=warn"]
    return [jdk("java"), *flags, *quiet, "-Dorg.slf4j.simpleLogger.showDateTime=true", "-cp", classpath]


def jars(name: str, pom: Path) -> str:
    def fetch(directory: Path) -> None:
        run("mvn", "-q", "-B", "-f", pom, "dependency:copy-dependencies", f"-DoutputDirectory={directory}")

    with MAVEN:
        return f"{built(name, [pom], fetch)}/*"


def kafka_jars() -> str:
    """The class path of Kafka's broker, client, tools and Streams."""
    return jars("kafka", DRIVERS / "java/pom.xml")


def connect_program(name: str) -> list[str]:
    return [*java(jars("connect", DRIVERS / "connect/pom.xml"), QUICK_JVM), f"org.apache.kafka.connect.{name}"]


def java_program(name: str) -> list[str]:
    kafka, sources = kafka_jars(), sorted(DRIVERS.glob("java/*.java"))

    def build(directory: Path) -> None:
        # Some of Kafka's jars name others that are not there, and some hold annotation processors.
        lints = ["-Xlint:all,-path", "-Werror", "-proc:none"]
        run(jdk("javac"), *lints, "--release", "17", "-cp", kafka, "-d", directory, *sources)

    classes = built("java", [DRIVERS / "java/pom.xml", *sources], build)
    return [*java(f"{classes}:{kafka}", QUICK_JVM), name]


def go_driver(client: str) -> list[str]:
    def build(directory: Path) -> None:
        run("go", "build", "-buildvcs=false", "-o", directory / "driver", cwd=DRIVERS / "go")

    return [str(built("go", sorted(DRIVERS.glob("go/*")), build) / "driver"), client]


def node_driver() -> list[str]:
    manifests = [DRIVERS / "node/package.json", DRIVERS / "node/package-lock.json"]

    def fetch(directory: Path) -> None:
        for manifest in manifests:
            shutil.copy(manifest, directory)
        run("npm", "ci", "--ignore-scripts", cwd=directory)

    modules = built("node", manifests, fetch) / "node_modules"
    return ["env", f"NODE_PATH={modules}", program("node"), str(DRIVERS / "node/driver.js")]


def module(python: str | Path, name: str) -> list[str]:
    return ["env", f"PYTHONPATH={ROOT / 'tests'}", str(python), "-m", f"compat.drivers.python.{name}"]


def python_driver(name: str) -> list[str]:
    requirements = DRIVERS / "python/requirements.txt"

    def fetch(directory: Path) -> None:
        run(sys.executable, "-m", "venv", directory)
        run(directory / "bin/pip", "install", "--quiet", "--requirement", requirements)

    return module(built("python", [requirements], fetch) / "bin/python", name)


def native_driver(binary: Path) -> list[str]:
    return [*module(sys.executable, "drive_native"), program(binary)]


def kcat_driver() -> list[str]:
    program("kcat")
    return module(sys.executable, "drive_kcat")


CLIENTS: dict[str, Callable[[], list[str]]] = {
    "java": lambda: java_program("Driver"),
    "confluent-kafka": lambda: python_driver("drive_confluent"),
    "kcat": kcat_driver,
    "franz-go": lambda: go_driver("franz-go"),
    "sarama": lambda: go_driver("sarama"),
    "kafka-python": lambda: python_driver("drive_kafka_python"),
    "kafkajs": node_driver,
}
