"""Measures Millrace and Apache Kafka in turn, and writes the comparison. Nothing else should run meanwhile.

Each row replaces what --out held of the sides that it measured, and the rest is kept. The exit status is 1 if a run was
broken or failed its audit. A missed target does not change it.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from compat.checks import Failure
from compat.install import ROOT, kafka_jars, program

from . import chart, machine, report, trials
from .results import ENOUGH_RUNS, Results, Series, number
from .rig import Rig
from .rows import KILLS, ROWS, Entry, Row


def setting(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not name or not equals:
        raise ValueError(text)
    return name, value


def at_least(least: float) -> Callable[[str], float]:
    """Of the same type as `least`."""

    def number(text: str) -> float:
        if not least <= (value := type(least)(text)) < 1e9:
            raise argparse.ArgumentTypeError(f"must be at least {least:g}, and finite")
        return value

    return number


def parse() -> argparse.Namespace:
    rows = "\n".join(f"  {row.name:17}{row.title}{'' if row.is_default else ' (only if named)'}" for row in ROWS)
    parser = argparse.ArgumentParser(
        "bench/compare", None, __doc__, f"rows:\n{rows}", formatter_class=argparse.RawDescriptionHelpFormatter
    )

    def add(name: str, least: float, default: float, meaning: str) -> None:
        parser.add_argument(name, type=at_least(least), default=default, metavar="N", help=f"{meaning} ({default:g})")

    parser.add_argument("rows", nargs="*", metavar="ROW", help="by default all but retention; 'all' has that too")
    only = "only the sides whose names hold this, such as millrace, native or fsync; may be repeated to narrow it"
    parser.add_argument("--only", action="append", default=[], metavar="WORD", help=only)
    add("--runs", 1, ENOUGH_RUNS, "runs of each side")
    add("--seconds", 0.1, 10, "seconds measured in each run")
    add("--lead-in", 0.0, 2, "seconds of load before those")
    add("--warmup", 0.0, 60, "seconds of load on a new Kafka cluster, for each of its brokers")
    add("--kills", 1, KILLS, "runs of the failover with the native client")
    add("--backlog-mb", 1, 2000, "the size of the backlog")
    add("--retention-minutes", 0.1, 10, "the length of the retention run")
    add("--retention-rate", 1, 50_000, "its records a second")
    parser.add_argument("--log-file", type=Path, metavar="FILE", help="real log lines (the largest in /var/log)")
    for flag, name, whose in [("-X", "settings", "Millrace's brokers"), ("-K", "client_settings", "librdkafka")]:
        meaning = f"a setting for {whose}; may be repeated"
        parser.add_argument(flag, dest=name, type=setting, action="append", default=[], metavar="K=V", help=meaning)
    parser.add_argument("--binary", type=Path, help="one with the feature kafka-driver (builds a release)")
    parser.add_argument("--out", type=Path, default=ROOT / "target/compare", help="for the results (target/compare)")
    parser.add_argument("--dir", type=Path, help="on the disk to be measured; logs of failed runs stay there (--out)")
    parser.add_argument("--report", action="store_true", help="measure nothing, and write the reports again")
    options = parser.parse_args()
    if unknown := set(options.rows) - {"all", *(row.name for row in ROWS)}:
        parser.error(f"there is no row {min(unknown)}: see --help")
    return options


def plan(options: argparse.Namespace) -> list[tuple[Row, list[Entry]]]:
    named = [row for row in ROWS if {row.name, "all"} & set(options.rows) or (row.is_default and not options.rows)]
    found = [
        (row, [it for it in row.entries if all(word.lower() in it.name for word in options.only)]) for row in named
    ]
    if not any(entries for _, entries in found):
        raise Failure(f"no side of these rows has {' and '.join(options.only)} in its name")
    return [(row, entries) for row, entries in found if entries]


def prepare(options: argparse.Namespace, work: list[tuple[Row, list[Entry]]]) -> dict[str, str]:
    """Finds whatever is missing before the first run. Returns what is known of the machine and the products."""
    about, names = {"Machine": machine.describe()}, {row.name for row, _ in work}
    if "machine" in names:
        program("fio")
    if "log-lines" in names:
        about["Log lines"] = trials.log_file(options.log_file).name
    if not options.binary:
        build = [program("cargo"), "build", "--release", "--locked", "--features", "kafka-driver"]
        if subprocess.run(build, cwd=ROOT, check=False).returncode != 0:
            raise Failure("cannot build Millrace")
        options.binary = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release/millrace"
    options.binary = Path(program(options.binary.resolve()))
    if any(it.name.startswith("kafka") for _, entries in work for it in entries):
        if not os.environ.get("JAVA_HOME") and (jdk := machine.newest_jdk()):
            os.environ["JAVA_HOME"] = str(jdk)
        version = next(Path(kafka_jars()).parent.glob("kafka_*.jar")).stem.split("-", 1)[1]
        about["Kafka"] = f"{version} on JDK {machine.jdk_version(Path(os.environ.get('JAVA_HOME', '/')))}"
    return about


def describe(options: argparse.Namespace) -> str:
    flags = f"--seconds {options.seconds:g} --lead-in {options.lead_in:g} --warmup {options.warmup:g}"
    flags += f" --backlog-mb {options.backlog_mb}"
    for flag, settings in [("-X", options.settings), ("-K", options.client_settings)]:
        flags += "".join(f" {flag} {name}={value}" for name, value in settings)
    return f"{'/'.join(options.binary.parts[-2:])} and {flags}"


def measure(rig: Rig, row: Row, entries: list[Entry], when: str) -> dict[str, Series]:
    turns = [(run, it) for it in entries for run in range(getattr(rig.options, it.count) if it.count else 1)]
    found = {it.name: Series(when, describe(rig.options)) for it in entries}
    for run, it in sorted(turns, key=lambda turn: turn[0]) if row.alternates else turns:
        began = time.monotonic()
        try:
            found[it.name].runs += (figures := it.run(rig))
            outcome = "; ".join(f"{number(value)} {name}" for name, value in figures[-1].items())
        except (Failure, OSError, subprocess.SubprocessError) as error:
            found[it.name].problems.append(str(error))
            outcome = f"FAILED: {error}"
        print(f"  {it.name}, run {run + 1} ({time.monotonic() - began:.0f} s): {outcome}", flush=True)
    return found


def publish(results: Results, out: Path) -> None:
    results.save(out / "results.json")
    for suffix, render in [("md", report.markdown), ("html", report.html), ("svg", chart.headlines)]:
        (out / f"comparison.{suffix}").write_text(render(results), encoding="utf-8")


def main() -> int:
    options = parse()
    options.out.mkdir(parents=True, exist_ok=True)
    results, is_clean = Results.load(options.out / "results.json"), True
    if options.report:
        publish(results, options.out)
        return 0
    work, when = plan(options), time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime())
    results.about |= prepare(options, work)
    (parent := options.dir or options.out).mkdir(parents=True, exist_ok=True)
    options.dir = Path(tempfile.mkdtemp(prefix="run-", dir=parent)).resolve()
    print(f"The brokers' logs are in {options.dir}")
    with Rig(options) as rig:
        for row, entries in work:
            print(f"\n{row.name}: {row.title}", flush=True)
            found = measure(rig, row, entries, when)
            is_clean &= not any(series.problems for series in found.values())
            results.rows.setdefault(row.name, {}).update(found)
            publish(results, options.out)
            if row.targets:
                print(report.markdown_table(report.targets(results, [row])), flush=True)
    print(f"\nWrote {options.out}/comparison.md, .html and .svg")
    return 0 if is_clean else 1


if __name__ == "__main__":
    for stop in [signal.SIGTERM, signal.SIGHUP]:
        signal.signal(stop, signal.default_int_handler)
    try:
        sys.exit(main())
    except (Failure, OSError) as failure:
        sys.exit(f"error: {failure}")
    except KeyboardInterrupt:
        sys.exit(130)
