"""The OpenAI SDK's embeddings, a LangChain retriever and vLLM's scoring routes, against real servers."""

import base64

import numpy as np
import openai
import pytest
import tiktoken
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import OpenAIEmbeddings
from safetensors.numpy import load_file, save_file

from devtools.seeded.adapters import make_adapter
from devtools.server import SMALL, as_flags
from jaxserve import LLM
from jaxserve.lora.request import LoRARequest
from tests.support.expected import golden_cases
from tests.support.server import running_server

TOLERANCE = 1e-4
VECTORS = {case["text"]: case["embedding"] for case in golden_cases("qwen3_embedding") if not case["params"]}
PAIRS = [case for case in golden_cases("qwen3_reranker") if not case["params"]]
TEXTS, QUERY = list(VECTORS), PAIRS[0]["query"]


@pytest.fixture(scope="module")
def embedder(seeded):
    with running_server(seeded("qwen3_embedding"), "--served-model-name=m", *as_flags(SMALL)) as server:
        yield server


@pytest.fixture(scope="module")
def reranker(seeded):
    with running_server(seeded("qwen3_reranker"), "--runner=pooling", *as_flags(SMALL)) as server:
        yield server


@pytest.fixture
def langchain(embedder, monkeypatch):
    for variable in ("LANGSMITH_TRACING", "LANGCHAIN_TRACING_V2"):
        monkeypatch.setenv(variable, "false")
    return lambda **options: OpenAIEmbeddings(model="m", base_url=f"{embedder.url}/v1", api_key="any", **options)


@pytest.mark.parametrize(
    "format", [openai.omit, "float", "base64"]
)  # By default the SDK asks for base64 and decodes it.
def test_the_sdk_gets_sentence_transformers_vectors(embedder, format):
    reply = embedder.sdk.embeddings.create(model="m", input=TEXTS, encoding_format=format)
    vectors = [each.embedding for each in reply.data]
    if format == "base64":
        vectors = [np.frombuffer(base64.b64decode(vector), "<f4") for vector in vectors]
    np.testing.assert_allclose(vectors, list(VECTORS.values()), atol=TOLERANCE, rtol=0)
    assert [each.index for each in reply.data] == list(range(len(TEXTS)))
    assert reply.usage.total_tokens == sum(embedder.post("/tokenize", prompt=text)["count"] for text in TEXTS)
    assert embedder.metric("num_requests_running") == 0
    assert embedder.metric("compilations_after_warmup_total") == 0


def test_the_sdk_takes_dimensions_and_this_models_token_ids(embedder):
    ids, whole = embedder.post("/tokenize", prompt=TEXTS[1])["tokens"], np.array(VECTORS[TEXTS[1]])
    for given in (TEXTS[1], ids, [ids]):
        (short,) = embedder.sdk.embeddings.create(model="m", input=given, dimensions=16).data
        assert short.embedding == pytest.approx(whole[:16] / np.linalg.norm(whole[:16]), abs=TOLERANCE)
    assert (
        embedder.post("/v1/embeddings", input=ids[:-1], add_special_tokens=False)["usage"]["total_tokens"]
        == len(ids) - 1
    )


def test_a_langchain_retriever_finds_the_nearest_texts(langchain):
    store = InMemoryVectorStore.from_texts(TEXTS[:-1], langchain(check_embedding_ctx_length=False))
    found = store.as_retriever(search_kwargs={"k": 3}).invoke(TEXTS[-1])
    nearest = sorted(TEXTS[:-1], key=lambda text: -np.dot(VECTORS[text], VECTORS[TEXTS[-1]]))
    assert [document.page_content for document in found] == nearest[:3]


def test_langchains_default_is_told_what_to_change(langchain, monkeypatch):
    """It sends the ids of OpenAI's tokenizer. An encoding of bytes stands in for the one that it would download."""
    ranks = {bytes([byte]): 255 - byte for byte in range(256)}
    encoding = tiktoken.Encoding("bytes", pat_str=r"\S+|\s+", mergeable_ranks=ranks, special_tokens={})
    for function in ("encoding_for_model", "get_encoding"):
        monkeypatch.setattr(tiktoken, function, lambda name: encoding)
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
        langchain().embed_documents(TEXTS)


@pytest.mark.parametrize(
    ("path", "sides"),
    [("/score", ("text_1", "text_2")), ("/v1/score", ("queries", "documents")), ("/score", ("data_1", "data_2"))],
)
def test_score_gives_the_cross_encoders_scores(reranker, path, sides):
    reply = reranker.post(path, **dict(zip(sides, (QUERY, [case["text"] for case in PAIRS]), strict=True)))
    assert [each["score"] for each in reply["data"]] == pytest.approx([case["score"] for case in PAIRS], abs=TOLERANCE)


@pytest.mark.parametrize("path", ["/rerank", "/v1/rerank", "/v2/rerank"])
def test_rerank_gives_the_best_documents_first(reranker, path):
    documents = [{"text": PAIRS[0]["text"]}, *(case["text"] for case in PAIRS[1:])]
    results = reranker.post(path, query=QUERY, documents=documents, top_n=3, use_activation=True)["results"]
    best = sorted(PAIRS, key=lambda case: -case["score"])[:3]
    assert [(each["index"], each["document"]["text"]) for each in results] == [
        (PAIRS.index(c), c["text"]) for c in best
    ]
    probabilities = [1 / (1 + np.exp(-case["score"])) for case in best]
    assert [each["relevance_score"] for each in results] == pytest.approx(probabilities, abs=TOLERANCE)


