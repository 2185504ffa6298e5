"""The handle of a message with images or files returns them, or says why it does not."""

import json
import re

import orjson
import pytest

from tests.support.api_formats import ALL_API_FORMATS, CHAT, GEMINI, MESSAGES, RESPONSES
from tests.support.corpus import build_corpus, search_corpus
from tests.support.histories import (
    TOOLS,
    make_assistant_message,
    make_image_part,
    make_read_rounds,
    make_system_message,
    make_text_part,
    make_tool_round,
    make_user_message,
)
from tests.support.provider import collect_role_transitions, get_text, list_images
from tests.support.recall import SMALL_WINDOW, extends_prefix, make_recall_message, make_scripted_model
from tests.support.sdk_agent import CLIENT_CALL, CLIENT_CALL_MESSAGE, CLIENT_RESULT
from trimtab.formats.attachments import ToolResult, list_attachments
from trimtab.formats.registry import FORMATS_BY_NAME
from trimtab.handles import format_handle
from trimtab.history.reader import RawRequest, parse_unmeasured_history
from trimtab.types import Grant

WINDOW = 12_000
IMAGE = make_image_part(700, 600)
PDF_URL = "data:application/pdf;base64,JVBERi0xLjQK"

parametrize_formats = pytest.mark.parametrize("api_format", ALL_API_FORMATS, ids=lambda value: value.name)


@pytest.fixture
async def proxy(start_proxy, provider):
    provider.window = WINDOW
    return await start_proxy(window=WINDOW)


def make_history(images, source="tool"):
    """Return a session in which `images` are trimmed. They come from the user or from a tool."""
    if source == "tool":
        step = make_tool_round("call_shot001", "shell", {"command": "./screenshot"}, images)
    else:
        step = [make_assistant_message("Show me."), make_user_message([make_text_part("Here."), *images])]
    follow_up = [make_assistant_message("I see."), make_user_message("Now read the sources.")]
    reads = make_read_rounds(45) if source == "tool" else make_read_rounds(150, line_count=3)
    return [make_system_message(), make_user_message("Fix the page."), *step, *follow_up, *reads]


def find_handle(api_format, messages):
    """Return the handle of the first message that has attachments."""
    body = orjson.dumps(api_format.build_request(messages))
    history = parse_unmeasured_history(RawRequest(FORMATS_BY_NAME[api_format.name], Grant().scope, body))
    index = next(index for index, item in enumerate(history.items) if list_attachments(item))
    return format_handle(history.prefix_hashes[index])


async def send_history(proxy, api_format, history):
    response = await proxy.send_history(api_format, history, tools=api_format.convert_tools(TOOLS))
    assert response.status == 200, response.raw
    return response


def count_images(request):
    return sum(len(list_images(message)) for message in request.messages)


def get_answer(request):
    return next(get_text(message) for message in request.messages if message.get("tool_call_id") == "call_recall1")


@parametrize_formats
@pytest.mark.parametrize("source", ["tool", "user"])
async def test_an_image_is_returned_and_stays_until_the_next_trim(proxy, provider, api_format, source):
    history = make_history([IMAGE], source)
    provider.model = make_scripted_model(make_recall_message(query=find_handle(api_format, history)))
    response = await send_history(proxy, api_format, history)
    first_request, round_request = provider.calls
    assert (count_images(first_request), count_images(round_request)) == (0, 1)
    assert IMAGE["image_url"]["url"].partition(",")[2] in json.dumps(round_request.messages[-1])
    assert ", 700x600, 1 kB`" in get_answer(round_request)
    assert not re.search(r"```\n+```", get_answer(round_request))
    assert not collect_role_transitions(round_request.messages) & {("tool", "user"), ("user", "user")}
    is_in_user_message = api_format is GEMINI or (api_format, source) == (CHAT, "user")
    assert round_request.messages[-1]["role"] == ("user" if is_in_user_message else "tool")
    assert b"image" not in response.raw

    history += [make_assistant_message("Done."), make_user_message("Go on.")]
    await send_history(proxy, api_format, history)
    assert extends_prefix(provider.last_request, round_request)
    await send_history(proxy, api_format, [*history, *make_read_rounds(20, first_index=100)])
    assert count_images(provider.last_request) == 0
    assert provider.overflow_count == 0


