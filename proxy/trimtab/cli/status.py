"""The `status` command: its report, and the text forms of that report."""

import contextlib
import json
import sys
import time
from typing import TYPE_CHECKING, Any

import click

from trimtab.cli.breakdown import format_breakdown
from trimtab.cli.options import (
    OWNER_STORE_FLAGS,
    json_option,
    open_database,
    pass_settings,
    resolve_latest_call,
    resolve_scope,
)
from trimtab.cli.output import format_table
from trimtab.errors import TrimtabError
from trimtab.projects import DEFAULT_OWNER, format_scope
from trimtab.settings import SETTING_OFF_REASON, Settings
from trimtab.signals.descriptions import BASELINE_NAME, describe_refreshes, describe_relayed_calls, describe_saving
from trimtab.text.display import (
    describe_miss,
    format_abbreviated,
    format_count,
    format_dollars,
    format_duration,
    format_progress_bar,
    format_ratio,
    format_timestamp,
)

if TYPE_CHECKING:
    from trimtab.store.database import Database
    from trimtab.store.statistics import CallFilter

MAX_LISTED_CONVERSATIONS = 10
MAX_LISTED_ALERTS = 10
MAX_LISTED_CALLS = 20
POLL_INTERVAL_SECONDS = 1

type JsonObject = dict[str, Any]


@click.command("status", short_help="Show cost, savings, cache misses and health.")
@json_option
@click.option("--line", "as_line", is_flag=True, help="Print one line about the latest conversation, for a status bar.")
@click.option("--watch", is_flag=True, help="Print it again after each new call, until Ctrl-C.")
@click.option("--conversation", metavar="ID", help="Only this conversation, with its latest calls.")
@click.option("--project", help="Only this project.")
@click.option(
    "--session", metavar="ID", help="Only this session of an agent. With -, read its session_id from JSON on stdin."
)
@pass_settings(*OWNER_STORE_FLAGS)
def show_status(
    settings: Settings,
    as_json: bool,
    as_line: bool,
    watch: bool,
    conversation: str | None,
    project: str | None,
    session: str | None,
) -> None:
    """Show the calls' token usage, cost, savings, cache misses and health."""
    if as_json and as_line:
        raise click.UsageError("--json and --line cannot be used together.")
    with contextlib.ExitStack() as stack, contextlib.suppress(KeyboardInterrupt):
        try:
            database = stack.enter_context(open_database(settings))
            call_filter = _build_call_filter(database, conversation, project, session)
        except TrimtabError as error:
            if not as_line:
                raise
            click.echo(f"trimtab: {error}")  # a status bar discards the output of a command that fails
            return

        while True:
            latest_calls = _load_latest_calls(database, call_filter)
            if as_line:
                text = _format_status_line(database, call_filter)
            elif as_json:
                text = json.dumps(_build_report(database, call_filter, settings), indent=None if watch else 2)
            else:
                text = _format_report(_build_report(database, call_filter, settings), database.name, settings)
                if watch:
                    click.clear()
            click.echo(text)
            if not watch:
                return
            while _load_latest_calls(database, call_filter) == latest_calls:
                time.sleep(POLL_INTERVAL_SECONDS)


def _build_call_filter(
    database: Database, conversation: str | None, project: str | None, session: str | None
) -> CallFilter:
    from trimtab.runtime.headers import hash_session
    from trimtab.store.statistics import CallFilter

    if session == "-":
        try:
            session = str(json.loads(sys.stdin.buffer.read())["session_id"])
        except (ValueError, LookupError, TypeError) as error:
            raise TrimtabError("With --session -, stdin must be a JSON object that has a session_id.") from error
    return CallFilter(
        scope=resolve_scope(database, project) if project else None,
        conversation=resolve_latest_call(database, project, conversation).conversation if conversation else None,
        session=hash_session(session) if session else None,
    )


def _load_latest_calls(database: Database, call_filter: CallFilter) -> list[Any]:
    """Return a list of the latest call that matches `call_filter`, which is empty if there is none."""
    from trimtab.store.statistics import list_latest_calls

    return database.query(lambda connection: list_latest_calls(connection, call_filter, 1))


