"""The pages of one call and of one message.

A prompt is not stored, so the call's page rebuilds it from the archived history, the plan and the injections.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any, Literal, NamedTuple

import msgspec
import sqlalchemy as sql
from msgspec.structs import replace

from trimtab.dashboard.context import DashboardContext, PageData, Parameters
from trimtab.errors import NotFoundError
from trimtab.formats.items import Item
from trimtab.formats.jsonbytes import get_path, parse_json_or_none
from trimtab.formats.registry import FORMATS_BY_NAME
from trimtab.handles import HANDLE_BYTES, format_handle
from trimtab.history.hashing import is_cleared
from trimtab.prompts.analysis import format_call_arguments
from trimtab.prompts.continuations import is_tool_offered_by_marker
from trimtab.prompts.injections import (
    CacheSalt,
    CompressedResults,
    Injections,
    InternalToolRound,
    MemoryInjection,
    apply_injections,
    discard_tool_rounds,
)
from trimtab.prompts.plan import Edit, Plan
from trimtab.prompts.tool_selection import find_tool_selection
from trimtab.signals.fingerprints import PromptFingerprint
from trimtab.signals.record import export_record
from trimtab.store.archive import (
    find_hashes_by_prefix,
    find_scopes_by_prefix,
    load_initial_hashes,
    load_message_rows,
    load_prefix_hashes,
    load_static_prefix,
)
from trimtab.store.archived_items import ArchivedItems, parse_archived_item
from trimtab.store.calls import find_adjacent_calls, find_latest_call, get_received_hash, load_call
from trimtab.store.checkpoints import load_injections, load_plan
from trimtab.store.controls import load_overrides
from trimtab.store.database import Database
from trimtab.text.notices import remove_notices
from trimtab.text.quoting import truncate_text
from trimtab.types import AccessScope, Override

ROWS_PER_PAGE = 100

# In characters.
MAX_PREVIEW_LENGTH = 120
MAX_RECEIVED_BLOCK_LENGTH = 6000
MAX_SENT_BLOCK_LENGTH = 100_000
MAX_FULL_BLOCK_LENGTH = 2_000_000
SUMMARY_PROBE_LENGTH = 200

_COMPACTED_ITEM = Item(b"", b"", "assistant")  # replaces each message that the plan does not read, so it is not loaded
_INJECTION_LABELS: dict[type, str] = {MemoryInjection: "Memories", CacheSalt: "A cache reset"}


class _Row(NamedTuple):
    """Some consecutive messages of the history, and what was sent in their place."""

    indexes: range
    sent_items: list[Item] | None = None  # None if they were sent unchanged


class _Reason(NamedTuple):
    kind: Literal["cut", "added"]
    text: str


def load_call_details(context: DashboardContext, parameters: Parameters) -> PageData:
    """Load a call, with its history beside its prompt.

    The parameters `from` and `to` select a range of the history instead. With `left_out`, that range is in the history
    as it was before a fork or a rewind was applied. `changes` omits the unchanged messages.
    """
    is_range = bool(parameters["from"])
    with context.database.read() as connection:
        record = load_call(connection, parameters.get_integer("id"))
        last_hash = get_received_hash(record) if is_range and parameters["left_out"] else record.link
        prefix_hashes = load_prefix_hashes(connection, last_hash)
        plan = load_plan(connection, record.plan)
        injections = load_injections(connection, record.added or b"")
        overrides = load_overrides(connection).get(record.conversation, [])
        offers_tool = _is_tool_offered(record, plan, injections)
        data = {
            "call": export_record(record._mapping),
            "scope": record.scope,
            "title": load_title(connection, record.conversation),
            "neighbours": find_adjacent_calls(connection, record),
            "frame": [_export_static_item(*row) for row in load_static_prefix(connection, record.frame or b"")],
            "steers": export_overrides(context.database, overrides),
            "offers_tool": offers_tool,
        }
    if not prefix_hashes or record.action in ("fallback", "refuse"):  # the prompt cannot be rebuilt
        return data | {"rows": [], "span": None, "changes": 0, "page": 1, "pages": 1}

    items = ArchivedItems(context.database, prefix_hashes)
    pin_ids = {override.position[1]: override.id for override in overrides if override.kind == "pin"}
    if is_range:
        indexes = range(len(items))[parameters.get_integer("from") : parameters.get_integer("to")]
        diff = _PromptDiff(items, prefix_hashes, pin_ids)
        rows = [_Row(range(index, index + 1)) for index in indexes]
        data["span"] = [indexes.start, indexes.stop] if indexes else None
    else:
        injections = _select_injections(injections, len(items))
        injections = injections if offers_tool or find_tool_selection(injections) else discard_tool_rounds(injections)
        diff = _PromptDiff(items, prefix_hashes, pin_ids, plan, injections, int.from_bytes(record.cleared or b""))
        rows = diff.build_rows()
        data["span"] = None

    changed_rows = [row for row in rows if row.sent_items is not None]
    if parameters["changes"] and changed_rows:
        rows = changed_rows
    page_count = max(math.ceil(len(rows) / ROWS_PER_PAGE), 1)
    page_number = min(max(parameters.get_integer("page", 1 if is_range else page_count), 1), page_count)
    # Pages are aligned to the end, because that is the part of a prompt that people usually want.
    end = len(rows) - (page_count - page_number) * ROWS_PER_PAGE
    exported_rows = [diff.export_row(row) for row in rows[max(end - ROWS_PER_PAGE, 0) : end]]
    if record.detour and not is_range:
        exported_rows = _insert_omitted_ranges(exported_rows, record.detour["spans"])
    return data | {"changes": len(changed_rows), "rows": exported_rows, "page": page_number, "pages": page_count}


def _is_tool_offered(record: Any, plan: Plan | None, injections: Injections) -> bool:
    """Return whether the call offered the recall tool. An offer before the first trim is only in its fingerprint."""
    is_offer_stored = bool(plan and plan.offers_tool) or is_tool_offered_by_marker(injections)
    if is_offer_stored and record.kind != "chat":
        return True
    return bool(record.prefix) and msgspec.msgpack.decode(record.prefix, type=PromptFingerprint).offers_tool


def _select_injections(injections: Injections, history_length: int) -> Injections:
    """Return the injections to show. The call's own tool round follows its last message, though it has no echo yet."""
    own_rounds = [
        replace(injection, response_fingerprint=None)
        for injection in injections
        if isinstance(injection, InternalToolRound) and injection.index == history_length
    ]
    return (*(injection for injection in injections if injection.index < history_length), *own_rounds[-1:])


