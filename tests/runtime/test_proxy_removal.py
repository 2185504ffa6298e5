"""After an internal tool round, the client's history is valid both through the proxy and without it."""

import anthropic
import pytest

from tests.support.api_formats import MESSAGES, RESPONSES
from tests.support.histories import make_assistant_message, make_read_rounds, make_user_message
from tests.support.recall import (
    FACT,
    RECALL_TOOL_NAME,
    SMALL_WINDOW,
    extends_prefix,
    make_recall_message,
    make_scripted_model,
    make_session_with_fact,
    make_short_session,
)
from tests.support.sdk_agent import (
    CLIENT_CALL,
    CLIENT_CALL_MESSAGE,
    CLIENT_RESULT,
    SdkAgent,
    add_reasoning,
    parametrize_format_and_streaming,
)
from tests.support.stored_responses import enable_stored_responses
from trimtab.formats.base import EMPTY_RESPONSE_TEXT

RECALL = make_recall_message(query="quarantine bay")
ANSWER = make_assistant_message("Found.")
NEXT_USER_MESSAGE = make_user_message("Go on.")
SCENARIOS = {
    "answer": [RECALL, ANSWER],
    "client call": [RECALL, CLIENT_CALL_MESSAGE],
    "preamble": [RECALL | {"content": "Looking."}, make_recall_message("call_recall2", query="/KESTREL/"), ANSWER],
    "client call second": [RECALL | {"tool_calls": [*RECALL["tool_calls"], CLIENT_CALL]}, CLIENT_CALL_MESSAGE],
    "client call first": [RECALL | {"tool_calls": [CLIENT_CALL, *RECALL["tool_calls"]]}, CLIENT_CALL_MESSAGE],
}


@pytest.fixture(autouse=True)
def stored_responses(monkeypatch):
    return enable_stored_responses(monkeypatch)


@pytest.fixture
async def proxy(start_proxy):
    return await start_proxy(window=SMALL_WINDOW)


async def run_scenario(agent, proxy, provider, scenario):
    """Get one response through `proxy`, and append the client's next message to the history."""
    provider.model = make_scripted_model(*map(add_reasoning, SCENARIOS[scenario]))
    call_ids = (await agent.send_request(proxy)).call_ids
    assert call_ids == ([CLIENT_CALL["id"]] if "client call" in scenario else [])
    agent.add_message(CLIENT_RESULT if call_ids else NEXT_USER_MESSAGE)
    provider.model = None


async def assert_valid_without_proxy(agent, provider):
    provider.window = 10**9
    assert (await agent.fork().send_request(provider)).words == ["Done."]


async def assert_round_is_replayed(agent, proxy, provider, previous_request):
    await agent.send_request(proxy)
    assert extends_prefix(provider.last_request, previous_request)
    assert FACT in provider.last_request.text
    assert [request.validation_error for request in provider.calls if request.validation_error] == []


@parametrize_format_and_streaming
@pytest.mark.parametrize("scenario", SCENARIOS)
async def test_history_is_valid_with_and_without_the_proxy(
    proxy, start_proxy, provider, api_format, is_streaming, scenario
):
    agent = SdkAgent(api_format, is_streaming, make_short_session())
    await run_scenario(agent, proxy, provider, scenario)
    previous_request = provider.last_request
    await assert_valid_without_proxy(agent, provider)
    assert RECALL_TOOL_NAME not in provider.last_request.raw.decode()
    provider.binds_thinking = True
    await assert_round_is_replayed(agent, await start_proxy(window=SMALL_WINDOW), provider, previous_request)


