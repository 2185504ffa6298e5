"""Aggregates over the records of calls: the one source of numbers for the status, metrics, dashboard and replay.

The labels of the aggregates are JSON keys.
"""

import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sql

from trimtab.store.database import count_rows, filter_by_owner
from trimtab.store.schema import calls, helper_calls, messages, proxy_calls

Statistics = dict[str, Any]

STATUS_CLIENT_CLOSED = 499
MAX_NEW_CALLS = 1000
AUXILIARY_DELAY_SECONDS = 600  # background work that a call causes may end this much later

_USAGE_COLUMNS = ("prompt_tokens", "cached_tokens", "written_tokens", "output_tokens")
_SUMMED_COLUMNS = (
    *(*_USAGE_COLUMNS, "tokens_received", "tokens_sent"),
    *("tokens_recalled", "recall_calls", "retries", "expected_tokens", "missed_tokens"),
    *("untrimmed_tokens", "untrimmed_cached_tokens"),
    *("baseline_tokens", "baseline_cached_tokens", "baseline_compactions"),
)
_IS_CLIENT_CLOSED = calls.c.status == STATUS_CLIENT_CLOSED
_COUNTED_CONDITIONS = {
    "trims": calls.c.action == "trim",
    "errors": ((calls.c.status >= 400) & ~_IS_CLIENT_CLOSED) | (calls.c.finish == "error"),
    "faults": calls.c.fault.is_not(None),
    "alerts": calls.c.alerts.is_not(None),
    "mitigations": calls.c.mitigation.is_not(None),
    "calls_without_usage": ((calls.c.status < 300) | _IS_CLIENT_CLOSED) & calls.c.prompt_tokens.is_(None),
    "calls_without_price": calls.c.prompt_tokens.is_not(None) & calls.c.cost.is_(None),
    "calls_without_baseline": (calls.c.prompt_tokens.is_not(None) & calls.c.baseline_tokens.is_(None))
    | (calls.c.cost.is_not(None) & calls.c.baseline_cost.is_(None)),
    "calls_with_estimated_cost": calls.c.is_cost_estimated.is_(True),
    "calls_too_large": calls.c.pressure > 1,
    "calls_past_window": calls.c.untrimmed_tokens > calls.c.window_tokens,  # if they had not been trimmed
}
CALL_AGGREGATES: list[sql.Label[Any]] = [
    sql.func.count().label("calls"),
    *(sql.func.coalesce(sql.func.sum(calls.c[name]), 0).label(name) for name in _SUMMED_COLUMNS),
    *(sql.func.count().filter(condition).label(name) for name, condition in _COUNTED_CONDITIONS.items()),
    sql.func.sum(calls.c.cost).label("cost"),
    sql.func.sum(calls.c.untrimmed_cost).label("untrimmed_cost"),
    sql.func.sum(calls.c.baseline_cost).label("baseline_cost"),
    sql.func.sum(calls.c.baseline_cost - calls.c.cost).label("saved"),
    sql.func.sum(calls.c.generating_ms).label("generating_ms"),
]
AUXILIARY_AGGREGATES: list[sql.Label[Any]] = [
    sql.func.count().label("helper_calls"),
    sql.func.sum(helper_calls.c.cost).label("helper_cost"),
    sql.func.count().filter(helper_calls.c.cost.is_(None)).label("helper_calls_without_price"),
]
_IS_SUMMARY = proxy_calls.c.purpose == "summary"
_IS_REFRESH = proxy_calls.c.purpose == "cache-refresh"
_HAS_SUCCEEDED = proxy_calls.c.outcome == "succeeded"
# The conversation's provider bills Trimtab's own calls, so they are added to the aggregates of the same name.
PROXY_CALL_AGGREGATES: list[sql.Label[Any]] = [
    *(sql.func.sum(proxy_calls.c[name]).label(name) for name in _USAGE_COLUMNS),
    sql.func.sum(proxy_calls.c.total_ms).filter(_IS_SUMMARY, proxy_calls.c.output_tokens > 0).label("generating_ms"),
    sql.func.sum(proxy_calls.c.cost).label("cost"),
    (0 - sql.func.sum(proxy_calls.c.cost)).label("saved"),
    sql.func.sum(proxy_calls.c.cost).filter(_IS_SUMMARY).label("summary_cost"),
    sql.func.count().filter(_IS_SUMMARY, _HAS_SUCCEEDED).label("summaries"),
    sql.func.count().filter(_IS_SUMMARY, proxy_calls.c.outcome == "failed").label("failed_summaries"),
    sql.func.count().filter(_IS_REFRESH, _HAS_SUCCEEDED).label("refreshes"),
    sql.func.sum(proxy_calls.c.cost).filter(_IS_REFRESH).label("refresh_cost"),
    sql.func.sum(proxy_calls.c.saving).label("refresh_saving"),
]
_PROXY_CALL_COST_NAMES = ("summary_cost", "refresh_cost", "refresh_saving")
_NO_PROXY_CALLS = {"summaries": 0, "failed_summaries": 0, "refreshes": 0} | dict.fromkeys(_PROXY_CALL_COST_NAMES)

