"""Selecting the memories for a prompt, and formatting them within a token budget."""

import math
import time
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from trimtab.memory.index import PERSISTENT_KINDS, MemoryIndex, extract_term_set, iter_unique
from trimtab.memory.records import Memory
from trimtab.text.quoting import quote_text
from trimtab.text.terms import extract_terms
from trimtab.tokens.sizes import Feature, measure_text
from trimtab.types import AccessScope

BUDGET_FRACTION = 0.06  # of the history's token budget
MIN_BUDGET_TOKENS = 200
MAX_BUDGET_TOKENS = 2000
MIN_OVERLAP = 0.25
MAX_SKIPPED_COUNT = 20  # of memories that exceed the remaining budget, after which a block counts as full

MEMORY_HEADER = (
    "<project_memory>\nTrimtab kept these from the user's other conversations in this project, oldest first. "
    "Where two disagree, or the user now says otherwise, the later one holds."
)
MEMORY_FOOTER = "</project_memory>"
FOOTER_TOKENS = 8
REPLACEMENT_REMARK = ", which replaces what the user said in this conversation"

type MemoryFilter = Callable[[Memory], bool]


class MemoryBudget(NamedTuple):
    """What decided the memories of a project's latest conversation. The field names are stored."""

    model: str
    upstream: str | None  # None if `sharing` lets a memory go to any
    tokens: int  # by `count_base_tokens`; zero if the setting `memory` is off


class MemoryBlock(NamedTuple):
    text: str
    memory_ids: tuple[str, ...]


def compute_memory_budget(history_budget: float) -> float:
    """Return the tokens that memories may use. The minimum never exceeds a quarter of `history_budget`."""
    min_tokens = min(MIN_BUDGET_TOKENS, history_budget / 4)
    return min(max(history_budget * BUDGET_FRACTION, min_tokens), MAX_BUDGET_TOKENS)


def count_base_tokens(text: str) -> float:
    """Count without a model's calibration, so that the dashboard arrives at the same selection as a call."""
    return float(measure_text(text)[Feature.TOKENS])


def rank_memories(memories: list[Memory], query: str, min_overlap: float = MIN_OVERLAP) -> list[Memory]:
    """Return the `memories` that are relevant to `query`, best first, and newest first among equals."""
    frequencies = Counter(term for memory in memories for term in extract_term_set(memory.text))
    query_terms = frozenset(extract_terms(query).tolist())
    return _rank_by_overlap(memories, query_terms, frequencies.__getitem__, len(memories), min_overlap)


def find_relevant_memories(index: MemoryIndex, query: str, is_eligible: MemoryFilter) -> list[Memory]:
    """Like `rank_memories`, for the active memories in `index`."""
    query_terms = frozenset(extract_terms(query).tolist())
    candidates = index.find_matches(query_terms, is_eligible)
    return _rank_by_overlap(candidates, query_terms, index.count_matches, index.count_active(), MIN_OVERLAP)


def prioritize_memories(index: MemoryIndex, preferred: Sequence[Memory], is_eligible: MemoryFilter) -> Iterator[Memory]:
    """Yield the instructions and preferences, then the rest. Within each, `preferred` ones precede the newest."""
    return iter_unique(
        chain(
            (memory for memory in preferred if memory.kind in PERSISTENT_KINDS),
            filter(is_eligible, index.iter_persistent()),
            preferred,
            filter(is_eligible, index.iter_other_active()),
        )
    )


def format_memory_block(
    memories: Iterable[Memory],
    token_budget: float,
    count_tokens: Callable[[str], float] = count_base_tokens,
    replacement_ids: Container[str] = (),
) -> MemoryBlock:
    """Select `memories` in the given order while they fit `token_budget`, and list them oldest first.

    Those with `replacement_ids` supersede a statement in the conversation that receives the block.
    """
    remaining_tokens = token_budget - (count_tokens(MEMORY_HEADER) + FOOTER_TOKENS)
    lines_by_memory: dict[Memory, str] = {}
    for candidate_count, memory in enumerate(memories):
        if candidate_count - len(lines_by_memory) >= MAX_SKIPPED_COUNT:
            break
        remark = REPLACEMENT_REMARK if memory.id in replacement_ids else ""
        line = quote_text(f"- {format_date(memory)} (m:{memory.id}{remark}):", memory.text)
        line_tokens = count_tokens(line) + 1  # the newline
        if line_tokens <= remaining_tokens:
            remaining_tokens -= line_tokens
            lines_by_memory[memory] = line
    if not lines_by_memory:
        return MemoryBlock("", ())
    lines = [lines_by_memory[memory] for memory in sorted(lines_by_memory, key=lambda memory: memory.time)]
    memory_ids = tuple(memory.id for memory in lines_by_memory)
    return MemoryBlock("\n".join([MEMORY_HEADER, *lines, MEMORY_FOOTER]), memory_ids)


def explain_omissions(memories: Sequence[Memory], budget: MemoryBudget | None) -> dict[str, str]:
    """Return, by id, why the key holder's next conversation would not get some of the active `memories`."""
    budget = budget or MemoryBudget("", None, MAX_BUDGET_TOKENS)
    active_memories = [memory for memory in memories if memory.state == "current"]
    access_scope = AccessScope(upstream=budget.upstream, end_user="")
    readable = [memory for memory in active_memories if memory.is_readable_in(access_scope)]
    candidates = prioritize_memories(MemoryIndex().with_memories(readable), [], lambda _memory: True)
    sent_ids = set(format_memory_block(candidates, budget.tokens).memory_ids if readable else ())

    def explain_omission(memory: Memory) -> str:
        if not budget.tokens:
            return "the setting `memory` is off"
        if memory.is_readable_in(access_scope):
            return f"the {budget.tokens:,} tokens for memories are used up, so only a related message gets it"
        if not access_scope.allows_end_user(memory.end_user):
            return "only its end user gets it"
        return "`sharing` keeps it with the upstream that it came from"

    return {memory.id: explain_omission(memory) for memory in active_memories if memory.id not in sent_ids}


def format_date(memory: Memory) -> str:
    """Return the creation date of `memory` in the local time zone."""
    return time.strftime("%Y-%m-%d", time.localtime(memory.time))


def _rank_by_overlap(
    memories: list[Memory],
    query_terms: frozenset[int],
    count_matches: Callable[[int], int],
    memory_count: int,
    min_overlap: float,
) -> list[Memory]:
    """The overlap is the IDF weight of the shared terms, as a fraction of that of the memory or the query if less."""

    def sum_idf(terms: Iterable[int]) -> float:
        return sum(math.log(1 + (memory_count + 1) / (count_matches(term) + 0.5)) for term in terms)

    query_weight = sum_idf(query_terms) if memories else 0
    scored_memories = []
    for memory in memories:
        terms = extract_term_set(memory.text)
        shared_weight = sum_idf(query_terms & terms)
        if not shared_weight:
            continue
        overlap = shared_weight / min(sum_idf(terms), query_weight)
        if overlap >= min_overlap:
            scored_memories.append(((shared_weight * overlap, memory.time), memory))
    scored_memories.sort(key=lambda pair: pair[0], reverse=True)
    return [memory for _, memory in scored_memories]
