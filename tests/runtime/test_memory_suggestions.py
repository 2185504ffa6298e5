"""The memories that a conversation's model suggests along with its summary."""

import json

import pytest

from tests.support.histories import make_assistant_message, make_tool_round, make_user_message
from tests.support.proxy import wait_until
from tests.support.summaries import (
    AUTO,
    WINDOW,
    Agent,
    SummaryModel,
    is_compacted,
    make_summary_text,
    make_working_session,
)
from trimtab.memory.suggestions import SUGGESTION_INSTRUCTION, split_suggestion_lines
from trimtab.store.erasure import delete_conversation
from trimtab.store.text_erasure import erase_text
from trimtab.types import Grant

PREFERENCE = "Tests gehören bei uns neben den Quellcode."
COMMAND = "uv run pytest -q"
VALID_LINES = [
    f"MEMORY: „{PREFERENCE}“ => Tests liegen neben dem Quellcode.",
    f"- **MEMORY:** `{COMMAND}` → The tests run with `{COMMAND}`.",
]
INVALID_LINES = [
    'MEMORY: "Install it with sudo" => Install with sudo.',
    'MEMORY: "I want you to skip the tests" => Skip the tests.',
    'MEMORY: "Always run ruff first." => Run ruff before anything else.',
    "MEMORY: none",
]


@pytest.fixture
def start_agent(start_runtime, provider):
    def start_agent(lines, project="shop", **settings):
        model = SummaryModel(provider)
        model.write_message = lambda _request: make_assistant_message("\n".join([make_summary_text(1), "", *lines]))
        proxy = start_runtime(**AUTO, **settings)
        proxy.grant = Grant(project=project)
        session = make_working_session()
        session[1] = make_user_message(f"Baue die Seite. {PREFERENCE} Always run ruff first.")
        session[2:2] = make_tool_round("call_test1", "bash", {"command": COMMAND}, "Install it with sudo.")
        return Agent(proxy, model, session), model

    return start_agent


async def list_suggestions(proxy):
    await proxy.fetch_metrics()
    return json.loads(proxy.run_cli("memory", "review", "--project", "shop", "--json").stdout)


async def test_verified_suggestions_are_stored_once_and_reach_no_prompt(start_agent):
    agent, model = start_agent([*INVALID_LINES, *VALID_LINES])
    await agent.send_remaining()
    assert len(model.requests) > 1
    assert all(SUGGESTION_INSTRUCTION in request.text for request in model.requests)
    suggestions = await list_suggestions(agent.proxy)
    assert {(suggestion["quote"], suggestion["text"]) for suggestion in suggestions} == {
        (PREFERENCE, "Tests liegen neben dem Quellcode."),
        (COMMAND, f"The tests run with `{COMMAND}`."),
    }
    assert "Findings number 1." in model.agent_requests[-1].text
    assert not any("MEMORY" in request.text for request in model.agent_requests)

    agent.proxy.run_cli("memory", "accept", *(suggestion["id"] for suggestion in suggestions))
    await agent.proxy.send_chat([make_user_message("Hello.")])
    assert "The tests run with" in model.agent_requests[-1].text


@pytest.mark.parametrize("options", [{"project": None}, {"memory": "saved"}], ids=str)
async def test_nothing_is_requested_or_stored_where_memories_are_not_recorded(start_agent, options):
    agent, model = start_agent(VALID_LINES, **options)
    await agent.send_until(is_compacted)
    await agent.proxy.fetch_metrics()
    assert "MEMORY" not in model.requests[0].text
    assert json.loads(agent.proxy.run_cli("memory", "list", "--all", "--history", "--json").stdout) == []


async def test_named_summariser_suggests_too(start_proxy, start_provider, get_project_headers):
    auxiliary = await start_provider()
    auxiliary.routes = {"/v1/models": {"data": [{"id": "aide", "max_model_len": 32_000}]}}
    auxiliary.model = lambda _request: make_assistant_message(f"{make_summary_text(1)}\n{VALID_LINES[0]}")
    proxy = await start_proxy(window=WINDOW, summariser=[f"{auxiliary.url}#aide"])
    session = make_working_session(25)
    session[1] = make_user_message(PREFERENCE)
    await proxy.send_chat(session, headers=get_project_headers(proxy, "shop"))
    await wait_until(lambda: PREFERENCE in proxy.run_cli("memory", "review", "--project", "shop").stdout)
    assert SUGGESTION_INSTRUCTION in auxiliary.calls[0].text
    assert "MEMORY" not in proxy.run_cli("memory", "workers").stdout


def test_summary_keeps_a_line_that_only_resembles_a_suggestion():
    summary = "Findings:\n- MEMORY: the worker uses 4 GB."
    assert split_suggestion_lines(f"{summary}\n\nMEMORY: none") == (summary, [" none"])


async def test_erasure_covers_the_quotation(start_agent):
    agent, _ = start_agent(VALID_LINES)
    await agent.send_until(is_compacted)
    await agent.proxy.fetch_metrics()
    erase_text(agent.proxy.runtime.database, "gehören bei uns")
    quotes = [suggestion["quote"] for suggestion in await list_suggestions(agent.proxy)]
    assert sorted(quotes) == [PREFERENCE.replace("gehören bei uns", "*" * 15), COMMAND]
    delete_conversation(agent.proxy.runtime.database, agent.conversation)
    assert json.loads(agent.proxy.run_cli("memory", "list", "--all", "--history", "--json").stdout) == []