_AGGREGATE_NAMES = [*(aggregate.name for aggregate in CALL_AGGREGATES), *_NO_PROXY_CALLS]
COST_NAMES = (
    "cost",
    "untrimmed_cost",
    "baseline_cost",
    "saved",
    *_PROXY_CALL_COST_NAMES,
)  # None, not 0, if no call has a price
OWNER_STATISTICS = ("calls", "cost", "calls_with_estimated_cost")
_CONVERSATION_AGGREGATES = [
    aggregate
    for aggregate in CALL_AGGREGATES
    if aggregate.name in ("calls", "trims", "cost", "saved", "calls_with_estimated_cost")
]
_CONVERSATION_COLUMNS = (
    *("conversation", "scope", "kind", "time", "model", "turn", "tokens_received", "tokens_sent"),
    *("window_tokens", "window_source", "pressure", "health", "parent_session"),
)


class CallFilter(NamedTuple):
    """Criteria that select calls. The default selects all."""

    scope: str | None = None
    conversation: str | None = None
    session: str | None = None
    runs: list[str] | None = None
    since: float = 0
    excludes_auxiliary: bool = False
    owner: str | None = None

    @property
    def conditions(self) -> list[sql.ColumnElement[bool]]:
        conditions = self.build_conditions(calls)
        if self.excludes_auxiliary:
            conditions.append(calls.c.kind != "aside")
        return conditions

    def build_conditions(self, table: sql.Table) -> list[sql.ColumnElement[bool]]:
        """Return the conditions that apply to `table`, which is `calls`, `proxy_calls` or `cost_parts`."""
        values = {"scope": self.scope, "conversation": self.conversation, "session": self.session}
        conditions = [table.c[name] == value for name, value in values.items() if value is not None]
        if self.owner:
            conditions.append(filter_by_owner(table, self.owner))
        if self.since:
            conditions.append(table.c.time + 0 >= self.since)  # `+ 0` disables the time index; queries sort by id
        if self.runs is not None:
            conditions.append(table.c.run.in_(self.runs))
        return conditions


ALL_CALLS = CallFilter()


def compute_totals(connection: sql.Connection, call_filter: CallFilter = ALL_CALLS) -> Statistics:
    """Return the aggregates of the calls that `call_filter` selects, with the usage and cost of Trimtab's own.

    Auxiliary models serve all projects, so their cost is included, and subtracted from `saved`, only for `ALL_CALLS`.
    Any other filter gets `shared_helper_cost`, which is what they cost in the same period.
    """
    conversation_count = sql.func.count(calls.c.conversation.distinct()).label("conversations")
    means = [sql.func.avg(calls.c[name]).label(f"mean_{name}") for name in ("first_token_ms", "proxy_ms")]
    query = sql.select(*CALL_AGGREGATES, conversation_count, *means).where(*call_filter.conditions)
    totals = _add_proxy_call_totals(connection, connection.execute(query).one()._asdict(), call_filter)
    if call_filter == ALL_CALLS:
        totals |= connection.execute(sql.select(*AUXILIARY_AGGREGATES)).one()._asdict()
        if totals["saved"] is not None:
            totals["saved"] -= totals["helper_cost"] or 0
    else:
        totals["shared_helper_cost"] = _sum_concurrent_auxiliary_cost(connection, call_filter)
    return totals


