"""Opening, creating and migrating a store."""

from compression import zstd
from contextlib import closing
from pathlib import Path

import pytest
import sqlalchemy as sql
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.config import Config
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from click.testing import CliRunner

from trimtab.cli import main
from trimtab.errors import TrimtabError
from trimtab.history.conversations import Claim
from trimtab.prompts.checkpoint import Checkpoint
from trimtab.settings import Settings
from trimtab.store import schema
from trimtab.store.archive import load_claims
from trimtab.store.calls import report_auxiliary_models
from trimtab.store.checkpoints import find_deepest_checkpoint
from trimtab.store.factory import open_store
from trimtab.store.statistics import compute_totals


def drop_schema(connection):
    schema.metadata.drop_all(connection)
    connection.exec_driver_sql("DROP TABLE alembic_version")


def migrate_to_revision(connection, revision):
    config = Config(attributes={"connection": connection})
    config.set_main_option("script_location", "trimtab.store:migrations")
    command.upgrade(config, revision)


def run_cli(*arguments):
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


def test_a_new_store_and_the_migrations_both_match_the_schema(database):
    with database.write() as connection:
        assert MigrationContext.configure(connection).get_current_revision() == schema.REVISION
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []
        drop_schema(connection)
        migrate_to_revision(connection, "head")
        assert compare_metadata(MigrationContext.configure(connection), schema.metadata) == []
    assert ScriptDirectory(Path(schema.__file__).with_name("migrations")).get_current_head() == schema.REVISION


def test_a_replica_of_the_released_version_can_use_the_current_schema(database):
    with database.write() as connection:
        drop_schema(connection)
        migrate_to_revision(connection, "0006")
        differences = compare_metadata(MigrationContext.configure(connection), schema.metadata)
    new_tables = {difference[1] for difference in differences if difference[0] == "add_table"}
    for difference in differences:
        match difference:
            case ("add_table", table):
                assert {key.column.table for key in table.foreign_keys} <= new_tables
            case ("add_column", _, _, column):
                assert column.nullable or column.server_default
            case ("add_index", index):
                assert not index.unique or index.table in new_tables
            case _:
                pytest.fail(f"A migration may only add tables, columns and indexes: {difference}")


def test_a_store_of_revision_0001_is_migrated_and_becomes_searchable(tmp_path):
    prefix_hash = b"l" * 32
    plan_json = b'{"fold":null,"edits":[{"index":0,"part":0,"text":"cut","reason":"clip"}],"budget":9}'
    rows = {
        "messages": (b"m", "local/", "chat", zstd.compress(b'{"role":"user","content":"The berth is 12."}'), 1.0),
        "links": (prefix_hash, None, 0, b"m", None),
        "plans": (b"p", "local/", zstd.compress(plan_json), 1.0),
        "points": (prefix_hash, b"p", None, None, None, None, False),
    }
    path = tmp_path / "old.db"
    url = f"sqlite:///{path}"
    with sql.create_engine(url, poolclass=sql.NullPool).begin() as connection:
        migrate_to_revision(connection, "0001")
        for table_name, row in rows.items():
            connection.exec_driver_sql(f"INSERT INTO {table_name} VALUES ({', '.join('?' * len(row))})", row)
    original_bytes = path.read_bytes()

    assert run_cli("store", "restore", url).exit_code == 0
    assert "berth is 12" in run_cli("recall", "berth").stdout
    assert path.read_bytes() == original_bytes

    assert "The berth is 12." in run_cli("recall", "berth", "--database", url).stdout
    with closing(open_store(Settings(database=url))) as database, database.read() as connection:
        _, checkpoint = find_deepest_checkpoint(connection, [prefix_hash], Checkpoint())
    assert (checkpoint.plan.edits[0].text, checkpoint.plan.offers_tool, checkpoint.injections) == ("cut", False, ())


def test_revision_0007_resets_the_index_of_inline_reasoning_and_keeps_conversation_names(database):
    first_hash, second_hash = b"\1" * 32, b"\2" * 32
    nodes = [(first_hash, None, b"Hello"), (second_hash, first_hash, b"<think>Hm.</think>Hi")]
    with database.write() as connection:
        drop_schema(connection)
        migrate_to_revision(connection, "0006")
        for position, (prefix_hash, parent, text) in enumerate(nodes):
            body = zstd.compress(b'{"content":"%b"}' % text)
            message_row = {"id": prefix_hash, "scope": "local/", "dialect": "chat", "body": body, "created": 0}
            link_row = {"id": prefix_hash, "parent": parent, "position": position, "message": prefix_hash}
            entry_row = {"link": prefix_hash, "scope": "local/", "passages": b"p", "terms": b"t"}
            connection.execute(schema.messages.insert(), message_row)
            connection.execute(schema.links.insert(), link_row)
            connection.execute(schema.entries.insert(), entry_row)
        connection.exec_driver_sql(
            "INSERT INTO calls (time, scope, conversation, kind, upstream, model, status, action, tokens_received, "
            "tokens_sent, retries, finish, proxy_ms, total_ms) "
            "VALUES (0, 'local/', '010101010101', 'chat', '', '', 200, 'pass', 0, 0, 0, '', 0, 0)"
        )
    database.migrate(create=False)
    with database.read() as connection:
        passages = connection.scalars(sql.select(schema.entries.c.passages).order_by(schema.entries.c.link)).all()
        claims = load_claims(connection, [first_hash, second_hash])[first_hash].claims
    assert passages == [b"p", None]
    assert claims == (Claim("010101010101", is_continued=True),)


def test_revision_0008_retires_the_note_workers_and_keeps_the_other_models(database):
    with database.write() as connection:
        drop_schema(connection)
        migrate_to_revision(connection, "0007")
        for job in ("observer", "summariser"):
            connection.exec_driver_sql(f"INSERT INTO helpers VALUES ('{job}', 'small', NULL, 0, 0, true)")
    database.migrate(create=False)
    assert [(model["job"], model["status"]) for model in database.query(report_auxiliary_models)] == [
        ("summariser", "working")
    ]
    assert database.query(compute_totals)["summaries"] == 0


def test_a_store_of_a_newer_revision_is_rejected(database, open_database):
    with database.write() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(TrimtabError, match="newer Trimtab"):
        open_database()


def test_a_file_that_is_not_a_database_is_named_in_the_error_and_not_modified(tmp_path):
    path = tmp_path / "notes.db"
    path.write_text("my notes" * 100)
    with pytest.raises(TrimtabError, match=r"notes\.db failed: file is not a database"):
        open_store(Settings(database=f"sqlite:///{path}"))
    assert path.read_text() == "my notes" * 100


@pytest.mark.parametrize(
    "url",
    ["postgresql://me:hunter2@127.0.0.1:{}/x", "postgres://me:hunter2@x@127.0.0.1:{}/x", "postgres://me:hunter2/x"],
)
def test_the_error_for_an_unreachable_or_invalid_url_omits_the_password(url, unused_tcp_port):
    result = run_cli("status", "--database", url.format(unused_tcp_port))
    assert result.exit_code == 1
    assert "hunter2" not in result.output
