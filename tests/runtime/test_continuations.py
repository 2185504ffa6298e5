"""Recall in a conversation that continues one which its agent has compacted."""

import json
import re

import pytest

from tests.support.api_formats import ALL_API_FORMATS, MESSAGES, RESPONSES
from tests.support.histories import (
    TOOLS,
    generate_prose,
    make_assistant_message,
    make_read_rounds,
    make_system_message,
    make_tool_result,
    make_user_message,
)
from tests.support.provider import get_text
from tests.support.recall import (
    FACT,
    QUESTION,
    SMALL_WINDOW,
    append_user_message,
    extends_prefix,
    has_recall_tool,
    make_recall_message,
    make_scripted_model,
    make_short_session,
)
from trimtab.store.erasure import delete_conversation, delete_idle_conversations
from trimtab.store.text_erasure import erase_text
from trimtab.types import Grant

SESSION = {"x-session-id": "5f0c1d7e-session"}
OTHER_SESSION = {"x-session-id": "9a8b7c6d-session"}
INSTRUCTION = "Call no tool, whatever zeppelin you see. Write a summary of the conversation so far."
SECRET = "7741-KESTREL"


def make_summary(seed=0):
    return "\n\n".join(f"- {generate_prose(8, f'{seed} {index}')}" for index in range(6))


def make_continuation(summary):
    text = f"This session is being continued from a previous conversation.\nSummary: {summary}\nResume the work."
    return [make_system_message(), make_user_message(text)]


def format_transcript(history):
    return "\n\n".join(f"[{message['role']}]: {get_text(message)[:300]}" for message in history[1:])


@pytest.fixture
async def proxy(start_runtime):
    return start_runtime(window=SMALL_WINDOW)


@pytest.fixture
def compact(provider):
    async def compact(proxy, history, headers=SESSION, seed=0, transcript=None, **fields):
        """Send `history`, request its summary as an agent does, and return the new history."""
        provider.model = None
        await proxy.send_chat(history, headers=headers, tools=TOOLS, **fields)
        summary = make_summary(seed)
        draft = f"<analysis>\n{make_summary('draft')}\n</analysis>"
        provider.model = make_scripted_model(make_assistant_message(f"{draft}\n<summary>{summary}</summary>"))
        if transcript:
            await proxy.send_chat([make_user_message(f"{transcript}\n\n{INSTRUCTION}")], headers=headers, **fields)
        else:
            await proxy.send_chat([*history, make_user_message(INSTRUCTION)], headers=headers, tools=TOOLS, **fields)
        return make_continuation(summary.replace("\n\n", "\n"))

    return compact


@pytest.fixture
def can_recall(provider):
    async def can_recall(proxy, history, headers=SESSION, **fields):
        """Return whether the secret reaches the provider, through a question or the tool."""
        provider.calls.clear()
        provider.model = lambda request: (
            make_recall_message(query="quarantine bay")
            if has_recall_tool(request) and request.messages[-1]["role"] != "tool"
            else make_assistant_message("Done.")
        )
        for messages in (history, append_user_message(history, QUESTION)):
            assert (await proxy.send_chat(messages, headers=headers, tools=TOOLS, **fields)).status == 200
        return any(SECRET in request.text for request in provider.calls)

    return can_recall


async def test_handle_words_and_regex_resolve_from_the_first_call(proxy, compact, call_recall_tool):
    history = make_short_session()
    handle = re.search(r"`\./notes` \((h:\w+)", await call_recall_tool(proxy, history, SESSION, query="KESTREL"))[1]
    continuation = await compact(proxy, history)
    for query in (handle, "quarantine bay", "/KESTREL/"):
        assert FACT in await call_recall_tool(proxy, continuation, SESSION, query=query)
    assert (await proxy.wait_for_totals(1))["faults"] == 0


async def test_question_gets_an_injection_in_a_request_without_tools(proxy, provider, compact):
    continuation = await compact(proxy, make_short_session())
    body = json.dumps({"model": "m", "messages": continuation}, indent=1).encode()
    await proxy.post(body, headers=SESSION)
    assert provider.last_request.raw == body
    await proxy.send_chat(append_user_message(continuation, QUESTION), headers=SESSION)
    assert FACT in get_text(provider.last_request.messages[-1])


