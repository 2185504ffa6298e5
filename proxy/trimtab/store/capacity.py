"""The size and growth of a store, and when it will have used the available space."""

import shutil
import time
from typing import NamedTuple

import sqlalchemy as sql

from trimtab.settings import Settings
from trimtab.store.database import Database, count_rows
from trimtab.store.schema import calls

DAY_SECONDS = 86_400
GROWTH_PERIOD_DAYS = 7
WARNING_DAYS = 30
MIN_AVAILABLE_BYTES = 500_000_000
CAPACITY_ADVICE = "Add space, run `trimtab store prune`, or set `retention_days`."


class CapacityReport(NamedTuple):
    """The field names are JSON keys."""

    bytes: int
    daily_growth_bytes: int  # of new data, before any deletion
    available_bytes: int | None  # None if PostgreSQL's is unknown
    days_until_full: int | None  # None if that is unknown, or will not happen

    @property
    def is_low(self) -> bool:
        if self.available_bytes is None:
            return False
        is_full_soon = self.days_until_full is not None and self.days_until_full < WARNING_DAYS
        return is_full_soon or self.available_bytes < MIN_AVAILABLE_BYTES

    def format_summary(self) -> str:
        text = f"{_format_bytes(self.bytes)}, growing by about {_format_bytes(self.daily_growth_bytes)} a day"
        if self.available_bytes is None:
            return f"{text}; set `max_store_gb` for a warning before it is full"
        text += f", with {_format_bytes(self.available_bytes)} available"
        if self.is_low and self.days_until_full is not None:
            text += f" for about {self.days_until_full} more {'day' if self.days_until_full == 1 else 'days'}"
        return text


def measure_capacity(database: Database, settings: Settings) -> CapacityReport:
    """Estimate the growth from the rate of recent calls and the store's average bytes per call."""
    total_bytes, reusable_bytes = database.get_size()
    used_bytes, now = total_bytes - reusable_bytes, time.time()
    with database.read() as connection:
        call_count = count_rows(connection, calls)
        recent_count = count_rows(connection, calls, calls.c.time > now - GROWTH_PERIOD_DAYS * DAY_SECONDS)
        first_call_time = connection.scalar(sql.select(sql.func.min(calls.c.time))) or now
    period_days = min(max((now - first_call_time) / DAY_SECONDS, 1), GROWTH_PERIOD_DAYS)
    daily_growth_bytes = round(used_bytes * recent_count / max(call_count, 1) / period_days)

    limits = []
    if not database.is_shared:
        limits.append(shutil.disk_usage(database.path).free + reusable_bytes)
    if settings.max_store_gb:
        limits.append(max(round(settings.max_store_gb * 1e9) - used_bytes, 0))
    available_bytes = min(limits, default=None)

    days_until_full = None
    if available_bytes is not None and daily_growth_bytes:
        retention_days = settings.retention_days
        if not retention_days or daily_growth_bytes * retention_days > used_bytes + available_bytes:
            days_until_full = available_bytes // daily_growth_bytes
    return CapacityReport(total_bytes, daily_growth_bytes, available_bytes, days_until_full)


def _format_bytes(byte_count: int) -> str:
    return f"{byte_count / 1e9:,.1f} GB" if byte_count >= 1e9 else f"{byte_count / 1e6:,.1f} MB"
