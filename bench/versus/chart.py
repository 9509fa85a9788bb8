"""Pairs of bars, as SVG."""

from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from statistics import median

from .results import Results, are_comparable, number
from .trials import COMMIT_RATE, CPU, IDLE_MEMORY, MB, P99, RECORDS, RESTART, UNAVAILABLE

STYLES = Path(__file__).resolve().parents[2] / "loadgen/src/html"
WIDTH, PANEL_HEIGHT, LABEL_WIDTH, BAR_WIDTH = 420, 84, 64, 250

HEADLINES = [
    ("One broker", "one-broker", MB),
    ("One broker", "one-broker", CPU),
    ("Three replicas", "three-brokers", MB),
    ("Three replicas", "three-brokers", CPU),
    ("20,000 records a second", "latency-one", P99),
    ("Three replicas", "commits-three", COMMIT_RATE),
    ("A leader is killed", "failover", UNAVAILABLE),
    ("One broker", "restart", RESTART),
    ("One broker", "restart", IDLE_MEMORY),
]


@dataclass(frozen=True)
class Panel:
    subject: str
    figure: str
    ours: list[float]
    theirs: list[float]


def panel(results: Results, subject: str, row: str, figure: str, durability: str = "written") -> list[Panel]:
    """None unless both have been measured, together and cleanly."""
    sides = [results.series(row, f"{side} {durability}") for side in ["millrace", "kafka"]]
    ours, theirs = (side.values(figure) for side in sides)
    return [Panel(subject, figure, ours, theirs)] if ours and theirs and are_comparable(sides) else []


def draw(at: int, it: Panel) -> str:
    scale = BAR_WIDTH / (max(it.ours + it.theirs) or 1)
    better = "more" if it.figure in (MB, RECORDS, COMMIT_RATE) else "less"
    parts = [f'<text class="title" y="14">{escape(it.subject)}: {escape(it.figure)}</text>']
    for series, (name, values) in enumerate([("Millrace", it.ours), ("Kafka", it.theirs)]):
        y = 24 + 22 * series
        low, high = (LABEL_WIDTH + value * scale for value in (min(values), max(values)))
        hint = f" ({better} is better)" if series == 0 else ""
        parts += [
            f'<text y="{y + 13}">{name}</text>',
            f'<rect x="{LABEL_WIDTH}" y="{y}" width="{max(1, median(values) * scale):.1f}" height="17" rx="2"'
            f' style="fill:var(--s{5 * series})"><title>{name}{hint}</title></rect>',
            f'<path d="M{low:.1f} {y + 8.5}H{high:.1f}" style="stroke:var(--ink)"/>',
            f'<text x="{high + 6:.1f}" y="{y + 13}" style="fill:var(--ink)">{number(median(values))}</text>',
        ]
    return f'<g transform="translate({16 + at % 2 * WIDTH} {12 + at // 2 * PANEL_HEIGHT})">{"".join(parts)}</g>'


def svg(panels: Sequence[Panel], caption: str, style: str = "") -> str:
    height = 36 + (len(panels) + 1) // 2 * PANEL_HEIGHT
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {2 * WIDTH} {height}" role="img">'
        f"<title>Millrace and Apache Kafka</title><style>{style}</style>"
        '<rect class="paper" width="100%" height="100%"/>'
        f"{''.join(draw(at, it) for at, it in enumerate(panels))}"
        f'<text x="16" y="{height - 14}">{escape(caption)}</text></svg>\n'
    )


def headlines(results: Results) -> str:
    panels = [found for headline in HEADLINES for found in panel(results, *headline)]
    caption = "Medians, with the range as a line. One client for both, no syncs. Less is better, except for rates."
    return svg(panels, caption, (STYLES / "chart.css").read_text())
