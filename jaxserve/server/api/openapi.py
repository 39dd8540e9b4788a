"""`/openapi.json`, made from the table of routes, and a page that shows it without fetching anything."""

import functools
import html
import inspect
import json
from collections.abc import Iterator, Sequence
from typing import Any

from pydantic.json_schema import models_json_schema
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import compile_path

from jaxserve.server.api.route import Probe, Route
from jaxserve.server.service import Service
from jaxserve.server.streaming import Json
from jaxserve.version import __version__

_STYLE = """body { font: 16px/1.5 system-ui; max-width: 60em; margin: 2em auto; padding: 0 1em }
td { border-top: 1px solid #8884; padding-right: 1em; vertical-align: top; font-family: monospace }"""


def documentation_routes(table: Sequence[Route | Probe], root_path: str) -> list[Route]:
    document = functools.cache(lambda: _document(table, root_path))

    def as_json(service: Service, request: Request, raw: bytes) -> Response:
        return JSONResponse(document())

    def as_page(service: Service, request: Request, raw: bytes) -> Response:
        return HTMLResponse("\n".join(_page(document())))

    return [Route("GET", "/openapi.json", as_json), Route("GET", "/docs", as_page), Route("GET", "/redoc", as_page)]


def _document(table: Sequence[Route | Probe], root_path: str) -> Json:
    bodies = [(route.body, "validation") for route in table if isinstance(route, Route) and route.body]
    references, schemas = models_json_schema(bodies, ref_template="#/components/schemas/{model}")  # type: ignore[arg-type]
    paths: dict[str, Json] = {}
    for route in table:
        operation: Json = {
            "summary": (inspect.getdoc(route.handler) or route.path).splitlines()[0],
            "responses": {"200": {"description": "Success"}, "default": {"description": "An error"}},
        }
        if isinstance(route, Route):
            operation["security"] = [{"bearer": []}, {"header": []}, {}]
            if route.body:
                content = {"application/json": {"schema": references[route.body, "validation"]}}
                operation["requestBody"] = {"required": True, "content": content}
        _, template, parameters = compile_path(route.path)
        for name in parameters:
            described = {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
            operation.setdefault("parameters", []).append(described)
        paths.setdefault(template, {})[route.method.lower()] = operation
    keys = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "jaxserve", "version": __version__},
        "servers": [{"url": root_path or "/"}],
        "paths": paths,
        "components": {"schemas": schemas["$defs"], "securitySchemes": keys},
    }


def _page(document: Json) -> Iterator[str]:
    yield f"<!doctype html><title>jaxserve</title><style>{_STYLE}</style><h1>jaxserve {__version__}</h1>"
    yield '<p>The same as data: <a href="openapi.json">openapi.json</a></p><h2>Routes</h2><table>'
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            body = operation.get("requestBody")
            body_type = _type_of(body["content"]["application/json"]["schema"]) if body else ""
            yield _row((method.upper(), path, html.escape(operation["summary"]), body_type))
    yield "</table>"
    for name, schema in document["components"]["schemas"].items():
        yield f'<h2 id="{name}">{name}</h2><table>'
        for field, rule in schema.get("properties", {}).items():
            default = "" if rule.get("default") is None else html.escape(f"= {json.dumps(rule['default'])}")
            yield _row((field, _type_of(rule), "required" if field in schema.get("required", ()) else default))
        yield "</table>"


def _row(cells: Sequence[str]) -> str:
    return f"<tr>{''.join(f'<td>{cell}</td>' for cell in cells)}</tr>"


def _type_of(schema: Any) -> str:
    if name := schema.get("$ref", "").rpartition("/")[2]:
        return f'<a href="#{name}">{name}</a>'
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return " | ".join(_type_of(option) for option in options if option.get("type") != "null")
    if "enum" in schema:
        return html.escape(" | ".join(map(json.dumps, schema["enum"])))
    kind = schema.get("type", "any")
    return f"[{_type_of(schema.get('items', {}))}]" if kind == "array" else html.escape(str(kind))
