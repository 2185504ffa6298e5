"""The interface to a store of either kind: transactions, migrations, per-owner views and shared statements.

`Database.write` excludes all other writers, on PostgreSQL as on SQLite, so it may rely on what it has read.
`Database.write_concurrently` is for the frequent writes of calls. It excludes only `write`, and so every deletion. Code
that runs in it states what else it needs, with `lock_keys`, `append_rows` or `require_exclusive_transaction`. With
either, generated ids become visible in increasing order. Every operational failure is raised as `StoreError`.

Owners are isolated by temporary views: on the connections of `Database.restrict_to_owner`, a filtered view shadows each
table. The database applies it to joins, subqueries and textual SQL alike, so a query that omits a filter cannot leak.
No simpler mechanism does that on both databases: SQLite has no row-level security, PostgreSQL's is bypassed by
superusers, and SQLAlchemy's automatic criteria apply only to ORM queries.
"""

import asyncio
import contextlib
import copy
import os
import threading
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Protocol, Self

import sqlalchemy as sql

from trimtab.errors import StoreError, StoreLockedError, TrimtabError
from trimtab.projects import DEFAULT_OWNER, OWNER_NAME_RULE, is_owner_name
from trimtab.sequences import split_into_chunks
from trimtab.store import schema
from trimtab.types import AccessScope

type Rows = Sequence[Mapping[str, Any]]

MAX_BATCH_SIZE = 500  # values in one IN clause
SCAN_PAGE_SIZE = 1000  # rows
READ_TIMEOUT_SECONDS = 5
READ_THREAD_COUNT = 8
MAINTENANCE_LOCK_SECONDS = 60  # how long maintenance waits for the write lock
MAX_MAINTENANCE_PAUSE_SECONDS = 0.12  # a waiting SQLite writer tries again at least every 0.1 s
TRANSACTION_OPTION = "concurrent_transaction"  # the execution option that holds a ConcurrentTransaction

_SELECT_REVISION = sql.text("SELECT version_num FROM alembic_version")
# These have no owner column, and are reached only through a table that has one.
_UNFILTERED_TABLES = (schema.links, schema.points, schema.vectors)


class WriteConflictError(StoreError):
    """A concurrent transaction was rolled back. It can be repeated with `Database.write`."""


class ConcurrentTransaction(Protocol):
    """The operations behind the functions `lock_keys` and `append_rows`."""

    def lock_keys(self, keys: Sequence[bytes]) -> None: ...

    def append_rows(self, table: sql.Table, rows: Rows) -> None: ...


class StoreSize(NamedTuple):
    total_bytes: int
    free_bytes: int


