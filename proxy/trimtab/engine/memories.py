"""The memory stages: which of its project's memories a prompt contains, and which new ones a request states."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache, lru_cache

from trimtab.engine.draft import PromptDraft, render_checkpoint
from trimtab.engine.state import RequestState
from trimtab.memory.agents_file import format_list_item
from trimtab.memory.authorship import extract_person_text
from trimtab.memory.extraction import Statement, extract_statements
from trimtab.memory.index import PERSISTENT_KINDS, MemoryIndex, iter_unique
from trimtab.memory.records import Memory
from trimtab.memory.selection import (
    MEMORY_HEADER,
    MIN_BUDGET_TOKENS,
    MemoryBudget,
    MemoryFilter,
    compute_memory_budget,
    count_base_tokens,
    find_relevant_memories,
    format_memory_block,
    prioritize_memories,
)
from trimtab.prompts.analysis import extract_texts, split_by_author
from trimtab.prompts.injections import Injection, InternalToolRound, MemoryInjection, TextInjection, can_inject_text
from trimtab.prompts.tool_rounds import remove_round_answers
from trimtab.recall.injection import extract_typed_text, find_target_index
from trimtab.text.quoting import escape_markup

MAX_REVIEWED_MESSAGES = 200  # of a history that is seen for the first time
LATER_MESSAGE_RATIO = 0.3  # of the memory budget, for the memories that a later message receives
MAX_SUCCESSOR_DEPTH = 99

_MEMORY_REFERENCE = re.compile(r"m:([0-9a-f]{12})\b")


def can_record_memories(state: RequestState) -> bool:
    """Return whether the settings allow new memories, and the request is part of a person's own conversation."""
    call, rules = state.call, state.rules
    if state.memory is None or not call.grant.project or rules.memory not in (None, "auto") or rules.mode == "shadow":
        return False
    return not (state.memory.is_outside_conversation or call.is_token_count or call.is_subagent)


def compute_initial_budget(state: RequestState) -> MemoryBudget:
    """Return the budget for the memories in the first message."""
    tokens = 0
    if state.rules.memory != "off":
        base_ratio = count_base_tokens(MEMORY_HEADER) / state.count_text_tokens(MEMORY_HEADER)
        tokens = round(compute_memory_budget(state.compute_limits().history_budget) * base_ratio)
    return MemoryBudget(state.history.options.model, state.access_scope.upstream, tokens)


def find_statements(state: RequestState) -> list[tuple[int, Statement]]:
    """Return what the user states in the messages that have not been reviewed, each with its message index."""
    history = state.history
    start = history.find_response_end()
    if not _list_memory_injections(state):
        start = max(start - MAX_REVIEWED_MESSAGES, 0)
    return [
        (index, statement)
        for index in range(start, len(history.items))
        if history.items[index].is_from_user
        for statement in extract_statements(
            extract_person_text(history.items, index, history.static_prefix, has_tools=history.has_tools)
        )
    ]


def exclude_copied_statements(
    state: RequestState, statements: list[tuple[int, Statement]], recent_model_texts: list[str]
) -> Iterator[tuple[int, Statement]]:
    """Skip the `statements` that a model or a tool wrote first: those are a sub-agent's brief or pasted text."""
    items = state.history.items
    foreign_texts = list(recent_model_texts)
    foreign_texts += [each.text for each in state.checkpoint.injections if isinstance(each, TextInjection)]
    start = 0
    for index, statement in statements:
        earlier_items = items[max(start, index - MAX_REVIEWED_MESSAGES) : index]
        foreign_texts += [text for item in earlier_items if item.role == "assistant" for text in extract_texts(item)]
        foreign_texts += [part.text for item in earlier_items for part in item.parts if part.call_id is not None]
        start = index
        _, text = statement
        if not any(text.rstrip(".!") in foreign_text for foreign_text in foreign_texts):
            yield index, statement


