"""The memories that a model suggests along with a summary: the request for them, and the check of their quotations."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from trimtab.history.reader import History
from trimtab.memory.authorship import extract_person_text, has_text_tool_call
from trimtab.memory.conflicts import compute_statement_id
from trimtab.memory.extraction import MAX_SENTENCE_LENGTH, extract_statements
from trimtab.memory.index import MemoryIndex
from trimtab.memory.records import sanitize_text
from trimtab.text.terms import extract_terms

MAX_SUGGESTION_COUNT = 3
MAX_SUGGESTION_TOKENS = 300  # of all of them
MIN_QUOTE_TERM_COUNT = 2

SUGGESTION_INSTRUCTION = f"""\
After the notes, outside their word limit, you may add up to {MAX_SUGGESTION_COUNT} lines in this form:
MEMORY: "exact quotation" => one sentence that stands alone, in the user's language
Add one only for what later conversations about other tasks will need: a lasting preference or convention (quote the \
user), or a working command to test, build or lint the project (quote your call). Skip what project instructions or \
memories already say. Usually there is none. The notes must be complete without these lines."""

# A line without an arrow is part of the summary, unless it says only "none" or the like.
_LINE = re.compile(
    r"^[^\w\n]*(?:\d[.)] )?\W{0,2}MEMORY\W{0,2}[:\uff1a]\**(?P<content>.*(?:=>|→|⇒|->).*|[^\d\n]{0,12})$\n?",
    re.MULTILINE,
)
_ARROW = re.compile(r"=>|→|⇒|->")
_QUOTATION_MARKS = " \"'`“”„«»「」"
_IGNORED_IN_COMPARISON = re.compile(r"[\s\"'`“”\u2018\u2019\\]+")


type SuggestionHandler = Callable[[Sequence[str]], None]  # receives the lines of `split_suggestion_lines`


class Suggestion(NamedTuple):
    text: str
    quote: str
    message_index: int  # of the message that contains `quote`


def split_suggestion_lines(response_text: str) -> tuple[str, list[str]]:
    """Return the summary in `response_text`, and the content of each line that suggests a memory."""
    return _LINE.sub("", response_text).strip(), [match["content"] for match in _LINE.finditer(response_text)]


def verify_suggestions(lines: Sequence[str], history: History) -> list[Suggestion]:
    """Return the suggestions in `lines` that quote a person, or a call of the model, in `history`."""
    if not lines:
        return []
    sources = [
        (index, _normalize_quote(text))
        for index in range(len(history.items))
        for text in _iter_quotable_texts(history, index)
    ]
    suggestions = []
    for line in lines[: 2 * MAX_SUGGESTION_COUNT]:
        for arrow in reversed(list(_ARROW.finditer(line[: 2 * MAX_SENTENCE_LENGTH]))):  # code has arrows too
            quote, text = line[: arrow.start()].strip(_QUOTATION_MARKS), line[arrow.end() :].strip()
            if (
                len(extract_terms(quote)) < MIN_QUOTE_TERM_COUNT
                or not sanitize_text(text)
                or len(text) > MAX_SENTENCE_LENGTH
            ):
                continue
            normalized_quote = _normalize_quote(quote)
            index = next((index for index, source in reversed(sources) if normalized_quote in source), None)
            if index is not None:
                suggestions.append(Suggestion(text, quote, index))
                break
    return suggestions[:MAX_SUGGESTION_COUNT]


def exclude_known_suggestions(
    suggestions: Sequence[Suggestion], history: History, index: MemoryIndex
) -> list[Suggestion]:
    """Skip those that only reword a memory in `index`, even a dismissed or forgotten one."""
    known_quotes = {_normalize_quote(memory.quote) for memory in index.memories_by_id.values() if memory.quote}
    forgotten_sources = {
        source for memory in index.memories_by_id.values() if memory.state == "forgotten" for source in memory.sources
    }

    def is_known(suggestion: Suggestion) -> bool:
        quote = _normalize_quote(sanitize_text(suggestion.quote))
        if quote in known_quotes or history.prefix_hashes[suggestion.message_index] in forgotten_sources:
            return True
        person_text = extract_person_text(history.items, suggestion.message_index)
        return any(
            compute_statement_id(history.scope, text, history.end_user) in index.memories_by_id
            and (quote in _normalize_quote(text) or _normalize_quote(text) in quote)
            for text in (sanitize_text(statement.text) for statement in extract_statements(person_text))
        )

    return [suggestion for suggestion in suggestions if not is_known(suggestion)]


def _iter_quotable_texts(history: History, index: int) -> Iterator[str]:
    item = history.items[index]
    if item.role != "assistant":
        yield extract_person_text(history.items, index, history.static_prefix, has_tools=history.has_tools)
    elif has_text_tool_call(item):
        yield item.message_text
    else:  # a longer argument is the content of a file
        yield from (value for call in item.calls for _, value in call.arguments if len(value) <= MAX_SENTENCE_LENGTH)


def _normalize_quote(text: str) -> str:
    return _IGNORED_IN_COMPARISON.sub("", text).casefold().rstrip(".!。")
