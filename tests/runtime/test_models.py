"""`WindowDiscovery` and `ModelRegistry`."""

import asyncio
from types import SimpleNamespace

import pytest
from aiohttp import web

from tests.support.histories import (
    generate_prose,
    make_other_session,
    make_session,
    make_system_message,
    make_user_message,
)
from tests.support.ollama import MockOllama
from trimtab.runtime.models import WindowDiscovery
from trimtab.tokens.calibration import Calibration
from trimtab.tokens.profile import Window
from trimtab.upstreams import parse_upstream

WINDOW = 4000
OVERFLOWING_SESSION = make_session(15)

# The routes with which each server lists `WINDOW` for the model "m".
ROUTES_BY_SERVER = {
    "vllm": {"/v1/models": {"data": [{"id": "other", "max_model_len": 99_999}, {"id": "m", "max_model_len": WINDOW}]}},
    "llama.cpp": {"/v1/models": {"data": [{"id": "file.gguf", "meta": {"n_ctx": WINDOW, "n_ctx_train": 99_999}}]}},
    "older llama.cpp": {"/props": {"default_generation_settings": {"n_ctx": WINDOW}}},
    "openrouter": {
        "/v1/models": {"data": [{"id": "m", "context_length": 99_999, "top_provider": {"context_length": WINDOW}}]}
    },
    "mistral": {"/v1/models": {"data": [{"id": "x"}, {"id": "m-2", "aliases": ["m"], "max_context_length": WINDOW}]}},
    "lm studio": {
        "/v1/models": {"data": [{"id": "m"}]},
        "/api/v1/models": {
            "models": [
                {"key": "m", "max_context_length": 99_999, "loaded_instances": [{"config": {"context_length": WINDOW}}]}
            ]
        },
    },
    "ollama": {"/api/ps": {"models": [{"name": "m:latest", "context_length": WINDOW}]}},
}


@pytest.mark.parametrize("server", ROUTES_BY_SERVER)
async def test_window_is_fetched_from_the_server_with_the_callers_credentials(start_runtime, provider, server):
    provider.window = WINDOW
    provider.routes = ROUTES_BY_SERVER[server]
    proxy = start_runtime()
    assert (await proxy.send_chat(OVERFLOWING_SESSION, headers={"Authorization": "Bearer mine"})).action == "trim"
    assert provider.overflow_count == 0
    assert {request.headers["Authorization"] for request in provider.other_requests} == {"Bearer mine"}
    latest_call = (await proxy.wait_for_totals(1))["recent"][0]
    assert (latest_call["window_tokens"], latest_call["window_source"]) == (WINDOW, "server")


async def test_ollama_loads_the_model_before_the_first_call(start_proxy, provider):
    async def load_model(_request):
        provider.routes |= ROUTES_BY_SERVER["ollama"]
        return web.json_response({"done_reason": "load"})

    provider.routes = {"/api/ps": {"models": []}, "/api/generate": load_model}
    await (await start_proxy()).send_chat(OVERFLOWING_SESSION)
    assert provider.last_request.prompt_tokens < WINDOW
    assert [request.body for request in provider.other_requests if request.method == "POST"] == [{"model": "m"}]


async def test_catalogue_supplies_the_window_of_a_hosted_model(start_runtime, provider):
    provider.window = 8192
    assert (await start_runtime().send_chat(make_session(30), model="gpt-4")).action == "trim"
    assert provider.overflow_count == 0


async def test_estimated_window_forces_no_trim(start_runtime, monkeypatch):
    monkeypatch.setattr("trimtab.runtime.models.get_catalogue_window", lambda *_arguments: Window(WINDOW, "estimate"))
    proxy = start_runtime()
    assert (await proxy.send_chat(OVERFLOWING_SESSION)).action == "pass"
    assert (await proxy.fetch_records())[-1].window_source == "estimate"


@pytest.mark.parametrize("make_message", [make_system_message, make_user_message], ids=["rejected", "clipped"])
async def test_raised_server_window_applies_to_the_next_call(start_runtime, provider, make_message):
    proxy = start_runtime()
    history = [make_message(generate_prose(5000)), make_user_message("Hello")]
    provider.list_window(WINDOW)
    await proxy.send_chat(history)
    provider.list_window(32_000)
    assert (await proxy.send_chat(history)).status == 200
    assert provider.last_request.messages == history


