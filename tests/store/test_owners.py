"""Isolation of two owners whose projects have the same name.

Only Ann's text contains "Zanzibar", and only Bob's contains "Timbuktu".
"""

import dataclasses
import json
import os

import pytest
import sqlalchemy as sql
from click.testing import CliRunner
from mcp import Client, StdioServerParameters

from tests.support.histories import TOOLS, make_read_rounds, make_session, make_user_message
from tests.support.provider import make_error_response
from tests.support.proxy import TRIMTAB_EXECUTABLE, ProxyClient
from trimtab.cli import main
from trimtab.dashboard.actions import ACTIONS
from trimtab.dashboard.app import ADMIN_ONLY_NAMES, PAGES
from trimtab.dashboard.context import DashboardContext
from trimtab.store.erasure import finish_erasures
from trimtab.store.maintenance import find_integrity_problems, measure_store
from trimtab.store.schema import metadata

ANN = "ann_1"
BOB = "annx1"  # Ann's name matches this as a LIKE pattern


@dataclasses.dataclass
class Scenario:
    proxy: ProxyClient
    ann_headers: dict
    bob_headers: dict
    ann_call: object
    ann_memory: dict


@pytest.fixture
async def scenario(start_proxy):
    """Give each owner a memory and a trimmed conversation of two calls."""
    proxy = await start_proxy(window=8000, sharing="owner")
    ann_headers = proxy.create_key("--owner", ANN.capitalize(), "--project", "shop")
    bob_headers = proxy.create_key("--owner", BOB, "--project", "shop")
    for headers, word in ((bob_headers, "Timbuktu"), (ann_headers, "Zanzibar")):
        first_message = make_user_message(f"Always ship to {word}.")
        for history in ([first_message], [first_message, *make_read_rounds(30)]):
            await proxy.send_chat(history, headers=headers, model=word, tools=TOOLS)
    ann_call = (await proxy.fetch_records())[-1]
    (ann_memory,) = json.loads(proxy.run_cli("memory", "list", "--all", "--json", "--owner", ANN).stdout)
    return Scenario(proxy, ann_headers, bob_headers, ann_call, ann_memory)


def dump_tables(proxy):
    """Return the rows of every table except the search index, which changes in the background, and the audit log."""
    with proxy.open_store() as database, database.read() as connection:
        tables = (table for table in metadata.tables.values() if table.name not in ("entries", "audit_log"))
        return {table.name: sorted(map(repr, connection.execute(sql.select(table)))) for table in tables}


def create_viewer(admin, proxy, owner):
    return dataclasses.replace(admin, headers=proxy.create_key("--dashboard", "--owner", owner))


async def test_an_unfiltered_query_on_an_owner_view_returns_only_that_owners_rows(scenario):
    with scenario.proxy.open_store() as database:
        view = database.restrict_to_owner(ANN)
        with view.read() as connection:
            for table_name in ("messages", "calls", "entries", "memories", "plans"):
                scopes = connection.exec_driver_sql(f"SELECT DISTINCT scope FROM {table_name}").scalars().all()
                assert scopes == [f"{ANN}/shop"], table_name
        view.close()


async def test_recall_and_metrics_return_no_text_of_another_owner(scenario, call_recall_tool, http):
    proxy = scenario.proxy
    for index, query in enumerate(("ship", scenario.ann_memory["sources"][0], scenario.ann_memory["id"])):
        history = make_session(30 + index)
        assert "Zanzibar" not in await call_recall_tool(proxy, history, scenario.bob_headers, query=query, scope="all")
        assert "Zanzibar" in await call_recall_tool(proxy, history, scenario.ann_headers, query=query, scope="all")
    for headers, expected_words in (
        (scenario.bob_headers, ["Timbuktu"]),
        ({}, []),
        (proxy.create_key("--admin"), ["Zanzibar", "Timbuktu"]),
    ):
        metrics = await (await http.get(f"{proxy.url}/metrics", headers=headers)).text()
        assert [word for word in ("Zanzibar", "Timbuktu") if word in metrics] == expected_words


async def test_commands_neither_show_nor_change_the_data_of_another_owner(scenario, provider):
    proxy, call, memory_id = scenario.proxy, scenario.ann_call, scenario.ann_memory["id"]
    original_tables = dump_tables(proxy)
    for command in (
        "status --json",
        f"status --conversation {call.conversation} --json",
        "recall ship",
        "recall --mode memory ship",
        f"recall {memory_id}",
        "memory list --all",
        "memory search ship --all",
        "memory export --project shop",
    ):
        assert "Zanzibar" in proxy.run_cli(*command.split(), "--owner", ANN).output, command
        assert "Zanzibar" not in proxy.run_cli(*command.split(), "--owner", BOB).output, command
    for command in (f"show {call.handle}", f"memory forget {memory_id}", f"compact --conversation {call.conversation}"):
        assert proxy.run_cli(*command.split(), "--owner", BOB).exit_code == 1, command
    keys = json.loads(proxy.run_cli("keys", "list", "--json", "--owner", BOB).stdout)
    assert [key["owner"] for key in keys] == [BOB]

    arguments = ["mcp", "--all", "--upstream", provider.url, "--owner", BOB, "--data-dir", str(proxy.data_directory)]
    server = StdioServerParameters(command=TRIMTAB_EXECUTABLE, args=arguments, env=dict(os.environ))
    async with Client(server) as client:
        text = (await client.call_tool("recall", {"query": "ship"})).content[0].text
    assert "Timbuktu" in text
    assert "Zanzibar" not in text
    assert dump_tables(proxy) == original_tables


