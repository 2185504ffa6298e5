"""Responses over WebSocket, with an upstream that accepts WebSockets and with one that has only HTTP."""

import asyncio
import contextlib
import json

import aiohttp
import openai
import pytest
from aiohttp import web

from tests.support.api_formats import RESPONSES
from tests.support.chains import PATH, TASK, ChainClient, ReadingModel, assert_no_rejections, is_chained
from tests.support.histories import make_assistant_message
from tests.support.provider import make_error_response, start_stream
from tests.support.proxy import serve_in_subprocess, wait_until
from tests.support.recall import FACT, RECALL_TOOL_NAME, SMALL_WINDOW, make_recall_message
from tests.support.stored_responses import enable_stored_responses
from tests.support.summaries import is_summary_request, list_summary_numbers
from tests.support.websocket_provider import serve_websocket_provider
from trimtab.store.spending import load_spending_by_owner

CREATED_EVENT = {"type": "response.created", "response": {"id": "resp_1", "status": "in_progress"}}
DELTA_EVENT = {"type": "response.output_text.delta", "output_index": 0, "delta": "One"}
COMPLETED_EVENT = {"type": "response.completed", "response": {"id": "resp_1", "status": "completed", "output": []}}
FINAL_TYPES = ("response.completed", "response.incomplete", "response.failed")

parametrize_upstream = pytest.mark.parametrize("has_websocket", [True, False], ids=["websocket", "http"])


@pytest.fixture
def has_websocket():
    return True


@pytest.fixture
async def upstream(provider, monkeypatch):
    provider.model = ReadingModel()
    async with serve_websocket_provider(provider, enable_stored_responses(monkeypatch)) as upstream:
        yield upstream


@pytest.fixture
def upstream_url(upstream, provider, has_websocket):
    return upstream.url if has_websocket else provider.url


@pytest.fixture
async def proxy(start_proxy, upstream_url):
    return await start_proxy(window=SMALL_WINDOW, upstream=upstream_url)


@pytest.fixture
async def open_websocket(http):
    async with contextlib.AsyncExitStack() as stack:

        async def open_websocket(proxy, path=PATH, **options):
            return WebSocketClient(await stack.enter_async_context(http.ws_connect(proxy.url + path, **options)))

        yield open_websocket


class WebSocketClient:
    def __init__(self, websocket):
        self.websocket = websocket
        self.chain = ChainClient(store=False)

    async def send_create(self, **fields):
        await self.websocket.send_json({"type": "response.create"} | self.chain.build_request(**fields))

    async def receive_event(self, *types):
        """Return the next event of one of `types`, which default to those that end a response."""
        while True:
            event = await self.websocket.receive_json()
            if event["type"] in (types or FINAL_TYPES) or (not types and "status" in event):
                return event

    async def fetch_last_event(self, **fields):
        await self.send_create(**fields)
        return await self.receive_event()

    async def send_requests(self, count=1, **fields):
        for _ in range(count):
            event = await self.fetch_last_event(**fields)
            assert event["type"] == "response.completed", event
            self.chain.responses.append(event["response"])


class StalledResponse:
    """Answers one request on a WebSocket with a first delta, and completes it once `is_released` is set."""

    def __init__(self):
        self.is_released = asyncio.Event()
        self.is_cancelled = asyncio.Event()

    async def __call__(self, websocket):
        await websocket.send_json(CREATED_EVENT)
        await websocket.send_json(DELTA_EVENT)
        try:
            await self.is_released.wait()
        except asyncio.CancelledError:
            self.is_cancelled.set()
            raise
        await websocket.send_json(COMPLETED_EVENT)


async def start_stalled_response(upstream, client, **fields):
    upstream.queued_handlers.append(stalled_response := StalledResponse())
    await client.send_create(**fields)
    await client.receive_event(DELTA_EVENT["type"])
    return stalled_response


def make_event_handler(*events):
    async def send_events(websocket):
        for event in events:
            await websocket.send_json(event)

    return send_events


async def fetch_handshake_status(open_websocket, proxy, **options):
    with pytest.raises(aiohttp.WSServerHandshakeError) as error:
        await open_websocket(proxy, **options)
    return error.value.status


