"""How the recall tool joins a conversation without invalidating the cache of its static prefix.

Tools come first in a prompt, so one that is added at the first trim invalidates everything. It is therefore either
deferred and added by a message, or offered from the first call.
"""

from trimtab.engine.state import RequestState
from trimtab.tokens.sizes import Feature

MIN_PROTECTED_TOKENS = 4096  # a cache miss on fewer does not justify changing a request that needs no trim


def is_tool_deferred(state: RequestState) -> bool:
    """Return whether a message adds the tool, which requires that the client uses that feature itself.

    Only then is it known that the model supports it. Also, the first deferred tool changes the provider's own preamble.
    """
    history = state.history
    has_client_deferral = history.as_received.options.has_deferred_tools and history.options.has_deferred_tools
    return state.call.allows_tool_addition and has_client_deferral and not state.rejects_tool_addition


def is_tool_offered_early(state: RequestState) -> bool:
    """Return whether the tool is offered before the first trim, so that the trim keeps the static prefix cached.

    The result is the same for every call of a conversation, so nothing is stored. That is why the size is not
    calibrated. Bound thinking would be invalid without the tool, and so without the proxy.
    """
    history, options = state.history, state.history.options
    if history.as_received.static_prefix_size[Feature.TOKENS] < MIN_PROTECTED_TOKENS or is_tool_deferred(state):
        return False
    if state.is_passthrough or state.rules.mode == "manual" or state.rules.caching == "off":
        return False
    if state.binds_thinking or options.is_stored or options.has_output_schema:
        return False
    # An auxiliary request that repeats a conversation needs the same tools to read its cache.
    is_single_request = (state.call.is_auxiliary or options.forces_tool) and not history.find_response_end()
    return state.can_offer_tool and not is_single_request