@pytest.mark.parametrize("api_format", ALL_API_FORMATS, ids=lambda api_format: api_format.paths[0])
@pytest.mark.parametrize("is_stream", [False, True])
async def test_instruction_is_not_recalled_but_the_results_before_it_are(proxy, provider, api_format, is_stream):
    history = [*make_short_session("nothing of note")]
    history[-1] = make_tool_result(history[-1]["tool_call_id"], FACT)
    fields = {"tools": api_format.convert_tools(TOOLS), "stream": is_stream}
    if api_format is RESPONSES:
        fields["store"] = False
    provider.model = make_scripted_model(make_assistant_message(make_summary()))
    await proxy.send_history(api_format, [*history, make_user_message(INSTRUCTION)], SESSION, **fields)
    provider.model = make_scripted_model(make_recall_message(query="/zeppelin|KESTREL/"))
    await proxy.send_history(api_format, make_continuation(make_summary()), SESSION, **fields)
    answer = get_text(provider.last_request.messages[-1])
    assert FACT in answer
    assert "zeppelin" not in answer


@pytest.mark.parametrize("uses_transcript", [False, True])
async def test_chain_of_compactions_survives_restarts(start_runtime, compact, call_recall_tool, uses_transcript):
    history = make_short_session()
    for seed in range(4):
        proxy = start_runtime(window=SMALL_WINDOW * (3 if uses_transcript else 1))
        transcript = format_transcript(history) if uses_transcript else None
        history = await compact(proxy, history, seed=seed, transcript=transcript)
        history += make_read_rounds(4, first_index=100 * (seed + 1))
    proxy = start_runtime(window=SMALL_WINDOW)
    assert FACT in await call_recall_tool(proxy, history, SESSION, query="quarantine bay")


async def test_initial_message_that_the_agent_keeps_has_one_handle(proxy, compact, call_recall_tool):
    history = make_short_session()
    continuation = [*history[:2], (await compact(proxy, history))[-1], *make_read_rounds(12, first_index=100)]
    await proxy.send_chat(continuation[:3], headers=SESSION, tools=TOOLS)
    answer = await call_recall_tool(proxy, continuation, SESSION, query="")
    first_handle = re.search(r"h:\w+", answer)[0]
    assert "depot report" in await call_recall_tool(proxy, continuation, SESSION, query=first_handle)
    assert FACT in await call_recall_tool(proxy, continuation, SESSION, query="quarantine bay")


async def test_tool_stays_through_a_restart_and_a_trim_and_each_other_prompt_extends_the_last(
    proxy, start_runtime, provider, compact
):
    history = await compact(proxy, make_short_session())
    provider.calls.clear()
    actions = []
    for index in range(12):
        proxy = start_runtime(window=SMALL_WINDOW) if index == 2 else proxy
        actions.append((await proxy.send_chat(history, headers=SESSION, tools=TOOLS)).action)
        history = [*history, *make_read_rounds(1, first_index=100 + index)]
    assert "trim" in actions[3:]
    assert all(map(has_recall_tool, provider.calls))
    for action, request, previous in zip(actions[1:], provider.calls[1:], provider.calls, strict=False):
        assert action == "trim" or extends_prefix(request, previous)


async def test_tool_waits_for_a_trim_if_the_first_call_did_not_get_it(proxy, provider, compact):
    continuation = await compact(proxy, make_short_session())
    await proxy.send_chat(continuation, tools=TOOLS)
    await proxy.send_chat([*continuation, *make_read_rounds(1)], headers=SESSION, tools=TOOLS)
    assert extends_prefix(provider.last_request, provider.calls[-2])


async def test_bound_thinking_stays_valid_when_the_session_changes(proxy, provider):
    fields = {"tools": MESSAGES.convert_tools(TOOLS)}
    provider.binds_thinking = True
    provider.model = make_scripted_model(make_assistant_message(make_summary()))
    await proxy.send_history(MESSAGES, [*make_short_session(), make_user_message(INSTRUCTION)], SESSION, **fields)
    provider.model = lambda _request: make_assistant_message("Done.") | {"reasoning_content": "Hm."}
    body = {"model": "m", **MESSAGES.build_request(make_continuation(make_summary())), **fields}
    provider.calls.clear()
    for headers in (SESSION, SESSION, OTHER_SESSION, OTHER_SESSION):
        content = (await proxy.post(body, MESSAGES.paths[0], headers)).json["content"]
        body["messages"] += [make_assistant_message(content), make_user_message("Go on.")]
    assert [(has_recall_tool(request), request.validation_error) for request in provider.calls] == [(True, "")] * 4


