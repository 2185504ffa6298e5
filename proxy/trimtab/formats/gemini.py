"""Gemini's `generateContent`, on AI Studio, Vertex AI and Code Assist. One message holds many parts.

All the results of one response are in one user message. Recent models reject a part that follows them there, so text
for such a message goes inside a result.
"""

import json
from collections.abc import Iterable
from functools import lru_cache
from typing import Any

import orjson

from trimtab.errors import CallError
from trimtab.formats import jsonbytes, media
from trimtab.formats.attachments import ATTACHMENTS_CAPTION, AttachmentBlock, ToolResult
from trimtab.formats.base import ApiFormat, PartEdits
from trimtab.formats.call_pairing import derive_call_id
from trimtab.formats.content import (
    EMPTY_THINKING_TEXT,
    SEPARATOR_TEXT,
    format_thinking,
    hash_content,
    parse_tool_call,
)
from trimtab.formats.envelope import Envelope
from trimtab.formats.gemini_merger import GeminiMerger, get_response_path
from trimtab.formats.gemini_parts import (
    BLOCK_REASONS,
    CALLING_MODES,
    FINISH_REASONS,
    PLACEHOLDER_SIGNATURE,
    as_repeated,
    create_message,
    create_text_part,
    find_key,
    get_enum_name,
    get_field,
    get_rule,
    get_signature,
    parse_result,
    remove_signature,
    replace_result,
    set_parts,
    split_parts,
    split_repeated,
)
from trimtab.formats.gemini_proxy_request import SCHEMA_FIELDS, edit_gemini_request, set_gemini_output_limit
from trimtab.formats.items import (
    Item,
    ParsedResponse,
    Part,
    RequestOptions,
    ToolCall,
    ToolDefinition,
    Usage,
    classify_role,
)
from trimtab.formats.jsonbytes import as_count, as_dict, as_list, as_text, get_count, get_path, parse_json
from trimtab.formats.proxy_request import ProxyRequest
from trimtab.formats.upstream_errors import record_error

BYTES_PER_TOKEN = 4  # of an opaque part

_ERROR_STATUSES = {
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    429: "RESOURCE_EXHAUSTED",
}
_REFUSAL_REASONS = ("SAFETY", "RECITATION", "BLOCKLIST", "PROHIBITED_CONTENT", "SPII", "MODEL_ARMOR")
_SERVICE_TIERS = ("priority", "flex")


