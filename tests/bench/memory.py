"""Scores memory extraction on model-labelled messages, and measures the cost of a call that states a rule.

python -m tests.bench.memory messages tests/memory/data/messages.jsonl
python -m tests.bench.memory reversals tests/memory/data/reversals.jsonl
python -m tests.bench.memory conversations DIRECTORY
python -m tests.bench.memory cost
"""

import asyncio
import statistics
import tempfile
import time
from pathlib import Path

import click

from tests.bench.datasets import directory_argument, list_json_files, load_json
from tests.support.histories import generate_prose, make_user_message
from tests.support.memories import SCOPE, find_statements, is_retired_by, list_rules, read_labels
from tests.support.provider import MockProvider, serve_handler
from tests.support.runtime import open_runtime
from trimtab.memory.records import sanitize_text
from trimtab.store.memories import save_memory
from trimtab.store.memory_operations import create_memory
from trimtab.types import Grant

CALL_COUNT = 40
MEMORY_COUNTS = (100, 10_000, 100, 10_000)

file_argument = click.argument("path", type=click.Path(exists=True, path_type=Path))
errors_option = click.option("--errors", "shows_errors", is_flag=True, help="Print each row that is judged wrongly.")


@click.group(help=__doc__)
def main():
    pass


def print_scores(rows, is_expected, is_found, shows_errors):
    found_rows, expected_rows = list(filter(is_found, rows)), list(filter(is_expected, rows))
    correct_count = len(list(filter(is_expected, found_rows)))
    for row in rows:
        if shows_errors and (row in found_rows) != (row in expected_rows):
            click.echo(f"{'wrong ' if row in found_rows else 'missed'} {row}")
    click.echo(f"{len(rows)} rows. Precision: {correct_count} of {len(found_rows)}.")
    click.echo(f"Recall: {correct_count} of {len(expected_rows)}.")


@main.command("messages")
@file_argument
@errors_option
def score_messages(path, shows_errors):
    rows = read_labels(path)
    print_scores(rows, lambda row: row["label"] == "rule", lambda row: list_rules(row["message"]), shows_errors)
    for label in ("rule", "ambiguous", "no"):
        messages = [row["message"] for row in rows if row["label"] == label]
        active_count = sum(bool(list_rules(message)) for message in messages)
        found_count = sum(bool(find_statements([make_user_message(message)])) for message in messages)
        click.echo(f"{label}: {active_count} active and {found_count - active_count} suggested, of {len(messages)}")


@main.command("reversals")
@file_argument
@errors_option
def score_reversals(path, shows_errors):
    rows = read_labels(path)
    print_scores(
        rows, lambda row: row["retires"], lambda row: is_retired_by(row["earlier"], row["later"]), shows_errors
    )


@main.command("conversations")
@directory_argument
def list_statements(directory):
    message_count = 0
    for path in list_json_files(directory):
        messages = load_json(path)["messages"]
        message_count += sum(message["role"] == "user" for message in messages)
        for verdict, text in find_statements(messages):
            click.echo(f"{path.name}  {verdict}  {sanitize_text(text)}")
    click.echo(f"{message_count} user messages")


@main.command("cost")
def measure_cost():
    for memory_count in MEMORY_COUNTS:
        with tempfile.TemporaryDirectory() as directory:
            milliseconds = asyncio.run(measure_calls(Path(directory), memory_count))
        click.echo(
            f"{memory_count:,} memories: {milliseconds:.1f} ms of CPU in the median call, with the mock provider"
        )


async def measure_calls(directory, memory_count):
    provider = MockProvider()
    async with serve_handler(provider.handle) as url:
        with open_runtime(provider, directory, upstream=url, window=128_000) as proxy:
            return await measure_median_call(proxy, memory_count)


async def measure_median_call(proxy, memory_count):
    proxy.grant = Grant(project="shop")
    with proxy.runtime.database.write_and_notify() as connection:
        for index in range(memory_count):
            text = f"Always check {generate_prose(6, index)} in module{index}."
            save_memory(connection, create_memory(SCOPE, text, "instruction", "saved"))
    durations = []
    for index in range(CALL_COUNT):
        start_time = time.process_time()
        await proxy.send_chat([make_user_message(f"Never check {generate_prose(6, -index).lower()}")])
        await proxy.fetch_metrics()
        durations.append(time.process_time() - start_time)
    return statistics.median(durations) * 1000


if __name__ == "__main__":
    main()