@parametrize_upstream
@pytest.mark.parametrize("store", [False, True])
async def test_the_sdk_continues_a_chain_that_exceeds_the_window(proxy, provider, upstream, has_websocket, store):
    chain = ChainClient(store=store)
    client = openai.AsyncOpenAI(api_key="made-up", base_url=f"{proxy.url}/v1")
    async with client, client.responses.connect() as connection:
        for _ in range(20):
            await connection.response.create(**chain.build_request())
            while (event := await connection.recv()).type != "response.completed":
                assert event.type != "error", event
            chain.responses.append(event.response.to_dict())
    assert_no_rejections(provider)
    assert TASK in provider.last_request.text
    assert provider.last_request.headers["Authorization"] == "Bearer made-up"
    assert {request.method for request in provider.calls} == {"WEBSOCKET" if has_websocket else "POST"}
    actions = [record.action for record in await proxy.fetch_records()]
    assert actions.count("trim") >= 2
    can_chain = store or has_websocket
    assert list(map(is_chained, provider.calls[1:])) == [can_chain and action != "trim" for action in actions[1:]]
    assert (len(upstream.handshakes), upstream.not_found_count) == (has_websocket, 0)


@parametrize_upstream
async def test_a_warm_up_starts_a_chain(proxy, provider, open_websocket, has_websocket):
    client = await open_websocket(proxy)
    await client.send_requests(generate=False, input=[{"role": "developer", "content": "Answer in French."}])
    assert client.chain.responses[0]["output"] == []
    assert len(provider.calls) == has_websocket
    await client.send_requests(input=TASK)
    assert is_chained(provider.last_request) == has_websocket
    await client.send_requests(12)
    assert "Answer in French." in provider.last_request.text
    records = await proxy.fetch_records()
    assert {record.fault for record in records} == {None}
    assert records[0].kind == ("aside" if has_websocket else "agent")
    assert_no_rejections(provider)


@parametrize_upstream
async def test_internal_tool_rounds_and_summaries_are_invisible(start_proxy, upstream_url, provider, open_websocket):
    provider.model = ReadingModel(word_count=250)
    client = await open_websocket(await start_proxy(window=12_000, upstream=upstream_url, summariser=["auto"]))
    async with asyncio.timeout(60):
        while not (provider.calls and list_summary_numbers(provider.last_request)):
            await client.send_requests()
    provider.model.queued_messages = [make_recall_message(query="/KESTREL/"), make_assistant_message("Found.")]
    await client.send_requests()
    assert RECALL_TOOL_NAME not in json.dumps(client.chain.responses)
    assert any(FACT in json.dumps(request.messages[-1]) for request in provider.calls[2:])
    assert {request.method for request in provider.calls if is_summary_request(request)} == {"POST"}
    assert_no_rejections(provider)


@parametrize_upstream
async def test_an_overflow_is_retried_unseen(start_proxy, upstream_url, provider, open_websocket):
    client = await open_websocket(await start_proxy(upstream=upstream_url))
    provider.window = SMALL_WINDOW
    await client.send_requests(14)
    assert provider.overflow_count == 1


async def test_the_history_is_resent_after_the_upstream_has_closed_its_connection(
    proxy, upstream, provider, open_websocket
):
    client = await open_websocket(proxy)
    await client.send_requests(2)
    await upstream.websockets[0].close()
    await client.websocket.send_json({"type": "unknown"})
    await client.receive_event()  # by now the proxy has read the upstream's earlier frame too
    await client.send_requests(2)
    assert list(map(is_chained, provider.calls)) == [False, True, False, True]


@parametrize_upstream
async def test_an_unstored_response_is_private_to_its_connection(proxy, provider, open_websocket):
    client, other_client = await open_websocket(proxy), await open_websocket(proxy)
    await client.send_requests()
    event = await other_client.fetch_last_event(previous_response=client.chain.responses[0])
    assert event["status"] == 400
    assert (await proxy.post(client.chain.build_request(), PATH)).status == 400
    assert not any(TASK.encode() in request.raw for request in provider.calls[1:])


async def test_only_the_latest_response_of_each_stream_can_be_continued(proxy, provider, open_websocket):
    client = await open_websocket(proxy)
    await client.send_requests()
    first_response = client.chain.responses[0]
    await client.send_requests(3, stream_id="fork")
    await client.send_requests(previous_response=first_response)
    assert_no_rejections(provider)
    event = await client.fetch_last_event(previous_response=first_response)
    assert (event["status"], event["error"]["code"]) == (400, "previous_response_not_found")


