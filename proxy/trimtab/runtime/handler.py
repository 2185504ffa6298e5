"""The request loop: one call from start to finish. All retries and all fallbacks are here."""

import asyncio
import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from trimtab.engine import fallback, refreshes, rejections, responses, summaries, tool_rounds
from trimtab.engine.retrieval import list_delivered_commands
from trimtab.engine.state import RequestState
from trimtab.engine.summaries import SummaryDecision
from trimtab.engine.summary_eligibility import compute_deferring_count, is_request_permitted
from trimtab.errors import CallError
from trimtab.formats.envelope import MAX_BODY_BYTES
from trimtab.formats.items import ParsedResponse, RetryableError, ToolCall
from trimtab.formats.registry import CHAINED_FORMATS
from trimtab.formats.responses_chain import build_response_url
from trimtab.prompts.checkpoint import Checkpoint
from trimtab.prompts.prompt import Attempt, Call, Prompt
from trimtab.runtime.chain_registry import ChainConnection
from trimtab.runtime.chains import ChainedCall
from trimtab.runtime.core import Runtime
from trimtab.runtime.exchange import ClientRequest, Exchange, HttpExchange, ProxyChannel, fetch_json
from trimtab.runtime.loader import StateLoader, add_signal_inputs
from trimtab.runtime.ownership import OwnershipGuard
from trimtab.runtime.prefetch import prefetch_next_call
from trimtab.runtime.preparation import StageRunner
from trimtab.runtime.recall_service import SEARCH_FAILED_ANSWER
from trimtab.runtime.transport import ResponseWriter, Transport
from trimtab.signals.monitor import CallMonitor
from trimtab.signals.service import CallOutcome
from trimtab.signals.trace import CallTrace
from trimtab.tokens.profile import ModelProfile, Window

MAX_RETRIES = 6
MAX_RETRIES_WITH_RECALL = 1
NEAR_BODY_LIMIT_BYTES = MAX_BODY_BYTES * 0.85

_SIZE_ERROR_KINDS = ("tokens", "token_rate", "bytes", "attachments")

log = logging.getLogger("trimtab")


async def handle_http_call(
    runtime: Runtime,
    call: Call,
    request: ClientRequest,
    transport: Transport,
    writer: ResponseWriter,
    ownership: OwnershipGuard | None = None,
    admit_request: Callable[[], bool] = lambda: True,
    reserve_bytes: Callable[[int], None] = lambda _byte_count: None,
    connection: ChainConnection | None = None,
) -> None:
    """Answer `call` through `writer`. Raise `CallError` if it fails before the response has started.

    `admit_request` counts a request of Trimtab's own toward the caller's rate limit, and `reserve_bytes` counts a
    rebuilt history toward its memory limit. `connection` is set for a call that has arrived on a WebSocket.
    """
    trace = CallTrace()
    chain = None
    if call.api_format in CHAINED_FORMATS:
        chain = ChainedCall(runtime.chains, call, connection)
        with trace.error_boundary("chain"):
            await _rebuild_history(runtime, chain, request, transport)
        reserve_bytes(max(len(chain.call.body) - len(call.body), 0))
        call = chain.call
    if ownership:
        await ownership.check_request(call.body)
    exchange = HttpExchange(call, request, transport, writer, trace, ownership, chain)
    is_compaction = request.route.path.rstrip("/").endswith("/compact")  # that endpoint follows no instruction
    proxy_channel = None if is_compaction else ProxyChannel(request, transport, ownership, admit_request, call.framing)
    try:
        await CallHandler(runtime, call, exchange, trace, proxy_channel, chain).handle_call()
    except CallError as error:
        if not writer.has_started:
            raise
        log.warning("%s", error)
        await exchange.abort_response(error)
    finally:
        exchange.close()
        if ownership:
            ownership.close()


async def record_warm_up(
    runtime: Runtime,
    call: Call,
    request: ClientRequest,
    transport: Transport,
    connection: ChainConnection,
    response_id: str,
) -> None:
    """Let a later request on `connection` continue `call` by `response_id`, without sending `call` upstream."""
    chain = ChainedCall(runtime.chains, call, connection)
    await _rebuild_history(runtime, chain, request, transport)
    await chain.record_empty_response(response_id)


