"""Periodic tasks that no call waits for: retention, finishing erasures, and refreshing the user's price list."""

import asyncio
import contextlib
import itertools
import logging
from collections.abc import AsyncIterator
from urllib.parse import urlsplit

from multidict import CIMultiDict

from trimtab.errors import CallError, StoreError, TrimtabError
from trimtab.formats.jsonbytes import parse_json_or_none
from trimtab.runtime.core import Runtime
from trimtab.runtime.transport import Route, Transport
from trimtab.settings import Price, Settings
from trimtab.store import erasure
from trimtab.store.capacity import CAPACITY_ADVICE, measure_capacity
from trimtab.store.database import Database
from trimtab.tokens.prices import PriceIndex, parse_price_list
from trimtab.upstreams import PURPOSE_HEADER, create_exact_upstream, parse_price_list_url

MAINTENANCE_INTERVAL_SECONDS = 60
INTERVALS_PER_PRUNE = 60

PRICE_STARTUP_SECONDS = 3
PRICE_TIMEOUT_SECONDS = 60
PRICE_REFRESH_SECONDS = 3600
PRICE_RETRY_SECONDS = 60
MAX_PRICE_LIST_BYTES = 32 << 20

log = logging.getLogger("trimtab")


@contextlib.asynccontextmanager
async def run_maintenance_tasks(runtime: Runtime, transport: Transport) -> AsyncIterator[None]:
    """Run the tasks during the block. It starts once the price list has been fetched, or after a short wait for it."""
    settings = runtime.settings
    with contextlib.ExitStack() as stack:
        stack.callback(runtime.database.maintenance_cancelled.set)
        stack.callback(asyncio.create_task(_maintain_store(runtime.database, settings)).cancel)
        if settings.price_list:
            first_attempt = asyncio.Event()
            url = parse_price_list_url(settings.price_list)
            stack.callback(asyncio.create_task(_refresh_prices(transport, url, runtime.prices, first_attempt)).cancel)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(first_attempt.wait(), PRICE_STARTUP_SECONDS)
        yield


async def _maintain_store(database: Database, settings: Settings) -> None:
    for interval_index in itertools.count():
        await asyncio.sleep(MAINTENANCE_INTERVAL_SECONDS)
        is_prune_due = interval_index % INTERVALS_PER_PRUNE == 0
        try:
            await asyncio.to_thread(_delete_expired_data, database, settings.retention_days if is_prune_due else None)
            if is_prune_due:
                await asyncio.to_thread(_warn_if_nearly_full, database, settings)
        except Exception:
            log.exception("Housekeeping failed. Please report this.")


def _delete_expired_data(database: Database, retention_days: int | None) -> None:
    with contextlib.suppress(StoreError), database.claim_job("housekeeping") as is_claimed:
        if not is_claimed:
            return
        erasure.finish_erasures(database)
        if retention_days and (conversation_count := erasure.prune_conversations(database, retention_days)):
            log.info("Deleted %s conversations that were idle for %s days.", conversation_count, retention_days)


def _warn_if_nearly_full(database: Database, settings: Settings) -> None:
    with contextlib.suppress(StoreError, OSError):
        if (capacity := measure_capacity(database, settings)).is_low:
            log.warning("The store is nearly full: %s. %s", capacity.format_summary(), CAPACITY_ADVICE)


async def _refresh_prices(transport: Transport, url: str, prices: PriceIndex, first_attempt: asyncio.Event) -> None:
    """After a failure, the last valid list stays in use."""
    parts = urlsplit(url)
    origin = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"
    while True:
        delay_seconds = PRICE_REFRESH_SECONDS
        try:
            prices.fetched_prices = await _fetch_prices(transport, Route(create_exact_upstream(origin), url))
        except TrimtabError as error:
            log.warning("The price list at %s is of no use just now: %s.", origin, error)
            delay_seconds = PRICE_RETRY_SECONDS
        first_attempt.set()
        await asyncio.sleep(delay_seconds)


async def _fetch_prices(transport: Transport, route: Route) -> dict[str, Price]:
    """Fetch with no credentials. Raise `TrimtabError` with the reason if there is no valid list."""
    headers = CIMultiDict({PURPOSE_HEADER: "price-list"})
    body = bytearray()
    try:
        async with asyncio.timeout(PRICE_TIMEOUT_SECONDS):
            with contextlib.closing(await transport.send_request("GET", route, headers, None)) as response:
                if response.status != 200:
                    raise TrimtabError(f"it answered with status {response.status}")
                while chunk := await response.read_chunk():
                    body += chunk
                    if len(body) > MAX_PRICE_LIST_BYTES:
                        raise TrimtabError(f"it is larger than {MAX_PRICE_LIST_BYTES >> 20} MB")
    except (CallError, TimeoutError) as error:
        cause = error.__cause__ if isinstance(error, CallError) else error
        raise TrimtabError(f"it cannot be reached ({type(cause).__name__})") from error
    prices = await asyncio.to_thread(lambda: parse_price_list(parse_json_or_none(bytes(body))))
    if not prices:
        raise TrimtabError("it holds no prices in OpenRouter's format")
    return prices
