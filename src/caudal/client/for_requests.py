"""The adapter for requests."""

from typing import Any

from requests import PreparedRequest, Request, Response, Session
from requests.adapters import BaseAdapter, HTTPAdapter

from .call import DEFAULT_TIMEOUT_S, Call, rewinder, run_blocking, sleep_blocking, split_url
from .courier import Courier

POOL_SIZE = 64


class PacedSession(Session):
    __attrs__ = [*Session.__attrs__, "courier"]  # noqa: RUF012 (what a copy or a pickle keeps)

    def __init__(self, courier: Courier) -> None:
        super().__init__()
        self.courier = courier
        for prefix in ("https://", "http://"):
            self.mount(prefix, HTTPAdapter(pool_maxsize=POOL_SIZE))

    def get_adapter(self, url: str) -> BaseAdapter:
        # Wrapping here, not mounting, keeps the pacing when callers mount adapters of their own.
        return _PacedAdapter(self, super().get_adapter(url))


class _PacedAdapter(BaseAdapter):
    """Passes for the mounted adapter, whose attributes it reads and sets."""

    _session: PacedSession
    _mounted: BaseAdapter

    def __init__(self, session: PacedSession, mounted: BaseAdapter) -> None:
        self.__dict__.update(_session=session, _mounted=mounted)

    def send(self, request: PreparedRequest, **settings: Any) -> Response:  # type: ignore[override]
        call = _Call(self._session, self._mounted, request, settings)
        return run_blocking(self._session.courier.deliver(call))

    def close(self) -> None:
        self._mounted.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._mounted, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._mounted, name, value)


class _Call(Call[Response]):
    sleep = staticmethod(sleep_blocking)

    def __init__(
        self, session: Session, adapter: BaseAdapter, request: PreparedRequest, settings: dict[str, Any]
    ) -> None:
        self._session, self._adapter, self._request, self._settings = session, adapter, request, settings
        self.method = request.method or "GET"
        self.origin, self.path = split_url(request.url or "")
        in_memory = request.body is None or isinstance(request.body, (bytes, bytearray, str))
        self._rewind = None if in_memory else rewinder(request.body)
        self.resendable = in_memory or self._rewind is not None

    def has_authorization(self) -> bool:
        return "Authorization" in self._request.headers

    async def send(self, authorization: str | None) -> None:
        request = self._request
        if authorization:
            request = request.copy()
            request.headers["Authorization"] = authorization
        self.response = response = self._adapter.send(request, **self._settings)
        self.status, response.request = response.status_code, self._request

    def header(self, name: str) -> str:
        return self.response.headers.get(name, "")

    async def read(self) -> bytes:
        return self.response.content

    async def discard(self) -> None:
        self.response.close()

    def rewind(self) -> bool:
        if self._rewind:
            self._rewind()
        return self.resendable

    def post(self, url: str, headers: dict[str, str], body: bytes) -> "_Call":
        session, given = self._session, self._settings
        settings = {
            **session.merge_environment_settings(url, {}, False, given.get("verify"), given.get("cert")),
            "timeout": given.get("timeout") or DEFAULT_TIMEOUT_S,
        }
        request = Request("POST", url, headers, data=body).prepare()
        return _Call(session, Session.get_adapter(session, url), request, settings)