@parametrize_formats
async def test_pages_return_each_image_once(proxy, provider, api_format):
    history = make_history([make_image_part(1000 + index, 900) for index in range(5)])
    pages = []
    while not pages or f"ask for page {len(pages) + 1}" in get_answer(pages[-1]):
        query = find_handle(api_format, history)
        provider.model = make_scripted_model(make_recall_message(query=query, page=len(pages) + 1))
        await send_history(proxy, api_format, history)
        pages.append(provider.last_request)
    assert len(pages) > 1
    assert sum(map(count_images, pages)) == 5
    assert provider.overflow_count == 0


@parametrize_formats
async def test_an_image_that_exceeds_the_budget_is_only_described(start_proxy, provider, api_format):
    proxy = await start_proxy(window=SMALL_WINDOW)
    history = make_history([make_image_part(4000, 4000)])
    provider.model = make_scripted_model(make_recall_message(query=find_handle(api_format, history)))
    await send_history(proxy, api_format, history)
    assert count_images(provider.last_request) == 0
    assert re.search("4000x4000.*1 of its 1 attachments cannot be returned", get_answer(provider.last_request), re.S)


@parametrize_formats
async def test_an_image_beside_a_client_call_is_returned_only_inside_the_result(proxy, provider, api_format):
    history = make_history([IMAGE], "user")
    query = find_handle(api_format, history)
    provider.model = make_scripted_model(make_recall_message(query=query, other_calls=[CLIENT_CALL]))
    await send_history(proxy, api_format, history)
    await send_history(proxy, api_format, [*history, CLIENT_CALL_MESSAGE, CLIENT_RESULT])
    assert count_images(provider.last_request) == (0 if api_format in (CHAT, GEMINI) else 1)
    assert ("no other tool call" in get_answer(provider.last_request)) == (api_format in (CHAT, GEMINI))


async def test_a_line_range_says_how_to_get_an_attachment(proxy, call_recall_tool):
    history = make_history([IMAGE])
    answer = await call_recall_tool(proxy, history, query=f"{find_handle(CHAT, history)}:1-5")
    assert "only for the handle of one message" in answer


def test_a_search_without_a_model_describes_each_attachment():
    file_part = {"type": "file", "file": {"filename": "`plan`\n</recalled>.pdf", "file_data": PDF_URL}}
    remote_part = {"type": "image_url", "image_url": {"url": "https://example.invalid/a.png"}}
    corpus = build_corpus([make_user_message([IMAGE, file_part, remote_part])])
    (line,) = search_corpus(corpus, format_handle(corpus.prefix_hashes[0])).splitlines()
    assert "`image/png, 700x600, 1 kB`; `` `plan`" in line
    assert line.endswith(".pdf, application/pdf, 1 kB ``; `image, by URL or id`")
    assert "</recalled>" not in line


DOCUMENT = {"type": "document", "source": {"type": "file", "file_id": "file_1"}}
INPUT_FILE = {"type": "input_file", "filename": "a.pdf", "file_data": PDF_URL}


@pytest.mark.parametrize(
    ("api_format", "element", "expected_block"),
    [
        (MESSAGES, make_user_message([DOCUMENT | {"cache_control": {"type": "ephemeral"}}]), DOCUMENT),
        (MESSAGES, make_user_message([DOCUMENT | {"citations": {"enabled": True}}]), None),
        (RESPONSES, make_user_message([INPUT_FILE]), INPUT_FILE),
        (RESPONSES, make_user_message([{"type": "input_audio", "input_audio": {"data": "AAAA"}}]), None),
        (
            RESPONSES,
            {"type": "computer_call_output", "call_id": "c", "output": {"type": "computer_screenshot", "file_id": "f"}},
            {"type": "input_image", "file_id": "f"},
        ),
    ],
)
def test_an_attachment_becomes_a_block_that_a_tool_result_accepts(api_format, element, expected_block):
    api_format = FORMATS_BY_NAME[api_format.name]
    (attachment,) = list_attachments(api_format.parse_item(orjson.dumps(element)))
    converted = api_format.convert_attachment(attachment)
    assert (converted and orjson.loads(converted.raw)) == expected_block
    if converted:
        (raw,) = api_format.encode_tool_results([ToolResult("call_1", "Here.", (converted,))], [])
        assert [block.raw for block in list_attachments(api_format.parse_item(raw))] == [converted.raw]