def _build_report(database: Database, call_filter: CallFilter, settings: Settings) -> JsonObject:
    """Return the object that --json prints."""
    from trimtab.signals.breakdown import load_breakdown
    from trimtab.signals.owners import summarize_owners
    from trimtab.signals.record import compute_token_rate, export_proxy_call, export_record
    from trimtab.store.calls import report_auxiliary_models
    from trimtab.store.capacity import measure_capacity
    from trimtab.store.proxy_calls import list_latest_summary_calls
    from trimtab.store.relayed_calls import count_relayed_calls
    from trimtab.store.search_index import get_index_progress
    from trimtab.store.statistics import (
        ALL_CALLS,
        compute_scope_totals,
        compute_totals,
        count_archived_messages,
        list_latest_calls,
        list_recent_conversations,
        summarize_cache_misses,
    )

    with database.snapshot() as connection:
        totals = compute_totals(connection, call_filter)
        models = [model for model in report_auxiliary_models(connection) if model["in_use"]]
        embedder_name = next((model["model"] for model in models if model["job"] == "embedder"), None)
        alert_calls = list_latest_calls(connection, call_filter, MAX_LISTED_ALERTS, non_null_column="alerts")
        if call_filter.conversation:
            latest_calls = list_latest_calls(connection, call_filter, MAX_LISTED_CALLS)
            conversations = []
        else:
            latest_calls = list_latest_calls(connection, call_filter, 1)
            conversations = list_recent_conversations(connection, call_filter, MAX_LISTED_CONVERSATIONS)
        scope_totals = compute_scope_totals(connection, call_filter)
        return totals | {
            "tokens_per_second": compute_token_rate(totals["output_tokens"], totals["generating_ms"]),
            "archived_messages": count_archived_messages(connection),
            "store": None if database.owner else measure_capacity(database, settings)._asdict(),
            "index": get_index_progress(connection, embedder_name),
            "models": models,
            "latest_summaries": list(map(export_proxy_call, list_latest_summary_calls(connection, call_filter))),
            "relayed": count_relayed_calls(connection, call_filter),
            "misses": summarize_cache_misses(connection, call_filter),
            "latest_alerts": [export_record(call) for call in alert_calls],
            "latest_calls": [export_record(call) for call in latest_calls],
            "owners": summarize_owners(connection, settings, scope_totals, includes_idle=call_filter == ALL_CALLS),
            "recent": conversations,
            "breakdown": load_breakdown(connection, call_filter, totals),
        }


def _format_status_line(database: Database, call_filter: CallFilter) -> str:
    """Describe the latest call that is not an auxiliary request, and the totals of its conversation."""
    from trimtab.signals.record import export_record
    from trimtab.store.statistics import CallFilter, compute_totals

    calls = _load_latest_calls(database, call_filter._replace(excludes_auxiliary=True))
    if not calls:
        return "trimtab: no calls yet"
    call = export_record(calls[0])
    totals = database.query(
        lambda connection: compute_totals(connection, CallFilter(conversation=call["conversation"]))
    )
    is_estimated = bool(totals["calls_with_estimated_cost"])

    size = format_abbreviated(call["tokens_sent"])
    if call["pressure"] is not None:
        estimate_marker = "~" if call["window_source"] == "estimate" else ""
        size += f"/{estimate_marker}{format_abbreviated(call['window_tokens'])} ({call['pressure']:.0%})"
    fields = [f"trimtab {size}"]
    if call["detour"]:
        fields.append(call["detour"].upper())
    if totals["trims"]:
        fields.append(format_count(totals["trims"], "trim"))
    if totals["cached_tokens"]:
        fields.append(f"cache {format_ratio(totals['cached_tokens'], totals['prompt_tokens'])}")
    if call["miss"]:
        fields.append(f"miss: {call['miss']}")
    if totals["cost"] is not None:
        fields.append(format_dollars(totals["cost"], is_estimated) + ("+" if totals["calls_without_price"] else ""))
    if saving := describe_saving(totals):
        fields.append(saving)
    if call["health"] is not None:
        fields.append(f"health {call['health']:.2f}")
    if call["alerts"]:
        fields.append(f"ALERT {', '.join(call['alerts'])}")
    return " | ".join(fields)


def _format_report(report: JsonObject, store_name: str, settings: Settings) -> str:
    rows = _build_summary_rows(report, store_name, settings)
    summary = "\n".join(f"{label:<10} {text}" for label, text in rows if text)
    tables = [
        _format_owner_rows(report["owners"]),
        [_format_miss_row(miss) for miss in report["misses"]],
        _format_alert_rows(report["latest_alerts"]),
        [_format_conversation_row(row) for row in report["recent"]]
        or [_format_call_row(call) for call in report["latest_calls"]],
    ]
    return "\n\n".join([summary, *(format_table(rows) for rows in tables if rows), *format_breakdown(report)])


