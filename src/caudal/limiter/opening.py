"""Which store a limiter uses: its `store=`, else CAUDAL_STORE, else the policy's, else .caudal/ beside it."""

from __future__ import annotations

import logging
import os
import re
from functools import partial
from pathlib import Path

from caudal.errors import PolicyError, StoreFault, needs_extra
from caudal.limiter.clock import Clock, ManualClock, in_nanoseconds
from caudal.limiter.outage import ResilientStore
from caudal.limiter.standby import Standby
from caudal.policy import Policy
from caudal.policy.units import SECOND_US
from caudal.stores import Store
from caudal.stores.embedded import EmbeddedStore

logger = logging.getLogger("caudal")

MEMORY = "memory://"
_REDIS_URL = re.compile(r"((redis|valkey)s?(\+sentinel|\+cluster)?|unix)://", re.IGNORECASE)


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
    if _REDIS_URL.match(location):
        return _open_redis(location, policy, clock)
    # Only the scheme is shown, as the rest may hold a password.
    raise PolicyError(
        f'{policy.source}: store: "{location.partition("://")[0]}://" is not a known kind of store. '
        'Set it, or CAUDAL_STORE, to a folder, "redis://host:6379/0" or "memory://".'
    )


def open_host_store(policy: Policy, clock: Clock | None) -> EmbeddedStore:
    """This host's own store, for the guard and for outages, when the limiter's store is Redis."""
    folder = _host_folder(policy)
    try:
        return EmbeddedStore(folder, in_nanoseconds(clock))
    except StoreFault:
        store = EmbeddedStore.throwaway(in_nanoseconds(clock))
    logger.warning(
        "%s cannot be used, so the guard and outages are counted by each process and not by the host. "
        "Set CAUDAL_HOST_STORE to a writable folder on a local disk.",
        folder,
    )
    return store


def _open_redis(url: str, policy: Policy, clock: Clock | None) -> ResilientStore:
    with needs_extra("redis"):
        from caudal.stores.redis import RedisStore
    overriding = clock.now_ns if isinstance(clock, ManualClock) else None
    try:
        redis = RedisStore(url, policy.namespace, policy.store_timeout_us / SECOND_US, overriding)
    except ValueError as error:
        raise PolicyError(f"{policy.source}: store: the Redis URL {error}") from None
    standby = Standby(_host_folder(policy), partial(open_host_store, policy, clock))
    return ResilientStore(redis, policy.on_store_failure, standby, in_nanoseconds(clock))


def _host_folder(policy: Policy) -> Path:
    folder = os.environ.get("CAUDAL_HOST_STORE", "").strip() or _home(policy) / ".caudal"
    return Path(folder).absolute() / policy.namespace / "host"


def _home(policy: Policy) -> Path:
    return policy.path.parent if policy.path else Path.cwd()
