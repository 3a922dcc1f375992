"""OAuth 2.0 client credentials (RFC 6749, 4.4).

For demonstration only: every id like "demo-acme" is a client, and they all have one published secret.
"""

import os
import re
import time
from hmac import compare_digest
from typing import Annotated
from urllib.parse import unquote_plus

import jwt
from fastapi import APIRouter, Depends, Form, HTTPException
from fastapi.responses import JSONResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBasic, HTTPBasicCredentials, HTTPBearer

TOKEN_LIFE_S = 3600

_DEMO_CLIENT = re.compile(r"demo-[a-z0-9-]{1,40}")
_DEMO_CLIENT_SECRET = b"demo-only"
_AUDIENCE = "evidence-api"
_TOKEN_SECRET = os.environ["EVIDENCE_TOKEN_SECRET"]

router = APIRouter()


@router.post("/connect/token")
async def issue_token(
    basic: Annotated[HTTPBasicCredentials | None, Depends(HTTPBasic(auto_error=False))],
    grant_type: Annotated[str, Form()] = "",
    client_id: Annotated[str, Form()] = "",
    client_secret: Annotated[str, Form()] = "",
) -> JSONResponse:
    if basic:
        client_id, client_secret = unquote_plus(basic.username), unquote_plus(basic.password)
    if not (_DEMO_CLIENT.fullmatch(client_id) and compare_digest(client_secret.encode(), _DEMO_CLIENT_SECRET)):
        return JSONResponse({"error": "invalid_client"}, 401, {"WWW-Authenticate": "Basic"})
    if grant_type != "client_credentials":
        return JSONResponse({"error": "unsupported_grant_type"}, 400)
    claims = {"client_id": client_id, "aud": _AUDIENCE, "exp": int(time.time()) + TOKEN_LIFE_S}
    token = jwt.encode(claims, _TOKEN_SECRET, "HS256")
    return JSONResponse(
        {"access_token": token, "token_type": "Bearer", "expires_in": TOKEN_LIFE_S},
        headers={"Cache-Control": "no-store"},
    )


async def _authenticated(bearer: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> str:
    try:
        return str(jwt.decode(bearer.credentials, _TOKEN_SECRET, ["HS256"], audience=_AUDIENCE)["client_id"])
    except jwt.PyJWTError:
        raise HTTPException(401, "The token is not valid.", {"WWW-Authenticate": "Bearer"}) from None


Client = Annotated[str, Depends(_authenticated)]
