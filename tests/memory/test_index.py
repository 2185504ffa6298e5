import random
from dataclasses import replace

from tests.support.memories import make_index, make_memory
from trimtab.memory.index import extract_term_set

WORDS = ["tabs", "ruff", "queue", "refunds", "deploy"]


def list_contents(index):
    matches = [set(index.find_matches(extract_term_set(word), bool)) for word in WORDS]
    return list(index.iter_persistent()), list(index.iter_other_active()), set(index.iter_superseded([b"a"])), matches


def test_updated_index_equals_a_rebuilt_one_and_leaves_the_original_unchanged():
    rng = random.Random(0)
    index = make_index()
    for step in range(200):
        memory = make_memory(" ".join(rng.sample(WORDS, 2)), time=step, sources=(rng.choice([b"a", b"b"]),))
        memory = replace(memory, kind=rng.choice(["fact", "instruction"]), state=rng.choice(["current", "superseded"]))
        old_index, old_contents = index, list_contents(index)
        index = index.with_memories([memory])
        rebuilt = make_index(*sorted(index.memories_by_id.values(), key=lambda each: each.time))
        assert (list_contents(index), list_contents(old_index)) == (list_contents(rebuilt), old_contents)
