"""Gemini's own API on AI Studio, Vertex AI and Code Assist, with the interface of the mocks in `api_formats`."""

import base64
import hashlib
import json
from itertools import groupby

from aiohttp import web

from tests.support.item_rules import to_blocks

MODEL = "gemini-3-pro-preview"
MODEL_PATH = f"/v1beta/models/{MODEL}"
VERTEX_MODEL_PATH = f"/v1beta1/projects/p/locations/global/publishers/google/models/{MODEL}"
CODE_ASSIST_PATH = "/v1internal"
PLACEHOLDER_SIGNATURE = "skip_thought_signature_validator"

_REQUEST_FIELDS = {"contents", "systemInstruction", "tools", "toolConfig", "generationConfig", "cachedContent"}
_OPTIONAL_FIELDS = {"model", "safetySettings", "labels", "session_id"}
_DATA_FIELDS = {"text", "inlineData", "functionCall", "functionResponse"}


def sign_call(function_call):
    digest = hashlib.sha256(json.dumps([function_call["name"], function_call["args"]], sort_keys=True).encode())
    return base64.b64encode(digest.hexdigest()[:24].encode()).decode()


def list_fields(content, field):
    return [part[field] for part in content["parts"] if field in part]


def unwrap_request(body):
    return body.get("request") or body.get("generateContentRequest") or body


