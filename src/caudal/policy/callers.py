"""Reading the tables that say who is calling: `[identity]`, `[guard]` and the lists of networks."""

from __future__ import annotations

import re
from urllib.parse import urlsplit

from caudal.policy.addresses import UNIX, Networks, parse_address, parse_network
from caudal.policy.model import IP, ApiKeyIdentity, GuardLimits, HeaderIdentity, Identity, JwtIdentity
from caudal.policy.names import header_name
from caudal.policy.rules import rate
from caudal.policy.table import Table, number, one_of, text

_HMAC_ALGORITHMS = ("HS256", "HS384", "HS512")
_PUBLIC_KEY_ALGORITHMS = (
    *(family + size for family in ("RS", "PS", "ES") for size in ("256", "384", "512")),
    "EdDSA",
)
_JWT_KEYS = ("jwt_claim", "jwks_url", "secret_env", "issuer", "audience", "algorithms")


def read_identity(identities: Table, dimension: str, trusted_proxies: Networks) -> Identity:
    if dimension == IP:
        identities.fail(dimension, "is built in. Remove it, and set trusted_proxies if there is a proxy.")
    table = identities.table(dimension).only([*_JWT_KEYS, "api_key_header", "header"])
    if "api_key_header" in table:
        return ApiKeyIdentity(table.only(["api_key_header"]).require("api_key_header", header_name, ""))
    if "header" in table:
        if not trusted_proxies:
            table.fail("header", "is believed only from trusted_proxies, and there are none. List your proxy.")
        return HeaderIdentity(table.only(["header"]).require("header", header_name, ""))
    claim = table.require("jwt_claim", text, '"client_id"')
    if ("secret_env" in table) == ("jwks_url" in table):
        table.fail("", "needs exactly one of jwks_url and secret_env, to verify tokens with.")
    algorithms = _HMAC_ALGORITHMS if "secret_env" in table else _PUBLIC_KEY_ALGORITHMS
    secret_env = table.get("secret_env", str, None)
    if secret_env is not None and not re.fullmatch(r"[A-Za-z_]\w*", secret_env):
        # The value is left out: it may be the secret itself.
        table.fail("secret_env", 'must be the name of an environment variable, like "JWT_SECRET".')
    return JwtIdentity(
        claim=claim,
        algorithms=table.each("algorithms", one_of(algorithms, "algorithm for this key")) or algorithms,
        secret_env=secret_env,
        jwks_url=table.get("jwks_url", _jwks_url, None),
        issuer=table.get("issuer", text, None),
        audience=table.get("audience", text, None),
    )


def read_guard(table: Table) -> GuardLimits:
    table.only(GuardLimits.__struct_fields__)
    return GuardLimits(
        table.get("connections", number(1), None),
        table.get("connection_rate", rate, None),
        table.get("request_rate", rate, None),
        table.get("error_rate", rate, None),
    )


def read_networks(table: Table, key: str) -> Networks:
    entries = [entry.lower() for entry in table.each(key, text)]
    networks = [table.parsed(key, entry, parse_network) for entry in entries if entry != UNIX]
    return Networks(tuple((network[0].packed, network[-1].packed) for network in networks), unix=UNIX in entries)


def origin(value: object) -> str:
    name = text(value).lower().rstrip("/")
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9.:\[\]_-]+", name):
        raise ValueError('is not an origin. Write it like "https://app.example", with no path.')
    return name


def _jwks_url(value: object) -> str:
    url = urlsplit(text(value))
    address = parse_address(url.hostname or "")
    on_this_host = url.hostname == "localhost" or (address is not None and address.is_loopback)
    if not url.hostname or url.scheme not in (("https", "http") if on_this_host else ("https",)):
        raise ValueError("must be an https URL, or anyone on the path could swap the keys.")
    return url.geturl()
