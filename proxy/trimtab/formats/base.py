"""The two interfaces that an API format implements: `ApiFormat` and `ResponseMerger`.

Code outside this package calls these methods and reads these attributes, and never tests which format it has.
"""

from abc import ABC, abstractmethod
from collections.abc import Container, Iterable
from functools import lru_cache
from typing import Any, ClassVar

import orjson

from trimtab.errors import CallError
from trimtab.formats import jsonbytes
from trimtab.formats.attachments import AttachmentBlock, ToolResult
from trimtab.formats.content import TTL_SECONDS, ContentEditor
from trimtab.formats.envelope import Envelope, parse_envelope
from trimtab.formats.framing import encode_event
from trimtab.formats.items import Item, ParsedResponse, RequestOptions, ToolDefinition
from trimtab.formats.jsonbytes import as_count, as_dict, as_text
from trimtab.formats.listings import DEFAULT_LOAD_OPTIONS, LoadOptions
from trimtab.formats.proxy_request import ProxyRequest, RefreshRequest
from trimtab.formats.tool_loaders import ToolLoader

EXTENDED_RETENTION_SECONDS = 86_400
MAX_PREAMBLE_LENGTH = 300  # characters; a longer text is treated as the answer, which no tool call follows
NO_TOOL_NAME = "\0"  # matches no call, so that a merger removes nothing
KEEPALIVE_SECONDS = 15  # between the events that a merger sends while it withholds a stream

# Chat Completions and Messages reject a history in which an assistant message has neither text nor a tool call.
EMPTY_RESPONSE_TEXT = "[The model searched the earlier conversation and gave no answer.]"

# For each index in `Item.parts` that changes: its new text, and whether its attachments stay.
PartEdits = dict[int, tuple[str, bool]]


