"""Merging Gemini responses. Each event of a stream has the shape of a whole response, with only the new parts."""

from typing import Any

from trimtab.formats import jsonbytes
from trimtab.formats.base import EMPTY_RESPONSE_TEXT, ResponseMerger
from trimtab.formats.framing import encode_event
from trimtab.formats.gemini_parts import (
    create_message,
    create_text_part,
    get_field,
    get_rule,
    get_signature,
    set_parts,
    set_placeholder_signature,
    split_parts,
)
from trimtab.formats.jsonbytes import as_list, get_path, parse_json


def get_response_path(event: Any) -> tuple[str, ...]:
    """Return the path of the response in the parsed `event`. Code Assist wraps it."""
    return ("response",) if isinstance(get_path(event, "response"), dict) else ()


class _Chunk:
    """A response or an event that has a candidate. Only its first candidate is read and edited."""

    def __init__(self, data: bytes, path: tuple[str, ...]) -> None:
        self._data = jsonbytes.to_strict_json(data.strip())
        self._path = path
        self._body = jsonbytes.get_member(self._data, *path) if path else self._data
        self._candidate = jsonbytes.split_array(jsonbytes.get_member(self._body, "candidates"))[0]
        self._content = jsonbytes.get_member(self._candidate, "content")
        self.raw_parts = split_parts(self._content)
        self.is_final = bool(jsonbytes.parse_json_or_none(jsonbytes.get_member(self._candidate, "finishReason")))

    def encode_with_parts(self, raw_parts: list[bytes], *, keeps_finish_reason: bool = True) -> bytes:
        content = self._content if self._content.startswith(b"{") else b'{"role":"model"}'
        candidate = jsonbytes.splice_members(self._candidate, {"content": set_parts(content, raw_parts)})
        if not keeps_finish_reason:
            candidate = jsonbytes.remove_member(candidate, "finishReason")
        body = jsonbytes.splice_members(self._body, {"candidates": jsonbytes.join_array([candidate])})
        return jsonbytes.splice_members(self._data, dict.fromkeys(self._path, body)) if self._path else body


def _parse_chunk(data: bytes) -> _Chunk | None:
    event = jsonbytes.parse_json_or_none(data)
    path = get_response_path(event)
    candidates = as_list(get_path(event, *path, "candidates"))
    return _Chunk(data, path) if candidates and isinstance(candidates[0], dict) else None


class GeminiMerger(ResponseMerger):
    def __init__(self, *tool_names: str) -> None:
        self._merged_parts: list[bytes] = []  # the client's parts of all non-streaming rounds
        self._has_client_output = False
        super().__init__(*tool_names)

    def _reset_round(self) -> None:
        self._round_parts: list[bytes] = []
        self._has_client_call = False
        self._has_removed_call = False
        self._has_removed_signature = False
        self._final_chunk: _Chunk | None = None
        self._final_parts: list[bytes] = []  # the client's parts of `_final_chunk`, if it does not have them yet
        self._trailing_events: list[bytes] = []

    def filter_event(self, event: bytes, data: bytes) -> list[bytes]:
        if self._final_chunk and data:
            self._trailing_events.append(event)
            return []
        if not (chunk := _parse_chunk(data)):
            return [event]
        client_parts = self._admit_parts(chunk.raw_parts)
        if not self.has_internal_call:
            return [event]
        if chunk.is_final:
            self._final_chunk = chunk
            if self._has_client_call or not self._has_removed_call:  # no round follows
                self._final_parts, client_parts = client_parts, []
        return [encode_event(chunk.encode_with_parts(client_parts, keeps_finish_reason=False))] if client_parts else []

    def flush_events(self) -> list[bytes]:
        if not self._final_chunk:
            return []
        # The SDKs drop a turn from their history if one of its events has no parts.
        raw_parts = [*self._final_parts, *self._list_placeholder_parts()] or [create_text_part("")]
        return [encode_event(self._final_chunk.encode_with_parts(raw_parts)), *self._trailing_events]

    def filter_body(self, body: bytes) -> bytes:
        if not (chunk := _parse_chunk(body)):
            return body
        client_parts = self._admit_parts(chunk.raw_parts)
        if not self.has_internal_call:
            return body
        self._merged_parts += client_parts
        return chunk.encode_with_parts([*self._merged_parts, *self._list_placeholder_parts()])

    def get_round_elements(self) -> list[bytes]:
        raw_parts = _join_text_parts(self._round_parts)
        return [create_message("model", raw_parts)] if raw_parts else []

    def _admit_parts(self, raw_parts: list[bytes]) -> list[bytes]:
        """Record new parts of the current round, and return those that the client receives."""
        self._round_parts += raw_parts
        client_parts = []
        for raw in raw_parts:
            part = parse_json(raw)
            kind = get_rule(part).kind
            if kind == "call" and get_field(part, "functionCall", "name") in self.tool_names:
                self.has_internal_call = self._has_removed_call = True
                self._has_removed_signature |= bool(get_signature(part))
                continue
            is_empty = kind == "text" and not part["text"]
            if is_empty and self._has_removed_call:
                continue
            # Of parallel calls only the first is signed, and the client's copy must be valid without Trimtab's.
            lacks_signature = self._has_removed_signature and not (self._has_client_call or get_signature(part))
            client_parts.append(set_placeholder_signature(raw) if kind == "call" and lacks_signature else raw)
            self._has_client_call |= kind == "call"
            self._has_client_output |= kind != "thinking" and not is_empty
        return client_parts

    def _list_placeholder_parts(self) -> list[bytes]:
        return [] if self._has_client_output else [create_text_part(EMPTY_RESPONSE_TEXT)]


def _join_text_parts(raw_parts: list[bytes]) -> list[bytes]:
    """Join the fragments of each streamed text or thought into one part, which has at most one signature."""
    groups: list[list[tuple[bytes, Any]]] = []
    is_group_signed = False
    for raw in raw_parts:
        part = parse_json(raw)
        is_signed = bool(get_signature(part))
        if get_path(part, "text") == "" and not is_signed and get_rule(part).kind in ("text", "thinking"):
            continue
        if groups and _continues_text(groups[-1][-1][1], part) and not (is_signed and is_group_signed):
            groups[-1].append((raw, part))
            is_group_signed |= is_signed
        else:
            groups.append([(raw, part)])
            is_group_signed = is_signed
    return list(map(_join_fragments, groups))


def _continues_text(previous_part: Any, part: Any) -> bool:
    kind = get_rule(part).kind
    has_texts = all(isinstance(get_path(each, "text"), str) for each in (previous_part, part))
    return has_texts and kind in ("text", "thinking") and kind == get_rule(previous_part).kind


def _join_fragments(fragments: list[tuple[bytes, Any]]) -> bytes:
    raw = next((raw for raw, part in fragments if get_signature(part)), fragments[0][0])
    if len(fragments) == 1:
        return raw
    return jsonbytes.update_members(raw, (), {"text": "".join(part["text"] for _, part in fragments)})
