"""Runs memory extraction and conflict resolution without a store."""

import json
from dataclasses import replace
from pathlib import Path

from tests.support.histories import make_user_message
from tests.support.trimming import parse_items
from trimtab.memory.authorship import extract_person_text
from trimtab.memory.conflicts import resolve_conflicts
from trimtab.memory.extraction import build_memory, build_stated_memory, extract_statements
from trimtab.memory.index import MemoryIndex

DATA_DIRECTORY = Path(__file__).parent.parent / "memory" / "data"  # model-labelled
SCOPE = "local/shop"


def read_labels(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def make_memory(text, end_user=None, origin="said", **fields):
    return replace(build_memory(SCOPE, text, None, origin, now=0, end_user=end_user), **fields)


def make_index(*memories):
    return MemoryIndex().with_memories(memories)


def find_statements(messages):
    """Return the statements in the Chat `messages`."""
    static_prefix = parse_items([message for message in messages if message["role"] == "system"])
    items = parse_items([message for message in messages if message["role"] != "system"])
    person_texts = (extract_person_text(items, index, static_prefix) for index in range(len(items)))
    return [statement for text in person_texts for statement in extract_statements(text)]


def list_rules(message):
    """Return the sentences of the user's `message` that become active."""
    return [text for verdict, text in find_statements([make_user_message(message)]) if verdict == "rule"]


def is_retired_by(rule, message):
    index = make_index(make_memory(rule))
    return any(
        resolve_conflicts(
            build_stated_memory(SCOPE, statement, now=1), index, is_revocation=statement.verdict == "revocation"
        ).superseded
        for statement in find_statements([make_user_message(message)])
    )
