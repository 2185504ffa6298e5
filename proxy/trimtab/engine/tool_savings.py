"""Whether deferring tools that fit the window clearly lowers the bill.

Each call saves the cache read of the deferred tools. Each load costs a request, which writes the whole prompt to the
cache again unless the provider can append tools.
"""

from trimtab.engine.appended_tools import get_tool_loader
from trimtab.engine.state import RequestState
from trimtab.recall.tool_catalog import ToolCatalog
from trimtab.tokens.sizes import Feature

MIN_SAVED_TOKENS = 5000  # a smaller saving does not justify the delay of a search

# Of a coding agent's conversation.
TYPICAL_CALL_COUNT = 50
TYPICAL_HISTORY_TOKENS = 25_000
ASSUMED_LOAD_COUNT = 2


def is_deferral_profitable(state: RequestState, catalog: ToolCatalog, deferred_names: list[str]) -> bool:
    """Return whether leaving out `deferred_names` pays for `ASSUMED_LOAD_COUNT` loads in a typical conversation.

    That takes an agent with tools for commands or files. An application without those needs one of its other tools in
    most conversations, and its conversations are short.
    """
    saved_tokens = catalog.count_tokens(deferred_names)
    if saved_tokens < MIN_SAVED_TOKENS or not catalog.basic_names or not _allows_optional_deferral(state):
        return False
    rates, appends_tools = state.get_call_costs().rates, get_tool_loader(state) is not None
    if not rates or (state.binds_thinking and not appends_tools):  # a load would remove all the bound thinking
        return False
    static_tokens: float = state.history.as_received.static_prefix_size[Feature.TOKENS] - saved_tokens
    load_cost = (static_tokens + TYPICAL_HISTORY_TOKENS) * (rates.read if appends_tools else rates.write)
    return saved_tokens * rates.read * TYPICAL_CALL_COUNT >= load_cost * ASSUMED_LOAD_COUNT


def _allows_optional_deferral(state: RequestState) -> bool:
    rules = state.rules
    is_opted_out = rules.mode == "manual" or rules.preset == "full"
    return state.can_inject and not (is_opted_out or state.history.options.is_stored)
