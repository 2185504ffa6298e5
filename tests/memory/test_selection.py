import pytest

from tests.support.memories import make_index, make_memory
from trimtab.memory.selection import (
    MEMORY_HEADER,
    MemoryBudget,
    compute_memory_budget,
    explain_omissions,
    find_relevant_memories,
    format_memory_block,
    prioritize_memories,
)


def make_memories(*texts):
    return [make_memory(text, time=index) for index, text in enumerate(texts)]


@pytest.mark.parametrize(("history_budget", "expected"), [(400, 100), (2000, 200), (10_000, 600), (10**6, 2000)])
def test_compute_memory_budget(history_budget, expected):
    assert compute_memory_budget(history_budget) == expected


def test_instructions_precede_relevant_decisions_which_precede_the_rest():
    older_rule, refunds, queue, newer_rule = make_memories(
        "Never push to main.",
        "We decided to store refunds in cents.",
        "Let's use RabbitMQ for the mail queue.",
        "Always run ruff first.",
    )
    index = make_index(older_rule, refunds, queue, newer_rule)
    relevant = find_relevant_memories(index, "Add a refunds page.", bool)
    assert list(prioritize_memories(index, relevant, bool)) == [newer_rule, older_rule, refunds, queue]


def test_each_omission_has_its_reason():
    sent = make_memory("Never push to main.", upstreams=("https://a.example",))
    local = make_memory("Never push tags.", upstreams=("https://b.example",))
    private = make_memory("Never call me.", end_user="user:a", upstreams=sent.upstreams)
    suggestion = make_memory("Never mind that.", state="suggested")
    budget = MemoryBudget("m", "https://a.example", 200)
    reasons = explain_omissions([sent, local, private, suggestion], budget)
    assert reasons.keys() == {local.id, private.id}
    assert "`sharing`" in reasons[local.id]
    assert "end user" in reasons[private.id]
    assert "is off" in explain_omissions([sent], budget._replace(tokens=0))[sent.id]


def test_block_skips_what_exceeds_the_budget_and_lists_the_oldest_first():
    oldest, too_long, newest = make_memories("Never push to main.", "Never " + "stop " * 100, "Always run ruff first.")
    block = format_memory_block([newest, too_long, oldest], len(MEMORY_HEADER) + 200, len)
    assert block.memory_ids == (newest.id, oldest.id)
    assert block.text.index(oldest.text) < block.text.index(newest.text)
    assert format_memory_block([oldest], 10, len) == ("", ())