async def test_the_dashboard_shows_and_changes_only_the_data_of_its_viewer(scenario, admin, http, monkeypatch):
    proxy, call, memory_id = scenario.proxy, scenario.ann_call, scenario.ann_memory["id"]
    project = f"{ANN}/shop"
    # Build the topics now, because the dashboard's background update would write to the store during the test.
    monkeypatch.setattr(DashboardContext, "start_topic_update", lambda *_: False)
    for owner in (ANN, BOB):
        assert proxy.run_cli("memory", "topics", "list", "--project", "shop", "--owner", owner).exit_code == 0
    await admin.post_action("rewind", call=call.id)
    (override,) = (await admin.get(f"conversations/{call.conversation}"))["steers"]
    ann, bob = create_viewer(admin, proxy, ANN), create_viewer(admin, proxy, BOB)
    ids_by_section = {"conversations": call.conversation, "calls": call.id, "messages": call.handle}
    for route in PAGES:
        name = route.removeprefix("/")
        path = name.format(id=ids_by_section.get(name.partition("/")[0])) or "overview"
        url = f"{path}?project={project}&conversation={call.conversation}"
        if name in ADMIN_ONLY_NAMES:
            ann_status = bob_status = 403
        else:
            ann_status, bob_status = 200, (404 if "{id}" in route else 200)
        assert "Timbuktu" not in json.dumps(await ann.get(url, ann_status)), route
        bob_page = json.dumps(await bob.get(url, bob_status))
        assert "Zanzibar" not in bob_page, route
        assert project not in bob_page, route
    bob_overview = await bob.get("overview")
    assert bob_overview["totals"]["calls"] == 2
    assert (await admin.get("overview"))["totals"]["calls"] == 4
    assert (await http.get(f"{admin.url}/api/bundle", headers=bob.headers)).status == 403

    original_tables = dump_tables(proxy)
    for action in ACTIONS:
        call_id = bob_overview["feed"][0]["id"] if action in ("undo", "switch") else call.id
        for target_id in (call.conversation, memory_id, override["id"]):
            fields = {"call": call_id, "id": target_id, "project": project, "text": "Mine."}
            response = await http.post(f"{admin.url}/api/actions/{action}", json=fields, headers=bob.headers)
            assert response.status in (400, 403, 404) or action == "undo", action
    assert dump_tables(proxy) == original_tables
    await ann.post_action("forget_memory", id=memory_id)


async def test_a_dashboard_key_signs_in_until_it_is_revoked_and_cannot_make_calls(scenario, admin, http):
    proxy = scenario.proxy
    headers = proxy.create_key("--dashboard", "--owner", BOB)
    key = headers["Authorization"].removeprefix("Bearer ")
    assert (await proxy.send_chat([make_user_message("Hello.")], headers=headers)).status == 401
    sign_in_response = await http.get(f"{admin.url}/dashboard?token={key}", allow_redirects=False)
    bob = dataclasses.replace(admin, headers={"Cookie": sign_in_response.headers["Set-Cookie"].partition(";")[0]})
    assert [call["owner"] for call in (await bob.get("overview"))["feed"]] == [BOB, BOB]
    proxy.run_cli("keys", "revoke", key)
    await bob.get("overview", 401)


async def test_erasing_an_owner_also_deletes_the_rows_of_a_later_call(scenario):
    proxy = scenario.proxy
    proxy.run_cli("memory", "topics", "list", "--project", "shop", "--owner", ANN)
    assert proxy.run_cli("store", "erase", "nobody", "-y").exit_code == 1
    assert proxy.run_cli("store", "erase", ANN.capitalize(), "-y").exit_code == 0
    history = [make_user_message("Always ship to Zanzibar."), *make_read_rounds(31)]
    await proxy.send_chat(history, headers=scenario.ann_headers)  # the proxy has cached her key
    await proxy.fetch_metrics()
    with proxy.open_store() as database:
        finish_erasures(database)
        assert [table_name for table_name, rows in dump_tables(proxy).items() if ANN in str(rows)] == ["erased"]
        assert find_integrity_problems(database) == []
        assert measure_store(database)["rows"]["links"] == 61
    assert "Timbuktu" in proxy.run_cli("recall", "ship").stdout


@pytest.mark.parametrize("name", ["a/b", "", "it's", "x" * 101], ids=["slash", "empty", "quote", "long"])
def test_an_invalid_owner_name_is_rejected(name):
    assert "An owner's name" in CliRunner().invoke(main, ["keys", "create", "--owner", name]).stderr


async def test_a_limit_learned_from_one_owners_error_does_not_apply_to_another(start_proxy, provider):
    async def reject_with_caller_text(_request):
        return make_error_response(400, "Unrecognized argument: This model's maximum context length is 4000 tokens")

    proxy = await start_proxy()
    provider.queued_handlers = [reject_with_caller_text]
    ann_headers, bob_headers = (proxy.create_key("--owner", name) for name in ("ann", "bob"))
    assert (await proxy.send_chat(make_session(25), headers=bob_headers)).action == "trim"
    assert (await proxy.send_chat(make_session(25), headers=ann_headers)).action == "pass"
