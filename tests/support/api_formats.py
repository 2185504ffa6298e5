"""The three API formats, as a client builds requests and as a strict provider validates and answers them.

Tests write every history in Chat Completions form. `build_request` converts it to an API format, and
`to_chat_messages` converts it back. `build_response` returns both the JSON body and the equivalent stream events.
"""

import hashlib
import json
import uuid
from itertools import pairwise, repeat

from tests.support import item_rules
from tests.support.gemini_format import MockGeminiFormat
from tests.support.item_rules import to_blocks
from tests.support.ollama_format import MockOllamaFormat

CHUNK_FIELDS = {"id": "c1", "object": "chat.completion.chunk"}
CACHE_BREAKPOINT = {"cache_control": {"type": "ephemeral"}}
MAX_CACHE_BREAKPOINTS = 4
SIGNATURE_ERROR = "Invalid `signature` in `thinking` block. The block is bound to a different conversation."
REASONING_TAG_LENGTH = 12  # of the part of an item's ID that links it to its reasoning item


def encode_event(data, is_named=False):
    """Return a server-sent event for `data`, with an `event:` line if `is_named`."""
    name_line = b"event: %b\n" % data["type"].encode() if is_named else b""
    return b"%bdata: %b\n\n" % (name_line, data if isinstance(data, bytes) else json.dumps(data).encode())


