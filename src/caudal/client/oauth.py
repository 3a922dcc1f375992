"""OAuth 2 client credentials (RFC 6749, 4.4): one token, shared by every thread, task and client."""

import re
from base64 import b64encode
from collections.abc import Awaitable, Callable, Mapping
from ipaddress import ip_address
from math import inf
from threading import Lock
from time import monotonic
from typing import Any, Literal, NamedTuple, TypeAlias
from urllib.parse import quote_plus, urlencode

from .call import Call, Origin, describe, split_url
from .hints import json_object, number

Deliver: TypeAlias = Callable[[Call[Any]], Awaitable[object]]

RENEWAL_MARGIN_S = 60
RENEWAL_RETRY_S = 5
REJECTION_INTERVAL_S = 60
POLL_S = 0.02

_HEADER_SAFE = re.compile(r"[!-~]+")
# The rest of an error body is the server's free text, which can echo the secret.
_ERROR_CODES = (
    "invalid_request",
    "invalid_client",
    "invalid_grant",
    "invalid_scope",
    "unauthorized_client",
    "unsupported_grant_type",
)


class TokenError(Exception):
    """The token endpoint gave no usable token."""


class _Token(NamedTuple):
    authorization: str
    renew_at: float
    expires_at: float


_NO_TOKEN = _Token("", -inf, -inf)


class ClientCredentials:
    """Fetches a bearer token and sends it to the origin of `api_url`, by default that of `token_url`."""

    def __init__(
        self,
        token_url: str,
        client_id: str,
        client_secret: str,
        *,
        api_url: str | None = None,
        scope: str | None = None,
        form: Mapping[str, str] | None = None,
        secret_in: Literal["header", "body"] = "header",
        allow_http: bool = False,
    ) -> None:
        if secret_in not in ("header", "body"):
            raise ValueError(f'secret_in is {secret_in!r}. Write "header" or "body".')
        _checked_origin("token_url", token_url, allow_http)
        self.origin = _checked_origin("api_url", api_url or token_url, allow_http)
        self._url = token_url
        self._headers = {"Accept": "application/json", "Content-Type": "application/x-www-form-urlencoded"}
        fields = {"grant_type": "client_credentials", **({"scope": scope} if scope else {}), **(form or {})}
        if secret_in == "body":
            fields |= {"client_id": client_id, "client_secret": client_secret}
        else:
            pair = f"{quote_plus(client_id)}:{quote_plus(client_secret)}"
            self._headers["Authorization"] = f"Basic {b64encode(pair.encode()).decode()}"
        self._body = urlencode(fields).encode()

        self._token = _NO_TOKEN
        self._fetching = Lock()  # Never waited on: its holder may be a task of this very thread.
        self._failure = (-inf, "")
        self._rejecting = Lock()
        self._rejected_at = -inf

    def fresh(self) -> str | None:
        """The `Authorization` header, unless it is time to `renew` it."""
        token = self._token
        return token.authorization if monotonic() < token.renew_at else None

    async def renew(self, call: Call[Any], deliver: Deliver) -> str:
        """The header for `call`. One caller fetches, and the others share its token or its failure."""
        asked_at = monotonic()
        while (token := self._token).renew_at <= monotonic():
            failed_at, reason = self._failure
            if monotonic() < min(token.expires_at, failed_at + RENEWAL_RETRY_S):
                break
            if failed_at > asked_at:
                raise TokenError(reason)
            if self._fetching.acquire(blocking=False):
                try:
                    if self._token is not token:
                        continue
                    self._token = token = await self._fetch(call, deliver)
                    break
                except TokenError:
                    if monotonic() >= token.expires_at:  # An early renewal may fail while the token lasts.
                        raise
                finally:
                    self._fetching.release()
            if monotonic() < token.expires_at:
                break
            await call.sleep(POLL_S)
        return token.authorization

    def reject(self, authorization: str) -> bool:
        """Note a 401, and say whether there will be another token to try."""
        with self._rejecting:
            # An API that refuses every token must not cost a new one for each call.
            is_due = monotonic() >= self._rejected_at + REJECTION_INTERVAL_S
            if is_due and authorization == self._token.authorization:
                self._token, self._rejected_at = _NO_TOKEN, monotonic()
            return authorization != self._token.authorization

    async def _fetch(self, call: Call[Any], deliver: Deliver) -> _Token:
        request = call.post(self._url, self._headers, self._body)
        endpoint = describe(request.origin, request.path)
        try:
            await deliver(request)
            return _parse_token(endpoint, request.status, await request.read(), monotonic())
        except Exception as error:
            reason = f"{endpoint} gave no token: {type(error).__name__}."
            self._failure = (monotonic(), str(error) if isinstance(error, TokenError) else reason)
            raise TokenError(self._failure[1]) from error


def _parse_token(endpoint: str, status: int, body: bytes, now: float) -> _Token:
    document = json_object(body)
    token = document.get("access_token")
    if status != 200:
        code = f" ({document['error']})" if document.get("error") in _ERROR_CODES else ""
        raise TokenError(f"{endpoint} answered {status}{code}.")
    is_bearer = str(document.get("token_type", "bearer")).lower() == "bearer"
    if not (is_bearer and isinstance(token, str) and _HEADER_SAFE.fullmatch(token)):
        raise TokenError(f"{endpoint} answered with no bearer token.")
    lifetime_s = number(document.get("expires_in")) or inf
    expires_at = now + lifetime_s
    return _Token(f"Bearer {token}", expires_at - min(RENEWAL_MARGIN_S, lifetime_s / 10), expires_at)


def _checked_origin(name: str, url: str, allow_http: bool) -> Origin:
    (scheme, host, port), _ = split_url(url)
    if scheme not in ("http", "https") or not host:
        raise ValueError(f'{name} is not an absolute URL. Write it like "https://api.example/path".')
    if scheme == "http" and not (allow_http or _is_loopback(host)):
        raise ValueError(f"{name} would send secrets to {host} in clear. Use https, or pass allow_http=True.")
    return scheme, host.encode("idna").decode(), port


def _is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
