"""The spending cap and the model restriction on calls that use the server's API key."""

import asyncio
import contextlib
import gzip
import json
import random
import time

import anthropic
import openai
import pytest
from aiohttp import web

from tests.support.api_formats import CHAT, MESSAGES, MOCK_API_FORMATS, RESPONSES, encode_event
from tests.support.breakpoint_cache import MockBreakpointCache
from tests.support.histories import (
    TOOLS,
    generate_prose,
    list_request_histories,
    make_call_message,
    make_read_rounds,
    make_session,
    make_system_message,
    make_user_message,
)
from tests.support.provider import count_text_tokens, start_stream
from tests.support.proxy import CHAT_PATH, serve_in_process, wait_until
from tests.support.recall import make_recall_message, make_scripted_model
from tests.support.summaries import AUTO, SummaryModel, make_working_session
from trimtab.store.erasure import delete_project, prune_conversations
from trimtab.store.spending import load_spending_by_owner

GREETING = [make_user_message("Hello.")]
OUTPUT_PRICE = {"input": 0, "output": 1e6}  # a dollar for each output token, of which the mock reports 7
INPUT_PRICE = {"input": 1e6, "output": 0}
CALL_COST = 7

for_each_api_format = pytest.mark.parametrize("api_format", MOCK_API_FORMATS, ids=lambda api_format: api_format.name)


@pytest.fixture(autouse=True)
def _configure_metering(monkeypatch):
    monkeypatch.setenv("TRIMTAB_KEY_DEFAULT", "sk-team")
    monkeypatch.setattr("trimtab.runtime.metering.ASSUMED_TOKENS_PER_SECOND", 0)


@pytest.fixture
def start_team_proxy(start_proxy):
    async def start_team_proxy(price=OUTPUT_PRICE, **settings):
        """Return a proxy in which only the model `m` has a price, and the headers with a key of Ann's."""
        proxy = await start_proxy(**{"lend": ["default"], "models": {"m": {"price": price}}} | settings)
        return proxy, proxy.create_key("--owner", "ann", "--project", "shop")

    return start_team_proxy


def load_spending(proxy):
    with proxy.open_store() as database:
        return database.query(load_spending_by_owner).get("ann", 0)


async def wait_for_spending(proxy, expected_dollars):
    await wait_until(lambda: load_spending(proxy) >= expected_dollars - 1e-6)
    assert load_spending(proxy) == pytest.approx(expected_dollars)


async def send_greetings(proxy, headers, count, **fields):
    return [(await proxy.send_chat(GREETING, headers=headers, **fields)).status for _ in range(count)]


# The cap


@for_each_api_format
@pytest.mark.parametrize("stream", [False, True])
async def test_calls_are_refused_once_the_cap_is_reached(start_team_proxy, provider, api_format, stream):
    proxy, headers = await start_team_proxy(spending_cap=10)
    responses = [await proxy.send_history(api_format, GREETING, headers, stream=stream) for _ in range(3)]
    assert [response.status for response in responses] == [200, 200, 402]
    assert "`ann` has reached the monthly spending cap of $10.00" in responses[-1].error_message
    assert len(provider.calls) == 2
    await wait_for_spending(proxy, 2 * CALL_COST)


async def test_the_cap_is_per_owner_and_only_for_the_servers_key(start_team_proxy):
    proxy, headers = await start_team_proxy(spending_cap=0, owners={"bob": {"spending_cap": 5}})
    assert await send_greetings(proxy, headers, 1) == [402]
    assert await send_greetings(proxy, proxy.create_key("--owner", "bob"), 2) == [200, 402]
    assert await send_greetings(proxy, {"Authorization": "Bearer sk-mine"}, 1) == [200]
    assert (await proxy.send_history(MESSAGES, GREETING, headers, "/v1/messages/count_tokens")).status == 200


