"""OpenAI Responses. Each message, reasoning block, tool call and tool result is a separate item."""

from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby
from typing import Any

import orjson
from msgspec.structs import replace

from trimtab.formats import jsonbytes
from trimtab.formats.attachments import AttachmentBlock, ToolResult
from trimtab.formats.base import PartEdits, encode_named_event
from trimtab.formats.chat import OPEN_TOOL_CHOICES, OPENAI_ROLES, OpenAIFormat
from trimtab.formats.content import (
    CALL_RULE,
    TEXT_RESULT_RULE,
    THINKING_RULE,
    ContentEditor,
    TypeRule,
    extract_inline_thinking,
    find_breakpoints,
    hash_content,
    parse_part,
    parse_tool_call,
)
from trimtab.formats.envelope import Envelope
from trimtab.formats.items import (
    REMOVED_MESSAGES_TEXT,
    CallLinks,
    Item,
    ParsedResponse,
    Part,
    RequestOptions,
    ToolDefinition,
)
from trimtab.formats.jsonbytes import as_dict, as_list, as_text, get_count, get_path, get_type_name, split_object
from trimtab.formats.proxy_request import ProxyRequest
from trimtab.formats.responses_merger import ResponsesMerger
from trimtab.formats.responses_proxy_request import edit_responses_request
from trimtab.formats.tool_loaders import ResponsesToolLoader
from trimtab.formats.upstream_errors import record_error
from trimtab.formats.usage import parse_openai_usage

BYTES_PER_TOKEN = 4  # of an opaque item
MIN_OUTPUT_LIMIT = 16

_FINAL_STATUSES = ("completed", "incomplete", "failed")
_TERMINAL_EVENT_TYPES = tuple(f"response.{status}" for status in (*_FINAL_STATUSES, "cancelled", "done"))
_ARGUMENT_FIELDS = ("arguments", "input", "action", "operation", "code")
_TOOL_OPERATIONS = ("add", "remove")
_SETTINGS_SEPARATOR = orjson.dumps({"role": "developer", "content": REMOVED_MESSAGES_TEXT})

_CALL_WITH_ID_RULE = TypeRule("call", "content", requires_id=True)
_STRUCTURED_RESULT_RULE = TypeRule("result", "bytes", "call")
_MEDIA_RESULT_RULE = TypeRule("result", "capped", "call")
_HOSTED_CALL_RULE = TypeRule("server_call", "capped", requires_id=True)  # it holds its own result
_TOOLS_RULE = TypeRule("tools", "content", retention="distinct")
_UNKNOWN_RULE = TypeRule("opaque", retention="latest_and_optional")

RESPONSES_ITEMS = {
    "message": TypeRule("message", "content", is_editable=True),
    "agent_message": TypeRule("notice", "content", retention="optional", is_editable=True),
    "reasoning": THINKING_RULE,
    "function_call": CALL_RULE,
    "custom_tool_call": CALL_RULE,
    "shell_call": CALL_RULE,
    "apply_patch_call": CALL_RULE,
    "multi_agent_call": CALL_RULE,
    "tool_search_call": CALL_RULE,
    "clock_call": _CALL_WITH_ID_RULE,
    "computer_call": _CALL_WITH_ID_RULE,
    "local_shell_call": _CALL_WITH_ID_RULE,
    "mcp_approval_request": _CALL_WITH_ID_RULE,
    "program": _CALL_WITH_ID_RULE,
    "video_metadata_call": _CALL_WITH_ID_RULE,
    "video_read_call": _CALL_WITH_ID_RULE,
    "function_call_output": TEXT_RESULT_RULE,
    "custom_tool_call_output": TEXT_RESULT_RULE,
    "apply_patch_call_output": _STRUCTURED_RESULT_RULE,
    "clock_call_output": _STRUCTURED_RESULT_RULE,
    "local_shell_call_output": _STRUCTURED_RESULT_RULE,
    "mcp_approval_response": _STRUCTURED_RESULT_RULE,
    "multi_agent_call_output": _STRUCTURED_RESULT_RULE,
    "program_output": _STRUCTURED_RESULT_RULE,
    "shell_call_output": _STRUCTURED_RESULT_RULE,
    "video_metadata_call_output": _STRUCTURED_RESULT_RULE,
    "tool_search_output": _STRUCTURED_RESULT_RULE._replace(retention="optional"),
    "computer_call_output": _MEDIA_RESULT_RULE,
    "video_read_call_output": _MEDIA_RESULT_RULE,
    "code_interpreter_call": _HOSTED_CALL_RULE,
    "file_search_call": _HOSTED_CALL_RULE,
    "image_generation_call": _HOSTED_CALL_RULE,
    "web_search_call": _HOSTED_CALL_RULE,
    "mcp_call": _HOSTED_CALL_RULE._replace(cost="bytes"),
    "additional_tools": _TOOLS_RULE,
    "mcp_list_tools": _TOOLS_RULE,
    "configuration_update": TypeRule("opaque", adjacency="not_own_type", retention="all"),
    "compaction": TypeRule("opaque", retention="distinct"),
    "compaction_trigger": TypeRule("opaque", retention="latest"),
    "current_time_reminder": TypeRule("opaque", retention="latest"),
    "reasoning_deadline": TypeRule("opaque", retention="latest"),
    "item_reference": TypeRule("item_reference", retention="distinct"),
}


