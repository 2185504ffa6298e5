"""Real agents complete tasks through `trimtab run`, against a strict mock provider with a scripted model."""

import asyncio
import json
import os
import re
import shutil
import socket
import sqlite3
import subprocess
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import pytest

from tests.support.api_formats import make_tool_call
from tests.support.histories import generate_code, make_assistant_message
from tests.support.provider import MockPromptCache, get_text
from tests.support.proxy import TRIMTAB_EXECUTABLE
from tests.support.recall import RECALL_TOOL_NAME, make_recall_message, serialize_cached_prefix
from tests.support.summaries import is_summary_request, list_summary_numbers, make_summary_text

pytestmark = pytest.mark.agents

NODE_MODULES = Path(__file__).parents[2] / ".cache/agents/node_modules"
PIPES = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
TIMEOUT_SECONDS = 300
TASK = "Read every part of the ledger, one at a time."
WINDOW = 40_000
STEP_COUNT = 64
PART_LINE_COUNT = 210
RECALL_STEPS = (40, 41, 42, 43, 44, 45)  # after each, the model calls only the recall tool
PARALLEL_RECALL_STEPS = (50, 51)  # in each, it calls the recall tool together with the shell tool
RECALL_DISTANCE = 30  # how many steps earlier the recalled part was read


@dataclass
class Sandbox:
    """A home directory and a git repository, in which agents run with only the variables in `env`."""

    home: Path
    project: Path
    env: dict[str, str]

    async def run_process(self, *command):
        """Run `command`, which must succeed, and return its standard output and standard error."""
        process = await asyncio.create_subprocess_exec(*command, cwd=self.project, env=self.env, **PIPES)
        try:
            stdout, stderr = await asyncio.wait_for(process.communicate(), TIMEOUT_SECONDS)
        finally:
            if process.returncode is None:
                process.terminate()
        assert process.returncode == 0, stderr.decode()[-2000:]
        return stdout, stderr

    async def run_agent(self, command):
        return await self.run_process(TRIMTAB_EXECUTABLE, "run", "--", *command)

    async def query_json(self, *arguments):
        stdout, _ = await self.run_process(TRIMTAB_EXECUTABLE, *arguments, "--json")
        return json.loads(stdout)

    def write_config(self, relative_path, text):
        path = self.home / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
        return path


@pytest.fixture
def sandbox(tmp_path):
    external_interfaces = [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))]
    assert external_interfaces == [], "Run these tests under `unshare --net`."
    home = tmp_path / "home"
    project = tmp_path / "project"
    home.mkdir()
    subprocess.run(["git", "init", "-q", project], check=True)
    for step in range(1, STEP_COUNT + 1):
        line_count = 10 if step in RECALL_STEPS else PART_LINE_COUNT
        (project / f"part{step}.txt").write_text(f"{generate_code(line_count, step)}\nend of part {step}\n")
    search_path = os.pathsep.join([str(Path(shutil.which("node")).parent), "/usr/bin", "/bin"])
    return Sandbox(home, project, {"HOME": str(home), "PATH": search_path})


# Each of these configures an agent to use `provider_url`, and returns the command that performs TASK.


def set_up_claude(sandbox, provider_url):
    sandbox.write_config(".claude/settings.json", json.dumps({"env": {"ANTHROPIC_BASE_URL": provider_url}}))
    sandbox.env |= {
        "ANTHROPIC_API_KEY": "made-up",
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "DISABLE_AUTOUPDATER": "1",
    }
    program = NODE_MODULES / "@anthropic-ai/claude-code-linux-x64/claude"
    return [program, "-p", TASK, "--output-format", "json", "--allowedTools", "Bash(cat:*)"]


