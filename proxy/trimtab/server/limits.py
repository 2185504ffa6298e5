"""Limits on the load of one process, and on one owner's share of it. A request over a limit gets an immediate 429."""

import asyncio
import contextlib
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import Any

from aiohttp import web
from cachetools import LRUCache

from trimtab.errors import CallError
from trimtab.formats.envelope import check_body_length
from trimtab.projects import DEFAULT_OWNER

MAX_CONNECTIONS = 10_000
MAX_IN_FLIGHT = {"calls": 4000, "bytes of requests": 1 << 30}  # a named owner may use half
REQUEST_TIMEOUT_SECONDS = 60  # for a client that has not sent its request, or the rest of it
TRACKED_OWNER_COUNT = 100_000

_ALL_OWNERS = ""

type ReserveBytes = Callable[[int], None]


def create_limit_error(message: str, retry_seconds: float = 1) -> CallError:
    return CallError(429, "rate_limit_exceeded", message, {"Retry-After": str(math.ceil(retry_seconds))})


class LoadLimiter:
    def __init__(self, calls_per_minute: int) -> None:
        self._calls_per_minute = calls_per_minute
        self._refill_times: LRUCache[str, float] = LRUCache(TRACKED_OWNER_COUNT)  # when each allowance is full again
        self._in_flight = Counter[tuple[str, str]]()  # by resource and owner

    @property
    def call_count(self) -> int:
        return self._in_flight["calls", _ALL_OWNERS]

    @contextlib.contextmanager
    def admit_call(self, owner: str, uses_server_key: bool) -> Iterator[ReserveBytes]:
        """Count a call during the block, and yield the function with which it reserves memory for its body."""
        reservations = Counter[tuple[str, str]]()
        try:
            self._reserve_resource(reservations, owner, "calls", 1)
            self._check_rate(owner, uses_server_key)
            yield partial(self._reserve_resource, reservations, owner, "bytes of requests")
        finally:
            self._in_flight.subtract(reservations)

    def admit_own_request(self, owner: str, uses_server_key: bool) -> bool:
        """Count a request that Trimtab makes for `owner` toward the rate limit. Return False if it is over it."""
        try:
            self._check_rate(owner, uses_server_key)
        except CallError:
            return False
        return True

    def _reserve_resource(self, reservations: Counter[tuple[str, str]], owner: str, resource: str, amount: int) -> None:
        limits = {_ALL_OWNERS: MAX_IN_FLIGHT[resource]}
        if owner != DEFAULT_OWNER:
            limits[owner] = MAX_IN_FLIGHT[resource] // 2
        for holder, limit in limits.items():
            if self._in_flight[resource, holder] + amount > limit:
                qualifier = "" if holder == _ALL_OWNERS else f" from the owner `{owner}`"
                raise create_limit_error(f"Trimtab takes at most {limit:,} {resource} at once{qualifier}.")
            self._in_flight[resource, holder] += amount
            reservations[resource, holder] += amount

    def _check_rate(self, owner: str, uses_server_key: bool) -> None:
        """This is a token bucket, so a minute's calls may arrive in one burst."""
        if owner == DEFAULT_OWNER and not uses_server_key:
            return
        now = time.monotonic()
        refill_time = max(self._refill_times.get(owner, 0), now) + 60 / self._calls_per_minute
        excess_seconds = refill_time - now - 60
        if excess_seconds > 0.001:  # allows for rounding errors
            message = f"Trimtab takes at most {self._calls_per_minute:,} calls a minute from the owner `{owner}`."
            raise create_limit_error(message, excess_seconds)
        self._refill_times[owner] = refill_time


async def read_body(request: web.BaseRequest, reserve_bytes: ReserveBytes) -> bytes:
    check_body_length(request.content_length or 0)
    chunks = []
    byte_count = 0
    while not request.content.at_eof():
        try:
            async with asyncio.timeout(REQUEST_TIMEOUT_SECONDS):
                chunk = await request.content.readany()
        except TimeoutError as error:
            raise CallError(408, "request_timeout", "The rest of the request did not come.") from error
        byte_count += len(chunk)
        check_body_length(byte_count)
        reserve_bytes(len(chunk))
        chunks.append(chunk)
    return b"".join(chunks)


class LimitedServer(web.Server):
    """A server that counts its connections, and closes those that send no request."""

    def __init__(
        self, handle_request: Callable[[web.BaseRequest, bool], Awaitable[web.StreamResponse]], **options: Any
    ) -> None:
        """The second argument of `handle_request` says whether there are more than `MAX_CONNECTIONS`."""

        async def handle_counted_request(request: web.BaseRequest) -> web.StreamResponse:
            if timer := self._idle_timers.get(request.protocol):
                timer.cancel()
            return await handle_request(request, len(self._idle_timers) > MAX_CONNECTIONS)

        super().__init__(handle_counted_request, **options)
        self._idle_timers: dict[Any, asyncio.TimerHandle] = {}  # one for each open connection

    def connection_made(self, handler: Any, transport: asyncio.Transport) -> None:
        super().connection_made(handler, transport)
        self._idle_timers[handler] = asyncio.get_running_loop().call_later(REQUEST_TIMEOUT_SECONDS, transport.close)

    def connection_lost(self, handler: Any, exc: BaseException | None = None) -> None:
        super().connection_lost(handler, exc)
        if timer := self._idle_timers.pop(handler, None):
            timer.cancel()
