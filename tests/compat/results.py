"""Runs cases, and shows their outcomes as tables."""

import re
import sys
import time
import traceback
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from .checks import Failure

PASSED, FAILED, NOT_APPLICABLE = "ok", "FAILED", "n/a"


@dataclass
class Case:
    """A cell of a table. It has no `check` if the client or the broker lacks the feature altogether."""

    row: str
    column: str
    check: Callable[[], None] | None
    outcome: str = ""

    def matches(self, pattern: str) -> bool:
        return re.search(pattern, f"{self.column}: {self.row}", re.IGNORECASE) is not None

    def run(self) -> None:
        if self.check is None:
            self.outcome = NOT_APPLICABLE
            return
        began, cause = time.monotonic(), ""
        try:
            self.check()
        except Exception as error:
            cause = f"\n    {error}" if isinstance(error, Failure) else f"\n{traceback.format_exc()}"
        self.outcome = FAILED if cause else PASSED
        sys.stderr.write(f"{self.outcome:6} {time.monotonic() - began:5.1f} s  {self.column}: {self.row}{cause}\n")


def run_all(cases: Iterable[Case], at_once: int) -> None:
    pool = ThreadPoolExecutor(at_once)
    try:
        list(pool.map(Case.run, cases))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def tables(cases: Sequence[Case], clients: Sequence[str]) -> str:
    """One table has the clients as its columns. Each other column is a table of its own."""
    others = dict.fromkeys(case.column for case in cases if case.column not in clients)
    groups = [list(clients), *([column] for column in others)]
    return "\n\n".join(table([case for case in cases if case.column in columns]) for columns in groups).strip("\n")


def table(cases: Sequence[Case]) -> str:
    outcomes = {(case.row, case.column): case.outcome for case in cases}
    rows, columns = dict.fromkeys(row for row, _ in outcomes), dict.fromkeys(column for _, column in outcomes)
    lines = [["", *columns], *([row, *(outcomes.get((row, column), "") for column in columns)] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
