"""The logs that real agents wrote, against what their provider counted. `generate_logs.py` makes both."""

import contextlib
import json
import os
import random
import re
import sqlite3
from compression import zstd
from pathlib import Path

import pytest

from tests.support.commands import run_command
from trimtab.errors import TrimtabError
from trimtab.replay.logs import read_log
from trimtab.replay.scenario import Scenario
from trimtab.settings import Settings

LOG_DIRECTORY = Path(__file__).parent / "logs"
BILLED_BY_FILENAME = json.loads((LOG_DIRECTORY / "billed.json").read_text())
OPENCODE_FILENAME = "opencode-1.19.json.zst"

parametrize_logs = pytest.mark.parametrize("filename", BILLED_BY_FILENAME)


def load_log_text(filename):
    return zstd.decompress((LOG_DIRECTORY / filename).read_bytes()).decode()


def load_scenario(filename):
    (recording,) = read_log(LOG_DIRECTORY / filename).recordings
    return Scenario.from_recording(recording, Settings())


@parametrize_logs
def test_each_call_has_the_size_that_the_provider_counted(filename):
    scenario, billed = load_scenario(filename), BILLED_BY_FILENAME[filename]
    assert [size.logged_usage.prompt_tokens for size in scenario.call_sizes] == billed["prompt_tokens"]
    history_tokens = [size.history_tokens for size in scenario.call_sizes]
    assert history_tokens == pytest.approx(billed["uncompacted_tokens"], rel=0.01)
    assert scenario.abandoned_usages == []
    assert bool(scenario.recording.logged_compactions) == (billed["prompt_tokens"] != billed["uncompacted_tokens"])


@parametrize_logs
def test_history_has_each_tool_result_once_and_no_summary(filename):
    items = load_scenario(filename).recording.items
    results = [part for item in items for part in item.parts if part.call_id is not None]
    assert sorted(re.findall(r"end of part (\d)", " ".join(part.text for part in results))) == list("12345678")
    assert {part.call_id for part in results} == {call.id for item in items for call in item.calls}
    assert not any("have been read" in item.message_text for item in items)


@parametrize_logs
def test_report_agrees_with_the_log(filename):
    billed = BILLED_BY_FILENAME[filename]
    report = json.loads(run_command("replay", LOG_DIRECTORY / filename, "--window", 100_000, "--json").stdout)
    agent, untrimmed = report["agent_alone"], report["presets"]["untrimmed"]
    assert agent["source"] == "logged"
    assert agent["calls"] == untrimmed["calls"] == report["conversations"][0]["calls"] == len(billed["prompt_tokens"])
    assert untrimmed["prompt_tokens"] == pytest.approx(sum(billed["uncompacted_tokens"]), rel=0.01)
    if agent["summaries"]:
        assert agent["prompt_tokens"] > sum(billed["prompt_tokens"])
    else:
        assert agent["prompt_tokens"] == sum(billed["prompt_tokens"])
        assert untrimmed["change"] == 0


def test_window_that_codex_states_is_used():
    assert load_scenario("codex-0.182.jsonl.zst").window == (258_400, "log")


@parametrize_logs
def test_values_of_unexpected_types_raise_only_trimtab_errors(parse_log, filename):
    rng = random.Random(0)
    replacements = [None, 7, -1.5, 10**30, "", "x", [], [None], [[]], {}, {"type": []}, True]

    def mutate_value(value):
        if rng.random() < 0.02:
            return rng.choice(replacements)
        if isinstance(value, dict):
            return {key: mutate_value(item) for key, item in value.items()}
        return [mutate_value(item) for item in value] if isinstance(value, list) else value

    text = load_log_text(filename)
    records = json.loads(text)["messages"] if ".json." in filename else list(map(json.loads, text.splitlines()))
    scenario_count = 0
    for _ in range(25):
        with contextlib.suppress(TrimtabError):
            for recording in parse_log(list(map(mutate_value, records))).recordings:
                scenario = Scenario.from_recording(recording, Settings())
                assert all(request.usage.prompt_tokens >= 0 for request in scenario.list_agent_requests())
                assert len(scenario.required_texts) == len(scenario.recorded_calls)
                assert json.loads(recording.build_request(recording.build_static_fields(8000), 2))
                scenario_count += 1
    assert scenario_count > 20