def encode_chunk(delta, finish_reason=None):
    return encode_event({**CHUNK_FIELDS, "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})


def make_tool_call(call_id, name, arguments):
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def build_call(api_format, messages, /, **fields):
    """Return the path and the body of a request for the model "m", with `messages` and the top-level `fields`."""
    body = {"model": "m", **api_format.build_request(messages), **fields}
    return api_format.finish_request(body) if api_format.name == "gemini" else (api_format.paths[0], body)


def _split_system_prompt(messages):
    """Return the content of a leading system message, or None, and the remaining messages."""
    if messages[0]["role"] == "system":
        return messages[0]["content"], messages[1:]
    return None, messages


class MockChatFormat:
    name = "chat"
    history_field = "messages"
    output_limit_field = "max_tokens"
    paths = ("/v1/chat/completions", "/chat/completions")

    def build_request(self, messages):
        return {"messages": messages}

    def convert_tools(self, tools):
        return tools

    def to_chat_messages(self, body):
        return body["messages"]

    def sign_messages(self, messages):
        """Return the signature of the thinking that Claude, behind a gateway, produces after `messages`."""
        return hashlib.sha256(json.dumps(_normalize_for_signing(messages), sort_keys=True).encode()).hexdigest()

    def find_request_error(self, body, binds_thinking):
        for index, message in enumerate(body["messages"]):
            if binds_thinking:
                for block in (*message.get("thinking_blocks", ()), *message.get("reasoning_details", ())):
                    if block["signature"] != self.sign_messages(body["messages"][:index]):
                        return SIGNATURE_ERROR
            if message.get("role") == "assistant" and message.get("content") is None and not message.get("tool_calls"):
                return "An assistant message needs `content` or `tool_calls`"
        return None

    def encode_text_delta(self, text):
        return encode_chunk({"content": text})

    def build_response(
        self, body, message, finish_reason, prompt_tokens, output_tokens, cached_tokens=None, written_tokens=None
    ):
        if message.get("tool_calls"):
            finish_reason = "tool_calls"
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": output_tokens,
            "total_tokens": prompt_tokens + output_tokens,
            "prompt_tokens_details": {"cached_tokens": prompt_tokens // 2 if cached_tokens is None else cached_tokens},
        }
        if written_tokens is not None:
            usage["prompt_tokens_details"]["cache_write_tokens"] = written_tokens
        deltas = [{"role": "assistant"}]
        deltas += [{key: message[key]} for key in ("reasoning_content", "content") if key in message]
        deltas += [
            {"tool_calls": [{"index": index, **call}]} for index, call in enumerate(message.get("tool_calls", []))
        ]
        events = [*map(encode_chunk, deltas), encode_chunk({}, finish_reason)]
        if (body.get("stream_options") or {}).get("include_usage"):
            events.append(encode_event({**CHUNK_FIELDS, "choices": [], "usage": usage}))
        events.append(encode_event(b"[DONE]"))
        choice = {"index": 0, "message": message, "finish_reason": finish_reason}
        header = {"id": "c1", "object": "chat.completion", "created": 1, "model": body.get("model")}
        return header | {"choices": [choice], "usage": usage}, events


class MockMessagesFormat:
    name = "messages"
    history_field = "messages"
    output_limit_field = "max_tokens"
    paths = ("/v1/messages", "/v1/messages/count_tokens")

    def convert_message(self, message):
        """Return the content blocks for the Chat Completions `message`."""
        blocks = [self.convert_part(part) for part in to_blocks(message["content"])]
        if message["role"] == "tool":
            return [{"type": "tool_result", "tool_use_id": message["tool_call_id"], "content": blocks}]
        if thinking := message.get("reasoning_content"):
            blocks.insert(0, {"type": "thinking", "thinking": thinking, "signature": message.get("signature", "s")})
        for call in message.get("tool_calls", []):
            arguments = json.loads(call["function"]["arguments"])
            blocks.append({"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": arguments})
        return blocks

    def convert_part(self, part):
        if part["type"] != "image_url":
            return dict(part)
        data = part["image_url"]["url"].partition(",")[2]
        return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}

    def build_request(self, messages):
        """Return a request with cache breakpoints where agents set them: on the system prompt and the last block."""
        system_prompt, messages = _split_system_prompt(messages)
        turns = []
        for message in messages:
            role = "user" if message["role"] in ("tool", "system") else message["role"]
            if not turns or turns[-1]["role"] != role:
                turns.append({"role": role, "content": []})
            turns[-1]["content"] += self.convert_message(message)
        turns[-1]["content"][-1] |= CACHE_BREAKPOINT
        system_blocks = [block | CACHE_BREAKPOINT for block in to_blocks(system_prompt)]
        return {"system": system_blocks, "messages": turns, "max_tokens": 100}

    def convert_tools(self, tools):
        return [
            {"input_schema" if key == "parameters" else key: value for key, value in tool["function"].items()}
            for tool in tools
        ]

    def to_chat_messages(self, body):
        messages = [{"role": "system", "content": body["system"]}] if body.get("system") else []
        for turn in item_rules.render_messages(body["messages"]):
            message = {"role": turn["role"], "content": []}
            for block in to_blocks(turn["content"]):
                if block["type"] == "tool_result":
                    messages.append({"role": "tool", "tool_call_id": block["tool_use_id"], "content": block["content"]})
                elif block["type"] == "tool_use":
                    call = make_tool_call(block["id"], block["name"], json.dumps(block["input"]))
                    message.setdefault("tool_calls", []).append(call)
                elif block["type"] == "thinking":
                    message["reasoning_content"] = block["thinking"]
                else:
                    message["content"].append(block)
            if message["content"] or turn["role"] == "assistant":
                messages.append(message)
        return messages

    def list_breakpoint_ttls(self, value):
        """Return the TTL of each cache breakpoint in the JSON `value`, in prompt order."""
        if isinstance(value, list):
            return [ttl for element in value for ttl in self.list_breakpoint_ttls(element)]
        if not isinstance(value, dict):
            return []
        ttls = self.list_breakpoint_ttls(value.get("content"))
        if "cache_control" in value:
            ttls.append(value["cache_control"].get("ttl", "5m"))
        return ttls

    def generate_signatures(self, body):
        """Yield the thinking signature for each message, then for the response.

        A signature covers everything before its message except cache breakpoints.
        """
        prefix_hash = hashlib.sha256()
        for element in [[body.get("tools"), body.get("system")], *body["messages"]]:
            prefix_hash.update(json.dumps(_normalize_for_signing(element), sort_keys=True).encode())
            yield prefix_hash.hexdigest()

    def find_request_error(self, body, binds_thinking):
        turns = body["messages"]
        top_level_breakpoint = {"cache_control": body["cache_control"]} if body.get("cache_control") else None
        ttls = self.list_breakpoint_ttls([body.get("tools"), body.get("system"), turns, top_level_breakpoint])
        if len(ttls) > MAX_CACHE_BREAKPOINTS or ttls != sorted(ttls):  # "1h" must precede "5m"
            return f"Invalid cache breakpoints: {ttls}"
        transitions = {(previous["role"], current["role"]) for previous, current in pairwise(turns)}
        has_valid_start = turns[0]["role"] == "user" or item_rules.has_summary(turns[0])
        if not has_valid_start or transitions & {("assistant", "system"), ("system", "user")}:
            return "The roles are out of order"
        signatures = self.generate_signatures(body) if binds_thinking else repeat(None)
        for turn, signature in zip(turns, signatures, strict=False):
            if error := _find_turn_error(turn, signature, is_last=turn is turns[-1]):
                return error
        return item_rules.find_messages_error(turns)

    def encode_text_delta(self, text):
        delta = {"type": "text_delta", "text": text}
        return encode_event({"type": "content_block_delta", "index": 0, "delta": delta}, is_named=True)

    def build_response(
        self, body, message, finish_reason, prompt_tokens, output_tokens, cached_tokens=None, written_tokens=None
    ):
        """Also store the thinking signature in `message`, so that a test can send it back as a client would."""
        if cached_tokens is None:
            cached_tokens = prompt_tokens // 2
        if written_tokens is None:
            written_tokens = prompt_tokens - cached_tokens - 1
        if message.get("reasoning_content"):
            *_, message["signature"] = self.generate_signatures(body)
        blocks = self.convert_message(message)
        if message.get("tool_calls"):
            stop_reason = "tool_use"
        else:
            stop_reason = {"stop": "end_turn", "length": "max_tokens"}[finish_reason]
        usage = {
            "input_tokens": prompt_tokens - cached_tokens - written_tokens,
            "cache_read_input_tokens": cached_tokens,
            "output_tokens": 1,
            "cache_creation_input_tokens": written_tokens,
        }
        header = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant", "model": body.get("model")}
        events = [
            {"type": "message_start", "message": header | {"content": [], "stop_reason": None, "usage": usage}},
            {"type": "ping"},
            *(event for index, block in enumerate(blocks) for event in _generate_block_events(index, block)),
            {"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": {"output_tokens": output_tokens}},
            {"type": "message_stop"},
        ]
        final_usage = usage | {"output_tokens": output_tokens}
        response = header | {"content": blocks, "stop_reason": stop_reason, "usage": final_usage}
        return response, [encode_event(event, is_named=True) for event in events]


def _normalize_for_signing(value):
    if isinstance(value, list):
        return list(map(_normalize_for_signing, value))
    if not isinstance(value, dict):
        return value
    return {
        key: _normalize_for_signing(to_blocks(member) if key == "content" else member)
        for key, member in value.items()
        if key != "cache_control"
    }


def _find_turn_error(turn, expected_signature, is_last):
    """Validate one message of a Messages request. Signatures are not verified if `expected_signature` is None."""
    blocks = to_blocks(turn.get("content"))
    result_flags = [block["type"] == "tool_result" for block in blocks]
    if result_flags != sorted(result_flags, reverse=True) or (not blocks and turn["role"] != "system"):
        return "A message is empty, or its results do not come first"
    if turn["role"] == "assistant" and blocks[-1]["type"] == "thinking" and not is_last:
        return "The final block in an assistant message cannot be `thinking`"
    if len({block["signature"] for block in blocks if block["type"] == "thinking"}) > 1:
        return "`thinking` blocks must remain as they were in the original response"
    for block in blocks:
        if block["type"] == "text" and not block["text"].strip():
            return "A text block is empty"
        if expected_signature and block["type"] == "thinking" and block["signature"] != expected_signature:
            return SIGNATURE_ERROR
    return None


def _generate_block_events(index, block):
    if streamed_keys := [key for key in ("text", "thinking", "signature") if key in block]:
        empty_fields = dict.fromkeys(streamed_keys, "")
        deltas = [{"type": f"{key}_delta", key: block[key]} for key in streamed_keys]
    else:
        empty_fields = {"input": {}}
        deltas = [{"type": "input_json_delta", "partial_json": json.dumps(block["input"])}]
    yield {"type": "content_block_start", "index": index, "content_block": block | empty_fields}
    for delta in deltas:
        yield {"type": "content_block_delta", "index": index, "delta": delta}
    yield {"type": "content_block_stop", "index": index}


class MockResponsesFormat:
    """An item whose ID ends in "r" is valid only after the reasoning item whose ID has the same tag."""

    name = "responses"
    history_field = "input"
    output_limit_field = "max_output_tokens"
    paths = ("/v1/responses", "/responses", "/responses/input_tokens", "/responses/compact")

    def convert_message(self, message):
        """Return the items for the Chat Completions `message`."""
        text_type = "output_text" if message["role"] == "assistant" else "input_text"
        content = [
            {"type": text_type, "text": part["text"]}
            if "text" in part
            else {"type": "input_image", "image_url": part["image_url"]["url"]}
            for part in to_blocks(message["content"])
        ]
        if message["role"] == "tool":
            return [{"type": "function_call_output", "call_id": message["tool_call_id"], "output": content}]
        items = [{"type": "message", "role": message["role"], "content": content}] if content else []
        for call in message.get("tool_calls", []):
            item_type = "custom_tool_call" if call["type"] == "custom" else "function_call"
            items.append({"type": item_type, "call_id": call["id"]} | call[call["type"]])
        if thinking := message.get("reasoning_content"):
            return _prepend_reasoning(items, thinking)
        return items

    def build_request(self, messages):
        system_prompt, messages = _split_system_prompt(messages)
        items = [item for message in messages for item in self.convert_message(message)]
        return {"instructions": system_prompt, "input": items, "store": False}

    def convert_tools(self, tools):
        return [{"type": "function", **tool["function"]} for tool in tools]

    def list_input_items(self, body):
        return body["input"] if isinstance(body["input"], list) else [{"role": "user", "content": body["input"]}]

    def to_chat_messages(self, body):
        messages = [{"role": "system", "content": body["instructions"]}] if body.get("instructions") else []
        for item in item_rules.render_responses(self.list_input_items(body)):
            item_type = item.get("type", "message")
            if item_type.endswith("_output"):
                messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]})
            elif item_type == "message" and item["role"] != "assistant":
                messages.append({"role": item["role"].replace("developer", "system"), "content": item["content"]})
            elif item_type not in ("message", "reasoning") and "call_id" not in item:
                messages.append({"role": "system", "content": json.dumps(item)})
            else:
                if not messages or messages[-1]["role"] != "assistant":
                    messages.append({"role": "assistant", "content": []})
                _merge_assistant_item(messages[-1], item)
        return messages

    def find_request_error(self, body, _binds_thinking):
        items = self.list_input_items(body)
        reasoning_tags = set()
        for item, successor in pairwise([*items, {}]):
            item_id = item.get("id") or ""
            if item.get("type") == "reasoning":
                reasoning_tags.add(item_id.removeprefix("rs_"))
                if successor.get("role") != "assistant" and not successor.get("type", "").endswith("_call"):
                    return "A reasoning item was provided without its required following item"
            elif item_id.endswith("r") and item_id.partition("_")[2][:REASONING_TAG_LENGTH] not in reasoning_tags:
                return "An item was provided without its required 'reasoning' item"
            if item.get("type") == "compaction_trigger" and successor:
                return "The compaction trigger must be last"
        return item_rules.find_responses_error(items)

    def encode_text_delta(self, text):
        event = {"type": "response.output_text.delta", "output_index": 0, "content_index": 0, "delta": text}
        return encode_event(event, is_named=True)

    def build_response(self, body, message, finish_reason, prompt_tokens, output_tokens, cached_tokens=None):
        items = [
            {"id": f"it_{uuid.uuid4().hex}", "status": "completed"} | item for item in self.convert_message(message)
        ]
        usage = {
            "input_tokens": prompt_tokens,
            "output_tokens": output_tokens,
            "total_tokens": prompt_tokens + output_tokens,
            "input_tokens_details": {"cached_tokens": prompt_tokens // 2 if cached_tokens is None else cached_tokens},
            "output_tokens_details": {"reasoning_tokens": 0},
        }
        header = {"id": f"resp_{uuid.uuid4().hex}", "object": "response", "created_at": 1, "model": body.get("model")}
        response = header | {"status": "completed", "output": items, "usage": usage}
        if finish_reason == "length":
            response |= {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        events = [{"type": "response.created", "response": header | {"status": "in_progress", "output": []}}]
        for index, item in enumerate(items):
            events.append({"type": "response.output_item.added", "output_index": index, "item": item})
            events.append({"type": "response.output_item.done", "output_index": index, "item": item})
        events.append({"type": f"response.{response['status']}", "response": response})
        return response, encode_numbered_events(events)


def encode_numbered_events(events):
    return [encode_event(event | {"sequence_number": index}, is_named=True) for index, event in enumerate(events)]


def _prepend_reasoning(items, thinking):
    tag = hashlib.sha256(json.dumps(items).encode()).hexdigest()[:REASONING_TAG_LENGTH]
    summary = [{"type": "summary_text", "text": thinking}]
    linked_items = [{"type": "reasoning", "id": f"rs_{tag}", "summary": summary, "encrypted_content": tag * 4}]
    for index, item in enumerate(items):
        prefix = "msg" if "role" in item else "fc"
        linked_items.append(item | {"id": f"{prefix}_{tag}{index}r"})
    return linked_items


def _merge_assistant_item(message, item):
    match item.get("type", "message"):
        case "reasoning":
            message["reasoning_content"] = "".join(part["text"] for part in item["summary"])
        case "message":
            message["content"] += to_blocks(item["content"])
        case _:
            call = make_tool_call(item["call_id"], item["name"], item.get("arguments") or item.get("input"))
            message.setdefault("tool_calls", []).append(call)


CHAT = MockChatFormat()
MESSAGES = MockMessagesFormat()
RESPONSES = MockResponsesFormat()
GEMINI = MockGeminiFormat()
OLLAMA = MockOllamaFormat()
MOCK_API_FORMATS = (CHAT, MESSAGES, RESPONSES)
ALL_API_FORMATS = (*MOCK_API_FORMATS, OLLAMA, GEMINI)  # for tests that rely on no field of a particular format
