"""How a case states what it expects."""

import re
import time
from collections.abc import Callable

# Only a failing case waits this long.
PATIENCE_S = 60


class Failure(Exception):
    """A case did not see what it expected, or something that it needs is missing."""


def brief(value: object) -> str:
    text = repr(value)
    return text if len(text) < 600 else f"{text[:400]} ... {text[-200:]}"


def expect(what: str, seen: object, wanted: object) -> None:
    if seen == wanted:
        return
    if isinstance(seen, list) and isinstance(wanted, list):
        same = next((at for at, (a, b) in enumerate(zip(seen, wanted, strict=False)) if a != b), None)
        if same is not None:
            what = f"{what} ({len(seen)} of {len(wanted)}), at {same}"
            raise Failure(f"{what}: saw {brief(seen[same])}, expected {brief(wanted[same])}")
    raise Failure(f"{what}: saw {brief(seen)}, expected {brief(wanted)}")


def shows(output: str | None, pattern: str) -> None:
    if output is None or not re.search(pattern, output, re.MULTILINE):
        raise Failure(f"{pattern!r} is not in {brief(output)}")


def eventually(what: str, look: Callable[[], object], wanted: object, patience_s: float = PATIENCE_S) -> None:
    deadline = time.monotonic() + patience_s
    while (seen := look()) != wanted and time.monotonic() < deadline:
        time.sleep(0.05)
    expect(what, seen, wanted)