@dataclass
class _PromptDiff:
    """Aligns a call's history, `items`, with the prompt that `plan` and `injections` made from it."""

    items: ArchivedItems
    prefix_hashes: list[bytes]
    pin_ids: dict[bytes, str]  # by prefix hash
    plan: Plan | None = None
    injections: Injections = ()
    cleared_mask: int = 0

    def build_rows(self) -> list[_Row]:
        plan, api_format = self.plan, FORMATS_BY_NAME[self.items.api_format_name]
        compaction = plan.compaction if plan else None
        compacted_indexes: set[int] = set()
        unread_indexes: set[int] = set()
        if compaction:
            compacted_indexes = set(range(compaction.start, compaction.end)) - set(compaction.retained_indexes)
            unread_indexes = compacted_indexes - {compaction.attachments_index}
        items = [_COMPACTED_ITEM if index in unread_indexes else self.items[index] for index in range(len(self.items))]

        sent_items = plan.build_prefix(items, api_format) + items[plan.end_index :] if plan else items
        sent_items = apply_injections(self.injections, sent_items, items, api_format)[0]

        kept_indexes = [index for index in range(len(items)) if index not in compacted_indexes]
        if compaction and api_format.requires_system_first:
            retained_indexes = compaction.retained_indexes
            kept_indexes = [*retained_indexes, *(index for index in kept_indexes if index not in retained_indexes)]
        rows = list(_align_items(items, kept_indexes, sent_items))
        if compaction:
            row_index = next(
                (index for index, row in enumerate(rows) if row.indexes.start >= compaction.end), len(rows)
            )
            rows.insert(row_index, _Row(range(compaction.start, compaction.end), []))
        return rows

    def export_row(self, row: _Row) -> PageData:
        plan, start = self.plan, row.indexes.start
        data = {"from": start, "to": row.indexes.stop, "cleared": False}
        compaction = plan.compaction if plan else None
        if compaction and row.indexes == range(compaction.start, compaction.end) and not row.sent_items:
            return data | {"state": "folded"}
        received = [
            export_archived_message(self.items[index], self.prefix_hashes[index], MAX_RECEIVED_BLOCK_LENGTH)
            | {"pin": self.pin_ids.get(self.prefix_hashes[index])}
            for index in row.indexes
        ]
        if row.sent_items is None:
            # If the agent had cleared a result, the archive may still have the original.
            shows_original = bool(self.cleared_mask >> start & 1) and not is_cleared(self.items[start])
            return data | {"state": "same", "received": received, "cleared": shows_original}
        edits = [edit for edit in (plan.edits if plan else ()) if edit.item_index in row.indexes]
        reasons = [*(_Reason("cut", self._describe_edit(edit)) for edit in edits), *self._describe_additions(row)]
        if plan and any(index in row.indexes for index in plan.stale_thinking):
            reasons.append(_Reason("cut", "Its thinking was bound to a history that has changed"))
        return data | {
            "state": "changed",
            "received": received,
            "sent": [_export_message(item, MAX_SENT_BLOCK_LENGTH) for item in row.sent_items],
            "reasons": [reason._asdict() for reason in dict.fromkeys(reasons)],
            "restorable": bool(edits),
        }

    def _describe_edit(self, edit: Edit) -> str:
        if edit.reason == "shorten":
            return "Shortened: an old result"
        if edit.reason != "supersede":
            return "Clipped: too large to fit"
        duplicate = edit.duplicate_of
        if not duplicate or duplicate.item_index >= len(self.prefix_hashes):
            return "Superseded by a later result"
        handle = format_handle(self.prefix_hashes[duplicate.item_index])
        return f"Superseded by message {duplicate.item_index + 1}, {handle} ({duplicate.tier}, {duplicate.score:.2f})"

    def _describe_additions(self, row: _Row) -> Iterator[_Reason]:
        sent_text = "".join(part.text for item in row.sent_items or () for part in item.parts)
        compaction = self.plan.compaction if self.plan else None
        if compaction and compaction.summary[:SUMMARY_PROBE_LENGTH] in sent_text:
            yield _Reason("added", f"The summary of messages {compaction.start + 1} to {compaction.end}")
        for injection in self.injections:
            if isinstance(injection, InternalToolRound):
                if injection.index in row.indexes or injection.index == row.indexes.start:
                    yield _Reason("added", "The model used the recall tool, which the agent did not see")
            elif isinstance(injection, CompressedResults):
                if injection.index in row.indexes:
                    yield _Reason("cut", "Compressed on arrival")
            elif injection.text and injection.text in sent_text:
                yield _Reason("added", _INJECTION_LABELS.get(type(injection), "Recalled"))


