"""What commands share: their options, and the way from those to a policy, a limiter and a subject.

Any word on the command line may be an API key in the wrong place, so complaints here never repeat one.
"""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from io import BufferedReader
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import click

from caudal.errors import CallError, StoreFault

if TYPE_CHECKING:
    from caudal.limiter import Limiter
    from caudal.policy import Policy

STANDARD_STREAM = Path("-")
FILE = click.Path(path_type=Path, readable=False)  # it is checked when it is opened

policy_option = click.option(
    "--policy",
    type=FILE,
    metavar="FILE",
    default="caudal.toml",
    envvar="CAUDAL_POLICY",
    show_envvar=True,
    help="The policy.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for a program to read.")
subject_argument = click.argument("subject", nargs=-1, metavar="DIMENSION=VALUE...")


def count_option(name: str, default: int, meaning: str) -> Callable[[Any], Any]:
    return click.option(name, type=click.IntRange(min=1), metavar="N", default=default, help=meaning)


def load_policy(policy: Path) -> Policy:
    from caudal.policy import Policy

    return Policy.load(policy)


@contextmanager
def live_limiter(policy: Path) -> Iterator[Limiter]:
    """A limiter on the store that the application uses. The audit trail credits its changes to this user."""
    from caudal.limiter import Limiter
    from caudal.limiter.opening import MEMORY, locate
    from caudal.limiter.programs import read, run
    from caudal.limiter.records import acting_from

    loaded = load_policy(policy)
    if locate(loaded, None).lower() == MEMORY:
        raise StoreFault(f"No other process can reach a {MEMORY} store. Set `store` to a folder or a Redis URL.")
    user = os.environ.get("SUDO_USER") or os.environ.get("USER") or f"uid {os.getuid()}"
    with Limiter(loaded) as limiter, acting_from(f"cli {user}@{os.uname().nodename}"):
        run(limiter.store, read([]))  # raises if Redis is down, where a report would fall back on local counts
        yield limiter


@contextmanager
def open_input(path: Path) -> Iterator[tuple[str, BufferedReader]]:
    """A file, or for "-" standard input, with its name for messages."""
    if path != STANDARD_STREAM:
        with path.open("rb") as file:
            yield str(path), file
    elif sys.stdin.isatty():
        raise CallError("Name a file, or pipe one in.")
    else:
        yield "standard input", cast(BufferedReader, sys.stdin.buffer)


def parse_subject(words: Sequence[str], policy: Policy) -> dict[str, str]:
    """The subject as it is counted and shown: an API key becomes its digest."""
    from caudal.engine.subjects import Subjects

    pairs = parse_pairs(words, "a subject as DIMENSION=VALUE, like client=acme")
    return Subjects(policy).canonical(pairs)


def parse_pairs(words: Sequence[str], form: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for word in words:
        name, _, value = word.partition("=")
        if not name or not value.strip("="):
            raise CallError(f"Write {form}.")
        if name in pairs:
            raise CallError(f"{name}= is given twice. Keep one.")
        pairs[name] = value
    return pairs


def parse_name(word: str, what: str) -> str:
    if "=" in word:
        raise CallError(f"Name the {what} first, and the subject after it.")
    return word
