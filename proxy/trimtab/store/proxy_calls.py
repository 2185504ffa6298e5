"""The records of the calls that Trimtab makes for itself to a conversation's own model."""

import time
from typing import Literal

import msgspec
import sqlalchemy as sql

from trimtab.store.calls import IS_MAIN_CALL
from trimtab.store.counters import count_proxy_calls
from trimtab.store.database import upsert_rows
from trimtab.store.schema import calls, proxy_calls
from trimtab.store.statistics import CallFilter
from trimtab.text.display import format_timestamp

MAX_LISTED_MODELS = 3

type ProxyCallPurpose = Literal["summary", "cache-refresh"]  # the values of the header `x-trimtab-purpose`
type ProxyCallOutcome = Literal["pending", "succeeded", "failed", "skipped"]


class ProxyCall(msgspec.Struct, frozen=True, kw_only=True):
    """One call of Trimtab's own, or a decision to make none. The field names are the columns of `proxy_calls`."""

    conversation: str
    time: float
    purpose: ProxyCallPurpose
    scope: str
    run: str | None = None
    session: str | None = None
    upstream: str
    model: str
    outcome: ProxyCallOutcome
    reason: str | None = None  # why it failed or was skipped
    retry_time: float | None = None  # the end of the backoff after a failure
    total_ms: float | None = None
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    written_tokens: int | None = None
    output_tokens: int | None = None
    cost: float | None = None
    is_cost_estimated: bool = False
    # The dollars of the cache miss that this refresh, and those before it in the same pause, prevented. The agent's
    # next call sets it. That call's own saving includes it, so it is never added to a total saving.
    saving: float | None = None

    @property
    def status(self) -> str:
        """The state of summaries for this model, if this is its latest record."""
        if self.outcome == "succeeded":
            return "working"
        if self.outcome == "skipped":
            return f"off: {self.reason}"
        if self.outcome == "pending":
            return f"no response yet to the request of {format_timestamp(self.time)}"
        if self.retry_time and self.retry_time > time.time():
            return f"failed, backing off until {format_timestamp(self.retry_time)}: {self.reason}"
        return f"failed: {self.reason}"


def save_proxy_calls(connection: sql.Connection, records: list[ProxyCall]) -> None:
    """Store `records`. A later record of a request replaces the earlier one."""
    rows = {(record.conversation, record.time, record.purpose): msgspec.structs.asdict(record) for record in records}
    is_saved_row = sql.and_(
        proxy_calls.c.conversation.in_({record.conversation for record in records}),
        proxy_calls.c.time.in_({record.time for record in records}),
    )
    with count_proxy_calls(connection, is_saved_row):
        upsert_rows(connection, proxy_calls, list(rows.values()), replace=True)


def list_latest_summary_calls(connection: sql.Connection, call_filter: CallFilter) -> list[ProxyCall]:
    """Return the latest summary request of each recently used model, newest first.

    A skipped request counts only in the latest conversation, because its reason may not apply to a later one.
    """
    columns = proxy_calls.c
    latest_conversation = connection.scalar(
        sql.select(calls.c.conversation)
        .where(IS_MAIN_CALL, *call_filter.conditions)
        .order_by(calls.c.id.desc())
        .limit(1)
    )
    conditions = [
        *call_filter.build_conditions(proxy_calls),
        columns.purpose == "summary",
        (columns.outcome != "skipped") | (columns.conversation == latest_conversation),
    ]
    latest_time = sql.func.max(columns.time)
    times_query = sql.select(latest_time).where(*conditions).group_by(columns.upstream, columns.model)
    times = connection.scalars(times_query.order_by(latest_time.desc()).limit(MAX_LISTED_MODELS)).all()
    query = proxy_calls.select().where(*conditions, columns.time.in_(times)).order_by(columns.time.desc())
    return [ProxyCall(**row) for row in connection.execute(query).mappings()]


def find_latest_refresh(connection: sql.Connection, conversation: str) -> ProxyCall | None:
    """Return the latest successful cache refresh of `conversation`."""
    columns = proxy_calls.c
    query = proxy_calls.select().where(
        columns.conversation == conversation, columns.purpose == "cache-refresh", columns.outcome == "succeeded"
    )
    row = connection.execute(query.order_by(columns.time.desc()).limit(1)).mappings().first()
    return ProxyCall(**row) if row else None
