"""Asks a conversation's own model for summaries. `trimtab.engine.summaries` decides when.

Each request is a task of its own, which holds its call's credentials until it ends.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from cachetools import LRUCache

from trimtab.engine import summaries
from trimtab.engine.state import RequestState, SummaryStatus, SummaryUsage
from trimtab.engine.summaries import SkippedSummary, SummaryDecision, SummaryJob
from trimtab.engine.summary_eligibility import find_model_obstacle, may_need_summaries
from trimtab.engine.summary_validation import FAILURE_REASONS, find_summary_problem
from trimtab.formats.items import ParsedResponse
from trimtab.formats.listings import ModelListing
from trimtab.formats.summary_response import parse_summary_response
from trimtab.memory.suggestions import split_suggestion_lines
from trimtab.runtime.exchange import ProxyChannel, ProxyRequestError
from trimtab.runtime.memory_service import MemoryService
from trimtab.runtime.summary_cache import SummaryCache
from trimtab.signals.service import SignalService
from trimtab.store.database import Database
from trimtab.store.writer import Writer

BACKGROUND_TIMEOUT_SECONDS = 300
BLOCKING_TIMEOUT_SECONDS = 180
MAX_POSTPONEMENT_SECONDS = 120  # a request that takes longer no longer postpones a compaction
INITIAL_BACKOFF_SECONDS = 60
MAX_BACKOFF_SECONDS = 3600
TRACKED_CONVERSATION_COUNT = 4096
TRACKED_MODEL_COUNT = 1024
RECENT_MESSAGE_COUNT = 3  # that a summary is compared with

UNSAFE_REASON = "its request could have side effects or be invalid"
RATE_LIMIT_REASON = "the caller has reached its rate limit or its spending cap"

log = logging.getLogger("trimtab")


class _PendingRequest(NamedTuple):
    task: asyncio.Task[None]
    start_time: float


class _LastRequest(NamedTuple):
    """What a conversation's last attempt showed about its next one."""

    is_skipped: bool = False
    usage: SummaryUsage = SummaryUsage()


class _Backoff(NamedTuple):
    seconds: float
    end_time: float


class _Outcome(NamedTuple):
    response: ParsedResponse | None = None
    text: str = ""
    failure_reason: str | None = None
    suggestion_lines: Sequence[str] = ()


