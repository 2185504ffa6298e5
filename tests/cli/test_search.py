import json
import os
from itertools import cycle

import pytest
from mcp import Client, StdioServerParameters

from tests.support.commands import call_mcp_tool, connect_mcp_client, run_command
from tests.support.histories import make_assistant_message, make_read_rounds, make_tool_round, make_user_message
from tests.support.provider import get_text
from tests.support.proxy import TRIMTAB_EXECUTABLE, wait_until
from tests.support.recall import FACT, WINDOW, extract_quotes, make_session_with_fact, serialize_cached_prefix
from trimtab.runtime.corpus_loader import CorpusLoader
from trimtab.store.erasure import delete_conversation

SHOP_FACT = "the shop's quarantine list is empty"


@pytest.fixture
async def proxy(start_proxy, get_project_headers):
    """A proxy that has a conversation with SHOP_FACT in the project `shop`, and a later one with FACT and no key."""
    proxy = await start_proxy(window=WINDOW)
    proxy.shop_headers = get_project_headers(proxy, "shop")
    await proxy.send_chat(make_session_with_fact(SHOP_FACT, round_count=20), headers=proxy.shop_headers)
    await proxy.send_chat(make_session_with_fact())
    await proxy.fetch_metrics()
    return proxy


def find_facts(text):
    return {fact for fact in (FACT, SHOP_FACT) if fact in text}


async def test_recall_searches_the_store_a_project_or_a_conversation(proxy):
    keyless_conversation = (await proxy.wait_for_totals(2))["recent"][0]["conversation"]
    for flags, expected_facts in (
        ([], {FACT, SHOP_FACT}),
        (["--project", "shop"], {SHOP_FACT}),
        (["--conversation", keyless_conversation[:6]], {FACT}),
    ):
        assert find_facts(proxy.run_cli("recall", "quarantine", "bay", *flags).stdout) == expected_facts
    assert "`src/part_7.py` read" in proxy.run_cli("recall", "--mode", "touched", "part_7").stdout
    assert proxy.run_cli("recall", "zzyzx").exit_code == 1
    assert "name one of: shop" in proxy.run_cli("recall", "bay", "--project", "shoe").stderr
    assert "no such conversation" in proxy.run_cli("recall", "bay", "--conversation", "%").stderr


async def test_recall_prints_the_match_first_and_nothing_from_adjacent_conversations(start_proxy):
    proxy = await start_proxy()
    conversations = (["Water the ferns."], ["Good morning.", "Hello.", "Feed the axolotl."], ["Paint the fence."])
    for call_count, texts in enumerate(conversations, 1):
        factories = cycle((make_user_message, make_assistant_message))
        await proxy.send_chat([next(factories)(text) for text in texts])
        await proxy.wait_for_totals(call_count)
    assert extract_quotes(proxy.run_cli("recall", "axolotl").stdout) == ["Feed the axolotl."]
    quotes = extract_quotes(proxy.run_cli("recall", "feed axolotl").stdout)
    assert quotes == ["Feed the axolotl.", "Hello.", "Good morning."]


async def test_recall_result_is_the_same_before_and_after_indexing(proxy):
    unindexed_output = proxy.run_cli("recall", "quarantine ledger").stdout
    await wait_until(lambda: json.loads(proxy.run_cli("status", "--json").stdout)["index"]["waiting"] == 0)
    assert proxy.run_cli("recall", "quarantine ledger").stdout == unindexed_output


async def test_recall_of_a_handle_or_a_memory_does_not_load_the_index(start_proxy, monkeypatch):
    proxy = await start_proxy()
    await proxy.send_chat([make_user_message("Always count in cents.")], headers=proxy.create_key())
    (record,) = await proxy.fetch_records()
    monkeypatch.delattr(CorpusLoader, "load_project_corpus")
    memory_id = json.loads(proxy.run_cli("memory", "list", "--all", "--json").stdout)[0]["id"]
    for arguments in ([record.handle], [memory_id], ["cents", "--mode", "memory"]):
        assert "Always count in cents." in proxy.run_cli("recall", *arguments).stdout


async def test_recall_reports_a_conversation_that_is_deleted_during_the_search(start_proxy, monkeypatch):
    proxy = await start_proxy()
    await proxy.send_chat([make_user_message("Hello.")])
    (record,) = await proxy.fetch_records()
    load_project_corpus = CorpusLoader.load_project_corpus

    def load_corpus_and_delete(loader, access_scope):
        corpus = load_project_corpus(loader, access_scope)
        with proxy.open_store() as database:
            delete_conversation(database, record.conversation)
        return corpus

    monkeypatch.setattr(CorpusLoader, "load_project_corpus", load_corpus_and_delete)
    result = proxy.run_cli("recall", "hello")
    assert result.exit_code == 1
    assert "has just been deleted" in result.stderr


