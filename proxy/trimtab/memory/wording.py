"""Classifies one sentence by its wording: does it plainly say that it should last?

It does if it has a marker of duration, is addressed to the agent, and neither limits itself to the present task nor
refers to something that another conversation lacks. Whatever only hints at a convention is a suggestion.
"""

import re
from collections.abc import Iterable
from typing import Literal

from trimtab.memory import patterns
from trimtab.memory.records import DurableKind
from trimtab.text.terms import extract_terms

# A `revocation` is a suggestion that may retire a rule. A `retraction` has no other effect.
type Verdict = Literal["rule", "suggestion", "revocation", "retraction"]

_QUOTATION = re.compile(r"`[^`]*`|\"[^\"]*\"|“[^”]*”|«[^»]*»|「[^」]*」|(?<!\w)'[^']*'(?!\w)")
_EMPHASIS_MARK = re.compile(r"\*+|(?<!\w)_+|_+(?!\w)")
_MISSPELLINGS = {
    "always": re.compile(r"\b(?:allways|alwasy|alwyas|alway|alwys|awlays)\b", re.IGNORECASE),
    "never": re.compile(r"\b(?:nevr|nver|neber|nevre)\b", re.IGNORECASE),
    "from now on": re.compile(r"\b(?:form now on|from now one|from know on|frm now on|fron now on)\b", re.IGNORECASE),
    "you": re.compile(r"(?<![\w-])u(?= )"),
    "remember": re.compile(r"\b(?:remeber|rember|remmeber|remembr|rememeber)\b", re.IGNORECASE),
}


def judge_sentence(sentence: str, *, is_under_rules_heading: bool = False) -> Verdict | None:
    """Return what `sentence` amounts to, or None if it is about the present task only."""
    text = _normalize_sentence(sentence)
    if patterns.QUESTION.search(text) or patterns.UNCERTAIN.search(text) or _is_temporary(text):
        return None
    if patterns.RETRACTION.search(text):
        return "retraction"
    needs_context = patterns.CONTEXT_DEPENDENT.search(text)
    if is_under_rules_heading or _is_stated_to_last(text):
        return "suggestion" if needs_context or patterns.PROGRAM_BEHAVIOR.search(text) else "rule"
    if needs_context:
        return None
    if patterns.REVOCATION.search(text):
        return "revocation"
    is_hint = patterns.HINT.search(text) or patterns.FROM_NOW_ON.search(text) or _match_kind(text)
    return "suggestion" if is_hint else None


def infer_kind(sentence: str) -> DurableKind:
    text = _normalize_sentence(sentence)
    if patterns.ALWAYS.search(text) or patterns.FROM_NOW_ON.search(text) or patterns.OTHER_LANGUAGE_RULE.search(text):
        return "instruction"
    if kind := _match_kind(text):
        return kind
    is_directive = patterns.EACH_TIME.search(text) or patterns.HINT.search(text) or patterns.NAMED_RULE.search(text)
    return "instruction" if is_directive else "fact"


def is_limited_by(sentence: str, earlier_sentences: Iterable[str]) -> bool:
    """Return whether one of `earlier_sentences` may confine the rule in `sentence` to the present task."""
    if is_rules_heading(sentence):
        return False
    return any(
        patterns.TASK_SCOPE.search(earlier) or _may_constrain(sentence, earlier) for earlier in earlier_sentences
    )


def is_rules_heading(line: str) -> bool:
    """Return whether `line`, which introduces a list, says that the list's items should last."""
    text = _normalize_sentence(line)
    has_marker = patterns.FROM_NOW_ON.search(text) or patterns.REQUEST_TO_REMEMBER.search(text)
    return bool(has_marker) and not _is_temporary(text)


def _may_constrain(rule: str, request: str) -> bool:
    """Return whether `rule` may be part of `request`, as "Never retry twice" is after "Add a retry"."""
    if patterns.WIDER_SCOPE.search(rule):
        return False
    if patterns.CREATION_REQUEST.match(request):
        return True
    has_same_subject = not set(extract_terms(rule).tolist()).isdisjoint(extract_terms(request).tolist())
    return bool(patterns.CHANGE_REQUEST.match(request)) and (has_same_subject or bool(patterns.EDIT_LIMIT.search(rule)))


def _is_temporary(text: str) -> bool:
    return bool(patterns.TEMPORARY.search(patterns.CONTRASTED_CLAUSE.sub("", text)))


def _is_stated_to_last(text: str) -> bool:
    if patterns.REQUEST_TO_REMEMBER.search(text) or patterns.OTHER_LANGUAGE_RULE.search(text):
        return True
    condition = patterns.CONDITION.match(text)
    may_be_requirement = (condition or patterns.PROGRAM_ACTION.match(text)) and not patterns.COLLABORATION.search(text)
    if patterns.ALWAYS.search(text) and not may_be_requirement:  # "If the list is empty, always return 0" is one
        return True
    if marker := patterns.FROM_NOW_ON.search(text):
        return bool(patterns.DIRECTIVE.search(_find_marked_clause(text, marker)))
    main_clause = text[condition.end() :].strip() if condition else text
    return bool(patterns.EACH_TIME.search(text) and patterns.DIRECTIVE.match(main_clause))


def _find_marked_clause(text: str, marker: re.Match[str]) -> str:
    """Return the clause that `marker` belongs to, without the marker and without a leading condition."""
    before = patterns.CLAUSE_END.split(text[: marker.start()].removesuffix(", "))[-1] if marker[0][0].isalpha() else ""
    after = text[marker.end() :]
    if not after.strip(" .!") or (before and not text[: marker.start()].endswith(", ")):
        clause = f"{before} {patterns.CLAUSE_END.split(after)[0]}".strip()
        if clause.lower() not in ("so", "and", "but", "please"):
            return clause.replace(" and ", ", ")
    after = after.lstrip(" ,:-")
    condition = patterns.CONDITION.match(after)
    return patterns.CLAUSE_END.split(after[condition.end() :].strip() if condition else after)[0]


def _match_kind(text: str) -> DurableKind | None:
    return next((kind for kind, pattern in patterns.KIND_PATTERNS.items() if pattern.search(text)), None)


def _normalize_sentence(sentence: str) -> str:
    """Return `sentence` without markup and common misspellings. Quoted words are not an instruction."""
    text = _EMPHASIS_MARK.sub("", _QUOTATION.sub("`x`", sentence))
    for word, misspelling in _MISSPELLINGS.items():
        text = misspelling.sub(word, text)
    return text
