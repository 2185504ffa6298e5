"""The PostgreSQL store, which several replicas share.

Changes are announced with NOTIFY. Writers are coordinated by advisory locks, each keyed by the schema:

    store lock   Exclusive in `write`, and shared in `write_concurrently`.
    key lock     Held by a concurrent transaction between reading and replacing a checkpoint.
    id lock      Held by a concurrent transaction from generating ids until it commits. See `_ConcurrentTransaction`.
    job lock     Held by the session that has claimed a background job.
"""

import asyncio
import contextlib
import socket
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakSet

import psycopg
import sqlalchemy as sql
from psycopg.adapt import Dumper

from trimtab.errors import StoreError
from trimtab.store.database import (
    READ_THREAD_COUNT,
    SCAN_PAGE_SIZE,
    TRANSACTION_OPTION,
    Database,
    Rows,
    StoreSize,
    WriteConflictError,
)
from trimtab.store.schema import metadata

HEARTBEAT_INTERVAL_SECONDS = 1
HEARTBEAT_TIMEOUT_SECONDS = 3
RECONNECT_SECONDS = 0.25

_CHANNEL = "trimtab"
_DEFAULT_URL_OPTIONS = {
    "connect_timeout": "3",
    "tcp_user_timeout": "10000",
    "keepalives_idle": "5",
    "application_name": "trimtab",
    "client_encoding": "utf8",
}
# With these, the server releases the locks of a replica that freezes or is disconnected.
_SESSION_SETTINGS = """SET lock_timeout = '5s'; SET idle_in_transaction_session_timeout = '30s';
    SET tcp_keepalives_idle = 10; SET tcp_keepalives_interval = 2; SET tcp_keepalives_count = 5"""
_SCHEMA_KEY = "hashtext(current_schema())"
# The short timeout turns a deadlock over rows into a prompt conflict. PostgreSQL would take a second to detect it.
_BEGIN_CONCURRENT = f"BEGIN; SELECT pg_advisory_xact_lock_shared({_SCHEMA_KEY}); SET LOCAL lock_timeout = '200ms'"
_ACQUIRE_KEY_LOCK = sql.text(f"SELECT pg_advisory_xact_lock({_SCHEMA_KEY}, CAST(:key AS integer))")
_ACQUIRE_ID_LOCK = f"SET LOCAL lock_timeout = '5s'; SELECT pg_advisory_xact_lock({_SCHEMA_KEY}, 0)"
_TRY_JOB_LOCK = sql.text(f"SELECT pg_try_advisory_lock({_SCHEMA_KEY}, hashtext(:job))")
_RELEASE_JOB_LOCK = sql.text(f"SELECT pg_advisory_unlock({_SCHEMA_KEY}, hashtext(:job))")
_CONFLICT_ERRORS = (psycopg.errors.LockNotAvailable, psycopg.errors.DeadlockDetected)
_CONFIGURATION_ERRORS = (
    psycopg.errors.InsufficientPrivilege,
    psycopg.errors.DuplicateTable,
    psycopg.errors.InvalidSchemaName,
)


