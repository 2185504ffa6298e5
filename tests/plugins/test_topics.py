import json
import random
import re

import pytest

from tests.support.histories import make_assistant_message, make_user_message
from tests.support.recall import WINDOW, make_session_with_fact

KEYWORDS_BY_SUBJECT = {
    "invoices": "rounding cents totals refunds ledger vat",
    "cranes": "hoist cable boom winch berth load",
    "ferries": "timetable crossing cabins tickets harbour fares",
    "pensions": "annuity payroll trustees retirement fund contributions",
}


async def send_conversations(proxy, subjects, seed):
    """Send one conversation of five messages for each of `subjects`, and wait until all are stored."""
    for conversation_index, subject in enumerate(subjects):
        rng = random.Random(f"{seed}{conversation_index}")
        messages = []
        for message_index in range(5):
            keywords = " ".join(rng.sample(KEYWORDS_BY_SUBJECT[subject].split(), 4))
            make_message = make_assistant_message if message_index % 2 else make_user_message
            messages.append(make_message(f"About the {subject}: {keywords}."))
        await proxy.send_chat(messages, headers=proxy.project_headers)
    await proxy.fetch_metrics()


@pytest.fixture
async def proxy(start_proxy, get_project_headers):
    proxy = await start_proxy(window=WINDOW)
    proxy.project_headers = get_project_headers(proxy, "port")
    await send_conversations(proxy, ["invoices", "cranes", "ferries"] * 4, seed=0)
    return proxy


def run_memory_command(proxy, *arguments):
    result = proxy.run_cli("memory", *arguments, "--project", "port")
    assert result.exit_code == 0, result.stderr
    return result.stdout


def list_subjects_by_topic(proxy, *flags):
    """Return the subject of each episode, by topic id."""
    topic_ids = re.findall(r"^t:\w+", run_memory_command(proxy, "topics", "list", *flags), re.MULTILINE)
    return {
        topic_id: sorted(re.findall(r"About the (\w+)", run_memory_command(proxy, "topics", "show", topic_id)))
        for topic_id in topic_ids
    }


def find_topic_id(proxy, query):
    return re.search(r"t:\w+", run_memory_command(proxy, "topics", "list", query))[0]


async def test_topics_match_the_subjects_and_keep_their_ids_as_they_grow(proxy):
    expected = list_subjects_by_topic(proxy)
    assert sorted(expected.values()) == [[subject] * 4 for subject in ("cranes", "ferries", "invoices")]
    cranes_id = find_topic_id(proxy, "winch")
    details = run_memory_command(proxy, "topics", "show", cranes_id)
    assert re.search(r"\d{4}-\d\d-\d\d  20 messages", details)
    label_words = details.split("\n")[0].split(", ")
    assert set(label_words) <= {"cranes", *KEYWORDS_BY_SUBJECT["cranes"].split()}

    await send_conversations(proxy, ["cranes"], seed=1)
    expected[cranes_id] = ["cranes"] * 5
    assert list_subjects_by_topic(proxy) == expected

    await send_conversations(proxy, ["pensions"] * 7, seed=2)
    assert list_subjects_by_topic(proxy) == expected | {find_topic_id(proxy, "annuity"): ["pensions"] * 7}


async def test_rename_merge_and_split_survive_a_rebuild(proxy):
    cranes_id, ferries_id, invoices_id = (find_topic_id(proxy, query) for query in ("cranes", "ferries", "invoices"))
    run_memory_command(proxy, "topics", "merge", cranes_id, ferries_id)
    run_memory_command(proxy, "topics", "rename", cranes_id, "The", "waterfront")
    run_memory_command(proxy, "topics", "split", invoices_id)
    curated = list_subjects_by_topic(proxy)
    assert len(curated) == 3
    assert curated[cranes_id] == ["cranes"] * 4 + ["ferries"] * 4

    await send_conversations(proxy, ["pensions"] * 3, seed=1)
    assert curated.items() < list_subjects_by_topic(proxy, "--rebuild").items()
    details = run_memory_command(proxy, "topics", "show", cranes_id)
    assert re.match(rf"The waterfront\n.*took in {ferries_id}.*renamed", details, re.DOTALL)


async def test_recall_tool_resolves_a_topic_to_its_episodes_and_messages(proxy, call_recall_tool):
    history = make_session_with_fact(round_count=20)
    headers = proxy.project_headers
    topic_id = re.search(r"t:\w+", await call_recall_tool(proxy, history, headers, query="timetable", mode="topics"))[0]
    episode_range = re.search(r"h:\w+\.\.h:\w+", await call_recall_tool(proxy, history, headers, query=topic_id))[0]
    assert (await call_recall_tool(proxy, history, headers, query=episode_range)).count("About the ferries") == 5
    assert "has none" in await call_recall_tool(proxy, history, query=topic_id)


async def test_graph_links_a_memory_to_its_turn_summary_and_topic(proxy):
    for adverb in ("Always", "Never"):
        message = make_user_message(f"{adverb} use steel for the winch cable on cranes.")
        await proxy.send_chat([message], headers=proxy.project_headers)
    await proxy.fetch_metrics()
    graph = json.loads(run_memory_command(proxy, "graph", "--json"))
    edges = {
        kind: {edge["start"]: edge["end"] for edge in graph["edges"] if edge["kind"] == kind}
        for kind in ("supersedes", "cites", "contains", "about")
    }
    (memory_id,) = edges["supersedes"]
    (summary_id,) = [start for start, turn_id in edges["contains"].items() if turn_id == edges["cites"][memory_id]]
    assert edges["about"][summary_id] == find_topic_id(proxy, "winch")
    assert graph["refused"] == {}


async def test_update_of_a_large_project_reads_the_newest_conversations_first(proxy, monkeypatch):
    monkeypatch.setattr("trimtab.plugins.topics.MAX_MESSAGES_PER_UPDATE", 5)

    def list_topics(*flags):
        return proxy.run_cli("memory", "topics", "list", "--project", "port", "--json", *flags)

    result = list_topics()
    assert "not in the topics yet: 11." in result.stderr
    assert [topic["episodes"] for topic in json.loads(result.stdout)] == [1]
    assert "ferries" in result.stdout
    assert "not in the topics yet: 10." in list_topics().stderr
    result = list_topics("--rebuild")
    assert result.stderr == ""
    assert sum(topic["episodes"] for topic in json.loads(result.stdout)) == 12
