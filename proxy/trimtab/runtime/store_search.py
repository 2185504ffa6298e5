"""Loads only what one search needs from an access scope, so that a command is quick on a large store.

There is no inverted index in the database. It would be a second copy of every stored word, which each erasure would
have to rewrite, and a sequential scan of the stored terms takes under a second for 200,000 messages.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from trimtab.formats.items import Item
from trimtab.recall.candidates import EntryPage, compile_json_filter, select_word_candidates
from trimtab.recall.corpus import Corpus
from trimtab.recall.index import SearchIndex
from trimtab.recall.tool import RecallRequest
from trimtab.runtime.corpus_loader import CorpusLoader
from trimtab.store.archive import find_hashes_of_messages, iter_message_bodies
from trimtab.store.archived_items import ArchivedItems, load_branch_hashes
from trimtab.store.database import Database
from trimtab.store.search_index import has_more_entries, iter_entry_pages, list_entry_hashes, load_adjacent_entries
from trimtab.types import AccessScope

MAX_INDEXED_MESSAGE_COUNT = 25_000  # a scope of up to this many messages gets a complete index, which is cached


@dataclass(frozen=True)
class StoreCorpusSource:
    """Implements `CorpusSource` for the messages in `access_scope`."""

    database: Database
    corpus_loader: CorpusLoader
    access_scope: AccessScope
    has_models: bool  # an embedder or a chat model can find passages that have none of the query's words

    def load_all_messages(self) -> Corpus:
        return self.corpus_loader.load_project_corpus(self.access_scope)

    def load_word_candidates(self, request: RecallRequest) -> Corpus:
        if request.mode == "semantic" or not self._is_large():
            return self.load_all_messages()
        prefix_hashes: list[bytes] = []

        def iter_pages() -> Iterator[EntryPage]:
            for rows in iter_entry_pages(self.database, self.access_scope):
                page_hashes, passages, terms = zip(*rows, strict=True)
                prefix_hashes.extend(page_hashes)
                if None in terms:
                    stored_entries = {row[0]: row[1:] for row in rows if row[2] is not None}
                    entries = self.corpus_loader.complete_entries(page_hashes, stored_entries)
                    passages, terms = zip(*entries, strict=True)
                yield EntryPage(passages, terms)

        candidates = select_word_candidates(iter_pages(), request.query)
        candidate_hashes = [prefix_hashes[index] for index in candidates.message_indexes]
        rows = self.database.query(
            lambda connection: load_adjacent_entries(connection, self.access_scope, candidate_hashes)
        )
        if self.has_models and not rows:
            return self.load_all_messages()
        corpus = self.corpus_loader.build_partial_corpus(rows)
        return self._add_ancestors(replace(corpus, idf_by_term=candidates.idf_by_term))

    def load_regex_candidates(self, pattern: str) -> Corpus:
        if not self._is_large():
            return self.load_all_messages()
        prefix_hashes = self.database.query(lambda connection: list_entry_hashes(connection, self.access_scope))
        if json_filter := compile_json_filter(pattern):
            bodies = iter_message_bodies(self.database, self.access_scope)
            message_ids = {message_id for message_id, body in bodies if json_filter.search(body)}
            matching_hashes = find_hashes_of_messages(self.database, message_ids)
            prefix_hashes = [prefix_hash for prefix_hash in prefix_hashes if prefix_hash in matching_hashes]
        items = ArchivedItems(self.database, prefix_hashes)
        return self._add_ancestors(Corpus(prefix_hashes, items, SearchIndex(), None, None, items.format_origin))

    def _is_large(self) -> bool:
        with self.database.read() as connection:
            return has_more_entries(connection, self.access_scope, MAX_INDEXED_MESSAGE_COUNT)

    def _add_ancestors(self, corpus: Corpus) -> Corpus:
        """Return `corpus` with access to the messages before its own, which have the calls of its tool results."""

        def load_ancestors(message_index: int) -> Iterator[Item]:
            branch_hashes = load_branch_hashes(self.database, corpus.prefix_hashes[message_index])
            return reversed(ArchivedItems(self.database, branch_hashes[:-1]))

        return replace(corpus, load_ancestors=load_ancestors)
