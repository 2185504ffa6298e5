"""Locking on PostgreSQL: concurrent transactions, id order and job claims."""

import contextlib
import hashlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import msgspec
import pytest
import sqlalchemy as sql

from trimtab.errors import StoreError
from trimtab.formats.registry import CHAT
from trimtab.prompts.checkpoint import Checkpoint
from trimtab.signals.record import CallRecord
from trimtab.store.archive import RequestMessages, archive_messages, move_duplicate_calls
from trimtab.store.calls import add_calls
from trimtab.store.checkpoints import CheckpointWrite, find_deepest_checkpoint, save_checkpoints, save_model_profile
from trimtab.store.database import WriteConflictError, count_rows
from trimtab.store.erasure import delete_project
from trimtab.store.schema import calls, entries, messages, models
from trimtab.store.search_index import load_entries_after
from trimtab.store.statistics import list_new_calls
from trimtab.store.writer import BatchedWrite, Writer
from trimtab.types import AccessScope

pytestmark = pytest.mark.postgres

SCOPE = "local/shop"
KEY = b"k" * 32


@pytest.fixture
def executor():
    with ThreadPoolExecutor(4) as executor:
        yield executor


def make_call_row(conversation, **fields):
    return msgspec.structs.asdict(CallRecord(SCOPE, "upstream", time.time(), conversation, **fields))


def write_call(connection, conversation):
    item = CHAT.create_user_item(conversation)
    prefix_hash = hashlib.sha256(item.raw).digest()
    archive_messages(connection, [RequestMessages(SCOPE, "chat", [], [item], [prefix_hash])])
    save_checkpoints(connection, [CheckpointWrite(SCOPE, [prefix_hash], Checkpoint())], is_decision=False)
    add_calls(connection, [make_call_row(conversation)])


def test_conversations_do_not_block_each_other_and_ids_follow_the_commit_order(database):
    with database.write_concurrently() as slow_connection:
        write_call(slow_connection, "slow")
        with database.write_concurrently() as fast_connection:
            write_call(fast_connection, "fast")
        last_call_id, first_calls = database.query(partial(list_new_calls, last_id=0))
        (first_entry,) = database.query(lambda connection: load_entries_after(connection, AccessScope(), 0))
    with database.read() as connection:
        _, later_calls = list_new_calls(connection, last_call_id)
        assert [call["conversation"] for call in first_calls + later_calls] == ["fast", "slow"]
        assert len(load_entries_after(connection, AccessScope(), first_entry.id)) == 1


def test_a_reader_never_sees_an_id_before_a_lower_one(database, executor):
    def write_calls(name):
        for index in range(25):
            with database.write_concurrently() as connection:
                write_call(connection, f"{name} {index}")

    futures = [executor.submit(write_calls, name) for name in "abcd"]
    while not all(future.done() for future in futures):
        with database.read() as connection:
            for table in (calls, entries):
                row_count, max_id = connection.execute(sql.select(sql.func.count(), sql.func.max(table.c.id))).one()
                assert row_count == (max_id or 0)
    assert [future.exception() for future in futures] == [None] * 4
    assert database.query(lambda connection: count_rows(connection, calls)) == 100


def test_a_deferred_row_is_stored_like_an_immediate_one(database):
    fields = {"model": "it's 100%s \\ \0 é", "link": b"\0'\\", "cost": float("inf"), "alerts": {"a": "'%"}}
    for conversation, begin_transaction in (("a", database.write), ("b", database.write_concurrently)):
        with begin_transaction() as connection:
            add_calls(connection, [make_call_row(conversation, pressure=0.1 + 0.2, searched=True, **fields)])
    columns = [column for column in calls.c if column.name not in ("id", "time", "conversation")]
    with database.read() as connection:
        immediate_row, deferred_row = connection.execute(sql.select(*columns))
        assert deferred_row == immediate_row
        assert count_rows(connection, calls, calls.c.makeup.is_(None)) == 2


def test_an_invalid_deferred_row_rolls_back_its_transaction(database):
    with pytest.raises(sql.exc.DataError), database.write_concurrently() as connection:
        write_call(connection, "valid")
        add_calls(connection, [make_call_row("invalid", tokens_sent=2**40)])
    with database.write() as connection:
        assert [count_rows(connection, table) for table in (calls, entries, messages)] == [0, 0, 0]


def test_a_deletion_waits_for_concurrent_transactions(database, executor):
    with database.write_concurrently() as connection:
        write_call(connection, "in flight")
        deletion = executor.submit(delete_project, database, SCOPE)
        assert not wait([deletion], timeout=0.1).done
    deletion.result()
    with database.read() as connection:
        assert [count_rows(connection, table) for table in (calls, entries, messages)] == [0, 0, 0]


def test_only_one_transaction_can_read_a_checkpoint_in_order_to_replace_it(database):
    with database.write_concurrently() as connection:
        assert find_deepest_checkpoint(connection, [KEY], Checkpoint()) is None
        with pytest.raises(WriteConflictError), database.write_concurrently() as rival_connection:
            find_deepest_checkpoint(rival_connection, [KEY], Checkpoint())


async def test_the_writer_repeats_a_batch_after_a_conflict(database, executor, caplog):
    row_locked, attempts = threading.Event(), []

    def lock_row_until_retry():
        with database.write_concurrently() as connection:
            save_model_profile(connection, "m", b"rival")
            row_locked.set()
            conflict_raised.wait(20)

    def save_profile(connection):
        attempts.append(connection)
        try:
            save_model_profile(connection, "m", b"writer")
        finally:
            conflict_raised.set()

    conflict_raised = threading.Event()
    executor.submit(lock_row_until_retry)
    row_locked.wait(20)
    with contextlib.closing(Writer(database)) as writer:
        assert await writer.commit(save_profile)
    assert len(attempts) == 2
    assert database.query(lambda connection: connection.scalar(sql.select(models.c.state))) == b"writer"
    assert caplog.text == ""


async def test_duplicate_calls_are_moved_in_the_batch_that_adds_them(database):
    with contextlib.closing(Writer(database)) as writer:
        writer.enqueue(BatchedWrite(add_calls, [make_call_row("a", link=KEY, total_ms=ms) for ms in (1, 2)]))
        assert await writer.commit(partial(move_duplicate_calls, prefix_hashes=[KEY], source="a", target="b"))
    with database.read() as connection:
        assert connection.scalars(sql.select(calls.c.conversation).order_by(calls.c.id)).all() == ["a", "b"]


def test_a_job_claim_ends_with_its_connection(database, open_database, postgres_server):
    rival = open_database()
    with pytest.raises(StoreError), database.claim_job("job") as is_claimed:
        with rival.claim_job("job") as is_claimed_twice, rival.claim_job("another") as is_other_claimed:
            assert (is_claimed, is_claimed_twice, is_other_claimed) == (True, False, True)
        postgres_server.execute(
            "SELECT pg_terminate_backend(pid, 5000) FROM pg_locks WHERE locktype = 'advisory' AND objsubid = 2"
        )
    with rival.claim_job("job") as is_claimed:
        assert is_claimed


def test_the_first_read_succeeds_after_the_server_closed_the_pooled_connections(database, postgres_server):
    with database.write() as connection:
        write_call(connection, "a")
    with contextlib.closing(database.restrict_to_owner("ann")) as view:
        for _ in range(2):
            assert [store.query(lambda each: count_rows(each, calls)) for store in (database, view)] == [1, 0]
            postgres_server.execute(
                "SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_activity WHERE application_name = 'trimtab'"
            )
