"""Terminal output that several commands share."""

import contextlib
import json
import re
import sys
from collections.abc import Callable, Iterator

import click

_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def can_show_menu() -> bool:
    """Return whether a person can read choices on standard output, and answer on standard input."""
    return sys.stdin.isatty() and sys.stdout.isatty()


def echo_json(value: object) -> None:
    click.echo(json.dumps(value, indent=2))


def echo_stored_text(text: str) -> None:
    """Print `text` exactly, except that control characters are escaped for a terminal, which would execute them."""
    if sys.stdout.isatty():
        text = _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], text)
    click.echo(text.encode(), nl=not text.endswith("\n"))


def format_table(rows: list[dict[str, str]]) -> str:
    """Align `rows` in columns, under the keys of the first row."""
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths, strict=True)).rstrip() for line in lines)


@contextlib.contextmanager
def show_progress(label: str) -> Iterator[Callable[[int, int], None]]:
    """Yield a callback that takes a completed count and a total count. Its first call starts a bar on stderr."""
    with contextlib.ExitStack() as stack:
        bar = None

        def update_bar(completed_count: int, total_count: int) -> None:
            nonlocal bar
            if bar is None:
                bar = stack.enter_context(click.progressbar(length=total_count, label=label, file=sys.stderr))
            bar.update(completed_count - bar.pos)

        yield update_bar
