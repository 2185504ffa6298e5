"""Real agents work through a team's server with `trimtab run --server`."""

import contextlib
from pathlib import Path

import pytest

from tests.real.test_agents import parametrize_agents, sandbox  # noqa: F401
from tests.support.histories import make_assistant_message
from tests.support.proxy import TRIMTAB_EXECUTABLE

pytestmark = pytest.mark.agents


def read_command_lines():
    command_lines = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):  # the process has exited
            command_lines.append(path.read_bytes())
    return b"\n".join(command_lines)


@parametrize_agents
async def test_an_agent_needs_only_its_project_key(set_up_agent, sandbox, provider, start_proxy, monkeypatch):  # noqa: F811
    monkeypatch.setenv("TRIMTAB_KEY_ANTHROPIC", "server-api-key")
    monkeypatch.setenv("TRIMTAB_KEY_OPENAI", "server-api-key")
    names = ["anthropic", "openai"]
    server = await start_proxy(upstream=None, upstreams=dict.fromkeys(names, provider.url), lend=names)
    key = server.run_cli("keys", "create", "--owner", "member", "--project", "shop").stdout.strip()
    command = set_up_agent(sandbox, provider.url)
    sandbox.env = {name: value for name, value in sandbox.env.items() if not name.endswith("_API_KEY")}
    sandbox.env["TRIMTAB_SERVER_KEY"] = key
    snapshots = []

    def record_command_lines(_request):
        snapshots.append(read_command_lines())
        return make_assistant_message("ALL READ")

    provider.model = record_command_lines
    stdout, _ = await sandbox.run_process(TRIMTAB_EXECUTABLE, "run", "--server", server.url, "--", *command)

    assert b"ALL READ" in stdout
    assert all(server.url.encode() in snapshot and key.encode() not in snapshot for snapshot in snapshots)
    assert {request.headers["Authorization"] for request in provider.calls} == {"Bearer server-api-key"}
    assert {(record.owner, record.status) for record in await server.fetch_records()} == {("member", 200)}
