"""A rejection leads to a retry that the client does not see, and no guessed limit harms another conversation."""

import pytest
from aiohttp import web

from tests.support.api_formats import ALL_API_FORMATS, encode_chunk, encode_event
from tests.support.histories import (
    TOOLS,
    generate_prose,
    list_request_histories,
    make_assistant_message,
    make_image_part,
    make_other_session,
    make_read_rounds,
    make_session,
    make_system_message,
    make_text_part,
    make_user_message,
)
from tests.support.provider import count_prompt_tokens, list_images, make_error_response
from tests.support.recall import SMALL_WINDOW, has_recall_tool, make_short_session
from trimtab.types import Grant

OVERFLOW_WITHOUT_NUMBERS = {"error": {"message": "The input is too long for this model."}}
TWO_HOURS = 7200

parametrize_api_format = pytest.mark.parametrize("api_format", ALL_API_FORMATS, ids=lambda mock: mock.name)


def count_tokens(request):
    return count_prompt_tokens({"tools": request.body.get("tools", ""), "messages": request.messages})


def count_images(request):
    return sum(len(list_images(message)) for message in request.messages)


def reject_if(provider, predicate, message, status=400):
    """Reject each request that satisfies `predicate`. Return a list that collects them."""
    return provider.reject_when(lambda request: make_error_response(status, message) if predicate(request) else None)


def make_image_turn(text, *images):
    return [make_assistant_message("Next?"), make_user_message([make_text_part(text), *images])]


def make_stream_response(body):
    return web.Response(body=body, content_type="text/event-stream")


async def overflow_with_status_400(_request):
    return web.json_response(OVERFLOW_WITHOUT_NUMBERS, status=400)


async def overflow_with_status_200(_request):
    return web.json_response(OVERFLOW_WITHOUT_NUMBERS)


async def overflow_with_error_event(_request):
    initial_events = b": working\n\n" + encode_chunk({"role": "assistant"})
    return make_stream_response(initial_events + encode_event(OVERFLOW_WITHOUT_NUMBERS))


async def overflow_with_json_as_stream(_request):
    return make_stream_response(b'{"error": "The context length was exceeded"}')


async def overflow_with_empty_stream(_request):
    return make_stream_response(b"")


# Context window overflows


@pytest.mark.parametrize(
    "overflow_handler",
    [
        None,
        overflow_with_status_400,
        overflow_with_status_200,
        overflow_with_error_event,
        overflow_with_json_as_stream,
        overflow_with_empty_stream,
    ],
)
async def test_unknown_window_is_learned_without_a_client_error(start_runtime, provider, overflow_handler):
    provider.window = 4000
    provider.overflow_handler = overflow_handler
    responses = await start_runtime().replay_session(make_session(12, line_count=40), stream=True, max_tokens=300)
    assert {response.raw for response in responses} == {responses[0].raw}
    assert 1 <= provider.overflow_count <= 3


@pytest.mark.parametrize("overflow_handler", [None, overflow_with_status_400])
async def test_first_request_far_above_an_unknown_window_succeeds(start_runtime, provider, overflow_handler):
    provider.window = 3000
    provider.overflow_handler = overflow_handler
    messages = [make_system_message(generate_prose(700)), *make_session(100)[1:]]
    assert (await start_runtime().send_chat(messages, max_tokens=250)).status == 200
    assert provider.last_request.messages[-1] == messages[-1]


async def test_overflow_corrects_a_window_setting_that_is_too_large(start_runtime, provider):
    proxy = start_runtime(window=100_000)
    provider.window = 4000
    await proxy.replay_session(make_session(10, line_count=50))
    assert provider.overflow_count == 1


async def test_learned_window_survives_a_restart_until_it_expires(start_runtime, provider, clock):
    provider.window = 4000
    await start_runtime().send_chat(make_session(15))
    proxy = start_runtime()
    await proxy.send_chat(make_other_session(15))
    assert provider.overflow_count == 1

    clock.offset_seconds = TWO_HOURS
    provider.window = 100_000
    assert (await proxy.send_chat(make_other_session(15, "A third task."))).action == "pass"


