"""The `Transport` of calls that have arrived on a WebSocket. It presents an upstream WebSocket's frames as SSE."""

import asyncio
import contextlib
from collections.abc import Mapping
from dataclasses import dataclass

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from trimtab.errors import CallError
from trimtab.formats.framing import MAX_EVENT_BYTES, encode_event
from trimtab.formats.responses_websocket import (
    BETA_PREFIX,
    ClientFrame,
    encode_create_frame,
    parse_server_event,
    read_response_id,
)
from trimtab.runtime.transport import Route, UpstreamResponse, create_unreachable_error
from trimtab.server.transport import READ_TIMEOUT_SECONDS, AiohttpTransport, open_session, translate_error
from trimtab.upstreams import PURPOSE_HEADER, find_http_proxy

HANDSHAKE_TIMEOUT_SECONDS = 10  # Codex waits 15 seconds for its own handshake, which includes this one
FAILURE_TIMEOUT_SECONDS = 5  # for the `response.failed` that follows an error event
MAX_BUFFERED_FRAMES = 64  # the upstream is not read while the client is this far behind
MAX_REFUSAL_BYTES = 1 << 16

_BODY_HEADERS = ("Content-Type", "Accept-Encoding")


@dataclass
class HandshakeRefusedError(Exception):
    """The upstream has answered a handshake with an ordinary response."""

    status: int
    headers: Mapping[str, str]
    body: bytes


class UpstreamConnection:
    """An open WebSocket. A task reads it all the time, since that is what answers the upstream's pings."""

    def __init__(
        self, route: Route, websocket: aiohttp.ClientWebSocketResponse[bool], handshake: aiohttp.ClientResponse
    ):
        self.handshake_headers = handshake.headers
        self.is_busy = False  # a response on it has not ended, or has ended with an error that more frames may follow
        self.response_id = ""  # of the latest response
        self._route = route
        self._websocket = websocket
        self._handshake = handshake
        self._frames: asyncio.Queue[bytes] = asyncio.Queue(MAX_BUFFERED_FRAMES)
        self._reader = asyncio.create_task(self._read_frames())
        self._has_activity = False  # since the last check; a timer for each frame would cost more than relaying it
        self._timer = asyncio.get_running_loop().call_later(READ_TIMEOUT_SECONDS, self._close_if_silent)

    @property
    def is_reusable(self) -> bool:
        return not (self.is_busy or self._websocket.closed or self._reader.done())

    @property
    def has_buffered_frames(self) -> bool:
        return not self._frames.empty()

    async def send_frame(self, data: bytes) -> None:
        self._has_activity = True
        try:
            await self._websocket.send_frame(data, aiohttp.WSMsgType.TEXT)
        except (aiohttp.ClientError, ConnectionError) as error:
            raise translate_error(self._route, error) from error

    async def receive_frame(self) -> bytes:
        """Return the next frame, or `b""` once the connection has closed."""
        self._has_activity = True
        try:
            return await self._frames.get()
        except asyncio.QueueShutDown:
            return b""

    def close(self) -> None:
        """Close the socket, which cancels a response in progress."""
        self.is_busy = True
        self._timer.cancel()
        self._reader.cancel()
        self._frames.shutdown()
        self._handshake.close()

    def close_after(self, delay_seconds: float) -> None:
        self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(delay_seconds, self.close)

    def _close_if_silent(self) -> None:
        if not self._has_activity:
            self.close()
            return
        self._has_activity = False
        self._timer = asyncio.get_running_loop().call_later(READ_TIMEOUT_SECONDS, self._close_if_silent)

    async def _read_frames(self) -> None:
        with contextlib.suppress(aiohttp.ClientError, ConnectionError, asyncio.QueueShutDown):
            async for message in self._websocket:
                if isinstance(message.data, bytes) and message.data:
                    await self._frames.put(message.data)
        self._frames.shutdown()


