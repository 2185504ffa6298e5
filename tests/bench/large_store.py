"""Measures the CPU time and the peak memory of the commands that read a whole large store.

    python -m tests.bench.large_store DIRECTORY STORE [--database URL]

If the data directory STORE does not exist, it is created: a tenth of its calls go through the proxy, from the
conversations in DIRECTORY, and their rows are then copied nine times under other hashes. With --database, STORE is
copied into that empty PostgreSQL database and measured there, without the CPU time of the server.
"""

import asyncio
import contextlib
import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import click
import sqlalchemy as sql

from tests.bench.datasets import directory_argument, load_turns
from tests.bench.player import fill_store
from tests.bench.reporting import format_table
from tests.support.proxy import TRIMTAB_EXECUTABLE
from trimtab.settings import Settings
from trimtab.store import schema
from trimtab.store.factory import open_store
from trimtab.store.maintenance import copy_store

COPY_COUNT = 10
LONGEST_CALL_COUNT = 200
# For each table that grows with the calls, the columns that hold hashes or a conversation's id.
HASH_COLUMNS = {
    schema.messages: ("id",),
    schema.links: ("id", "parent", "message", "slot"),
    schema.entries: ("link",),
    schema.plans: ("id",),
    schema.additions: ("id",),
    schema.points: ("link", "plan", "counted_plan", "added"),
    schema.calls: ("conversation", "link", "plan", "frame", "added"),
    schema.cost_parts: ("conversation",),
}
COMMANDS = {
    "A rare word": ("recall", "quarantine"),
    "A common word": ("recall", "error"),
    "A question": ("recall", "why does the theme test fail after the merge"),
    "A regex with matches": ("recall", r"/FAILED \w+/"),
    "A regex with none": ("recall", r"/zebra_\d+ (crossed|waited)/"),
    "The first topics": ("memory", "topics", "list", "--project", "p0"),
}


def remap_hashes(value, copy_index):
    """Return the concatenated hashes in `value`, or a hexadecimal prefix of one, as they are in a copy."""
    if value is None:
        return None
    if isinstance(value, str):
        return remap_hashes(bytes.fromhex(value), copy_index).hex()
    mask = hashlib.sha256(bytes([copy_index])).digest() * (len(value) // schema.HASH_BYTES + 1)
    return (int.from_bytes(value) ^ int.from_bytes(mask[: len(value)])).to_bytes(len(value))


def multiply_rows(store_directory):
    with contextlib.closing(open_store(Settings(data_dir=str(store_directory)))) as database:
        with database.write() as connection:
            connection.connection.driver_connection.create_function("remap_hashes", 2, remap_hashes)
            for table, hash_columns in HASH_COLUMNS.items():
                row_id = sql.literal_column("rowid")
                last_row_id = connection.scalar(sql.select(sql.func.max(row_id)).select_from(table)) or 0
                columns = [column for column in table.c if column is not table.autoincrement_column]
                for copy_index in range(1, COPY_COUNT):
                    values = [
                        sql.func.remap_hashes(column, copy_index) if column.name in hash_columns else column
                        for column in columns
                    ]
                    original_rows = sql.select(*values).where(row_id <= last_row_id).order_by(row_id)
                    connection.execute(table.insert().from_select(columns, original_rows))
        database.purge_deleted_pages(shrink=False)


def measure_command(arguments):
    """Return the CPU seconds and the peak megabytes of one `trimtab` command."""
    with subprocess.Popen([TRIMTAB_EXECUTABLE, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as child:
        error_output = child.stderr.read().decode()
        _, status, usage = os.wait4(child.pid, 0)
    if status and not error_output.startswith("Nothing was found."):
        raise click.ClickException(f"trimtab {' '.join(arguments)} failed: {error_output}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


@click.command(help=__doc__)
@directory_argument
@click.argument("store_directory", metavar="STORE", type=click.Path(path_type=Path))
@click.option("--calls", "call_count", default=98_000, type=click.IntRange(3000))
@click.option("--database", "database_url", metavar="URL")
def main(directory, store_directory, call_count, database_url):
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
    if not store_directory.exists():
        asyncio.run(fill_store(store_directory, load_turns(directory), call_count // COPY_COUNT, LONGEST_CALL_COUNT))
        measure_command(["index", "--data-dir", str(store_directory)])
        multiply_rows(store_directory)
    with tempfile.TemporaryDirectory() as data_directory:
        shutil.copytree(store_directory, data_directory, dirs_exist_ok=True)
        options = ["--data-dir", data_directory]
        if database_url:
            options += ["--database", database_url]
            with (
                contextlib.closing(open_store(Settings(data_dir=data_directory))) as source,
                contextlib.closing(open_store(Settings(data_dir=data_directory, database=database_url))) as target,
            ):
                copy_store(source, target)
        measure_command(["index", *options])  # it also migrates the store
        results = {name: measure_command([*arguments, *options]) for name, arguments in COMMANDS.items()}
    rows = [(name, f"{seconds:.2f} s", f"{megabytes:,.0f} MB") for name, (seconds, megabytes) in results.items()]
    click.echo(format_table(("", "CPU time", "Peak memory"), rows))


if __name__ == "__main__":
    main()
