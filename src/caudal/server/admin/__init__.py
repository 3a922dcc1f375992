"""The admin app: a JSON API, Prometheus metrics and the dashboard, all behind one token."""

from caudal.errors import needs_extra

with needs_extra("server"):
    from caudal.server.admin.app import AdminApp

__all__ = ["AdminApp"]
