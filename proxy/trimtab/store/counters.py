"""Running totals of the records of calls, for the metrics. Deleting a record does not reduce them.

A call does not write them. The records after a watermark are added at each scrape and before each deletion.
"""

import contextlib
import secrets
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import sqlalchemy as sql

from trimtab.projects import DEFAULT_OWNER, get_owner
from trimtab.store.database import MAX_MAINTENANCE_PAUSE_SECONDS, Database, filter_by_owner, upsert_rows
from trimtab.store.increments import increment_rows
from trimtab.store.schema import STAGES, calls, counter_watermarks, counters, helper_calls, proxy_calls
from trimtab.store.statistics import (
    AUXILIARY_AGGREGATES,
    CALL_AGGREGATES,
    COST_NAMES,
    PROXY_CALL_AGGREGATES,
    build_histogram_aggregates,
)

HISTOGRAM_BOUNDS_MS = {
    "total_ms": (100, 1000, 3000, 10_000, 30_000, 120_000),
    "first_token_ms": (100, 300, 1000, 3000, 10_000, 60_000),
    "proxy_ms": (1, 3, 10, 30, 100, 1000),
}
# Clients choose the model names. To bound the cardinality, later models and those that never succeeded share a name.
MAX_MODEL_COUNT = 100
OTHER_MODEL = ("other", "other")
NO_MODEL = ("", "")  # in the totals of auxiliary models and relayed calls
MAX_RECORDS_PER_TRANSACTION = 2000

_DOLLAR_STATISTICS = (*COST_NAMES, "helper_cost")
_RECORD_TABLES = (calls, helper_calls)
_CALL_AGGREGATES = [
    *CALL_AGGREGATES,
    *build_histogram_aggregates({f"{stage}_ms": () for stage in STAGES} | HISTOGRAM_BOUNDS_MS),
]


class CounterKey(NamedTuple):
    """The primary key of `counters`. `statistic` is the name of an aggregate, and `label` may subdivide it."""

    owner: str
    upstream: str
    model: str
    statistic: str
    label: str = ""


def load_counters(connection: sql.Connection, owner: str | None) -> dict[CounterKey, float]:
    """Return the counters of `owner`, or all of them if that is None."""
    query = counters.select().where(filter_by_owner(counters, owner)) if owner else counters.select()
    return {CounterKey(*key): value for *key, value in connection.execute(query)}


def update_counters(database: Database) -> None:
    """Add the records that are not counted yet, in short transactions."""
    for table in _RECORD_TABLES:
        with database.read() as connection:
            has_new_records = _find_next_batch(connection, table) is not None
        while has_new_records:
            with database.write() as connection:
                _count_next_batch(connection, table)
                has_new_records = _find_next_batch(connection, table) is not None
            if has_new_records:
                time.sleep(MAX_MAINTENANCE_PAUSE_SECONDS)  # for other writers to get the lock


@contextlib.contextmanager
def preserve_counters(connection: sql.Connection) -> Iterator[None]:
    """Enclose each deletion from `calls`, which must be in an exclusive transaction."""
    while _count_next_batch(connection, calls):
        pass
    yield
    _set_watermark(connection, calls, connection.scalar(sql.select(sql.func.max(calls.c.id))) or 0)  # SQLite reuses ids


@contextlib.contextmanager
def count_proxy_calls(connection: sql.Connection, condition: sql.ColumnElement[bool]) -> Iterator[None]:
    """Count what the block adds to the rows of `proxy_calls` that match `condition`. Those rows change in place."""
    keys = proxy_calls.c["scope", "upstream", "model"]
    query = sql.select(*keys, *PROXY_CALL_AGGREGATES).where(condition, proxy_calls.c.total_ms.is_not(None))
    old_rows = connection.execute(query.group_by(*keys)).all()
    yield
    increments = _Increments(connection)
    for sign, rows in ((-1, old_rows), (1, connection.execute(query.group_by(*keys)).all())):
        for row in rows:
            increments.register_model(row)
            increments.add_aggregates(row, PROXY_CALL_AGGREGATES, sign)
    increments.save_increments()


def count_relayed_call(connection: sql.Connection, scope: str, upstream: str, endpoint: str) -> None:
    key = CounterKey(get_owner(scope), *NO_MODEL, "relayed_calls", f"{upstream} {endpoint}")
    increment_rows(connection, counters, [key._asdict() | {"value": 1}], "value")


