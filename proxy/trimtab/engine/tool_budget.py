"""The tokens that the client's tools may take in a prompt."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from trimtab.engine.state import RequestState
from trimtab.engine.tool_savings import MIN_SAVED_TOKENS
from trimtab.formats.jsonbytes import has_elements
from trimtab.prompts.limits import MIN_OUTPUT_TOKENS, compute_output_reserve
from trimtab.prompts.tool_selection import find_tool_selection
from trimtab.recall.tool_catalog import ToolCatalog, load_catalog
from trimtab.tokens.sizes import Feature, measure_schemas

# Shares of the tokens that the system prompt and the response leave in the window.
TRIGGER_SHARE = 0.45  # tools that take more are deferred
NECESSARY_SHARE = 0.9  # the trigger for a request that should change only to fit
RELEASE_SHARE = 0.3  # once all the tools take less, they are deferred only to lower the bill
INITIAL_SHARE = 0.25  # for tools that are only likely to be needed
LOADED_SHARE = 0.4  # past this, the tools that were called longest ago are deferred again
MAX_SHARE = 0.7  # for the tools that the model needs right now

MIN_DEFERRABLE_TOKENS = 1000  # the search tool would take too much of a smaller saving


class ToolBudget(NamedTuple):
    catalog: ToolCatalog
    window_tokens: float
    available_tokens: float  # what the rest of the static prefix and the response leave in the window

    def exceeds_share(self, share: float) -> bool:
        """Return whether all the tools together take more than `share`, and enough to be worth deferring."""
        return self.catalog.count_tokens(self.catalog.names) > max(self.available_tokens * share, MIN_DEFERRABLE_TOKENS)

    def extend_names(self, names: Sequence[str], candidates: Iterable[str], share: float) -> list[str]:
        """Return `names`, followed by each of `candidates` with which they take at most `share`."""
        extended = dict.fromkeys(names)
        remaining_tokens = self.available_tokens * share - self.catalog.count_tokens(extended)
        for name in self.catalog.select_known(candidates):
            if name not in extended and self.catalog.tokens_by_name[name] <= remaining_tokens:
                extended[name] = None
                remaining_tokens -= self.catalog.tokens_by_name[name]
        return list(extended)


def compute_tool_budget(state: RequestState) -> ToolBudget | None:
    """Return None if this request cannot have tools deferred, or clearly has no need to."""
    history = state.history.as_received
    if not state.can_defer_tools or not has_elements(tools := history.envelope.get_raw("tools")):
        return None
    schemas_size = measure_schemas(history.options.schemas)
    other_size = history.static_prefix_size - schemas_size
    # `state.window` would ignore a learned window that is too small for all the tools.
    window = state.find_window(round(state.calibration.count_tokens(other_size)) + 2 * MIN_OUTPUT_TOKENS)
    window_tokens = window.tokens if window else math.inf
    other_tokens = int(other_size[Feature.TOKENS])
    available_tokens = (
        window_tokens - other_tokens - compute_output_reserve(window_tokens, state.output_limit, other_tokens)
    )
    min_tokens = max(min(available_tokens * RELEASE_SHARE, MIN_SAVED_TOKENS), MIN_DEFERRABLE_TOKENS)
    is_small = schemas_size[Feature.TOKENS] < min_tokens
    if is_small and not (state.converts_client_deferral or find_tool_selection(state.checkpoint.injections)):
        return None
    catalog = load_catalog(tools, state.converts_client_deferral)
    fixed_tokens = max(schemas_size[Feature.TOKENS] - catalog.count_tokens(catalog.names), 0)
    return ToolBudget(catalog, window_tokens, available_tokens - fixed_tokens) if catalog.names else None
