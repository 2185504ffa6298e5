"""Adding to running totals, in a way that is safe in concurrent transactions."""

from functools import cache
from operator import itemgetter
from typing import Any

import sqlalchemy as sql

from trimtab.store.database import Rows


def increment_rows(connection: sql.Connection, table: sql.Table, rows: Rows, *column_names: str) -> None:
    """Insert `rows`, or add their values in `column_names` to the stored rows that have the same primary key."""
    if rows:  # concurrent transactions lock the rows in the same order
        sorted_rows = sorted(rows, key=itemgetter(*table.primary_key.columns.keys()))
        connection.execute(_build_increment(connection.dialect.name, table, column_names), sorted_rows)


@cache
def _build_increment(dialect_name: str, table: sql.Table, column_names: tuple[str, ...]) -> Any:
    insert = getattr(sql.dialects, dialect_name).insert(table)
    sums = {name: table.c[name] + insert.excluded[name] for name in column_names}
    return insert.on_conflict_do_update(index_elements=list(table.primary_key), set_=sums)