class ResponsesFormat(OpenAIFormat):
    name = "responses"
    history_field = "input"
    output_limit_fields = ("max_output_tokens",)
    cache_fields = ("prompt_cache_key", "reasoning", "tool_choice", "parallel_tool_calls", "text")
    merger_class = ResponsesMerger
    tool_loader = ResponsesToolLoader()
    announces_response_id = True
    loads_items_by_id = True

    def parse_options(self, envelope: Envelope) -> RequestOptions:
        get_value = envelope.get_value
        instructions = envelope.get_raw("instructions")
        schemas = _remove_deferred_schemas(envelope.get_raw("tools"))
        forces_json = get_path(get_value("text"), "format", "type") in ("json_schema", "json_object")
        if forces_json:
            schemas += envelope.get_raw("text")
        return RequestOptions(
            model=as_text(get_value("model")),
            output_limit=self.parse_output_limit(envelope),
            schemas=schemas,
            instructions=self.create_system_item(instructions) if instructions.startswith(b'"') else None,
            has_server_side_history=bool(get_value("previous_response_id") or get_value("conversation")),
            allows_server_edits=get_value("truncation") == "auto" or "context_management" in envelope.fields,
            allows_result_removal=get_value("truncation") == "auto",
            has_output_schema=forces_json,
            forces_tool=bool(get_path(get_value("tool_choice"), "name")),
            allows_any_tool=get_value("tool_choice") in OPEN_TOOL_CHOICES,
            allows_tool_rounds=not get_value("background"),
            is_stored=get_value("store") is not False,
            **self.parse_cache_options(envelope),
        )

    def parse_item(self, raw: bytes) -> Item:
        return _parse_item(raw)

    def get_content(self, item: Item) -> ContentEditor:
        field = "output" if item.role == "tool" else "content"
        text_type = "output_text" if item.role == "assistant" else "input_text"
        return ContentEditor(item.raw, field, text_type)

    def replace_parts(self, item: Item, edits: PartEdits) -> Item:
        return super().replace_parts(item, edits) if item.accepts_text else item

    def add_breakpoint(self, item: Item, ttl: str, before_last_text: bool) -> Item | None:
        return super().add_breakpoint(item, ttl, before_last_text) if item.accepts_text else None

    def unbind_reasoning(self, item: Item, as_text: bool) -> Item:
        """Remove the `id` of `item`. The provider requires an item's reasoning only if the item has its id."""
        if not (item.requires_reasoning and (item.calls or item.parts or item.links.call_ids)):
            return item
        return self.parse_item(jsonbytes.remove_member(item.raw, "id"))

    def join_settings(self, items: list[Item]) -> list[Item]:
        joined: list[Item] = []
        for is_system, group in groupby(items, lambda item: item.role == "system"):
            group_items = list(group)
            joined += _merge_settings(group_items) if is_system else group_items
        return joined

    def encode_tool(self, tool: ToolDefinition) -> bytes:
        function = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
        return orjson.dumps({"type": "function", **function, "strict": False})

    def encode_tool_results(self, results: list[ToolResult], response: list[Item]) -> list[bytes]:
        elements = []
        for call_id, text, attachments in results:
            raw = orjson.dumps({"type": "function_call_output", "call_id": call_id, "output": text})
            content = ContentEditor(raw, "output", "input_text")
            elements.append(content.append_blocks([attachment.raw for attachment in attachments]))
        return elements

    def convert_attachment(self, attachment: AttachmentBlock) -> AttachmentBlock | None:
        type_name = get_type_name(jsonbytes.parse_json(attachment.raw))
        if type_name == "computer_screenshot":
            return attachment._replace(raw=jsonbytes.splice_members(attachment.raw, {"type": b'"input_image"'}))
        return attachment if type_name in ("input_image", "input_file") else None

    def encode_output_limit(self, envelope: Envelope, limit: int) -> dict[str, bytes]:
        return super().encode_output_limit(envelope, max(limit, MIN_OUTPUT_LIMIT))

    def edit_summary_request(self, request: ProxyRequest, instruction: str) -> bool:
        return edit_responses_request(request, instruction)

    def parse_response(self, response: ParsedResponse, data: bytes) -> bool:
        event = jsonbytes.parse_json_or_none(data)
        event_type = get_type_name(event)
        body = as_dict(get_path(event, "response") or event)
        if error := body.get("error") or (event if event_type == "error" else None):
            record_error(response, error)
        response.has_output |= event_type.startswith("response.output_") or bool(body.get("output"))
        response.has_terminal_event |= event_type in _TERMINAL_EVENT_TYPES
        is_final = body.get("status") in _FINAL_STATUSES
        if is_final:
            response.finish_reason = as_text(get_path(body, "incomplete_details", "reason")) or body["status"]
            response.is_length_limited = response.finish_reason == "max_output_tokens"
            response.has_refusal = response.finish_reason == "content_filter"
        if event_type == "response.output_text.delta":
            response.append_output(text=event.get("delta"))
        elif event_type.endswith(("text.delta", "arguments.delta", "input.delta")):
            response.append_output(reasoning=event.get("delta"))
        elif is_final and not (response.text_chunks or response.reasoning_chunks):
            for item in as_list(body.get("output")):
                _append_output_item(response, item)
        if usage := body.get("usage"):
            parse_openai_usage(response, body, usage, "input_tokens", "output_tokens")
            # The usage of a response with a hosted tool call is a sum over several passes.
            if response.usage and not any(map(_is_hosted_call, as_list(body.get("output")))):
                response.counted_prompt_tokens = response.usage.prompt_tokens
            else:
                response.counted_prompt_tokens = None
        return False

    def rewrite_usage(self, data: bytes, prompt_tokens: int) -> bytes:
        event = jsonbytes.parse_json_or_none(data)
        for path in (("usage",), ("response", "usage")):
            if get_path(event, *path, "input_tokens"):
                total = prompt_tokens + get_count(event, *path, "output_tokens")
                return jsonbytes.update_members(data, path, {"input_tokens": prompt_tokens, "total_tokens": total})
        return data

    def encode_error_event(self, body: bytes) -> bytes:
        error = get_path(jsonbytes.parse_json_or_none(body), "error") or {"message": body.decode(errors="replace")}
        response: dict[str, Any] = {"status": "failed", "output": [], "error": error}
        return encode_named_event({"type": "response.failed", "response": response})

    def list_issued_ids(self, event: Any, include_response_id: bool) -> Iterator[Any]:
        response = get_path(event, "response") or event
        if include_response_id:
            yield get_path(response, "id")
        repeats_input = get_path(response, "object") == "response.compaction"
        for item in [get_path(event, "item"), *as_list(get_path(response, "output"))]:
            yield get_path(item, "id")
            if repeats_input:
                continue
            yield get_path(item, "container_id")
            yield get_path(item, "environment", "container_id")
            for part in as_list(get_path(item, "content")):
                for annotation in as_list(get_path(part, "annotations")):
                    if get_type_name(annotation) in ("container_file_citation", "file_path"):
                        yield get_path(annotation, "file_id")
                        yield get_path(annotation, "container_id")

    def is_response_referable(self, envelope: Envelope) -> bool:
        return True


