"""JSON and JSON Lines as records.

A decoder alone would lose duplicate keys, escapes and the spelling of numbers. This module therefore walks the outer
containers itself, and uses the standard library's decoder to validate each value and to find its end.
"""

import json
import re
from bisect import bisect_left
from dataclasses import dataclass, field
from itertools import groupby, islice

from trimtab.text.quoting import truncate_text
from trimtab.text.records import (
    ELLIPSIS,
    MAIN_SHARE,
    MAX_FIELD_COUNT,
    MAX_MARGIN_LENGTH,
    MAX_MEDIUM_LENGTH,
    MAX_NAME_LENGTH,
    MAX_SHORT_LENGTH,
    MIN_COLLECTION_SIZE,
    ROOT_RECORD,
    Document,
    Field,
    RecordId,
)

MAX_DEPTH = 16  # a deeper container is one value
MAX_START_ATTEMPTS = 4  # a preamble may contain brackets too
MIN_PARENT_FIELD_COUNT = 3  # the short values that make such a parent a record
MIN_MAP_SIZE = 4  # of an object whose members are records
NUMBER_RUN_LENGTH = 1000  # past `MAX_FIELD_COUNT`, one match counts this many numbers of an array

_START = re.compile(r'(?<![^\s>:])(?:\{\s*+"|\[\s*+[\[{"\d-])')
_SPACE = re.compile(r"[ \t\r\n]*")
_COLON = re.compile(r"[ \t\r\n]*:[ \t\r\n]*")
_NUMBER_RUN = re.compile(rf"(?:,[ \t\r\n]*+-?[0-9][0-9.eE+-]*+){{{NUMBER_RUN_LENGTH}}}")
_LINE_BREAK = re.compile(r"[\r\n][ \t\r\n]*")  # a string cannot contain one
_ENCODED_CONTAINER = re.compile(r'"[\[{]')


def _discard_value(_: object) -> None:
    """Replace a decoded value. This saves memory, and each call lets the interpreter switch threads."""


_VALIDATOR = json.JSONDecoder(object_pairs_hook=_discard_value, parse_int=_discard_value, parse_float=_discard_value)


@dataclass(slots=True)
class _Node:
    length: int = 0  # of the value in its source
    value: str = ""  # the source, unless the node has `children`
    children: list[_Node] | None = None
    brackets: str = ""  # empty for the lines of JSON Lines
    skipped_count: int = 0  # of the members after `children`
    key: str = ""  # with its quotes and its colon
    indent: str = ""  # the whitespace before the key or the value
    closing_indent: str = ""
    field_start: int = 0  # the node contains `fields[field_start:field_end]`
    field_end: int = 0


@dataclass(kw_only=True)
class JsonDocument(Document):
    root: _Node
    nodes_by_record: dict[RecordId, _Node]

    def format_data(self, kept: set[int]) -> str:
        return _format_node(self.root, sorted(kept)) if kept else ""

    def format_lines(self, kept: set[int]) -> dict[RecordId, str]:
        indexes_by_record: dict[RecordId, list[int]] = {}
        for index in sorted(kept):
            indexes_by_record.setdefault(self.fields[index].record, []).append(index)
        lines = {}
        for record, indexes in indexes_by_record.items():
            node = self.nodes_by_record[record]
            lines[record] = _LINE_BREAK.sub("", node.key + _format_node(node, indexes))
        return lines


def parse_json(text: str, keeps_layout: bool) -> JsonDocument | None:
    """Return the JSON that is all of `text` but for short margins, or None.

    With `keeps_layout`, a truncation has the whitespace of `text`. Otherwise it has none, and JSON that is encoded in a
    long string is decoded in place.
    """
    for match in islice(_START.finditer(text, 0, MAX_MARGIN_LENGTH), MAX_START_ATTEMPTS):
        start = match.start()
        try:
            root, end = _Parser(text, keeps_layout).parse_sequence(start)
        except ValueError, RecursionError:
            continue
        if root.children and len(text) - end <= MAX_MARGIN_LENGTH and end - start > len(text) / 2:
            collector = _FieldCollector()
            collector.add_node(root, ROOT_RECORD, "", 0, is_detail=False)
            return JsonDocument(
                fields=collector.fields,
                record_counts=collector.record_counts,
                preamble=text[:start].strip(),
                trailer=text[end:].strip(),
                main_text=_find_main_text(collector.fields, root.length),
                root=root,
                nodes_by_record={ROOT_RECORD: root} | collector.nodes_by_record,
            )
    return None


