"""Helpers for tests of deferred tools: a large set of tools, and a mock model that searches it."""

import json
from itertools import product

from tests.support.api_formats import make_tool_call
from tests.support.histories import generate_prose, make_assistant_message

SEARCH_TOOL_NAME = "trimtab_search_tools"

_ACTIONS = ("create", "list", "cancel", "weigh", "label", "inspect")
_OBJECTS = ("berth", "crane", "pallet", "manifest", "tugboat", "permit", "tariff", "shift", "buoy", "voyage")


def make_function(name, description="", word_count=200):
    parameters = {"type": "object", "properties": {"id": {"type": "string"}}}
    function = {"name": name, "description": f"{description} {generate_prose(word_count)}", "parameters": parameters}
    return {"type": "function", "function": function}


def make_server_tools(prefix="mcp__port__"):
    """Return 60 tools, like those of one MCP server."""
    return [
        make_function(f"{prefix}{verb}_{noun}", f"Use it to {verb} a {noun}.")
        for verb, noun in product(_ACTIONS, _OBJECTS)
    ]


def make_search_message(query, call_id="call_search01", other_calls=()):
    calls = [make_tool_call(call_id, SEARCH_TOOL_NAME, json.dumps({"query": query})), *other_calls]
    return make_assistant_message(None) | {"tool_calls": calls}


def list_tool_names(request):
    return [tool.get("function", tool).get("name") for tool in request.tools]
