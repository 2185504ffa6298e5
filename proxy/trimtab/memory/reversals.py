"""Whether one statement clearly reverses or retracts another. In any doubt it does not, and both hold.

A statement is parsed into clauses, each a sequence of terms that it affirms or negates.
"""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from trimtab.text.terms import extract_terms, split_words

MIN_ABRIDGED_TERM_COUNT = 4  # a prohibition with so many of a rule's terms may omit one more

type _Terms = tuple[int, ...]

# A project uses one member of each group for one purpose.
_EXCLUSIVE_CHOICES = (
    "tabs spaces",
    "npm pnpm yarn bun",
    "pip uv poetry pipenv conda",
    "pytest unittest",
    "jest vitest mocha",
    "single double",
    "postgres postgresql mysql mariadb sqlite mongodb",
    "camelcase snake_case kebab-case",
    "british american",
    "metric imperial",
    "english german french spanish italian portuguese dutch russian chinese japanese korean",
)
_IMPLIED_BY_CHOICE = "indent indentation two four 2 4"
_ORDER_TERMS = {"before": -1, "after": -2, "without": -3, "unless": -4}  # stop words to search, but not here


def _compile_words(alternatives: str) -> re.Pattern[str]:
    """Compile a pattern that matches any of `alternatives` as whole words."""
    return re.compile(rf"(?<![\w-])(?:{alternatives})(?![\w-])", re.IGNORECASE)


_STOP_WORDS = _compile_words(
    r"always|ever|please|actually|from (?:now|here) on(?: out)?|(?:going|moving) forward|in (?:the )?future|remember"
    r"|make sure|use|using|prefer|must|instead(?! of)|any ?more|longer|now|decided|agreed|switch(?:ed)?|chose"
    r"|let.s(?: go)?|stick|(?:in |for )?(?:this|our) (?:project|repo(?:s|sitory)?\b|code ?base)|here"
    r"|new (?:rule|policy)|folder|directory|need|want|allowed|may|permanently|for good"
)
_RETRACTION_WORDS = _compile_words(
    r"forget|ignore|drop|scrap|disregard|remove|delete|cancel|retire|revoke|take back|said|told|rule|instruction"
    r"|decision|preference|policy|requirement|appl(?:y|ies)|fine|ok(?:ay)?|never|don.?t"
    r"|scratch|ditch|withdraw|lift(?:ed)?|gone|cancell?ed|obsolete|dropp(?:ed|ing)|revoked|void|limit|doesn.t"
)
_NEGATION = _compile_words(r"never|not|no|don.?t|stop|quit|avoid|instead of|rather than")
_CLAUSE_BOUNDARY = re.compile(
    r"[,;:](?: |$)| [-\u2013\u2014] | (?:but|because|and(?= (?:always|never|don.?t)\b))\b| (?=instead of|rather than)",
    re.IGNORECASE,
)
_CONDITION = _compile_words(r"in|for|on|when(?:ever)?|if|unless|except|before|after|inside|under|during")
_OWN_RULE = _compile_words(r"always|never|don.?t|and")
_REPLACEMENT = _compile_words(r"instead(?! of)|switch(?:ed)?|(?<!from )now|changed")
_ADDITIVE_VERB = _compile_words(r"run|add|check|update|include|mention|test|read|support|translate|publish|build")
_SINGLE_VALUE = re.compile(
    r"\b(?:(?:is|port|under|at most|to|of|at) (?:on |at |port )*(?P<number>\d[\d.]*)\b|call me (?P<name>\w+)"
    r"|(?P<style>[\w-]+) (?:style|format)\b)",
    re.IGNORECASE,
)


class _Clause(NamedTuple):
    terms: _Terms
    is_negated: bool
    conditions: frozenset[int]  # those of `terms` that say where or when it applies
    is_rule: bool  # False for what may be only a reason or a remark


def is_superseding(new_text: str, old_text: str) -> bool:
    """Return whether the statement `new_text` restates `old_text`, or clearly reverses it."""
    new, old = _parse_clauses(new_text), _parse_clauses(old_text)
    if not (new and old):
        return False
    if [clause[:2] for clause in new] == [clause[:2] for clause in old]:
        return True
    rules = [clause for clause in old if clause.is_rule]
    reversed_rules = [
        rule for rule in rules if _is_negated_by(rule, new) or _is_replaced(rule, new, new_text, old_text)
    ]
    # The other rules in the same sentence would be lost, unless they only name an alternative: "tabs, never spaces".
    return (
        bool(reversed_rules)
        and all(rule in reversed_rules or len(rule.terms) == 1 for rule in rules[1:])
        and (rules[0] in reversed_rules or len(rules[0].terms) == 1)
    )