def test_rerank_cuts_each_document_as_coheres_clients_ask(reranker):
    (result,) = reranker.post("/v2/rerank", query=QUERY, documents=["12345"], max_tokens_per_doc=2)["results"]
    (short,) = reranker.post("/score", text_1=QUERY, text_2="12")["data"]
    assert (result["document"]["text"], result["relevance_score"]) == ("12345", pytest.approx(short["score"], abs=1e-5))


def test_an_embedding_model_reranks_by_the_cosine(embedder):
    first, second = embedder.post("/v1/rerank", query=TEXTS[1], documents=TEXTS[:2], return_documents=False)["results"]
    assert first == {"index": 1, "relevance_score": pytest.approx(1)}
    assert second["relevance_score"] == pytest.approx(np.dot(VECTORS[TEXTS[0]], VECTORS[TEXTS[1]]), abs=TOLERANCE)


@pytest.mark.parametrize(
    ("server", "path", "body", "param"),
    [
        ("embedder", "/v1/embeddings", {"input": []}, "input"),
        ("embedder", "/v1/embeddings", {"input": [1.5]}, "input"),
        ("embedder", "/v1/embeddings", {"input": [[336, 301]]}, "input"),
        ("embedder", "/v1/embeddings", {"input": "a" * 5000}, "input"),
        ("embedder", "/v1/embeddings", {"input": "", "add_special_tokens": False}, "input"),
        ("embedder", "/v1/embeddings", {"input": "a", "dimensions": 65}, "dimensions"),
        ("embedder", "/v1/embeddings", {"input": "a", "dimensions": 0}, "dimensions"),
        ("embedder", "/v1/embeddings", {"input": "a", "embed_dtype": "float16"}, "embed_dtype"),
        ("embedder", "/v1/embeddings", {"input": "a", "encoding_format": "bytes"}, "encoding_format"),
        ("embedder", "/v1/embeddings", {"input": "a", "prompt_name": "passage"}, "prompt_name"),
        ("embedder", "/v1/embeddings", {"input": "a", "truncate_prompt_tokens": 1}, "truncate_prompt_tokens"),
        ("embedder", "/v1/embeddings", {"messages": [{"role": "user", "content": "a"}]}, "messages"),
        ("embedder", "/v1/completions", {"prompt": "a"}, "model"),
        ("embedder", "/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "model"),
        ("reranker", "/v1/chat/completions", {"messages": [{"role": "user", "content": "a"}]}, "model"),
        ("reranker", "/v1/embeddings", {"input": "a"}, "model"),
        ("reranker", "/score", {"text_1": ["a", "b"], "text_2": ["a", "b", "c"]}, "documents"),
        ("reranker", "/score", {"text_1": "a"}, "text_2"),
        ("reranker", "/v1/rerank", {"query": "a", "documents": []}, "documents"),
        ("reranker", "/v1/rerank", {"query": "a", "documents": [{"image": "a"}]}, "documents"),
        ("reranker", "/v1/rerank", {"query": "a", "documents": ["a"], "top_n": -1}, "top_n"),
        ("reranker", "/rerank", {"query": "a", "documents": "a", "max_tokens_per_doc": -1}, "max_tokens_per_doc"),
    ],
)
def test_a_bad_request_names_its_field(request, server, path, body, param):
    response = request.getfixturevalue(server).http.post(path, json=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, param), response.text


def test_the_probe_that_runs_a_step_needs_no_text(embedder, reranker):
    assert [server.http.get("/health_generate").status_code for server in (embedder, reranker)] == [200, 200]


@pytest.mark.heavy
def test_an_adapter_gives_the_vectors_of_its_merged_weights(seeded, edited, tmp_path):
    adapter, merged = make_adapter("qwen3", "qv", tmp_path / "adapter"), edited("qwen3_embedding")
    factors, weights = load_file(adapter / "adapter_model.safetensors"), load_file(merged / "model.safetensors")
    for name in weights:
        if (first := f"base_model.model.model.{name}".replace(".weight", ".lora_A.weight")) in factors:
            a, b = (factors[each].astype(np.float32) for each in (first, first.replace("lora_A", "lora_B")))
            weights[name] = weights[name].astype(np.float32) + b @ a * 4 / 8  # alpha over the rank
    save_file(weights, merged / "model.safetensors")
    expected = [result.outputs.embedding for result in LLM(merged, **SMALL).embed(TEXTS)]
    assert np.abs(np.subtract(expected, list(VECTORS.values()))).max() > 100 * TOLERANCE

    flags = *as_flags(SMALL), "--enforce-eager", "--enable-lora", f"--lora-modules=tuned={adapter}"
    with running_server(seeded("qwen3_embedding"), *flags) as server:
        for model, vectors in (("", list(VECTORS.values())), ("tuned", expected)):
            found = [each.embedding for each in server.sdk.embeddings.create(model=model, input=TEXTS).data]
            np.testing.assert_allclose(found, vectors, atol=TOLERANCE, rtol=0)
    results = LLM(seeded("qwen3_embedding"), enable_lora=True, **SMALL).embed(
        TEXTS, lora_request=LoRARequest("tuned", 1, str(adapter))
    )
    np.testing.assert_allclose([result.outputs.embedding for result in results], expected, atol=TOLERANCE, rtol=0)
