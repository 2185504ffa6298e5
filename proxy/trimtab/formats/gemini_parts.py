"""The parts of a Gemini message. A part has no `type`: the name of its data field says what it is.

The API accepts each field in camelCase and in snake_case, and one object in place of an array with one element.
"""

import re
from collections.abc import Iterable
from functools import cache
from typing import Any

import orjson

from trimtab.formats import jsonbytes, media
from trimtab.formats.call_pairing import derive_name_id
from trimtab.formats.content import ATTACHMENT_RULE, CALL_RULE, TEXT_RESULT_RULE, TEXT_RULE, THINKING_RULE, TypeRule
from trimtab.formats.items import Part
from trimtab.formats.jsonbytes import as_dict, as_list, as_text, get_path

PLACEHOLDER_SIGNATURE = "skip_thought_signature_validator"  # Google's documented value for a call that has none

# Enums, by number. The later numbers differ between AI Studio and Vertex AI.
CALLING_MODES = ("", "AUTO", "ANY", "NONE")
MODALITIES = ("", "TEXT")
FINISH_REASONS = ("", "STOP", "MAX_TOKENS", "SAFETY", "RECITATION", "OTHER")
BLOCK_REASONS = ("", "SAFETY", "OTHER")

GEMINI_PARTS = {
    "functionCall": CALL_RULE,
    "functionResponse": TEXT_RESULT_RULE,
    "inlineData": ATTACHMENT_RULE,
    "fileData": ATTACHMENT_RULE,
    "executableCode": TypeRule("server_call"),
    "codeExecutionResult": TypeRule("server_result"),
    "toolCall": TypeRule("server_call"),
    "toolResponse": TypeRule("server_result"),
    "text": TEXT_RULE,
}
_UNKNOWN_RULE = TypeRule("opaque", "capped")


# Fields


@cache
def _to_snake_case(name: str) -> str:
    return re.sub("[A-Z]", lambda letter: f"_{letter[0].lower()}", name)


def find_key(members: Iterable[str], name: str) -> str:
    """Return the spelling of the camelCase `name` that is among `members`, or else `name`."""
    return _to_snake_case(name) if _to_snake_case(name) in members else name


def get_field(value: Any, *path: str) -> Any:
    """Return the value at a path of camelCase names in either spelling, or None."""
    for name in path:
        value = get_path(value, find_key(as_dict(value), name))
    return value


def get_enum_name(value: Any, names: tuple[str, ...]) -> str:
    """Return the name of an enum's `value`, which Google's REST clients exchange as its index in `names`."""
    if type(value) is int:
        return names[value] if 0 <= value < len(names) else str(value)
    return as_text(value).upper()


def as_repeated(value: Any) -> list[Any]:
    return [value] if isinstance(value, dict) else as_list(value)


def split_repeated(raw: bytes) -> list[bytes]:
    return [raw] if raw.startswith(b"{") else jsonbytes.split_array(raw)


def split_parts(container: bytes) -> list[bytes]:
    """Return the parts of a message or a function response."""
    return split_repeated(jsonbytes.get_member(container, "parts")) if container.startswith(b"{") else []


def set_parts(container: bytes, raw_parts: list[bytes]) -> bytes:
    container = container if container.startswith(b"{") else b'{"role":"user"}'
    return jsonbytes.splice_members(container, {"parts": jsonbytes.join_array(raw_parts)})


def create_text_part(text: str) -> bytes:
    return orjson.dumps({"text": text})


def create_message(role: str, raw_parts: list[bytes]) -> bytes:
    return set_parts(orjson.dumps({"role": role}), raw_parts)


# Parts


def get_rule(part: Any) -> TypeRule:
    if get_path(part, "thought") is True:
        return THINKING_RULE
    for name, rule in GEMINI_PARTS.items():
        if isinstance(get_field(part, name), str if rule is TEXT_RULE else dict):
            return rule
    return _UNKNOWN_RULE


def get_signature(part: Any) -> str:
    return as_text(get_field(part, "thoughtSignature"))


def remove_signature(raw_part: bytes) -> bytes:
    """Return `raw_part` without its signature. A call gets `PLACEHOLDER_SIGNATURE`, because it may require one."""
    part = jsonbytes.parse_json(raw_part)
    if not get_signature(part):
        return raw_part
    if get_rule(part).kind == "call":
        return set_placeholder_signature(raw_part)
    return jsonbytes.remove_member(raw_part, find_key(part, "thoughtSignature"))


def set_placeholder_signature(raw_part: bytes) -> bytes:
    key = find_key(jsonbytes.find_member_spans(raw_part), "thoughtSignature")
    return jsonbytes.update_members(raw_part, (), {key: PLACEHOLDER_SIGNATURE})


# Function responses. The result is an object, which usually wraps one string.


def parse_result(function_response: dict[str, Any]) -> Part:
    result = function_response.get("response")
    key = _find_text_key(result)
    text = orjson.dumps(result).decode() if result and key is None else as_text(get_path(result, key or ""))
    attachment_tokens = tuple(map(media.estimate_attachment_tokens, as_repeated(function_response.get("parts"))))
    call_id = derive_name_id(as_text(function_response.get("name")))
    return Part(text, attachment_tokens, call_id, is_error=bool(get_path(result, "error")))


def replace_result(raw_part: bytes, text: str, keep_attachments: bool) -> bytes:
    """Return the function response `raw_part` with the result `text`."""
    part = jsonbytes.parse_json(raw_part)
    field = find_key(part, "functionResponse")
    result = part[field].get("response")
    key = _find_text_key(result) or ("error" if get_path(result, "error") else "output")
    function_response = jsonbytes.update_members(jsonbytes.get_member(raw_part, field), (), {"response": {key: text}})
    if not keep_attachments:
        function_response = jsonbytes.remove_member(function_response, "parts")
    return jsonbytes.splice_members(raw_part, {field: function_response})


def _find_text_key(result: Any) -> str | None:
    """Return the only key of `result`, if its value is a string."""
    members = as_dict(result)
    return next((key for key, value in members.items() if type(value) is str), None) if len(members) == 1 else None
