"""Exports spans with the OpenTelemetry SDK. Import it through `spans.load_exporter`, since the SDK is an extra.

The tracer provider is private, so a host program's own provider, propagators and current span stay as they are.
"""

import contextlib
import threading
from collections.abc import Callable
from importlib.metadata import version
from typing import TYPE_CHECKING

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from trimtab.errors import TrimtabError

if TYPE_CHECKING:
    from trimtab.signals.spans import Span

FLUSH_TIMEOUT_SECONDS = 3  # the longest that an unavailable collector delays the exit

_PROPAGATOR = TraceContextTextMapPropagator()


class SpanExporter:
    """Sends spans to `url` in batches, from the SDK's thread. The SDK reads its own OTEL_* variables."""

    def __init__(self, url: str) -> None:
        try:
            resource = Resource.create({SERVICE_NAME: "trimtab"}).merge(OTELResourceDetector().detect())
            self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
            self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(url)))
        except (ValueError, RuntimeError) as error:
            raise TrimtabError(f"Cannot export traces, because an OTEL_* variable is invalid: {error}") from error
        self._tracer = self._provider.get_tracer("trimtab", version("trimtab"))

    def export_span(self, span: Span) -> None:
        """Queue `span`. This does not block: if the queue is full, the SDK drops the oldest span."""
        start_ns = round(span.start_time * 1e9)
        parent = _PROPAGATOR.extract(span.parent, Context())
        sdk_span = self._tracer.start_span(span.name, parent, SpanKind.CLIENT, span.attributes, start_time=start_ns)
        if "error.type" in span.attributes:
            sdk_span.set_status(StatusCode.ERROR)
        sdk_span.end(start_ns + round(span.duration_ms * 1e6))

    def flush(self) -> None:
        _run_with_timeout(self._provider.force_flush)

    def close(self) -> None:
        _run_with_timeout(self._provider.shutdown)


def get_current_trace_context() -> dict[str, str]:
    """Return the trace context headers for the current span of the calling thread or task, if it has one."""
    headers: dict[str, str] = {}
    _PROPAGATOR.inject(headers)
    return headers


def _run_with_timeout(operation: Callable[[], object]) -> None:
    """The SDK ignores the timeout of a flush, and retries each batch for ten seconds."""
    thread = threading.Thread(target=operation, name="trimtab-otlp", daemon=True)
    with contextlib.suppress(RuntimeError):  # a finalizing interpreter starts no thread
        thread.start()
        thread.join(FLUSH_TIMEOUT_SECONDS)
