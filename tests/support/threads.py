"""Real servers on loopback in a thread of the test's own process, so that they can share its clock."""

import socket
import socketserver
import threading
from contextlib import contextmanager
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer, make_server

import uvicorn

from tests.support.processes import wait_until


@contextmanager
def serving_asgi(app, lifespan="off", http="auto"):
    """Yields the port."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        server = uvicorn.Server(
            uvicorn.Config(app, lifespan=lifespan, http=http, log_config=None, interface="asgi3")
        )
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def in_a_thread(server):
    """Runs a `socketserver` server, and closes it."""
    with server:
        threading.Thread(target=server.serve_forever, args=[0.005], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _Server(socketserver.ThreadingMixIn, WSGIServer):
    pass


class _QuietHandler(WSGIRequestHandler):
    def log_message(self, *_):
        pass


@contextmanager
def serving_wsgi(app):
    """Yields the port."""
    with in_a_thread(make_server("127.0.0.1", 0, app, _Server, _QuietHandler)) as server:
        yield server.server_port
