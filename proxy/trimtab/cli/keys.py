"""The commands that manage keys, and show what admins have read: `url`, `keys` and `audit`."""

import time
from datetime import datetime
from typing import Any

import click

from trimtab.cli.options import (
    OWNER_STORE_FLAGS,
    STORE_FLAGS,
    json_option,
    open_database,
    pass_settings,
    resolve_project,
)
from trimtab.cli.output import echo_json, format_table
from trimtab.errors import TrimtabError
from trimtab.projects import DEFAULT_OWNER, format_scope, is_owner_name
from trimtab.settings import Settings
from trimtab.text.display import format_datetime
from trimtab.upstreams import (
    build_proxy_url,
    describe_disabled_upstream,
    find_disabled_upstreams,
    is_loopback,
    load_upstreams,
)

MAX_LIFETIME_DAYS = 36_500


def _parse_expiry(_context: click.Context, _parameter: click.Parameter, text: str | None) -> float | None:
    """Return the Unix time for a number of days from now, or for the start of a date in local time."""
    if text is None:
        return None
    now = time.time()
    try:
        expires = now + int(text) * 86_400 if text.isdigit() else datetime.fromisoformat(text).timestamp()
    except ValueError, OverflowError:
        raise click.BadParameter(f"expected a number of days or a date such as 2030-12-31, got `{text}`.") from None
    if expires <= now:
        raise click.BadParameter(f"it must be in the future, got `{text}`. A date means the start of that day.")
    if expires > now + MAX_LIFETIME_DAYS * 86_400:
        raise click.BadParameter(f"it must be within the next {MAX_LIFETIME_DAYS:,} days, got `{text}`.")
    return expires


_only_option = click.option(
    "--only", "upstream_name", metavar="NAME", help="Restrict the key to this named upstream, which its /v1 then uses."
)
_expires_option = click.option(
    "--expires", metavar="DAYS|DATE", callback=_parse_expiry, help="When the key stops working. Default: never."
)


@click.command("url")
@click.option("--project", required=True, help="The project that calls to this URL belong to.")
@_only_option
@_expires_option
@pass_settings("host", "port", *OWNER_STORE_FLAGS)
def create_project_url(settings: Settings, project: str, upstream_name: str | None, expires: float | None) -> None:
    """Create a project key, and print a base URL with it. Append /v1 or /NAME/v1."""
    key = _create_project_key(settings, project, upstream_name, None, expires)
    click.echo(build_proxy_url(settings.host, settings.port, key))


def _create_project_key(
    settings: Settings, project: str, upstream_name: str | None, name: str | None, expires: float | None
) -> str:
    from trimtab.store.access import create_key

    if upstream_name:
        upstreams = load_upstreams(settings)
        upstream = upstreams.get(upstream_name)
        if upstream is None:
            raise TrimtabError(f"There is no upstream named `{upstream_name}`. Use one of: {', '.join(upstreams)}.")
        if not is_loopback(settings.host) and upstream in find_disabled_upstreams(settings, upstreams):
            click.echo(describe_disabled_upstream(upstream), err=True)
    with open_database(settings, create=True) as database:
        project, owner = resolve_project(database, project), database.owner or DEFAULT_OWNER
        with database.write() as connection:
            key = create_key(connection, project, upstream_name, owner=owner, name=name, expires=expires)
    prefix, _, remainder = project.partition("/")
    if remainder and owner == DEFAULT_OWNER and is_owner_name(prefix.lower()):
        click.echo(
            f"This key belongs to the owner `{owner}`. For the owner `{prefix}`, add --owner {prefix}.", err=True
        )
    return key


@click.group("keys")
def keys_group() -> None:
    """Create, list or revoke keys."""