async def test_a_stored_chain_moves_between_http_and_a_websocket(proxy, provider, open_websocket):
    client = await open_websocket(proxy)
    client.chain.fields["store"] = True
    for _ in range(8):
        await client.send_requests()
        await client.chain.send_request(proxy)
    assert_no_rejections(provider)


@parametrize_upstream
async def test_an_upstream_error_is_one_frame_and_the_connection_stays_usable(proxy, provider, open_websocket):
    client = await open_websocket(proxy)
    await client.send_requests()
    rejections = [make_error_response(429, "Slow down.", code="rate_limit_exceeded")]
    provider.reject_when(lambda _request: rejections.pop() if rejections else None)
    event = await client.fetch_last_event()
    assert (event["type"], event["status"], event["error"]["message"]) == ("error", 429, "Slow down.")
    await client.send_requests()


async def test_an_error_without_a_status_is_followed_by_its_failed_response(proxy, upstream, open_websocket):
    failed_event = {"type": "response.failed", "response": {"status": "failed", "error": {"message": "Broken."}}}
    rate_limit_event = {"type": "codex.rate_limits"}
    events = [rate_limit_event, CREATED_EVENT, {"type": "error", "message": "Broken."}, failed_event]
    upstream.queued_handlers.append(make_event_handler(*events))
    client = await open_websocket(proxy)
    await client.send_create()
    assert [await client.websocket.receive_json() for _ in events] == events
    await client.send_requests()


@pytest.mark.parametrize(
    ("timeout_name", "last_event"),
    [("READ_TIMEOUT_SECONDS", DELTA_EVENT), ("FAILURE_TIMEOUT_SECONDS", {"type": "error", "message": "Broken."})],
)
async def test_a_silent_upstream_times_out(proxy, upstream, open_websocket, monkeypatch, timeout_name, last_event):
    monkeypatch.setattr(f"trimtab.server.websocket_transport.{timeout_name}", 0.05)
    upstream.queued_handlers.append(make_event_handler(CREATED_EVENT, last_event))
    client = await open_websocket(proxy)
    assert (await client.fetch_last_event())["status"] == 502


@parametrize_upstream
async def test_a_truncated_response_ends_with_an_error_frame(proxy, upstream, provider, open_websocket):
    async def close_websocket(websocket):
        await make_event_handler(CREATED_EVENT, DELTA_EVENT)(websocket)
        await websocket.close()

    async def end_stream(request):
        response = await start_stream(request)
        await response.write(RESPONSES.encode_text_delta("One"))
        return response

    upstream.queued_handlers.append(close_websocket)
    provider.queued_handlers.append(end_stream)
    client = await open_websocket(proxy)
    assert (await client.fetch_last_event())["status"] == 502
    await client.send_requests()


@pytest.mark.parametrize(
    ("frame", "expected_type", "expected_code"),
    [
        ("{", "error", "invalid_json"),
        ("[]", "error", "invalid_json"),
        ('{"type": "session.update"}', "error", "unsupported_event"),
        ('{"type": "response.create", "stream_id": 1}', "error", "invalid_stream_id"),
        ('{"type": "response.steer", "input": "Stop."}', "response.steer.failed", "steering_not_supported"),
        ('{"type": "response.interrupt", "response_id": "x"}', "response.interrupt.failed", "response_not_active"),
    ],
)
async def test_a_frame_that_is_not_a_request_is_refused(proxy, open_websocket, frame, expected_type, expected_code):
    client = await open_websocket(proxy)
    await client.websocket.send_str(frame)
    event = await client.websocket.receive_json()
    assert (event["type"], event["error"]["code"]) == (expected_type, expected_code)
    await client.send_requests()


async def test_an_interruption_reaches_the_response_in_progress(proxy, upstream, open_websocket):
    interruption = {"type": "response.interrupt", "response_id": "resp_1", "mode": "discard_partial_items"}

    async def wait_for_interruption(websocket):
        await make_event_handler(CREATED_EVENT, DELTA_EVENT)(websocket)
        assert await websocket.receive_json() == interruption
        await websocket.send_json({"type": "response.incomplete", "response": {"id": "resp_1", "status": "incomplete"}})

    upstream.queued_handlers.append(wait_for_interruption)
    client = await open_websocket(proxy)
    await client.send_create()
    await client.receive_event(DELTA_EVENT["type"])
    await client.websocket.send_json(interruption)
    assert (await client.receive_event())["type"] == "response.incomplete"


