"""Which of the client's tools a prompt declares, and when that changes."""

import json
import random
from dataclasses import replace
from itertools import pairwise

import pytest

from tests.support.api_formats import ALL_API_FORMATS, CACHE_BREAKPOINT, CHAT, MESSAGES, RESPONSES
from tests.support.engine import EngineSession
from tests.support.histories import (
    generate_prose,
    make_assistant_message,
    make_read_rounds,
    make_system_message,
    make_tool_round,
    make_user_message,
)
from tests.support.recall import RECALL_TOOL_NAME, extends_prefix
from tests.support.tools import SEARCH_TOOL_NAME, list_tool_names, make_function, make_server_tools
from trimtab.errors import CallError
from trimtab.tokens.profile import ChangeLevel

WINDOW = 16_384
TOOLS = [make_function("read", word_count=20), make_function("deploy", word_count=20), *make_server_tools()]
GREETING = [make_system_message(), make_user_message("hi")]
WEIGH = "mcp__port__weigh_pallet"

parametrize_formats = pytest.mark.parametrize("api_format", ALL_API_FORMATS, ids=lambda api_format: api_format.name)


def list_client_names(result):
    return [name for name in list_tool_names(result.request) if name not in (SEARCH_TOOL_NAME, RECALL_TOOL_NAME)]


def send_once(messages, tools=TOOLS, **fields):
    return EngineSession(window=WINDOW).send_messages(messages, tools=tools, **fields)


@parametrize_formats
@pytest.mark.parametrize("window", [8192, WINDOW])
def test_greeting_fits_with_the_agents_own_tools_and_a_list_of_the_others(api_format, window):
    result = EngineSession(api_format, window=window).send_messages(GREETING, tools=api_format.convert_tools(TOOLS))
    assert list_client_names(result) == ["read", "deploy"]
    assert "mcp__port__{create_berth, create_crane, " in json.dumps(result.request.body["tools"])
    assert result.prompt.size.tokens < 1500 < window < result.prompt.received_tokens


@pytest.mark.parametrize(
    ("settings", "tools"),
    [
        ({"window": 200_000}, TOOLS[:30]),
        ({}, TOOLS[:30]),
        ({"window": WINDOW}, TOOLS[:12]),
        ({"window": 32_000, "tool_deferral": "off"}, TOOLS),
        ({"window": 32_000, "mode": "shadow"}, TOOLS),
        ({"window": 40_000, "mode": "manual"}, TOOLS),
        ({"window": 32_000}, [*TOOLS, make_function(SEARCH_TOOL_NAME)]),
    ],
)
def test_request_is_unchanged_where_deferral_does_not_apply(settings, tools):
    result = EngineSession(recall="off", **settings).send_messages(GREETING, tools=tools)
    assert result.prompt.body == result.state.call.body
    assert result.prompt.internal_tool_names == ()


@pytest.mark.parametrize(
    ("messages", "fields"),
    [
        ([make_user_message(f"Use {WEIGH}.")], {}),
        ([make_system_message(f"Prefer `{WEIGH}`."), make_user_message("hi")], {}),
        ([make_user_message("Weigh the pallets.")], {}),
        ([*GREETING, *make_tool_round("call_1", WEIGH, {}, "4 t"), *make_read_rounds(2)], {}),
        (GREETING, {"tool_choice": {"type": "function", "function": {"name": WEIGH}}}),
    ],
    ids=["user", "system", "relevant", "called", "chosen"],
)
def test_needed_tool_is_loaded_from_the_start(messages, fields):
    assert list_client_names(send_once(messages, **fields)) == ["read", "deploy", WEIGH]


def test_list_of_all_names_loads_none():
    listing = ", ".join(tool["function"]["name"] for tool in TOOLS)
    assert list_client_names(send_once([make_system_message(listing), make_user_message("hi")])) == ["read", "deploy"]


@parametrize_formats
def test_selection_changes_only_for_a_call_to_a_deferred_tool(api_format):
    messages = [*GREETING, *make_read_rounds(20), *make_tool_round("call_weigh", WEIGH, {}, "4 t")]
    messages += make_read_rounds(20, first_index=20)
    results = EngineSession(api_format, window=WINDOW).replay_session(messages, tools=api_format.convert_tools(TOOLS))
    changes = [
        later
        for earlier, later in pairwise(results)
        if list_tool_names(earlier.request) != list_tool_names(later.request)
    ]
    assert changes == [results[21]]
    assert WEIGH in list_client_names(results[-1])
    assert any(result.action == "trim" for result in results[22:])
    for earlier, later in pairwise(results):
        assert later.action == "trim" or later is results[21] or extends_prefix(later.request, earlier.request)


