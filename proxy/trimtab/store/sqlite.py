"""The SQLite store: one private file in WAL mode, which the processes of one machine share.

The change version is the `user_version` field of the file's header. A command increments it in its own transaction, so
the next call of any process sees both. (`data_version` would also change with every recorded call.)
"""

import contextlib
import os
import sqlite3
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import sqlalchemy as sql

from trimtab.errors import StoreError
from trimtab.store import schema
from trimtab.store.database import MAX_BATCH_SIZE, Database, StoreSize

LOCK_TIMEOUT_SECONDS = 1.0
WAL_CHECKPOINT_ATTEMPTS = 150
WAL_CHECKPOINT_TIMEOUT_MS = 50  # an attempt blocks writers while it waits for readers
WAL_CHECKPOINT_RETRY_SECONDS = 0.1
MAX_IDLE_WAL_BYTES = 16 << 20
MAX_REWRITTEN_BYTES = 4 << 20  # in one transaction
RELEASED_PAGE_COUNT = 500  # in one transaction
FORK_TIMEOUT_SECONDS = 2
USER_VERSION_MODULUS = 2**31  # the header field is a signed 32-bit integer

_TABLES_WITHOUT_TEXT = (schema.links, schema.points)


class SQLite(Database):
    is_shared = False
    BEGIN_WRITE = "BEGIN IMMEDIATE"  # SQLite cannot wait for the write lock in the middle of a transaction
    BEGIN_SNAPSHOT = "BEGIN"
    BEGIN_MIGRATION = BEGIN_WRITE

    def __init__(self, path: Path) -> None:
        super().__init__(str(path), path)
        lock = threading.RLock()
        self._version_reader = _VersionReader(path, lock)
        self._fork_guard = _ForkGuard(self._engines, self._version_reader, lock)
        try:
            if not path.exists():
                path.touch(0o600)  # SQLite gives its -wal and -shm files the same mode
            self._inode = path.stat().st_ino
        except OSError as error:
            raise StoreError(f"Cannot open the store at {path}: {error.strerror}") from error
        if self._run_pragma("journal_mode") != ["wal"]:
            with self.read() as connection:
                connection.exec_driver_sql("PRAGMA auto_vacuum=INCREMENTAL")  # only a new file accepts this
                connection.exec_driver_sql("PRAGMA journal_mode=WAL").close()

    @property
    def is_unavailable(self) -> bool:
        return not self.path.exists()

    @contextlib.contextmanager
    def write_and_notify(self) -> Iterator[sql.Connection]:
        with self.write() as connection:
            yield connection
            user_version = connection.exec_driver_sql("PRAGMA user_version").scalar_one()
            connection.exec_driver_sql(f"PRAGMA user_version = {(user_version + 1) % USER_VERSION_MODULUS}")

    def notify_change(self) -> None:
        try:
            with self.write_and_notify():
                pass
        except StoreError:
            self._version_reader.reset()  # so that at least this process reloads

    def get_change_version(self) -> int:
        return self._version_reader.get_version()

    def claim_job(self, _job: str) -> contextlib.AbstractContextManager[bool]:
        return contextlib.nullcontext(True)

    def get_size(self) -> StoreSize:
        paths = [self.path, self.path.with_name(f"{self.path.name}-wal")]
        free_bytes = self._run_pragma("freelist_count")[0] * self._run_pragma("page_size")[0]
        return StoreSize(sum(path.stat().st_size for path in paths if path.exists()), free_bytes)

    def check_integrity(self) -> list[str]:
        return [finding for finding in self._run_pragma("integrity_check(10)") if finding != "ok"]

    def purge_deleted_pages(self, shrink: bool) -> None:
        """VACUUM is not used, because it blocks all writers and needs space for two more copies of the store."""
        if shrink:
            for table in schema.metadata.tables.values():
                if table not in _TABLES_WITHOUT_TEXT:
                    self._rewrite_table(table.name)
            self._release_free_pages()
        self._truncate_wal()

    def _rewrite_table(self, name: str) -> None:
        """Delete each row and insert it again, which packs the rows into fewer pages.

        `secure_delete` zeroes a deleted row, but not the copy that remained in a page's unused space if the row had
        been moved between pages, as about one in a thousand is. Here those pages are freed, and so zeroed.
        """
        with self._connect(self._engine) as connection:
            row_id_range = connection.exec_driver_sql(f"SELECT min(rowid), (SELECT max(rowid) FROM {name}) FROM {name}")
            next_id, last_id = row_id_range.one()
        while last_id is not None and next_id <= last_id:
            with self.write_maintenance() as connection:
                next_id = _rewrite_rows(connection, name, next_id, last_id)

    def _release_free_pages(self) -> None:
        """Shrink the file. One that version 0.1.0 created cannot shrink, and reuses its free pages instead."""
        if self._run_pragma("auto_vacuum") == [0]:
            return
        (free_page_count,) = self._run_pragma("freelist_count")
        for _ in range(0, free_page_count, RELEASED_PAGE_COUNT):
            with self.write_maintenance() as connection:
                for _ in range(RELEASED_PAGE_COUNT):  # the driver runs only the first step of this pragma
                    connection.exec_driver_sql("PRAGMA incremental_vacuum(1)").close()

    def _truncate_wal(self) -> None:
        """Truncate the write-ahead log, which holds copies of old pages."""
        with self._connect(self._engine) as connection:
            connection.detach()  # so that its short timeout does not return to the pool
            connection.exec_driver_sql(f"PRAGMA busy_timeout={WAL_CHECKPOINT_TIMEOUT_MS}").close()
            for _ in range(WAL_CHECKPOINT_ATTEMPTS):
                connection.exec_driver_sql("PRAGMA wal_checkpoint(PASSIVE)").close()  # copies without blocking writers
                is_busy = connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").scalar()
                if not is_busy:
                    return
                time.sleep(WAL_CHECKPOINT_RETRY_SECONDS)
        raise StoreError(
            f"The data is deleted, but a long-running read of {self.name} keeps a copy in its write-ahead log. "
            "The next deletion removes it, and so does stopping Trimtab"
        )

    def reset_sequence(self, connection: sql.Connection, table: sql.Table) -> None:
        """Do nothing, since SQLite continues after the highest id."""

    def clone(self, path: Path) -> None:
        """Write a snapshot to `path`. This is several times as fast as copying the rows."""
        path.touch(0o600)
        with self.read() as connection:
            connection.exec_driver_sql("VACUUM INTO ?", (str(path),))

    def _release_resources(self) -> None:
        super()._release_resources()
        self._version_reader.close()

    def _create_engine(self) -> sql.Engine:
        engine = sql.create_engine(
            sql.URL.create("sqlite", database=str(self.path)),
            connect_args={"timeout": LOCK_TIMEOUT_SECONDS, "isolation_level": None},
            hide_parameters=True,
            max_overflow=-1,
        )
        sql.event.listen(engine, "connect", _configure_connection)
        return engine

    @contextlib.contextmanager
    def _connect(self, engine: sql.Engine) -> Iterator[sql.Connection]:
        self._check_file()
        with self._fork_guard.track_connection(), super()._connect(engine) as connection:
            yield connection

    def _is_lock_timeout(self, error: sql.exc.DBAPIError) -> bool:
        return getattr(error.orig, "sqlite_errorname", "").startswith("SQLITE_BUSY")

    def _check_file(self) -> None:
        """Close the connections to a deleted or replaced file, since all that they wrote would be lost."""
        try:
            inode = self.path.stat().st_ino
        except OSError as error:
            self._reset_connections()
            raise StoreError(f"Cannot open the store at {self.name}: {error.strerror}") from error
        if inode != self._inode:
            self._inode = inode
            self._reset_connections()

    def _reset_connections(self) -> None:
        self._version_reader.reset()
        for engine in self._engines:
            engine.dispose()

    def _run_pragma(self, pragma: str) -> list[Any]:
        with self.read() as connection:
            return list(connection.exec_driver_sql(f"PRAGMA {pragma}").scalars())


