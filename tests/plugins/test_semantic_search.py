"""Searches with an embedder or a chat model, and without one that fails."""

import asyncio
import json
from functools import partial

import pytest
from aiohttp import web

from tests.support.histories import make_assistant_message
from tests.support.proxy import wait_until
from tests.support.recall import FACT, QUESTION, SMALL_WINDOW, append_user_message, make_short_session
from trimtab.errors import TrimtabError

REJECTED_TEXT = "POISON"
RESPONSE_BUILDERS = {
    "/v1/embeddings": lambda body: {
        "data": [{"index": index, "embedding": embed_text(text)} for index, text in enumerate(body["input"])][::-1]
    },
    "/api/embed": lambda body: {"embeddings": list(map(embed_text, body["input"]))},
    "/api/embeddings": lambda body: {"embedding": embed_text(body["prompt"])},
    "/embed": lambda body: list(map(embed_text, body["inputs"])),
}


def embed_text(text):
    """Return a vector in which "quarantine" and "lazaret" are synonyms."""
    return [float("quarantine" in text or "lazaret" in text), 0.3, len(text) % 7 / 70]


@pytest.fixture(autouse=True)
def shorten_indexing_delay(monkeypatch):
    monkeypatch.setattr("trimtab.runtime.indexer.INDEXING_DELAY_SECONDS", 0.15)


@pytest.fixture
async def embedding_server(start_provider):
    server = await start_provider()

    async def handle_request(http_request):
        request = server.other_requests[-1]
        if REJECTED_TEXT.encode() in request.raw:
            return web.Response(status=413)
        return web.json_response(RESPONSE_BUILDERS[http_request.path](request.body))

    server.routes = dict.fromkeys(RESPONSE_BUILDERS, handle_request)
    return server


async def wait_for_status(proxy, predicate):
    def get_matching_status():
        status = json.loads(proxy.run_cli("status", "--json").stdout)
        return status if predicate(status) else None

    return await wait_until(get_matching_status)


async def wait_for_vectors(proxy, embedder_name=""):
    def has_all_vectors(status):
        return 0 < status["index"]["messages"] == status["index"]["embedded"] and embedder_name in str(status["models"])

    return await wait_for_status(proxy, has_all_vectors)


@pytest.mark.parametrize("path", ["", *RESPONSE_BUILDERS])
async def test_embedder_finds_a_synonym_despite_a_rejected_passage(
    start_proxy, call_recall_tool, embedding_server, monkeypatch, path
):
    monkeypatch.setenv("TRIMTAB_KEY_MY_BOX", "made-up")
    upstreams = {"my-box": embedding_server.url + path}
    proxy = await start_proxy(window=SMALL_WINDOW, embedder="my-box#small", upstreams=upstreams)
    history = make_short_session()
    history[5]["content"] += REJECTED_TEXT
    await proxy.send_chat(history)
    status = await wait_for_vectors(proxy, embedding_server.url)
    assert status["models"][0]["problem"] is None
    assert FACT in await call_recall_tool(proxy, history, query="lazaret")
    assert embedding_server.other_requests[0].headers["Authorization"] == "Bearer made-up"


async def test_embedder_matches_a_synonym_and_not_an_unrelated_query(start_proxy, provider, embedding_server):
    proxy = await start_proxy(window=SMALL_WINDOW, embedder=embedding_server.url)
    await proxy.send_chat(make_short_session())
    await wait_for_vectors(proxy)
    await proxy.send_chat(append_user_message(make_short_session(), "Where is the lazaret?"))
    assert FACT in provider.last_request.text
    await proxy.send_chat(append_user_message(make_short_session(), "What is the capital of Mongolia?"))
    assert "<recalled>" not in provider.last_request.text
    search_store = partial(asyncio.to_thread, proxy.run_cli, "recall", "--embedder", embedding_server.url)
    assert FACT in (await search_store("lazaret")).stdout
    assert (await search_store("Paraguay")).exit_code == 1


