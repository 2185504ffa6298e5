"""A model loads deferred tools in internal tool rounds, which the client's SDK never sees."""

import json

import pytest

from tests.support.api_formats import ALL_API_FORMATS, GEMINI, MESSAGES, OLLAMA, make_tool_call
from tests.support.gemini_format import CODE_ASSIST_PATH, MODEL, MODEL_PATH, unwrap_request
from tests.support.histories import (
    make_assistant_message,
    make_system_message,
    make_tool_result,
    make_tool_round,
    make_user_message,
)
from tests.support.provider import MockPromptCache, get_text
from tests.support.recall import extends_prefix, make_scripted_model
from tests.support.sdk_agent import SdkAgent, add_reasoning, parametrize_format_and_streaming
from tests.support.tools import SEARCH_TOOL_NAME, list_tool_names, make_function, make_search_message, make_server_tools

WINDOW = 16_384
TOOLS = [make_function("read", word_count=20), *make_server_tools()]
GREETING = [make_system_message(), make_user_message("hi")]
WEIGH = "mcp__port__weigh_pallet"
WEIGH_CALL = make_tool_call("call_weigh001", WEIGH, '{"id": "7"}')
WEIGH_MESSAGE = make_assistant_message(None) | {"tool_calls": [WEIGH_CALL]}


def create_agent(api_format, is_streaming):
    agent = SdkAgent(api_format, is_streaming, list(GREETING))
    agent.body |= {"tools": api_format.convert_tools(TOOLS)}
    return agent


@parametrize_format_and_streaming
async def test_loaded_tool_is_called_and_stays_loaded_after_a_restart(api_format, is_streaming, provider, start_proxy):
    provider.model = make_scripted_model(make_search_message("weigh a pallet"), WEIGH_MESSAGE)
    agent = create_agent(api_format, is_streaming)
    response = await agent.send_request(await start_proxy(window=WINDOW))
    first_request, second_request = provider.calls
    assert WEIGH not in list_tool_names(first_request)
    assert WEIGH in list_tool_names(second_request)
    assert get_text(second_request.messages[-1]).startswith(f"Loaded, and ready to call: {WEIGH}")
    assert len(response.call_ids) == 1
    assert SEARCH_TOOL_NAME not in json.dumps(agent.history)

    agent.add_message(make_tool_result(response.call_ids[0], "4 t"))
    await agent.send_request(await start_proxy(window=WINDOW))
    assert extends_prefix(provider.last_request, second_request)


@parametrize_format_and_streaming
async def test_search_beside_a_call_to_a_deferred_tool(api_format, is_streaming, provider, start_proxy):
    provider.model = make_scripted_model(make_search_message("mcp__port__list_buoy", other_calls=[WEIGH_CALL]))
    proxy, agent = await start_proxy(window=WINDOW), create_agent(api_format, is_streaming)
    (call_id,) = (await agent.send_request(proxy)).call_ids
    agent.add_message(make_tool_result(call_id, "4 t"))
    assert (await agent.send_request(proxy)).words == ["Done."]
    assert {WEIGH, "mcp__port__list_buoy"} <= set(list_tool_names(provider.last_request))
    assert len(provider.calls) == 2


async def test_tool_is_loaded_in_ollamas_format(provider, start_proxy):
    provider.model = make_scripted_model(make_search_message(WEIGH), WEIGH_MESSAGE)
    proxy = await start_proxy(window=WINDOW)
    response = await proxy.send_history(OLLAMA, GREETING, tools=OLLAMA.convert_tools(TOOLS), stream=False)
    assert [call["function"]["name"] for call in response.json["message"]["tool_calls"]] == [WEIGH]
    assert [WEIGH in list_tool_names(request) for request in provider.calls] == [False, True]


@pytest.mark.parametrize("is_wrapped", [False, True])
async def test_tool_is_loaded_in_geminis_format(is_wrapped, start_proxy, provider):
    body = {"tools": GEMINI.convert_tools(TOOLS), **GEMINI.build_request(GREETING)}
    provider.model = make_scripted_model(make_search_message(WEIGH), WEIGH_MESSAGE)
    proxy = await start_proxy(window=WINDOW, upstream=provider.url)
    path = f"{CODE_ASSIST_PATH if is_wrapped else MODEL_PATH}:generateContent"
    response = await proxy.post({"model": MODEL, "request": body} if is_wrapped else body, path)
    assert WEIGH.encode() in response.raw
    assert SEARCH_TOOL_NAME.encode() not in response.raw
    (group,) = unwrap_request(provider.last_request.body)["tools"]
    assert [tool["name"] for tool in group["functionDeclarations"]][:3] == ["read", WEIGH, SEARCH_TOOL_NAME]


