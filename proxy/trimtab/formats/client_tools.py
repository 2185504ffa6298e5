"""Splits a request's `tools` into the tools that can be left out one by one, and builds the array without them."""

import re
from collections.abc import Container, Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from trimtab.formats import jsonbytes
from trimtab.formats.content import ContentEditor, find_breakpoints, set_breakpoint
from trimtab.formats.envelope import Envelope
from trimtab.formats.items import Item, cache_per_item
from trimtab.formats.jsonbytes import Span, as_text, get_path, get_type_name, parse_json_or_none
from trimtab.formats.tool_definitions import CLIENT_TOOL_TYPES

_GROUP_FIELDS = ("tools", "functionDeclarations", "function_declarations")  # a namespace, and Gemini's two spellings
_CHOICE_FIELDS = ("tool_choice", "toolConfig", "tool_config")
_QUOTED_NAME = re.compile(rb'"([\w.:-]+)"')


class ClientTool(NamedTuple):
    """A tool that the client defines and runs."""

    name: str
    description: str
    raw: bytes
    is_deferred: bool  # by the client, with `defer_loading`


def list_client_tools(tools: bytes) -> list[ClientTool]:
    """Return the tools of the array `tools`, and of its groups, that a request is valid without."""
    return list(filter(None, map(_parse_tool, _list_members(tools))))


@lru_cache(maxsize=32)
def count_tools(tools: bytes) -> int:
    """Return the number of tools in the array `tools`, counting each member of a group."""
    return sum(1 for _ in _list_members(tools))


def has_client_deferral(tools: bytes) -> bool:
    return b'"defer_loading"' in tools


def list_chosen_names(envelope: Envelope) -> set[str]:
    """Return the strings in the request's tool choice, among which are the names of the tools that it requires."""
    return {name for field in _CHOICE_FIELDS for name in _list_quoted_names(envelope.get_raw(field))}


def list_referenced_names(item: Item) -> list[str]:
    """Return names that include each tool whose definition the provider needs in order to read `item`."""
    if item.role == "system" and item.retention == "distinct":  # it may add or remove a tool
        return _list_quoted_names(item.raw)
    return [name for _, name in item.links.loaded_tools]


@lru_cache(maxsize=32)
def remove_tools(tools: bytes, names: frozenset[str], removes_deferral: bool) -> bytes:
    """Return the array `tools` without the client tools in `names`.

    With `removes_deferral`, no tool keeps its `defer_loading`, and the provider's own search tool is removed too.
    """
    return jsonbytes.join_array(_filter_tools(tools, names, removes_deferral))


@lru_cache(maxsize=32)
def select_definitions(tools: bytes, names: frozenset[str]) -> bytes:
    """Return an array of only the client tools in `names`, each in its group."""
    other_names = {tool.name for tool in list_client_tools(tools)} - names
    elements = _filter_tools(tools, other_names, removes_deferral=False)
    return jsonbytes.join_array([raw for raw in elements if _find_group(raw) or _parse_tool(raw)])


@lru_cache(maxsize=32)
def restore_breakpoint(tools: bytes, original_tools: bytes) -> bytes:
    """If the array `tools` has lost every cache breakpoint of `original_tools`, put the last one at its end."""
    ttls = find_breakpoints(original_tools)
    if not ttls or find_breakpoints(tools):
        return tools
    *elements, last_element = jsonbytes.split_array(tools)
    return jsonbytes.join_array([*elements, set_breakpoint(last_element, ttls[-1])])


def replace_tools(envelope: Envelope, tools: bytes) -> Envelope:
    """Return the envelope of the same request with the array `tools`. The body is not scanned again."""
    body = envelope.replace_fields({"tools": tools})
    tools_start, _ = envelope.fields["tools"]
    shift = len(body) - len(envelope.body)

    def shift_span(span: Span) -> Span:
        start, end = span
        return start + shift * (start > tools_start), end + shift * (end > tools_start)

    fields = {field: shift_span(span) for field, span in envelope.fields.items()}
    return replace(envelope, body=body, fields=fields, elements=list(map(shift_span, envelope.elements)))


@cache_per_item
def inline_tool_references(item: Item) -> bytes:
    """Return the bytes of `item` with a text in place of each `tool_reference` block in its tool results."""

    def inline_blocks(container: bytes) -> bytes:
        if not (b'"tool_reference"' in container and jsonbytes.split_object(container).get("content", b"")[:1] == b"["):
            return container
        content = ContentEditor(container)
        blocks = []
        for raw in content.get_blocks():
            block = parse_json_or_none(raw)
            if get_type_name(block) == "tool_reference":
                blocks.append(content.create_text_block(f"Loaded the tool {as_text(block.get('tool_name'))}."))
            else:
                blocks.append(inline_blocks(raw) if get_type_name(block) == "tool_result" else raw)
        return content.replace_blocks(blocks)

    return inline_blocks(item.raw)


def _list_members(tools: bytes) -> Iterator[bytes]:
    for raw in jsonbytes.split_array(tools):
        group = _find_group(raw)
        yield from jsonbytes.split_array(group[1]) if group else [raw]


def _find_group(raw: bytes) -> tuple[str, bytes] | None:
    """Return the name and the value of the field in which the element `raw` holds several tools."""
    members = jsonbytes.split_object(raw)
    return next(
        ((field, members[field]) for field in _GROUP_FIELDS if jsonbytes.has_elements(members.get(field, b""))), None
    )


def _parse_tool(raw: bytes) -> ClientTool | None:
    """Return None for a tool that the provider defines, and for one that a script of the provider's may call."""
    tool = parse_json_or_none(raw)
    type_name = get_type_name(tool)
    definition = get_path(tool, type_name or "function") or tool
    name = as_text(get_path(definition, "name"))
    if not name or type_name not in CLIENT_TOOL_TYPES or get_path(tool, "allowed_callers") not in (None, ["direct"]):
        return None
    return ClientTool(name, as_text(get_path(definition, "description")), raw, bool(get_path(tool, "defer_loading")))


def _filter_tools(
    tools: bytes, omitted_names: Container[str], removes_deferral: bool, is_group: bool = False
) -> list[bytes]:
    elements = []
    for raw in jsonbytes.split_array(tools):
        if not is_group and (group := _find_group(raw)):
            field, members = group
            if kept_members := _filter_tools(members, omitted_names, removes_deferral, is_group=True):
                elements.append(jsonbytes.splice_members(raw, {field: jsonbytes.join_array(kept_members)}))
        elif tool := _parse_tool(raw):
            if tool.name not in omitted_names:
                is_converted = removes_deferral and tool.is_deferred
                elements.append(jsonbytes.remove_member(raw, "defer_loading") if is_converted else raw)
        elif not (removes_deferral and _is_provider_search(parse_json_or_none(raw))):
            elements.append(raw)
    return elements


def _is_provider_search(tool: Any) -> bool:
    return get_type_name(tool).startswith("tool_search") and get_path(tool, "execution") != "client"


def _list_quoted_names(raw: bytes) -> list[str]:
    return [name.decode() for name in _QUOTED_NAME.findall(raw)]
