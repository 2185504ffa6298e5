"""Pins the tags, field names and enumerated values of everything that is serialized into the store.

A failure means that existing stores would no longer load, or that the ids of plans and injections would change. To
rename a field or a class, keep its stored name with msgspec's `name=`, `rename=` or `tag=`.
"""

import dataclasses

import msgspec
import pytest
from msgspec.inspect import LiteralType, StructType, Type, type_info

from trimtab.history.conversations import Claim
from trimtab.memory.records import Memory
from trimtab.prompts.injections import CacheSalt, CompressedResults, InternalToolRound, MemoryInjection, TextInjection
from trimtab.prompts.plan import Compaction, DuplicateTarget, Edit, Plan
from trimtab.prompts.tool_selection import ToolSelection
from trimtab.signals.fingerprints import PromptFingerprint
from trimtab.store import schema
from trimtab.store.archive import VersionedClaims
from trimtab.store.calls import AuxiliaryModelStatus
from trimtab.store.memories import Episode, Topic
from trimtab.text.masking import TextFingerprint
from trimtab.tokens.profile import ModelProfile, _StoredModel
from trimtab.types import Override

STORED_FIELDS = {
    Plan: "fold edits stale spoken resumed budget offers_tool notes",
    Compaction: "start cut digest kept carried breaks missing_tokens kept_calls dropped_count has_clipped_instructions",
    Edit: "index part text reason keep_attachments match is_instruction",
    DuplicateTarget: "index tier score part",
    TextInjection: "index text",
    MemoryInjection: "index text ids",
    CacheSalt: "index text",
    ToolSelection: "index text loaded_names catalog_hash",
    InternalToolRound: "index elements echo upstream",
    CompressedResults: "index texts source_indexes",
    Override: "kind scope conversation call at identity turn seams waiting id created",
    VersionedClaims: "claims version",
    Claim: "conversation session end_user request_length is_proof pending_count is_continued",
    PromptFingerprint: """model time link messages plan cuts added offers_tool tools system billing options length
        digest thinking turn wording detour makeup tokens untrimmed tool_selection_id hit writes lifetime
        default_breakpoints has_implicit_cache refresh_time baseline""",
    _StoredModel: "lessons weights spread noise",
    ModelProfile: """window window_until is_window_inferred listed_tokens suspected_truncation suspected_overflow_until
        max_attachments max_attachments_until change_levels max_bytes max_bytes_until accepted accepted_until
        accepted_bytes output_limit counts_output binds_thinking refuses_usage_option refuses_marks
        rejects_tool_addition has_cached cache_held""",
}
STORED_TAGS = {
    TextInjection: "Injection",
    MemoryInjection: "Remembered",
    CacheSalt: "Salt",
    ToolSelection: "ToolSelection",
    InternalToolRound: "Hidden",
    CompressedResults: "CompressedResults",
}
STORED_LITERALS = {
    Edit: "clip shorten supersede",
    Override: "fork pin rewind",
    ModelProfile: "catalogue estimate guess reply server setting",
    Memory: """instruction preference decision fact observation reflection summary mark said saved mcp model
        current superseded retired forgotten""",
}


def iter_nested_types(node):
    """Yield the `msgspec.inspect` node and all the nodes within it."""
    yield node
    for value in msgspec.structs.astuple(node):
        for child in value if isinstance(value, tuple) else [value]:
            if isinstance(child, Type | msgspec.inspect.Field):
                yield from iter_nested_types(child)


def get_class_name(cls):
    return cls.__name__


@pytest.mark.parametrize("cls", STORED_FIELDS, ids=get_class_name)
def test_struct_keeps_its_stored_fields_and_tag(cls):
    struct = type_info(cls)
    assert [field.encode_name for field in struct.fields] == STORED_FIELDS[cls].split()
    assert (struct.tag_field, struct.tag) == (("type", STORED_TAGS[cls]) if cls in STORED_TAGS else (None, None))
    assert not struct.array_like
    assert {node.cls for node in iter_nested_types(struct) if isinstance(node, StructType)} <= STORED_FIELDS.keys()


@pytest.mark.parametrize("cls", STORED_LITERALS, ids=get_class_name)
def test_stored_literal_values_are_still_accepted(cls):
    literals = [node for node in iter_nested_types(type_info(cls)) if isinstance(node, LiteralType)]
    assert {value for literal in literals for value in literal.values} >= set(STORED_LITERALS[cls].split())


@pytest.mark.parametrize(("cls", "table"), [(Topic, schema.topics), (AuxiliaryModelStatus, schema.helpers)])
def test_row_class_has_the_columns_of_its_table(cls, table):
    assert {field.name for field in dataclasses.fields(cls)} == set(table.c.keys())


def test_memories_episodes_and_text_fingerprints_keep_their_stored_fields():
    assert {field.name for field in dataclasses.fields(Memory)} ^ set(schema.memories.c.keys()) == {
        "prefix_hash",
        "revision",
        "link",
    }
    episode_fields = {field.name for field in dataclasses.fields(Episode)}
    assert episode_fields ^ set(schema.episodes.c.keys()) == {"body", "line", "words", "handles"}
    assert set(TextFingerprint._fields) == set(schema.erased_texts.c.keys())
