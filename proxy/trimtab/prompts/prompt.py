"""A call as the client made it, and a prompt as Trimtab sends it upstream."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from trimtab.formats.base import ApiFormat
from trimtab.formats.framing import SSE, Framing
from trimtab.formats.items import Item, ParsedResponse, ToolDefinition
from trimtab.history.end_users import CallerHeaders
from trimtab.prompts.injections import Injections
from trimtab.prompts.limits import PromptSize
from trimtab.prompts.plan import Plan
from trimtab.settings import Mode
from trimtab.tokens.profile import Window
from trimtab.tokens.sizes import SizeVector
from trimtab.types import Grant
from trimtab.upstreams import Upstream

# pass: the history is unchanged. reuse: an earlier plan is applied again. trim: a new plan is applied.
Action = Literal["pass", "reuse", "trim", "shadow", "fallback"]


@dataclass(frozen=True)
class Call:
    """One request from a client to a model."""

    api_format: ApiFormat
    body: bytes
    upstream: Upstream
    grant: Grant
    time: float  # Unix time of arrival, which is the engine's only clock
    mode: Mode | None = None
    deployment: str = ""  # the model, if the path names it and the body does not
    framing: Framing = SSE
    is_stream: bool | None = None  # None if the body decides, and not the path
    is_token_count: bool = False  # it only asks for the size of a prompt, so nothing is stored
    is_auxiliary: bool = False  # it asks for a title, a classification or similar, outside the conversation
    is_subagent: bool = False
    is_subscription: bool = False  # its credential is a subscription's login, and not an API key
    allows_tool_addition: bool = False  # its headers enable a message that makes a deferred tool available
    session: str | None = None  # a hash of the agent's own session id
    parent_session: str | None = None  # the session that started this sub-agent
    end_user_headers: CallerHeaders = field(default_factory=CallerHeaders)
    credential_hash: bytes = b""  # of the API key that goes upstream; it is never stored
    trace_context: Mapping[str, str] = field(default_factory=dict)  # the caller's W3C trace context headers
    branch_view: dict[str, Any] | None = None  # set if a fork or a rewind has changed `body`


@dataclass(frozen=True)
class Prompt:
    """One request to the provider."""

    body: bytes
    action: Action
    size: PromptSize
    received_tokens: int  # before any trim
    conversation: str = ""
    window: Window | None = None
    plan: Plan | None = None
    size_vector: SizeVector | None = None  # None for a fallback that was not measured
    output_limit: int | None = None
    adds_usage_option: bool = False  # the stream will report usage that the client did not ask for
    adds_breakpoints: bool = False
    adds_default_breakpoints: bool = False  # the client set none, so without these nothing would be cached
    injections: Injections = ()
    tool: ToolDefinition | None = None  # the recall tool, if this request offers it
    internal_tool_names: tuple[str, ...] = ()  # whose calls Trimtab answers, in this round or a later one
    can_call_tool: bool = False  # it offers the tool, and its `tool_choice` lets the model call it
    has_output_schema: bool = False
    items: Sequence[Item] = ()  # the messages that the model receives
    recalled_tokens: int = 0  # injected into the newest message
    reported_tokens: int | None = None  # told to the client instead of the provider's count
    branch_kind: str | None = None  # "fork" or "rewind", if one has omitted messages

    @property
    def may_overflow(self) -> bool:
        """Whether the window is unknown, or so nearly full that the estimate's error could exceed it."""
        if self.window is None or self.window.source in ("estimate", "guess"):
            return True
        return self.size.tokens + self.size.margin + (self.output_limit or 0) > self.window.tokens

    @property
    def trimmed_length(self) -> int:
        """The number of leading messages of the history that the plan may have compacted or edited."""
        return self.plan.trimmed_end if self.plan else 0


class Attempt(NamedTuple):
    """One exchange with the provider. A call has several if it is retried or has internal tool rounds."""

    prompt: Prompt
    response: ParsedResponse