async def test_the_sdks_show_the_error_and_do_not_retry(start_team_proxy, caplog):
    proxy, headers = await start_team_proxy(spending_cap=0)
    key = headers["Authorization"].removeprefix("Bearer ")
    async with openai.AsyncOpenAI(base_url=f"{proxy.url}/v1", api_key=key) as client:
        with pytest.raises(openai.APIStatusError, match="spending cap") as chat_error:
            await client.chat.completions.create(model="m", messages=GREETING)
        with pytest.raises(openai.APIStatusError, match="spending cap"):
            await client.responses.create(model="m", input="Hello.", stream=True)
    async with anthropic.AsyncAnthropic(base_url=proxy.url, api_key=key) as client:
        with pytest.raises(anthropic.APIStatusError, match="spending cap") as messages_error:
            await client.messages.create(model="m", messages=GREETING, max_tokens=100)
    assert chat_error.value.code == "trimtab_spending_cap"
    assert messages_error.value.body["error"]["type"] == "billing_error"
    assert caplog.text.count("402 The owner `ann`") == 3


async def test_spending_survives_deletions_and_a_restart_until_the_month_ends(start_team_proxy, monkeypatch):
    proxy, headers = await start_team_proxy(spending_cap=5)
    assert await send_greetings(proxy, headers, 1) == [200]
    await proxy.fetch_metrics()
    with proxy.open_store() as database:
        assert prune_conversations(database, -1) == 1
        delete_project(database, "ann/shop")
    proxy, headers = await start_team_proxy(spending_cap=5)
    assert await send_greetings(proxy, headers, 1) == [402]
    monkeypatch.setattr("trimtab.runtime.spending.get_current_month", lambda: "2999-01")
    assert await send_greetings(proxy, headers, 2) == [200, 402]


async def test_a_raised_cap_applies_without_a_restart(provider, http, tmp_path, settings_source):
    settings_source.path.write_text("spending_cap = 0\nprice = { input = 0, output = 1e6 }\n")
    settings = {"upstream": provider.url, "lend": ["default"]}
    async with serve_in_process(tmp_path / "data", http, settings_source, **settings) as proxy:
        headers = proxy.create_key("--owner", "ann")
        assert await send_greetings(proxy, headers, 1) == [402]
        settings_source.path.write_text(f"{settings_source.path.read_text()}[owners.ann]\nspending_cap = 5\n")
        assert await send_greetings(proxy, headers, 2) == [200, 402]


async def test_the_metrics_and_the_description_follow_the_config_file(provider, http, tmp_path, settings_source):
    settings_source.path.write_text("spending_cap = 50\nprice = { input = 0, output = 1e6 }\n")
    settings = {"upstream": provider.url, "lend": ["default"]}
    async with serve_in_process(tmp_path / "data", http, settings_source, **settings) as proxy:
        headers = proxy.create_key("--owner", "ann")
        assert await send_greetings(proxy, headers, 1) == [200]
        settings_source.path.write_text("spending_cap = 300\n")
        metrics_text = await (await http.get(f"{proxy.url}/metrics", headers=headers)).text()
        assert 'trimtab_spending_cap_dollars{owner="ann"} 300' in metrics_text
        settings_source.path.write_text('mode = "shadow"\n')
        description = await (await http.get(f"{proxy.url}/.well-known/trimtab", headers=headers)).json()
        assert description["mode"] == "shadow"


async def test_a_call_waits_for_the_reservation_of_one_in_flight(start_team_proxy, provider, monkeypatch):
    may_respond = asyncio.Event()

    async def respond_later(http_request):
        await may_respond.wait()
        return await provider.complete(http_request, provider.calls[0])

    proxy, headers = await start_team_proxy(spending_cap=50)
    provider.queued_handlers = [respond_later]
    first_call = asyncio.create_task(proxy.send_chat(GREETING, headers=headers, max_tokens=60))
    await wait_until(lambda: provider.calls)
    with monkeypatch.context() as patch:
        patch.setattr("trimtab.runtime.spending.MAX_WAIT_SECONDS", 0)
        response = await proxy.send_chat(GREETING, headers=headers)
    assert response.status == 429
    assert "`ann` has in flight" in response.error_message
    second_call = asyncio.create_task(proxy.send_chat(GREETING, headers=headers))
    may_respond.set()
    assert [(await call).status for call in (first_call, second_call)] == [200, 200]


