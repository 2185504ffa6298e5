"""The private event loop on which all clients of a process make their calls, and the runtimes that live on it.

Its thread starts at the first call. A forked child starts its own, and never touches the parent's.
"""

import asyncio
import atexit
import contextlib
import contextvars
import importlib
import multiprocessing
import os
import sys
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, Literal, overload

import msgspec

from trimtab.client.upstream import ConnectionPools, HttpxTransport
from trimtab.runtime.core import Runtime
from trimtab.runtime.maintenance import run_maintenance_tasks
from trimtab.settings import Settings
from trimtab.settings.source import SettingsSource
from trimtab.store.factory import open_store
from trimtab.tokens.sizes import load_encoding

EXIT_TIMEOUT_SECONDS = 15
THREAD_NAME_PREFIX = "trimtab"  # of every thread that Trimtab starts, in any module

# Dependencies import these at their first use. A child that is forked while another thread is importing a module
# inherits that module's lock, and deadlocks when it needs the module.
_LAZILY_IMPORTED_MODULES = (
    "anyio._backends._asyncio",
    "httpcore2._backends.anyio",
    "importlib.readers",
    "importlib.resources._adapters",
    "numpy.ma",
    "sniffio",
    "truststore",
)

_IMPORTING_PROCESS_ID = os.getpid()
_loops_by_process_id: dict[int, BackgroundLoop] = {}  # a child keeps its parent's entry, so that no finalizer runs


class _Executor(ThreadPoolExecutor):
    """Runs tasks inline once the main thread has ended, since other threads and exit handlers may still make calls."""

    def submit[**P, T](self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> Future[T]:
        with contextlib.suppress(RuntimeError):
            return super().submit(function, *args, **kwargs)
        future: Future[T] = Future()
        try:
            future.set_result(function(*args, **kwargs))
        except Exception as error:  # noqa: BLE001 - the future raises it
            future.set_exception(error)
        return future


class BackgroundLoop:
    def __init__(self) -> None:
        self.pools = ConnectionPools()
        self.call_tasks: set[asyncio.Task[None]] = set()
        # A child process is often killed, or ends with `os._exit`, so it cannot rely on an exit handler.
        self.flushes_each_call = os.getpid() != _IMPORTING_PROCESS_ID or multiprocessing.parent_process() is not None
        self._process_id = os.getpid()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._start_lock = threading.Lock()
        self._runtimes: dict[bytes, Runtime] = {}  # by settings
        self._runtime_lock = asyncio.Lock()
        self._exit_stack = contextlib.AsyncExitStack()  # never closed: runtimes last as long as the process

    @property
    def can_wait(self) -> bool:
        """Whether the current thread can wait for this loop without a deadlock.

        A finalizer may close a response or a client anywhere: on one of Trimtab's own threads, in a forked child, or
        after the interpreter has stopped its daemon threads.
        """
        return (
            os.getpid() == self._process_id
            and not sys.is_finalizing()
            and not threading.current_thread().name.startswith(THREAD_NAME_PREFIX)
        )

    def submit[T](self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        if os.getpid() != self._process_id:
            coroutine.close()
            raise RuntimeError("A response that was opened before a fork cannot be used in the child process.")
        # An empty context keeps the caller's context variables out of tasks that outlive its call.
        return contextvars.Context().run(asyncio.run_coroutine_threadsafe, coroutine, self._get_loop())

    def run_blocking[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        future = self.submit(coroutine)
        try:
            return future.result()
        finally:
            future.cancel()  # it is still running after a KeyboardInterrupt

    async def run_async[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        return await asyncio.wrap_future(self.submit(coroutine))

    def call_soon(self, callback: Callable[[], object]) -> None:
        if self._loop and os.getpid() == self._process_id:
            self._loop.call_soon_threadsafe(callback)

    def flush_records(self) -> Future[None]:
        return self.submit(self._flush_runtimes())

    async def get_runtime(self, settings: Settings, source: SettingsSource) -> Runtime:
        """Return the runtime for `settings`. Clients with equal settings share one, and so share its caches."""
        key = msgspec.json.encode((settings, source))
        if key not in self._runtimes:
            await asyncio.shield(self._start_runtime(key, settings, source))  # the first call may be cancelled
        return self._runtimes[key]

    async def _start_runtime(self, key: bytes, settings: Settings, source: SettingsSource) -> None:
        async with self._runtime_lock:
            if key not in self._runtimes:
                await asyncio.to_thread(load_encoding)
                runtime = Runtime(settings, await asyncio.to_thread(open_store, settings), source)
                await self._exit_stack.enter_async_context(run_maintenance_tasks(runtime, HttpxTransport(self.pools)))
                self._runtimes[key] = runtime

    def _get_loop(self) -> asyncio.AbstractEventLoop:
        with self._start_lock:
            if self._loop is None:
                # Not `new_event_loop`, which would use the host program's event loop policy.
                self._loop = asyncio.EventLoop()
                self._loop.set_default_executor(_Executor(thread_name_prefix=THREAD_NAME_PREFIX))
                threading.Thread(target=self._loop.run_forever, name=THREAD_NAME_PREFIX, daemon=True).start()
                atexit.register(self._flush_at_exit)
            return self._loop

    def _flush_at_exit(self) -> None:
        """Record every call. The loop keeps running, because a later exit handler may make another."""
        if os.getpid() == self._process_id:
            self.flushes_each_call = True
            with contextlib.suppress(TimeoutError):
                self.submit(self._cancel_calls_and_flush()).result(EXIT_TIMEOUT_SECONDS)
            for runtime in list(self._runtimes.values()):
                if runtime.writer.last_error:
                    runtime.writer.write_pending()
                if runtime.signals.span_exporter:
                    runtime.signals.span_exporter.flush()

    async def _cancel_calls_and_flush(self) -> None:
        for task in self.call_tasks:
            task.cancel()
        for runtime in list(self._runtimes.values()):
            await runtime.cancel_proxy_requests()
        await self._flush_runtimes()

    async def _flush_runtimes(self) -> None:
        if cancelled_tasks := [task for task in self.call_tasks if task.cancelling()]:
            await asyncio.wait(cancelled_tasks)  # each records its call as it ends
        for runtime in list(self._runtimes.values()):
            await runtime.writer.flush_when_unlocked()


@cache
def preload_modules() -> None:
    """Import on the caller's thread what a call would otherwise import on a background thread."""
    for name in _LAZILY_IMPORTED_MODULES:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)


@overload
def get_background_loop(*, create: Literal[True] = True) -> BackgroundLoop: ...
@overload
def get_background_loop(*, create: Literal[False]) -> BackgroundLoop | None: ...
def get_background_loop(*, create: bool = True) -> BackgroundLoop | None:
    """Return the loop of the current process."""
    loop = _loops_by_process_id.get(os.getpid())
    if loop is None and create:
        loop = _loops_by_process_id.setdefault(os.getpid(), BackgroundLoop())
    return loop
