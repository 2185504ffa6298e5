"""Each framework's example in docs/python.md runs a tool loop that is several times as long as the window."""

import asyncio
import re
from pathlib import Path

import pytest

from tests.support.chains import assert_no_rejections, is_chained
from tests.support.histories import generate_code, make_assistant_message, make_call_message
from tests.support.proxy import wait_until
from tests.support.stored_responses import enable_stored_responses
from tests.support.websocket_provider import serve_websocket_provider

pytestmark = pytest.mark.frameworks

MANUAL = Path(__file__).parents[2] / "docs" / "python.md"
TASK = "Read every file."
TOOL_CALL_COUNT = 24


def read_file(index: int) -> str:
    """Read a file."""
    return generate_code(60, index)


def run_example(heading):
    """Execute the code block under `heading`, and return its variables."""
    variables = {}
    exec(re.search(rf"### {heading}\n.*?```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1], variables)
    return variables


async def run_langchain_openai(heading):
    return await run_langchain_loop(run_example(heading)["model"])


async def run_langchain_anthropic(heading):
    from langchain_anthropic import ChatAnthropic

    return await run_langchain_loop(ChatAnthropic(model="m", max_tokens=500, **run_example(heading)["clients"]))


async def run_langchain_loop(model):
    from langchain_core.messages import HumanMessage, ToolMessage

    model = model.bind_tools([read_file])
    messages = [HumanMessage(TASK)]
    while True:
        # The synchronous and the asynchronous client take turns.
        is_async = len(messages) % 4 == 1
        message = await (model.ainvoke(messages) if is_async else asyncio.to_thread(model.invoke, messages))
        if not message.tool_calls:
            return message.text
        (call,) = message.tool_calls
        messages += [message, ToolMessage(read_file(**call["args"]), tool_call_id=call["id"])]


async def run_pydantic_ai(heading):
    agent = run_example(heading)["agent"]
    agent.tool_plain(read_file)
    return (await agent.run(TASK)).output


async def run_agents_sdk(heading, **options):
    import agents

    run_example(heading)
    agent = agents.Agent(name="reader", model="m", tools=[agents.function_tool(read_file)])
    run_config = agents.RunConfig(tracing_disabled=True)
    result = await agents.Runner.run(agent, TASK, max_turns=TOOL_CALL_COUNT + 1, run_config=run_config, **options)
    return result.final_output


async def run_chained_agents_sdk(heading):
    return await run_agents_sdk(heading, auto_previous_response_id=True)


def make_reading_model(provider):
    def generate_message(_request):
        index = len(provider.calls) - provider.overflow_count  # a rejected output limit is lowered and retried
        if index > TOOL_CALL_COUNT:
            return make_assistant_message("Done.")
        return make_call_message((f"call_read{index:04}", "read_file", {"index": index}))

    return generate_message


@pytest.mark.parametrize(
    ("heading", "run_agent"),
    [
        ("LangChain", run_langchain_openai),
        ("LangChain", run_langchain_anthropic),
        ("Pydantic AI", run_pydantic_ai),
        ("OpenAI Agents SDK", run_agents_sdk),
        ("OpenAI Agents SDK", run_chained_agents_sdk),
    ],
)
async def test_a_framework_finishes_a_task_that_exceeds_the_window(
    provider, client_settings, read_totals, monkeypatch, heading, run_agent
):
    for name, value in {
        "OPENAI_BASE_URL": f"{provider.url}/v1",
        "OPENAI_API_KEY": "made-up",
        "ANTHROPIC_BASE_URL": provider.url,
        "ANTHROPIC_API_KEY": "made-up",
        "TRIMTAB_WINDOW": client_settings["window"],
        "TRIMTAB_DATA_DIR": client_settings["data_dir"],
    }.items():
        monkeypatch.setenv(name, str(value))

    enable_stored_responses(monkeypatch)
    provider.model = make_reading_model(provider)
    assert await run_agent(heading) == "Done."
    assert TASK in provider.last_request.text
    await wait_until(lambda: read_totals()["calls"] == TOOL_CALL_COUNT + 1)
    totals = read_totals()
    assert totals["tokens_received"] > 1.5 * totals["tokens_sent"]
    assert totals["faults"] == 0


@pytest.mark.parametrize("uses_websocket", [False, True])
async def test_the_agents_sdk_streams_a_chain_through_the_server(provider, start_proxy, monkeypatch, uses_websocket):
    import agents

    provider.model = make_reading_model(provider)
    async with serve_websocket_provider(provider, enable_stored_responses(monkeypatch)) as upstream:
        proxy = await start_proxy(window=8000, upstream=upstream.url)
        model_provider = agents.OpenAIProvider(
            api_key="made-up", base_url=f"{proxy.url}/v1", use_responses_websocket=uses_websocket
        )
        result = agents.Runner.run_streamed(
            agents.Agent(name="reader", model="m", tools=[agents.function_tool(read_file)]),
            TASK,
            max_turns=TOOL_CALL_COUNT + 1,
            run_config=agents.RunConfig(tracing_disabled=True, model_provider=model_provider),
            auto_previous_response_id=True,
        )
        async for _ in result.stream_events():
            pass
        await model_provider.aclose()
    assert result.final_output == "Done."
    assert len(upstream.handshakes) == uses_websocket
    assert sum(map(is_chained, provider.calls)) > TOOL_CALL_COUNT / 2
    assert_no_rejections(provider)


async def test_the_openai_and_anthropic_examples_create_clients(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "made-up")
    for heading in ("OpenAI SDK", "Anthropic SDK"):
        run_example(heading)["client"].close()