def set_up_codex(sandbox, provider_url):
    config_lines = [
        f'openai_base_url = "{provider_url}/v1"',
        "check_for_update_on_startup = false",
        "analytics.enabled = false",
        f'[projects."{sandbox.project}"]',
        'trust_level = "trusted"',
    ]
    sandbox.write_config(".codex/config.toml", "\n".join(config_lines))
    sandbox.env["CODEX_API_KEY"] = "made-up"
    options = ["-c", "otel.metrics_exporter=none"]
    options += [f"--disable={feature}" for feature in ("plugins", "apps", "daemon_auto_start", "daemon_updates")]
    return [NODE_MODULES / ".bin/codex", "exec", *options, "-s", "danger-full-access", TASK]


def set_up_opencode(sandbox, provider_url):
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{provider_url}/v1", "apiKey": "made-up"},
        "models": {"m": {"limit": {"context": WINDOW, "output": 4000}}},
    }
    config = {"$schema": "https://opencode.ai/config.json", "share": "disabled", "provider": {"local": provider}}
    sandbox.write_config(".config/opencode/opencode.json", json.dumps(config))
    for feature in ("AUTOUPDATE", "MODELS_FETCH", "LSP_DOWNLOAD", "DEFAULT_PLUGINS"):
        sandbox.env[f"OPENCODE_DISABLE_{feature}"] = "1"
    sandbox.env |= {"OPENCODE_PURE": "1", "npm_config_offline": "true"}
    return [NODE_MODULES / "opencode-linux-x64/bin/opencode", "run", "-m", "local/m", TASK]


def set_up_pi(sandbox, provider_url):
    sandbox.write_config(".pi/agent/models.json", json.dumps({"providers": {"anthropic": {"baseUrl": provider_url}}}))
    sandbox.env |= {"PI_OFFLINE": "1", "PI_TELEMETRY": "0", "ANTHROPIC_API_KEY": "made-up"}
    return [NODE_MODULES / ".bin/pi", "--model", "anthropic/claude-opus-5-6", "-p", TASK]


parametrize_agents = pytest.mark.parametrize(
    "set_up_agent",
    [set_up_claude, set_up_codex, set_up_opencode, set_up_pi],
    ids=["claude", "codex", "opencode", "pi"],
)


def get_recalled_line(step):
    """Return the line that the model recalls after `step`, from the middle of an earlier part."""
    return generate_code(PART_LINE_COUNT, step - RECALL_DISTANCE).split("\n")[100].strip()


class FileReadingModel:
    """Reads one part in each step, with whichever shell tool the agent offers, and sometimes calls the recall tool."""

    needs_whole_results = True

    def __init__(self):
        self.step = 0
        self.auxiliary_requests = []
        self.summary_requests = []
        self._completed_recall_steps = set()

    def __call__(self, request):
        if is_summary_request(request):
            self.summary_requests.append(request)
            return make_assistant_message(make_summary_text(len(self.summary_requests)))
        inline_tools = [item.get("tools") for item in request.body.get("input", [])]
        tools_json = json.dumps([request.body.get("tools"), inline_tools])
        if '"name"' not in tools_json:
            self.auxiliary_requests.append(request)
            return make_assistant_message("A title")
        if self.step and self.needs_whole_results:
            assert f"end of part {self.step}" in request.text
        if self.step == STEP_COUNT:
            return make_assistant_message("ALL READ")
        if self.step in RECALL_STEPS and self.step not in self._completed_recall_steps:
            self._completed_recall_steps.add(self.step)
            query = f"/{re.escape(get_recalled_line(self.step))}/"
            return make_recall_message(f"call_alone{self.step}", "I check.", query=query) | {
                "reasoning_content": "Back."
            }

        self.step += 1
        tool_calls = [self._make_shell_call(tools_json)]
        if self.step in PARALLEL_RECALL_STEPS:
            message = make_recall_message(
                f"call_parallel{self.step}", other_calls=tool_calls, query=generate_code(1, 3)
            )
            tool_calls = message["tool_calls"]
        fields = {"tool_calls": tool_calls, "reasoning_content": f"Next is {self.step}."}
        return make_assistant_message(f"Step {self.step}.") | fields

    def _make_shell_call(self, tools_json):
        command = f"cat part{self.step}.txt"
        call_id = f"call_{self.step:08}"
        for tool in ("Bash", "bash"):
            if f'"name": "{tool}"' in tools_json:
                return make_tool_call(call_id, tool, json.dumps({"command": command, "description": "Read a part"}))
        script = f"text((await tools.exec_command({json.dumps({'cmd': command})})).output)"
        return {"id": call_id, "type": "custom", "custom": {"name": "exec", "input": script}}