class _VersionReader:
    """Counts the changes of `user_version`, on a dedicated connection.

    Reading the header takes a few microseconds and never waits for a lock, so an event loop can do it for every call.
    """

    def __init__(self, path: Path, lock: threading.RLock) -> None:
        self._uri = f"{path.absolute().as_uri()}?mode=rw"  # this mode does not recreate a deleted file
        self._connection: sqlite3.Connection | None = None
        self._user_version: int | None = None
        self._change_count = 0
        self._lock = lock

    def __del__(self) -> None:
        self.close()

    def get_version(self) -> int:
        with self._lock:
            user_version = self._read_user_version()
            if user_version is None or user_version != self._user_version:
                self._user_version = user_version
                self._change_count += 1
            return self._change_count

    def reset(self) -> None:
        """Make the next `get_version` reopen the file and report a change."""
        self.close()
        self._user_version = None

    def close(self) -> None:
        with self._lock:
            if self._connection:
                self._connection.close()
                self._connection = None

    def _read_user_version(self) -> int | None:
        """Return None if the file is missing or locked."""
        try:
            if self._connection is None:
                self._connection = sqlite3.connect(self._uri, uri=True, timeout=0, check_same_thread=False)
            user_version: int = self._connection.execute("PRAGMA user_version").fetchall()[0][0]
        except sqlite3.Error:
            return None
        return user_version


