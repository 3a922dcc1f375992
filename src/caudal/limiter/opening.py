"""Which store a limiter uses: its `store=`, else CAUDAL_STORE, else the policy's, else .caudal/ beside it."""

from __future__ import annotations

import os
from pathlib import Path

from caudal.errors import PolicyError
from caudal.limiter.clock import Clock, in_nanoseconds
from caudal.policy import Policy
from caudal.stores import Store
from caudal.stores.embedded import EmbeddedStore

MEMORY = "memory://"


def locate(policy: Policy, store: str | os.PathLike[str] | None) -> str:
    """A URL, or the absolute path of a folder."""
    outside = os.fspath(store) if store else os.environ.get("CAUDAL_STORE", "").strip()
    location = (outside or policy.store or ".caudal").removeprefix("file://")
    if "://" in location:
        return location
    return str((Path.cwd() if outside else _home(policy)) / Path(location).expanduser())


def open_store(location: str, policy: Policy, clock: Clock | None) -> Store:
    if location.lower() == MEMORY:
        return EmbeddedStore.throwaway(in_nanoseconds(clock))
    if "://" not in location:
        return EmbeddedStore(Path(location) / policy.namespace, in_nanoseconds(clock))
    # Only the scheme is shown, as the rest may hold a password.
    raise PolicyError(
        f'{policy.source}: store: "{location.partition("://")[0]}://" is not a known kind of store. '
        'Set it, or CAUDAL_STORE, to a folder, "redis://host:6379/0" or "memory://".'
    )


def open_host_store(policy: Policy, clock: Clock | None) -> EmbeddedStore:
    """This host's own store, for the guard and for outages, when the limiter's store is Redis."""
    folder = os.environ.get("CAUDAL_HOST_STORE", "").strip() or _home(policy) / ".caudal"
    return EmbeddedStore(Path(folder).absolute() / policy.namespace / "host", in_nanoseconds(clock))


def _home(policy: Policy) -> Path:
    return policy.path.parent if policy.path else Path.cwd()
