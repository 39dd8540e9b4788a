"""vLLM's recipes name templates in its `examples/` folder, which jaxserve does not ship."""

import logging
from pathlib import Path

from jaxserve.errors import StartupError
from jaxserve.text.damage import is_jinja

logger = logging.getLogger(__name__)

# What a checkpoint's own template holds if it writes tool calls, or a pair, as the example does.
_SIGNS = {
    "qwen3_reranker.jinja": ("<Instruct>: ", "<Query>: ", "<Document>: "),
    "tool_chat_template_gemma4.jinja": ("<|tool_call>call:",),
    "tool_chat_template_llama3.1_json.jinja": ("<|start_header_id|>ipython", '"parameters"'),
    "tool_chat_template_llama3.2_json.jinja": ("<|start_header_id|>ipython", '"parameters"'),
    "tool_chat_template_qwen3coder.jinja": ("<tool_call>", "<function="),
}


def without_example(given: str | None, own_template: str) -> str | None:
    """`--chat-template`, or None if it names a missing example for which the checkpoint's own template stands in."""
    if not given or is_jinja(given) or "examples" not in Path(given).parts or Path(given).expanduser().exists():
        return given
    missing = f"--chat-template {given} does not exist, and jaxserve does not ship vLLM's example templates."
    if (signs := _SIGNS.get(Path(given).name)) and all(sign in own_template for sign in signs):
        logger.warning("%s The checkpoint's own is used, which has the same format.", missing)
        return None
    if "score" in Path(given).parts:  # With no template, a pair would be scored without its prompt.
        raise StartupError(f"{missing} This checkpoint has none for pairs, so name a copy of that file.")
    raise StartupError(f"{missing} Drop --chat-template to use the checkpoint's own, or name a copy of that file.")
