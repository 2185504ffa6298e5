"""The commands that manage the store."""

import contextlib
import sys
from pathlib import Path

import click

from trimtab.cli.options import (
    OWNER_STORE_FLAGS,
    STORE_FLAGS,
    join_arguments,
    open_database,
    pass_settings,
)
from trimtab.cli.output import show_progress
from trimtab.errors import TrimtabError
from trimtab.settings import Settings
from trimtab.text.display import format_count

_yes_option = click.option("--yes", "-y", is_flag=True, help="Do not ask for confirmation.")


@click.group("store")
def store_group() -> None:
    """Back up, restore, prune or erase stored data."""


@store_group.command("backup")
@click.argument("file", type=click.Path(dir_okay=False, path_type=Path), required=False)
@pass_settings(*STORE_FLAGS)
def write_backup(settings: Settings, file: Path | None) -> None:
    """Copy a snapshot of the whole store to a SQLite FILE. Default: a new file in the directory `backups`."""
    from trimtab.store.maintenance import create_backup

    if file and file.exists():
        raise TrimtabError(f"{file} exists already.")
    with open_database(settings) as database:
        click.echo(f"Copied to {create_backup(database, file)}.")


@store_group.command("restore")
@click.argument("source")
@click.option("--keep-keys", is_flag=True, help="Keep a backup's keys active, even those that were revoked after it.")
@pass_settings(*STORE_FLAGS)
def restore_backup(settings: Settings, source: str, keep_keys: bool) -> None:
    """Copy SOURCE into a new store. SOURCE is a backup, or another store's file, directory or URL.

    With --database postgresql://..., this migrates a SQLite store to PostgreSQL. A backup's keys stay active only if
    they are still active in the store that it was made from.
    """
    from trimtab.admin.actions import restore_store

    with open_database(settings, create=True) as database:
        with show_progress("Copying") as on_progress:
            report = restore_store(settings, database, source, keep_keys, on_progress)
        click.echo(f"Copied to {database.name}.")
    if report.revoked_key_count:
        click.echo(
            f"Revoked {format_count(report.revoked_key_count, 'key')} that the original store does not confirm as "
            "active. Create new keys, or restore into another empty store with --keep-keys."
        )
    if report.unchecked_key_count:
        click.echo(
            f"Kept {format_count(report.unchecked_key_count, 'key')} active. If SOURCE is an old copy, that includes "
            "any that were revoked since: check `trimtab keys list`."
        )


@store_group.command("prune")
@click.option("--days", type=click.IntRange(1, 36_500), required=True, help="The minimum time since the last call.")
@pass_settings(*OWNER_STORE_FLAGS)
def prune_store(settings: Settings, days: int) -> None:
    """Delete the conversations that have had no call for --days days. Memories are kept."""
    from trimtab.store.erasure import prune_conversations

    with open_database(settings) as database:
        deleted_count = prune_conversations(database, days)
        database.purge_deleted_pages(shrink=True)
    click.echo(f"Deleted {format_count(deleted_count, 'conversation')}.")


@store_group.command("erase")
@click.argument("owner")
@_yes_option
@pass_settings(*STORE_FLAGS)
def erase_owner_data(settings: Settings, owner: str, yes: bool) -> None:
    """Delete OWNER's keys, conversations and memories, and all data derived from them. Backups are kept."""
    from trimtab.store.database import validate_owner
    from trimtab.store.erasure import erase_owner, list_owner_scopes

    with open_database(settings) as database:
        valid_owner = validate_owner(owner)
        scopes = database.query(lambda connection: list_owner_scopes(connection, valid_owner))
        if not scopes:
            raise TrimtabError(f"The store has no data of the owner `{owner}`. `trimtab keys list` shows the owners.")
        if not yes:
            click.confirm(f"Permanently erase {owner}, with {format_count(len(scopes), 'project')}?", abort=True)
        erase_owner(database, valid_owner)
        with contextlib.suppress(TrimtabError):
            database.purge_deleted_pages(shrink=True)
    click.echo("Erased.")


@store_group.command("erase-text", short_help="Erase a text, such as a secret, everywhere in the store.")
@click.argument("text", required=False)
@_yes_option
@pass_settings(*STORE_FLAGS)
def erase_stored_text(settings: Settings, text: str | None, yes: bool) -> None:
    """Replace TEXT with asterisks wherever it is stored, now and from now on, and list the backups that contain it.

    Without TEXT, it is read from standard input, which keeps it out of the shell's history and the process list.
    """
    from trimtab.admin.actions import describe_erasure
    from trimtab.store.text_erasure import erase_text

    is_interactive = sys.stdin.isatty()
    if text is None:
        text = click.prompt("Text to erase", hide_input=True) if is_interactive else sys.stdin.read()
    with open_database(settings) as database:
        if is_interactive and not yes:
            click.confirm(f"Permanently erase these {len(text.strip()):,} characters from the whole store?", abort=True)
        click.echo(describe_erasure(erase_text(database, join_arguments([text]))))