class GeminiFormat(ApiFormat):
    name = "gemini"
    operation_name = "generate_content"
    history_field = "contents"
    wrapper_fields = ("request", "generateContentRequest", "generate_content_request")  # Code Assist, `countTokens`
    output_limit_fields = ()  # it is inside `generationConfig`
    cache_fields = ("toolConfig", "tool_config")
    merger_class = GeminiMerger
    alternates_roles = True
    pairs_results_by_order = True
    allows_server_key = False

    def parse_options(self, envelope: Envelope) -> RequestOptions:
        config = _get_request_field(envelope, "generationConfig")
        calling_config = get_field(_get_request_field(envelope, "toolConfig"), "functionCallingConfig")
        mode = get_enum_name(get_field(calling_config, "mode"), CALLING_MODES)
        allowed_names = as_list(get_field(calling_config, "allowedFunctionNames"))
        system = envelope.get_raw(find_key(envelope.fields, "systemInstruction"))
        tools = envelope.get_raw("tools")
        has_one_candidate = get_field(config, "candidateCount") in (None, 1)
        streams_arguments = get_field(calling_config, "streamFunctionCallArguments")
        has_output_schema = get_field(config, "responseMimeType") not in (None, "text/plain") or any(
            get_field(config, field) for field in SCHEMA_FIELDS
        )
        return RequestOptions(
            model=as_text(envelope.get_value("model") or envelope.get_outer_value("model")).rpartition("/")[2],
            output_limit=self.parse_output_limit(envelope),
            schemas=tools,
            instructions=self.create_system_item(system) if system.startswith(b"{") else None,
            has_server_side_history=bool(_get_request_field(envelope, "cachedContent")),
            has_output_schema=has_output_schema,
            forces_tool=mode == "ANY" and len(allowed_names) == 1,
            allows_any_tool=mode != "NONE" and not allowed_names,
            # Some models reject a function beside a built-in tool, so one is added only to other functions.
            allows_tool_rounds=has_one_candidate and not streams_arguments and _declares_functions(tools),
            repeats_request=bool(_get_request_field(envelope, "continuationToken")),
            **self.parse_cache_options(envelope),
        )

    def parse_item(self, raw: bytes) -> Item:
        return _parse_message(raw)

    def parse_output_limit(self, envelope: Envelope) -> int | None:
        return as_count(get_field(_get_request_field(envelope, "generationConfig"), "maxOutputTokens")) or None

    def create_user_item(self, text: str) -> Item:
        return self.parse_item(create_message("user", [create_text_part(text)] if text else []))

    def create_system_item(self, content: bytes) -> Item:
        return _parse_system_instruction(content)

    def replace_parts(self, item: Item, edits: PartEdits) -> Item:
        raw_parts = split_parts(item.raw)
        indexes = [index for index, raw in enumerate(raw_parts) if get_rule(parse_json(raw)).is_editable]
        for part_index, (text, keep_attachments) in edits.items():
            index, part = indexes[part_index], item.parts[part_index]
            if part.call_id is not None:
                raw_parts[index] = replace_result(raw_parts[index], text, keep_attachments)
            elif not (keep_attachments and part.attachment_tokens):
                raw_parts[index] = create_text_part(text)
        return self._replace_raw_parts(item, raw_parts)

    def append_text(self, item: Item, texts: list[str], attachments: list[bytes], as_separate_block: bool) -> Item:
        return self._replace_raw_parts(item, [*split_parts(item.raw), *map(create_text_part, texts), *attachments])

    def prepend_text(self, item: Item, text: str) -> Item | None:
        for index, part in enumerate(item.parts):
            if part.call_id is not None:
                return self.replace_parts(item, {index: (f"{text}\n\n{part.text}", True)})
        return self._replace_raw_parts(item, [create_text_part(text), *split_parts(item.raw)])

    def add_breakpoint(self, item: Item, ttl: str, before_last_text: bool) -> Item | None:
        return None

    def unbind_reasoning(self, item: Item, as_text: bool) -> Item:
        raw_parts = [remove_signature(raw) for raw in split_parts(item.raw) if not _is_thinking(parse_json(raw))]
        if as_text and item.thinking:
            raw_parts.insert(0, create_text_part(format_thinking(item.thinking)))
        return self._replace_raw_parts(item, raw_parts or [create_text_part(EMPTY_THINKING_TEXT)])

    def list_carried_blocks(self, compacted_items: list[Item], carried_item: Item | None) -> list[bytes]:
        raw_parts = split_parts(carried_item.raw) if carried_item else []
        return [raw for raw in raw_parts if get_rule(parse_json(raw)).kind == "attachment"]

    def insert_results(self, own_results: list[Item], client_results: list[Item], call_ids: list[str]) -> list[Item]:
        """Put all the results of one turn in one message."""
        unplaced_results = [
            (part.call_id or "", raw)  # only a prefix of the call's id
            for item in own_results
            for part, raw in zip(item.parts, split_parts(item.raw), strict=True)
        ]
        first_item, *other_items = client_results
        raw_parts = split_parts(first_item.raw)
        for index, call_id in enumerate(call_ids):
            if unplaced_results and call_id.startswith(unplaced_results[0][0]):
                raw_parts.insert(index, unplaced_results.pop(0)[1])
        return [self._replace_raw_parts(first_item, raw_parts), *other_items]

    def adapt_results(self, response: list[Item], client_results: list[Item]) -> list[Item]:
        """Clients give their own id to a call that has none, and repeat it in the result."""
        return [_remove_unknown_ids(item, tuple(response)) for item in client_results]

    def encode_tool(self, tool: ToolDefinition) -> bytes:
        return b'{"functionDeclarations":[%b]}' % _encode_declaration(tool)

    def append_tool(self, tools: bytes, tool: ToolDefinition) -> bytes:
        """Add `tool` to the client's last group of functions, because Vertex AI may reject a second group."""
        groups = jsonbytes.split_array(tools)
        for index in reversed(range(len(groups))):
            members = jsonbytes.split_object(groups[index])
            key = find_key(members, "functionDeclarations")
            if declarations := split_repeated(members.get(key, b"")):
                declarations += [_encode_declaration(tool)]
                groups[index] = jsonbytes.splice_members(groups[index], {key: jsonbytes.join_array(declarations)})
                return jsonbytes.join_array(groups)
        return super().append_tool(tools, tool)

    def encode_tool_results(self, results: list[ToolResult], response: list[Item]) -> list[bytes]:
        """A result repeats the name of its call, and the id only if the model sent one."""
        calls = _list_function_calls(response)
        raw_parts = []
        for call_id, text, _ in results:
            call = calls.pop([_parse_call(call).id for call in calls].index(call_id))
            header = {key: value for key, value in call.items() if key in ("id", "name")}
            raw_parts.append(orjson.dumps({"functionResponse": header | {"response": {"output": text}}}))
        elements = [create_message("user", raw_parts)]
        if attachments := [attachment.raw for result in results for attachment in result.attachments]:
            elements.append(create_message("model", [create_text_part(SEPARATOR_TEXT)]))
            elements.append(create_message("user", [create_text_part(ATTACHMENTS_CAPTION), *attachments]))
        return elements

    def accepts_in_result(self, attachment: AttachmentBlock) -> bool:
        """Only some models accept an attachment inside a function response."""
        return False

    def encode_output_limit(self, envelope: Envelope, limit: int) -> dict[str, bytes]:
        if not self.parse_output_limit(envelope):
            return {}
        field = find_key(envelope.fields, "generationConfig")
        key = find_key(envelope.get_value(field), "maxOutputTokens")
        return {field: jsonbytes.update_members(envelope.get_raw(field), (), {key: limit})}

    def edit_summary_request(self, request: ProxyRequest, instruction: str) -> bool:
        return edit_gemini_request(request, instruction)

    def limit_summary_output(self, request: ProxyRequest, output_limit: int) -> None:
        set_gemini_output_limit(request, output_limit)

    def parse_response(self, response: ParsedResponse, data: bytes) -> bool:
        event = jsonbytes.parse_json_or_none(data)
        if error := get_path(event, "error"):
            record_error(response, error)
        body = get_path(event, *get_response_path(event))
        for candidate in as_list(get_path(body, "candidates")):
            _parse_candidate(response, candidate)
        if block_reason := get_enum_name(get_path(body, "promptFeedback", "blockReason"), BLOCK_REASONS):
            response.finish_reason, response.has_refusal = block_reason, True
        if get_count(body, "usageMetadata", "promptTokenCount"):
            response.model = as_text(body.get("modelVersion")) or response.model
            _parse_usage(response, body["usageMetadata"])
        return False

    def rewrite_usage(self, data: bytes, prompt_tokens: int) -> bytes:
        event = jsonbytes.parse_json_or_none(data)
        path = (*get_response_path(event), "usageMetadata")
        if not (counted_tokens := get_count(event, *path, "promptTokenCount")):
            return data
        total_tokens = max(get_count(event, *path, "totalTokenCount") - counted_tokens, 0) + prompt_tokens
        return jsonbytes.update_members(
            data, path, {"promptTokenCount": prompt_tokens, "totalTokenCount": total_tokens}
        )

    def encode_error(self, error: CallError) -> bytes:
        status = _ERROR_STATUSES.get(error.status, "INVALID_ARGUMENT" if error.status < 500 else "UNAVAILABLE")
        return json.dumps({"error": {"code": error.status, "message": str(error), "status": status}}).encode()

    def encode_error_event(self, body: bytes) -> bytes:
        """Gemini ends a failed stream with bare JSON, and the JavaScript SDK detects an error in no other form."""
        return body.strip() + b"\n\n"

    def _replace_raw_parts(self, item: Item, raw_parts: list[bytes]) -> Item:
        return self.parse_item(set_parts(item.raw, raw_parts))