def find_retracted_text(retraction: str, texts: Iterable[str]) -> str | None:
    """Return the only one of `texts` that has every term of the subject of `retraction`, or that has no other."""
    clauses = _parse_clauses(_RETRACTION_WORDS.sub("", retraction))
    if not clauses:
        return None
    subject = frozenset(clauses[0].terms)
    terms_by_text = {text: _collect_terms(_parse_clauses(text)) for text in texts}
    matches = [text for text, terms in terms_by_text.items() if subject <= terms]
    if len(matches) > 1:
        matches = [text for text in matches if subject == terms_by_text[text]]
    return matches[0] if len(matches) == 1 else None


def list_related_terms(text: str) -> frozenset[int]:
    """Return search terms, of which a statement that `text` reverses or retracts has at least one."""
    terms = frozenset(extract_terms(text).tolist())
    return terms.union(*(group for group in _EXCLUSIVE_TERM_GROUPS if not terms.isdisjoint(group)))


def _is_negated_by(rule: _Clause, new: tuple[_Clause, ...]) -> bool:
    """A prohibition also reverses a narrower rule: "never use mocks" after "always use mocks in unit tests"."""
    conditions: frozenset[int] = frozenset()
    for index, clause in enumerate(new):
        conditions |= clause.conditions  # "in YAML" also limits the second clause of "spaces in YAML, never tabs"
        if clause.is_negated == rule.is_negated or not conditions.issubset(rule.terms):
            continue
        if clause.terms == rule.terms:
            return True
        other_terms = set(rule.terms) - _collect_terms(new[: index + 1])
        is_subsequence = clause.terms == tuple(term for term in rule.terms if term in clause.terms)
        is_same_object = clause.terms[0] not in rule.conditions
        is_abridged = len(clause.terms) >= MIN_ABRIDGED_TERM_COUNT and len(other_terms) == 1
        if clause.is_negated and is_subsequence and is_same_object and (is_abridged or other_terms <= rule.conditions):
            return True
    return False


def _is_replaced(rule: _Clause, new: tuple[_Clause, ...], new_text: str, old_text: str) -> bool:
    """Return whether the first clause of `new` differs from `rule` only in a choice of which there can be one."""
    clause = new[0]
    added_terms, removed_terms = set(clause.terms) - set(rule.terms), set(rule.terms) - set(clause.terms)
    if clause.is_negated or rule.is_negated or not (added_terms and removed_terms):
        return False
    if _ADDITIVE_VERB.match(_STOP_WORDS.sub("", new_text).strip(" ,")):
        return False
    for group in _EXCLUSIVE_TERM_GROUPS:
        if added_terms & group and removed_terms & group and (added_terms | removed_terms) <= group | _IMPLIED_TERMS:
            return True
    if len(added_terms) > 1 or len(removed_terms) > 1 or len(rule.terms) == 1:
        return False
    if added_terms <= _find_value_terms(new_text) and removed_terms <= _find_value_terms(old_text):
        return True
    return bool(_REPLACEMENT.search(new_text)) and clause.terms[0] == rule.terms[0]


def _find_value_terms(text: str) -> set[int]:
    return {term for match in _SINGLE_VALUE.finditer(text) for term in _list_terms(match[match.lastgroup or 0])}


@lru_cache(maxsize=4096)
def _parse_clauses(text: str) -> tuple[_Clause, ...]:
    """A leading condition, such as "In YAML," becomes the end of the clause that follows it."""
    clauses: list[_Clause] = []
    leading_condition = ""
    for piece in _CLAUSE_BOUNDARY.split(text):
        content = _STOP_WORDS.sub("", piece).strip()
        if not clauses and _CONDITION.match(content):
            leading_condition += f" {content}"
            continue
        if terms := _list_terms(_NEGATION.sub("", content)):
            condition = _CONDITION.search(content)
            leading_terms = _list_terms(leading_condition)
            conditions = frozenset(leading_terms + (_list_terms(content[condition.start() :]) if condition else ()))
            is_negated = len(_NEGATION.findall(content)) % 2 == 1
            is_rule = not clauses or bool(_OWN_RULE.match(piece.strip()))
            clauses.append(_Clause(terms + leading_terms, is_negated, conditions, is_rule))
            leading_condition = ""
    return tuple(clauses)


def _collect_terms(clauses: Iterable[_Clause]) -> frozenset[int]:
    return frozenset(term for clause in clauses for term in clause.terms)


def _list_terms(text: str) -> _Terms:
    """An ASCII word is one term, so that two paths do not match by their directories.

    Other words keep all their terms, since some scripts have no word boundaries.
    """
    terms: list[int] = []
    for word in split_words(text.replace("++", "pp").replace("#", "sharp")):
        word_terms = [_ORDER_TERMS[word.lower()]] if word.lower() in _ORDER_TERMS else extract_terms(word).tolist()
        terms += word_terms[:1] if word.isascii() else word_terms
    return tuple(terms)


_EXCLUSIVE_TERM_GROUPS = tuple(frozenset(_list_terms(choices)) for choices in _EXCLUSIVE_CHOICES)
_IMPLIED_TERMS = frozenset(_list_terms(_IMPLIED_BY_CHOICE))
