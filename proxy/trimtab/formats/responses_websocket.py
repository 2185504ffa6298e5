"""The frames of Responses over WebSocket. A request is its HTTP body with a `type`, and each event is one frame."""

import re
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
import orjson

from trimtab.errors import CallError
from trimtab.formats import jsonbytes
from trimtab.formats.envelope import Envelope, parse_envelope
from trimtab.formats.jsonbytes import as_dict, as_text, get_path

CREATE_TYPE = "response.create"
INTERRUPT_TYPE = "response.interrupt"
BETA_PREFIX = "responses_websockets="  # of the value in the header OpenAI-Beta that selects this protocol
PER_REQUEST_HEADERS = ("x-codex-turn-metadata",)  # in a handshake, they describe only the first request
MAX_STREAM_ID_LENGTH = 256

_TERMINAL_TYPES = ("response.completed", "response.incomplete", "response.failed", "response.cancelled")
_WRAPPED_HEADER_PREFIX = "ws_request_header_"
_METADATA_HEADER_NAME = re.compile(r"x-(?:codex|openai)-[a-z0-9-]+|traceparent|tracestate")


class ClientFrame(NamedTuple):
    envelope: Envelope
    type_name: str
    stream_id: str | None  # requests with the same one run in order, and others run concurrently

    @property
    def is_warm_up(self) -> bool:
        return self.envelope.get_value("generate") is False

    @property
    def response_id(self) -> str:
        """The response that an interruption is for."""
        return as_text(self.envelope.get_value("response_id"))

    def build_body(self, is_for_http: bool) -> bytes:
        """Return the request in this `response.create` frame."""
        excluded = ("type", "stream_id", "generate") if is_for_http else ("type", "stream_id")
        members = {name: self.envelope.get_raw(name) for name in self.envelope.fields if name not in excluded}
        return jsonbytes.join_object(members | {"stream": b"true"} if is_for_http else members)

    def read_headers(self) -> dict[str, str]:
        """Return the headers that Codex sends with each HTTP request, and puts into `client_metadata` here."""
        headers = {}
        for name, value in as_dict(self.envelope.get_value("client_metadata")).items():
            if name.startswith(_WRAPPED_HEADER_PREFIX):
                name = name.removeprefix(_WRAPPED_HEADER_PREFIX).replace("_", "-")
            if _METADATA_HEADER_NAME.fullmatch(name) and isinstance(value, str) and value.isprintable():
                headers[name] = value
        return headers

    def encode_interrupt(self) -> bytes:
        """Return this interruption with only the fields that have been checked or refer to nothing."""
        mode = as_text(self.envelope.get_value("mode"))
        return orjson.dumps(
            {"type": INTERRUPT_TYPE, "response_id": self.response_id} | ({"mode": mode} if mode else {})
        )

    def encode_refusal(self) -> bytes | None:
        """Return the event for a frame that is not forwarded, or None if its sender expects none."""
        get_value = self.envelope.get_value
        event: dict[str, Any]
        match self.type_name:
            case "response.processed":  # an acknowledgement
                return None
            case "response.interrupt":
                error = _build_error("response_not_active", "Trimtab cannot interrupt this response.")
                event = {"type": "response.interrupt.failed", "response_id": self.response_id, "error": error}
            case "response.steer":
                error = _build_error("steering_not_supported", "Trimtab does not relay `response.steer`.")
                steer = {name: get_value(name) for name in ("input", "previous_response_id")}
                event = {"type": "response.steer.failed", "sequence_number": 0, "steer": steer, "error": error}
            case _:
                error = _build_error("unsupported_event", f"Through Trimtab, `type` must be `{CREATE_TYPE}`.")
                event = {"type": "error", "status": 400, "error": error}
        return orjson.dumps(event)


class ServerEvent(msgspec.Struct):
    """The fields of a server's frame that decide where its response ends."""

    type: str = ""
    status: Any = None

    @property
    def error_status(self) -> int | None:
        """An error with a status ends a response. One without is followed by `response.failed`."""
        return self.status if self.type == "error" and type(self.status) is int and self.status >= 400 else None

    @property
    def is_terminal(self) -> bool:
        return self.type in _TERMINAL_TYPES or self.error_status is not None

    @property
    def is_part_of_response(self) -> bool:
        return self.type == "error" or self.type.startswith("response.")


_decode_server_event = msgspec.json.Decoder(ServerEvent).decode


def parse_client_frame(data: bytes) -> ClientFrame:
    """Raise `CallError` if `data` is not a JSON object, or its `stream_id` is invalid."""
    envelope = parse_envelope(data, "input", [])
    stream_id = envelope.get_value("stream_id")
    if stream_id is not None and not (isinstance(stream_id, str) and len(stream_id) <= MAX_STREAM_ID_LENGTH):
        message = f"`stream_id` must be a string of at most {MAX_STREAM_ID_LENGTH} characters."
        raise CallError(400, "invalid_stream_id", message)
    return ClientFrame(envelope, as_text(envelope.get_value("type")), stream_id)


def parse_server_event(data: bytes) -> ServerEvent:
    try:
        return _decode_server_event(data)
    except ValueError, msgspec.MsgspecError:
        return ServerEvent()


def read_response_id(data: bytes) -> str:
    return as_text(get_path(jsonbytes.parse_json_or_none(data), "response", "id"))


def encode_create_frame(body: bytes) -> bytes:
    return _prepend_member(body, "type", CREATE_TYPE)


def add_stream_id(event: bytes, stream_id: str | None) -> bytes:
    return event if stream_id is None else _prepend_member(event, "stream_id", stream_id)


def encode_whole_response(status: int, headers: Mapping[str, str], body: bytes) -> bytes:
    """Return the one frame for an HTTP response that is not a stream."""
    document = as_dict(jsonbytes.parse_json_or_none(body))
    if status < 300:
        return orjson.dumps({"type": "response.completed", "response": document})
    if not isinstance(document.get("error"), dict):
        document = {"error": _build_error("upstream_error", body.decode(errors="replace"))}
    lowercase_headers = {name.lower(): value for name, value in headers.items()}
    all_headers = lowercase_headers | as_dict(document.get("headers"))
    return orjson.dumps(document | {"type": "error", "status": status, "headers": all_headers})


def encode_warm_up_events(frame: ClientFrame, response_id: str) -> list[bytes]:
    """Return the events of a response with no output, for an upstream that has no warm-up."""
    response = {
        "id": response_id,
        "object": "response",
        "created_at": int(time.time()),
        "model": as_text(frame.envelope.get_value("model")),
        "output": [],
    }
    events = (("response.created", "in_progress"), ("response.completed", "completed"))
    return [
        orjson.dumps({"type": type_name, "sequence_number": index, "response": response | {"status": status}})
        for index, (type_name, status) in enumerate(events)
    ]


def _build_error(code: str, message: str) -> dict[str, str]:
    return {"type": "invalid_request_error", "code": code, "message": message}


def _prepend_member(json_object: bytes, name: str, value: str) -> bytes:
    """Unlike `splice_members`, this does not scan `json_object`."""
    members = json_object.lstrip()[1:].lstrip()
    return b'{"%b":%b%b%b' % (name.encode(), orjson.dumps(value), b"" if members[:1] == b"}" else b",", members)
