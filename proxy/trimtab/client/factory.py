"""The public functions that create clients, and the httpx2 transports behind them."""

import asyncio
import weakref
from collections.abc import AsyncIterator, Iterator
from typing import Unpack

import httpx2

from trimtab.client.calls import BackgroundCall, ClientConfig, record_relayed_call
from trimtab.client.direct import AsyncDirectClients, DirectClients
from trimtab.client.event_loop import get_background_loop, preload_modules
from trimtab.client.signing import RequestVerifier
from trimtab.formats.registry import Endpoint, find_endpoint, find_relayed_endpoint
from trimtab.runtime.aws_signing import parse_signature
from trimtab.settings import SettingsKeywords
from trimtab.settings.source import SettingsSource
from trimtab.signals.spans import load_exporter
from trimtab.store.access import validate_project
from trimtab.store.factory import open_store
from trimtab.types import Grant

_FORM_MEDIA_TYPES = ("application/x-www-form-urlencoded", "multipart/")


def create_http_client(*, project: str | None = None, **settings: Unpack[SettingsKeywords]) -> httpx2.Client:
    """Return a client that runs Trimtab in this process, for the `http_client` argument of an SDK.

    The SDK's base URL is the upstream. Requests that are not model calls are sent unmodified.

    Args:
        project: Enables memory and recall across the conversations of this project, as a project key does.
        settings: These override the environment and the config file, and have the same names as its keys.

    Raises:
        TrimtabError: A setting is invalid, or the store cannot be opened.
    """
    return httpx2.Client(transport=_SyncTransport(_load_config(project, settings)), follow_redirects=True)


def create_async_http_client(*, project: str | None = None, **settings: Unpack[SettingsKeywords]) -> httpx2.AsyncClient:
    """Return the asyncio equivalent of `create_http_client`."""
    return httpx2.AsyncClient(transport=_AsyncTransport(_load_config(project, settings)), follow_redirects=True)


def _load_config(project: str | None, keywords: SettingsKeywords) -> ClientConfig:
    if project is not None:
        validate_project(project)
    source = SettingsSource.from_keywords(keywords)
    settings = source.load()
    load_exporter(settings)
    open_store(settings).close()  # an SDK would report a failure at the first call as a connection error
    preload_modules()
    return ClientConfig(settings, source, Grant(project=project))


def _may_be_model_call(request: httpx2.Request) -> bool:
    if request.method != "POST" or not request.url.host or request.url.scheme not in ("http", "https"):
        return False
    return not request.headers.get("Content-Type", "").startswith(_FORM_MEDIA_TYPES)  # other APIs have a /messages too


def _find_model_endpoint(request: httpx2.Request) -> Endpoint | None:
    return find_endpoint(request.url.raw_path.decode()) if _may_be_model_call(request) else None


def _find_relayed_endpoint(request: httpx2.Request) -> str | None:
    return find_relayed_endpoint(request.url.path) if _may_be_model_call(request) else None


def _remove_trimtab_headers(request: httpx2.Request) -> httpx2.Request:
    for name in [name for name in request.headers if name.startswith("x-trimtab-")]:
        del request.headers[name]
    return request


class _ResponseStream(httpx2.SyncByteStream, httpx2.AsyncByteStream):
    """Reads the chunks of a `BackgroundCall` from the caller's thread or event loop."""

    def __init__(self, call: BackgroundCall) -> None:
        self._call = call
        self._loop = call.loop
        weakref.finalize(self, call.cancel).atexit = False  # for a stream that is dropped without being closed

    def __iter__(self) -> Iterator[bytes]:
        while chunk := self._loop.run_blocking(self._call.read_chunk()):
            yield chunk

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while chunk := await self._loop.run_async(self._call.read_chunk()):
            yield chunk

    def close(self) -> None:
        if not self._loop.can_wait:
            self._call.cancel()
        elif not self._call.is_finished:
            self._loop.run_blocking(self._call.close())

    async def aclose(self) -> None:
        if not self._loop.can_wait:
            self._call.cancel()
        elif not self._call.is_finished:
            await self._loop.run_async(self._call.close())


def _create_response(call: BackgroundCall) -> httpx2.Response:
    stream = _ResponseStream(call) if call.whole_body is None else httpx2.ByteStream(call.whole_body)
    return httpx2.Response(call.status, headers=call.headers, stream=stream)


class _SyncTransport(httpx2.BaseTransport):
    def __init__(self, config: ClientConfig) -> None:
        self._config = config
        self._direct_clients = DirectClients()
        self._verifier = RequestVerifier()

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        endpoint = _find_model_endpoint(request)
        if endpoint is None or endpoint.body_marker not in request.read():
            return self._send_directly(request)
        signer = None
        if signature := parse_signature(request.headers):
            signer = self._verifier.find_signer(request, signature)
            if signer is None:
                return self._send_directly(request)
        call = BackgroundCall(get_background_loop(), self._config, endpoint, request, signer)
        try:
            call.loop.run_blocking(call.start())
        except BaseException:
            call.cancel()  # the stream may have started just before a KeyboardInterrupt
            raise
        return _create_response(call)

    def _send_directly(self, request: httpx2.Request) -> httpx2.Response:
        if endpoint := _find_relayed_endpoint(request):
            loop = get_background_loop()
            loop.run_blocking(record_relayed_call(loop, self._config, request.url, endpoint))
        return self._direct_clients.get_client().send(_remove_trimtab_headers(request), stream=True)

    def close(self) -> None:
        self._direct_clients.close()
        loop = get_background_loop(create=False)
        if loop and loop.can_wait:
            loop.flush_records().result()


class _AsyncTransport(httpx2.AsyncBaseTransport):
    def __init__(self, config: ClientConfig) -> None:
        self._config = config
        self._direct_clients = AsyncDirectClients()
        self._verifier = RequestVerifier()

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        endpoint = _find_model_endpoint(request)
        if endpoint is None or endpoint.body_marker not in await request.aread():
            return await self._send_directly(request)
        signer = None
        if signature := parse_signature(request.headers):
            signer = await asyncio.to_thread(self._verifier.find_signer, request, signature)
            if signer is None:
                return await self._send_directly(request)
        call = BackgroundCall(get_background_loop(), self._config, endpoint, request, signer)
        try:
            await call.loop.run_async(call.start())
        except BaseException:
            call.cancel()  # the stream may have started just before a cancellation
            raise
        return _create_response(call)

    async def _send_directly(self, request: httpx2.Request) -> httpx2.Response:
        if endpoint := _find_relayed_endpoint(request):
            loop = get_background_loop()
            await loop.run_async(record_relayed_call(loop, self._config, request.url, endpoint))
        client = await self._direct_clients.get_client()
        return await client.send(_remove_trimtab_headers(request), stream=True)

    async def aclose(self) -> None:
        await self._direct_clients.aclose()
        loop = get_background_loop(create=False)
        if loop and loop.can_wait:
            await asyncio.wrap_future(loop.flush_records())