class Postgres(Database):
    is_shared = True
    BEGIN_WRITE = f"BEGIN; SELECT pg_advisory_xact_lock({_SCHEMA_KEY})"
    BEGIN_SNAPSHOT = "BEGIN ISOLATION LEVEL REPEATABLE READ; SET LOCAL idle_in_transaction_session_timeout = 0"
    # It waits for another replica's migration, but not for a table that pg_dump holds: reads would queue behind it.
    BEGIN_MIGRATION = f"""BEGIN; SET LOCAL lock_timeout = 0; SELECT pg_advisory_xact_lock({_SCHEMA_KEY});
        SET LOCAL lock_timeout = '2s'; SET LOCAL idle_in_transaction_session_timeout = '10min'"""

    def __init__(self, url: sql.URL, name: str, path: Path) -> None:
        self._url = url.set(drivername="postgresql+psycopg", query={**_DEFAULT_URL_OPTIONS, **url.query})
        self._driver_connections = WeakSet[psycopg.BaseConnection[Any]]()
        super().__init__(name, path)
        self._listener = _Listener(self._engine, self._driver_connections)

    @property
    def is_unavailable(self) -> bool:
        return self._listener.is_disconnected

    @contextlib.contextmanager
    def write_concurrently(self) -> Iterator[sql.Connection]:
        with self._connect(self._engine) as connection:
            connection.exec_driver_sql(_BEGIN_CONCURRENT)
            transaction = _ConcurrentTransaction(connection)
            connection.execution_options(**{TRANSACTION_OPTION: transaction})
            try:
                yield connection
                transaction.commit()
            except sql.exc.OperationalError as error:
                if isinstance(error.orig, _CONFLICT_ERRORS):
                    raise WriteConflictError(f"Another replica is writing the same rows to {self.name}") from error
                raise

    def scan_rows(self, query: sql.Select[*tuple[Any, ...]]) -> Iterator[Sequence[Any]]:
        """Use a binary cursor, since SQLAlchemy's would transfer and decode each byte as two hexadecimal digits."""
        with self.snapshot() as connection:
            statement = query.compile(connection, compile_kwargs={"render_postcompile": True})
            driver_connection: Any = connection.connection.driver_connection
            try:
                with driver_connection.cursor("scan", binary=True) as cursor:
                    cursor.execute(str(statement), statement.params)
                    while rows := cursor.fetchmany(SCAN_PAGE_SIZE):
                        yield rows
            except psycopg.OperationalError as error:
                raise sql.exc.OperationalError(None, None, error) from error

    def notify_change(self) -> None:
        self._listener.change_version += 1
        with contextlib.suppress(StoreError), self.read() as connection:  # replicas also reload after reconnecting
            connection.exec_driver_sql(f"NOTIFY {_CHANNEL}")

    def get_change_version(self) -> int:
        if not self.is_inherited:
            self._listener.start()
        return self._listener.change_version

    @contextlib.contextmanager
    def claim_job(self, job: str) -> Iterator[bool]:
        with self.read() as connection:
            is_claimed = connection.scalar(_TRY_JOB_LOCK, {"job": job})
            try:
                yield is_claimed
            finally:
                if is_claimed:
                    connection.execute(_RELEASE_JOB_LOCK, {"job": job})

    def get_size(self) -> StoreSize:
        query = sql.select(*(sql.func.pg_total_relation_size(name) for name in metadata.tables))
        with self.read() as connection:
            return StoreSize(total_bytes=sum(connection.execute(query).one()), free_bytes=0)

    def check_integrity(self) -> list[str]:
        return []  # the server verifies each page as it reads it

    def purge_deleted_pages(self, shrink: bool) -> None:
        """Do nothing, since autovacuum does this asynchronously."""

    def reset_sequence(self, connection: sql.Connection, table: sql.Table) -> None:
        if (id_column := table.autoincrement_column) is not None:
            sequence = sql.func.pg_get_serial_sequence(table.name, id_column.name)
            connection.execute(sql.select(sql.func.setval(sequence, sql.func.max(id_column))))

    def _release_resources(self) -> None:
        super()._release_resources()
        self._listener.stop()

    def _create_engine(self) -> sql.Engine:
        engine = sql.create_engine(
            self._url, isolation_level="AUTOCOMMIT", hide_parameters=True, pool_size=READ_THREAD_COUNT, max_overflow=-1
        )
        driver_connections = self._driver_connections

        @sql.event.listens_for(engine, "connect")
        def configure_connection(driver_connection: psycopg.Connection[Any], _record: object) -> None:
            driver_connections.add(driver_connection)
            driver_connection.adapters.register_dumper(str, _TextDumper)
            driver_connection.execute(_SESSION_SETTINGS)
            driver_connection.commit()

        sql.event.listen(engine, "checkout", _reject_closed_connection)
        return engine

    def _is_internal_error(self, error: sql.exc.DBAPIError) -> bool:
        return super()._is_internal_error(error) and not isinstance(error.orig, _CONFIGURATION_ERRORS)

    @contextlib.contextmanager
    def _connect(self, engine: sql.Engine) -> Iterator[sql.Connection]:
        if self.is_unavailable:
            raise StoreError(f"The store at {self.name} is unavailable")
        with super()._connect(engine) as connection:
            yield connection


def _reject_closed_connection(driver_connection: psycopg.Connection[Any], _record: object, _proxy: object) -> None:
    """Make the pool replace a connection that the server has closed. `pool_pre_ping` would add a round trip."""
    try:
        driver_connection.pgconn.consume_input()  # the server's last message
        driver_connection.pgconn.consume_input()  # the end of the stream
    except psycopg.OperationalError as error:
        raise sql.exc.DisconnectionError from error


class _ConcurrentTransaction:
    """Defers the rows with generated ids until the commit, so that their ids become visible in increasing order.

    That order needs a lock from the first id until COMMIT. The lock, the inserts and COMMIT are sent as one message, so
    other replicas wait only for the server, and never for the network or for this process.
    """

    def __init__(self, connection: sql.Connection) -> None:
        self._connection = connection
        self._inserts: list[str] = []
        self._parameters: list[Any] = []

    def lock_keys(self, keys: Sequence[bytes]) -> None:
        for key in keys:
            self._connection.execute(_ACQUIRE_KEY_LOCK, {"key": int.from_bytes(key[:4], signed=True)})

    def append_rows(self, table: sql.Table, rows: Rows) -> None:
        if not rows:
            return
        dialect = self._connection.dialect
        names = list(rows[0])
        processors = {name: table.c[name].type.dialect_impl(dialect).bind_processor(dialect) for name in names}
        for row in rows:
            self._parameters += [process(row[name]) if process else row[name] for name, process in processors.items()]
        columns = ", ".join(map(dialect.identifier_preparer.quote, names))
        row_placeholders = f"({', '.join(['%s'] * len(names))})"
        values = ", ".join([row_placeholders] * len(rows))
        self._inserts.append(f"INSERT INTO {table.name} ({columns}) VALUES {values} ON CONFLICT DO NOTHING")

    def commit(self) -> None:
        if self._inserts:
            self._execute_script("; ".join([_ACQUIRE_ID_LOCK, *self._inserts, "COMMIT"]))
        self._connection.commit()

    def _execute_script(self, script: str) -> None:
        """Bind the parameters in the client, since the server accepts them only for a single statement."""
        driver_connection: Any = self._connection.connection.driver_connection
        driver_connection.cursor_factory = psycopg.ClientCursor
        try:
            self._connection.exec_driver_sql(script, tuple(self._parameters))
        finally:
            driver_connection.cursor_factory = psycopg.Cursor


