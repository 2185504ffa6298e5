"""The commands that start a server: `serve`, `run` and `dashboard`."""

import contextlib
import os
import sys
import threading
from functools import partial
from pathlib import Path
from typing import Any

import click
from msgspec.structs import replace

from trimtab.cli.consent import should_disable_compaction
from trimtab.cli.options import STORE_FLAGS, get_settings_source, open_database, pass_settings
from trimtab.settings import ENV_PREFIX, Settings
from trimtab.settings.source import SettingsSource, list_overrides
from trimtab.signals.descriptions import describe_refreshes, describe_relayed_calls, describe_saving
from trimtab.text.display import format_count, format_dollars, format_ratio
from trimtab.text.redaction import redact_urls
from trimtab.upstreams import (
    DEFAULT_UPSTREAM,
    Upstream,
    build_proxy_url,
    find_disabled_upstreams,
    is_loopback,
    load_upstreams,
)

LOOPBACK_HOST = "127.0.0.1"
COMMAND_NOT_FOUND_EXIT_CODE = 127
SIGNAL_EXIT_CODE_BASE = 128


@click.command("serve")
@pass_settings()
def serve_proxy(settings: Settings) -> None:
    """Start the proxy, and print the base URL to give your agent."""
    from trimtab.server.serve import run_server

    upstreams = load_upstreams(settings)

    def print_banner(port: int, new_key: str | None) -> None:
        click.echo(_format_banner(settings, upstreams, port, new_key))

    run_server(settings, get_settings_source(), print_banner)


def _format_banner(settings: Settings, upstreams: dict[str, Upstream], port: int, new_key: str | None) -> str:
    from trimtab.store.factory import get_store_name

    if is_loopback(settings.host):
        key = new_key
        disabled_names = []
    else:
        key = new_key or "KEY"
        disabled_names = sorted(upstream.name for upstream in find_disabled_upstreams(settings, upstreams))
    enabled_names = [name for name in upstreams if name not in (DEFAULT_UPSTREAM, *disabled_names)]
    base_url = build_proxy_url(settings.host, port, key)

    lines = ["Trimtab is running. Give your agent this base URL:", ""]
    if default_upstream := upstreams.get(DEFAULT_UPSTREAM):
        lines += [f"    {base_url}/v1", ""]
        lines.append(
            f"It goes to {redact_urls(default_upstream.api_url)}. For another provider, use {base_url}/NAME/v1."
        )
    else:
        lines += [f"    {base_url}/NAME/v1", ""]
    lines.append(f"NAME is one of: {', '.join(enabled_names)}.")
    if disabled_names:
        lines.append(f"Disabled until `--upstream` or `[upstreams]` names them: {', '.join(disabled_names)}.")
    if key:
        key_notice = "It is shown only this once" if new_key else "KEY was shown at the first start"
        lines.append(f"Beyond loopback, the URL contains a project key. {key_notice}; `trimtab url` creates another.")
    if new_key and settings.credential_upstreams:
        lines.append("This key is in the log, so `lend` does not apply to it. Use `trimtab keys create` for that.")
    lines += ["`trimtab dashboard` shows what it does.", f"Conversations are stored in {get_store_name(settings)}.", ""]
    return "\n".join(lines)


