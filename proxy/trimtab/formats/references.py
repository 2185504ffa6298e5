"""The ids of provider-side objects, such as stored responses and files, that a request refers to or a response issues.

Under the server's API key these decide what a caller may access, and the provider's JSON parser may differ from
Trimtab's. Keys are therefore compared without case and underscores, and an object that repeats a key is rejected.
"""

import hashlib
import json
import re
from collections.abc import Container, Iterator, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from cachetools import LRUCache, cached

from trimtab.errors import CallError
from trimtab.formats import jsonbytes
from trimtab.formats.base import ApiFormat
from trimtab.formats.envelope import Envelope, create_invalid_json_error, parse_envelope
from trimtab.formats.items import Item
from trimtab.formats.jsonbytes import Span, as_text
from trimtab.locks import create_fork_safe_lock

CACHE_BYTES = 32 << 20
CACHE_ENTRY_BYTES = 300  # approximate overhead of a cache entry, and of each reference in it


def normalize_key(key: str) -> str:
    return key.casefold().replace("_", "")


def _normalize_keys(*keys: str) -> frozenset[str]:
    return frozenset(map(normalize_key, keys))


# At any depth, each of these holds an id, a list of ids, or an object with an `id`.
_ID_KEYS = _normalize_keys(
    *("previous_response_id", "comparison_response_id", "previous_message_id", "approval_request_id"),
    *("conversation", "conversation_id", "thread_id", "assistant_id", "agent_id", "prompt_id", "cached_content"),
    *("file_id", "file_ids", "vector_store_ids", "library_ids", "collection_ids"),
    *("container", "container_id", "skill_id", "tunnel_id", "user_profile_id", "workspace_id"),
)
_OBJECT_KEYS = _normalize_keys("prompt", "audio", "voice")  # a reference only as an object with an `id`
_URL_KEYS = _normalize_keys("url", "image_url", "file_url", "video_url", "file_uri", "file_data")
_STORED_FILE_URL = re.compile(
    r"\s*(?:(?:ms|fileid|gs|s3|oss)://|https?://generativelanguage\.googleapis\.com\b)", re.IGNORECASE
)
# These hold the application's own JSON, or quote an earlier response. The provider resolves no id in them.
_DATA_KEYS = _normalize_keys(
    *("parameters", "input_schema", "output_schema", "schema", "json_schema", "input_examples", "input", "arguments"),
    *("metadata", "client_metadata", "headers", "filters", "chat_template_kwargs", "annotations", "citations"),
)
# These only request cache diagnostics, so the request is still valid without them.
_DIAGNOSTIC_KEYS = {"diagnostics": "previous_message_id", "prompt_cache_options": "comparison_response_id"}

# The types of Responses items that end in `_call` and carry their own content. Others are loaded by `id`.
_INLINE_CALL_TYPES = frozenset(
    f"{name}_call"
    for name in (
        *("function", "custom_tool", "local_shell", "shell"),
        *("apply_patch", "computer", "tool_search", "web_search"),
    )
)
_ITEM_HEADER_KEYS = _normalize_keys("id", "type", "status", "role", "phase", "call_id")


class Reference(NamedTuple):
    field: str
    object_id: str
    removable_span: Span | None = None  # the bytes to delete, if the request is complete without this id


class _JsonObject(dict[str, Any]):
    """A JSON object with normalized keys."""

    def __init__(self, pairs: list[tuple[str, Any]]) -> None:
        super().__init__((normalize_key(key), value) for key, value in pairs)
        self.original_keys = {normalize_key(key): key for key, _ in pairs}
        self.has_duplicate_key = len(self) < len(pairs)


_references_by_item: WeakKeyDictionary[Item, tuple[Reference, ...]] = WeakKeyDictionary()


def find_request_references(envelope: Envelope, api_format: ApiFormat, known_items: Sequence[Item]) -> set[Reference]:
    """Return the references in a request. Raise `CallError` if its JSON is invalid or ambiguous.

    `known_items` are the items of an earlier request that have the same bytes as the first of `envelope.elements`.
    Their references are cached, so that the cost of a request is that of its new elements.
    """
    check_field_names(envelope, api_format)
    references = {reference for _, reference in _locate_field_references(envelope, api_format)}
    for item in known_items:
        item_references = _references_by_item.get(item)
        if item_references is None:
            item_references = _references_by_item[item] = _scan_element(item.raw, api_format)
        references.update(item_references)
    for start, end in envelope.elements[len(known_items) :]:
        references.update(_scan_element(envelope.body[start:end], api_format))
    return references


def find_issued_ids(data: bytes, api_format: ApiFormat, include_response_id: bool) -> set[str]:
    """Return the ids that a whole response, or the data of one event, issues to its caller."""
    values = api_format.list_issued_ids(jsonbytes.parse_json_or_none(data), include_response_id)
    return set(filter(None, map(as_text, values)))


def remove_references(body: bytes, api_format: ApiFormat, object_ids: Container[str]) -> bytes:
    """Return `body` without the removable references to `object_ids`. All other bytes stay as they are."""
    envelope = parse_envelope(body, api_format.history_field, [])
    located = list(_locate_field_references(envelope, api_format))
    for start, end in envelope.elements:
        located += ((start, reference) for reference in _scan_element(body[start:end], api_format))
    spans = sorted(
        (offset + reference.removable_span[0], offset + reference.removable_span[1])
        for offset, reference in located
        if reference.removable_span and reference.object_id in object_ids
    )
    pieces = []
    position = 0
    for start, end in spans:
        pieces.append(body[position:start])
        position = end
    return b"".join([*pieces, body[position:]])


