"""Everything Caudal raises. Each message names the cause and, where there is one, the fix."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class CaudalError(Exception):
    """The base of Caudal's exceptions."""


class PolicyError(CaudalError, ValueError):
    """The policy is wrong, or cannot be enforced by this way of running."""


class CallError(CaudalError, ValueError):
    """A call does not fit the policy: an unknown name, a missing dimension, a bad amount."""


class JobNotFound(CaudalError, LookupError):
    """No job has this id, or it ended longer ago than `keep_for`."""


class StoreUnavailable(CaudalError):
    """The store did not answer in time. It may come back by itself."""


class StoreFault(CaudalError):
    """The store cannot work until somebody mends it: a wrong password, a read-only disk."""


class MissingExtra(CaudalError, ImportError):
    """A feature needs libraries that the base install leaves out."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Turn a failed import into advice."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtra(
            f'{error.name} is not installed. It comes with the "{extra}" extra: install caudal[{extra}].'
        ) from error


def suggest(word: str, known: Iterable[str]) -> str:
    """The sentence that follows "no such name"."""
    names = sorted(known)
    if close := get_close_matches(word[:80].lower(), names, n=1):
        return f'Did you mean "{close[0]}"?'
    if not names:
        return "There are none."
    return f"Choose from: {', '.join(names[:20])}{', ...' if len(names) > 20 else ''}."
