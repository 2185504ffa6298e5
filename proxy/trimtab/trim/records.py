"""Candidates for the fields of results that are JSON or tables, both in a shortened result and in the summary."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from trimtab.formats.items import Item, cache_per_item
from trimtab.prompts.analysis import MAX_TOOL_NAME_LENGTH, format_action
from trimtab.prompts.plan import PartLocation
from trimtab.text.documents import parse_document
from trimtab.text.passages import SCAN_HEAD_LENGTH, find_error_lines
from trimtab.text.quoting import format_code_span, quote_name, truncate_text
from trimtab.text.records import ELLIPSIS, MIN_TEXT_LINES, ROOT_RECORD, Batch, Document, Tier
from trimtab.trim.context import TrimContext
from trimtab.trim.relevance import Relevance, compute_decay
from trimtab.trim.selection import BYTES_PER_TOKEN, Candidate, Group, Section

# Scores per token, on the scale of `relevance`. The user's text has more than the highest.
TIER_DENSITIES = {Tier.KEY: 0.006, Tier.SHORT: 0.001, Tier.MEDIUM: 0.0002, Tier.LONG: 0.00002}
ERROR_SCORE = 1.0  # for a field or a line that says why a call failed
FILE_FACTOR = 0.3  # the model can read a file again, and an edit needs exact lines
AGE_DIVISOR = 4  # data is used later than code is

# Lengths are in characters.
MIN_DOCUMENT_LENGTH = 100  # the summary quotes a shorter result whole
HALF_SCORE_LENGTH = 20_000  # after this much of one result, its further fields score half
MAX_CANDIDATE_LENGTH = 60_000  # of all candidates of one result
MAX_SCORED_LENGTH = 2000  # the facts in a longer batch are not scored
MAX_SOURCE_LENGTH = 4_000_000  # of the newest compacted results; older ones are not parsed
MAX_ARGUMENTS_LENGTH = 80

MIN_RECORD_SHARE = 0.8  # of the fields of a data file
MAX_SHORT_FIELDS_SHARE = 0.25  # of the trim's target; if the short fields need more, the summary has only key fields

_FLAG_VALUES = frozenset(("true", "false", "null", '"text"'))  # the last is the type of an MCP block


@dataclass(eq=False, slots=True, kw_only=True)
class BatchCandidate(Candidate):
    batch: Batch


class _Line(NamedTuple):
    text: str
    density: float  # score per token


def get_document(context: TrimContext, location: PartLocation) -> Document | None:
    """Return the part at `location` as records, or None if it is neither JSON nor a table."""
    documents = _get_document_cache(context.items[location[0]])
    key = (location[1], is_file_content(context, location))
    if key not in documents:
        documents[key] = parse_document(context.get_part(location).text, keeps_layout=key[1])
    return documents[key]


def is_file_content(context: TrimContext, location: PartLocation) -> bool:
    action = context.actions_by_result.get(location)
    return bool(action and any(not access.is_write for access in action.file_accesses))


def has_only_records(context: TrimContext, location: PartLocation) -> bool:
    """Return whether the result at `location` is truncated only by field, because passages would cut its values."""
    if not _is_data_result(context, location) or is_file_content(context, location):
        return False
    if not (document := get_document(context, location)):
        return False
    if not document.main_text:
        return not document.wraps_texts
    is_log = document.main_text.value.count("\n", 0, SCAN_HEAD_LENGTH) >= MIN_TEXT_LINES
    return not (is_log or _is_text_wrapper(document) or context.get_result_status(location).is_failure)


def is_record_lookup(context: TrimContext, location: PartLocation) -> bool:
    """Return whether the summary's records of the result at `location` say all that is useful about its call."""
    action = context.actions_by_result[location]
    if action.kind != "other" or action.is_command or context.get_result_status(location).is_failure:
        return False
    return len(context.get_part(location).text) > MIN_DOCUMENT_LENGTH and has_only_records(context, location)


