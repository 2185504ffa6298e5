"""Runs a temporary PostgreSQL server for the tests, with the programs on PATH."""

import contextlib
import itertools
import os
import shutil
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from weakref import WeakSet


class PostgresServer:
    def __init__(self, directory):
        self.directory = directory
        self.host = "127.0.0.1"
        self._database_numbers = itertools.count()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]

    def run_program(self, program, *arguments):
        """PostgreSQL refuses to run as root, so root runs it as `nobody`, who must be able to execute `program`."""
        user_options = {"user": "nobody", "extra_groups": []} if os.geteuid() == 0 else {}
        command = [shutil.which(program), *arguments]
        subprocess.run(command, check=True, cwd="/", stdout=subprocess.DEVNULL, **user_options)

    def start(self):
        options = f"-p {self.port} -k {self.directory} -h {self.host} -F"
        self.run_program("pg_ctl", "-D", self.directory, "-l", self.directory / "log", "-o", options, "start")

    def stop(self):
        """Stop without a clean shutdown, as in a crash."""
        self.run_program("pg_ctl", "-D", self.directory, "-m", "immediate", "stop")

    def get_url(self, database_name):
        return f"postgresql://postgres:hunter2@127.0.0.1:{self.port}/{database_name}"

    def execute(self, statement, database_name="postgres"):
        """Return the rows of `statement`, or None if it has no result set."""
        import psycopg

        with psycopg.connect(self.get_url(database_name), autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    @contextlib.contextmanager
    def create_database(self):
        """Yield the URL of a new database, and drop it afterwards."""
        name = f"test{next(self._database_numbers)}"
        self.execute(f"CREATE DATABASE {name}")
        yield self.get_url(name)
        self.execute(f"DROP DATABASE {name} WITH (FORCE)")


def make_notifications_synchronous(monkeypatch):
    """Make `notify_change` wait for delivery, since a test sends its next call sooner than a user could."""
    from trimtab.store.postgres import Postgres

    listening_databases = WeakSet()
    get_change_version, notify_change = Postgres.get_change_version, Postgres.notify_change

    def register_and_get_version(database):
        listening_databases.add(database)
        return get_change_version(database)

    def notify_and_wait(sender):
        listeners = {database._listener for database in listening_databases if database.name == sender.name}
        expected_versions = {listener: listener.change_version + 1 for listener in listeners}
        if sender._listener in expected_versions:
            expected_versions[sender._listener] += 1  # the sender also increments its own version directly
        notify_change(sender)
        deadline = time.monotonic() + 1
        for listener, expected_version in expected_versions.items():
            while listener.change_version < expected_version and time.monotonic() < deadline:
                if listener.is_disconnected or listener.is_stopped:
                    break
                time.sleep(0.001)

    monkeypatch.setattr(Postgres, "get_change_version", register_and_get_version)
    monkeypatch.setattr(Postgres, "notify_change", notify_and_wait)


@contextlib.contextmanager
def run_server():
    with tempfile.TemporaryDirectory() as directory:
        if os.geteuid() == 0:
            shutil.chown(directory, "nobody")
        server = PostgresServer(Path(directory))
        server.run_program(
            "initdb", "-D", directory, "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync"
        )
        server.start()
        try:
            yield server
        finally:
            server.stop()
