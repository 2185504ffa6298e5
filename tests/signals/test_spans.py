"""The spans that an OTLP collector receives."""

import asyncio
import sys
import textwrap
from dataclasses import dataclass, field

import pytest
from aiohttp import web
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from tests.support.api_formats import ALL_API_FORMATS, CHAT
from tests.support.commands import run_command_in_thread
from tests.support.histories import TOOLS, make_assistant_message, make_session, make_user_message
from tests.support.provider import serve_handler
from tests.support.proxy import wait_until
from tests.support.summaries import AUTO, SummaryModel, make_working_session
from trimtab import TrimtabError, create_http_client
from trimtab.replay import demo
from trimtab.signals import otlp

TRACE_ID, PARENT_ID = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
HELLO = [make_user_message("Hello.")]


def decode_value(value):
    content = getattr(value, value.WhichOneof("value"))
    return list(map(decode_value, content.values)) if value.HasField("array_value") else content


def decode_attributes(message):
    return {attribute.key: decode_value(attribute.value) for attribute in message.attributes}


@dataclass
class MockCollector:
    url: str = ""
    headers: dict = field(default_factory=dict)  # of the last request
    bodies: list = field(default_factory=list)
    may_respond: asyncio.Event = field(default_factory=asyncio.Event)

    async def handle_request(self, request):
        assert (request.path, request.content_type) == ("/v1/traces", "application/x-protobuf")
        self.headers = request.headers
        self.bodies.append(await request.read())
        await self.may_respond.wait()
        return web.Response(content_type="application/x-protobuf")

    @property
    def batches(self):
        return [batch for body in self.bodies for batch in ExportTraceServiceRequest.FromString(body).resource_spans]

    @property
    def spans(self):
        return [span for batch in self.batches for scope in batch.scope_spans for span in scope.spans]

    async def wait_for_spans(self, span_count):
        return await wait_until(lambda: len(self.spans) >= span_count and self.spans)


@pytest.fixture
async def collector(monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "5")
    monkeypatch.setattr(otlp, "FLUSH_TIMEOUT_SECONDS", 0)  # a proxy closes on the loop that serves this collector
    collector = MockCollector()
    collector.may_respond.set()
    async with serve_handler(collector.handle_request) as collector.url:
        yield collector


async def run_host_program(source, **variables):
    """Run `source` with `variables` and a `call_model` function, and return its output."""
    preamble = f"""
        import sys, trimtab
        globals().update({variables!r})
        def call_model(**settings):
            client = trimtab.create_http_client(**settings)
            client.post(provider_url + "/v1/chat/completions", json={{"model": "m", "messages": {HELLO!r}}})
    """
    program = textwrap.dedent(preamble) + textwrap.dedent(source)
    pipes = dict.fromkeys(("stdout", "stderr"), asyncio.subprocess.PIPE)
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", program, **pipes)
    stdout, stderr = await process.communicate()
    assert (process.returncode, stderr.decode()) == (0, "")
    return stdout.decode().strip()


@pytest.mark.parametrize("api_format", ALL_API_FORMATS, ids=lambda api_format: api_format.name)
async def test_a_compacted_call_has_the_conventional_attributes(start_runtime, provider, collector, api_format):
    proxy = start_runtime(otlp_endpoint=collector.url, window=6000, price={"input": 1, "output": 0})
    response = await proxy.send_history(api_format, make_working_session(), stream=True)

    (span,) = await collector.wait_for_spans(1)
    operation_name = "generate_content" if api_format.name == "gemini" else "chat"
    assert (span.name, span.kind, span.parent_span_id) == (f"{operation_name} m", Span.SPAN_KIND_CLIENT, b"")
    assert span.status.code == Status.STATUS_CODE_UNSET
    assert span.start_time_unix_nano < span.end_time_unix_nano
    attributes = decode_attributes(span)
    expected_attributes = {
        "gen_ai.operation.name": operation_name,
        "gen_ai.provider.name": "default",
        "gen_ai.request.model": "m",
        "gen_ai.request.stream": True,
        "gen_ai.conversation.id": response.headers["x-trimtab-conversation"],
        "gen_ai.conversation.compacted": True,
        "gen_ai.usage.input_tokens": provider.last_request.prompt_tokens,
        "gen_ai.usage.output_tokens": provider.output_tokens,
        "server.address": "127.0.0.1",
        "server.port": int(provider.url.rpartition(":")[2]),
        "trimtab.action": "trim",
        "trimtab.tokens_received": int(response.headers["x-trimtab-tokens-received"]),
        "trimtab.cost": pytest.approx(provider.last_request.prompt_tokens / 1e6),
    }
    assert {name: attributes.get(name) for name in expected_attributes} == expected_attributes
    assert len(attributes["gen_ai.response.finish_reasons"]) == 1
    assert decode_attributes(collector.batches[0].resource)["service.name"] == "trimtab"


async def test_no_text_credential_or_error_message_is_exported(start_runtime, provider, collector):
    proxy = start_runtime(otlp_endpoint=collector.url)
    provider.model = lambda _request: make_assistant_message("Zanzibar is the answer.")
    headers = {"Authorization": "Bearer Zanzibar", "x-session-id": "Zanzibar", "baggage": "user=Zanzibar"}
    request = {"path": "/v1/chat/completions?key=Zanzibar", "headers": headers, "user": "Zanzibar"}
    await proxy.send_chat([make_user_message("Zanzibar?")], **request)
    provider.queue_error(403, "The prompt `Zanzibar?` is forbidden.")
    await proxy.send_chat([make_user_message("Zanzibar?")], **request)

    _, failed_span = await collector.wait_for_spans(2)
    assert failed_span.status.code == Status.STATUS_CODE_ERROR
    assert decode_attributes(failed_span)["error.type"] == "403"
    assert b"Zanzibar" not in b"".join(collector.bodies)