class _ForkGuard:
    """Closes all connections before a fork, after waiting up to `FORK_TIMEOUT_SECONDS` for those in use.

    SQLite tracks file locks per process, and a child inherits that record but not the locks. If it inherited any open
    connection, even its new ones would skip locking, and the parent could delete the write-ahead log that they use.
    """

    def __init__(self, engines: Iterable[sql.Engine], version_reader: _VersionReader, lock: threading.RLock) -> None:
        self._engines = engines
        self._version_reader = version_reader
        self._condition = threading.Condition(lock)
        self._active_count = 0
        if hasattr(os, "register_at_fork"):
            resume = _create_weak_callback(self._resume_after_fork)
            os.register_at_fork(
                before=_create_weak_callback(self._prepare_fork), after_in_parent=resume, after_in_child=resume
            )

    @contextlib.contextmanager
    def track_connection(self) -> Iterator[None]:
        with self._condition:
            self._active_count += 1
        try:
            yield
        finally:
            with self._condition:
                self._active_count -= 1
                self._condition.notify_all()

    def _prepare_fork(self) -> None:
        self._condition.acquire()  # held across the fork, so that no thread opens a connection
        self._condition.wait_for(lambda: self._active_count == 0, FORK_TIMEOUT_SECONDS)
        self._version_reader.close()
        for engine in self._engines:
            engine.pool.dispose()

    def _resume_after_fork(self) -> None:
        with contextlib.suppress(RuntimeError):  # another thread opened the store after the fork had begun
            self._condition.release()


def _create_weak_callback(method: Callable[[], None]) -> Callable[[], None]:
    """Return a function that calls `method` while its object is alive. A fork handler cannot be unregistered."""
    reference = weakref.WeakMethod(method)

    def call_method() -> None:
        if live_method := reference():
            live_method()

    return call_method


def _configure_connection(driver_connection: sqlite3.Connection, _record: object) -> None:
    driver_connection.execute("PRAGMA secure_delete=ON").close()
    driver_connection.execute(f"PRAGMA journal_size_limit={MAX_IDLE_WAL_BYTES}").close()


def _rewrite_rows(connection: sql.Connection, table_name: str, first_id: int, last_id: int) -> int:
    """Rewrite one batch of the rows from `first_id` to `last_id`, and return the row id at which the next begins."""
    query = f"SELECT rowid, * FROM {table_name} WHERE rowid BETWEEN ? AND ? ORDER BY rowid LIMIT {MAX_BATCH_SIZE}"
    rows, byte_count = [], 0
    with connection.exec_driver_sql(query, (first_id, last_id)) as result:
        _, *column_names = result.keys()
        for row in result:
            rows.append(tuple(row))
            byte_count += sum(len(value) for value in row if isinstance(value, bytes))
            if byte_count > MAX_REWRITTEN_BYTES:
                break
    if not rows:
        return last_id + 1
    next_id: int = rows[-1][0] + 1
    columns = ", ".join(["rowid", *map(connection.dialect.identifier_preparer.quote, column_names)])
    placeholders = ", ".join("?" * len(rows[0]))
    connection.exec_driver_sql(f"DELETE FROM {table_name} WHERE rowid >= ? AND rowid < ?", (first_id, next_id))
    connection.exec_driver_sql(f"INSERT INTO {table_name} ({columns}) VALUES ({placeholders})", rows)
    return next_id


def connect_read_only(path: Path) -> contextlib.closing[sqlite3.Connection]:
    """Open any SQLite file without creating, migrating or modifying it."""
    return contextlib.closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True))