def _sum_concurrent_auxiliary_cost(connection: sql.Connection, call_filter: CallFilter) -> float | None:
    """Return the cost of the auxiliary models between the first and the last call that `call_filter` selects."""
    times_query = sql.select(sql.func.min(calls.c.time), sql.func.max(calls.c.time) + AUXILIARY_DELAY_SECONDS)
    start_time, end_time = connection.execute(times_query.where(*call_filter.conditions)).one()
    query = sql.select(sql.func.sum(helper_calls.c.cost))
    cost: float | None = connection.scalar(query.where(helper_calls.c.time.between(start_time or 0, end_time or 0)))
    return cost


def _add_proxy_call_totals(connection: sql.Connection, totals: Statistics, call_filter: CallFilter) -> Statistics:
    query = sql.select(*PROXY_CALL_AGGREGATES).where(*call_filter.build_conditions(proxy_calls))
    totals = totals | _NO_PROXY_CALLS
    for name, value in connection.execute(query).one()._asdict().items():
        if value is not None and name in totals:
            totals[name] = (totals[name] or 0) + value
    return totals


def compute_scope_totals(connection: sql.Connection, call_filter: CallFilter) -> list[Statistics]:
    """Return groups that have a `scope` and `OWNER_STATISTICS`. Trimtab's own calls form further groups."""
    groups = []
    for table, aggregates in ((calls, CALL_AGGREGATES), (proxy_calls, PROXY_CALL_AGGREGATES)):
        query = sql.select(table.c.scope, *(each for each in aggregates if each.name in OWNER_STATISTICS))
        rows = connection.execute(query.where(*call_filter.build_conditions(table)).group_by(table.c.scope))
        groups += [dict.fromkeys(OWNER_STATISTICS) | row._asdict() for row in rows]
    return groups


def compute_auxiliary_totals(connection: sql.Connection, since: float = 0) -> list[Statistics]:
    """Return the aggregates of the calls to auxiliary models, for each job."""
    query = sql.select(helper_calls.c.job, *AUXILIARY_AGGREGATES).where(helper_calls.c.time >= since)
    return [row._asdict() for row in connection.execute(query.group_by(helper_calls.c.job))]


def count_archived_messages(connection: sql.Connection) -> int:
    return count_rows(connection, messages)


def summarize_cache_misses(connection: sql.Connection, call_filter: CallFilter = ALL_CALLS) -> list[Statistics]:
    """Return the totals and the latest location of each cause of cache misses, by missed tokens descending."""
    causes = (
        sql.select(
            calls.c.miss.label("cause"),
            sql.func.count().label("calls"),
            sql.func.sum(calls.c.missed_tokens).label("tokens"),
            sql.func.max(calls.c.id).label("latest_id"),
        )
        .where(calls.c.miss.is_not(None), *call_filter.conditions)
        .group_by(calls.c.miss)
        .subquery()
    )
    query = (
        sql.select(*causes.c["cause", "calls", "tokens"], calls.c.miss_place.label("place"), calls.c.conversation)
        .join(calls, calls.c.id == causes.c.latest_id)
        .order_by(causes.c.tokens.desc())
    )
    return [row._asdict() for row in connection.execute(query)]


def load_calls(connection: sql.Connection, ids: Iterable[int]) -> list[Any]:
    return list(connection.execute(calls.select().where(calls.c.id.in_(list(ids))).order_by(calls.c.id)).mappings())


def list_latest_calls(
    connection: sql.Connection, call_filter: CallFilter, limit: int, non_null_column: str = "id"
) -> list[Any]:
    """Return up to `limit` calls that have a value in `non_null_column`, newest first."""
    query = calls.select().where(*call_filter.conditions, calls.c[non_null_column].is_not(None))
    return list(connection.execute(query.order_by(calls.c.id.desc()).limit(limit)).mappings())


