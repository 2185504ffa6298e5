"""HTTP headers: what they say about a call, and which of them are forwarded.

What an agent says in its headers only labels a call. It never widens what the call may read.
"""

import hashlib
import re
import time
from collections.abc import Mapping
from typing import cast, get_args

from multidict import CIMultiDict

from trimtab.errors import CallError
from trimtab.formats.registry import Endpoint
from trimtab.handles import KEY_PREFIX
from trimtab.history.end_users import CallerHeaders
from trimtab.prompts.prompt import Call
from trimtab.runtime.aws_signing import parse_signature
from trimtab.runtime.subscriptions import is_subscription_request
from trimtab.runtime.transport import Route
from trimtab.settings import Mode
from trimtab.types import Grant

CREDENTIAL_HEADERS = ("authorization", "x-api-key", "api-key", "x-goog-api-key")

# With the server's API key, a caller may not select another part of the account or override the checked method.
_ACCOUNT_HEADERS = (
    "openai-organization",
    "openai-project",
    "anthropic-workspace-id",
    "anthropic-user-profile-id",
    "x-goog-user-project",
    "x-http-method-override",
)
_HOP_BY_HOP_HEADERS = frozenset(
    (
        "connection",
        "expect",
        "host",
        "keep-alive",
        "proxy-authenticate",
        "proxy-authorization",
        "proxy-connection",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    )
)
_SESSION_HEADERS = (
    "x-claude-code-session-id",
    "thread-id",
    "session-id",
    "x-session-id",
    "x-session-affinity",
    "x-task-id",
    "x-openwebui-chat-id",
)
_SUBAGENT_HEADERS = ("x-claude-code-agent-id", "x-openai-subagent", "x-codex-parent-thread-id", "x-parent-session-id")
_END_USER_HEADERS = ("x-openwebui-user-id", "x-litellm-end-user-id", "x-litellm-customer-id", "helicone-user-id")
_TOOL_ADDITION_BETAS = ("mid-conversation-tool-changes-", "inline-tools-")
_CODEX_REQUEST_KIND = re.compile(r'"request_kind"\s*:\s*"(\w+)"')


def create_call(endpoint: Endpoint, route: Route, grant: Grant, headers: Mapping[str, str], body: bytes) -> Call:
    """`headers` must be case-insensitive, and `body` decompressed."""
    return Call(
        api_format=endpoint.api_format,
        body=body,
        upstream=route.upstream,
        grant=grant,
        time=time.time(),
        mode=_read_mode(headers),
        deployment=endpoint.model or route.deployment,
        framing=endpoint.framing,
        is_stream=endpoint.is_stream,
        is_token_count=endpoint.is_token_count,
        is_auxiliary=_is_auxiliary_request(headers),
        is_subagent=_is_subagent_request(headers),
        is_subscription=is_subscription_request(
            route.url, CIMultiDict(route.credentials) if route.credentials else headers
        ),
        allows_tool_addition=any(beta in headers.get("anthropic-beta", "") for beta in _TOOL_ADDITION_BETAS),
        session=_read_session(headers),
        parent_session=_read_parent_session(headers),
        end_user_headers=_read_end_user_headers(headers),
        trace_context={name: headers[name] for name in ("traceparent", "tracestate") if name in headers},
        credential_hash=_hash_credentials(route.credentials or headers),
    )


def filter_forwarded_headers(headers: Mapping[str, str], *excluded_names: str) -> CIMultiDict[str]:
    """Return the end-to-end `headers`, except for Trimtab's own and the lowercase `excluded_names`."""
    connection_options = (name.strip() for name in headers.get("Connection", "").lower().split(","))
    excluded = {*_HOP_BY_HOP_HEADERS, *connection_options, *excluded_names}
    return CIMultiDict(
        (name, value)
        for name, value in headers.items()
        if name.lower() not in excluded and not name.lower().startswith("x-trimtab-")
    )


def build_upstream_headers(
    client_headers: Mapping[str, str], credentials: dict[str, str] | None, *excluded_names: str
) -> CIMultiDict[str]:
    """Return the headers to forward, with the server's `credentials` if given, and never with a project key."""
    if credentials:
        headers = filter_forwarded_headers(client_headers, *excluded_names, *CREDENTIAL_HEADERS, *_ACCOUNT_HEADERS)
        headers.update(credentials)
        return headers
    headers = filter_forwarded_headers(client_headers, *excluded_names)
    for name in CREDENTIAL_HEADERS:
        if any(KEY_PREFIX in value for value in headers.getall(name, ())):
            headers.popall(name)
    return headers


def hash_session(session_id: str, subagent_id: str = "") -> str:
    return hashlib.sha256(f"{session_id} {subagent_id}".encode(errors="replace")).hexdigest()[:16]


def _read_mode(headers: Mapping[str, str]) -> Mode | None:
    mode = headers.get("x-trimtab-mode", "").lower() or None
    if mode and mode not in get_args(Mode):
        raise CallError(400, "trimtab_bad_mode", f"x-trimtab-mode must be one of: {', '.join(get_args(Mode))}.")
    return cast(Mode | None, mode)


def _read_session(headers: Mapping[str, str]) -> str | None:
    """Claude Code's sub-agents share its session id, and have an id of their own as well."""
    session_id = next(filter(None, map(headers.get, _SESSION_HEADERS)), None)
    return hash_session(session_id, headers.get("x-claude-code-agent-id", "")) if session_id else None


def _read_parent_session(headers: Mapping[str, str]) -> str | None:
    parent_id = headers.get("x-codex-parent-thread-id") or headers.get("x-parent-session-id")
    if not parent_id and headers.get("x-claude-code-agent-id"):
        parent_id = headers.get("x-claude-code-session-id")
    return hash_session(parent_id) if parent_id else None


def _is_auxiliary_request(headers: Mapping[str, str]) -> bool:
    if headers.get("x-claude-code-request-class") in ("auxiliary", "compaction"):
        return True
    codex_kind = _CODEX_REQUEST_KIND.search(headers.get("x-codex-turn-metadata", ""))
    return codex_kind is not None and codex_kind[1] != "turn"


def _is_subagent_request(headers: Mapping[str, str]) -> bool:
    return any(map(headers.get, _SUBAGENT_HEADERS)) or headers.get("x-claude-code-request-class") == "subagent"


def _read_end_user_headers(headers: Mapping[str, str]) -> CallerHeaders:
    """Applications send x-session-id too, and may use an anonymous visitor's session as their user id."""
    return CallerHeaders(
        end_user_ids=tuple(headers[name] for name in _END_USER_HEADERS if name in headers),
        session_ids=tuple(headers[name] for name in _SESSION_HEADERS if name in headers and name != "x-session-id"),
    )


def _hash_credentials(headers: Mapping[str, str]) -> bytes:
    values = sorted(value for name, value in headers.items() if name.lower() in CREDENTIAL_HEADERS)
    if signature := parse_signature(headers):  # it differs in each request
        values = [signature.access_key_id]
    return hashlib.sha256("\n".join(values).encode(errors="replace")).digest()
