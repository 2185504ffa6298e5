"""Finds the statements in a person's message that may become memories. No model is called.

A wrong active memory enters every later conversation, whereas a wrong suggestion costs one click. So whenever the
message gives a reason for doubt, a rule is only suggested.
"""

import re
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from trimtab.errors import TrimtabError
from trimtab.memory.conflicts import compute_statement_id
from trimtab.memory.records import MAX_MEMORY_LENGTH, DurableKind, Memory, MemoryOrigin, MemoryState, sanitize_text
from trimtab.memory.wording import Verdict, infer_kind, is_limited_by, is_rules_heading, judge_sentence
from trimtab.text.terms import extract_terms

MAX_TYPED_LENGTH = 1500  # characters; in a longer message, all but a short first paragraph may have been pasted
MAX_SENTENCE_LENGTH = 300  # characters
MIN_TERM_COUNT = 2  # per sentence
MAX_STATEMENT_COUNT = 16  # per message
STATES: dict[Verdict, MemoryState] = {
    "rule": "current",
    "suggestion": "suggested",
    "revocation": "suggested",
    "retraction": "retired",
}

# A block extends to the last fence, so that a file inside it cannot close it.
_CODE_BLOCK = re.compile(r"^[ \t]*(```|~~~|\"\"\")(?:(?>.*^[ \t]*\1)[`~ \t]*$|.*)", re.DOTALL | re.MULTILINE)
_CODE_PLACEHOLDER = "```"
_PASTED_LINE = re.compile(
    r"\s{4}|\t|\s*(?:[>$%#|{}\[+❯➜]|@@|//|/\*|\d{2,4}[-/:]\d\d|[\w./-]{1,200}:\d+"
    r"|(?:error|warn(?:ing)?|info|debug|hint|fatal)[:\[]|(?-i:ERROR|WARN|INFO|DEBUG|FATAL))",
    re.IGNORECASE,
)
_REQUEST_ABOUT_TEXT = re.compile(
    r"^(?:(?:please|can you|could you) )*(?:translate|proofread|summari[sz]e|rewrite|paraphrase)\b"
    r"|^(?:hi|dear|hello) \w+,\s*$|\bfollowing (?:pieces of )?(?:\w+ )?context\b|^context information\b",
    re.IGNORECASE,
)
# The heading of a list of the user's own remarks. Any other heading may introduce a paste or a specification.
_REMARKS_HEADING = re.compile(
    r"\b(?:things|notes?|points|rules?|conventions?|preferences?|reminders?|feedback|nits|also)\b", re.IGNORECASE
)
_PASTE_HEADING = re.compile(r"\b(?:here|their|his|her|says?|said|from|release|this|these|following)\b", re.IGNORECASE)
_LABEL = re.compile(r"[^:`\"(]{1,60}?(?::(?= )|\uff1a)")
_LIST_MARKER = re.compile(r"\s*(?:[-*•]|\d{1,2}[.)]) ")
_SENTENCE_BOUNDARY = re.compile(r"(?<=[.!?])(?<!e\.g\.)(?<!i\.e\.)(?<!etc\.)(?<! vs\.)\s+|(?<=[。！？])")
_LEADING_FILLER = re.compile(
    r"^(?:(?:ok(?:ay)?|yes|yeah|yep|no(?=,)|also|and|but|so|oh|hey|btw|by the way|fyi|ps|ugh|hmm|anyway|seriously"
    r"|heads up|psa|lol|(?:listen|nice|cool|sorry)(?=[,!:])|(?:i.ve |i )?changed my mind|scratch that"
    r"|(?:correction|update)(?=:)"
    r"|please|pls|plz|dude|omf?g|alright|great|thanks|actually|important|note(?=:)|one more thing)\b[\s,:!.-]*)+",
    re.IGNORECASE,
)
_POLITE_REQUEST = re.compile(
    r"^(?:can|could|would|will) you (?:please )?"
    r"((?:always|never|remember (?:that|my|to always)|make sure (?:to|you) (?:always|never)) .*?"
    r"|.* (?:from now on|going forward|in (?:the )?future))\?*$",
    re.IGNORECASE,
)
_TRAILING_REQUEST = re.compile(r"(?<=[\w)]),? (?:so |now |and )?(?:can|could) you\b", re.IGNORECASE)


class Statement(NamedTuple):
    verdict: Verdict
    text: str


def extract_statements(person_text: str) -> list[Statement]:
    """Return the statements in `person_text`, which is a result of `extract_person_text`."""
    trusted_text, doubtful_text = person_text, ""
    if len(person_text) > MAX_TYPED_LENGTH:
        trusted_text, _, doubtful_text = person_text.partition("\n\n")
        if len(trusted_text) > MAX_SENTENCE_LENGTH or trusted_text.rstrip().endswith(":"):
            trusted_text, doubtful_text = "", person_text
    statements = [*_iter_statements(trusted_text), *_iter_statements(doubtful_text, may_be_pasted=True)]
    return statements[:MAX_STATEMENT_COUNT]


