"""The JSON of a response chain: requests that name an earlier response, and send only the items that follow it.

A history is handled here as `elements`: the bytes between the brackets of `input`, with no whitespace around commas.
"""

import re
from typing import Any, NamedTuple
from urllib.parse import quote

import orjson

from trimtab.errors import CallError
from trimtab.formats import jsonbytes
from trimtab.formats.envelope import Envelope, parse_envelope
from trimtab.formats.jsonbytes import as_dict, as_list, as_text, get_path, get_type_name
from trimtab.formats.responses_merger import convert_output_to_input

PREVIOUS_ID_FIELD = "previous_response_id"
NOT_FOUND_CODE = "previous_response_not_found"

# In a rebuilt body the history comes first, so that its offset is known without a scan, even after the engine's edits.
_REBUILT_START = b'{"input":['
_FINISHED_STATUSES = ("completed", "incomplete")
_PENDING_STATUSES = ("queued", "in_progress")
_OUTPUT_EVENT_TYPE = re.compile(rb'"response\.(?:output_item\.done|completed|incomplete)"')
_PREVIOUS_ID_KEY = orjson.dumps(PREVIOUS_ID_FIELD)
_PREVIOUS_ID_MEMBER = re.compile(_PREVIOUS_ID_KEY + rb'\s*:\s*"')


class ChainRequest(NamedTuple):
    envelope: Envelope
    previous_id: str  # empty if the request names no earlier response
    elements: bytes

    @property
    def is_continuable(self) -> bool:
        """Whether its history consists of the earlier response's and `elements`, and of nothing else."""
        envelope = self.envelope
        has_valid_input = envelope.get_raw("input")[:1] in (b"", b"[", b'"') or envelope.get_raw("input") == b"null"
        return has_valid_input and not envelope.get_value("conversation")

    def build_full_body(self, earlier_elements: bytes) -> bytes:
        """Return the equivalent request that holds its whole history, of which `earlier_elements` is the start."""
        names = [name for name in self.envelope.fields if name not in ("input", PREVIOUS_ID_FIELD)]
        members = [b",%b:%b" % (orjson.dumps(name), self.envelope.get_raw(name)) for name in names]
        separator = b"," if earlier_elements and self.elements else b""
        return b"".join([_REBUILT_START, earlier_elements, separator, self.elements, b"]", *members, b"}"])


def may_name_previous_response(body: bytes) -> bool:
    """This is much faster than splitting `body`."""
    index = body.find(_PREVIOUS_ID_KEY)
    return index >= 0 and _PREVIOUS_ID_MEMBER.search(body, index) is not None


def may_hold_output(event: bytes) -> bool:
    """Return False for nearly all events that an `OutputCollector` would ignore, without parsing them."""
    return _OUTPUT_EVENT_TYPE.search(event) is not None


def parse_chain_request(body: bytes) -> ChainRequest:
    """Raise `CallError` if `body` is not a JSON object."""
    envelope = parse_envelope(body, "input", [])
    elements = join_elements(*(normalize_element(body[start:end]) for start, end in envelope.elements))
    return ChainRequest(envelope, as_text(envelope.get_value(PREVIOUS_ID_FIELD)), elements)


def normalize_element(element: bytes) -> bytes:
    """A string is valid as the whole `input`, but not as one of its elements."""
    return b'{"role":"user","content":%b}' % element if element.startswith(b'"') else element


def join_elements(*groups: bytes) -> bytes:
    return b",".join(filter(None, groups))


def get_leading_elements(full_body: bytes, byte_count: int) -> memoryview:
    """Return the first `byte_count` bytes of the history in `full_body`, which derives from `build_full_body`."""
    return memoryview(full_body)[len(_REBUILT_START) : len(_REBUILT_START) + byte_count]


def starts_with_elements(full_body: bytes, elements: bytes) -> bool:
    return full_body.startswith(_REBUILT_START) and full_body.startswith(elements, len(_REBUILT_START))


def build_chained_body(full_body: bytes, previous_id: str, byte_count: int) -> bytes:
    """Return `full_body` with `previous_id` in place of the first `byte_count` bytes of its history."""
    remainder = full_body[len(_REBUILT_START) + byte_count :].removeprefix(b",")
    return b'{%b:%b,"input":[%b' % (_PREVIOUS_ID_KEY, orjson.dumps(previous_id), remainder)


def build_response_url(creation_url: str, response_id: str) -> str:
    """Return the URL of the stored response `response_id`, given that of an endpoint that accepts its id."""
    path, separator, query = creation_url.partition("?")
    return f"{path.rpartition('/responses')[0]}/responses/{quote(response_id, safe='')}{separator}{query}"


def is_not_found_error(body: bytes) -> bool:
    return bool(get_path(jsonbytes.parse_json_or_none(body), "error", "code") == NOT_FOUND_CODE)


def create_not_found_error() -> CallError:
    return CallError(400, NOT_FOUND_CODE, f"The response in `{PREVIOUS_ID_FIELD}` has expired. Send the whole history.")


class ResponseOutput(NamedTuple):
    response_id: str
    elements: list[bytes] | None  # None for a background response that has not finished
    is_stored: bool


class OutputCollector:
    """Reads the output of one response, as elements of a history."""

    def __init__(self, is_stored: bool) -> None:
        """`is_stored` is what the request asks for. The response may deny it."""
        self.output: ResponseOutput | None = None  # set once the response has ended, unless it has failed
        self._is_stored = is_stored
        self._streamed_items: list[Any] = []

    def read_event(self, data: bytes) -> None:
        event = jsonbytes.parse_json_or_none(data)
        if get_type_name(event) == "response.output_item.done":
            self._streamed_items.append(event.get("item"))
        elif get_type_name(event) in ("response.completed", "response.incomplete"):
            self._set_output(as_dict(event.get("response")), is_finished=True)

    def read_document(self, response: Any) -> None:
        status = get_path(response, "status")
        if status in _FINISHED_STATUSES or (status in _PENDING_STATUSES and self._is_stored):
            self._set_output(response, is_finished=status in _FINISHED_STATUSES)

    def _set_output(self, response: dict[str, Any], is_finished: bool) -> None:
        """Streamed items take precedence: only they always hold encrypted reasoning."""
        is_stored = self._is_stored and response.get("store") is not False
        items = [item for item in self._streamed_items or as_list(response.get("output")) if isinstance(item, dict)]
        while items and get_type_name(items[-1]) == "reasoning":  # it is not valid as input without a successor
            items.pop()
        if response_id := as_text(response.get("id")):
            elements = convert_output_to_input(items, is_stored) if is_finished else None
            self.output = ResponseOutput(response_id, elements, is_stored)
