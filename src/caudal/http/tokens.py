"""The caller in a bearer JWT. A token names nobody until its signature and expiry are verified."""

from __future__ import annotations

import asyncio
import os
from collections import OrderedDict
from collections.abc import Generator
from concurrent.futures import Future, wait
from typing import Any

import jwt

from caudal.engine.caches import remember
from caudal.errors import PolicyError
from caudal.http.jwks import FETCH_TIMEOUT_S, KeySet
from caudal.http.request import Request
from caudal.limiter.clock import Clock
from caudal.policy.model import JwtIdentity

MAX_TOKEN_LENGTH = 16_384
_TOKENS_KEPT = 16_384
_ISSUERS_LEAD_S = 60  # an issuer's clock may run ahead of ours


class TokenReader:
    def __init__(self, how: JwtIdentity, clock: Clock, place: str) -> None:
        self.how = how
        self._clock = clock
        self._key_set = KeySet(how.jwks_url) if how.jwks_url else None
        self._secret = os.environ.get(how.secret_env, "") if how.secret_env else ""
        if how.secret_env and not self._secret:
            raise PolicyError(f"{place}.secret_env: {how.secret_env} is not set. Export the tokens' secret in it.")
        self._verified: OrderedDict[str, tuple[str, float, object]] = OrderedDict()

    def __call__(self, request: Request) -> str | AwaitingKeys | None:
        credentials = request.header("authorization")
        if not credentials:
            return None
        keys = None
        if self._key_set:
            self._key_set.refresh_if_old()
            keys = self._key_set.keys
        # New keys void what the old ones verified, so a withdrawn key stops counting.
        if (known := self._verified.get(credentials)) and self._clock() < known[1] and known[2] is keys:
            return known[0]
        try:
            return self.verify(credentials)
        except KeyError:
            fetch = self._key_set and self._key_set.fetch()
            return AwaitingKeys(self, credentials, fetch) if fetch else None

    def verify(self, credentials: str) -> str | None:
        """Raises KeyError for a key that we do not have."""
        scheme, _, token = credentials.strip().replace("\t", " ").partition(" ")
        if scheme.lower() not in ("bearer", "dpop") or len(credentials) > MAX_TOKEN_LENGTH:
            return None
        how, token, keys = self.how, token.strip(), self._key_set.keys if self._key_set else None
        try:
            key = self._secret if keys is None else keys[jwt.get_unverified_header(token).get("kid")].key
            claims = jwt.decode(
                token,
                key,
                algorithms=how.algorithms,
                issuer=how.issuer,
                audience=how.audience,
                # Times are checked below, on the limiter's clock.
                options={
                    "verify_exp": False,
                    "verify_nbf": False,
                    "verify_iat": False,
                    "verify_sub": False,
                    "verify_aud": bool(how.audience),
                },
            )
            expires_at, valid_from = float(claims.get("exp", 0)), float(claims.get("nbf", 0))
        except (jwt.PyJWTError, TypeError, ValueError, OverflowError, RecursionError):
            return None
        caller = claims.get(how.claim)
        if type(caller) not in (str, int) or not valid_from - _ISSUERS_LEAD_S <= self._clock() < expires_at:
            return None
        remember(self._verified, credentials, (str(caller), expires_at, keys), _TOKENS_KEPT)
        return str(caller)


class AwaitingKeys:
    """A caller who can be named once a fetch of the keys ends: `wait()` for it, or await it."""

    def __init__(self, reader: TokenReader, credentials: str, fetch: Future[None]) -> None:
        self._reader, self._credentials, self._fetch = reader, credentials, fetch

    def wait(self) -> str | None:
        wait([self._fetch], FETCH_TIMEOUT_S)
        return self._caller()

    def __await__(self) -> Generator[Any, None, str | None]:
        yield from asyncio.wait([asyncio.wrap_future(self._fetch)], timeout=FETCH_TIMEOUT_S).__await__()
        return self._caller()

    def _caller(self) -> str | None:
        try:
            return self._reader.verify(self._credentials)
        except KeyError:
            return None
