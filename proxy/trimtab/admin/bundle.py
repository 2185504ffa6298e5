"""The debug bundle: a zip file for a bug report, with no prompt text and no credentials."""

import hashlib
import io
import json
import platform
import re
import secrets
import sqlite3
import zipfile
from collections.abc import Callable, Iterable
from importlib.metadata import version
from typing import Any

import msgspec

from trimtab.settings import Settings
from trimtab.signals.record import export_proxy_call, export_record
from trimtab.store.calls import report_auxiliary_models
from trimtab.store.database import Database
from trimtab.store.maintenance import find_integrity_problems, measure_store
from trimtab.store.proxy_calls import list_latest_summary_calls
from trimtab.store.schema import REVISION
from trimtab.store.statistics import ALL_CALLS, compute_totals, list_latest_calls, summarize_cache_misses
from trimtab.text.redaction import redact_address, redact_secrets, redact_urls

MAX_CALLS = 1000
MAX_ALERTS = 100
MAX_LOG_LINES = 2000
REPORTED_PACKAGES = ("trimtab", "aiohttp", "sqlalchemy", "msgspec", "numpy", "tiktoken")
PRIVATE_KEYS = ("pin", "protect", "data_dir", "database")  # they contain the user's text or paths
AUXILIARY_MODEL_KEYS = ("helper", "observer", "reflector", "dropper", "summariser")
URL_KEYS = ("upstream", "upstreams", "price_list", "otlp_endpoint", "url", "embedder", *AUXILIARY_MODEL_KEYS)


def create_bundle(settings: Settings, database: Database) -> bytes:
    """Return the content of the zip file."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, report in _collect_reports(settings, database).items():
            archive.writestr(f"{name}.json", json.dumps(_redact_strings(report), indent=1))
        log_path = database.path.with_suffix(".log")
        if log_path.exists():
            lines = log_path.read_text("utf-8", "replace").splitlines()[-MAX_LOG_LINES:]
            archive.writestr("run.log", "\n".join(_redact_strings(line) for line in lines if not line.startswith("{")))
    return buffer.getvalue()


def _collect_reports(settings: Settings, database: Database) -> dict[str, Any]:
    """Return the JSON value of each file, by name. The names of owners and projects are replaced by salted hashes."""
    salt = secrets.token_bytes()

    def anonymize_name(name: str | None) -> str | None:
        if not name:
            return name
        return f"name {hashlib.sha256(salt + name.encode()).hexdigest()[:8]}"

    def anonymize_calls(calls: Iterable[Any], export: Callable[[Any], Any] = export_record) -> list[dict[str, Any]]:
        records = map(export, calls)
        return [record | {key: anonymize_name(record[key]) for key in ("owner", "project")} for record in records]

    versions = {"python": platform.python_version(), "system": platform.platform(), "sqlite": sqlite3.sqlite_version}
    versions |= {package: version(package) for package in REPORTED_PACKAGES}
    masked_settings = _mask_settings(msgspec.to_builtins(settings))
    masked_settings["projects"] = {anonymize_name(name): rules for name, rules in masked_settings["projects"].items()}
    with database.read() as connection:
        return {
            "about": versions,
            "settings": masked_settings,
            "store": {"revision": REVISION, "problems": find_integrity_problems(database), **measure_store(database)},
            "totals": {
                **compute_totals(connection),
                "misses": summarize_cache_misses(connection),
                "models": report_auxiliary_models(connection),
                "latest_summaries": anonymize_calls(
                    list_latest_summary_calls(connection, ALL_CALLS), export_proxy_call
                ),
            },
            "calls": anonymize_calls(list_latest_calls(connection, ALL_CALLS, MAX_CALLS)),
            "alerts": anonymize_calls(list_latest_calls(connection, ALL_CALLS, MAX_ALERTS, non_null_column="alerts")),
        }


def _mask_settings(value: Any, is_url: bool = False) -> Any:
    """Mask the values of PRIVATE_KEYS, and redact those of URL_KEYS whole, since a mistyped URL may lack its scheme."""
    if isinstance(value, dict):
        return {
            key: "[set]" if item and key in PRIVATE_KEYS else _mask_settings(item, is_url or key in URL_KEYS)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_mask_settings(item, is_url) for item in value]
    if is_url and isinstance(value, str):
        scheme = match[0] if (match := re.match(r"\w+://", value)) else ""
        return scheme + redact_address(scheme, value.removeprefix(scheme))
    return value


def _redact_strings(value: Any) -> Any:
    """Redact every string in the JSON `value`, keys included."""
    if isinstance(value, dict):
        return {_redact_strings(key): _redact_strings(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_redact_strings(item) for item in value]
    return redact_secrets(redact_urls(value)) if isinstance(value, str) else value
