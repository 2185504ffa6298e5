"""Deletes the messages, plans and injections that nothing refers to. Each is stored once for all its conversations.

The references of a project are collected outside any transaction, since that takes time in proportion to its size. Each
transaction that deletes then adds only the references that calls have written since.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import sqlalchemy as sql

from trimtab.prompts.injections import INJECTION_ID_BYTES
from trimtab.sequences import split_into_chunks
from trimtab.store.checkpoints import FALLBACK_KEY_SUFFIX
from trimtab.store.database import MAX_BATCH_SIZE, Database
from trimtab.store.schema import HASH_BYTES, additions, calls, entries, links, messages, plans, points

_SELECT_CHECKPOINTS = (
    sql.select(sql.null(), points.c.plan, points.c.added)
    .where(points.c.link.in_(sql.bindparam("keys", expanding=True)))
    .distinct()
)


def list_checkpoint_keys(prefix_hashes: Sequence[bytes]) -> list[bytes]:
    return [*prefix_hashes, *(prefix_hash + FALLBACK_KEY_SUFFIX for prefix_hash in prefix_hashes)]


def delete_unreferenced_rows(database: Database, scope: str, created_before: float = math.inf) -> int:
    """Delete the unreferenced rows of `scope` that were stored before `created_before`, and return their number."""
    references = _References(scope)
    deleted_count = 0
    for table in (messages, plans, additions):
        query = sql.select(table.c.id).where(table.c.scope == scope, table.c.created < created_before)
        with database.read() as connection:
            stored_ids = connection.scalars(query).all()
            references.load_new_references(connection)
        candidates = [row_id for row_id in stored_ids if row_id not in references.ids]
        for batch in split_into_chunks(candidates, MAX_BATCH_SIZE):
            with database.write_maintenance() as connection:
                references.load_new_references(connection)
                unreferenced_ids = set(batch) - references.ids
                deleted_count += connection.execute(table.delete().where(table.c.id.in_(unreferenced_ids))).rowcount
    return deleted_count


class _References:
    """The ids that the calls, histories and checkpoints of `scope` refer to.

    A checkpoint that is replaced at an old prefix hash is seen only through its call's record. If its plan is deleted
    before that, the call stores the plan again when it ends.
    """

    def __init__(self, scope: str) -> None:
        self.ids: set[bytes] = set()
        self._new_calls = _NewRows(calls, calls.c.time, scope)
        self._new_entries = _NewRows(entries, entries.c.link, scope)

    def load_new_references(self, connection: sql.Connection) -> None:
        """Add the references that were written since the previous call."""
        call_condition = self._new_calls.build_condition(connection)
        new_hashes = sql.select(entries.c.link).where(self._new_entries.build_condition(connection))
        self.ids.update(connection.scalars(sql.select(links.c.message).where(links.c.id.in_(new_hashes))))
        call_query = sql.select(calls.c.frame, calls.c.plan, calls.c.added).where(call_condition)
        self._add_rows(connection.execute(call_query.distinct()))
        for batch in split_into_chunks(connection.scalars(new_hashes).all(), MAX_BATCH_SIZE):
            self._add_rows(connection.execute(_SELECT_CHECKPOINTS, {"keys": list_checkpoint_keys(batch)}))

    def _add_rows(self, rows: Iterable[Any]) -> None:
        for message_ids, plan_id, injection_ids in rows:
            self.ids.add(plan_id)
            self.ids.update(split_into_chunks(message_ids or b"", HASH_BYTES))
            self.ids.update(split_into_chunks(injection_ids or b"", INJECTION_ID_BYTES))


class _NewRows:
    """Follows the generated ids of `table`. `witness_column` tells a row from a later one that reuses its id."""

    def __init__(self, table: sql.Table, witness_column: sql.Column[object], scope: str) -> None:
        self._table = table
        self._scope = scope
        self._select_row = sql.select(table.c.id, witness_column)
        self._last_row: sql.Row[int, object] | None = None

    def build_condition(self, connection: sql.Connection) -> sql.ColumnElement[bool]:
        """Return a condition that holds for all rows of the scope that were inserted since the previous call."""
        id_column, scope_column, previous_row = self._table.c.id, self._table.c.scope, self._last_row
        self._last_row = connection.execute(self._select_row.order_by(id_column.desc()).limit(1)).first()
        stored_row = previous_row and connection.execute(self._select_row.where(id_column == previous_row.id)).first()
        if not previous_row or stored_row != previous_row:
            return scope_column == self._scope
        # The concatenation keeps the planner from preferring the scope's index to the narrow range of ids.
        return sql.and_(id_column > previous_row.id, scope_column + "" == self._scope)
