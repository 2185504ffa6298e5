"""Anthropic Messages. One message holds many blocks: text, thinking, tool calls, tool results and server tools."""

import json
from collections.abc import Container, Iterator
from functools import lru_cache
from typing import Any

import orjson

from trimtab.errors import CallError
from trimtab.formats import jsonbytes, media
from trimtab.formats.attachments import AttachmentBlock, ToolResult
from trimtab.formats.base import ApiFormat, PartEdits, insert_by_call_order
from trimtab.formats.content import (
    ATTACHMENT_RULE,
    BINDING_MODELS,
    CALL_RULE,
    EMPTY_THINKING_TEXT,
    TEXT_RESULT_RULE,
    TEXT_RULE,
    THINKING_RULE,
    ContentEditor,
    TypeRule,
    as_blocks,
    count_signature_bytes,
    extract_inline_thinking,
    find_breakpoints,
    format_thinking,
    hash_content,
    is_text_block,
    parse_cache_control,
    parse_part,
    parse_tool_call,
    set_breakpoint,
)
from trimtab.formats.envelope import Envelope
from trimtab.formats.framing import encode_event
from trimtab.formats.items import (
    NO_LINKS,
    CallLinks,
    Item,
    ParsedResponse,
    Part,
    RequestOptions,
    Retention,
    ToolDefinition,
    classify_role,
)
from trimtab.formats.jsonbytes import as_count, as_list, as_text, get_count, get_path, get_type_name, parse_json
from trimtab.formats.messages_merger import MessagesMerger
from trimtab.formats.messages_proxy_request import edit_messages_refresh, edit_messages_request
from trimtab.formats.proxy_request import ProxyRequest
from trimtab.formats.tool_loaders import MessagesToolLoader
from trimtab.formats.upstream_errors import record_error
from trimtab.formats.usage import count_anthropic_prompt_tokens, list_iterations, parse_anthropic_usage
from trimtab.sequences import find_last_index

BYTES_PER_TOKEN = 6  # of an opaque block
LOADED_TOOL_TOKENS = 300  # an estimate of the definition that one tool reference adds to the prompt
MIN_THINKING_BUDGET = 1024
REMOVED_DOCUMENT_TEXT = "[Trimtab cut this document.]"

_CLAUDE_CODE_MARKER = b"x-anthropic-billing-header:"  # its system prompt starts with this
_MARKER_SEARCH_BYTES = 100
_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}

_SERVER_CALL_RULE = TypeRule("server_call")
_SERVER_RESULT_RULE = TypeRule("server_result", "bytes", "call")
_UNKNOWN_RULE = TypeRule("opaque", retention="distinct")

MESSAGES_BLOCKS = {
    "text": TEXT_RULE,
    "image": ATTACHMENT_RULE,
    "document": ATTACHMENT_RULE,
    "search_result": ATTACHMENT_RULE,
    "browser_state": ATTACHMENT_RULE,
    "thinking": THINKING_RULE,
    "redacted_thinking": THINKING_RULE,
    "tool_use": CALL_RULE,
    "tool_result": TEXT_RESULT_RULE,
    "tool_reference": TypeRule("tool_reference", retention="optional"),
    "server_tool_use": _SERVER_CALL_RULE,
    "mcp_tool_use": _SERVER_CALL_RULE,
    "advisor_tool_result": _SERVER_RESULT_RULE,
    "bash_code_execution_tool_result": _SERVER_RESULT_RULE,
    "code_execution_tool_result": _SERVER_RESULT_RULE,
    "mcp_tool_result": _SERVER_RESULT_RULE,
    "text_editor_code_execution_tool_result": _SERVER_RESULT_RULE,
    "tool_search_tool_result": _SERVER_RESULT_RULE._replace(retention="optional"),
    "web_fetch_tool_result": _SERVER_RESULT_RULE,
    "web_search_tool_result": _SERVER_RESULT_RULE,
    "compaction": TypeRule("opaque", adjacency="start", retention="distinct"),
    "tool_addition": TypeRule("opaque", retention="distinct"),
    "tool_removal": TypeRule("opaque", retention="distinct"),
    "container_upload": TypeRule("opaque"),
    "mcp_tool_listing": TypeRule("opaque"),  # without it, the provider lists the tools again
    "fallback": TypeRule("opaque", "none"),
}


