"""The expiry, names and last use of keys, the totals by owner, and `--project OWNER/NAME`."""

import asyncio
import json
import logging
import sys
import time
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from tests.support.commands import run_command
from tests.support.histories import make_user_message
from tests.support.proxy import TRIMTAB_EXECUTABLE
from trimtab.cli import main
from trimtab.store.access import delete_keys
from trimtab.store.schema import keys

GREETING = [make_user_message("Hello.")]


def list_keys(proxy):
    return json.loads(proxy.run_cli("keys", "list", "--json").stdout)


def advance_key_clock(monkeypatch, days):
    clock = SimpleNamespace(time=lambda: time.time() + days * 86_400)
    monkeypatch.setattr("trimtab.store.access.time", clock)


async def test_a_key_stops_working_when_it_expires_and_stays_listed(start_proxy, http, monkeypatch):
    proxy = await start_proxy()
    headers = proxy.create_key("--owner", "ann", "--expires", "30")
    admin_headers = proxy.create_key("--admin", "--name", "Prometheus", "--expires", "30")
    permanent_headers = proxy.create_key("--owner", "ann")
    assert (await proxy.send_chat(GREETING, headers=headers)).status == 200
    assert (await http.get(f"{proxy.url}/metrics", headers=admin_headers)).status == 200
    assert "expires " in proxy.run_cli("keys", "list").stdout

    advance_key_clock(monkeypatch, 90)
    response = await proxy.send_chat(GREETING, headers=headers)
    assert response.status == 401
    assert "key of the owner `ann` expired on" in response.error_message
    assert (await http.get(f"{proxy.url}/metrics", headers=admin_headers)).status == 401
    assert (await proxy.send_chat(GREETING, headers=permanent_headers)).status == 200
    with proxy.open_store() as database, database.write() as connection:
        delete_keys(connection, [])  # as at the end of a run
    assert [(key["name"], key["state"]) for key in list_keys(proxy)] == [
        (None, "expired"),
        ("Prometheus", "expired"),
        (None, "active"),
    ]


@pytest.mark.parametrize(
    "arguments",
    [
        ("--expires", "0"),
        ("--expires", "2001-01-01"),
        ("--expires", "soon"),
        ("--expires", "9" * 400),
        ("--name", "\n"),
    ],
)
def test_an_invalid_expiry_or_name_is_rejected(arguments):
    result = CliRunner().invoke(main, ["keys", "create", *arguments], catch_exceptions=False)
    assert (result.exit_code > 0, result.stdout) == (True, "")


async def test_the_last_use_of_a_key_is_not_written_at_each_call(start_proxy, http):
    proxy = await start_proxy()
    headers, admin_headers = proxy.create_key("--owner", "ann"), proxy.create_key("--admin")
    proxy.create_key("--owner", "bob")

    async def list_last_uses():
        await proxy.send_chat(GREETING, headers=headers)
        await http.get(f"{proxy.url}/metrics", headers=admin_headers)
        return [key["last_used"] is not None for key in list_keys(proxy)]

    assert await list_last_uses() == [True, True, False]
    with proxy.open_store() as database, database.write() as connection:
        connection.execute(keys.update().values(last_used=None))
    assert await list_last_uses() == [False, False, False]


async def test_the_status_the_dashboard_and_the_log_show_each_owner(start_proxy, admin, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "trimtab")
    monkeypatch.setenv("TRIMTAB_KEY_DEFAULT", "sk-team")
    monkeypatch.setenv("TRIMTAB_SPENDING_CAP", "20")
    proxy = await start_proxy(lend=["default"], price={"input": 0, "output": 1e6}, rate_limit=2)
    ann_headers, bob_headers = (proxy.create_key("--owner", owner) for owner in ("ann", "bob"))
    responses = [await proxy.send_chat(GREETING, headers=headers) for headers in (bob_headers, *[ann_headers] * 3)]
    assert (responses[-1].status, "the owner `ann`" in responses[-1].error_message) == (429, True)

    status = await proxy.wait_for_totals(3)
    for rows in (status["owners"], (await admin.get("team"))["owners"]):
        values = [[row[name] for name in ("owner", "calls", "cost", "spent", "spending_cap")] for row in rows]
        assert values == [["ann", 2, 14, 14, 20], ["bob", 1, 7, 7, 20]]
    lines = [line.split() for line in proxy.run_cli("status").stdout.splitlines()]
    assert ["ann", "2", "$14.00", "$14.00", "$20.00"] in lines
    assert caplog.text.count("| owner ann |") == 2


