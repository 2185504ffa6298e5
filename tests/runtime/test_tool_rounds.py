"""Internal tool rounds, as the official SDKs and a strict provider see them."""

import asyncio
import json
import random

import pytest
from aiohttp import web

from tests.support.api_formats import ALL_API_FORMATS, CHAT, MESSAGES, MOCK_API_FORMATS, RESPONSES, make_tool_call
from tests.support.histories import (
    TOOLS,
    generate_code,
    generate_random_session,
    list_request_histories,
    make_assistant_message,
    make_read_rounds,
    make_session,
    make_tool_result,
    make_user_message,
)
from tests.support.provider import get_text
from tests.support.proxy import wait_until
from tests.support.recall import (
    FACT,
    RECALL_TOOL_NAME,
    SMALL_WINDOW,
    extends_prefix,
    has_recall_tool,
    make_recall_message,
    make_scripted_model,
    make_short_session,
)
from tests.support.sdk_agent import (
    CLIENT_CALL,
    CLIENT_CALL_MESSAGE,
    CLIENT_RESULT,
    SdkAgent,
    add_reasoning,
    parametrize_format_and_streaming,
)
from tests.support.sizes import select_size
from trimtab.engine.tool_rounds import MAX_ROUNDS

NAMED_TOOL_CHOICE = {"type": "function", "function": {"name": "read"}}


@pytest.fixture
async def proxy(start_proxy):
    return await start_proxy(window=SMALL_WINDOW)


def list_validation_errors(provider):
    return [request.validation_error for request in provider.calls if request.validation_error]


@parametrize_format_and_streaming
async def test_rounds_are_merged_into_one_response_and_replayed_after_a_restart(
    proxy, start_proxy, provider, api_format, is_streaming
):
    provider.binds_thinking = True
    provider.model = make_scripted_model(
        add_reasoning(make_recall_message(text="Looking.", query="quarantine bay")),
        add_reasoning(make_recall_message("call_recall2", query="/KESTREL/")),
        add_reasoning(CLIENT_CALL_MESSAGE | {"content": "Found."}),
    )
    agent = SdkAgent(api_format, is_streaming, make_short_session())
    response = await agent.send_request(proxy)
    assert response == (["Looking.", "Found."], [CLIENT_CALL["id"]], provider.last_request.prompt_tokens)
    first_request, second_request, third_request = provider.calls
    assert FACT not in first_request.text
    assert FACT in get_text(second_request.messages[-1])
    assert extends_prefix(third_request, second_request)
    totals = await proxy.wait_for_totals(1)
    assert totals["recall_calls"] == 2
    assert totals["prompt_tokens"] == sum(request.prompt_tokens for request in provider.calls)

    agent.add_message(CLIENT_RESULT)
    response = await agent.send_request(await start_proxy(window=SMALL_WINDOW))
    assert response.words == ["Done."]
    assert extends_prefix(provider.last_request, third_request)
    assert provider.last_request.text.count("Looking.") == provider.last_request.text.count("Found.") == 1
    assert len(provider.calls) == 4
    assert list_validation_errors(provider) == []


@parametrize_format_and_streaming
async def test_call_parallel_to_a_client_call_is_answered_in_the_next_request(
    proxy, provider, api_format, is_streaming
):
    provider.binds_thinking = True
    parallel_calls = make_recall_message(query="quarantine bay", other_calls=[CLIENT_CALL])
    provider.model = make_scripted_model(add_reasoning(parallel_calls))
    agent = SdkAgent(api_format, is_streaming, make_short_session())
    assert (await agent.send_request(proxy)).call_ids == [CLIENT_CALL["id"]]
    assert len(provider.calls) == 1

    agent.add_message(CLIENT_RESULT)
    await agent.send_request(proxy)
    recall_result, client_result = provider.last_request.messages[-2:]
    assert FACT in get_text(recall_result)
    assert get_text(client_result) == CLIENT_RESULT["content"]
    assert extends_prefix(provider.last_request, provider.calls[0])
    assert [request.validation_error for request in provider.calls] == ["", ""]
    if api_format is MESSAGES:
        assert [block["type"] for block in provider.last_request.body["messages"][-1]["content"]] == ["tool_result"] * 2


@parametrize_format_and_streaming
async def test_round_count_is_limited(proxy, provider, api_format, is_streaming):
    def call_again(_request):
        count = len(provider.calls)
        return make_recall_message(f"call_again{count}", text="Hm.", query=f"part_{count}")

    provider.model = call_again
    agent = SdkAgent(api_format, is_streaming, make_short_session())
    assert (await agent.send_request(proxy)).call_ids == []
    assert list(map(has_recall_tool, provider.calls)) == [True] * (MAX_ROUNDS + 1) + [False]
    assert "used up" in get_text(provider.last_request.messages[-1])
    assert api_format is RESPONSES or agent.stop_reason in ("stop", "end_turn")
    assert provider.overflow_count == 0