class Database(ABC):
    """An open store. It is thread-safe, but a forked child must `abandon` it and open its own.

    `name` is for messages, and contains no password. The admin token, the log and the backups are beside `path`.
    """

    is_shared: ClassVar[bool]  # other replicas may serve the same conversations
    BEGIN_WRITE: ClassVar[str]
    BEGIN_SNAPSHOT: ClassVar[str]
    BEGIN_MIGRATION: ClassVar[str]

    def __init__(self, name: str, path: Path) -> None:
        self.name = name
        self.path = path
        self.owner: str | None = None  # if set, reads return only this owner's rows
        self.maintenance_cancelled = threading.Event()  # set at shutdown, which would otherwise wait for a long prune
        self._process_id = os.getpid()
        # Reads have their own threads, so that none is queued behind the parsing of a large request.
        self._read_executor = ThreadPoolExecutor(READ_THREAD_COUNT, "trimtab-read")
        self._engines = weakref.WeakSet[sql.Engine]()  # including those of the owners' views
        self._engine = self._read_engine = self._add_engine()

    def restrict_to_owner(self, owner: str | None) -> Self:
        """Return a view of the store whose reads return only the rows of `owner`. Closing it leaves this one open."""
        if owner is None:
            return self
        view = copy.copy(self)
        view.owner = owner
        view._read_engine = view._add_engine()
        _install_owner_views(view._read_engine, owner)
        return view

    @property
    def access_scope(self) -> AccessScope:
        """The scope that a write transaction must filter by, since the views of an owner apply only to reads."""
        return AccessScope(f"{self.owner}/", includes_all_projects=True) if self.owner else AccessScope()

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a forked child of the one that opened the store."""
        return os.getpid() != self._process_id

    @property
    def is_unavailable(self) -> bool:
        """Whether the store is known to be unreachable. This does not query it."""
        return False

    def read(self) -> contextlib.AbstractContextManager[sql.Connection]:
        """Return a connection in autocommit mode, for reads."""
        return self._connect(self._read_engine)

    @contextlib.contextmanager
    def snapshot(self) -> Iterator[sql.Connection]:
        """Yield a connection whose reads all see the same state."""
        with self.read() as connection:
            connection.exec_driver_sql(self.BEGIN_SNAPSHOT)
            yield connection

    @contextlib.contextmanager
    def write(self) -> Iterator[sql.Connection]:
        """Yield a transaction that excludes all other writers. It commits unless the block raises."""
        with self._connect(self._engine) as connection:
            connection.exec_driver_sql(self.BEGIN_WRITE)
            yield connection
            connection.commit()

    def write_concurrently(self) -> contextlib.AbstractContextManager[sql.Connection]:
        """Return a transaction that may overlap others of its kind. It may raise `WriteConflictError`."""
        return self.write()

    @contextlib.contextmanager
    def write_and_notify(self) -> Iterator[sql.Connection]:
        """Like `write`, and advance the change version of every process that uses the store."""
        with self.write() as connection:
            yield connection
        self.notify_change()

    @contextlib.contextmanager
    def write_maintenance(self) -> Iterator[sql.Connection]:
        """Yield one short transaction of a long task, and then pause for as long, so that waiting writers get the lock.

        Raise if a newer version has migrated the store, since this one would miss the data in its new tables.
        """
        if self.maintenance_cancelled.is_set():
            raise StoreError(f"The maintenance of {self.name} was cancelled, because Trimtab is stopping")
        with self._write_when_unlocked(self.BEGIN_WRITE) as connection:
            start_time = time.monotonic()
            check_revision(connection.scalar(_SELECT_REVISION), self.name)
            yield connection
        time.sleep(min(time.monotonic() - start_time, MAX_MAINTENANCE_PAUSE_SECONDS))

    @contextlib.contextmanager
    def _write_when_unlocked(self, begin_statement: str) -> Iterator[sql.Connection]:
        deadline = time.monotonic() + MAINTENANCE_LOCK_SECONDS
        with self._connect(self._engine) as connection:
            while True:
                try:
                    connection.exec_driver_sql(begin_statement)
                    break
                except sql.exc.DBAPIError as error:
                    if not self._is_lock_timeout(error) or time.monotonic() > deadline:
                        raise
            yield connection
            connection.commit()

    def query[T](self, read_function: Callable[[sql.Connection], T]) -> T:
        with self.read() as connection:
            return read_function(connection)

    def scan_rows(self, query: sql.Select[*tuple[Any, ...]]) -> Iterator[Sequence[Any]]:
        """Yield the rows of `query` in pages, for a result that is too large to hold. Read them by position."""
        with self.read() as connection:
            yield from connection.execute(query).partitions(SCAN_PAGE_SIZE)

    async def fetch[T](self, read_function: Callable[[sql.Connection], T]) -> T:
        """Run `query` off the event loop."""
        return await self.run_with_timeout(lambda: self.query(read_function))

    async def run_with_timeout[T](self, operation: Callable[[], T]) -> T:
        """Run `operation` off the event loop. Raise `StoreError` after `READ_TIMEOUT_SECONDS`."""
        self._check_process()
        try:
            async with asyncio.timeout(READ_TIMEOUT_SECONDS):
                return await asyncio.wrap_future(submit_or_run(self._read_executor, operation))
        except TimeoutError as error:
            raise StoreError(f"The store at {self.name} did not respond within {READ_TIMEOUT_SECONDS} s") from error

    def migrate(self, create: bool) -> None:
        """Upgrade the store to the current revision. If it has no tables, create them, or raise unless `create`."""
        revision = self.query(read_revision)
        if revision == schema.REVISION:
            return
        check_revision(revision, self.name)
        if not (revision or create):
            raise create_missing_store_error(self.name)
        with self._write_when_unlocked(self.BEGIN_MIGRATION) as connection:
            if revision := read_revision(connection):  # another process may have created it since the first check
                check_revision(revision, self.name)
                _upgrade_schema(connection)
                return
            for statement in _compile_schema(connection.dialect.name):
                connection.exec_driver_sql(statement)

    def close(self) -> None:
        """Close the idle connections and stop the threads. A job that is still running can finish."""
        if self.is_inherited:
            self.abandon()
            return
        if self.owner is None:
            self._release_resources()
        self._read_engine.pool.dispose()  # unlike `Engine.dispose`, this keeps the pool that running jobs return to

    def abandon(self) -> None:
        """In a forked child, drop the inherited connections without using or closing them, as they are the parent's."""
        for engine in self._engines:
            engine.dispose(close=False)

    @abstractmethod
    def notify_change(self) -> None:
        """Advance the change version of every process that uses the store. This does not raise `StoreError`."""

    @abstractmethod
    def get_change_version(self) -> int:
        """Return a positive number that changes with each notification. It is cheap, and safe on an event loop.

        Caches of memories, commands, modes and overrides are valid while it is unchanged.
        """

    @abstractmethod
    def claim_job(self, job: str) -> contextlib.AbstractContextManager[bool]:
        """Yield False if another replica is running `job`. A claim ends with its block or its process."""

    @abstractmethod
    def get_size(self) -> StoreSize:
        """Return the disk space that the store uses."""

    @abstractmethod
    def check_integrity(self) -> list[str]:
        """Return the findings of the database's own integrity check."""

    @abstractmethod
    def purge_deleted_pages(self, shrink: bool) -> None:
        """Remove stale copies of deleted rows, as far as the database can.

        With `shrink`, take time in proportion to the store to remove the last of them, and to release their space.
        """

    @abstractmethod
    def reset_sequence(self, connection: sql.Connection, table: sql.Table) -> None:
        """Make the generated ids of `table` continue after the rows that were inserted with explicit ids."""

    @abstractmethod
    def _create_engine(self) -> sql.Engine:
        """Return an engine that begins no transaction implicitly."""

    def _add_engine(self) -> sql.Engine:
        engine = self._create_engine()
        self._engines.add(engine)
        # For a view that a cache evicts, and for connections that are in use during `close`.
        weakref.finalize(self, _dispose_engine, engine, self._process_id)
        return engine

    def _release_resources(self) -> None:
        """Release what the store shares with its views."""
        self._read_executor.shutdown(wait=False)

    def _check_process(self) -> None:
        if self.is_inherited:
            raise StoreError(f"The store at {self.name} was opened by process {self._process_id}, before a fork")

    def _is_lock_timeout(self, _error: sql.exc.DBAPIError) -> bool:
        return False

    def _is_internal_error(self, error: sql.exc.DBAPIError) -> bool:
        """Return whether `error` is a bug, which a retry would not fix."""
        return isinstance(error, sql.exc.IntegrityError | sql.exc.ProgrammingError | sql.exc.DataError)

    @contextlib.contextmanager
    def _connect(self, engine: sql.Engine) -> Iterator[sql.Connection]:
        self._check_process()
        pool = engine.pool
        try:
            with engine.connect() as connection:
                try:
                    yield connection
                finally:
                    if engine.pool is not pool:  # `Engine.dispose` replaced it, and closed only idle connections
                        connection.invalidate()
        except sql.exc.DatabaseError as error:
            if self._is_internal_error(error):
                raise
            error_class = StoreLockedError if self._is_lock_timeout(error) else StoreError
            raise error_class(f"The store at {self.name} failed: {str(error.orig).splitlines()[0]}") from error


