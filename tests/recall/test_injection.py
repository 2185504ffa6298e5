"""The newest message's query and its hits. tests/runtime/test_recall_injection.py tests whole calls."""

from types import SimpleNamespace

import pytest

from tests.support.corpus import build_corpus, parse_history
from tests.support.histories import generate_prose, make_tool_round, make_user_message
from tests.support.recall import FACT, QUESTION, append_user_message
from trimtab.recall.injection import RetrievalQuery, build_retrieval_query, find_target_index, retrieve_hits
from trimtab.recall.ranking import Ranker

TASK = [make_user_message("Go.")]
FACTS = [
    FACT,
    "We pick port 8443.",
    "Ingrid signs off on the invoices.",
    "I am sure that the tests pass, though they take a long time to run.",
    "Write the title in capital letters.",
    "仓库的密码是七七四一。",
    "John had noodles.",
]


def build_query(messages):
    history = parse_history(messages)
    return build_retrieval_query(history, find_target_index(history), 1)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (QUESTION, RetrievalQuery(question=QUESTION)),
        (f"<system-reminder>{generate_prose(400)}</system-reminder>\n{QUESTION}", RetrievalQuery(question=QUESTION)),
        (
            "The notes are due soon. Remind me of the quarantine bay code.",
            RetrievalQuery(question="Remind me of the quarantine bay code."),
        ),
        ("Rename tally_rows.", RetrievalQuery(statements=("Rename tally_rows.",), names=("tally_rows",))),
    ],
    ids=["question", "question after a notice", "back reference", "statement"],
)
def test_user_text_is_classified(text, expected):
    assert build_query(append_user_message(TASK, text)) == expected


def test_failed_result_contributes_only_the_names_in_its_error_lines():
    output = "Error: tally_rows() is undefined\nsee other_name and h:3ddab35e"
    query = build_query([*TASK, *make_tool_round("call1", "shell", {"command": "make"}, output)])
    assert query == RetrievalQuery(names=("tally_rows",))


def test_successful_result_has_no_query():
    assert build_query([*TASK, *make_tool_round("call1", "shell", {"command": "make"}, QUESTION)]) is None


class StubModels:
    """Has no embedder, and records the queries for which it returns `passage`."""

    def __init__(self, passage):
        self.queries = []
        self._passage = passage

    def compute_similarities(self, _index, _query):
        return None

    def generate_hypothetical_passage(self, query):
        self.queries.append(query)
        return self._passage


def retrieve_passages(question, models=None):
    """Return the text of each hit for `question`, the best first."""
    corpus = build_corpus([make_user_message(text) for text in FACTS])
    query = build_query(append_user_message(TASK, question))
    retrieval = retrieve_hits(corpus, Ranker(models), query, SimpleNamespace(can_call_tool=False), 4000)
    return [FACTS[hit.text_id.message_index] for hit in retrieval.hits] if retrieval else []


@pytest.mark.parametrize(
    ("question", "fact_index"),
    [
        (QUESTION, 0),
        ("Which port did we pick?", 1),
        ("Who is Ingrid?", 2),
        ("Is the quarantine bay open?", 0),
        ("The night crew needs the shift notes soon, so hurry. Remind me of the port.", 1),
        ("仓库的密码是什么？", 5),
        ("密码是多少？", 5),
        ("What did John eat?", 6),
        ("Which port did I say I liked?", 1),
    ],
)
def test_related_question_retrieves_its_fact_without_a_hypothetical_passage(question, fact_index):
    models = StubModels(FACT)
    assert retrieve_passages(question, models)[0] == FACTS[fact_index]
    assert models.queries == []


@pytest.mark.parametrize(
    "question", ["What is the capital of Mongolia?", "How long does light take to reach Neptune?", "长城的长度是多少？"]
)
def test_question_that_shares_only_common_words_retrieves_nothing(question):
    assert retrieve_passages(question) == []


@pytest.mark.parametrize("text", ["Can you run the tests?", "Did the tests pass?", "Are you sure?", "Ready?"])
def test_question_without_a_subject_retrieves_nothing_and_calls_no_model(text):
    models = StubModels(FACT)
    assert retrieve_passages(text, models) == []
    assert models.queries == []


def test_hypothetical_passage_is_graded_like_a_question():
    assert retrieve_passages("Where is the lazaret?", StubModels("Ships are held in the quarantine bay."))[0] == FACT
    assert retrieve_passages("Where is Ulaanbaatar?", StubModels("It is the capital city of Mongolia.")) == []


def test_strong_match_gets_a_larger_budget_beside_the_tool_unless_the_prompt_has_it():
    corpus = build_corpus([make_user_message(text) for text in FACTS])

    def compute_budget(question, visible_text):
        history = append_user_message([make_user_message(visible_text)], question)
        prompt = SimpleNamespace(can_call_tool=True, items=parse_history(history).items)
        return retrieve_hits(corpus, Ranker(), build_query(history), prompt, 20_000).token_budget

    strong_question = "Is KESTREL the code of the quarantine bay?"
    assert compute_budget(strong_question, "Go.") == 3000
    assert compute_budget(strong_question, FACT) == 500
    assert compute_budget("Who is Ingrid?", "Go.") == 500
