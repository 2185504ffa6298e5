"""The calibration of an embedder's similarities. tests/recall/test_injection.py tests the grade of words."""

import numpy as np
import pytest

from trimtab.recall.relevance import MIN_RELEVANT_SIMILARITY, REFERENCE_QUESTIONS, calibrate_similarities


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (0.75, 0.25)], ids=["wide range", "narrow range"])
@pytest.mark.parametrize("passage_count", [20, 20_000])
def test_one_threshold_fits_any_range_of_similarities_and_any_corpus_size(offset, scale, passage_count):
    rng = np.random.default_rng(0)
    references = offset + scale * rng.normal(0, 0.08, (passage_count, len(REFERENCE_QUESTIONS)))

    def is_relevant(similarities):
        return calibrate_similarities(offset + scale * similarities, references).max() >= MIN_RELEVANT_SIMILARITY

    queries = rng.normal(0, 0.08, (100, passage_count))
    assert sum(map(is_relevant, queries)) <= 5
    queries[:, 0] = 0.6
    assert all(map(is_relevant, queries))


def test_constant_similarities_are_irrelevant():
    similarities = calibrate_similarities(np.ones(5), np.ones((5, len(REFERENCE_QUESTIONS))))
    assert similarities.tolist() == [0] * 5
