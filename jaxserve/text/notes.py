"""Keys that clients add to a message, a part, a call or a tool. They tell a model nothing, so no template sees them."""

from collections.abc import Mapping
from typing import Any

NOTES = frozenset(
    (
        *("cache_control", "prompt_cache_breakpoint"),  # Every prefix is cached.
        *("id", "index", "status", "phase", "metadata", "created_at", "timestamp", "uuid"),  # a client's own records
        *("annotations", "citations", "logprobs", "finish_reason", "usage"),  # about a reply, not part of it
        *("parsed", "parsed_arguments"),  # the OpenAI SDK's copies of the content and the arguments
        # What LiteLLM, LangChain and gateways keep for other providers, such as signed copies of a thought.
        *("provider_specific_fields", "thinking_blocks", "reasoning_items", "reasoning_details"),
        *("extras", "extra_content"),
    )
)


def tool_without_notes(tool: Mapping[str, Any]) -> dict[str, Any]:
    """Templates print a tool whole."""
    function = {key: value for key, value in tool["function"].items() if key not in NOTES}
    return {key: value for key, value in tool.items() if key not in NOTES} | {"function": function}


def says_nothing(key: str, value: Any) -> bool:
    """Clients that dump a whole reply write every field of their own class, most of them empty."""
    return key in NOTES or (isinstance(value, str | list | dict) and not value)
