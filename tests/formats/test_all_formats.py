"""Behavior that is the same in every API format."""

import asyncio
import json

import pytest

from tests.support.api_formats import ALL_API_FORMATS, MOCK_API_FORMATS
from tests.support.histories import (
    generate_code,
    generate_prose,
    list_request_histories,
    make_call_message,
    make_session,
    make_system_message,
    make_tool_result,
    make_user_message,
)
from tests.support.provider import start_stream
from trimtab.formats.framing import EventSplitter, get_event_data
from trimtab.formats.items import ParsedResponse
from trimtab.formats.registry import FORMATS_BY_NAME

parametrize_all_formats = pytest.mark.parametrize("api_format", ALL_API_FORMATS, ids=lambda mock: mock.name)
# For tests that rely on the streams or the fields of OpenAI's and Anthropic's APIs.
parametrize_mock_formats = pytest.mark.parametrize("api_format", MOCK_API_FORMATS, ids=lambda mock: mock.name)

STREAM_WITH_USAGE = {"stream": True, "stream_options": {"include_usage": True}}
MALFORMED_ITEMS = [
    1,
    None,
    "x",
    [],
    {},
    {"role": [], "type": 3, "content": 5},
    {"role": "user", "content": [1, {"type": "tool_result"}]},
    {"role": "assistant", "content": [{"type": "tool_use"}, {"type": "thinking"}]},
    {"type": "x_call", "call_id": 1},
    {"type": "function_call_output", "output": {"a": 1}},
    {"role": "user", "content": [{"type": "document", "source": 1}]},
]


def make_events(api_format):
    message = make_call_message(("call_1", "read", {"path": "港.py"}), reasoning_content="Hm.", content="I will 🎉")
    _, events = api_format.build_response({"messages": [], **STREAM_WITH_USAGE}, message, "stop", 90, 5)
    return events


def parse_response(api_format, data_list):
    response = ParsedResponse(200)
    for data in data_list:
        FORMATS_BY_NAME[api_format.name].parse_response(response, data)
    return response


@parametrize_mock_formats
def test_a_stream_split_at_any_byte_is_parsed_identically(api_format):
    events = make_events(api_format)
    stream = b"".join(events)
    for offset in range(1, len(stream)):
        splitter = EventSplitter()
        assert splitter.feed(stream[:offset]) + splitter.feed(stream[offset:]) == events
    response = parse_response(api_format, map(get_event_data, events))
    assert response.usage[:3] == (90, 45, 5)
    assert response.counted_prompt_tokens == 90
    assert response.has_output
    assert response.retryable_error is None


@parametrize_mock_formats
async def test_a_stream_in_small_chunks_reaches_the_client_unchanged(start_proxy, provider, api_format):
    stream = b"".join(make_events(api_format))

    async def stream_small_chunks(request):
        response = await start_stream(request)
        for offset in range(0, len(stream), 7):
            await response.write(stream[offset : offset + 7])
            await asyncio.sleep(0)
        return response

    provider.queued_handlers = [stream_small_chunks]
    proxy = await start_proxy()
    response = await proxy.send_history(api_format, [make_user_message("Hi")], **STREAM_WITH_USAGE)
    assert response.raw == stream


@parametrize_all_formats
async def test_a_request_that_fits_is_forwarded_byte_for_byte(start_proxy, provider, api_format):
    proxy = await start_proxy(window=100_000)
    fields = {"model": "claude-opus-5-5", "future": [10**30, "\ud83c"], **STREAM_WITH_USAGE}
    for history in list_request_histories(make_session(4, line_count=3)):
        body = json.dumps(fields | api_format.build_request(history), indent=3).encode()
        assert (await proxy.post(body, api_format.paths[0])).action == "pass"
        assert provider.last_request.raw == body


