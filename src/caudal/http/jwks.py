"""An issuer's public keys. They are fetched off the request's thread, and the last good ones are kept."""

from __future__ import annotations

import logging
import os
import threading
import time
from concurrent.futures import Future
from urllib.parse import urlsplit

import jwt

logger = logging.getLogger("caudal")

FETCH_TIMEOUT_S = 2.0
# However many unknown `kid`s arrive, the issuer is asked at most this often.
FETCH_GAP_S = 5.0
REFRESH_AFTER_S = 300.0


class KeySet:
    def __init__(self, url: str) -> None:
        self.keys: dict[str | None, jwt.PyJWK] = {}
        self._url = url
        self._lock = threading.Lock()
        self._asked_at = -REFRESH_AFTER_S
        self._fetch: Future[None] | None = None
        self._pid = os.getpid()

    def refresh_if_old(self) -> None:
        if time.monotonic() - self._asked_at >= REFRESH_AFTER_S:
            self.fetch()

    def fetch(self) -> Future[None] | None:
        """The fetch to wait for, unless one has only just ended."""
        if self._pid != os.getpid():  # a parent's fetch never ends in its child
            self._pid, self._lock, self._fetch = os.getpid(), threading.Lock(), None
        with self._lock:
            if self._fetch and not self._fetch.done():
                return self._fetch if time.monotonic() - self._asked_at < FETCH_TIMEOUT_S else None
            if self._fetch and time.monotonic() - self._asked_at < FETCH_GAP_S:
                return None
            self._asked_at, self._fetch = time.monotonic(), Future()
            self._fetch.set_running_or_notify_cancel()  # so that one waiter cannot cancel it for all
            threading.Thread(target=self._download, args=[self._fetch], name="caudal-jwks", daemon=True).start()
            return self._fetch

    def _download(self, fetch: Future[None]) -> None:
        try:
            found = jwt.PyJWKClient(self._url, cache_jwk_set=False, timeout=FETCH_TIMEOUT_S).get_jwk_set().keys
            keys = {key.key_id: key for key in found if key.public_key_use in ("sig", None)}
            if len(keys) == 1:  # then a token need not name it
                keys[None] = next(iter(keys.values()))
            self.keys = keys
        except Exception as error:
            host = urlsplit(self._url).hostname
            logger.warning(
                "The keys at %s could not be fetched (%s). The last are kept.", host, type(error).__name__
            )
        finally:
            fetch.set_result(None)
