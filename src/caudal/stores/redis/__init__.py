"""The store for many hosts: Redis or Valkey, as one server, behind Sentinel, or as a Cluster."""

from caudal.stores.redis.store import RedisStore

__all__ = ["RedisStore"]