def test_later_message_loads_a_tool_by_its_name_but_not_by_its_topic():
    session = EngineSession(window=WINDOW)
    session.send_messages(GREETING, tools=TOOLS)
    messages = [*GREETING, make_assistant_message("Hello."), make_user_message("Weigh the pallets.")]
    assert WEIGH not in list_client_names(session.send_messages(messages, tools=TOOLS))
    messages += [make_assistant_message("How?"), make_user_message(f"With {WEIGH}.")]
    assert WEIGH in list_client_names(session.send_messages(messages, tools=TOOLS))


def test_deferral_ends_when_the_client_removes_its_server():
    session = EngineSession(window=WINDOW)
    session.send_messages(GREETING, tools=TOOLS)
    result = session.send_messages([*GREETING, *make_read_rounds(1)], tools=TOOLS[:4])
    assert result.prompt.body == result.state.call.body
    assert result.state.checkpoint.injections == ()


@parametrize_formats
@pytest.mark.parametrize("seed", range(2))
def test_any_sequence_of_calls_fits_and_declares_the_last_called_tool(api_format, seed):
    generator = random.Random(seed)
    session = EngineSession(api_format, window=generator.choice([6000, 8192, WINDOW]))
    messages, tools = list(GREETING), api_format.convert_tools(TOOLS)
    for step in range(16):
        name = generator.choice(TOOLS)["function"]["name"]
        messages += make_tool_round(f"call_{step:08}", name, {}, f"Result {step}: {generate_prose(150, step)}")
        result = session.send_messages(messages, tools=tools)
        assert name in list_client_names(result)
        assert f"Result {step}:" in result.request.text
        assert session.send_messages(messages, tools=tools).request.body["tools"] == result.request.body["tools"]


def test_breakpoint_on_a_deferred_tool_moves_to_the_search_tool():
    *tools, last_tool = MESSAGES.convert_tools(TOOLS)
    result = EngineSession(MESSAGES, window=WINDOW).send_messages(
        GREETING, tools=[*tools, last_tool | CACHE_BREAKPOINT]
    )
    assert [tool["name"] for tool in result.request.body["tools"] if "cache_control" in tool] == [SEARCH_TOOL_NAME]


def test_tools_that_the_provider_defines_defers_or_calls_from_a_script_stay():
    kept_tools = [
        {"type": "web_search_20250305", "name": "web_search"},
        {"name": "mcp__port__a", "input_schema": {}, "defer_loading": True},
        {"name": "mcp__port__b", "input_schema": {}, "allowed_callers": ["code_execution_20250825"]},
    ]
    tools = [*kept_tools, *MESSAGES.convert_tools(TOOLS)]
    result = EngineSession(MESSAGES, window=WINDOW).send_messages(GREETING, tools=tools)
    assert result.request.body["tools"][:3] == kept_tools
    assert WEIGH not in list_client_names(result)


def test_tool_that_a_reference_names_is_never_deferred_again():
    session, tools = EngineSession(MESSAGES, window=8192), MESSAGES.convert_tools(TOOLS)
    messages = [*GREETING, *make_tool_round("call_search", "read", {}, "REFERENCE")]
    for step, tool in enumerate(TOOLS[2:22]):
        messages += make_tool_round(f"call_{step}", tool["function"]["name"], {}, "Done.")
    turns = MESSAGES.build_request(messages)["messages"]
    turns[2]["content"][0]["content"] = [{"type": "tool_reference", "tool_name": WEIGH}]
    for length in range(1, len(turns) + 1, 2):
        state = session.create_state(GREETING, tools=tools, messages=turns[:length])
        names = list_client_names(session.send_state(state))
        assert (WEIGH in names) == (length > 1)
    assert TOOLS[2]["function"]["name"] not in names


def test_namespace_keeps_only_its_loaded_members():
    members = RESPONSES.convert_tools(TOOLS)
    tools = [
        {"type": "namespace", "name": "first", "description": "", "tools": members[:30]},
        {"type": "namespace", "name": "second", "description": "", "tools": members[30:]},
    ]
    result = EngineSession(RESPONSES, window=WINDOW).send_messages(GREETING, tools=tools)
    assert list_client_names(result) == ["first"]
    assert result.request.body["tools"][0] == tools[0] | {"tools": members[:2]}


def test_conversation_that_gets_no_injections_defers_only_to_fit():
    for window, is_deferring in ((WINDOW, True), (40_000, False)):
        session = EngineSession(CHAT, window=window)
        state = replace(session.create_state(GREETING, tools=TOOLS), change_level=ChangeLevel.NO_INJECTIONS)
        assert (SEARCH_TOOL_NAME in list_tool_names(session.send_state(state).request)) == is_deferring


@pytest.mark.parametrize(
    ("settings", "fields", "reason"),
    [({"tool_deferral": "off"}, {}, "`tool_deferral` is off"), ({}, {"n": 2}, "cannot defer them in this request")],
)
def test_error_says_why_the_tools_were_not_deferred(settings, fields, reason):
    with pytest.raises(CallError, match=reason):
        EngineSession(window=8192, **settings).send_messages(GREETING, tools=TOOLS, **fields)
