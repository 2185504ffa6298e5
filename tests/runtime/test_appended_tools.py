"""Anthropic and OpenAI load a deferred tool within the history, so a search keeps the cache valid."""

import json
import random

import pytest

from tests.support.api_formats import CACHE_BREAKPOINT, MESSAGES, RESPONSES, make_tool_call
from tests.support.histories import (
    generate_prose,
    make_assistant_message,
    make_system_message,
    make_tool_result,
    make_user_message,
)
from tests.support.provider import make_error_response
from tests.support.recall import extends_prefix, make_scripted_model
from tests.support.sdk_agent import CLIENT_CALL, SdkAgent
from tests.support.tools import SEARCH_TOOL_NAME, make_function, make_search_message, make_server_tools
from trimtab.upstreams import PROVIDERS

TOOLS = [make_function("read", word_count=20), *make_server_tools()]
WEIGH = "mcp__port__weigh_pallet"
WEIGH_MESSAGE = make_assistant_message(None) | {"tool_calls": [make_tool_call("call_weigh001", WEIGH, '{"id": "7"}')]}
HOSTS_AND_MODELS = {MESSAGES: ("api.anthropic.com", "claude-sonnet-4-5"), RESPONSES: ("api.openai.com", "gpt-5.4")}


@pytest.fixture(params=[MESSAGES, RESPONSES], ids=lambda api_format: api_format.name)
def agent(request, monkeypatch, provider):
    """An agent whose upstream is the mock provider, which Trimtab takes for the hosted one."""
    api_format = request.param
    host, model = HOSTS_AND_MODELS[api_format]
    monkeypatch.setitem(PROVIDERS, "127.0.0.1", PROVIDERS[host])
    agent = SdkAgent(api_format, True, [make_system_message(), make_user_message("hi")])
    agent.body |= {"model": model, "tools": api_format.convert_tools(TOOLS)}
    if api_format is RESPONSES:
        agent.body["store"] = False
    else:
        agent.body["tools"][-1] |= CACHE_BREAKPOINT
    return agent


def list_prefix_names(request):
    return [tool["name"] for tool in request.body["tools"] if not tool.get("defer_loading")]


def list_appended_names(request):
    """Return the tools that the history loads, and assert the providers' rules for those."""
    deferred_tools = {tool["name"]: tool for tool in request.body["tools"] if tool.get("defer_loading")}
    assert not any("cache_control" in tool for tool in deferred_tools.values())
    names = [tool["name"] for item in request.body.get("input", []) for tool in item.get("tools", [])]
    for block in (block for message in request.body.get("messages", []) for block in message["content"]):
        if block["type"] == "tool_result" and "tool_reference" in json.dumps(block["content"]):
            assert all(reference["tool_name"] in deferred_tools for reference in block["content"])
            names += [reference["tool_name"] for reference in block["content"]]
    all_names = names + list_prefix_names(request)
    assert len(all_names) == len(set(all_names))
    return names


async def load_and_call_tool(agent, provider, proxy):
    provider.model = make_scripted_model(make_search_message(WEIGH), WEIGH_MESSAGE)
    (call_id,) = (await agent.send_request(proxy)).call_ids
    agent.add_message(make_tool_result(call_id, "4 t"))


async def test_search_and_later_calls_extend_the_cached_prefix(agent, provider, start_proxy):
    await load_and_call_tool(agent, provider, await start_proxy())
    await agent.send_request(await start_proxy())
    first, second, third = provider.calls
    assert [list_appended_names(request) for request in provider.calls] == [[], [WEIGH], [WEIGH]]
    assert WEIGH not in list_prefix_names(third)
    assert extends_prefix(second, first)
    assert extends_prefix(third, second)
    assert SEARCH_TOOL_NAME not in json.dumps(agent.history)


async def test_search_beside_a_clients_call(agent, provider, start_proxy):
    provider.model = make_scripted_model(make_search_message(WEIGH, other_calls=[CLIENT_CALL]))
    proxy = await start_proxy()
    (call_id,) = (await agent.send_request(proxy)).call_ids
    agent.add_message(make_tool_result(call_id, "bay = 4"))
    await agent.send_request(proxy)
    assert list_appended_names(provider.last_request) == [WEIGH]
    assert extends_prefix(provider.last_request, provider.calls[0])


@pytest.mark.parametrize(
    ("fields", "settings", "has_tool"),
    [
        pytest.param({"model": "m"}, {}, True, id="other model"),
        pytest.param({}, {"tool_deferral": "off"}, True, id="setting"),
        pytest.param({"tools": [*TOOLS, make_function("deploy")]}, {}, True, id="added tool"),
        pytest.param({"tools": [tool for tool in TOOLS if tool["function"]["name"] != WEIGH]}, {}, False, id="removed"),
    ],
)
async def test_appended_tool_moves_to_the_prefix_when_that_changes(
    fields, settings, has_tool, agent, provider, start_proxy
):
    await load_and_call_tool(agent, provider, await start_proxy())
    agent.body |= fields
    if "tools" in fields:
        agent.body["tools"] = agent.api_format.convert_tools(fields["tools"])
    await agent.send_request(await start_proxy(**settings))
    assert list_appended_names(provider.last_request) == []
    assert (WEIGH in list_prefix_names(provider.last_request)) == has_tool


async def test_provider_that_rejects_the_feature_gets_plain_tools(agent, provider, start_proxy):
    def reject_feature(request):
        if b"defer_loading" in request.raw or b"additional_tools" in request.raw:
            return make_error_response(400, "Extra inputs are not permitted")
        return None

    rejected_requests = provider.reject_when(reject_feature)
    proxy = await start_proxy()
    await load_and_call_tool(agent, provider, proxy)
    await agent.send_request(proxy)
    assert len(rejected_requests) == 1
    assert WEIGH in list_prefix_names(provider.last_request)


@pytest.mark.parametrize("seed", range(2))
async def test_searches_across_trims_are_valid_and_never_change_the_prefix(seed, agent, provider, start_proxy):
    generator = random.Random(seed)
    proxy = await start_proxy(window=200_000, budget=9000)
    for step in range(14):
        name = generator.choice(TOOLS[1:7])["function"]["name"]
        call_message = make_assistant_message(None) | {"tool_calls": [make_tool_call(f"call_use{step:05}", name, "{}")]}
        provider.model = make_scripted_model(make_search_message(name, f"call_find{step:04}"), call_message)
        (call_id,) = (await agent.send_request(proxy)).call_ids
        assert name in list_appended_names(provider.last_request)
        agent.add_message(make_tool_result(call_id, generate_prose(900, step)))
    assert not extends_prefix(provider.last_request, provider.calls[3])
    assert len({json.dumps(request.body["tools"]) for request in provider.calls}) == 1
