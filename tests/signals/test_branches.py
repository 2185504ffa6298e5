"""Sub-agents that inherit a history are branches of one conversation. Each call is compared within its branch."""

import random

from tests.support.histories import TOOLS, generate_prose, make_read_rounds, make_system_message, make_user_message
from trimtab.signals import request_history

INITIAL_MESSAGES = [make_system_message(generate_prose(600)), make_user_message("Review the parts.")]
INITIAL_MESSAGES += make_read_rounds(6, first_index=9000)
AGENT_COUNT = 8
ROUND_COUNT = 4


async def test_growing_histories_miss_the_cache_only_at_their_trims(start_proxy, monkeypatch):
    monkeypatch.setattr(request_history, "MAX_BRANCHES", 2)
    proxy = await start_proxy(window=4500)
    await proxy.replay_session(INITIAL_MESSAGES, tools=TOOLS)
    histories = [INITIAL_MESSAGES + make_read_rounds(ROUND_COUNT, first_index=100 * n) for n in range(AGENT_COUNT)]
    lengths = [len(INITIAL_MESSAGES)] * AGENT_COUNT
    agent_indexes = list(range(AGENT_COUNT)) * ROUND_COUNT
    random.Random(0).shuffle(agent_indexes)
    for index in agent_indexes:
        lengths[index] += 2
        await proxy.send_chat(histories[index][: lengths[index]], tools=TOOLS)
        records = await proxy.fetch_records()  # waits until the record is stored
    assert {(record.action, record.miss) for record in records if record.miss} == {("trim", "trim")}
    assert {record.alerts for record in records} == {None}
