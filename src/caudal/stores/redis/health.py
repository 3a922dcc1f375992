"""What `caudal check` says about one primary. It reads INFO, as hosted services often forbid CONFIG."""

from __future__ import annotations

from collections.abc import Iterator

from caudal.errors import StoreFault
from caudal.stores import Finding
from caudal.stores.redis.node import Node

_NEARLY_FULL = 0.9


def examine(node: Node) -> Iterator[Finding]:
    try:
        lines = node.ask("INFO").decode(errors="replace").splitlines()
    except StoreFault:
        yield Finding("warning", f"{node.name} is reachable, but its settings are unknown: INFO is not allowed.")
        return
    info = {name: value for name, _, value in (line.partition(":") for line in lines)}
    version = f"Valkey {info['valkey_version']}" if "valkey_version" in info else info.get("redis_version")
    yield Finding("ok", f"{node.name} is reachable ({version}).")

    eviction, most_bytes = info.get("maxmemory_policy", "unknown"), int(info.get("maxmemory", 0))
    if eviction == "noeviction":
        yield Finding("ok", f"{node.name} never evicts keys.")
    else:
        yield Finding(
            "error" if most_bytes else "warning",
            f"{node.name} has maxmemory-policy {eviction}, which drops counters, grants and jobs without a word "
            "when memory runs out. Set it to noeviction.",
        )
    if most_bytes and (share := int(info["used_memory"]) / most_bytes) >= _NEARLY_FULL:
        yield Finding(
            "warning",
            f"{node.name} is {share:.0%} full. When it is full, new callers share one counter. Raise maxmemory.",
        )

    if info.get("aof_enabled") == "1":
        yield Finding("ok", f"{node.name} keeps an append-only file.")
    else:
        yield Finding(
            "warning",
            f"{node.name} keeps no append-only file, so a restart loses the grants, plans, bans and jobs "
            "since its last snapshot, if it has one. Set appendonly yes.",
        )