@click.command("run", context_settings={"allow_interspersed_args": False}, short_help="Run an agent through the proxy.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
@click.option("--project", help="The project that this run belongs to. Default: the path of the git root.")
@click.option(
    "--server",
    "server_url",
    metavar="URL",
    envvar="TRIMTAB_SERVER",
    help="Use a team's server, and ask for your key once.",
)
@pass_settings()
def run_agent_command(
    settings: Settings, command: tuple[str, ...], project: str | None, server_url: str | None
) -> None:
    """Run an agent through the proxy: claude, codex, opencode, pi, aider or any other COMMAND.

    Its calls go to the provider that it is configured for, or to --upstream. Without --port, a proxy that this
    command starts listens on any free port.
    """
    from trimtab.agents.process import AgentStartError

    source = get_settings_source()
    try:
        if server_url:
            from trimtab.cli.team_server import run_on_server

            return_code = run_on_server(server_url, source, command, project)
        else:
            return_code = _run_locally(settings, source, command, project)
    except AgentStartError as error:
        click.echo(f"Error: {error}", err=True)
        sys.exit(COMMAND_NOT_FOUND_EXIT_CODE)
    sys.exit(return_code if return_code >= 0 else SIGNAL_EXIT_CODE_BASE - return_code)


def _run_locally(settings: Settings, source: SettingsSource, command: tuple[str, ...], project: str | None) -> int:
    import asyncio

    from trimtab.agents.supervisor import run_agent

    flags = source.flags
    # The config file's upstream and address belong to `trimtab serve`. Only a flag may redirect an agent's API key.
    settings = replace(
        settings, upstream=flags["upstream"], host=flags["host"] or LOOPBACK_HOST, port=flags["port"] or 0
    )
    if warning := settings.describe_ignored_settings():
        click.echo(f"trimtab: {warning}", err=True)  # the proxy's log goes to a file
    policy = partial(should_disable_compaction, settings, source)
    with open_database(settings, create=True) as database:
        result = asyncio.run(run_agent(settings, source, database, command, project, _can_reuse_server(source), policy))
    if result.totals["calls"] or not result.relayed_calls:
        click.echo(f"trimtab: {_format_run_summary(result.totals)}", err=True)
    if result.relayed_calls:
        click.echo(f"trimtab: {describe_relayed_calls(result.relayed_calls)}.", err=True)
    for line in result.memory_changes:
        click.echo(f"trimtab: {line}", err=True)
    return result.return_code


def _can_reuse_server(source: SettingsSource) -> bool:
    """Return whether this run has no setting of its own that a running `trimtab serve` would ignore."""
    proxy_keys = source.flags.keys() - {"upstream", "host", "port", *STORE_FLAGS}
    has_override = any(source.flags[key] or ENV_PREFIX + key.upper() in os.environ for key in proxy_keys)
    return not has_override and source.config_file is None


def _format_run_summary(totals: dict[str, Any]) -> str:
    if not totals["calls"]:
        return "no model calls came through the proxy."
    fields = [
        format_count(totals["calls"], "call"),
        format_count(totals["trims"], "trim"),
        f"{totals['tokens_received']:,} tokens received",
        f"{totals['tokens_sent']:,} sent",
        f"{format_ratio(totals['cached_tokens'], totals['prompt_tokens'])} cached",
    ]
    if totals["summaries"]:
        fields.append(f"{totals['summaries']:,} {'summary' if totals['summaries'] == 1 else 'summaries'}")
    if totals["cost"] is not None and not totals["calls_without_price"]:
        is_estimated = bool(totals["calls_with_estimated_cost"])
        fields.append(format_dollars(totals["cost"], is_estimated))
        if saving := describe_saving(totals):
            fields.append(saving)
    if totals["errors"]:
        fields.append(format_count(totals["errors"], "error"))
    if totals["alerts"]:
        fields.append(format_count(totals["alerts"], "alert"))
    text = f"{', '.join(fields)}."
    refreshes = describe_refreshes(totals)
    return f"{text} {refreshes}." if refreshes else text


@click.command("dashboard")
@click.option("--print-url", is_flag=True, help="Only print a URL that signs in. It contains the admin token.")
@pass_settings("host", "port", *STORE_FLAGS)
def open_dashboard(settings: Settings, print_url: bool) -> None:
    """Open the dashboard, signed in. If no `trimtab serve` is running, serve it until Ctrl-C."""
    from trimtab.server.admin_access import get_admin_token
    from trimtab.server.presence import find_running_server, start_dashboard

    source = get_settings_source()
    with open_database(settings, create=True) as database:
        store_path = database.path
    token = get_admin_token(store_path)
    server_address = find_running_server(store_path)
    if server_address:
        start_dashboard(*server_address, token)

    if print_url:
        host, port = server_address or (settings.host, settings.port)
        # An explicit host or port takes precedence: for a server in a container, it is the published one.
        explicit_keys = {key for layer in list_overrides(source.flags) for key in layer.values}
        if "host" in explicit_keys:
            host = settings.host
        if "port" in explicit_keys:
            port = settings.port
        click.echo(f"{build_proxy_url(host, port)}/dashboard?token={token}")
    elif server_address:
        _open_browser(build_proxy_url(*server_address), store_path)
    else:
        serve_standalone_dashboard(settings, source)


def serve_standalone_dashboard(settings: Settings, source: SettingsSource) -> None:
    """Serve the dashboard on loopback until Ctrl-C. Without --port it takes any free port, so `serve` can start."""
    import asyncio

    from trimtab.dashboard.app import serve_dashboard
    from trimtab.dashboard.context import DashboardContext

    async def serve_forever(context: DashboardContext) -> None:
        async with serve_dashboard(context, LOOPBACK_HOST, source.flags.get("port") or 0) as port:
            await asyncio.to_thread(context.load_groups)  # so that the first page does not wait for the statistics
            _open_browser(build_proxy_url(LOOPBACK_HOST, port), context.database.path)
            click.echo("Press Ctrl-C to stop.", err=True)
            await asyncio.Event().wait()

    with open_database(settings) as database, contextlib.suppress(KeyboardInterrupt):
        asyncio.run(serve_forever(DashboardContext(settings, source, database)))


def _open_browser(base_url: str, store_path: Path) -> None:
    """Print the dashboard's URL, and in a terminal, open it with a ticket instead of the admin token."""
    import webbrowser

    from trimtab.server.admin_access import create_ticket, get_admin_token

    click.echo(f"The dashboard is at {base_url}/dashboard?token={get_admin_token(store_path)}")
    if sys.stdout.isatty():
        url = f"{base_url}/dashboard?token={create_ticket(store_path)}"
        threading.Thread(target=webbrowser.open, args=(url,)).start()  # some browsers block until they are closed
