"""Who is calling: the form field `params` names a workspace, and `signature` proves it.

For demonstration only: every key like "demo-acme" is a workspace, and they all sign with one secret.
"""

import hmac
import os
from datetime import UTC, datetime
from typing import Annotated, Literal

from fastapi import Depends, Form
from pydantic import AwareDatetime, BaseModel, BeforeValidator, Field, ValidationError

from .errors import ApiError

_SECRET = os.environ["ASSEMBLY_SIGNING_SECRET"].encode()


class Auth(BaseModel):
    key: Annotated[str, Field(pattern=r"^demo-[a-z0-9-]{1,40}$")]
    # The Python SDK writes its dates with slashes.
    expires: Annotated[AwareDatetime, BeforeValidator(lambda date: str(date).replace("/", "-"))]


class Params(BaseModel):
    auth: Auth
    region: Literal["eu", "us"] = "eu"


async def _verified(params: Annotated[str, Form()] = "", signature: Annotated[str, Form()] = "") -> Params:
    expected = "sha384:" + hmac.new(_SECRET, params.encode(), "sha384").hexdigest()
    if not hmac.compare_digest(signature.encode(), expected.encode()):
        raise ApiError(401, "INVALID_SIGNATURE", "The signature does not match params.")
    try:
        verified = Params.model_validate_json(params)
    except ValidationError as error:
        raise ApiError(400, "INVALID_PARAMS_FIELD", error.errors()[0]["msg"]) from None
    if verified.auth.expires < datetime.now(UTC):
        raise ApiError(401, "AUTH_EXPIRED", "auth.expires is in the past.")
    return verified


Signed = Annotated[Params, Depends(_verified)]
