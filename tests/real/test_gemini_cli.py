"""The real Gemini CLI completes a task through `trimtab run`, with each way of signing in."""

import json

import pytest

from tests.real.test_agents import NODE_MODULES, TASK, sandbox  # noqa: F401
from tests.support.api_formats import make_tool_call
from tests.support.gemini_format import CODE_ASSIST_PATH, MODEL, MockGeminiFormat
from tests.support.histories import generate_code, make_assistant_message
from tests.support.proxy import TRIMTAB_EXECUTABLE
from tests.support.recall import RECALL_TOOL_NAME, make_recall_message
from tests.support.summaries import is_summary_request, make_summary_text

pytestmark = pytest.mark.agents

WINDOW = 40_000
STEP_COUNT = 24
RECALL_STEP = 20  # the model first calls only the recall tool, and then calls it together with the agent's tool
RECALLED_LINES = [generate_code(210, step).split("\n")[100].strip() for step in (2, 3)]

URL_VARIABLES = {
    "gemini-api-key": "GOOGLE_GEMINI_BASE_URL",
    "vertex-ai": "GOOGLE_VERTEX_BASE_URL",
    "oauth-personal": "CODE_ASSIST_ENDPOINT",
}
CREDENTIALS = {
    "gemini-api-key": {"GEMINI_API_KEY": "made-up"},
    "vertex-ai": {"GOOGLE_API_KEY": "made-up"},
    "oauth-personal": {"GOOGLE_GENAI_USE_GCA": "true", "GOOGLE_CLOUD_ACCESS_TOKEN": "ya29.made-up"},
}


class FileReadingModel:
    def __init__(self):
        self.step = 0
        self.summary_count = 0
        self._has_recalled = False

    def __call__(self, request):
        if is_summary_request(request):
            self.summary_count += 1
            return make_assistant_message(make_summary_text(self.summary_count))
        assert not self.step or f"end of part {self.step}" in request.text
        if self.step == STEP_COUNT:
            return make_assistant_message("ALL READ")
        if self.step == RECALL_STEP and not self._has_recalled:
            self._has_recalled = True
            return make_recall_message("call_alone", "I check.", query=RECALLED_LINES[0])
        self.step += 1
        call = make_tool_call(f"call_{self.step:08}", "read_file", json.dumps({"file_path": f"part{self.step}.txt"}))
        if self.step == RECALL_STEP + 1:
            return make_recall_message("call_parallel", other_calls=[call], query=RECALLED_LINES[1])
        return make_assistant_message(f"Step {self.step}.") | {"tool_calls": [call], "reasoning_content": "Next."}


@pytest.mark.parametrize("auth_type", URL_VARIABLES)
async def test_gemini_cli_completes_a_task_that_exceeds_its_window(sandbox, provider, auth_type):  # noqa: F811
    settings = {
        "security": {"auth": {"selectedType": auth_type}, "folderTrust": {"enabled": False}},
        "privacy": {"usageStatisticsEnabled": False},
        "general": {"enableAutoUpdate": False, "enableAutoUpdateNotification": False},
    }
    sandbox.write_config(".gemini/settings.json", json.dumps(settings))
    provider.api_format = MockGeminiFormat(has_call_ids=auth_type != "vertex-ai")
    provider.model = model = FileReadingModel()
    provider.window = WINDOW
    account = {"currentTier": {"id": "standard-tier"}, "cloudaicompanionProject": "made-up"}
    provider.routes[f"{CODE_ASSIST_PATH}:loadCodeAssist"] = account
    sandbox.env |= CREDENTIALS[auth_type] | {URL_VARIABLES[auth_type]: provider.url}
    sandbox.env["METADATA_SERVER_DETECTION"] = "none"
    command = [NODE_MODULES / ".bin/gemini", "--model", MODEL, "--prompt", TASK]
    stdout, _ = await sandbox.run_process(TRIMTAB_EXECUTABLE, "run", "--window", str(WINDOW), "--", *command)

    assert b"ALL READ" in stdout
    assert [request.validation_error for request in provider.calls if request.validation_error] == []
    assert provider.overflow_count == 0
    assert bool(model.summary_count) == (auth_type != "oauth-personal")  # a login needs the user's consent
    request = next(request for request in provider.calls if f"end of part {RECALL_STEP + 1}" in request.text)
    assert request.text.count(RECALL_TOOL_NAME + "{") == 2
    agent_files = [path for path in (sandbox.home / ".gemini").rglob("*") if path.is_file()]
    assert not any(RECALL_TOOL_NAME.encode() in path.read_bytes() for path in agent_files)
    totals = await sandbox.query_json("status")
    assert (totals["errors"], totals["faults"], totals["recall_calls"]) == (0, 0, 2)
    assert totals["prompt_tokens"] == sum(request.prompt_tokens for request in provider.calls)
    assert totals["recent"][0]["calls"] == STEP_COUNT + 1
    assert totals["recent"][0]["tokens_received"] > 2 * WINDOW
