"""The routes of `--allow-runtime-lora-updating`, in vLLM's form."""

import anyio.from_thread
import pydantic
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from jaxserve.server.api.body import ANY, Body
from jaxserve.server.api.route import Route
from jaxserve.server.service import Service


class LoadAdapterBody(Body):
    lora_name: str = pydantic.Field(min_length=1, max_length=256)
    lora_path: str = pydantic.Field(min_length=1, max_length=4096)
    load_inplace: bool = False


class UnloadAdapterBody(Body):
    tolerated = Body.tolerated | {"lora_int_id": ANY, "lora_path": ANY}  # Clients send them, but the name decides.

    lora_name: str


def _load(service: Service, request: Request, body: LoadAdapterBody) -> Response:
    """Reads a PEFT adapter, and serves it under a name."""
    service.check_model(body.model)
    adapter = service.adapters.read(body.lora_name, body.lora_path, replaces=body.load_inplace)
    anyio.from_thread.run(lambda: service.adapters.add(adapter, body.lora_path, replaces=body.load_inplace))
    return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' added successfully.")


def _unload(service: Service, request: Request, body: UnloadAdapterBody) -> Response:
    """Takes an adapter's name away. Requests that have begun with it finish."""
    service.check_model(body.model)
    anyio.from_thread.run_sync(service.adapters.remove, body.lora_name)
    return PlainTextResponse(f"Success: LoRA adapter '{body.lora_name}' removed successfully.")


ROUTES = [
    Route("POST", "/v1/load_lora_adapter", _load, LoadAdapterBody),
    Route("POST", "/v1/unload_lora_adapter", _unload, UnloadAdapterBody),
]
