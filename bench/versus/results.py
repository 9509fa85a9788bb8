"""What has been measured, as it is kept in results.json, and whether that meets a target."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from statistics import median

VERSION = 1
# Fewer runs than this give a figure, and no verdict.
ENOUGH_RUNS = 3

Figures = dict[str, float]


@dataclass
class Series:
    """The runs of one side of one row."""

    # The same for all that one command measured.
    when: str
    setup: str
    runs: list[Figures] = field(default_factory=list)
    # Of runs that were broken or failed their audit. They give no figures.
    problems: list[str] = field(default_factory=list)

    def values(self, figure: str) -> list[float]:
        return [run[figure] for run in self.runs if figure in run]


@dataclass
class Results:
    about: dict[str, str] = field(default_factory=dict)
    # By row, and then by side.
    rows: dict[str, dict[str, Series]] = field(default_factory=dict)

    @staticmethod
    def load(path: Path) -> "Results":
        if not path.exists():
            return Results()
        try:
            saved = json.loads(path.read_text(encoding="utf-8-sig"))
            if saved["version"] != VERSION:
                raise ValueError(f"it has version {saved['version']}, not {VERSION}")
            rows = {row: {side: Series(**it) for side, it in sides.items()} for row, sides in saved["rows"].items()}
            return Results(saved["about"], rows)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise SystemExit(f"cannot read {path} ({error}): remove it, or choose another --out") from None

    def save(self, path: Path) -> None:
        draft = path.with_suffix(".new")
        draft.write_text(json.dumps({"version": VERSION, **asdict(self)}, indent=1) + "\n")
        draft.replace(path)

    def series(self, row: str, side: str) -> Series:
        return self.rows.get(row, {}).get(side, Series("", ""))


@dataclass(frozen=True)
class Target:
    """The median of our side's figure, against `factor` times the peer's, or against `factor` itself."""

    figure: str
    ours: str
    relation: str
    factor: float
    peer: str | None = None
    # For a peer that is in another row.
    peer_row: str | None = None
    # Against the peer's highest run, not its median.
    best: bool = False
    runs: int = ENOUGH_RUNS


@dataclass(frozen=True)
class Verdict:
    ours: list[float]
    theirs: list[float]
    ratio: float | None
    word: str


def are_comparable(sides: list[Series]) -> bool:
    """A machine's speed drifts, so only what one command measured can be compared."""
    return len({(side.when, side.setup) for side in sides}) == 1 and not any(side.problems for side in sides)


def judge(results: Results, row: str, target: Target) -> Verdict:
    sides = [results.series(row, target.ours)]
    sides += [results.series(target.peer_row or row, target.peer)] if target.peer else []
    ours, theirs = sides[0].values(target.figure), sides[1].values(target.figure) if target.peer else []
    if any(side.problems for side in sides):
        return Verdict(ours, theirs, None, "a run failed")
    if not ours or (target.peer and not theirs):
        return Verdict(ours, theirs, None, "not measured")
    base = (max(theirs) if target.best else median(theirs)) if theirs else 1
    value, bound = median(ours), target.factor * base
    holds = {"≤": value <= bound, "<": value < bound, "≥": value >= bound}[target.relation]
    word = "held" if holds else "missed"
    if len(ours) < target.runs or 0 < len(theirs) < min(target.runs, ENOUGH_RUNS):
        word = f"too few runs ({word})"
    elif not are_comparable(sides):
        word = f"measured apart ({word})"
    return Verdict(ours, theirs, value / base if theirs and base else None, word)


def number(value: float) -> str:
    return f"{value:,.{0 if value >= 100 or value == int(value) else 1 if value >= 10 else 2}f}"


def spread(values: list[float]) -> str:
    if len(values) < 2:
        return "".join(map(number, values))
    return f"{number(median(values))} ({number(min(values))} to {number(max(values))})"