# Input items


def _parse_item(raw: bytes) -> Item:
    value = jsonbytes.parse_json(raw)
    fields = value if isinstance(value, dict) else {"role": "user", "content": value}
    type_name = get_type_name(fields) or ("message" if "role" in fields else "item_reference")
    rule = _get_rule(type_name, fields)
    is_thinking = rule.kind == "thinking"
    is_reference = rule.kind == "item_reference"
    ignored_fields = ("status",) if is_thinking or is_reference else ("status", "id")
    encrypted_bytes = len(as_text(fields.get("encrypted_content")))
    item = Item(
        raw=raw,
        content_hash=hash_content(fields | {"type": type_name}, *ignored_fields),
        role="system",
        signature_bytes=max(encrypted_bytes, 1) if is_thinking else encrypted_bytes,
        opaque_tokens=rule.estimate_tokens(len(raw) - encrypted_bytes, BYTES_PER_TOKEN),
        breakpoints=find_breakpoints(raw),
        follows="turn",
        requires_reasoning=bool(fields.get("id")) and not is_thinking and not rule.requires_id,
        type_name=type_name,
        author=as_text(fields.get("author") or get_path(fields, "agent", "agent_name")),
        retention=rule.retention,
        is_editable=rule.is_editable,
        is_setting=rule.adjacency == "not_own_type",
        is_server_side=is_reference,
    )
    match rule.kind:
        case "message":
            return _parse_message(item, fields)
        case "notice":
            return replace(item, parts=(parse_part(fields.get("content")),))
        case "thinking":
            thinking = parse_part(as_list(fields.get("content")) or fields.get("summary")).text
            return replace(item, role="assistant", thinking=thinking)
        case "call":
            return _parse_call(item, fields)
        case "server_call":
            parent_id = as_text(fields.get("approval_request_id"))
            return replace(item, role="assistant", links=CallLinks(parent_ids=(parent_id,) if parent_id else ()))
        case "result":
            return _parse_result(item, fields, rule)
        case "tools":
            return replace(item, schemas=_remove_deferred_schemas(orjson.dumps(fields.get("tools"))))
        case _:
            return item


