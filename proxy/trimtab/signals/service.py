"""Builds and stores the record of each call."""

import time
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass

import msgspec
from cachetools import LRUCache

from trimtab.engine.state import RequestState
from trimtab.formats.items import ParsedResponse, Usage
from trimtab.prompts.injections import is_awaiting_echo
from trimtab.prompts.prompt import Attempt, Call, Prompt
from trimtab.recall.tool import RECALL_TOOL
from trimtab.settings import NO_CONSENT_REASON, SETTING_OFF_REASON, Price, Rules, Settings
from trimtab.signals.attribution import PartKey, attribute_cost, list_cost_parts, split_call_costs
from trimtab.signals.cache import (
    compute_alternative_cost,
    compute_paid_cost,
    estimate_untrimmed_usage,
    is_long_cache_write,
)
from trimtab.signals.fingerprints import SentPrefixes
from trimtab.signals.health import MAX_CACHE_SAMPLES, CacheSample
from trimtab.signals.logs import log_call, log_proxy_call, log_relayed_call
from trimtab.signals.monitor import CallMonitor
from trimtab.signals.record import CallRecord
from trimtab.signals.request_history import RequestHistory, RequestHistoryCache
from trimtab.signals.savings import ObservedCall, compute_refresh_saving, estimate_baseline
from trimtab.signals.spans import describe_call, describe_proxy_call, load_exporter
from trimtab.signals.trace import CallTrace
from trimtab.store.archive import compute_message_id
from trimtab.store.calls import add_calls
from trimtab.store.cost_parts import CostPart
from trimtab.store.database import Database
from trimtab.store.proxy_calls import ProxyCall, ProxyCallOutcome, ProxyCallPurpose, save_proxy_calls
from trimtab.store.relayed_calls import SERVER_SIDE_HISTORY, RelayedCall, save_relayed_calls
from trimtab.store.tombstones import WriteSource
from trimtab.store.writer import BatchedWrite, Writer
from trimtab.text.display import sanitize_label
from trimtab.tokens.prices import PriceIndex, compute_cost, is_price_estimated
from trimtab.tokens.profile import ModelProfile
from trimtab.types import Grant
from trimtab.upstreams import Upstream

SAMPLED_MODEL_COUNT = 1024
MAX_SUMMARY_REASONS = 4096
MAX_MODEL_NAME_LENGTH = 200


@dataclass(frozen=True, kw_only=True)
class CallOutcome:
    """What happened in a call. The optional fields are None if it did not get that far."""

    call: Call
    trace: CallTrace
    state: RequestState | None
    model_name: str
    earlier_attempts: list[Attempt]
    prompt: Prompt | None
    response: ParsedResponse | None
    retry_count: int
    has_searched: bool


