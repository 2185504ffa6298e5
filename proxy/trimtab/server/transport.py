"""The server's aiohttp implementations of `Transport` and `ResponseWriter`, and the relay for all other requests.

A POST that fails on a reused connection may have been received, so it is never resent. The pools therefore discard
each connection that the server is likely to close. aiohttp itself resends idempotent methods once.
"""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import aiohttp
from aiohttp import web
from aiohttp.connector import Connection
from multidict import CIMultiDict
from yarl import URL

from trimtab.errors import CallError
from trimtab.runtime.headers import build_upstream_headers, filter_forwarded_headers
from trimtab.runtime.transport import Route, create_unreachable_error
from trimtab.server.limits import ReserveBytes, read_body
from trimtab.tls import get_tls_context
from trimtab.upstreams import find_http_proxy

CONNECT_TIMEOUT_SECONDS = 10
READ_TIMEOUT_SECONDS = 1800  # a local model can take this long to read a prompt
WRITE_TIMEOUT_SECONDS = 300  # for which a client may leave its response unread
TLS_KEEPALIVE_SECONDS = 15
PLAINTEXT_KEEPALIVE_SECONDS = 4  # uvicorn and Node.js close an idle connection after 5 seconds
MAX_BUFFERED_BODY_BYTES = 1 << 20  # a larger body of a request that is not a model call is streamed
MAX_UNTIMED_WRITE_BYTES = 1 << 14  # a write below this cannot block, and a timer would cost more than the write


class _ClientResponse(aiohttp.ClientResponse):
    async def start(self, connection: Connection) -> Self:
        """Discard an unreliable connection as soon as the headers arrive, before another request can acquire it."""
        protocol = connection.protocol
        await super().start(connection)
        if protocol is not None and not self._is_connection_reusable():
            protocol.force_close()
            if self.connection is None:  # the body arrived with the headers, so the connection is already pooled
                protocol.close()
        return self

    def _is_connection_reusable(self) -> bool:
        """llama.cpp advertises keep-alive but closes the connection after each stream.

        Servers that embed it may send another `Server` header. Without TLS, a new connection is cheap enough to open
        after every stream.
        """
        is_plaintext_stream = self.url.scheme == "http" and self.content_type == "text/event-stream"
        return not (is_plaintext_stream or self.headers.get("Server") == "llama.cpp")


def _create_connector(keepalive_seconds: float) -> aiohttp.TCPConnector:
    return aiohttp.TCPConnector(limit=0, keepalive_timeout=keepalive_seconds, ssl=get_tls_context())


def open_session(connector: aiohttp.BaseConnector, **options: Any) -> aiohttp.ClientSession:
    """Return a client for all callers to share: it adds no headers, follows no redirects and stores no cookies."""
    return aiohttp.ClientSession(
        connector=connector,
        timeout=aiohttp.ClientTimeout(total=None, connect=CONNECT_TIMEOUT_SECONDS, sock_read=READ_TIMEOUT_SECONDS),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent", "Content-Type"),
        auto_decompress=False,
        max_field_size=65_536,
        response_class=_ClientResponse,
        **options,
    )


@dataclass
class AiohttpResponse:
    route: Route
    response: aiohttp.ClientResponse

    @property
    def status(self) -> int:
        return self.response.status

    @property
    def headers(self) -> Mapping[str, str]:
        return self.response.headers

    @property
    def is_at_eof(self) -> bool:
        return self.response.content.at_eof()

    async def read_chunk(self) -> bytes:
        try:
            return await self.response.content.readany()
        except (aiohttp.ClientError, TimeoutError) as error:
            raise translate_error(self.route, error) from error

    def close(self) -> None:
        self.response.release()


class AiohttpTransport:
    def __init__(self) -> None:
        self.tls_session = open_session(_create_connector(TLS_KEEPALIVE_SECONDS))
        self.plaintext_session = open_session(_create_connector(PLAINTEXT_KEEPALIVE_SECONDS))

    def get_session(self, route: Route) -> aiohttp.ClientSession:
        return self.tls_session if route.url.startswith("https:") else self.plaintext_session

    async def send_request(
        self,
        method: str,
        route: Route,
        headers: CIMultiDict[str],
        body: aiohttp.StreamReader | bytes | None,
        *,
        decompresses: bool = True,
    ) -> AiohttpResponse:
        if route.signer:
            assert not isinstance(body, aiohttp.StreamReader)
            headers = await route.signer.sign_request(method, route.url, headers, body or b"")
        try:
            response = await self.get_session(route).request(
                method,
                URL(route.url, encoded=True),
                headers=headers,
                data=body,
                allow_redirects=False,
                auto_decompress=decompresses,
                proxy=find_http_proxy(route.upstream.root_url),
            )
        except (aiohttp.ClientError, TimeoutError) as error:
            raise translate_error(route, error) from error
        return AiohttpResponse(route, response)

    async def aclose(self) -> None:
        await self.tls_session.close()
        await self.plaintext_session.close()