def _dispose_engine(engine: sql.Engine, process_id: int) -> None:
    engine.dispose(close=os.getpid() == process_id)


def submit_or_run[T](executor: Executor, function: Callable[[], T]) -> Future[T]:
    """Submit `function` to `executor`, or run it on this thread if the executor has shut down.

    Every executor rejects work once the main thread has ended, while other threads may still be making calls.
    """
    with contextlib.suppress(RuntimeError):
        return executor.submit(function)
    future: Future[T] = Future()
    try:
        future.set_result(function())
    except Exception as error:  # noqa: BLE001
        future.set_exception(error)
    return future


def create_missing_store_error(name: object) -> TrimtabError:
    return TrimtabError(
        f"There is no store at {name}. Use `trimtab run` or `serve` first, or pass their --data-dir or --database."
    )


def read_revision(connection: sql.Connection) -> str | None:
    if not connection.dialect.has_table(connection, "alembic_version"):
        return None
    revision: str | None = connection.scalar(_SELECT_REVISION)
    return revision


def check_revision(revision: str | None, store_name: str) -> None:
    if revision and revision > schema.REVISION:
        raise StoreError(f"The store at {store_name} was written by a newer Trimtab. Upgrade this one.")


@cache
def _compile_schema(dialect_name: str) -> list[str]:
    """Return the statements that create an empty store. Compiling them takes longer than running them."""
    dialect = getattr(sql.dialects, dialect_name).dialect()
    statements = []
    for table in schema.metadata.tables.values():
        statements.append(str(sql.schema.CreateTable(table).compile(dialect=dialect)))
        statements += [str(sql.schema.CreateIndex(index).compile(dialect=dialect)) for index in table.indexes]
    return [
        *statements,
        "CREATE TABLE alembic_version (version_num VARCHAR(32) PRIMARY KEY)",
        f"INSERT INTO alembic_version VALUES ('{schema.REVISION}')",
    ]