def list_latest_values(
    connection: sql.Connection, call_filter: CallFilter, limit: int, *column_names: str
) -> list[dict[str, Any]]:
    """Return the columns `column_names` of up to `limit` calls, newest first."""
    query = sql.select(*calls.c[column_names]).where(*call_filter.conditions)
    return [row._asdict() for row in connection.execute(query.order_by(calls.c.id.desc()).limit(limit))]


def list_new_calls(connection: sql.Connection, last_id: int | None) -> tuple[int, list[Any]]:
    """Return the highest id, and up to `MAX_NEW_CALLS` of the latest calls after `last_id`, oldest first.

    If `last_id` is None, the list is empty.
    """
    max_id = _get_max_call_id(connection)
    if last_id is None:
        return max_id, []
    is_new = calls.c.id.between(max(last_id, max_id - MAX_NEW_CALLS) + 1, max_id)
    return max_id, list(connection.execute(calls.select().where(is_new).order_by(calls.c.id)).mappings())


def _get_max_call_id(connection: sql.Connection) -> int:
    return connection.scalar(sql.select(sql.func.max(calls.c.id))) or 0


def list_recent_conversations(
    connection: sql.Connection, call_filter: CallFilter, limit: int, offset: int = 0
) -> list[dict[str, Any]]:
    """Return each conversation's latest call, totals and predecessor, most recently active first."""
    latest_id = sql.func.max(calls.c.id)
    latest_ids = (
        sql.select(latest_id)
        .where(*call_filter.conditions)
        .group_by(calls.c.conversation)
        .order_by(latest_id.desc())
        .limit(limit)
        .offset(offset)
    )
    query = sql.select(*calls.c[_CONVERSATION_COLUMNS]).where(calls.c.id.in_(latest_ids)).order_by(calls.c.id.desc())
    conversations = []
    for row in connection.execute(query).all():
        totals_query = sql.select(*_CONVERSATION_AGGREGATES).where(calls.c.conversation == row.conversation)
        totals = connection.execute(totals_query).one()._asdict()
        totals = _add_proxy_call_totals(connection, totals, CallFilter(conversation=row.conversation))
        conversations.append(row._asdict() | totals | {"continues": _find_predecessor(connection, row.conversation)})
    return conversations


def _find_predecessor(connection: sql.Connection, conversation: str) -> str | None:
    """Return the conversation that directly precedes `conversation` in its session, as when an agent compacts."""
    first_call_query = calls.select().where(calls.c.conversation == conversation).order_by(calls.c.id).limit(1)
    first_call = connection.execute(first_call_query).one()
    if not first_call.session or first_call.kind == "aside":
        return None
    query = sql.select(calls.c.conversation).where(
        calls.c.session == first_call.session,
        calls.c.scope == first_call.scope,
        calls.c.kind == first_call.kind,
        calls.c.id < first_call.id,
    )
    predecessor: str | None = connection.scalar(query.order_by(calls.c.id.desc()).limit(1))
    return predecessor


class _Fingerprint(NamedTuple):
    """Changes when any call up to some id is deleted, even if SQLite then reuses that id."""

    call_count: int | None = 0
    last_call_time: float | None = None


