"""The verdicts and reports of bench/compare. No broker runs here."""

import sys
import tempfile
import unittest
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[2]
sys.path += [str(ROOT / "bench"), str(ROOT / "tests")]

from versus import chart, report  # noqa: E402
from versus.results import Results, Series, Target, judge  # noqa: E402
from versus.rows import ROWS  # noqa: E402


def results(ours: list[float], theirs: list[float], problems: tuple[str, ...] = ()) -> Results:
    def series(values: list[float]) -> Series:
        return Series("today", "defaults", [{"MB/s": value} for value in values], list(problems))

    return Results(rows={"one-broker": {"millrace written": series(ours), "kafka written": series(theirs)}})


def verdict(found: Results, relation: str, factor: float, best: bool = False) -> str:
    target = Target("MB/s", "millrace written", relation, factor, "kafka written", best=best)
    return judge(found, "one-broker", target).word


class Verdicts(unittest.TestCase):
    def test_medians_decide(self) -> None:
        found = results([1, 200, 210], [90, 100, 900])
        words = [verdict(found, *goal) for goal in [("≥", 2), ("≥", 2.1), ("≤", 2), ("<", 2)]]
        self.assertEqual(words, ["held", "missed", "held", "missed"])
        self.assertEqual(verdict(found, "≥", 2, best=True), "missed")

    def test_nothing_holds_on_missing_few_or_failed_runs(self) -> None:
        self.assertEqual(verdict(results([9, 9, 9], []), "≥", 1), "not measured")
        self.assertEqual(verdict(results([9, 9, 9], [1, 1]), "≥", 1), "too few runs (held)")
        self.assertEqual(verdict(results([9, 9, 9], [1, 1, 1], ("lost 1",)), "≥", 1), "a run failed")

    def test_sides_that_were_measured_apart_are_neither_judged_nor_drawn(self) -> None:
        found = results([9, 9, 9], [1, 1, 1])
        found.series("one-broker", "kafka written").when = "yesterday"
        self.assertEqual(verdict(found, "≥", 1), "measured apart (held)")
        self.assertEqual(chart.panel(found, "One broker", "one-broker", "MB/s"), [])

    def test_every_target_names_sides_that_are_measured(self) -> None:
        sides = {row.name: {entry.name for entry in row.entries} for row in ROWS}
        for row in ROWS:
            for target in row.targets:
                self.assertIn(target.ours, sides[row.name])
                self.assertIn(target.peer, {None, *sides[target.peer_row or row.name]})


class Reports(unittest.TestCase):
    def test_a_message_stays_text(self) -> None:
        found = results([2], [1], ("<b>a | b</b>\nc",))
        self.assertIn("&lt;b&gt;a | b", report.html(found))
        self.assertIn(r"\<b>a \| b\</b> c", report.markdown(found))

    def test_bars_are_to_scale(self) -> None:
        bars = ElementTree.fromstring(chart.headlines(results([400], [100]))).findall("{*}g/{*}rect")
        self.assertEqual([float(bar.attrib["width"]) / chart.BAR_WIDTH for bar in bars], [1, 0.25])

    def test_results_come_back_as_saved_and_another_file_is_refused(self) -> None:
        with tempfile.TemporaryDirectory() as directory:
            path, found = Path(directory, "results.json"), results([1, 2], [3])
            found.save(path)
            self.assertEqual(Results.load(path), found)
            path.write_text("[]")
            self.assertRaisesRegex(SystemExit, "cannot read", Results.load, path)
