"""The `replay` command."""

import shlex
import shutil
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click
import platformdirs
from msgspec.structs import replace

from trimtab.cli.options import json_option, pass_settings
from trimtab.cli.output import can_show_menu, echo_json, format_table
from trimtab.cli.serve import serve_standalone_dashboard
from trimtab.errors import TrimtabError
from trimtab.settings import STORE_FILENAME, Settings
from trimtab.settings.source import SQLITE_PREFIX, SettingsSource
from trimtab.text.display import format_datetime, replace_unprintable

if TYPE_CHECKING:
    from trimtab.replay.recording import Recording
    from trimtab.replay.scenario import Scenario

SETTING_FLAGS = (
    *("window", "budget", "threshold", "cache_ttl", "caching"),
    *("pin", "protect", "recall", "strategy", "summariser"),
)
LOGS_PER_AGENT = 3  # that are offered if no file is named


class LogSource(NamedTuple):
    path: Path
    session_id: str | None


@click.command("replay", short_help="Compare the presets with the agent alone, on your own logs or on a demo.")
@click.argument("files", nargs=-1, type=click.Path(exists=True, dir_okay=False, path_type=Path))
@click.option("--demo", is_flag=True, help="Replay a synthetic conversation.")
@click.option("--model", help="Use this model's window and prices. Default: the model in the log.")
@click.option("--session", metavar="ID", help="The session to read from opencode's database. Default: the newest.")
@click.option("--dashboard/--no-dashboard", default=None, help="Open it after the demo. Default: in a terminal.")
@json_option
@pass_settings(*SETTING_FLAGS)
def replay_logs(
    settings: Settings,
    files: tuple[Path, ...],
    demo: bool,
    model: str | None,
    session: str | None,
    dashboard: bool | None,
    as_json: bool,
) -> None:
    """Show what each preset would have cost and lost on your own conversations. Nothing leaves this machine.

    FILES are logs of Claude Code, Codex, Gemini CLI, opencode or pi, or the JSON bodies of requests. With none, the
    newest logs on this machine are offered.
    """
    from trimtab.cli.replay_report import export_report, format_report
    from trimtab.replay.demo import DEMO_WINDOW, create_main_recording
    from trimtab.replay.player import UNIT_PRICE, compute_agent_totals
    from trimtab.replay.scenario import Scenario

    if (files and demo) or (as_json and not (files or demo)):
        raise click.UsageError("Pass either FILES or --demo.")
    if demo:
        settings = replace(settings, window=settings.window or DEMO_WINDOW)
        recordings = [create_main_recording()]
    elif sources := [LogSource(path, session) for path in dict.fromkeys(files)] or _offer_logs():
        recordings = _read_recordings(sources)
    else:
        return
    scenarios = [Scenario.from_recording(recording, settings, model) for recording in recordings]
    has_prices = all(scenario.rules.price for scenario in scenarios)
    if not has_prices:
        for scenario in scenarios:
            scenario.rules = replace(scenario.rules, price=UNIT_PRICE)

    report = export_report(scenarios, compute_agent_totals(scenarios), _play_variants(scenarios), has_prices)
    if as_json:
        echo_json(report)
        return
    click.echo(format_report(report))
    if demo:
        _create_demo_dashboard(opens_dashboard=sys.stdout.isatty() if dashboard is None else dashboard)


def _offer_logs() -> list[LogSource]:
    """List the newest logs on this machine. In a terminal, return the one that the user chooses."""
    from trimtab.replay.discovery import find_newest_logs

    logs = find_newest_logs(LOGS_PER_AGENT)
    if not logs:
        raise click.UsageError(
            "No log of Claude Code, Codex, Gemini CLI, opencode or pi was found. Pass FILES or --demo."
        )
    rows = []
    for number, log in enumerate(logs, start=1):
        arguments = [str(log.path), *(["--session", log.session_id] if log.session_id else [])]
        command = replace_unprintable(f"trimtab replay {shlex.join(arguments)}")
        rows.append(
            {"": str(number), "Updated": format_datetime(log.update_time), "Agent": log.agent, "Command": command}
        )
    click.echo(f"The newest logs on this machine:\n\n{format_table(rows)}\n")
    if not can_show_menu():
        return []
    log = logs[click.prompt("Log to replay", default=1, type=click.IntRange(1, len(logs))) - 1]
    return [LogSource(log.path, log.session_id)]


def _read_recordings(sources: list[LogSource]) -> list[Recording]:
    from trimtab.replay.logs import read_log

    recordings = []
    for path, session_id in sources:
        log = read_log(path, session_id)
        recordings += log.recordings
        for warning in log.warnings:
            click.echo(warning, err=True)
    if not recordings:
        raise TrimtabError("There is nothing to replay.")
    return recordings


def _play_variants(scenarios: list[Scenario]) -> dict[str, dict[str, Any]]:
    from trimtab.replay.player import list_variants
    from trimtab.replay.workers import play_variants

    variants = list_variants(scenarios)
    call_count = len(variants) * sum(len(scenario.recorded_calls) for scenario in scenarios)
    is_hidden = not sys.stderr.isatty()
    with click.progressbar(length=call_count, label="Replaying", file=sys.stderr, hidden=is_hidden) as bar:
        return play_variants(scenarios, variants, bar.update)


def _create_demo_dashboard(opens_dashboard: bool) -> None:
    """Create a separate store and config file for the demo, so that its dashboard cannot change the user's."""
    import asyncio

    import tomlkit

    from trimtab.replay.demo import populate_demo_store

    directory = platformdirs.user_cache_path("trimtab", appauthor=False) / "demo"
    shutil.rmtree(directory, ignore_errors=True)
    asyncio.run(populate_demo_store(str(directory)))
    config_path = directory / "config.toml"
    config_path.write_text(tomlkit.dumps({"data_dir": str(directory)}), "utf-8")
    command = f"trimtab dashboard --config {shlex.quote(str(config_path))}"
    click.echo(f"\nTo see this and four more conversations again: {command}")
    if opens_dashboard:
        source = SettingsSource(str(config_path), {"database": f"{SQLITE_PREFIX}{directory / STORE_FILENAME}"})
        serve_standalone_dashboard(source.load(), source)
