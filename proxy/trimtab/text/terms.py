"""Tokenization for search. A text's terms are its word stems, and its paths and identifiers, whole and in parts.

A term is the CRC-32 of its string. Stored index entries hold these hashes, so a change to the tokenization needs a
migration that empties the `entries` table.
"""

import re
import unicodedata
import zlib
from typing import NamedTuple

import numpy as np
import Stemmer
from numpy.typing import NDArray

from trimtab.text.passages import TokenCache

type Terms = NDArray[np.uint32]

TERM_BYTES = 4
MAX_JOINED_QUERY_WORDS = 100  # only this many words of a query are joined into candidate identifiers

# Thai, Lao, Myanmar, Khmer, Japanese, Chinese and Korean, which are indexed by characters and character pairs.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af\uf900-\ufaff"
_LETTERS = rf"[\w\u0300-\u036f\u0900-\u0dff{_UNSPACED}]+"  # \w alone omits accents and vowel signs
_WORD = re.compile(rf"{_LETTERS}(?:[./\\-]{_LETTERS})*")
_UNSPACED_RUN = re.compile(rf"([{_UNSPACED}]+)")
_PATH_SEPARATOR = re.compile(r"[./-]")
_IDENTIFIER_BOUNDARY = re.compile(r"_+|(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})")
_COMBINING_ACCENT = re.compile("[\u0300-\u036f]")

# A table for `bytes.translate` that replaces with a space each ASCII character that `_WORD` cannot contain.
_DELIMITERS_TO_SPACES = re.sub(rb"[^\w./\\\x80-\xff-]", b" ", bytes(range(256)))

# Only English has a list. In other languages, IDF gives such words a low weight.
_STOP_WORDS = frozenset(
    """a about after again all also am an and any are as at be because been before being both but by can could d did
    didn do does doesn doing don each for from had has have having he her here hers him his how i if in into is isn it
    its just ll m me more most my no nor not of on or other our ours re s she should so some such t than that the their
    theirs them then there these they this those to too us ve very was wasn we were what when where which while who
    whom whose why will with would you your yours""".split()  # noqa: SIM905
)


class QueryTerms(NamedTuple):
    terms: Terms
    weights: NDArray[np.float32]  # one for each of `terms`
    joined_terms: Terms  # the identifiers that adjacent words would form, such as `http_header` for "http header"


def split_words(text: str) -> list[str]:
    """Return the words of `text`. A path or a dotted or hyphenated name is one word."""
    return _WORD.findall(text)


def split_spaced_and_unspaced(text: str) -> tuple[list[str], list[str]]:
    """Return the words of `text` that are in scripts with spaces, and its runs of characters in the other scripts."""
    pieces = _UNSPACED_RUN.split(text)
    return split_words(" ".join(pieces[::2])), pieces[1::2]


def _pack_token_terms(token: str) -> bytes:
    terms = [term for word in split_words(token) for term in _list_word_terms(word)]
    return b"".join([zlib.crc32(term.encode()).to_bytes(TERM_BYTES, "little") for term in terms])


_terms_by_token = TokenCache(_pack_token_terms)


def pack_terms(text: str) -> bytes:
    """Return the terms of `text` in order, with duplicates, as little-endian 32-bit integers."""
    return b"".join(_terms_by_token.map_tokens(text, _DELIMITERS_TO_SPACES))


def extract_terms(text: str) -> Terms:
    """Return the terms of `text` in order, with duplicates."""
    return np.frombuffer(pack_terms(text), "<u4")


def extract_query_terms(query: str) -> QueryTerms:
    """Return the distinct terms of `query` with their weights.

    A word has weight 1 as a whole, and its parts share about 1 more, so that a long path does not dominate the query.
    """
    words = split_words(query)
    weights: dict[int, float] = {}
    for word in dict.fromkeys(words):
        terms = extract_terms(word).tolist()
        part_weight = 1 if _UNSPACED_RUN.search(word) else 1 / max(len(terms), 1)
        for index, term in enumerate(terms):
            weights[term] = max(weights.get(term, 0), 1 if index == 0 else part_weight)
    return QueryTerms(
        np.fromiter(weights, np.uint32),
        np.fromiter(weights.values(), np.float32),
        _join_adjacent_words(words[:MAX_JOINED_QUERY_WORDS]),
    )


def _join_adjacent_words(words: list[str]) -> Terms:
    ngrams = [words[start : start + length] for length in (2, 3, 4) for start in range(len(words) - length + 1)]
    identifiers = [separator.join(ngram).casefold() for ngram in ngrams for separator in ("", "_", ".", "-")]
    return np.array([zlib.crc32(identifier.encode()) for identifier in identifiers], np.uint32)


def _list_word_terms(word: str) -> list[str]:
    """Return the strings under which `word` is indexed, the most specific first."""
    if word.isascii():
        return _list_spaced_terms(word)
    terms = []
    for index, run in enumerate(_UNSPACED_RUN.split(unicodedata.normalize("NFKC", word))):
        is_unspaced = index % 2 == 1
        if is_unspaced:
            terms += [run[start : start + 2] for start in range(len(run) - 1)]
            terms += run
        else:
            unaccented = _COMBINING_ACCENT.sub("", unicodedata.normalize("NFD", run))
            terms += _list_spaced_terms(unaccented.strip("./\\-"))
    return terms


def _list_spaced_terms(word: str) -> list[str]:
    """Return the whole path, its file name and its compound segments, and then the stem of each part."""
    if word.isalpha() and word[1:].islower():  # the common case: a single part
        part = word.casefold()
        return [] if part in _STOP_WORDS else [_stem_word(part)]
    path = word.replace("\\", "/")
    segments = _PATH_SEPARATOR.split(path)
    parts = [part.casefold() for segment in segments for part in _IDENTIFIER_BOUNDARY.split(segment) if part]
    names = [name.casefold() for name in (path, path.rpartition("/")[2], *segments) if name]
    compounds = [name for name in names if name not in parts]
    stems = [_stem_word(part) for part in parts if part not in _STOP_WORDS]
    return list(dict.fromkeys(compounds + stems))


def _stem_word(word: str) -> str:
    # A stemmer is not thread-safe, and creating one is as cheap as taking a lock.
    stem: str = Stemmer.Stemmer("english", 0).stemWord(word)
    return stem