def _build_summary_rows(report: JsonObject, store_name: str, settings: Settings) -> list[tuple[str, str]]:
    """Return the label and the text of each line above the tables. An empty text means that the line is omitted."""
    trims = format_count(report["trims"], "trim")
    recall_calls = format_count(report["recall_calls"], "tool call")
    rows = [
        ("Calls", f"{report['calls']:,} in {format_count(report['conversations'], 'conversation')}"),
        ("Trimtab", f"{report['tokens_received']:,} tokens received, {report['tokens_sent']:,} sent, {trims}"),
        ("Relayed", describe_relayed_calls(report["relayed"])),
        ("Provider", _format_usage(report)),
        ("Cost", _format_cost(report)),
        *_build_saving_rows(report),
        ("Refreshes", describe_refreshes(report)),
        ("Speed", _format_speed(report)),
        *(("Summaries", text) for text in _describe_summaries(report, settings)),
        ("Recall", f"{report['tokens_recalled']:,} tokens attached, {recall_calls} answered"),
        ("Errors", _format_errors(report)),
        ("Archive", f"{format_count(report['archived_messages'], 'message')} in {store_name}"),
        ("Store", _describe_capacity(report["store"])),
    ]
    rows += [(model["job"].title(), f"{model['model']}: {model['status']}") for model in report["models"]]
    index = report["index"]
    if any(model["job"] == "embedder" for model in report["models"]) and index["embedded"] < index["messages"]:
        rows.append(("Vectors", format_progress_bar(index["embedded"], index["messages"])))
    return rows


def _describe_capacity(fields: JsonObject | None) -> str:
    from trimtab.store.capacity import CAPACITY_ADVICE, CapacityReport

    if not fields:
        return ""
    capacity = CapacityReport(**fields)
    return (
        f"NEARLY FULL: {capacity.format_summary()}. {CAPACITY_ADVICE}" if capacity.is_low else capacity.format_summary()
    )


def _describe_summaries(report: JsonObject, settings: Settings) -> list[str]:
    """Return the lines about the summaries by the conversations' own models. A named summariser has its own line."""
    lines = [f"{call['upstream']}/{call['model']}: {call['status']}" for call in report["latest_summaries"]]
    if report["summaries"] or report["failed_summaries"]:
        lines.insert(0, f"{report['summaries']:,} written, {report['failed_summaries']:,} failed")
    if lines or any(model["job"] == "summariser" for model in report["models"]):
        return lines
    return [f"off: {SETTING_OFF_REASON}" if settings.summary_source == "off" else "none requested yet"]


def _format_usage(report: JsonObject) -> str:
    prompt_tokens = report["prompt_tokens"]
    cache_usage = f"{format_ratio(report['cached_tokens'], prompt_tokens)} cached"
    if report["written_tokens"]:
        cache_usage += f", {format_ratio(report['written_tokens'], prompt_tokens)} written"
    text = f"{prompt_tokens:,} prompt tokens ({cache_usage}), {report['output_tokens']:,} output tokens"
    if report["calls_without_usage"]:
        text += f"; no usage was reported for {format_count(report['calls_without_usage'], 'call')}"
    return text


def _format_cost(report: JsonObject) -> str:
    fields = []
    if report["cost"] is not None:
        cost = _format_partial_cost(report["cost"], report["calls_without_price"])
        if estimated_count := report["calls_with_estimated_cost"]:
            cost = f"~{cost} (the price of {format_count(estimated_count, 'call')} is estimated)"
        fields.append(cost)
        if report["summary_cost"]:
            fields.append(f"summaries are {format_dollars(report['summary_cost'])} of that")
    elif report["calls_without_price"]:
        fields.append("unknown: no model's price is known. See `price` in the settings")
    if report.get("helper_calls"):
        auxiliary_cost = _format_partial_cost(report["helper_cost"], report["helper_calls_without_price"])
        fields.append(f"auxiliary models: {auxiliary_cost}")
    return "; ".join(fields)


def _format_partial_cost(cost: float | None, unpriced_call_count: int) -> str:
    if cost is None or not unpriced_call_count:
        return format_dollars(cost)
    return f"{format_dollars(cost)}, and {format_count(unpriced_call_count, 'call')} at an unknown price"


def _build_saving_rows(report: JsonObject) -> list[tuple[str, str]]:
    """Return the lines about the saving or loss, and about its baseline."""
    saving = baseline = ""
    if report["baseline_tokens"]:
        cached_ratio = format_ratio(report["baseline_cached_tokens"], report["baseline_tokens"])
        baseline = f"{BASELINE_NAME}: "
        if report["baseline_cost"] is not None:
            baseline += f"{format_dollars(report['baseline_cost'], report['calls_with_estimated_cost'])} for "
        baseline += f"{report['baseline_tokens']:,} prompt tokens ({cached_ratio} cached), "
        baseline += f"with {format_count(report['baseline_compactions'], 'compaction')} of its own"
        saving = "unknown" if report["saved"] is None else format_dollars(0)
    if description := describe_saving(report):
        saving = f"{description}; Trimtab's own calls are counted"
    if excluded_count := report["calls_without_baseline"]:
        saving = f"{saving or 'unknown'}; this excludes {format_count(excluded_count, 'call')} with no baseline"
    return [("Loss" if description and report["saved"] < 0 else "Saved", saving), ("Baseline", baseline)]


