"""Gemini's own API through the server, with Google's SDK and with Code Assist's envelope."""

import asyncio
import json
import logging
import os
import random

import pytest
from google import genai
from google.genai import errors
from google.oauth2.credentials import Credentials

from tests.support.api_formats import GEMINI, make_tool_call
from tests.support.gemini_format import (
    CODE_ASSIST_PATH,
    MODEL,
    MODEL_PATH,
    VERTEX_MODEL_PATH,
    MockGeminiFormat,
    unwrap_request,
)
from tests.support.histories import (
    TOOLS,
    generate_prose,
    generate_random_session,
    list_request_histories,
    make_call_message,
    make_session,
    make_tool_result,
    make_user_message,
)
from tests.support.provider import count_prompt_tokens, get_text, start_stream
from tests.support.recall import (
    FACT,
    RECALL_TOOL_NAME,
    SMALL_WINDOW,
    make_recall_message,
    make_scripted_model,
    make_short_session,
)
from tests.support.summaries import AUTO, Agent, SummaryModel, list_summary_numbers, make_working_session
from tests.support.tools import SEARCH_TOOL_NAME, make_search_message, make_server_tools
from trimtab import create_http_client
from trimtab.upstreams import BUILTIN_UPSTREAMS, parse_upstream

SEED_COUNT = int(os.environ.get("PROPERTY_SEEDS", "6"))
API_KEY = "AIzaMadeUpKey0123456789"
GEMINI_TOOLS = GEMINI.convert_tools(TOOLS)
GENERATE_PATH = f"{MODEL_PATH}:generateContent"


def create_sdk_client(proxy, is_vertex=False):
    http_options = {"base_url": proxy.url, "api_version": "v1beta1" if is_vertex else "v1beta"}
    if not is_vertex:
        return genai.Client(api_key=API_KEY, http_options=http_options)
    credentials = Credentials("ya29.made-up")
    return genai.Client(
        vertexai=True, project="p", location="global", credentials=credentials, http_options=http_options
    )


def send_chat_message(chat, message, is_stream):
    """Return the parts of the response."""
    chunks = list(chat.send_message_stream(message)) if is_stream else [chat.send_message(message)]
    return [part for chunk in chunks for part in chunk.parts]


@pytest.mark.parametrize("seed", range(SEED_COUNT))
async def test_every_prompt_fits_is_valid_and_keeps_its_prefix(start_proxy, provider, seed):
    provider.api_format = api_format = MockGeminiFormat(has_call_ids=seed % 2 == 0)
    provider.window = window = random.Random(seed).choice((2048, 4096, 8192, 16_384))
    proxy = await start_proxy(**({"window": window} if seed % 4 else {}))  # otherwise it learns that from an error
    is_wrapped = seed % 3 == 0
    path = f"{CODE_ASSIST_PATH}:streamGenerateContent?alt=sse" if is_wrapped else "/v1/models/m:generateContent"
    histories = list_request_histories(generate_random_session(seed, window))
    previous_messages = []
    for history in histories:
        request = api_format.build_request(history) | {"tools": GEMINI_TOOLS}
        response = await proxy.post({"model": "m", "request": request} if is_wrapped else request, path)
        assert response.status == 200, response.raw
        assert response.action != "fallback"
        messages = provider.last_request.messages
        assert response.action == "trim" or messages[: len(previous_messages)] == previous_messages
        if count_prompt_tokens({"messages": history[-1:]}) < window / 12:
            assert get_text(history[-1]) in provider.last_request.text
        previous_messages = messages

    assert provider.overflow_count <= len(histories) // 4
    assert not any(request.validation_error for request in provider.calls)
    totals = await proxy.wait_for_totals(len(histories))
    assert totals["faults"] == 0 < totals["trims"]


@pytest.mark.parametrize("is_stream", [False, True])
@pytest.mark.parametrize(("is_vertex", "has_call_ids"), [(False, True), (True, False)])
async def test_the_sdk_never_sees_a_recall_round(start_proxy, provider, is_stream, is_vertex, has_call_ids):
    provider.api_format = api_format = MockGeminiFormat(has_call_ids)
    proxy = await start_proxy(window=SMALL_WINDOW)
    read_call = make_tool_call("call_read01", "read", '{"path": "a.py"}')
    provider.model = make_scripted_model(
        make_recall_message("call_alone", "I check.", query="depot report"),
        make_recall_message("call_parallel", other_calls=[read_call], query="quarantine bay"),
    )
    *contents, last_content = api_format.build_request(make_short_session())["contents"]
    with create_sdk_client(proxy, is_vertex) as client:
        chat = client.chats.create(model=MODEL, history=contents, config={"tools": GEMINI_TOOLS})
        last_parts = genai.types.Content(**last_content).parts
        parts = await asyncio.to_thread(send_chat_message, chat, last_parts, is_stream)
        assert [part.function_call.name for part in parts if part.function_call] == ["read"]
        result = genai.types.Part.from_function_response(name="read", response={"result": "x = 1"})
        if not has_call_ids:
            result.function_response.id = "chosen-by-the-client"
        parts = await asyncio.to_thread(send_chat_message, chat, result, is_stream)
        client_contents = [content.to_json_dict() for content in chat.get_history(curated=True)]

    assert "".join(part.text for part in parts) == "Done."
    assert RECALL_TOOL_NAME not in json.dumps(client_contents)
    assert [request.validation_error for request in provider.calls] == ["", "", ""]
    assert FACT not in provider.calls[0].text
    assert FACT in provider.last_request.text
    assert provider.last_request.path.startswith(VERTEX_MODEL_PATH if is_vertex else MODEL_PATH)
    records = await proxy.fetch_records()
    assert [(record.model, record.action) for record in records] == [(MODEL, "trim"), (MODEL, "reuse")]


