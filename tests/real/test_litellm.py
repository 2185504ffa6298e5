"""The recipe in docs/teams.md, with the real LiteLLM proxy between Trimtab and two mock providers."""

import asyncio
import contextlib
import socket
import subprocess
import tomllib
from pathlib import Path

import aiohttp
import pytest

from tests.support.api_formats import MOCK_API_FORMATS
from tests.support.histories import TOOLS, list_request_histories, make_session, make_user_message
from tests.support.provider import make_error_response
from tests.support.proxy import wait_until
from tests.test_docs import list_code_blocks
from trimtab.store.spending import load_spending_by_owner

pytestmark = pytest.mark.litellm

REPOSITORY = Path(__file__).parents[2]
TEAMS_PAGE = REPOSITORY / "docs/teams.md"
STARTUP_TIMEOUT_SECONDS = 300
GATEWAY_KEY = "sk-made-up-gateway-key-0123456789abcdef"
WINDOW = 8000
GREETING = [make_user_message("Hello.")]
BUNDLED_DATA = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")


@pytest.fixture
async def backup_provider(start_provider):
    return await start_provider()


@pytest.fixture
async def litellm_url(provider, backup_provider, http, tmp_path):
    external_interfaces = [name for _, name in socket.if_nameindex() if name.startswith(("eth", "en", "wl"))]
    assert external_interfaces == [], "Run these tests under `unshare --net`."
    (config,) = list_code_blocks(TEAMS_PAGE, "yaml")
    (tmp_path / "litellm.yaml").write_text(config.replace("200000", str(WINDOW)))
    env = {f"LITELLM_LOCAL_{name}": "True" for name in BUNDLED_DATA} | {
        "HOME": str(tmp_path),
        "LITELLM_MASTER_KEY": GATEWAY_KEY,
        "PRIMARY_URL": provider.url,
        "PRIMARY_KEY": "made-up-primary",
        "BACKUP_URL": backup_provider.url,
        "BACKUP_KEY": "made-up-backup",
    }
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = ["--config", "litellm.yaml", "--host", "127.0.0.1", "--port", str(port), "--telemetry", "False"]
    with (tmp_path / "litellm.log").open("wb") as log:
        process = await asyncio.create_subprocess_exec(
            REPOSITORY / ".cache/litellm/bin/litellm",
            *arguments,
            cwd=tmp_path,
            env=env,
            stdout=log,
            stderr=subprocess.STDOUT,
        )
    url = f"http://127.0.0.1:{port}"
    try:
        async with asyncio.timeout(STARTUP_TIMEOUT_SECONDS):
            while not await is_listening(http, url):
                assert process.returncode is None, (tmp_path / "litellm.log").read_text()
                await asyncio.sleep(0.2)
        yield url
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()


async def is_listening(http, url):
    with contextlib.suppress(aiohttp.ClientConnectionError):
        async with http.get(f"{url}/health/liveliness") as response:
            return response.ok
    return False


async def test_calls_through_litellm_are_trimmed_metered_and_failed_over(
    start_proxy, provider, backup_provider, litellm_url, monkeypatch
):
    """This is one test, because LiteLLM takes long to start."""
    monkeypatch.setenv("TRIMTAB_KEY_LITELLM", GATEWAY_KEY)
    settings = tomllib.loads(list_code_blocks(TEAMS_PAGE, "toml")[-1]) | {"upstreams": {"litellm": litellm_url}}
    (model,) = settings["allowed_models"]
    proxy = await start_proxy(**settings)
    headers = proxy.create_key("--owner", "ann")
    provider.window = backup_provider.window = WINDOW

    # Each API format is trimmed to the window that LiteLLM lists, streamed or not.
    for api_format in MOCK_API_FORMATS:
        actions = []
        for index, history in enumerate(list_request_histories(make_session(24))[::3]):
            fields = {"model": model, "tools": TOOLS, "stream": index % 2 == 0, api_format.output_limit_field: 500}
            response = await proxy.send_history(api_format, history, headers, **fields)
            assert response.status == 200, response.raw
            assert b"Done." in response.raw
            actions.append(response.action)
        assert "trim" in actions
    assert not any(request.has_overflowed or request.validation_error for request in provider.calls)
    assert {request.headers["x-api-key"] for request in provider.calls} == {"made-up-primary"}
    assert backup_provider.calls == []

    # Trimtab's records and its spending agree with what the provider counted.
    records = await proxy.fetch_records()
    assert {record.window_tokens for record in records} == {WINDOW}
    assert [record.prompt_tokens for record in records] == [request.prompt_tokens for request in provider.calls]
    with proxy.open_store() as database:
        expected_spending = {"ann": pytest.approx(sum(record.cost for record in records))}
        await wait_until(lambda: database.query(load_spending_by_owner) == expected_spending)

    # LiteLLM fails over, and a caller cannot select the other deployment or LiteLLM's own routes.
    provider.model = lambda _request: make_error_response(503, "Overloaded.")
    fields = {"model": model, "max_tokens": 500}
    assert (await proxy.send_chat(GREETING, headers=headers, **fields)).status == 200
    assert len(backup_provider.calls) == 1
    assert (await proxy.send_chat(GREETING, headers=headers, model="backup")).status == 400
    assert (await proxy.post({}, "/litellm/key/generate", headers)).status == 403

    # Without `lend`, LiteLLM authenticates each caller's own key.
    proxy = await start_proxy(**settings | {"lend": None})
    key_header = {"x-trimtab-key": headers["Authorization"].removeprefix("Bearer ")}
    statuses = [
        (await proxy.send_chat(GREETING, headers=key_header | {"Authorization": f"Bearer {key}"}, **fields)).status
        for key in (GATEWAY_KEY, "sk-wrong")
    ]
    assert (statuses[0], statuses[1] in (400, 401)) == (200, True)