class Rollup:
    """Aggregates of all calls, grouped by `keys`. An update reads only the calls since the previous one.

    Each group has `CALL_AGGREGATES` and the extra `aggregates`, which must be sums or counts. Trimtab's own calls
    form further groups, by `proxy_call_keys`. Those have None for the other `keys`, and a `latest` of 0.
    """

    def __init__(
        self, keys: Sequence[Any], proxy_call_keys: Sequence[Any], aggregates: Sequence[sql.Label[Any]]
    ) -> None:
        self._keys = keys
        self._proxy_call_keys = proxy_call_keys
        self._aggregates = [*CALL_AGGREGATES, *aggregates]
        self.names = [*(aggregate.name for aggregate in self._aggregates), *_NO_PROXY_CALLS]
        self._groups: dict[tuple[Any, ...], Statistics] = {}
        self._last_id = 0
        self._fingerprint = _Fingerprint()
        self._lock = threading.Lock()

    def load_groups(self, connection: sql.Connection) -> list[Statistics]:
        """Return the groups, oldest first, each with the id of its `latest` call."""
        with self._lock:
            self._update_groups(connection)
            return [*self._groups.values(), *self._load_proxy_call_groups(connection)]

    def _load_proxy_call_groups(self, connection: sql.Connection) -> list[Statistics]:
        """Read all rows, because each changes when its request ends. They are far fewer than the calls."""
        empty_group = {key.name: None for key in self._keys} | sum_groups([], self.names) | {"latest": 0}
        query = sql.select(*self._proxy_call_keys, *PROXY_CALL_AGGREGATES).where(proxy_calls.c.total_ms.is_not(None))
        return [empty_group | row._asdict() for row in connection.execute(query.group_by(*self._proxy_call_keys))]

    def _update_groups(self, connection: sql.Connection) -> None:
        if self._fingerprint != _compute_fingerprint(connection, self._last_id):
            self._groups = {}
            self._last_id = 0
        max_id = _get_max_call_id(connection)
        query = (
            sql.select(*self._keys, sql.func.max(calls.c.id).label("latest"), *self._aggregates)
            .where(calls.c.id > self._last_id, calls.c.id <= max_id)
            .group_by(*self._keys)
            .order_by(sql.func.min(calls.c.id))
        )
        rows = connection.execute(query).all()
        self._fingerprint = _compute_fingerprint(connection, max_id)
        self._last_id = max_id
        for row in rows:
            key = tuple(row[: len(self._keys)])
            group = row._asdict() | _NO_PROXY_CALLS
            if key in self._groups:
                group |= sum_groups([self._groups[key], group], self.names)
            self._groups[key] = group


def _compute_fingerprint(connection: sql.Connection, last_id: int) -> _Fingerprint:
    # SQLite counts a whole table much faster than a range of it.
    total_count = sql.select(sql.func.count()).select_from(calls).scalar_subquery()
    later_count = sql.select(sql.func.count()).where(calls.c.id > last_id).scalar_subquery()
    return _Fingerprint(
        connection.scalar(sql.select(total_count - later_count)),
        connection.scalar(sql.select(calls.c.time).where(calls.c.id == last_id)),
    )


def sum_groups(groups: Sequence[Statistics], names: Iterable[str] = ()) -> Statistics:
    """Sum the statistics `names` over `groups`, by default those of `CALL_AGGREGATES`."""
    sums = {}
    for name in names or _AGGREGATE_NAMES:
        values = [group[name] for group in groups if group[name] is not None]
        sums[name] = None if not values and name in COST_NAMES else sum(values)
    return sums


def partition_groups(groups: Iterable[Statistics], *keys: str) -> dict[tuple[Any, ...], list[Statistics]]:
    """Partition `groups` by their values for `keys`."""
    partitions: dict[tuple[Any, ...], list[Statistics]] = {}
    for group in groups:
        partitions.setdefault(tuple(map(group.__getitem__, keys)), []).append(group)
    return partitions


def build_histogram_aggregates(bounds_by_column: Mapping[str, Sequence[float]]) -> list[sql.Label[Any]]:
    """Return the sum and the count of each column, and the number of its values up to each bound."""
    aggregates: list[sql.Label[Any]] = []
    for name, bounds in bounds_by_column.items():
        column = calls.c[name]
        aggregates += [sql.func.sum(column).label(name), sql.func.count(column).label(f"{name} count")]
        aggregates += [sql.func.count().filter(column <= bound).label(f"{name} {bound}") for bound in bounds]
    return aggregates


def build_alert_aggregates(kinds: Iterable[str]) -> list[sql.Label[Any]]:
    """Return the number of calls with an alert of each of `kinds`."""
    has_alerts = calls.c.alerts.is_not(None)
    alerts_json = sql.cast(calls.c.alerts, sql.Text)
    return [
        sql.func.count().filter(has_alerts, alerts_json.contains(f'"{kind}":')).label(f"alert {kind}") for kind in kinds
    ]
