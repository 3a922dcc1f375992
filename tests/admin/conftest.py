from contextlib import ExitStack

import pytest

from tests.support.threads import serving_asgi


@pytest.fixture
def serve(limiter_for):
    """Serves an ASGI app in this process, on the test's clock, and stops before the limiters close."""
    with ExitStack() as servers:
        yield lambda app: f"http://127.0.0.1:{servers.enter_context(serving_asgi(app, lifespan='on'))}"
