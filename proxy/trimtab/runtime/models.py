"""What is known about each model: the profile learned from its responses, and the window that its server lists."""

import asyncio
import contextlib
import time
from dataclasses import dataclass, field, replace
from functools import partial

from cachetools import LRUCache

from trimtab.engine.state import RequestState
from trimtab.errors import StoreError
from trimtab.formats.listings import DEFAULT_LOAD_OPTIONS, FetchJson, LoadOptions, ModelListing, fetch_listing
from trimtab.store.checkpoints import load_model_profile, save_model_profile
from trimtab.store.database import Database
from trimtab.store.writer import Writer
from trimtab.tokens.catalogue import get_catalogue_window
from trimtab.tokens.profile import LearnedModel, Window
from trimtab.upstreams import Upstream

CACHED_MODEL_COUNT = 2048
CACHED_WINDOW_COUNT = 256
SAVE_INTERVAL_SECONDS = 5

MIN_RECHECK_SECONDS = 2  # a server that loads a model on first use knows its window soon afterwards
MAX_RECHECK_SECONDS = 600
GATEWAY_RECHECK_SECONDS = 60
LOCAL_RECHECK_SECONDS = 2  # less than a server takes to restart and load a model


@dataclass
class _CachedModel:
    model: LearnedModel
    save_time: float = 0


class ModelRegistry:
    """The current profile and calibration of each model.

    To learn from a response, call `refresh_state`, the engine and `publish_state` with no `await` in between. Then
    concurrent calls never overwrite each other's observations.
    """

    def __init__(self, database: Database, writer: Writer) -> None:
        self._database = database
        self._writer = writer
        self._models: LRUCache[str, _CachedModel] = LRUCache(CACHED_MODEL_COUNT)

    async def load_model(self, model_key: str) -> LearnedModel:
        if model_key not in self._models:
            data = None
            with contextlib.suppress(StoreError):
                data = await self._database.fetch(partial(load_model_profile, name=model_key))
            self._models.setdefault(model_key, _CachedModel(LearnedModel.decode(data) if data else LearnedModel()))
        return self._models[model_key].model

    def refresh_state(self, state: RequestState) -> RequestState:
        """Return `state` with what other calls have learned about its model since it was loaded."""
        cached = self._models.get(state.model_key)
        if cached is None or (cached.model.profile is state.profile and cached.model.calibration is state.calibration):
            return state
        return replace(state, profile=cached.model.profile, calibration=cached.model.calibration)

    def publish_state(self, state: RequestState) -> None:
        if cached := self._models.get(state.model_key):
            cached.model = LearnedModel(state.profile, state.calibration)

    def save_model(self, model_key: str, *, is_urgent: bool) -> None:
        """Write the model to the store, at most once per `SAVE_INTERVAL_SECONDS` unless `is_urgent`."""
        cached = self._models.get(model_key)
        if cached and (is_urgent or time.monotonic() - cached.save_time > SAVE_INTERVAL_SECONDS):
            cached.save_time = time.monotonic()
            self._writer.enqueue(partial(save_model_profile, name=model_key, state=cached.model.encode()))


@dataclass
class _WindowListing:
    task: asyncio.Task[None] | None = None
    model: ModelListing = field(default_factory=ModelListing)
    recheck_seconds: float = 0  # zero until the first request has finished
    expiry: float = 0


class WindowDiscovery:
    """Asks servers for their windows. A model's first call waits for the answer, and later calls do not.

    The exception is a server on the local network, whose window a restart may have changed.
    """

    def __init__(self) -> None:
        self._listings: LRUCache[tuple[str, str, LoadOptions], _WindowListing] = LRUCache(CACHED_WINDOW_COUNT)
        self._tasks: set[asyncio.Task[None]] = set()

    async def aclose(self) -> None:
        """Cancel the requests in progress, which would otherwise outlive their transport."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def get_window(
        self, upstream: Upstream, model: str, fetch_json: FetchJson, load_options: LoadOptions = DEFAULT_LOAD_OPTIONS
    ) -> Window | None:
        listing = self._refresh_listing(upstream, model, fetch_json, load_options)
        may_have_changed = listing.model.window and upstream.is_on_local_network and not load_options.window
        must_wait = not listing.recheck_seconds or may_have_changed
        if listing.task and must_wait:
            await asyncio.shield(listing.task)
        tokens = min(filter(None, (listing.model.window, load_options.window)), default=None)
        return Window(tokens, "server") if tokens else get_catalogue_window(upstream, model)

    async def get_listing(
        self, upstream: Upstream, model: str, fetch_json: FetchJson, load_options: LoadOptions
    ) -> ModelListing:
        """Return what a server that is not a known provider lists. Only the first call waits for it."""
        if upstream.provider.name is not None:
            return ModelListing()
        listing = self._refresh_listing(
            upstream, model, fetch_json, load_options, extra_seconds=GATEWAY_RECHECK_SECONDS
        )
        if listing.task and not listing.recheck_seconds:
            await asyncio.shield(listing.task)
        return listing.model

    def invalidate_window(self, upstream: Upstream, model: str) -> None:
        for key in [key for key in self._listings if key[:2] == (upstream.api_url, model)]:
            del self._listings[key]

    def _refresh_listing(
        self, upstream: Upstream, model: str, fetch_json: FetchJson, load_options: LoadOptions, extra_seconds: float = 0
    ) -> _WindowListing:
        """Start a request if there has been none, or if the last answer expired over `extra_seconds` ago."""
        listing = self._listings.setdefault((upstream.api_url, model, load_options), _WindowListing())
        if not listing.task or (listing.task.done() and time.monotonic() > listing.expiry + extra_seconds):
            listing.task = asyncio.create_task(_update_listing(listing, upstream, model, fetch_json, load_options))
            self._tasks.add(listing.task)
            listing.task.add_done_callback(self._tasks.discard)
        return listing


async def _update_listing(
    listing: _WindowListing, upstream: Upstream, model: str, fetch_json: FetchJson, load_options: LoadOptions
) -> None:
    is_hosted = upstream.provider.name is not None
    model_listing = ModelListing()
    if upstream.provider.lists_models:
        model_listing = await fetch_listing(fetch_json, model, is_hosted, load_options, listing.model)
    if model_listing.window or not listing.model.window:
        listing.model = model_listing
    if is_hosted or (load_options.window and listing.model.window):  # a restart changes neither
        listing.recheck_seconds = MAX_RECHECK_SECONDS
    elif listing.model.window:
        listing.recheck_seconds = LOCAL_RECHECK_SECONDS if upstream.is_on_local_network else GATEWAY_RECHECK_SECONDS
    else:
        listing.recheck_seconds = min(max(listing.recheck_seconds * 2, MIN_RECHECK_SECONDS), MAX_RECHECK_SECONDS)
    listing.expiry = time.monotonic() + listing.recheck_seconds