async def test_send_inserts_the_results_once_into_that_branch_and_they_persist(proxy, provider, start_proxy):
    assert proxy.run_cli("recall", "--send", "--tokens", "400", "quarantine").exit_code == 0
    await proxy.send_chat(make_session_with_fact("another branch"))
    assert FACT not in provider.last_request.text

    history = [*make_session_with_fact(), *make_read_rounds(1, first_index=100)]
    await proxy.send_chat(history)
    first_request = provider.last_request
    assert FACT in "".join(extract_quotes(get_text(first_request.messages[-1])))
    assert "list is empty" not in first_request.text

    proxy = await start_proxy(window=WINDOW)
    await proxy.send_chat([*history, *make_read_rounds(1, 2, first_index=101)])
    assert serialize_cached_prefix(provider.last_request).startswith(serialize_cached_prefix(first_request))
    assert provider.last_request.text.count(FACT) == 1


async def test_send_with_a_project_inserts_its_other_conversations_into_an_untrimmed_one(proxy, provider):
    history = [make_user_message("A new day."), make_assistant_message("Good morning."), make_user_message("Begin.")]
    await proxy.send_chat(history, headers=proxy.shop_headers)
    await proxy.wait_for_totals(3)
    proxy.run_cli("recall", "--send", "--project", "shop", "quarantine")
    history += [make_assistant_message("Begun."), make_user_message("More.")]
    await proxy.send_chat(history, headers=proxy.shop_headers)
    assert find_facts(provider.last_request.text) == {SHOP_FACT}


async def test_send_truncates_oversized_results_and_inserts_them_once(proxy, provider):
    proxy.run_cli("recall", "--send", "--tokens", "20000", "ledger")
    history = make_session_with_fact()
    actions = [
        (await proxy.send_chat([*history, *make_read_rounds(round_count, 2, first_index=100)])).action
        for round_count in range(1, 6)
    ]
    assert "The rest did not fit" in provider.calls[-5].text
    assert actions.count("trim") <= 2
    assert provider.overflow_count == 0


@pytest.mark.parametrize(
    ("handle", "expected_message"), [("nonsense", "not a handle"), ("h:00000000", "No stored message")]
)
def test_show_reports_an_invalid_or_unknown_handle(handle, expected_message):
    run_command("url", "--project", "shop")  # creates the store
    result = run_command("show", handle)
    assert result.exit_code == 1
    assert expected_message in result.stderr


async def test_mcp_flags_select_what_is_searched(proxy, provider, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for flags, expected_facts in (([], set()), (["--project", "shop"], {SHOP_FACT}), (["--all"], {FACT, SHOP_FACT})):
        async with connect_mcp_client(proxy.data_directory, *flags, "--upstream", provider.url) as client:
            assert find_facts(await call_mcp_tool(client, "recall", query="quarantine")) == expected_facts


async def test_mcp_serves_tools_and_errors_over_stdio(tmp_path):
    command = StdioServerParameters(command=TRIMTAB_EXECUTABLE, args=["mcp"], cwd=tmp_path, env=dict(os.environ))
    async with Client(command) as client:
        assert "recall" in [tool.name for tool in (await client.list_tools()).tools]
        result = await client.call_tool("recall", {"query": "/(/"})
    assert result.is_error
    assert "regex is not valid" in result.content[0].text


async def test_repeats_lists_each_duplicate_with_its_tier_score_and_match(start_proxy):
    proxy = await start_proxy(window=4000)
    log = "\n".join(f"test_berth_{index} passed in the harbour suite" for index in range(60))
    history = [make_user_message("Go.")]
    for index, output in enumerate([log, f"{log}\n1 failed", f"{log}\nall passed", f"{log}\nall passed"] * 2):
        history += make_tool_round(f"t{index}", "shell", {"command": "test"}, output)
    await proxy.replay_session(history)
    await proxy.wait_for_totals(8)

    report = json.loads(proxy.run_cli("repeats", "--json").stdout)
    assert [(row["use"], row["tier"]) for row in report["tiers"]] == [("trim", "exact"), ("trim", "minhash")]
    for row in report["latest"]:
        is_identical = proxy.run_cli("show", row["handle"]).stdout == proxy.run_cli("show", row["match"]).stdout
        assert is_identical == (row["tier"] == "exact")
        assert row["score"] > 0.8
        assert row["saved"] > 2000
    assert "minhash" in proxy.run_cli("repeats").stdout
