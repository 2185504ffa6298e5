"""A client's WebSocket for Responses. Each request on it is admitted and handled as one over HTTP is."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from typing import NamedTuple

from aiohttp import WSCloseCode, WSMsgType, web
from multidict import CIMultiDict

from trimtab.errors import CallError
from trimtab.formats.base import ApiFormat
from trimtab.formats.framing import EventSplitter, get_event_data
from trimtab.formats.responses_websocket import (
    CREATE_TYPE,
    INTERRUPT_TYPE,
    PER_REQUEST_HEADERS,
    ClientFrame,
    add_stream_id,
    encode_warm_up_events,
    encode_whole_response,
    parse_client_frame,
    parse_server_event,
)
from trimtab.projects import DEFAULT_OWNER
from trimtab.runtime.chain_registry import ChainConnection
from trimtab.runtime.headers import build_upstream_headers, filter_forwarded_headers
from trimtab.runtime.transport import ResponseWriter, Route, Transport
from trimtab.server.limits import create_limit_error
from trimtab.server.transport import AiohttpTransport, write_with_timeout
from trimtab.server.websocket_transport import (
    HandshakeRefusedError,
    UpstreamConnection,
    WebSocketTransport,
    connect_websocket,
)
from trimtab.types import Grant

MAX_FRAME_BYTES = 64 << 20
MAX_INLINE_FRAME_BYTES = 1 << 20  # a larger frame is split off the event loop
MAX_SESSIONS_PER_OWNER = 256
MAX_STREAMS = 32  # on one connection; each has its own connection to the upstream
MAX_PENDING_REQUESTS = 64  # on one connection
IDLE_TIMEOUT_SECONDS = 3600
CLOSE_TIMEOUT_SECONDS = 1
# A client acts on these, for example by renewing its token. After any other refusal the upstream gets HTTP requests.
RELAYED_HANDSHAKE_STATUSES = (401, 429)

log = logging.getLogger("trimtab")


class WebSocketCall(NamedTuple):
    headers: CIMultiDict[str]
    body: bytes
    transport: Transport
    writer: ResponseWriter
    connection: ChainConnection
    is_warm_up: bool
    warm_up_id: str | None  # if set, the request is only recorded, as the response with this id


type HandleCall = Callable[[WebSocketCall], Awaitable[None]]
type AdmitCall = Callable[[int], AbstractAsyncContextManager[HandleCall]]  # takes the request's length in bytes


class FrameWriter:
    """The `ResponseWriter` of one request. It ends each response with an event that clients treat as its end."""

    def __init__(self, request: web.BaseRequest, websocket: web.WebSocketResponse[bool], api_format: ApiFormat) -> None:
        self.has_started = False
        self.stream_id: str | None = None  # each event repeats that of its request
        self._request = request
        self._websocket = websocket
        self._api_format = api_format
        self._splitter = EventSplitter()
        self._last_event = b""

    async def send_whole(self, status: int, headers: Mapping[str, str], body: bytes) -> None:
        self.has_started = True
        await self.send_events([encode_whole_response(status, headers, body)])

    async def start_stream(self, _status: int, _headers: CIMultiDict[str], /) -> None:
        self.has_started = True

    async def write_chunk(self, chunk: bytes) -> None:
        events = [data for data in map(get_event_data, self._splitter.feed(chunk)) if data.lstrip().startswith(b"{")]
        await self.send_events(events)

    async def finish_stream(self) -> None:
        if not parse_server_event(self._last_event).is_terminal:
            await self.send_error(CallError(502, "upstream_incomplete", "The upstream's response has no last event."))

    async def abort_stream(self, error: CallError, _error_chunk: bytes, /) -> None:
        await self.send_error(error)

    async def send_error(self, error: CallError) -> None:
        await self.send_whole(error.status, error.headers or {}, self._api_format.encode_error(error))

    async def send_events(self, events: list[bytes]) -> None:
        """Send a frame for each of `events`, or a ping as a keepalive if there are none."""
        try:
            for event in events:
                await write_with_timeout(self._request, self._send_frame, add_stream_id(event, self.stream_id))
                self._last_event = event
            if not events:
                await write_with_timeout(self._request, self._websocket.ping, b"")
        except ConnectionError as error:
            raise asyncio.CancelledError from error

    async def _send_frame(self, data: bytes) -> None:
        await self._websocket.send_frame(data, WSMsgType.TEXT)


@dataclass
class _Stream:
    """The requests with one `stream_id`."""

    transport: WebSocketTransport
    connection: ChainConnection
    last_task: asyncio.Task[None] | None = None


class WebSocketSession:
    def __init__(
        self, request: web.BaseRequest, api_format: ApiFormat, http: AiohttpTransport, admit_call: AdmitCall
    ) -> None:
        self.chain_connection = ChainConnection()
        self._request = request
        self._api_format = api_format
        self._http = http
        self._admit_call = admit_call
        self._headers = _remove_handshake_headers(request.headers)
        self._websocket: web.WebSocketResponse[bool] = web.WebSocketResponse(
            timeout=CLOSE_TIMEOUT_SECONDS, compress=False, max_msg_size=MAX_FRAME_BYTES, decode_text=False
        )
        self._unused_connection: UpstreamConnection | None = None  # from the handshake, until the first request
        self._streams: dict[str | None, _Stream] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._idle_timeout: asyncio.Timeout | None = None
        self._is_stopping = False

    async def serve_connection(self) -> web.StreamResponse:
        """Complete the handshake, and answer requests until either side closes the connection."""
        try:
            await self._websocket.prepare(self._request)
            await self._receive_frames()
        finally:
            for task in self._tasks:
                task.cancel()
            for stream in self._streams.values():
                stream.transport.close()
            if self._unused_connection:
                self._unused_connection.close()
        await self._websocket.close(code=WSCloseCode.SERVICE_RESTART if self._is_stopping else WSCloseCode.OK)
        return self._websocket

    def close_when_idle(self) -> None:
        """Close the connection as soon as no request is in progress."""
        self._is_stopping = True
        self._reset_idle_timeout()

    async def connect_upstream(self, route: Route) -> web.Response | None:
        """Open the upstream's WebSocket if it has one. Return its refusal if that is for the client."""
        if not self._websocket.can_prepare(self._request):
            raise CallError(400, "invalid_handshake", "The WebSocket handshake is invalid.")
        try:
            headers = build_upstream_headers(self._headers, route.credentials)
            self._unused_connection = await connect_websocket(self._http, route, headers)
        except HandshakeRefusedError as refusal:
            if refusal.status in RELAYED_HANDSHAKE_STATUSES:
                headers = filter_forwarded_headers(refusal.headers, "content-length")
                return web.Response(status=refusal.status, headers=headers, body=refusal.body)
        except CallError as error:
            log.info("%s Its requests will use HTTP.", error)
        else:
            self.chain_connection.is_upstream_stateful = True
            headers = filter_forwarded_headers(self._unused_connection.handshake_headers, "content-length")
            self._websocket.headers.extend(_remove_handshake_headers(headers))
        return None

    async def _receive_frames(self) -> None:
        try:
            async with asyncio.timeout(None) as self._idle_timeout:
                self._reset_idle_timeout()
                async for message in self._websocket:
                    if isinstance(message.data, bytes):
                        await self._handle_frame(message.data)
        except TimeoutError:
            pass
        finally:
            self._idle_timeout = None

    def _reset_idle_timeout(self) -> None:
        if self._idle_timeout and not self._idle_timeout.expired():
            deadline = asyncio.get_running_loop().time() + (0 if self._is_stopping else IDLE_TIMEOUT_SECONDS)
            self._idle_timeout.reschedule(None if self._tasks else deadline)

    async def _handle_frame(self, data: bytes) -> None:
        writer = FrameWriter(self._request, self._websocket, self._api_format)
        try:
            is_large = len(data) > MAX_INLINE_FRAME_BYTES
            frame = await asyncio.to_thread(parse_client_frame, data) if is_large else parse_client_frame(data)
            writer.stream_id = frame.stream_id
            if frame.type_name == CREATE_TYPE:
                self._start_request(frame, writer)
            elif not await self._forward_interrupt(frame) and (refusal := frame.encode_refusal()):
                await writer.send_events([refusal])
        except CallError as error:
            await writer.send_error(error)

    async def _forward_interrupt(self, frame: ClientFrame) -> bool:
        if frame.type_name == INTERRUPT_TYPE:
            for stream in list(self._streams.values()):
                if await stream.transport.interrupt_response(frame):
                    return True
        return False

    def _start_request(self, frame: ClientFrame, writer: FrameWriter) -> None:
        if len(self._tasks) >= MAX_PENDING_REQUESTS:
            raise create_limit_error(f"Trimtab takes at most {MAX_PENDING_REQUESTS} requests at once on a WebSocket.")
        stream = self._streams.get(frame.stream_id) or self._open_stream(frame.stream_id)
        task = asyncio.create_task(self._answer_request(frame, stream, writer, stream.last_task))
        stream.last_task = task
        self._tasks.add(task)
        task.add_done_callback(self._handle_task_done)
        self._reset_idle_timeout()

    def _open_stream(self, stream_id: str | None) -> _Stream:
        """At the limit, an idle stream gives up its upstream connection. It gets a new one if it is used again."""
        if len(self._streams) >= MAX_STREAMS:
            idle_ids = [key for key, stream in self._streams.items() if stream.last_task not in self._tasks]
            if not idle_ids:
                raise create_limit_error(f"Trimtab runs at most {MAX_STREAMS} streams at once on a WebSocket.")
            self._streams.pop(idle_ids[0]).transport.close()
        connection, self._unused_connection = self._unused_connection, None
        transport = WebSocketTransport(self._http, self.chain_connection.is_upstream_stateful, connection)
        return self._streams.setdefault(stream_id, _Stream(transport, replace(self.chain_connection)))

    def _handle_task_done(self, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        self._reset_idle_timeout()

    async def _answer_request(
        self, frame: ClientFrame, stream: _Stream, writer: FrameWriter, previous_task: asyncio.Task[None] | None
    ) -> None:
        """A request counts toward the limits while it waits for `previous_task`."""
        try:
            async with self._admit_call(len(frame.envelope.body)) as handle_call:
                await _wait_for_task(previous_task)
                call = self._create_call(frame, stream, writer)
                await handle_call(call)
                if call.warm_up_id:
                    await writer.send_events(encode_warm_up_events(frame, call.warm_up_id))
        except CallError as error:
            log.warning("%s %s", error.status, error)
            await _wait_for_task(previous_task)
            await writer.send_error(error)
        except Exception:
            log.exception("Trimtab failed to handle a request on a WebSocket. Please report this.")
            await writer.send_error(CallError(500, "trimtab_error", "Trimtab failed to handle this request."))

    def _create_call(self, frame: ClientFrame, stream: _Stream, writer: FrameWriter) -> WebSocketCall:
        headers = self._headers.copy()
        for name in PER_REQUEST_HEADERS:
            headers.popall(name, None)
        headers.update(frame.read_headers() | {"Content-Type": "application/json"})
        is_for_http = not self.chain_connection.is_upstream_stateful
        warm_up_id = f"resp_{secrets.token_hex(24)}" if is_for_http and frame.is_warm_up else None
        return WebSocketCall(
            headers,
            frame.build_body(is_for_http),
            stream.transport,
            writer,
            stream.connection,
            frame.is_warm_up,
            warm_up_id,
        )


class WebSocketSessions:
    """The open connections of one server."""

    def __init__(self) -> None:
        self._sessions_by_owner: dict[str, set[WebSocketSession]] = {}

    @contextlib.contextmanager
    def register_session(self, session: WebSocketSession, owner: str) -> Iterator[None]:
        sessions = self._sessions_by_owner.setdefault(owner, set())
        if owner != DEFAULT_OWNER and len(sessions) >= MAX_SESSIONS_PER_OWNER:
            raise create_limit_error(f"Trimtab takes at most {MAX_SESSIONS_PER_OWNER} WebSockets from one owner.")
        sessions.add(session)
        try:
            yield
        finally:
            sessions.remove(session)

    def close_all_when_idle(self) -> None:
        for sessions in self._sessions_by_owner.values():
            for session in sessions:
                session.close_when_idle()


def check_origin(request: web.BaseRequest, grant: Grant) -> None:
    """No CORS rule applies to a WebSocket, so even a page on another loopback port needs a key to open one."""
    origin = request.headers.get("Origin")
    if grant.project is None and origin is not None and origin.partition("://")[2] != request.host:
        raise CallError(403, "trimtab_foreign_caller", "A WebSocket from a web page needs a project key.")


def is_websocket_request(request: web.BaseRequest) -> bool:
    return request.headers.get("Upgrade", "").lower() == "websocket"


async def _wait_for_task(task: asyncio.Task[None] | None) -> None:
    if task and not task.done():
        await asyncio.wait([task])


def _remove_handshake_headers(headers: Mapping[str, str]) -> CIMultiDict[str]:
    """A frame is never encoded, whatever the handshake says."""
    prefixes = ("sec-websocket-", "content-")
    return CIMultiDict((name, value) for name, value in headers.items() if not name.lower().startswith(prefixes))