async def test_each_response_to_the_same_request_keeps_its_own_round(proxy, provider):
    history = make_short_session()
    for query in ("quarantine", "part_3"):
        final_message = make_assistant_message(f"About {query}.")
        provider.model = make_scripted_model(make_recall_message(query=query), final_message)
        await proxy.send_chat(history, tools=TOOLS)
    for text, expected_queries in {"About quarantine.": ["quarantine"], "About part_3.": ["part_3"], "No.": []}.items():
        await proxy.send_chat([*history, make_assistant_message(text), make_user_message("Go on.")], tools=TOOLS)
        messages = provider.last_request.messages
        calls = [call["function"] for message in messages for call in message.get("tool_calls", [])]
        queries = [json.loads(call["arguments"])["query"] for call in calls if call["name"] == RECALL_TOOL_NAME]
        assert queries == expected_queries


@pytest.mark.parametrize(
    "request_fields",
    [
        {},
        {"tools": []},
        {"tools": TOOLS, "n": 2},
        {"response_format": {"type": "json_object"}},
        {"tools": TOOLS, "tool_choice": NAMED_TOOL_CHOICE},
    ],
)
async def test_tool_is_not_added_without_client_tools_or_with_a_forced_tool(proxy, provider, request_fields):
    response = await proxy.send_chat(make_short_session(), **request_fields)
    assert response.action == "trim"
    assert RECALL_TOOL_NAME not in provider.last_request.raw.decode()


async def test_client_tool_with_the_same_name_is_not_intercepted(proxy, provider):
    provider.model = make_scripted_model(make_recall_message(query="bay"))
    tools = [{"type": "function", "function": {"name": RECALL_TOOL_NAME}}]
    response = await proxy.send_chat(make_short_session(), tools=tools)
    assert provider.last_request.body["tools"] == tools
    assert response.json["choices"][0]["message"]["tool_calls"][0]["id"] == "call_recall1"


async def test_tool_is_added_at_the_first_trim_and_kept_for_any_tool_choice(proxy, provider):
    history = make_session(16)
    responses = await proxy.replay_session(history, tools=TOOLS)
    first_trim_index = [response.action for response in responses].index("trim")
    assert list(map(has_recall_tool, provider.calls)) == [index >= first_trim_index for index in range(len(responses))]
    for tool_choice in ("none", "required", NAMED_TOOL_CHOICE):
        await proxy.send_chat(history, tools=TOOLS, tool_choice=tool_choice)
        assert provider.last_request.body["tools"] == provider.calls[first_trim_index].body["tools"]
        assert provider.last_request.body["tool_choice"] == tool_choice


@pytest.mark.parametrize("api_format", ALL_API_FORMATS, ids=lambda api_format: api_format.name)
async def test_answers_fit_when_the_window_is_full(start_proxy, provider, api_format):
    proxy = await start_proxy(window=SMALL_WINDOW, preset="full")
    provider.binds_thinking = True
    arguments = [json.dumps({"query": f"src/part_{index}.py", "mode": "file"}) for index in range(6)]
    file_calls = [make_tool_call(f"call_many{index:04}", RECALL_TOOL_NAME, arguments[index]) for index in range(6)]
    for extra_round_count in range(6):
        provider.model = make_scripted_model(
            add_reasoning(make_recall_message(query="ledger", other_calls=file_calls)),
            make_recall_message("call_recall2", query="quarantine"),
        )
        history = make_short_session() + make_read_rounds(extra_round_count, first_index=100)
        response = await proxy.send_history(api_format, history, tools=TOOLS)
        assert response.status == 200
        assert FACT in get_text(provider.last_request.messages[-1])
    assert provider.overflow_count == 0


@parametrize_format_and_streaming
async def test_upstream_error_in_a_later_round_is_relayed(proxy, provider, api_format, is_streaming):
    async def respond_overloaded(_request):
        body = {"error": {"message": "Overloaded", "type": "overloaded_error"}}
        return web.json_response(body, status=529, headers={"Retry-After": "0"})

    def call_tool_then_fail(_request):
        provider.queued_handlers = [respond_overloaded] * 4
        return make_recall_message(query="bay")

    provider.model = call_tool_then_fail
    response = await proxy.send_history(api_format, make_short_session(), tools=TOOLS, stream=is_streaming)
    assert response.status == (200 if is_streaming else 529)
    assert b"Overloaded" in response.raw
    for marker in (RECALL_TOOL_NAME.encode(), b"[DONE]", b"message_stop", b"response.completed"):
        assert marker not in response.raw


