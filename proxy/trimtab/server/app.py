"""The server's one request handler: it authenticates and routes a request, then handles it as a call or relays it."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from dataclasses import replace
from functools import partial

import msgspec
from aiohttp import web

from trimtab.errors import CallError, StoreError
from trimtab.formats.envelope import decompress_body
from trimtab.formats.registry import CHAT, Endpoint, find_endpoint, find_relayed_endpoint
from trimtab.prompts.prompt import Call
from trimtab.runtime.aws_signing import parse_signature
from trimtab.runtime.chain_registry import ChainConnection
from trimtab.runtime.core import Runtime
from trimtab.runtime.exchange import ClientRequest
from trimtab.runtime.handler import handle_http_call, record_warm_up
from trimtab.runtime.headers import create_call
from trimtab.runtime.metering import create_metered_transport
from trimtab.runtime.ownership import OwnershipGuard, OwnershipRegistry
from trimtab.runtime.transport import ResponseWriter, Route, Transport
from trimtab.server.access import AccessControl
from trimtab.server.dashboard import DashboardProcess, is_dashboard_request
from trimtab.server.discovery import DISCOVERY_PATH, MEMORIES_PATH, describe_server, get_member_scope
from trimtab.server.limits import MAX_CONNECTIONS, LoadLimiter, ReserveBytes, create_limit_error, read_body
from trimtab.server.metered_relay import relay_metered_request
from trimtab.server.presence import compute_proof
from trimtab.server.routing import resolve_route, split_key
from trimtab.server.signing_policy import RunCredentials, SigningPolicy
from trimtab.server.transport import AiohttpResponseWriter, AiohttpTransport, relay_request
from trimtab.server.upstream_policy import CredentialInjector, LoopbackPolicy
from trimtab.server.websocket import (
    HandleCall,
    WebSocketCall,
    WebSocketSession,
    WebSocketSessions,
    check_origin,
    is_websocket_request,
)
from trimtab.store.memory_report import load_memory_statuses
from trimtab.types import Grant
from trimtab.upstreams import load_upstreams

log = logging.getLogger("trimtab")


class ProxyApp:
    def __init__(
        self,
        runtime: Runtime,
        transport: AiohttpTransport,
        dashboard: DashboardProcess,
        presence_secret: str | None,
        run_credentials: RunCredentials,
    ) -> None:
        settings, database = runtime.settings, runtime.database
        self.limiter = LoadLimiter(settings.rate_limit)
        self.is_draining = False
        self.is_closed = False
        self._websocket_sessions = WebSocketSessions()
        self._runtime = runtime
        self._transport = transport
        self._dashboard = dashboard
        self._presence_secret = presence_secret
        self._upstreams = load_upstreams(settings)
        self._access_control = AccessControl(database, runtime.writer, settings.host)
        self._loopback_policy = LoopbackPolicy(settings, self._upstreams)
        self._credential_injector = CredentialInjector(settings, self._upstreams)
        self._signing_policy = SigningPolicy(run_credentials)
        self._ownership_registry = OwnershipRegistry(database, runtime.writer)

    async def handle_request(self, request: web.BaseRequest, is_over_connection_limit: bool) -> web.StreamResponse:
        if request.path in ("/healthz", "/readyz"):
            return self._handle_health_check(request)
        if is_dashboard_request(request):
            return await self._dashboard.handle_request(request)
        key, target = split_key(request.raw_path)
        if request.method == "HEAD" and target in ("", "/"):  # Ollama's CLI checks this before each command
            return web.Response()
        endpoint = find_endpoint(target)
        try:
            self._check_open()
            if is_over_connection_limit:
                raise create_limit_error(f"Trimtab takes at most {MAX_CONNECTIONS:,} connections at once.")
            if target.partition("?")[0] == "/metrics":
                return await self._handle_metrics(request, key)
            grant = await self._access_control.authenticate_request(request, key)
            if target == DISCOVERY_PATH:
                await self._runtime.apply_external_changes()
                description = describe_server(self._runtime.settings, self._upstreams, grant)
                return web.json_response(body=msgspec.json.encode(description))
            if target == MEMORIES_PATH:
                return await self._list_memory_statuses(grant)
            if is_websocket_request(request):
                return await self._handle_websocket(request, grant, endpoint)
            return await self._forward_request(request, grant, target, endpoint)
        except CallError as error:
            log.warning("%s %s", error.status, error)
            body = (endpoint.api_format if endpoint else CHAT).encode_error(error)
            response = web.Response(
                status=error.status, body=body, content_type="application/json", headers=error.headers
            )
            if is_over_connection_limit or error.status in (401, 408, 503):
                response.force_close()
            return response

    def close(self) -> None:
        """Refuse new calls, and close each WebSocket once its calls have ended."""
        self.is_closed = True
        self._websocket_sessions.close_all_when_idle()

    def _check_open(self) -> None:
        if self.is_closed:
            raise CallError(503, "trimtab_stopping", "Trimtab is stopping. Try again.", {"Retry-After": "1"})

    def _authorize_route(self, request: web.BaseRequest, grant: Grant, target: str, endpoint: Endpoint | None) -> Route:
        route = resolve_route(target, grant, self._upstreams)
        self._loopback_policy.check_request(request, route, grant)
        return self._credential_injector.inject_credentials(route, grant, request, endpoint)

    async def _forward_request(
        self, request: web.BaseRequest, grant: Grant, target: str, endpoint: Endpoint | None
    ) -> web.StreamResponse:
        route = self._authorize_route(request, grant, target, endpoint)
        with self.limiter.admit_call(grant.owner, uses_server_key=bool(route.credentials)) as reserve_bytes:
            if request.headers.get("Expect", "").lower() == "100-continue":
                await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                request.writer.output_size = 0
            body = None
            if route.signer or parse_signature(request.headers):
                body = await read_body(request, reserve_bytes)
                is_local_caller = self._loopback_policy.is_local_caller(request, grant)
                route = await self._signing_policy.add_signer(route, grant, request, is_local_caller, body)
            if endpoint and request.method == "POST":
                self._runtime.recall.throttle.notify_call_started()
                body = await read_body(request, reserve_bytes) if body is None else body
                if route.credentials or endpoint.body_marker in body:  # the ownership check must not be avoidable
                    return await self._handle_model_call(request, body, endpoint, route, grant, reserve_bytes)
            if request.method == "POST" and route.credentials:
                body = await read_body(request, reserve_bytes) if body is None else body
                body = await _decode_body(request, body, reserve_bytes)
                call = create_call(Endpoint(CHAT), route, grant, request.headers, body)
                return await relay_metered_request(self._runtime, self._transport, request, route, call)
            if request.method == "POST" and (relayed_endpoint := find_relayed_endpoint(route.path)):
                self._runtime.signals.record_relayed_call(grant, route.upstream, relayed_endpoint)
            return await relay_request(self._transport, request, route, reserve_bytes, body)

    async def _handle_model_call(
        self,
        request: web.BaseRequest,
        encoded_body: bytes,
        endpoint: Endpoint,
        route: Route,
        grant: Grant,
        reserve_bytes: ReserveBytes,
    ) -> web.StreamResponse:
        body = await _decode_body(request, encoded_body, reserve_bytes)
        call = create_call(endpoint, route, grant, request.headers, body)
        writer = AiohttpResponseWriter(request)
        client_request = ClientRequest(route, request.headers, encoded_body)
        await self._run_call(call, client_request, self._transport, writer, reserve_bytes)
        assert writer.response is not None
        return writer.response

    async def _run_call(
        self,
        call: Call,
        request: ClientRequest,
        transport: Transport,
        writer: ResponseWriter,
        reserve_bytes: ReserveBytes,
        connection: ChainConnection | None = None,
    ) -> None:
        """Run the request loop, under the checks that the server's API key requires."""
        runtime, route = self._runtime, request.route
        ownership = metered_transport = None
        if route.credentials:
            ownership = OwnershipGuard(self._ownership_registry, runtime.history_cache, call)
            if not call.is_token_count:
                transport = metered_transport = await create_metered_transport(runtime, call, route, transport)

        def admit_request() -> bool:
            has_reached_cap = metered_transport is not None and metered_transport.has_reached_cap
            return not has_reached_cap and self.limiter.admit_own_request(call.grant.owner, bool(route.credentials))

        await handle_http_call(
            runtime, call, request, transport, writer, ownership, admit_request, reserve_bytes, connection
        )

    async def _handle_websocket(
        self, request: web.BaseRequest, grant: Grant, endpoint: Endpoint | None
    ) -> web.StreamResponse:
        """The handshake and each request on the connection are checked as a POST to the same URL would be."""
        if not (endpoint and endpoint.accepts_websocket):
            raise CallError(426, "upgrade_required", "Trimtab accepts a WebSocket only for Responses. Use HTTP.")
        check_origin(request, grant)
        key, target = split_key(request.raw_path)
        route = self._authorize_route(request.clone(method="POST"), grant, target, endpoint)
        if route.signer or parse_signature(request.headers):
            raise CallError(426, "upgrade_required", "Trimtab does not sign WebSockets for AWS. Use HTTP.")
        uses_server_key = bool(route.credentials)

        @contextlib.asynccontextmanager
        async def admit_call(byte_count: int) -> AsyncIterator[HandleCall]:
            self._check_open()
            current_grant = await self._access_control.authenticate_request(request, key)  # it may have been revoked
            with self.limiter.admit_call(grant.owner, uses_server_key) as reserve_bytes:
                reserve_bytes(byte_count)
                yield partial(self._handle_websocket_call, endpoint, route, current_grant, reserve_bytes)

        session = WebSocketSession(request, endpoint.api_format, self._transport, admit_call)
        with self._websocket_sessions.register_session(session, grant.owner):
            with self.limiter.admit_call(grant.owner, uses_server_key):
                refusal = await session.connect_upstream(route)
            try:
                return refusal if refusal is not None else await session.serve_connection()
            finally:
                self._runtime.chains.release_connection(session.chain_connection)

    async def _handle_websocket_call(
        self, endpoint: Endpoint, route: Route, grant: Grant, reserve_bytes: ReserveBytes, frame_call: WebSocketCall
    ) -> None:
        headers, body, transport, writer, connection, is_warm_up, warm_up_id = frame_call
        self._runtime.recall.throttle.notify_call_started()
        call = create_call(endpoint._replace(is_stream=True), route, grant, headers, body)
        call = replace(call, is_auxiliary=call.is_auxiliary or is_warm_up)
        request = ClientRequest(route, headers, body)
        if warm_up_id:
            await record_warm_up(self._runtime, call, request, transport, connection, warm_up_id)
        else:
            await self._run_call(call, request, transport, writer, reserve_bytes, connection)

    def _handle_health_check(self, request: web.BaseRequest) -> web.Response:
        """A replica whose store is unavailable is still ready: it keeps serving, and the others have the same store."""
        runtime = self._runtime
        is_store_unavailable = runtime.writer.last_error or runtime.database.is_unavailable
        health = {"status": "draining" if self.is_draining else "ok", "store": "away" if is_store_unavailable else "ok"}
        if runtime.recall.models.embedder:
            health["embedder"] = "away" if runtime.recall.models.embedder_chain.last_error else "ok"
        if self._presence_secret and (challenge := request.query.get("challenge")):
            health["proof"] = compute_proof(self._presence_secret, challenge)
        return web.json_response(health, status=503 if self.is_draining and request.path == "/readyz" else 200)

    async def _list_memory_statuses(self, grant: Grant) -> web.Response:
        access_scope = get_member_scope(self._upstreams, grant)
        try:
            statuses = await self._runtime.database.fetch(
                lambda connection: load_memory_statuses(connection, access_scope)
            )
        except StoreError as error:
            raise web.HTTPServiceUnavailable from error
        return web.json_response(body=msgspec.json.encode(statuses))

    async def _handle_metrics(self, request: web.BaseRequest, key: str | None) -> web.Response:
        from trimtab.signals import metrics  # slow to import, and seldom needed

        runtime, headers = self._runtime, {"Content-Type": metrics.CONTENT_TYPE}
        try:
            viewer = await self._dashboard.access_control.authenticate_bearer(request)
            owner = (viewer or await self._access_control.authenticate_request(request, key)).owner
        except (CallError, StoreError) as error:
            if isinstance(error, CallError) and error.status != 503:
                raise
            return web.Response(body=metrics.render_outage_metrics(), headers=headers)  # /healthz reveals that too
        await runtime.apply_external_changes()
        await runtime.writer.flush()
        body = await asyncio.to_thread(metrics.render_metrics, runtime.database, runtime.settings, owner)
        return web.Response(body=body, headers=headers)


async def _decode_body(request: web.BaseRequest, encoded_body: bytes, reserve_bytes: ReserveBytes) -> bytes:
    if not (encoding := request.headers.get("Content-Encoding")):
        return encoded_body
    body = await asyncio.to_thread(decompress_body, encoded_body, encoding)
    reserve_bytes(len(body))
    return body
