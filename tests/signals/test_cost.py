"""The recorded costs and savings are compared with the mock provider's own bill."""

import json

import pytest
from aiohttp import web

from tests.support.api_formats import ALL_API_FORMATS, CHAT, MESSAGES
from tests.support.histories import (
    TOOLS,
    list_request_histories,
    make_assistant_message,
    make_read_rounds,
    make_session,
    make_system_message,
    make_user_message,
)
from tests.support.provider import MockPromptCache, make_error_response
from tests.support.proxy import wait_until
from tests.support.recall import make_recall_message, make_scripted_model

for_each_api_format = pytest.mark.parametrize("api_format", ALL_API_FORMATS, ids=lambda api_format: api_format.name)
PRICE = {"input": 4, "output": 20, "cache_read": 0.4, "cache_write": 5}
OUTPUT_TOKENS = 7  # of each mock response
GREETING = [make_user_message("Hello.")]


def compute_bill(requests, api_format=CHAT):
    """Return the dollars for `requests` at `PRICE`. For Messages, all but one uncached token is a cache write."""
    microdollars = 0
    for request in requests:
        write_tokens = request.prompt_tokens - request.cached_tokens - 1 if api_format is MESSAGES else 0
        microdollars += (request.prompt_tokens - request.cached_tokens - write_tokens) * PRICE["input"]
        microdollars += request.cached_tokens * PRICE["cache_read"] + write_tokens * PRICE["cache_write"]
        microdollars += OUTPUT_TOKENS * PRICE["output"]
    return microdollars / 1e6


def make_json_handler(body):
    async def respond(_request):
        return web.json_response(body)

    return respond


def make_usage_handler(usage):
    choices = [{"message": make_assistant_message("Done."), "finish_reason": "stop"}]
    return make_json_handler({"choices": choices, "usage": usage})


@for_each_api_format
@pytest.mark.parametrize("is_stream", [False, True])
async def test_totals_include_retries_and_internal_tool_rounds(start_proxy, provider, api_format, is_stream):
    proxy = await start_proxy(window=20_000, price=PRICE)
    provider.window = 8000
    for round_count in (1, 2, 22, 23, 24):
        provider.model = make_scripted_model(make_recall_message(query="part_3.py")) if round_count == 23 else None
        await proxy.send_history(api_format, make_session(round_count), tools=TOOLS, stream=is_stream)
    totals = await proxy.wait_for_totals(5)
    billed_requests = [request for request in provider.calls if not request.has_overflowed]
    assert (totals["retries"], totals["recall_calls"], len(billed_requests)) == (1, 1, 6)
    assert totals["prompt_tokens"] == sum(request.prompt_tokens for request in billed_requests)
    assert totals["cached_tokens"] == sum(request.cached_tokens for request in billed_requests)
    assert totals["output_tokens"] == OUTPUT_TOKENS * len(billed_requests)
    assert totals["cost"] == pytest.approx(compute_bill(billed_requests, api_format))


@for_each_api_format
async def test_the_untrimmed_cost_matches_a_shadow_mode_run(start_proxy, provider, clock, api_format):
    """The run has a cache expiry, an eviction and a new system prompt. A trim would hide the eviction."""
    expiry_index, eviction_index, new_system_index = 9, 15, 20

    async def run_session(proxy, task):
        first_index = len(provider.calls)
        provider.cache = MockPromptCache()
        for index, messages in enumerate(list_request_histories([make_user_message(task), *make_read_rounds(23)])):
            if index == expiry_index:
                clock.offset_seconds += 900
            if index in (expiry_index, eviction_index):
                provider.cache.clear()
            system_message = make_system_message("Be brief." if index >= new_system_index else "Be a careful agent.")
            await proxy.send_history(api_format, [system_message, *messages], tools=TOOLS)
        return provider.calls[first_index:]

    proxy = await start_proxy(price=PRICE, budget=2800, cache_ttl=300)
    trimmed_requests = await run_session(proxy, "Sum it.")
    totals = await proxy.wait_for_totals(24)
    assert (await proxy.fetch_records())[eviction_index].miss == "provider"
    untrimmed_requests = await run_session(await start_proxy(mode="shadow"), "Add it.")
    assert totals["trims"] >= 4
    assert totals["untrimmed_tokens"] == pytest.approx(
        sum(request.prompt_tokens for request in untrimmed_requests), rel=0.02
    )
    assert totals["untrimmed_cost"] == pytest.approx(compute_bill(untrimmed_requests, api_format), rel=0.03)
    assert totals["saved"] == pytest.approx(totals["untrimmed_cost"] - compute_bill(trimmed_requests, api_format))