def _align_items(items: list[Item], kept_indexes: list[int], sent_items: list[Item]) -> Iterator[_Row]:
    """Match the `items` at `kept_indexes` with `sent_items`. Items compare by identity, so each match is unique."""
    matcher = SequenceMatcher(None, [items[index] for index in kept_indexes], sent_items, autojunk=False)
    for _, start, end, sent_start, sent_end in matcher.get_opcodes():
        replacements = sent_items[sent_start:sent_end]
        if end - start == len(replacements):
            for index, sent_item in zip(kept_indexes[start:end], replacements, strict=True):
                yield _Row(range(index, index + 1), None if sent_item is items[index] else [sent_item])
        else:
            first_index = kept_indexes[start] if start < len(kept_indexes) else len(items)
            end_index = kept_indexes[end - 1] + 1 if end > start else first_index
            yield _Row(range(first_index, end_index), replacements)


def _insert_omitted_ranges(rows: list[PageData], ranges: Sequence[Sequence[int]]) -> list[PageData]:
    """Add a row for each of `ranges`, which a fork or a rewind omitted. They index the history as the agent sent it."""
    omitted_rows = []
    omitted_count = 0
    for start, end in ranges:
        index = start - omitted_count
        if rows and index >= rows[0]["from"]:
            omitted_rows.append((index, {"state": "left out", "from": start, "to": end}))
        omitted_count += end - start
    # The sort is stable, so an omitted range comes before the message that took its index.
    indexed_rows = [*omitted_rows, *((row["from"], row) for row in rows)]
    return [row for _, row in sorted(indexed_rows, key=lambda pair: pair[0])]


def _export_static_item(api_format_name: str, raw: bytes) -> PageData:
    tools = get_path(parse_json_or_none(raw), "tools")
    if isinstance(tools, str):
        return {"name": "Tools", "text": tools[:MAX_SENT_BLOCK_LENGTH]}
    item = FORMATS_BY_NAME[api_format_name].parse_item(raw)
    if item.schemas:
        return {"name": "Tools", "text": item.schemas.decode()[:MAX_SENT_BLOCK_LENGTH]}
    return {"name": "System prompt", "text": item.message_text[:MAX_SENT_BLOCK_LENGTH]}


