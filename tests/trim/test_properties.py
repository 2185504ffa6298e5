"""The invariants of trimming, checked over generated conversations and windows."""

import json
import os
import random
import re

from tests.support.api_formats import OLLAMA
from tests.support.histories import TOOLS, generate_random_session, list_request_histories, make_replay_model
from tests.support.provider import collect_role_transitions, count_prompt_tokens, get_text
from tests.support.seeds import parametrize_seed_and_format

SEED_COUNT = int(os.environ.get("PROPERTY_SEEDS", "12"))  # twelve cover each API format with each kind of window

# The role transitions that a trim may add, besides those in the client's history.
COMMON_TRANSITIONS = {("system", "system"), ("system", "user"), ("user", "assistant")}
INLINE_SYSTEM_TRANSITIONS = COMMON_TRANSITIONS | {("user", "system"), ("system", "assistant")}


def serialize_as_prefix(messages):
    """Return `messages` as JSON, without cache breakpoints and without the closing bracket."""
    return re.sub(r', "cache_control": \{.*?\}', "", json.dumps(messages)).removesuffix("]")


def list_calls(messages):
    return [call for message in messages for call in message.get("tool_calls", [])]


def assert_valid_request(request, history, api_format, window):
    """Assert that the upstream `request` fits, and preserves the structure and the newest messages of `history`."""
    original = api_format.to_chat_messages(api_format.build_request(history))
    assert not request.has_overflowed
    assert request.messages[0] == original[0]
    assert request.tools[: len(TOOLS)] == TOOLS
    added_transitions = COMMON_TRANSITIONS if api_format.name == "chat" else INLINE_SYSTEM_TRANSITIONS
    assert collect_role_transitions(request.messages) <= collect_role_transitions(original) | added_transitions
    original_calls = list_calls(original)
    assert all(call in original_calls for call in list_calls(request.messages))
    last_user_message = next(message for message in reversed(history) if message["role"] == "user")
    for message in (last_user_message, history[-1]):
        if count_prompt_tokens({"messages": [message]}) < window / 12:
            assert get_text(message) in request.text


@parametrize_seed_and_format(SEED_COUNT)
async def test_every_prompt_fits_is_valid_and_keeps_its_prefix(start_proxy, provider, seed, api_format):
    rng = random.Random(seed)
    window = rng.choice((2048, 4096, 8192, 16_384))
    settings = {"preset": rng.choice(("balanced", "thrifty", "full"))}
    if seed % 4:  # otherwise the proxy has to learn the window from the provider's errors
        settings["window"] = window
    output_limit = rng.choice((None, 100, window // 4, window))
    fields = {"tools": TOOLS, "stream": seed % 2 == 0, api_format.output_limit_field: output_limit}
    if api_format is OLLAMA:
        fields["options"] = {"num_predict": output_limit, "num_ctx": settings.pop("window", None)}
    provider.window = window
    provider.binds_thinking = True
    proxy = await start_proxy(**settings)

    messages = generate_random_session(seed, window)
    histories = list_request_histories(messages)
    previous_prompt = ""
    handles = set()
    for history in histories:
        provider.model = make_replay_model(messages, history)
        response = await proxy.send_history(api_format, history, **fields)
        assert response.status == 200, response.raw
        assert response.action != "fallback"
        assert_valid_request(provider.last_request, history, api_format, window)
        prompt = serialize_as_prefix(provider.last_request.messages)
        assert response.action == "trim" or prompt.startswith(previous_prompt)
        previous_prompt = prompt
        handles.update(re.findall(r"h:[0-9a-f]{8}", provider.last_request.text))

    assert provider.overflow_count <= len(histories) // 4
    # With Messages, one rejection teaches the proxy that the model binds its thinking.
    max_invalid_count = 1 if api_format.name == "messages" else 0
    assert sum(bool(request.validation_error) for request in provider.calls) <= max_invalid_count
    assert (await proxy.wait_for_totals(len(histories)))["faults"] == 0
    for handle in rng.sample(sorted(handles), min(len(handles), 3)):
        assert proxy.run_cli("show", handle).exit_code == 0
