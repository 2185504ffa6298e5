"""When tools that fit the window are deferred to lower the bill."""

import pytest

from tests.support.api_formats import CHAT, MESSAGES, RESPONSES
from tests.support.engine import EngineSession
from tests.support.histories import make_system_message, make_tool_round, make_user_message
from tests.support.tools import SEARCH_TOOL_NAME, list_tool_names, make_function, make_server_tools
from trimtab.upstreams import BUILTIN_UPSTREAMS, parse_upstream

READ_TOOL = make_function("read", word_count=20)
PORT_TOOLS = make_server_tools()
RAIL_TOOLS = make_server_tools("mcp__rail__")
GREETING = [make_system_message(), make_user_message("hi")]


def create_session(api_format=CHAT, upstream=None, **settings):
    options = {"upstream": parse_upstream(upstream, BUILTIN_UPSTREAMS[upstream])} if upstream else {}
    return EngineSession(api_format, window=400_000, recall="off", **options, **settings)


def list_prefix_names(session, api_format, tools, messages=GREETING, **fields):
    request = session.send_messages(messages, tools=api_format.convert_tools(tools), **fields).request
    names = list_tool_names(request)
    return [name for name, tool in zip(names, request.body["tools"], strict=True) if not tool.get("defer_loading")]


def test_large_server_of_a_coding_agent_is_deferred():
    assert list_prefix_names(create_session(), CHAT, [READ_TOOL, *PORT_TOOLS]) == ["read", SEARCH_TOOL_NAME]


@pytest.mark.parametrize(
    ("api_format", "settings", "tools", "fields"),
    [
        pytest.param(CHAT, {}, [READ_TOOL, *PORT_TOOLS[:25]], {}, id="small server"),
        pytest.param(CHAT, {}, PORT_TOOLS, {}, id="no tool for commands or files"),
        pytest.param(CHAT, {"upstream": "llamacpp"}, [READ_TOOL, *PORT_TOOLS], {}, id="free model"),
        pytest.param(CHAT, {"preset": "full"}, [READ_TOOL, *PORT_TOOLS], {}, id="full preset"),
        pytest.param(CHAT, {"mode": "manual"}, [READ_TOOL, *PORT_TOOLS], {}, id="manual mode"),
        pytest.param(RESPONSES, {}, [READ_TOOL, *PORT_TOOLS], {"store": True}, id="stored response"),
        pytest.param(MESSAGES, {}, [READ_TOOL, *PORT_TOOLS], {"model": "claude-opus-5-6"}, id="bound thinking"),
    ],
)
def test_tools_stay_where_the_saving_is_doubtful(api_format, settings, tools, fields):
    assert len(list_prefix_names(create_session(api_format, **settings), api_format, tools, **fields)) == len(tools)


@pytest.mark.parametrize(
    ("model", "is_deferred"),
    [("claude-sonnet-4-5", True), ("claude-opus-5-6", True), ("claude-sonnet-4-20250514", False)],
)
def test_small_server_is_deferred_if_the_model_appends_tools(model, is_deferred):
    session = create_session(MESSAGES, "anthropic")
    names = list_prefix_names(session, MESSAGES, [READ_TOOL, *PORT_TOOLS[:25]], model=model)
    assert (names == ["read", SEARCH_TOOL_NAME]) == is_deferred


@pytest.mark.parametrize(("rail_tool_count", "loaded_count"), [(60, 60), (10, 70)])
def test_load_brings_the_whole_server_and_a_remainder_that_saves_little(rail_tool_count, loaded_count):
    session, tools = create_session(), [READ_TOOL, *PORT_TOOLS, *RAIL_TOOLS[:rail_tool_count]]
    list_prefix_names(session, CHAT, tools)
    messages = [*GREETING, *make_tool_round("call_1", "mcp__port__weigh_pallet", {}, "4 t")]
    expected_names = [tool["function"]["name"] for tool in tools[: 1 + loaded_count]]
    assert list_prefix_names(session, CHAT, tools, messages) == [*expected_names, SEARCH_TOOL_NAME]