async def test_trigram_embedder_finds_a_misspelled_word(start_proxy, call_recall_tool):
    proxy = await start_proxy(window=SMALL_WINDOW, embedder="trigrams")
    history = make_short_session()
    await proxy.send_chat(history)
    await wait_for_vectors(proxy)
    assert FACT in await call_recall_tool(proxy, history, query="qarantine kestrell")
    assert "search failed" not in await call_recall_tool(proxy, history, query="the")


@pytest.mark.parametrize(
    ("failure", "expected_error"), [("timeout", "took more than"), ("status", "status 404"), ("format", "one vector")]
)
async def test_embedder_failure_is_reported_and_search_continues(
    start_proxy, provider, embedding_server, http, monkeypatch, failure, expected_error
):
    async def never_respond(_request):
        await asyncio.sleep(60)

    timeout_seconds = 0.05 if failure == "timeout" else 20
    monkeypatch.setattr("trimtab.plugins.semantic_search.EMBED_TIMEOUT_SECONDS", timeout_seconds)
    routes = {"timeout": never_respond, "status": None, "format": {"data": [{"embedding": "x"}]}}
    embedding_server.routes = {"/v1/embeddings": routes[failure]}
    proxy = await start_proxy(window=SMALL_WINDOW, embedder=embedding_server.url)
    await proxy.send_chat(append_user_message(make_short_session(), QUESTION))
    assert FACT in provider.last_request.text
    status = await wait_for_status(proxy, lambda status: status["calls"] and status["models"][0]["problem"])
    assert expected_error in status["models"][0]["problem"]
    assert status["faults"] == 0
    assert expected_error in proxy.run_cli("status").stdout
    async with http.get(f"{proxy.url}/healthz") as response:
        assert (await response.json())["embedder"] == "away"


async def test_change_of_embedder_rebuilds_the_vectors(start_proxy, call_recall_tool, embedding_server):
    history = make_short_session()
    proxy = await start_proxy(window=SMALL_WINDOW, embedder="trigrams")
    await proxy.send_chat(history)
    await wait_for_vectors(proxy)

    proxy = await start_proxy(window=SMALL_WINDOW, embedder=embedding_server.url)
    await wait_for_vectors(proxy, embedding_server.url)
    assert FACT in await call_recall_tool(proxy, history, query="lazaret")

    proxy = await start_proxy(window=SMALL_WINDOW)
    await proxy.wait_for_totals(2)
    assert "with vectors from trigrams" in proxy.run_cli("index", "--embedder", "trigrams").stdout
    assert FACT in proxy.run_cli("recall", "qarantine kestrell", "--embedder", "trigrams").stdout


@pytest.mark.parametrize("setting", ["embedder", "helper", "observer", "summariser"])
async def test_remote_model_server_requires_allow_remote(start_proxy, setting):
    value = "http://models.invalid" if setting == "embedder" else ["http://models.invalid"]
    with pytest.raises(TrimtabError, match="allow_remote"):
        await start_proxy(**{setting: value})
    await start_proxy(**{setting: value}, allow_remote=True)


async def test_hypothetical_passage_is_requested_only_for_low_coverage(start_proxy, call_recall_tool, start_provider):
    chat_server = await start_provider()
    chat_server.model = lambda _request: make_assistant_message("Ships are held in the quarantine bay.")
    proxy = await start_proxy(window=SMALL_WINDOW, helper=[f"{chat_server.url}#small"])
    assert FACT in await call_recall_tool(proxy, make_short_session(), query="quarantine")
    assert chat_server.calls == []
    assert FACT in await call_recall_tool(proxy, make_short_session(), query="lazaret")
    assert chat_server.last_request.body["model"] == "small"
    assert FACT not in chat_server.last_request.text


async def test_hypothetical_passage_is_requested_once_and_injects_what_it_finds(start_proxy, provider, start_provider):
    chat_server = await start_provider()
    chat_server.model = lambda _request: make_assistant_message("Ships are held in the quarantine bay.")
    proxy = await start_proxy(window=SMALL_WINDOW, helper=[f"{chat_server.url}#small"])
    for history in (make_short_session(), make_short_session(task="A second conversation.")):
        await proxy.send_chat(append_user_message(history, "Where is the lazaret?"))
        assert FACT in provider.last_request.text
    assert len(chat_server.calls) == 1