async def test_streams_run_concurrently_and_each_in_order(proxy, upstream, open_websocket):
    client = await open_websocket(proxy)
    stalled_response = await start_stalled_response(upstream, client, stream_id="a")
    await client.send_create(stream_id="a")
    assert (await client.fetch_last_event(stream_id="b"))["stream_id"] == "b"
    stalled_response.is_released.set()
    assert await client.receive_event() == COMPLETED_EVENT | {"stream_id": "a"}
    assert (await client.receive_event())["stream_id"] == "a"


async def test_a_disconnection_cancels_the_upstream_request_and_records_the_call(proxy, upstream, open_websocket):
    client = await open_websocket(proxy)
    stalled_response = await start_stalled_response(upstream, client)
    await client.websocket.close()
    await wait_until(stalled_response.is_cancelled.is_set)
    assert (await proxy.wait_for_totals(1))["calls"] == 1


@pytest.mark.parametrize("has_websocket", [False])
async def test_headers_in_a_frame_replace_those_of_the_handshake(proxy, provider, open_websocket):
    headers = {"OpenAI-Beta": "responses_websockets=2026-02-06", "x-codex-turn-metadata": '{"request_kind":"prewarm"}'}
    client = await open_websocket(proxy, headers=headers | {"Authorization": "Bearer made-up"})
    metadata = {"ws_request_header_x_openai_lite": "true", "ws_request_header_authorization": "x", "x-codex-a": "\n"}
    await client.send_requests(client_metadata=metadata)
    sent_headers = provider.last_request.headers
    assert (sent_headers["x-openai-lite"], sent_headers["Authorization"]) == ("true", "Bearer made-up")
    assert [name for name in (*headers, "x-codex-a", "Sec-WebSocket-Key") if name in sent_headers] == []
    assert (await proxy.fetch_records())[0].kind == "agent"


async def test_the_upstreams_handshake_headers_reach_the_client(proxy):
    async with openai.AsyncOpenAI(api_key="made-up", base_url=f"{proxy.url}/v1").responses.connect() as connection:
        assert connection._connection.response.headers["x-reasoning-included"] == "true"


@pytest.mark.parametrize("has_websocket", [False])
async def test_a_refused_login_is_relayed_and_a_redirect_is_not_followed(proxy, provider, upstream, open_websocket):
    responses = [make_error_response(401, "Expired."), web.Response(status=307, headers={"Location": upstream.url})]

    async def refuse_handshake(_request):
        return responses.pop(0)

    provider.routes[PATH] = refuse_handshake
    assert await fetch_handshake_status(open_websocket, proxy) == 401
    await (await open_websocket(proxy)).send_requests()
    assert upstream.handshakes == []


async def test_a_web_page_and_other_paths_are_refused(proxy, upstream, open_websocket):
    for origin in ("https://example.com", "http://localhost:3000", "null"):
        assert await fetch_handshake_status(open_websocket, proxy, origin=origin) == 403
    for path in ("/v1/realtime", f"{PATH}/compact"):
        assert await fetch_handshake_status(open_websocket, proxy, path=path) == 426
    assert upstream.handshakes == []
    await open_websocket(proxy, origin=proxy.url)  # some client libraries send this


async def test_a_key_is_required_and_checked_for_each_request(proxy, open_websocket, monkeypatch):
    monkeypatch.setattr("trimtab.server.access.RECHECK_SECONDS", -1)
    headers = {"X-Forwarded-For": "192.0.2.1"}
    assert await fetch_handshake_status(open_websocket, proxy, headers=headers) == 401
    key_header = proxy.create_key("--owner", "ann")
    client = await open_websocket(proxy, headers=headers | key_header)
    await client.send_requests()
    proxy.run_cli("keys", "revoke", key_header["Authorization"].removeprefix("Bearer "))
    assert (await client.fetch_last_event())["status"] == 401