def select_memories(state: RequestState) -> RequestState:
    """Update the memories that the prompt already has, and add those that match the newest user message."""
    history = state.history
    if state.memory is None or not (state.call.grant.project and history.items) or state.is_passthrough:
        return state
    injections = [_revalidate_injection(state, injection) for injection in state.checkpoint.injections]
    if state.rules.memory != "off" and not (state.memory.is_outside_conversation or history.options.repeats_request):
        injections = _add_relevant_memories(state, injections)
    return state.with_injections(tuple(injections))


def remove_forgotten_memories(state: RequestState) -> RequestState:
    """Remove forgotten memories from the recall tool's answers, from recalled text and from the summary."""
    if state.memory is None or not state.memory.forgotten_ids or state.is_passthrough:
        return state
    forgotten_ids = state.memory.forgotten_ids
    injections: list[Injection] = []
    for injection in state.checkpoint.injections:
        if isinstance(injection, InternalToolRound):
            for memory_id in forgotten_ids & _find_memory_ids(injection.elements):
                injection = remove_round_answers(injection, state.history.api_format, f"m:{memory_id}")
            injections.append(injection)
        elif not isinstance(injection, TextInjection) or forgotten_ids.isdisjoint(_find_memory_ids((injection.text,))):
            injections.append(injection)
    state = state.with_injections(tuple(injections))
    if state.checkpoint.plan and not forgotten_ids.isdisjoint(state.checkpoint.plan.note_ids):
        return replace(state, forced_trim=state.forced_trim or "rewrite_summary")
    return state


def merge_memories_before_trim(draft: PromptDraft) -> PromptDraft:
    """Move all memories to the first message, because a trim drops the injections of later messages.

    The trim invalidates the cache anyway, so this is also the cheap moment to add new persistent memories.
    """
    state = draft.state
    if not draft.is_trim_due or state.call.is_auxiliary:
        return draft
    index, memory_injections = _get_index(state), _list_memory_injections(state)
    if not (index.memories_by_id and memory_injections):
        return draft
    # What a message received for being relevant keeps its priority. The initial instructions compete with newer ones.
    preferred = [
        memory
        for injection in reversed(memory_injections)
        for memory in map(index.memories_by_id.__getitem__, injection.memory_ids)
        if injection.index > 0 or memory.kind not in PERSISTENT_KINDS
    ]
    memories = prioritize_memories(index, preferred, _create_eligibility_filter(state))
    others = (injection for injection in state.checkpoint.injections if not isinstance(injection, MemoryInjection))
    state = state.with_injections((_create_injection(state, 0, memories), *others))
    state, prompt = render_checkpoint(state, draft.limits)
    return replace(draft, state=state, checkpoint_prompt=prompt, prompt=prompt)


def _add_relevant_memories(state: RequestState, injections: list[Injection]) -> list[Injection]:
    history = state.history
    response_end = history.find_response_end()
    query = "\n".join(
        extract_typed_text(item.message_text) for item in history.items[response_end:] if item.is_from_user
    )
    memory_injections = [injection for injection in injections if isinstance(injection, MemoryInjection)]
    index, is_eligible = _get_index(state), _create_eligibility_filter(state)
    # A first request always selects again: two conversations may start with the same text, days apart.
    if not (memory_injections and response_end):
        others = [injection for injection in injections if not isinstance(injection, MemoryInjection)]
        relevant = find_relevant_memories(index, query, is_eligible)
        return [_create_injection(state, 0, prioritize_memories(index, relevant, is_eligible)), *others]

    present_ids = {memory_id for injection in memory_injections for memory_id in injection.memory_ids}
    replacements = [
        memory for memory in _list_replacements(state) if memory.id not in present_ids and is_eligible(memory)
    ]
    target_index = find_target_index(history) if query or replacements else None
    if not target_index or any(injection.index == target_index for injection in memory_injections):
        return injections
    relevant = find_relevant_memories(index, query, lambda memory: memory.id not in present_ids and is_eligible(memory))
    if not (replacements or relevant) or not can_inject_text(history.items[target_index], history.api_format):
        return injections
    new_injection = _create_injection(state, target_index, iter_unique(replacements + relevant))
    return [*injections, new_injection] if new_injection.text else injections


