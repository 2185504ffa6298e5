"""The memory I/O of calls: storing what users state, loading memories, and scheduling the auxiliary models."""

import asyncio
import contextlib
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache, partial

from cachetools import LRUCache, TTLCache
from sqlalchemy import Connection

from trimtab.engine.memories import (
    can_record_memories,
    compute_initial_budget,
    exclude_copied_statements,
    find_statements,
)
from trimtab.engine.state import MemorySnapshot, RequestState
from trimtab.errors import StoreError
from trimtab.formats.registry import RawResponse
from trimtab.history.reader import History
from trimtab.memory.extraction import Statement, build_stated_memory
from trimtab.memory.index import MemoryIndex
from trimtab.memory.records import Memory, sanitize_text
from trimtab.memory.selection import MemoryBudget
from trimtab.memory.suggestions import exclude_known_suggestions, verify_suggestions
from trimtab.plugins.auxiliary_models import UsageRecorder
from trimtab.plugins.branches import Branch
from trimtab.plugins.registry import load_plugins
from trimtab.prompts.analysis import extract_texts
from trimtab.prompts.hints import TrimHints
from trimtab.prompts.prompt import Call, Prompt
from trimtab.prompts.summaries import ModelSummary
from trimtab.runtime.jobs import JobQueue
from trimtab.store.calls import has_session_used_tools
from trimtab.store.memories import (
    RESPONSE_COLUMNS,
    LoadedIndex,
    has_unreviewed_memories,
    load_forgotten_ids,
    load_latest_responses,
    load_memory_index,
    save_memory_budget,
    save_responses,
)
from trimtab.store.memory_operations import create_memory, merge_memory
from trimtab.store.memory_upgrade import upgrade_memories
from trimtab.store.tombstones import WriteSource
from trimtab.store.writer import BatchedWrite, Writer

CACHED_USER_COUNT = 4096
CACHED_SESSION_COUNT = 4096
CACHED_PROJECT_COUNT = 32
CACHED_RESPONSES_PER_PROJECT = 16
STORED_RESPONSES_PER_PROJECT = 64
BUDGET_TTL_SECONDS = 60  # after which a budget is saved again, in case a replica or a deletion has replaced it
MAX_SUMMARY_THREADS = 8  # so that a hung request delays no other conversation
SUMMARY_START_RATIO = 0.5  # of the history's token budget


