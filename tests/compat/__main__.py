"""Runs Kafka's clients and tools against a new cluster of three brokers, and prints a table of the outcomes."""

import argparse
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from . import suite
from .apache_kafka import ApacheKafka
from .checks import Failure
from .cluster import Cluster, Millrace, Product
from .driver import Driver
from .install import CLIENTS, QUICK_JVM, ROOT, TARGET, native_driver
from .lab import Lab
from .probe import Probe
from .results import FAILED, PASSED, tables


def pattern(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from error


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tests/compat/run", description=__doc__)
    product = parser.add_mutually_exclusive_group()
    binary = ROOT / "target/debug/millrace"
    product.add_argument("--millrace", type=Path, default=binary, metavar="BINARY", help="default: the debug build")
    product.add_argument("--kafka", action="store_true", help="test Apache Kafka, to check the suite itself")
    parser.add_argument("--only", type=pattern, default="", metavar="REGEX", help='such as "sarama: codec"')
    return parser.parse_args()


def run(arguments: argparse.Namespace, directory: Path) -> bool:
    native_command = None if arguments.kafka else native_driver(arguments.millrace.absolute())
    print(f"Installing what is missing under {TARGET}", file=sys.stderr)
    with ThreadPoolExecutor() as pool:
        commands = dict(zip(CLIENTS, pool.map(lambda install: install(), CLIENTS.values()), strict=True))
    product: Product = ApacheKafka(QUICK_JVM) if arguments.kafka else Millrace(arguments.millrace.absolute())
    with ExitStack() as stack:
        cluster = stack.enter_context(Cluster(product, directory, suite.SETTINGS))

        def start(name: str, command: list[str]) -> Driver:
            return stack.enter_context(Driver(name, command, cluster.bootstrap, directory))

        clients = {name: start(name, command) for name, command in commands.items()}
        versions = ", ".join(f"{name} {client.ask('version')}" for name, client in clients.items())
        native = start("native", native_command) if native_command else None
        cases = suite.run(Lab(product, directory, suite.SETTINGS), Probe(cluster), clients, native, arguments.only)
        outcomes = [case.outcome for case in cases]
        print(f"\n{versions}\n\n{tables(cases, list(clients))}\n")
        print(f"{outcomes.count(PASSED)} passed, {outcomes.count(FAILED)} failed. The logs are in {directory}")
        cluster.check_running()
    return PASSED in outcomes and FAILED not in outcomes


def main() -> int:
    arguments = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return 0 if run(arguments, TARGET / ("run-kafka" if arguments.kafka else "run-millrace")) else 1
    except Failure as failure:
        print(f"error: {failure}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


sys.exit(main())
