"""A strict mock provider, with its own tokenizer, a hard context window and the hosted providers' history rules."""

import contextlib
import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import NamedTuple

import msgspec
from aiohttp import web

from tests.support.api_formats import ALL_API_FORMATS
from tests.support.gemini_format import unwrap_request
from tests.support.summary_rules import find_refresh_error, find_summary_error
from trimtab.sequences import get_common_prefix_length

TOKEN_PATTERN = re.compile(r" ?[A-Za-z]{1,6}|\d{1,2}|\s{1,16}|[^\w\s]{1,2}|.", re.DOTALL)
IMAGE_TOKENS = 900
MESSAGE_OVERHEAD_TOKENS = 4
PROMPT_OVERHEAD_TOKENS = 40
CACHE_BLOCK_TOKENS = 16
MAX_INTEGER_DIGITS = 40


def get_text(message):
    content = message.get("content") or ""
    return content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)


def list_images(message):
    content = message.get("content")
    return [part for part in content if "image" in part["type"]] if isinstance(content, list) else []


def render_message(message):
    """Return all the text that the model reads in `message`: its thinking, its content and its tool calls."""
    calls = [call["function"]["name"] + call["function"]["arguments"] for call in message.get("tool_calls", [])]
    return "\n".join([message.get("reasoning_content", ""), get_text(message), *calls])


@lru_cache(maxsize=16_384)  # each request repeats nearly all the messages of the previous one
def count_text_tokens(text, token_pattern=TOKEN_PATTERN):
    return len(token_pattern.findall(text))


def count_message_tokens(message, token_pattern=TOKEN_PATTERN):
    text_tokens = count_text_tokens(render_message(message), token_pattern)
    return MESSAGE_OVERHEAD_TOKENS + text_tokens + IMAGE_TOKENS * len(list_images(message))


def count_prompt_tokens(body, token_pattern=TOKEN_PATTERN):
    tool_tokens = count_text_tokens(json.dumps(body.get("tools", "")), token_pattern)
    message_tokens = sum(count_message_tokens(message, token_pattern) for message in body["messages"])
    return PROMPT_OVERHEAD_TOKENS + tool_tokens + message_tokens


def find_pairing_error(messages):
    """Return an error message unless each tool call in `messages` is followed directly by its result."""
    pending_ids = set()
    for message in messages:
        if message["role"] == "tool":
            if message["tool_call_id"] not in pending_ids:
                return "a result follows no call"
            pending_ids.remove(message["tool_call_id"])
        elif pending_ids:
            return "a call has no result"
        else:
            pending_ids = {call["id"] for call in message.get("tool_calls", [])}
    return "a call has no result" if pending_ids else None


def collect_role_transitions(messages):
    return {(previous["role"], current["role"]) for previous, current in pairwise(messages)}


def make_error_response(status, message, **fields):
    return web.json_response({"error": {"message": message, **fields}}, status=status)


async def start_stream(request, content_type="text/event-stream"):
    response = web.StreamResponse(headers={"Content-Type": content_type})
    await response.prepare(request)
    return response


@contextlib.asynccontextmanager
async def serve_handler(handler, **server_options):
    """Serve `handler` on a free loopback port, and yield its base URL."""
    runner = web.ServerRunner(web.Server(handler, **server_options), shutdown_timeout=0.1)
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0, backlog=4096).start()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        await runner.cleanup()


