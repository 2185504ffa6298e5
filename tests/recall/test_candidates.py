import json
import random

import pytest

from tests.support.corpus import build_corpus
from tests.support.histories import generate_prose, make_user_message
from trimtab.errors import TrimtabError
from trimtab.recall import candidates
from trimtab.recall.answers import compile_regex
from trimtab.recall.candidates import EntryPage, compile_json_filter, select_word_candidates
from trimtab.text.terms import extract_terms

REGEX_TOKENS = r"""
a b ab 1 _ - . \. \d \w \s \S \W \b \B ^ $ \n \t \\ " / < é 語 \x61 \x{e9} \141 \pL \p{Han} \Qa"\E
[ab] [a-z] [^a] [A-z] []"] [[:space:]] [\w.-] [\s\d] ( ) (?: (?i) (?s: (?P<n> | * + ? *? {2} {1,2} { \( \+
""".split()  # noqa: SIM905
TEXT_CHARACTERS = 'aaabbA1_-. \n\t\\"/<é語({+'


def test_json_filter_matches_wherever_the_regex_matches_the_text():
    rng = random.Random(0)
    texts = ["".join(rng.choices(TEXT_CHARACTERS, k=12)) for _ in range(40)]
    checked_count = 0
    for _ in range(1200):
        pattern = "".join(rng.choices(REGEX_TOKENS, k=rng.randint(2, 4)))
        try:
            regex = compile_regex(pattern)
        except TrimtabError:
            continue
        if json_filter := compile_json_filter(pattern):
            for text in filter(regex.search, texts):
                escaped = json.dumps(text).replace("/", r"\/").replace("<", r"\u003c").replace("+", r"\u002b")
                for encoded in (json.dumps(text, ensure_ascii=False), escaped, json.dumps(escaped)):
                    assert json_filter.search(encoded.encode()), (pattern, text)
                checked_count += 1
    assert checked_count > 300


@pytest.mark.parametrize("pattern", [r"^FAILED \w+", r"(?i)(todo|fixme):", r"\d{4}-\d\d", r'"port": \d+'])
def test_json_filter_rejects_an_unrelated_message(pattern):
    assert not compile_json_filter(pattern).search(b'{"role":"user","content":"All 12 tests passed."}')


@pytest.mark.parametrize("query", ["axolotl walrus", "Did the axolotl meet a walrus?"])
def test_word_candidates_have_the_best_passages_and_the_idf_of_all_pages(monkeypatch, query):
    monkeypatch.setattr(candidates, "MAX_CANDIDATE_PASSAGES", 2)
    texts = [f"{generate_prose(150, seed)} walrus" for seed in range(30)]
    texts[3], texts[4], texts[22] = "", "walrus axolotl", f"{generate_prose(200)} axolotl"
    index = build_corpus(list(map(make_user_message, texts))).index

    pages = [EntryPage(*zip(*entries, strict=True)) for entries in (index.entries[:10], index.entries[10:])]

    result = select_word_candidates(pages, query)

    assert result.message_indexes == [4, 22]
    terms = extract_terms("axolotl walrus")
    expected_idf = index.compute_idf(index.count_document_frequencies(terms))
    assert [result.idf_by_term[term] for term in terms.tolist()] == pytest.approx(expected_idf)
    assert select_word_candidates(pages, "the").message_indexes == []
    assert select_word_candidates([], "walrus").message_indexes == []
