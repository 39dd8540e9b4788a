"""Every route in /openapi.json, with bodies drawn from its schema and then damaged."""

import collections
import json
import os

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from hypothesis_jsonschema import from_schema

EXAMPLES = int(os.environ.get("JAXSERVE_FUZZ_EXAMPLES", 60))  # for each route
EDGES = st.sampled_from(
    [-1, 0, 1, 335, 336, 2**31, 2**63, 2**64, -(2**70), 1e-320, 1e308, "", "\0", "<think>", "(", [[]]]
)
ANYTHING = st.recursive(
    EDGES | st.none() | st.booleans() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["type", "name", "$ref", "a"]), inner),
    max_leaves=4,
)
SHORT = dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens"), 6) | {"n": 3}


def inlined(schema, components, depth=0):
    """Without references, and with short lists and mostly usable numbers, so that many bodies reach the engine."""
    if isinstance(schema, list):
        return [inlined(each, components, depth) for each in schema]
    if not isinstance(schema, dict):
        return schema
    if isinstance(schema.get("$ref"), str):
        return inlined(components[schema["$ref"].rpartition("/")[2]], components, depth + 1) if depth < 5 else {}
    bounds = {"array": {"maxItems": 3}, "integer": {"minimum": 0, "maximum": 20}}.get(str(schema.get("type")), {})
    closed = {"additionalProperties": False} if "properties" in schema and schema.get("type") == "object" else {}
    return bounds | closed | {key: inlined(value, components, depth) for key, value in schema.items()}


def bodies(schema):
    """The required fields and a few others: with all of them, some conflict would refuse nearly every body."""
    fields = {name: from_schema(rule) for name, rule in schema["properties"].items()}
    forms = [schema.get("required", []) + form.get("required", []) for form in schema.get("anyOf", [{}])]

    @st.composite
    def draw_body(draw):
        required = draw(st.sampled_from(forms))
        body = {name: draw(fields[name].filter(lambda value: value is not None)) for name in required} | {
            "model": "tiny"
        }
        body |= {name: draw(fields[name]) for name in draw(st.lists(st.sampled_from(sorted(fields)), max_size=4))}
        if draw(st.integers(0, 2)) == 2:
            holder, key = draw(st.sampled_from(list(places(body))))
            holder[key] = draw(ANYTHING)
        for name in SHORT.keys() & fields.keys():  # A long reply is no hang.
            if (body.get(name) is None and name != "n") or (isinstance(body.get(name), int) and 6 < body[name] <= 4096):
                body[name] = SHORT[name]
        return body

    return draw_body()


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def check(response):
    assert response.status_code in (200, 400, 404), response.text
    if response.status_code != 200:
        assert response.json()["error"]["message"]
    elif response.headers.get("content-type", "").startswith("text/event-stream"):
        data = [line[6:] for line in response.text.split("\n") if line.startswith("data: ") and line != "data: [DONE]"]
        assert [json.loads(each) for each in data]
        assert not any(word in data[-1] for word in ("InternalServerError", "api_error", "server_error")), data[-1]


def fuzz(server, method, path, strategy):
    statuses = collections.Counter()

    @settings(max_examples=EXAMPLES, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(strategy)
    def attempt(body):
        response = server.http.request(method, path, content=json.dumps(body), timeout=60)
        check(response)
        statuses[response.status_code] += 1

    attempt()
    return statuses


@pytest.mark.slow
def test_no_body_gets_a_500_or_hangs(server):
    document = server.http.get("/openapi.json").json()
    for path, operations in document["paths"].items():
        for method, operation in operations.items():
            if "requestBody" not in operation:
                check(server.http.request(method, f"{path}?a=%00", content=b"\xff"))
                continue
            schema = operation["requestBody"]["content"]["application/json"]["schema"]
            statuses = fuzz(server, method, path, bodies(inlined(schema, document["components"]["schemas"])))
            print(path, dict(statuses))
            assert min(statuses[200], statuses[400]) >= EXAMPLES // 20, f"{path} was hardly explored: {statuses}"
    server.wait_until_idle()
    assert server.http.get("/health_generate").status_code == 200
    assert "Traceback" not in server.log_file.read_text()
