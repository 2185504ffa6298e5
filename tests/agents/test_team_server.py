"""`trimtab run --server` puts a program behind a team's server."""

import asyncio
import os
import pty
import subprocess
import sys
import termios
import tty

import pytest

from tests.support.proxy import TRIMTAB_EXECUTABLE, wait_until
from trimtab.server.discovery import MEMORIES_PATH

# It makes one call, and prints the status and the command lines of itself and of its parent.
PROGRAM = """
import json, os, urllib.error, urllib.request
body = json.dumps({"model": "m", "messages": [{"role": "user", "content": os.getenv("USER_TEXT", "Hello.")}]}).encode()
headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "Content-Type": "application/json"}
request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
try:
    print(urllib.request.urlopen(request).status)
except urllib.error.HTTPError as error:
    print(error.status)
print(*(open(f"/proc/{pid}/cmdline").read() for pid in (os.getpid(), os.getppid())), os.getenv("TRIMTAB_SERVER_KEY"))
"""


@pytest.fixture
async def server(start_proxy, provider, monkeypatch):
    """A server that reaches `openai` through a gateway, with its own API key."""
    monkeypatch.setenv("TRIMTAB_KEY_OPENAI", "server-api-key")
    return await start_proxy(upstream=None, upstreams={"openai": provider.url}, lend=["openai"])


@pytest.fixture
def key(server):
    return server.run_cli("keys", "create", "--owner", "member", "--project", "shop").stdout.strip()


@pytest.fixture
def run_member(tmp_path):
    program_path = tmp_path / "program.py"
    program_path.write_text(PROGRAM)

    async def run_member(url, *options, typed_key=None, **variables):
        """Return the exit status and all output. With `typed_key`, run in a terminal and type it at the prompt."""
        command = [TRIMTAB_EXECUTABLE, "run", "--server", url, *options, "--", sys.executable, program_path]
        env = {"HOME": str(tmp_path / "member"), "PYTHONPATH": os.environ.get("PYTHONPATH", ""), **variables}
        process_options = {"env": env, "cwd": tmp_path, "stdout": subprocess.PIPE, "start_new_session": True}
        if typed_key is None:
            streams = {"stdin": subprocess.DEVNULL, "stderr": subprocess.STDOUT}
            process = await asyncio.create_subprocess_exec(*command, **streams, **process_options)
            output, _ = await process.communicate()
            return process.returncode, output.decode()
        controller, terminal = pty.openpty()
        with os.fdopen(controller, "r+b", buffering=0) as user, os.fdopen(terminal, "rb"):
            process = await asyncio.create_subprocess_exec(*command, stdin=terminal, stderr=terminal, **process_options)
            await wait_until(lambda: not termios.tcgetattr(terminal)[tty.LFLAG] & termios.ECHO, timeout_seconds=120)
            user.write(f"{typed_key}\n".encode())
            output, _ = await process.communicate()
            screen = user.read(4096)
        return process.returncode, (output + screen).decode()

    return run_member


async def test_the_key_is_asked_for_once_and_is_in_no_command_line(server, key, provider, run_member, tmp_path):
    status, output = await run_member(server.url)
    assert (status, "No key is saved" in output) == (1, True)
    for typed_key in (key, None):
        status, output = await run_member(server.url, typed_key=typed_key)
        assert (status, output[:3]) == (0, "200"), output
        assert key not in output
    assert provider.last_request.headers["Authorization"] == "Bearer server-api-key"
    assert [(record.owner, record.project) for record in await server.fetch_records()] == [("member", "shop")] * 2
    (key_file,) = (path for path in (tmp_path / "member").rglob("*") if path.is_file())
    assert (key_file.read_text(), key_file.stat().st_mode & 0o777) == (key, 0o600)

    status, output = await run_member(provider.url)  # the saved key is for the first server only
    assert (status, "No key is saved" in output) == (1, True)
    server.run_cli("keys", "revoke", key)
    new_key = server.run_cli("keys", "create", "--owner", "member").stdout.strip()
    status, output = await run_member(server.url, typed_key=new_key)
    assert (status, key_file.read_text()) == (0, new_key)


async def test_the_run_ends_by_saying_what_the_server_remembered(server, key, run_member, http):
    _, output = await run_member(server.url, TRIMTAB_SERVER_KEY=key, USER_TEXT="Never push tags. I prefer short names.")
    remembered, suggested = output.splitlines()[-2:]
    assert remembered.startswith("trimtab: Remembered m:")
    assert remembered.endswith("Never push tags.")
    assert suggested == "trimtab: The dashboard has 1 new suggestion."

    rule = [{"role": "user", "content": "Always call me Al."}]
    await server.send_chat(rule, path="/openai/v1/chat/completions", headers={"x-trimtab-key": key}, user="a")
    other_keys = [
        ("--owner", "other", "--project", "shop"),
        ("--owner", "member", "--project", "shop", "--only", "groq"),
    ]
    for headers, expected in [({"x-trimtab-key": key}, 2), *((server.create_key(*flags), 0) for flags in other_keys)]:
        assert len(await (await http.get(server.url + MEMORIES_PATH, headers=headers)).json()) == expected


async def test_a_provider_that_the_server_lacks_is_never_called_directly(server, key, start_provider, run_member):
    other_provider = await start_provider()
    variables = {"TRIMTAB_SERVER_KEY": key, "OPENAI_BASE_URL": f"{other_provider.url}/v1"}
    _, output = await run_member(server.url, **variables)
    assert output.startswith("404")
    assert key not in output
    status, output = await run_member(server.url, ANTHROPIC_BASE_URL=other_provider.url, **variables)
    assert (status, "With --upstream, name one of: openai" in output) == (1, True)
    _, output = await run_member(server.url, "--upstream", "openai", **variables)
    assert output.startswith("200")
    assert other_provider.calls == []


@pytest.mark.parametrize("path", ["/v1/", "/dashboard/~0123/team"])
async def test_the_server_url_may_be_the_base_url_or_a_dashboard_page(server, key, run_member, path):
    status, output = await run_member(server.url + path, TRIMTAB_SERVER_KEY=key)
    assert (status, output[:3]) == (0, "200"), output


async def test_invalid_input_gets_a_clear_error(server, key, provider, run_member):
    for url, options, given_key, expected_message in (
        (f"{server.url}/p/{key}", [], key, "without a key"),
        (server.url.removeprefix("http://"), [], key, "Error: --server needs a URL"),
        (f"{server.url}?token=secret", [], key, "without a query"),
        (server.url, [], "sk-a-provider-key", "starts with ttk_"),
        (server.url, [], "ttk_0123456789", "rejected the key"),
        (server.url, ["--window", "9000"], key, "--window has no effect"),
        (server.url, ["--upstream", "nowhere"], key, "must be one of"),
        (provider.url, [], key, "not as a Trimtab"),
    ):
        status, output = await run_member(url, *options, TRIMTAB_SERVER_KEY=given_key)
        assert status in (1, 2)
        assert expected_message in output


async def test_the_description_lists_only_what_the_key_can_reach(server, provider, http):
    headers = server.create_key("--only", "openai")
    response = await http.get(f"{server.url}/.well-known/trimtab", headers=headers)
    assert list((await response.json())["upstreams"]) == ["openai"]
    assert provider.url not in await response.text()
