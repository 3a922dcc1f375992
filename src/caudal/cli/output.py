"""Everything that commands print. Callers choose their own ids, so nothing is ever read as markup or escapes."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

_WIDE_ENOUGH_FOR_ANY_ROW = 100_000


def printable(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def say(line: str = "") -> None:
    print(printable(line))


def print_json(value: object) -> None:
    from msgspec import to_builtins

    print(json.dumps(to_builtins(value), indent=2))


def print_table(columns: Sequence[str], rows: Iterable[Sequence[str | int | None]]) -> None:
    """A column that holds a number is set to the right."""
    from rich import box
    from rich.table import Table
    from rich.text import Text

    rows = list(rows)
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, column in enumerate(columns):
        numeric = any(isinstance(row[index], int) for row in rows)
        table.add_column(Text(column), justify="right" if numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(show_cell(value)) for value in row))
    _console().print(table)


def show_subject(subject: Mapping[str, str]) -> str:
    """As commands take it."""
    return " ".join(f"{dimension}={value}" for dimension, value in subject.items()) or "all callers"


def show_time(epoch_seconds: float) -> str:
    return f"{datetime.fromtimestamp(epoch_seconds, UTC):%Y-%m-%d %H:%M:%S}Z"


def show_wait(seconds: int) -> str:
    """The two largest units: "41s", "5m 3s", "12d 4h"."""
    parts = []
    for unit, length in (("d", 86_400), ("h", 3600), ("m", 60), ("s", 1)):
        count, seconds = divmod(seconds, length)
        if count:
            parts.append(f"{count}{unit}")
    return " ".join(parts[:2]) or "0s"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def show_cell(value: str | int | None) -> str:
    if value is None:
        return "-"
    return f"{value:,}" if isinstance(value, int) else printable(value)


def _console() -> Console:
    from rich.console import Console

    console = Console()
    if not console.is_terminal:  # a row stays on one line, for grep
        console.width = _WIDE_ENOUGH_FOR_ANY_ROW
    return console
