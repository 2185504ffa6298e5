"""A BM25 index over the passages of a sequence of messages.

An index is immutable. A longer index shares the segments of the one that it extends, so the branches of a conversation
share their common prefix, and one thread may search while another extends.
"""

import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from trimtab.formats.items import Item
from trimtab.prompts.analysis import extract_texts
from trimtab.text.passages import iter_passage_spans
from trimtab.text.terms import TERM_BYTES, Terms, pack_terms

type Scores = NDArray[np.float32]
type Indexes = NDArray[np.int32]
type Counts = NDArray[np.int64]
type PassageTable = NDArray[np.int32]  # one row for each passage: text index, start, end and term count

BM25_K1 = 1.2
BM25_B = 0.6
MAX_INDEXED_LENGTH = 2_000_000  # characters of one text; the rest is reachable only by handle or regex
MAX_SEGMENT_TERMS = 1_000_000  # segments are merged up to this size, which bounds the work of one extension

# Approximate memory use, in bytes.
_BYTES_PER_TERM = 13
_BYTES_PER_PASSAGE = 40
_BYTES_PER_MESSAGE = 300

_PASSAGE_ROW = struct.Struct("<4i")
PASSAGE_BYTES = _PASSAGE_ROW.size
TERM_COUNT_COLUMN = 3

_entry_cache: WeakKeyDictionary[Item, IndexEntry] = WeakKeyDictionary()


class IndexEntry(NamedTuple):
    """The passages and terms of one message, in the format in which they are stored."""

    passages: bytes  # a packed `PassageTable`
    terms: bytes  # the packed terms of each passage, concatenated

    @property
    def passage_count(self) -> int:
        return len(self.passages) // PASSAGE_BYTES

    @property
    def term_count(self) -> int:
        return len(self.terms) // TERM_BYTES


def unpack_passages(passages: bytes) -> PassageTable:
    return np.frombuffer(passages, "<i4").reshape(-1, 4)