class SignalService:
    def __init__(self, database: Database, writer: Writer, prices: PriceIndex, settings: Settings) -> None:
        create_exporter = load_exporter(settings)
        self.span_exporter = create_exporter() if create_exporter else None
        self._writer = writer
        self._prices = prices
        self._request_histories = RequestHistoryCache(database)
        self._sent_prefixes = SentPrefixes()
        self._samples: LRUCache[tuple[str, str], deque[CacheSample]] = LRUCache(SAMPLED_MODEL_COUNT)  # by scope, model
        self._summary_reasons: LRUCache[str, str | None] = LRUCache(MAX_SUMMARY_REASONS)  # the latest, by conversation

    async def create_monitor(self, state: RequestState) -> CallMonitor:
        price = self._find_price(state.call, state.rules, state.history.options.model or state.call.deployment)
        return CallMonitor(state, await self._request_histories.load(state.history), self._sent_prefixes, price)

    def start_summary(self, state: RequestState) -> ProxyCall:
        """Record that a summary request for the conversation of `state` is being sent. This does not block."""
        proxy_call = _create_proxy_call(state, "summary", "pending")
        self._save_summary_call(proxy_call, state)
        return proxy_call

    def finish_summary(
        self,
        proxy_call: ProxyCall,
        state: RequestState,
        response: ParsedResponse | None,
        failure_reason: str | None = None,
        retry_time: float | None = None,
    ) -> float | None:
        """Record and log the outcome of `proxy_call`, and return its cost in dollars if that is known.

        `failure_reason` must not quote the conversation. `retry_time` is the Unix time at which the backoff ends.
        """
        proxy_call = msgspec.structs.replace(
            proxy_call, retry_time=retry_time, total_ms=(time.time() - proxy_call.time) * 1000
        )
        proxy_call = self._add_result(proxy_call, state, response, failure_reason)
        self._save_summary_call(proxy_call, state)
        self._report_proxy_call(proxy_call, state, response)
        return proxy_call.cost

    def skip_summary(self, state: RequestState, reason: str) -> None:
        """Record why the conversation of `state` gets no model summary. A repeated `reason` is recorded once."""
        if self._summary_reasons.get(state.history.conversation) != reason:
            proxy_call = _create_proxy_call(state, "summary", "skipped", reason)
            self._save_summary_call(proxy_call, state)
            log_proxy_call(proxy_call)

    def record_disabled_summaries(self, state: RequestState, settings: Settings) -> None:
        """After an accepted call, record it if `settings` deny a summary to a conversation that may need one."""
        if state.call.is_auxiliary or state.is_passthrough:
            return
        is_trimmed = state.checkpoint.plan is not None
        if settings.summary_source == "off" and is_trimmed:
            self.skip_summary(state, SETTING_OFF_REASON)
        lacks_consent = state.call.is_subscription and not settings.subscription_summaries
        if settings.summary_source == "auto" and lacks_consent and (is_trimmed or state.history.has_tools):
            self.skip_summary(state, NO_CONSENT_REASON)

    def record_refresh(
        self,
        state: RequestState,
        start_time: float,
        duration_seconds: float,
        response: ParsedResponse | None,
        failure_reason: str | None = None,
    ) -> float | None:
        """Record and log a cache refresh of the prompt of `state`, and return its cost in dollars if that is known.

        `start_time` is on the clock of `Call.time`. `failure_reason` must not quote the conversation.
        """
        proxy_call = _create_proxy_call(state, "cache-refresh", "pending")
        proxy_call = msgspec.structs.replace(proxy_call, time=start_time, total_ms=duration_seconds * 1000)
        proxy_call = self._add_result(proxy_call, state, response, failure_reason)
        if not failure_reason:
            self._request_histories.add_refresh(state.history, proxy_call)
        self._save_proxy_call(proxy_call, state)
        self._report_proxy_call(proxy_call, state, response)
        return proxy_call.cost

    def _report_proxy_call(self, proxy_call: ProxyCall, state: RequestState, response: ParsedResponse | None) -> None:
        log_proxy_call(proxy_call)
        if self.span_exporter:
            with CallTrace().error_boundary("signals"):
                self.span_exporter.export_span(describe_proxy_call(state.call, proxy_call, response))

    def _add_result(
        self, proxy_call: ProxyCall, state: RequestState, response: ParsedResponse | None, failure_reason: str | None
    ) -> ProxyCall:
        outcome = "failed" if failure_reason else "succeeded"
        proxy_call = msgspec.structs.replace(proxy_call, outcome=outcome, reason=failure_reason)
        if not (response and response.usage):
            return proxy_call
        price = self._find_price(state.call, state.rules, response.model, proxy_call.model)
        return _add_proxy_call_usage(proxy_call, response.usage, price)

    def _save_summary_call(self, proxy_call: ProxyCall, state: RequestState) -> None:
        self._summary_reasons[proxy_call.conversation] = proxy_call.reason
        if proxy_call.outcome != "skipped":
            self._request_histories.set_summary_time(proxy_call.conversation, time.time())
        self._save_proxy_call(proxy_call, state)

    def _save_proxy_call(self, proxy_call: ProxyCall, state: RequestState) -> None:
        source = WriteSource(proxy_call.scope, proxy_call.conversation, state.call.time)
        self._writer.enqueue(BatchedWrite(save_proxy_calls, [proxy_call]), kind="call records", source=source)

    def record_relayed_call(self, grant: Grant, upstream: Upstream, endpoint: str) -> None:
        """Store and log a model call that Trimtab forwards without parsing it."""
        log_relayed_call(self._save_relayed_call(grant, upstream, endpoint))

    def _save_relayed_call(self, grant: Grant, upstream: Upstream, endpoint: str) -> RelayedCall:
        record = RelayedCall(time.time(), grant.scope, grant.run, upstream.name, endpoint)
        source = WriteSource(record.scope, "", record.time)
        self._writer.enqueue(BatchedWrite(save_relayed_calls, [record]), kind="call records", source=source)
        return record

    def record_call(self, outcome: CallOutcome, monitor: CallMonitor | None) -> ModelProfile | None:
        """Store and log the record, with the provider's usage even if the analysis fails.

        Return the model's profile with what the cache analysis has observed, if there was one.
        """
        call, trace, state = outcome.call, outcome.trace, outcome.state
        record = _create_record(outcome)
        attempts = list(outcome.earlier_attempts)
        if outcome.prompt:
            attempts.append(Attempt(outcome.prompt, outcome.response or ParsedResponse(record.status)))
        record.add_outcome(call, trace, outcome.prompt, outcome.response)
        record.add_usage(trace, attempts)
        if monitor:
            monitor.state = state or monitor.state
            with trace.error_boundary("signals"):
                self._analyze_call(record, monitor, attempts, outcome)
        cost_parts: list[CostPart] = []
        with trace.error_boundary("signals"):
            if billed_attempts := [attempt for attempt in attempts if attempt.response.usage]:
                rules = monitor.state.rules if monitor else Rules()
                price = self._find_price(call, rules, billed_attempts[-1].response.model, record.model)
                usages = _list_usages(billed_attempts, monitor)
                self._add_costs(record, call, monitor, billed_attempts[0].prompt, usages, price)
                cost_parts = _divide_cost(record, monitor, usages, price) if monitor else []
        if monitor and monitor.accepted_fingerprint:
            record.prefix = msgspec.msgpack.encode(monitor.accepted_fingerprint)
        record.fault = ", ".join(dict.fromkeys(trace.failed_steps)) or None
        write = BatchedWrite(add_calls, [msgspec.structs.asdict(record) | {"cost_parts": cost_parts}])
        source = WriteSource(record.scope, record.conversation, call.time)
        self._writer.enqueue(write, kind="call records", source=source)
        log_call(record)
        if state and state.history.has_server_side_items:
            self._save_relayed_call(call.grant, call.upstream, SERVER_SIDE_HISTORY)
        if self.span_exporter:
            with trace.error_boundary("signals"):
                self.span_exporter.export_span(describe_call(call, record, state, outcome.prompt, outcome.response))
        return monitor.state.profile if monitor else None

    def _analyze_call(
        self, record: CallRecord, monitor: CallMonitor, attempts: list[Attempt], outcome: CallOutcome
    ) -> None:
        state, history = monitor.state, monitor.state.history
        format_name = history.api_format.name
        record.frame = b"".join(compute_message_id(item, format_name, history.scope) for item in history.static_prefix)
        record.cleared = history.cleared_mask.to_bytes(len(history.items) // 8 + 1) if history.cleared_mask else None
        if attempts:
            injections = [each for each in attempts[-1].prompt.injections if each.index < len(history.items)]
            if record.recall_calls:  # the tool round is recorded as it was when the response ended
                rounds = [each for each in state.checkpoint.injections if is_awaiting_echo(each, history.items)]
                injections += rounds[-1:]
            record.added = b"".join(injection.id for injection in injections)
        monitor.diagnose_cache(record, attempts)
        if history.items and monitor.is_main_request:
            samples = self._samples.setdefault((history.scope, state.model_key), deque(maxlen=MAX_CACHE_SAMPLES))
            monitor.assess_health(record, outcome.response, samples, bool(outcome.trace.failed_steps))
            self._request_histories.save(history, monitor.request_history)

    def _add_costs(
        self,
        record: CallRecord,
        call: Call,
        monitor: CallMonitor | None,
        first_prompt: Prompt,
        usages: list[Usage],
        price: Price | None,
    ) -> None:
        first_comparison = monitor.first_comparison if monitor else None
        untrimmed_usage = estimate_untrimmed_usage(first_prompt, usages, first_comparison)
        baseline_usages = [untrimmed_usage]
        if monitor and monitor.observed_call:
            baseline = estimate_baseline(monitor.observed_call, untrimmed_usage, price)
            baseline_usages = [baseline.usage]
            if monitor.accepted_fingerprint:  # any other request leaves a compaction to the next main request
                monitor.accepted_fingerprint.baseline, baseline_usages = baseline.state, baseline.usages
                self._record_refresh_saving(monitor.observed_call, monitor.request_history, usages[0], price)
        record.untrimmed_tokens = untrimmed_usage.prompt_tokens
        record.untrimmed_cached_tokens = untrimmed_usage.cached_tokens
        record.baseline_tokens = sum(usage.prompt_tokens for usage in baseline_usages)
        record.baseline_cached_tokens = sum(usage.cached_tokens for usage in baseline_usages)
        record.baseline_compactions = len(baseline_usages) - 1
        record.cost = compute_paid_cost(price, usages, call.time)
        record.untrimmed_cost = compute_alternative_cost(price, usages, [untrimmed_usage], call.time)
        record.baseline_cost = compute_alternative_cost(price, usages, baseline_usages, call.time)
        if record.cost is not None:
            record.is_cost_estimated = any(
                usage.cost_dollars is None and is_price_estimated(price, usage.service_tiers) for usage in usages
            )
        for usage in usages:
            for model, advisor_usage in usage.advisor_usages:
                is_in_stated_cost = usage.cost_dollars is not None
                self._add_advisor_usage(record, call, model, advisor_usage, is_in_stated_cost=is_in_stated_cost)

    def _record_refresh_saving(
        self, call: ObservedCall, request_history: RequestHistory, usage: Usage, price: Price | None
    ) -> None:
        """If `call` ends a pause that had cache refreshes, store their saving in the record of the last one."""
        refresh = request_history.last_refresh
        if refresh and call.previous and call.previous.refresh_time == refresh.time:
            request_history.last_refresh = None
            saving = compute_refresh_saving(call, usage, price)
            self._save_proxy_call(msgspec.structs.replace(refresh, saving=saving), call.state)

    def _add_advisor_usage(
        self, record: CallRecord, call: Call, model: str, usage: Usage, *, is_in_stated_cost: bool
    ) -> None:
        """An advisor is billed at its own model's rates, and is assumed to use the same tokens without the proxy."""
        record.untrimmed_tokens = (record.untrimmed_tokens or 0) + usage.prompt_tokens
        record.untrimmed_cached_tokens = (record.untrimmed_cached_tokens or 0) + usage.cached_tokens
        record.baseline_tokens = (record.baseline_tokens or 0) + usage.prompt_tokens
        record.baseline_cached_tokens = (record.baseline_cached_tokens or 0) + usage.cached_tokens
        if record.cost is None or is_in_stated_cost:
            return
        price = self._find_price(call, Rules(), model)
        cost = compute_cost(price, usage, call.time)
        record.is_cost_estimated = record.is_cost_estimated or cost is None or is_price_estimated(price)
        record.cost += cost or 0
        if record.untrimmed_cost is not None:
            record.untrimmed_cost += cost or 0
        if record.baseline_cost is not None:
            record.baseline_cost += cost or 0

    def _find_price(self, call: Call, rules: Rules, *model_names: str) -> Price | None:
        names = (name[:MAX_MODEL_NAME_LENGTH] for name in model_names)
        return rules.price or self._prices.find_price(call.upstream, *names)


def _list_usages(attempts: list[Attempt], monitor: CallMonitor | None) -> list[Usage]:
    usages = [attempt.response.usage for attempt in attempts if attempt.response.usage]
    if monitor and is_long_cache_write(monitor.state.history.options.cache_ttl_seconds):
        # OpenAI's usage does not distinguish these writes.
        return [usage._replace(long_cache_write_tokens=usage.cache_write_tokens) for usage in usages]
    return usages


def _divide_cost(record: CallRecord, monitor: CallMonitor, usages: list[Usage], price: Price | None) -> list[CostPart]:
    if record.kind == "aside":
        return [CostPart("auxiliary", "", record.cost)] if record.cost else []
    costs, content = split_call_costs(price, usages, record.time), monitor.describe_content()
    costs_by_part: Mapping[PartKey, float] = {}
    if costs:
        costs_by_part = attribute_cost(record, usages, costs, content) if content else {("output", ""): costs.output}
    call_counts = monitor.count_new_tool_calls() + Counter({RECALL_TOOL.name: record.recall_calls})
    return list_cost_parts(costs_by_part, call_counts)


def _create_record(outcome: CallOutcome) -> CallRecord:
    call, state = outcome.call, outcome.state
    record = CallRecord(call.grant.scope, call.upstream.name, call.time, model=outcome.model_name)
    record.retries, record.searched = outcome.retry_count, outcome.has_searched
    if state:
        record.link = state.history.prefix_hashes[-1] if state.history.items else None
        record.recall_calls, record.recall_misses = state.tool_rounds.call_count, state.tool_rounds.miss_count
    if call.is_auxiliary:
        record.kind = "aside"
    elif state and state.history.has_tools:
        record.kind = "agent"
    return record


def _create_proxy_call(
    state: RequestState, purpose: ProxyCallPurpose, outcome: ProxyCallOutcome, reason: str | None = None
) -> ProxyCall:
    call = state.call
    return ProxyCall(
        conversation=state.history.conversation,
        time=time.time(),
        purpose=purpose,
        scope=call.grant.scope,
        run=call.grant.run,
        session=call.session or call.grant.run,
        upstream=call.upstream.name,
        model=sanitize_label(state.history.options.model or call.deployment),
        outcome=outcome,
        reason=reason,
    )


def _add_proxy_call_usage(proxy_call: ProxyCall, usage: Usage, price: Price | None) -> ProxyCall:
    is_cost_stated = usage.cost_dollars is not None
    cost = usage.cost_dollars if is_cost_stated else compute_cost(price, usage, proxy_call.time)
    return msgspec.structs.replace(
        proxy_call,
        prompt_tokens=usage.prompt_tokens,
        cached_tokens=usage.cached_tokens,
        written_tokens=usage.cache_write_tokens,
        output_tokens=usage.output_tokens,
        cost=cost,
        is_cost_estimated=cost is not None and not is_cost_stated and is_price_estimated(price, usage.service_tiers),
    )
