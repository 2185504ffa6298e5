"""What each owner has spent with the server's API keys in each calendar month. No prune or deletion changes it.

Each process writes the running total of its own account, and an owner's spending is the sum over all accounts. A
write is therefore safe to repeat, and replicas never write the same row.
"""

import time
from typing import NamedTuple

import sqlalchemy as sql

from trimtab.store.database import upsert_rows
from trimtab.store.schema import spending

RESERVATION_SECONDS = 600  # the reservations of a replica that was killed lapse this long after its last write


class AccountState(NamedTuple):
    """The field names are the columns of `spending`."""

    owner: str
    month: str
    account_id: str
    spent_dollars: float
    reserved_dollars: float  # the most that its requests in flight are expected to cost
    updated: float


class Balance(NamedTuple):
    spent_dollars: float = 0
    reserved_dollars: float = 0


def get_current_month() -> str:
    """Return the calendar month in UTC, as in `2027-01`."""
    return time.strftime("%Y-%m", time.gmtime())


def save_account_states(connection: sql.Connection, states: list[AccountState]) -> None:
    """Store the last of `states` for each account."""
    rows = {state.account_id: state._asdict() for state in states}
    upsert_rows(connection, spending, list(rows.values()), replace=True)


def load_balance(connection: sql.Connection, owner: str, month: str, excluded_account_id: str) -> Balance:
    """Return the total of all other accounts of `owner` in `month`."""
    is_recent = spending.c.updated > time.time() - RESERVATION_SECONDS
    query = sql.select(
        sql.func.sum(spending.c.spent_dollars), sql.func.sum(spending.c.reserved_dollars).filter(is_recent)
    ).where(spending.c.owner == owner, spending.c.month == month, spending.c.account_id != excluded_account_id)
    return Balance(*(dollars or 0 for dollars in connection.execute(query).one()))


def load_spending_by_owner(connection: sql.Connection, owner: str | None = None) -> dict[str, float]:
    """Return the dollars that each owner, or only `owner`, has spent in the current month."""
    query = sql.select(spending.c.owner, sql.func.sum(spending.c.spent_dollars))
    if owner:
        query = query.where(spending.c.owner == owner)
    rows = connection.execute(query.where(spending.c.month == get_current_month()).group_by(spending.c.owner))
    return dict(rows.all())


def delete_spending(connection: sql.Connection, owner: str) -> None:
    connection.execute(spending.delete().where(spending.c.owner == owner))
