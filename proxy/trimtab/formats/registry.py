"""The supported API formats, by request path and by stored name."""

import re
from compression import zstd
from typing import NamedTuple
from urllib.parse import unquote

from trimtab.formats.base import NO_TOOL_NAME, ApiFormat
from trimtab.formats.chat import ChatFormat
from trimtab.formats.event_stream import EVENT_STREAM
from trimtab.formats.framing import NDJSON, SSE, EventSplitter, Framing, get_event_data
from trimtab.formats.gemini import GeminiFormat
from trimtab.formats.gemini_framing import GEMINI_SSE, JSON_ARRAY
from trimtab.formats.items import Item
from trimtab.formats.messages import MessagesFormat
from trimtab.formats.ollama import OllamaFormat
from trimtab.formats.responses import ResponsesFormat

CHAT = ChatFormat()
GEMINI = GeminiFormat()
MESSAGES = MessagesFormat()
OLLAMA = OllamaFormat()
RESPONSES = ResponsesFormat()


class Endpoint(NamedTuple):
    api_format: ApiFormat
    is_token_count: bool = False  # it only counts the prompt's tokens
    framing: Framing = SSE  # of its streams
    is_stream: bool | None = None  # None if the request body decides
    query: str = ""  # a `NAME=VALUE` that the request's query must contain
    body_marker: bytes = b""  # what a body must contain, if the path also serves other API formats
    accepts_websocket: bool = False  # with the frames of `trimtab.formats.responses_websocket`
    # `find_endpoint` sets these from the path.
    model: str = ""
    base_path: str = ""  # what precedes the endpoint's own path


_BEDROCK_CLAUDE = r"/model/(?P<model>[^/]{0,200}anthropic\.claude[^/]{0,200})"
_BEDROCK_ARN = r"/model/(?P<model>arn(?::|%3[Aa])[^/]+)"  # it does not reveal the model's vendor
_BEDROCK_INVOKE = Endpoint(MESSAGES, is_stream=False)
_BEDROCK_STREAM = Endpoint(MESSAGES, framing=EVENT_STREAM, is_stream=True)
_CLAUDE_MARKER = b'"anthropic_version"'
_VERTEX_CLAUDE = r"/projects/[^/]+/locations/[^/]+/publishers/anthropic/models"
_NON_STREAMING_SUFFIXES = {"/invoke-with-response-stream": "/invoke", ":streamRawPredict": ":rawPredict"}
# Code Assist, which serves Gemini CLI's login, has no model in its path.
_GEMINI_RESOURCE = r"/(?:(?:models|tunedModels|endpoints)/(?P<model>[^/:]+)|v1internal)"

# Each pattern matches the end of an undecoded path, and may have a group named `model`. The first match applies.
ENDPOINTS = (
    ("/chat/completions", Endpoint(CHAT)),
    ("/api/chat", Endpoint(OLLAMA, framing=NDJSON)),
    ("/messages", Endpoint(MESSAGES)),
    ("/messages/count_tokens", Endpoint(MESSAGES, is_token_count=True)),
    ("/responses", Endpoint(RESPONSES, accepts_websocket=True)),
    ("/responses/compact", Endpoint(RESPONSES)),
    ("/responses/input_tokens", Endpoint(RESPONSES, is_token_count=True)),
    (f"{_BEDROCK_CLAUDE}/invoke", _BEDROCK_INVOKE),
    (f"{_BEDROCK_CLAUDE}/invoke-with-response-stream", _BEDROCK_STREAM),
    (f"{_BEDROCK_ARN}/invoke", _BEDROCK_INVOKE._replace(body_marker=_CLAUDE_MARKER)),
    (f"{_BEDROCK_ARN}/invoke-with-response-stream", _BEDROCK_STREAM._replace(body_marker=_CLAUDE_MARKER)),
    (f"{_VERTEX_CLAUDE}/count-tokens:rawPredict", Endpoint(MESSAGES, is_token_count=True)),
    (f"{_VERTEX_CLAUDE}/(?P<model>[^/]+):(?:rawPredict|streamRawPredict)", Endpoint(MESSAGES)),
    (f"{_GEMINI_RESOURCE}:generateContent", Endpoint(GEMINI, is_stream=False)),
    (
        f"{_GEMINI_RESOURCE}:streamGenerateContent",
        Endpoint(GEMINI, framing=GEMINI_SSE, is_stream=True, query="alt=sse"),
    ),
    (f"{_GEMINI_RESOURCE}:streamGenerateContent", Endpoint(GEMINI, framing=JSON_ARRAY, is_stream=True)),
    (f"{_GEMINI_RESOURCE}:countTokens", Endpoint(GEMINI, is_token_count=True, is_stream=False)),
)
CHAINED_FORMATS = (RESPONSES,)  # whose requests `trimtab.formats.responses_chain` can read
FORMATS_BY_NAME = {endpoint.api_format.name: endpoint.api_format for _, endpoint in ENDPOINTS}


def find_endpoint(target: str) -> Endpoint | None:
    """Return the endpoint for `target`, an undecoded path with an optional query, or None if there is none."""
    path, _, query = target.partition("?")
    if "/threads/" in path:  # the Assistants API has its own `/messages`
        return None
    path = path.rstrip("/")
    parameters = [unquote(parameter).removeprefix("$") for parameter in query.split("&")]  # Google accepts `$alt` too
    for pattern, endpoint in ENDPOINTS:
        match = re.search(rf"(?:{pattern})\Z", path, re.ASCII)
        if match and (not endpoint.query or endpoint.query in parameters):
            model = unquote(match.groupdict().get("model") or "")
            return endpoint._replace(model=model, base_path=path[: match.start()])
    return None


def get_non_streaming_url(url: str) -> str:
    """Return the counterpart of `url` that responds with one document, if its path selects a stream."""
    path, separator, query = url.partition("?")
    for suffix, replacement in _NON_STREAMING_SUFFIXES.items():
        if path.endswith(suffix):
            return path.removesuffix(suffix) + replacement + separator + query
    return url


# The ends of the paths at which providers and servers generate text.
_GENERATION_PATH = re.compile(
    r"(?:/(?:complete|completions?|infill|chat|(?:api/)?generate|generate_stream|interactions|runs"
    r"|converse|converse-stream|invoke|invoke-with-response-stream)"
    r"|:(?:generateContent|streamGenerateContent|rawPredict|streamRawPredict))\Z"
)


def find_relayed_endpoint(path: str) -> str | None:
    """For a POST that has no `Endpoint`, return the end of `path` if it looks like a model call, and otherwise None.

    The result has no part that a caller chooses, such as a model or a credential.
    """
    match = _GENERATION_PATH.search(path.rstrip("/"))
    return match[0] if match else None


class RawResponse(NamedTuple):
    """A response body that is kept unparsed, because few calls need its content."""

    api_format_name: str
    is_stream: bool
    compressed_body: bytes  # zstd; a stream is in SSE, whatever its framing was

    def parse_items(self) -> list[Item]:
        """Return the model's output as items of a history."""
        api_format = FORMATS_BY_NAME[self.api_format_name]
        body = zstd.decompress(self.compressed_body)
        merger = api_format.merger_class(NO_TOOL_NAME)
        if self.is_stream:
            for event in EventSplitter().feed(body + b"\n\n"):
                merger.filter_event(event, get_event_data(event))
        else:
            merger.filter_body(body)
        return list(map(api_format.parse_item, merger.get_round_elements()))