# Requests


def _get_request_field(envelope: Envelope, name: str) -> Any:
    return envelope.get_value(find_key(envelope.fields, name))


def _encode_declaration(tool: ToolDefinition) -> bytes:
    return orjson.dumps({"name": tool.name, "description": tool.description, "parametersJsonSchema": tool.parameters})


@lru_cache(maxsize=32)
def _declares_functions(tools: bytes) -> bool:
    return any(get_field(tool, "functionDeclarations") for tool in as_list(jsonbytes.parse_json_or_none(tools)))


@lru_cache(maxsize=64)  # it is the same on every call
def _parse_system_instruction(content: bytes) -> Item:
    return _parse_message(create_message("system", split_parts(content)))


def _list_function_calls(items: Iterable[Item]) -> list[dict[str, Any]]:
    parts = (part for item in items if item.calls for part in as_repeated(parse_json(item.raw).get("parts")))
    return [get_field(part, "functionCall") for part in parts if get_rule(part).kind == "call"]


@lru_cache(maxsize=128)
def _remove_unknown_ids(item: Item, response: tuple[Item, ...]) -> Item:
    """Return `item` without the `id` of each function response, unless a call in `response` has that id."""
    known_ids = [None, *(call.get("id") for call in _list_function_calls(response))]

    def remove_unknown_id(raw_part: bytes) -> bytes:
        part = parse_json(raw_part)
        if get_field(part, "functionResponse", "id") in known_ids:
            return raw_part
        field = find_key(part, "functionResponse")
        function_response = jsonbytes.remove_member(jsonbytes.get_member(raw_part, field), "id")
        return jsonbytes.splice_members(raw_part, {field: function_response})

    raw_parts = split_parts(item.raw)
    edited_parts = list(map(remove_unknown_id, raw_parts))
    return item if edited_parts == raw_parts else _parse_message(set_parts(item.raw, edited_parts))


