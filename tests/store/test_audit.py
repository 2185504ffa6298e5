"""Each interface that shows an admin another owner's text records that. Only Ann's text contains "Zanzibar"."""

import dataclasses
import json
import os

import pytest
from mcp import Client, StdioServerParameters

from tests.support.histories import TOOLS, make_user_message
from tests.support.proxy import TRIMTAB_EXECUTABLE
from trimtab.dashboard.app import PAGES
from trimtab.dashboard.context import DashboardContext
from trimtab.errors import StoreError
from trimtab.store.access import compute_key_id
from trimtab.store.audit import list_reads
from trimtab.store.schema import audit_log


@pytest.fixture
async def proxy(start_proxy):
    proxy = await start_proxy()
    for owner, word in (("bob", "Timbuktu"), ("ann", "Zanzibar")):
        headers = proxy.create_key("--owner", owner, "--project", "shop")
        await proxy.send_chat([make_user_message(f"Always ship to {word}.")], headers=headers, tools=TOOLS)
    return proxy


@pytest.fixture
async def ann_call(proxy):
    return (await proxy.fetch_records())[-1]


def pop_reads(proxy):
    with proxy.open_store() as database, database.write() as connection:
        reads = list_reads(connection, 100)
        connection.execute(audit_log.delete())
    return reads


async def test_each_page_that_shows_an_owners_text_is_recorded(proxy, ann_call, admin, monkeypatch):
    monkeypatch.setattr(DashboardContext, "start_topic_update", lambda *_: False)
    named_admin = dataclasses.replace(admin, headers=proxy.create_key("--admin", "--name", "Security"))
    ann = dataclasses.replace(admin, headers=proxy.create_key("--dashboard", "--owner", "ann"))
    ids_by_section = {"conversations": ann_call.conversation, "calls": ann_call.id, "messages": ann_call.handle}
    key_id = compute_key_id(named_admin.headers["Authorization"].removeprefix("Bearer "))[:8]
    recorded_count = 0
    for route in PAGES:
        path = route[1:].format(id=ids_by_section.get(route[1:].partition("/")[0])) or "overview"
        page = json.dumps(await named_admin.get(f"{path}?project=ann/shop"))
        reads = pop_reads(proxy)
        if "Zanzibar" in page:
            read, page_read = reads
            assert page_read["owners"] == read["owners"]
            assert read["owners"] == (["ann", "bob"] if "Timbuktu" in page else ["ann"]), route
            assert (read["reader"], read["resource"]) == (f"Security (key {key_id})", f"/api/{path}")
            recorded_count += 1
            await ann.get(f"{path}?project=ann/shop")
            assert pop_reads(proxy) == []
    assert recorded_count >= 7


async def test_an_owner_sees_who_read_their_text_and_a_reload_adds_no_entry(proxy, ann_call, admin):
    for _ in range(2):
        await admin.get(f"calls/{ann_call.id}")  # as a page, and as JSON
    for owner, expected_readers in (("ann", ["the admin token"] * 2), ("bob", [])):
        viewer = dataclasses.replace(admin, headers=proxy.create_key("--dashboard", "--owner", owner))
        assert [read["reader"] for read in (await viewer.get("team"))["reads"]] == expected_readers
    assert f"the admin token  /dashboard/calls/{ann_call.id}  ann" in proxy.run_cli("audit").stdout
    await admin.post_action("backup")
    assert pop_reads(proxy)[0]["owners"] == ["ann", "bob"]


async def test_text_is_withheld_if_its_reading_cannot_be_recorded(proxy, ann_call, admin, monkeypatch):
    def reject_write(*_arguments, **_options):
        raise StoreError("The disk is full")

    monkeypatch.setattr("trimtab.store.audit.upsert_rows", reject_write)
    assert "Zanzibar" not in json.dumps(await admin.get(f"calls/{ann_call.id}", 503))
    assert "The disk is full" in proxy.run_cli("show", ann_call.handle).output
    assert proxy.run_cli("store", "backup").exit_code == 0


async def test_each_command_that_prints_an_owners_text_is_recorded(proxy, ann_call, provider):
    for command, expected_owners in {
        "recall ship": ["ann", "bob"],
        "recall ship --owner ann": ["ann"],
        "recall ship --project ann/shop": ["ann"],
        f"recall ship --conversation {ann_call.conversation}": ["ann"],
        f"show {ann_call.handle}": ["ann"],
        "memory list --all": ["ann", "bob"],
        "memory search ship --all": ["ann", "bob"],
        "memory export --project ann/shop": ["ann"],
        "store backup": ["ann", "bob"],
    }.items():
        assert proxy.run_cli(*command.split()).exit_code == 0, command
        (read,) = pop_reads(proxy)
        assert read["owners"] == expected_owners, command
        assert "ship" not in read["resource"]
    for command in ("status", "keys list", "memory list", "audit"):
        assert "Zanzibar" not in proxy.run_cli(*command.split()).output
    assert pop_reads(proxy) == []

    arguments = ["mcp", "--project", "ann/shop", "--upstream", provider.url, "--data-dir", str(proxy.data_directory)]
    async with Client(
        StdioServerParameters(command=TRIMTAB_EXECUTABLE, args=arguments, env=dict(os.environ))
    ) as client:
        assert "Zanzibar" in (await client.call_tool("recall", {"query": "ship"})).content[0].text
    assert [(read["resource"], read["owners"]) for read in pop_reads(proxy)] == [("trimtab mcp", ["ann"])]
