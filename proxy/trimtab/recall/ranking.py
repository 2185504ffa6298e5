"""Ranks the passages of a corpus for a query: BM25 with context, then embeddings, then query expansion.

docs/benchmarks.md measures what each stage contributes, which is why it is enabled or not.
"""

import threading
from dataclasses import dataclass
from typing import NamedTuple, Protocol
from weakref import WeakKeyDictionary

import numpy as np
from cachetools import LRUCache

from trimtab.recall.corpus import Corpus
from trimtab.recall.index import Indexes, Scores, SearchIndex, TermMatches
from trimtab.text.terms import Terms, extract_query_terms, extract_terms, split_words

MAX_HITS = 300
MAX_QUERY_TERMS = 96  # those with the highest IDF are used
MIN_SCORE = 1e-6
CACHED_RANKINGS_PER_INDEX = 16
THRESHOLD_SAMPLE_STRIDE = 7

# The fraction of a passage's score that it and each of its neighbors receive.
NEIGHBOR_KERNEL = np.array([0.03, 0.07, 0.18, 0.25, 1, 0.25, 0.18, 0.07, 0.03], np.float32)
# The fraction of a tree node's score that its matching passages receive, from the episodes upward.
TREE_LEVEL_WEIGHTS = (0.25, 0.1, 0.05)

EMBEDDING_WEIGHT = 0.7  # relative to BM25, with both standardized
SEMANTIC_MODE_EMBEDDING_WEIGHT = 2
MIN_MATCHING_SIMILARITY = 1.5  # calibrated; in several conversations, a passage needs this or a word to be a hit
EXPANSION_COVERAGE = 0.5  # a query with a lower coverage is expanded
MAX_FEEDBACK_QUERY_WORDS = 3  # pseudo-relevance feedback helps only short queries
FEEDBACK_PASSAGE_COUNT = 5
FEEDBACK_TERM_COUNT = 5
RRF_CONSTANT = 10  # of reciprocal rank fusion; a low value keeps the best passages of each ranking on the first page


class Ranking(NamedTuple):
    passages: Indexes  # the best first
    scores: Scores
    coverage: float = 0  # the largest fraction of the query's total IDF that one passage contains
    evidence: float = 0  # the IDF that it contains, in units of a term that occurs in only one passage
    best_similarity: float | None = None  # calibrated, or None if no embeddings contributed to the scores


class _LexicalScores(NamedTuple):
    scores: Scores  # one for each passage of the index
    coverage: float
    evidence: float


class SemanticModels(Protocol):
    """Optional models. Each method returns None if its model is not configured, fails or times out."""

    def compute_similarities(self, index: SearchIndex, query: str) -> Scores | None:
        """Return the similarity of `query` to each passage of `index`, as `calibrate_similarities` scales it."""

    def generate_hypothetical_passage(self, query: str) -> str | None:
        """Return an invented answer to `query`, which tends to share more terms with the real one (HyDE)."""


@dataclass(frozen=True)
class RankingOptions:
    """Switches for measuring the contribution of each stage."""

    uses_neighbors: bool = True
    uses_tree: bool = True
    always_uses_feedback: bool = False  # for every short query, and not only in semantic mode