class MemoryService:
    def __init__(self, usage_recorder: UsageRecorder, writer: Writer) -> None:
        self._database = database = usage_recorder.database
        self._writer = writer
        plugins = load_plugins(usage_recorder)
        self._summarizer, self._scorer = plugins.summarizer, plugins.scorer
        self._jobs = JobQueue(database.claim_job, MAX_SUMMARY_THREADS)

        # These two hold the store's change version at which they were loaded, and the value.
        self._indexes: LRUCache[tuple[str, str | None], tuple[int, LoadedIndex]] = LRUCache(CACHED_USER_COUNT)
        self._forgotten_ids: tuple[int, frozenset[str]] = (0, frozenset())
        self._saved_budgets: TTLCache[str, MemoryBudget] = TTLCache(CACHED_USER_COUNT, BUDGET_TTL_SECONDS)  # by scope
        self._sessions_with_tools: LRUCache[tuple[str, str], bool] = LRUCache(CACHED_SESSION_COUNT)
        self._recent_responses: LRUCache[str, deque[RawResponse]] = LRUCache(CACHED_PROJECT_COUNT)

    def close(self) -> None:
        self._jobs.close()

    async def load_snapshot(self, state: RequestState) -> MemorySnapshot:
        """Store the user's new statements, then load. A memory that they supersede is gone from this very prompt."""
        call, history = state.call, state.history
        snapshot = MemorySnapshot(MemoryIndex(), await self._load_forgotten_ids(), is_outside_conversation=False)
        if not (call.grant.project and history.items):
            return snapshot
        snapshot = snapshot._replace(is_outside_conversation=await self._is_outside_conversation(call, history))
        if not (history.find_response_end() or snapshot.is_outside_conversation or call.is_subagent):
            self._save_budget(state)
        if state.rules.memory == "off":
            return snapshot
        loaded = await self._load_index(history)
        if can_record_memories(replace(state, memory=snapshot)) and (statements := find_statements(state)):
            await self._writer.flush()  # the message must be archived before a memory cites it
            await asyncio.to_thread(self._save_statements, state, statements, loaded)
            loaded = await self._load_index(history)
        return snapshot._replace(memory_index=loaded.memory_index)

    def save_suggestions(self, state: RequestState, lines: Sequence[str]) -> None:
        """Store the valid ones of the `lines` that a model added to a summary of `state.history`. This blocks."""
        history = state.history
        if not (lines and can_record_memories(state)):
            return
        loaded = LoadedIndex()  # the cache belongs to the event loop
        with contextlib.suppress(StoreError):
            loaded = self._query_index(history.scope, history.end_user, loaded)
        source = WriteSource(history.scope, history.conversation, state.call.time)
        for suggestion in exclude_known_suggestions(verify_suggestions(lines, history), history, loaded.memory_index):
            memory = create_memory(history.scope, suggestion.text, None, "summary", history.end_user)
            memory = replace(memory, state="suggested", quote=sanitize_text(suggestion.quote))
            memory = _cite_message(memory, history, suggestion.message_index)
            write = partial(merge_memory, memory=memory, cached_index=loaded)
            self._writer.enqueue(write, self._database.notify_change, kind="memories", source=source)

    def load_trim_hints(self, state: RequestState) -> TrimHints:
        """Return what the auxiliary models have written so far; a trim waits for no worker. This blocks."""
        summaries: tuple[ModelSummary, ...] = ()
        with contextlib.suppress(StoreError):
            summaries = Branch.from_history(state.history).load_summaries(self._database)
        result_scores = {}
        if self._scorer and not state.call.is_token_count:
            result_scores = self._scorer.score_results(state.history.items, state.checkpoint.plan)
        return TrimHints(
            summaries=summaries,
            focus=" ".join(command.text for command in state.commands if command.kind == "compact" and command.text),
            result_scores=result_scores,
        )

    def schedule_jobs(self, state: RequestState, prompt: Prompt) -> None:
        """Let a named summariser read the conversation after a call. It decides itself whether a summary is due."""
        if state.call.is_auxiliary or state.is_passthrough or not self._summarizer:
            return
        limits, branch = state.compute_limits(), Branch.from_history(state.history)
        budget = limits.history_budget
        is_filling_up = prompt.size.tokens - limits.static_tokens > budget * SUMMARY_START_RATIO
        if prompt.plan or is_filling_up:
            on_suggestions = partial(self.save_suggestions, state) if can_record_memories(state) else None
            step = partial(self._summarizer.run_step, branch, budget, on_suggestions)
            self._jobs.submit_job(f"summary {branch.conversation}", step)

    def add_recent_response(self, state: RequestState, response: RawResponse) -> None:
        """Keep `response`, because a sub-agent's brief is in it and it is archived only after the sub-agent is done."""
        scope, conversation = state.history.scope, state.history.conversation
        self._recent_responses.setdefault(scope, deque(maxlen=CACHED_RESPONSES_PER_PROJECT)).append(response)
        if self._database.is_shared:
            slot = int(conversation or "0", 16) % STORED_RESPONSES_PER_PROJECT  # its next response overwrites this one
            row = {"scope": scope, "slot": slot, "conversation": conversation}
            row |= zip(RESPONSE_COLUMNS, response, strict=True)
            source = WriteSource(scope, conversation, state.call.time)
            self._writer.enqueue(BatchedWrite(save_responses, [row]), source=source)

    async def _load_index(self, history: History) -> LoadedIndex:
        """Return the memories that the end user may read. During an outage, return the last ones loaded."""
        key = history.scope, history.end_user
        cached_version, loaded = self._indexes.get(key, (0, LoadedIndex()))
        change_version = self._database.get_change_version()
        if cached_version != change_version:
            with contextlib.suppress(StoreError):
                loaded = await self._database.run_with_timeout(partial(self._query_index, *key, loaded))
                self._indexes[key] = change_version, loaded
        return loaded

    def _query_index(self, scope: str, end_user: str | None, previous: LoadedIndex) -> LoadedIndex:
        if self._database.query(partial(has_unreviewed_memories, scope=scope)):
            upgrade_memories(self._database)
        return self._database.query(lambda connection: load_memory_index(connection, scope, end_user, previous))

    def _save_budget(self, state: RequestState) -> None:
        """Record the budget of a new conversation, from which the dashboard predicts the next one's memories."""
        scope, budget = state.history.scope, compute_initial_budget(state)
        if self._saved_budgets.get(scope) != budget:
            self._saved_budgets[scope] = budget
            source = WriteSource(scope, state.history.conversation, state.call.time)
            self._writer.enqueue(partial(save_memory_budget, scope=scope, budget=budget), source=source)

    async def _load_forgotten_ids(self) -> frozenset[str]:
        change_version = self._database.get_change_version()
        if self._forgotten_ids[0] != change_version:
            with contextlib.suppress(StoreError):
                self._forgotten_ids = change_version, await self._database.fetch(load_forgotten_ids)
        return self._forgotten_ids[1]

    async def _is_outside_conversation(self, call: Call, history: History) -> bool:
        """A request without tools, in a session that has them, asks for a title or similar."""
        session = call.session or call.grant.run
        if session and history.has_tools:
            self._sessions_with_tools[history.scope, session] = True
        if call.is_auxiliary or history.has_tools:
            return call.is_auxiliary
        if (history.scope, session) in self._sessions_with_tools:
            return True
        if call.session and self._database.is_shared:  # another replica may have served the session
            with contextlib.suppress(StoreError):
                query = partial(has_session_used_tools, scope=history.scope, session=call.session)
                return await self._database.fetch(query)
        return False

    def _save_statements(
        self, state: RequestState, statements: list[tuple[int, Statement]], loaded: LoadedIndex
    ) -> None:
        history = state.history
        history_hashes = set(history.prefix_hashes)
        recent_texts = self._list_recent_argument_texts(history.scope)
        for index, statement in exclude_copied_statements(state, statements, recent_texts):
            memory = build_stated_memory(history.scope, statement, time.time(), history.end_user)
            write = partial(
                merge_memory,
                memory=_cite_message(memory, history, index),
                history_hashes=history_hashes if index < history.find_response_end() else None,
                is_revocation=statement.verdict == "revocation",
                cached_index=loaded,
            )
            self._commit_write(write)

    def _commit_write(self, write: Callable[[Connection], object]) -> None:
        if not self._writer.last_error:
            with contextlib.suppress(StoreError):
                with self._database.write_and_notify() as connection:
                    write(connection)
                return
        self._writer.enqueue(write, on_commit=self._database.notify_change, kind="memories")

    def _list_recent_argument_texts(self, scope: str) -> list[str]:
        responses = set(self._recent_responses.get(scope, deque()).copy())
        if self._database.is_shared:
            with contextlib.suppress(StoreError):
                responses.update(self._database.query(partial(load_latest_responses, scope=scope)))
        return [text for response in responses for text in _extract_argument_texts(response)]


def _cite_message(memory: Memory, history: History, index: int) -> Memory:
    return replace(memory, sources=(history.prefix_hashes[index],), upstreams=(history.upstream,))


@lru_cache(maxsize=128)
def _extract_argument_texts(response: RawResponse) -> list[str]:
    return [text for item in response.parse_items() for text in extract_texts(item)[len(item.parts) :]]
