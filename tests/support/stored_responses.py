"""The server-side state of OpenAI Responses, as a mock provider's API format."""

from itertools import pairwise

from tests.support.api_formats import CHAT, MESSAGES, MockResponsesFormat, encode_numbered_events


class StoredResponses(MockResponsesFormat):
    """Resolves `previous_response_id` and item references, and pairs each reasoning item with its exact successor."""

    def __init__(self):
        self.conversations = {}  # the input and output of each stored response, by its id
        self.stored_items = {}
        self.successor_ids = {}

    def list_input_items(self, body):
        items = [
            self.stored_items[item["id"]] if item.get("type") == "item_reference" else item
            for item in super().list_input_items(body)
        ]
        return self.conversations.get(body.get("previous_response_id"), []) + items

    def find_request_error(self, body, binds_thinking):
        if body.get("previous_response_id") not in (None, *self.conversations):
            return "Previous response not found"
        for item in super().list_input_items(body):
            if item.get("type") == "item_reference" and item["id"] not in self.stored_items:
                return f"Item with id {item['id']} not found"
        for item, successor in pairwise([*self.list_input_items(body), {}]):
            if item.get("id") in self.successor_ids and successor.get("id") != self.successor_ids[item["id"]]:
                return "A reasoning item was provided without its required following item"
        return super().find_request_error(body, binds_thinking)

    def build_response(self, body, *arguments):
        response, _ = super().build_response(body, *arguments)
        response["store"] = body.get("store", True)
        output = response["output"]
        self.successor_ids |= {
            item["id"]: successor["id"] for item, successor in pairwise(output) if item["type"] == "reasoning"
        }
        if response["store"] or body.get("type") == "response.create":  # see `WebSocketProvider`
            self.conversations[response["id"]] = self.list_input_items(body) + output
        if response["store"]:
            self.stored_items |= {item["id"]: item for item in output}
        return response, encode_numbered_events(create_response_events(response))


def enable_stored_responses(monkeypatch):
    """Make every mock provider store its responses, and return their state."""
    stored_responses = StoredResponses()
    monkeypatch.setattr("tests.support.provider.ALL_API_FORMATS", (CHAT, MESSAGES, stored_responses))
    return stored_responses


def create_response_events(response):
    """Yield the data of each event in the stream of a completed `response`."""
    for event_type in ("created", "in_progress"):
        yield {"type": f"response.{event_type}", "response": response | {"status": "in_progress", "output": []}}
    for output_index, item in enumerate(response["output"]):
        empty_fields = {"message": {"content": []}, "reasoning": {"summary": []}}.get(item["type"], {"arguments": ""})
        yield {"type": "response.output_item.added", "output_index": output_index, "item": item | empty_fields}
        location = {"output_index": output_index, "item_id": item["id"]}
        for content_index, part in enumerate(item.get("content", [])):
            location["content_index"] = content_index
            yield {"type": "response.content_part.added", **location, "part": part | {"text": ""}}
            yield {"type": "response.output_text.delta", **location, "delta": part["text"], "logprobs": []}
        for part in item.get("summary", []):
            yield {"type": "response.reasoning_summary_text.delta", **location, "delta": part["text"]}
        if "arguments" in item:
            yield {"type": "response.function_call_arguments.delta", **location, "delta": item["arguments"]}
        yield {"type": "response.output_item.done", "output_index": output_index, "item": item}
    yield {"type": "response.completed", "response": response}
