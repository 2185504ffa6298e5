"""`Runtime`: the store, the caches and the background services that all calls in a process share."""

import logging

from cachetools import TTLCache

from trimtab.engine.state import RequestState
from trimtab.errors import TrimtabError
from trimtab.history.reader import HistoryCache, HistoryParser
from trimtab.plugins.auxiliary_models import UsageRecorder
from trimtab.runtime.chain_registry import ChainRegistry
from trimtab.runtime.checkpoints import CheckpointStore
from trimtab.runtime.continuations import ContinuationRegistry
from trimtab.runtime.controls import Controls
from trimtab.runtime.conversations import ConversationRegistry
from trimtab.runtime.jobs import JobQueue
from trimtab.runtime.memory_service import MemoryService
from trimtab.runtime.models import ModelRegistry, WindowDiscovery
from trimtab.runtime.recall_service import RecallService
from trimtab.runtime.refresh_service import RefreshService
from trimtab.runtime.spending import SpendingLedger
from trimtab.runtime.summary_service import SummaryService
from trimtab.settings import Rules, Settings
from trimtab.settings.source import SettingsSource
from trimtab.signals.service import SignalService
from trimtab.store.database import Database
from trimtab.store.writer import Writer
from trimtab.tokens.prices import PriceIndex

MAX_REQUEST_LIMITS = 4096
REQUEST_LIMIT_TTL_SECONDS = 900
HISTORY_CACHE_RATIO = 0.7  # of `cache_mb`; the rest is for search indexes
CHAIN_CACHE_RATIO = 0.5  # of `cache_mb`, and in addition to it; only clients that chain responses fill this cache

log = logging.getLogger("trimtab")


class Runtime:
    def __init__(self, settings: Settings, database: Database, settings_source: SettingsSource | None = None) -> None:
        """`settings_source` is where changed settings are reloaded from. The caller closes `database`."""
        self.settings = settings
        self.database = database
        self.writer = Writer(database)
        self._settings_source = settings_source

        cache_bytes = settings.cache_mb * 1e6
        self.history_parser = HistoryParser()
        self.history_cache = HistoryCache(round(cache_bytes * HISTORY_CACHE_RATIO))
        self.conversations = ConversationRegistry(database, self.writer)
        self.continuations = ContinuationRegistry(database, self.writer)
        self.checkpoints = CheckpointStore(database, self.writer)
        self.chains = ChainRegistry(database, self.writer, round(cache_bytes * CHAIN_CACHE_RATIO))
        self.controls = Controls(database, self.writer)
        self.spending = SpendingLedger(database, self.writer)

        self.models = ModelRegistry(database, self.writer)
        self.discovery = WindowDiscovery()
        self.prices = PriceIndex()
        # By model key and credential hash: a tokens-per-minute limit that a single request has exceeded.
        self.request_limits: TTLCache[tuple[str, bytes], int] = TTLCache(MAX_REQUEST_LIMITS, REQUEST_LIMIT_TTL_SECONDS)

        usage_recorder = UsageRecorder(settings, database, self.prices)
        self.signals = SignalService(database, self.writer, self.prices, settings)
        self.memories = MemoryService(usage_recorder, self.writer)
        self.summaries = SummaryService(database, self.writer, self.signals, self.memories)
        self.refreshes = RefreshService(database, self.writer, self.signals, self._reload_rules)
        self.prefetch_jobs = JobQueue()  # separate from the auxiliary models' queue, where a job can wait for minutes
        index_cache_bytes = round(cache_bytes * (1 - HISTORY_CACHE_RATIO))
        self.recall = RecallService(
            usage_recorder, self.writer, self.history_parser, self.prefetch_jobs, index_cache_bytes
        )

    async def apply_external_changes(self) -> None:
        """Load what a command, the dashboard or an edit of the config file has changed."""
        old_erasure_version = self.controls.erasure_version
        await self.controls.reload_if_changed()
        if old_erasure_version not in (None, self.controls.erasure_version):
            self.chains.clear_cache()
            await self.checkpoints.clear_cache()
        if self._settings_source and self._settings_source.has_changed():
            try:
                self.settings = self._settings_source.reload(self.settings)
            except TrimtabError as error:
                log.warning("The settings stay as they were. %s", error)

    async def _reload_rules(self, state: RequestState) -> Rules:
        await self.apply_external_changes()
        mode = self.controls.get_mode(state.history) or state.call.mode
        return self.settings.resolve_rules(state.history.options.model, state.call.grant.scope, mode)

    async def cancel_proxy_requests(self) -> None:
        """Cancel Trimtab's own requests, and wait until each has been recorded and charged."""
        await self.discovery.aclose()
        await self.summaries.aclose()
        await self.refreshes.aclose()
        await self.spending.aclose()

    def close(self) -> None:
        """Stop the background jobs, and flush the pending writes."""
        self.summaries.cancel_requests()
        self.refreshes.cancel_tasks()
        self.prefetch_jobs.close()
        self.memories.close()
        self.recall.close()
        self.writer.close()
        if self.signals.span_exporter:
            self.signals.span_exporter.close()
