"""The state that all pages share, and the parameters of one request."""

import subprocess
import sys
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import sqlalchemy as sql
from cachetools import LRUCache

from trimtab.errors import TrimtabError
from trimtab.settings import Settings
from trimtab.settings.source import SettingsSource
from trimtab.signals.health import ALERT_KINDS
from trimtab.store.database import Database
from trimtab.store.schema import STAGES, calls, proxy_calls
from trimtab.store.statistics import Rollup, Statistics, build_alert_aggregates, build_histogram_aggregates

type PageData = dict[str, Any]

UPDATE_TOPICS_COMMAND = "update-topics"
MAX_CACHED_OWNERS = 16  # each has its own rollup and connections
MAX_INTEGER_DIGITS = 15
SECONDS_PER_HOUR = 3600
AVERAGED_COLUMNS = ("health", "first_token_ms", "proxy_ms", *(f"{stage}_ms" for stage in STAGES))


class Parameters(dict[str, str]):
    """A request's path parameters, and its query parameters or form fields. A missing one is the empty string."""

    def __missing__(self, _name: str) -> str:
        return ""

    def get_integer(self, name: str, default: int | None = None) -> int:
        text = self[name].strip()
        if not text and default is not None:
            return default
        if not (text.isascii() and text.isdigit() and len(text) <= MAX_INTEGER_DIGITS):
            raise TrimtabError(f"`{name}` must be a non-negative integer of at most {MAX_INTEGER_DIGITS} digits.")
        return int(text)

    def get_hash(self, name: str) -> bytes:
        """Return the bytes of a prefix hash or a handle."""
        try:
            return bytes.fromhex(self[name].removeprefix("h:"))
        except ValueError as error:
            raise TrimtabError(f"`{name}` must be hexadecimal.") from error

    def get_page_number(self) -> int:
        return max(self.get_integer("page", 1), 1)

    def get_start_time(self) -> float:
        """Return the Unix time, on the hour, at which the last `days` days begin. It is 0 if `days` is 0 or missing."""
        days = self.get_integer("days", 0)
        if not days:
            return 0
        next_hour = time.time() // SECONDS_PER_HOUR + 1
        return (next_hour - 24 * days) * SECONDS_PER_HOUR


def get_page[T](values: Sequence[T], page_number: int, page_size: int) -> Sequence[T]:
    return values[(page_number - 1) * page_size : page_number * page_size]


class _TopicUpdate(NamedTuple):
    latest_call_id: int  # when the process started
    process: subprocess.Popen[bytes]

    @property
    def is_running(self) -> bool:
        return self.process.poll() is None


class DashboardContext:
    """The store as one viewer sees it. `settings` are those at startup, and `settings_source` has the current ones."""

    def __init__(self, settings: Settings, settings_source: SettingsSource, database: Database) -> None:
        self.settings = settings
        self.settings_source = settings_source
        self.database = database
        self.rollup = _create_rollup()
        self._topic_updates: dict[str, _TopicUpdate] = {}
        self._owner_contexts = _OwnerContextCache(MAX_CACHED_OWNERS)

    def restrict_to_owner(self, owner: str | None) -> DashboardContext:
        """Return the context that shows only the data of `owner`. None is the admin, who sees everything."""
        if not owner:
            return self
        if owner not in self._owner_contexts:
            database = self.database.restrict_to_owner(owner)
            self._owner_contexts[owner] = DashboardContext(self.settings, self.settings_source, database)
        return self._owner_contexts[owner]

    def load_current_settings(self) -> Settings:
        """Return the settings that the proxy applies now. Like it, ignore a config file that has become invalid."""
        try:
            return self.settings_source.reload(self.settings)
        except TrimtabError:
            return self.settings

    def load_groups(self, start_time: float = 0) -> list[Statistics]:
        """Return the totals of the calls since `start_time`, grouped by project, model, cause of a miss and hour."""
        first_hour = start_time // SECONDS_PER_HOUR
        return [group for group in self.database.query(self.rollup.load_groups) if group["hour"] >= first_hour]

    def start_topic_update(self, scope: str) -> bool:
        """Update the topics of `scope` in a child process if it has new calls. Return whether an update is running."""
        update = self._topic_updates.get(scope)
        if update and update.is_running:
            return True
        latest_call_id = max((group["latest"] for group in self.load_groups() if group["scope"] == scope), default=0)
        if latest_call_id == (update.latest_call_id if update else 0):
            return False
        command = [sys.executable, "-P", "-m", "trimtab.dashboard", UPDATE_TOPICS_COMMAND]
        process = subprocess.Popen(command, stdin=subprocess.PIPE)
        self._topic_updates[scope] = _TopicUpdate(latest_call_id, process)
        assert process.stdin
        with process.stdin:
            process.stdin.write(msgspec.json.encode([self.settings, scope]))
        return True

    def get_change_version(self) -> tuple[int, int]:
        """Return a value that changes whenever something other than a call changes a page."""
        running_count = sum(update.is_running for update in list(self._topic_updates.values()))
        return self.database.get_change_version(), running_count

    def close(self) -> None:
        for update in self._topic_updates.values():
            update.process.kill()
            update.process.wait()
        while self._owner_contexts:
            self._owner_contexts.popitem()


class _OwnerContextCache(LRUCache[str, DashboardContext]):
    """Closes each context that it evicts."""

    def popitem(self) -> tuple[str, DashboardContext]:
        owner, context = super().popitem()
        context.close()
        context.database.close()
        return owner, context


def _create_rollup() -> Rollup:
    def list_keys(table: sql.Table) -> list[sql.ColumnElement[Any]]:
        hour = sql.cast(table.c.time // sql.literal_column(str(SECONDS_PER_HOUR)), sql.Integer).label("hour")
        return [*table.c["scope", "upstream", "model"], hour]

    aggregates = [
        *build_histogram_aggregates(dict.fromkeys(AVERAGED_COLUMNS, ())),
        *build_alert_aggregates(ALERT_KINDS),
        sql.func.count().filter(calls.c.tokens_recalled > 0).label("injections"),
        sql.func.count().filter(calls.c.searched, calls.c.tokens_recalled == 0).label("withheld"),
        sql.func.sum(calls.c.recall_misses).label("recall_misses"),
    ]
    return Rollup([*list_keys(calls), calls.c.miss], list_keys(proxy_calls), aggregates)
