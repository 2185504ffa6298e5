"""The real Codex through `trimtab run`, with an upstream that accepts its WebSocket."""

import pytest

from tests.real.test_agents import STEP_COUNT, WINDOW, FileReadingModel, sandbox, set_up_codex  # noqa: F401
from tests.support.chains import is_chained
from tests.support.histories import make_assistant_message
from tests.support.stored_responses import enable_stored_responses
from tests.support.summaries import is_summary_request, list_summary_numbers
from tests.support.websocket_provider import serve_websocket_provider

pytestmark = pytest.mark.agents


async def test_codex_completes_a_long_task_on_one_websocket(provider, sandbox, monkeypatch):  # noqa: F811
    model = FileReadingModel()
    stored_responses = enable_stored_responses(monkeypatch)

    def generate_message(request):
        if request.body.get("generate") is False:
            return make_assistant_message(None)
        request.body["tools"] = [item.get("tools") for item in stored_responses.list_input_items(request.body)]
        return model(request)

    provider.model = generate_message
    provider.window = WINDOW
    provider.routes = {"/v1/models": {"data": [{"id": "any", "max_model_len": WINDOW}]}}
    async with serve_websocket_provider(provider, stored_responses) as upstream:
        stdout, stderr = await sandbox.run_agent(set_up_codex(sandbox, upstream.url))

    assert b"ALL READ" in stdout
    assert b"Reconnecting" not in stderr
    assert [request.validation_error for request in provider.calls if request.validation_error] == []
    assert (len(upstream.handshakes), upstream.not_found_count, provider.overflow_count) == (1, 0, 0)
    warm_up, *requests = [request for request in provider.calls if not is_summary_request(request)]
    assert warm_up.body["generate"] is False
    assert {request.method for request in requests} == {"WEBSOCKET"}
    assert list_summary_numbers(requests[-1])

    totals = await sandbox.query_json("status")
    assert (totals["errors"], totals["faults"], totals["relayed"]) == (0, 0, [])
    assert totals["recall_calls"] > 0
    assert totals["recent"][0]["calls"] == STEP_COUNT + 1
    assert sum(not is_chained(request) for request in requests) <= totals["trims"]