def test_opencode_export_is_read_as_a_shell_saves_it(parse_log):
    text = load_log_text(OPENCODE_FILENAME)
    expected = load_scenario(OPENCODE_FILENAME).recording.elements
    for content in (f"Exporting session: ses_1\n{text}".encode(), text.replace("\n", "\r\n").encode("utf-16")):
        assert parse_log(content).recordings[0].elements == expected
    with pytest.raises(TrimtabError, match="may be truncated"):
        parse_log(text[:8192].encode())


def create_opencode_database(path, message_counts_by_session):
    """Store the first messages of the exported session, once for each session, of which the last is the newest."""
    messages = json.loads(load_log_text(OPENCODE_FILENAME))["messages"]
    path.parent.mkdir(parents=True, exist_ok=True)
    with contextlib.closing(sqlite3.connect(path)) as connection, connection:
        connection.execute("CREATE TABLE session (id, parent_id, time_updated)")
        connection.execute("CREATE TABLE message (id, session_id, time_created, data)")
        connection.execute("CREATE TABLE part (id, message_id, session_id, data)")
        for number, (session_id, message_count) in enumerate(message_counts_by_session.items(), start=1):
            connection.execute("INSERT INTO session VALUES (?, NULL, ?)", (session_id, number * 10**11))
            for message in messages[:message_count]:
                info = message["info"]
                row = (info["id"], session_id, info["time"]["created"], json.dumps(info))
                connection.execute("INSERT INTO message VALUES (?, ?, ?, ?)", row)
                rows = [(part["id"], info["id"], session_id, json.dumps(part)) for part in message["parts"]]
                connection.executemany("INSERT INTO part VALUES (?, ?, ?, ?)", rows)


def test_session_is_read_from_the_database_of_opencode(tmp_path):
    path = tmp_path / "open code#1.db"
    create_opencode_database(path, {"ses_old": 100, "ses_new": 3})
    content = path.read_bytes()
    assert read_log(path, "ses_old").recordings[0].elements == load_scenario(OPENCODE_FILENAME).recording.elements
    assert len(read_log(path).recordings[0].logged_calls) == 2
    with pytest.raises(TrimtabError, match="no messages in the session ses_other"):
        read_log(path, "ses_other")
    assert path.read_bytes() == content


@pytest.fixture
def home_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for variable in ("CLAUDE_CONFIG_DIR", "CODEX_HOME", "GEMINI_CLI_HOME", "PI_CODING_AGENT_DIR", "XDG_DATA_HOME"):
        monkeypatch.delenv(variable, raising=False)
    return tmp_path


def test_newest_logs_are_offered_if_no_file_is_named(home_directory, monkeypatch):
    result = run_command("replay")
    assert result.exit_code == 2
    assert "No log of Claude Code" in result.stderr

    monkeypatch.setenv("CODEX_HOME", str(home_directory / "elsewhere"))
    filenames_by_path = {
        **{f".claude/projects/shop/{number}.jsonl": "claude-2.1.jsonl.zst" for number in range(4)},
        ".claude/projects/shop/agent-1.jsonl": "claude-2.1.jsonl.zst",
        "elsewhere/sessions/2027/01/07/rollout-1.jsonl": "codex-0.46.jsonl.zst",
        ".gemini/tmp/shop/chats/session-1.json": "gemini-0.20.json.zst",
        ".pi/agent/sessions/shop/1.jsonl": "pi-0.27.jsonl.zst",
    }
    for index, (relative_path, filename) in enumerate(filenames_by_path.items()):
        path = home_directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(load_log_text(filename))
        os.utime(path, (10**9 + index, 10**9 + index))
    create_opencode_database(home_directory / ".local/share/opencode/opencode.db", {"ses_1": 3})

    output = run_command("replay").stdout
    assert [line.partition(f"trimtab replay {home_directory}/")[2] for line in output.splitlines()[3:-1]] == [
        ".pi/agent/sessions/shop/1.jsonl",
        ".gemini/tmp/shop/chats/session-1.json",
        "elsewhere/sessions/2027/01/07/rollout-1.jsonl",
        *(f".claude/projects/shop/{number}.jsonl" for number in (3, 2, 1)),
        ".local/share/opencode/opencode.db --session ses_1",
    ]
    monkeypatch.setattr("trimtab.cli.replay.can_show_menu", lambda: True)
    assert "opencode.db: 2 calls to m" in run_command("replay", input="7\n").stdout
