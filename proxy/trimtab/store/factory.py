"""Opening the store that the settings name."""

import contextlib
import hashlib
import os
import sqlite3
import tempfile
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

import sqlalchemy as sql

from trimtab.errors import StoreError, TrimtabError, describe_missing_extra
from trimtab.settings import Settings
from trimtab.store.database import Database, check_revision, create_missing_store_error, read_revision
from trimtab.store.schema import memories, metadata
from trimtab.store.sqlite import SQLite, connect_read_only

POSTGRES_SCHEMES = ("postgresql", "postgres", "postgresql+psycopg")


def open_store(settings: Settings, create: bool = True) -> Database:
    """Open the store and migrate it to the current schema. Unless `create` is set, it must exist."""
    url = parse_postgres_url(settings)
    path = get_local_path(settings)
    if not (create or url or path.exists()):
        raise create_missing_store_error(path)
    try:
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise StoreError(f"Cannot create the directory {path.parent}: {error.strerror}") from error
    database = _open_postgres(url, path) if url else SQLite(path)
    try:
        database.migrate(create=create or not url)
        _upgrade_old_memories(database)
    except TrimtabError:
        database.close()
        raise
    return database


def _upgrade_old_memories(database: Database) -> None:
    has_old_rows = sql.select(sql.exists().where(memories.c.revision.is_(None)))
    if database.query(lambda connection: connection.scalar(has_old_rows)):
        from trimtab.store.memory_upgrade import upgrade_memories  # slow to import, and seldom needed

        upgrade_memories(database)


def _open_postgres(url: sql.URL, path: Path) -> Database:
    if not find_spec("psycopg"):
        raise TrimtabError(describe_missing_extra("PostgreSQL", "postgres"))
    from trimtab.store.postgres import Postgres

    return Postgres(url, _format_url(url), path)


@contextlib.contextmanager
def open_source_store(settings: Settings, temporary_root: Path) -> Iterator[Database]:
    """Open a store to copy from. A SQLite file is left unmodified: a copy under `temporary_root` is migrated."""
    if parse_postgres_url(settings):
        with contextlib.closing(open_store(settings, create=False)) as database:
            yield database
        return
    path = get_local_path(settings)
    with tempfile.TemporaryDirectory(dir=temporary_root) as temporary_directory:
        copy_path = f"{temporary_directory}/copy.db"
        try:
            with connect_read_only(path) as source:
                # This fails for another program's database, even for one that uses Alembic.
                source.execute("SELECT version_num, (SELECT count(*) FROM links WHERE 0) FROM alembic_version")
                source.execute("VACUUM INTO ?", (copy_path,))
        except sqlite3.Error as error:
            raise TrimtabError(f"Cannot read {path} as a store of Trimtab's: {error}.") from error
        with contextlib.closing(open_store(Settings(database=f"sqlite:///{copy_path}"))) as database:
            yield database


def check_store(settings: Settings) -> None:
    """Raise if `open_store` would fail, without creating or migrating a store."""
    url = parse_postgres_url(settings)
    path = get_local_path(settings)
    _check_path(path)
    if url:
        with contextlib.closing(_open_postgres(url, path)) as database, database.read() as connection:
            is_empty = _check_schema(connection, database.name)
            if is_empty and not connection.scalar(sql.text("SELECT has_schema_privilege(current_schema(), 'CREATE')")):
                raise StoreError(f"The role may not create tables in {database.name}.")
    elif path.exists():
        engine = sql.create_engine(sql.URL.create("sqlite", database=str(path)), poolclass=sql.NullPool)
        try:
            with engine.connect() as connection:
                _check_schema(connection, str(path))
        except sql.exc.DBAPIError as error:
            raise StoreError(f"Cannot open {path}: {error.orig}.") from error
        if not os.access(path, os.W_OK):
            raise StoreError(f"{path} is not writable.")


def _check_path(path: Path) -> None:
    """Raise unless the missing part of `path` can be created, by creating it in a temporary directory."""
    existing_parent = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    try:
        with tempfile.TemporaryDirectory(dir=existing_parent) as temporary_directory:
            probe_path = temporary_directory / path.absolute().relative_to(existing_parent)
            probe_path.parent.mkdir(parents=True, exist_ok=True)
            probe_path.touch()
    except OSError as error:
        raise StoreError(f"Cannot create {path} under {existing_parent}: {error.strerror}.") from error


def _check_schema(connection: sql.Connection, name: str) -> bool:
    """Return whether the database has no store yet. Raise if it has tables that `Database.migrate` would reject."""
    table_names = set(sql.inspect(connection).get_table_names())
    if "alembic_version" not in table_names:
        if conflicts := table_names.intersection(metadata.tables):
            raise StoreError(f"{name} has another program's table `{min(conflicts)}`.")
        return True
    if "links" not in table_names:
        raise StoreError(f"{name} has another program's table `alembic_version`.")
    check_revision(read_revision(connection), name)
    return False


def get_store_name(settings: Settings) -> str:
    """Return the store's path, or its URL without credentials."""
    url = parse_postgres_url(settings)
    return _format_url(url) if url else str(get_local_path(settings))


def get_local_path(settings: Settings) -> Path:
    """Return the SQLite file. For PostgreSQL no such file exists, and the path only locates the files beside it."""
    if url := parse_postgres_url(settings):
        url_hash = hashlib.sha256(_format_url(url).encode()).hexdigest()[:8]
        return settings.data_directory / f"postgres-{url_hash}.db"
    path = settings.database_url.removeprefix("sqlite:///")
    if path in (settings.database_url, "", ":memory:"):
        raise TrimtabError("The database must be sqlite:///path/to/trimtab.db, or postgresql://USER@HOST/NAME.")
    return Path(path)


def parse_postgres_url(settings: Settings) -> sql.URL | None:
    """Return the database URL, or None if it is not a PostgreSQL URL."""
    if settings.database_url.partition("://")[0] not in POSTGRES_SCHEMES:
        return None
    invalid_url_error = TrimtabError("The database URL is invalid. In a password, write @ as %40 and / as %2F.")
    try:
        url = sql.make_url(settings.database_url.strip())
    except ValueError, sql.exc.ArgumentError:
        raise invalid_url_error from None  # the original message may quote the password
    if "@" in f"{url.host}{url.database}":
        raise invalid_url_error
    return url


def _format_url(url: sql.URL) -> str:
    return str(sql.URL.create("postgresql", host=url.host, port=url.port, database=url.database))
