"""Who may use the admin app: a program with the token as a Bearer, or a browser with it as a Basic password."""

from __future__ import annotations

from base64 import b64decode
from hashlib import sha256
from hmac import compare_digest

from caudal.http.request import Request
from caudal.server.admin.problems import Rejected

_CHALLENGES = [
    ("www-authenticate", 'Bearer realm="Caudal"'),
    ("www-authenticate", 'Basic realm="Caudal", charset="UTF-8"'),
]


class Access:
    def __init__(self, token: str) -> None:
        self._digest = sha256(token.encode()).digest()  # so that comparing does not give away the length

    def check(self, request: Request) -> None:
        scheme, _, credentials = (request.header("authorization") or "").partition(" ")
        scheme = scheme.lower()
        offered = _token_in(scheme, credentials.strip())
        if not compare_digest(sha256(offered).digest(), self._digest):
            advice = "Send `Authorization: Bearer <admin token>`. In a browser, the token is the password."
            raise Rejected(401, advice, _CHALLENGES)
        if scheme == "basic":
            _reject_other_sites(request)


def _token_in(scheme: str, credentials: str) -> bytes:
    if scheme == "basic":
        try:
            return b64decode(credentials, validate=True).partition(b":")[2]
        except ValueError:
            return b""
    return credentials.encode("latin-1") if scheme == "bearer" else b""


def _reject_other_sites(request: Request) -> None:
    """A browser adds a remembered password to any page's requests, so the password alone proves nothing."""
    reads = request.method in ("GET", "HEAD")
    follows_link = reads and request.header("sec-fetch-dest") == "document"
    if request.header("sec-fetch-site") not in (None, "none", "same-origin") and not follows_link:
        raise Rejected(403, "Another site cannot use the admin app.")
    # Over plain HTTP there is no Sec-Fetch-Site. But another site needs a preflight to send JSON, and gets none.
    if (
        not reads
        and (request.header("content-type") or "").partition(";")[0].strip().lower() != "application/json"
    ):
        raise Rejected(403, "With Basic authentication, send `Content-Type: application/json`.")