def build_memory(
    scope: str, text: str, kind: DurableKind | None, origin: MemoryOrigin, now: float, end_user: str | None = None
) -> Memory:
    """Return an active memory with the sanitized `text`. If `kind` is None, it is inferred from the wording."""
    sanitized = sanitize_text(text) if len(text) <= MAX_MEMORY_LENGTH else text
    if not 0 < len(sanitized) <= MAX_MEMORY_LENGTH:
        raise TrimtabError(f"A memory's text must have 1 to {MAX_MEMORY_LENGTH:,} characters, got {len(sanitized):,}.")
    return Memory(
        id=compute_statement_id(scope, sanitized, end_user),
        scope=scope,
        kind=kind or infer_kind(sanitized),
        text=sanitized,
        origin=origin,
        time=now,
        end_user=end_user,
    )


def build_stated_memory(scope: str, statement: Statement, now: float, end_user: str | None = None) -> Memory:
    return replace(build_memory(scope, statement.text, None, "said", now, end_user), state=STATES[statement.verdict])


def _iter_statements(text: str, *, may_be_pasted: bool = False) -> Iterator[Statement]:
    """Text that `may_be_pasted` retires nothing, and its rules are only suggested."""
    earlier_sentences: deque[str] = deque(maxlen=MAX_STATEMENT_COUNT)
    for typed_sentence, is_under_rules_heading in _iter_typed_sentences(text):
        if len(typed_sentence) > MAX_SENTENCE_LENGTH:
            continue
        sentence = _TRAILING_REQUEST.split(_POLITE_REQUEST.sub(r"\1", _LEADING_FILLER.sub("", typed_sentence)))[0]
        if sentence.endswith(":") or len(extract_terms(sentence)) < MIN_TERM_COUNT:
            verdict = None
        else:
            verdict = judge_sentence(sentence, is_under_rules_heading=is_under_rules_heading)
        may_be_pasted = may_be_pasted or _has_unknown_label(sentence)
        if may_be_pasted:
            verdict = "suggestion" if verdict == "rule" else None
        elif verdict == "rule" and is_limited_by(typed_sentence, earlier_sentences):
            verdict = "suggestion"
        if verdict:
            yield Statement(verdict, sentence)
        earlier_sentences.append(sentence)


def _iter_typed_sentences(text: str) -> Iterator[tuple[str, bool]]:
    """Yield each sentence outside code blocks and pastes, and whether it is an item in a list of lasting rules."""
    heading = ""
    for line in filter(str.strip, _CODE_BLOCK.sub(_CODE_PLACEHOLDER, text).split("\n")):
        if line == _CODE_PLACEHOLDER:
            heading = ""  # it introduced the block
            continue
        if _PASTED_LINE.match(line):
            if line[0].isspace():
                continue
            return  # the end of an unindented paste cannot be detected
        marker = _LIST_MARKER.match(line)
        is_rules_list = bool(heading) and is_rules_heading(heading)
        if heading and not (is_rules_list or _is_remarks_heading(heading)):
            return
        sentences = _split_sentences(line[marker.end() :] if marker else line)
        for index, sentence in enumerate(sentences):
            yield sentence, is_rules_list and bool(marker) and index == 0
            if _REQUEST_ABOUT_TEXT.search(sentence):
                return
        if sentences and not marker:
            heading = sentences[-1][-MAX_SENTENCE_LENGTH:] if sentences[-1].endswith(":") else ""


def _has_unknown_label(sentence: str) -> bool:
    """Return whether `sentence` starts with a label that may introduce another author's text: "Add this line: …"."""
    label = _LABEL.match(sentence)
    if label is None or is_rules_heading(label[0]) or _is_remarks_heading(label[0]):
        return False
    return judge_sentence(label[0][:-1]) is None


def _is_remarks_heading(heading: str) -> bool:
    return bool(_REMARKS_HEADING.search(heading)) and not _PASTE_HEADING.search(heading)


def _split_sentences(line: str) -> list[str]:
    """A quotation is not split, so that no part of it passes for the user's own words."""
    sentences: list[str] = []
    for piece in _SENTENCE_BOUNDARY.split(line):
        if not (sentence := " ".join(piece.split())):
            continue
        if sentences and sum(map(sentences[-1].count, '"“”')) % 2:
            sentences[-1] += f" {sentence}"
        else:
            sentences.append(sentence)
    return sentences
