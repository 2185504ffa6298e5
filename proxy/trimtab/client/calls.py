"""One model call from a host program. It runs on the background loop, and the caller pulls its response."""

import asyncio
import contextlib
from dataclasses import replace
from typing import NamedTuple

import httpx2
from multidict import CIMultiDict

from trimtab.client.event_loop import BackgroundLoop
from trimtab.client.upstream import FORWARDED_EXTENSIONS, HttpxTransport, RawHeaders, decode_headers, encode_headers
from trimtab.errors import CallError, TrimtabError
from trimtab.formats.envelope import check_body_length, decompress_body
from trimtab.formats.registry import Endpoint
from trimtab.runtime.core import Runtime
from trimtab.runtime.exchange import ClientRequest
from trimtab.runtime.handler import handle_http_call
from trimtab.runtime.headers import create_call
from trimtab.runtime.transport import RequestSigner, Route, parse_deployment
from trimtab.settings import Settings
from trimtab.settings.source import SettingsSource
from trimtab.types import Grant
from trimtab.upstreams import create_exact_upstream

MAX_BUFFERED_CHUNKS = 64  # the upstream is not read while the caller is this far behind


class ClientConfig(NamedTuple):
    settings: Settings
    settings_source: SettingsSource
    grant: Grant


class BackgroundCall:
    """The `ResponseWriter` of the call, and the source from which the caller reads. Its coroutines run on `loop`."""

    def __init__(
        self,
        loop: BackgroundLoop,
        config: ClientConfig,
        endpoint: Endpoint,
        request: httpx2.Request,
        signer: RequestSigner | None,
    ) -> None:
        self.loop = loop
        self.status = 0
        self.headers: RawHeaders = []
        self.whole_body: bytes | None = None  # None for a stream
        self._config = config
        self._endpoint = endpoint
        self._request = request
        self._signer = signer
        self._host_trace_context: dict[str, str] = {}
        if config.settings.otlp_endpoint and "traceparent" not in request.headers:
            from trimtab.signals.otlp import get_current_trace_context  # an optional dependency

            self._host_trace_context = get_current_trace_context()  # it is visible only on the caller's thread
        self._task: asyncio.Task[None] | None = None
        self._is_readable = asyncio.Event()
        self._chunks: asyncio.Queue[bytes] = asyncio.Queue(MAX_BUFFERED_CHUNKS)
        self._is_complete = False
        self._connection_error: httpx2.RequestError | None = None  # why the stream was aborted

    # The caller's side.

    @property
    def is_finished(self) -> bool:
        return self._task is not None and self._task.done()

    async def start(self) -> None:
        """Return once a stream has started, or a whole response has been received and recorded."""
        self._task = task = asyncio.create_task(self._run_call())
        self.loop.call_tasks.add(task)
        task.add_done_callback(self._handle_task_done)
        try:
            await self._is_readable.wait()
        except asyncio.CancelledError:
            self._cancel_task()
            raise
        if not self.has_started:
            if task.cancelled():
                raise httpx2.ReadError("The call was cancelled because the process is exiting.")
            task.result()

    async def read_chunk(self) -> bytes:
        """Return all available bytes, or `b""` at the end."""
        try:
            chunks = [await self._chunks.get()]
        except asyncio.QueueShutDown:
            if self._connection_error:
                raise self._connection_error from None
            if not self._is_complete:
                raise httpx2.RemoteProtocolError("The response ended before it was complete.") from None
            return b""
        while not self._chunks.empty():
            chunks.append(self._chunks.get_nowait())
        return b"".join(chunks)

    async def close(self) -> None:
        """Cancel the upstream request if it is unfinished, and wait until the call is recorded."""
        assert self._task
        self._cancel_task()
        await asyncio.wait([self._task])

    def cancel(self) -> None:
        """Cancel the call from any thread."""
        if not self.is_finished:
            self.loop.call_soon(self._cancel_task)

    def _cancel_task(self) -> None:
        """A second cancellation would interrupt the wait for the call's record."""
        if self._task and not self._task.cancelling() and not self._is_complete:
            self._task.cancel()

    # The request loop's side.

    @property
    def has_started(self) -> bool:
        return self.status != 0

    async def send_whole(self, status: int, headers: CIMultiDict[str], body: bytes) -> None:
        self.status = status
        self.headers = [*encode_headers(headers), (b"Content-Length", b"%d" % len(body))]
        self.whole_body = body

    async def start_stream(self, status: int, headers: CIMultiDict[str]) -> None:
        self.status = status
        self.headers = encode_headers(headers)
        self._is_readable.set()

    async def write_chunk(self, chunk: bytes) -> None:
        if chunk:
            await self._chunks.put(chunk)

    async def finish_stream(self) -> None:
        self._is_complete = True

    async def abort_stream(self, error: CallError, error_chunk: bytes) -> None:
        if isinstance(error.__cause__, httpx2.RequestError):  # the SDK has its own errors for these
            self._connection_error = error.__cause__
        else:
            await self.write_chunk(error_chunk)

    async def _run_call(self) -> None:
        runtime = await self.loop.get_runtime(self._config.settings, self._config.settings_source)
        try:
            await self._forward_request(runtime)
        except CallError as error:
            if isinstance(error.__cause__, httpx2.RequestError):  # the SDK has its own errors and retries for these
                raise error.__cause__ from None
            headers = CIMultiDict({"Content-Type": "application/json", **(error.headers or {})})
            await self.send_whole(error.status, headers, self._endpoint.api_format.encode_error(error))
        finally:
            if self.loop.flushes_each_call:
                await runtime.writer.flush_when_unlocked()

    async def _forward_request(self, runtime: Runtime) -> None:
        request = self._request
        runtime.recall.throttle.notify_call_started()
        headers = decode_headers(request.headers)
        body = request.content
        check_body_length(len(body))
        if encoding := headers.get("Content-Encoding"):
            body = await asyncio.to_thread(decompress_body, body, encoding)
        route = _create_route(request.url, self._endpoint)._replace(signer=self._signer)
        call = create_call(self._endpoint, route, self._config.grant, headers, body)
        if self._host_trace_context:
            call = replace(call, trace_context=self._host_trace_context)
        extensions = {name: value for name, value in request.extensions.items() if name in FORWARDED_EXTENSIONS}
        transport = HttpxTransport(self.loop.pools, extensions, headers.get("Host"))
        await handle_http_call(runtime, call, ClientRequest(route, headers, request.content), transport, self)

    def _handle_task_done(self, task: asyncio.Task[None]) -> None:
        self.loop.call_tasks.discard(task)
        self._chunks.shutdown()
        self._is_readable.set()


async def record_relayed_call(loop: BackgroundLoop, config: ClientConfig, url: httpx2.URL, endpoint: str) -> None:
    """Count a model call that goes directly to `url`. An unavailable store does not fail that call."""
    with contextlib.suppress(TrimtabError):
        runtime = await loop.get_runtime(config.settings, config.settings_source)
        upstream = create_exact_upstream(f"{url.scheme}://{url.netloc.decode()}")
        runtime.signals.record_relayed_call(config.grant, upstream, endpoint)
        if loop.flushes_each_call:
            await runtime.writer.flush_when_unlocked()


def _create_route(url: httpx2.URL, endpoint: Endpoint) -> Route:
    """Derive the upstream from the SDK's base URL, which is `url` without the endpoint's own path."""
    path = url.raw_path.decode().partition("?")[0].rstrip("/")
    upstream = create_exact_upstream(f"{url.scheme}://{url.netloc.decode()}{endpoint.base_path}")
    return Route(upstream, str(url), parse_deployment(path))
