"""The real Claude Code, with an MCP server of 60 tools, against the limits of a real llama.cpp server."""

import json
import sys
from pathlib import Path

import pytest
from aiohttp import web

from tests.real.conftest import run_llama_server
from tests.real.test_agents import parametrize_agents, sandbox, set_up_claude  # noqa: F401
from tests.support.api_formats import make_tool_call
from tests.support.histories import make_assistant_message
from tests.support.proxy import TRIMTAB_EXECUTABLE
from tests.support.summaries import is_summary_request, make_summary_text
from tests.support.tools import list_tool_names, make_search_message, make_server_tools

pytestmark = pytest.mark.agents

MCP_TOOL_NAME = "mcp__port__weigh_pallet"


class ToolLoadingModel:
    """Makes each of `calls` in turn, after it has loaded the tool with the agent's search or with Trimtab's."""

    def __init__(self, calls):
        self.remaining_calls = list(calls)  # each is a tool's name, its arguments and a text in its result
        self._expected_text = ""
        self._call_count = 0

    def __call__(self, request):
        names = list_tool_names(request)
        if is_summary_request(request) or not names:
            return make_assistant_message(make_summary_text(1))
        if self._expected_text not in request.text:
            return make_assistant_message(f"The prompt lacks {self._expected_text}")
        self._expected_text = ""
        if not self.remaining_calls:
            return make_assistant_message("ALL DONE")
        self._call_count += 1
        call_id = f"call_{self._call_count:08}"
        name, arguments, expected_text = self.remaining_calls[0]
        if name in names:
            self.remaining_calls.pop(0)
        elif name.startswith("mcp__") and "ToolSearch" in json.dumps(request.body["tools"]):
            name, arguments, expected_text = "ToolSearch", {"query": f"select:{name}"}, f"Loaded the tool {name}."
        else:
            return make_search_message(name, call_id)
        self._expected_text = expected_text
        return make_assistant_message(None) | {"tool_calls": [make_tool_call(call_id, name, json.dumps(arguments))]}


@pytest.fixture(params=[16_384, 8192])
async def llama_provider(request, provider, http):
    """The mock provider, with the listing, the token counts and the rejections of a real server.

    The model that this server can run in a test is too small to use tools, so the responses come from the mock.
    """
    window, complete_with_mock = request.param, provider.complete

    async def complete_within_limits(http_request, model_request):
        async with http.post(f"{url}/v1/messages/count_tokens", json=model_request.body) as response:
            token_count = (await response.json()).get("input_tokens", window)
        if token_count < window:
            provider.adjust_usage = lambda _mock_count: token_count
            return await complete_with_mock(http_request, model_request)
        async with http.post(f"{url}/v1/messages", json=model_request.body) as response:
            model_request.validation_error = await response.text()
            return web.json_response(text=model_request.validation_error, status=response.status)

    with run_llama_server(window) as url:
        for path in ("/v1/models", "/props"):
            async with http.get(url + path) as response:
                provider.routes[path] = await response.json()
        provider.complete = complete_within_limits
        yield provider


def set_up_task(agent_sandbox, provider):
    functions = [tool["function"] for tool in make_server_tools(prefix="")]
    tools = [
        {"name": each["name"], "description": each["description"], "inputSchema": each["parameters"]}
        for each in functions
    ]
    tools_path = agent_sandbox.write_config("tools.json", json.dumps(tools))
    server = {"command": sys.executable, "args": [str(Path(__file__).with_name("mcp_server.py")), str(tools_path)]}
    command = set_up_claude(agent_sandbox, provider.url)
    return [*command, "mcp__port", "--model", "smol", "--mcp-config", json.dumps({"mcpServers": {"port": server}})]


@pytest.mark.parametrize("uses_own_search", [True, False])
async def test_claude_code_completes_a_task(uses_own_search, llama_provider, sandbox):  # noqa: F811
    provider = llama_provider
    command = set_up_task(sandbox, provider)
    sandbox.env["ENABLE_TOOL_SEARCH"] = json.dumps(uses_own_search)
    reads = [("Bash", {"command": f"cat part{step}.txt"}, f"end of part {step}") for step in range(1, 7)]
    provider.model = model = ToolLoadingModel([*reads[:3], (MCP_TOOL_NAME, {"id": "7"}, "returned 7741"), *reads[3:]])

    stdout, _ = await sandbox.run_agent(command)

    assert b"ALL DONE" in stdout
    assert model.remaining_calls == []
    assert [request.validation_error for request in provider.calls if request.validation_error] == []
    assert not any(b"defer_loading" in request.raw for request in provider.calls)
    totals = await sandbox.query_json("status")
    assert (totals["errors"], totals["faults"]) == (0, 0)


@parametrize_agents
async def test_agent_shows_why_its_request_cannot_fit(set_up_agent, provider, sandbox):  # noqa: F811
    command = set_up_agent(sandbox, provider.url)
    stdout, _ = await sandbox.run_process(
        "sh", "-c", '"$@" 2>&1; true', "sh", TRIMTAB_EXECUTABLE, "run", "--window", "300", "--", *command
    )
    assert b"the system prompt and tools alone take about" in stdout
