"""Describes calls as spans, by OpenTelemetry's conventions for generative AI. `otlp.py` exports them.

Each attribute is listed here by name. None holds a prompt, a response, a header or a provider's error message.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple
from urllib.parse import urlsplit

from trimtab.engine.state import RequestState
from trimtab.errors import TrimtabError, describe_missing_extra
from trimtab.formats.items import ParsedResponse
from trimtab.prompts.prompt import Call, Prompt
from trimtab.settings import Settings
from trimtab.signals.record import CallRecord
from trimtab.store.proxy_calls import ProxyCall
from trimtab.text.display import sanitize_label
from trimtab.upstreams import parse_http_url

if TYPE_CHECKING:
    from trimtab.signals.otlp import SpanExporter

TRACES_PATH = "/v1/traces"

_PROVIDER_NAMES = {  # the conventions' names, where they differ from the catalogue's
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "gemini": "gcp.gemini",
    "mistral": "mistral_ai",
    "moonshot": "moonshot_ai",
    "vertex": "gcp.vertex_ai",
    "xai": "x_ai",
}
# Each becomes the attribute `trimtab.FIELD`.
_RECORD_FIELDS = (
    "kind",
    "turn",
    "session",
    "action",
    "retries",
    "recall_calls",
    "fault",
    "window_tokens",
    "tokens_received",
    "tokens_sent",
    "tokens_recalled",
    "miss",
    "missed_tokens",
    "baseline_cost",
    "proxy_ms",
    "health",
)


class Span(NamedTuple):
    name: str
    start_time: float  # Unix time
    duration_ms: float
    attributes: Mapping[str, Any]  # it has `error.type` if the call failed
    parent: Mapping[str, str]  # the caller's W3C trace context headers


def load_exporter(settings: Settings) -> Callable[[], SpanExporter] | None:
    """Return a factory of exporters if `otlp_endpoint` is set, and only then import the SDK.

    OTEL_EXPORTER_OTLP_ENDPOINT is not read, because a user may have set it for another program.

    Raises:
        TrimtabError: The URL is invalid, or the SDK is not installed.
    """
    if not settings.otlp_endpoint:
        return None
    parts = parse_http_url(settings.otlp_endpoint, "`otlp_endpoint`")
    if parts.query or parts.fragment or "@" in parts.netloc:  # the SDK logs the URL
        raise TrimtabError("`otlp_endpoint` must have no query or password. Use OTEL_EXPORTER_OTLP_HEADERS for a key.")
    try:
        from trimtab.signals.otlp import SpanExporter
    except ImportError as error:
        raise TrimtabError(describe_missing_extra("`otlp_endpoint`", "otel")) from error
    return partial(SpanExporter, parts.geturl().rstrip("/").removesuffix(TRACES_PATH) + TRACES_PATH)


def describe_call(
    call: Call, record: CallRecord, state: RequestState | None, prompt: Prompt | None, response: ParsedResponse | None
) -> Span:
    """Return the span of an agent's call, which includes its retries and its internal tool rounds."""
    is_stream = call.is_stream
    if state and is_stream is None:
        is_stream = call.api_format.is_stream_request(state.history.envelope)
    error_type = None
    if record.status >= 400:
        error_type = str(record.status)
    elif response and response.has_failed:
        error_type = "_OTHER"
    attributes = {
        "error.type": error_type,
        "http.response.status_code": record.status,
        "gen_ai.request.stream": is_stream or None,
        "gen_ai.request.max_tokens": prompt and prompt.output_limit,
        "gen_ai.conversation.compacted": True if prompt and prompt.plan and prompt.plan.compaction else None,
        "gen_ai.response.finish_reasons": [record.finish] if record.finish else None,
        "gen_ai.response.time_to_first_chunk": record.first_token_ms and record.first_token_ms / 1000,
        "trimtab.alerts": sorted(record.alerts) if record.alerts else None,
        **{f"trimtab.{name}": getattr(record, name) for name in _RECORD_FIELDS},
    }
    return _create_span(call, record, response, attributes)


def describe_proxy_call(call: Call, record: ProxyCall, response: ParsedResponse | None) -> Span:
    """Return the span of a summary request or a cache refresh that follows the agent's `call`."""
    attributes = {"error.type": "_OTHER" if record.outcome == "failed" else None, "trimtab.purpose": record.purpose}
    return _create_span(call, record, response, attributes)


def _create_span(
    call: Call, record: CallRecord | ProxyCall, response: ParsedResponse | None, attributes: dict[str, Any]
) -> Span:
    operation_name = call.api_format.operation_name
    provider_name = call.upstream.provider.name or call.upstream.name
    address = urlsplit(call.upstream.root_url)
    attributes = attributes | {
        "gen_ai.operation.name": operation_name,
        "gen_ai.provider.name": _PROVIDER_NAMES.get(provider_name, provider_name),
        "gen_ai.conversation.id": record.conversation or None,
        "gen_ai.request.model": record.model or None,
        "gen_ai.response.model": sanitize_label(response.model) if response and response.model else None,
        "gen_ai.usage.input_tokens": record.prompt_tokens,
        "gen_ai.usage.output_tokens": record.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": record.cached_tokens or None,
        "gen_ai.usage.cache_write.input_tokens": record.written_tokens or None,
        "server.address": address.hostname,
        "server.port": address.port or (443 if address.scheme == "https" else 80),
        "trimtab.owner": call.grant.owner,
        "trimtab.project": call.grant.project,
        "trimtab.cost": record.cost,
    }
    return Span(
        name=f"{operation_name} {record.model}".rstrip(),
        start_time=record.time,
        duration_ms=record.total_ms or 0,
        attributes={name: value for name, value in attributes.items() if value is not None},
        parent=call.trace_context,
    )
