"""Decides whether a corpus has anything on a question, so that an unrelated question gets no injection.

A ranking cannot decide that, since some passage is always the best. Words are therefore weighted by how rare they are
in the language, and an embedder's similarities are compared with those that it gives to unrelated questions. The
constants were chosen on the tuning set of the `relevance` benchmark.
"""

import math
import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from trimtab.recall.index import Scores, SearchIndex
from trimtab.text.terms import extract_query_terms, extract_terms, split_spaced_and_unspaced
from trimtab.tokens.sizes import load_encoding

# The information of a word is the logarithm of its rank in the tokenizer's vocabulary, which is ordered by frequency.
# It is 0.7 for "use", 3 for "manager" and 6 for a name or an identifier.
RANK_UNIT = 500
MIN_RANK = 1000
MAX_RANK = 200_000  # also that of a word that is more than one token
CHARACTER_PAIR_INFORMATION = 2  # in a script without spaces
# A proper noun that is in this fraction of the passages is a subject of the corpus, however common it is elsewhere.
MIN_SUBJECT_FRACTION = 0.1
SUBJECT_INFORMATION = 6

# Three consecutive passages are relevant if they contain a fraction of a text's information, within these bounds,
REQUIRED_INFORMATION_FRACTION = 0.3
MIN_REQUIRED_INFORMATION = 7
MAX_REQUIRED_INFORMATION = 12
# and so is one passage that contains this fraction and lacks no rare word, since a short question has no more.
MIN_COVERAGE = 0.5
MAX_MISSING_INFORMATION = 4

MIN_RELEVANT_SIMILARITY = 3.5  # see `calibrate_similarities`
MIN_DEVIATION = 0.005  # of cosine similarities, for an embedder that hardly distinguishes the reference questions

_PROPER_NOUN = re.compile(r"(?<=[^.!?:] )[A-Z][a-z]+\b")  # capitalized inside a sentence

REFERENCE_QUESTIONS = (
    "How are pearls formed?",
    "Who designed the Sydney Opera House?",
    "What is the melting point of tungsten?",
    "Why do camels have humps?",
    "When was the Magna Carta signed?",
    "How many strings does a banjo have?",
    "Which gas makes soda fizzy?",
    "What is the state bird of Ohio?",
    "How do I prune an apple tree?",
    "Where do eels breed?",
    "What is a prime meridian?",
    "How is cheddar aged?",
    "Who ruled Egypt after Cleopatra?",
    "Why does iron rust?",
    "What are the moves of a knight in chess?",
    "How wide is the English Channel?",
    "Which vitamin prevents scurvy?",
    "What does a barometer measure?",
    "How do I knit a cable stitch?",
    "Is Pluto smaller than Mercury?",
    "What is the tax on imported tobacco?",
    "How does a submarine dive?",
    "Who sculpted The Thinker?",
    "What do silkworms eat?",
    "How long is a marathon?",
    "Which desert covers Botswana?",
    "What is the plural of octopus?",
    "Why do volcanoes erupt?",
    "How do I remove limescale from a kettle?",
    "When do swallows migrate?",
    "What is the voltage of a tram line?",
    "Who founded Buddhism?",
)


class WordGrade(NamedTuple):
    total_information: float  # of the text
    passage_information: float  # the most of it that one passage contains
    context_information: float  # the most of it that a passage and its two neighbors contain

    @property
    def coverage(self) -> float:
        return self.passage_information / self.total_information if self.passage_information else 0

    @property
    def is_relevant(self) -> bool:
        required_information = max(REQUIRED_INFORMATION_FRACTION * self.total_information, MIN_REQUIRED_INFORMATION)
        if self.context_information >= min(required_information, MAX_REQUIRED_INFORMATION):
            return True
        missing_information = self.total_information - self.passage_information
        return self.coverage >= MIN_COVERAGE and missing_information <= MAX_MISSING_INFORMATION

    @property
    def is_strong(self) -> bool:
        """Whether the match would be relevant for a text of any length."""
        return self.context_information >= MAX_REQUIRED_INFORMATION


def grade_words(index: SearchIndex, text: str) -> WordGrade:
    """Measure how much of the information in the words of `text` the passages of `index` contain."""
    information_by_term = _weigh_terms(text)
    name_terms = extract_terms(" ".join(_PROPER_NOUN.findall(text)))
    is_subject = index.count_document_frequencies(name_terms) >= max(MIN_SUBJECT_FRACTION * len(index), 1)
    information_by_term |= dict.fromkeys(name_terms[is_subject].tolist(), SUBJECT_INFORMATION)
    information = np.fromiter(information_by_term.values(), np.float32)
    matches = index.find_matches(np.fromiter(information_by_term, np.uint32))
    if len(matches.passages) == 0:
        return WordGrade(float(information.sum()), 0, 0)
    # A match belongs to three contexts, each named by its last passage. A term counts once in each.
    match_contexts = np.add.outer(np.arange(3), matches.passages)
    keys = np.unique(match_contexts * len(information) + matches.term_indexes)
    contexts, term_indexes = np.divmod(keys, len(information))
    return WordGrade(
        float(information.sum()),
        float(np.bincount(matches.passages, information[matches.term_indexes]).max()),
        float(np.bincount(contexts, information[term_indexes]).max()),
    )


def calibrate_similarities(similarities: Scores, reference_similarities: NDArray[np.float32]) -> Scores:
    """Return a query's cosine `similarities` to the passages, on a scale that is the same for every embedder.

    `reference_similarities` has a row for each passage and a column for each of `REFERENCE_QUESTIONS`. For each of
    those, the best passage exceeds the mean by a margin that is due to chance, and that depends on the embedder and on
    the corpus. The result is each passage's margin for the query, as a z-score among those margins.
    """
    margins = reference_similarities.max(axis=0) - reference_similarities.mean(axis=0)
    z_scores = (similarities - similarities.mean() - margins.mean()) / max(float(margins.std()), MIN_DEVIATION)
    return np.asarray(z_scores, np.float32)


def _weigh_terms(text: str) -> dict[int, float]:
    """Return the information of each distinct term of `text`."""
    words, unspaced_runs = split_spaced_and_unspaced(text)
    information_by_term: dict[int, float] = {}
    for word in dict.fromkeys(words):
        terms, weights, _ = extract_query_terms(word)
        information = _compute_information(word)
        for term, weight in zip(terms.tolist(), weights.tolist(), strict=True):
            information_by_term.setdefault(term, information * weight)
    for run in unspaced_runs:
        for start in range(max(len(run) - 1, 1)):
            pair_terms = extract_terms(run[start : start + 2])[:1]  # the single characters follow
            information_by_term |= dict.fromkeys(pair_terms.tolist(), CHARACTER_PAIR_INFORMATION)
    return information_by_term


def _compute_information(word: str) -> float:
    spellings = [word] if word.isdigit() else [f" {word}", f" {word.lower()}"]  # a number's token has no space
    encodings = map(load_encoding().encode_ordinary, spellings)
    rank = min(tokens[0] if len(tokens) == 1 else MAX_RANK for tokens in encodings)
    return math.log(max(rank, MIN_RANK) / RANK_UNIT)