@pytest.fixture
async def replicas(provider, http, tmp_path):
    settings = {"upstream": provider.url, "lend": ["default"], "price": OUTPUT_PRICE, "spending_cap": 30}
    async with contextlib.AsyncExitStack() as stack:
        yield [await stack.enter_async_context(serve_in_process(tmp_path / name, http, **settings)) for name in "ab"]


@pytest.mark.postgres
@pytest.mark.parametrize("seed", range(2))
async def test_concurrent_calls_on_two_replicas_exceed_the_cap_by_less_than_one_call(replicas, provider, seed):
    headers, generator = replicas[0].create_key("--owner", "ann"), random.Random(seed)
    responses = await asyncio.gather(
        *(
            generator.choice(replicas).send_chat(GREETING, headers=headers, max_tokens=generator.choice([7, 7, 20]))
            for _ in range(30)
        )
    )
    assert sorted(response.status for response in responses) == [200] * 5 + [402] * 25
    assert len(provider.calls) == 5
    await wait_for_spending(replicas[1], 5 * CALL_COST)


@pytest.mark.postgres
async def test_a_replica_enforces_the_cap_by_itself_while_the_store_is_down(replicas, postgres_server, http):
    first, second = replicas
    headers = first.create_key("--owner", "ann")
    assert await send_greetings(first, headers, 2) == [200, 200]
    assert (await http.get(f"{second.url}/v1/models", headers=headers)).status == 404  # it caches the key
    postgres_server.stop()
    try:
        assert await send_greetings(first, headers, 4) == [200, 200, 200, 402]
        assert await send_greetings(second, headers, 1) == [503]
    finally:
        postgres_server.start()
    await wait_for_spending(second, 5 * CALL_COST)


# What is counted


async def test_internal_tool_rounds_and_auxiliary_requests_are_counted(start_team_proxy, provider):
    proxy, headers = await start_team_proxy(window=8000)
    provider.model = make_scripted_model(make_recall_message(query="report"))
    await proxy.send_chat(make_session(30), headers=headers, tools=TOOLS)
    await proxy.send_chat(GREETING, headers=headers | {"x-claude-code-request-class": "auxiliary"})
    assert len(provider.calls) == 3
    await wait_for_spending(proxy, 3 * CALL_COST)


async def test_summaries_are_counted(start_team_proxy, provider):
    model = SummaryModel(provider)
    proxy, headers = await start_team_proxy({"input": 1, "output": 1}, **AUTO)
    histories = list_request_histories(make_working_session())
    while not model.requests:
        await proxy.send_chat(histories.pop(0), headers=headers, tools=TOOLS)
    await wait_until(lambda: all(request.prompt_tokens for request in provider.calls))
    await wait_for_spending(proxy, sum(request.prompt_tokens + 7 for request in provider.calls) / 1e6)


async def test_cache_refreshes_are_counted(start_team_proxy, provider, monkeypatch):
    class SkippingClock:
        timestamp = 0

        def get_time(self):
            return max(self.timestamp, time.time())

        async def sleep_until(self, timestamp):
            self.timestamp = timestamp

    def is_refresh_charged():
        totals = json.loads(proxy.run_cli("status", "--json").stdout)
        return totals["calls"] and totals["refresh_cost"] and load_spending(proxy) == pytest.approx(totals["cost"])

    monkeypatch.setattr("trimtab.runtime.refresh_service.Clock", SkippingClock)
    provider.cache = MockBreakpointCache(time.time)
    provider.model = lambda _request: make_call_message(("call_1", "shell", {"command": "make test"}))
    proxy, headers = await start_team_proxy({"input": 3, "output": 15, "cache_read": 0.3, "cache_write": 3.75})
    history = [make_system_message(generate_prose(2500)), *GREETING, *make_read_rounds(1)]
    await proxy.send_history(MESSAGES, history, headers, tools=MESSAGES.convert_tools(TOOLS))
    await wait_until(is_refresh_charged)


