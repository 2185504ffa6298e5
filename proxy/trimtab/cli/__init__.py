"""The `trimtab` command. Each subcommand imports what it needs when it runs, so that `--help` is quick."""

import atexit
import gc
import os
from typing import Any

import click

from trimtab.cli import control, keys, memory, replay, search, serve, setup, status, store
from trimtab.errors import TrimtabError

COMMANDS_BY_SECTION: dict[str, list[click.Command]] = {
    "Start": [serve.run_agent_command, serve.serve_proxy, setup.run_setup, replay.replay_logs],
    "Monitor": [serve.open_dashboard, status.show_status, search.show_duplicates],
    "Search": [search.search_conversations, search.show_messages, memory.memory_group, search.serve_mcp],
    "Control": [control.compact_conversation, control.switch_mode],
    "Maintain": [
        setup.run_doctor,
        setup.write_bundle,
        keys.create_project_url,
        keys.keys_group,
        keys.show_audit_log,
        store.store_group,
        search.update_index,
        setup.print_completion_script,
    ],
}
INTERRUPTED_EXIT_CODE = 130
COMMAND_COLUMN_WIDTH = 10


class _RootGroup(click.Group):
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        atexit.register(gc.freeze)  # the final collection would take a fifth of a short command's time
        return super().__call__(*args, **kwargs)

    def invoke(self, ctx: click.Context) -> Any:
        if os.environ.get("NO_COLOR"):
            ctx.color = False
        elif os.environ.get("FORCE_COLOR"):
            ctx.color = True
        try:
            return super().invoke(ctx)
        except TrimtabError as error:
            raise click.ClickException(str(error)) from error
        except KeyboardInterrupt:
            ctx.exit(INTERRUPTED_EXIT_CODE)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        help_width = formatter.width - COMMAND_COLUMN_WIDTH - 2 * formatter.indent_increment
        for title, commands in COMMANDS_BY_SECTION.items():
            rows = [
                (f"{command.name:<{COMMAND_COLUMN_WIDTH}}", command.get_short_help_str(help_width))
                for command in commands
            ]
            with formatter.section(title):
                formatter.write_dl(rows)


@click.group(
    cls=_RootGroup,
    commands=[command for commands in COMMANDS_BY_SECTION.values() for command in commands],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.version_option(package_name="trimtab")
@click.pass_context
def main(context: click.Context) -> None:
    """Keep any LLM agent inside its context window, with a warm cache and nothing lost."""
    # OpenBLAS threads busy-wait, and the matrices here are small. The agent of `run` must not inherit this.
    if context.invoked_subcommand != "run":
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
