"""The change version and the maintenance of a SQLite store."""

import contextlib
import re
import subprocess
from random import Random

import pytest
import sqlalchemy as sql

from trimtab.store.controls import set_mode
from trimtab.store.schema import messages

pytestmark = pytest.mark.sqlite

ROW_COUNT = 10_000


def test_a_notification_changes_the_version_of_another_connection_immediately(database, open_database):
    command_database = open_database()
    versions = [database.get_change_version()]
    with command_database.write_and_notify() as connection:
        set_mode(connection, "local/", "", "shadow")
        assert database.get_change_version() == versions[0]
    versions.append(database.get_change_version())
    command_database.notify_change()
    versions.append(database.get_change_version())
    assert 0 < versions[0] < versions[1] < versions[2]


def test_plain_writes_rollbacks_and_purging_keep_the_version(database):
    database.notify_change()
    version = database.get_change_version()
    with database.write() as connection:
        set_mode(connection, "local/", "", "shadow")
    with pytest.raises(KeyError), database.write_and_notify():
        raise KeyError
    database.purge_deleted_pages(shrink=True)
    assert database.get_change_version() == version


def test_a_notification_reaches_its_own_process_while_the_store_is_locked(open_database, monkeypatch):
    monkeypatch.setattr("trimtab.store.sqlite.LOCK_TIMEOUT_SECONDS", 0.01)
    database = open_database()
    version = database.get_change_version()
    with database.write():
        database.notify_change()
    assert database.get_change_version() != version


def test_a_replaced_file_changes_the_version(database, open_database):
    version = database.get_change_version()
    for path in database.path.parent.iterdir():
        path.unlink()
    command_database = open_database()
    database.check_integrity()
    assert database.get_change_version() != version
    version = database.get_change_version()
    command_database.notify_change()
    assert database.get_change_version() != version


def test_purging_removes_every_copy_of_a_deleted_row_and_shrinks_the_file(database):
    random = Random(0)
    bodies = {index: b"<%05d>" % index * random.choice([4, 10, 30, 150]) for index in range(ROW_COUNT)}
    rows = [
        {"id": b"%d" % index, "scope": "s", "dialect": "chat", "body": body, "created": 0}
        for index, body in bodies.items()
    ]
    deleted_indexes = random.sample(range(ROW_COUNT), ROW_COUNT * 3 // 5)
    with database.write() as connection:
        connection.execute(messages.insert(), rows)
        deletion = messages.delete().where(messages.c.id == sql.bindparam("row_id"))
        connection.execute(deletion, [{"row_id": b"%d" % index} for index in deleted_indexes])

    def find_deleted_rows_in_files():
        content = subprocess.check_output(["cat", *database.path.parent.iterdir()])  # see tests.support.store
        return set(map(int, re.findall(rb"<(\d{5})>", content))).intersection(deleted_indexes)

    def load_rows():
        return database.query(lambda connection: connection.exec_driver_sql("SELECT rowid, * FROM messages").all())

    database.purge_deleted_pages(shrink=False)
    assert find_deleted_rows_in_files(), "`secure_delete` now suffices, so the tables need not be rewritten"
    expected_rows, previous_size = load_rows(), database.get_size()
    database.purge_deleted_pages(shrink=True)
    assert find_deleted_rows_in_files() == set()
    assert load_rows() == expected_rows
    assert database.check_integrity() == []
    assert database.get_size().free_bytes == 0
    assert database.get_size().total_bytes < 0.6 * previous_size.total_bytes


def test_maintenance_waits_for_the_write_lock(open_database, monkeypatch):
    monkeypatch.setattr("trimtab.store.sqlite.LOCK_TIMEOUT_SECONDS", 0.01)
    database, other_database = open_database(), open_database()
    with contextlib.ExitStack() as lock_holder:
        lock_holder.enter_context(other_database.write())
        sql.event.listen(database._engine, "handle_error", lambda _context: lock_holder.close())
        with database.write_maintenance() as connection:
            set_mode(connection, "local/", "", "shadow")
