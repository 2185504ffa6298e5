"""Measures the proxy's CPU time per Responses call, for each way of sending a history.

    python -m tests.bench.chains

Each conversation starts with a history of the given size, and then adds one tool round of about 500 tokens per call.
The time is that of all the proxy's threads, so it includes storing and indexing the new messages. All modes run at
once, so that the machine's noise affects them equally. It needs Linux.
"""

import asyncio
import contextlib
import itertools
import tempfile
import time
from pathlib import Path

import aiohttp
import click
import orjson
from aiohttp import web

from tests.bench.reporting import format_table
from tests.support.api_formats import RESPONSES, encode_numbered_events
from tests.support.chains import PATH
from tests.support.histories import TOOLS, generate_code, make_read_rounds, make_user_message
from tests.support.provider import serve_handler, start_stream
from tests.support.proxy import serve_in_subprocess

BYTES_PER_TOKEN = 3.6  # of a request's JSON
TOKENS_PER_ROUND = 500
DELTA_COUNT = 50  # in each response
EVENT_INTERVAL_SECONDS = 0.002
WARM_UP_CALL_COUNT = 5
IDLE_POLL_SECONDS = 1
MAX_IDLE_CPU_SECONDS = 0.005

# Each mode's protocol to the proxy and to the upstream, whether it sends only new items, and its `store`.
MODES = {
    "Whole history": ("http", "http", False, False),
    "Whole history, stored": ("http", "http", False, True),
    "Chain": ("http", "http", True, True),
    "WebSocket": ("websocket", "websocket", True, False),
    "WebSocket, HTTP upstream": ("websocket", "http", True, False),
}


class FastProvider:
    """Responds with one tool call, and reports a usage that follows from the length of the whole chain."""

    def __init__(self, accepts_websocket):
        self._accepts_websocket = accepts_websocket
        self._byte_counts = {}  # by response id
        self._numbers = itertools.count()

    async def handle_request(self, request):
        if request.method == "POST":
            events = encode_numbered_events(self._generate_events(await request.content.read()))
            response = await start_stream(request)
            await send_at_intervals(response.write, events)
            return response
        if not (self._accepts_websocket and "Upgrade" in request.headers):
            return web.Response(status=404)
        websocket = web.WebSocketResponse(max_msg_size=0)
        await websocket.prepare(request)
        async for message in websocket:
            await send_at_intervals(websocket.send_json, self._generate_events(message.data.encode()))
        return websocket

    def _generate_events(self, body):
        number = next(self._numbers)
        header = {"id": f"resp_{number}"}
        byte_count = len(body) + self._byte_counts.get(orjson.loads(body).get("previous_response_id"), 0)
        self._byte_counts[header["id"]] = byte_count
        call = {"type": "function_call", "call_id": f"call_{number:08}", "name": "read", "arguments": "{}"}
        usage = {"input_tokens": round(byte_count / BYTES_PER_TOKEN), "output_tokens": DELTA_COUNT}
        return [
            {"type": "response.created", "response": header | {"status": "in_progress"}},
            {"type": "response.output_item.added", "output_index": 0, "item": call},
            *[{"type": "response.function_call_arguments.delta", "output_index": 0, "delta": " "}] * DELTA_COUNT,
            {"type": "response.output_item.done", "output_index": 0, "item": call},
            {
                "type": "response.completed",
                "response": header | {"status": "completed", "output": [call], "usage": usage},
            },
        ]


async def send_at_intervals(send_event, events):
    for event in events:
        await send_event(event)
        await asyncio.sleep(EVENT_INTERVAL_SECONDS)


@contextlib.asynccontextmanager
async def open_connection(proxy, protocol):
    """Yield a function that sends a request, and returns its completed response."""

    async def post_request(body):
        response = await proxy.post(orjson.dumps(body), PATH)
        return orjson.loads(response.raw.rpartition(b"data: ")[2])["response"]

    async def send_frame(body):
        await websocket.send_str(orjson.dumps({"type": "response.create"} | body).decode())
        while (event := await websocket.receive_json())["type"] != "response.completed":
            assert event["type"] != "error", event
        return event["response"]

    if protocol == "http":
        yield post_request
    else:
        async with proxy.http.ws_connect(proxy.url + PATH) as websocket:
            yield send_frame


async def read_cpu_seconds_when_idle(pid):
    clock_id = (~pid << 3) | 2  # what clock_getcpuclockid returns
    while True:
        cpu_seconds = time.clock_gettime(clock_id)
        await asyncio.sleep(IDLE_POLL_SECONDS)
        if time.clock_gettime(clock_id) - cpu_seconds < MAX_IDLE_CPU_SECONDS:
            return cpu_seconds


async def measure_milliseconds_per_call(mode, token_count, window, call_count):
    protocol, upstream_protocol, is_chained, is_stored = mode
    fields = {"model": "m", "stream": True, "store": is_stored, "tools": RESPONSES.convert_tools(TOOLS)}
    messages = [make_user_message("Read every file."), *make_read_rounds(token_count // TOKENS_PER_ROUND)]
    history_fields = {"input": RESPONSES.build_request(messages)["input"]}
    async with contextlib.AsyncExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        http = await stack.enter_async_context(aiohttp.ClientSession())
        url = await stack.enter_async_context(
            serve_handler(FastProvider(upstream_protocol == "websocket").handle_request)
        )
        flags = ("--upstream", url, "--window", str(window), "--budget", str(window), "--summariser", "off")
        proxy = await stack.enter_async_context(serve_in_subprocess(directory / "data", http, *flags))
        send_request = await stack.enter_async_context(open_connection(proxy, protocol))
        for index in range(WARM_UP_CALL_COUNT + call_count):
            if index == WARM_UP_CALL_COUNT:
                start_seconds = await read_cpu_seconds_when_idle(proxy.process.pid)
            response = await send_request(fields | history_fields)
            (call,) = response["output"]
            result = {"type": "function_call_output", "call_id": call["call_id"], "output": generate_code(25, -index)}
            if is_chained:
                history_fields = {"previous_response_id": response["id"], "input": [result]}
            else:
                history_fields["input"] += [call, result]
        return (await read_cpu_seconds_when_idle(proxy.process.pid) - start_seconds) * 1000 / call_count


@click.command(help=__doc__)
@click.option("--tokens", "token_counts", type=int, multiple=True, default=(10_000, 1_000_000))
@click.option("--window", default=4_000_000, help="The default is so large that nothing is trimmed.")
@click.option("--calls", "call_count", default=40)
@click.option("--only", "names", type=click.Choice(MODES), multiple=True, default=tuple(MODES))
def main(token_counts, window, call_count, names):
    async def measure_all_modes(token_count):
        measurements = (measure_milliseconds_per_call(MODES[name], token_count, window, call_count) for name in names)
        return [f"{milliseconds:.1f} ms" for milliseconds in await asyncio.gather(*measurements)]

    rows = zip(names, *(asyncio.run(measure_all_modes(token_count)) for token_count in token_counts), strict=True)
    click.echo(format_table(["Mode", *(f"{count:,} tokens" for count in token_counts)], rows))


if __name__ == "__main__":
    main()
