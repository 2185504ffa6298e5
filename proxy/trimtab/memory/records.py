"""The `Memory` value type and its identifiers.

A durable memory belongs to a project. A note is a memory that an auxiliary model wrote, and belongs to one branch of
a conversation.
"""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, get_args

from trimtab.errors import TrimtabError
from trimtab.handles import redact_keys
from trimtab.text.redaction import redact_secrets
from trimtab.types import AccessScope

# These values are stored. A `mark` records how far a worker has processed a branch.
DurableKind = Literal["instruction", "preference", "decision", "fact"]
MemoryKind = Literal[DurableKind, "observation", "reflection", "summary", "mark"]
# Only a `current` memory, which users know as active, reaches a prompt. A `retired` one is a retraction.
MemoryState = Literal["current", "suggested", "dismissed", "superseded", "retired", "forgotten"]
# In order: extracted from a person's message; saved by a person; accepted or edited by a person; suggested by an MCP
# client; suggested along with a summary; a model's note.
MemoryOrigin = Literal["said", "saved", "confirmed", "mcp", "summary", "model"]

DURABLE_KINDS: tuple[str, ...] = get_args(DurableKind)
MAX_MEMORY_LENGTH = 2000  # characters
MEMORY_ID_LENGTH = 12  # hexadecimal digits
MIN_ID_PREFIX_LENGTH = 4
ZERO_WIDTH_JOINERS = "\u200c\u200d"  # not printable, but part of Persian words and of emoji

_ANSI_STYLE = re.compile(r"\x1b\[[\d;]*m")
_TRAILING_PUNCTUATION = re.compile(r"[.,;:!\"'`](?!\w)")
_ID_DECORATION = re.compile(r"^\W*(?:m:)?|\W+$")


@dataclass(frozen=True)
class Memory:
    id: str
    scope: str
    kind: MemoryKind
    text: str  # empty if the state is `forgotten`
    origin: MemoryOrigin
    time: float  # of creation, in Unix seconds
    sources: tuple[bytes, ...] = ()  # the prefix hashes of the messages that it came from
    upstreams: tuple[str, ...] = ()  # the upstreams that have received those messages
    state: MemoryState = "current"
    successor: str | None = None  # the id of the memory that superseded it
    # Only a note has the next four fields.
    conversation: str | None = None
    prefix_hash: bytes | None = None  # of the last message that the model had read
    position: int | None = None  # the index of that message
    weight: int = 0  # the importance that the model assigned, from 0 to 3
    end_user: str | None = None  # of the request that it was extracted from
    quote: str | None = None  # the exact words in the history on which a model based its suggestion

    @property
    def is_confirmed(self) -> bool:
        """Whether a person saved, accepted or edited it, in the dashboard or on the command line."""
        return self.origin in ("saved", "confirmed")

    @property
    def status(self) -> str:
        return "active" if self.state == "current" else self.state

    @property
    def end_index(self) -> int:
        """The number of messages that the model had read when it wrote this note."""
        return (self.position or 0) + 1

    def is_on_branch(self, prefix_hashes: list[bytes]) -> bool:
        """Return whether the history with `prefix_hashes` contains every message that this note covers."""
        if self.position is None or self.position >= len(prefix_hashes):
            return False
        return prefix_hashes[self.position] == self.prefix_hash

    def is_readable_in(self, access_scope: AccessScope) -> bool:
        """Return whether a reader with `access_scope` may receive this memory.

        A memory that a person saved may go to any upstream and any end user of its project. A suggestion is
        only for a person, whose scope is the only kind that names no end user.
        """
        if self.state in ("suggested", "dismissed") and access_scope.end_user is not None:
            return False
        if self.origin == "saved":
            return True
        if not access_scope.allows_end_user(self.end_user):
            return False
        return any(access_scope.allows_upstream(upstream) for upstream in self.upstreams or [None])


def compute_memory_id(scope: str, text: str, prefix_hash: bytes = b"") -> str:
    """Hash `text` without its case and punctuation, so that a forgotten memory is recognized when it recurs."""
    words = _TRAILING_PUNCTUATION.sub(" ", text.casefold()).split()
    key = f"{scope}\0{' '.join(words)}\0".encode() + prefix_hash
    return hashlib.sha256(key).hexdigest()[:MEMORY_ID_LENGTH]


def sanitize_text(text: str) -> str:
    """Return `text` as one printable line, with keys and secrets redacted."""
    unstyled = _ANSI_STYLE.sub("", redact_keys(text))
    printable = "".join(char if char.isprintable() or char in ZERO_WIDTH_JOINERS else " " for char in unstyled)
    return redact_secrets(" ".join(printable.split()))


def find_memory(memories: Iterable[Memory], reference: str) -> Memory:
    """Return the only memory whose id starts with `reference`, which may have the prefix `m:`."""
    id_prefix = _ID_DECORATION.sub("", reference.lower())
    matches = []
    if len(id_prefix) >= MIN_ID_PREFIX_LENGTH:
        matches = [memory for memory in memories if memory.id.startswith(id_prefix) and memory.state != "forgotten"]
    if not matches:
        raise TrimtabError(f"No memory within reach has the id {reference[:40]}.")
    if len(matches) > 1:
        raise TrimtabError(f"Several memories have the id {reference[:40]}.")
    return matches[0]