def build_entry(item: Item, pause: Callable[[], object] | None = None) -> IndexEntry:
    """Return the index entry of `item`, which is cached for the item's lifetime.

    `pause` is called after each passage, so that a background thread can release the GIL.
    """
    if (entry := _entry_cache.get(item)) is not None:
        return entry
    rows = []
    passage_terms = []
    for text_index, text in enumerate(extract_texts(item)):
        call_index = text_index - len(item.parts)
        for start, end in iter_passage_spans(text, 0, min(len(text), MAX_INDEXED_LENGTH)):
            passage = text[start:end]
            if call_index >= 0 and start == 0:
                passage = f"{item.calls[call_index].name} {passage}"
            terms = pack_terms(passage)
            passage_terms.append(terms)
            rows.append(_PASSAGE_ROW.pack(text_index, start, end, len(terms) // TERM_BYTES))
            if pause:
                pause()
    return _entry_cache.setdefault(item, IndexEntry(b"".join(rows), b"".join(passage_terms)))


class Postings(NamedTuple):
    """Parallel arrays with one element for each term of each passage, sorted by term."""

    terms: Terms
    passages: Indexes
    frequencies: NDArray[np.uint8]


class TermMatches(NamedTuple):
    """Parallel arrays with one element for each query term in each passage that contains it."""

    term_indexes: Indexes
    passages: Indexes
    weights: Scores  # BM25's saturated term frequency, which is about 1 for a single occurrence


class Segment:
    """The inverted index of consecutive messages."""

    def __init__(self, entries: Sequence[IndexEntry]) -> None:
        self.entries = entries
        self.passages = unpack_passages(b"".join(entry.passages for entry in entries))
        self.term_count = int(self.passages[:, TERM_COUNT_COLUMN].sum())

    @cached_property
    def postings(self) -> Postings:
        # A key has the term in its high 32 bits and the passage in its low 32 bits, so that one sort orders both.
        keys = np.frombuffer(b"".join(entry.terms for entry in self.entries), "<u4").astype(np.uint64) << 32
        keys |= np.repeat(np.arange(len(self.passages), dtype=np.uint64), self.passages[:, TERM_COUNT_COLUMN])
        keys, counts = np.unique(keys, return_counts=True)
        return Postings((keys >> 32).astype(np.uint32), keys.astype(np.int32), np.minimum(counts, 255).astype(np.uint8))


@dataclass(frozen=True, eq=False)
class SearchIndex:
    """Passages are numbered from 0 across all messages, and `len()` is their count."""

    prefix_hashes: tuple[bytes, ...] = ()  # one for each message
    segments: tuple[Segment, ...] = ()

    def __len__(self) -> int:
        return len(self.passages)

    def add_entries(self, prefix_hashes: Sequence[bytes], entries: Sequence[IndexEntry]) -> SearchIndex:
        """Return a new index with these messages appended. Trailing segments of a similar size are merged with them."""
        segments = list(self.segments)
        pending_entries = list(entries)
        term_count = sum(entry.term_count for entry in entries)
        while segments and segments[-1].term_count <= min(2 * term_count, MAX_SEGMENT_TERMS - term_count):
            merged_segment = segments.pop()
            term_count += merged_segment.term_count
            pending_entries[:0] = merged_segment.entries
        return SearchIndex((*self.prefix_hashes, *prefix_hashes), (*segments, *_build_segments(pending_entries)))

    @property
    def size_bytes(self) -> int:
        """The approximate memory use."""
        return len(self.prefix_hashes) * _BYTES_PER_MESSAGE + sum(
            segment.term_count * _BYTES_PER_TERM + len(segment.passages) * _BYTES_PER_PASSAGE
            for segment in self.segments
        )

    @cached_property
    def entries(self) -> list[IndexEntry]:
        return [entry for segment in self.segments for entry in segment.entries]

    @cached_property
    def passages(self) -> PassageTable:
        return np.concatenate([unpack_passages(b""), *(segment.passages for segment in self.segments)])

    @cached_property
    def passage_offsets(self) -> Counts:
        """The number of each message's first passage, followed by the passage count."""
        return np.array(list(accumulate((entry.passage_count for entry in self.entries), initial=0)))

    @cached_property
    def _length_norms(self) -> Scores:
        return compute_length_norms(self.passages[:, TERM_COUNT_COLUMN])

    def get_message_index(self, passage: int) -> int:
        return int(self.passage_offsets.searchsorted(passage, "right")) - 1

    def get_passage_terms(self, passage: int) -> Terms:
        message_index = self.get_message_index(passage)
        term_counts = self.passages[:, TERM_COUNT_COLUMN]
        offset = int(term_counts[self.passage_offsets[message_index] : passage].sum()) * TERM_BYTES
        return np.frombuffer(self.entries[message_index].terms, "<u4", term_counts[passage], offset)

    def count_document_frequencies(self, terms: Terms) -> Counts:
        """Return the number of passages that contain each of `terms`."""
        frequencies = np.zeros(len(terms), np.int64)
        for segment in self.segments:
            sorted_terms = segment.postings.terms
            frequencies += sorted_terms.searchsorted(terms, "right") - sorted_terms.searchsorted(terms)
        return frequencies

    def compute_idf(self, document_frequencies: Counts) -> Scores:
        return compute_idf(document_frequencies, len(self))

    def find_matches(self, terms: Terms) -> TermMatches:
        """Return the occurrences of `terms` in all segments."""
        term_indexes = [np.zeros(0, np.int32)]
        passages = [np.zeros(0, np.int32)]
        frequencies = [np.zeros(0, np.uint8)]
        first_passage = 0
        for segment in self.segments:
            postings = segment.postings
            starts = postings.terms.searchsorted(terms)
            ends = postings.terms.searchsorted(terms, "right")
            slices = list(map(slice, starts.tolist(), ends.tolist(), strict=True))
            term_indexes.append(np.repeat(np.arange(len(terms), dtype=np.int32), ends - starts))
            if slices:
                passages.append(np.concatenate([postings.passages[rows] for rows in slices]) + first_passage)
                frequencies += [postings.frequencies[rows] for rows in slices]
            first_passage += len(segment.passages)
        all_passages = np.concatenate(passages)
        weights = saturate_frequencies(np.concatenate(frequencies), self._length_norms[all_passages])
        return TermMatches(np.concatenate(term_indexes), all_passages, weights)


def compute_idf(document_frequencies: Counts, passage_count: int) -> Scores:
    return np.log1p((passage_count - document_frequencies + 0.5) / (document_frequencies + 0.5)).astype(np.float32)


def compute_length_norms(term_counts: Indexes) -> Scores:
    """Return BM25's length normalization for each passage of a corpus."""
    lengths = term_counts.astype(np.float32)
    mean_length = max(float(lengths.sum()) / max(len(lengths), 1), 1)
    return (BM25_K1 * (1 - BM25_B + BM25_B * lengths / mean_length)).astype(np.float32)


def saturate_frequencies(term_frequencies: NDArray[np.integer], length_norms: Scores) -> Scores:
    frequencies = term_frequencies.astype(np.float32)
    return frequencies * (BM25_K1 + 1) / (frequencies + length_norms)


def _build_segments(entries: list[IndexEntry]) -> Iterator[Segment]:
    start = term_count = 0
    for end, entry in enumerate(entries, 1):
        term_count += entry.term_count
        if term_count >= MAX_SEGMENT_TERMS or end == len(entries):
            yield Segment(entries[start:end])
            start = end
            term_count = 0