def export_overrides(database: Database, overrides: list[Override]) -> list[PageData]:
    """Return the data for `overrides`, which belong to one conversation.

    An override has `lapsed` if the agent has gone back to before it, or if Trimtab may not change the requests.
    """
    if not overrides:
        return []
    latest_call = database.query(lambda connection: find_latest_call(connection, None, overrides[0].conversation))
    return [
        {
            "id": override.id,
            "kind": override.kind,
            "call": override.call,
            "turn": override.turn,
            "message": override.position[1].hex(),
            "away": override.is_off_original_branch,
            "waiting": bool(override.pending_switch),
            "lapsed": not (override.pending_switch or latest_call.detour),
            "preview": load_preview(database, override.position[1]) if override.kind == "pin" else "",
        }
        for override in overrides
    ]


def load_message(context: DashboardContext, parameters: Parameters) -> PageData:
    """Load the message whose prefix hash starts with the parameter `id`."""
    prefix = parameters.get_hash("id")
    matches = []
    if len(prefix) >= HANDLE_BYTES:
        matches = context.database.query(lambda connection: find_hashes_by_prefix(connection, prefix, AccessScope()))
    if not matches:
        raise NotFoundError("There is no such message. Its conversation may have been deleted.")
    items = ArchivedItems(context.database, matches[:1])
    return {
        "message": _export_message(items[0], MAX_FULL_BLOCK_LENGTH),
        "handle": format_handle(matches[0]),
        "scope": context.database.query(lambda connection: find_scopes_by_prefix(connection, matches[0]))[0],
        "time": items.get_archive_time(0),
    }


class _Block(NamedTuple):
    kind: Literal["thinking", "text", "result", "call", "other"]
    label: str
    text: str


def export_archived_message(item: Item, prefix_hash: bytes, max_block_length: int) -> PageData:
    return _export_message(item, max_block_length) | {"link": prefix_hash.hex(), "handle": format_handle(prefix_hash)}


def _export_message(item: Item, max_block_length: int) -> PageData:
    blocks = _list_blocks(item, max_block_length)
    first_block = next((block for block in blocks if block.kind != "thinking"), _Block("text", "", ""))
    preview = f"{first_block.label} {first_block.text}" if first_block.kind == "call" else first_block.text
    return {
        "role": item.role,
        "preview": _format_preview(preview),
        "characters": sum(len(block.text) for block in blocks),
        "blocks": [
            {
                "kind": kind,
                "label": label,
                "text": text[:max_block_length],
                "more": max(len(text) - max_block_length, 0),
            }
            for kind, label, text in blocks
        ],
    }


def _list_blocks(item: Item, max_raw_length: int) -> list[_Block]:
    blocks = []
    if item.thinking or item.signature_bytes:
        blocks.append(_Block("thinking", "Thinking", item.thinking))
    for part in item.parts:
        if part.text or part.call_id:
            blocks.append(
                _Block("text", "", part.text) if part.call_id is None else _Block("result", "Result", part.text)
            )
        blocks += [_Block("other", "Attachment", f"About {tokens:,} tokens") for tokens in part.attachment_tokens]
    blocks += [_Block("call", call.name, format_call_arguments(call)) for call in item.calls]
    if item.opaque_tokens or not blocks:
        blocks.append(_Block("other", "Item", item.raw[:max_raw_length].decode(errors="replace")))
    return blocks


def _format_preview(text: str) -> str:
    """Return the start of `text` on one line."""
    return truncate_text(" ".join(text[: 4 * MAX_PREVIEW_LENGTH].split()), MAX_PREVIEW_LENGTH)


def load_preview(database: Database, prefix_hash: bytes) -> str:
    return str(_export_message(ArchivedItems(database, [prefix_hash])[0], 0)["preview"])


def load_title(connection: sql.Connection, conversation: str) -> str:
    """Return a preview of the last text that the user typed in the initial messages of `conversation`."""
    prefix_hashes = load_initial_hashes(connection, conversation)
    rows = load_message_rows(connection, prefix_hashes)
    for prefix_hash in prefix_hashes:  # newest first
        item = parse_archived_item(rows[prefix_hash])
        if item.role == "user" and (title := _format_preview("".join(remove_notices(item.message_text)))):
            return title
    return ""
