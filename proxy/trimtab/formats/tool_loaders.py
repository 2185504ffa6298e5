"""How a provider loads a deferred tool in the middle of a history, which keeps the cached prefix before it valid."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import orjson

from trimtab.formats import client_tools, jsonbytes
from trimtab.formats.content import ContentEditor, remove_breakpoints
from trimtab.formats.items import Item


class ToolLoader(ABC):
    """Adds tools to the results of an internal tool round. Each `definitions` is a JSON array of the client's tools."""

    def declare_deferred_tools(self, tools: bytes, definitions: bytes) -> bytes:
        """Return the array `tools` with whatever the provider needs in advance in order to load `definitions`."""
        return tools

    @abstractmethod
    def append_tools(self, results: list[bytes], definitions_by_call_id: Mapping[str, bytes]) -> list[bytes]:
        """Return the history elements `results`, changed so that each of the calls loads its definitions."""

    @abstractmethod
    def list_appended_names(self, item: Item) -> list[str]:
        """Return the tools that `append_tools` has made `item` load."""

    @abstractmethod
    def remove_appended_tools(self, item: Item) -> list[bytes]:
        """Return the history elements that replace `item`, which loads tools, and that load none."""


class MessagesToolLoader(ToolLoader):
    """Every tool is declared with `defer_loading`, and a `tool_reference` block loads one."""

    def declare_deferred_tools(self, tools: bytes, definitions: bytes) -> bytes:
        """The provider rejects a cache breakpoint on a deferred tool."""
        deferred_tools = [
            jsonbytes.splice_members(remove_breakpoints(raw), {"defer_loading": b"true"})
            for raw in jsonbytes.split_array(definitions)
        ]
        return jsonbytes.join_array([*jsonbytes.split_array(tools), *deferred_tools])

    def append_tools(self, results: list[bytes], definitions_by_call_id: Mapping[str, bytes]) -> list[bytes]:
        """The references replace the text of a result, because the provider rejects any block beside them."""
        (message,) = map(ContentEditor, results)
        blocks = []
        for raw in message.get_blocks():
            if definitions := definitions_by_call_id.get(jsonbytes.parse_json(raw)["tool_use_id"]):
                tools = client_tools.list_client_tools(definitions)
                references = [{"type": "tool_reference", "tool_name": tool.name} for tool in tools]
                raw = jsonbytes.splice_members(raw, {"content": orjson.dumps(references)})
            blocks.append(raw)
        return [message.replace_blocks(blocks)]

    def list_appended_names(self, item: Item) -> list[str]:
        return [name for _, name in item.links.loaded_tools] if item.role == "tool" else []

    def remove_appended_tools(self, item: Item) -> list[bytes]:
        return [client_tools.inline_tool_references(item)]


class ResponsesToolLoader(ToolLoader):
    """A deferred tool is not declared at all, until an `additional_tools` item defines it."""

    def append_tools(self, results: list[bytes], definitions_by_call_id: Mapping[str, bytes]) -> list[bytes]:
        additions = [
            b'{"type":"additional_tools","role":"developer","tools":%b}' % definitions
            for definitions in definitions_by_call_id.values()
        ]
        return results + additions

    def list_appended_names(self, item: Item) -> list[str]:
        if item.type_name != "additional_tools":
            return []
        return [tool.name for tool in client_tools.list_client_tools(item.schemas)]

    def remove_appended_tools(self, item: Item) -> list[bytes]:
        return []