async def test_window_from_an_earlier_call_does_not_reject_a_request(start_runtime, provider):
    proxy = start_runtime()
    history = [make_system_message(generate_prose(5000)), make_user_message("Hello")]
    provider.window = 4000
    assert (await proxy.send_chat(history)).status == 400
    provider.window = 32_000
    assert (await proxy.send_chat(history)).status == 200
    assert (await proxy.send_chat(make_session(20))).action == "pass"


async def test_limits_are_learned_per_azure_deployment(start_runtime, provider):
    message = "The maximum context length is 4000 tokens."
    reject_if(provider, lambda request: "small" in request.path and count_tokens(request) > 4000, message)
    proxy = start_runtime()
    for deployment, expected_action in (("small", "trim"), ("large", "pass")):
        path = f"/default/openai/deployments/{deployment}/chat/completions"
        response = await proxy.send_chat(make_other_session(15, f"Work on {deployment}."), path=path)
        assert (response.status, response.action) == (200, expected_action)


@pytest.mark.parametrize(("status", "message"), [(413, "No."), (400, "The input is too long.")])
@pytest.mark.parametrize("rejection_count", [1, 9])
@pytest.mark.parametrize("messages", [[make_user_message("Hello")], make_session(6)], ids=["tiny", "small"])
async def test_rejection_below_an_accepted_size_does_not_limit_other_conversations(
    start_runtime, provider, status, message, rejection_count, messages
):
    proxy = start_runtime()
    other_session = make_other_session(15)
    await proxy.send_chat(other_session[:-2])
    provider.queue_error(status, message, rejection_count)
    await proxy.send_chat(messages)
    provider.queued_handlers.clear()
    assert (await proxy.send_chat(other_session)).action == "pass"


# Output limits


async def test_output_limit_equal_to_the_window_is_lowered_without_a_trim(start_runtime, provider):
    provider.window = 131_072
    proxy = start_runtime()
    for messages in (make_session(10), make_session(11)):
        assert (await proxy.send_chat(messages, max_tokens=131_072)).status == 200
        assert provider.last_request.messages == messages
        assert provider.last_request.body["max_tokens"] > 131_072 - provider.last_request.prompt_tokens * 1.3
    assert provider.overflow_count == 1


async def test_output_reserve_is_reduced_before_a_call_is_rejected(start_runtime, provider):
    messages = [make_system_message(generate_prose(2300)), *make_session(6)[1:]]
    await start_runtime(window=4000).replay_session(messages, max_tokens=1000)
    assert 256 <= provider.last_request.body["max_tokens"] < 1000


# Rate limits


@pytest.mark.parametrize("status", [413, 429])
@pytest.mark.parametrize("max_tokens", [None, 8000])
async def test_tokens_per_minute_limit_applies_only_to_its_api_key(start_runtime, provider, status, max_tokens):
    def reject_over_limit(request):
        requested_tokens = count_tokens(request) + (request.body.get("max_tokens") or 0)
        if request.headers["Authorization"] != "free" or requested_tokens <= 6000:
            return None
        message = f"Request too large on tokens per minute (TPM): Limit 6000, Requested {requested_tokens}"
        return make_error_response(status, f"{message}, please reduce it.")

    rejected = provider.reject_when(reject_over_limit)
    proxy = start_runtime(window=128_000)
    await proxy.replay_session(make_session(18), headers={"Authorization": "free"}, max_tokens=max_tokens)
    assert len(rejected) == 1
    response = await proxy.send_chat(make_other_session(20), headers={"Authorization": "paid"}, max_tokens=max_tokens)
    assert response.action == "pass"


@pytest.mark.parametrize(
    "message",
    [
        "Rate limit reached on tokens per minute (TPM): Limit 6000, Used 3000, Requested 5000.",
        "Too many tokens in this prompt. Please wait.",
    ],
)
async def test_throttling_is_forwarded_and_sets_no_limit(start_runtime, provider, message):
    proxy = start_runtime()
    provider.queue_error(429, message)
    assert (await proxy.send_chat(make_session(20))).status == 429
    assert len(provider.calls) == 1
    assert (await proxy.send_chat(make_session(20))).action == "pass"