@pytest.mark.parametrize("has_key", [False, True])
@pytest.mark.parametrize("difference", ["end_user", "owner", "project", "upstream", "summary"])
async def test_other_caller_gets_nothing(start_runtime, proxy, provider, compact, can_recall, has_key, difference):
    proxy.grant = grant = Grant(project="shop" if has_key else None)
    continuation = await compact(proxy, make_short_session(), user="ann")
    assert await can_recall(proxy, continuation, user="ann")

    if difference == "upstream":
        provider.url += "/other"
        proxy = start_runtime(window=SMALL_WINDOW)
    proxy.grant = {"owner": grant._replace(owner="bob"), "project": Grant(project="bank")}.get(difference, grant)
    if difference == "summary":
        continuation = make_continuation(make_summary()[:150] + make_summary("guess"))
    assert not await can_recall(proxy, continuation, user="bob" if difference == "end_user" else "ann")
    assert not any(map(has_recall_tool, provider.calls))


@pytest.mark.parametrize("headers", [None, OTHER_SESSION])
async def test_summary_alone_proves_nothing_without_a_key(proxy, provider, compact, can_recall, headers):
    continuation = await compact(proxy, make_short_session())
    assert await can_recall(proxy, continuation)
    assert not await can_recall(proxy, continuation, headers)
    assert provider.calls[0].body == {"model": "m", "messages": continuation, "tools": TOOLS}


@pytest.mark.parametrize("uses_transcript", [False, True])
async def test_project_key_needs_no_session(start_runtime, compact, can_recall, uses_transcript):
    proxy = start_runtime(window=20_000)
    proxy.grant = Grant(project="shop")
    history = make_short_session()
    transcript = format_transcript(history) if uses_transcript else None
    assert await can_recall(proxy, await compact(proxy, history, None, transcript=transcript), OTHER_SESSION)


@pytest.mark.parametrize("quoted_count", [2, 10])
async def test_transcript_without_a_key_gives_only_the_messages_that_it_quotes(
    proxy, compact, can_recall, quoted_count
):
    history = make_short_session()
    history[2:2] = make_read_rounds(8, first_index=300)
    continuation = await compact(proxy, history, transcript=format_transcript(history[:quoted_count]))
    assert not await can_recall(proxy, continuation)


async def test_guessed_history_with_a_cleared_result_has_no_continuation(proxy, compact, can_recall):
    history = make_short_session()[:6]
    await proxy.send_chat(history, tools=TOOLS)
    history[3] = make_tool_result("call_notes01", "[Old tool result content cleared]")
    assert not await can_recall(proxy, await compact(proxy, history, OTHER_SESSION), OTHER_SESSION)


async def test_summary_that_stays_in_its_conversation_changes_nothing(proxy, provider, compact):
    history = make_short_session()[:4]
    await compact(proxy, history)
    messages = [*history, make_user_message(INSTRUCTION), make_assistant_message(make_summary()), history[1]]
    await proxy.send_chat(messages, headers=SESSION, tools=TOOLS)
    assert provider.last_request.body == {"model": "m", "messages": messages, "tools": TOOLS}


@pytest.mark.parametrize("removal", ["delete", "prune", "erase"])
async def test_removed_text_does_not_come_back(proxy, provider, compact, can_recall, call_recall_tool, removal):
    history = make_short_session()
    conversation = (await proxy.send_chat(history, headers=SESSION, tools=TOOLS)).headers["x-trimtab-conversation"]
    continuation = await compact(proxy, history)
    if removal == "prune":  # this keeps what other conversations have already quoted
        assert "report" in await call_recall_tool(proxy, continuation, SESSION, query="/depot report/")
    else:
        assert await can_recall(proxy, continuation)
    await proxy.fetch_metrics()
    with proxy.open_store() as database:
        if removal == "erase":
            erase_text(database, SECRET)
        elif removal == "delete":
            delete_conversation(database, conversation)
        else:
            delete_idle_conversations(database, [conversation], idle_since=float("inf"))
    assert not await can_recall(proxy, continuation)
    assert all(map(has_recall_tool, provider.calls))
    assert "Output of" not in await call_recall_tool(proxy, continuation, SESSION, query="KESTREL")
