"""What the exit status means. Scripts depend on these numbers."""

from __future__ import annotations

from enum import IntEnum

from caudal.errors import CallError, PolicyError, StoreFault, StoreUnavailable

HELP = (
    "Exit status: 0 done, 1 a file or job cannot be used, 2 the command line is wrong, "
    "3 the policy is wrong, 4 the store is unreachable or unfit."
)


class Exit(IntEnum):
    FAILED = 1
    USAGE = 2
    POLICY = 3
    STORE = 4


def exit_code_for(error: Exception) -> Exit:
    if isinstance(error, CallError):
        return Exit.USAGE
    if isinstance(error, PolicyError):
        return Exit.POLICY
    return Exit.STORE if isinstance(error, StoreUnavailable | StoreFault) else Exit.FAILED