async def test_a_rejected_request_costs_nothing(start_team_proxy, provider):
    proxy, headers = await start_team_proxy(spending_cap=5)
    provider.queue_error(500, "Failed.")
    assert await send_greetings(proxy, headers, 3) == [500, 200, 402]


def queue_stream(provider, api_format, text, wait_before_end):
    """Queue a stream of `text` that awaits `wait_before_end` before its final usage of 1,000 output tokens."""

    async def stream_response(http_request):
        body = provider.last_request.body
        _, events = api_format.build_response(body, {"role": "assistant", "content": text}, "stop", 50, 1000, None)
        if api_format is RESPONSES:  # unlike a provider, its mock sends whole items only
            events.insert(2, encode_event({"type": "response.output_text.delta", "delta": text}, is_named=True))
        usage_index = max(index for index, event in enumerate(events) if b"1000" in event)
        response = await start_stream(http_request)
        await response.write(b"".join(events[:usage_index]))
        await wait_before_end()
        await response.write(b"".join(events[usage_index:]))
        return response

    provider.queued_handlers.append(stream_response)


async def abandon_stream(proxy, api_format, headers):
    body = {"model": "m", **api_format.build_request(GREETING), "stream": True}
    async with proxy.http.post(proxy.url + api_format.paths[0], json=body, headers=headers) as response:
        await response.content.readany()
        response.close()


@for_each_api_format
async def test_a_stream_that_is_abandoned_just_before_its_usage_is_charged_exactly(
    start_team_proxy, provider, api_format, monkeypatch, caplog
):
    monkeypatch.setattr("trimtab.runtime.metering.USAGE_WAIT_SECONDS", 60)
    caplog.set_level("INFO", "trimtab")
    proxy, headers = await start_team_proxy()
    queue_stream(provider, api_format, "Done.", lambda: wait_until(lambda: "in Trimtab)" in caplog.text))
    await abandon_stream(proxy, api_format, headers)
    await wait_for_spending(proxy, 1000)


@for_each_api_format
async def test_an_abandoned_stream_is_charged_an_estimate(start_team_proxy, provider, api_format):
    text = generate_prose(200)
    proxy, headers = await start_team_proxy()
    queue_stream(provider, api_format, text, asyncio.Event().wait)
    await abandon_stream(proxy, api_format, headers)
    assert await wait_until(lambda: load_spending(proxy)) == pytest.approx(count_text_tokens(text), rel=0.5)


async def test_a_request_that_is_abandoned_before_its_response_is_charged_for_its_duration(
    start_team_proxy, provider, monkeypatch
):
    monkeypatch.setattr("trimtab.runtime.metering.ASSUMED_TOKENS_PER_SECOND", 1e12)
    proxy, headers = await start_team_proxy()
    provider.queued_handlers = [lambda _request: asyncio.Event().wait()]
    call = asyncio.create_task(proxy.send_chat(GREETING, headers=headers, max_tokens=300))
    await wait_until(lambda: provider.calls)
    call.cancel()
    await wait_for_spending(proxy, 300)


async def test_a_stream_with_no_usage_is_charged_an_estimate(start_team_proxy, provider):
    proxy, headers = await start_team_proxy(INPUT_PRICE)
    history = [make_user_message(generate_prose(2000))]
    response = await proxy.send_chat(history, headers=headers | {"x-trimtab-mode": "shadow"}, stream=True)
    assert b"prompt_tokens" not in response.raw
    expected_dollars = provider.last_request.prompt_tokens
    assert await wait_until(lambda: load_spending(proxy)) == pytest.approx(expected_dollars, rel=0.5)


async def test_embeddings_are_counted_and_limited(start_team_proxy, provider):
    async def create_embeddings(_request):
        return web.json_response({"data": [], "usage": {"prompt_tokens": 8, "total_tokens": 8}})

    provider.routes["/v1/embeddings"] = create_embeddings
    proxy, headers = await start_team_proxy(INPUT_PRICE, spending_cap=5, allowed_models=["m"])
    headers |= {"Content-Encoding": "gzip"}
    bodies = [b'{"model": "other"}', b'{"model": "other", "model": "m"}', *[b'{"model": "m", "input": "a"}'] * 2]
    responses = [await proxy.post(gzip.compress(body), "/v1/embeddings", headers) for body in bodies]
    assert [response.status for response in responses] == [400, 400, 200, 402]
    assert responses[2].json["data"] == []
    await wait_for_spending(proxy, 8)


