"""Small immutable values that the store, the engine and the entry points share."""

import re
import secrets
import time
from typing import Literal, NamedTuple
from urllib.parse import urlsplit

import msgspec

from trimtab.projects import DEFAULT_OWNER
from trimtab.upstreams import PROVIDERS, is_loopback

APP_USER_PREFIX = "user:"  # marks an end user of an application, who is isolated from every other caller
UNKNOWN_UPSTREAM_PREFIX = "unknown:"

# Any other URL may belong to a private server. Python and PostgreSQL both accept this syntax.
_HOSTED_URL_PATTERN = rf"^https?://([^/]*\.)?({'|'.join(map(re.escape, PROVIDERS))})(:[0-9]+)?(/|$)"

HistoryPosition = tuple[int, bytes]  # the length of a history and its last prefix hash


class Grant(NamedTuple):
    """The identity and the permissions of a caller."""

    owner: str = DEFAULT_OWNER
    project: str | None = None
    upstream: str | None = None  # the name of the only upstream that the caller may use
    url: str | None = None  # that upstream's URL, on a key that was created for one run
    run: str | None = None
    is_first_start_key: bool = False  # the server's first start prints this key to the log
    expires: float | None = None  # the Unix time, on a key that does not belong to a run

    @property
    def scope(self) -> str:
        """The root of the caller's prefix hashes. Calls without a key share one, and their histories separate them."""
        return f"{self.owner}/{self.project or ''}"


def create_unknown_upstream() -> str:
    """Return a unique identifier for the upstream of one MCP client, which may be hosted or local.

    That client may read what a hosted provider has been sent. What it writes may go to itself and to loopback
    upstreams.
    """
    return UNKNOWN_UPSTREAM_PREFIX + secrets.token_hex(8)


def is_unknown_upstream(upstream: str | None) -> bool:
    return upstream is not None and upstream.startswith(UNKNOWN_UPSTREAM_PREFIX)


class AllowRule(NamedTuple):
    """A set of allowed strings: the union of what its fields allow.

    It is data, so that one definition serves both `matches` and the store's SQL.
    """

    values: tuple[str | None, ...] = ()
    with_prefix: str | None = None
    without_prefix: str | None = None
    pattern: str | None = None

    def matches(self, value: str | None) -> bool:
        if value in self.values:
            return True
        if value is None:
            return False
        if self.with_prefix and value.startswith(self.with_prefix):
            return True
        if self.without_prefix and not value.startswith(self.without_prefix):
            return True
        return self.pattern is not None and re.search(self.pattern, value) is not None


class AccessScope(NamedTuple):
    """The part of the stored text that a reader may get. The default is all of it."""

    scope: str | None = None
    upstream: str | None = None  # if set, only text that this upstream has already been sent
    includes_all_projects: bool = False  # every project of the owner of `scope`
    end_user: str | None = None  # if set, only text that this end user may read; "" for a request that names nobody

    def build_upstream_rule(self) -> AllowRule | None:
        """Return the upstreams whose text the reader may get, or None for all."""
        if self.upstream is None:
            return None
        if is_unknown_upstream(self.upstream):
            return AllowRule((self.upstream,), pattern=_HOSTED_URL_PATTERN)
        if is_loopback(urlsplit(self.upstream).hostname):
            return AllowRule((self.upstream,), with_prefix=UNKNOWN_UPSTREAM_PREFIX)
        return AllowRule((self.upstream,))

    def build_end_user_rule(self) -> AllowRule | None:
        """Return the end users whose text the reader may get, or None for all.

        A request that names nobody is the key holder's, and shares text with the key holder's coding agents.
        """
        if self.end_user is None:
            return None
        if self.end_user.startswith(APP_USER_PREFIX):
            return AllowRule((self.end_user,))
        if self.end_user:
            return AllowRule((None, "", self.end_user))
        return AllowRule((None,), without_prefix=APP_USER_PREFIX)

    def allows_upstream(self, source_upstream: str | None) -> bool:
        """Return whether the reader may get text that was sent to `source_upstream`."""
        rule = self.build_upstream_rule()
        return rule is None or rule.matches(source_upstream)

    def allows_end_user(self, author: str | None) -> bool:
        """Return whether the reader may get text from a request of the end user `author`."""
        rule = self.build_end_user_rule()
        return rule is None or rule.matches(author)


class PendingCommand(NamedTuple):
    """A command that applies to the next call of a conversation."""

    id: str
    kind: Literal["send", "compact"]
    prefix_hash: bytes  # only a history with this hash contains all the sources of `text`
    message_index: int  # of `prefix_hash`
    text: str
    conversation: str | None  # two conversations may share `prefix_hash`; None matches any


class Override(
    msgspec.Struct,
    frozen=True,
    kw_only=True,
    rename={"position": "at", "message_identity": "identity", "switch_points": "seams", "pending_switch": "waiting"},
):
    """A pin, fork or rewind, which applies to a conversation until the user undoes it. This is a stored format."""

    kind: Literal["pin", "fork", "rewind"]
    scope: str
    conversation: str
    call: int  # the id of the call at which it was created
    position: HistoryPosition  # the history that ends with the pinned message, or the request of the target turn
    message_identity: bytes = b""  # of the pinned message, whose prefix hash differs on each branch of a fork
    turn: int = 0
    switch_points: tuple[HistoryPosition, ...] = ()  # the last response before each switch of branch
    pending_switch: HistoryPosition | None = None  # the next call that contains this position adds a switch point
    id: str = msgspec.field(default_factory=lambda: secrets.token_hex(6))
    created: float = msgspec.field(default_factory=time.time)

    @property
    def is_off_original_branch(self) -> bool:
        """Whether the next call is on the alternative branch."""
        switch_count = len(self.switch_points)
        if self.pending_switch:
            switch_count += 1
        return switch_count % 2 == 1
