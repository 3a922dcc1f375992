"""`--app module:app`: loading a Python application, and getting along with its own use of Caudal."""

from __future__ import annotations

import inspect
import os
import sys
import traceback
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from uvicorn.importer import ImportFromStringError, import_from_string
from uvicorn.middleware.wsgi import WSGIMiddleware  # type: ignore[attr-defined]

from caudal.asgi import App
from caudal.errors import CallError, CaudalError, PolicyError
from caudal.http.gate import Gate
from caudal.limiter import Limiter


def load_app(name: str, policy: Path) -> App:
    """An ASGI or WSGI application, as ASGI."""
    os.environ["CAUDAL_POLICY"] = str(policy)  # so that its `Limiter()` reads the same file
    sys.path.insert(0, str(Path.cwd()))
    try:
        app: Any = import_from_string(name)
    except CaudalError:
        raise
    except ImportFromStringError as error:
        raise CallError(f"--app {name}: {error}") from None
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        raise CaudalError(
            f"--app {name}: importing it raised {error!r} at {place.filename}:{place.lineno}."
        ) from None
    is_factory = _takes(app, 0) and not _takes(app, 99)  # its arguments are optional, and it is no *args wrapper
    if not is_factory and _takes(app, 3) and (_is_async(app) or not _takes(app, 2)):
        return app  # type: ignore[no-any-return]
    if not is_factory and _takes(app, 2):
        return WSGIMiddleware(partial(_closing_its_body, app))  # type: ignore[no-any-return]
    raise CallError(f"--app {name}: is neither an ASGI nor a WSGI application. Name the application object.")


def limiters_of_app(policy: Path) -> list[Limiter]:
    """Those that the application has made from this file. One that has middleware comes first."""
    ours = []
    for limiter in Limiter.in_this_process:
        if limiter.policy.path and limiter.policy.path.resolve() == policy.resolve():
            ours.append(limiter)
        elif middleware_gate(limiter):
            raise PolicyError(
                f"{policy}: is not the policy of the app's middleware ({limiter.policy.source}), so requests "
                "would be charged twice. Give both one file: in the app, Limiter() reads the one in --policy."
            )
    return sorted(ours, key=lambda limiter: not middleware_gate(limiter))


def middleware_gate(limiter: Limiter) -> Gate | None:
    return next((follower for follower in limiter.followers if isinstance(follower, Gate)), None)


def _closing_its_body(app: Any, *request: Any) -> Iterator[bytes]:
    """WSGI requires it, and Django and Flask clean up in it, but uvicorn's adapter never calls `close`."""
    body = app(*request)
    try:
        for chunk in body:  # noqa: UP028, as `yield from` could close the body a second time
            yield chunk
    finally:
        if hasattr(body, "close"):
            body.close()


def _is_async(app: Any) -> bool:
    return inspect.iscoroutinefunction(app) or inspect.iscoroutinefunction(type(app).__call__)


def _takes(app: Any, arguments: int) -> bool:
    try:
        inspect.signature(app).bind(*range(arguments))
    except (TypeError, ValueError):
        return False
    return True
