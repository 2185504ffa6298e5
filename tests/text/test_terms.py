import json
import zlib

import pytest

from trimtab.text.passages import extract_names
from trimtab.text.terms import extract_terms


@pytest.mark.parametrize(
    ("text", "expected_terms"),
    [
        ("The Parsers, running.", ["parser", "run"]),
        ("parseHTTPHeader", ["parsehttpheader", "pars", "http", "header"]),
        ("src\\my_app.py", ["src/my_app.py", "my_app.py", "my_app", "src", "app", "py"]),
        ("Café—港口", ["cafe", "港口", "港", "口"]),
        ("bay\udce9code", ["bay", "code"]),
    ],
)
def test_terms_match_those_in_stored_entries(text, expected_terms):
    assert extract_terms(text).tolist() == [zlib.crc32(term.encode()) for term in expected_terms]


def test_json_string_has_the_terms_and_names_of_its_value():
    text = "x = 1\nmooring_fee = 9\r\nharbour\tclosed\nsrc\\new_bay.py"
    assert extract_terms(json.dumps(text)).tolist() == extract_terms(text).tolist()
    assert extract_names(json.dumps(text)) == extract_names(text)


def test_windows_path_keeps_the_letter_after_each_separator():
    assert extract_terms("src\\new\\notes.txt").tolist() == extract_terms("src/new/notes.txt").tolist()