class Ranker:
    def __init__(self, models: SemanticModels | None = None, options: RankingOptions = RankingOptions()) -> None:
        self._models = models
        self._options = options
        self._caches: WeakKeyDictionary[SearchIndex, LRUCache[tuple[str, bool], Ranking]] = WeakKeyDictionary()
        self._cache_lock = threading.Lock()

    def rank_passages(self, corpus: Corpus, query: str, is_semantic_mode: bool = False) -> Ranking:
        """Rank with every stage. The result is cached, so that the pages of one search never overlap."""
        with self._cache_lock:
            cache = self._caches.setdefault(corpus.index, LRUCache(CACHED_RANKINGS_PER_INDEX))
            ranking = cache.get((query, is_semantic_mode))
        if ranking is None:
            ranking = self._compute_ranking(corpus, query, is_semantic_mode)
            with self._cache_lock:
                cache[query, is_semantic_mode] = ranking
        return ranking

    def rank_without_expansion(self, corpus: Corpus, query: str, embedding_weight: float = EMBEDDING_WEIGHT) -> Ranking:
        """Rank by BM25 and embeddings, which calls no chat model."""
        scores, coverage, evidence = self._score_lexically(corpus, query)
        index = corpus.index
        similarities = self._models.compute_similarities(index, query) if self._models and len(index) > 0 else None
        if similarities is None:
            return _select_top_passages(scores)._replace(coverage=coverage, evidence=evidence)
        is_match = (scores > 0) | (similarities >= MIN_MATCHING_SIMILARITY)
        semantic_scores = self._blend_neighbors(corpus, _standardize_scores(similarities))
        scores = _standardize_scores(scores) + semantic_scores * embedding_weight
        if not corpus.is_conversation:
            scores = np.where(is_match, np.maximum(scores, MIN_SCORE), 0)
        return Ranking(*_select_top_passages(scores)[:2], coverage, evidence, float(similarities.max()))

    def rank_lexically(self, corpus: Corpus, query: str) -> Ranking:
        """Rank by BM25 alone, which calls no model."""
        scores, coverage, evidence = self._score_lexically(corpus, query)
        return _select_top_passages(scores)._replace(coverage=coverage, evidence=evidence)

    def expand_query(self, corpus: Corpus, query: str) -> str | None:
        """Return `query` followed by a hypothetical passage that answers it, or None if no chat model writes one."""
        passage = self._models.generate_hypothetical_passage(query) if self._models and len(corpus.index) > 0 else None
        return f"{query}\n{passage}" if passage else None

    def _compute_ranking(self, corpus: Corpus, query: str, is_semantic_mode: bool) -> Ranking:
        embedding_weight = SEMANTIC_MODE_EMBEDDING_WEIGHT if is_semantic_mode else EMBEDDING_WEIGHT
        ranking = self.rank_without_expansion(corpus, query, embedding_weight)
        expanded_scores = []
        can_use_feedback = len(split_words(query)) <= MAX_FEEDBACK_QUERY_WORDS and len(ranking.passages) > 0
        if can_use_feedback and (is_semantic_mode or self._options.always_uses_feedback):
            best_passages = ranking.passages[:FEEDBACK_PASSAGE_COUNT]
            extra_terms = _select_feedback_terms(corpus.index, best_passages, extract_terms(query))
            expanded_scores.append(self._score_lexically(corpus, query, extra_terms).scores)
        needs_expansion = is_semantic_mode or ranking.coverage < EXPANSION_COVERAGE
        if needs_expansion and (expanded_query := self.expand_query(corpus, query)):
            expanded_scores.append(self._score_lexically(corpus, expanded_query).scores)
        if not expanded_scores:
            return ranking
        fused_ranking = _fuse_rankings([ranking, *map(_select_top_passages, expanded_scores)], len(corpus.index))
        return ranking._replace(passages=fused_ranking.passages, scores=fused_ranking.scores)

    def _score_lexically(self, corpus: Corpus, query: str, extra_terms: Terms | None = None) -> _LexicalScores:
        index = corpus.index
        query_terms, weights, optional_terms = extract_query_terms(query)
        if extra_terms is not None:
            optional_terms = np.concatenate([optional_terms, extra_terms])
        optional_terms = np.setdiff1d(optional_terms, query_terms)
        terms = np.concatenate([query_terms, optional_terms])
        frequencies = index.count_document_frequencies(terms)
        idf = index.compute_idf(frequencies)
        if corpus.idf_by_term:
            idf = np.fromiter(map(corpus.idf_by_term.get, terms.tolist(), idf.tolist(), strict=True), np.float32)
        idf[: len(weights)] *= weights
        query_idf = float(idf[: len(query_terms)].sum())

        term_count = min(MAX_QUERY_TERMS, np.count_nonzero(frequencies))
        selected = np.argsort(np.where(frequencies > 0, -idf, 0), kind="stable")[:term_count]
        idf = idf[selected]
        matches = index.find_matches(terms[selected])
        if len(matches.passages) == 0:
            return _LexicalScores(np.zeros(len(index), np.float32), 0, 0)

        match_idf = idf[matches.term_indexes]
        bm25_scores = np.bincount(matches.passages, matches.weights * match_idf, len(index)).astype(np.float32)
        scores = self._blend_neighbors(corpus, bm25_scores)
        if not corpus.is_conversation and len(split_words(query)) == 1:  # the reader expects to see that word
            scores[bm25_scores == 0] = 0
        if self._options.uses_tree and corpus.tree_levels:
            for weight, node_starts in zip(TREE_LEVEL_WEIGHTS, corpus.tree_levels, strict=False):
                scores += weight * np.where(scores > 0, _score_tree_level(index, node_starts, matches, idf), 0)

        matched_idf = float(np.bincount(matches.passages, match_idf).max())
        unique_term_idf = float(index.compute_idf(np.ones(1, np.int64))[0])
        return _LexicalScores(scores, matched_idf / max(query_idf, matched_idf), matched_idf / unique_term_idf)

    def _blend_neighbors(self, corpus: Corpus, scores: Scores) -> Scores:
        """Add part of each score to nearby passages, since an answer is often next to the passage that matches."""
        if not self._options.uses_neighbors:
            return scores
        radius = len(NEIGHBOR_KERNEL) // 2
        if corpus.is_conversation:
            return np.convolve(scores, NEIGHBOR_KERNEL)[radius:-radius].astype(np.float32)
        # A gap of `radius` zeros separates the passages of one branch from those of the next.
        positions = np.arange(len(scores)) + radius * corpus.list_passage_branches()
        separated_scores = np.bincount(positions, scores)
        return np.asarray(np.convolve(separated_scores, NEIGHBOR_KERNEL)[positions + radius], np.float32)