@keys_group.command("create")
@click.option("--project", help="The project that the key's calls belong to. Default: default.")
@_only_option
@click.option("--dashboard", is_flag=True, help="Create a key for the owner's view of the dashboard, not for calls.")
@click.option("--admin", is_flag=True, help="Create a key for the whole dashboard on every replica, not for calls.")
@click.option("--name", help="Who or what holds the key. The audit log shows an admin key's name.")
@_expires_option
@pass_settings(*OWNER_STORE_FLAGS)
def create_access_key(
    settings: Settings,
    project: str | None,
    upstream_name: str | None,
    dashboard: bool,
    admin: bool,
    name: str | None,
    expires: float | None,
) -> None:
    """Create a key, and print it. It is shown only this once."""
    from trimtab.store.access import DEFAULT_PROJECT, create_dashboard_key

    if [dashboard, admin, bool(project or upstream_name)].count(True) > 1:
        raise click.UsageError("--dashboard and --admin cannot be used with each other, --project or --only.")
    if not (dashboard or admin):
        click.echo(_create_project_key(settings, project or DEFAULT_PROJECT, upstream_name, name, expires))
        return
    with open_database(settings, create=True) as database:
        if dashboard and not database.owner:
            raise click.UsageError("--dashboard needs an --owner.")
        if admin and database.owner:
            raise click.UsageError("--admin and --owner cannot be used together.")
        with database.write() as connection:
            key = create_dashboard_key(connection, database.owner, name, expires)
    if admin and not name:
        click.echo("This admin key has no --name, so the audit log shows only its id.", err=True)
    click.echo(key)


@keys_group.command("list")
@json_option
@pass_settings(*OWNER_STORE_FLAGS)
def list_access_keys(settings: Settings, as_json: bool) -> None:
    """Show each key's id, project, last use and expiry. The keys themselves are not stored."""
    from trimtab.store.access import export_keys

    with open_database(settings) as database:
        keys = database.query(export_keys)
    if as_json:
        echo_json(keys)
    else:
        for key in keys:
            click.echo(_format_key(key))


def _format_key(key: dict[str, Any]) -> str:
    fields = [key["id"], format_datetime(key["created"])]
    if key["role"] == "admin":
        fields.append("(admin)")
    elif key["role"]:
        fields.append(f"({key['owner']}'s dashboard)")
    else:
        fields.append(format_scope(f"{key['owner']}/{key['project']}"))
    if key["name"]:
        fields.append(f'"{key["name"]}"')
    if key["upstream"]:
        fields.append(f"({key['upstream']} only)")
    fields.append(f"last used {format_datetime(key['last_used'])}" if key["last_used"] else "no recorded use")
    if key["state"] != "active":
        fields.append(f"({key['state']})")
    elif key["expires"]:
        fields.append(f"expires {format_datetime(key['expires'])}")
    return "  ".join(fields)


@keys_group.command("revoke")
@click.argument("key")
@pass_settings(*STORE_FLAGS)
def revoke_access_key(settings: Settings, key: str) -> None:
    """Revoke KEY, which is a key, its id or its URL. The project's conversations are kept."""
    from trimtab.store.access import revoke_key

    with open_database(settings) as database, database.write() as connection:
        revoke_key(connection, key)
    click.echo("Revoked.")


@click.command("audit", short_help="Show which admin has read whose text.")
@click.option("--last", type=click.IntRange(1, 10**9), default=50, help="How many of the latest to list. Default: 50.")
@json_option
@pass_settings(*OWNER_STORE_FLAGS)
def show_audit_log(settings: Settings, last: int, as_json: bool) -> None:
    """Show when an admin read another owner's text, through the dashboard, its API or a command."""
    from trimtab.store.audit import list_reads

    with open_database(settings) as database:
        reads = database.query(lambda connection: list_reads(connection, last))
    if as_json:
        echo_json(reads)
    elif reads:
        click.echo(format_table([_format_read_row(read) for read in reads]))
    else:
        click.echo("No admin has read another owner's text.")


def _format_read_row(read: dict[str, Any]) -> dict[str, str]:
    return {
        "Time": format_datetime(read["time"]),
        "Reader": read["reader"],
        "Through": read["resource"],
        "Owners": ", ".join(read["owners"]),
    }