class MockGeminiFormat:
    name = "gemini"
    history_field = "contents"
    output_limit_field = "maxOutputTokens"  # `finish_request` moves it into `generationConfig`
    counts_output = False
    paths = ("/v1beta/models/m:generateContent", ":generateContent", ":streamGenerateContent", ":countTokens")

    def __init__(self, has_call_ids=True):
        self.has_call_ids = has_call_ids

    def convert_message(self, message, names_by_id=None):
        """Return the parts for the Chat Completions `message`. Of parallel calls, only the first is signed."""
        parts = [_convert_block(block) for block in to_blocks(message["content"])]
        if message["role"] == "tool":
            call_id = message["tool_call_id"]
            output = "\n".join(list_fields({"parts": parts}, "text"))
            result = {**self._create_id_field(call_id), "name": names_by_id[call_id], "response": {"output": output}}
            images = [part for part in parts if "text" not in part]
            return [{"functionResponse": result | ({"parts": images} if images else {})}]
        if thinking := message.get("reasoning_content"):
            parts.insert(0, {"text": thinking, "thought": True})
        for index, call in enumerate(message.get("tool_calls", [])):
            arguments = json.loads(call["function"]["arguments"])
            fields = {**self._create_id_field(call["id"]), "name": call["function"]["name"], "args": arguments}
            parts.append({"functionCall": fields} | ({} if index else {"thoughtSignature": sign_call(fields)}))
        return parts

    def build_request(self, messages):
        request = {"contents": []}
        if messages[0]["role"] == "system":
            request["systemInstruction"] = {"parts": self.convert_message(messages[0])}
            messages = messages[1:]
        names_by_id = {}
        for role, group in groupby(messages, lambda message: message["role"].replace("system", "user")):
            parts = []
            for message in group:
                names_by_id |= {call["id"]: call["function"]["name"] for call in message.get("tool_calls", [])}
                parts += self.convert_message(message, names_by_id)
            request["contents"].append({"role": "model" if role == "assistant" else "user", "parts": parts})
        return request

    def finish_request(self, body):
        """Return the path and the body for `body`, whose top-level fields may be those of the other formats."""
        body = dict(body)
        method = "streamGenerateContent?alt=sse" if body.pop("stream", False) else "generateContent"
        if output_limit := body.pop(self.output_limit_field, None):
            body["generationConfig"] = {self.output_limit_field: output_limit}
        if any("function" in tool for tool in body.get("tools", ())):
            body["tools"] = self.convert_tools(body["tools"])
        return f"/v1beta/models/{body['model']}:{method}", body

    def convert_tools(self, tools):
        return [{"functionDeclarations": [tool["function"] for tool in tools]}]

    def to_chat_messages(self, body):
        """A call with no id, and its result, get their position as one."""
        request = unwrap_request(body)
        system_parts = request.get("systemInstruction", {}).get("parts")
        messages = [{"role": "system", "content": _to_blocks(system_parts)}] if system_parts else []
        call_ids = []
        for content in _join_model_contents(request["contents"]):
            for call_id, result in zip(call_ids, list_fields(content, "functionResponse"), strict=False):
                texts = [
                    value if isinstance(value, str) else json.dumps(value) for value in result["response"].values()
                ]
                blocks = _to_blocks([{"text": "\n".join(texts)}, *result.get("parts", [])])
                messages.append({"role": "tool", "tool_call_id": call_id, "content": blocks})
            role = "assistant" if content.get("role") == "model" else "user"
            message = {"role": role, "content": _to_blocks(content["parts"])}
            if thoughts := [part["text"] for part in content["parts"] if part.get("thought")]:
                message["reasoning_content"] = "".join(thoughts)
            calls = [
                {
                    "id": call.get("id", f"position{index}"),
                    "type": "function",
                    "function": {"name": call["name"], "arguments": json.dumps(call["args"])},
                }
                for index, call in enumerate(list_fields(content, "functionCall"))
            ]
            call_ids = [call["id"] for call in calls]
            if message["content"] or role == "assistant":
                messages.append(message | ({"tool_calls": calls} if calls else {}))
        return messages

    def find_request_error(self, body, _binds_thinking=False):
        request = unwrap_request(body)
        if "request" in body and body.keys() - {"request", "model", "project", "user_prompt_id"}:
            return "Code Assist's envelope has an unknown name"
        if unknown_fields := request.keys() - _REQUEST_FIELDS - _OPTIONAL_FIELDS:
            return f"Unknown names: {sorted(unknown_fields)}"
        if "cachedContent" in request and request.keys() & {"systemInstruction", "tools", "toolConfig"}:
            return "`cachedContent` excludes `systemInstruction`, `tools` and `toolConfig`"
        if sum("functionDeclarations" in tool for tool in request.get("tools", [])) > 1:
            return "Multiple tools are supported only when they are all search tools"
        contents = _join_model_contents(request["contents"])
        if "model" in (contents[0].get("role"), contents[-1].get("role")):
            return "The first and the last content must be the user's"
        if list_fields(contents[-1], "functionResponse") and "functionResponse" not in contents[-1]["parts"][-1]:
            return "No part may follow the last function response"
        return _find_content_error(contents) or _find_signature_error(contents)

    def encode_text_delta(self, text):
        return _encode_chunk({"candidates": [{"content": {"role": "model", "parts": [{"text": text}]}}]})

    def make_overflow_response(self, prompt_tokens, window):
        message = f"The input token count ({prompt_tokens}) exceeds the maximum number of tokens allowed ({window})."
        return web.json_response({"error": {"code": 400, "message": message, "status": "INVALID_ARGUMENT"}}, status=400)

    def make_http_response(self, target, body, events):
        """Return the results of `build_response` in the form that the request's path and query, `target`, select."""
        chunks = [json.loads(event.removeprefix(b"data:")) for event in events]
        if "enum-encoding" in target:
            for candidate in (body["candidates"][0], chunks[-1]["candidates"][0]):
                candidate["finishReason"] = {"STOP": 1, "MAX_TOKENS": 2}[candidate["finishReason"]]
        if target.startswith(CODE_ASSIST_PATH):
            body, *chunks = [{"response": chunk, "traceId": "t1"} for chunk in (body, *chunks)]
        if "alt=sse" in target:
            return web.Response(body=b"".join(map(_encode_chunk, chunks)), content_type="text/event-stream")
        is_stream = ":streamGenerateContent" in target
        return web.json_response(text=json.dumps(chunks if is_stream else body, indent=2))

    def build_response(self, body, message, finish_reason, prompt_tokens, output_tokens, cached_tokens=None, _=None):
        response, chunks = self.build_chunks(message, finish_reason, prompt_tokens, output_tokens, cached_tokens)
        for chunk in (response, *chunks):
            chunk["modelVersion"] = body.get("model", MODEL)
        return response, list(map(_encode_chunk, chunks))

    def build_chunks(self, message, finish_reason, prompt_tokens, output_tokens, cached_tokens=None):
        """Return the whole response, and the equivalent chunks of a stream, in which each text has two fragments."""
        usage = {
            "promptTokenCount": prompt_tokens,
            "cachedContentTokenCount": prompt_tokens // 2 if cached_tokens is None else cached_tokens,
            "candidatesTokenCount": output_tokens - 1,
            "thoughtsTokenCount": 1,
            "totalTokenCount": prompt_tokens + output_tokens,
        }
        usage = {name: count for name, count in usage.items() if count}  # protobuf's JSON omits a zero

        def create_chunk(parts, is_final):
            candidate = {"content": {"role": "model", "parts": parts}, "index": 0}
            if is_final:
                candidate["finishReason"] = {"stop": "STOP", "length": "MAX_TOKENS"}[finish_reason]
            chunk_usage = usage if is_final else {"promptTokenCount": prompt_tokens // 2}
            return {"candidates": [candidate], "usageMetadata": chunk_usage, "modelVersion": MODEL}

        parts = self.convert_message(message)
        fragments = [fragment for part in parts for fragment in _split_part(part)]
        chunks = [create_chunk([part], index == len(fragments)) for index, part in enumerate(fragments, start=1)]
        return create_chunk(parts, is_final=True), chunks

    def _create_id_field(self, call_id):
        return {"id": call_id} if self.has_call_ids else {}


def _encode_chunk(chunk):
    return b"data: %b\r\n\r\n" % json.dumps(chunk).encode()


def _convert_block(block):
    if "text" in block:
        return {"text": block["text"]}
    return {"inlineData": {"mimeType": "image/png", "data": block["image_url"]["url"].partition(",")[2]}}


def _to_blocks(parts):
    visible_parts = [part for part in parts if part.keys() & {"text", "inlineData"} and not part.get("thought")]
    return [{"type": "text" if "text" in part else "image", **part} for part in visible_parts]


def _split_part(part):
    middle = len(part.get("text", "")) // 2
    return [part | {"text": part["text"][:middle]}, part | {"text": part["text"][middle:]}] if middle else [part]


def _join_model_contents(contents):
    """The SDKs keep each chunk of a streamed response as a content of its own."""
    joined = []
    for content in contents:
        if joined and joined[-1].get("role") == content.get("role") == "model":
            joined[-1] = joined[-1] | {"parts": joined[-1]["parts"] + content["parts"]}
        else:
            joined.append(content)
    return joined


def _find_content_error(contents):
    calls = []
    for content in contents:
        if content.get("role", "user") not in ("user", "model") or content.keys() - {"role", "parts"}:
            return "A content has an invalid role or an unknown name"
        if not content["parts"] or any(len(part.keys() & _DATA_FIELDS) != 1 for part in content["parts"]):
            return "A content needs parts, each with one data field"
        if any(part.keys() - _DATA_FIELDS - {"thought", "thoughtSignature"} for part in content["parts"]):
            return "A part has an unknown name"
        if content.get("role") != "model" and "" in list_fields(content, "text"):
            return "A text parameter is empty"
        results = list_fields(content, "functionResponse")
        if [result["name"] for result in results] != [call["name"] for call in calls]:
            return "The function response parts must match the function call parts"
        for call, result in zip(calls, results, strict=True):
            if not isinstance(result["response"], dict) or result.get("id") not in (None, call.get("id")):
                return "A function response needs an object, and no id other than its call's"
        calls = list_fields(content, "functionCall")
    return None


def _find_signature_error(contents):
    """The first call of each step in the current turn must be signed, and every signature must be on its own part."""
    is_current_turn = True
    for content in reversed(contents):
        if content.get("role") != "model" and not list_fields(content, "functionResponse"):
            is_current_turn = False
        call_parts = [part for part in content["parts"] if "functionCall" in part]
        if is_current_turn and call_parts and "thoughtSignature" not in call_parts[0]:
            return "A function call is missing a thought_signature"
        for part in call_parts:
            if part.get("thoughtSignature") not in (None, PLACEHOLDER_SIGNATURE, sign_call(part["functionCall"])):
                return "Corrupted thought signature"
    return None
