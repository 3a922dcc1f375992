"""The default store: two LMDB files that every process on the host shares."""

from caudal.stores.embedded.store import EmbeddedStore

__all__ = ["EmbeddedStore"]