async def test_the_sdk_counts_the_trimmed_prompt_and_reads_trimtabs_errors(start_proxy, provider):
    proxy = await start_proxy(window=3000)
    contents = GEMINI.build_request(make_session(20))["contents"]
    with create_sdk_client(proxy) as client:
        count = await asyncio.to_thread(client.models.count_tokens, model=MODEL, contents=contents)
        config = {"system_instruction": generate_prose(6000)}
        with pytest.raises(errors.ClientError, match=r"INVALID_ARGUMENT.*alone take about"):
            await asyncio.to_thread(client.models.generate_content, model=MODEL, contents="Hi", config=config)
    assert count.total_tokens == provider.calls[0].prompt_tokens < 3000


async def test_the_sdk_is_trimmed_in_process(provider, tmp_path):
    provider.window = 3000
    contents = GEMINI.build_request(make_session(20))["contents"]

    def stream_text():
        with create_http_client(window=provider.window, data_dir=tmp_path / "data") as http_client:
            client = genai.Client(api_key=API_KEY, http_options={"base_url": provider.url, "httpx_client": http_client})
            return "".join(
                chunk.text for chunk in client.models.generate_content_stream(model=MODEL, contents=contents)
            )

    assert await asyncio.to_thread(stream_text) == "Done."
    assert (len(provider.calls), provider.overflow_count) == (1, 0)


async def test_the_sdk_skips_a_keepalive_and_raises_if_the_stream_is_cut(start_proxy, provider):
    async def send_partial_stream(request):
        response = await start_stream(request)
        await response.write(b': waiting\n\ndata: {"candidates":[{"content":{"parts":[{"text":"Half"}]}}]}\r\n\r\n')
        return response

    provider.queued_handlers = [send_partial_stream]
    texts = []
    with create_sdk_client(await start_proxy()) as client:
        chunks = client.models.generate_content_stream(model=MODEL, contents="Hi")
        with pytest.raises(errors.ServerError, match="before the response was complete"):
            await asyncio.to_thread(texts.extend, (chunk.text for chunk in chunks))
    assert texts == ["Half"]


async def test_an_array_stream_with_numeric_enums_is_trimmed_and_merged(start_proxy, provider):
    """Google's generated REST clients ask for both."""
    proxy = await start_proxy(window=SMALL_WINDOW)
    provider.model = make_scripted_model(make_recall_message("call_1", "I check.", query="quarantine bay"))
    request = GEMINI.build_request(make_short_session()) | {"tools": GEMINI_TOOLS}
    response = await proxy.post(request, f"{MODEL_PATH}:streamGenerateContent?%24alt=json%3Benum-encoding%3Dint")

    candidates = [chunk["candidates"][0] for chunk in response.json]
    assert "".join(part["text"] for each in candidates for part in each["content"]["parts"]) == "I check.Done."
    assert [each["finishReason"] for each in candidates if "finishReason" in each] == [1]
    assert FACT in provider.last_request.text
    assert [(record.action, record.finish) for record in await proxy.fetch_records()] == [("trim", "STOP")]


async def test_the_listed_input_token_limit_is_the_window(start_proxy, provider):
    provider.window = 3000
    provider.routes[MODEL_PATH] = {"name": f"models/{MODEL}", "inputTokenLimit": provider.window}
    proxy = await start_proxy()
    response = await proxy.post(GEMINI.build_request(make_session(20)), GENERATE_PATH, {"x-goog-api-key": API_KEY})
    assert (response.action, provider.overflow_count) == ("trim", 0)
    assert provider.other_requests[-1].headers["x-goog-api-key"] == API_KEY


@pytest.mark.parametrize("method", ["generateContent", "streamGenerateContent?alt=sse", "streamGenerateContent"])
async def test_code_assist_learns_its_window_and_recalls_inside_its_envelope(start_proxy, provider, method):
    provider.window = SMALL_WINDOW
    provider.model = make_scripted_model(make_recall_message(query="quarantine bay"))
    proxy = await start_proxy()
    request = GEMINI.build_request(make_short_session()) | {"tools": GEMINI_TOOLS}
    response = await proxy.post({"model": MODEL, "request": request, "project": "p"}, f"{CODE_ASSIST_PATH}:{method}")
    assert (response.status, response.action, provider.overflow_count) == (200, "trim", 1)
    assert RECALL_TOOL_NAME.encode() not in response.raw
    assert response.raw.count(b"STOP") == 1
    assert FACT in provider.last_request.text
    totals = await proxy.wait_for_totals(1)
    assert totals["prompt_tokens"] == sum(request.prompt_tokens for request in provider.calls[1:])
    assert (await proxy.fetch_records())[0].model == MODEL


