"""`RequestState`: every input to the decisions about one call, and the decisions made so far.

The runtime loads it, and each engine function returns a new one.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import msgspec

from trimtab.formats.items import Item
from trimtab.handles import SEARCH_TOOL_NAME
from trimtab.history.reader import History
from trimtab.memory.index import MemoryIndex
from trimtab.prompts.budget import CallCosts, compute_budget
from trimtab.prompts.cache_breakpoints import RepeatedPrefix
from trimtab.prompts.checkpoint import Checkpoint
from trimtab.prompts.continuations import Predecessor
from trimtab.prompts.injections import Injections, find_first_change
from trimtab.prompts.limits import (
    MIN_OUTPUT_TOKENS,
    PromptLimits,
    TrimTiming,
    compute_deferring_reserve,
    compute_output_reserve,
    compute_summary_reserve,
)
from trimtab.prompts.plan import Plan, get_plan_id, mark_stale_thinking
from trimtab.prompts.prompt import Call
from trimtab.prompts.summaries import ModelSummary
from trimtab.prompts.tool_rounds import remove_stale_round_thinking
from trimtab.recall.quoting import OmittedDuplicate
from trimtab.recall.tool import RECALL_TOOL
from trimtab.settings import Pruning, Rules
from trimtab.tokens.calibration import Calibration, Estimate, UsageBaseline
from trimtab.tokens.profile import ChangeLevel, ModelProfile, Window
from trimtab.tokens.sizes import Feature, SizeVector, measure_items, measure_text
from trimtab.types import AccessScope, PendingCommand

COMMON_TOOL_LIMIT = 128  # a client that declares exactly this many tools is probably at its provider's limit
STATIC_BYTES_MARGIN = 256


class RetryOverrides(NamedTuple):
    """Unconfirmed limits that only this call acts on. They enter the model profile once a retry succeeds."""

    window: Window | None = None
    max_bytes: int | None = None
    max_attachments: int | None = None
    omits_breakpoints: bool = False
    omits_usage_option: bool = False
    omits_tool_addition: bool = False
    is_contradicted: bool = False  # a larger request has been accepted, so the cause may be specific to this one
    needs_confirmation: bool = False  # the rejection that led to `window` did not mention the size
    is_size_rejected: bool = False  # the provider has rejected a prompt of this call as too large


class MemorySnapshot(NamedTuple):
    memory_index: MemoryIndex  # of those that the end user may read
    forgotten_ids: frozenset[str]
    is_outside_conversation: bool  # it is auxiliary, or has no tools in a session that has them


class SummaryUsage(NamedTuple):
    """How a summary request was billed, relative to what was expected."""

    has_missed_cache: bool = False
    output_ratio: float = 1  # of the output tokens, reasoning included, to the requested length


class SummaryStatus(NamedTuple):
    """Whether this call may ask its model for a summary, and the summaries that its conversation has."""

    timing: Literal["off", "background", "blocking"] = "off"  # blocking: the server serves one request at a time
    # Of the conversation's latest request. overdue: pending for too long. skipped: it could not be sent.
    progress: Literal["idle", "pending", "overdue", "skipped"] = "idle"
    stored: tuple[ModelSummary, ...] = ()  # on this branch, including those that later ones have replaced
    last_usage: SummaryUsage = SummaryUsage()

    @property
    def can_request(self) -> bool:
        return self.timing != "off" and self.progress in ("idle", "skipped")


class ToolRoundProgress(NamedTuple):
    """The internal tool rounds of this call so far."""

    round_count: int = 0
    call_count: int = 0  # to the recall tool
    miss_count: int = 0  # calls that found nothing
    output_items: tuple[Item, ...] = ()  # everything that the model has produced
    is_tool_withdrawn: bool = False  # the model has used up its rounds
    loaded_tool_names: tuple[str, ...] = ()  # by its searches, the latest first


@dataclass(frozen=True, kw_only=True)
class RequestState:
    # The request, and its settings.
    call: Call
    history: History
    received_history: History | None = None  # the whole history, if a fork or a rewind omits part of it
    rules: Rules
    pruning: Pruning = field(default_factory=Pruning)
    defers_to_agent: bool = False  # the agent's own compaction should come before any trim

    # What is known about the model.
    model_key: str  # the owner, the upstream and the model
    profile: ModelProfile = field(default_factory=ModelProfile)
    calibration: Calibration = field(default_factory=Calibration)
    known_window: Window | None = None  # from the settings, the server or the catalogue
    output_limit: int | None = None
    request_token_limit: int | None = None  # the credential's tokens per minute, which one request cannot exceed
    change_level: ChangeLevel = ChangeLevel.ALL
    converts_client_deferral: bool = False  # the request defers tools, and the server does not know that feature

    # What is known about the conversation.
    checkpoint: Checkpoint = field(default_factory=Checkpoint)
    commands: tuple[PendingCommand, ...] = ()
    memory: MemorySnapshot | None = None
    predecessor: Predecessor | None = None  # the history that the agent has replaced with its own summary
    summaries: SummaryStatus = field(default_factory=SummaryStatus)
    cache_timing: TrimTiming = field(default_factory=TrimTiming)
    repeated_prefix: RepeatedPrefix = "none"
    cache_salt: str | None = None  # a random value, if the provider's cache has to be bypassed from now on

    # The progress of this call.
    forced_trim: Literal["compact", "rewrite_summary"] | None = None  # a trim is due at any size
    is_checkpoint_dirty: bool = False  # it has a plan or an injection that is not committed yet
    has_new_plan: bool = False
    is_compaction_postponed: bool = False  # until its summary has been written
    trim_shift: Literal["brought forward", "put off"] | None = None  # by `cache_timing`, or for a summary
    overrides: RetryOverrides = field(default_factory=RetryOverrides)
    tool_rounds: ToolRoundProgress = field(default_factory=ToolRoundProgress)
    sent_texts: Mapping[str, str] = field(default_factory=dict)  # by command id, as injected
    recall_duplicates: tuple[OmittedDuplicate, ...] = ()  # passages that recall omitted as duplicates

    @property
    def histories(self) -> list[History]:
        return [self.history, self.received_history] if self.received_history else [self.history]

    @property
    def is_passthrough(self) -> bool:
        """Whether the messages must go upstream unmodified."""
        return self.rules.mode == "shadow" or self.history.has_server_side_items

    @property
    def binds_thinking(self) -> bool:
        """Whether editing a message invalidates the signed thinking after it."""
        return self.history.options.binds_thinking or self.profile.binds_thinking

    @property
    def uses_pruning_limits(self) -> bool:
        return self.rules.strategy == "verbatim" or self.pruning.scorer != "local"

    @property
    def can_inject(self) -> bool:
        return self.change_level is ChangeLevel.ALL

    @property
    def can_offer_tool(self) -> bool:
        history = self.history
        if not (self.can_inject and history.tools and history.options.allows_tool_rounds) or self.rules.recall == "off":
            return False
        return b'"%b"' % RECALL_TOOL.name.encode() not in history.tools and history.tool_count != COMMON_TOOL_LIMIT

    @property
    def can_defer_tools(self) -> bool:
        history = self.history.as_received
        if self.is_passthrough or self.rules.tool_deferral == "off" or not history.options.allows_tool_rounds:
            return False
        return b'"%b"' % SEARCH_TOOL_NAME.encode() not in history.tools

    @property
    def rejects_tool_addition(self) -> bool:
        """Whether the provider has rejected a request that adds a tool within the history."""
        return self.overrides.omits_tool_addition or self.profile.rejects_tool_addition

    @property
    def is_deferring_tools(self) -> bool:
        return self.history.original is not None

    @property
    def access_scope(self) -> AccessScope:
        """What a call with a project key may read of the project's other conversations."""
        upstream = self.history.upstream if self.rules.sharing in (None, "upstream") else None
        return AccessScope(self.history.scope, upstream, end_user=self.history.end_user or "")

    @property
    def static_tokens(self) -> int:
        """The tokens of the system prompt and the tools, which no trim removes."""
        return round(self.calibration.count_tokens(self.history.static_prefix_size))

    @property
    def static_bytes(self) -> int:
        """The bytes of the body that no trim removes."""
        history = self.history
        trimmable_bytes = history.size[Feature.BYTES] - history.static_prefix_size[Feature.BYTES]
        return len(history.envelope.body) - int(trimmable_bytes) + STATIC_BYTES_MARGIN

    @property
    def min_window_tokens(self) -> int:
        """The size of a window that is too small for any useful prompt."""
        return self.static_tokens + 2 * MIN_OUTPUT_TOKENS

    @property
    def unread_size(self) -> SizeVector:
        """The size of the messages after the model's last response."""
        return measure_items(self.history.items[self.history.find_response_end() :])

    @property
    def listed_window(self) -> Window | None:
        """`known_window`, unless that is only the window of a related model."""
        return self.known_window if self.known_window and self.known_window.source != "estimate" else None

    @property
    def window(self) -> Window | None:
        return self.find_window(self.min_window_tokens)

    def find_window(self, min_tokens: int) -> Window | None:
        """Return the tightest limit. One that may be wrong or stale is ignored unless it exceeds `min_tokens`."""
        window = self.overrides.window or self.profile.get_window(self.known_window, self.call.time)
        if window and window.tokens <= min_tokens and not self._is_current(window):
            window = self.listed_window if window.source == "reply" else None
        request_limit = self.request_token_limit
        if request_limit and min_tokens < request_limit < (window.tokens if window else math.inf):
            return Window(request_limit, "reply")
        return window

    @property
    def may_exceed_server_window(self) -> bool:
        """Whether the window that the server listed would reject this request, or truncate its unread messages."""
        if self.is_passthrough or not (self.known_window and self.known_window.source == "server"):
            return False
        limits = self.compute_limits(self.compute_response_reserve())
        unread_tokens = self.calibration.count_tokens(self.unread_size)
        return limits.static_tokens + unread_tokens + limits.output_reserve > limits.window

    def _is_current(self, window: Window) -> bool:
        return window.source in ("setting", "server") or (window.is_certain and self.overrides.is_size_rejected)

    def compute_response_reserve(self) -> int:
        """Return the tokens to reserve for the response to the client's request."""
        window = self.window
        window_tokens = window.tokens if window else math.inf
        reserve = compute_output_reserve(window_tokens, self.output_limit, self.static_tokens)
        return min(reserve, compute_deferring_reserve(window_tokens)) if self.defers_to_agent else reserve

    def compute_limits(self, output_reserve: int | None = None) -> PromptLimits:
        """Return the limits on the prompt. `output_reserve` defaults to what a response or a summary request needs."""
        window = self.window
        window_tokens = window.tokens if window else math.inf
        static_tokens = self.static_tokens
        if output_reserve is None:
            output_reserve = self.compute_response_reserve()
            if self.summaries.timing != "off":
                output_reserve = max(output_reserve, compute_summary_reserve(window_tokens, static_tokens))
        rules = self.rules
        if self.change_level is ChangeLevel.ONLY_TO_FIT:
            rules = rules.merge(Rules(mode="manual"))
        budget = compute_budget(rules, window_tokens - output_reserve, static_tokens, self.get_call_costs())
        provider = self.call.upstream.provider
        max_bytes = self.profile.get_max_bytes(provider.max_body_bytes, self.call.time)
        max_attachments = self.profile.get_max_attachments(provider.get_attachment_limit(window_tokens), self.call.time)
        return PromptLimits(
            window=window_tokens,
            output_reserve=output_reserve,
            budget=budget,
            trigger=self.cache_timing.compute_trigger(rules, budget, static_tokens),
            static_tokens=static_tokens,
            max_bytes=self.overrides.max_bytes or max_bytes or math.inf,
            max_attachments=self.overrides.max_attachments or max_attachments or math.inf,
        )

    def get_call_costs(self) -> CallCosts:
        timing = self.cache_timing
        is_free = self.call.upstream.is_local_server and not timing.price
        rates = None if is_free else timing.select_rates(self.static_tokens)
        initial_tokens = self.calibration.count_tokens(self.history.initial_size)
        return CallCosts(timing.price, rates, initial_tokens, timing.tokens_per_call)

    def get_usage_baseline(self, plan: Plan | None) -> tuple[UsageBaseline | None, bool]:
        """Return the last prompt that this model counted, and whether a prompt under `plan` begins with it."""
        count = self.checkpoint.reported_usage
        if not count or count.model != self.model_key:
            return None, False
        return count.baseline, count.plan_id == get_plan_id(plan)

    def estimate_prompt(self, size: SizeVector, plan: Plan | None) -> Estimate:
        return self.calibration.estimate_prompt(size, *self.get_usage_baseline(plan))

    def count_text_tokens(self, text: str) -> float:
        return self.calibration.count_tokens(measure_text(text))

    def with_known_window(self, window: Window | None) -> RequestState:
        return replace(self, known_window=window, profile=self.profile.expire_limits(window, self.call.time))

    def with_decision(self, plan: Plan | None, injections: Injections) -> RequestState:
        """Return the state whose checkpoint holds `plan` and `injections`, to be committed."""
        return replace(
            self,
            checkpoint=self.checkpoint._replace(plan=plan, injections=injections, is_from_sibling=False),
            is_checkpoint_dirty=True,
            has_new_plan=self.has_new_plan or plan is not self.checkpoint.plan,
        )

    def without_bound_thinking(self) -> RequestState:
        """Remove all the thinking that a change to the static prefix invalidates."""
        if not self.binds_thinking:
            return self
        history, plan, injections = self.history, self.checkpoint.plan, self.checkpoint.injections
        new_plan = msgspec.structs.replace(plan or Plan(), first_changed_index=0)
        new_plan = mark_stale_thinking(new_plan, plan, history.items, binds_thinking=True)
        injections = remove_stale_round_thinking(injections, new_plan, history.api_format, binds_thinking=True)
        plan = new_plan if new_plan.stale_thinking else plan
        return replace(self, checkpoint=self.checkpoint._replace(plan=plan, injections=injections))

    def with_injections(self, injections: Injections) -> RequestState:
        """Change the injections outside a trim, and remove the thinking that was bound to the previous prompt."""
        history, plan = self.history, self.checkpoint.plan
        first_change = find_first_change(self.checkpoint.injections, injections, history.items)
        if first_change > len(history.items):
            return replace(self, checkpoint=self.checkpoint._replace(injections=injections))
        if self.binds_thinking and first_change < history.find_response_end():
            new_plan = msgspec.structs.replace(plan or Plan(), first_changed_index=first_change)
            plan = mark_stale_thinking(new_plan, plan, history.items, binds_thinking=True)
            injections = remove_stale_round_thinking(injections, plan, history.api_format, binds_thinking=True)
        return replace(
            self, checkpoint=self.checkpoint._replace(plan=plan, injections=injections), is_checkpoint_dirty=True
        )
