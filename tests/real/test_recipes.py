"""Continue and Cline, set up as docs/clients.md says, complete a task that exceeds the window."""

import shlex

import pytest

from tests.real.test_agents import NODE_MODULES, TASK, sandbox  # noqa: F401
from tests.support.histories import make_assistant_message, make_call_message
from tests.support.provider import MockPromptCache
from tests.support.recall import RECALL_TOOL_NAME, make_recall_message
from tests.support.recipes import read_recipe
from tests.support.summaries import is_summary_request, make_summary_text

pytestmark = pytest.mark.agents

WINDOW = 16_000
STEP_COUNT = 20
RECALL_STEP = 15


class FileReadingModel:
    """Runs one shell command in each step, and calls the recall tool once."""

    def __init__(self):
        self.step = 0
        self._has_recalled = False

    def __call__(self, request):
        if is_summary_request(request):
            return make_assistant_message(make_summary_text(1))
        tool_names = [tool["function"]["name"] for tool in request.tools]
        if self.step == STEP_COUNT and "submit_and_exit" in tool_names:
            return make_call_message(("call_submit", "submit_and_exit", {"summary": "ALL READ now", "verified": True}))
        if self.step == STEP_COUNT:
            return make_assistant_message("ALL READ")
        if self.step == RECALL_STEP and not self._has_recalled:
            self._has_recalled = True
            assert RECALL_TOOL_NAME in tool_names
            return make_recall_message(query="end of part 2")
        self.step += 1
        command = f"tail -n 100 part{self.step}.txt"
        call = ("Bash", {"command": command}) if "Bash" in tool_names else ("run_commands", {"commands": [command]})
        return make_call_message((f"call_{self.step:08}", *call))


async def run_continue(sandbox, proxy):  # noqa: F811
    sandbox.write_config(".continue/config.yaml", read_recipe("Continue", proxy))
    stdout, _ = await sandbox.run_process(NODE_MODULES / ".bin/cn", "--auto", "--print", TASK)
    return stdout


async def run_cline(sandbox, proxy):  # noqa: F811
    sandbox.env["OPENAI_API_KEY"] = "made-up"
    sandbox.env["PATH"] += f":{NODE_MODULES / '.bin'}"
    script = f"{read_recipe('Cline', proxy).strip()} {shlex.quote(TASK)}"
    stdout, _ = await sandbox.run_process("/bin/sh", "-ec", script)
    return stdout


@pytest.mark.parametrize("run_agent", [run_continue, run_cline], ids=["continue", "cline"])
async def test_a_recipe_completes_a_task_that_exceeds_the_window(sandbox, start_proxy, provider, run_agent):  # noqa: F811
    provider.model = FileReadingModel()
    provider.cache = MockPromptCache()
    upstreams = dict.fromkeys(("openai", "ollama"), provider.url)
    proxy = await start_proxy(window=WINDOW, summariser=["auto"], upstreams=upstreams)

    assert b"ALL READ" in await run_agent(sandbox, proxy)

    assert not any(request.validation_error or request.has_overflowed for request in provider.calls)
    totals = await proxy.wait_for_totals(STEP_COUNT + 1)
    assert (totals["errors"], totals["faults"], totals["recall_calls"]) == (0, 0, 1)
    assert [miss["cause"] for miss in totals["misses"]] == ["trim"]
    (conversation,) = totals["recent"]
    assert conversation["tokens_received"] > 2 * WINDOW
    assert TASK in provider.last_request.text
