"""Every stage is pure: it leaves its input unchanged, and equal inputs give equal outputs."""

import dataclasses
import random
from collections.abc import Mapping
from functools import partial

import msgspec
import numpy as np
import pytest

from tests.support.api_formats import MOCK_API_FORMATS
from tests.support.engine import CALL_TIME, EngineSession, apply_draft_stage, run_stages
from tests.support.histories import (
    TOOLS,
    generate_code,
    generate_prose,
    list_request_histories,
    make_assistant_message,
    make_read_rounds,
    make_session,
    make_tool_round,
    make_user_message,
)
from tests.support.memories import make_index
from tests.support.recall import QUESTION, make_session_with_fact
from tests.support.summaries import make_summary_text, make_working_session
from trimtab.engine.draft import create_draft
from trimtab.engine.stages import DRAFT_STAGES, SETUP_STAGES
from trimtab.engine.state import MemorySnapshot, SummaryStatus
from trimtab.formats.base import ApiFormat
from trimtab.formats.items import Item
from trimtab.history.agent_summaries import identify_caller
from trimtab.memory.extraction import build_memory
from trimtab.prompts.continuations import Predecessor
from trimtab.prompts.summaries import ModelSummary
from trimtab.types import Grant, PendingCommand

WINDOW = 4000
GRANT = Grant(project="shop")
STEP_COUNT = 8
MEMOIZED_FIELDS = ("trimmed_prefix_cache",)
MEMORIES = [
    build_memory(GRANT.scope, text, kind, "saved", CALL_TIME - age_seconds, None)
    for text, kind, age_seconds in (
        ("Always run the depot tests first.", "instruction", 30),
        ("I prefer short answers.", "preference", 20),
        ("The quarantine bay is in the north harbour.", "fact", 10),
    )
]


def take_snapshot(value):
    """Return a deep copy of `value` that compares by content."""
    match value:
        case Item():
            return value.raw
        case ApiFormat():
            return value.name
        case np.ndarray():
            return value.tobytes()
        case msgspec.Struct():
            return type(value), take_snapshot(msgspec.structs.astuple(value))
        case Mapping():
            return {key: take_snapshot(member) for key, member in value.items()}
        case list() | tuple():
            return [take_snapshot(element) for element in value]
        case _ if dataclasses.is_dataclass(value):
            names = (field.name for field in dataclasses.fields(value) if field.name not in MEMOIZED_FIELDS)
            return {name: take_snapshot(getattr(value, name)) for name in names}
        case _:
            return value


def generate_steps(seed):
    """Yield the messages of each request in a random conversation, and the state fields that the runtime would add."""
    rng = random.Random(seed)
    messages = make_session_with_fact(round_count=rng.randrange(1, 5), preceding_line_count=10)
    for step_index in range(STEP_COUNT):
        if rng.random() < 0.5:
            messages = [*messages, make_assistant_message("Done."), make_user_message(QUESTION)]
        else:
            messages = [*messages, *make_read_rounds(rng.randrange(1, 4), first_index=10 * (step_index + 1))]
        memories = MEMORIES[: 1 + step_index // 2]
        forgotten_ids = frozenset([MEMORIES[0].id] if rng.random() < 0.2 else [])
        sent_text = f"m:{MEMORIES[0].id} {generate_prose(1500, step_index)}"
        send_command = PendingCommand(f"send {step_index}", "send", b"", 0, sent_text, None)
        fields = {
            "memory": MemorySnapshot(make_index(*memories), forgotten_ids, is_outside_conversation=False),
            "cache_salt": f"{step_index:08x}" if rng.random() < 0.2 else None,
            "commands": (send_command,) if rng.random() < 0.4 else (),
        }
        yield messages, fields


def generate_rare_states():
    """Yield states for the stages that a random conversation does not reach."""
    session = EngineSession(grant=GRANT, window=WINDOW)
    state = session.create_state(make_session(1))
    predecessor = Predecessor(identify_caller(state.history, None), b"", CALL_TIME, ends_with_instruction=False)
    yield dataclasses.replace(state, predecessor=predecessor)

    for history in list_request_histories(make_working_session(16)):
        state = session.create_state(history)
        yield dataclasses.replace(state, summaries=SummaryStatus("background", "pending"))
        session.send_state(state)
    summary = ModelSummary("0" * 12, make_summary_text(1), 0, len(history) - 2)
    yield dataclasses.replace(session.create_state(history), summaries=SummaryStatus(stored=(summary,)))

    session = EngineSession(window=WINDOW)
    read_arguments = {"file_path": "/repo/tally.py"}
    first_read = make_tool_round("first", "Read", read_arguments, generate_code(70))
    for history in list_request_histories([*make_session(0), *first_read, *make_working_session(16)[2:]]):
        session.send_messages(history)
        notice = make_tool_round("again", "Read", read_arguments, "File unchanged since last read.")
        yield session.create_state([*history, *notice])

    second_read = make_tool_round("second", "Read", read_arguments, generate_code(70))
    yield EngineSession().create_state([*make_session(0), *first_read, *second_read])


def apply_twice(apply_stage, value):
    """Assert that `apply_stage` is pure for `value`. Return its output, and whether that differs from `value`."""
    input_snapshot = take_snapshot(value)
    output = apply_stage(value)
    output_snapshot = take_snapshot(output)
    assert take_snapshot(apply_stage(value)) == output_snapshot
    assert take_snapshot(value) == input_snapshot
    return output, output_snapshot != input_snapshot


def check_stages(state):
    """Assert that each stage is pure along the path of `state`. Return the stages that changed their input."""
    effective_stages = set()
    for stage in SETUP_STAGES:
        state, has_changed = apply_twice(stage.apply, state)
        if has_changed:
            effective_stages.add(stage)
    draft, _ = apply_twice(create_draft, state)
    for stage in DRAFT_STAGES:
        draft, has_changed = apply_twice(partial(apply_draft_stage, stage), draft)
        if has_changed:
            effective_stages.add(stage)
    return effective_stages


def test_each_stage_is_deterministic_and_leaves_its_input_unchanged():
    effective_stages = set()
    for seed, api_format in enumerate(MOCK_API_FORMATS):
        session = EngineSession(api_format, GRANT, window=WINDOW)
        for messages, fields in generate_steps(seed):
            state = dataclasses.replace(session.create_state(messages, tools=TOOLS), **fields)
            effective_stages |= check_stages(state)
            session.send_state(state)
    for state in generate_rare_states():
        effective_stages |= check_stages(state)
    unexercised_stages = {*SETUP_STAGES, *DRAFT_STAGES} - effective_stages
    assert [stage.apply.__name__ for stage in unexercised_stages] == []


@pytest.mark.parametrize(("seed", "api_format"), list(enumerate(MOCK_API_FORMATS, start=10)))
def test_prompt_does_not_depend_on_memoized_values(seed, api_format):
    """A new session parses the request again, so it has nothing that is memoized for an `Item` or a `History`."""
    session = EngineSession(api_format, GRANT, window=WINDOW)
    for messages, fields in generate_steps(seed):
        state = dataclasses.replace(session.create_state(messages, tools=TOOLS), **fields)
        new_history = EngineSession(api_format, GRANT).create_state(messages, tools=TOOLS).history
        _, expected_prompt = run_stages(dataclasses.replace(state, history=new_history))
        assert session.send_state(state).prompt.body == expected_prompt.body
