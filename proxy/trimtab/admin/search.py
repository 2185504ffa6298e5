"""Searching the store outside a call, for the command line and MCP."""

import time
from functools import partial
from typing import Any, NamedTuple

from trimtab.plugins.auxiliary_models import UsageRecorder
from trimtab.plugins.semantic_search import COMMAND_TIMEOUT_MULTIPLIER, SearchModels
from trimtab.recall.answers import AnswerBuilder
from trimtab.recall.corpus import Corpus
from trimtab.recall.ranking import Ranker
from trimtab.recall.tool import RecallRequest
from trimtab.runtime.corpus_loader import CorpusLoader
from trimtab.runtime.memory_lookup import MemoryLookup
from trimtab.runtime.store_search import StoreCorpusSource
from trimtab.settings import Settings
from trimtab.store.database import Database
from trimtab.store.memories import get_end_user
from trimtab.types import AccessScope

BYTES_PER_TOKEN = 3.2  # loading the tokenizer would take longer than the search


class SearchResult(NamedTuple):
    text: str | None  # None if nothing was found
    remark: str  # a possible reason why nothing was found


class SearchService:
    def __init__(self, settings: Settings, database: Database) -> None:
        self.database = database
        self.corpus_loader = CorpusLoader(database)
        self.models = SearchModels(UsageRecorder(settings, database), is_serving=False)
        self._ranker = Ranker(self.models)
        self._has_models = bool(settings.embedder or settings.query_expander)

    def search_store(self, request: RecallRequest, access_scope: AccessScope, page_tokens: int) -> SearchResult:
        """Answer `request` from everything in `access_scope`."""
        return _build_result(self.create_answerer(access_scope, page_tokens), request)

    def search_conversation(
        self, request: RecallRequest, call: Any, page_tokens: int, is_for_next_call: bool
    ) -> SearchResult:
        """Answer `request` from the branch of the recorded `call`.

        With `is_for_next_call`, the branch ends at its last response, since an agent may rewrite what follows.
        """
        corpus = self.corpus_loader.load_branch_corpus(call.link, ends_at_last_response=is_for_next_call)
        return _build_result(self.create_branch_answerer(corpus, page_tokens), request)

    def search_project_for_call(self, request: RecallRequest, scope: str, call: Any, page_tokens: int) -> SearchResult:
        """Answer `request` from the project `scope`, limited to the end user of the recorded `call`."""
        end_user = self.database.query(lambda connection: get_end_user(connection, [call.link]))
        return self.search_store(request, AccessScope(scope, end_user=end_user or ""), page_tokens)

    def create_answerer(self, access_scope: AccessScope, page_tokens: int) -> AnswerBuilder:
        """Create a builder that answers from everything in `access_scope`, in pages of `page_tokens`."""
        return AnswerBuilder(
            StoreCorpusSource(self.database, self.corpus_loader, access_scope, self._has_models),
            self._ranker,
            _estimate_tokens,
            page_tokens,
            partial(self.corpus_loader.find_branch_corpus, access_scope=access_scope),
            lookup=MemoryLookup(self.database, access_scope).find_listing,
            clock=time.monotonic,
            timeout_multiplier=COMMAND_TIMEOUT_MULTIPLIER,
        )

    def create_branch_answerer(self, corpus: Corpus, page_tokens: int) -> AnswerBuilder:
        """Create a builder that answers from `corpus` only, in pages of `page_tokens`."""
        return AnswerBuilder(
            corpus,
            self._ranker,
            _estimate_tokens,
            page_tokens,
            clock=time.monotonic,
            timeout_multiplier=COMMAND_TIMEOUT_MULTIPLIER,
        )


def _build_result(builder: AnswerBuilder, request: RecallRequest) -> SearchResult:
    text = builder.build_answer(request)
    return SearchResult(text, builder.remark)


def _estimate_tokens(text: str) -> float:
    return len(text.encode()) / BYTES_PER_TOKEN
