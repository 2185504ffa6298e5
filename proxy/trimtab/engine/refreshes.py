"""Whether to refresh a prompt's cache entry during the pause after its call, and for how long.

A refresh is a cache read, and a miss is a cache write. At a tenth and 1.25 times the input price, one miss costs as
much as 11 refreshes. Costs here are in dollars per million, or in arbitrary units if the model has no known price.
"""

import math
from typing import NamedTuple

from trimtab.engine.breakpoints import uses_cache_control
from trimtab.engine.state import RequestState
from trimtab.formats.content import TTL_SECONDS
from trimtab.formats.items import ParsedResponse, Usage
from trimtab.prompts.cache_breakpoints import LONG_TTL, SHORT_TTL
from trimtab.prompts.prompt import Prompt
from trimtab.settings import Rules
from trimtab.tokens.prices import TokenRates, select_rates

CLAUDE_RATES = TokenRates(input=1, output=5, read=0.1, write=1.25, write_long=2)  # for a model with no known price
TTL_MARGIN_SHARE = 0.1  # a refresh starts this much of the TTL before the expiry
MAX_REFRESH_COST_SHARE = 1 / 3  # of a miss; about half of the pauses that reach one refresh end before the next
MAX_IDLE_SECONDS = 1200  # after this, a user too seldom returns in time to pay for further refreshes
MIN_REFRESHED_TOKENS = 1024
MIN_HIT_SHARE = 0.9


class RefreshPlan(NamedTuple):
    ttl_seconds: float
    prompt_tokens: int
    cached_tokens: int  # the part of the prompt that is in the cache
    rates: TokenRates  # `write` is the rate for this TTL
    is_idle: bool  # the agent waits for its user, and not for a tool

    @property
    def interval_seconds(self) -> float:
        return self.ttl_seconds * (1 - TTL_MARGIN_SHARE)

    @property
    def max_pause_seconds(self) -> float:
        return MAX_IDLE_SECONDS if self.is_idle else math.inf

    @property
    def miss_cost(self) -> float:
        """What an expired entry adds to the cost of the next call."""
        return self.cached_tokens * (self.rates.write - self.rates.read)

    def compute_refresh_cost(self, output_tokens: int) -> float:
        """Return the cost of a refresh that reads the cache and generates `output_tokens`."""
        input_cost = (self.prompt_tokens - self.cached_tokens) * self.rates.input + self.cached_tokens * self.rates.read
        return input_cost + output_tokens * self.rates.output

    def can_afford_refresh(self, spent_cost: float, max_output_tokens: int) -> bool:
        """Return whether the refreshes of this pause cost less than a miss, even if the next has its longest output."""
        return spent_cost + self.compute_refresh_cost(max_output_tokens) <= self.miss_cost

    def is_cache_hit(self, usage: Usage) -> bool:
        return usage.cached_tokens >= self.cached_tokens * MIN_HIT_SHARE


def is_refresh_enabled(rules: Rules) -> bool:
    return rules.caching in (None, "auto") and rules.mode != "shadow"


def plan_refreshes(state: RequestState, prompt: Prompt, response: ParsedResponse) -> RefreshPlan | None:
    """Return the plan for the pause after `response`, or None unless the agent is known to be still there."""
    call, usage = state.call, response.usage
    if not is_refresh_enabled(state.rules) or state.is_passthrough or call.is_subscription or call.is_auxiliary:
        return None
    if not usage or response.status >= 300 or response.has_failed or not response.is_complete:
        return None
    if not (response.awaits_tool_result or (call.grant.run and not call.is_subagent)):
        return None
    # A local server accepts breakpoints and ignores them. It reports no writes.
    ttl_name = _find_last_ttl(state, prompt)
    if not (usage.cache_write_tokens and ttl_name in (SHORT_TTL, LONG_TTL) and uses_cache_control(state)):
        return None
    price = state.cache_timing.price
    rates = (price and select_rates(price, usage.prompt_tokens, call.time, usage.service_tiers)) or CLAUDE_RATES
    plan = RefreshPlan(
        ttl_seconds=state.rules.cache_ttl or TTL_SECONDS[ttl_name],
        prompt_tokens=usage.prompt_tokens,
        cached_tokens=usage.cached_tokens + usage.cache_write_tokens,
        rates=rates._replace(write=rates.write_long) if ttl_name == LONG_TTL else rates,
        is_idle=not response.awaits_tool_result,
    )
    is_cheap = plan.compute_refresh_cost(0) < plan.miss_cost * MAX_REFRESH_COST_SHARE
    return plan if is_cheap and plan.cached_tokens >= MIN_REFRESHED_TOKENS else None


def _find_last_ttl(state: RequestState, prompt: Prompt) -> str:
    """Return the TTL of the last cache breakpoint that was sent, which is always the shortest, or an empty string."""
    options = state.history.options
    if prompt.adds_default_breakpoints:
        return SHORT_TTL
    ttl_names = next((item.breakpoints for item in reversed(prompt.items) if item.breakpoints), options.breakpoints)
    return options.automatic_breakpoint or (ttl_names[-1] if ttl_names else "")
