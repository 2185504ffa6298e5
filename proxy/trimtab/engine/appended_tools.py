"""Loads deferred tools with the provider's own feature, which appends them to the history and keeps the cache valid.

An appended tool is part of the internal tool round that searched for it, and not of the tool selection. A trim that
removes the round therefore defers the tool again.
"""

from collections.abc import Mapping
from dataclasses import replace

import msgspec

from trimtab.engine.state import RequestState
from trimtab.formats.client_tools import select_definitions
from trimtab.formats.items import Item
from trimtab.formats.tool_loaders import ToolLoader
from trimtab.prompts.injections import (
    Injection,
    InternalToolRound,
    is_awaiting_echo,
    list_tool_rounds,
    parse_round_items,
)


def get_tool_loader(state: RequestState) -> ToolLoader | None:
    """Return None unless the model is known to support appended tools."""
    history = state.history
    is_supported = state.call.upstream.provider.appends_tools(history.options.model)
    if not (is_supported and state.can_inject) or state.rejects_tool_addition:
        return None
    return history.api_format.tool_loader


def append_tools(state: RequestState, results: list[bytes], names_by_call_id: Mapping[str, list[str]]) -> list[bytes]:
    """Return the history elements `results`. If the provider can append tools, each call's result loads its tools."""
    loader = get_tool_loader(state)
    if not (loader and names_by_call_id):
        return results
    tools = state.history.as_received.tools
    definitions = {call_id: select_definitions(tools, frozenset(names)) for call_id, names in names_by_call_id.items()}
    return loader.append_tools(results, definitions)


def list_appended_names(state: RequestState) -> list[str]:
    """Return the tools that the internal tool rounds in the prompt load."""
    api_format = state.history.api_format
    if not (loader := api_format.tool_loader):
        return []
    return [
        name
        for tool_round in list_tool_rounds(state.checkpoint.injections)
        if not is_awaiting_echo(tool_round, state.history.items)
        for item in parse_round_items(tool_round, api_format)
        for name in loader.list_appended_names(item)
    ]


def remove_appended_tools(state: RequestState) -> RequestState:
    """Return `state` with tool rounds that load nothing. A provider rejects a load of a tool that is not deferred."""
    api_format = state.history.api_format
    if not (loader := api_format.tool_loader):
        return state

    def edit_item(item: Item) -> list[bytes]:
        return loader.remove_appended_tools(item) if loader.list_appended_names(item) else [item.raw]

    def edit_injection(injection: Injection) -> Injection:
        if not isinstance(injection, InternalToolRound):
            return injection
        elements = tuple(raw for item in parse_round_items(injection, api_format) for raw in edit_item(item))
        return injection if elements == injection.elements else msgspec.structs.replace(injection, elements=elements)

    injections = tuple(map(edit_injection, state.checkpoint.injections))
    if injections == state.checkpoint.injections:
        return state
    return replace(state, checkpoint=state.checkpoint._replace(injections=injections), is_checkpoint_dirty=True)