def check_field_names(envelope: Envelope, api_format: ApiFormat) -> None:
    """Raise `CallError` if the provider might read other top-level fields than Trimtab does."""
    _check_unique_keys(_parse_json(envelope.replace_fields(dict.fromkeys(envelope.fields, b"0"))))
    for field in envelope.fields:
        if field != api_format.history_field and normalize_key(field) == api_format.history_field:
            raise CallError(400, "invalid_json", f"The field `{field}` must be spelled `{api_format.history_field}`.")


def _locate_field_references(envelope: Envelope, api_format: ApiFormat) -> Iterator[tuple[int, Reference]]:
    """Yield each reference with the offset of the JSON value that its span is relative to."""
    for field, (start, _) in envelope.fields.items():
        is_history = field == api_format.history_field
        is_skipped = bool(envelope.elements) if is_history else normalize_key(field) in _DATA_KEYS
        if not is_skipped:
            for reference in _scan_value(envelope.get_raw(field), field, is_history and api_format.loads_items_by_id):
                yield start, reference


def _scan_element(raw: bytes, api_format: ApiFormat) -> tuple[Reference, ...]:
    return _scan_value(raw, api_format.history_field, api_format.loads_items_by_id)


def _compute_cache_key(raw: bytes, field: str, is_item: bool) -> bytes:
    digest = hashlib.sha256(repr((field, is_item)).encode())
    digest.update(raw)
    return digest.digest()


def _estimate_cache_bytes(references: tuple[Reference, ...]) -> int:
    return CACHE_ENTRY_BYTES + sum(
        CACHE_ENTRY_BYTES + len(field) + len(object_id) for field, object_id, _ in references
    )


@cached(LRUCache(CACHE_BYTES, _estimate_cache_bytes), key=_compute_cache_key, lock=create_fork_safe_lock())
def _scan_value(raw: bytes, field: str, is_item: bool) -> tuple[Reference, ...]:
    """Return the references in one field or history element. The cache means that each is parsed only once."""
    value = _parse_json(raw)
    if not isinstance(value, _JsonObject):
        return tuple(_find_nested_references(value, field))
    references = list(_find_nested_references(value, field))
    if is_item:
        references += _find_item_references(value, raw)
    elif key := _DIAGNOSTIC_KEYS.get(field):
        span = _find_member_span(raw, key)
        references = [
            reference._replace(removable_span=span) if reference.field == key else reference for reference in references
        ]
    return tuple(references)


def _find_nested_references(value: Any, field: str) -> Iterator[Reference]:
    key = normalize_key(field)
    if isinstance(value, list):
        for element in value:
            yield from _find_nested_references(element, field)
    elif isinstance(value, _JsonObject):
        _check_unique_keys(value)
        if key in _ID_KEYS or key in _OBJECT_KEYS:
            yield from _create_references(value.get("id"), field)
        for name, member in value.items():
            is_built_in_skill = name == "skillid" and value.get("type") == "anthropic"
            if name not in _DATA_KEYS and not is_built_in_skill:
                yield from _find_nested_references(member, value.original_keys[name])
    elif key in _ID_KEYS or (key in _URL_KEYS and _STORED_FILE_URL.match(as_text(value))):
        yield from _create_references(value, field)


def _create_references(value: Any, field: str, removable_span: Span | None = None) -> list[Reference]:
    """Return one reference to the id `value`, or none if it is null or empty."""
    return [] if value in (None, "") else [Reference(field, str(value), removable_span)]


def _find_item_references(item: _JsonObject, raw: bytes) -> list[Reference]:
    """Return the `id` of `item`, by which the provider may load a stored item even if `item` has its own content."""
    is_removable = "id" in item and _has_inline_content(item)
    return _create_references(item.get("id"), "id", _find_member_span(raw, "id") if is_removable else None)


def _has_inline_content(item: _JsonObject) -> bool:
    item_type = as_text(item.get("type")) or ("message" if "role" in item else "item_reference")
    if item_type == "message":
        return bool(item.get("content"))
    if item_type in ("reasoning", "compaction"):
        return bool(item.get("encryptedcontent") or item.get("content"))
    if item_type == "item_reference" or (item_type.endswith("_call") and item_type not in _INLINE_CALL_TYPES):
        return False
    return any(value is not None for key, value in item.items() if key not in _ITEM_HEADER_KEYS)


def _find_member_span(raw: bytes, key: str) -> Span | None:
    """Return the span of a JSON object's member, including its key and one adjacent comma."""
    value_spans = jsonbytes.find_member_spans(raw)
    if key not in value_spans:
        return None
    start, end = value_spans[key]
    if earlier_ends := [other_end for _, other_end in value_spans.values() if other_end <= start]:
        return max(earlier_ends), end
    if len(value_spans) > 1:
        end = raw.index(b",", end) + 1
    return raw.index(b"{") + 1, end


def _parse_json(raw: bytes) -> Any:
    try:
        return json.loads(raw.decode(), object_pairs_hook=_JsonObject, parse_int=float)
    except ValueError as error:
        raise create_invalid_json_error(error) from error


def _check_unique_keys(value: _JsonObject) -> None:
    if value.has_duplicate_key:
        raise CallError(400, "invalid_json", "Under the server's API key, a JSON object must not repeat a key.")