# Limits on bytes and attachments


async def test_body_over_a_gateway_limit_is_reduced(start_runtime, provider):
    too_large = "<h1>413</h1>"
    provider.reject_when(
        lambda request: web.Response(status=413, text=too_large) if len(request.raw) > 100_000 else None
    )
    messages = [make_user_message("Compare these.")]
    for index in range(12):
        messages += make_image_turn(f"Picture {index}", make_image_part(500 + index, 500, padding_bytes=13_000))
    responses = await start_runtime().replay_session(messages)
    assert list_images(provider.last_request.messages[-1])
    assert len(responses) < len(provider.calls) <= len(responses) + 2


@parametrize_api_format
@pytest.mark.parametrize(
    ("message", "max_rejection_count"),
    [("At most 4 image(s) may be provided in one prompt.", 1), ("There are too many images here.", 8)],
    ids=["stated", "unstated"],
)
async def test_image_limit_is_learned_and_the_oldest_images_are_removed(
    start_runtime, provider, api_format, message, max_rejection_count
):
    rejected = reject_if(provider, lambda request: count_images(request) > 4, message)
    proxy = start_runtime(window=128_000)
    history = [make_user_message("Compare these.")]
    for index in range(12):
        history += make_image_turn(f"Picture {index}", make_image_part(100 + index, 100))
        assert (await proxy.send_history(api_format, history)).status == 200
        assert list_images(provider.last_request.messages[-1])
        assert all(f"Picture {earlier_index}" in provider.last_request.text for earlier_index in range(index))
    assert 1 <= len(rejected) <= max_rejection_count

    history += make_image_turn("Four at once", *(make_image_part(200 + index, 100) for index in range(4)))
    assert (await proxy.send_history(api_format, history)).status == 200
    assert count_images(provider.last_request) == 4


@pytest.mark.parametrize("has_history", [False, True])
@pytest.mark.parametrize(("image_count", "overflows"), [(4, False), (20, True)])
async def test_provider_decides_whether_unread_attachments_fit(
    start_runtime, provider, monkeypatch, has_history, image_count, overflows
):
    monkeypatch.setattr("trimtab.formats.media.estimate_attachment_tokens", lambda _block: 5000)
    images = (make_image_part(300 + index, 300) for index in range(image_count))
    turn = make_image_turn("Compare these.", *images)
    history = [*make_session(30), *turn] if has_history else turn[1:]
    assert (await start_runtime(window=8000).send_chat(history, max_tokens=500)).status == 200
    assert count_images(provider.calls[0]) == image_count
    assert (provider.overflow_count > 0) is overflows


# Rejections of Trimtab's own changes


async def test_rejected_usage_option_is_not_sent_again(start_runtime, provider):
    provider.queue_error(422, "Unknown field: stream_options")
    await start_runtime().replay_session(make_session(2), stream=True)
    assert ["stream_options" in request.body for request in provider.calls] == [True, False, False, False]


@parametrize_api_format
@pytest.mark.parametrize(("tool_limit", "expected_rejection_count"), [(128, 0), (40, 1)])
async def test_client_at_the_tool_limit_is_still_trimmed(
    start_runtime, provider, api_format, tool_limit, expected_rejection_count
):
    tools = [{"type": "function", "function": {"name": f"t{index}", "parameters": {}}} for index in range(tool_limit)]
    rejected = reject_if(provider, lambda request: len(request.tools) > tool_limit, "No.")
    window = 3000 + count_prompt_tokens({"tools": tools, "messages": []})
    histories = list_request_histories(make_session(12, line_count=40))[2::2]

    for histories_of_process in (histories[:-2], histories[-2:]):
        proxy = start_runtime(window=window, tool_deferral="off")
        responses = [await proxy.send_history(api_format, history, tools=tools) for history in histories_of_process]
        assert {response.status for response in responses} == {200}
        assert "trim" in {response.action for response in responses}
    assert len(rejected) == expected_rejection_count
    assert provider.overflow_count == 0
    if expected_rejection_count:
        await proxy.send_history(api_format, make_short_session(), tools=TOOLS)
        assert has_recall_tool(provider.last_request)


