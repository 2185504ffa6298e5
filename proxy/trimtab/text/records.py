"""What JSON and tables have in common: records of fields, and the order in which a truncation keeps those.

A value is kept whole, as its source has it, or not at all. `ELLIPSIS` stands for what is missing.
"""

import re
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from trimtab.text.passages import SCAN_HEAD_LENGTH, Span

ELLIPSIS = "…"

# Lengths are in characters.
MAX_MARGIN_LENGTH = 600  # of the text before the data, and of the text after it
MAX_SHORT_LENGTH = 48  # of a value
MAX_SHORT_KEY_LENGTH = 100  # of a value in a column with a `_KEY_NAME`
MAX_MEDIUM_LENGTH = 200
KEY_FIELDS_LENGTH = 100  # of the key fields of an average record, with their names
MAX_BATCH_LENGTH = 400
MAX_NAME_LENGTH = 40  # of a field's name in a notice

MAX_FIELD_COUNT = 30_000  # later records are only counted
MAX_LISTED_NAMES = 8
MIN_COLLECTION_SIZE = 10  # a smaller array may be a detail of its parent, such as the items of an order
MAIN_SHARE = 0.8  # of a container's length; a member this large is what the container wraps
MIN_TEXT_LINES = 5  # a string with this many is a log or a file, and is truncated like one

_KEY_NAME = re.compile(
    r"(?<![a-z])(?:id|key|number|name|title|path|status|state|error|total|amount|price|currency|count)(?![a-z])"
)
_WORD_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")
_EMPTY_VALUES = frozenset(("", '""', "null", "NULL", "[]", "{}"))


class Tier(IntEnum):
    """A truncation keeps one tier of every record before the next tier of any."""

    KEY = 0  # the few short fields that best identify a record and its state
    SHORT = 1
    MEDIUM = 2
    LONG = 3


class RecordId(NamedTuple):
    position: int  # within the collection
    collection: str  # the path of the array, which is empty for a table and for a top-level array


ROOT_RECORD = RecordId(-1, "")  # the fields that are in no collection


class Field(NamedTuple):
    record: RecordId
    column: str  # its path within the record
    depth: int  # of that path
    label: str  # what precedes the value in a truncation, such as `"status":`
    value: str


class Batch(NamedTuple):
    """Fields of one record and one tier, which are kept or removed together."""

    tier: Tier
    record: RecordId
    field_indexes: list[int]
    text: str  # approximately what they add to a truncation


@dataclass(kw_only=True)
class Document(ABC):
    """A parsed text. A `kept` parameter holds indexes into `fields`."""

    fields: list[Field]
    record_counts: dict[str, int]  # by collection, including the records past `MAX_FIELD_COUNT`
    preamble: str = ""
    trailer: str = ""
    header_span: Span | None = None  # of a table's header in the text
    main_text: Field | None = None  # a string that is most of the document, with its value decoded

    @abstractmethod
    def format_data(self, kept: set[int]) -> str:
        """Return the data with only the `kept` fields, and a marker for each omission."""

    @abstractmethod
    def format_lines(self, kept: set[int]) -> dict[RecordId, str]:
        """Return one line for each record that has `kept` fields."""

    def format_header(self, kept: set[int]) -> str:
        """Return the line that names the columns of `format_lines`, if those do not name their own fields."""
        return ""

    @cached_property
    def wraps_texts(self) -> bool:
        """Whether it is mostly a few strings of many lines, such as the files or outputs of one call."""
        values = [field.value for field in self.fields]
        texts = [value for value in values if value.count("\\n", 0, SCAN_HEAD_LENGTH) >= MIN_TEXT_LINES]
        return len(texts) < MIN_COLLECTION_SIZE and sum(map(len, texts)) > sum(map(len, values)) * MAIN_SHARE

    @cached_property
    def batches(self) -> list[Batch]:
        """All fields, in the order in which to keep them."""
        indexes_by_key: defaultdict[tuple[Tier, RecordId], list[int]] = defaultdict(list)
        key_columns = _select_key_columns(self.fields)
        for index, field in enumerate(self.fields):
            indexes_by_key[_get_tier(field, key_columns), field.record].append(index)
        return [batch for key in sorted(indexes_by_key) for batch in self._split_batches(*key, indexes_by_key[key])]

    def format_batches(self, batches: Iterable[Batch]) -> str:
        """Return the document reduced to `batches`, after a notice of what is missing."""
        kept = {index for batch in batches for index in batch.field_indexes}
        missing = "; ".join(filter(None, (self._describe_missing_records(kept), self.describe_missing_fields(kept))))
        notice = f"[Missing: {missing}]" if missing else "[No value is missing]"
        return "\n".join(filter(None, (notice, self.preamble, self.format_data(kept), self.trailer)))

    def truncate(self, max_length: int) -> str:
        """Return the first `batches` that fit in `max_length` when formatted, or an empty string if nothing fits."""
        batch_length = max_length
        while True:
            batches = self._take_batches(batch_length)
            text = self.format_batches(batches)
            if len(text) <= max_length:
                return text
            if not batches:
                return ""
            batch_length = sum(len(batch.text) for batch in batches) * max_length // len(text) - 1

    def describe_missing_fields(self, kept: set[int]) -> str:
        """Return the names of the fields that are missing from records with `kept` fields."""
        records = {ROOT_RECORD, *(self.fields[index].record for index in kept)}
        missing = (field for index, field in enumerate(self.fields) if field.record in records and index not in kept)
        names = dict.fromkeys(field.column or "values" for field in missing)
        return f"{'fields' if len(names) > 1 else 'field'} {_join_names(names)}" if names else ""

    def _describe_missing_records(self, kept: set[int]) -> str:
        records = {self.fields[index].record for index in kept} - {ROOT_RECORD}
        kept_counts = Counter(record.collection for record in records)
        return _join_names(
            [
                f"{count - kept_counts[collection]:,} of {count:,} records{f' in {collection}' if collection else ''}"
                for collection, count in self.record_counts.items()
                if kept_counts[collection] < count
            ]
        )

    def _take_batches(self, length: int) -> list[Batch]:
        batches = []
        for batch in self.batches:
            if len(batch.text) <= length:
                batches.append(batch)
                length -= len(batch.text)
            elif batch.tier < Tier.LONG:  # one very long value does not exclude the long values after it
                break
        return batches

    def _split_batches(self, tier: Tier, record: RecordId, field_indexes: list[int]) -> Iterator[Batch]:
        indexes: list[int] = []
        text = ""
        for index in field_indexes:
            field = self.fields[index]
            if indexes and len(text) + len(field.value) > MAX_BATCH_LENGTH:
                yield Batch(tier, record, indexes, text)
                indexes, text = [], ""
            indexes.append(index)
            text += f"{field.label}{field.value},"
        yield Batch(tier, record, indexes, text)