@pytest.mark.parametrize(
    ("host", "expected_window"),
    [
        ("localhost", 4096),
        ("192.168.1.5", 4096),
        ("ollama", 4096),
        ("host.docker.internal", 4096),
        ("gateway.example", 32_768),
    ],
)
async def test_first_call_after_a_local_restart_gets_the_new_window(monkeypatch, host, expected_window):
    clock = SimpleNamespace(now=100, monotonic=lambda: clock.now)
    monkeypatch.setattr("trimtab.runtime.models.time", clock)
    discovery = WindowDiscovery()
    server = MockOllama(default_window=32_768)
    upstream = parse_upstream("test", f"http://{host}:11434")
    assert await discovery.get_window(upstream, "m", server.fetch_json) == (32_768, "server")
    request_count = server.request_count
    await discovery.get_window(upstream, "m", server.fetch_json)
    assert server.request_count == request_count

    server.default_window, server.loaded_window = 4096, None
    clock.now += 3
    assert await discovery.get_window(upstream, "m", server.fetch_json) == (expected_window, "server")
    server.default_window = 8192
    discovery.invalidate_window(upstream, "m")
    assert await discovery.get_window(upstream, "m", server.fetch_json) == (8192, "server")


def delay_responses(provider, call_count):
    """Respond to none of the next `call_count` calls until all of them have arrived."""
    complete = provider.complete
    barrier = asyncio.Barrier(call_count)

    async def complete_after_barrier(http_request, request):
        if len(provider.calls) <= call_count:
            await barrier.wait()
        return await complete(http_request, request)

    provider.complete = complete_after_barrier


@pytest.mark.parametrize("is_streaming", [False, True])
async def test_concurrent_calls_each_extend_the_latest_calibration(start_runtime, provider, monkeypatch, is_streaming):
    inputs, outputs = [], []
    with_observation = Calibration.with_observation

    def record_update(calibration, *arguments):
        inputs.append(calibration)
        outputs.append(with_observation(calibration, *arguments))
        return outputs[-1]

    monkeypatch.setattr(Calibration, "with_observation", record_update)
    proxy = start_runtime(window=WINDOW)
    sessions = [make_other_session(round_count, f"Task {round_count}.") for round_count in (1, 2, 3, 12)]
    delay_responses(provider, len(sessions))
    await asyncio.gather(*(proxy.send_chat(session, stream=is_streaming) for session in sessions))
    await proxy.send_chat(make_session(1))
    assert len(outputs) == len(sessions) + 1
    assert inputs[1:] == outputs[:-1]


async def test_concurrent_call_does_not_overwrite_a_learned_window(start_runtime, provider):
    """The slow call loads its profile before the other call learns the window, and finishes after it."""
    slow_call_has_arrived, window_is_learned = asyncio.Event(), asyncio.Event()

    async def respond_slowly(http_request):
        request = provider.last_request
        slow_call_has_arrived.set()
        await window_is_learned.wait()
        return await provider.complete(http_request, request)

    provider.window = WINDOW
    provider.queued_handlers = [respond_slowly]
    proxy = start_runtime()
    slow_call = asyncio.create_task(proxy.send_chat([make_user_message("Hello")]))
    await slow_call_has_arrived.wait()
    await proxy.send_chat(OVERFLOWING_SESSION)
    window_is_learned.set()
    assert (await slow_call).status == 200

    assert (await proxy.send_chat(make_other_session(15))).action == "trim"
    assert provider.overflow_count == 1


async def test_closing_cancels_a_listing_request_that_no_call_waits_for():
    has_started, has_ended = asyncio.Event(), asyncio.Event()

    async def fetch_forever(_path, _body):
        has_started.set()
        try:
            await asyncio.Future()
        finally:
            has_ended.set()

    discovery = WindowDiscovery()
    call = asyncio.create_task(discovery.get_window(parse_upstream("a", "http://upstream.invalid"), "m", fetch_forever))
    await has_started.wait()
    call.cancel()
    await discovery.aclose()
    assert has_ended.is_set()
