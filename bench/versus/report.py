"""The comparison as Markdown, and as one page that needs no network."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from html import escape

from . import chart
from .results import Results, Series, Target, judge, number, spread
from .rows import DURABILITIES, ROWS, Row

TITLE = "Millrace and Apache Kafka"
METHOD = (
    "Cells give the median and the range. Unless a row says otherwise, records are 1 KiB and incompressible, with "
    "acks=all, a live consumer and a clean audit, and both brokers are driven by librdkafka with the same settings. "
    "For Kafka, written is its default and fsync is flush.messages=1. CPU is that of the brokers' processes, which "
    "leaves out the kernel's write-back of Kafka's page cache."
)


@dataclass(frozen=True)
class Table:
    header: list[str]
    rows: list[list[str]]


@dataclass(frozen=True)
class Section:
    title: str
    notes: list[str]
    table: Table
    picture: str = ""


def goal(target: Target) -> str:
    if not target.peer:
        return f"{target.relation} {target.factor:g}"
    share = Fraction(target.factor).limit_denominator(100)
    factor = "" if share == 1 else f"{share} of " if share.numerator == 1 else f"{target.factor:g} × "  # noqa: RUF001
    return f"{target.relation} {factor}{'the best of ' if target.best else ''}{target.peer}"


def targets(results: Results, rows: list[Row]) -> Table:
    lines = []
    for row in rows:
        for at, target in enumerate(row.targets):
            verdict = judge(results, row.name, target)
            ratio = "" if verdict.ratio is None else f"{verdict.ratio:.3g}"
            figures = [spread(verdict.ours), spread(verdict.theirs), ratio, goal(target), verdict.word]
            lines.append(
                ["" if at else row.title, target.figure, target.ours.removeprefix("millrace").strip(" -"), *figures]
            )
    return Table(["Load", "Figure", "Ours with", "Millrace", "Peer", "Ratio", "Target", "Verdict"], lines)


def details(results: Results, row: Row) -> Section:
    sides = {it.name: results.rows[row.name][it.name] for it in row.entries if it.name in results.rows[row.name]}
    names = list(dict.fromkeys(name for series in sides.values() for run in series.runs for name in run))
    if row.is_timeline:
        table = Table(names, [[number(run[name]) for name in names] for it in sides.values() for run in it.runs])
    else:
        lines = [[side, str(len(it.runs)), *(spread(it.values(name)) for name in names)] for side, it in sides.items()]
        table = Table(["Side", "Runs", *names], lines)
    figures = dict.fromkeys(target.figure for target in row.targets)
    panels = [
        found for name in figures for it in DURABILITIES for found in chart.panel(results, it, row.name, name, it)
    ]
    picture = chart.svg(panels, "Medians, with the range as a line.") if panels else ""
    return Section(row.title, [*filter(None, [row.note]), *provenance(sides)], table, picture)


def provenance(sides: dict[str, Series]) -> Iterator[str]:
    occasions: dict[str, list[str]] = {}
    for side, series in sides.items():
        occasions.setdefault(f"{series.when}, with {series.setup}", []).append(side)
        yield from (f"A run of {side} failed: {problem}" for problem in series.problems)
    for occasion, names in occasions.items():
        yield f"Measured {occasion}." if len(occasions) == 1 else f"Measured apart, {occasion}: {', '.join(names)}."


def sections(results: Results) -> list[Section]:
    about = [f"{name}: {value}." for name, value in results.about.items()]
    summary = Section("Targets", [METHOD, " ".join(about)], targets(results, ROWS))
    return [summary, *(details(results, row) for row in ROWS if row.name in results.rows)]


def markdown_table(table: Table) -> str:
    lines = [[plain(cell) for cell in line] for line in [table.header, *table.rows]]
    lines.insert(1, ["---"] * len(table.header))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plain(text: str) -> str:
    return re.sub(r"[][\\|*`<&]", r"\\\g<0>", " ".join(text.split()))


def markdown(results: Results) -> str:
    blocks = [f"# {TITLE}"]
    for section in sections(results):
        blocks += [f"## {section.title}", markdown_table(section.table), *map(plain, section.notes)]
    return "\n\n".join(blocks) + "\n"


def html(results: Results) -> str:
    def cell(text: str) -> str:
        mood = {"held": "good", "missed": "bad", "a run failed": "bad"}.get(text)
        return f'<td class="{mood}">{escape(text)}</td>' if mood else f"<td>{escape(text)}</td>"

    body = f"<h1>{TITLE}</h1>"
    for section in sections(results):
        header = "".join(f"<th>{escape(name)}</th>" for name in section.table.header)
        lines = "".join(f"<tr>{''.join(map(cell, line))}</tr>" for line in section.table.rows)
        notes = "".join(f'<p class="note">{escape(note)}</p>' for note in section.notes)
        body += f'<h2>{escape(section.title)}</h2>{notes}<div class="card">{section.picture}'
        body += f'<div class="scroll"><table><tr>{header}</tr>{lines}</table></div></div>\n'
    style = "".join((chart.STYLES / name).read_text() for name in ["chart.css", "page.css"])
    style += "svg { max-width: 840px } th, td { white-space: normal } table { overflow-wrap: normal }"
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    return f'<!doctype html><html lang="en">{head}<title>{TITLE}</title><style>{style}</style><main>{body}</main>\n'
