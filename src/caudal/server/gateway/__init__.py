"""The gateway: an ASGI app that passes each request on to one upstream, once, as it was sent."""

from caudal.server.gateway.app import Gateway

__all__ = ["Gateway"]
