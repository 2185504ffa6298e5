"""Selects the few messages of a large store that a search has to load, in one pass and in bounded memory."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import re2
from numpy.typing import NDArray

from trimtab.recall.answers import Regex
from trimtab.recall.index import (
    PASSAGE_BYTES,
    TERM_COUNT_COLUMN,
    compute_idf,
    compute_length_norms,
    saturate_frequencies,
    unpack_passages,
)
from trimtab.text.terms import Terms, extract_query_terms

MAX_CANDIDATE_PASSAGES = 300
MAX_COMPARED_TERMS = 6  # a lookup table is faster for more

# One token of an RE2 pattern. The group `kept` has the operators, and what matches only characters that no JSON encoder
# escapes. The other alternatives are character classes, escape sequences and single characters.
_REGEX_TOKEN = re.compile(
    r"(?P<kept>\(\?(?:P?<\w+>|[imsU-]*[:)])|\{\d+(?:,\d*)?\}|\\[dw.()\[\]{}*?|^$-]|[\w()|*+?-]"
    r"|\[(?:a-[a-z]|A-[A-Z]|0-[0-9]|\\[dw.]|[\w.])+-?\])"
    r"|\[\^?\]?(?:\[:\^?\w+:\]|\\.|[^\]])*\]|\\Q.*?(?:\\E|\Z)|\\[pPx]\{[^}]*\}|\\[pP].|\\x..|\\[0-7]{1,3}|\\.|.",
    re.ASCII | re.DOTALL,
)
_ANY_TEXT = "(?s:.*?)"


class EntryPage(NamedTuple):
    """The fields of the `IndexEntry` of consecutive messages."""

    passages: Sequence[bytes]
    terms: Sequence[bytes]


class WordCandidates(NamedTuple):
    message_indexes: list[int]  # in the order of the scan
    idf_by_term: dict[int, float]  # of the query's terms, over all the messages that were scanned


def select_word_candidates(pages: Iterable[EntryPage], query: str) -> WordCandidates:
    """Return the messages whose passages have the best BM25 scores for `query`."""
    query_terms = extract_query_terms(query)
    terms = np.union1d(query_terms.terms, query_terms.joined_terms)
    term_weights = np.ones(len(terms), np.float32)
    term_weights[terms.searchsorted(query_terms.terms)] = query_terms.weights

    match_keys, passage_lengths, table_sizes = [np.zeros(0, np.int64)], [np.zeros(0, np.int32)], list[int]()
    passage_count = 0
    for page in pages:
        lengths = unpack_passages(b"".join(page.passages))[:, TERM_COUNT_COLUMN].copy()
        page_terms = np.frombuffer(b"".join(page.terms), "<u4")
        positions = _find_term_positions(page_terms, terms)
        passages = passage_count + lengths.cumsum().searchsorted(positions, "right")
        match_keys.append(passages * len(terms) + terms.searchsorted(page_terms[positions]))
        passage_lengths.append(lengths)
        table_sizes += map(len, page.passages)
        passage_count += len(lengths)

    keys, frequencies = np.unique(np.concatenate(match_keys), return_counts=True)
    passages, term_indexes = np.divmod(keys, max(len(terms), 1))
    idf = compute_idf(np.bincount(term_indexes, minlength=len(terms)), passage_count)
    weights = saturate_frequencies(frequencies, compute_length_norms(np.concatenate(passage_lengths))[passages])
    scores = np.bincount(passages, weights * (idf * term_weights)[term_indexes])
    matching_passages = np.flatnonzero(scores)
    best_passages = matching_passages[np.argsort(scores[matching_passages], kind="stable")[-MAX_CANDIDATE_PASSAGES:]]
    message_indexes = np.unique(np.cumsum(table_sizes).searchsorted(best_passages * PASSAGE_BYTES, "right"))
    return WordCandidates(message_indexes.tolist(), dict(zip(terms.tolist(), idf.tolist(), strict=True)))


def _find_term_positions(all_terms: Terms, terms: Terms) -> NDArray[np.intp]:
    """Return the indexes in `all_terms` of any of `terms`."""
    if len(terms) <= MAX_COMPARED_TERMS:
        return np.flatnonzero(np.isin(all_terms, terms, kind="sort"))
    has_low_bits = np.zeros(1 << 16, bool)  # it excludes nearly all other terms
    has_low_bits[terms & 0xFFFF] = True
    positions = np.flatnonzero(has_low_bits.take(all_terms.view("<u2")[::2]))
    return positions[np.isin(all_terms[positions], terms)]


def compile_json_filter(pattern: str) -> Regex | None:
    """Return a regex that matches the JSON of every message in whose text the valid RE2 `pattern` matches.

    Whatever can match an escaped character becomes a wildcard. Return None if that matches everything.
    """
    options = re2.Options()
    options.encoding = re2.Options.Encoding.LATIN1
    options.log_errors = False
    options.never_capture = True
    try:
        regex = re2.compile(_REGEX_TOKEN.sub(lambda token: token["kept"] or _ANY_TEXT, pattern).encode(), options)
    except re2.error:  # the wildcards have made it too large
        return None
    return None if regex.search(b"") else regex