@pytest.mark.parametrize("is_wrapped", [False, True])
async def test_a_deferred_function_is_loaded_and_called(start_proxy, provider, is_wrapped):
    proxy = await start_proxy(window=8000)
    tool_name = "mcp__port__weigh_pallet"
    call_message = make_call_message(("call_weigh01", tool_name, {"id": "7"}))
    provider.model = make_scripted_model(make_search_message(tool_name), call_message)
    messages = [make_user_message("hi"), call_message, make_tool_result("call_weigh01", "40 kg")]
    for history in (messages[:1], messages):
        request = GEMINI.build_request(history) | {"tools": GEMINI.convert_tools(make_server_tools())}
        if is_wrapped:
            response = await proxy.post({"model": MODEL, "request": request}, f"{CODE_ASSIST_PATH}:generateContent")
        else:
            response = await proxy.post(request, GENERATE_PATH)
        assert response.status == 200, response.raw
        assert SEARCH_TOOL_NAME.encode() not in response.raw

    assert not any(request.validation_error or request.has_overflowed for request in provider.calls)
    groups = [unwrap_request(request.body)["tools"][0]["functionDeclarations"] for request in provider.calls]
    assert [tool_name in [function["name"] for function in group] for group in groups] == [False, True, True]
    assert (await proxy.wait_for_totals(2))["faults"] == 0


async def test_the_models_summary_reaches_the_prompt(start_runtime, provider):
    model = SummaryModel(provider)
    agent = Agent(start_runtime(**AUTO), model, make_working_session(), api_format=GEMINI)
    await agent.send_until(list_summary_numbers)
    assert not any(request.validation_error for request in provider.calls)


async def test_a_request_that_fits_or_has_cached_content_is_forwarded_byte_for_byte(start_proxy, provider):
    proxy = await start_proxy(window=4000)
    provider.window = 10**6
    requests = [GEMINI.build_request(history) for history in list_request_histories(make_session(2, line_count=3))]
    requests.append(
        {"contents": GEMINI.build_request(make_session(30))["contents"], "cachedContent": "cachedContents/1"}
    )
    for request in requests:
        body = json.dumps(request, indent=3).encode()
        assert (await proxy.post(body, GENERATE_PATH)).status == 200
        assert provider.last_request.raw == body


async def test_a_key_in_the_query_is_forwarded_but_never_logged_or_stored(start_proxy, provider, caplog):
    caplog.set_level(logging.DEBUG, "trimtab")
    proxy = await start_proxy(window=4000)
    body = GEMINI.build_request(make_session(20))

    async def close_connection(request):
        request.transport.close()
        await asyncio.Future()

    responses = [await proxy.post(body, f"{GENERATE_PATH}?key={API_KEY}")]
    assert (responses[0].action, provider.last_request.path) == ("trim", f"{GENERATE_PATH}?key={API_KEY}")
    provider.queued_handlers = [close_connection] * 10
    for method in ("generateContent", "streamGenerateContent"):
        responses.append(await proxy.post(body, f"{MODEL_PATH}:{method}?key={API_KEY}"))
    assert [response.status for response in responses] == [200, 502, 502]
    outputs = [caplog.text, await proxy.fetch_metrics(), repr(await proxy.fetch_records()), repr(responses)]
    outputs += [path.read_bytes().decode("latin-1") for path in proxy.data_directory.rglob("*") if path.is_file()]
    assert not any(API_KEY in output for output in outputs)


async def test_the_servers_key_is_not_used_for_this_api(start_proxy, provider, monkeypatch):
    monkeypatch.setenv("TRIMTAB_KEY_DEFAULT", API_KEY)
    proxy = await start_proxy(lend=["default"])
    headers = proxy.create_key("--project", "depot")
    response = await proxy.post(GEMINI.build_request([make_user_message("Hi")]), GENERATE_PATH, headers)
    assert (response.status, response.json["error"]["status"], provider.calls) == (403, "PERMISSION_DENIED", [])


@pytest.mark.parametrize(
    ("path", "expected_path"),
    [
        ("/v1/chat/completions", "/v1beta/openai/chat/completions"),
        ("/v1beta/models/g:generateContent", "/v1beta/models/g:generateContent"),
        ("/v1/models/g:countTokens", "/v1/models/g:countTokens"),
        ("/upload/v1beta/files", "/upload/v1beta/files"),
    ],
)
def test_the_built_in_upstream_serves_both_of_googles_apis(path, expected_path):
    upstream = parse_upstream("gemini", BUILTIN_UPSTREAMS["gemini"])
    assert upstream.build_url(path) == f"https://generativelanguage.googleapis.com{expected_path}"