def _get_rule(type_name: str, fields: dict[str, Any]) -> TypeRule:
    """Return an item's rule. An unknown item is never edited. It pairs with others by `call_id`, or survives a trim."""
    if rule := RESPONSES_ITEMS.get(type_name):
        return rule
    if type_name.endswith(("_output", "_response")):
        return _MEDIA_RESULT_RULE if get_path(fields, "output", "image_url") else _STRUCTURED_RESULT_RULE
    if fields.get("call_id"):
        return _CALL_WITH_ID_RULE
    if type_name.endswith("_call"):
        return _HOSTED_CALL_RULE
    return _TOOLS_RULE if "tools" in fields else _UNKNOWN_RULE


def _parse_message(item: Item, fields: dict[str, Any]) -> Item:
    parts = (parse_part(fields.get("content")),)
    match OPENAI_ROLES.get(as_text(fields.get("role"))):
        case "assistant":
            answer_parts, thinking = extract_inline_thinking(parts, "")
            is_commentary = fields.get("phase") == "commentary"
            return replace(item, role="assistant", parts=answer_parts, thinking=thinking, is_commentary=is_commentary)
        case "system":
            return replace(item, parts=parts, retention="optional")
        case _:
            return replace(item, role="user", parts=parts)


def _parse_call(item: Item, fields: dict[str, Any]) -> Item:
    if item.type_name.endswith("_call") and not fields.get("call_id"):
        # The provider ran it. Its result, which has no `call_id` either, pairs with it by the empty id.
        opaque_tokens = len(item.raw) // BYTES_PER_TOKEN
        return replace(item, role="assistant", opaque_tokens=opaque_tokens, links=CallLinks(call_ids=("",)))
    arguments = next(filter(None, map(fields.get, _ARGUMENT_FIELDS)), None)
    call = parse_tool_call(fields.get("call_id") or fields.get("id"), fields.get("name") or item.type_name, arguments)
    call_ids = (call.id,)
    if caller_id := as_text(get_path(fields, "caller", "caller_id")):
        links = CallLinks(call_ids, parent_ids=(caller_id,), programmatic_ids=call_ids)
    else:
        links = CallLinks(call_ids, open_ids=call_ids if fields.get("async") is True else ())
    return replace(item, role="assistant", calls=(call,), links=links)


def _parse_result(item: Item, fields: dict[str, Any], rule: TypeRule) -> Item:
    call_id = as_text(fields.get("call_id") or fields.get("approval_request_id"))
    result_id = call_id
    if not call_id and item.type_name == "local_shell_call_output":
        result_id = as_text(fields.get("id"))
    tools = as_list(fields.get("tools")) if rule.retention == "optional" else []
    links = CallLinks(
        result_ids=(result_id,),
        programmatic_ids=(result_id,) if get_path(fields, "caller", "caller_id") else (),
        loaded_tools=tuple((result_id, name) for tool in tools for name in _list_tool_names(as_dict(tool))),
    )
    if rule.cost == "content":
        return replace(item, role="tool", parts=(parse_part(fields.get("output"), call_id),), links=links)
    return replace(item, role="tool", parts=(Part("", (), call_id),), opaque_tokens=item.opaque_tokens + 1, links=links)