class ApiFormat(ABC):
    """A provider's API, translated to and from the values in `trimtab.formats.items`.

    An instance has no state. Its methods accept JSON of any shape, and preserve every byte that they do not have to
    change. A subclass sets the attributes that have no default and implements the abstract methods. The other methods
    suit a history of `{"role": ..., "content": ...}` objects with one part each, and tool results in separate elements.
    """

    name: ClassVar[str]  # it is stored, and seeds the prefix hashes, so it must not change
    operation_name: ClassVar[str] = "chat"  # in OpenTelemetry's conventions
    history_field: ClassVar[str]  # the top-level field that holds the history
    wrapper_fields: ClassVar[tuple[str, ...]] = ()  # top-level fields in which an endpoint may nest the request
    output_limit_fields: ClassVar[tuple[str, ...]]  # in order of precedence
    cache_fields: ClassVar[tuple[str, ...]]  # the fields, other than the prompt, on which a cache hit may depend
    merger_class: ClassVar[type[ResponseMerger]]
    tool_loader: ClassVar[ToolLoader | None] = None  # if the format can load a deferred tool within the history
    api_key_header: ClassVar[str | None] = None  # where its servers expect an API key, if not in `Authorization`
    allows_server_key: ClassVar[bool] = True  # `formats.references` finds every provider-side object in its requests
    requires_breakpoints: ClassVar[bool] = False  # nothing is cached unless the request has a cache breakpoint
    accepts_cache_control: ClassVar[bool] = False  # a gateway passes Anthropic's breakpoints on to the model
    requires_system_first: ClassVar[bool] = False  # system messages that survive a compaction must precede its summary
    alternates_roles: ClassVar[bool] = False  # only a user message ends an assistant turn
    pairs_results_by_order: ClassVar[bool] = False  # its call ids come from `trimtab.formats.call_pairing`
    announces_response_id: ClassVar[bool] = False  # SDKs reject a stream whose first and last events differ in it
    loads_items_by_id: ClassVar[bool] = False  # the provider may load a stored item by an element's `id`

    # Parsing a request

    @abstractmethod
    def parse_options(self, envelope: Envelope) -> RequestOptions:
        """Parse the fields other than the history. This runs on every call, so it should cache what is large."""

    @abstractmethod
    def parse_item(self, raw: bytes) -> Item:
        """Parse one element of a history, which may be any JSON value. Raise `ValueError` only if it is not JSON."""

    def is_stream_request(self, envelope: Envelope) -> bool:
        """Return whether the body asks for a stream. This applies unless the endpoint's path decides that."""
        return envelope.get_value("stream") is True

    def parse_output_limit(self, envelope: Envelope) -> int | None:
        """Return the maximum number of output tokens: zero if the request only warms the cache, None if it has none."""
        limits = (as_count(envelope.get_value(field)) for field in self.output_limit_fields)
        return next(filter(None, limits), None)

    def parse_load_options(self, envelope: Envelope) -> LoadOptions:
        """Return the fields with which the request makes the server load its model."""
        return DEFAULT_LOAD_OPTIONS

    def parse_cache_options(self, envelope: Envelope) -> dict[str, Any]:
        """Return the arguments of `RequestOptions` that describe caching, other than breakpoints."""
        options = as_dict(envelope.get_value("prompt_cache_options"))
        ttl_seconds = TTL_SECONDS.get(as_text(options.get("ttl")))
        if ttl_seconds is None and envelope.get_value("prompt_cache_retention") == "24h":
            ttl_seconds = EXTENDED_RETENTION_SECONDS
        fields = tuple((field, envelope.get_raw(field)) for field in self.cache_fields if field in envelope.fields)
        is_explicit = options.get("mode") == "explicit"
        return {
            "cache_ttl_seconds": ttl_seconds,
            "has_implicit_breakpoint": not is_explicit,
            "declines_breakpoints": is_explicit or self.has_disabled_caching(envelope),
            "cache_fields": fields,
        }

    def has_disabled_caching(self, envelope: Envelope) -> bool:
        """Return whether a request that has no cache breakpoint omits them on purpose."""
        return envelope.get_raw("cache_control") == b"null"

    # Creating and editing items. An edit returns a new item, parsed from the edited bytes.

    def get_content(self, item: Item) -> ContentEditor:
        """Return the editor for the content of `item`, which the other editing methods use."""
        return ContentEditor(item.raw)

    def create_user_item(self, text: str) -> Item:
        return self.parse_item(orjson.dumps({"role": "user", "content": text}))

    def create_system_item(self, content: bytes) -> Item:
        """Return the item for a system prompt that has a field of its own, whose value is `content`."""
        return _parse_system_item(self, content)

    def replace_parts(self, item: Item, edits: PartEdits) -> Item:
        """Apply `edits` to the parts of `item`. A part that the provider needs verbatim stays as it is."""
        text, keep_attachments = edits[0]
        return self.parse_item(self.get_content(item).replace_text(text, keep_attachments))

    def append_text(self, item: Item, texts: list[str], attachments: list[bytes], as_separate_block: bool) -> Item:
        """Append `texts` and then the blocks `attachments`. With `as_separate_block`, each text is its own block."""
        return self.parse_item(self.get_content(item).append_text(texts, attachments, as_separate_block))

    def prepend_text(self, item: Item, text: str) -> Item | None:
        """Insert `text` before the content of `item`, and so before its breakpoint. Return None if it takes no text."""
        return self.parse_item(self.get_content(item).prepend_text(text)) if item.accepts_text else None

    def add_breakpoint(self, item: Item, ttl: str, before_last_text: bool) -> Item | None:
        """Add a cache breakpoint, as `ContentEditor.add_breakpoint` does. Return None if `item` cannot take one."""
        raw = self.get_content(item).add_breakpoint(ttl, before_last_text)
        return self.parse_item(raw) if raw else None

    def unbind_reasoning(self, item: Item, as_text: bool) -> Item:
        """Remove what is valid only after the history that `item` first followed, such as signed thinking.

        With `as_text`, the removed thinking stays in the message as plain text.
        """
        return item

    # Keeping a history valid after items were removed or inserted

    def list_carried_blocks(self, compacted_items: list[Item], carried_item: Item | None) -> list[bytes]:
        """Return the blocks that must follow a summary of `compacted_items`: the attachments of `carried_item`."""
        return self.get_content(carried_item).get_attachments() if carried_item else []

    def select_calls(self, item: Item, call_ids: Container[str]) -> Item:
        """Return `item` with only the calls and results in `call_ids`, valid without the reasoning before it."""
        return self.unbind_reasoning(item, as_text=False)

    def replace_results(self, item: Item, call_ids: Container[str], text: str) -> Item:
        """Return `item` with the user-role `text` in place of its results for `call_ids`."""
        return self.create_user_item(text)

    def insert_results(self, own_results: list[Item], client_results: list[Item], call_ids: list[str]) -> list[Item]:
        """Return both lists as one, with each of `own_results` at the index that its call has in `call_ids`."""
        results_by_id = {item.parts[0].call_id or "": item for item in own_results}
        return insert_by_call_order(results_by_id, client_results, call_ids)

    def adapt_results(self, response: list[Item], client_results: list[Item]) -> list[Item]:
        """Return `client_results`, which answer the client's echo of `response`, valid after `response` itself."""
        return client_results

    def join_settings(self, items: list[Item]) -> list[Item]:
        """Return `items`, from which messages were removed, with no two settings next to each other."""
        return items

    # Building a request

    @abstractmethod
    def encode_tool(self, tool: ToolDefinition) -> bytes:
        """Return the element of `tools` that declares `tool`."""

    def append_tool(self, tools: bytes, tool: ToolDefinition) -> bytes:
        """Return the non-empty array `tools` with the declaration of `tool` after the others."""
        return jsonbytes.append_element(tools, self.encode_tool(tool))

    @abstractmethod
    def encode_tool_results(self, results: list[ToolResult], response: list[Item]) -> list[bytes]:
        """Return the history elements for `results`, which answer calls in `response`."""

    def insert_tool_addition(self, items: list[Item], tool: ToolDefinition) -> list[Item]:
        """Return `items` with a message that makes the deferred `tool` available, if the format needs one."""
        return items

    def convert_attachment(self, attachment: AttachmentBlock) -> AttachmentBlock | None:
        """Return `attachment` of a history as a `ToolResult` can hold it, or None if it cannot."""
        return attachment

    def accepts_in_result(self, attachment: AttachmentBlock) -> bool:
        """Return False if `attachment` needs a message after the results, so that no client result may be pending."""
        return True

    def build_body(
        self,
        envelope: Envelope,
        items: list[Item] | None,
        output_limit: int | None,
        include_usage: bool = False,
        tool: ToolDefinition | None = None,
        adds_static_breakpoint: bool = False,
    ) -> bytes:
        """Return the request body with the history `items`, the `output_limit`, and `tool` after the client's tools.

        An argument that is None leaves its field unchanged. `include_usage` is for a request that `lacks_usage`.
        """
        fields = self.encode_static_breakpoint(envelope) if adds_static_breakpoint else {}
        elements = [item.raw for item in items or ()]
        if tool:
            tools = fields.get("tools") or envelope.get_raw("tools")
            if items and not jsonbytes.has_elements(tools):  # the tools are declared in the history
                index = next(index for index, item in enumerate(items) if jsonbytes.has_elements(item.schemas))
                tools = jsonbytes.append_element(jsonbytes.get_member(elements[index], "tools"), self.encode_tool(tool))
                elements[index] = jsonbytes.splice_members(elements[index], {"tools": tools})
            else:
                fields["tools"] = self.append_tool(tools, tool)
        if items is not None:
            fields[self.history_field] = jsonbytes.join_array(elements)
        if output_limit is not None:
            fields |= self.encode_output_limit(envelope, output_limit)
        if include_usage:
            fields |= self.encode_usage_option(envelope)
        return envelope.replace_fields(fields)

    def encode_output_limit(self, envelope: Envelope, limit: int) -> dict[str, bytes]:
        """Return the top-level fields that lower the request's output limit to `limit`."""
        return {field: b"%d" % limit for field in self.output_limit_fields if envelope.get_value(field)}

    def encode_static_breakpoint(self, envelope: Envelope) -> dict[str, bytes]:
        """Return the top-level fields that put a cache breakpoint after the static prefix, if no message can."""
        return {}

    def encode_usage_option(self, envelope: Envelope) -> dict[str, bytes]:
        """Return the top-level fields that make a stream report its usage, if it does not always."""
        return {}

    def build_summary_body(self, prompt_body: bytes, instruction: str, output_limit: int) -> bytes | None:
        """Return the request `prompt_body`, which the upstream accepted, with `instruction` appended as the user's.

        Return None if that request would be invalid, or could store something or run a tool. `output_limit` covers
        reasoning too, except for an explicit thinking budget, and applies only if `prompt_body` has a limit. This
        parses the whole history. `trimtab.formats.summary_response` parses the response.
        """
        request = self._copy_request(prompt_body)
        if not (request and self.edit_summary_request(request, instruction)):
            return None
        request.disable_search()
        self.limit_summary_output(request, output_limit)
        return request.encode_body(self.history_field)

    @abstractmethod
    def edit_summary_request(self, request: ProxyRequest, instruction: str) -> bool:
        """Append `instruction`, and disable server tools, storage and output constraints. Return whether it could."""

    def limit_summary_output(self, request: ProxyRequest, output_limit: int) -> None:
        """Replace the output limit of `request`, if it has one."""
        request.set_output_limit(self.output_limit_fields, output_limit)

    def build_refresh_request(self, prompt_body: bytes) -> RefreshRequest | None:
        """Return the cheapest request that reads the cache entry of `prompt_body`, which the upstream accepted.

        Return None if it could store something or run a tool: disabling that would change the cached prompt. Its
        response is not a stream. This parses the whole history.
        """
        request = self._copy_request(prompt_body)
        if not request or request.enables_search() or (output_limit := self.edit_refresh_request(request)) is None:
            return None
        request.remove_fields("stream", "stream_options")
        return RefreshRequest(request.encode_body(self.history_field), output_limit)

    def edit_refresh_request(self, request: ProxyRequest) -> int | None:
        """Disable storage, and set the lowest output limit. Return that limit, or None if no refresh is possible."""
        return None

    def _copy_request(self, prompt_body: bytes) -> ProxyRequest | None:
        """Return `prompt_body` for editing, or None if no edit could make it safe to repeat."""
        envelope = parse_envelope(prompt_body, self.history_field, [], self.wrapper_fields)
        elements = [prompt_body[start:end] for start, end in envelope.elements]
        fields = {field: envelope.get_raw(field) for field in envelope.fields}
        request = ProxyRequest(fields, list(map(self.parse_item, elements)), elements, envelope.wrapper)
        if not elements or self.parse_options(envelope).has_server_side_history:
            return None
        return None if request.has_pending_calls() or request.runs_tools_unconditionally() else request

    # Responses. In each method, `data` is a whole response body or the data of one event.

    @abstractmethod
    def parse_response(self, response: ParsedResponse, data: bytes) -> bool:
        """Update `response` from `data`. Return whether `data` holds only the usage that `include_usage` asks for."""

    @abstractmethod
    def rewrite_usage(self, data: bytes, prompt_tokens: int) -> bytes:
        """Return `data` with `prompt_tokens` as its prompt size, if it reports one."""

    @abstractmethod
    def encode_error(self, error: CallError) -> bytes:
        """Return the response body that reports `error` in the shape that the provider's SDKs expect."""

    def encode_error_event(self, body: bytes) -> bytes:
        """Return the error response `body` as the last event of a stream that has already started."""
        return encode_event(body)

    # Provider-side objects; see `trimtab.formats.references`

    def list_issued_ids(self, event: Any, include_response_id: bool) -> Iterable[Any]:
        """Return the values in the parsed `event` or response that may be ids of objects that it issues to its caller.

        Read only fields that the provider fills. A caller controls tool arguments, text and echoed request fields,
        and could otherwise claim any id by having it repeated there.
        """
        return ()

    def is_response_referable(self, envelope: Envelope) -> bool:
        """Return whether a later request can refer to the response to this request by the response's own id."""
        return False


