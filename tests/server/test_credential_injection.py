"""When the server adds its own API key to a request."""

import asyncio

import pytest
from yarl import URL

from tests.support.api_formats import MESSAGES
from tests.support.histories import make_user_message
from tests.support.proxy import CHAT_PATH
from trimtab.errors import TrimtabError

GREETING = [make_user_message("Hello.")]


@pytest.fixture
async def other_provider(start_provider):
    return await start_provider()


@pytest.fixture
async def proxy(start_proxy, provider, other_provider, monkeypatch):
    """Both upstreams have an API key in the environment, but injection is enabled only for `team`."""
    monkeypatch.setenv("TRIMTAB_KEY_TEAM", "sk-team")
    monkeypatch.setenv("TRIMTAB_KEY_OTHER", "sk-other")
    return await start_proxy(upstreams={"team": provider.url, "other": other_provider.url}, lend=["team"])


@pytest.fixture
def key_headers(proxy):
    return proxy.create_key("--owner", "ann")


async def test_credentials_are_injected_only_for_a_project_key_and_their_own_upstream(
    proxy, provider, other_provider, key_headers
):
    account_headers = {"OpenAI-Organization": "another", "api-key": "x"}
    await proxy.send_chat(GREETING, headers=key_headers | account_headers)
    assert provider.last_request.headers.getall("Authorization") == ["Bearer sk-team"]
    assert not any(name in provider.last_request.headers for name in account_headers)

    await proxy.send_history(MESSAGES, GREETING, {"x-api-key": key_headers["Authorization"].removeprefix("Bearer ")})
    assert provider.last_request.headers.getall("x-api-key") == ["sk-team"]

    for headers in ({}, {"Authorization": "Bearer sk-mine"}):
        await proxy.send_chat(GREETING, headers=headers)
        assert provider.last_request.headers.get("Authorization") == headers.get("Authorization")

    await proxy.send_chat(GREETING, f"/other{CHAT_PATH}", key_headers)
    discovery_request = other_provider.other_requests[-1]
    assert "Authorization" not in discovery_request.headers
    assert "Authorization" not in other_provider.last_request.headers

    assert (await proxy.send_chat(GREETING, headers={"Authorization": "Bearer ttk_" + "0" * 40})).status == 401


@pytest.mark.parametrize(
    ("method", "path", "is_allowed"),
    [
        ("GET", "/v1/models", True),
        ("POST", "/v1/embeddings", True),
        ("GET", "/v1/files", False),
        ("GET", "/v1/files/models", False),
        ("POST", "/v1/%74hreads/thread_1/messages", False),
        ("GET", "/v1/chat/completions", False),
        ("GET", "/v1/responses/resp_1?x=/models", False),
        ("DELETE", "/v1/models/ft:mine", False),
        ("POST", "/v1/organization/admin_api_keys", False),
    ],
)
async def test_injected_credentials_give_no_access_to_shared_account_resources(
    proxy, provider, http, key_headers, method, path, is_allowed
):
    response = await http.request(method, URL(proxy.url + path, encoded=True), headers=key_headers, json={})
    assert (response.status != 403) == is_allowed
    forwarded_credentials = [request.headers["Authorization"] for request in provider.other_requests]
    assert forwarded_credentials == (["Bearer sk-team"] if is_allowed else [])


@pytest.mark.parametrize(("name", "expected_message"), [("openai", "TRIMTAB_KEY_OPENAI"), ("opneai", "none of")])
async def test_a_missing_api_key_or_unknown_upstream_fails_at_startup(start_proxy, name, expected_message):
    with pytest.raises(TrimtabError, match=expected_message):
        await start_proxy(lend=[name])


async def test_a_url_fragment_cannot_make_another_path_match_a_model_endpoint(proxy, provider, key_headers):
    reader, writer = await asyncio.open_connection("127.0.0.1", URL(proxy.url).port)
    request_lines = [
        "POST /v1/batches#/chat/completions HTTP/1.1",
        "Host: localhost",
        f"Authorization: {key_headers['Authorization']}",
        "Content-Length: 2",
        "",
        "{}",
    ]
    writer.write("\r\n".join(request_lines).encode())
    assert b" 400 " in await reader.readline()
    assert provider.other_requests == []
    writer.close()


async def test_all_concurrent_calls_with_a_revoked_key_are_rejected(proxy, key_headers, monkeypatch):
    recheck_seconds = 0.1
    await proxy.send_chat(GREETING, headers=key_headers)
    proxy.run_cli("keys", "revoke", key_headers["Authorization"])
    await asyncio.sleep(recheck_seconds)
    monkeypatch.setattr("trimtab.server.access.RECHECK_SECONDS", recheck_seconds)
    responses = await asyncio.gather(*(proxy.send_chat(GREETING, headers=key_headers) for _ in range(20)))
    assert {response.status for response in responses} == {401}


async def test_the_local_owner_is_rate_limited_only_with_injected_credentials(start_proxy, monkeypatch):
    monkeypatch.setenv("TRIMTAB_KEY_DEFAULT", "sk-team")
    proxy = await start_proxy(lend=["default"], rate_limit=2)
    key_headers = proxy.create_key("--project", "shop")
    assert [(await proxy.send_chat(GREETING, headers=key_headers)).status for _ in range(3)] == [200, 200, 429]
    assert (await proxy.send_chat(GREETING)).status == 200
