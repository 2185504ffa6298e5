"""Formats the log as text or as JSON lines, with no prompt text and no credentials."""

import logging
import traceback
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, override

import msgspec
import orjson

from trimtab.handles import redact_keys
from trimtab.projects import DEFAULT_OWNER, get_owner
from trimtab.signals.log_file import SharedLogHandler
from trimtab.signals.record import CallRecord, export_proxy_call, export_record
from trimtab.store.proxy_calls import ProxyCall
from trimtab.store.relayed_calls import RelayedCall
from trimtab.text.display import describe_miss, format_dollars
from trimtab.text.redaction import redact_urls

log = logging.getLogger("trimtab")


def configure_logging(as_json: bool, path: Path | None = None) -> None:
    """Send the process's log to standard error, or to a private file at `path` if an agent is using the terminal.

    This changes global state, so only Trimtab's own processes may call it.
    """
    handler = SharedLogHandler(path) if path else logging.StreamHandler()
    logging.captureWarnings(True)
    logging.raiseExceptions = False  # otherwise a full disk would print to the terminal
    handler.setFormatter(JsonFormatter() if as_json else TextFormatter("%(asctime)s %(message)s", "%H:%M:%S"))
    logging.basicConfig(handlers=[handler])
    log.setLevel(logging.INFO)


def log_call(record: CallRecord) -> None:
    level = logging.WARNING if record.alerts else logging.INFO
    if log.isEnabledFor(level):
        # Unlike `log.log`, this does not walk the stack to find the caller.
        log.handle(log.makeRecord(log.name, level, "", 0, _CallMessage(record), (), None))


def log_relayed_call(record: RelayedCall) -> None:
    log.info("%s %s: relayed and not trimmed, since Trimtab does not parse this API.", record.upstream, record.endpoint)


def log_proxy_call(proxy_call: ProxyCall) -> None:
    level = logging.WARNING if proxy_call.outcome == "failed" else logging.INFO
    log.log(level, _ProxyCallMessage(proxy_call))


class _ProxyCallMessage:
    def __init__(self, proxy_call: ProxyCall) -> None:
        self.proxy_call = proxy_call

    def __str__(self) -> str:
        call = self.proxy_call
        outcome = f"{call.outcome}: {call.reason}" if call.reason else call.outcome
        fields = [
            f"{call.purpose} {call.conversation} {call.upstream}/{call.model}",
            *_list_owner_fields(call),
            outcome,
        ]
        if call.prompt_tokens:
            fields.append(_format_usage(call))
        if call.total_ms is not None:
            fields.append(f"{call.total_ms / 1000:.2f} s")
        return " | ".join(fields)


class _CallMessage:
    """A log message that is formatted only if a handler needs its text."""

    def __init__(self, record: CallRecord) -> None:
        self.record = record

    def __str__(self) -> str:
        record = self.record
        fields = [
            f"{record.status} {record.conversation or '-'} {record.upstream}/{record.model}",
            *_list_owner_fields(record),
            _format_action(record),
        ]
        if record.timing:
            fields.append(f"trim {record.timing}")
        if record.prompt_tokens:
            fields.append(_format_usage(record))
        if record.miss:
            fields.append(f"missed {record.missed_tokens:,}: {describe_miss(record.miss, record.miss_place)}")
        if record.tokens_recalled or record.recall_calls:
            fields.append(f"recalled {record.tokens_recalled:,} tokens, {record.recall_calls} tool calls")
        if record.retries:
            fields.append(f"retried {record.retries}x")
        if record.fault:
            fields.append(f"fault in {record.fault}")
        if record.detour:
            fields.append(f"under a {record.detour['kind']}")
        if record.mitigation:
            fields.append(f"mitigation: {record.mitigation}")
        fields.append(f"{record.total_ms / 1000:.2f} s ({record.proxy_ms:.1f} ms in Trimtab)")
        fields += [f"ALERT {kind}: {evidence}" for kind, evidence in (record.alerts or {}).items()]
        return " | ".join(fields)


def _list_owner_fields(record: CallRecord | ProxyCall) -> list[str]:
    owner = get_owner(record.scope)
    return [] if owner == DEFAULT_OWNER else [f"owner {owner}"]


def _format_action(record: CallRecord) -> str:
    tokens = f"{record.tokens_received:,}"
    if record.action not in ("pass", "shadow"):
        tokens += f" -> {record.tokens_sent:,}"
    window = f"{record.window_tokens:,} ({record.window_source})" if record.window_tokens else "an unknown window"
    return f"{record.action} {tokens} tokens of {window}"


def _format_usage(record: CallRecord | ProxyCall) -> str:
    cached_ratio = (record.cached_tokens or 0) / (record.prompt_tokens or 1)
    text = f"billed {record.prompt_tokens:,} in ({cached_ratio:.0%} cached), {record.output_tokens:,} out"
    if record.cost is not None:
        text += f", {format_dollars(record.cost)}"
    if record.is_cost_estimated:
        text += " (estimated)"
    return text


class TextFormatter(logging.Formatter):
    @override
    def format(self, record: logging.LogRecord) -> str:
        record.exc_text = None  # another handler may have cached the full traceback
        return _redact_credentials(super().format(record))

    @override
    def formatException(self, ei: Any) -> str:
        """Format a traceback without the exception's message, which may quote a prompt or a header."""
        exception_type, _, frames = ei
        return "".join(["Traceback:\n", *traceback.format_tb(frames), getattr(exception_type, "__name__", "")])


class JsonFormatter(TextFormatter):
    @override
    def format(self, record: logging.LogRecord) -> str:
        fields: dict[str, Any] = {"level": record.levelname.lower()}
        if isinstance(record.msg, _CallMessage):
            fields["event"] = "call"
            fields |= export_record(msgspec.structs.asdict(record.msg.record))
        elif isinstance(record.msg, _ProxyCallMessage):
            fields["event"] = record.msg.proxy_call.purpose
            fields |= export_proxy_call(record.msg.proxy_call)
        else:
            fields["event"] = "message"
            fields["message"] = _redact_credentials(record.getMessage())
            if record.exc_info:
                fields["traceback"] = self.formatException(record.exc_info)
        fields["time"] = datetime.fromtimestamp(record.created, UTC)
        return orjson.dumps(fields).decode()


def _redact_credentials(text: str) -> str:
    return redact_keys(redact_urls(text) if "://" in text else text)
