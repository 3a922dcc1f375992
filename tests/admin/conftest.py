import socket
import threading
from contextlib import ExitStack, contextmanager

import pytest
import uvicorn

from tests.support.processes import wait_until


@contextmanager
def _serving(app):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="on", ws="none"))
        thread = threading.Thread(target=server.run, args=[[listener]])
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield url
        finally:
            server.should_exit = True
            thread.join()


@pytest.fixture
def serve(limiter_for):
    """Serves an ASGI app in this process, on the test's clock, and stops before the limiters close."""
    with ExitStack() as servers:
        yield lambda app: servers.enter_context(_serving(app))
