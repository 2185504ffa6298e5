"""Results that are JSON or tables, when they are shortened, clipped and compacted."""

import json
import re

import pytest

from tests.support.histories import generate_code, generate_prose, make_read_rounds, make_session, make_tool_round
from tests.support.orders import ORDER_FORMATS, format_delimited, generate_orders, has_order, make_order_session
from tests.support.trimming import build_context, trim_messages
from trimtab.trim.edits import clip_text, list_result_candidates, shorten_results
from trimtab.trim.records import list_record_candidates
from trimtab.trim.relevance import Relevance

ORDERS = generate_orders(30)


def list_candidates(messages, target_tokens):
    context = build_context(messages[1:])
    relevance = Relevance.from_context(context, target_tokens)
    return list(list_record_candidates(context, relevance, list(context.actions_by_result), target_tokens))


@pytest.mark.parametrize("indent", [None, 2])
def test_every_shortened_order_keeps_its_short_fields(indent):
    trim = trim_messages(make_order_session(*(json.dumps(order, indent=indent) for order in ORDERS)), 12_000)
    assert all(has_order(trim.text, order) for order in ORDERS)
    assert re.match(
        r"\[Trimtab shortened .* h:\w{8}\]\n\[Missing: fields description, .*notes\]", trim.get_result("call_0")
    )


@pytest.mark.parametrize("name", ["indented", "mcp", "csv"])
@pytest.mark.parametrize("later_round_count", [0, 3], ids=["clipped", "shortened"])
def test_large_result_keeps_the_short_fields_of_every_order(name, later_round_count):
    messages = make_order_session(ORDER_FORMATS[name](ORDERS)) + make_read_rounds(later_round_count)
    result = trim_messages(messages).get_result("call_0")
    assert all(has_order(result, order) for order in ORDERS)
    assert re.match(r"\[Trimtab shortened .* h:\w{8}\]\n\[Missing: fields ", result)


def test_clip_of_a_log_in_json_keeps_the_other_fields_and_the_error_line():
    log = f"first line\n{generate_code(800, 1)}\nfatal: the disk is full\n{generate_code(800, 2)}\nlast line"
    result = trim_messages(make_order_session(json.dumps({"output": log, "exit_code": 3}))).get_result("call_0")
    assert '{…,"exit_code":3}\n[Part of the string output, decoded:]\nfirst line\n' in result
    assert "\nfatal: the disk is full\n" in result
    assert result.endswith("\nlast line")


@pytest.mark.parametrize(("file_count", "has_passages"), [(2, True), (12, False)])
def test_json_that_wraps_a_few_files_is_shortened_by_passage(file_count, has_passages):
    files = [{"query": f"{index}.py", "result": generate_code(40, index)} for index in range(file_count)]
    context = build_context((make_order_session(json.dumps(files)) + make_read_rounds(1))[1:])
    relevance = Relevance.from_context(context, 4000)
    candidates = list_result_candidates(context, relevance, list(context.actions_by_result)[:1])
    assert any(candidate.span for candidate in candidates) == has_passages


def test_shortened_failure_keeps_its_long_error_field():
    output = json.dumps({"error": f"The card was declined. {generate_prose(40, 99)}", **ORDERS[0]})
    result = trim_messages(make_order_session(output) + make_read_rounds(6, line_count=50), 8000).get_result("call_0")
    assert "[Missing: fields description, notes]" in result
    assert output.partition(', "order_id"')[0].replace(": ", ":", 1) in result


def test_shortest_clip_of_json_is_only_a_marker():
    context = build_context(make_order_session(json.dumps(ORDERS))[1:])
    clip = clip_text(context, (2, 0), context.get_part((2, 0)).text, length=20)
    assert re.fullmatch(r"\[Trimtab shortened this data .* h:\w{8}\]", clip)


@pytest.mark.parametrize("path", ["orders.csv", "orders.json"])
def test_shortened_file_can_keep_exact_lines(path):
    orders = [{**order, "description": "Two mugs", "notes": "None"} for order in ORDERS]
    source = format_delimited(orders) if path.endswith("csv") else json.dumps(orders, indent=4)
    context = build_context([*make_session(0), *make_tool_round("read", "read", {"path": path}, source)][1:])
    candidates = list_result_candidates(context, Relevance.from_context(context, 4000), [(2, 0)])
    selected = [candidate for candidate in candidates if candidate.span and "ORD-7020" in candidate.text]
    (edit,) = shorten_results(context, [(2, 0)], selected)
    lines = [line for line in edit.text.split("\n") if not line.startswith("[")]
    assert set(lines) <= set(source.split("\n"))
    assert any("ORD-7020" in line for line in lines)
    assert path.endswith("json") or lines[0] == ",".join(orders[0])


@pytest.mark.parametrize("name", ["nested", "csv"])
def test_summary_has_a_line_for_each_record(name):
    candidates = list_candidates(make_order_session(ORDER_FORMATS[name](ORDERS)), 3000)
    assert all(has_order(candidate.text, order) for candidate, order in zip(candidates[-30:], ORDERS, strict=True))
    assert re.match(
        r"Records from get_order .* \(h:\w{8}\), one per line, 30 in all.*notes`:", candidates[0].group.title
    )


def test_single_records_share_a_title_and_have_a_handle_each():
    candidates = list_candidates(make_order_session(*map(json.dumps, ORDERS)), 3000)
    assert len({candidate.group for candidate in candidates}) == 1
    assert len({re.match(r"(h:\w{8}) \{", candidate.text)[1] for candidate in candidates}) == 30
    assert all(has_order(candidate.text, order) for candidate, order in zip(candidates, ORDERS, strict=True))


def test_record_without_its_id_has_the_arguments_of_its_call():
    (candidate,) = list_candidates(
        make_order_session(json.dumps({"status": "paid", "notes": generate_prose(90)})), 3000
    )
    assert candidate.text.endswith(' id=ORD-7000 → {"status":"paid",…}\n')


def test_larger_summary_has_more_short_fields():
    messages = make_order_session(json.dumps(ORDERS))
    assert "customer" not in list_candidates(messages, 3000)[0].text
    assert "customer" in list_candidates(messages, 30_000)[0].text


@pytest.mark.parametrize(("setting_count", "expected"), [(0, True), (200, False)], ids=["data", "configuration"])
def test_summary_has_records_only_of_a_data_file(setting_count, expected):
    source = json.dumps({"settings": dict.fromkeys(map(str, range(setting_count)), 1), "orders": ORDERS}, indent=2)
    messages = [*make_session(0), *make_tool_round("read", "read", {"path": "shop.json"}, source)]
    assert bool(list_candidates(messages, 3000)) == expected


@pytest.mark.parametrize("must_compact", [False, True])
def test_small_window_keeps_every_order(must_compact):
    trim = trim_messages(make_order_session(*map(json.dumps, ORDERS)), 8000, must_compact=must_compact)
    assert all(has_order(trim.text, order) for order in ORDERS)
