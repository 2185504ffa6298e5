"""Real agents show the error of the spending cap, and stop."""

import asyncio

import pytest

from tests.real.test_agents import PIPES, TIMEOUT_SECONDS, parametrize_agents, sandbox

__all__ = ["sandbox"]

pytestmark = pytest.mark.agents


@parametrize_agents
async def test_an_agent_shows_that_the_cap_is_reached_and_exits(
    sandbox, start_proxy, provider, set_up_agent, monkeypatch
):
    monkeypatch.setenv("TRIMTAB_KEY_DEFAULT", "made-up")
    proxy = await start_proxy(lend=["default"], spending_cap=0, price={"input": 1, "output": 1})
    key = proxy.run_cli("keys", "create", "--owner", "ann").stdout.strip()
    command = set_up_agent(sandbox, f"{proxy.url}/p/{key}")
    process = await asyncio.create_subprocess_exec(*command, cwd=sandbox.project, env=sandbox.env, **PIPES)
    try:
        output = b"".join(await asyncio.wait_for(process.communicate(), TIMEOUT_SECONDS))
    finally:
        if process.returncode is None:
            process.terminate()
    assert b"has reached the monthly spending cap" in output
    assert provider.calls == []
