import pytest

from tests.support.api_formats import ALL_API_FORMATS
from tests.support.recall import RECALL_TOOL_NAME
from trimtab.formats.base import KEEPALIVE_SECONDS, MAX_PREAMBLE_LENGTH
from trimtab.formats.framing import KEEPALIVE_EVENT, get_event_data
from trimtab.formats.registry import FORMATS_BY_NAME
from trimtab.formats.schema_merger import SchemaMerger


@pytest.mark.parametrize("api_format", ALL_API_FORMATS, ids=lambda value: value.name)
def test_a_stream_gets_keepalives_until_its_text_exceeds_a_preamble(api_format, monkeypatch):
    monkeypatch.setattr("trimtab.formats.schema_merger.monotonic", lambda: 0)
    merger = SchemaMerger(FORMATS_BY_NAME[api_format.name], RECALL_TOOL_NAME)
    event = api_format.encode_text_delta("x" * (MAX_PREAMBLE_LENGTH // 2))

    def send_event():
        return merger.filter_event(event, get_event_data(event))

    assert send_event() == []
    monkeypatch.setattr("trimtab.formats.schema_merger.monotonic", lambda: KEEPALIVE_SECONDS)
    assert send_event() == [KEEPALIVE_EVENT]
    assert send_event() == [event] * 3
    assert send_event() == [event]
    assert merger.flush_events() == []