async def test_commands_accept_a_project_as_the_status_prints_it(start_proxy):
    proxy = await start_proxy()
    await proxy.send_chat(
        [make_user_message("Always ship to Zanzibar.")], headers=proxy.create_key("--owner", "ann", "--project", "shop")
    )
    await proxy.wait_for_totals(1)
    assert " ann/shop " in proxy.run_cli("status").stdout
    for command, expected_text in {
        "status": "1 in 1 conversation",
        "status --owner ann": "1 in 1 conversation",
        "recall Zanzibar": "Always ship",
        "memory save Invoices are monthly": "m:",
        "memory list": "Invoices",
        "memory export": "Invoices",
        "memory topics list": "",
        "mode manual": "",
        "compact": "will be trimmed",
        "url": "/p/",
        "keys create": "ttk_",
    }.items():
        result = proxy.run_cli(*command.split(), "--project", "ann/shop")
        assert (result.exit_code, expected_text in result.output) == (0, True), command
    assert {(key["owner"], key["project"]) for key in list_keys(proxy)} == {("ann", "shop")}
    assert "1 in 1 conversation" in proxy.run_cli("status", "--project", "Ann/shop").stdout
    assert "name one of: ann/shop" in proxy.run_cli("status", "--project", "shop").output
    assert proxy.run_cli("status", "--project", "ann/shop", "--owner", "bob").exit_code == 1


async def test_a_run_accepts_a_project_as_the_status_prints_it(start_proxy, provider):
    proxy = await start_proxy()
    proxy.create_key("--owner", "ann", "--project", "shop")
    options = ["--project", "ann/shop", "--upstream", provider.url, "--data-dir", str(proxy.data_directory)]
    body = json.dumps({"messages": GREETING}).encode()
    url = "os.environ['OPENAI_BASE_URL'] + '/chat/completions'"
    program = f"import os, urllib.request; urllib.request.urlopen({url}, {body})"
    process = await asyncio.create_subprocess_exec(TRIMTAB_EXECUTABLE, "run", *options, sys.executable, "-c", program)
    assert await process.wait() == 0
    assert [(record.owner, record.project) for record in await proxy.fetch_records()] == [("ann", "shop")]


async def test_an_existing_project_with_a_slash_keeps_its_meaning(start_proxy):
    proxy = await start_proxy()
    proxy.create_key("--project", "ann/shop")
    proxy.create_key("--owner", "ann")
    proxy.create_key("--project", "ann/shop")
    assert [key["owner"] for key in list_keys(proxy)] == ["local", "ann", "local"]


def test_a_project_prefix_that_is_no_owner_gets_a_notice():
    assert "add --owner ann" in run_command("keys", "create", "--project", "ann/shop").stderr
    for options in (["--project", "/src/shop"], ["--project", "acme/shop", "--owner", "bob"], ["--project", "bob/web"]):
        assert run_command("keys", "create", *options).stderr == ""


@pytest.mark.parametrize("command", ["status", "audit", "keys list", "store prune --days 1"])
def test_an_unknown_owner_gets_a_notice(command):
    assert run_command("keys", "create", "--owner", "ann").stderr == ""
    assert "no owner `anne`" in run_command(*command.split(), "--owner", "anne").stderr
    for owner in ("Ann", "local"):
        assert run_command(*command.split(), "--owner", owner).stderr == ""


def test_the_key_list_names_each_role_as_its_flag_does():
    run_command("keys", "create", "--admin")
    run_command("keys", "create", "--dashboard", "--owner", "ann")
    lines = run_command("keys", "list").stdout.splitlines()
    assert [line.split("  ")[2] for line in lines] == ["(admin)", "(ann's dashboard)"]
