"""LLM inference on JAX.

The stable surface is `__all__` here, and in `inputs`, `outputs`, `sampling_params` and `lora.request`, which are vLLM's
import paths. Other submodules are internal.
"""

from jaxserve.errors import GenerationError, JaxserveError, RequestError, StartupError
from jaxserve.inputs import TextPrompt, TokensPrompt
from jaxserve.offline.async_llm import AsyncEngineArgs, AsyncLLM, AsyncLLMEngine
from jaxserve.offline.llm import LLM
from jaxserve.offline.one_call import generate
from jaxserve.offline.outputs import CompletionOutput, RequestOutput
from jaxserve.offline.pooling import EmbeddingRequestOutput, ScoringRequestOutput
from jaxserve.text.grammar.structured import StructuredOutputsParams
from jaxserve.text.params import SamplingParams
from jaxserve.text.pooling import PoolingParams
from jaxserve.text.reply_fields import Logprob
from jaxserve.version import __version__

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "AsyncLLMEngine",
    "CompletionOutput",
    "EmbeddingRequestOutput",
    "GenerationError",
    "JaxserveError",
    "Logprob",
    "PoolingParams",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "ScoringRequestOutput",
    "StartupError",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "__version__",
    "generate",
]