@dataclass
class UpstreamRequest:
    """A request as the provider received it, and the result of processing it."""

    method: str
    path: str
    headers: Mapping[str, str]
    raw: bytes
    prompt_tokens: int = 0
    cached_tokens: int | None = None
    written_tokens: int | None = None  # set by a cache that bills its writes
    has_overflowed: bool = False
    validation_error: str = ""
    api_format: object = None

    @cached_property
    def body(self):
        try:
            return msgspec.json.decode(self.raw)
        except ValueError:  # the slower parser also accepts lone surrogates, NaN and integers of any length
            return json.loads(self.raw, parse_int=lambda digits: int(digits[:MAX_INTEGER_DIGITS]))

    @cached_property
    def messages(self):
        """The history in Chat Completions form, whatever the request's API format."""
        return self.api_format.to_chat_messages(self.body)

    @property
    def tools(self):
        """The declared tools. Each function of Gemini's groups is one, in Chat Completions form."""
        tools = []
        for tool in unwrap_request(self.body).get("tools", []):
            tools += [{"type": "function", "function": each} for each in tool.get("functionDeclarations", ())] or [tool]
        return tools

    @property
    def is_refresh(self):
        return self.headers.get("x-trimtab-purpose") == "cache-refresh"

    @property
    def text(self):
        return "\n".join(map(render_message, self.messages))


class _CachedPrompt(NamedTuple):
    key: tuple  # the model and the `prompt_cache_key`
    texts: list[str]


class MockPromptCache(list[_CachedPrompt]):
    """A prefix cache. Calling it with a request stores the prompt and returns its cached token count."""

    def __call__(self, request):
        key = request.body.get("model"), request.body.get("prompt_cache_key")
        texts = [json.dumps(request.body.get("tools", "")), *map(render_message, request.messages)]
        prefixes = (_measure_common_prefix(texts, prompt.texts) for prompt in self if prompt.key == key)
        text_count, character_count = max(prefixes, default=(0, 0))
        cached_texts = texts[:text_count]
        if text_count < len(texts):
            cached_texts.append(texts[text_count][:character_count])

        self[:] = [prompt for prompt in self if prompt != (key, texts[: len(prompt.texts)])]
        self.append(_CachedPrompt(key, texts))
        cached_tokens = (
            request.prompt_tokens * sum(map(count_text_tokens, cached_texts)) / sum(map(count_text_tokens, texts))
        )
        return round(cached_tokens) // CACHE_BLOCK_TOKENS * CACHE_BLOCK_TOKENS


def _measure_common_prefix(texts, other_texts):
    """Return the number of equal leading texts, and of equal leading characters in the next text."""
    index = get_common_prefix_length(texts, other_texts)
    if index == min(len(texts), len(other_texts)):
        return index, 0
    return index, get_common_prefix_length(texts[index], other_texts[index])