def assert_recall_rounds_are_internal(requests, home):
    """Assert that the agent never saw a recall round, and that its next request extends one unless it was trimmed."""
    agent_files = [path for path in home.rglob("*") if path.is_file() and "trimtab" not in path.parent.name]
    assert not any(RECALL_TOOL_NAME.encode() in path.read_bytes() for path in agent_files)

    with closing(sqlite3.connect(home / ".local/share/trimtab/trimtab.db")) as connection:
        rows = connection.execute("SELECT action FROM calls WHERE kind = 'agent' ORDER BY id")
        actions = [action for (action,) in rows]
    extended_count = 0
    for request, next_request in pairwise(requests):
        call_id = request.messages[-1].get("tool_call_id", "")
        if not call_id.startswith("call_alone"):
            continue
        step = int(call_id.removeprefix("call_alone"))
        assert get_recalled_line(step) in request.text
        assert f"Step {step + 1}." in next_request.text
        if actions[step + 1] == "reuse":
            assert serialize_cached_prefix(next_request).startswith(serialize_cached_prefix(request))
            extended_count += 1
    assert extended_count >= 3

    first_results = {
        message["tool_call_id"]: get_text(message)
        for request in reversed(requests)
        for message in request.messages
        if message["role"] == "tool"
    }
    for step in PARALLEL_RECALL_STEPS:
        assert "Output of" in first_results[f"call_parallel{step}"]


@parametrize_agents
async def test_agent_completes_a_task_of_five_times_its_window(set_up_agent, provider, sandbox):
    command = set_up_agent(sandbox, provider.url)
    original_files = {path: path.read_bytes() for path in sandbox.home.rglob("*") if path.is_file()}
    provider.model = model = FileReadingModel()
    provider.window = WINDOW
    provider.binds_thinking = True
    provider.cache = MockPromptCache()
    provider.routes = {"/v1/models": {"data": [{"id": "any", "max_model_len": WINDOW}]}}

    stdout, stderr = await sandbox.run_agent(command)

    assert b"ALL READ" in stdout
    assert model.step == STEP_COUNT
    assert [request.validation_error for request in provider.calls if request.validation_error] == []
    assert provider.overflow_count <= 1  # caused by an output limit that is larger than the window
    assert stderr.splitlines()[-1].startswith(b"trimtab: %d calls" % (STEP_COUNT + 1 + len(model.auxiliary_requests)))
    assert all(path.read_bytes() == content for path, content in original_files.items())
    if set_up_agent is set_up_claude:  # it has not reduced its window for a custom base URL
        assert b'"contextWindow":1000000' in stdout

    accepted_requests = [request for request in provider.calls if not request.has_overflowed]
    totals = await sandbox.query_json("status")
    assert (totals["errors"], totals["faults"], totals["alerts"]) == (0, 0, 0)
    assert totals["prompt_tokens"] == sum(request.prompt_tokens for request in accepted_requests)
    assert [miss["cause"] for miss in totals["misses"]] == ["trim"]
    assert totals["recall_calls"] == len(RECALL_STEPS + PARALLEL_RECALL_STEPS)
    conversation = totals["recent"][0]
    assert conversation["calls"] == STEP_COUNT + 1, "The agent compacted, and so began a new conversation."
    assert conversation["tokens_received"] > 5 * WINDOW
    assert conversation["scope"] == f"local/{sandbox.project}"
    other_requests = model.auxiliary_requests + model.summary_requests
    agent_requests = [request for request in accepted_requests if request not in other_requests]
    assert (totals["summaries"], totals["failed_summaries"]) == (len(model.summary_requests), 0)
    assert list_summary_numbers(agent_requests[-1])
    assert_recall_rounds_are_internal(agent_requests, sandbox.home)

    logs = [path for path in sandbox.home.rglob("*.jsonl") if f"end of part {STEP_COUNT}" in path.read_text()]
    agent = (await sandbox.query_json("replay", *(logs or sandbox.home.rglob("opencode.db"))))["agent_alone"]
    assert (agent["source"], agent["calls"]) == ("logged", STEP_COUNT + 1)
    # After a recall round, the agent gets the usage of only one of the call's requests.
    billed_tokens = sum(request.prompt_tokens for request in agent_requests)
    assert agent["prompt_tokens"] == pytest.approx(billed_tokens * (STEP_COUNT + 1) / len(agent_requests), rel=0.05)


