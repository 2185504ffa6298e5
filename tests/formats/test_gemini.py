"""Gemini's API format, with no server."""

import json
import re

import pytest
from google.genai import types as sdk_types

from tests.support.api_formats import GEMINI as MOCK_FORMAT
from tests.support.gemini_format import MODEL, PLACEHOLDER_SIGNATURE
from tests.support.histories import (
    TOOLS,
    make_call_message,
    make_image_part,
    make_session,
    make_tool_result,
    make_user_message,
)
from trimtab.formats.attachments import ToolResult, list_attachments
from trimtab.formats.envelope import parse_envelope
from trimtab.formats.framing import KEEPALIVE_EVENT, encode_event, get_event_data
from trimtab.formats.gemini_parts import GEMINI_PARTS
from trimtab.formats.items import ParsedResponse, Usage
from trimtab.formats.registry import GEMINI, find_endpoint
from trimtab.formats.tool_definitions import list_declared_tools
from trimtab.history.reader import RawRequest, parse_unmeasured_history

GEMINI_TOOLS = MOCK_FORMAT.convert_tools(TOOLS)
QUESTION = {"role": "user", "parts": [{"text": "Hi"}]}


def parse_item(role, *parts):
    return GEMINI.parse_item(json.dumps({"role": role, "parts": parts}).encode())


def parse_history(body):
    return parse_unmeasured_history(RawRequest(GEMINI, "", json.dumps(body).encode()))


def make_call_part(name, signature=None, **fields):
    return {"functionCall": {"name": name, "args": {}, **fields}} | (
        {"thoughtSignature": signature} if signature else {}
    )


def make_chunk(*parts, **candidate_fields):
    return {"candidates": [{"content": {"role": "model", "parts": list(parts)}, **candidate_fields}]}


def merge_chunks(merger, *chunks):
    events = [encode_event(json.dumps(chunk).encode()) for chunk in chunks]
    return [sent for event in events for sent in merger.filter_event(event, get_event_data(event))]


def parse_events(events):
    return [json.loads(get_event_data(event)) for event in events]


def test_the_table_has_every_data_field_in_the_sdk():
    names = {field.alias for field in sdk_types.Part.model_fields.values()}
    modifiers = {"thought", "thoughtSignature", "mediaResolution", "mediaProcessing", "audioTranscription"}
    assert {name for name in names - modifiers if not name.endswith("Metadata")} == GEMINI_PARTS.keys()


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("/v1beta/models/gemini-3:generateContent?key=k", ("gemini-3", False, False)),
        ("/v1/projects/p/locations/l/publishers/google/models/g:streamGenerateContent?alt=sse", ("g", True, False)),
        ("/v1beta/tunedModels/mine:countTokens", ("mine", False, True)),
        ("/v1internal:streamGenerateContent?alt=sse", ("", True, False)),
        ("/v1beta/models/g:streamGenerateContent", ("g", True, False)),
        ("/v1beta/models/g:embedContent", None),
        ("/v1internal:loadCodeAssist", None),
    ],
)
def test_the_path_gives_the_model_and_the_method(target, expected):
    endpoint = find_endpoint(target)
    assert (endpoint and (endpoint.model, endpoint.is_stream, endpoint.is_token_count)) == expected


@pytest.mark.parametrize("suffix", [b']},"model":"m"}', b',{"c":3}] , "tools":[] }\n, "project":{}}'])
def test_a_wrapped_request_is_edited_inside_its_wrapper(suffix):
    prefix = b'{"project":"p","request":{"contents":[{"a":1}, {"b":2}'
    known_elements = parse_envelope(prefix + b"]}}", "contents", [], GEMINI.wrapper_fields).elements
    envelope = parse_envelope(prefix + suffix, "contents", known_elements, GEMINI.wrapper_fields)
    assert envelope == parse_envelope(prefix + suffix, "contents", [], GEMINI.wrapper_fields)
    expected = json.loads(prefix + suffix)
    expected["request"] |= {"contents": [], "labels": 1}
    assert json.loads(envelope.replace_fields({"contents": b"[]", "labels": b"1"})) == expected


def test_snake_case_and_single_objects_are_understood():
    body = MOCK_FORMAT.build_request(make_session(3)) | {"generationConfig": {"maxOutputTokens": 500}}
    snake_case_text = re.sub(r'"(\w+)":', lambda key: re.sub("([A-Z])", r"_\1", key[0]).lower(), json.dumps(body))
    history, expected = parse_history(json.loads(snake_case_text)), parse_history(body)
    assert [(item.parts, item.calls) for item in history.items] == [(item.parts, item.calls) for item in expected.items]
    assert history.options.instructions.parts == expected.options.instructions.parts
    lowered_body = json.loads(GEMINI.build_body(history.envelope, None, 100))
    assert lowered_body["generation_config"] == {"max_output_tokens": 100}
    assert parse_history({"contents": {"parts": {"text": "Hi"}}}).items[0].message_text == "Hi"