def _find_main_text(fields: list[Field], document_length: int) -> Field | None:
    longest = max(fields, key=lambda each: len(each.value))
    if longest.value.startswith('"') and len(longest.value) > document_length * MAIN_SHARE:
        return longest._replace(value=_decode_string(longest.value) or longest.value[1:-1])
    return None


def _decode_string(source: str) -> str:
    """Return the value of the JSON string `source`, or an empty string if it has a lone surrogate."""
    value: str = json.loads(source)
    try:
        value.encode()
    except UnicodeEncodeError:
        return ""
    return value


@dataclass
class _Parser:
    """Each method takes the offset of a value in `text`, returns its end, and raises ValueError if it is invalid."""

    text: str
    keeps_layout: bool
    node_count: int = 0

    def parse_sequence(self, start: int) -> tuple[_Node, int]:
        """Parse one container, or several that only whitespace separates."""
        first, end = self._parse_value(start, 0)
        children, skipped_count = [first], 0
        while self.text.startswith(("{", "["), position := self._skip_space(end)):
            try:
                if self.node_count >= MAX_FIELD_COUNT:
                    end = self._skip_value(position)
                    skipped_count += 1
                else:
                    child, end = self._parse_value(position, 1)
                    children.append(child)
            except ValueError:  # the rest is a trailer
                break
        if len(children) + skipped_count == 1:
            return first, end
        return _Node(end - start, children=children, skipped_count=skipped_count), end

    def _parse_value(self, start: int, depth: int) -> tuple[_Node, int]:
        self.node_count += 1
        can_descend = depth < MAX_DEPTH and self.node_count < MAX_FIELD_COUNT
        if can_descend and self.text.startswith(("{", "["), start):
            return self._parse_container(start, depth)
        end = self._skip_value(start)
        node = _Node(end - start, self.text[start:end])
        if can_descend and not self.keeps_layout and node.length > MAX_MEDIUM_LENGTH:
            return self._parse_encoded(node.value, depth) or node, end
        return node, end

    def _parse_encoded(self, source: str, depth: int) -> _Node | None:
        """Return the container that the string `source` encodes, as in an MCP text block, or None."""
        if not _ENCODED_CONTAINER.match(source):
            return None
        parser = _Parser(_decode_string(source).rstrip(), self.keeps_layout, self.node_count)
        try:
            node, end = parser._parse_value(0, depth + 1)
        except ValueError:
            return None
        self.node_count = parser.node_count
        return node if end == len(parser.text) else None

    def _parse_container(self, start: int, depth: int) -> tuple[_Node, int]:
        text = self.text
        is_object = text[start] == "{"
        children: list[_Node] = []
        node = _Node(children=children, brackets="{}" if is_object else "[]")
        # An object goes on for longer, so that a total or a cursor after a huge array is kept.
        max_node_count = MAX_FIELD_COUNT * 2 if is_object else MAX_FIELD_COUNT
        end = start + 1
        while not text.startswith(node.brackets[1], position := self._skip_space(end)):
            if children:
                if not text.startswith(",", position):
                    raise ValueError(f"Expected a comma at offset {position}.")
                end = position + 1
                position = self._skip_space(end)
            value_start = self._skip_key(position) if is_object else position
            if children and self.node_count >= max_node_count:
                node.skipped_count += 1
                end = self._skip_value(value_start)
                while node.skipped_count % NUMBER_RUN_LENGTH == 0 and (run := _NUMBER_RUN.match(text, end)):
                    node.skipped_count += NUMBER_RUN_LENGTH
                    end = run.end()
                continue
            indent = text[end:position]
            child, end = self._parse_value(value_start, depth + 1)
            child.key = text[position:value_start]
            if self.keeps_layout:
                child.indent = indent
            else:
                child.key = child.key.rstrip()
            children.append(child)
        node.length = position + 1 - start
        if self.keeps_layout:
            node.closing_indent = text[end:position]
        if not children:
            return _Node(node.length, node.brackets), position + 1
        return node, position + 1

    def _skip_key(self, start: int) -> int:
        if self.text.startswith('"', start) and (colon := _COLON.match(self.text, self._skip_value(start))):
            return colon.end()
        raise ValueError(f"Expected a key at offset {start}.")

    def _skip_value(self, start: int) -> int:
        return _VALIDATOR.raw_decode(self.text, start)[1]

    def _skip_space(self, start: int) -> int:
        match = _SPACE.match(self.text, start)
        return match.end() if match else start


