"""`POST /tokenize` and `/detokenize`."""

import math
from typing import Annotated, ClassVar

import pydantic
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from jaxserve.errors import RequestError
from jaxserve.server import limits
from jaxserve.server.api.body import Body
from jaxserve.server.api.chat import ConversationFields
from jaxserve.server.api.route import Route
from jaxserve.server.service import Service
from jaxserve.text.prompts import Prompt


class TokenizeBody(Body, ConversationFields):
    model_config = pydantic.ConfigDict(
        json_schema_extra={"anyOf": [{"required": ["messages"]}, {"required": ["prompt"]}]}
    )

    prompt: str | None = None
    return_token_strs: bool = False


class DetokenizeBody(Body):
    most_json_values: ClassVar[float] = math.inf

    tokens: Annotated[list[int], pydantic.FailFast(), pydantic.Field(max_length=limits.TOKEN_IDS)]


def _tokenize(service: Service, request: Request, body: TokenizeBody) -> Response:
    """The ids that generation would use for a prompt or a conversation."""
    frontend = service.frontend
    service.adapter_for(body.model)
    if body.prompt is None:
        prompt = service.prompt(body.to_chat(), add_special_tokens=bool(body.add_special_tokens))
    else:
        for name, field in ConversationFields.model_fields.items():
            if name != "add_special_tokens" and getattr(body, name) != field.default:
                raise RequestError(f"{name} belongs to a conversation, and cannot come with prompt.", name)
        prompt = Prompt(body.prompt, body.add_special_tokens is not False)
    tokens, _ = frontend.tokenize(prompt)
    pieces = [frontend.tokenizer.piece(token) for token in tokens] if body.return_token_strs else None
    limit = frontend.limits.max_model_len
    return JSONResponse({"count": len(tokens), "max_model_len": limit, "tokens": tokens, "token_strs": pieces})


def _detokenize(service: Service, request: Request, body: DetokenizeBody) -> Response:
    """The text of token ids."""
    frontend = service.frontend
    service.adapter_for(body.model)
    return JSONResponse({"prompt": frontend.tokenizer.decode(frontend.check_ids(body.tokens, "tokens"))})


ROUTES = [
    Route("POST", "/tokenize", _tokenize, TokenizeBody),
    Route("POST", "/detokenize", _detokenize, DetokenizeBody),
]