@dataclass
class AiohttpResponseWriter:
    request: web.BaseRequest
    response: web.StreamResponse | None = None

    @property
    def has_started(self) -> bool:
        return self.response is not None

    async def send_whole(self, status: int, headers: CIMultiDict[str], body: bytes) -> None:
        await self._prepare_response(web.Response(status=status, headers=headers, body=body))
        await self.finish_stream()

    async def start_stream(self, status: int, headers: CIMultiDict[str]) -> None:
        await self._prepare_response(web.StreamResponse(status=status, headers=headers))

    async def write_chunk(self, chunk: bytes) -> None:
        assert self.response is not None
        try:
            await write_with_timeout(self.request, self.response.write, chunk)
        except ConnectionError as error:
            raise asyncio.CancelledError from error  # as when aiohttp is the first to notice the disconnection

    async def finish_stream(self) -> None:
        assert self.response is not None
        try:
            await self.response.write_eof()
        except ConnectionError as error:
            raise asyncio.CancelledError from error

    async def abort_stream(self, _error: CallError, error_chunk: bytes) -> None:
        await self.write_chunk(error_chunk)
        _close_connection(self.request)

    async def _prepare_response(self, response: web.StreamResponse) -> None:
        self.response = response
        try:
            await response.prepare(self.request)
        except ConnectionError as error:
            raise asyncio.CancelledError from error


async def relay_request(
    transport: AiohttpTransport,
    request: web.BaseRequest,
    route: Route,
    reserve_bytes: ReserveBytes,
    buffered_body: bytes | None = None,
) -> web.StreamResponse:
    """Forward a request that is not a model call, and its response, unmodified.

    `buffered_body` is its body, if that has already been read.
    """
    body: aiohttp.StreamReader | bytes | None = request.content if request.body_exists else None
    if buffered_body is not None:
        body = buffered_body or None
    elif 0 < (request.content_length or 0) <= MAX_BUFFERED_BODY_BYTES:
        body = await read_body(request, reserve_bytes)
    headers = build_upstream_headers(request.headers, route.credentials)
    upstream = await transport.send_request(request.method, route, headers, body, decompresses=False)
    return await relay_response(request, upstream.response, {"x-trimtab-action": "pass"})


async def relay_response(
    request: web.BaseRequest, upstream: aiohttp.ClientResponse, extra_headers: dict[str, str]
) -> web.StreamResponse:
    async with upstream:
        response = web.StreamResponse(status=upstream.status, headers=filter_forwarded_headers(upstream.headers))
        response.headers.update(extra_headers)
        try:
            await response.prepare(request)
            async for chunk in upstream.content.iter_any():
                await write_with_timeout(request, response.write, chunk)
        except aiohttp.ClientError, TimeoutError, ConnectionError:
            _close_connection(request)
        return response


def translate_error(route: Route, error: Exception) -> CallError:
    if isinstance(error, TimeoutError):
        return create_unreachable_error(route, 504, "it did not answer in time")
    if isinstance(error, aiohttp.ClientConnectorError):
        return create_unreachable_error(route, 502, f"cannot connect ({error.os_error})")
    return create_unreachable_error(route, 502, f"the connection broke ({type(error).__name__})")


def _close_connection(request: web.BaseRequest) -> None:
    """End a response without its last chunk, so that the client knows that it is incomplete."""
    if request.transport:
        request.transport.close()


async def write_with_timeout(request: web.BaseRequest, write: Callable[[bytes], Awaitable[None]], data: bytes) -> None:
    """Wait for a slow client. The upstream is not read meanwhile, so no data accumulates."""
    if not request.transport or request.transport.get_write_buffer_size() + len(data) < MAX_UNTIMED_WRITE_BYTES:
        await write(data)
        return
    try:
        async with asyncio.timeout(WRITE_TIMEOUT_SECONDS):
            await write(data)
    except TimeoutError as error:
        if request.transport:
            request.transport.abort()
        raise ConnectionResetError from error