def _upgrade_schema(connection: sql.Connection) -> None:
    from alembic import command, config  # slow to import, and seldom needed

    alembic_config = config.Config(attributes={"connection": connection})
    alembic_config.set_main_option("script_location", "trimtab.store:migrations")
    command.upgrade(alembic_config, "head")


def validate_owner(name: str) -> str:
    """Return `name` in lower case, since SQLite's LIKE is case-insensitive. Raise if it is not a valid owner."""
    name = name.strip().lower()
    if not is_owner_name(name):
        raise TrimtabError(f"An owner's name is {OWNER_NAME_RULE}")
    return name


def filter_by_owner(table: sql.Table, owner: str) -> sql.ColumnElement[bool]:
    """Return the condition for the rows of `owner`. A table with no scope or owner belongs to the default owner."""
    if "scope" in table.c:
        return sql.func.substr(table.c.scope, 1, len(owner) + 1) == f"{owner}/"
    if "owner" in table.c:
        return table.c.owner == owner
    return sql.literal(owner) == DEFAULT_OWNER


def _install_owner_views(engine: sql.Engine, owner: str) -> None:
    @sql.event.listens_for(engine, "connect")
    def create_views(driver_connection: Any, _record: object) -> None:
        for table in schema.metadata.tables.values():
            if table in _UNFILTERED_TABLES:
                continue
            condition = filter_by_owner(table, validate_owner(owner))
            condition_sql = condition.compile(engine, compile_kwargs={"literal_binds": True})
            source = f"main.{table.name}" if engine.dialect.name == "sqlite" else table.name
            driver_connection.execute(f"CREATE TEMP VIEW {table.name} AS SELECT * FROM {source} WHERE {condition_sql}")
        driver_connection.commit()


def lock_keys(connection: sql.Connection, keys: Sequence[bytes]) -> None:
    """In a concurrent transaction, exclude all others that lock any of the hashes `keys`, until this one ends."""
    if transaction := _get_concurrent_transaction(connection):
        transaction.lock_keys(keys)


def append_rows(connection: sql.Connection, table: sql.Table, rows: Rows) -> None:
    """Insert `rows` into a table whose readers follow its generated ids. A conflicting row is kept.

    A concurrent transaction inserts them as it commits, so it cannot read them.
    """
    if transaction := _get_concurrent_transaction(connection):
        transaction.append_rows(table, rows)
    else:
        upsert_rows(connection, table, rows, replace=False)


def require_exclusive_transaction(connection: sql.Connection) -> None:
    """Raise `WriteConflictError` in a concurrent transaction, so that the writer repeats it exclusively."""
    if _get_concurrent_transaction(connection):
        raise WriteConflictError("This write needs an exclusive transaction")


def _get_concurrent_transaction(connection: sql.Connection) -> ConcurrentTransaction | None:
    transaction: ConcurrentTransaction | None = connection.get_execution_options().get(TRANSACTION_OPTION)
    return transaction


def count_rows(connection: sql.Connection, source: sql.FromClause, *conditions: sql.ColumnElement[bool]) -> int:
    return connection.scalar(sql.select(sql.func.count()).select_from(source).where(*conditions)) or 0


def find_stored_keys(connection: sql.Connection, table: sql.Table, keys: Sequence[bytes]) -> set[bytes]:
    """Return those of `keys` that are primary keys of `table`."""
    query = _build_key_query(table)
    batches = split_into_chunks(keys, MAX_BATCH_SIZE)
    return {key for batch in batches for key in connection.scalars(query, {"keys": batch})}


@cache
def _build_key_query(table: sql.Table) -> sql.Select[Any]:
    (key_column,) = table.primary_key
    return sql.select(key_column).where(key_column.in_(sql.bindparam("keys", expanding=True)))


def upsert_rows(
    connection: sql.Connection, table: sql.Table, rows: Rows, *, replace: bool, if_equal: tuple[str, ...] = ()
) -> None:
    """Insert `rows`. A conflicting row is kept, unless `replace` is set and the columns `if_equal` are equal."""
    if rows:
        connection.execute(_build_upsert(connection.dialect.name, table, replace, if_equal), rows)


@cache
def _build_upsert(dialect_name: str, table: sql.Table, replace: bool, if_equal: tuple[str, ...]) -> Any:
    insert = getattr(sql.dialects, dialect_name).insert(table)
    if not replace:
        return insert.on_conflict_do_nothing()
    new_values = {column.name: insert.excluded[column.name] for column in table.c if not column.primary_key}
    conditions = [table.c[name].is_not_distinct_from(new_values[name]) for name in if_equal]
    return insert.on_conflict_do_update(
        index_elements=list(table.primary_key), set_=new_values, where=sql.and_(True, *conditions)
    )
