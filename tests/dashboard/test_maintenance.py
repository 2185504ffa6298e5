import contextlib
from compression import zstd

import sqlalchemy as sql

from tests.support.histories import (
    TOOLS,
    make_assistant_message,
    make_read_rounds,
    make_session,
    make_system_message,
    make_tool_round,
    make_user_message,
)
from tests.support.signals import fetch_valid_records
from trimtab.settings import Settings
from trimtab.store import schema
from trimtab.store.factory import open_store
from trimtab.store.maintenance import find_integrity_problems, measure_store

ZSTD_MAGIC = b"\x28\xb5\x2f\xfd"
SHARED_MESSAGE = make_user_message("A shared notice.")


def make_session_about(word):
    return [
        make_system_message(f"Mind {word}."),
        SHARED_MESSAGE,
        make_user_message(f"Tell of {word}."),
        *make_tool_round("a", "read", {"path": word}, word * 9),
        *make_read_rounds(8, line_count=75),
    ]


def contains_text(database, text):
    """Return whether any value in any table contains `text`, compressed or not."""
    with database.read() as connection:
        rows = [row for table in schema.metadata.tables.values() for row in connection.execute(table.select())]
    values = [value for row in rows for value in row]
    values += [zstd.decompress(value) for value in values if isinstance(value, bytes) and value.startswith(ZSTD_MAGIC)]
    return any(text in str(value) for value in values)


async def test_deleting_a_conversation_removes_all_of_its_data_and_no_other(
    start_proxy, admin, call_recall_tool, get_project_headers
):
    async def search_project(round_count, query):
        return await call_recall_tool(proxy, make_session(round_count), headers, query=query, scope="project")

    proxy, database = await start_proxy(window=8000), admin.context.database
    headers = get_project_headers(proxy, "shop")
    await proxy.send_chat([SHARED_MESSAGE], headers=headers)
    for word in ("Timbuktu", "Zanzibar"):
        await proxy.replay_session(make_session_about(word), headers=headers, tools=TOOLS)
    shared_record, kept_record, *_, deleted_record = await proxy.fetch_records()
    pinned_message = (await admin.get(f"calls/{deleted_record.id}"))["rows"][1]["received"][0]
    await admin.post_action("pin", call=deleted_record.id, message=pinned_message["link"])
    assert "Zanzibar" in proxy.run_cli("recall", "Zanzibar", "--project", "shop").stdout
    assert proxy.run_cli("memory", "topics", "list", "--project", "shop").exit_code == 0
    assert "Timbuktu" in await search_project(30, "Timbuktu")
    with database.read() as connection:
        bodies = list(connection.scalars(sql.select(schema.messages.c.body)))
    deleted_bodies = [body for body in bodies if b"Zanzibar" in zstd.decompress(body)]

    for record in (deleted_record, shared_record):
        await admin.post_action("delete_conversation", id=record.conversation)

    assert not contains_text(database, "Zanzibar")
    assert contains_text(database, "Timbuktu")
    assert find_integrity_problems(database) == []
    file_contents = b"".join(path.read_bytes() for path in proxy.data_directory.glob("trimtab.db*"))
    assert not any(body in file_contents for body in deleted_bodies)
    assert "Nothing was found" in await search_project(31, "/Zanzibar/")
    assert "Timbuktu" in await search_project(32, "Timbuktu")
    await admin.get(f"conversations/{deleted_record.conversation}", 404)
    assert (await admin.get(f"calls/{kept_record.id}"))["rows"][0]["received"][0]["preview"] == "A shared notice."
    assert (await proxy.send_chat(make_session_about("Zanzibar"), headers=headers, tools=TOOLS)).status == 200
    await fetch_valid_records(proxy)
    assert find_integrity_problems(database) == []


async def test_deleting_a_project_leaves_only_its_key_and_totals(start_proxy, admin, provider, get_project_headers):
    proxy = await start_proxy(window=8000)
    headers = get_project_headers(proxy, "shop")
    messages = [make_user_message("Always count in cents."), *make_read_rounds(8, line_count=75)]
    responses = await proxy.replay_session(messages, headers=headers)
    assert "trim" in {response.action for response in responses}
    await proxy.fetch_metrics()
    await admin.post_action("delete_project", project="local/shop")
    row_counts = measure_store(admin.context.database)["rows"]
    expected_tables = {"keys", "models", "deletions", "counters", "counter_watermarks"}
    assert {table for table, row_count in row_counts.items() if row_count} == expected_tables
    await proxy.send_chat([make_user_message("Hello.")], headers=headers)
    assert "cents" not in provider.last_request.text


async def test_pruning_deletes_idle_conversations_and_keeps_their_memories(
    start_proxy, admin, clock, get_project_headers
):
    proxy = await start_proxy()
    headers = get_project_headers(proxy, "shop")
    clock.offset_seconds = -40 * 86_400
    for task in ("Always count in cents.", "A long task."):
        await proxy.send_chat([make_user_message(task)], headers=headers)
    clock.offset_seconds = 0
    messages = [make_user_message("A long task."), make_assistant_message("Yes."), make_user_message("Continue.")]
    await proxy.send_chat(messages, headers=headers)
    await proxy.fetch_metrics()
    assert await admin.post_action("prune", 400, days=0) == "`days` must be at least 1, got 0."
    assert await admin.post_action("prune", days=30) == "Deleted 1 conversation."
    assert [row["title"] for row in (await admin.get("conversations"))["conversations"]] == ["A long task."]
    (memory,) = (await admin.get("memory"))["memories"]
    assert (memory["text"], memory["sources"]) == ("Always count in cents.", [])


async def test_a_backup_is_a_private_store_and_the_check_detects_corruption(start_proxy, admin):
    proxy = await start_proxy()
    await proxy.replay_session(make_session(3))
    await proxy.fetch_metrics()
    assert await admin.post_action("check") == "The store is sound."
    await admin.post_action("backup")
    (backup_path,) = (proxy.data_directory / "backups").iterdir()
    assert backup_path.stat().st_mode & 0o77 == 0
    with contextlib.closing(open_store(Settings(database=f"sqlite:///{backup_path}"))) as backup:
        assert measure_store(backup)["rows"]["calls"] == 4
    with admin.context.database.write() as connection:
        connection.execute(schema.messages.delete())
    assert "7 messages of a history are missing" in await admin.post_action("check", 400)
