"""OpenAI Responses: reasoning, unknown items, settings, server-side history and transports."""

import json
from compression import zstd

import orjson
import pytest

from tests.support.api_formats import CHAT, RESPONSES, encode_event
from tests.support.histories import (
    generate_code,
    generate_prose,
    list_request_histories,
    make_session,
    make_user_message,
)
from tests.support.provider import make_error_response, start_stream
from trimtab.formats import registry
from trimtab.formats.envelope import parse_envelope
from trimtab.formats.responses import merge_updates
from trimtab.tokens.sizes import Feature, measure_item
from trimtab.upstreams import PROVIDERS, Provider

PATH = "/v1/responses"
OVERFLOW_ERROR = {"code": "context_length_exceeded", "message": "The input does not fit."}


def make_reasoning_item(index):
    return {"type": "reasoning", "id": f"rs_{index:012}", "summary": [], "encrypted_content": "e" * 400}


def make_custom_tool_round(index, item_id):
    call_id = f"c{index}"
    output = [{"type": "input_text", "text": generate_code(25, index)}]
    return [
        {
            "type": "custom_tool_call",
            "id": item_id,
            "call_id": call_id,
            "name": "exec",
            "input": f"cat part{index}.txt",
        },
        {"type": "custom_tool_call_output", "call_id": call_id, "output": output},
    ]


def parse_item(value):
    return registry.RESPONSES.parse_item(orjson.dumps(value))


def parse_options(api_format, **fields):
    return api_format.parse_options(parse_envelope(orjson.dumps(fields), api_format.history_field, []))


# Parsing and editing


def test_an_unknown_result_is_counted_and_never_edited():
    item = parse_item({"type": "future_call_output", "call_id": "c", "output": generate_prose(400)})
    assert measure_item(item)[Feature.ATTACHMENT_TOKENS] > 400
    assert registry.RESPONSES.replace_parts(item, {0: ("cut", False)}) is item
    assert registry.RESPONSES.prepend_text(item, "recalled") is None


@pytest.mark.parametrize(
    ("earlier", "later", "expected"),
    [
        (
            {"id": "a", "reasoning": {"effort": "low"}},
            {"reasoning": {"effort": "high"}},
            {"reasoning": {"effort": "high"}},
        ),
        (
            {"text": {"format": 1}},
            {"reasoning": {"effort": "high"}},
            {"text": {"format": 1}, "reasoning": {"effort": "high"}},
        ),
        (
            {"tools": {"add": [{"name": "a"}]}},
            {"tools": {"add": [{"name": "b"}], "remove": [{"name": "c"}]}},
            {"tools": {"add": [{"name": "a"}, {"name": "b"}], "remove": [{"name": "c"}]}},
        ),
        ({"tools": {"add": [{"name": "a"}]}}, {"tools": {"remove": [{"name": "f", "namespace": "a"}]}}, None),
        ({"tools": {"add": [{"name": "a"}]}}, {"tools": {"replace": [{"reference": {"name": "a"}}]}}, None),
        ({"reasoning": {"effort": "low"}}, {"reasoning": {"experimental": {}}}, None),
    ],
)
def test_updates_are_merged_only_if_one_update_has_the_same_effect(earlier, later, expected):
    merged = merge_updates(orjson.dumps(earlier), orjson.dumps(later))
    assert (orjson.loads(merged) if merged else None) == expected
    items = [parse_item({"type": "configuration_update"} | fields) for fields in (earlier, later)]
    joined_items = registry.RESPONSES.join_settings(items)
    assert [item.is_setting for item in joined_items] == ([True] if expected else [True, False, True])


def test_deferred_schemas_are_not_prompt_text():
    function = {"type": "function", "name": "standalone", "defer_loading": True, "parameters": {"hidden": 1}}
    members = [function | {"name": "hidden"}, {"type": "function", "name": "eager"}]
    namespace = {"type": "namespace", "name": "crm", "tools": members}
    schemas = parse_options(registry.RESPONSES, tools=[function, namespace]).schemas
    assert all(name in schemas for name in (b"standalone", b"crm", b"eager"))
    assert b"hidden" not in schemas


@pytest.mark.parametrize(
    ("api_format", "verbosity"),
    [(registry.CHAT, {"verbosity": "low"}), (registry.RESPONSES, {"text": {"verbosity": "low"}})],
    ids=["chat", "responses"],
)
def test_cache_options_are_parsed(api_format, verbosity):
    retention = {"prompt_cache_retention": "24h"}
    assert parse_options(api_format, **retention).cache_ttl_seconds == 86_400
    assert parse_options(api_format, **retention, prompt_cache_options={"ttl": "12h"}).cache_ttl_seconds == 43_200
    assert len(parse_options(api_format, parallel_tool_calls=False, **verbosity).cache_fields) == 2


# Trimming


async def test_reasoning_is_never_edited_and_an_item_without_its_reasoning_loses_its_id(start_proxy, provider):
    proxy = await start_proxy(window=6000)
    items = [make_user_message("Read.")]
    for step in range(12):
        items.append(make_reasoning_item(step))
        for call_index in range(6):
            items += make_custom_tool_round(step * 6 + call_index, f"ctc_{step:012}{call_index}r")
        assert (await proxy.post({"input": items}, PATH)).status == 200
    sent_items = [item for request in provider.calls for item in request.body["input"]]
    assert all(item in items for item in sent_items if item.get("type") == "reasoning")
    assert any("id" not in item for item in sent_items if item.get("type") == "custom_tool_call")