def _format_speed(report: JsonObject) -> str:
    fields = []
    if report["mean_first_token_ms"]:
        fields.append(f"{format_duration(report['mean_first_token_ms'] / 1000)} to the first token")
    if report["tokens_per_second"]:
        fields.append(f"{report['tokens_per_second']:,.0f} tokens a second")
    if report["mean_proxy_ms"]:
        fields.append(f"{report['mean_proxy_ms']:.1f} ms in Trimtab, on average")
    return ", ".join(fields)


def _format_errors(report: JsonObject) -> str:
    fields = [
        format_count(report["errors"], "error"),
        f"{report['retries']:,} internal {'retry' if report['retries'] == 1 else 'retries'}",
        format_count(report["faults"], "fallback"),
        f"{format_count(report['alerts'], 'call')} with an alert",
    ]
    return ", ".join(fields)


def _format_owner_rows(owners: list[JsonObject]) -> list[dict[str, str]]:
    """Return no rows for a store that only one person uses, with their own API keys."""
    if all(row["owner"] == DEFAULT_OWNER and not row["spent"] for row in owners):
        return []
    return [
        {
            "Owner": row["owner"],
            "Calls": f"{row['calls']:,}",
            "Cost": format_dollars(row["cost"], row["calls_with_estimated_cost"]) if row["calls"] else "-",
            "This month with the server's keys": format_dollars(row["spent"]),
            "Cap": "-" if row["spending_cap"] is None else format_dollars(row["spending_cap"]),
        }
        for row in owners
    ]


def _format_miss_row(miss: JsonObject) -> dict[str, str]:
    return {
        "Cache missed because": describe_miss(miss["cause"], None),
        "Calls": f"{miss['calls']:,}",
        "Tokens": f"{miss['tokens']:,}",
        "Latest": ": ".join(filter(None, (miss["conversation"], miss["place"]))),
    }


def _format_alert_rows(calls: list[JsonObject]) -> list[dict[str, str]]:
    """Return a row for the latest alert of each kind in each conversation. `calls` are ordered newest first."""
    rows = {}
    for call in reversed(calls):
        for kind, evidence in call["alerts"].items():
            rows[call["conversation"], kind] = {
                "Alert": kind,
                "Time": format_timestamp(call["time"]),
                "Conversation": call["conversation"],
                "Evidence": evidence,
            }
    return list(reversed(rows.values()))


def _format_conversation_row(row: JsonObject) -> dict[str, str]:
    if row["kind"] == "aside":
        note = "auxiliary request"
    elif row["continues"]:
        note = f"continues {row['continues']}"
    else:
        note = ""
    return {
        "Conversation": row["conversation"] or "-",
        "Last call": format_timestamp(row["time"]),
        "Project": format_scope(row["scope"]) or "-",
        "Model": row["model"] or "-",
        "Calls": f"{row['calls']:,}",
        "Trims": f"{row['trims']:,}",
        "History": f"{row['tokens_received']:,}",
        "Sent": f"{row['tokens_sent']:,}",
        "Window": f"{row['window_tokens']:,} ({row['window_source']})" if row["window_tokens"] else "unknown",
        "Cost": format_dollars(row["cost"], row["calls_with_estimated_cost"]),
        "Health": _format_optional(row["health"], ".2f"),
        "Note": note,
    }


def _format_call_row(call: JsonObject) -> dict[str, str]:
    notes = []
    if call["miss"]:
        notes.append(describe_miss(call["miss"], call["miss_place"]))
    if call["timing"]:
        notes.append(f"trim {call['timing']}")
    if call["mitigation"]:
        notes.append(f"mitigation: {call['mitigation']}")
    return {
        "Turn": _format_optional(call["turn"]),
        "Time": format_timestamp(call["time"]),
        "Status": str(call["status"]),
        "Action": call["action"],
        "History": _format_optional(call["tokens_received"]),
        "Prompt": _format_optional(call["prompt_tokens"]),
        "Expected": _format_optional(call["expected_tokens"]),
        "Cached": _format_optional(call["cached_tokens"]),
        "Output": _format_optional(call["output_tokens"]),
        "Cost": "-" if call["prompt_tokens"] is None else format_dollars(call["cost"], call["is_cost_estimated"]),
        "Health": _format_optional(call["health"], ".2f"),
        "Note": "; ".join(notes),
    }


def _format_optional(value: float | None, format_spec: str = ",") -> str:
    return "-" if value is None else format(value, format_spec)
