"""Access control: keys, the SQL form of an `AccessScope`, and the owners of upstream objects.

Keys and object ids are stored only as hashes, so a key is shown once, when it is created.
"""

import contextlib
import hashlib
import re
import secrets
import time
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sql

from trimtab.errors import StoreError, TrimtabError
from trimtab.handles import KEY_PREFIX
from trimtab.projects import DEFAULT_OWNER, MAX_PROJECT_LENGTH
from trimtab.store.database import Database, find_stored_keys, upsert_rows
from trimtab.store.schema import erased, keys, upstream_objects
from trimtab.types import AccessScope, AllowRule, Grant

SHORT_KEY_ID_LENGTH = 8
DEFAULT_PROJECT = "default"
KEY_LEASE_SECONDS = 300
MAX_KEY_NAME_LENGTH = 100
KEY_USE_RESOLUTION_SECONDS = 300  # a process records the use of a key at most this often
ABANDONED_KEY_SECONDS = 30 * 86_400  # long, because a run on a suspended machine renews its keys when it resumes


class Viewer(NamedTuple):
    """A user of the dashboard or the metrics."""

    owner: str | None  # None for the admin
    name: str  # for the audit log


def filter_by_access(table: sql.Table, access_scope: AccessScope) -> sql.ColumnElement[bool]:
    """Return the condition for the rows in `access_scope`. `table` has the columns scope, upstream and end_user."""
    return sql.and_(
        filter_by_scope(table, access_scope),
        filter_by_rule(table.c.upstream, access_scope.build_upstream_rule()),
        filter_by_rule(table.c.end_user, access_scope.build_end_user_rule()),
    )


def filter_by_scope(table: sql.Table, access_scope: AccessScope) -> sql.ColumnElement[bool]:
    """Return the condition for the rows in the projects of `access_scope`, whatever their upstream and end user."""
    if access_scope.scope is None:
        return sql.true()
    if not access_scope.includes_all_projects:
        return table.c.scope == access_scope.scope
    keyless_scope = access_scope.scope.partition("/")[0] + "/"
    return sql.and_(table.c.scope.startswith(keyless_scope, autoescape=True), table.c.scope != keyless_scope)


def filter_by_rule(column: sql.ColumnElement[str], rule: AllowRule | None) -> sql.ColumnElement[bool]:
    """Return `rule.matches(column)` as SQL. If `rule` is None, every row matches."""
    if rule is None:
        return sql.true()
    conditions = [column.is_(None) if value is None else column == value for value in rule.values]
    if rule.with_prefix:
        conditions.append(column.startswith(rule.with_prefix, autoescape=True))
    if rule.without_prefix:
        conditions.append(~column.startswith(rule.without_prefix, autoescape=True))
    if rule.pattern is not None:
        conditions.append(column.regexp_match(rule.pattern))
    return sql.or_(sql.false(), *conditions)


def compute_key_id(key: str) -> str:
    return hashlib.sha256(key.encode(errors="replace")).hexdigest()


def compute_run_id(key: str) -> str:
    return compute_key_id(key)[:16]


def validate_project(name: str) -> None:
    if not (name.strip() and name.isprintable() and len(name) <= MAX_PROJECT_LENGTH):
        raise TrimtabError(f"A project's name must be printable text of at most {MAX_PROJECT_LENGTH} characters.")


def create_key(
    connection: sql.Connection,
    project: str,
    upstream: str | None = None,
    url: str | None = None,
    owner: str = DEFAULT_OWNER,
    name: str | None = None,
    expires: float | None = None,
) -> str:
    """Create a project key. With a `url` it belongs to one run, and expires unless `renew_keys` extends its lease."""
    validate_project(project)
    expires = time.time() + KEY_LEASE_SECONDS if url else expires
    return _insert_key(connection, owner, name, project=project, upstream=upstream, url=url, expires=expires)


def create_dashboard_key(
    connection: sql.Connection, owner: str | None, name: str | None = None, expires: float | None = None
) -> str:
    """Create a key that cannot make calls. If `owner` is None, it has the permissions of the admin token."""
    role = "viewer" if owner else "admin"
    return _insert_key(connection, owner or DEFAULT_OWNER, name, project="", role=role, expires=expires)


def _insert_key(connection: sql.Connection, owner: str, name: str | None, **columns: object) -> str:
    if name is not None and not (name.strip() and name.isprintable() and len(name) <= MAX_KEY_NAME_LENGTH):
        raise TrimtabError(f"A key's name must be printable text of at most {MAX_KEY_NAME_LENGTH} characters.")
    key = KEY_PREFIX + secrets.token_hex(20)
    connection.execute(erased.delete().where(erased.c.owner == owner))
    row = {"id": compute_key_id(key), "owner": owner, "name": name, "created": time.time(), **columns}
    connection.execute(keys.insert(), row)
    return key


def find_viewer(connection: sql.Connection, key: str) -> Viewer | None:
    """Return the viewer whose dashboard key is `key`, or None if it is not an active dashboard key."""
    row = _find_active_key(connection, key)
    if row is None or not row.role or has_expired(row.expires):
        return None
    key_label = f"key {row.id[:SHORT_KEY_ID_LENGTH]}"
    return Viewer(None if row.role == "admin" else row.owner, f"{row.name} ({key_label})" if row.name else key_label)


def has_expired(expires: float | None) -> bool:
    return expires is not None and expires <= time.time()


