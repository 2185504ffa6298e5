"""LangChain, set up as docs/clients.md says, runs a tool loop through the server that exceeds the window."""

import asyncio
import sys

import pytest

from tests.client.test_frameworks import TASK, TOOL_CALL_COUNT
from tests.support.histories import make_assistant_message, make_call_message
from tests.support.recipes import MANUAL, read_recipe

pytestmark = pytest.mark.frameworks

# It has its own process, because LangChain caches its HTTP clients and never closes them.
PROGRAM = """
import asyncio
from langchain_{provider_name} import {class_name}
from tests.client.test_frameworks import run_langchain_loop

model = {expression}
{streaming_statement}
assert asyncio.run(run_langchain_loop(model)) == "Done."
"""


@pytest.mark.parametrize(("class_name", "is_stream"), [("ChatOpenAI", True), ("ChatAnthropic", False)])
async def test_the_recipe_finishes_a_task_that_exceeds_the_window(
    start_proxy, provider, monkeypatch, class_name, is_stream
):
    def generate_reply(_request):
        index = len(provider.calls) - provider.overflow_count  # a rejected output limit is lowered and retried
        if index > TOOL_CALL_COUNT:
            return make_assistant_message("Done.")
        return make_call_message((f"call_read{index:04}", "read_file", {"index": index}))

    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY"):
        monkeypatch.setenv(name, "made-up")
    provider.model = generate_reply
    proxy = await start_proxy(window=8000, upstreams=dict.fromkeys(("openai", "anthropic"), provider.url))
    (expression,) = [line for line in read_recipe("LangChain", proxy).splitlines() if line.startswith(class_name)]
    program = PROGRAM.format(
        provider_name=class_name.removeprefix("Chat").lower(),
        class_name=class_name,
        expression=expression,
        streaming_statement="model.streaming = True" if is_stream else "",
    )

    process = await asyncio.create_subprocess_exec(sys.executable, "-c", program, cwd=MANUAL.parents[1])
    assert await process.wait() == 0
    assert TASK in provider.last_request.text
    assert bool(provider.last_request.body.get("stream")) == is_stream
    totals = await proxy.wait_for_totals(TOOL_CALL_COUNT + 1)
    assert totals["tokens_received"] > 1.5 * totals["tokens_sent"]
    assert (totals["errors"], totals["faults"], totals["calls_without_usage"]) == (0, 0, 0)
