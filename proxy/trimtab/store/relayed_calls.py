"""The records of model calls that Trimtab cannot trim: it does not parse their API, or the history is incomplete."""

from typing import NamedTuple

import sqlalchemy as sql

from trimtab.store.counters import count_relayed_call
from trimtab.store.database import upsert_rows
from trimtab.store.schema import relayed_calls
from trimtab.store.statistics import CallFilter, Statistics

SERVER_SIDE_HISTORY = "(server-side history)"  # in place of an endpoint; such a call is also in `calls`


class RelayedCall(NamedTuple):
    """The field names are the columns of `relayed_calls`."""

    time: float
    scope: str
    run: str | None
    upstream: str
    endpoint: str  # see `trimtab.formats.registry.find_relayed_endpoint`


def save_relayed_calls(connection: sql.Connection, records: list[RelayedCall]) -> None:
    rows = {(record.time, record.scope): record._asdict() for record in records}
    is_stored = relayed_calls.c.time.in_({record.time for record in records})  # if the writer repeats a batch
    stored_keys = set(map(tuple, connection.execute(sql.select(*relayed_calls.c["time", "scope"]).where(is_stored))))
    for record in records:
        if (record.time, record.scope) not in stored_keys:
            count_relayed_call(connection, record.scope, record.upstream, record.endpoint)
    upsert_rows(connection, relayed_calls, list(rows.values()), replace=True)


def count_relayed_calls(connection: sql.Connection, call_filter: CallFilter) -> list[Statistics]:
    """Return the number of `calls` to each `upstream` and `endpoint`, largest first."""
    if call_filter.conversation or call_filter.session:  # a relayed call has neither
        return []
    keys = (relayed_calls.c.upstream, relayed_calls.c.endpoint)
    call_count = sql.func.count().label("calls")
    query = sql.select(*keys, call_count).where(*call_filter.build_conditions(relayed_calls)).group_by(*keys)
    return [dict(row) for row in connection.execute(query.order_by(call_count.desc(), *keys)).mappings()]