class MessagesFormat(ApiFormat):
    name = "messages"
    history_field = "messages"
    output_limit_fields = ("max_tokens",)
    cache_fields = ("tool_choice", "thinking", "output_config", "speed")
    merger_class = MessagesMerger
    tool_loader = MessagesToolLoader()
    api_key_header = "x-api-key"
    requires_breakpoints = True
    alternates_roles = True

    def parse_options(self, envelope: Envelope) -> RequestOptions:
        get_value = envelope.get_value
        model = as_text(get_value("model"))
        system = envelope.get_raw("system")
        instructions = self.create_system_item(system) if system else None
        schemas, tool_breakpoints, has_deferred_tools = _parse_tools(envelope.get_raw("tools"))
        thread_type = get_type_name(get_value("thread"))
        tool_choice = get_type_name(get_value("tool_choice"))
        return RequestOptions(
            model=model,
            output_limit=self.parse_output_limit(envelope),
            schemas=schemas,
            instructions=instructions,
            breakpoints=tool_breakpoints + (instructions.breakpoints if instructions else ()),
            automatic_breakpoint=parse_cache_control(envelope.get_raw("cache_control")),
            binds_thinking=bool(BINDING_MODELS.search(model) or get_path(get_value("thinking"), "block_binding")),
            has_server_side_history=thread_type == "continue",
            allows_server_edits="context_management" in envelope.fields or "compaction" in envelope.fields,
            allows_result_removal=b'"clear_tool_uses' in envelope.get_raw("context_management"),
            has_output_schema=bool(get_path(get_value("output_config"), "format") or get_value("output_format")),
            forces_tool=tool_choice == "tool",
            has_deferred_tools=has_deferred_tools,
            allows_any_tool=tool_choice not in ("tool", "none"),
            allows_tool_rounds=thread_type != "create",  # the requests that continue it could not repeat an added tool
            is_stored=thread_type == "create",
            repeats_request=bool(get_path(get_value("resumption"), "token") or get_value("fallback_credit_token")),
            **self.parse_cache_options(envelope),
        )

    def parse_item(self, raw: bytes) -> Item:
        return _parse_message(raw)

    def parse_output_limit(self, envelope: Envelope) -> int | None:
        return as_count(envelope.get_value("max_tokens"))

    def has_disabled_caching(self, envelope: Envelope) -> bool:
        """Claude Code sets breakpoints unless its user has set DISABLE_PROMPT_CACHING."""
        is_claude_code = _CLAUDE_CODE_MARKER in envelope.get_raw("system")[:_MARKER_SEARCH_BYTES]
        return is_claude_code or super().has_disabled_caching(envelope)

    def replace_parts(self, item: Item, edits: PartEdits) -> Item:
        content = self.get_content(item)
        raw_blocks = content.get_blocks()
        part_blocks = [(index, block) for index, block in enumerate(map(parse_json, raw_blocks)) if _is_part(block)]
        for part_index, (text, keep_attachments) in edits.items():
            index, block = part_blocks[part_index]
            match get_type_name(block):
                case "tool_result" if _list_loaded_tools(block) or item.parts[part_index].is_programmatic:
                    pass  # the provider needs it verbatim
                case "tool_result" | "search_result":  # a search result keeps its source and its title
                    raw_blocks[index] = ContentEditor(raw_blocks[index]).replace_text(text, keep_attachments)
                case _ if not (keep_attachments and _parse_block(block).attachment_tokens):
                    has_metadata = _is_citable(block) or (get_type_name(block) == "document" and block.get("title"))
                    replacement = _create_document(block, text) if has_metadata else content.create_text_block(text)
                    breakpoints = find_breakpoints(raw_blocks[index])
                    raw_blocks[index] = set_breakpoint(replacement, breakpoints[0]) if breakpoints else replacement
        return self._replace_blocks(item, raw_blocks)

    def append_text(self, item: Item, texts: list[str], attachments: list[bytes], as_separate_block: bool) -> Item:
        return super().append_text(item, texts, attachments, as_separate_block=True)

    def prepend_text(self, item: Item, text: str) -> Item | None:
        """Insert `text` after any `compaction` block. Tool results must come first, so it goes inside the first one."""
        if not item.accepts_text:
            return None
        content = self.get_content(item)
        raw_blocks = content.get_blocks()
        if item.role != "tool":
            index = max(_find_summary_indexes(raw_blocks), default=-1) + 1 if item.is_summary else 0
            raw_blocks.insert(index, content.create_text_block(text))
            return self._replace_blocks(item, raw_blocks)
        result = parse_json(raw_blocks[0])
        if get_type_name(result) != "tool_result" or not all(map(is_text_block, as_blocks(result.get("content")))):
            return None  # some types of block must not have text beside them
        raw_blocks[0] = ContentEditor(raw_blocks[0]).prepend_text(text)
        return self._replace_blocks(item, raw_blocks)

    def unbind_reasoning(self, item: Item, as_text: bool) -> Item:
        content = self.get_content(item)
        raw_blocks = [raw for raw in content.get_blocks() if _get_rule(parse_json(raw)).kind != "thinking"]
        if as_text and item.thinking:
            index = next(_find_summary_indexes(raw_blocks), -1) + 1
            raw_blocks.insert(index, content.create_text_block(format_thinking(item.thinking)))
        return self._replace_blocks(item, raw_blocks or [content.create_text_block(EMPTY_THINKING_TEXT)])

    def list_carried_blocks(self, compacted_items: list[Item], carried_item: Item | None) -> list[bytes]:
        """Also return a placeholder for each citable document, because a citation refers to a document by its index."""
        carried_blocks = []
        for item in compacted_items:
            is_carried = item is carried_item
            if not is_carried and b'"citations"' not in item.raw:
                continue
            for raw in self.get_content(item).get_blocks():
                block = parse_json(raw)
                if is_carried and _get_rule(block).kind == "attachment" and _parse_block(block).attachment_tokens:
                    carried_blocks.append(raw)
                elif _is_citable(block):
                    carried_blocks.append(_create_document(block, REMOVED_DOCUMENT_TEXT))
        return carried_blocks

    def select_calls(self, item: Item, call_ids: Container[str]) -> Item:
        raw_blocks = self.get_content(item).get_blocks()
        return self._replace_blocks(item, [raw for raw in raw_blocks if _get_call_id(parse_json(raw)) in call_ids])

    def replace_results(self, item: Item, call_ids: Container[str], text: str) -> Item:
        content = self.get_content(item)
        raw_blocks = [raw for raw in content.get_blocks() if _get_call_id(parse_json(raw)) not in call_ids]
        return self._replace_blocks(item, raw_blocks or [content.create_text_block(text)])

    def insert_results(self, own_results: list[Item], client_results: list[Item], call_ids: list[str]) -> list[Item]:
        """Put all the results of one turn in one message, before its other blocks."""
        own_blocks = [raw for item in own_results for raw in self.get_content(item).get_blocks()]
        own_blocks_by_id = {_get_call_id(parse_json(raw)) or "": raw for raw in own_blocks}
        first_item, *other_items = client_results
        raw_blocks = self.get_content(first_item).get_blocks()
        result_count = len(first_item.links.result_ids)
        results = insert_by_call_order(own_blocks_by_id, raw_blocks[:result_count], call_ids)
        return [self._replace_blocks(first_item, results + raw_blocks[result_count:]), *other_items]

    def encode_tool(self, tool: ToolDefinition) -> bytes:
        definition = {"name": tool.name, "description": tool.description, "input_schema": tool.parameters}
        return orjson.dumps(definition | {"defer_loading": True} if tool.is_deferred else definition)

    def insert_tool_addition(self, items: list[Item], tool: ToolDefinition) -> list[Item]:
        """Insert a system message before the first response that the model reads, or at the end if there is none."""
        start = max(find_last_index(items, lambda item: item.is_summary), 0) + 1
        response_indexes = (
            index for index in range(start, len(items)) if items[index].role == "assistant" != items[index - 1].role
        )
        index = next(response_indexes, len(items))
        block = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": tool.name}}
        return [*items[:index], self.parse_item(orjson.dumps({"role": "system", "content": [block]})), *items[index:]]

    def encode_tool_results(self, results: list[ToolResult], response: list[Item]) -> list[bytes]:
        blocks = []
        for call_id, text, attachments in results:
            content = ContentEditor(orjson.dumps({"type": "tool_result", "tool_use_id": call_id, "content": text}))
            blocks.append(content.append_blocks([attachment.raw for attachment in attachments]))
        return [ContentEditor(b'{"role":"user"}').replace_blocks(blocks)]

    def convert_attachment(self, attachment: AttachmentBlock) -> AttachmentBlock | None:
        """A citation refers to a document by its index, and the client would not know of a copy."""
        return None if _is_citable(parse_json(attachment.raw)) else attachment

    def encode_output_limit(self, envelope: Envelope, limit: int) -> dict[str, bytes]:
        """Also lower the thinking budget, which must be less than the limit and at least `MIN_THINKING_BUDGET`."""
        if get_count(envelope.get_value("thinking"), "budget_tokens") < limit:
            return super().encode_output_limit(envelope, limit)
        budget = max(limit * 3 // 4, MIN_THINKING_BUDGET)
        thinking = jsonbytes.update_members(envelope.get_raw("thinking"), (), {"budget_tokens": budget})
        return super().encode_output_limit(envelope, max(limit, budget + 1)) | {"thinking": thinking}

    def encode_static_breakpoint(self, envelope: Envelope) -> dict[str, bytes]:
        return dict(_add_static_breakpoint(envelope.get_raw("system"), envelope.get_raw("tools")))

    def edit_summary_request(self, request: ProxyRequest, instruction: str) -> bool:
        return edit_messages_request(request, instruction)

    def edit_refresh_request(self, request: ProxyRequest) -> int | None:
        return edit_messages_refresh(request)

    def parse_response(self, response: ParsedResponse, data: bytes) -> bool:
        event = jsonbytes.parse_json_or_none(data)
        event_type = get_type_name(event)
        content = get_path(event, "content")
        if error := get_path(event, "error"):
            record_error(response, error)
        if event_type == "content_block_start":
            response.has_output = True
            response.has_server_tool_use |= get_type_name(event.get("content_block")).endswith("_tool_use")
        response.has_output |= bool(content)
        response.has_terminal_event |= event_type == "message_stop"
        stop_reason = get_path(event, "stop_reason") or get_path(event, "delta", "stop_reason")
        response.finish_reason = as_text(stop_reason) or response.finish_reason
        response.is_length_limited = response.finish_reason in ("max_tokens", "model_context_window_exceeded")
        response.has_refusal = response.finish_reason == "refusal"
        for block in as_list(content) or [get_path(event, "delta")]:
            if isinstance(block, dict):
                response.append_output(block.get("text"), block.get("thinking") or block.get("partial_json"))
        if usage := get_path(event, "usage") or get_path(event, "message", "usage"):
            response.model = as_text(get_path(event, "model") or get_path(event, "message", "model")) or response.model
            parse_anthropic_usage(response, usage)
            _update_counted_prompt_tokens(response, usage)
        return False

    def rewrite_usage(self, data: bytes, prompt_tokens: int) -> bytes:
        event = jsonbytes.parse_json_or_none(data)
        for path in (("usage",), ("message", "usage")):
            usage = get_path(event, *path)
            input_tokens = as_count(get_path(usage, "input_tokens"))
            if input_tokens is not None:
                added_tokens = max(prompt_tokens - count_anthropic_prompt_tokens(usage), 0)
                return jsonbytes.update_members(data, path, {"input_tokens": input_tokens + added_tokens})
        return data

    def encode_error(self, error: CallError) -> bytes:
        error_type = _ERROR_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
        return json.dumps({"type": "error", "error": {"type": error_type, "message": str(error)}}).encode()

    def encode_error_event(self, body: bytes) -> bytes:
        return encode_event(body, name="error")

    def list_issued_ids(self, event: Any, include_response_id: bool) -> Iterator[Any]:
        message = get_path(event, "message") or event
        if include_response_id:
            yield get_path(message, "id")
        yield get_path(message, "container", "id")
        yield get_path(event, "delta", "container", "id")
        for block in [get_path(event, "content_block"), *as_list(get_path(message, "content"))]:
            if get_type_name(block).endswith("code_execution_tool_result"):
                for output in as_list(get_path(block, "content", "content")):
                    yield get_path(output, "file_id")

    def is_response_referable(self, envelope: Envelope) -> bool:
        return "thread" in envelope.fields or "diagnostics" in envelope.fields

    def _replace_blocks(self, item: Item, raw_blocks: list[bytes]) -> Item:
        return self.parse_item(self.get_content(item).replace_blocks(raw_blocks))


# Messages


def _parse_message(raw: bytes) -> Item:
    value = parse_json(raw, exact=True)
    message = value if isinstance(value, dict) else {"content": value}
    thinking_blocks = []
    blocks = []  # all the others
    parts: list[Part] = []
    calls = []
    opaque_blocks = []
    has_links = False
    for block in as_blocks(message.get("content")):
        rule = _get_rule(block)
        if rule.kind == "thinking":
            thinking_blocks.append(block)
            continue
        blocks.append(block)
        has_links |= rule.kind in ("call", "result", "server_call", "server_result")
        if rule.kind == "call":
            calls.append(parse_tool_call(block.get("id"), block.get("name"), block.get("input")))
        if _is_part(block):
            parts.append(_parse_block(block))
        elif rule.kind != "call":
            opaque_blocks.append(block)

    role = classify_role(message.get("role"), parts, assistant_role="assistant")
    links = _parse_links(blocks) if has_links else NO_LINKS
    thinking = "\n".join([as_text(block.get("thinking")) for block in thinking_blocks]).strip()
    answer_parts = tuple(parts)
    if role == "assistant":
        answer_parts, thinking = extract_inline_thinking(answer_parts, thinking)
    retention = _get_retention(message, opaque_blocks) if role == "system" else "none"
    # A server tool's result can come one message after its call, and no user message may follow a system message.
    continues_call = role == "assistant" and not set(links.call_ids).issuperset(links.result_ids)
    return Item(
        raw=raw,
        content_hash=hash_content(message | {"content": blocks}),  # agents drop old thinking
        role=role,
        parts=answer_parts,
        calls=tuple(calls),
        thinking=thinking,
        signature_bytes=len(thinking_blocks) + sum(map(count_signature_bytes, thinking_blocks)),  # nonzero if any
        opaque_tokens=sum(map(_estimate_opaque_tokens, opaque_blocks)) + LOADED_TOOL_TOKENS * len(links.loaded_tools),
        breakpoints=find_breakpoints(raw),
        follows="always" if continues_call or role == "user" else "turn",
        links=links,
        retention=retention,
        is_summary=any(map(_is_summary, opaque_blocks)),
        is_transient=retention == "optional" and message.get("clear_at") == "next_user_message",
    )


def _get_retention(message: dict[str, Any], opaque_blocks: list[Any]) -> Retention:
    """Return the retention of a system message. One that changes the request, by a block or a field, always stays."""
    changes_tools = any(_get_rule(block).retention == "distinct" for block in opaque_blocks)
    changes_settings = not message.keys() <= {"role", "content", "clear_at"}
    return "distinct" if changes_tools or changes_settings else "optional"


def _parse_links(blocks: list[Any]) -> CallLinks:
    call_ids = []
    parent_id_by_call_id = {}
    status_by_result_id = {}
    loaded_tools: list[tuple[str, str]] = []
    for block in blocks:
        call_id = _get_call_id(block)
        if call_id is None:
            continue
        if _get_rule(block).adjacency == "call":
            status_by_result_id[call_id] = block.get("status")
            loaded_tools += ((call_id, name) for name in _list_loaded_tools(block))
        else:
            call_ids.append(call_id)
            if parent_id := as_text(get_path(block, "caller", "tool_id")):
                parent_id_by_call_id[call_id] = parent_id
    return CallLinks(
        call_ids=tuple(call_ids),
        result_ids=tuple(status_by_result_id),
        open_ids=tuple(call_id for call_id, status in status_by_result_id.items() if status == "running"),
        parent_ids=tuple(parent_id_by_call_id.values()),
        programmatic_ids=tuple(parent_id_by_call_id),
        loaded_tools=tuple(loaded_tools),
    )


# Blocks


def _get_rule(block: Any) -> TypeRule:
    """Return the rule for `block`. An unknown block is never edited, and pairs with others by its ids."""
    if rule := MESSAGES_BLOCKS.get(get_type_name(block)):
        return rule
    if get_path(block, "tool_use_id"):
        return _SERVER_RESULT_RULE
    return _SERVER_CALL_RULE if get_path(block, "id") else _UNKNOWN_RULE


def _is_part(block: Any) -> bool:
    return is_text_block(block) or (_get_rule(block).is_editable and get_type_name(block) != "text")


def _is_summary(block: Any) -> bool:
    """A `compaction` block without content records a failed compaction, and has no effect."""
    return _get_rule(block).adjacency == "start" and bool(block.get("content"))


def _is_citable(block: Any) -> bool:
    return get_type_name(block) == "document" and bool(get_path(block, "citations", "enabled"))


def _find_summary_indexes(raw_blocks: list[bytes]) -> Iterator[int]:
    return (index for index, raw in enumerate(raw_blocks) if _is_summary(parse_json(raw)))


def _get_call_id(block: Any) -> str | None:
    """Return the id of the call that `block` makes or answers, or None."""
    rule = _get_rule(block)
    if rule.adjacency == "call":
        return as_text(block.get("tool_use_id"))
    return as_text(block.get("id")) if rule.kind in ("call", "server_call") else None


def _list_loaded_tools(result: Any) -> list[str]:
    """Return the names of the deferred tools that the block `result` loads."""
    content = get_path(result, "content")
    blocks = as_list(content) or as_list(get_path(content, "tool_references"))
    return [as_text(block.get("tool_name")) for block in blocks if _get_rule(block).kind == "tool_reference"]


def _parse_block(block: Any) -> Part:
    type_name = get_type_name(block)
    if type_name == "tool_result":
        part = parse_part("" if _list_loaded_tools(block) else block.get("content"), as_text(block.get("tool_use_id")))
        is_error = block.get("is_error") is True or block.get("status") == "failed"
        return part._replace(is_error=True) if is_error else part
    if is_text_block(block) or type_name == "search_result":
        return parse_part(block.get("text") or block.get("content"))
    if get_path(block, "source", "type") in ("text", "content"):  # a document that is only text
        return parse_part(get_path(block, "source", "data") or get_path(block, "source", "content"))
    return Part("", (media.estimate_attachment_tokens(block),))


def _estimate_opaque_tokens(block: Any) -> int:
    return _get_rule(block).estimate_tokens(len(orjson.dumps(block)), BYTES_PER_TOKEN)


def _create_document(original: dict[str, Any], text: str) -> bytes:
    """Return a document block with the metadata of `original` and the content `text`."""
    metadata = {key: original[key] for key in ("type", "title", "context", "citations") if key in original}
    return orjson.dumps(metadata | {"source": {"type": "text", "media_type": "text/plain", "data": text}})


# Other fields


@lru_cache(maxsize=32)
def _parse_tools(tools: bytes) -> tuple[bytes, tuple[str, ...], bool]:
    """Return the part of the array `tools` that is in the prompt, its breakpoints, and whether others are deferred."""
    raw_tools = jsonbytes.split_array(tools) if b'"defer_loading"' in tools else []
    loaded_tools = [raw for raw in raw_tools if not _is_deferred(raw)]
    if raw_tools:
        tools = jsonbytes.join_array(loaded_tools)
    return tools, find_breakpoints(tools), len(loaded_tools) < len(raw_tools)


@lru_cache(maxsize=32)
def _add_static_breakpoint(system: bytes, tools: bytes) -> dict[str, bytes]:
    """Return the field `system` with a breakpoint at its end or, without a system prompt, the field `tools`."""
    if message := ContentEditor(b'{"content":%b}' % (system or b"null")).add_breakpoint("5m", before_last_text=False):
        return {"system": jsonbytes.get_member(message, "content")}
    raw_tools = jsonbytes.split_array(tools)
    index = find_last_index(raw_tools, lambda raw: raw.startswith(b"{") and not _is_deferred(raw))
    if index < 0:
        return {}
    raw_tools[index] = set_breakpoint(raw_tools[index], "5m")
    return {"tools": jsonbytes.join_array(raw_tools)}


def _is_deferred(raw_tool: bytes) -> bool:
    return bool(get_path(jsonbytes.parse_json_or_none(raw_tool), "defer_loading"))


def _update_counted_prompt_tokens(response: ParsedResponse, usage: Any) -> None:
    """Set the size of the prompt alone. If server tools ran, the top-level counts are sums over several passes."""
    server_tool_counts = get_path(usage, "server_tool_use")
    response.has_server_tool_use |= isinstance(server_tool_counts, dict) and any(server_tool_counts.values())
    if iterations := list_iterations(usage, "message"):
        if not response.counted_prompt_tokens:
            response.counted_prompt_tokens = count_anthropic_prompt_tokens(iterations[0]) or None
    elif response.usage and not response.has_server_tool_use:  # a gateway's first event may hold only an estimate
        response.counted_prompt_tokens = response.usage.prompt_tokens or None
