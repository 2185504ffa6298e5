"""The log of an admin's reading of other owners' text. It holds no text itself, and nothing deletes from it."""

import logging
import time
from collections.abc import Collection
from itertools import groupby
from typing import Any

import sqlalchemy as sql

from trimtab.projects import DEFAULT_OWNER
from trimtab.store.access import list_named_owners
from trimtab.store.database import Database, upsert_rows
from trimtab.store.schema import audit_log
from trimtab.text.display import replace_unprintable, sanitize_label

DEDUPLICATION_SECONDS = 600  # an open page reloads itself after each call

log = logging.getLogger("trimtab")


def record_read(database: Database, reader: str, resource: str, owners: Collection[str] | None) -> None:
    """Record that `reader` gets text of `owners` through `resource`. None means that it may be any owner's.

    Raise `StoreError` if that cannot be stored. The text must not be shown then.
    """
    row = {"time": time.time(), "reader": replace_unprintable(reader), "resource": sanitize_label(resource)}
    recent_query = sql.select(audit_log.c.owner).where(
        audit_log.c.time > time.time() - DEDUPLICATION_SECONDS,
        audit_log.c.reader == row["reader"],
        audit_log.c.resource == row["resource"],
    )
    with database.read() as connection:
        all_owners = set(list_named_owners(connection) if owners is None else owners)
        new_owners = sorted(all_owners - {DEFAULT_OWNER, *connection.scalars(recent_query)})
    if new_owners:
        with database.write() as connection:
            upsert_rows(connection, audit_log, [row | {"owner": owner} for owner in new_owners], replace=False)
        log.info("Audit: %s read text of %s through %s.", row["reader"], ", ".join(new_owners), row["resource"])


def list_reads(connection: sql.Connection, limit: int) -> list[dict[str, Any]]:
    """Return the latest `limit` entries, newest first, each with a list of `owners`."""
    times = sql.select(audit_log.c.time).distinct().order_by(audit_log.c.time.desc()).limit(limit)
    query = audit_log.select().where(audit_log.c.time.in_(times))
    rows = connection.execute(query.order_by(audit_log.c.time.desc(), *audit_log.c["reader", "resource", "owner"]))
    return [
        {"time": timestamp, "reader": reader, "resource": resource, "owners": [row.owner for row in group]}
        for (timestamp, reader, resource), group in groupby(rows, lambda row: (row.time, row.reader, row.resource))
    ]