class _TextDumper(Dumper):
    """Replaces NUL and lone surrogates, which PostgreSQL's text type cannot hold."""

    def dump(self, obj: str) -> bytes:
        return obj.replace("\0", "\ufffd").encode(errors="replace")


class _ListenerLoop(asyncio.SelectorEventLoop):
    async def getaddrinfo(self, *arguments: Any, **options: Any) -> Any:
        """Resolve on this thread, since the default executor rejects work once the main thread has ended."""
        return socket.getaddrinfo(*arguments, **options)


class _Listener:
    """Counts notifications, and sends heartbeats so that a call need not time out to detect an outage.

    Its task has a private event loop on a daemon thread. It must be able to unblock any other thread that waits for a
    frozen server, including the thread of the caller's event loop.
    """

    def __init__(self, engine: sql.Engine, driver_connections: WeakSet[psycopg.BaseConnection[Any]]) -> None:
        self.change_version = 1
        self.is_disconnected = False
        self.is_stopped = False
        self._engine = engine
        self._driver_connections = driver_connections
        self._task: asyncio.Task[None] | None = None
        self._task_lock = threading.Lock()
        self._first_attempt_finished = threading.Event()

    def start(self) -> None:
        """Start listening, unless that has been done, and wait for the first connection attempt."""
        with self._task_lock:
            if self._task or self.is_stopped:
                return
            self._task = _ListenerLoop().create_task(self._listen_forever())
            threading.Thread(target=_run_task, args=(self._task,), name="trimtab-listen", daemon=True).start()
        self._first_attempt_finished.wait(HEARTBEAT_TIMEOUT_SECONDS)

    def stop(self) -> None:
        with self._task_lock:
            if self._task and not self.is_stopped:
                self._task.get_loop().call_soon_threadsafe(self._task.cancel)
            self.is_stopped = True

    async def _listen_forever(self) -> None:
        _, connect_options = self._engine.dialect.create_connect_args(self._engine.url)
        while not self.is_stopped:
            try:
                connection = await psycopg.AsyncConnection.connect(autocommit=True, **connect_options)
                self._driver_connections.add(connection)
                try:
                    await self._receive_notifications(connection)
                finally:
                    await connection.close()
            except psycopg.Error, OSError:
                self.is_disconnected = True
                self._engine.dispose()  # the pooled connections are broken too
                self._first_attempt_finished.set()
            await asyncio.sleep(RECONNECT_SECONDS)

    async def _receive_notifications(self, connection: psycopg.AsyncConnection[Any]) -> None:
        await self._send_heartbeat(connection)
        self.change_version += 1  # a notification may have been missed before this connection
        self.is_disconnected = False
        self._first_attempt_finished.set()
        while True:
            async for _ in connection.notifies(timeout=HEARTBEAT_INTERVAL_SECONDS):
                self.change_version += 1
            await self._send_heartbeat(connection)

    async def _send_heartbeat(self, connection: psycopg.AsyncConnection[Any]) -> None:
        # `asyncio.timeout` would hang: when it is cancelled, psycopg waits for the server to cancel the query.
        timer = asyncio.get_running_loop().call_later(HEARTBEAT_TIMEOUT_SECONDS, self._abort_connections)
        try:
            await connection.execute(f"LISTEN {_CHANNEL}")
        finally:
            timer.cancel()

    def _abort_connections(self) -> None:
        """Shut down all sockets. A frozen server keeps them open, and blocks each thread that waits on one."""
        self.is_disconnected = True
        for connection in list(self._driver_connections):
            with (
                contextlib.suppress(OSError, psycopg.Error),
                socket.socket(fileno=socket.dup(connection.fileno())) as duplicate,
            ):
                duplicate.shutdown(socket.SHUT_RDWR)


def _run_task(task: asyncio.Task[None]) -> None:
    with contextlib.closing(task.get_loop()) as loop, contextlib.suppress(asyncio.CancelledError):
        loop.run_until_complete(task)