def _parse_call(function_call: dict[str, Any]) -> ToolCall:
    """The call's own `id` is optional, and clients add or drop it, so Trimtab derives another."""
    call = parse_tool_call("", function_call.get("name"), function_call.get("args"))
    return call._replace(id=derive_call_id(call))


def _is_thinking(part: Any) -> bool:
    """A stream may deliver a signature on a part with empty text."""
    kind = get_rule(part).kind
    return kind == "thinking" or (kind == "text" and not part["text"])


def _parse_message(raw: bytes) -> Item:
    message = as_dict(parse_json(raw, exact=True))
    all_parts = as_repeated(message.get("parts"))
    parts: list[Part] = []
    calls = []
    thinking_texts = []
    opaque_tokens = 0
    for part in all_parts:
        rule = get_rule(part)
        match rule.kind:
            case "thinking":
                thinking_texts.append(as_text(part.get("text")))
            case "text":
                parts.append(Part(part["text"]))
            case "attachment":
                parts.append(Part("", (media.estimate_attachment_tokens(part),)))
            case "call":
                calls.append(_parse_call(get_field(part, "functionCall")))
            case "result":
                parts.append(parse_result(get_field(part, "functionResponse")))
            case _:
                opaque_tokens += rule.estimate_tokens(len(orjson.dumps(part)), BYTES_PER_TOKEN)
    signatures = [signature for signature in map(get_signature, all_parts) if signature != PLACEHOLDER_SIGNATURE]
    role = classify_role(message.get("role"), parts, assistant_role="model")
    # Agents drop old thinking and signatures.
    hashed_parts = [_omit_signature(part) for part in all_parts if not _is_thinking(part)]
    return Item(
        raw=raw,
        content_hash=hash_content({"role": role, "content": hashed_parts}),
        role=role,
        parts=tuple(parts),
        calls=tuple(calls),
        thinking="\n".join(thinking_texts).strip(),
        signature_bytes=sum(map(len, signatures)),
        opaque_tokens=opaque_tokens,
        follows="turn",
    )


def _omit_signature(part: Any) -> Any:
    return part | {find_key(part, "thoughtSignature"): None} if isinstance(part, dict) else part


# Responses


def _parse_candidate(response: ParsedResponse, candidate: Any) -> None:
    for part in as_list(get_path(candidate, "content", "parts")):
        response.has_output = True
        match get_rule(part).kind:
            case "text":
                response.append_output(text=part["text"])
            case "thinking":
                response.append_output(reasoning=part.get("text"))
            case "call":
                response.append_output(reasoning=orjson.dumps(get_field(part, "functionCall", "args") or {}).decode())
    finish_reason = get_enum_name(get_path(candidate, "finishReason"), FINISH_REASONS)
    index = get_count(candidate, "index")
    response.finished_by_choice[index] = bool(finish_reason) or response.finished_by_choice.get(index, False)
    response.finish_reason = finish_reason or response.finish_reason
    response.is_length_limited |= finish_reason == "MAX_TOKENS"
    response.has_refusal |= finish_reason.endswith(_REFUSAL_REASONS)


def _parse_usage(response: ParsedResponse, usage: dict[str, Any]) -> None:
    """Every event of a stream may have counts, but only those from the end of the response on are final."""
    prompt_tokens = get_count(usage, "promptTokenCount")
    tool_tokens = get_count(usage, "toolUsePromptTokenCount")  # the results of built-in tools, billed as input
    tier_names = f"{usage.get('serviceTier')} {usage.get('trafficType')}".lower()
    response.has_server_tool_use |= tool_tokens > 0
    response.reports_cached_tokens = True  # a count of zero is omitted
    response.usage = Usage(
        prompt_tokens=as_count(prompt_tokens + tool_tokens) or 0,
        cached_tokens=get_count(usage, "cachedContentTokenCount"),
        output_tokens=as_count(get_count(usage, "candidatesTokenCount") + get_count(usage, "thoughtsTokenCount")) or 0,
        service_tiers=tuple(tier for tier in _SERVICE_TIERS if tier in tier_names),
    )
    if response.finish_reason:
        response.counted_prompt_tokens = prompt_tokens
