"""The fuzz targets. Each generates one case from its random generator, and raises if the result is wrong."""

import atexit
import base64
import contextlib
import gzip
import json
import re
import tempfile
import time
import zlib
from compression import zstd
from functools import cache
from pathlib import Path

import sqlalchemy as sql

from tests.fuzz.mutator import INLINE_WHITESPACE, mutate_bytes, mutate_value, serialize_value, split_randomly
from tests.support.agent_logs import LOG_BUILDERS
from tests.support.api_formats import ALL_API_FORMATS
from tests.support.histories import (
    TOOLS,
    make_assistant_message,
    make_call_message,
    make_image_part,
    make_system_message,
    make_text_part,
    make_tool_result,
    make_tool_round,
    make_user_message,
)
from tests.support.parsing import CachingParser
from trimtab.errors import CallError, TrimtabError
from trimtab.formats.envelope import decompress_body
from trimtab.formats.framing import DONE, EventSplitter, encode_event, get_event_data
from trimtab.formats.items import ParsedResponse
from trimtab.formats.jsonbytes import as_list, parse_json_or_none
from trimtab.formats.registry import CHAT, FORMATS_BY_NAME
from trimtab.handles import HANDLE_BYTES, format_handle, parse_handle
from trimtab.history.reader import RawRequest, parse_unmeasured_history
from trimtab.recall.answers import AnswerBuilder
from trimtab.recall.quoting import paginate_texts
from trimtab.recall.ranking import Ranker
from trimtab.recall.tool import RecallRequest, parse_recall_request
from trimtab.replay.logs import read_log
from trimtab.replay.scenario import Scenario
from trimtab.runtime.corpus_loader import CorpusLoader
from trimtab.settings import Settings
from trimtab.store.memory_files import export_memories, import_memories
from trimtab.store.schema import metadata
from trimtab.types import AccessScope

INTERNAL_TOOL = "internal"
MAX_REFORMATTED_BYTES = 5000  # a longer item may hold an integer that `json` rejects