@dataclass
class MockProvider:
    window: int = 10**9
    counts_output: bool = True  # whether the output limit counts against `window`
    token_pattern: re.Pattern = TOKEN_PATTERN
    routes: dict = field(default_factory=dict)  # a JSON value or a handler for each path that is not a model call
    queued_handlers: list = field(default_factory=list)  # each handles one call instead of `complete`
    overflow_handler: Callable | None = None  # builds the response to a prompt that exceeds `window`
    adjust_usage: Callable | None = None  # maps the true prompt token count to the reported one
    model: Callable | None = None  # maps a request to the assistant's message, or to an HTTP response
    cache: Callable | None = None  # maps a request to its cached token count; the default is half the prompt
    binds_thinking: bool = False  # whether a thinking block is valid only after the history that produced it
    finish_reason: str = "stop"
    output_tokens: int = 7
    calls: list[UpstreamRequest] = field(default_factory=list)
    other_requests: list[UpstreamRequest] = field(default_factory=list)
    api_format: object = None  # replaces the mock that a call's path selects
    url: str = ""

    @property
    def last_request(self):
        return self.calls[-1]

    @property
    def overflow_count(self):
        return sum(request.has_overflowed for request in self.calls)

    def reject_when(self, get_rejection):
        """Respond with `get_rejection(request)` unless that is None. Return a list that collects those requests."""
        complete = self.complete
        rejected_requests = []

        async def complete_or_reject(http_request, request):
            rejection = get_rejection(request)
            if rejection is None:
                return await complete(http_request, request)
            rejected_requests.append(request)
            return rejection

        self.complete = complete_or_reject
        return rejected_requests

    def queue_error(self, status, message, count=1):
        """Respond to the next `count` calls with an error."""

        async def reject(_http_request):
            return make_error_response(status, message)

        self.queued_handlers += [reject] * count

    def list_window(self, tokens):
        """List a window of `tokens` for the model "m", as vLLM does."""
        self.routes["/v1/models"] = {"data": [{"id": "m", "max_model_len": tokens}]}

    async def handle(self, http_request):
        raw = await http_request.content.read()
        api_format = next((mock for mock in ALL_API_FORMATS if http_request.path.endswith(mock.paths)), None)
        request = UpstreamRequest(
            http_request.method,
            http_request.raw_path,
            http_request.headers,
            raw,
            api_format=self.api_format or api_format,
        )
        if not api_format or request.method != "POST":
            self.other_requests.append(request)
            return await self._handle_route(http_request)
        self.calls.append(request)
        if self.queued_handlers:
            return await self.queued_handlers.pop(0)(http_request)
        return await self.complete(http_request, request)

    async def complete(self, http_request, request):
        """Validate and count `request`, and respond with an error or the model's message."""
        body, api_format = request.body, request.api_format
        error = api_format.find_request_error(body, self.binds_thinking) or find_pairing_error(request.messages)
        if not error and request.headers.get("x-trimtab-purpose") == "summary":
            error = find_summary_error(api_format, body)
        if not error and request.is_refresh:
            error = find_refresh_error(body)
        if error:
            request.validation_error = error
            return make_error_response(400, error, type="invalid_request_error")

        prompt = {"tools": unwrap_request(body).get("tools", ""), "messages": request.messages}
        request.prompt_tokens = count_prompt_tokens(prompt, self.token_pattern)
        if http_request.path.endswith("_tokens"):
            return web.json_response({"input_tokens": request.prompt_tokens})
        if http_request.path.endswith(":countTokens"):
            return web.json_response({"totalTokens": request.prompt_tokens})

        output_limit = 0
        if self.counts_output and getattr(api_format, "counts_output", True):
            output_limit = body.get(api_format.output_limit_field) or body.get("max_completion_tokens") or 0
        if request.prompt_tokens + output_limit <= self.window:
            return self._generate_response(request)

        request.has_overflowed = True
        if self.overflow_handler:
            return await self.overflow_handler(http_request)
        if hasattr(api_format, "make_overflow_response"):
            return api_format.make_overflow_response(request.prompt_tokens, self.window)
        error = (
            f"The maximum context length is {self.window} tokens; "
            f"got {request.prompt_tokens} in the messages and {output_limit} in the completion."
        )
        return make_error_response(400, error, code="context_length_exceeded")

    async def _handle_route(self, http_request):
        route = self.routes.get(http_request.path)
        if callable(route):
            return await route(http_request)
        return web.json_response(route, status=404 if route is None else 200)

    def _generate_response(self, request):
        prompt_tokens = self.adjust_usage(request.prompt_tokens) if self.adjust_usage else request.prompt_tokens
        if self.cache is not None:
            request.cached_tokens = min(self.cache(request), prompt_tokens - 1)
        message = self.model(request) if self.model else {"role": "assistant", "content": "Done."}
        if isinstance(message, web.Response):
            return message
        output_tokens = self.output_tokens
        if request.body.get("max_tokens") == 0:  # the request only reads or writes the cache
            message, output_tokens = {"role": "assistant", "content": None}, 0
        cache_usage = [request.cached_tokens] + ([] if request.written_tokens is None else [request.written_tokens])
        body, events = request.api_format.build_response(
            request.body, message, self.finish_reason, prompt_tokens, output_tokens, *cache_usage
        )
        if hasattr(request.api_format, "make_http_response"):
            return request.api_format.make_http_response(request.path, body, events)
        if request.body.get("stream"):
            content_type = getattr(request.api_format, "stream_content_type", "text/event-stream")
            return web.Response(body=b"".join(events), content_type=content_type)
        return web.json_response(body)
