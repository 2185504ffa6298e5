"""Defers the client's tools where their definitions would fill the window, or clearly raise the bill.

The checkpoint records which tools are loaded. `state.history` is then a copy of the request that declares only those
and the search tool, so the limits, the trims and the summaries all see the static prefix that goes upstream.

Tools come first in a prompt, so each change invalidates the whole cache. The selection therefore changes only when the
conversation needs a deferred tool, the client changes its tools, or the window shrinks. Where the provider can append
tools (see `appended_tools`), a search does not change it either.
"""

from collections.abc import Sequence
from dataclasses import replace

from trimtab.engine.appended_tools import get_tool_loader, list_appended_names, remove_appended_tools
from trimtab.engine.state import RequestState
from trimtab.engine.tool_budget import (
    INITIAL_SHARE,
    LOADED_SHARE,
    MAX_SHARE,
    NECESSARY_SHARE,
    RELEASE_SHARE,
    TRIGGER_SHARE,
    ToolBudget,
    compute_tool_budget,
)
from trimtab.engine.tool_savings import is_deferral_profitable
from trimtab.formats import client_tools
from trimtab.formats.items import Item, cache_per_item
from trimtab.formats.jsonbytes import has_elements, join_array
from trimtab.history.reader import History
from trimtab.prompts.analysis import get_user_text
from trimtab.prompts.tool_selection import ToolSelection, find_tool_selection
from trimtab.recall.tool_catalog import ToolCatalog, create_search_tool

LISTING_SHARE = 0.06  # of the window, for the names of the deferred tools
MAX_LISTING_TOKENS = 8000
MAX_MENTIONED_COUNT = 8  # a text that names more tools is a list of them, and no request for any
MAX_RELEVANT_COUNT = 2
MAX_SCANNED_LENGTH = 20_000  # characters of a message


def select_tools(state: RequestState) -> RequestState:
    """Start, update or end the deferral, and apply it to `state.history`. A second call changes nothing."""
    budget = compute_tool_budget(state)
    if budget and not state.history.options.repeats_request:
        selection = find_tool_selection(state.checkpoint.injections)
        catalog = budget.catalog
        if not (_must_defer(state, budget, selection) or is_deferral_profitable(state, catalog, catalog.server_names)):
            state = _replace_selection(state, None)
        elif not selection or selection.catalog_hash != catalog.names_hash:
            state = _replace_selection(state, _create_selection(state, budget))
        else:
            state = _replace_selection(state, _update_selection(state, budget, selection))
    return _apply_selection(state, budget)


def apply_tool_selection(state: RequestState) -> RequestState:
    """Return `state` with a history that declares the tools which its checkpoint has selected."""
    return _apply_selection(state, compute_tool_budget(state))


def load_tools(state: RequestState, names: list[str]) -> RequestState:
    """Add `names`, which the model has searched for, to the selection. `select_tools` applies that to the history."""
    budget, loaded_names = compute_tool_budget(state), list_loaded_names(state)
    if not (budget and state.is_deferring_tools) or set(names).issubset(loaded_names):
        return state
    if get_tool_loader(state):  # the search results have appended them
        return state
    return _replace_selection(state, _load_names(state, budget, loaded_names, names))


def list_loaded_names(state: RequestState) -> list[str]:
    """Return the deferrable tools that the model can call: the selected ones, and the appended ones."""
    selection = find_tool_selection(state.checkpoint.injections)
    return [*selection.loaded_names, *list_appended_names(state)] if selection else []


def _must_defer(state: RequestState, budget: ToolBudget, selection: ToolSelection | None) -> bool:
    history = state.history
    if budget.catalog.client_deferred_names:
        return True
    # A server that stores its responses would store an internal call too, unanswered, for a client that relies on it.
    may_store_call = history.options.is_stored and not history.find_response_end()
    if not state.can_inject:
        share = NECESSARY_SHARE
    elif selection:
        share = RELEASE_SHARE
    else:
        share = NECESSARY_SHARE if may_store_call or state.rules.mode == "manual" else TRIGGER_SHARE
    return budget.exceeds_share(share)


