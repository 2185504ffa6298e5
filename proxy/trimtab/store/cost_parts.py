"""The cost of the calls, divided by what it paid for.

A row is a running total for one conversation and one hour, so a call seldom adds a row.
"""

from collections.abc import Iterable, Mapping
from compression import zstd
from typing import Any, Literal, NamedTuple

import sqlalchemy as sql

from trimtab.store.increments import increment_rows
from trimtab.store.schema import cost_parts, messages
from trimtab.store.statistics import CallFilter

PERIOD_SECONDS = 3600

type CostKind = Literal[
    "system", "definitions", "results", "user", "replies", "injected", "output", "miss", "auxiliary"
]


class CostPart(NamedTuple):
    kind: CostKind
    name: str  # the hex id of an archived list of `definitions`, the tool of `results`, or the cause of a `miss`
    cost: float
    call_count: int = 0  # for `results`, the calls of the tool


def add_cost_parts(
    connection: sql.Connection, parts_by_call: Iterable[tuple[Mapping[str, Any], list[CostPart]]]
) -> None:
    """Add the parts of each row of `calls` to the totals. This is not idempotent."""
    rows: dict[tuple[Any, ...], dict[str, Any]] = {}
    for call, parts in parts_by_call:
        period = {
            "conversation": call["conversation"],
            "time": call["time"] // PERIOD_SECONDS * PERIOD_SECONDS,
            "session": call["session"] or "",
            "scope": call["scope"],
        }
        for part in parts:
            new_row = period | {"kind": part.kind, "name": part.name, "cost": 0.0, "call_count": 0}
            row = rows.setdefault((*period.values(), part.kind, part.name), new_row)
            row["cost"] += part.cost
            row["call_count"] += part.call_count
    increment_rows(connection, cost_parts, list(rows.values()), "cost", "call_count")


def sum_cost_parts(connection: sql.Connection, call_filter: CallFilter) -> list[CostPart]:
    """Return the totals, most expensive first. `call_filter` must have no `runs`, and a `since` that is on the hour."""
    columns = cost_parts.c
    cost = sql.func.sum(columns.cost)
    query = (
        sql.select(columns.kind, columns.name, cost, sql.func.sum(columns.call_count))
        .where(*call_filter.build_conditions(cost_parts))
        .group_by(columns.kind, columns.name)
        .order_by(cost.desc(), columns.name)
    )
    return [CostPart(*row) for row in connection.execute(query)]


def load_tool_lists(connection: sql.Connection, names: list[str]) -> dict[str, bytes]:
    """Return the archived message for each of the `names` of `definitions` parts that has one."""
    query = sql.select(messages.c.id, messages.c.body).where(messages.c.id.in_(list(map(bytes.fromhex, names))))
    return {message_id.hex(): zstd.decompress(body) for message_id, body in connection.execute(query)}


def delete_tool_costs(connection: sql.Connection, text: str) -> None:
    """Delete the rows of each tool whose name contains `text`."""
    query = sql.select(cost_parts.c.name).where(cost_parts.c.kind == "results").distinct()
    for name in connection.scalars(query).all():
        if text in name:
            connection.execute(cost_parts.delete().where(cost_parts.c.kind == "results", cost_parts.c.name == name))
