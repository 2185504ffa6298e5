"""A stream that is one JSON array."""

import json

import pytest

from trimtab.errors import CallError
from trimtab.formats.framing import KEEPALIVE_EVENT, encode_event, get_event_data
from trimtab.formats.gemini_framing import JSON_ARRAY
from trimtab.formats.registry import GEMINI, find_endpoint

ELEMENTS = [{"text": 'a "}" and a \\', "nested": [{"x": "{"}]}, {}, {"text": "港\n]"}]
STREAM = json.dumps(ELEMENTS, indent=2, ensure_ascii=False).encode()


def decode_stream(stream, chunk_size):
    decoder = JSON_ARRAY.create_decoder()
    chunks = [stream[index : index + chunk_size] for index in range(0, len(stream), chunk_size)]
    data_list = [get_event_data(event) for chunk in (*chunks, b"") for event in decoder.feed(chunk)]
    return [json.loads(data) for data in data_list if data]


@pytest.mark.parametrize("chunk_size", [1, 2, 3, 7, 1000])
def test_the_events_do_not_depend_on_the_chunks(chunk_size):
    assert decode_stream(STREAM, chunk_size) == ELEMENTS
    assert decode_stream(STREAM[:-6], chunk_size) == ELEMENTS[:-1]


@pytest.mark.parametrize("template", [b"%b", b"[%b]"])
def test_keepalives_and_an_error_leave_a_valid_array(template):
    error = GEMINI.encode_error(CallError(502, "upstream_error", "Failed."))
    events = [KEEPALIVE_EVENT, encode_event(b"{}"), KEEPALIVE_EVENT, GEMINI.encode_error_event(template % error)]
    encoder = JSON_ARRAY.create_encoder()
    stream = b"".join(map(encoder.encode_event, events)) + encoder.finish_stream()
    assert stream.startswith(b"[")
    assert json.loads(stream) == [{}, json.loads(error)]
    assert JSON_ARRAY.create_encoder().finish_stream() == b"[]"


@pytest.mark.parametrize(("query", "is_array"), [("", True), ("?alt=json", True), ("?key=1&%24alt=sse", False)])
def test_the_query_selects_the_framing(query, is_array):
    assert (find_endpoint(f"/v1beta/models/m:streamGenerateContent{query}").framing is JSON_ARRAY) == is_array