@pytest.mark.parametrize(("call_id", "result_id"), [(None, None), ("abcdefgh", None), ("abcdefgh", "abcdefgh")])
def test_results_pair_with_their_calls_with_or_without_ids(call_id, result_id):
    calls = [make_call_part("read", id=call_id, args={"path": path}) for path in "ab"]
    results = [{"functionResponse": {"id": result_id, "name": "read", "response": {"output": text}}} for text in "AB"]
    contents = [QUESTION, *({"role": "model", "parts": [call]} for call in calls), {"role": "user", "parts": results}]
    _, first, second, answer = parse_history({"contents": contents}).items
    assert [part.call_id for part in answer.parts] == [first.calls[0].id, second.calls[0].id]
    assert first.calls[0].id != second.calls[0].id


def test_thoughts_and_signatures_do_not_change_a_messages_identity():
    signed = parse_item("model", {"text": "Hm.", "thought": True}, make_call_part("read", "c2ln"))
    unbound = GEMINI.unbind_reasoning(signed, as_text=False)
    assert json.loads(unbound.raw)["parts"] == [make_call_part("read", PLACEHOLDER_SIGNATURE)]
    assert (signed.signature_bytes, unbound.signature_bytes) == (4, 0)
    assert signed.content_hash == unbound.content_hash == parse_item("model", make_call_part("read")).content_hash
    assert signed.content_hash != parse_item("model", make_call_part("write")).content_hash


@pytest.mark.parametrize(
    ("response", "text", "key"),
    [
        ({"result": "a\nb"}, "a\nb", "result"),
        ({"rows": ["é"], "count": 1}, '{"rows":["é"],"count":1}', "output"),
        ({"error": {"code": 2}}, '{"error":{"code":2}}', "error"),
    ],
)
def test_text_goes_inside_a_function_response(response, text, key):
    item = parse_item("user", {"functionResponse": {"id": "1", "name": "read", "response": response}})
    assert (item.role, item.parts[0].text, item.parts[0].is_error) == ("tool", text, key == "error")
    assert json.loads(GEMINI.prepend_text(item, "Note.").raw)["parts"] == [
        {"functionResponse": {"id": "1", "name": "read", "response": {key: f"Note.\n\n{text}"}}}
    ]


def test_an_image_in_a_result_is_estimated_removed_and_recalled():
    messages = [make_user_message("Look."), make_call_message(("c1", "read", {}))]
    messages.append(make_tool_result("c1", [make_image_part(640, 480, padding_bytes=50_000)]))
    _, response, result = parse_history(MOCK_FORMAT.build_request(messages)).items
    (attachment,) = list_attachments(result)
    assert attachment.description.startswith("image/png, 640x480")
    assert result.parts[0].attachment_tokens == (attachment.tokens,) == (1100,)
    assert b"inlineData" not in GEMINI.replace_parts(result, {0: ("Cut.", False)}).raw
    elements = GEMINI.encode_tool_results([ToolResult(response.calls[0].id, "Here.", (attachment,))], [response])
    contents = [QUESTION, *map(json.loads, [response.raw, *elements])]
    assert MOCK_FORMAT.find_request_error({"contents": contents}) is None
    assert attachment.raw in elements[-1]


@pytest.mark.parametrize(
    ("fields", "allows_tool_rounds"),
    [
        ({"tools": GEMINI_TOOLS}, True),
        ({"tools": [{"googleSearch": {}}]}, False),
        ({"tools": GEMINI_TOOLS, "generationConfig": {"candidateCount": 2}}, False),
        (
            {"tools": GEMINI_TOOLS, "toolConfig": {"functionCallingConfig": {"streamFunctionCallArguments": True}}},
            False,
        ),
    ],
)
def test_a_tool_is_added_only_where_a_round_can_be_merged(fields, allows_tool_rounds):
    assert parse_history({"contents": [QUESTION], **fields}).options.allows_tool_rounds == allows_tool_rounds


def test_each_function_is_listed_as_a_tool():
    tools_item = parse_history({"contents": [QUESTION], "tools": GEMINI_TOOLS}).static_prefix[-1]
    assert [tool.name for tool in list_declared_tools(tools_item.raw)] == [tool["function"]["name"] for tool in TOOLS]


