"""Gemini's two kinds of stream: SSE with `alt=sse`, and otherwise one JSON array that arrives element by element."""

import re

from trimtab.formats.framing import (
    KEEPALIVE_EVENT,
    EventDecoder,
    EventEncoder,
    Framing,
    SseFraming,
    check_event_size,
    encode_event,
    get_event_data,
)

_OBJECT_TOKEN = re.compile(rb'[{}"]')
_STRING_TOKEN = re.compile(rb'\\.|"|\\\Z', re.DOTALL)


class GeminiSseFraming(SseFraming):
    """SSE without comments: Google's Python SDK parses a comment as JSON, and fails."""

    def create_encoder(self) -> EventEncoder:
        return _CommentFreeEncoder()


class JsonArrayFraming(Framing):
    """Each object in the array is the data of one event."""

    media_type = "application/json"

    def create_decoder(self) -> EventDecoder:
        return _ArrayDecoder()

    def create_encoder(self) -> EventEncoder:
        return _ArrayEncoder()


GEMINI_SSE = GeminiSseFraming()
JSON_ARRAY = JsonArrayFraming()


class _CommentFreeEncoder(EventEncoder):
    def encode_event(self, event: bytes) -> bytes:
        is_comment = all(line.startswith(b":") for line in event.splitlines() if line)
        return b"\n\n" if is_comment and event.strip() else event


class _ArrayDecoder:
    """Scans each byte once. It drops an object that the end of the stream truncates."""

    def __init__(self) -> None:
        self._buffer = bytearray()  # what follows the last complete object
        self._scan_index = 0
        self._depth = 0
        self._is_in_string = False

    def feed(self, chunk: bytes) -> list[bytes]:
        check_event_size(len(self._buffer))
        self._buffer += chunk
        events = []
        while end := self._find_object_end():
            data = bytes(self._buffer[self._buffer.index(b"{") : end])
            events.append(encode_event(data.translate(None, b"\r\n")))  # no JSON string has a raw line break
            del self._buffer[:end]
            self._scan_index = 0
        return events or ([KEEPALIVE_EVENT] if chunk.isspace() else [])

    def _find_object_end(self) -> int | None:
        buffer = self._buffer
        while match := (_STRING_TOKEN if self._is_in_string else _OBJECT_TOKEN).search(buffer, self._scan_index):
            token = match[0]
            if token == b"\\":  # the rest of this escape is in the next chunk
                self._scan_index = match.start()
                return None
            self._scan_index = match.end()
            if token == b'"':
                self._is_in_string = not self._is_in_string
            elif token == b"{":
                self._depth += 1
            elif token == b"}" and self._depth:
                self._depth -= 1
                if not self._depth:
                    return match.end()
        self._scan_index = len(buffer)
        return None


class _ArrayEncoder(EventEncoder):
    """Google's REST clients require `[` as the first byte, so even a keepalive opens the array."""

    def __init__(self) -> None:
        self._opening = b"["
        self._separator = b""

    def encode_event(self, event: bytes) -> bytes:
        opening, self._opening = self._opening, b""
        data = get_event_data(event.strip().removeprefix(b"[").removesuffix(b"]"))  # an error body is an array too
        if not data:
            return opening + b"\n"
        separator, self._separator = self._separator, b",\r\n"
        return opening + separator + data

    def finish_stream(self) -> bytes:
        return self._opening + b"]"