def _create_selection(state: RequestState, budget: ToolBudget) -> ToolSelection:
    """Select the tools that the whole history shows a need for, and then those that it is likely to need."""
    catalog, history = budget.catalog, state.history
    user_texts = list(filter(None, map(_get_scanned_text, reversed(history.items))))
    system_texts = [item.message_text for item in history.static_prefix]
    mentioned_names = [name for text in user_texts for name in _find_mentions(catalog, text)]
    kept_names = [*_list_used_names(history.items), *mentioned_names, *list_loaded_names(state)]
    names = _load_names(state, budget, kept_names, _list_unread_names(history)).loaded_names

    undeferred_names = [name for name in catalog.names if name not in catalog.client_deferred_names]
    if (
        catalog.client_deferred_names
        and catalog.count_tokens(undeferred_names) <= budget.available_tokens * LOADED_SHARE
    ):
        return _encode_selection(catalog, budget.extend_names(names, undeferred_names, LOADED_SHARE))
    likely_names = [
        *catalog.basic_names,
        *(name for text in system_texts for name in _find_mentions(catalog, text)),
        *catalog.find_relevant_names(user_texts[0] if user_texts else "")[:MAX_RELEVANT_COUNT],
    ]
    if catalog.count_tokens(catalog.core_names) <= budget.available_tokens * INITIAL_SHARE:
        likely_names += catalog.core_names
    return _encode_selection(catalog, budget.extend_names(names, likely_names, INITIAL_SHARE))


def _update_selection(state: RequestState, budget: ToolBudget, selection: ToolSelection) -> ToolSelection:
    """Load what the messages since the previous request need. Only a change reads the rest of the history."""
    catalog, history, loaded_names = budget.catalog, state.history, selection.loaded_names
    new_items = history.items[history.previous_request_length :]
    required_names = catalog.select_known(list_required_names(state, new_items))
    needed_names = []
    if not get_tool_loader(state):  # with one, a search by the model costs less than this cache miss
        needed_names = list_appended_names(state)  # for another model, or before the provider rejected them
        if not (state.tool_rounds.round_count or state.checkpoint.is_same_request):  # a search may have displaced these
            needed_names += _list_needed_names(history, budget, new_items, required_names)
    is_too_large = catalog.count_tokens(loaded_names) > budget.available_tokens * MAX_SHARE
    if not is_too_large and {*required_names, *needed_names}.issubset(loaded_names):
        return selection
    return _load_names(state, budget, list_loaded_names(state), needed_names)


def _list_needed_names(
    history: History, budget: ToolBudget, new_items: list[Item], required_names: list[str]
) -> list[str]:
    """Return `required_names`, and then as many as fit of the tools that `new_items` call or mention."""
    names = budget.extend_names(required_names, _list_unread_names(history), MAX_SHARE)
    mentioned_names = [name for item in new_items for name in _find_mentions(budget.catalog, _get_scanned_text(item))]
    # A name that is an ordinary word, such as `Read`, does not justify a cache miss.
    return budget.extend_names(names, (name for name in mentioned_names if not name.isalpha()), LOADED_SHARE)


def _load_names(
    state: RequestState, budget: ToolBudget, kept_names: Sequence[str], needed_names: list[str]
) -> ToolSelection:
    """Select what the provider requires, then `needed_names`, and then the most recently used of `kept_names`."""
    items = state.history.items
    names = budget.catalog.select_known(list_required_names(state, items))
    names = budget.extend_names(names, needed_names, MAX_SHARE)
    recent_names = [name for name in _list_used_names(items) if name in kept_names]
    candidates = [*state.tool_rounds.loaded_tool_names, *recent_names, *kept_names]
    names = budget.extend_names(names, candidates, LOADED_SHARE)
    return _encode_selection(budget.catalog, [*names, *_list_preloaded_names(state, budget, names)])