def count_key_field_tokens(context: TrimContext, results: list[PartLocation]) -> float:
    """Return the tokens that shortened `results` need to keep the key fields of all records, except those of files."""
    token_count = 0.0
    for location in results:
        if has_only_records(context, location) and (document := get_document(context, location)):
            batches = [batch for batch in document.batches if batch.tier is Tier.KEY]
            token_count += context.count_text_tokens(document.format_batches(batches))
    return token_count


def list_batch_candidates(
    context: TrimContext, relevance: Relevance, group: Group, document: Document
) -> Iterator[BatchCandidate]:
    """Yield the fields of `document`, as candidates for staying in the shortened result at `group.location`."""
    weight = _compute_weight(context, group.location, document)
    has_fact_scores = has_only_records(context, group.location)  # otherwise its passages have them
    is_failure = context.get_result_status(group.location).is_failure
    length = 0
    for batch in document.batches if weight else ():
        if length + len(batch.text) > MAX_CANDIDATE_LENGTH:
            return
        score = _compute_density(batch.tier, weight, length) * _estimate_tokens(batch.text)
        is_scored = has_fact_scores and len(batch.text) <= MAX_SCORED_LENGTH
        if is_scored and is_failure and batch.record == ROOT_RECORD and find_error_lines(batch.text):
            score += ERROR_SCORE * weight
        yield BatchCandidate(
            group, batch.text, score, relevance.score_text(batch.text) if is_scored else {}, batch=batch
        )
        length += len(batch.text)


def list_record_candidates(
    context: TrimContext, relevance: Relevance, results: list[PartLocation], target_tokens: float
) -> Iterator[Candidate]:
    """Yield a summary candidate for each record in `results`: one line with its short fields.

    The records of an array or a table are listed under their call. Results that are one record each are listed
    together under their tool, which saves a title for each.
    """
    documents = _find_documents(context, results)
    batches = (batch for document in documents.values() for batch in document.batches)
    short_tokens = sum(len(batch.text) for batch in batches if batch.tier <= Tier.SHORT) / BYTES_PER_TOKEN
    max_tier = Tier.SHORT if short_tokens <= target_tokens * MAX_SHORT_FIELDS_SHARE else Tier.KEY

    lines_by_tool: dict[str, dict[PartLocation, _Line]] = {}
    for location, document in documents.items():
        kept = _select_fields(document, max_tier)
        if not kept:
            continue
        weight = _compute_weight(context, location, document)
        if document.record_counts:
            yield from _list_collection_candidates(context, relevance, location, document, kept, weight)
        else:
            line = _Line(_format_single_record(context, location, document, kept), TIER_DENSITIES[Tier.KEY] * weight)
            lines_by_tool.setdefault(context.actions_by_result[location].tool_name, {})[location] = line
    for tool_name, lines in lines_by_tool.items():
        name = quote_name(truncate_text(tool_name, MAX_TOOL_NAME_LENGTH))
        title = f"Results of {name}, one per line, {len(lines)} in all ({ELLIPSIS} marks missing fields):"
        yield from _list_line_candidates(relevance, min(lines), title, list(lines.values()))


@cache_per_item
def _get_document_cache(_: Item) -> dict[tuple[int, bool], Document | None]:
    """Return the parsed parts of an item, by their index and `keeps_layout`."""
    return {}


def _is_data_result(context: TrimContext, location: PartLocation) -> bool:
    """Return False for the confirmation of a file change or of a to-do list, whose call has the same content."""
    action = context.actions_by_result.get(location)
    return not action or action.kind in ("read", "other")


def _is_data_file(document: Document) -> bool:
    """Return whether `document` is mostly records, unlike a configuration."""
    return sum(field.record != ROOT_RECORD for field in document.fields) >= len(document.fields) * MIN_RECORD_SHARE


def _is_text_wrapper(document: Document) -> bool:
    """Return whether `document` has only flags beside its `main_text`."""
    return bool(document.main_text) and sum(field.value not in _FLAG_VALUES for field in document.fields) == 1


def _compute_weight(context: TrimContext, location: PartLocation, document: Document) -> float:
    """Return the factor for the scores of `document`. It is zero if its fields should not be candidates."""
    if _is_text_wrapper(document) or not _is_data_result(context, location):
        return 0
    decay = compute_decay(context.get_age(location) / AGE_DIVISOR)
    if is_file_content(context, location):
        return decay * FILE_FACTOR if _is_data_file(document) else 0
    return decay


