"""Callers that no other test has used, so that tests can share a server."""

import itertools
import socket
import uuid

import pytest

_hosts = itertools.count(2)


def new_name():
    return f"demo-{uuid.uuid4().hex[:12]}"


def new_address():
    address = f"127.0.0.{next(_hosts)}"
    with socket.socket() as probe:
        try:
            probe.bind((address, 0))
        except OSError:
            pytest.skip(f"{address} is not a loopback address here: `sudo ifconfig lo0 alias {address}`")
    return address
