"""The two histories behind a response's id: the client's, and the one that the provider holds.

They are equal until Trimtab first changes a prompt. A prompt that extends the provider's history is sent as that id
and the new elements. Any other prompt is sent whole, and so starts a new chain at the provider.
"""

import hashlib
import zlib
from typing import NamedTuple, Self

from trimtab.formats.responses_chain import get_leading_elements, join_elements, starts_with_elements


class UpstreamHistory(NamedTuple):
    """What the provider holds under `response_id`: the prompt's messages and the output."""

    response_id: str
    byte_count: int
    checksum: int  # CRC-32, which can be extended; it only ever compares two prompts of one caller
    elements: bytes | None = None  # the store has only their length and their checksum

    @classmethod
    def from_elements(cls, response_id: str, elements: bytes) -> Self:
        return cls(response_id, len(elements), zlib.crc32(elements), elements)

    def match_prompt(self, full_body: bytes) -> Self | None:
        """Return this history with its `elements` if the history in `full_body` starts with them, or else None."""
        if self.elements is not None:
            return self if starts_with_elements(full_body, self.elements) else None
        elements = get_leading_elements(full_body, self.byte_count)
        return self._replace(elements=bytes(elements)) if zlib.crc32(elements) == self.checksum else None

    def append_elements(self, response_id: str, new_elements: bytes) -> UpstreamHistory:
        suffix = b"," + new_elements if self.byte_count and new_elements else new_elements
        elements = None if self.elements is None else self.elements + suffix
        return UpstreamHistory(response_id, self.byte_count + len(suffix), zlib.crc32(suffix, self.checksum), elements)


EMPTY_UPSTREAM_HISTORY = UpstreamHistory.from_elements("", b"")


class ChainEntry(NamedTuple):
    """What a request continues when it names one response."""

    elements: bytes  # the client's history, up to the end of the response
    upstream: UpstreamHistory | None  # None if the provider's chain cannot be continued
    parent_key: bytes | None = None  # of the entry that the response's own request continued
    message_count: int = 0  # in `elements`, without the leading system messages
    is_stored: bool = True  # by the provider; otherwise only one WebSocket connection can continue it
    is_pending: bool = False  # it is a background response, and both histories still lack its output

    @property
    def memory_bytes(self) -> int:
        upstream_elements = self.upstream.elements if self.upstream else None
        return len(self.elements) + (0 if upstream_elements is self.elements else len(upstream_elements or b""))

    def add_output(self, output: list[bytes]) -> ChainEntry:
        """Return this pending entry with the `output` of its response."""
        new_elements, upstream = join_elements(*output), self.upstream
        return self._replace(
            elements=join_elements(self.elements, new_elements),
            upstream=upstream and upstream.append_elements(upstream.response_id, new_elements),
            message_count=self.message_count + len(output),
            is_pending=False,
        )


def compute_chain_key(caller: bytes, response_id: str) -> bytes:
    """Return the key of an entry. Without `caller`, an id finds nothing. Neither can be derived from the key."""
    return hashlib.sha256(caller + response_id.encode(errors="replace")).digest()
