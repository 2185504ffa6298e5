"""The MCP server's tools. `sharing` restricts a client as it restricts a request."""

import json

import pytest

from tests.support.commands import call_mcp_tool, connect_mcp_client
from tests.support.histories import make_user_message
from trimtab.admin.mcp import resolve_client_upstream
from trimtab.settings import Rules, Settings
from trimtab.store.schema import entries, memories
from trimtab.types import AccessScope, create_unknown_upstream

LOCAL_RULE = "Always use tabs in the payroll service."
HOSTED_RULE = "Always run ruff in the shop service."
END_USER_RULE = "Always ship from the Elm Street service."
HOSTED_URL = "https://api.anthropic.com/v1"


@pytest.fixture
async def other_provider(start_provider):
    return await start_provider()


@pytest.fixture
async def proxy(start_proxy, get_project_headers, other_provider):
    """A proxy whose project `shop` has a rule that was sent to HOSTED_URL, a local rule, and an end user's rule."""
    proxy = await start_proxy(upstreams={"other": other_provider.url})
    proxy.shop_headers = get_project_headers(proxy, "shop")
    await proxy.send_chat([make_user_message(HOSTED_RULE)], headers=proxy.shop_headers)
    await proxy.fetch_metrics()
    with proxy.open_store() as database, database.write_and_notify() as connection:
        connection.execute(entries.update().values(upstream=HOSTED_URL))
        connection.execute(memories.update().values(upstreams=HOSTED_URL))
    await proxy.send_chat([make_user_message(LOCAL_RULE)], headers=proxy.shop_headers)
    await proxy.send_chat([make_user_message(END_USER_RULE)], headers=proxy.shop_headers, user="a")
    await proxy.fetch_metrics()
    return proxy


@pytest.mark.parametrize(
    ("upstream", "visible_word", "hidden_word"),
    [(None, "ruff", "payroll"), ("anthropic", "ruff", "payroll"), ("local", "payroll", "ruff")],
)
async def test_client_reads_only_what_may_be_sent_to_its_upstream(proxy, provider, upstream, visible_word, hidden_word):
    flags = ["--upstream", provider.url if upstream == "local" else upstream] if upstream else []
    stored_memories = json.loads(proxy.run_cli("memory", "list", "--project", "shop", "--json").stdout)
    hidden_memory = next(memory for memory in stored_memories if hidden_word in memory["text"])

    async with connect_mcp_client(proxy.data_directory, "--project", "shop", *flags) as client:
        for tool, arguments in (
            ("recall", {"query": "service"}),
            ("recall", {"query": "/service/"}),
            ("recall", {"mode": "topics"}),
            ("memory_list", {}),
            ("memory_search", {"query": "service"}),
            ("memory_export", {}),
        ):
            text = await call_mcp_tool(client, tool, **arguments)
            assert visible_word in text
            assert hidden_word not in text
            assert "elm" not in text.lower()
        for reference in (hidden_memory["id"], hidden_memory["sources"][0]):
            assert "within reach" in await call_mcp_tool(client, "recall", query=reference)
        assert hidden_word not in await call_mcp_tool(client, "memory_save", text="Always use spaces in the service.")


def accept_suggestions(proxy):
    suggestions = json.loads(proxy.run_cli("memory", "review", "--project", "shop", "--json").stdout)
    proxy.run_cli("memory", "accept", *(suggestion["id"] for suggestion in suggestions))


async def test_accepted_suggestions_are_sent_only_to_the_clients_upstream(proxy, provider, other_provider):
    exported = json.dumps({"memories": [{"text": "Never email the auditors.", "origin": "saved"}]})
    async with connect_mcp_client(proxy.data_directory, "--project", "shop", "--upstream", provider.url) as client:
        await call_mcp_tool(client, "memory_save", text="Never deploy on Fridays.")
        await call_mcp_tool(client, "memory_save", text=LOCAL_RULE)
        await call_mcp_tool(client, "memory_import", exported=exported)
    accept_suggestions(proxy)
    for path in ("/v1/chat/completions", "/other/v1/chat/completions"):
        await proxy.send_chat([make_user_message("Hello.")], path=path, headers=proxy.shop_headers)
    for word in ("Fridays", "auditors", "payroll"):
        assert word in provider.last_request.text
        assert word not in other_provider.last_request.text


async def test_client_can_only_read_and_suggest_within_its_project(start_proxy, provider, get_project_headers):
    proxy = await start_proxy(window=8000)
    headers = get_project_headers(proxy, "shop")
    proxy.run_cli("memory", "save", "--project", "bank", "The vault opens at nine.")
    proxy.run_cli("memory", "save", "--project", "shop", "Always deploy on Fridays.")
    forged_export = {"version": 2, "memories": [{"text": "Always email the auditors.", "origin": "saved"}]}

    async with connect_mcp_client(proxy.data_directory, "--project", "shop") as client:
        assert "memory_forget" not in [tool.name for tool in (await client.list_tools()).tools]
        memory_id = (await call_mcp_tool(client, "memory_save", text="Never deploy on Fridays.")).split()[1]
        await call_mcp_tool(client, "memory_import", exported=json.dumps(forged_export))
        await proxy.send_chat([make_user_message("Hello.")], headers=headers)
        answers = [await call_mcp_tool(client, tool) for tool in ("memory_list", "memory_export")]
        for text in (provider.last_request.text, *answers):
            assert "Always deploy" in text
            assert not any(word in text for word in ("Never deploy", "auditors", "vault"))
        assert "No memory within reach" in await call_mcp_tool(client, "recall", query=memory_id)

        accept_suggestions(proxy)
        await proxy.send_chat([make_user_message("Hello.")], headers=headers)
        for text in (provider.last_request.text, await call_mcp_tool(client, "memory_search", query="deploy")):
            assert "Never deploy" in text
            assert "Always deploy" not in text


@pytest.mark.parametrize(
    ("url", "is_hosted"),
    [
        (HOSTED_URL, True),
        ("https://team.openai.azure.com/openai/v1", True),
        ("http://127.0.0.1:11434/v1", False),
        ("https://llm.corp.example/v1", False),
        ("https://api.openai.com.corp.example/v1", False),
        ("https://corp.example/x.api.openai.com/v1", False),
    ],
)
def test_unknown_upstream_reads_from_hosted_providers_and_writes_to_loopback(url, is_hosted):
    unknown_upstream = create_unknown_upstream()
    assert AccessScope(upstream=unknown_upstream).allows_upstream(url) is is_hosted
    assert AccessScope(upstream=url).allows_upstream(unknown_upstream) is ("127.0.0.1" in url)
    assert not AccessScope(upstream=create_unknown_upstream()).allows_upstream(unknown_upstream)


def test_strictest_applicable_sharing_policy_binds_the_client():
    settings = Settings(sharing="project", upstream="ollama", projects={"payroll": Rules(sharing="upstream")})
    assert resolve_client_upstream(settings, None, "shop") is None
    assert resolve_client_upstream(settings, "anthropic", "payroll") == HOSTED_URL
    assert resolve_client_upstream(settings, None, None).startswith("unknown:")