async def test_tool_declarations_compaction_items_and_unknown_items_survive_a_compaction(start_proxy, provider):
    tools = {"type": "additional_tools", "tools": [{"name": "exec"}]}
    retained_items = [
        {"type": "compaction", "encrypted_content": "z" * 200},
        tools | {"tools": [{"name": "late"}]},
        {"type": "future", "x": 1},
    ]
    content = [{"type": "output_text", "text": "On."}]
    commentary = {"type": "message", "role": "assistant", "phase": "commentary", "content": content}
    items = [tools, {"role": "developer", "content": "Be brief."}, make_user_message("Read.")]
    for index in range(120):
        items += [*retained_items[index : index + 1], commentary, *make_custom_tool_round(index, None)]
    items.append({"type": "compaction_trigger"})
    proxy = await start_proxy(window=8000)
    assert (await proxy.post({"input": items}, PATH)).status == 200
    sent_items = provider.last_request.body["input"]
    assert "earlier_conversation" in sent_items[2]["content"]
    assert sent_items[0]["tools"].pop()["name"] == "trimtab_recall"
    assert sent_items[:2] == items[:2]
    assert sent_items[3:7] == [*retained_items, commentary]
    assert sent_items[-1] == items[-1]


@pytest.mark.parametrize("reference", [{"previous_response_id": "resp_1"}, {"conversation": "conv_1"}, {}])
async def test_a_server_side_history_is_forwarded_unmodified_and_recorded(start_proxy, provider, reference):
    proxy = await start_proxy(window=4000)
    provider.window = 10**6
    provider.adjust_usage = lambda _tokens: 77_000
    body = RESPONSES.build_request(make_session(15)) | reference
    if not reference:
        body["input"].append({"type": "item_reference", "id": "msg_1"})
    assert (await proxy.post(body, PATH)).action == "pass"
    assert provider.last_request.body == body
    assert (await proxy.wait_for_totals(1))["prompt_tokens"] == 77_000
    provider.adjust_usage = None
    response = await proxy.send_history(RESPONSES, [make_user_message("Hi")])
    assert int(response.headers["x-trimtab-tokens-sent"]) < 50
    assert (await proxy.post(RESPONSES.build_request(make_session(15)), PATH)).action == "trim"


async def test_a_string_input_is_counted_and_truncated(start_proxy, provider):
    proxy = await start_proxy(window=4000)
    await proxy.post({"input": "Hello"}, PATH)
    assert provider.last_request.body["input"] == "Hello"
    assert (await proxy.post({"input": generate_prose(9000)}, PATH)).status == 200
    assert "[Trimtab cut " in provider.last_request.text


async def test_a_stored_prompt_template_does_not_prevent_trimming(start_proxy):
    proxy = await start_proxy(window=6000)
    assert (await proxy.send_history(RESPONSES, make_session(20), prompt={"id": "pmpt_1"})).action == "trim"


@pytest.mark.parametrize("api_format", [CHAT, RESPONSES], ids=["chat", "responses"])
async def test_breakpoints_are_added_only_for_models_that_need_them(start_proxy, provider, monkeypatch, api_format):
    async def reject_breakpoints(_request):
        return make_error_response(400, "Unknown parameter: prompt_cache_breakpoint")

    breakpoint_models = PROVIDERS["api.openai.com"].breakpoint_models
    monkeypatch.setitem(PROVIDERS, "127.0.0.1", Provider(breakpoint_models=breakpoint_models))
    proxy = await start_proxy(window=6000)
    for model, allowed_counts in (("gpt-5.4", {0}), ("gpt-6.3", {0, 1, 2, 3})):
        provider.calls.clear()
        for history in list_request_histories([make_user_message(model), *make_session(40)[2:]])[::5]:
            await proxy.send_history(api_format, history, model=model)
        counts = {request.raw.count(b'"prompt_cache_breakpoint":{"mode":"explicit"}') for request in provider.calls}
        assert counts <= allowed_counts
    assert max(counts) >= 2

    provider.queued_handlers = [reject_breakpoints]
    assert (await proxy.send_history(api_format, history, model=model)).status == 200
    assert b"prompt_cache_breakpoint" not in provider.last_request.raw


# Transports


@pytest.mark.parametrize(
    "error_event",
    [
        {"type": "error", "error": OVERFLOW_ERROR},
        {"type": "error", **OVERFLOW_ERROR},
        {"type": "response.failed", "response": {"error": OVERFLOW_ERROR}},
    ],
)
async def test_an_overflow_in_a_stream_with_status_200_is_retried(start_proxy, provider, error_event):
    async def stream_overflow(request):
        response = await start_stream(request)
        for event in ({"type": "response.created", "response": {"id": "first"}}, error_event):
            await response.write(encode_event(event, is_named=True))
        return response

    provider.window = 6000
    provider.overflow_handler = stream_overflow
    proxy = await start_proxy()
    response = await proxy.send_history(RESPONSES, make_session(20), stream=True)
    assert provider.overflow_count > 0
    assert response.raw.count(b"event: response.created") == 1
    assert response.raw.count(b"event: response.completed") == 1
    assert b"first" not in response.raw


async def test_a_zstd_request_to_the_compact_endpoint_is_trimmed(start_proxy):
    body = zstd.compress(json.dumps(RESPONSES.build_request(make_session(20))).encode())
    proxy = await start_proxy(window=6000)
    response = await proxy.post(body, f"{PATH}/compact", {"Content-Encoding": "zstd"})
    assert (response.status, response.action) == (200, "trim")