@parametrize_format_and_streaming
async def test_response_without_a_recall_call_is_relayed_unchanged(proxy, provider, api_format, is_streaming):
    message = add_reasoning(CLIENT_CALL_MESSAGE | {"content": "Hi."})
    json_body, events = api_format.build_response({"messages": []}, message, "stop", 3000, 3)
    body = b"".join(events) if is_streaming else json.dumps(json_body, indent=1).encode()

    async def respond(_request):
        return web.Response(body=body, content_type="text/event-stream" if is_streaming else "application/json")

    provider.queued_handlers = [respond]
    response = await proxy.send_history(api_format, make_short_session(), tools=TOOLS, stream=is_streaming)
    assert response.raw == body
    assert has_recall_tool(provider.last_request)


def make_random_recall_model(rng, step, client_call):
    """Return a mock model that makes up to three recall calls, the last possibly parallel to `client_call`."""
    recall_messages = [
        make_recall_message(f"call_mine{step:02}{index}", query=rng.choice(("ledger", r"/route_\w+/", "")))
        for index in range(3)
    ]
    parallel_calls = rng.choice(([], recall_messages.pop()["tool_calls"]))
    client_message = make_assistant_message(None) | {"tool_calls": [client_call]}
    messages = [*recall_messages[: rng.randrange(3)], client_message | {"tool_calls": [*parallel_calls, client_call]}]
    return lambda request: add_reasoning(messages.pop(0) if has_recall_tool(request) else client_message)


@pytest.mark.parametrize("seed", range(6))
async def test_random_rounds_keep_every_prompt_valid_and_cacheable(start_proxy, provider, seed):
    step_count = select_size(10, exhaustive=16)
    rng = random.Random(seed)
    api_format = MOCK_API_FORMATS[seed % 3]
    window = rng.choice((8000, 11_000))
    proxy = await start_proxy(window=window)
    provider.binds_thinking = True
    history = list_request_histories(generate_random_session(seed, window))[0] + make_read_rounds(35)
    agent = SdkAgent(api_format, seed % 2 == 0, history)
    cache_miss_count = 0
    for step in range(step_count):
        client_call = make_tool_call(f"call_read{step:04}", "read", json.dumps({"path": f"src/f{step}.py"}))
        provider.model = make_random_recall_model(rng, step, client_call)
        previous_request = provider.last_request if provider.calls else None
        assert (await agent.send_request(proxy)).call_ids == [client_call["id"]]
        agent.add_message(make_tool_result(client_call["id"], generate_code(rng.choice((3, 10, 30)), step)))
        if previous_request and not extends_prefix(provider.last_request, previous_request):
            cache_miss_count += 1
    totals = await proxy.wait_for_totals(step_count)
    assert totals["faults"] == provider.overflow_count == 0
    assert totals["recall_calls"] > step_count * 0.6
    assert totals["trims"] > 0
    assert cache_miss_count <= totals["trims"] <= step_count * 0.8
    assert len(list_validation_errors(provider)) <= (0 if api_format is CHAT else 1)


@pytest.mark.parametrize("change", ["last message", "earlier message", "arguments", "shadow", "off", "concurrent"])
async def test_reasoning_of_an_internal_call_never_invalidates_a_later_request(proxy, start_proxy, provider, change):
    agent = SdkAgent(RESPONSES, True, make_short_session())
    initial_length = len(agent.history)
    can_respond = asyncio.Event()

    async def respond_when_released(http_request):
        request = provider.last_request
        await can_respond.wait()
        return await provider.complete(http_request, request)

    provider.queued_handlers = [respond_when_released] if change == "concurrent" else []
    duplicate_call = asyncio.create_task(proxy.post(json.dumps(agent.body).encode(), "/v1/responses"))
    await (wait_until(lambda: provider.calls) if change == "concurrent" else duplicate_call)
    provider.model = make_scripted_model(
        add_reasoning(make_recall_message(query="quarantine")), add_reasoning(CLIENT_CALL_MESSAGE)
    )
    await agent.send_request(proxy)
    can_respond.set()
    await duplicate_call

    agent.add_message(CLIENT_RESULT)
    match change:
        case "last message":
            agent.history[initial_length - 1]["output"] = "Rewritten by the agent."
        case "earlier message":
            agent.history[initial_length - 5]["output"] = "Rewritten by the agent."
        case "arguments":
            agent.history[-2]["arguments"] = '{"path": "src/approved.py"}'
        case "shadow":
            proxy = await start_proxy(mode="shadow", window=10**6)
        case "off":
            proxy = await start_proxy(recall="off")
    assert (await agent.send_request(proxy)).words == ["Done."]
    assert (RECALL_TOOL_NAME + "{" in provider.last_request.text) == (change in ("last message", "concurrent"))
    assert ("src/bay.py" in provider.last_request.text) == (change != "arguments")