async def _rebuild_history(runtime: Runtime, chain: ChainedCall, request: ClientRequest, transport: Transport) -> None:
    async def fetch_response(response_id: str) -> object:
        return await fetch_json(request, transport, build_response_url(request.route.url, response_id))

    if chain.may_continue_response:
        await runtime.apply_external_changes()  # the chain may just have been erased
        await chain.rebuild_history(fetch_response)


class CallHandler:
    """Handles one call. After an internal error `state` may be None, and the call continues without the engine."""

    def __init__(
        self,
        runtime: Runtime,
        call: Call,
        exchange: Exchange,
        trace: CallTrace,
        proxy_channel: ProxyChannel | None = None,
        chain: ChainedCall | None = None,
    ) -> None:
        """Without a `proxy_channel`, the call's model is asked for no summary and no cache refresh."""
        self.state: RequestState | None = None
        self.prompt: Prompt | None = None  # the latest one sent
        self._response: ParsedResponse | None = None  # to `prompt`
        self._earlier_attempts: list[Attempt] = []
        self._retry_count = 0
        self._internal_tool_names: tuple[str, ...] = ()  # of the first prompt that has any, as the exchange uses them

        self._runtime = runtime
        self._exchange = exchange
        self._trace = trace
        self._proxy_channel = proxy_channel
        self._chain = chain
        self._initial_checkpoint = Checkpoint()  # before any trim of this call
        self._loader = StateLoader(runtime, trace, exchange.fetch_json, call)
        self._stages = StageRunner(runtime, trace)
        self._monitor: CallMonitor | None = None
        self._is_near_body_limit = len(call.body) > NEAR_BODY_LIMIT_BYTES
        self._rejected_window: Window | None = None  # as the provider's last rejection stated it
        self._counted_response: ParsedResponse | None = None
        self._has_refreshed_window = False
        self._has_waited_for_summary = False
        self._has_started_stream_early = False  # to keep the connection alive during that wait

    async def handle_call(self) -> None:
        """Answer the client through the exchange. Cancelling this still records the call."""
        try:
            await self._load_state()
            while True:
                await self._request_response()
                self._request_background_summary(
                    partial(summaries.plan_summary_for_compaction, old_checkpoint=self._initial_checkpoint)
                )
                round_elements = await self._exchange.relay_response()
                if round_elements is None or not await self._run_tool_round(round_elements):
                    break
            self._share_response()
            await self._exchange.finish_response()
        except CallError as error:
            self._response = replace(self._response or ParsedResponse(), status=error.status)
            raise
        finally:
            if not self._loader.call.is_token_count:
                self._record_call()

    async def _load_state(self) -> None:
        with self._trace.error_boundary("identify"):
            self.state = await self._loader.load_state()
        if self.state and self._chain:
            self._chain.set_history(self.state.received_history or self.state.history)
        if self.state:
            self.state = await self._stages.select_initial_tools(self.state, self._loader.get_listing)
        if self.state:
            if not (self.state.call.is_auxiliary or self.state.call.is_token_count):
                self._runtime.refreshes.end_pause(self.state.history.conversation)
            with self._trace.error_boundary("signals"):
                self._monitor = await self._runtime.signals.create_monitor(self.state)
                self.state = add_signal_inputs(self.state, self._monitor)
        if self.state and self._may_request_summaries(self.state):
            with self._trace.error_boundary("memory"):
                status = await self._runtime.summaries.load_status(self.state, self._loader.get_listing)
                self.state = replace(self.state, summaries=status)
        self._trace.end_step("ledger")
        if self.state:
            self.state = await self._stages.run_setup_stages(self.state)
            self._initial_checkpoint = self.state.checkpoint

    # Preparing a prompt.

    async def _prepare_prompt(self, rejection_count: int = 0, *, allows_recall: bool = True) -> Prompt:
        """Return the planned prompt or, after an internal error, the best fallback that still works."""
        if self.state:
            with self._trace.error_boundary("trim"):
                if self.state.may_exceed_server_window:  # the user may just have raised it
                    await self._refresh_window()
                allows_recall &= rejection_count <= MAX_RETRIES_WITH_RECALL and not self.state.tool_rounds.round_count
                return await self._prepare_planned_prompt(self.state, allows_recall)
            with self._trace.error_boundary("last plan"):
                if not rejection_count and (prompt := fallback.create_checkpoint_prompt(self.state)):
                    return prompt
        with self._trace.error_boundary("plain fold"):
            return await self._prepare_stateless_prompt(rejection_count)
        configured_tokens = self._runtime.settings.window
        configured_window = Window(configured_tokens, "setting") if configured_tokens else None
        return fallback.create_passthrough_prompt(self._loader.call, self._rejected_window or configured_window)

    async def _prepare_planned_prompt(self, state: RequestState, allows_recall: bool) -> Prompt:
        runtime = self._runtime
        while True:
            state = runtime.models.refresh_state(state)
            new_state, prompt = await self._stages.run_draft_stages(state, allows_recall=allows_recall)
            if await self._wait_for_summary(state, prompt):
                self._stages.clear_trim_hints()
                # The limits stay even after a failure, since the client may already have the headers of this trim.
                stored = runtime.summaries.refresh_state(state).summaries.stored
                state = replace(state, summaries=state.summaries._replace(stored=stored))
                continue
            state = new_state
            if await self._commit_checkpoint(state):
                break
            # Another replica was first with the same request, so its decision applies.
            checkpoint = (await runtime.checkpoints.load_checkpoint(state.history))._replace(is_same_request=True)
            state = replace(
                state, checkpoint=checkpoint, is_checkpoint_dirty=False, has_new_plan=False, trim_shift=None
            )
            allows_recall = False
        if not state.call.is_token_count:  # not later, or the next call might reach another replica first
            compact_commands = [command for command in state.commands if command.kind == "compact"]
            runtime.controls.complete_commands(state.history.scope, compact_commands)
        checkpoint = state.checkpoint._replace(is_same_request=True)  # once it is sent, no other decision replaces it
        self.state = replace(state, checkpoint=checkpoint, is_checkpoint_dirty=False)
        return prompt

    async def _prepare_stateless_prompt(self, rejection_count: int) -> Prompt:
        call = self._loader.call
        history = await self._loader.parse_unmeasured_history()
        if self.state:
            history = replace(history, conversation=self.state.history.conversation)
        rules, known_window = await self._loader.resolve_rules(history)
        if rules.mode == "shadow" or history.has_server_side_items:
            return fallback.create_passthrough_prompt(call, None)
        self._runtime.checkpoints.archive_history(call, history)
        profile = self.state.profile if self.state else ModelProfile()
        window = self._rejected_window or profile.get_window(known_window, call.time)
        return await asyncio.to_thread(fallback.create_stateless_prompt, history, window, rejection_count)

    async def _commit_checkpoint(self, state: RequestState) -> bool:
        """Adopt `state`, and store its checkpoint if that has changed. Return False on a conflict."""
        if not state.is_checkpoint_dirty or state.call.is_token_count:
            self.state = state
            return True
        self.state = replace(state, is_checkpoint_dirty=False)
        result = await self._runtime.checkpoints.commit_checkpoint(state.call, state.history, state.checkpoint)
        if result == "pending":
            self._trace.failed_steps.append("store")
        if result != "conflict" and state.has_new_plan and state.checkpoint.plan:
            self._runtime.recall.record_trimmed_duplicates(state.history, state.checkpoint.plan)
        self._trace.end_step("commit")
        return result != "conflict"

    # Summaries by the conversation's own model.

    def _may_request_summaries(self, state: RequestState) -> bool:
        """A token count sends no request either, but it needs the same limits as the call that it measures."""
        is_main_request = not state.call.is_auxiliary
        if self._monitor and state.checkpoint.reported_usage:  # a single request with a schema is no conversation
            is_main_request = self._monitor.is_main_request
        is_permitted = is_request_permitted(state.call, self._runtime.settings)
        return is_main_request and is_permitted and self._proxy_channel is not None

    async def _wait_for_summary(self, state: RequestState, prompt: Prompt) -> bool:
        """On a server with no background, get the summary for the compaction in `prompt`. Return whether it waited."""
        if state.summaries.timing != "blocking" or state.call.is_token_count or not self._proxy_channel:
            return False
        if self._has_waited_for_summary or state.tool_rounds.round_count:
            return False
        service, task = self._runtime.summaries, None
        with self._trace.error_boundary("memory"):
            state = service.refresh_state(state)
            if summaries.compacts_without_summary(state, prompt, self._initial_checkpoint):
                decision = summaries.plan_summary_for_compaction(state, prompt, self._initial_checkpoint)
                service.apply_decision(state, decision, self._proxy_channel)
                task = service.get_pending_task(state.history.conversation)  # possibly from a call that timed out
        if task is None:
            return False
        self._has_waited_for_summary = True
        self._trace.end_step("trim")
        is_stream = state.call.is_stream
        if is_stream is None:
            is_stream = state.call.api_format.is_stream_request(state.history.envelope)
        self._has_started_stream_early = await self._exchange.wait_for_task(task, prompt, is_stream)
        self._trace.end_step("waiting")
        return True

    def _request_background_summary(self, plan_summary: Callable[[RequestState, Prompt], SummaryDecision]) -> None:
        """Act on `plan_summary` if the latest response has begun. Until then its prompt may not be cached."""
        state, prompt, response = self.state, self.prompt, self._response
        if not (state and prompt and response and self._proxy_channel) or state.call.is_token_count:
            return
        has_begun = response.status < 300 and response.is_decided and not response.has_failed
        if has_begun and state.summaries.timing == "background":
            with self._trace.error_boundary("memory"):
                state = self._runtime.summaries.refresh_state(state)
                self._runtime.summaries.apply_decision(state, plan_summary(state, prompt), self._proxy_channel)

    # Sending it, and retrying.

    async def _request_response(self) -> None:
        """Get a response, or a rejection that no change by Trimtab would avoid."""
        await self._send_with_retries(await self._prepare_prompt())
        state, prompt, response = self.state, self.prompt, self._response
        if not (state and prompt and response and response.retryable_error and response.status >= 400):
            return
        is_about_size = response.retryable_error.kind in _SIZE_ERROR_KINDS
        if not (is_about_size or state.call.is_token_count or state.is_passthrough):
            with self._trace.error_boundary("learn"):
                await self._try_recoveries(state, prompt)

    async def _send_with_retries(self, prompt: Prompt) -> None:
        """Send `prompt`, and then others for as long as the provider rejects them and a change might help."""
        rejection_count = resend_count = 0
        while True:
            response = await self._send_prompt(prompt)
            if await self._analyze_acceptance(prompt, response):
                rejection_count += 1
                if rejection_count > MAX_RETRIES:
                    return
                rejected_body = prompt.body
                prompt = await self._prepare_prompt(rejection_count)
                if prompt.body == rejected_body:
                    return
            elif self._must_resend_failures and await self._exchange.wait_to_resend(resend_count):
                resend_count += 1
                self._trace.end_step("waiting")
            else:
                return

    @property
    def _must_resend_failures(self) -> bool:
        """Whether the client's SDK cannot retry this request: it is Trimtab's own, or the response has started."""
        return self._has_started_stream_early or (self.state is not None and self.state.tool_rounds.round_count > 0)

    async def _send_prompt(self, prompt: Prompt) -> ParsedResponse:
        if self.prompt and self._response:
            self._retry_count += 1
            self._earlier_attempts.append(Attempt(self.prompt, self._response))
        if self.state and (reported_tokens := compute_deferring_count(self.state, prompt)):
            prompt = replace(prompt, reported_tokens=reported_tokens)
        if self._is_near_body_limit and prompt.plan:
            # An agent that never compacts would outgrow the body limit. It does compact if its window looks full.
            window_tokens = prompt.window.tokens if prompt.window else 0
            prompt = replace(prompt, reported_tokens=max(prompt.received_tokens, window_tokens))
        if branch_view := self._loader.call.branch_view:
            prompt = replace(prompt, branch_kind=branch_view["kind"])
        self.prompt, self._response = prompt, None
        self._internal_tool_names = self._internal_tool_names or prompt.internal_tool_names
        self._trace.end_step("trim")
        self._response = await self._exchange.send_prompt(prompt)
        return self._response

    async def _analyze_acceptance(self, prompt: Prompt, response: ParsedResponse) -> bool:
        """Learn from the start of `response`. Return whether to retry with a new prompt."""
        error = None if response.has_output else response.retryable_error
        if error and error.window:
            self._rejected_window = Window(error.window, "reply")
        if self.state and prompt.size_vector is not None:
            with self._trace.error_boundary("learn"):
                can_change_prompt = not self.state.is_passthrough
                if error:
                    return self._analyze_rejection(self.state, prompt, error) and can_change_prompt
                verdict = self._analyze_token_count(prompt, response)
                has_new_window = verdict == "truncated" or (verdict == "suspicious" and await self._refresh_window())
                return has_new_window and can_change_prompt
            self.state = None
        return error is not None and error.kind != "unknown"

    def _analyze_rejection(self, state: RequestState, prompt: Prompt, error: RetryableError) -> bool:
        new_state = rejections.analyze_rejection(self._runtime.models.refresh_state(state), prompt, error)
        if new_state is None:
            return False
        self._publish_state(new_state)
        if error.kind == "token_rate" and new_state.request_token_limit:
            self._runtime.request_limits[state.model_key, state.call.credential_hash] = new_state.request_token_limit
        return True

    def _analyze_token_count(self, prompt: Prompt, response: ParsedResponse) -> responses.CountVerdict:
        """Learn from the provider's count once per response, as soon as it has arrived."""
        tokens = response.counted_prompt_tokens
        if not (self.state and tokens) or response is self._counted_response:
            return "ignored"
        self._counted_response = response
        state, verdict = responses.analyze_token_count(self._runtime.models.refresh_state(self.state), prompt, tokens)
        self._publish_state(state)
        if verdict == "implausible":
            response.counted_prompt_tokens = None
        elif verdict in ("suspicious", "truncated"):
            log.warning("%s counted only %s tokens, so it seems to cut prompts itself.", state.model_key, tokens)
            self._runtime.discovery.invalidate_window(state.call.upstream, self._loader.model_name)
        return verdict

    async def _try_recoveries(self, original_state: RequestState, rejected_prompt: Prompt) -> None:
        """Try each recovery once. One that fails is undone, and one that works is remembered."""
        for recovery in rejections.list_recoveries(original_state, rejected_prompt):
            self._update_state(partial(rejections.apply_recovery, recovery=recovery, rejected_prompt=rejected_prompt))
            prompt = await self._prepare_prompt(allows_recall=False)
            if prompt.body != rejected_prompt.body:
                await self._send_with_retries(prompt)
                if self._response and self._response.status < 300 and not self._response.has_failed:
                    if recovery == "revert":
                        self._update_state(
                            lambda state: rejections.confirm_revert(state, original_state, rejected_prompt)
                        )
                        message = "%s rejected Trimtab's changes, so this conversation gets fewer."
                        log.warning(message, original_state.model_key)
                    return
            self._update_state(partial(rejections.undo_recovery, original_state=original_state))
        if self.state:
            await self._commit_checkpoint(self.state)

    async def _refresh_window(self) -> bool:
        """Ask the server for its window again, at most once per call. Return whether it has changed."""
        assert self.state
        old_window = self.state.known_window
        if self._has_refreshed_window or (old_window and old_window.source == "setting"):
            return False
        self._has_refreshed_window = True
        self._runtime.discovery.invalidate_window(self.state.call.upstream, self._loader.model_name)
        _, new_window = await self._loader.resolve_rules(self.state.history)
        self._update_state(lambda state: state.with_known_window(new_window or old_window))
        return self.state.known_window != old_window

    def _update_state(self, transition: Callable[[RequestState], RequestState]) -> None:
        """Apply `transition` to the state with the model's current profile, and share the resulting profile."""
        if self.state:
            self._publish_state(transition(self._runtime.models.refresh_state(self.state)))

    def _publish_state(self, state: RequestState) -> None:
        self.state = state
        self._runtime.models.publish_state(state)

    # Internal tool rounds.

    async def _run_tool_round(self, round_elements: list[bytes]) -> bool:
        """Answer the model's calls to Trimtab's tool. Return whether the response continues with another request."""
        if not (self.state and self.prompt and self._response):
            return False
        with self._trace.error_boundary("recall"):
            attempt = Attempt(self.prompt, self._response)
            self._analyze_token_count(*attempt)
            self._trace.end_step("waiting")
            state = self.state
            items = list(map(state.history.api_format.parse_item, round_elements))
            output = tool_rounds.ModelOutput(items, self._internal_tool_names)
            if not tool_rounds.can_answer_calls(state, attempt, output):
                await self._commit_checkpoint(tool_rounds.abandon_rounds(state, output))
                return False
            immediate_answers = tool_rounds.list_immediate_answers(state, output)
            answers = [
                answer or await self._answer_tool_call(state, attempt.prompt, call)
                for call, answer in zip(output.internal_calls, immediate_answers, strict=True)
            ]
            self._trace.end_step("recall")
            await self._commit_checkpoint(tool_rounds.add_round(state, output, answers, attempt.response))
            if output.has_only_internal_calls:
                self._earlier_attempts.append(attempt)
                self._response = None
                return True
        return False

    async def _answer_tool_call(self, state: RequestState, prompt: Prompt, call: ToolCall) -> str:
        with self._trace.error_boundary("recall"):
            return await asyncio.to_thread(self._runtime.recall.answer_tool_call, state, prompt, call)
        return SEARCH_FAILED_ANSWER

    # After the response.

    def _share_response(self) -> None:
        """Make the response known before the client has it, since it may be the brief of a sub-agent's next call."""
        state = self.state
        if state and state.call.grant.project and state.history.has_tools:
            raw_response = self._exchange.get_raw_response()
            if raw_response:
                self._runtime.memories.add_recent_response(state, raw_response)

    def _record_call(self) -> None:
        runtime, prompt, response = self._runtime, self.prompt, self._response
        with self._trace.error_boundary("observe"):
            if prompt and response:
                self._analyze_token_count(prompt, response)
                self._update_state(partial(responses.analyze_completion, prompt=prompt, response=response))
            if self.state:
                runtime.history_cache.add_history(self.state.history)  # again, since the next request is now near
                runtime.checkpoints.save_checkpoint(self.state.call, self.state.history, self.state.checkpoint)
        with self._trace.error_boundary("observe"):
            if self.state and prompt and response and response.status < 300:
                self._schedule_background_work(self.state, prompt)
                self._schedule_refreshes(self.state, prompt, response)
                runtime.continuations.record_summary(self.state, response, self._exchange.get_raw_response)
        self._request_background_summary(summaries.plan_summary_before_compaction)
        with self._trace.error_boundary("record"):
            outcome = CallOutcome(
                call=self._loader.call,
                trace=self._trace,
                state=self.state and runtime.models.refresh_state(self.state),
                model_name=self._loader.model_name,
                earlier_attempts=self._earlier_attempts,
                prompt=prompt,
                response=response,
                retry_count=self._retry_count,
                has_searched=self._stages.has_searched,
            )
            if profile := runtime.signals.record_call(outcome, self._monitor):
                self._update_state(partial(replace, profile=profile))
        if self.state:
            with self._trace.error_boundary("observe"):
                runtime.models.save_model(self.state.model_key, is_urgent=self._retry_count > 0)
        runtime.recall.indexer.wake()

    def _schedule_refreshes(self, state: RequestState, prompt: Prompt, response: ParsedResponse) -> None:
        if self._proxy_channel and (plan := refreshes.plan_refreshes(state, prompt, response)):
            self._runtime.refreshes.start_pause(state, prompt.body, plan, self._proxy_channel)

    def _schedule_background_work(self, state: RequestState, accepted_prompt: Prompt) -> None:
        runtime, scope = self._runtime, state.history.scope
        runtime.controls.complete_commands(scope, list_delivered_commands(state, accepted_prompt))
        runtime.recall.record_duplicates(scope, list(state.recall_duplicates))
        runtime.memories.schedule_jobs(state, accepted_prompt)
        runtime.signals.record_disabled_summaries(state, runtime.settings)
        prefetch_next_call(state, accepted_prompt, runtime.recall, runtime.prefetch_jobs)