def _revalidate_injection(state: RequestState, injection: Injection) -> Injection:
    """Replace superseded memories, and remove any text that this upstream may not receive."""
    if isinstance(injection, InternalToolRound):
        # The client never had these answers, so it is not the client that would take them to another upstream.
        if state.access_scope.upstream not in (None, injection.upstream):
            return remove_round_answers(injection, state.history.api_format)
    elif isinstance(injection, MemoryInjection):
        memories = list(map(_get_index(state).memories_by_id.get, injection.memory_ids))
        if not all(memory and _is_visible(state, memory) and not _is_edited(memory, injection) for memory in memories):
            return _create_injection(state, injection.index, _list_latest_versions(state, memories))
    return injection


def _is_edited(memory: Memory, injection: MemoryInjection) -> bool:
    """An edit of case or emphasis keeps the id."""
    return memory.is_confirmed and escape_markup(memory.text) not in injection.text


def _list_replacements(state: RequestState) -> list[Memory]:
    """Return the memories that supersede a statement of this conversation."""
    index = _get_index(state)
    superseded = [memory for history in state.histories for memory in index.iter_superseded(history.prefix_hashes)]
    return _list_latest_versions(state, superseded)


def _list_latest_versions(state: RequestState, memories: Iterable[Memory | None]) -> list[Memory]:
    latest_versions = []
    for memory in memories:
        latest = memory
        for _ in range(MAX_SUCCESSOR_DEPTH):
            if latest is None or latest.state != "superseded":
                break
            latest = _get_index(state).memories_by_id.get(latest.successor or "")
        if latest and _is_visible(state, latest):
            latest_versions.append(latest)
    return list(iter_unique(latest_versions))


def _create_injection(state: RequestState, index: int, memories: Iterable[Memory]) -> MemoryInjection:
    """Return an injection at `index` with as many of `memories` as its budget allows, in order of priority."""
    if not _get_index(state).count_active():
        return MemoryInjection(index, "", ())
    token_budget: float = compute_initial_budget(state).tokens
    if index > 0:
        token_budget = max(token_budget * LATER_MESSAGE_RATIO, min(token_budget, MIN_BUDGET_TOKENS))
    replacement_ids = {memory.id for memory in _list_replacements(state)}
    text, memory_ids = format_memory_block(memories, token_budget, replacement_ids=replacement_ids)
    return MemoryInjection(index, text, tuple(sorted(memory_ids)))


def _create_eligibility_filter(state: RequestState) -> MemoryFilter:
    """Select the visible memories that the request lacks. It has its own statements, and those in its AGENTS.md."""
    history = state.history

    @cache
    def collect_own_hashes() -> set[bytes]:
        return {prefix_hash for each in state.histories for prefix_hash in each.prefix_hashes}

    @cache
    def collect_instruction_lines() -> set[str]:
        items = (*history.static_prefix, *history.items[: history.initial_length])
        texts = (authorship.notice_text for item in items for authorship in split_by_author(item))
        return {line for text in texts for line in text.splitlines()}

    def is_eligible(memory: Memory) -> bool:
        if not _is_visible(state, memory) or format_list_item(memory) in collect_instruction_lines():
            return False
        return memory.origin != "said" or collect_own_hashes().isdisjoint(memory.sources)

    return is_eligible


def _is_visible(state: RequestState, memory: Memory) -> bool:
    is_forgotten = state.memory is not None and memory.id in state.memory.forgotten_ids
    return memory.state == "current" and not is_forgotten and memory.is_readable_in(state.access_scope)


def _get_index(state: RequestState) -> MemoryIndex:
    return state.memory.memory_index if state.memory else MemoryIndex()


def _list_memory_injections(state: RequestState) -> list[MemoryInjection]:
    return [injection for injection in state.checkpoint.injections if isinstance(injection, MemoryInjection)]


@lru_cache(maxsize=512)
def _find_memory_ids(texts: tuple[str, ...] | tuple[bytes, ...]) -> frozenset[str]:
    decoded_texts = (text if isinstance(text, str) else text.decode(errors="replace") for text in texts)
    return frozenset(memory_id for text in decoded_texts for memory_id in _MEMORY_REFERENCE.findall(text))
