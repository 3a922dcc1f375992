"""The whole policy: read once, checked, and never changed."""

from __future__ import annotations

import re
import tomllib
import unicodedata
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Self, Unpack, get_args

from caudal.errors import PolicyError
from caudal.policy import callers, rules
from caudal.policy.model import (
    Allowance,
    ConcurrencyLimit,
    FailureMode,
    Identity,
    JobKind,
    RateLimit,
    RefusalStyle,
    Rule,
)
from caudal.policy.names import dimension_name, header_name, plain_name
from caudal.policy.specs import PolicyTables
from caudal.policy.table import Table, flag, number, one_of
from caudal.policy.units import parse_rate

MAX_FILE_BYTES = 1 << 20
# tomllib's time and memory grow with the square of the number of parts in a dotted key.
_ENDLESS_KEY = re.compile(r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){32}""")


class Policy:
    """`Policy.load("caudal.toml")`, or in code with the file's keys: `Policy(limits={"standard": ...})`."""

    path: Path | None = None
    source = "policy"  # how messages name it

    def __init__(self, **tables: Unpack[PolicyTables]) -> None:
        self._read(tables)

    @classmethod
    def load(cls, path: str | PathLike[str]) -> Self:
        try:
            with Path(path).open("rb") as file:
                content = file.read(MAX_FILE_BYTES + 1)
            if len(content) > MAX_FILE_BYTES:
                raise PolicyError(f"{path}: is over 1 MiB, the most that a policy may be.")
            toml = content.decode("utf-8-sig")
        except OSError as error:
            raise PolicyError(f"{path}: {error.strerror}. `caudal init` writes a first policy.") from None
        except UnicodeDecodeError as error:
            raise PolicyError(f"{path}: is not UTF-8 at byte {error.start}. Save it as UTF-8.") from None
        policy = cls.parse(toml, str(path))
        policy.path = Path(path).absolute()
        return policy

    @classmethod
    def parse(cls, toml: str, source: str = "policy") -> Self:
        too_deep = PolicyError(f"{source}: is nested too deeply to be a policy.")
        if _ENDLESS_KEY.search(toml):
            raise too_deep
        try:
            tables = tomllib.loads(toml)
        except ValueError as error:
            raise PolicyError(f"{source}: is not valid TOML: {error}.{_pasted_character(toml, error)}") from None
        except RecursionError:
            raise too_deep from None
        policy = cls.__new__(cls)
        policy.source = source
        policy._read(tables)
        return policy

    def exempts(self, address: str) -> bool:
        """Never a trusted proxy's own address, or a request that lost its forwarding header would go free."""
        return address in self.exempt and address not in self.trusted_proxies

    def _read(self, tables: Mapping[str, object]) -> None:
        top = Table(tables, self.source).only(PolicyTables.__optional_keys__)
        # Not read as `text`, whose complaint would show a URL's password.
        store = top.get("store", lambda value: value, "")
        if not isinstance(store, str | PathLike):
            top.fail("store", 'must be a folder or a URL in quotes, like "redis://localhost:6379/0".')
        self.store = str(store).strip() or None
        self.namespace = top.get("namespace", plain_name, "default")
        self.store_timeout_us = top.get("store_timeout", rules.duration, 250_000)
        self.on_store_failure: FailureMode = top.get("on_store_failure", one_of(get_args(FailureMode)), "local")
        self.trusted_proxies = callers.read_networks(top, "trusted_proxies")
        self.forwarded_header = top.get("forwarded_header", header_name, "x-forwarded-for")
        self.ipv6_prefix = top.get("ipv6_prefix", number(16, 128), 64)
        self.exempt = callers.read_networks(top, "exempt")
        self.cors_origins = frozenset(top.each("cors_origins", callers.origin))
        self.x_ratelimit_headers = top.get("x_ratelimit_headers", flag, False)
        self.new_keys_rate = top.get("new_keys_rate", rules.rate, parse_rate("600/minute"))
        self.refusal = rules.read_refusal(top.table("refusal"), RefusalStyle())
        self.guard = callers.read_guard(top.table("guard")) if "guard" in top else None

        identities, limits, jobs, plans = map(top.table, ["identity", "limits", "jobs", "plans"])
        dimensions = [identities.parsed(name, name, dimension_name) for name in identities]
        self.identities: Mapping[str, Identity] = {
            name: callers.read_identity(identities, name, self.trusted_proxies) for name in dimensions
        }
        self.limits: Mapping[str, RateLimit | ConcurrencyLimit] = {
            name: rules.read_limit(limits, name, self.refusal) for name in limits
        }
        self.jobs: Mapping[str, JobKind] = rules.read_jobs(jobs, self.limits, self.refusal)
        self.rules: Mapping[str, Rule] = {**self.limits, **self.jobs}
        self.named_dimensions = frozenset(self.identities).union(*(rule.per for rule in self.rules.values()))
        self.plans: Mapping[str, Mapping[str, Allowance]] = rules.read_plans(plans, self.rules)


def _pasted_character(toml: str, error: ValueError) -> str:
    """Text from a web page brings curly quotes and no-break spaces, which look like the right thing."""
    place = re.search(r"at line (\d+), column (\d+)", str(error))
    found = toml.split("\n")[int(place[1]) - 1][int(place[2]) - 1 :][:1] if place else ""
    if found.isascii():
        return ""
    return f" There is a {unicodedata.name(found, 'hidden character').lower()} there. Type it again plainly."
