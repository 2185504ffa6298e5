"""Keeps a section of an AGENTS.md file in step with a project's memories, and leaves the user's own text as it is."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from trimtab.errors import TrimtabError
from trimtab.history.end_users import is_app_user
from trimtab.memory.conflicts import compute_statement_id
from trimtab.memory.records import Memory

START_MARKER = "<!-- trimtab memories -->"
END_MARKER = "<!-- end of trimtab memories -->"
HEADING = "## Remembered"
BYTE_ORDER_MARK = "\ufeff"

_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")  # `splitlines` also splits at form feeds and the like
_LIST_MARKER = re.compile(r"\A(?:[-*+]|\d+[.)]) ")


class AgentsFileUpdate(NamedTuple):
    content: str
    added_texts: list[str]
    removed_texts: list[str]


def format_list_item(memory: Memory) -> str:
    return f"- {memory.text}"


def update_agents_file(content: str, memories: Sequence[Memory]) -> AgentsFileUpdate:
    """Add the active `memories` that `content` lacks. A line is removed only if it is a memory that has since ended."""
    prefix = BYTE_ORDER_MARK if content.startswith(BYTE_ORDER_MARK) else ""
    lines = _LINE.findall(content.removeprefix(prefix))
    newline = (lines[0][len(lines[0].rstrip("\r\n")) :] if lines else "") or "\n"
    memories = [memory for memory in memories if not is_app_user(memory.end_user)]
    present_texts = set(map(_get_line_text, lines))
    active_memories = {memory.text: memory for memory in memories if memory.state == "current"}
    added = [memory for text, memory in active_memories.items() if _get_line_text(text) not in present_texts]
    new_lines = [format_list_item(memory) + newline for memory in added]

    section = _find_section(lines)
    removed_texts: list[str] = []
    if section:
        start, end = section
        removed_lines = [
            line
            for line in lines[start:end]
            if _get_line_text(line) not in active_memories and _has_ended(line, memories)
        ]
        removed_texts = list(map(_get_line_text, removed_lines))
        lines[start:end] = [line for line in lines[start:end] if line not in removed_lines] + new_lines
    elif new_lines:
        if lines and not lines[-1].endswith(("\r", "\n")):
            lines[-1] += newline
        if lines and lines[-1].strip():
            lines.append(newline)
        lines += [START_MARKER + newline, HEADING + newline, newline, *new_lines, END_MARKER + newline]
    return AgentsFileUpdate(prefix + "".join(lines), [memory.text for memory in added], removed_texts)


def _find_section(lines: list[str]) -> tuple[int, int] | None:
    """Return the indexes of the two markers."""
    starts, ends = (
        [index for index, line in enumerate(lines) if line.strip() == marker] for marker in (START_MARKER, END_MARKER)
    )
    if not (starts or ends):
        return None
    if len(starts) != 1 or len(ends) != 1 or starts[0] > ends[0]:
        raise TrimtabError(
            f"The file must have the lines `{START_MARKER}` and `{END_MARKER}` once each, in that order, or neither."
        )
    return starts[0], ends[0]


def _has_ended(line: str, memories: Sequence[Memory]) -> bool:
    """A forgotten memory has no text any more, so it is recognized by its id."""
    text = _get_line_text(line)
    return bool(text) and any(
        memory.id == compute_statement_id(memory.scope, text, memory.end_user)
        if memory.state == "forgotten"
        else memory.state == "superseded" and memory.text == text
        for memory in memories
    )


def _get_line_text(line: str) -> str:
    return _LIST_MARKER.sub("", " ".join(line.split()))