def test_a_summary_request_runs_no_tool_and_keeps_its_wrapper():
    request = MOCK_FORMAT.build_request(make_session(2)) | {
        "tools": [GEMINI_TOOLS[0] | {"urlContext": {}}, {"googleSearch": {}}],
        "toolConfig": {"functionCallingConfig": {"mode": "ANY"}},
        "generationConfig": {
            "maxOutputTokens": 9000,
            "thinkingConfig": {"thinkingBudget": 100},
            "stopSequences": ["x"],
        },
    }
    body = json.dumps({"model": MODEL, "request": request, "project": "p"}).encode()
    added_contents = [
        {"role": "model", "parts": [{"text": "(Paused.)"}]},
        {"role": "user", "parts": [{"text": "Sum."}]},
    ]
    expected_request = request | {
        "contents": request["contents"] + added_contents,
        "tools": GEMINI_TOOLS,
        "toolConfig": {"functionCallingConfig": {"mode": "NONE"}},
        "generationConfig": {"maxOutputTokens": 600, "thinkingConfig": {"thinkingBudget": 100}},
    }
    summary_body = json.loads(GEMINI.build_summary_body(body, "Sum.", 500))
    assert summary_body == {"model": MODEL, "request": expected_request, "project": "p"}


@pytest.mark.parametrize(
    "fields", [{"cachedContent": "cachedContents/1"}, {"generationConfig": {"responseModalities": ["IMAGE"]}}]
)
def test_no_summary_is_requested_of_a_cached_history_or_an_image_model(fields):
    assert GEMINI.build_summary_body(json.dumps({"contents": [QUESTION], **fields}).encode(), "Sum.", 500) is None


def test_usage_includes_thoughts_and_built_in_tools_and_is_final_only_at_the_end():
    response = ParsedResponse(200)
    GEMINI.parse_response(
        response, json.dumps(make_chunk({"text": "a"}) | {"usageMetadata": {"promptTokenCount": 5}}).encode()
    )
    assert (response.has_output, response.is_complete, response.counted_prompt_tokens) == (True, False, None)
    usage = {"promptTokenCount": 90, "cachedContentTokenCount": 40, "toolUsePromptTokenCount": 10}
    usage |= {"candidatesTokenCount": 3, "thoughtsTokenCount": 4, "trafficType": "ON_DEMAND_PRIORITY"}
    data = json.dumps({"response": make_chunk(finishReason="MAX_TOKENS") | {"usageMetadata": usage}}).encode()
    GEMINI.parse_response(response, data)
    assert response.usage == Usage(100, 40, 7, service_tiers=("priority",))
    assert (response.is_complete, response.is_length_limited, response.counted_prompt_tokens) == (True, True, 90)
    assert json.loads(GEMINI.rewrite_usage(data, 500))["response"]["usageMetadata"]["promptTokenCount"] == 500


def test_a_blocked_prompt_is_a_complete_refusal():
    response = ParsedResponse(200)
    GEMINI.parse_response(response, b'{"promptFeedback":{"blockReason":"OTHER"}}')
    assert (response.is_complete, response.has_refusal) == (True, True)


def test_a_parallel_call_is_signed_in_place_of_the_internal_call_before_it():
    merger = GEMINI.merger_class("internal")
    parts = [make_call_part("internal", "c2ln"), make_call_part("read"), make_call_part("write")]
    events = merge_chunks(merger, make_chunk(parts[0]), make_chunk(parts[1]), make_chunk(parts[2], finishReason="STOP"))
    assert parse_events(events) == [make_chunk(make_call_part("read", PLACEHOLDER_SIGNATURE))]
    assert parse_events(merger.flush_events()) == [make_chunk(parts[2], finishReason="STOP")]
    assert list(map(json.loads, merger.get_round_elements())) == [{"role": "model", "parts": parts}]


def test_a_merged_stream_finishes_once_and_its_fragments_are_joined():
    merger = GEMINI.merger_class("internal")
    events = merge_chunks(merger, make_chunk({"text": "I check."}, make_call_part("internal"), finishReason="STOP"))
    merger.start_round()
    last_chunk = make_chunk({"text": "", "thoughtSignature": "c2ln"}, finishReason="STOP")
    chunks = [make_chunk({"text": "Do"}), make_chunk({"text": "ne."}), last_chunk]
    events += merge_chunks(merger, *chunks) + merger.flush_events()
    assert parse_events(events) == [make_chunk({"text": "I check."}), *chunks]
    assert json.loads(merger.get_round_elements()[0])["parts"] == [{"text": "Done.", "thoughtSignature": "c2ln"}]


def test_a_keepalive_is_not_a_comment():
    encoder = find_endpoint("/v1internal:streamGenerateContent?alt=sse").framing.create_encoder()
    assert encoder.encode_event(KEEPALIVE_EVENT).isspace()
    assert encoder.encode_event(b"data: {}\r\n\r\n") == b"data: {}\r\n\r\n"
