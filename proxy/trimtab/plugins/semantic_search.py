"""The embedder and the chat model that can improve a search. A search continues without one that fails or times out."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np
from cachetools import TTLCache, cached

from trimtab.errors import StoreError
from trimtab.plugins.auxiliary_models import INITIAL_COOLDOWN_SECONDS, ChatClient, FallbackChain, UsageRecorder
from trimtab.plugins.embedders import Embedder, create_embedder
from trimtab.recall.index import Scores, SearchIndex, Segment
from trimtab.recall.relevance import REFERENCE_QUESTIONS, calibrate_similarities
from trimtab.store.search_index import load_vectors
from trimtab.text.similarity import Vectors

EMBED_TIMEOUT_SECONDS = 1
HYDE_TIMEOUT_SECONDS = 8
COMMAND_TIMEOUT_MULTIPLIER = 15  # a command has to load a local model first, and no agent is waiting for it
RELOAD_INTERVAL_SECONDS = 0.25  # for vectors that the indexer had not stored yet
MAX_MODEL_QUERY_LENGTH = 500  # characters
HYDE_MAX_TOKENS = 200
HYDE_CACHE_SECONDS = 60  # a call searches again after a trim, and so does its retry
HYDE_CACHE_SIZE = 64
HYDE_INSTRUCTIONS = (
    "Someone is searching the transcript of a long conversation for the text that you are given. In one or two "
    "sentences, write a passage that the transcript might hold on it. Make up any details. Write only the passage."
)
STORED_VECTOR_DTYPE = np.dtype("<f2")


@dataclass
class _SegmentVectors:
    matrix: Vectors  # one row for each passage, which is zero until its vector is loaded
    missing_indexes: list[int]  # of the segment's messages whose vectors are not loaded
    last_load_time: float = 0


class SearchModels:
    """Implements `SemanticModels` with the models in the settings."""

    def __init__(self, usage_recorder: UsageRecorder, is_serving: bool) -> None:
        """`is_serving` is false in a command, which uses longer timeouts and does not store the models' status."""
        self._database = usage_recorder.database
        self._timeout_multiplier = 1 if is_serving else COMMAND_TIMEOUT_MULTIPLIER
        self.embedder = create_embedder(usage_recorder.settings)
        self.embedder_chain = FallbackChain(
            "embedder",
            [self.embedder] if self.embedder else [],
            self._database if is_serving else None,
            INITIAL_COOLDOWN_SECONDS,
        )
        self._chat_client = ChatClient(usage_recorder, "helper", is_serving)
        self._vectors_by_segment: WeakKeyDictionary[Segment, _SegmentVectors] = WeakKeyDictionary()
        self._vectors_lock = threading.Lock()
        self._reference_vectors: Vectors | None = None
        passage_cache: TTLCache[object, str | None] = TTLCache(HYDE_CACHE_SIZE, HYDE_CACHE_SECONDS)
        self._request_cached_passage = cached(passage_cache, lock=threading.Lock())(self._request_passage)

    def compute_similarities(self, index: SearchIndex, query: str) -> Scores | None:
        """Return the calibrated similarity of `query` to each passage. One that has no vector yet gets the mean."""
        if not self.embedder:
            return None
        query_vectors = self.embedder_chain.try_models(
            lambda model: self._embed_query(model, query), EMBED_TIMEOUT_SECONDS * self._timeout_multiplier
        )
        if query_vectors is None:
            return None
        segment_similarities = []
        start = 0
        for segment in index.segments:
            end = start + len(segment.entries)
            prefix_hashes = index.prefix_hashes[start:end]
            matrix = self._load_matrix(segment, prefix_hashes, self.embedder.name, query_vectors.shape[1])
            segment_similarities.append(matrix @ query_vectors.T)
            start = end
        all_similarities = np.concatenate(segment_similarities)
        has_vector = all_similarities.any(axis=1)
        if not has_vector.any():
            return None
        similarities = np.where(has_vector, all_similarities[:, 0], all_similarities[has_vector, 0].mean())
        return calibrate_similarities(similarities, all_similarities[has_vector, 1:])

    def embed_reference_questions(self, embedder: Embedder) -> Vectors:
        """Return the vectors of `REFERENCE_QUESTIONS`, which are computed once."""
        if self._reference_vectors is None:
            self._reference_vectors = embedder.embed_texts(list(REFERENCE_QUESTIONS))
        return self._reference_vectors

    def generate_hypothetical_passage(self, query: str) -> str | None:
        return self._request_cached_passage(query[:MAX_MODEL_QUERY_LENGTH])

    def _request_passage(self, query: str) -> str | None:
        client = self._chat_client
        return client.try_models(
            lambda model: client.generate_text(model, HYDE_INSTRUCTIONS, query, HYDE_MAX_TOKENS),
            HYDE_TIMEOUT_SECONDS * self._timeout_multiplier,
        )

    def _embed_query(self, embedder: Embedder, query: str) -> Vectors:
        """Return the vector of `query`, followed by those of `REFERENCE_QUESTIONS`."""
        query_vectors = embedder.embed_texts([query[:MAX_MODEL_QUERY_LENGTH]])
        if self.embed_reference_questions(embedder).shape[1] != query_vectors.shape[1]:
            self._reference_vectors = None  # the server has replaced its model
        return np.concatenate([query_vectors, self.embed_reference_questions(embedder)])

    def _load_matrix(
        self, segment: Segment, prefix_hashes: Sequence[bytes], embedder_name: str, dimension_count: int
    ) -> Vectors:
        """Return the cached vectors of `segment`, after adding those that have been stored since the last call."""
        with self._vectors_lock:
            vectors = self._vectors_by_segment.get(segment)
            if vectors is None or vectors.matrix.shape[1] != dimension_count:
                matrix = np.zeros((len(segment.passages), dimension_count), np.float32)
                vectors = self._vectors_by_segment[segment] = _SegmentVectors(matrix, list(range(len(prefix_hashes))))
            if not vectors.missing_indexes or time.monotonic() - vectors.last_load_time <= RELOAD_INTERVAL_SECONDS:
                return vectors.matrix
            missing_hashes = [prefix_hashes[index] for index in vectors.missing_indexes]
            try:
                stored = self._database.query(
                    lambda connection: load_vectors(connection, embedder_name, missing_hashes)
                )
            except StoreError:
                stored = {}
            offsets = np.cumsum([0, *(entry.passage_count for entry in segment.entries)])
            for index in vectors.missing_indexes:
                rows = vectors.matrix[offsets[index] : offsets[index + 1]]
                packed_rows = stored.get(prefix_hashes[index], b"")
                if len(packed_rows) == rows.size * STORED_VECTOR_DTYPE.itemsize:
                    rows[:] = np.frombuffer(packed_rows, STORED_VECTOR_DTYPE).reshape(rows.shape)
            vectors.missing_indexes = [index for index in vectors.missing_indexes if prefix_hashes[index] not in stored]
            vectors.last_load_time = time.monotonic()
            return vectors.matrix