@pytest.mark.parametrize("is_streaming", [False, True])
@pytest.mark.parametrize("scenario", SCENARIOS)
async def test_stored_response_is_valid_as_items_references_and_previous_response(
    proxy, provider, is_streaming, scenario
):
    agent = SdkAgent(RESPONSES, is_streaming, make_short_session())
    del agent.body["store"]
    initial_items = list(agent.history)
    await run_scenario(agent, proxy, provider, scenario)
    previous_request = provider.last_request
    new_item = agent.history[-1]
    await assert_valid_without_proxy(agent, provider)

    references = [{"type": "item_reference", "id": item.id} for item in agent.sdk_response.output]
    for server in (provider, proxy):
        for request_fields in (
            {"input": [*initial_items, *references, new_item]},
            {"input": [new_item], "previous_response_id": agent.sdk_response.id},
        ):
            other_agent = agent.fork()
            other_agent.body |= {"store": True, **request_fields}
            assert (await other_agent.send_request(server)).words == ["Done."]
            assert FACT in provider.last_request.text
    await assert_round_is_replayed(agent, proxy, provider, previous_request)


@parametrize_format_and_streaming
async def test_response_with_only_internal_calls_is_valid_without_the_proxy(proxy, provider, api_format, is_streaming):
    def call_again(_request):
        return add_reasoning(make_recall_message(f"call_again{len(provider.calls)}", query="bay"))

    provider.model = call_again
    agent = SdkAgent(api_format, is_streaming, make_short_session())
    response = await agent.send_request(proxy)
    assert response.words == ([] if api_format is RESPONSES else EMPTY_RESPONSE_TEXT.split())
    agent.add_message(NEXT_USER_MESSAGE)
    provider.model = None
    await assert_valid_without_proxy(agent, provider)
    assert (await agent.send_request(proxy)).words == ["Done."]


@pytest.mark.parametrize("scenario", ["answer", "client call second"])
async def test_reasoning_without_its_internal_call_is_removed_when_the_round_is_not_stored(
    start_proxy, provider, scenario
):
    """Version 0.1.0 removed only the internal calls from a response."""
    proxy = await start_proxy()
    provider.model = make_scripted_model(*map(add_reasoning, SCENARIOS[scenario]))
    agent = SdkAgent(RESPONSES, False, make_session_with_fact(round_count=1))
    output = []
    for _ in range(2 if scenario == "answer" else 1):
        output += (await proxy.post(agent.body, RESPONSES.paths[0])).json["output"]
    agent.history.extend(item for item in output if item.get("name") != RECALL_TOOL_NAME)
    agent.add_message(NEXT_USER_MESSAGE if scenario == "answer" else CLIENT_RESULT)
    provider.model = None
    for _ in range(2):
        assert (await agent.send_request(proxy)).words == ["Done."]
        agent.add_message(NEXT_USER_MESSAGE)
    assert sum("required following item" in request.validation_error for request in provider.calls) == 1


def remove_thinking(history):
    for message in history:
        message["content"] = [block for block in message["content"] if block["type"] != "thinking"]


@pytest.mark.parametrize("edit", ["none", "memory", "trim", "internal round"])
async def test_bound_thinking_after_an_edit_must_be_removed_with_the_proxy(proxy, provider, edit):
    provider.binds_thinking = True
    if edit == "memory":
        assert proxy.run_cli("memory", "save", "Always run the linter first.", "--project", "depot").exit_code == 0
        proxy.url = proxy.run_cli("url", "--project", "depot", "--port", proxy.url.rpartition(":")[2]).stdout.strip()
    agent = SdkAgent(MESSAGES, True, make_session_with_fact(round_count=1))
    provider.model = make_scripted_model(add_reasoning(make_assistant_message("Ready.")))
    await agent.send_request(proxy)
    agent.add_message(NEXT_USER_MESSAGE)
    if edit in ("trim", "internal round"):
        for message in make_read_rounds(12, first_index=1):
            agent.add_message(message)
    responses = [RECALL, ANSWER] if edit == "internal round" else [ANSWER]
    provider.model = make_scripted_model(*map(add_reasoning, responses))
    await agent.send_request(proxy)
    agent.add_message(NEXT_USER_MESSAGE)
    if edit != "none":
        with pytest.raises(anthropic.BadRequestError, match="bound to a different conversation"):
            await assert_valid_without_proxy(agent, provider)
        remove_thinking(agent.history if edit == "memory" else agent.history[-2:])
    await assert_valid_without_proxy(agent, provider)
    assert ("thinking" in provider.last_request.raw.decode()) == (edit != "memory")