def _get_tier(field: Field, key_columns: dict[tuple[str, str], int]) -> Tier:
    length = len(field.value)
    if length <= key_columns.get((field.record.collection, field.column), -1):
        return Tier.KEY
    if length <= MAX_SHORT_LENGTH:
        return Tier.SHORT
    return Tier.MEDIUM if length <= MAX_MEDIUM_LENGTH else Tier.LONG


def _select_key_columns(fields: list[Field]) -> dict[tuple[str, str], int]:
    """Return the maximum length of a key field's value, by collection and column."""
    fields_by_collection: defaultdict[tuple[str, bool], list[Field]] = defaultdict(list)
    for field in fields:
        fields_by_collection[field.record.collection, field.record == ROOT_RECORD].append(field)
    return {
        (collection, column): max_length
        for (collection, _), members in fields_by_collection.items()
        for column, max_length in _rank_columns(members)
    }


def _rank_columns(fields: list[Field]) -> Iterator[tuple[str, int]]:
    """Yield the best columns of one collection's `fields` that fit in `KEY_FIELDS_LENGTH`, with their maximum lengths.

    Shallow columns come first. Among those, the first column and those with a `_KEY_NAME` lead, and then the shortest.
    """
    record_count = len({field.record for field in fields})
    fields_by_column: defaultdict[str, list[Field]] = defaultdict(list)
    for field in fields:
        fields_by_column[field.column].append(field)
    ranked = []
    for position, (column, members) in enumerate(fields_by_column.items()):
        name = _WORD_BOUNDARY.sub("_", column.rpartition(".")[2]).lower()
        is_named = position == 0 or bool(_KEY_NAME.search(name))
        max_length = MAX_SHORT_KEY_LENGTH if is_named else MAX_SHORT_LENGTH
        lengths = [len(field.label) + len(field.value) + 1 for field in members if len(field.value) <= max_length]
        if len(lengths) * 2 >= len(members):
            is_empty = all(field.value in _EMPTY_VALUES for field in members)
            rank = members[0].depth + 2 * (not is_named) + 4 * is_empty - (name in ("id", "status", "state"))
            ranked.append((rank, sum(lengths) / record_count, column, max_length))
    total_length = 0.0
    for _, length, column, max_length in sorted(ranked):
        if not total_length or total_length + length <= KEY_FIELDS_LENGTH:
            total_length += length
            yield column, max_length


def _join_names(names: Collection[str]) -> str:
    listed = ", ".join(list(names)[:MAX_LISTED_NAMES])
    return f"{listed} and {len(names) - MAX_LISTED_NAMES:,} more" if len(names) > MAX_LISTED_NAMES else listed
