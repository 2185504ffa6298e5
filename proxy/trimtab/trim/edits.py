"""The three kinds of `Edit`: replacing a duplicate result, shortening an old result, and clipping a large part.

Each replacement says what was removed, and carries the handle that retrieves the original. JSON and tables are
truncated by field, and other text by line.
"""

from collections.abc import Container, Iterator
from itertools import groupby

from trimtab.prompts.analysis import format_action
from trimtab.prompts.plan import DuplicateTarget, Edit, PartLocation
from trimtab.text.documents import parse_document
from trimtab.text.passages import find_error_lines, format_excerpt
from trimtab.text.quoting import truncate_text
from trimtab.text.records import Batch, Document, Tier
from trimtab.text.similarity import DuplicateIndex, DuplicateMatch
from trimtab.trim.context import TrimContext
from trimtab.trim.records import (
    ERROR_SCORE,
    BatchCandidate,
    get_document,
    has_only_records,
    is_file_content,
    list_batch_candidates,
)
from trimtab.trim.relevance import Relevance, compute_decay
from trimtab.trim.selection import Candidate, Group

# Lengths are in characters.
MAX_SMALL_RESULT_LENGTH = 300  # a placeholder for such a result would save almost nothing
MIN_SAVED_LENGTH = 100
PLACEHOLDER_TOKENS = 29

OUTER_PASSAGE_SCORE = 0.005  # for the first and the last passage of a result
PASSAGE_SCORE = 1e-5

MAX_DUPLICATE_PLACEHOLDER_SHARE = 0.75  # of the length of the result that it replaces
MAX_QUOTED_DIFFERENCE_LENGTH = 600  # of the lines that only the later result has; more are listed by line number

MIN_LENGTH_FOR_EXTRACTS = 300  # a shorter clip keeps only its head and its tail
MAX_EXTRACT_COUNT = 50
MAX_ERROR_SCAN_LENGTH = 4_000_000


def can_shorten(context: TrimContext, location: PartLocation) -> bool:
    """Return whether the part at `location` is a large tool result that is not pinned."""
    part = context.get_part(location)
    is_large = len(part.text) > MAX_SMALL_RESULT_LENGTH or bool(part.attachment_tokens)
    return part.call_id is not None and is_large and not context.is_pinned(location)


def replace_duplicates(
    context: TrimContext, replaceable: list[PartLocation], targets: Container[PartLocation]
) -> dict[PartLocation, Edit]:
    """Return placeholders for the results in `replaceable` that duplicate a later result in `targets`.

    A placeholder shows the differences in both directions. It must refer to a result that stays whole, so the caller
    must not edit a result in `targets` that gets no placeholder.
    """
    if not replaceable:
        return {}
    edits: dict[PartLocation, Edit] = {}
    later_results = DuplicateIndex()
    replaceable_set = set(replaceable)
    locations = context.list_parts(replaceable[0][0], len(context.items))
    for text_id, location in reversed(list(enumerate(locations))):
        part = context.get_part(location)
        if not can_shorten(context, location) or part.attachment_tokens:
            continue
        if location in replaceable_set and (match := later_results.find_duplicate(part.text)):
            target = locations[match.original_id]
            text = _format_duplicate_placeholder(context, location, target, match)
            if len(text) < len(part.text) * MAX_DUPLICATE_PLACEHOLDER_SHARE:
                duplicate_of = DuplicateTarget(target[0], match.tier, match.score, target[1])
                edits[location] = Edit(*location, text, "supersede", duplicate_of=duplicate_of)
        if location in targets and location not in edits:
            later_results.add_text(text_id, part.text)
    return edits


def _format_duplicate_placeholder(
    context: TrimContext, location: PartLocation, target: PartLocation, match: DuplicateMatch
) -> str:
    text = context.get_part(location).text
    target_text = context.get_part(target).text
    action = context.actions_by_result.get(target)
    call = f" of {format_action(action, 60)}" if action else ""
    reference = f"the later result{call} ({context.get_handle(target[0])})"
    original = f"Original: {context.get_handle(location[0])}"
    if not (match.differing_spans or match.missing_lines):
        exception = "" if text == target_text else " but for colours and line ends"
        return f"[Trimtab cut this result, as {reference} repeats it{exception}. {original}]"
    lines = [f"[Trimtab cut the lines that this result shares with {reference}. {original}]"]
    if match.differing_spans:
        lines += ["[Only in this result:]", format_excerpt(text, match.differing_spans)]
    if match.missing_lines:
        lines.append(_format_missing_lines(target_text, match.missing_lines))
    return "\n".join(lines)


