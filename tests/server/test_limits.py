"""Limits on call rates, concurrency, connections and memory."""

import asyncio
import contextlib
import gc
from functools import partial

import aiohttp
import pytest
from yarl import URL

from tests.support.histories import make_assistant_message, make_user_message
from tests.support.provider import start_stream
from tests.support.proxy import wait_until
from tests.support.recall import FACT, WINDOW, make_session_with_fact
from trimtab.engine.state import RequestState
from trimtab.prompts.prompt import Call
from trimtab.server import limits

GREETING = [make_user_message("Hello.")]


async def test_the_rate_limit_applies_to_each_named_owner_separately(start_proxy):
    proxy = await start_proxy(rate_limit=3)
    ann_headers, bob_headers = (proxy.create_key("--owner", name) for name in ("ann", "bob"))
    responses = [await proxy.send_chat(GREETING, headers=ann_headers) for _ in range(4)]
    assert [response.status for response in responses] == [200, 200, 200, 429]
    assert "3 calls a minute" in responses[-1].error_message
    assert 0 < int(responses[-1].headers["Retry-After"]) <= 20
    assert (await proxy.send_chat(GREETING, headers=bob_headers)).status == 200
    assert [(await proxy.send_chat(GREETING)).status for _ in range(4)] == [200] * 4


@pytest.mark.parametrize(("resource", "limit"), [("calls", 2), ("bytes of requests", 3000)])
async def test_an_owner_gets_half_of_an_in_flight_limit_and_finished_calls_release_it(
    start_proxy, provider, monkeypatch, resource, limit
):
    release = asyncio.Event()

    async def complete_after_release(request):
        await release.wait()
        return await provider.complete(request, provider.last_request)

    monkeypatch.setitem(limits.MAX_IN_FLIGHT, resource, limit)
    proxy = await start_proxy()
    provider.queued_handlers = [complete_after_release] * 2
    send_call = partial(proxy.send_chat, [make_user_message("x" * 1000)])
    ann_headers, bob_headers = (proxy.create_key("--owner", name) for name in ("ann", "bob"))

    ann_call = asyncio.create_task(send_call(headers=ann_headers))
    await wait_until(lambda: len(provider.calls) == 1)
    response = await send_call(headers=ann_headers)
    assert response.status == 429
    assert "from the owner `ann`" in response.error_message

    bob_call = asyncio.create_task(send_call(headers=bob_headers))
    await wait_until(lambda: len(provider.calls) == 2)
    response = await send_call()
    assert response.status == 429
    assert f"{limit:,} {resource} at once." in response.error_message

    release.set()
    assert [response.status for response in await asyncio.gather(ann_call, bob_call)] == [200, 200]
    assert (await send_call(headers=ann_headers)).status == 200


async def test_idle_connections_count_toward_the_limit_and_time_out(start_proxy, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CONNECTIONS", 2)
    proxy = await start_proxy()
    url = URL(proxy.url)
    async with contextlib.AsyncExitStack() as stack:

        async def connect_and_send(data):
            reader, writer = await asyncio.open_connection(url.host, url.port)
            stack.callback(writer.close)
            writer.write(data)
            return reader

        for _ in range(2):
            await connect_and_send(b"")
        assert (await proxy.send_chat(GREETING)).status == 429

        monkeypatch.setattr(limits, "MAX_CONNECTIONS", 10)
        monkeypatch.setattr(limits, "REQUEST_TIMEOUT_SECONDS", 0.3)
        head = b"POST /v1/chat/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n"
        partial_head_reader = await connect_and_send(head)
        partial_body_reader = await connect_and_send(head + b"\r\n{")
        assert await partial_head_reader.read() == b""
        assert b" 408 " in await partial_body_reader.readline()


async def test_an_infinite_response_is_aborted_at_the_size_limit(start_proxy, provider, monkeypatch):
    async def send_infinite_body(byte, request):
        response = await start_stream(request, "application/json")
        with contextlib.suppress(ConnectionError):
            while True:
                await response.write(byte * 10_000)
                await asyncio.sleep(0)
        return response

    monkeypatch.setattr("trimtab.runtime.exchange.MAX_RESPONSE_BYTES", 1 << 20)
    proxy = await start_proxy()
    provider.queued_handlers = [partial(send_infinite_body, b"x"), partial(send_infinite_body, b" ")]
    response = await proxy.send_chat(GREETING)
    assert response.status == 502
    assert "limit of 1 MB" in response.error_message
    with pytest.raises(aiohttp.ClientPayloadError):  # whitespace is forwarded, so the status is already 200
        await proxy.send_chat(GREETING)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_finished_call_is_freed_without_the_garbage_collector(start_proxy, provider, call_recall_tool, stream):
    def count_new_call_objects():
        """While collection is disabled, every new object stays in the youngest generation."""
        return sum(type(instance) in (Call, RequestState) for instance in gc.get_objects(generation=0))

    proxy = await start_proxy(window=WINDOW)
    history = make_session_with_fact()
    question = [make_assistant_message("Done."), make_user_message("What opens the quarantine bay?")]
    gc.disable()
    try:
        gc.collect(generation=0)
        initial_count = count_new_call_objects()
        await proxy.send_chat(GREETING, stream=stream)
        assert FACT in await call_recall_tool(proxy, history, query="quarantine")
        await proxy.send_chat([*history, *question], stream=stream)
        assert FACT in provider.last_request.messages[-1]["content"]
        await wait_until(lambda: count_new_call_objects() <= initial_count, timeout_seconds=5)
    finally:
        gc.enable()
