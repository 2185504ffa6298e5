"""What a person is told about a project's memories: which of them a new conversation gets, and what has changed."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import sqlalchemy as sql

from trimtab.memory.changes import MemoryStatus, describe_changes
from trimtab.memory.records import Memory
from trimtab.memory.selection import MemoryBudget, explain_omissions
from trimtab.store.memories import load_durable_memories, load_memory_budget
from trimtab.types import AccessScope


class MemoryReport(NamedTuple):
    memories: list[Memory]  # oldest first
    budget: MemoryBudget | None  # None until the project has had a conversation
    omission_reasons: Mapping[str, str]  # by the id of each active memory that a new conversation does not get

    def describe_selection(self) -> str:
        active_count = sum(memory.state == "current" for memory in self.memories)
        sent_count = active_count - len(self.omission_reasons)
        model = f" with {self.budget.model}" if self.budget and self.budget.model else ""
        noun = "memory" if active_count == 1 else "memories"
        return f"A new conversation{model} gets {sent_count:,} of {active_count:,} active {noun}."


def load_memory_report(connection: sql.Connection, scope: str) -> MemoryReport:
    memories, budget = load_durable_memories(connection, AccessScope(scope)), load_memory_budget(connection, scope)
    return MemoryReport(memories, budget, explain_omissions(memories, budget))


def load_memory_statuses(connection: sql.Connection, access_scope: AccessScope) -> list[MemoryStatus]:
    """Return the memories that a person with `access_scope` may know of. A suggestion has no text here."""
    return [
        MemoryStatus(memory.id, memory.state, memory.text if memory.state in ("current", "superseded") else "")
        for memory in load_durable_memories(connection, access_scope)
        if replace(memory, state="current").is_readable_in(access_scope)
    ]


def describe_memory_changes(connection: sql.Connection, scope: str, old_statuses: Sequence[MemoryStatus]) -> list[str]:
    """Return what has changed since `old_statuses` were loaded, and the commands that act on it."""
    statuses = load_memory_statuses(connection, AccessScope(scope))
    lines = describe_changes(old_statuses, statuses, "`trimtab memory review`")
    changed_statuses = set(statuses).difference(old_statuses)
    if any(status.state == "current" for status in changed_statuses):
        if (report := load_memory_report(connection, scope)).omission_reasons:
            lines.append(f"{report.describe_selection()} `trimtab memory list` says why.")
        lines.append("`trimtab memory forget ID` removes a memory. `trimtab memory write` adds them to AGENTS.md.")
    if any(status.state == "superseded" for status in changed_statuses):
        lines.append("`trimtab memory accept ID` restores a retired memory.")
    return lines


def rank_suggestions(memories: Sequence[Memory]) -> list[Memory]:
    """Return the suggestions among `memories`: the most often repeated first, and then the newest."""
    suggestions = [memory for memory in memories if memory.state == "suggested"]
    return sorted(suggestions, key=lambda memory: (len(memory.sources) or 1, memory.time), reverse=True)