def _list_preloaded_names(state: RequestState, budget: ToolBudget, loaded_names: list[str]) -> list[str]:
    """Return the tools that cost less to load along with `loaded_names` than the cache miss of a later load would."""
    catalog = budget.catalog
    if budget.exceeds_share(RELEASE_SHARE) or catalog.client_deferred_names or get_tool_loader(state):
        return []
    related_names = catalog.list_related_names(loaded_names)
    other_names = [name for name in catalog.server_names if name not in related_names]
    return related_names if is_deferral_profitable(state, catalog, other_names) else catalog.server_names


def _encode_selection(catalog: ToolCatalog, names: list[str]) -> ToolSelection:
    return ToolSelection(0, "", tuple(name for name in catalog.names if name in names), catalog.names_hash)


def list_required_names(state: RequestState, items: list[Item]) -> list[str]:
    """Return the tools without which the provider would reject the request's tool choice or one of `items`."""
    names = sorted(client_tools.list_chosen_names(state.history.envelope))
    if not state.converts_client_deferral:
        names += [name for item in items for name in client_tools.list_referenced_names(item)]
    return names


def _list_used_names(items: list[Item]) -> list[str]:
    """Return the tools that `items` call, or load with the client's own search, the latest first."""
    names: list[str] = []
    for item in reversed(items):
        names += [name for _, name in item.links.loaded_tools] + [call.name for call in item.calls]
    return list(dict.fromkeys(names))


def _list_unread_names(history: History) -> list[str]:
    """Return the tools of the results that the model has not read yet."""
    return _list_used_names(history.items[history.previous_request_length :])


def _find_mentions(catalog: ToolCatalog, text: str) -> list[str]:
    names = catalog.find_names(text)
    return names if len(names) <= MAX_MENTIONED_COUNT else []


@cache_per_item
def _get_scanned_text(item: Item) -> str:
    return get_user_text(item)[:MAX_SCANNED_LENGTH] if item.is_from_user else ""


def _replace_selection(state: RequestState, selection: ToolSelection | None) -> RequestState:
    injections = state.checkpoint.injections
    previous = find_tool_selection(injections)
    if selection == previous:
        return state
    others = tuple(injection for injection in injections if injection is not previous)
    checkpoint = state.checkpoint._replace(injections=(selection, *others) if selection else others)
    state = replace(state, checkpoint=checkpoint, is_checkpoint_dirty=True)
    return remove_appended_tools(state).without_bound_thinking()


def _apply_selection(state: RequestState, budget: ToolBudget | None) -> RequestState:
    original, selection = state.history.as_received, find_tool_selection(state.checkpoint.injections)
    if not (budget and selection and get_tool_loader(state)):
        state = remove_appended_tools(state)
    if not (budget and selection):
        return state if state.history is original else replace(state, history=original)
    tools = _build_tools(state, budget, selection)
    if tools == state.history.tools and state.is_deferring_tools:
        return state
    envelope = client_tools.replace_tools(original.envelope, tools)
    parsed = original.api_format.parse_options(envelope)
    options = replace(
        original.options,
        schemas=parsed.schemas,
        breakpoints=parsed.breakpoints,
        has_deferred_tools=parsed.has_deferred_tools,
    )
    return replace(state, history=replace(original, envelope=envelope, options=options, original=original))


def _build_tools(state: RequestState, budget: ToolBudget, selection: ToolSelection) -> bytes:
    """Return the array of the selected tools, followed by the search tool."""
    api_format, original_tools = state.history.api_format, state.history.as_received.tools
    deferred_names = tuple(name for name in budget.catalog.names if name not in selection.loaded_names)
    tools = client_tools.remove_tools(original_tools, frozenset(deferred_names), state.converts_client_deferral)
    search_tool = create_search_tool(deferred_names, int(min(budget.window_tokens * LISTING_SHARE, MAX_LISTING_TOKENS)))
    if not has_elements(tools):
        tools = join_array([api_format.encode_tool(search_tool)])
    elif not state.tool_rounds.is_tool_withdrawn:
        tools = api_format.append_tool(tools, search_tool)
    tools = client_tools.restore_breakpoint(tools, original_tools)
    if loader := get_tool_loader(state):
        definitions = client_tools.select_definitions(original_tools, frozenset(deferred_names))
        return loader.declare_deferred_tools(tools, definitions)
    return tools