async def test_rejected_edit_is_reverted_while_the_original_messages_fit(start_runtime, provider):
    def has_edited_result(request):
        return any(message["role"] == "tool" and "Trimtab" in message["content"] for message in request.messages)

    rejected = reject_if(provider, has_edited_result, "Checksum mismatch.", status=422)
    proxy = start_runtime(window=16_000, budget=6000)
    for history in list_request_histories(make_session(20, line_count=60)):
        assert (await proxy.send_chat(history)).status == 200
        if rejected and count_prompt_tokens({"messages": history}) < 12_000:
            assert provider.last_request.messages == history
    assert count_prompt_tokens({"messages": history}) > 16_000  # the last requests had to be trimmed without edits
    assert len(rejected) == 1
    assert provider.overflow_count == 0


async def test_rejected_memory_is_omitted_from_later_calls(start_runtime, provider):
    proxy = start_runtime(window=SMALL_WINDOW)
    proxy.grant = Grant(project="shop")
    proxy.run_cli("memory", "save", "--project", "shop", "Always kill the stale workers.")
    rejected = reject_if(provider, lambda request: "kill" in request.text, "Flagged.")
    await proxy.replay_session(make_session(3))
    assert len(rejected) == 1


async def test_change_level_expires(start_runtime, provider, clock):
    proxy = start_runtime(window=SMALL_WINDOW)
    provider.queue_error(400, "No.")
    history = make_short_session()
    await proxy.send_chat(history, tools=TOOLS)
    history += make_read_rounds(1, first_index=100)
    await proxy.send_chat(history, tools=TOOLS)
    assert not has_recall_tool(provider.last_request)

    clock.offset_seconds = TWO_HOURS
    await proxy.send_chat([*history, *make_read_rounds(10, first_index=200)], tools=TOOLS)
    assert has_recall_tool(provider.last_request)


# Rejections with an unknown cause


@pytest.mark.parametrize("settings", [{"window": 100_000, "budget": 4000}, {"budget": 4000}])
async def test_client_error_is_forwarded_and_leaves_the_plan_unchanged(start_runtime, provider, settings):
    rejected = reject_if(provider, lambda request: "seed" in request.body, "Bad seed.")
    proxy = start_runtime(**settings)
    history = make_session(15)
    await proxy.send_chat(history, tools=TOOLS)
    earlier_messages = provider.last_request.messages

    history += make_read_rounds(1, line_count=5, first_index=100)
    response = await proxy.send_chat(history, tools=TOOLS, seed=-1)
    assert (response.status, response.error_message) == (400, "Bad seed.")
    assert 2 <= len(rejected) <= 3

    assert (await start_runtime(**settings).send_chat(history, tools=TOOLS)).action == "reuse"
    assert provider.last_request.messages[: len(earlier_messages)] == earlier_messages
    assert has_recall_tool(provider.last_request)


async def test_rejected_unmodified_request_is_not_retried(start_runtime, provider):
    rejected = reject_if(provider, lambda _request: True, "No.")
    assert (await start_runtime(window=100_000).send_chat(make_session(10))).status == 400
    assert len(rejected) == 1


async def test_unrecognized_overflow_is_learned_on_its_second_occurrence(start_runtime, provider):
    rejected = reject_if(provider, lambda request: count_tokens(request) > 4000, "E_1042")
    proxy = start_runtime()
    await proxy.replay_session(make_session(20))
    await proxy.replay_session(make_other_session(10))
    assert len(rejected) == 2


async def test_single_unrecognized_rejection_sets_no_limit(start_runtime, provider):
    proxy = start_runtime()
    await proxy.send_chat(make_session(9))
    provider.queue_error(400, "E_1042")
    assert (await proxy.send_chat(make_session(10))).status == 200
    assert (await proxy.send_chat(make_other_session(30))).action == "pass"