class ResponseMerger(ABC):
    """Merges the upstream's responses to several requests into one, without the calls to the internal `tool_names`.

    Each upstream response is a round. Until the model calls the tool, events pass through unchanged. After that, the
    events that would end the response are buffered, because another round may follow, and because the internal tool
    round must be stored before the client can send its next request.

    For each round, the caller passes every event to `filter_event`, or the body to `filter_body`. It calls
    `start_round` before each round after the first, and `flush_events` after the last.
    """

    def __init__(self, *tool_names: str) -> None:
        self.tool_names = tool_names
        self.has_internal_call = False  # the model has called the tool, in this round or an earlier one
        self.is_continuation = False  # this round follows one with an internal call
        self._reset_round()

    def start_round(self) -> None:
        """Prepare for the next upstream response, which is a retry unless the model has called the tool."""
        self.is_continuation = self.has_internal_call
        self._reset_round()

    @abstractmethod
    def filter_event(self, event: bytes, data: bytes) -> list[bytes]:
        """Consume one `event`, whose data is `data`, and return the events to send to the client now."""

    @abstractmethod
    def flush_events(self) -> list[bytes]:
        """Return the buffered events that end the client's stream."""

    @abstractmethod
    def filter_body(self, body: bytes) -> bytes:
        """Consume a non-streaming response, and return the client's response as it is if this round is the last."""

    @abstractmethod
    def get_round_elements(self) -> list[bytes]:
        """Return this round's output, internal calls included, as elements of a history."""

    @abstractmethod
    def _reset_round(self) -> None:
        """Initialize the state that belongs to one round."""


def encode_named_event(data: dict[str, Any]) -> bytes:
    """Return an event whose name is the `type` in its `data`."""
    return encode_event(orjson.dumps(data), name=str(data.get("type")))


def insert_by_call_order[T](own_results: dict[str, T], client_results: list[T], call_ids: list[str]) -> list[T]:
    """Insert each of `own_results`, which are keyed by call id, into `client_results` at the index of its call.

    A chat template that renders no call ids pairs calls and results by position.
    """
    results = list(client_results)
    unplaced_results = dict(own_results)
    for index, call_id in enumerate(call_ids):
        if call_id in unplaced_results:
            results.insert(index, unplaced_results.pop(call_id))
    return [*unplaced_results.values(), *results]


@lru_cache(maxsize=64)  # a system prompt is the same on every call
def _parse_system_item(api_format: ApiFormat, content: bytes) -> Item:
    return api_format.parse_item(b'{"role":"system","content":%b}' % content)