async def test_a_call_is_charged_at_the_most_expensive_model_that_it_names(start_team_proxy):
    models = {"m": {"price": OUTPUT_PRICE}, "free": {"price": {"input": 0, "output": 0}}}
    proxy, headers = await start_team_proxy(models=models)
    await proxy.send_chat(GREETING, "/v1/deployments/m/chat/completions", headers, model="free")
    await wait_for_spending(proxy, CALL_COST)


# Which models may be named

OTHER_MODEL_REQUESTS = {
    "body": (CHAT_PATH, {"model": "other"}),
    "missing": (CHAT_PATH, {}),
    "capitalized": (CHAT_PATH, {"Model": "other"}),
    "list": (CHAT_PATH, {"model": "m,other"}),
    "query": (f"{CHAT_PATH}?model=other", {"model": "m"}),
    "deployment": ("/v1/deployments/other/chat/completions", {"model": "m"}),
    "bedrock": ("/model/anthropic.claude-other/invoke", {"model": "m"}),
    "vertex": ("/v1/projects/p/locations/l/publishers/anthropic/models/other:rawPredict", {}),
    "routing": (CHAT_PATH, {"model": "m", "models": ["other"]}),
    "fallback": (CHAT_PATH, {"model": "m", "fallbacks": [{"model": "other"}]}),
    "fallback map": (CHAT_PATH, {"model": "m", "context_window_fallbacks": [{"m": ["other"]}]}),
    "advisor": ("/v1/messages", {"model": "m", "tools": [{"type": "advisor_20260301", "model": "other"}]}),
    "compaction": ("/v1/responses/compact", {"model": "other"}),
    "embeddings": ("/v1/embeddings", {"model": "other"}),
}


@pytest.mark.parametrize(
    ("limits", "expected_text"),
    [({"allowed_models": ["m*"]}, "may not use"), ({"spending_cap": 100}, "knows no price")],
    ids=["restriction", "cap"],
)
async def test_no_field_or_path_can_name_a_forbidden_or_unpriced_model(
    start_team_proxy, provider, limits, expected_text
):
    proxy, headers = await start_team_proxy(**limits)
    for name, (path, fields) in OTHER_MODEL_REQUESTS.items():
        response = await proxy.post({"messages": GREETING, **fields}, path, headers | {"x-trimtab-mode": "shadow"})
        assert (response.status, expected_text in response.error_message) == (400, True), name
    for path in ("/v1/completions", "/model/other/converse", "/v1/batches", "/v1beta/models/other:generateContent"):
        assert (await proxy.post({"model": "m"}, path, headers)).status == 403, path
    assert provider.calls + provider.other_requests == []
    assert await send_greetings(proxy, headers, 1) == [200]


async def test_a_cap_accepts_a_listed_price_but_not_an_estimated_one_or_a_background_response(start_team_proxy):
    proxy, headers = await start_team_proxy(spending_cap=100)
    assert await send_greetings(proxy, headers, 1, model="claude-haiku-4-5") == [200]
    assert await send_greetings(proxy, headers, 1, model="claude-haiku-99") == [400]
    response = await proxy.send_history(RESPONSES, GREETING, headers, background=True)
    assert "`background` is not allowed" in response.error_message


async def test_an_owner_can_have_other_models(start_team_proxy):
    proxy, headers = await start_team_proxy(allowed_models=["m"], owners={"bob": {"allowed_models": ["large-*"]}})
    response = await proxy.send_history(CHAT, GREETING, headers, model="large-1")
    assert json.loads(response.raw)["error"]["code"] == "trimtab_model_not_allowed"
    assert await send_greetings(proxy, proxy.create_key("--owner", "bob"), 1, model="large-1") == [200]