def _score_tree_level(index: SearchIndex, node_starts: list[int], matches: TermMatches, idf: Scores) -> Scores:
    """Return, for each passage, the BM25 score of its tree node. The nodes begin at the messages `node_starts`."""
    node_count = len(node_starts)
    node_sizes = np.diff(index.passage_offsets[node_starts], append=len(index))
    passage_nodes = np.repeat(np.arange(node_count, dtype=np.int32), node_sizes)
    cells = matches.term_indexes * node_count + passage_nodes[matches.passages]
    frequencies = np.bincount(cells, matches.weights, len(idf) * node_count).reshape(len(idf), node_count)
    # BM25 with k1 = 1.2 and b = 0.5
    node_scores = idf @ (2.2 * frequencies / (frequencies + 0.6 + 0.6 * node_sizes / node_sizes.mean()))
    return np.repeat(node_scores.astype(np.float32), node_sizes)


def _select_top_passages(scores: Scores) -> Ranking:
    """Return up to `MAX_HITS` passages by descending score. Of two with equal scores, the later comes first."""
    threshold = MIN_SCORE
    if len(scores) > THRESHOLD_SAMPLE_STRIDE * MAX_HITS:
        # At least `MAX_HITS` passages reach this score of a sample, so the others need no sorting.
        threshold = max(np.partition(scores[::THRESHOLD_SAMPLE_STRIDE], -MAX_HITS)[-MAX_HITS], MIN_SCORE)
    passages = np.flatnonzero(scores >= threshold)[::-1]
    passages = passages[np.argsort(-scores[passages], kind="stable")[:MAX_HITS]]
    return Ranking(passages.astype(np.int32), scores[passages])


def _standardize_scores(scores: Scores) -> Scores:
    return np.asarray((scores - scores.mean()) / max(float(scores.std()), 1e-9), np.float32)


def _select_feedback_terms(index: SearchIndex, passages: Indexes, query_terms: Terms) -> Terms:
    """Return the terms of `passages` with the highest TF-IDF, preferring new terms that occur in other passages."""
    all_terms = np.concatenate([index.get_passage_terms(int(passage)) for passage in passages])
    terms, counts = np.unique(all_terms, return_counts=True)
    frequencies = index.count_document_frequencies(terms)
    is_useful = (frequencies > 1) & ~np.isin(terms, query_terms)
    tf_idf = np.where(is_useful, counts * index.compute_idf(frequencies), 0)
    selected_terms: Terms = terms[np.argsort(-tf_idf, kind="stable")[:FEEDBACK_TERM_COUNT]]
    return selected_terms


def _fuse_rankings(rankings: list[Ranking], passage_count: int) -> Ranking:
    """Combine `rankings` by reciprocal rank fusion."""
    scores = np.zeros(passage_count, np.float32)
    for ranking in rankings:
        scores[ranking.passages] += 1 / (RRF_CONSTANT + np.arange(1, len(ranking.passages) + 1))
    return _select_top_passages(scores)