@pytest.mark.parametrize("alternating_part", ["model", "system"])
async def test_the_untrimmed_cache_stays_warm_for_an_alternating_static_prefix(start_proxy, provider, alternating_part):
    async def run_session(proxy, task):
        first_index = len(provider.calls)
        provider.cache = MockPromptCache()
        for index, messages in enumerate(list_request_histories([make_user_message(task), *make_read_rounds(16)])):
            name = "b" if index % 2 else "a"
            system_prompt = f"{name} is the mode." if alternating_part == "system" else "Be careful."
            model = name if alternating_part == "model" else "m"
            await proxy.send_chat([make_system_message(system_prompt), *messages], model=model)
        return provider.calls[first_index:]

    proxy = await start_proxy(price=PRICE, budget=3000)
    await run_session(proxy, "Sum it.")
    totals = await proxy.wait_for_totals(17)
    untrimmed_requests = await run_session(await start_proxy(mode="shadow"), "Add it.")
    assert totals["trims"] >= 2
    assert totals["untrimmed_cost"] == pytest.approx(compute_bill(untrimmed_requests), rel=0.04)


async def test_the_untrimmed_prompt_is_uncached_if_only_the_system_prompt_has_a_breakpoint(start_proxy, provider):
    provider.cache = lambda _request: 50
    proxy = await start_proxy(price=PRICE, budget=3000)
    for messages in list_request_histories(make_session(12)):
        body = MESSAGES.build_request(messages)
        del body["messages"][-1]["content"][-1]["cache_control"]
        await proxy.post({"model": "m", **body}, "/v1/messages")
    totals = await proxy.wait_for_totals(13)
    assert totals["trims"] > 0
    assert [miss["cause"] for miss in totals["misses"]] == ["unmarked"]
    assert totals["untrimmed_cached_tokens"] < 1.1 * totals["cached_tokens"]


@for_each_api_format
async def test_savings_are_zero_before_the_first_trim_and_negative_at_it(start_proxy, api_format):
    proxy = await start_proxy(price=PRICE, budget=8000)
    for messages in list_request_histories(make_session(30))[15:]:
        if (await proxy.send_history(api_format, messages, tools=TOOLS)).action == "trim":
            break
    *untrimmed_records, trim_record = await proxy.fetch_records()
    assert {record.saved for record in untrimmed_records} == {0}
    assert (await proxy.wait_for_totals(1))["saved"] == pytest.approx(trim_record.saved)
    assert trim_record.saved < 0
    loss = f"${-trim_record.saved:.4f} more than the agent alone (modelled)"
    assert f"Loss       {loss}" in proxy.run_cli("status").stdout
    assert f"| {loss} |" in proxy.run_cli("status", "--line").stdout


async def test_savings_are_net_of_the_auxiliary_models(start_proxy, start_provider):
    summariser = await start_provider()
    models = {"m": {"price": PRICE}, "small": {"price": {"input": 1, "output": 1}, "window": 8000}}
    proxy = await start_proxy(window=8000, summariser=[f"{summariser.url}#small"], models=models)
    await proxy.replay_session(make_session(20))
    await wait_until(lambda: json.loads(proxy.run_cli("status", "--json").stdout)["helper_calls"])
    records, totals = await proxy.fetch_records(), await proxy.wait_for_totals(21)
    billed_requests = summariser.calls[: totals["helper_calls"]]
    expected_cost = sum(request.prompt_tokens + OUTPUT_TOKENS for request in billed_requests) / 1e6
    assert totals["helper_cost"] == pytest.approx(expected_cost)
    assert totals["saved"] == pytest.approx(sum(record.saved for record in records) - totals["helper_cost"])
    assert "for auxiliary models" in proxy.run_cli("status", "--line").stdout


