"""`trimtab run`, with small programs in place of agents."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
from http import HTTPStatus

from tests.support.proxy import TRIMTAB_EXECUTABLE, serve_in_subprocess

CLIENT_EXIT_CODE = 3
# Prints its base URL, waits for a line of input, and then calls each API whose variable is in CALLED_VARIABLES.
CLIENT_PROGRAM = f"""
import json, os, sys, urllib.request
print(os.environ["OPENAI_BASE_URL"], flush=True)
sys.stdin.readline()
paths = {{"OPENAI_BASE_URL": "/chat/completions", "ANTHROPIC_BASE_URL": "/v1/messages"}}
text = os.environ.get("USER_TEXT", "Hi")
body = json.dumps({{"model": "m", "messages": [{{"role": "user", "content": text}}]}}).encode()
for variable in os.environ.get("CALLED_VARIABLES", "OPENAI_BASE_URL").split():
    urllib.request.urlopen(os.environ[variable] + paths[variable], body).read()
sys.exit({CLIENT_EXIT_CODE})
"""
SIGNAL_PROGRAM = """
import os, signal, time
signal.signal(signal.SIGINT, lambda *_: os.write(1, b"interrupted\\n"))  # print() is not reentrant
print("ready", flush=True)
time.sleep(60)
"""
HANDLER_EXIT_CODE = 7
EXITING_HANDLER_PROGRAM = f"""
import signal, sys, time
signal.signal(signal.SIGINT, lambda *_: sys.exit({HANDLER_EXIT_CODE}))
print("ready", flush=True)
time.sleep(60)
"""


async def start_run(directory, program=CLIENT_PROGRAM, **variables):
    """Start `trimtab run` on the store in `directory`/data. Return the process and the program's first line."""
    command = [TRIMTAB_EXECUTABLE, "run", "--data-dir", directory / "data", "--", sys.executable, "-I", "-c", program]
    env = {name: value for name, value in os.environ.items() if not name.startswith(("OPENAI_", "ANTHROPIC_"))}
    del env["TRIMTAB_SUMMARISER"]  # a run with a setting of its own does not reuse a server
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = await asyncio.create_subprocess_exec(
        *command, env=env | variables, cwd=directory, start_new_session=True, **pipes
    )
    return process, (await process.stdout.readline()).decode().strip()


async def test_concurrent_runs_use_their_own_providers_and_outlive_each_other(start_provider, tmp_path):
    openai_provider, anthropic_provider, http_proxy = [await start_provider() for _ in range(3)]
    (direct_run, _), (proxied_run, _) = await asyncio.gather(
        start_run(
            tmp_path,
            OPENAI_BASE_URL=f"{openai_provider.url}/team",
            ANTHROPIC_BASE_URL=anthropic_provider.url,
            CALLED_VARIABLES="OPENAI_BASE_URL ANTHROPIC_BASE_URL",
        ),
        start_run(tmp_path, OPENAI_BASE_URL="http://provider.invalid/v1", http_proxy=http_proxy.url, no_proxy=""),
    )

    stdout, stderr = await direct_run.communicate(b"\n")
    assert [request.path for request in openai_provider.calls] == ["/team/chat/completions"]
    assert [request.path for request in anthropic_provider.calls] == ["/v1/messages"]
    assert (direct_run.returncode, stdout) == (CLIENT_EXIT_CODE, b"")
    assert stderr.startswith(b"trimtab: 2 calls, 0 trims, ")
    assert stderr.count(b"\n") == 1

    await proxied_run.communicate(b"\n")
    assert proxied_run.returncode == CLIENT_EXIT_CODE
    # Trimtab's call goes through the HTTP proxy, and the agent's call to Trimtab does not.
    assert [request.headers["Host"] for request in http_proxy.calls] == ["provider.invalid"]


