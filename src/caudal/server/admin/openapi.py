"""The OpenAPI description, made from the table of routes."""

from __future__ import annotations

from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

from msgspec.json import schema_components

from caudal.server.admin.problems import PROBLEM_JSON, Problem
from caudal.server.admin.routing import Route

Schema = dict[str, Any]

_REFERENCE = "#/components/schemas/"


def describe(routes: Sequence[Route]) -> Schema:
    types = list(
        {Problem: None} | {kind: None for route in routes for kind in (route.takes, route.returns) if kind}
    )
    references, components = schema_components(types, ref_template=_REFERENCE + "{name}")
    schemas = dict(zip(types, references, strict=True))
    paths: dict[str, Schema] = {}
    for route in routes:
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, schemas, components)
    return {
        "openapi": "3.1.0",
        "info": {"title": "Caudal admin API", "version": version("caudal")},
        "servers": [{"url": "."}],  # wherever it is mounted
        "security": [{"token": []}],
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": {"token": {"type": "http", "scheme": "bearer"}}},
    }


def _operation(route: Route, schemas: dict[Any, Schema], components: Schema) -> Schema:
    operation: Schema = {
        "operationId": route.handler.__name__,
        "summary": route.handler.__doc__,
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            for name in route.pattern.groupindex
        ],
        "responses": {
            "200": {"description": "Done.", "content": {"application/json": {"schema": schemas[route.returns]}}},
            "default": {"description": "Failed.", "content": {PROBLEM_JSON: {"schema": schemas[Problem]}}},
        },
    }
    if route.takes:
        call = components[route.takes.__name__]
        if route.method == "GET":
            operation["parameters"] += [
                {"name": name, "in": "query", "schema": schema} for name, schema in call["properties"].items()
            ]
        else:
            content = {"application/json": {"schema": schemas[route.takes]}}
            operation["requestBody"] = {"required": bool(call["required"]), "content": content}
    return operation