class _WebSocketResponse:
    """The frames of one response. An error in place of its first event becomes its status and its body."""

    def __init__(self, route: Route, connection: UpstreamConnection) -> None:
        self.status = 200
        self.headers = CIMultiDict({"Content-Type": "text/event-stream"})
        self._route = route
        self._connection = connection
        self._pending_chunk = b""
        self._has_ended = False
        self._has_error = False

    @property
    def is_at_eof(self) -> bool:
        return self._has_ended and not self._pending_chunk

    async def wait_for_start(self) -> None:
        """Frames such as a report of rate limits may precede the response."""
        while data := await self._receive_frame():
            event = parse_server_event(data)
            if event.error_status:
                self.status, self._pending_chunk = event.error_status, data
                self.headers["Content-Type"] = "application/json"
                return
            self._pending_chunk += encode_event(data)
            if event.is_part_of_response:
                return
        raise create_unreachable_error(self._route, 502, "its WebSocket closed")

    async def read_chunk(self) -> bytes:
        if not (self._pending_chunk or self._has_ended) and (data := await self._receive_frame()):
            self._pending_chunk = encode_event(data)
        while self._connection.has_buffered_frames and not self._has_ended:
            self._pending_chunk += encode_event(await self._receive_frame())
        chunk, self._pending_chunk = self._pending_chunk, b""
        return chunk

    def close(self) -> None:
        if self._has_error or not self._has_ended:
            self._connection.close()

    async def _receive_frame(self) -> bytes:
        connection = self._connection
        data = await connection.receive_frame()
        event = parse_server_event(data)
        if event.type == "response.created":
            connection.response_id = read_response_id(data)
        elif event.type == "error":
            connection.close_after(FAILURE_TIMEOUT_SECONDS)
        self._has_error |= event.type == "error" or not data
        self._has_ended = event.is_terminal or not data
        connection.is_busy = self._has_error or not self._has_ended
        return data


class WebSocketTransport:
    """Sends one sequence of prompts on an upstream WebSocket, which it reopens when needed, or else over HTTP.

    Trimtab's own requests always use HTTP, so that they neither wait for a response nor evict it from the connection.
    """

    def __init__(self, http: AiohttpTransport, uses_websocket: bool, connection: UpstreamConnection | None) -> None:
        self._http = http
        self._uses_websocket = uses_websocket
        self._connection = connection

    async def send_request(
        self, method: str, route: Route, headers: CIMultiDict[str], body: bytes | None
    ) -> UpstreamResponse:
        if body is None or PURPOSE_HEADER in headers or not self._uses_websocket:
            return await self._http.send_request(method, route, _remove_websocket_beta(headers), body)
        if not (self._connection and self._connection.is_reusable):
            self.close()
            try:
                self._connection = await connect_websocket(self._http, route, headers)
            except HandshakeRefusedError as refusal:
                cause = f"it refused a WebSocket with status {refusal.status}"
                raise create_unreachable_error(route, 502, cause) from refusal
        connection = self._connection
        connection.is_busy, connection.response_id = True, ""
        response = _WebSocketResponse(route, connection)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(connection.close)
            await connection.send_frame(encode_create_frame(body))
            await response.wait_for_start()
            on_failure.pop_all()
        return response

    async def interrupt_response(self, frame: ClientFrame) -> bool:
        """Forward `frame` if it names the response in progress, and return whether it did."""
        connection = self._connection
        if not (
            connection and connection.is_busy and frame.response_id and frame.response_id == connection.response_id
        ):
            return False
        with contextlib.suppress(CallError):
            await connection.send_frame(frame.encode_interrupt())
            return True
        return False

    def close(self) -> None:
        if self._connection:
            self._connection.close()


async def connect_websocket(http: AiohttpTransport, route: Route, headers: CIMultiDict[str]) -> UpstreamConnection:
    """Raise `HandshakeRefusedError` for any response but an upgrade, even a redirect, and `CallError` for none."""
    handshakes: list[aiohttp.ClientResponse] = []

    async def check_handshake(
        request: aiohttp.ClientRequest, send_request: aiohttp.ClientHandlerType
    ) -> aiohttp.ClientResponse:
        response = await send_request(request)
        if response.status != 101:
            with contextlib.closing(response):
                raise HandshakeRefusedError(response.status, response.headers, await _read_refusal(response))
        handshakes.append(response)
        return response

    headers = headers.copy()
    for name in _BODY_HEADERS:
        headers.popall(name, None)
    connector = http.get_session(route).connector
    assert connector
    try:
        async with (
            asyncio.timeout(HANDSHAKE_TIMEOUT_SECONDS),
            open_session(connector, connector_owner=False, middlewares=(check_handshake,)) as session,
        ):
            websocket = await session.ws_connect(
                URL(route.url, encoded=True),
                headers=headers,
                proxy=find_http_proxy(route.upstream.root_url),
                max_msg_size=MAX_EVENT_BYTES,
                decode_text=False,
            )
    except (aiohttp.ClientError, TimeoutError) as error:
        raise translate_error(route, error) from error
    return UpstreamConnection(route, websocket, handshakes[0])


async def _read_refusal(response: aiohttp.ClientResponse) -> bytes:
    try:
        return await response.content.readexactly(MAX_REFUSAL_BYTES)
    except asyncio.IncompleteReadError as error:
        return error.partial


def _remove_websocket_beta(headers: CIMultiDict[str]) -> CIMultiDict[str]:
    headers = headers.copy()
    betas = [beta.strip() for value in headers.popall("OpenAI-Beta", []) for beta in value.split(",")]
    if other_betas := [beta for beta in betas if not beta.startswith(BETA_PREFIX)]:
        headers["OpenAI-Beta"] = ", ".join(other_betas)
    return headers