@parametrize_agents
async def test_next_run_remembers_the_users_rule_and_none_of_the_agents_text(set_up_agent, provider, sandbox):
    for filename in ("AGENTS.md", "CLAUDE.md"):
        (sandbox.project / filename).write_text("Never edit the generated files.\n")
    command = set_up_agent(sandbox, provider.url)
    rule = "Always use tabs for indentation."
    for prompt in (f"Say hello. {rule}", "Say goodbye."):
        provider.calls.clear()
        await sandbox.run_agent([prompt if argument == TASK else argument for argument in command])
    assert [memory["text"] for memory in await sandbox.query_json("memory", "list", "--history")] == [rule]
    assert rule in max(provider.calls, key=lambda request: len(request.raw)).text


@pytest.mark.parametrize("set_up_agent", [set_up_claude, set_up_pi], ids=["claude", "pi"])
async def test_login_is_recognized_as_a_subscription(set_up_agent, provider, sandbox):
    command = set_up_agent(sandbox, provider.url)
    del sandbox.env["ANTHROPIC_API_KEY"]
    sandbox.env |= dict.fromkeys(("CLAUDE_CODE_OAUTH_TOKEN", "ANTHROPIC_OAUTH_TOKEN"), "sk-ant-oat01-made-up")
    await sandbox.run_agent(command)
    (summary_call,) = (await sandbox.query_json("status"))["latest_summaries"]
    assert "subscription's login" in summary_call["status"]


def read_command_lines(directory):
    """Return the argv of each process whose working directory is inside `directory`."""
    command_lines = []
    for process_path in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (process_path / "cwd").resolve().is_relative_to(directory):
                command_lines.append((process_path / "cmdline").read_bytes())
    return command_lines


@parametrize_agents
async def test_no_key_is_in_a_command_line_or_left_in_a_config_file(set_up_agent, provider, sandbox, tmp_path):
    command_lines = []

    def record_command_lines(_request):
        command_lines.extend(read_command_lines(tmp_path))
        return make_assistant_message("Done.")

    provider.model = record_command_lines
    _, stderr = await sandbox.run_agent(set_up_agent(sandbox, provider.url))
    assert b"no model calls" not in stderr
    assert len(set(command_lines)) >= 2  # trimtab and the agent
    assert [line for line in command_lines if b"ttk_" in line] == []
    assert [path for path in sandbox.home.rglob("*.toml") if b"ttk_" in path.read_bytes()] == []


async def test_codex_uses_a_named_profile_and_resumes_without_trimtab(provider, sandbox):
    command = set_up_codex(sandbox, provider.url)
    sandbox.write_config(".codex/config.toml", "check_for_update_on_startup = false\nanalytics.enabled = false\n")
    profile = f'model_provider = "own"  # mine\n[model_providers.own]\nname = "own"\nbase_url = "{provider.url}/v1"\n'
    profile_path = sandbox.write_config(".codex/work.config.toml", profile)
    _, stderr = await sandbox.run_agent([*command, "-p", "work"])
    assert b"trimtab: 1 call" in stderr
    assert profile_path.read_text().startswith(profile)

    await sandbox.run_process(*command[:-1], "-p", "work", "resume", "--last", "Continue.")
    assert TASK in provider.last_request.text
    assert "Continue." in provider.last_request.text