def _format_missing_lines(target_text: str, line_indexes: list[int]) -> str:
    ranges = []
    for _, run in groupby(enumerate(line_indexes), lambda pair: pair[1] - pair[0]):
        line_numbers = [index + 1 for _, index in run]
        ranges.append(f"{line_numbers[0]}-{line_numbers[-1]}" if len(line_numbers) > 1 else str(line_numbers[0]))
    label = f"Not in this result: {'lines' if len(line_indexes) > 1 else 'line'} {', '.join(ranges)} of the later one"
    target_lines = target_text.split("\n")
    quoted = "\n".join(target_lines[index] for index in line_indexes)
    return f"[{label}:]\n{quoted}" if len(quoted) <= MAX_QUOTED_DIFFERENCE_LENGTH else f"[{label}.]"


def list_result_candidates(
    context: TrimContext, relevance: Relevance, results: list[PartLocation]
) -> Iterator[Candidate]:
    """Yield the fields, error lines and passages of `results`, as candidates for staying in the shortened results."""
    for location in results:
        group = Group(None, location, text=context.get_part(location).text)
        document = get_document(context, location)
        if document:
            # As the title, the text around the fields is charged to the first field that is selected.
            field_group = group._replace(title=document.format_batches([]))
            yield from list_batch_candidates(context, relevance, field_group, document)
        if has_only_records(context, location):
            continue
        can_split_lines = not document or document.main_text or document.wraps_texts
        for candidate in _list_text_candidates(context, relevance, group):
            if can_split_lines or _has_whole_lines(candidate):
                yield candidate


def _list_text_candidates(context: TrimContext, relevance: Relevance, group: Group) -> Iterator[Candidate]:
    text = group.text
    decay = compute_decay(context.get_age(group.location))
    for line in context.get_result_status(group.location).error_lines:
        start = text.index(line)
        yield Candidate(group, line, ERROR_SCORE * decay, span=(start, start + len(line)))
    for candidate in relevance.list_passage_candidates(group, includes_irrelevant=True):
        is_outer = candidate.span and (candidate.span[0] == 0 or candidate.span[1] == len(text))
        candidate.score = (OUTER_PASSAGE_SCORE + PASSAGE_SCORE if is_outer else PASSAGE_SCORE) * decay
        yield candidate


def _has_whole_lines(candidate: Candidate) -> bool:
    text = candidate.group.text
    return all(offset in (0, len(text)) or "\n" in text[offset - 1 : offset + 1] for offset in candidate.span or ())


def shorten_results(context: TrimContext, results: list[PartLocation], selected: list[Candidate]) -> Iterator[Edit]:
    """Yield edits that reduce `results` to what is in `selected`, except where that would save too little."""
    candidates_by_result: dict[PartLocation, list[Candidate]] = {location: [] for location in results}
    for candidate in selected:
        if not candidate.group.section:
            candidates_by_result[candidate.group.location].append(candidate)
    for location, candidates in candidates_by_result.items():
        part = context.get_part(location)
        excerpt = _format_selection(context, location, candidates) if candidates else ""
        if len(part.text) - len(excerpt) < MIN_SAVED_LENGTH and not part.attachment_tokens:
            continue
        if candidates:
            change = "shortened this result"
        elif (document := get_document(context, location)) and document.record_counts:
            change = f"cut this result of {sum(document.record_counts.values()):,} records"
        elif (line_count := part.text.count("\n") + 1) > 1:
            change = f"cut this result of {line_count} lines"
        else:
            change = "cut this result"
        attachments = _format_attachment_suffix(len(part.attachment_tokens))
        header = f"[Trimtab {change}{attachments}. Original: {context.get_handle(location[0])}]"
        yield Edit(*location, f"{header}\n{excerpt}".strip(), "shorten")


def _format_selection(context: TrimContext, location: PartLocation, candidates: list[Candidate]) -> str:
    """Return the fields and the passages of the result at `location` that are among `candidates`."""
    text = context.get_part(location).text
    document = get_document(context, location)
    spans = [candidate.span for candidate in candidates if candidate.span]
    batches = [candidate.batch for candidate in candidates if isinstance(candidate, BatchCandidate)]
    if spans and document and document.header_span:
        spans.append(document.header_span)
    excerpt = format_excerpt(text, spans) if spans else ""
    if not (document and batches) or excerpt == text:
        return excerpt
    fields = document.format_batches(_add_key_batches(document, batches))
    return f"{fields}\n[Excerpts of the original:]\n{excerpt}" if excerpt else fields


