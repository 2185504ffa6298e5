"""Starts and stops the server, and tunes its process."""

import asyncio
import contextlib
import ctypes
import gc
import logging
import os
import platform
import secrets
import signal
import sys
import time
import warnings
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from aiohttp import web
from aiohttp.http import HttpProcessingError

from trimtab.errors import TrimtabError
from trimtab.runtime.core import Runtime
from trimtab.runtime.maintenance import run_maintenance_tasks
from trimtab.server.app import ProxyApp
from trimtab.server.dashboard import DashboardProcess
from trimtab.server.limits import LimitedServer
from trimtab.server.presence import announce_server
from trimtab.server.signing_policy import RunCredentials
from trimtab.server.transport import AiohttpTransport
from trimtab.settings import Settings
from trimtab.settings.source import SettingsSource
from trimtab.signals import logs
from trimtab.store.access import DEFAULT_PROJECT, create_key, list_keys
from trimtab.store.database import Database
from trimtab.store.factory import open_store
from trimtab.tokens.sizes import load_encoding
from trimtab.upstreams import get_connect_address, is_loopback

GRACE_SECONDS = 5  # from SIGTERM until the port is closed
DRAIN_SECONDS = 600  # from then until the remaining calls are cancelled
SHUTDOWN_TIMEOUT_SECONDS = 2.5  # aiohttp waits this long twice for the cancelled calls
DRAIN_POLL_SECONDS = 0.05
MAX_HEADER_BYTES = 65_536
MAX_OPEN_FILES = 65_536
MALLOC_TRIM_INTERVAL_SECONDS = 10

# The parameters of glibc's `mallopt`.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8


def run_server(settings: Settings, source: SettingsSource, on_start: Callable[[int, str | None], None]) -> None:
    """Serve until interrupted. `on_start` gets the port, and a new key if this is the first start beyond loopback."""
    start_logging(settings)
    _raise_open_file_limit()

    async def serve_until_signal(database: Database) -> None:
        stop_signals = asyncio.Semaphore(0)
        with contextlib.suppress(NotImplementedError):  # Windows has only Ctrl-C
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop_signals.release)
        secret = secrets.token_hex()
        async with start_server(settings, database, secret, source, stop_signals) as port:
            with announce_server(database.path, get_connect_address(settings.host), port, secret):
                on_start(port, None if is_loopback(settings.host) else _create_first_key(database))
                tune_process()
                await stop_signals.acquire()

    with contextlib.closing(open_store(settings)) as database, contextlib.suppress(KeyboardInterrupt):
        asyncio.run(serve_until_signal(database))


@contextlib.asynccontextmanager
async def start_server(
    settings: Settings,
    database: Database,
    presence_secret: str | None = None,
    settings_source: SettingsSource | None = None,
    stop_signals: asyncio.Semaphore | None = None,
    run_credentials: RunCredentials | None = None,
) -> AsyncIterator[int]:
    """Serve during the block, and yield the port. With `stop_signals`, drain afterwards until it is released."""
    load_encoding()
    if database.is_shared:  # this starts the heartbeat, so that /healthz reports an outage before the first call too
        await asyncio.to_thread(database.get_change_version)
    async with contextlib.AsyncExitStack() as stack:
        runtime = stack.enter_context(contextlib.closing(Runtime(settings, database, settings_source)))
        transport = await stack.enter_async_context(contextlib.aclosing(AiohttpTransport()))
        stack.push_async_callback(runtime.cancel_proxy_requests)
        await stack.enter_async_context(run_maintenance_tasks(runtime, transport))
        dashboard = DashboardProcess(settings, database, settings_source, transport.plaintext_session)
        app = ProxyApp(
            runtime, transport, dashboard, presence_secret, {} if run_credentials is None else run_credentials
        )
        server = LimitedServer(
            app.handle_request,
            access_log=None,
            handler_cancellation=True,  # a client that disconnects cancels its upstream request
            auto_decompress=False,
            max_line_size=MAX_HEADER_BYTES,
            max_field_size=MAX_HEADER_BYTES,
            read_bufsize=1 << 20,
        )
        runner = web.ServerRunner(server, shutdown_timeout=SHUTDOWN_TIMEOUT_SECONDS)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        stack.callback(app.close)
        stack.push_async_callback(dashboard.aclose)  # this runs first, or its event stream would delay the cleanup
        site = web.TCPSite(runner, settings.host, settings.port, backlog=2048)
        try:
            await site.start()
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
            raise TrimtabError(f"Cannot listen on {settings.host} port {settings.port}: {cause}.") from error
        yield runner.addresses[0][1]
        if stop_signals:
            await _drain_calls(app, site, stop_signals)


def start_logging(settings: Settings, path: Path | None = None) -> None:
    logs.configure_logging(settings.log_format == "json", path)
    # aiohttp logs a request that it cannot parse, including its credentials. The caller still gets its 400.
    logging.getLogger("aiohttp.server").addFilter(
        lambda record: not (record.exc_info and isinstance(record.exc_info[1], HttpProcessingError))
    )
    warnings.filterwarnings("ignore", "Sending a large body", ResourceWarning)


def tune_process() -> None:
    """Configure the interpreter and the allocator for relaying large bodies for days. Call it on the event loop."""
    sys.setswitchinterval(0.001)  # the longest that a trim in a worker thread can delay a stream
    gc.freeze()  # what was loaded at the start never becomes garbage
    gc.set_threshold(20_000, 10, 100)  # a full collection pauses every stream, and there are few cycles to find
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        # By default glibc maps new pages for each large body, which doubles the cost of relaying it.
        libc.mallopt(_M_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 128 << 20)
        libc.mallopt(_M_ARENA_MAX, 1)  # with one heap per thread, memory that one frees is useless to the others
        _trim_heap_periodically(libc)


def _trim_heap_periodically(libc: ctypes.CDLL) -> None:
    """Bodies that grow with each call fragment the heap, and glibc would never release the free pages by itself."""
    loop = asyncio.get_running_loop()
    loop.run_in_executor(None, libc.malloc_trim, 0)
    loop.call_later(MALLOC_TRIM_INTERVAL_SECONDS, _trim_heap_periodically, libc)


async def _drain_calls(app: ProxyApp, site: web.TCPSite, stop_signals: asyncio.Semaphore) -> None:
    """While calls are active, keep accepting new ones until a load balancer has had time to see `/readyz` fail."""

    async def wait_until_idle(timeout_seconds: float) -> None:
        deadline = time.monotonic() + timeout_seconds
        while app.limiter.call_count and stop_signals.locked() and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(DRAIN_POLL_SECONDS)

    app.is_draining = True
    await wait_until_idle(GRACE_SECONDS)
    app.close()
    await site.stop()
    await wait_until_idle(DRAIN_SECONDS)


def _raise_open_file_limit() -> None:
    """Each call uses two sockets."""
    with contextlib.suppress(ImportError, ValueError, OSError):
        import resource

        soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, min(hard_limit, MAX_OPEN_FILES)), hard_limit))


def _create_first_key(database: Database) -> str | None:
    if database.query(list_keys):
        return None
    with database.write() as connection:  # another replica may have created one since
        return None if list_keys(connection) else create_key(connection, DEFAULT_PROJECT)