class SummaryService:
    def __init__(self, database: Database, writer: Writer, signals: SignalService, memories: MemoryService) -> None:
        self._memories = memories
        self._database = database
        self._signals = signals
        self._cache = SummaryCache(database, writer)
        self._pending_requests: dict[str, _PendingRequest] = {}  # by conversation
        self._last_requests: LRUCache[str, _LastRequest] = LRUCache(TRACKED_CONVERSATION_COUNT)  # by conversation
        self._backoffs: LRUCache[str, _Backoff] = LRUCache(TRACKED_MODEL_COUNT)  # by model key

    def cancel_requests(self) -> list[asyncio.Task[None]]:
        """Cancel the pending requests. Return their tasks, each of which records its request as it ends."""
        tasks = [request.task for request in self._pending_requests.values()]
        for task in tasks:
            task.cancel()
        return tasks

    async def aclose(self) -> None:
        if tasks := self.cancel_requests():
            await asyncio.wait(tasks)

    def get_pending_task(self, conversation: str) -> asyncio.Task[None] | None:
        request = self._pending_requests.get(conversation)
        return request.task if request else None

    async def load_status(
        self, state: RequestState, get_listing: Callable[[], Awaitable[ModelListing]]
    ) -> SummaryStatus:
        """Return the status for a call that is permitted to request summaries."""
        if not may_need_summaries(state):
            return SummaryStatus()
        listing = await get_listing()
        if reason := find_model_obstacle(state, listing):
            self._signals.skip_summary(state, reason)
        else:
            state = replace(state, summaries=SummaryStatus("blocking" if listing.is_sequential else "background"))
        is_current = self._cache.is_current(state.history)
        if not is_current or (self._database.is_shared and summaries.is_summary_expected(self.refresh_state(state))):
            await self._cache.load_summaries(state.history)
        return self.refresh_state(state).summaries

    def refresh_state(self, state: RequestState) -> RequestState:
        """Return `state` with the summaries, the pending request and the backoff as they are now."""
        conversation, now = state.history.conversation, time.time()
        last_request = self._last_requests.get(conversation) or _LastRequest()
        backoff = self._backoffs.get(state.model_key)
        status = SummaryStatus(
            timing="off" if backoff and now < backoff.end_time else state.summaries.timing,
            progress="skipped" if last_request.is_skipped else "idle",
            stored=self._cache.get_summaries(state.history),
            last_usage=last_request.usage,
        )
        request = self._pending_requests.get(conversation)
        start_time = request.start_time if request else self._cache.get_pending_time(conversation)
        if start_time and (request or now - start_time < BACKGROUND_TIMEOUT_SECONDS):  # a replica may have been killed
            status = status._replace(progress="pending" if now - start_time < MAX_POSTPONEMENT_SECONDS else "overdue")
        return replace(state, summaries=status)

    def apply_decision(self, state: RequestState, decision: SummaryDecision, channel: ProxyChannel) -> None:
        """Start the request for a job, or record why there is none. `state` must have been refreshed just before."""
        if isinstance(decision, SkippedSummary):
            self._signals.skip_summary(state, decision.reason)
        elif decision:
            conversation = state.history.conversation
            task = asyncio.create_task(self._run_job(state, decision, channel))
            self._pending_requests[conversation] = _PendingRequest(task, time.time())
            task.add_done_callback(partial(self._handle_task_done, conversation))

    def _handle_task_done(self, conversation: str, task: asyncio.Task[None]) -> None:
        del self._pending_requests[conversation]
        if not task.cancelled() and (error := task.exception()):
            log.error("A summary request failed. Please report this.", exc_info=error)

    async def _run_job(self, state: RequestState, job: SummaryJob, channel: ProxyChannel) -> None:
        history = state.history
        self._last_requests[history.conversation] = _LastRequest(is_skipped=True, usage=state.summaries.last_usage)
        build_body = history.api_format.build_summary_body
        body = await asyncio.to_thread(build_body, job.prompt_body, job.task.instruction, job.output_limit)
        if body is None or not channel.admit_request():
            self._signals.skip_summary(state, UNSAFE_REASON if body is None else RATE_LIMIT_REASON)
            return
        summary_call = self._signals.start_summary(state)
        outcome = _Outcome(failure_reason="the request was interrupted")
        try:
            outcome = await _request_summary(state, job, channel, body)
            if not outcome.failure_reason:
                summary_range = range(job.task.start, job.end)
                await self._cache.save_summary(history, summary_range, outcome.text, job.visible_ids, state.call.time)
        finally:
            usage = summaries.analyze_summary_usage(job, outcome.response)
            self._last_requests[history.conversation] = _LastRequest(usage=usage)
            retry_time = self._update_backoff(state.model_key, has_failed=bool(outcome.failure_reason))
            self._signals.finish_summary(summary_call, state, outcome.response, outcome.failure_reason, retry_time)
        if outcome.suggestion_lines:
            await asyncio.to_thread(self._memories.save_suggestions, state, outcome.suggestion_lines)

    def _update_backoff(self, model_key: str, *, has_failed: bool) -> float | None:
        """Return the Unix time until which the model gets no request. Concurrent failures count as one."""
        backoff = self._backoffs.pop(model_key, None)
        if not has_failed:
            return None
        if backoff is None or backoff.end_time <= time.time():
            seconds = min(backoff.seconds * 2, MAX_BACKOFF_SECONDS) if backoff else INITIAL_BACKOFF_SECONDS
            backoff = _Backoff(seconds, time.time() + seconds)
        self._backoffs[model_key] = backoff
        return backoff.end_time


async def _request_summary(state: RequestState, job: SummaryJob, channel: ProxyChannel, body: bytes) -> _Outcome:
    history = state.history
    timeout_seconds = BLOCKING_TIMEOUT_SECONDS if state.summaries.timing == "blocking" else BACKGROUND_TIMEOUT_SECONDS
    try:
        response_body = await channel.send_request(body, "summary", timeout_seconds)
    except ProxyRequestError as error:
        return _Outcome(failure_reason=str(error))
    text, failure, response = await asyncio.to_thread(parse_summary_response, history.api_format, 200, response_body)
    if failure:
        return _Outcome(response, failure_reason=FAILURE_REASONS[failure])
    recent_items = history.items[max(job.end - RECENT_MESSAGE_COUNT, 0) :]
    recent_texts = (part.text for item in recent_items for part in item.parts)
    text, suggestion_lines = split_suggestion_lines(text)
    problem = await asyncio.to_thread(find_summary_problem, text, job.task, recent_texts)
    return _Outcome(response, text, problem, () if problem else suggestion_lines)
