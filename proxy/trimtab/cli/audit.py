"""Records the commands that can print other owners' text in the audit log."""

import contextlib
import getpass
from typing import Any

import click
import sqlalchemy as sql

from trimtab.errors import StoreError
from trimtab.handles import parse_handle
from trimtab.projects import get_owner
from trimtab.store.archive import find_scopes_by_prefix
from trimtab.store.audit import record_read
from trimtab.store.calls import find_latest_call
from trimtab.store.database import Database

READING_COMMANDS = ("recall", "show", "mcp", "memory", "store backup")  # with their subcommands
EXEMPT_COMMANDS = ("memory workers", "memory import")


def audit_command(database: Database, context: click.Context) -> None:
    """Record the running command if it reads text. Its arguments are omitted, since a query may be a secret."""
    command = context.command_path.removeprefix(context.find_root().command_path).strip()
    if not command.startswith(READING_COMMANDS) or command in EXEMPT_COMMANDS:
        return
    parameters = context.params
    target = parameters.get("conversation") or parameters.get("handle") or ""
    owners = [database.owner] if database.owner else database.query(lambda each: _find_owners(each, context))
    reader = "shell"
    with contextlib.suppress(OSError):  # a container's user may have no name
        reader = f"shell user {getpass.getuser()}"
    try:
        record_read(database, reader, f"trimtab {command} {target}".strip(), owners)
    except StoreError:
        if command != "store backup":  # a store that rejects writes must still be able to produce one
            raise


def _find_owners(connection: sql.Connection, context: click.Context) -> list[str] | None:
    """Return the named owners whose text a command with no owner reads, or None if that may be any."""
    parameters: dict[str, Any] = context.params
    if parameters.get("all_projects") or parameters.get("searches_all"):
        return None
    if parameters.get("project") or context.meta.get("has_default_project") or context.command.name == "mcp":
        return []
    if conversation := parameters.get("conversation"):
        return [get_owner(find_latest_call(connection, None, conversation).scope)]
    if prefix := parse_handle(parameters.get("handle", "").rpartition("..")[2]):
        return list(map(get_owner, find_scopes_by_prefix(connection, prefix))) or None
    return None