@dataclass
class _FieldCollector:
    """Divides a tree into records. The members of each outermost collection are records, and the rest is one more."""

    fields: list[Field] = field(default_factory=list)
    record_counts: dict[str, int] = field(default_factory=dict)
    nodes_by_record: dict[RecordId, _Node] = field(default_factory=dict)

    def add_node(self, node: _Node, record: RecordId, path: str, depth: int, is_detail: bool) -> None:
        """Add the fields of `node`. With `is_detail`, its parent has enough short values to be a record."""
        node.field_start = len(self.fields)
        children = node.children
        if not children:
            self.fields.append(Field(record, path, depth, node.key, node.value))
        elif node.brackets == "[]" and node.length <= MAX_SHORT_LENGTH and not node.skipped_count and path:
            value = _format_whole_node(node)
            node.value, node.children = value, None
            self.fields.append(Field(record, path, depth, node.key, value))
        elif record == ROOT_RECORD and _is_collection(node, children, is_detail):
            first_position = self.record_counts.get(path, 0)  # with duplicate keys, two collections have one path
            self.record_counts[path] = first_position + len(children) + node.skipped_count
            for position, child in enumerate(children, first_position):
                self.nodes_by_record[RecordId(position, path)] = child
                self.add_node(child, RecordId(position, path), "", 0, is_detail=True)
        else:
            short_count = sum(not child.children and child.length <= MAX_SHORT_LENGTH for child in children)
            is_detail = is_detail or short_count >= MIN_PARENT_FIELD_COUNT
            for position, child in enumerate(children):
                if child.key:
                    name = truncate_text(child.key[1 : child.key.rindex('"')], MAX_NAME_LENGTH)
                    child_path = f"{path}.{name}" if path else name
                else:  # the values of a row have a column each
                    child_path = f"{path}[]" if path or child.children else f"[{position}]"
                self.add_node(child, record, child_path, depth + 1, is_detail)
        node.field_end = len(self.fields)


def _is_collection(node: _Node, children: list[_Node], is_detail: bool) -> bool:
    if node.skipped_count:
        return True
    if node.brackets == "{}":
        first_keys = {child.children[0].key if child.children else "" for child in children}
        return len(children) >= MIN_MAP_SIZE and len(first_keys) == 1 and "" not in first_keys
    if len(children) >= MIN_COLLECTION_SIZE:
        return True
    lengths = [child.length for child in children]
    return not is_detail and max(lengths) <= sum(lengths) * MAIN_SHARE


def _format_whole_node(node: _Node) -> str:
    if not node.children:
        return node.value
    members = ",".join(f"{child.indent}{child.key}{_format_whole_node(child)}" for child in node.children)
    return f"{node.brackets[0]}{members}{node.closing_indent}{node.brackets[1]}"


def _format_node(node: _Node, kept: list[int]) -> str:
    """Return the value of `node` with only the fields in the sorted list `kept`."""
    if not node.children:
        return node.value

    def has_kept_field(child: _Node) -> bool:
        return bisect_left(kept, child.field_start) < bisect_left(kept, child.field_end)

    members = []
    skipped_count = node.skipped_count
    for is_kept, group in groupby(node.children, has_kept_field):
        run = list(group)
        if is_kept:
            members += [f"{child.indent}{child.key}{_format_node(child, kept)}" for child in run]
            continue
        count = len(run)
        if run[-1] is node.children[-1]:
            count, skipped_count = count + skipped_count, 0
        members.append(run[0].indent + _format_gap(node, count))
    if skipped_count:
        members.append(node.children[-1].indent + _format_gap(node, skipped_count))
    if not node.brackets:
        return "\n".join(members)
    return f"{node.brackets[0]}{','.join(members)}{node.closing_indent}{node.brackets[1]}"


def _format_gap(parent: _Node, member_count: int) -> str:
    return ELLIPSIS if parent.brackets == "{}" else f"{ELLIPSIS}{member_count} more"