@parametrize_mock_formats
async def test_the_totals_and_the_clients_usage_are_the_providers_counts(start_proxy, provider, api_format):
    proxy = await start_proxy(window=6000)
    histories = list_request_histories(make_session(20))[::5]
    for index, history in enumerate(histories):
        response = await proxy.send_history(api_format, history, stream=index % 2 == 1)
    assert response.action != "pass"
    usage = response.json["usage"]
    reported_tokens = sum(count for field, count in usage.items() if field.endswith(("input_tokens", "prompt_tokens")))
    assert reported_tokens == provider.last_request.prompt_tokens
    totals = await proxy.wait_for_totals(len(histories))
    assert totals["prompt_tokens"] == sum(request.prompt_tokens for request in provider.calls)
    assert totals["cached_tokens"] == sum(request.prompt_tokens // 2 for request in provider.calls)
    assert totals["output_tokens"] == len(histories) * provider.output_tokens


@parametrize_mock_formats
async def test_an_oversized_system_prompt_is_rejected_in_the_providers_error_shape(start_proxy, api_format):
    proxy = await start_proxy(window=2000)
    messages = [make_system_message(generate_prose(6000)), make_user_message("Hi")]
    response = await proxy.send_history(api_format, messages)
    assert (response.status, response.json["error"]["type"]) == (400, "invalid_request_error")
    assert (response.json.get("type") == "error") == (api_format.name == "messages")
    assert "alone take about 6" in response.error_message


@pytest.mark.parametrize("is_stream", [False, True])
@parametrize_mock_formats
async def test_a_body_near_the_size_limit_gets_the_untrimmed_usage(start_proxy, monkeypatch, api_format, is_stream):
    monkeypatch.setattr("trimtab.runtime.handler.NEAR_BODY_LIMIT_BYTES", 20_000)
    proxy = await start_proxy(window=4000)
    response = await proxy.send_history(api_format, make_session(20), **(STREAM_WITH_USAGE if is_stream else {}))
    data_list = map(get_event_data, EventSplitter().feed(response.raw)) if is_stream else [response.raw]
    usage = parse_response(api_format, data_list).usage
    assert usage.prompt_tokens == int(response.headers["x-trimtab-tokens-received"]) > 4000


@parametrize_all_formats
async def test_the_fallback_compaction_is_valid(start_proxy, provider, monkeypatch, api_format):
    provider.binds_thinking = True
    proxy = await start_proxy(window=6000)
    messages = make_session(140)
    for message in messages[2::2]:
        message["reasoning_content"] = "Next."
    monkeypatch.setattr("trimtab.history.reader.HistoryCache.find_shared_prefix", lambda *_: 1 / 0)
    response = await proxy.send_history(api_format, messages)
    assert (response.status, response.action) == (200, "fallback")
    assert messages[-1]["content"] in provider.last_request.text


@parametrize_mock_formats
async def test_malformed_items_cause_no_internal_error(start_proxy, provider, api_format):
    histories = [MALFORMED_ITEMS[offset:] + MALFORMED_ITEMS[:offset] for offset in range(len(MALFORMED_ITEMS))]
    if api_format.name == "responses":  # {} is an item reference, and a history with one is never trimmed
        histories += [[item for item in history if item != {}] for history in histories]
    provider.queued_handlers = [start_stream] * len(histories)
    proxy = await start_proxy(window=1000)
    for items in histories:
        await proxy.post({api_format.history_field: items * 8}, api_format.paths[0])
    totals = await proxy.wait_for_totals(len(histories))
    assert totals["faults"] == 0
    assert totals["trims"] > 0


@pytest.mark.parametrize("is_stream", [False, True])
@parametrize_all_formats
async def test_a_response_that_stops_at_the_window_forces_a_trim(start_proxy, provider, api_format, is_stream):
    provider.finish_reason = "length"
    proxy = await start_proxy()
    await proxy.send_history(api_format, make_session(20), stream=is_stream)
    assert (await proxy.send_history(api_format, make_session(21))).action == "trim"


@pytest.mark.parametrize(("call_count", "line_count"), [(60, 20), (1000, 3)])
@parametrize_all_formats
async def test_many_parallel_results_fit_the_window(start_proxy, provider, api_format, call_count, line_count):
    calls = [(f"c{index}", "read", {"path": f"f{index}.py"}) for index in range(call_count)]
    results = [make_tool_result(f"c{index}", generate_code(line_count, index)) for index in range(call_count)]
    proxy = await start_proxy(window=8000)
    messages = [make_user_message("Read them."), make_call_message(*calls), *results]
    assert (await proxy.send_history(api_format, messages)).status == 200
    assert results[-1]["content"] in provider.last_request.text