def _add_key_batches(document: Document, batches: list[Batch]) -> list[Batch]:
    """Return `batches` and the key fields of their records, without which a value could not be attributed."""
    records = {batch.record for batch in batches}
    return batches + [batch for batch in document.batches if batch.tier is Tier.KEY and batch.record in records]


def clip_part(context: TrimContext, location: PartLocation, share: float, keep_attachments: bool) -> Edit:
    """Return an edit that keeps about `share` of the text at `location`."""
    part = context.get_part(location)
    length = int(len(part.text) * share)
    attachments = "" if keep_attachments else _format_attachment_suffix(len(part.attachment_tokens))
    if length < len(part.text):
        text = clip_text(context, location, part.text, length, attachments)
    else:
        handle = context.get_handle(location[0])
        marker = f"[Trimtab cut this message{attachments} to fit the context window. Original: {handle}]"
        text = f"{part.text}\n{marker}".strip()
    return Edit(*location, text, "clip", keep_attachments)


def clip_text(context: TrimContext, location: PartLocation, text: str, length: int, attachments: str = "") -> str:
    """Return about `length` characters of `text`, which is from the part at `location`, and a truncation marker.

    `attachments` is added to the marker.
    """
    if text == context.get_part(location).text:
        document = get_document(context, location)
    else:
        document = parse_document(text, is_file_content(context, location))
    if document and not context.find_pinned_texts(location):
        fields = _clip_document(context, location, document, length)
        # If not even the header fits, a short clip is only the marker, and a longer one is cut as text.
        if fields or (length <= MIN_LENGTH_FOR_EXTRACTS and context.is_result(location)):
            handle = context.get_handle(location[0])
            marker = f"[Trimtab shortened this data{attachments} to fit the context window. Original: {handle}]"
            return f"{marker}\n{fields}".rstrip("\n")
    return _clip_lines(context, location, text, length, attachments)


def _clip_document(context: TrimContext, location: PartLocation, document: Document, length: int) -> str:
    """Return the fields of `document` that fit in `length`, and a labelled clip of a `main_text` that does not."""
    main_text = document.main_text
    if not main_text or len(main_text.value) <= length:
        return document.truncate(length)
    fields = document.truncate(length // 2)
    if not fields or length - len(fields) <= MIN_LENGTH_FOR_EXTRACTS:
        return document.truncate(length)
    clip = _clip_lines(context, location, main_text.value, length - len(fields), "")
    return f"{fields}\n[Part of the string {main_text.column}, decoded:]\n{clip}"


def _clip_lines(context: TrimContext, location: PartLocation, text: str, length: int, attachments: str) -> str:
    """Return the head and the tail of `text`, and the pins and error lines between those."""
    extracts = ""
    if length > MIN_LENGTH_FOR_EXTRACTS:
        start, end = length // 2, len(text) - length // 3  # a copy of a huge middle would hold the GIL
        lines = [pinned for pinned in context.find_pinned_texts(location) if text.find(pinned, start, end) >= 0]
        lines += find_error_lines(text[start : min(end, start + MAX_ERROR_SCAN_LENGTH)])
        extracts = truncate_text("\n".join(lines[:MAX_EXTRACT_COUNT]), length // 3)
        length -= len(extracts)

    # Each end is cut at a line break if that loses less than a fifth of it.
    head = text[: length * 3 // 5]
    if (line_end := head.rfind("\n")) > len(head) * 0.8:
        head = head[:line_end]
    tail = text[len(text) - length * 2 // 5 :]
    if 0 <= (line_end := tail.find("\n")) < len(tail) * 0.2:
        tail = tail[line_end + 1 :]

    marker = (
        f"[Trimtab cut {len(text) - len(head) - len(tail):,} characters here{attachments} to fit the context window. "
        f"Original: {context.get_handle(location[0])}"
    )
    marker += f". Among them:]\n{extracts}\n[…]" if extracts else "]"
    return "\n".join(filter(None, (head, marker, tail)))


def _format_attachment_suffix(attachment_count: int) -> str:
    if not attachment_count:
        return ""
    return f", and {attachment_count} attached {'file' if attachment_count == 1 else 'files'}"
