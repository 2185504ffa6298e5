"""Searches that load only their candidates, as they do in a large store."""

import time

import orjson
import pytest

from tests.support.histories import make_read_rounds, make_tool_round, make_user_message
from tests.support.recall import FACT, extract_quotes
from trimtab.admin.search import SearchService
from trimtab.formats.registry import CHAT
from trimtab.prompts.prompt import Call
from trimtab.recall.tool import RecallRequest
from trimtab.replay.player import SIMULATED_UPSTREAM, open_player
from trimtab.replay.provider import SimulatedProvider
from trimtab.runtime import store_search
from trimtab.runtime.corpus_loader import CorpusLoader
from trimtab.runtime.indexer import Indexer
from trimtab.settings import Settings
from trimtab.store import schema
from trimtab.types import AccessScope, Grant

WHOLE_STORE = AccessScope()
OTHER_FACT = 'the "quarantine" list of the café is empty'
QUERIES = ["quarantine", "quarantine bay code", r"/^the \W?quarantine\b/", r"/\S{3}é\s/", "quarantine|zzyzx", "zzyzx"]


@pytest.fixture(params=["indexed", "unindexed"])
async def database(request, tmp_path):
    """A store with FACT in the project `ann/shop`, and OTHER_FACT in `bob/cafe`."""
    with open_player(Settings(data_dir=str(tmp_path))) as player:
        player.runtime.recall.indexer.close()
        for owner, project, fact in (("ann", "shop", FACT), ("bob", "cafe", OTHER_FACT)):
            notes = make_tool_round("call_notes01", "shell", {"command": "./notes"}, fact)
            messages = [make_user_message("Go."), *make_read_rounds(3), *notes, *make_read_rounds(3, first_index=3)]
            body = orjson.dumps({"model": "m", "messages": messages})
            call = Call(CHAT, body, SIMULATED_UPSTREAM, Grant(owner=owner, project=project), time=time.time())
            await player.play_call(call, SimulatedProvider())
        await player.flush()
        if request.param == "indexed":
            sum(Indexer(player.database, player.runtime.recall.models).process_batches())
        yield player.database


def search_store(database, query, access_scope=WHOLE_STORE):
    return SearchService(Settings(), database).search_store(RecallRequest(query), access_scope, 300).text or ""


def test_candidates_give_the_same_best_match_as_the_whole_index(database, monkeypatch):
    def get_first_quotations():
        return [search_store(database, query).splitlines()[:3] for query in QUERIES]

    expected_quotations = get_first_quotations()
    assert all(lines[0].startswith("Output of shell `./notes`") for lines in expected_quotations[:-1])
    monkeypatch.setattr(store_search, "MAX_INDEXED_MESSAGE_COUNT", 0)
    monkeypatch.delattr(CorpusLoader, "load_project_corpus")
    assert get_first_quotations() == expected_quotations


@pytest.mark.parametrize("query", ["quarantine", r"/quarantine\W/", r"/\S{10}/"])
def test_candidates_stay_within_the_owner_and_the_access_scope(database, monkeypatch, query):
    monkeypatch.setattr(store_search, "MAX_INDEXED_MESSAGE_COUNT", 0)
    assert "`cafe`" in search_store(database, query)
    for text in (
        search_store(database.restrict_to_owner("ann"), query),
        search_store(database, query, AccessScope("ann/shop")),
    ):
        assert extract_quotes(text)
        assert "`cafe`" not in text
    with database.write() as connection:
        is_cafe = schema.entries.c.scope == "bob/cafe"
        connection.execute(schema.entries.update().where(is_cafe).values(upstream="https://other.invalid"))
    text = search_store(database, query, AccessScope(upstream="https://other.invalid"))
    assert "`cafe`" in text
    assert "`shop`" not in text
