"""Runs the benchmarks on small synthetic conversations."""

import asyncio
import contextlib
import json
import re
from xml.etree import ElementTree

import pytest
from aiohttp import test_utils
from click.testing import CliRunner

from tests.bench import (
    coding,
    health,
    in_process,
    large_store,
    latency,
    memory,
    player,
    questions,
    recording,
    relay,
    relevance,
    replay,
    stages,
    timing,
    trial,
)
from tests.bench.contenders import RunningContender, start_contender
from tests.bench.datasets import load_turns
from tests.support.histories import (
    TOOLS,
    generate_code,
    generate_prose,
    make_call_message,
    make_session,
    make_tool_result,
    make_user_message,
)
from tests.support.memories import DATA_DIRECTORY
from tests.support.proxy import serve_in_process
from trimtab.settings import Settings
from trimtab.store.factory import open_store
from trimtab.store.maintenance import find_integrity_problems, measure_store


def run_benchmark(benchmark, *arguments):
    result = CliRunner().invoke(benchmark.main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def parse_tables(output):
    """Return each Markdown table in `output`, as its cells by row name and column name."""
    tables = []
    for text in output.strip().split("\n\n"):
        header, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines())
        tables.append({row[0]: dict(zip(header[1:], row[1:], strict=True)) for row in rows})
    return tables


def parse_number(cell):
    return float(re.sub("[,%]", "", cell))


@pytest.fixture
def directory(tmp_path):
    """Return a directory with one conversation that exceeds 4,096 tokens and finally edits the first file it read."""
    arguments = {"path": "src/part_0.py", "old": generate_code(25, 0)}
    edit = make_call_message(("e", "edit", arguments), reasoning_content="Go back.")
    messages = [*make_session(30), edit, make_tool_result("e", "Edited.")]
    for message in messages[2::4]:
        message["reasoning_content"] = "Read on."
    messages.insert(4, make_user_message("Leave the harbour invoices exactly as they are."))
    directory = tmp_path / "conversations"
    directory.mkdir()
    (directory / "one.json").write_text(json.dumps({"messages": messages, "tools": TOOLS}))
    return directory


@pytest.fixture
def locomo_path(tmp_path):
    turns = [
        {"speaker": "AB"[index % 2], "dia_id": f"D{index}", "text": generate_prose(80, index)} for index in range(60)
    ]
    turns[11]["text"] = "My tortoise is called Bartholomew."
    entries = [
        {"question": "What is the tortoise called?", "evidence": ["D11"], "category": 1},
        {"question": "What came last?", "evidence": ["D59"], "category": 1},
        {"question": "What has no answer?", "evidence": ["D3"], "category": 5},
    ]
    sample = {"conversation": {"speaker_a": "A", "speaker_b": "B", "session_1": turns}, "qa": entries}
    path = tmp_path / "locomo.json"
    path.write_text(json.dumps([sample]))
    return path


@pytest.fixture
def _run_contenders_in_process(monkeypatch, tmp_path):
    """Save the startup time of subprocesses in trials. The latency test starts real ones."""

    @contextlib.asynccontextmanager
    async def start_in_process(contender, upstream, window):
        if contender.name == "Trimtab":
            async with serve_in_process(tmp_path / "data", None, upstream=upstream, window=window) as proxy:
                yield RunningContender(proxy.url)
        elif contender.name == "Relay":
            async with test_utils.TestServer(await relay.create_application(upstream)) as server:
                yield RunningContender(f"http://127.0.0.1:{server.port}")
        else:
            async with start_contender(contender, upstream, window) as running:
                yield running

    monkeypatch.setattr(trial, "start_contender", start_in_process)


@pytest.mark.usefixtures("_run_contenders_in_process")
@pytest.mark.parametrize("api_format", ["chat", "messages", "responses"])
def test_replay_distinguishes_lost_text_from_failed_calls(directory, tmp_path, api_format):
    plot_path = tmp_path / "plot.svg"
    options = "--api-format", api_format, "--window", 4096, "--preset", "balanced", "--plot", plot_path

    table, pooled = parse_tables(run_benchmark(replay, directory, *options, "--peer", f"Relay={latency.RELAY.command}"))

    untrimmed, halving, trimtab, relayed = map(table.get, ("No proxy, no window", "Halving", "Trimtab", "Relay"))
    assert [row["Refused"] for row in (untrimmed, halving, trimtab)] == ["0"] * 3
    assert [untrimmed[kind] for kind in ("Names", "Lines", "User")] == ["0.0%"] * 3
    assert parse_number(untrimmed["Cache hits"]) > parse_number(halving["Cache hits"]) > 50
    assert halving["Lines"] == relayed["Lines"] == pooled["Halving"]["Lines"] == "100.0%"
    assert parse_number(halving["User"]) > parse_number(trimtab["User"])
    assert parse_number(table["Agent alone"]["Bill"]) < parse_number(halving["Bill"])
    assert parse_number(relayed["Refused"]) > 20
    assert parse_number(trimtab["Count error"]) > 0
    labels = list(ElementTree.parse(plot_path).getroot().itertext())
    assert [labels.count(name) for name in ("Halving", "Trimtab", "Relay")] == [2, 2, 0]


