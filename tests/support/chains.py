"""A client that continues each response by its id, and a mock model that reads files until it is told otherwise."""

import json

from tests.support.api_formats import RESPONSES
from tests.support.histories import TOOLS, generate_code, generate_prose, make_assistant_message, make_call_message
from tests.support.recall import FACT
from tests.support.summaries import is_summary_request, make_summary_text

PATH = "/v1/responses"
TASK = "Make the depot report add up."
INSTRUCTIONS = "You are a careful agent."


class ReadingModel:
    """Calls a tool with reasoning in each response, unless `queued_messages` has another message."""

    def __init__(self, word_count=5):
        self.queued_messages = []
        self._word_count = word_count
        self._step = 0

    def __call__(self, request):
        if is_summary_request(request):
            return make_assistant_message(make_summary_text(1))
        if request.body.get("generate") is False:
            return make_assistant_message(None)
        self._step += 1
        message = make_call_message((f"call_read{self._step:04}", "read", {"path": f"src/f{self._step}.py"}))
        message["content"] = generate_prose(self._word_count, self._step)
        message = self.queued_messages.pop(0) if self.queued_messages else message
        return message | {"reasoning_content": f"Step {self._step}."}


def make_next_input(response):
    """Return the results for the calls in `response`, or else a user's message. The first result holds `FACT`."""
    call_ids = [item["call_id"] for item in response["output"] if item["type"] == "function_call"]
    results = [
        {"type": "function_call_output", "call_id": call_id, "output": make_tool_output(call_id)}
        for call_id in call_ids
    ]
    return results or [{"role": "user", "content": "Go on."}]


def make_tool_output(call_id):
    fact = f"{FACT}\n" if call_id == "call_read0001" else ""
    return f"{generate_code(12, call_id)}\n{fact}{generate_code(13, f'{call_id} end')}"


class ChainClient:
    """Sends a task, and then only the results for each response."""

    def __init__(self, headers=None, **fields):
        self.headers = headers
        self.fields = {"model": "m", "instructions": INSTRUCTIONS, "tools": RESPONSES.convert_tools(TOOLS), **fields}
        self.responses = []
        self.actions = []
        self.last_body = b""

    def build_request(self, previous_response=None, **fields):
        previous_response = previous_response or next(reversed(self.responses), None)
        if previous_response is None:
            return self.fields | {"input": TASK} | fields
        chain_fields = {"previous_response_id": previous_response["id"], "input": make_next_input(previous_response)}
        return self.fields | chain_fields | fields

    async def send_request(self, proxy, previous_response=None, **fields):
        self.last_body = json.dumps(self.build_request(previous_response, **fields)).encode()
        response = await proxy.post(self.last_body, PATH, self.headers)
        assert response.status == 200, response.raw
        is_stream = response.raw.startswith(b"event:")
        document = json.loads(response.raw.rpartition(b"data: ")[2])["response"] if is_stream else response.json
        self.responses.append(document)
        self.actions.append(response.action)
        return document

    async def send_requests(self, proxy, count):
        for _ in range(count):
            await self.send_request(proxy)

    async def send_until_trimmed(self, proxy):
        await self.send_request(proxy)
        while self.actions[-1] != "trim":
            await self.send_request(proxy)


def is_chained(request):
    return "previous_response_id" in request.body


def assert_no_rejections(provider):
    assert [request.validation_error for request in provider.calls if request.validation_error] == []
    assert provider.overflow_count == 0