async def test_run_ends_by_saying_what_was_remembered_retired_and_suggested(provider, tmp_path):
    for text in ("Always use tabs. Never push to main.", "Always use spaces. I prefer short names."):
        process, _ = await start_run(tmp_path, OPENAI_BASE_URL=f"{provider.url}/v1", USER_TEXT=text)
        _, stderr = await process.communicate(b"\n")
    retired, remembered, suggested, offer, undo_hint = stderr.decode().splitlines()[1:]
    assert re.fullmatch(r"trimtab: Retired m:\w+: Always use tabs\.", retired)
    assert re.fullmatch(r"trimtab: Remembered m:\w+: Always use spaces\.", remembered)
    assert "AGENTS.md" in offer
    assert "memory accept" in undo_hint
    assert "1 new suggestion" in suggested


async def test_running_server_is_reused_with_a_restricted_key_or_with_its_own_url(start_provider, http, tmp_path):
    agent_provider, server_provider = await start_provider(), await start_provider()
    async with serve_in_subprocess(tmp_path / "data", http, "--upstream", server_provider.url) as proxy:
        (keyed_run, keyed_url), (direct_run, direct_url) = await asyncio.gather(
            start_run(tmp_path, OPENAI_BASE_URL=f"{agent_provider.url}/v1"),
            start_run(tmp_path, OPENAI_BASE_URL=f"{proxy.url}/v1"),
        )

        assert keyed_url.startswith(f"{proxy.url}/p/")
        await http.get(keyed_url.removesuffix("/v1") + "/default/v1/models")
        _, stderr = await keyed_run.communicate(b"\n")
        assert stderr.startswith(b"trimtab: 1 call,")
        assert len(agent_provider.calls) == 1
        assert (server_provider.calls, server_provider.other_requests) == ([], [])

        assert direct_url == f"{proxy.url}/v1"
        await direct_run.communicate(b"\n")
        assert len(server_provider.calls) == 1
        assert (await proxy.wait_for_totals(2))["calls"] == 2

        async with asyncio.timeout(2):  # the server caches a key briefly
            while (await http.get(f"{keyed_url}/models")).status != HTTPStatus.UNAUTHORIZED:  # noqa: ASYNC110
                await asyncio.sleep(0.05)


async def test_server_with_an_invalid_proof_is_not_reused(provider, tmp_path):
    (tmp_path / "data").mkdir()
    announcement = {"host": "127.0.0.1", "port": int(provider.url.rpartition(":")[2]), "secret": "s"}
    (tmp_path / "data/trimtab.server").write_text(json.dumps(announcement))
    provider.routes = {"/healthz": {"status": "ok", "proof": "guess"}}
    process, base_url = await start_run(tmp_path, OPENAI_BASE_URL=f"{provider.url}/v1")
    await process.communicate(b"\n")
    assert base_url.startswith("http://127.0.0.1:")
    assert not base_url.startswith(provider.url)


async def test_a_run_reports_the_calls_that_were_not_trimmed(provider, tmp_path):
    provider.routes["/v1/completions"] = {}
    program = "import os, urllib.request; urllib.request.urlopen(os.environ['OPENAI_BASE_URL'] + '/completions', b'{}')"
    process, _ = await start_run(tmp_path, program, OPENAI_BASE_URL=f"{provider.url}/v1")
    _, stderr = await process.communicate()
    assert b"not trimmed: 1 call to 127.0.0.1 /completions" in stderr
    assert b"no model calls" not in stderr


async def test_signals_are_forwarded_and_determine_the_exit_code(tmp_path):
    process, _ = await start_run(tmp_path, SIGNAL_PROGRAM)
    process.send_signal(signal.SIGINT)
    assert await process.stdout.readline() == b"interrupted\n"
    process.send_signal(signal.SIGTERM)
    _, stderr = await process.communicate()
    assert b"no model calls" in stderr
    assert process.returncode == 128 + signal.SIGTERM


async def test_exit_code_of_the_programs_signal_handler_is_returned(tmp_path):
    process, _ = await start_run(tmp_path, EXITING_HANDLER_PROGRAM)
    process.send_signal(signal.SIGINT)
    _, stderr = await process.communicate()
    assert b"no model calls" in stderr
    assert process.returncode == HANDLER_EXIT_CODE
