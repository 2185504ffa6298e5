"""Lays out search hits, original texts and lists as pages that fit a token budget.

Each quotation is fenced and labeled with its source. Hits that the prompt already shows, or that duplicate an earlier
hit, are omitted.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from functools import lru_cache
from itertools import chain
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from trimtab.formats.items import Item, cache_per_item
from trimtab.prompts.analysis import extract_texts
from trimtab.recall.corpus import Corpus, Hit, TextId
from trimtab.text.passages import MAX_PASSAGE_LENGTH, Span, extract_names, format_excerpt, iter_chunks, normalize_lines
from trimtab.text.quoting import format_code_block, format_code_span
from trimtab.text.similarity import DuplicateIndex, DuplicateMatch
from trimtab.text.terms import extract_terms, split_words

type TokenCounter = Callable[[str], float]

TYPICAL_GAP_MARKER = "[… 100 lines]\n"  # for estimating the tokens of an excerpt
MIN_NOVEL_LINE_LENGTH = 8  # characters; a shorter line carries too little information to count as new
MAX_DEFERRED_HITS = 4  # a page is full once this many hits have not fitted
NARROWED_LENGTHS = (300, 200, 120, 60, 30)  # characters after a match, tried in order, with half as many before it
BASE_NAME_WEIGHT = 0.15  # of a name that shares no term with the query; sharing all of its terms adds 1

FENCE_TOKENS = 6
MAX_CHARACTERS_PER_TOKEN = 5  # for the first estimate of how much of a text fits
SHRINK_FACTOR = 0.97  # makes each further estimate slightly too small, so that the search ends quickly
MIN_FRAGMENT_LENGTH = 200  # characters; a text of which less fits starts on the next page
MIN_PAGE_LENGTH = 40  # characters, so that paging advances with any budget

# A summary puts one of these labels before the first line of a message.
_SPEAKER_LABELS = ("User", "You", "Assistant", "Notice")


class Page(NamedTuple):
    text: str = ""
    has_more: bool = False


class LabeledText(NamedTuple):
    label: str
    text: str  # if it is empty, the label stands alone


class OmittedDuplicate(NamedTuple):
    """An audit record of text that a trim or a search omitted. The store relies on the order of the fields."""

    prefix_hash: bytes  # of the message that contains the text
    position: int  # the part index in a trim, or the character offset in a search
    use: Literal["trim", "search"]
    tier: str
    score: float
    match_hash: bytes  # the prefix hash of the message that it duplicates
    saved_characters: int


class Quoter:
    """Quotes the hits of one search. It remembers what it has quoted, so use a new instance for each search."""

    def __init__(self, corpus: Corpus, count_tokens: TokenCounter, visible_line_hashes: Set[int] = frozenset()) -> None:
        """`visible_line_hashes` is the result of `hash_visible_lines` for the reader's prompt."""
        self.count_tokens = count_tokens
        self.duplicates: list[OmittedDuplicate] = []
        self.has_omitted_visible_hits = False
        self._corpus = corpus
        self._visible_line_hashes = visible_line_hashes
        self._get_message_texts = lru_cache(64)(lambda message_index: extract_texts(corpus.items[message_index]))
        self._format_label = lru_cache(256)(corpus.format_label)
        self._accepted_spans: defaultdict[TextId, list[Span]] = defaultdict(list)
        self._fully_quoted_hits: list[Hit] = []  # indexed by their id in `_duplicate_index`
        self._duplicate_index = DuplicateIndex()

    def iter_pages(self, hits: Iterable[Hit], page_tokens: float, query: str = "") -> Iterator[Page]:
        """Fill pages with `hits`, the best first. The quotations from a single conversation keep its order."""
        candidates = ((hit, spans) for hit in hits if (spans := self._select_new_spans(hit)))
        deferred: list[tuple[Hit, list[Span]]] = []
        while True:
            spans_by_text: dict[TextId, list[Span]] = {}
            remaining_tokens = page_tokens
            carried_over = iter(deferred)
            deferred = []
            for candidate in chain(carried_over, candidates):
                hit, spans = candidate
                quoted_spans = spans_by_text.get(hit.text_id, [])
                tokens = self._count_added_tokens(hit.text_id, spans, quoted_spans)
                if tokens > remaining_tokens and not spans_by_text:
                    spans, tokens = self._narrow_hit(hit, remaining_tokens, query)
                if spans and tokens <= remaining_tokens:
                    spans_by_text[hit.text_id] = quoted_spans + spans
                    remaining_tokens -= tokens
                    self._register_quotation(hit, spans)
                else:
                    deferred.append(candidate)
                    if len(deferred) == MAX_DEFERRED_HITS:
                        break
            if not spans_by_text:
                return
            deferred += carried_over
            text_ids = sorted(spans_by_text) if self._corpus.is_conversation else list(spans_by_text)
            quotations = [self._format_quotation(text_id, spans_by_text[text_id]) for text_id in text_ids]
            yield Page("\n".join(quotations), has_more=bool(deferred))

    def format_related_names(
        self, scored_hits: Iterable[tuple[Hit, float]], query: str, page_text: str, token_budget: float
    ) -> str:
        """Return a line of the names in `scored_hits` that most resemble `query` and that `page_text` lacks.

        This helps a model that remembers only part of a path or an identifier.
        """
        query_terms = set(extract_terms(query).tolist())
        scores: dict[str, float] = {}
        for hit, hit_score in scored_hits:
            for name in extract_names(self._get_text(hit.text_id)[hit.start : hit.end]):
                if name not in scores and (terms := extract_terms(name).tolist()):
                    shared_count = len(query_terms.intersection(terms))
                    scores[name] = hit_score * (BASE_NAME_WEIGHT + shared_count / len(terms)) * (1 + shared_count / 3)
        names = []
        for name in sorted(scores, key=lambda name: (-scores[name], name)):
            if name in page_text or name in query:
                continue
            token_budget = token_budget - self.count_tokens(name) - 1
            if token_budget < 0:
                break
            names.append(name)
        return f"\nNames in further matches: {format_code_span(' '.join(names))}" if names else ""

    def compute_novelty(self, hit: Hit) -> float:
        """Return the fraction of the lines of `hit` that the prompt does not show."""
        _, start, end = self._extend_to_whole_lines(hit)
        passage = self._get_text(hit.text_id)[start:end]
        lines = [line for line in _list_comparable_lines(passage) if len(line) >= MIN_NOVEL_LINE_LENGTH]
        lines = lines or _list_comparable_lines(passage.strip())
        novel_lines = [line for line in lines if line and hash(line) not in self._visible_line_hashes]
        return len(novel_lines) / len(lines)

    def _get_text(self, text_id: TextId) -> str:
        texts = self._get_message_texts(text_id.message_index)
        return texts[text_id.text_index] if text_id.text_index < len(texts) else ""

    def _extend_to_whole_lines(self, hit: Hit) -> Hit:
        """Move each end of `hit` to a line boundary, if one is near. A long line is indexed in pieces."""
        text = self._get_text(hit.text_id)
        start = min(hit.start, len(text))
        end = min(hit.end, len(text))
        if (newline := text.rfind("\n", max(start - MAX_PASSAGE_LENGTH, 0), start)) >= 0:
            start = newline + 1
        elif start <= MAX_PASSAGE_LENGTH:
            start = 0
        if (newline := text.find("\n", max(end - 1, 0), end + MAX_PASSAGE_LENGTH)) >= 0:
            end = newline + 1
        elif len(text) - end <= MAX_PASSAGE_LENGTH:
            end = len(text)
        return Hit(hit.text_id, start, end)

    def _select_new_spans(self, hit: Hit) -> list[Span]:
        """Return the spans of `hit` that neither the prompt nor an earlier hit shows."""
        hit = self._extend_to_whole_lines(hit)
        text_id, start, end = hit
        if any(other_start <= start and end <= other_end for other_start, other_end in self._accepted_spans[text_id]):
            return []
        passage = self._get_text(text_id)[start:end]
        if self.compute_novelty(hit) == 0:
            if passage.strip():
                self.has_omitted_visible_hits = True
            return []
        self._accepted_spans[text_id].append((start, end))
        match = self._duplicate_index.find_duplicate(passage)
        if not match or not _shows_all_differences(passage, match):
            return [(start, end)]
        self._record_duplicate(hit, match)
        return [(start + span_start, start + span_end) for span_start, span_end in match.differing_spans]

    def _record_duplicate(self, hit: Hit, match: DuplicateMatch) -> None:
        original = self._fully_quoted_hits[match.original_id]
        differing_length = sum(end - start for start, end in match.differing_spans)
        duplicate = OmittedDuplicate(
            self._corpus.prefix_hashes[hit.text_id.message_index],
            hit.start,
            "search",
            match.tier,
            match.score,
            self._corpus.prefix_hashes[original.text_id.message_index],
            hit.end - hit.start - differing_length,
        )
        self.duplicates.append(duplicate)

    def _register_quotation(self, hit: Hit, spans: list[Span]) -> None:
        """Let later hits be deduplicated against `hit`, if the quoted `spans` are all of it."""
        hit = self._extend_to_whole_lines(hit)
        if spans == [(hit.start, hit.end)]:
            passage = self._get_text(hit.text_id)[hit.start : hit.end]
            self._duplicate_index.add_text(len(self._fully_quoted_hits), passage)
            self._fully_quoted_hits.append(hit)

    def _narrow_hit(self, hit: Hit, token_budget: float, query: str) -> tuple[list[Span], float]:
        """Return the spans that fit `token_budget` around the longest query word in `hit`, and their token count."""
        text = self._get_text(hit.text_id)
        passage = text[hit.start : hit.end].lower()
        words = sorted(split_words(query.lower()), key=len, reverse=True)
        offset = next((passage.index(word) for word in words if word in passage), 0)
        center = min(hit.start + offset, hit.end)
        for length in NARROWED_LENGTHS:
            spans = [(max(center - length // 2, 0), min(center + length, len(text)))]
            tokens = self._count_added_tokens(hit.text_id, spans, [])
            if tokens <= token_budget:
                return spans, tokens
        return [], 0

    def _count_added_tokens(self, text_id: TextId, spans: list[Span], quoted_spans: list[Span]) -> float:
        """Estimate the tokens that `spans` add to a page that already has `quoted_spans` of the same text."""
        text = self._get_text(text_id)
        pieces = []
        if not quoted_spans:
            pieces.append(f"{self._format_label(text_id)}\n{format_code_block('')}\n")
            if spans[0][0] > 0:
                pieces.append(TYPICAL_GAP_MARKER)
        gapless_ends = {len(text), *(start for start, _ in [*quoted_spans, *spans])}
        gapless_starts = {end for _, end in quoted_spans}
        for start, end in spans:
            pieces.append(text[start:end])
            if end not in gapless_ends and start not in gapless_starts:
                pieces.append(TYPICAL_GAP_MARKER)
        return self.count_tokens("".join(pieces))

    def _format_quotation(self, text_id: TextId, spans: list[Span]) -> str:
        text = self._get_text(text_id)
        quoted_range = text[min(start for start, _ in spans) : max(end for _, end in spans)]
        return f"{self._corpus.format_label(text_id, quoted_range)}\n{format_code_block(format_excerpt(text, spans))}"


def hash_visible_lines(prompt_items: Sequence[Item]) -> set[int]:
    """Return the built-in `hash` of each line that the model can see in `prompt_items`."""
    hashes = [_hash_item_lines(item) for item in prompt_items if not item.is_ignored]
    return set(np.concatenate([np.zeros(0, np.int64), *hashes]).tolist())


def paginate_texts(texts: Iterable[LabeledText], page_tokens: float, count_tokens: TokenCounter) -> Iterator[Page]:
    """Yield pages that quote `texts` in full. Concatenating the fenced fragments of a text gives that text."""
    quotations: list[str] = []
    remaining_tokens = page_tokens
    for label, text in texts:
        start = 0
        while True:
            heading = f"{label} [continued]" if start > 0 else label
            token_budget = remaining_tokens - count_tokens(heading) - FENCE_TOKENS
            end = _find_fragment_end(text, start, token_budget, count_tokens, is_page_empty=not quotations)
            if end > start or not text:
                quotations.append(f"{heading}\n{format_code_block(text[start:end])}" if text else heading)
                remaining_tokens -= count_tokens(quotations[-1])
            if end < len(text) or remaining_tokens <= 0:
                yield Page("\n".join(quotations), has_more=True)
                quotations = []
                remaining_tokens = page_tokens
            if end == len(text):
                break
            start = end
    if quotations:
        yield Page("\n".join(quotations))


def paginate_lines(lines: Iterable[str], page_tokens: float, count_tokens: TokenCounter) -> Iterator[Page]:
    """Yield pages of whole `lines`. A line that exceeds `page_tokens` gets a page of its own."""
    page_lines: list[str] = []
    remaining_tokens = page_tokens
    for line in lines:
        tokens = count_tokens(line) + 1
        if page_lines and tokens > remaining_tokens:
            yield Page("\n".join(page_lines), has_more=True)
            page_lines = []
            remaining_tokens = page_tokens
        page_lines.append(line)
        remaining_tokens -= tokens
    if page_lines:
        yield Page("\n".join(page_lines))


def _find_fragment_end(
    text: str, start: int, token_budget: float, count_tokens: TokenCounter, is_page_empty: bool
) -> int:
    """Return the end of the fragment at `start` that fits `token_budget`, preferably at a line boundary."""
    end = min(start + max(int(token_budget * MAX_CHARACTERS_PER_TOKEN), 0), len(text))
    while end > start and (tokens := count_tokens(text[start:end])) > token_budget:
        end = start + int((end - start) * SHRINK_FACTOR * token_budget / tokens)
    if end == len(text):
        return end
    if end - start < MIN_FRAGMENT_LENGTH and not is_page_empty:
        return start
    if (newline := text.rfind("\n", (start + end) // 2, end)) >= 0:
        return newline + 1
    return min(max(end, start + MIN_PAGE_LENGTH), len(text))


def _list_comparable_lines(text: str) -> list[str]:
    """Return the lines of `text` normalized, but with any path that grep put before them, since that is information."""
    return [
        line.strip() if _may_start_with_path(line) else normalized_line
        for line, normalized_line in zip(text.split("\n"), normalize_lines(text), strict=True)
    ]


def _may_start_with_path(line: str) -> bool:
    return line[:1].isalpha() or line.startswith((".", "/"))


@cache_per_item
def _hash_item_lines(item: Item) -> NDArray[np.int64]:
    """Return the hash of each form in which `_list_comparable_lines` may return a line of `item`."""
    lines: set[str] = set()
    for text in extract_texts(item):
        for chunk in iter_chunks(text):
            lines.update(normalize_lines(chunk))
            lines.update([line.strip() for line in chunk.split("\n") if _may_start_with_path(line)])
    lines.update([line.partition(": ")[2] for line in lines if line.startswith(_SPEAKER_LABELS)])
    return np.fromiter(map(hash, lines), np.int64, len(lines))


def _shows_all_differences(passage: str, match: DuplicateMatch) -> bool:
    """Return whether each line that `passage` lacks is replaced by a differing line. An excerpt hides a deletion."""
    return {passage.count("\n", 0, start) for start, _ in match.differing_spans}.issuperset(match.missing_lines)
