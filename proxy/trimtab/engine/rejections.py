"""What to change after the provider rejects a request, so that a retry can succeed."""

import math
from dataclasses import replace
from typing import Literal

import msgspec

from trimtab.engine.appended_tools import get_tool_loader
from trimtab.engine.rendering import render_prompt
from trimtab.engine.responses import MIN_WINDOW_TOKENS, record_token_count
from trimtab.engine.state import RequestState
from trimtab.formats.items import RetryableError
from trimtab.prompts.injections import list_active_injections
from trimtab.prompts.plan import Plan, mark_stale_thinking
from trimtab.prompts.prompt import Prompt
from trimtab.prompts.tool_rounds import remove_stale_round_thinking, repair_echoed_reasoning
from trimtab.tokens.profile import ChangeLevel, Window

# For a rejection with an unknown cause. omit_breakpoints: assume that the server does not know `cache_control`.
# declare_tool: assume that it does not accept a tool addition. trim: assume an overflow. revert: assume that any of
# Trimtab's changes caused it.
type Recovery = Literal["omit_breakpoints", "declare_tool", "trim", "revert"]

MIN_BODY_LIMIT_BYTES = 64_000
RATE_LIMIT_MARGIN = 0.98
UNDERESTIMATE_FACTOR = 1.1


def analyze_rejection(state: RequestState, prompt: Prompt, error: RetryableError) -> RequestState | None:
    """Return a state whose prompt should avoid `error`, or None if no change could help."""
    overrides = state.overrides
    match error.kind:
        case "usage_option" if prompt.adds_usage_option:
            return replace(state, overrides=overrides._replace(omits_usage_option=True))
        case "breakpoints" if prompt.adds_breakpoints:
            return replace(state, overrides=overrides._replace(omits_breakpoints=True))
        case "bytes":
            return _lower_byte_limit(state, prompt)
        case "attachments":
            return _lower_attachment_limit(state, prompt, error)
        case "token_rate":
            return _apply_rate_limit(state, prompt, error)
        case "tokens":
            return _analyze_overflow(state, prompt, error)
        case "empty_response" if _may_overflow_silently(state, prompt):
            return _analyze_overflow(state, prompt, error)
        case "binding":
            return _remove_bound_thinking(state, prompt)
        case "reasoning":
            start = prompt.plan.compaction.end if prompt.plan and prompt.plan.compaction else 0
            injections = repair_echoed_reasoning(prompt.injections, state.history.items, start)
            return state.with_decision(state.checkpoint.plan, injections)
        case _:
            return None


def list_recoveries(state: RequestState, rejected_prompt: Prompt) -> list[Recovery]:
    """Return what to try, in order, after a rejection whose message says nothing that Trimtab recognizes."""
    history = state.history
    if history.options.repeats_request:  # no other prompt would match its token
        return []
    recoveries: list[Recovery] = ["omit_breakpoints"] if rejected_prompt.adds_default_breakpoints else []
    appends_tools = state.is_deferring_tools and get_tool_loader(state)
    if appends_tools or (rejected_prompt.tool and rejected_prompt.tool.is_deferred):
        recoveries.append("declare_tool")
    exceeds_accepted_size = rejected_prompt.size.tokens > max(state.profile.accepted_tokens, 2 * MIN_WINDOW_TOKENS)
    if exceeds_accepted_size and not state.listed_window and history.find_response_end() > 0:
        recoveries.append("trim")
    if rejected_prompt.body != history.as_received.envelope.body:
        recoveries.append("revert")
    return recoveries


def apply_recovery(state: RequestState, recovery: Recovery, rejected_prompt: Prompt) -> RequestState:
    if recovery == "omit_breakpoints":
        return replace(state, overrides=state.overrides._replace(omits_breakpoints=True))
    if recovery == "declare_tool":
        return replace(state, overrides=state.overrides._replace(omits_tool_addition=True))
    if recovery == "trim":
        state = _guess_window(state, rejected_prompt.size.tokens, rejected_prompt.output_limit or 0)
        return replace(state, overrides=state.overrides._replace(needs_confirmation=True))
    if rejected_prompt.plan:
        state = replace(state.with_decision(None, state.checkpoint.injections), has_new_plan=False)
    return replace(state, change_level=ChangeLevel.ONLY_TO_FIT)


def undo_recovery(state: RequestState, original_state: RequestState) -> RequestState:
    """Restore the decisions of `original_state`, after a recovery has failed."""
    return replace(
        state,
        checkpoint=original_state.checkpoint._replace(is_same_request=True),
        is_checkpoint_dirty=state.checkpoint.decision != original_state.checkpoint.decision,
        has_new_plan=original_state.has_new_plan,
        overrides=original_state.overrides,
        change_level=original_state.change_level,
    )


def confirm_revert(state: RequestState, original_state: RequestState, rejected_prompt: Prompt) -> RequestState:
    """Restrict the conversation's later calls. They first omit only injections, since trims keep the cost low."""
    had_injections = bool(
        rejected_prompt.internal_tool_names
        or rejected_prompt.adds_breakpoints
        or rejected_prompt.adds_usage_option
        or list_active_injections(rejected_prompt.injections, state.history.items)
    )
    is_first_rejection = original_state.change_level is ChangeLevel.ALL
    level = ChangeLevel.NO_INJECTIONS if had_injections and is_first_rejection else ChangeLevel.ONLY_TO_FIT
    return replace(state, profile=state.profile.with_change_level(state.history.conversation, level, state.call.time))