def _compute_density(tier: Tier, weight: float, preceding_length: int) -> float:
    return TIER_DENSITIES[tier] * weight / (1 + preceding_length / HALF_SCORE_LENGTH)


def _estimate_tokens(text: str) -> float:
    return len(text.encode()) / BYTES_PER_TOKEN + 1


def _find_documents(context: TrimContext, results: list[PartLocation]) -> dict[PartLocation, Document]:
    """Return the documents among the newest `results`, oldest first. A repeated result is included once."""
    documents = {}
    seen_results = set()
    total_length = 0
    for location in reversed(results):
        action, text = context.actions_by_result[location], context.get_part(location).text
        key = (action.tool_name, action.summary, text)
        if len(text) <= MIN_DOCUMENT_LENGTH or key in seen_results:
            continue
        seen_results.add(key)
        if (document := get_document(context, location)) and _compute_weight(context, location, document):
            documents[location] = document
            total_length += len(text)
            if total_length > MAX_SOURCE_LENGTH:
                break
    return dict(reversed(documents.items()))


def _select_fields(document: Document, max_tier: Tier) -> set[int]:
    kept: set[int] = set()
    length = 0
    for batch in document.batches:
        length += len(batch.text)
        if batch.tier > max_tier or length > MAX_CANDIDATE_LENGTH:
            break
        kept.update(batch.field_indexes)
    return kept


def _format_single_record(context: TrimContext, location: PartLocation, document: Document, kept: set[int]) -> str:
    """Return the handle and the `kept` fields of `document`, with any arguments that the fields do not show."""
    line = document.format_lines(kept)[ROOT_RECORD]
    arguments = context.actions_by_result[location].summary
    values = {document.fields[index].value.strip('"') for index in kept}
    if not values.issuperset(argument.rpartition("=")[2] for argument in arguments.split()):
        line = f"{truncate_text(arguments, MAX_ARGUMENTS_LENGTH)} → {line}"
    return f"{context.get_handle(location[0])} {line}"


def _list_collection_candidates(
    context: TrimContext,
    relevance: Relevance,
    location: PartLocation,
    document: Document,
    kept: set[int],
    weight: float,
) -> Iterator[Candidate]:
    lines = []
    length = 0
    for record, text in sorted(document.format_lines(kept).items(), key=lambda item: item[0] != ROOT_RECORD):
        if len(document.record_counts) > 1 and record.collection:
            text = f"{record.collection}: {text}"
        lines.append(_Line(text, _compute_density(Tier.KEY, weight, length)))
        length += len(text)
    title = (
        f"Records from {format_action(context.actions_by_result[location], 120)} ({context.get_handle(location[0])}), "
        f"one per line, {sum(document.record_counts.values()):,} in all"
    )
    if header := document.format_header(kept):
        title += f", with the columns {format_code_span(header)}"
    if missing := document.describe_missing_fields(kept):
        title += f", without the {format_code_span(missing)}"
    shown_count = len({document.fields[index].record for index in kept} - {ROOT_RECORD})
    if unlisted_count := sum(document.record_counts.values()) - shown_count:
        title += f", {unlisted_count:,} of them not listed"
    yield from _list_line_candidates(relevance, location, f"{title}:", lines)


def _list_line_candidates(
    relevance: Relevance, location: PartLocation, title: str, lines: list[_Line]
) -> Iterator[Candidate]:
    """Yield `lines` as the passages of one text, so that the summary marks the lines that it omits."""
    group = Group(Section.EXCERPTS, location, title, "".join(f"{line.text}\n" for line in lines), is_fenced=True)
    title_tokens = _estimate_tokens(title) / len(lines)
    start = 0
    for text, density in lines:
        end = start + len(text) + 1
        score = density * (_estimate_tokens(text) + title_tokens)
        yield Candidate(group, group.text[start:end], score, relevance.score_text(text), (start, end))
        start = end
