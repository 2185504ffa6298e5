"""The lines with which `trimtab run` ends: what was remembered, retired and suggested while it ran."""

from collections.abc import Iterable
from typing import NamedTuple

from trimtab.text.display import format_count

MAX_REPORTED_CHANGES = 10

_VERBS = {"current": "Remembered", "superseded": "Retired"}


class MemoryStatus(NamedTuple):
    """A team's server sends these to its members."""

    id: str
    state: str
    text: str


def describe_changes(
    old_statuses: Iterable[MemoryStatus], statuses: Iterable[MemoryStatus], reviewer: str
) -> list[str]:
    """`reviewer` names the command or the page on which the user can accept suggestions."""
    old_states = {status.id: status.state for status in old_statuses}
    changed = [status for status in statuses if status.state != old_states.get(status.id)]
    lines = [f"{_VERBS[state]} m:{memory_id}: {text}" for memory_id, state, text in changed if state in _VERBS]
    if (omitted_count := len(lines) - MAX_REPORTED_CHANGES) > 0:
        lines = [*lines[omitted_count:], f"There are {omitted_count:,} more such changes."]
    if suggestion_count := sum(status.state == "suggested" for status in changed):
        lines.append(f"{reviewer} has {format_count(suggestion_count, 'new suggestion')}.")
    return lines