async def test_traceparent_sets_the_parent_and_the_sampling_and_is_forwarded(start_runtime, provider, collector):
    proxy = start_runtime(otlp_endpoint=f"{collector.url}/v1/traces")
    for traceparent in (f"00-{TRACE_ID}-{PARENT_ID}-00", "invalid", f"00-{TRACE_ID}-{PARENT_ID}-01"):
        await proxy.send_chat(HELLO, headers={"Traceparent": traceparent, "Tracestate": "vendor=1"})
        assert provider.last_request.headers["traceparent"] == traceparent

    root, child = await collector.wait_for_spans(2)
    assert root.parent_span_id == b""
    assert (child.trace_id.hex(), child.parent_span_id.hex(), child.trace_state) == (TRACE_ID, PARENT_ID, "vendor=1")


async def test_a_summary_request_has_its_own_span(start_runtime, provider, collector):
    model = SummaryModel(provider)
    proxy = start_runtime(otlp_endpoint=collector.url, **AUTO)
    messages = make_working_session()
    for end_index in range(2, len(messages), 2):
        if not model.requests:
            await proxy.send_history(CHAT, messages[:end_index], tools=TOOLS)

    def find_summary_attributes():
        return next((each for each in map(decode_attributes, collector.spans) if "trimtab.purpose" in each), None)

    attributes = await wait_until(find_summary_attributes)
    assert attributes["trimtab.purpose"] == "summary"
    assert attributes["gen_ai.usage.input_tokens"] == model.requests[0].prompt_tokens
    assert b"Findings" not in b"".join(collector.bodies)


async def test_the_standard_variables_configure_the_exporter_but_not_its_endpoint(
    start_runtime, provider, collector, monkeypatch
):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "gateway")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "x-team=blue")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT", provider.url)
    await start_runtime(otlp_endpoint=collector.url).send_chat(HELLO)

    await collector.wait_for_spans(1)
    assert decode_attributes(collector.batches[0].resource)["service.name"] == "gateway"
    assert collector.headers["x-team"] == "blue"


async def test_calls_succeed_while_the_collector_hangs(start_runtime, collector):
    collector.may_respond.clear()
    proxy = start_runtime(otlp_endpoint=collector.url)
    await proxy.send_chat(HELLO)
    await collector.wait_for_spans(1)

    await proxy.replay_session(make_session(2))
    assert len(collector.spans) == 1
    collector.may_respond.set()
    await collector.wait_for_spans(4)


async def test_the_standard_endpoint_variable_does_not_enable_or_import_the_exporter(provider, collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
    source = 'call_model(); print([name for name in sys.modules if name.startswith("opentelemetry.")])'
    assert await run_host_program(source, provider_url=provider.url) == "[]"
    assert (len(provider.calls), collector.bodies) == (1, [])


async def test_a_host_program_keeps_its_provider_and_its_span_is_the_parent(provider, collector, monkeypatch):
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "600000")  # so only the exit handler exports
    source = """
        from opentelemetry import trace
        from opentelemetry.sdk.trace import TracerProvider

        call_model(otlp_endpoint=collector_url)
        host_provider = TracerProvider()
        trace.set_tracer_provider(host_provider)
        assert trace.get_tracer_provider() is host_provider
        with trace.get_tracer("host").start_as_current_span("task") as span:
            call_model(otlp_endpoint=collector_url)
        print(trace.format_span_id(span.context.span_id))
    """
    host_span_id = await run_host_program(source, provider_url=provider.url, collector_url=collector.url)
    assert [span.parent_span_id.hex() for span in collector.spans] == ["", host_span_id]
    assert "traceparent" not in provider.last_request.headers


async def test_replay_exports_nothing(collector, monkeypatch):
    exporter_urls = []
    monkeypatch.setattr(otlp, "SpanExporter", exporter_urls.append)
    monkeypatch.setattr(demo, "ENTITIES", demo.ENTITIES[:1])
    monkeypatch.setenv("TRIMTAB_OTLP_ENDPOINT", collector.url)
    result = await run_command_in_thread("replay", "--demo", "--no-dashboard")
    assert (result.exit_code, exporter_urls) == (0, [])


async def test_a_missing_extra_is_reported_before_the_first_call(start_proxy, collector, monkeypatch):
    monkeypatch.setitem(sys.modules, "trimtab.signals.otlp", None)
    with pytest.raises(TrimtabError, match="needs the `otel` extra"):
        create_http_client(otlp_endpoint=collector.url)
    with pytest.raises(TrimtabError, match="needs the `otel` extra"):
        await start_proxy(otlp_endpoint=collector.url)


@pytest.mark.parametrize("template", ["{address}", "http://me:sesame@{address}", "http://{address}?key=sesame"])
async def test_an_invalid_endpoint_is_rejected_without_quoting_it(collector, template):
    with pytest.raises(TrimtabError, match="`otlp_endpoint`") as error:
        create_http_client(otlp_endpoint=template.format(address=collector.url.removeprefix("http://")))
    assert "sesame" not in str(error.value)
