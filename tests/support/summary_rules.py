"""What the strict mock requires of a request for a summary or a cache refresh: no tool runs, and nothing is stored."""

from tests.support.gemini_format import unwrap_request
from tests.support.item_rules import list_blocks

CONSTRAINING_FIELDS = ("response_format", "stop", "stop_sequences", "prediction", "audio", "grammar", "json_schema")
STATEFUL_FIELDS = ("store", "background", "conversation", "previous_response_id", "thread", "container", "compaction")
SERVER_TOOL_PREFIXES = ("web_", "code_", "mcp", "file_search", "image_generation", "advisor", "openrouter:")


def find_summary_error(api_format, body):
    """Return an error message unless `body`, which is otherwise valid, is a safe request for a summary."""
    if api_format.name == "gemini":
        return _find_gemini_error(unwrap_request(body))
    if fields := [field for field in CONSTRAINING_FIELDS + STATEFUL_FIELDS if body.get(field)]:
        return f"A summary request has {fields}"
    formats = [(body.get(field) or {}).get("format") for field in ("text", "output_config")]
    if any(output_format not in (None, {"type": "text"}) for output_format in formats) or body.get("n", 1) != 1:
        return "A summary request has a schema, or several choices"
    tool_choice = body.get("tool_choice") or "auto"
    mode = tool_choice if isinstance(tool_choice, str) else tool_choice.get("mode", tool_choice["type"])
    if mode not in ("auto", "none"):
        return "A summary request forces a tool"
    tool_types = [tool.get("type", "") for tool in body.get("tools") or []]
    has_server_tool = body.get("mcp_servers") or any(name.startswith(SERVER_TOOL_PREFIXES) for name in tool_types)
    has_plugin = any(plugin["id"] == "web" and plugin.get("enabled", True) for plugin in body.get("plugins", []))
    if (has_server_tool and mode != "none") or has_plugin or "web_search_options" in body or ":online" in body["model"]:
        return "A summary request may run a server tool"
    if (body.get("thinking") or {}).get("budget_tokens", -1) >= body.get("max_tokens", float("inf")):
        return "`max_tokens` must be greater than `thinking.budget_tokens`"
    if api_format.to_chat_messages(body)[-1]["role"] != "user":
        return "A summary request must end with a user message"
    find_error = {"chat": _find_chat_error, "messages": _find_messages_error, "responses": _find_responses_error}
    return (find_error | {"ollama": _find_ollama_error})[api_format.name](body)


def find_refresh_error(body):
    """Return an error message unless `body`, which is otherwise valid, is a safe cache refresh."""
    if fields := [field for field in (*STATEFUL_FIELDS, "mcp_servers", "web_search_options") if body.get(field)]:
        return f"A cache refresh has {fields}"
    if any(tool.get("type", "").startswith(SERVER_TOOL_PREFIXES) for tool in body.get("tools") or []):
        return "A cache refresh may run a server tool"
    if (body.get("thinking") or {}).get("budget_tokens", -1) >= body["max_tokens"]:
        return "`max_tokens` must be greater than `thinking.budget_tokens`"
    if body["max_tokens"] == 0:
        forces_call = (body.get("tool_choice") or {}).get("type") in ("any", "tool")
        if body.get("stream") or forces_call or (body.get("output_config") or {}).get("format"):
            return "`max_tokens: 0` is invalid with a stream, a schema or a forced tool"
    return None


def _find_chat_error(body):
    messages = body["messages"]
    if len(messages) > 1 and messages[-2]["role"] in ("user", "tool"):
        return "The chat template requires the roles to alternate"
    if any(message.get("prefix") or message.get("partial") for message in messages):
        return "Only the last message may be a prefill"
    return None


def _find_gemini_error(request):
    config = request.get("generationConfig", {})
    if config.keys() & {"responseSchema", "responseJsonSchema", "responseMimeType", "stopSequences", "candidateCount"}:
        return "A summary request constrains its output"
    if any(tool.keys() != {"functionDeclarations"} for tool in request.get("tools", [])):
        return "A summary request may run a server tool"
    if request.get("toolConfig", {}).get("functionCallingConfig", {}).get("mode") == "ANY":
        return "A summary request forces a tool"
    return None


def _find_ollama_error(body):
    if body.get("format") or body.get("options", {}).get("stop"):
        return "A summary request has a schema or a stop sequence"
    return _find_chat_error(body)


def _find_messages_error(body):
    blocks = [block for turn in body["messages"] for block in list_blocks(turn)]
    result_ids = {block.get("tool_use_id") for block in blocks}
    if any(block["type"] == "server_tool_use" and block["id"] not in result_ids for block in blocks):
        return "While a server tool is pending, a user message may hold only tool results"
    if "cache_control" in body or "cache_control" in blocks[-1]:
        return "The instruction would be written to the cache"
    return None


def _find_responses_error(body):
    if body.get("store") is not False or body.get("context_management"):
        return "A summary request must have `store: false`, and no compaction"
    items = body["input"]
    finished_ids = {item["call_id"] for item in items if item.get("type") == "program_output"}
    if any(item.get("type") == "program" and item["call_id"] not in finished_ids for item in items):
        return "The program would resume"
    return None
