"""What a caller sends to each example."""

import hmac
import json
from base64 import b64encode
from datetime import UTC, datetime, timedelta
from typing import Any

import httpx

CLIENT_SECRET = "demo-only"


def bearer(http: httpx.Client, client: str) -> dict[str, str]:
    """The evidence API's Authorization header, with a new token."""
    response = http.post("/connect/token", data={"grant_type": "client_credentials"}, auth=(client, CLIENT_SECRET))
    return {"Authorization": f"Bearer {response.raise_for_status().json()['access_token']}"}


def signed_form(workspace: str, secret: str, *, uploads: int = 0, **params: Any) -> dict[str, str]:
    """The form that creates or replays an assembly, which will wait for this many uploads."""
    expires = datetime.now(UTC) + timedelta(hours=1)
    text = json.dumps({"auth": {"key": workspace, "expires": expires.isoformat()}, **params})
    signature = hmac.new(secret.encode(), text.encode(), "sha384").hexdigest()
    return {"params": text, "signature": f"sha384:{signature}", "tus_num_expected_upload_files": str(uploads)}


def begin_upload(http: httpx.Client, assembly: dict[str, Any], name: str, length: int) -> str:
    """The URL to send the file's bytes to."""
    headers = {"Upload-Length": str(length), "Upload-Metadata": f"filename {b64encode(name.encode()).decode()}"}
    return http.post(assembly["tus_url"], headers=headers).raise_for_status().headers["Location"]


def upload(http: httpx.Client, assembly: dict[str, Any], name: str, content: bytes) -> None:
    url = begin_upload(http, assembly, name, len(content))
    http.patch(url, content=content, headers={"Upload-Offset": "0"}).raise_for_status()