# Tool definitions


def _list_tool_names(tool: dict[str, Any]) -> list[str]:
    """Return the qualified names of the tools in a namespace or an MCP server, or else the name of `tool`."""
    name = as_text(tool.get("name") or tool.get("server_label") or tool.get("type"))
    return [f"{name}.{as_text(get_path(member, 'name'))}" for member in as_list(tool.get("tools"))] or [name]


@lru_cache(maxsize=32)
def _remove_deferred_schemas(tools: bytes) -> bytes:
    """Return the array `tools` without the text that enters the prompt only after a tool search."""
    if not (tools.startswith(b"[") and b'"defer_loading"' in tools):
        return tools
    return orjson.dumps([_remove_deferred_fields(tool) for tool in as_list(jsonbytes.parse_json_or_none(tools))])


def _remove_deferred_fields(tool: Any) -> Any:
    if get_type_name(tool) == "namespace":
        members = as_list(tool.get("tools"))
        return tool | {"tools": [member for member in members if not get_path(member, "defer_loading")]}
    if get_path(tool, "defer_loading"):
        return {name: value for name, value in tool.items() if name not in ("parameters", "format", "output_schema")}
    return tool


# Settings. OpenAI rejects adjacent `configuration_update` items, which removing the messages between them can cause.


def _merge_settings(system_items: list[Item]) -> list[Item]:
    """Merge each update in `system_items` with the previous one, or else put a separator between them.

    A merged update takes the index of the later one, so that it still follows any `compaction` item.
    """
    joined: list[Item] = []
    setting_index = None
    for item in system_items:
        if item.is_setting:
            if setting_index is not None and (merged := merge_updates(joined[setting_index].raw, item.raw)):
                del joined[setting_index]
                item = _parse_item(merged)
            if joined and joined[-1].is_setting:
                joined.append(_parse_item(_SETTINGS_SEPARATOR))
            setting_index = len(joined)
        joined.append(item)
    return joined


def merge_updates(earlier: bytes, later: bytes) -> bytes | None:
    """Return one update with the effect of `earlier` and then `later`, or None if no single update has it."""
    merged = split_object(earlier)
    later_fields = split_object(later)
    if merged.get("agent") != later_fields.get("agent"):
        return None
    for name, value in later_fields.items():
        if name == "tools" and name in merged:
            tools = _merge_tool_changes(merged[name], value)
            if not tools:
                return None
            merged[name] = tools
        elif split_object(merged.get(name, b"")).keys() <= split_object(value).keys():
            merged[name] = value
        else:  # settings in one group can exclude each other, such as `effort` and `experimental`
            return None
    merged.pop("id", None)
    return jsonbytes.join_object(merged)


def _merge_tool_changes(earlier: bytes, later: bytes) -> bytes | None:
    """Merge changes to different tools only, because a reference to a tool needs the definition that preceded it."""
    changes = [split_object(earlier), split_object(later)]
    if any(operation not in _TOOL_OPERATIONS for change in changes for operation in change):
        return None
    if _collect_changed_tool_names(earlier) & _collect_changed_tool_names(later):
        return None
    merged = {}
    for operation in _TOOL_OPERATIONS:
        if entries := [entry for change in changes for entry in jsonbytes.split_array(change.get(operation, b""))]:
            merged[operation] = jsonbytes.join_array(entries)
    return jsonbytes.join_object(merged)


def _collect_changed_tool_names(raw_change: bytes) -> set[str]:
    """Return, for each changed tool, the name of its namespace or MCP server, or else its own name."""
    change = jsonbytes.parse_json(raw_change)
    names = set()
    for operation in _TOOL_OPERATIONS:
        for entry in as_list(get_path(change, operation)):
            tool = as_dict(get_path(entry, "reference") or entry)
            name = tool.get("server_label") or tool.get("namespace") or tool.get("name") or tool.get("type")
            names.add(as_text(name))
    return names


# Output items


def _append_output_item(response: ParsedResponse, item: Any) -> None:
    blocks = as_list(get_path(item, "content") or get_path(item, "summary"))
    text = "".join(as_text(get_path(block, "text")) for block in blocks)
    if get_type_name(item) == "message":
        response.append_output(text=text)
    else:
        response.append_output(reasoning=text or get_path(item, "arguments"))


def _is_hosted_call(item: Any) -> bool:
    return get_type_name(item).endswith("_call") and not get_path(item, "call_id")