def anonymize_counters(connection: sql.Connection, owner: str) -> None:
    """Keep the counters of `owner` in the totals, under a name that no owner can have."""
    connection.execute(counters.update().where(counters.c.owner == owner).values(owner=f"~{secrets.token_hex(8)}"))


def _find_next_batch(connection: sql.Connection, table: sql.Table) -> tuple[int, int] | None:
    """Return the first and the last id of the next records to count, or None if there are none."""
    watermark = sql.select(counter_watermarks.c.last_id).where(counter_watermarks.c.table_name == table.name)
    query = sql.select(table.c.id).where(table.c.id > (connection.scalar(watermark) or 0)).order_by(table.c.id)
    ids = connection.scalars(query.limit(MAX_RECORDS_PER_TRANSACTION)).all()
    return (ids[0], ids[-1]) if ids else None


def _set_watermark(connection: sql.Connection, table: sql.Table, last_id: int) -> None:
    upsert_rows(connection, counter_watermarks, [{"table_name": table.name, "last_id": last_id}], replace=True)


def _count_next_batch(connection: sql.Connection, table: sql.Table) -> bool:
    """Return whether `table` had any records to count."""
    if not (id_range := _find_next_batch(connection, table)):
        return False
    increments = _Increments(connection)
    add_records = _add_calls if table is calls else _add_auxiliary_calls
    add_records(connection, increments, table.c.id.between(*id_range))
    increments.save_increments()
    _set_watermark(connection, table, id_range[1])
    return True


def _add_calls(connection: sql.Connection, increments: _Increments, condition: sql.ColumnElement[bool]) -> None:
    keys = calls.c["scope", "upstream", "model", "action", "miss"]
    query = sql.select(*keys, *_CALL_AGGREGATES).where(condition).group_by(*keys).order_by(sql.func.min(calls.c.id))
    rows = connection.execute(query).all()
    for row in rows:
        if row.errors < row.calls:
            increments.register_model(row)
    for row in rows:
        increments.add_aggregates(row, _CALL_AGGREGATES)
        increments.add_value(row, "actions", row.calls, row.action)
        if row.miss:
            increments.add_value(row, "cache_misses", row.calls, row.miss)
            increments.add_value(row, "cache_missed_tokens", row.missed_tokens, row.miss)
    alerts_query = sql.select(*calls.c["scope", "upstream", "model", "alerts"])
    for row in connection.execute(alerts_query.where(condition, calls.c.alerts.is_not(None))):
        for kind in row.alerts:
            increments.add_value(row, "alert_kinds", 1, kind)


def _add_auxiliary_calls(
    connection: sql.Connection, increments: _Increments, condition: sql.ColumnElement[bool]
) -> None:
    query = sql.select(helper_calls.c.job, *AUXILIARY_AGGREGATES).where(condition).group_by(helper_calls.c.job)
    for row in connection.execute(query).mappings():
        for name in ("helper_calls", "helper_cost"):
            if row[name] is not None:
                increments.values[CounterKey(DEFAULT_OWNER, *NO_MODEL, name, row["job"])] += row[name]


class _Increments:
    """The amounts to add to the counters. Each `row` has a scope, an upstream and a model."""

    def __init__(self, connection: sql.Connection) -> None:
        self.values = defaultdict[CounterKey, float](float)
        self._connection = connection
        query = sql.select(counters.c.upstream, counters.c.model).distinct()
        self._named_models = set(map(tuple, connection.execute(query))) - {OTHER_MODEL, NO_MODEL}

    def register_model(self, row: Any) -> None:
        if len(self._named_models) < MAX_MODEL_COUNT:
            self._named_models.add((row.upstream, row.model))

    def add_value(self, row: Any, statistic: str, value: float, label: str = "") -> None:
        upstream, model = (row.upstream, row.model) if (row.upstream, row.model) in self._named_models else OTHER_MODEL
        self.values[CounterKey(get_owner(row.scope), upstream, model, statistic, label)] += value

    def add_aggregates(self, row: Any, aggregates: list[sql.Label[Any]], sign: int = 1) -> None:
        values: Mapping[str, Any] = row._asdict()
        for name in (aggregate.name for aggregate in aggregates):
            if values[name] is not None:
                self.add_value(row, name, sign * values[name])

    def save_increments(self) -> None:
        """Only the saving may decrease. A zero is stored only for dollars, where it differs from an unknown price."""
        rows = [
            key._asdict() | {"value": value if key.statistic == "saved" else max(value, 0)}
            for key, value in self.values.items()
            if value or key.statistic in _DOLLAR_STATISTICS
        ]
        increment_rows(self._connection, counters, rows, "value")
