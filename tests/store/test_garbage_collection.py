"""Pruning in short transactions, between which calls write."""

import contextlib
import time

import pytest

from tests.support.histories import make_session, make_user_message
from tests.support.proxy import build_settings
from trimtab.errors import StoreError
from trimtab.server.serve import start_server
from trimtab.store import erasure, garbage_collection
from trimtab.store.maintenance import find_integrity_problems, measure_store
from trimtab.store.schema import calls, entries, links, messages

SCOPE = "local/"


def insert_message(connection, name):
    connection.execute(messages.insert().values(id=name, scope=SCOPE, dialect="chat", body=b"", created=0))


def insert_node(connection, prefix_hash, message_id):
    connection.execute(links.insert().values(id=prefix_hash, position=0, message=message_id))
    connection.execute(entries.insert().values(link=prefix_hash, scope=SCOPE))


@pytest.mark.parametrize("reuses_id", [False, True])
def test_a_message_that_a_call_refers_to_after_the_scan_is_kept(database, monkeypatch, reuses_id):
    with database.write() as connection:
        for name in (b"used", b"resumed", b"unused"):
            insert_message(connection, name)
        insert_node(connection, b"first", b"used")
    write_maintenance = database.write_maintenance

    def write_after_a_call():
        with database.write() as connection:
            if reuses_id:  # SQLite gives the next entry the id of the deleted one
                connection.execute(entries.delete())
            insert_node(connection, b"second", b"resumed")
        return write_maintenance()

    monkeypatch.setattr(database, "write_maintenance", write_after_a_call)
    assert garbage_collection.delete_unreferenced_rows(database, SCOPE) == 1
    with database.read() as connection:
        assert {row.id for row in connection.execute(messages.select())} == {b"used", b"resumed"}


async def test_the_next_prune_completes_an_interrupted_one(start_proxy, monkeypatch):
    proxy = await start_proxy()
    await proxy.send_chat(make_session(3))
    (call,) = await proxy.fetch_records()
    await proxy.send_chat([make_user_message("A recent one.")])
    await proxy.fetch_records()
    with proxy.open_store() as database:
        with database.write() as connection:
            connection.execute(calls.update().where(calls.c.id == call.id).values(time=0))
            connection.execute(messages.update().values(created=0))

        def raise_interrupt(*_arguments):
            raise KeyboardInterrupt

        with monkeypatch.context() as patch, contextlib.suppress(KeyboardInterrupt):
            patch.setattr(erasure, "_finish_deletion", raise_interrupt)
            erasure.prune_conversations(database, days=1)
        assert measure_store(database)["rows"]["messages"] > 1
        assert erasure.prune_conversations(database, days=1) == 0
        assert measure_store(database)["rows"]["messages"] == 1
        assert find_integrity_problems(database) == []


async def test_stopping_a_server_cancels_its_prune(tmp_path, database):
    async with start_server(build_settings(tmp_path), database):
        erasure.prune_conversations(database, days=1)
    with pytest.raises(StoreError, match="stopping"):
        erasure.prune_conversations(database, days=1)


async def test_a_replica_keeps_serving_a_newer_schema_but_deletes_nothing(start_proxy):
    proxy = await start_proxy()
    await proxy.send_chat([make_user_message("Before.")])
    (call,) = await proxy.fetch_records()
    with proxy.open_store() as database:
        with database.write() as connection:
            connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
        assert (await proxy.send_chat([make_user_message("After.")])).status == 200
        await proxy.fetch_metrics()
        with pytest.raises(StoreError, match="newer Trimtab"):
            erasure.delete_idle_conversations(database, [call.conversation], time.time())
        assert measure_store(database)["rows"]["calls"] == 2
