#!/usr/bin/env python3
"""Measures the cost of TLS, or with --baseline a change in plain text, and prints it as Markdown.

The variants take turns, so that a drift of the machine falls on all of them. Nothing else should run meanwhile.
"""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path
from statistics import median

from figures import ROOT, Json, loadgen, row, table
from versus.results import spread

# Each is of the run at the highest rate, or of the steady one.
FIGURES: list[tuple[str, str, Callable[[Json], float]]] = [
    ("MB/s", "max", lambda report: report["throughput"]["mb_per_s"]),
    ("Broker CPU-s/GB", "max", lambda report: report["brokers"]["cpu_s_per_gb"]),
    ("p99 ack at the steady rate, ms", "steady", lambda report: report["latency_ms"]["ack"]["p99"]),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--binary", type=Path, default=ROOT / "target/release/millrace")
    parser.add_argument("--baseline", type=Path, help="an older binary, to run in plain text as well")
    parser.add_argument("--security", nargs="*", default=["SASL_SSL"], help="the protocols besides plain text, if any")
    parser.add_argument("--runs", type=int, default=5, help="of each variant at each rate")
    parser.add_argument("--seconds", type=int, default=10, help="of each run")
    parser.add_argument("--rate", type=int, default=20_000, help="records a second in the steady runs; 0 for none")
    parser.add_argument("--dir", type=Path, default=ROOT / "target/tls", help="for data, and each run's JSON")
    parser.add_argument("options", nargs="*", help="after --, more options for the load generator")
    args = parser.parse_args()
    if args.runs < 1:
        parser.error("--runs must be at least 1")

    variants: dict[str, tuple[Path, list[str]]] = {"baseline": (args.baseline, [])} if args.baseline else {}
    variants["PLAINTEXT"] = (args.binary, [])
    variants |= {protocol: (args.binary, ["--security", protocol]) for protocol in args.security}
    for binary, _ in variants.values():
        if not os.access(binary, os.X_OK):
            sys.exit(f"{binary} is missing: run cargo build --release")
    args.dir.mkdir(parents=True, exist_ok=True)

    rates = {"max": "max", "steady": str(args.rate)} if args.rate else {"max": "max"}
    reports: dict[tuple[str, str], list[Json]] = {(name, load): [] for name in variants for load in rates}
    for load, rate in rates.items():
        for run in range(args.runs):
            for name in list(variants)[:: 1 if run % 2 == 0 else -1]:
                binary, security = variants[name]
                where = argparse.Namespace(binary=binary.resolve(), dir=args.dir.resolve())
                options = ["--rate", rate, "--duration", f"{args.seconds}s", *security, *args.options]
                reports[name, load].append(loadgen(where, f"{name}-{load}-{run}", *options))

    figures = [figure for figure in FIGURES if figure[1] in rates]
    table("Variant", *(heading for heading, _, _ in figures), f"MB/s against {next(iter(variants))}")
    columns = {name: [[read(it) for it in reports[name, load]] for _, load, read in figures] for name in variants}
    first = median(next(iter(columns.values()))[0])
    for name, values in columns.items():
        row([name, *map(spread, values), f"{median(values[0]) / first - 1:+.1%}"])


if __name__ == "__main__":
    main()