async def test_loading_a_tool_removes_the_thinking_that_was_bound_to_the_others(provider, start_proxy):
    replies = [make_assistant_message("Hello."), make_search_message(WEIGH), WEIGH_MESSAGE]
    provider.model, provider.binds_thinking = make_scripted_model(*map(add_reasoning, replies)), True
    proxy, agent = await start_proxy(window=WINDOW), create_agent(MESSAGES, is_streaming=True)
    agent.body["model"] = "claude-opus-5-6"
    for message in (make_user_message("Go on."), make_tool_result(WEIGH_CALL["id"], "4 t")):
        await agent.send_request(proxy)
        agent.add_message(message)
    await agent.send_request(proxy)
    assert [request.validation_error for request in provider.calls] == [""] * 4
    assert [request.raw.count(b'"signature"') for request in provider.calls] == [0, 1, 0, 1]


@pytest.mark.parametrize("api_format", ALL_API_FORMATS, ids=lambda api_format: api_format.name)
async def test_window_that_only_a_rejection_states_is_learned_once(api_format, provider, start_proxy):
    proxy = await start_proxy()
    provider.window = 8192
    for text in ("hi", "Another conversation."):
        tools = api_format.convert_tools(make_server_tools())
        response = await proxy.send_history(api_format, [make_user_message(text)], tools=tools)
        assert response.status == 200
    assert provider.overflow_count == 1


async def test_model_that_only_searches_loses_the_search_tool(provider, start_proxy):
    def search_while_possible(request):
        if SEARCH_TOOL_NAME in list_tool_names(request):
            return make_search_message("zeppelin", f"call_search{len(provider.calls)}")
        return make_assistant_message("There is no such tool.")

    provider.model = search_while_possible
    response = await (await start_proxy(window=WINDOW)).send_chat(GREETING, tools=TOOLS)
    assert response.json["choices"][0]["message"]["content"] == "There is no such tool."
    assert provider.last_request.text.count("No tool matches.") == 4


async def test_search_loads_what_fits_and_says_what_does_not(provider, start_proxy):
    tools = [*TOOLS, make_function("huge", word_count=8000)]
    provider.model = make_scripted_model(make_search_message(" ".join(tool["function"]["name"] for tool in tools)))
    response = await (await start_proxy(window=8192)).send_chat(GREETING, tools=tools)
    loaded_line, unloaded_line, oversized_line = get_text(provider.last_request.messages[-1]).splitlines()
    assert response.status == 200
    assert set(loaded_line.partition(": ")[2].removesuffix(".").split(", ")) <= set(
        list_tool_names(provider.last_request)
    )
    assert unloaded_line.startswith("Not loaded")
    assert oversized_line == "Too large for the context window: huge."


async def test_cache_miss_of_a_load_is_attributed_to_trimtab(provider, start_proxy):
    provider.cache = MockPromptCache()
    proxy = await start_proxy(window=WINDOW)
    messages = [make_system_message("Be careful. " * 1000), make_user_message("hi")]
    await proxy.replay_session([*messages, *make_tool_round("call_weigh001", WEIGH, {}, "4 t")], tools=TOOLS)
    totals = await proxy.wait_for_totals(2)
    assert [miss["cause"] for miss in totals["misses"]] == ["rewrite"]
    assert (totals["recall_calls"], totals["faults"]) == (0, 0)


@pytest.mark.parametrize("owner", ["llamacpp", "a gateway"])
async def test_clients_deferred_tools_are_converted_only_for_a_model_server(owner, provider, start_proxy):
    provider.routes["/v1/models"] = {"data": [{"id": "m", "owned_by": owner, "max_model_len": 200_000}]}
    read_tool, *server_tools = MESSAGES.convert_tools(TOOLS)
    tools = [{"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}, read_tool]
    tools += [tool | {"defer_loading": True} for tool in server_tools]
    body = MESSAGES.build_request([*GREETING, *make_tool_round("call_1", "read", {}, "")]) | {
        "model": "m",
        "tools": tools,
    }
    body["messages"][-1]["content"][0]["content"] = [{"type": "tool_reference", "tool_name": WEIGH}]
    response = await (await start_proxy(recall="off")).post(body, MESSAGES.paths[0])
    request = provider.last_request
    assert response.status == 200
    if owner == "llamacpp":
        assert list_tool_names(request) == ["read", WEIGH, SEARCH_TOOL_NAME]
        assert b"defer_loading" not in request.raw
        assert get_text(request.messages[-1]) == f"Loaded the tool {WEIGH}."
    else:
        assert request.body == body
