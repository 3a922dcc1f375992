"""The policy on disk, watched for edits."""

from __future__ import annotations

import logging
from pathlib import Path

from caudal.errors import CaudalError
from caudal.limiter import Limiter
from caudal.policy import Policy

logger = logging.getLogger("caudal")


class PolicyFile:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self._seen = self._tried = self._version()
        self.policy = Policy.load(path)  # the last one that worked

    def reload_if_edited(self, limiters: list[Limiter]) -> bool:
        """An edit is read once two calls in a row have seen it, as half a file can be a valid policy."""
        earlier, self._seen = self._seen, self._version()
        if self._seen != earlier or self._seen == self._tried:
            return False
        self._tried = self._seen
        try:
            self._switch(limiters, Policy.load(self.path))
        except CaudalError as error:
            logger.error("The old policy stays in force. %s", error)
            return False
        logger.info("Reloaded %s.", self.path)
        return True

    def _switch(self, limiters: list[Limiter], policy: Policy) -> None:
        try:
            for limiter in limiters:
                limiter.reload(policy)
        except CaudalError:
            for limiter in limiters:  # all or none
                if limiter.policy is policy:
                    limiter.reload(self.policy)
            raise
        self.policy = policy

    def _version(self) -> tuple[int, ...] | None:
        try:
            status = self.path.stat()  # through links, which is how Kubernetes swaps a mounted file
        except OSError:
            return None
        return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
