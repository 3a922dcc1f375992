"""From a request's query or body to a checked call."""

from __future__ import annotations

from typing import Any
from urllib.parse import parse_qsl

from msgspec import DecodeError, ValidationError, convert, json

from caudal.asgi import Receive
from caudal.server.admin.problems import Rejected

MAX_BODY_BYTES = 128 << 10  # twice a job's largest data
MAX_DEPTH = 32

_TOO_DEEP = f"The body is nested more than {MAX_DEPTH} deep."


def from_query(query: bytes, kind: Any) -> Any:
    return _converted(dict(parse_qsl(query.decode("latin-1"))), kind, strict=False)


async def from_body(receive: Receive, kind: Any) -> Any:
    try:
        document = json.decode(await _body(receive) or b"{}")
    except (DecodeError, UnicodeError) as error:
        raise Rejected(400, f"The body is not JSON: {error}.") from None
    except RecursionError:
        raise Rejected(400, _TOO_DEEP) from None
    if _is_deeper(document, MAX_DEPTH):
        raise Rejected(400, _TOO_DEEP)
    return _converted(document, kind, strict=True)


async def _body(receive: Receive) -> bytearray:
    body = bytearray()
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise Rejected(400, "The body was cut short.")
        body += message.get("body", b"")
        if len(body) > MAX_BODY_BYTES:
            raise Rejected(413, f"A body is at most {MAX_BODY_BYTES} bytes.")
        if not message.get("more_body"):
            return body


def _is_deeper(value: object, depth: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return depth == 0 or any(_is_deeper(child, depth - 1) for child in children)


def _converted(document: object, kind: Any, strict: bool) -> Any:
    try:
        return convert(document, kind, strict=strict)
    except ValidationError as error:
        raise Rejected(400, f"{error!s:.300}.") from None