async def test_an_unknown_price_is_null_and_never_zero(start_proxy, provider):
    proxy = await start_proxy()
    await proxy.send_chat(GREETING)
    totals = await proxy.wait_for_totals(1)
    assert (totals["cost"], totals["saved"], totals["calls_without_price"]) == (None, None, 1)
    assert "Cost       unknown" in proxy.run_cli("status").stdout
    assert "dollars_total{" not in await proxy.fetch_metrics()
    await proxy.send_chat(GREETING, model="gpt-5")
    provider.model = lambda _request: make_error_response(500, "Failed.")
    await proxy.send_chat(GREETING, model="gpt-5")
    expected_cost = (provider.calls[1].prompt_tokens * 1.25 + OUTPUT_TOKENS * 10) / 1e6
    assert (await proxy.wait_for_totals(3))["cost"] == pytest.approx(expected_cost)
    assert "and 1 call at an unknown price" in proxy.run_cli("status").stdout


async def test_the_price_list_overrides_the_catalogue_but_not_the_settings(start_proxy, provider, start_provider):
    models = ("m", "gpt-5", "own")
    server = await start_provider()
    pricing = {"prompt": "0.000002", "completion": "0.00001"}
    server.routes["/prices"] = {"data": [{"id": model, "pricing": pricing} for model in models]}
    proxy = await start_proxy(price_list=f"{server.url}/prices", models={"own": {"price": {"input": 0, "output": 0}}})
    for model in models:
        await proxy.send_chat([make_user_message(model)], model=model, headers={"Authorization": "Bearer made-up"})
    listed_costs = [(request.prompt_tokens * 2 + OUTPUT_TOKENS * 10) / 1e6 for request in provider.calls[:2]]
    assert [record.cost for record in await proxy.fetch_records()] == pytest.approx([*listed_costs, 0])
    (request,) = server.other_requests
    assert (request.path, request.headers.get("Authorization")) == ("/prices", None)


async def test_the_catalogue_is_used_if_the_price_list_fails(start_proxy, provider, caplog):
    proxy = await start_proxy(price_list=f"{provider.url}/prices?key=hunter2")
    await proxy.send_chat(GREETING, model="gpt-5")
    assert (await proxy.fetch_records())[0].cost > 0
    assert "status 404" in caplog.text
    assert "hunter2" not in caplog.text


async def test_a_cost_that_the_provider_states_takes_precedence(start_proxy, provider):
    provider.queued_handlers = [make_usage_handler({"prompt_tokens": 90, "completion_tokens": 5, "cost": 2})]
    proxy = await start_proxy()
    await proxy.send_chat(GREETING, model="gpt-5")
    assert [(record.cost, record.saved) for record in await proxy.fetch_records()] == [(2, 0)]


async def test_only_a_long_ttl_is_billed_at_the_long_write_rate(start_proxy, provider):
    usage = {"prompt_tokens": 1000, "prompt_tokens_details": {"cache_write_tokens": 1000}}
    provider.queued_handlers = [make_usage_handler(usage)] * 2
    proxy = await start_proxy(price=PRICE | {"cache_write_long": 10})
    await proxy.send_chat(GREETING, prompt_cache_options={"ttl": "12h"})
    await proxy.send_chat(GREETING, prompt_cache_retention="24h")
    assert [record.cost for record in await proxy.fetch_records()] == pytest.approx([0.01, 0.005])


async def test_an_advisor_and_web_searches_are_billed(start_proxy, provider):
    tokens = {"input_tokens": 1000, "output_tokens": 100}
    iterations = [tokens | {"type": "message"}, tokens | {"type": "advisor_message", "model": "claude-opus-5-6"}]
    usage = tokens | {"iterations": iterations, "server_tool_use": {"web_search_requests": 3}}
    body = {"type": "message", "content": [], "stop_reason": "end_turn", "usage": usage}
    provider.queued_handlers = [make_json_handler(body)]
    proxy = await start_proxy()
    await proxy.send_history(MESSAGES, GREETING, model="claude-sonnet-5-6")
    (record,) = await proxy.fetch_records()
    assert record.cost == pytest.approx((2000 + 1000) / 1e6 + (4000 + 2000) / 1e6 + 3 * 0.01)
    assert (record.prompt_tokens, record.output_tokens, record.saved, record.is_cost_estimated) == (2000, 200, 0, False)