def record_key_uses(connection: sql.Connection, key_ids: list[str]) -> None:
    connection.execute(keys.update().where(keys.c.id.in_(key_ids)).values(last_used=time.time()))


def find_grant(database: Database, key: str) -> Grant | None:
    """Return the grant of the project key `key`, or None if it is unknown, revoked, or that of a past run.

    The caller checks `Grant.expires` at each use.
    """
    with database.read() as connection:
        row = _find_active_key(connection, key)
        if row is None or row.role is not None:
            return None
        is_first_start_key = _is_first_start_key(connection, row)
    if not row.url:
        return Grant(row.owner, row.project, row.upstream, is_first_start_key=is_first_start_key, expires=row.expires)
    if has_expired(row.expires) and _can_renew_key(database, row):
        return None
    return Grant(row.owner, row.project, row.upstream, row.url, compute_run_id(key))


def _find_active_key(connection: sql.Connection, key: str) -> sql.Row[Any] | None:
    return connection.execute(keys.select().where(keys.c.id == compute_key_id(key), keys.c.revoked.is_(None))).first()


def _can_renew_key(database: Database, row: sql.Row[Any]) -> bool:
    """Probe with a harmless update. A key must not expire while the store rejects the writes that would renew it."""
    probe = keys.update().where(keys.c.id == row.id, keys.c.expires == row.expires).values(expires=row.expires - 1)
    with contextlib.suppress(StoreError):
        with database.write() as connection:
            connection.execute(probe)
        return True
    return False


def _is_first_start_key(connection: sql.Connection, row: sql.Row[Any]) -> bool:
    """Recognize that key by its attributes and by being the oldest, revoked keys included. No column marks it."""
    if (row.owner, row.project, row.upstream, row.url) != (DEFAULT_OWNER, DEFAULT_PROJECT, None, None):
        return False
    return not connection.scalar(sql.select(sql.exists().where(keys.c.url.is_(None), keys.c.created < row.created)))


def renew_keys(connection: sql.Connection, run_keys: list[str]) -> None:
    is_run_key = keys.c.id.in_([compute_key_id(key) for key in run_keys])
    connection.execute(keys.update().where(is_run_key).values(expires=time.time() + KEY_LEASE_SECONDS))


def delete_keys(connection: sql.Connection, run_keys: list[str]) -> None:
    """Delete the `run_keys` of a finished run, and the keys that killed runs have abandoned."""
    is_run_key = keys.c.id.in_([compute_key_id(key) for key in run_keys])
    is_abandoned = keys.c.url.is_not(None) & (keys.c.expires < time.time() - ABANDONED_KEY_SECONDS)
    connection.execute(keys.delete().where(is_run_key | is_abandoned))


def list_keys(connection: sql.Connection) -> list[sql.RowMapping]:
    """Return all keys except those of runs, oldest first."""
    return list(connection.execute(keys.select().where(keys.c.url.is_(None)).order_by(keys.c.created)).mappings())


def export_keys(connection: sql.Connection) -> list[dict[str, Any]]:
    """Return the public form of each of `list_keys`."""
    columns = ("owner", "project", "role", "name", "upstream", "created", "last_used", "expires", "revoked")
    return [
        {"id": row["id"][:SHORT_KEY_ID_LENGTH]}
        | {column: row[column] for column in columns}
        | {"state": "revoked" if row["revoked"] else "expired" if has_expired(row["expires"]) else "active"}
        for row in list_keys(connection)
    ]


def list_named_owners(connection: sql.Connection) -> list[str]:
    """Return the owners other than the default one. A key is deleted only with all data of its owner."""
    return list(connection.scalars(sql.select(keys.c.owner).distinct().where(keys.c.owner != DEFAULT_OWNER)))


def revoke_key(connection: sql.Connection, name: str) -> None:
    """Revoke a key. `name` is its short id, the key itself, or a URL that contains the key."""
    key_match = re.search(rf"{KEY_PREFIX}\w+", name)
    id_prefix = compute_key_id(key_match[0]) if key_match else name
    update = (
        keys.update()
        .where(keys.c.id.startswith(id_prefix, autoescape=True))
        .values(revoked=sql.func.coalesce(keys.c.revoked, time.time()))
    )
    if len(id_prefix) < SHORT_KEY_ID_LENGTH or not connection.execute(update).rowcount:
        raise TrimtabError("There is no such key. `trimtab keys list` shows their ids.")


def hash_object_id(owner: str, upstream_api: str, object_id: str) -> bytes:
    return hashlib.sha256(f"{owner}\0{upstream_api}\0{object_id}".encode(errors="surrogatepass")).digest()[:16]


def add_upstream_objects(connection: sql.Connection, owner: str, hashes: Iterable[bytes]) -> None:
    """Record that `owner` has received the objects with these `hashes` under the server's API key."""
    rows = [{"id": object_hash, "owner": owner, "created": time.time()} for object_hash in hashes]
    upsert_rows(connection, upstream_objects, rows, replace=False)


def find_upstream_objects(connection: sql.Connection, hashes: Sequence[bytes]) -> set[bytes]:
    """Return those of `hashes` that are stored."""
    return find_stored_keys(connection, upstream_objects, hashes)


def delete_upstream_objects(connection: sql.Connection, owner: str) -> None:
    connection.execute(upstream_objects.delete().where(upstream_objects.c.owner == owner))