async def test_each_request_counts_toward_the_rate_limit(start_proxy, upstream, open_websocket):
    proxy = await start_proxy(upstream=upstream.url, rate_limit=2)
    client = await open_websocket(proxy, headers=proxy.create_key("--owner", "ann"))
    await client.send_requests()  # the handshake counts too
    event = await client.fetch_last_event()
    assert (event["status"], "retry-after" in event["headers"]) == (429, True)


async def test_an_owner_has_a_limit_of_connections(proxy, open_websocket, monkeypatch):
    monkeypatch.setattr("trimtab.server.websocket.MAX_SESSIONS_PER_OWNER", 1)
    headers = proxy.create_key("--owner", "ann")
    await open_websocket(proxy, headers=headers)
    assert await fetch_handshake_status(open_websocket, proxy, headers=headers) == 429


@parametrize_upstream
async def test_the_servers_key_continues_only_the_owners_chain(
    start_proxy, upstream_url, provider, open_websocket, monkeypatch
):
    monkeypatch.setenv("TRIMTAB_KEY_DEFAULT", "sk-server")
    proxy = await start_proxy(window=SMALL_WINDOW, upstream=upstream_url, lend=["default"])
    client = await open_websocket(proxy, headers=proxy.create_key("--owner", "ann"))
    await client.send_requests(generate=False, input=[])
    await client.send_requests(input=TASK, store=True)
    await client.send_requests(12, store=True)
    assert provider.last_request.headers["Authorization"] == "Bearer sk-server"
    other_client = await open_websocket(proxy, headers=proxy.create_key("--owner", "bob"))
    event = await other_client.fetch_last_event(previous_response=client.chain.responses[-1])
    assert (event["status"], event["error"]["code"]) == (403, "trimtab_object_not_owned")
    assert_no_rejections(provider)


@parametrize_upstream
async def test_each_request_on_a_connection_is_under_its_owners_limits(
    start_proxy, upstream_url, open_websocket, monkeypatch
):
    monkeypatch.setenv("TRIMTAB_KEY_DEFAULT", "sk-server")
    limits = {"spending_cap": 10, "allowed_models": ["m"], "price": {"input": 0, "output": 1e6}}  # $7 for a response
    proxy = await start_proxy(upstream=upstream_url, lend=["default"], **limits)
    client = await open_websocket(proxy, headers=proxy.create_key("--owner", "ann"))
    assert (await client.fetch_last_event(model="other"))["error"]["code"] == "trimtab_model_not_allowed"
    await client.send_requests(2)
    event = await client.fetch_last_event()
    assert (event["status"], event["error"]["code"]) == (402, "trimtab_spending_cap")


async def test_an_abandoned_response_is_charged_for_the_history_that_it_continues(
    start_proxy, upstream, open_websocket, monkeypatch
):
    monkeypatch.setenv("TRIMTAB_KEY_DEFAULT", "sk-server")
    proxy = await start_proxy(upstream=upstream.url, lend=["default"], price={"input": 10, "output": 0})
    client = await open_websocket(proxy, headers=proxy.create_key("--owner", "ann"))
    await client.send_requests()
    await start_stalled_response(upstream, client)
    await client.websocket.close()
    with proxy.open_store() as database:
        await wait_until(lambda: database.query(load_spending_by_owner).get("ann", 0) >= 1)


async def test_an_idle_connection_is_closed(proxy, open_websocket, monkeypatch):
    monkeypatch.setattr("trimtab.server.websocket.IDLE_TIMEOUT_SECONDS", 0)
    client = await open_websocket(proxy)
    assert (await client.websocket.receive()).data == aiohttp.WSCloseCode.OK


async def test_shutdown_closes_each_connection_after_its_response(upstream, open_websocket, http, tmp_path):
    async with serve_in_subprocess(tmp_path / "data", http, "--upstream", upstream.url) as proxy:
        idle_client, client = await open_websocket(proxy), await open_websocket(proxy)
        stalled_response = await start_stalled_response(upstream, client)
        proxy.process.terminate()
        assert (await idle_client.websocket.receive()).data == aiohttp.WSCloseCode.SERVICE_RESTART
        stalled_response.is_released.set()
        assert await client.receive_event() == COMPLETED_EVENT
        assert (await client.websocket.receive()).data == aiohttp.WSCloseCode.SERVICE_RESTART
        assert await proxy.process.wait() == 0
