"""From files to one stream of entries in time order, holding only a bounded number of lines."""

from __future__ import annotations

import gzip
import re
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from heapq import merge
from io import BufferedReader, TextIOWrapper
from itertools import count, islice
from operator import attrgetter

from caudal.errors import CaudalError
from caudal.simulate.entry import Entry, Unreadable
from caudal.simulate.report import SkippedLine

Log = tuple[str, BufferedReader]  # a name for messages, and the file

LONGEST_LINE = 1 << 16
SORTED_LINES = 20_000  # how far out of place a line may be

_GIVE_UP_AT = 1 << 26  # a line this long is no log, and may never end
_SORTED_BEFORE_MERGING = 200
_GZIP = b"\x1f\x8b"
_MAYBE_SECRET = re.compile(r'\?[^\s"]+|(?<=": ")[^"]+|(?<=":")[^"]+|(?<=\[")[^"]+|[\w+=-]{16,}')
_time_of = attrgetter("at_us")


class BadLog(CaudalError):
    """A file cannot be read as an access log."""


class Skips:
    def __init__(self) -> None:
        self.by_reason = Counter[str]()
        self.first: SkippedLine | None = None

    def add(self, log: str, line: int, reason: str, text: str = "") -> None:
        self.by_reason[reason] += 1
        if self.first is None:
            self.first = SkippedLine(log, line, reason, _MAYBE_SECRET.sub("…", text[:200].strip())[:120])


def read_logs(logs: Sequence[Log], parse: Callable[[str], Entry], skips: Skips) -> Iterator[list[Entry]]:
    """Batches of entries. The logs may be in any order and may overlap, as those of several hosts do."""
    streams = [_entries(name, file, parse, skips) for name, file in logs]
    if len(streams) == 1:
        return _sorted_batches(streams[0], SORTED_LINES)
    # Sorting a little first keeps one wild timestamp from holding up the rest of its file.
    tidied = [(entry for batch in _sorted_batches(s, _SORTED_BEFORE_MERGING) for entry in batch) for s in streams]
    return _sorted_batches(merge(*tidied, key=_time_of), SORTED_LINES)


def _sorted_batches(entries: Iterator[Entry], held_back: int) -> Iterator[list[Entry]]:
    waiting = list(islice(entries, held_back))
    while arrived := list(islice(entries, held_back // 2)):
        waiting += arrived
        waiting.sort(key=_time_of)
        yield waiting[: len(arrived)]
        del waiting[: len(arrived)]
    yield sorted(waiting, key=_time_of)


def _entries(log: str, file: BufferedReader, parse: Callable[[str], Entry], skips: Skips) -> Iterator[Entry]:
    content = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
    with TextIOWrapper(content, encoding="utf-8-sig", errors="replace") as text:
        text._CHUNK_SIZE = 1 << 16  # type: ignore[attr-defined]  # gzip is a third slower 8 KiB at a time
        read_line = text.readline
        try:
            for number in count(1):
                if not (line := read_line(LONGEST_LINE)):
                    return
                if len(line) == LONGEST_LINE and not line.endswith("\n"):
                    _pass_over_the_rest(read_line, f"{log}: line {number}")
                    skips.add(log, number, "it is over 64 KiB long", line)
                    continue
                try:
                    entry = parse(line)
                except Unreadable as reason:
                    if not line.isspace():
                        skips.add(log, number, str(reason), line)
                else:
                    entry.log, entry.line = log, number
                    yield entry
        except EOFError:
            skips.add(log, number, "the gzip file is cut short there")
        except (gzip.BadGzipFile, zlib.error) as error:
            raise BadLog(f"{log}: is a damaged gzip file: {error}.") from None


def _pass_over_the_rest(read_line: Callable[[int], str], place: str) -> None:
    for _ in range(_GIVE_UP_AT // LONGEST_LINE):
        if not (part := read_line(LONGEST_LINE)) or part.endswith("\n"):
            return
    raise BadLog(f"{place} is over 64 MiB long, so this is not an access log.")
