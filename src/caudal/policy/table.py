"""Reading one table of a policy, so that every mistake gives its place, its value and the fix."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NoReturn, TypeVar

from caudal.errors import PolicyError, suggest
from caudal.policy.units import MAX_AMOUNT

T = TypeVar("T")
D = TypeVar("D")
Word = TypeVar("Word", bound=str)
Parser = Callable[[Any], T]  # raises ValueError with the rest of a sentence that starts with the value


class Table:
    def __init__(self, content: object, source: str, place: str = "") -> None:
        self._source, self._place = source, place
        if not isinstance(content, Mapping):
            self.fail("", f"{_shown(content)} is not a table. Write it as [{place}] with keys below it.")
        self._content: dict[str, Any] = {}
        self._spellings: dict[str, str] = {}
        for key, value in content.items():
            folded = str(key).lower()
            if folded in self._content:
                self.fail(key, f'is also written as "{self._spellings[folded]:.80}". Keep one of them.')
            self._content[folded], self._spellings[folded] = value, str(key)

    def __contains__(self, key: str) -> bool:
        return self._content.get(key.lower()) is not None

    def __iter__(self) -> Iterator[str]:
        """The keys, as they were written."""
        return iter(self._spellings.values())

    def only(self, keys: Collection[str]) -> Table:
        for key in self:
            if key.lower() not in keys:
                self.fail(key, f"is not a known key. {suggest(key, keys)}")
        return self

    def get(self, key: str, parse: Parser[T], default: D) -> T | D:
        return self.parsed(key, self._content[key.lower()], parse) if key in self else default

    def require(self, key: str, parse: Parser[T], example: str) -> T:
        if key not in self:
            self.fail(key, f"is missing. Add it, like {key} = {example}.")
        return self.parsed(key, self._content[key.lower()], parse)

    def each(self, key: str, parse: Parser[T]) -> tuple[T, ...]:
        """A list; one item may be written without the brackets."""
        return tuple(self.parsed(key, item, parse) for item in self._items(key))

    def table(self, key: str) -> Table:
        return Table(self._content[key.lower()] if key in self else {}, self._source, self._at(key))

    def tables(self, key: str) -> list[Table]:
        items = enumerate(self._items(key))
        return [Table(item, self._source, f"{self._at(key)}[{index}]") for index, item in items]

    def is_table(self, key: str) -> bool:
        return isinstance(self._content.get(key.lower()), Mapping)

    def parsed(self, key: str, value: object, parse: Parser[T]) -> T:
        try:
            return parse(value)
        except ValueError as error:
            self.fail(key, f"{_shown(value)} {error}")

    def fail(self, key: str, problem: str) -> NoReturn:
        raise PolicyError(": ".join(filter(None, [self._source, self._at(key), problem]))) from None

    def _items(self, key: str) -> list[object]:
        value = self._content[key] if key in self else []
        return list(value) if isinstance(value, list | tuple) else [value]

    def _at(self, key: str) -> str:
        return ".".join(filter(None, [self._place, key[:80]]))


def text(value: object) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError("must be text in quotes, and not empty.")
    if len(value) > 2048:
        raise ValueError("is over 2,048 characters long.")
    return value.strip()


def from_text(parse: Callable[[str], T]) -> Parser[T]:
    return lambda value: parse(text(value))


def flag(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError("must be true or false, without quotes.")
    return value


def number(least: int = 0, most: int = MAX_AMOUNT) -> Parser[int]:
    def parse(value: object) -> int:
        if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
            raise ValueError(f"must be a whole number from {least} to {most}, without quotes.")
        return value

    return parse


def one_of(choices: Collection[Word], noun: str = "choice") -> Parser[Word]:
    by_folded = {choice.lower(): choice for choice in choices}

    def parse(value: object) -> Word:
        word = text(value).lower()
        if word not in by_folded:
            raise ValueError(f"is not a known {noun}. {suggest(word, choices)}")
        return by_folded[word]

    return parse


def _shown(value: object) -> str:
    try:
        shown = json.dumps(value, default=str, ensure_ascii=False)
    except (RecursionError, ValueError):  # too deep, or too many digits
        return "This value"
    return shown if len(shown) <= 80 else f"{shown[:77]}..."
