"""Recognizes questions and back references, and decides whether a corpus answers one."""

import re

from trimtab.recall.corpus import Corpus
from trimtab.recall.ranking import Ranker, Ranking
from trimtab.recall.relevance import MIN_RELEVANT_SIMILARITY, WordGrade, grade_words

MIN_CLOSED_QUESTION_INFORMATION = 6  # "Can you run the tests?" has less, and refers to nothing. See `grade_words`.
MIN_BACK_REFERENCE_COVERAGE = 0.25  # of its information
MAX_GRADED_EXPANSION_LENGTH = 120  # characters of a hypothetical passage; more would match a corpus by chance

SENTENCE_BOUNDARY = re.compile(r"(?<=[.!?])\s+|(?<=[。！？])|\n+")
QUESTION = re.compile(
    r"[?？؟吗呢か까]\W*$|^\W*(?:what(?! an? )|when|where|which|who|why|how)\b[^!]*$",
    re.IGNORECASE,
)
BACK_REFERENCE = re.compile(
    r"\b(?:remind me|tell me (?:again|what|when|where|which|who|why|how|the)|(?:do|can) you (?:remember|recall)"
    r"|(?:did|had) (?:we|i)|as (?:we )?(?:discussed|agreed)"
    r"|(?:we|i|you) (?:had )?(?:agreed|decided on|discussed|mentioned|chose|picked|settled|gave you|told (?:you|me))"
    r"|(?:said|wrote|saw|used|found|from) (?:earlier|before))\b|之前|刚才|先ほど|さっき",
    re.IGNORECASE,
)
_INTERROGATIVE = re.compile(
    r"\b(?:what|when|where|which|who|whose|why|how)\b|为?什么|多少|哪[里个]?|怎么|谁|何|どこ|いつ|[でま]すか",
    re.IGNORECASE,
)


def rank_answers(corpus: Corpus, ranker: Ranker, question: str) -> Ranking | None:
    """Return the ranking for `question`, or None if no passage is relevant.

    A hypothetical passage takes seconds, so it is requested only if the words and the embedder have found nothing.
    """
    sentences = filter(is_inquiry, SENTENCE_BOUNDARY.split(question))
    grades = {text: grade_words(corpus.index, _remove_question_words(text)) for text in (question, *sentences)}
    verdicts = [_has_answer(text, grade) for text, grade in grades.items() if _has_subject(text, grade)]
    if not verdicts:
        return None
    ranking = ranker.rank_without_expansion(corpus, question)
    if any(verdicts) or (ranking.best_similarity or 0) >= MIN_RELEVANT_SIMILARITY:
        return ranking
    expanded_query = ranker.expand_query(corpus, question)
    graded_length = len(question) + MAX_GRADED_EXPANSION_LENGTH
    if expanded_query and grade_words(corpus.index, expanded_query[:graded_length]).is_relevant:
        return ranker.rank_lexically(corpus, expanded_query)
    return None


def is_inquiry(sentence: str) -> bool:
    """Return whether `sentence` is a question or a back reference."""
    return bool(QUESTION.search(sentence) or BACK_REFERENCE.search(sentence))


def _remove_question_words(text: str) -> str:
    return _INTERROGATIVE.sub(" ", BACK_REFERENCE.sub(" ", text))


def _has_subject(text: str, grade: WordGrade) -> bool:
    """Return False for an English yes-or-no question or request that has only common words."""
    is_open = _INTERROGATIVE.search(text) or BACK_REFERENCE.search(text) or not text.isascii()
    return grade.total_information > (0 if is_open else MIN_CLOSED_QUESTION_INFORMATION)


def _has_answer(text: str, grade: WordGrade) -> bool:
    """A back reference says that the history has the answer, so a weaker match is enough."""
    return grade.is_relevant or bool(BACK_REFERENCE.search(text) and grade.coverage >= MIN_BACK_REFERENCE_COVERAGE)