HISTORY = [
    make_user_message("Fix the café report."),
    *make_tool_round("a", "read", {"path": "src/a.py", "lines": [1, 10**20]}, "one\ntwo 港\n\nthree 🎉\n" * 3),
    make_call_message(("b", "edit", {"path": "src/a.py", "old": "two"}), reasoning_content="Hm."),
    make_tool_result("b", "Changed."),
    make_assistant_message("Done."),
    make_user_message([make_text_part("And this?"), make_image_part(64, 64)]),
    make_assistant_message("A picture."),
]
IMAGE_HEADERS = [
    *(b"GIF89a", b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff\xe0", b"II*\0\x08\0\0\0", b"MM\0*\0\0\0\x08", b"II+\0"),
    *(b"RIFF\0\0\0\0WEBPVP8", b"\0\0\0\x0cjP  \r\n\x87\n", b"P1 ", b"BM", b"\0\0\0\x18ftypavif"),
    *(b'<svg width="1e999" height="1.5cm">', b'<?xml version="1.0"?><svg width="9" height="9"/>'),
]
SSE_LINES = (b"", b"", b"data: a", b"data:b", b"data:  c ", b": data: no", b"event: e", b"id: 1")
QUERY_FRAGMENTS = [
    *"/()[]{}|*+?.^$:-\\`'\" \n\0é港🎉\ud83cİ٣",
    *("h:", "..", "lines ", "L", "0", "2", "9" * 9, "two", "src/a.py"),
    *(r"\C", r"\b", r"\pL", r"\xff", "(?i)", "(?P<", "{999}", "/s"),
]


class NumberText(str):
    """A JSON number, as it was written."""


def parse_reference_json(text):
    """Parse `text` with the standard library, which is the reference. Raise `ValueError` if it is not JSON."""
    return json.loads(text.decode(errors="replace"), parse_int=NumberText, parse_float=NumberText, parse_constant=int)


def is_json(text):
    try:
        parse_reference_json(text)
    except ValueError, RecursionError:
        return False
    return True


def generate_request(rng):
    """Return a random API format, and a mutated request body for it."""
    mock_format = rng.choice(ALL_API_FORMATS)
    image = mutate_bytes(rng, rng.choice(IMAGE_HEADERS) + bytes(rng.choices(b"\0\0\0\1\3\x08\xff L", k=40)))
    image_part = {
        "type": "image_url",
        "image_url": {"url": f"data:image/png;base64,{base64.b64encode(image).decode()}"},
    }
    body = mock_format.build_request([make_system_message(), *HISTORY, make_user_message([image_part])])
    body |= {
        "model": "m",
        mock_format.output_limit_field: 2000,
        "tools": TOOLS[:1],
        "thinking": {"budget_tokens": 1500},
        "stream": True,
    }
    return FORMATS_BY_NAME[mock_format.name], mutate_value(rng, body, rng.choice((0, 1, 4)))


def fuzz_request(rng):
    """Check that splitting and splicing agree with a full parse, and that an edited item is still JSON."""
    api_format, value = generate_request(rng)
    body = mutate_bytes(rng, serialize_value(rng, value))
    try:
        history = parse_unmeasured_history(RawRequest(api_format, "scope", body))
    except CallError as error:
        is_utf8 = body.decode(errors="ignore").encode() == body
        is_valid = is_utf8 and is_json(body) and isinstance(parse_reference_json(body), dict)
        assert "limit" in str(error) or not is_valid
        return

    envelope = history.envelope
    expected = parse_reference_json(body)
    fields = {name: parse_reference_json(envelope.get_raw(name)) for name in envelope.fields if name in expected}
    assert fields == {name: member for name, member in expected.items() if not re.search("[\ud800-\udfff]", name)}

    items = history.system_items + history.items
    history_value = expected.get(api_format.history_field)
    expected_elements = [history_value] if type(history_value) in (str, dict) else as_list(history_value)
    assert [parse_reference_json(item.raw) for item in items] == expected_elements

    assert api_format.build_body(envelope, None, None) == body
    shortened_body = parse_reference_json(api_format.build_body(envelope, items[1:], None))
    assert shortened_body == expected | {api_format.history_field: expected_elements[1:]}
    assert is_json(api_format.build_body(envelope, items, 1100, include_usage=True))

    for item in rng.sample(items, min(len(items), 3)):
        if len(item.raw) < MAX_REFORMATTED_BYTES:
            reformatted = json.dumps(json.loads(item.raw), indent=1).encode()
            assert b"Infinity" in reformatted or api_format.parse_item(reformatted).content_hash == item.content_hash
        assert all(is_json(edited.raw) for edited in generate_edits(rng, api_format, item) if edited)


def generate_edits(rng, api_format, item):
    if item.role == "assistant":
        yield api_format.unbind_reasoning(item, as_text=True)
    elif item.parts:
        yield api_format.replace_parts(item, {len(item.parts) - 1: ("cut", rng.random() < 0.5)})
        yield api_format.prepend_text(item, "before")
        yield api_format.add_breakpoint(item, "5m", before_last_text=rng.random() < 0.5)
        attachments = api_format.list_carried_blocks([item], item)
        yield api_format.append_text(item, ["after"], attachments, as_separate_block=False)


def fuzz_history(rng):
    """Check that a body parses the same after similar bodies as it does with an empty cache."""
    api_format, value = generate_request(rng)

    def parse_body(parser, body):
        try:
            history = parser.parse_body(api_format, "scope", body)
        except CallError as error:
            return error.code
        return (
            history.envelope,
            [item.raw for item in history.system_items],
            [item.raw for item in history.items],
            history.prefix_hashes,
            history.size.round(3).tolist(),
            history.has_server_side_items,
        )

    body = serialize_value(rng, value)
    parser = CachingParser()
    parse_body(parser, body)
    for _ in range(3):
        similar_body = generate_similar_body(rng, body, api_format.history_field)
        assert parse_body(parser, similar_body) == parse_body(CachingParser(), similar_body)


def generate_similar_body(rng, body, history_field):
    """Return bytes that share a prefix with `body`."""
    offset = rng.randint(len(body) // 2, len(body))
    second_history = serialize_value(rng, mutate_value(rng, HISTORY[:2]))
    value_end = rng.choice([match.end() for match in re.finditer(rb"[}\]\d]|$", body)])
    insertion = rng.choice((b"]}", b",7", b"7", b".5", b"e1", b',{"id":"x"}'))
    candidates = (
        body[:offset] + mutate_bytes(rng, body[offset:], 0.6),
        body.rstrip()[:-1] + b',"%b":%b}' % (history_field.encode(), second_history),
        body[:value_end] + insertion + body[value_end:],
        body[:value_end] + b"]}",
    )
    return rng.choice(candidates)


def fuzz_encoding(rng):
    """Check that a compressed body is either restored exactly or rejected."""
    encoding, compress = rng.choice((("gzip", gzip.compress), ("deflate", zlib.compress), ("zstd", zstd.compress)))
    body = serialize_value(rng, HISTORY)
    compressed = compress(body)
    assert decompress_body(compressed, encoding) == body
    with contextlib.suppress(CallError):
        assert decompress_body(compressed[: rng.randrange(1, len(compressed))], encoding) == body
    with contextlib.suppress(CallError):
        decompress_body(mutate_bytes(rng, compressed, 0.7), encoding)


def fuzz_events(rng):
    """Check that events have the data that the SSE standard specifies, and are independent of chunk boundaries."""

    def split_events(chunks):
        splitter = EventSplitter()
        return [event for chunk in [*chunks, b""] for event in splitter.feed(chunk)]

    lines = rng.choices(SSE_LINES, k=12)
    stream = rng.choice((b"", b"\xef\xbb\xbf")) + rng.choice((b"\n", b"\r\n", b"\r")).join(lines)
    expected_data = []
    for event in b"\n".join(lines).split(b"\n\n"):
        data_lines = [line for line in event.split(b"\n") if line.startswith(b"data:")]
        expected_data.append(b"\n".join(line.removeprefix(b"data:").removeprefix(b" ") for line in data_lines))
    assert list(filter(None, map(get_event_data, split_events([stream])))) == list(filter(None, expected_data))

    stream = mutate_bytes(rng, stream, 0.8)
    assert split_events(split_randomly(rng, stream)) == split_events([stream])
    assert b"".join(split_events([stream])) == stream


def fuzz_response(rng):
    """Check that any response can be parsed and merged, and that one with no internal call is relayed unchanged."""
    mock_format = rng.choice(ALL_API_FORMATS)
    api_format = FORMATS_BY_NAME[mock_format.name]
    is_stream = rng.random() < 0.7
    merger = api_format.merger_class(INTERNAL_TOOL)
    for _ in range(2):
        data_list = generate_response_data(rng, mock_format, is_stream)
        response = ParsedResponse(200)
        for data in data_list:
            api_format.parse_response(response, data)
            assert is_json(api_format.rewrite_usage(data, 1000)) or not is_json(data)
            api_format.encode_error_event(data)
        assert all(count >= 0 for count in (response.usage or ())[:5])

        if is_stream:
            events = list(map(encode_event, data_list))
            client_events = [sent for event in events for sent in merger.filter_event(event, get_event_data(event))]
            client_events += merger.flush_events()
            is_unchanged = list(filter(get_event_data, client_events)) == list(filter(get_event_data, events))
        else:
            is_unchanged = list(map(merger.filter_body, data_list)) + merger.flush_events() == data_list
        # A Chat merger may delay and join the fragments of a call.
        assert is_unchanged or merger.has_internal_call or api_format is CHAT
        for raw in merger.get_round_elements():
            assert is_json(api_format.parse_item(raw).raw)
        merger.start_round()


def generate_response_data(rng, mock_format, is_stream):
    """Return the data of each event of a mutated stream, or a list of at most one mutated response body."""
    calls = [(name[0], name, {"query": "x"}) for name in rng.sample((INTERNAL_TOOL, "read"), rng.randrange(3))]
    message = make_call_message(*calls, reasoning_content="Hm.", content="So.")
    request = {"messages": [], "stream_options": {"include_usage": True}}
    body, events = mock_format.build_response(request, message, "stop", 90, 9)
    values = [parse_json_or_none(get_event_data(event)) for event in events] if is_stream else [body]
    if rng.random() < 0.1:
        values.append({"error": {"message": "prompt is too long"}})
    data_list = [
        DONE if value is None else mutate_bytes(rng, serialize_value(rng, value, INLINE_WHITESPACE), 0.03)
        for value in as_list(mutate_value(rng, values, 4))
    ]
    return data_list if is_stream else data_list[:1]


@cache
def load_corpus():
    history = parse_unmeasured_history(RawRequest(CHAT, "scope", json.dumps({"messages": HISTORY}).encode()))
    loader = CorpusLoader(None)
    return loader.load_request_corpus(history.items, history.prefix_hashes, len(history.items), has_project_key=False)


def fuzz_query(rng):
    """Check that a handle resolves, pages concatenate to their text, and any query is answered or rejected."""
    corpus = load_corpus()
    prefix_hash = rng.choice(corpus.prefix_hashes)
    handle = format_handle(prefix_hash)
    quoted_handle = rng.choice(("{}", "`{}`", "({})", " {}. ", '"{}"')).format(rng.choice((handle, handle.upper())))
    assert parse_handle(quoted_handle) == RecallRequest(quoted_handle).address[0] == prefix_hash[:HANDLE_BYTES]
    first_line = rng.randint(1, 99)
    last_line = rng.randint(99, 999)
    address = RecallRequest(f"{handle}:src/a.py:{first_line}-{last_line}").address
    assert address[2:4] == ("src/a.py", (first_line, last_line))

    text = "".join(rng.choices(("a" * 90, "\n", "港", " "), k=rng.randrange(60)))
    pages = [page for page, _ in paginate_texts([("Title", text)], rng.randrange(300), len)]
    assert "".join(page.partition("```\n")[2].removesuffix("\n```") for page in pages) == text

    fragments = "".join(rng.choices([*QUERY_FRAGMENTS, handle, handle.removeprefix("h:")], k=rng.randrange(7)))
    query = rng.choice(("{}", "/{}/", handle + "{}", handle + ":{}")).format(fragments * rng.choice((1, 1, 1, 150)))
    parse_handle(query)
    mode = rng.choice(("search", "search", "regex", "file", "touched", query))
    page = rng.choice(("1", "1", "2", query))
    with contextlib.suppress(TrimtabError):
        request = parse_recall_request([("query", query), ("mode", mode), ("page", page)])
        builder = AnswerBuilder(corpus, Ranker(), len, rng.choice((200, 4000)), clock=time.monotonic)
        answer = builder.build_answer(request) or ""
        answer.encode()  # raises for a lone surrogate
        for start, end, line_count in re.findall(r"\[lines (\d+)-(\d+) of (\d+)\]", answer):
            assert 1 <= int(start) <= int(end) <= int(line_count)


def fuzz_log(rng):
    """Check that a log file is either rejected or yields requests that are JSON."""
    if build_log := rng.choice((*LOG_BUILDERS, None)):
        records = as_list(mutate_value(rng, build_log(HISTORY[:6]), 4))
        data = b"\n".join(serialize_value(rng, record, INLINE_WHITESPACE) for record in records)
    else:
        _, request = generate_request(rng)
        data = serialize_value(rng, request)
    filename, compress = rng.choice((("log", bytes), ("log", bytes), ("log.gz", gzip.compress)))
    with tempfile.TemporaryDirectory() as directory, contextlib.suppress(TrimtabError):
        path = Path(directory, filename)
        path.write_bytes(mutate_bytes(rng, compress(mutate_bytes(rng, data)), 0.1))
        for recording in read_log(path).recordings:
            (recording.name + recording.model).encode()  # raises for a lone surrogate
            calls = Scenario.from_recording(recording, Settings()).recorded_calls
            assert all(0 <= call.time < 2**33 for call in calls)
            body = recording.build_request(recording.build_static_fields(8000), calls[-1].history_length)
            assert len(parse_reference_json(body)[recording.api_format.history_field]) == calls[-1].history_length


@cache
def create_sql_engine():
    engine = sql.create_engine("sqlite://")
    metadata.create_all(engine)
    atexit.register(engine.dispose)
    return engine


def fuzz_memory(rng):
    """Check that a memory file is either rejected, or imports memories whose export imports again unchanged."""
    fields = {"kind": "fact", "time": "2026-01-02T03:04:05Z", "sources": ["ab" * 32], "upstreams": ["http://a"]}
    memories = [
        fields | {"text": "Use tabs.", "id": "a", "state": "superseded", "successor": "b"},
        fields | {"text": "Use spaces in the café.", "id": "b", "origin": "said"},
    ]
    data = serialize_value(rng, mutate_value(rng, {"memories": memories, "version": 1}, 0.7))
    text = mutate_bytes(rng, data, 0.2).decode(errors="surrogateescape")
    with create_sql_engine().connect() as connection:  # rolled back on exit
        try:
            counts = import_memories(connection, "one", text)
        except TrimtabError:
            assert not json.loads(export_memories(connection, AccessScope("one")))["memories"]
            return
        exported = export_memories(connection, AccessScope("one"))
        assert import_memories(connection, "one", exported) == (0, 0, counts.added_count)
        assert import_memories(connection, "two", exported) == counts._replace(skipped_count=0)


TARGETS = {
    "request": fuzz_request,
    "history": fuzz_history,
    "encoding": fuzz_encoding,
    "events": fuzz_events,
    "response": fuzz_response,
    "query": fuzz_query,
    "log": fuzz_log,
    "memory": fuzz_memory,
}