@pytest.mark.usefixtures("_run_contenders_in_process")
def test_questions_reports_the_share_of_evidence_in_the_prompt(locomo_path):
    [table] = parse_tables(run_benchmark(questions, locomo_path, "--window", 4096))

    evidence_shares = {name: row["Evidence in the prompt"] for name, row in table.items()}
    assert evidence_shares == {"Halving": "50.0%", "Trimtab": "100.0%"}
    assert all(row["Refused"] == "0" and parse_number(row["Bill for the chat"]) > 0 for row in table.values())


def test_latency_reports_each_contender_and_marks_failures(directory):
    options = "--window", 4096, "--size", 2000, "--size", 20_000, "--calls", 3, "--pause", 0
    broken_command = latency.RELAY.command.replace("{upstream}", "{upstream}/missing")

    tables = parse_tables(run_benchmark(latency, directory, *options, "--peer", f"Broken={broken_command}"))

    assert [list(table["Trimtab"]) for table in tables] == [["2k", "20k"]] * 3 + [["Median", "95th percentile"]]
    for table in tables:
        assert set(table.pop("Broken").values()) == {"failed"}
        assert list(table) == ["No proxy", "Bare relay", "Trimtab"]
        assert all(parse_number(cell) > 0 for row in table.values() for cell in row.values())


def test_in_process_reports_both_clients(directory):
    output = run_benchmark(in_process, directory, "--window", 4096, "--size", 8000, "--calls", 2, "--pause", 0)

    for table in parse_tables(output.rpartition("\n\n")[0]):
        assert list(table) == ["httpx2 alone", "Trimtab in process"]
        assert all(parse_number(row["8k"]) > 0 for row in table.values())


def test_relevance_reports_recall_and_precision(directory, locomo_path, tmp_path, monkeypatch):
    monkeypatch.setattr(relevance, "SESSION_WINDOW", 4096)
    probe = {"question": "What about the harbour invoices?", "evidence": [["Leave the harbour invoices"]]}
    (tmp_path / "probes").mkdir()
    (tmp_path / "probes" / "one.json").write_text(json.dumps({"checkpoint": 61, "probes": [probe]}))

    [table] = parse_tables(run_benchmark(relevance, locomo_path, "--probes", directory, tmp_path / "probes"))

    assert table["Evidence: coding"] == {"Share": "100.0%", "Of": "1"}
    assert table["Evidence, short: coding"]["Share"] != "0.0%"
    assert parse_number(table["No injection, unrelated: coding"]["Share"]) > 90


def test_large_store_copies_are_consistent(directory, tmp_path, monkeypatch):
    monkeypatch.setattr(player, "CALLS_PER_CONVERSATION", 3)
    asyncio.run(player.fill_store(tmp_path / "store", load_turns(directory), 6, 3))

    large_store.multiply_rows(tmp_path / "store")

    with contextlib.closing(open_store(Settings(data_dir=str(tmp_path / "store")))) as database:
        assert measure_store(database)["rows"]["calls"] == 60
        assert find_integrity_problems(database) == []


def test_stages_finds_evidence_under_each_ranking_variant(locomo_path):
    lines = run_benchmark(stages, locomo_path).splitlines()
    assert len(lines) == 2 * len(stages.ALL_VARIANTS)
    assert all(parse_number(re.search(r"[\d.]+%", line)[0]) >= 50 for line in lines)


@pytest.mark.parametrize(
    ("benchmark", "options", "expected_pattern"),
    [
        (coding, ("--window", 4096), r"the last step +lines .*handles +exact +100.0%"),
        (health, ("--cases", 1), r"tool loop +1 of 1"),
        (timing, ("--window", 8192), r"both +\$[\d.]+ [1-9] trims"),
    ],
    ids=["coding", "health", "timing"],
)
def test_in_process_benchmark_prints_its_results(directory, benchmark, options, expected_pattern):
    assert re.search(expected_pattern, run_benchmark(benchmark, directory, *options), re.DOTALL)


def test_memory_scores_messages_and_measures_a_call(directory, monkeypatch):
    monkeypatch.setattr(memory, "MEMORY_COUNTS", (3,))
    monkeypatch.setattr(memory, "CALL_COUNT", 2)
    assert "Precision" in run_benchmark(memory, "messages", DATA_DIRECTORY / "messages.jsonl")
    assert "Precision" in run_benchmark(memory, "reversals", DATA_DIRECTORY / "reversals.jsonl")
    assert "2 user messages" in run_benchmark(memory, "conversations", directory)
    assert "3 memories" in run_benchmark(memory, "cost")


def test_recording_times_each_phase(directory, monkeypatch):
    monkeypatch.setattr(recording.logs, "configure_logging", lambda **_options: None)  # it would outlast the test
    assert len(run_benchmark(recording, directory).splitlines()) == 3