def _may_overflow_silently(state: RequestState, prompt: Prompt) -> bool:
    """LM Studio can answer an overflow with an empty response."""
    is_hosted = state.call.upstream.provider.name is not None
    return not state.window and not is_hosted and prompt.size.tokens >= 2 * MIN_WINDOW_TOKENS


def _lower_byte_limit(state: RequestState, prompt: Prompt) -> RequestState | None:
    trimmable_bytes = len(prompt.body) - state.static_bytes
    if trimmable_bytes <= 0:
        return None
    is_contradicted = len(prompt.body) <= max(state.profile.accepted_bytes, MIN_BODY_LIMIT_BYTES)
    overrides = state.overrides._replace(
        max_bytes=state.static_bytes + trimmable_bytes * 2 // 3,
        is_contradicted=state.overrides.is_contradicted or is_contradicted,
    )
    return replace(state, overrides=overrides)


def _lower_attachment_limit(state: RequestState, prompt: Prompt, error: RetryableError) -> RequestState | None:
    """If the limit is on pages, or on one kind of attachment, retries find the count that passes."""
    attachment_count = prompt.size.attachment_count
    if attachment_count < 2:
        return None
    if error.max_attachments is not None and error.max_attachments < attachment_count:
        overrides = state.overrides._replace(max_attachments=error.max_attachments)
    else:
        overrides = state.overrides._replace(max_attachments=attachment_count * 2 // 3, is_contradicted=True)
    return replace(state, overrides=overrides)


def _apply_rate_limit(state: RequestState, prompt: Prompt, error: RetryableError) -> RequestState | None:
    """Convert the limit to Trimtab's own count, since a rate limiter counts roughly and includes the output limit."""
    assert error.window and error.prompt_tokens
    requested_tokens = prompt.size.tokens + (prompt.output_limit or 0)
    limit = int(error.window * min(requested_tokens / error.prompt_tokens * RATE_LIMIT_MARGIN, 1))
    if limit <= state.min_window_tokens:
        return None
    return replace(state, request_token_limit=limit, overrides=state.overrides._replace(is_size_rejected=True))


def _remove_bound_thinking(state: RequestState, prompt: Prompt) -> RequestState:
    """The error does not say which thinking blocks are stale, so all are removed."""
    state = replace(state, profile=msgspec.structs.replace(state.profile, binds_thinking=True))
    if state.is_passthrough:
        return state
    plan = msgspec.structs.replace(prompt.plan or Plan(), first_changed_index=0)
    plan = mark_stale_thinking(plan, prompt.plan, state.history.items, binds_thinking=True)
    injections = remove_stale_round_thinking(prompt.injections, plan, state.history.api_format, binds_thinking=True)
    return state.with_decision(plan, injections)


def _analyze_overflow(state: RequestState, prompt: Prompt, error: RetryableError) -> RequestState:
    profile, overrides = state.profile, state.overrides._replace(is_size_rejected=True)
    if error.window:
        profile = profile.with_window(Window(error.window, "reply"), state.call.time)
        if overrides.window and overrides.window.tokens > error.window:
            overrides = overrides._replace(window=None)
    state = replace(state, profile=profile, overrides=overrides)
    if state.history.has_server_side_items:
        return state

    tokens, output_limit = prompt.size.tokens, prompt.output_limit or 0
    if error.prompt_tokens and error.prompt_tokens > tokens / 2:  # some servers state only a part of the prompt
        tokens = error.prompt_tokens
        state = record_token_count(state, prompt, tokens, is_exact=True)
    elif error.window and tokens + output_limit <= error.window:  # the estimate was too low by at least this much
        min_tokens = round((error.window - output_limit) * UNDERESTIMATE_FACTOR)
        state = record_token_count(state, prompt, min_tokens, is_exact=False)
    if output_limit and tokens <= (error.window or math.inf):
        state = replace(state, profile=msgspec.structs.replace(state.profile, counts_output_limit=True))
    if state.is_passthrough:
        return state

    limits = state.compute_limits()
    next_prompt = render_prompt(state, prompt.plan, prompt.injections, limits, prompt.action)
    would_repeat = limits.fits(next_prompt.size) and (next_prompt.output_limit or 0) >= output_limit
    return _guess_window(state, tokens, output_limit) if would_repeat else state


def _guess_window(state: RequestState, rejected_tokens: int, output_limit: int) -> RequestState:
    """With no stated limit, guess just above the accepted size, or else halfway down to the static prefix."""
    accepted_tokens, overrides = state.profile.accepted_tokens, state.overrides
    is_first_guess = overrides.window is None
    guess = (state.static_tokens + rejected_tokens + output_limit) // 2
    if is_first_guess and accepted_tokens < rejected_tokens:
        guess = max(guess, accepted_tokens + min(output_limit, accepted_tokens // 3))
    if is_first_guess and rejected_tokens + output_limit <= max(accepted_tokens, 2 * MIN_WINDOW_TOKENS):
        overrides = overrides._replace(is_contradicted=True)
    window = Window(max(guess, state.min_window_tokens + 1), "guess")
    return replace(state, overrides=overrides._replace(window=window))
