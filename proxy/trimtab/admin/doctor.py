"""The checks of `trimtab doctor`, and the probe of model servers that `trimtab setup` also uses."""

import asyncio
import contextlib
import os
import re
import shutil
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import Any, Literal, NamedTuple
from urllib.parse import urlsplit

import aiohttp

from trimtab.admin.config import validate_settings
from trimtab.agents.launch import read_optional_text
from trimtab.errors import TrimtabError
from trimtab.formats.jsonbytes import as_list, as_text, get_path, parse_json_or_none
from trimtab.formats.listings import fetch_window
from trimtab.handles import KEY_PREFIX
from trimtab.server.presence import find_running_server
from trimtab.settings import NO_CONSENT_REASON, Settings
from trimtab.settings.source import SettingsSource
from trimtab.store.capacity import CAPACITY_ADVICE, measure_capacity
from trimtab.store.database import Database
from trimtab.store.factory import get_local_path, open_store, parse_postgres_url
from trimtab.store.maintenance import find_integrity_problems
from trimtab.store.proxy_calls import list_latest_summary_calls
from trimtab.store.statistics import CallFilter, list_latest_values, list_recent_conversations, summarize_cache_misses
from trimtab.text.display import describe_miss, format_count
from trimtab.text.redaction import redact_urls
from trimtab.tls import get_tls_context
from trimtab.tokens.catalogue import get_catalogue_window
from trimtab.upstreams import DEFAULT_UPSTREAM, Upstream, build_proxy_url, find_http_proxy, is_loopback, load_upstreams

PROBE_TIMEOUT_SECONDS = 3
MAX_PROBED_MODELS = 5
MIN_USABLE_WINDOW = 16_384  # a coding agent's own prompt takes up to about this many tokens
RECENT_PERIOD_SECONDS = 7 * 86_400
MAX_RECENT_CALLS = 500
MAX_RECENT_CONVERSATIONS = 20
MIN_REPORTED_MISSES = 3

CACHE_MISS_FIXES = {
    "system": "Keep the system prompt the same from call to call: move clocks and counters to the newest message.",
    "tools": "Keep the tools the same from call to call, and in the same order.",
    "unmarked": "Have the client set cache_control on its last message.",
}

_EMBEDDER_NAME = re.compile(r"embed|minilm|\b(?:bge|gte|e5)\b", re.IGNORECASE)
_OTHER_TRIMMER = re.compile(
    r"headroom|cliff-?compaction|context[-_]guardian|billion-context|pi-mega-compact|pi-mcb|opencode-dcp"
    r"|dynamic-context-pruning",
    re.IGNORECASE,
)
_LOOPBACK_URL = re.compile(r"//(?:127\.0\.0\.1|localhost|\[::1\]):(?P<port>\d{1,5})(?P<path>[^\s\"']*)")
_COMMENT_LINE = re.compile(r"^\s*(?:#|//).*", re.MULTILINE)


class Finding(NamedTuple):
    """The result of one check. A warning or an error has a `fix`. The field names are JSON keys."""

    check: str
    level: Literal["ok", "warning", "error"]
    text: str
    fix: str | None = None


def run_checks(source: SettingsSource) -> Iterator[Finding]:
    """Yield the findings with their URLs redacted, since users paste them into bug reports."""
    for finding in _collect_findings(source):
        yield finding._replace(text=redact_urls(finding.text), fix=finding.fix and redact_urls(finding.fix))


def _collect_findings(source: SettingsSource) -> Iterator[Finding]:
    notices: list[str] = []
    try:
        settings = source.load(on_notice=notices.append)
        validate_settings(settings)
    except TrimtabError as error:
        yield Finding("config", "error", str(error), f"Correct it in {source.path}, or in its flag or variable.")
        return
    yield Finding("config", "ok", str(source.path) if source.path.exists() else "There is no file, and none is needed.")
    for notice in notices:
        yield Finding("store", "warning", notice, "If there is no earlier store, the first start creates one.")
    if warning := settings.describe_ignored_settings():
        yield Finding("config", "warning", warning, f"Edit {source.path}, or the flag or variable.")
    yield _describe_summariser(settings)

    server_address = find_running_server(get_local_path(settings))
    if server_address:
        yield Finding("proxy", "ok", f"It is running at {build_proxy_url(*server_address)}.")
    else:
        yield Finding("proxy", "ok", "No `trimtab serve` is running. `trimtab run` needs none.")
    yield from _check_upstream(settings, has_running_server=server_address is not None)
    yield from _check_store(settings)
    yield from _check_agents(settings, server_address[1] if server_address else settings.port)


def _describe_summariser(settings: Settings) -> Finding:
    if settings.summary_source == "named":
        text = f"They are written by {', '.join(settings.summary_models)}."
    elif settings.summary_source == "off":
        text = "They are off, so a compaction calls no model."
    elif settings.subscription_summaries:
        text = "The conversation's model writes them, also with a subscription's login."
    else:
        text = "The conversation's model writes them. A subscription's login needs `subscription_summaries = true`."
    return Finding("summaries", "ok", text)


# Upstreams


@dataclass
class ProbeResult:
    upstream: Upstream
    status: int | None = None  # the HTTP status of its model list; None if it did not respond
    windows_by_model: dict[str, int | None] = field(default_factory=dict)
    embedders: list[str] = field(default_factory=list)
    is_trimtab: bool = False


async def probe_upstream(upstream: Upstream) -> ProbeResult:
    """List the models of `upstream` and their windows, with no credentials and without making it load a model."""
    result = ProbeResult(upstream)
    responses_by_path: dict[str, Any] = {}

    async def send_get(path: str) -> Any:
        url, http_proxy = upstream.build_url(path), find_http_proxy(upstream.root_url)
        try:
            async with session.get(url, proxy=http_proxy, allow_redirects=False) as response:
                content = await response.read()
        except aiohttp.ClientError, TimeoutError:
            return None
        result.status = result.status or response.status
        result.is_trimtab |= b'"trimtab_' in content or "x-trimtab-action" in response.headers
        return parse_json_or_none(content) if response.status == HTTPStatus.OK else None

    async def fetch_json(path: str, body: dict[str, str] | None) -> Any:
        if body:  # a POST would make the server load the model
            return None
        if path not in responses_by_path:
            responses_by_path[path] = await send_get(path)
        return responses_by_path[path]

    connector = aiohttp.TCPConnector(ssl=get_tls_context())
    timeout = aiohttp.ClientTimeout(total=PROBE_TIMEOUT_SECONDS)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        entries = as_list(get_path(await fetch_json("/v1/models", None), "data"))
        for model in filter(None, (as_text(get_path(entry, "id")) for entry in entries)):
            if _EMBEDDER_NAME.search(model):
                result.embedders.append(model)
            elif len(result.windows_by_model) < MAX_PROBED_MODELS:
                is_hosted = upstream.provider.name is not None
                result.windows_by_model[model] = await fetch_window(fetch_json, model, is_hosted)
    return result


async def find_local_servers(settings: Settings) -> list[ProbeResult]:
    """Probe the named upstreams on loopback, and return those that list a model."""
    local_upstreams = [
        upstream
        for name, upstream in load_upstreams(settings).items()
        if name != DEFAULT_UPSTREAM and is_loopback(urlsplit(upstream.root_url).hostname)
    ]
    results = await asyncio.gather(*map(probe_upstream, local_upstreams))
    return [result for result in results if result.windows_by_model or result.embedders]


def _check_upstream(settings: Settings, has_running_server: bool) -> Iterator[Finding]:
    upstream = load_upstreams(settings).get(DEFAULT_UPSTREAM)
    if not upstream:
        if has_running_server:
            text = "None is set. If `trimtab serve` was given an --upstream, pass it here to check it."
        else:
            text = "None is set, so the base URL names one, or `trimtab run` uses the agent's own."
        yield Finding("upstream", "ok", text)
        return

    result = asyncio.run(probe_upstream(upstream))
    yield _check_probe_status(result)
    for model, server_window in result.windows_by_model.items():
        configured_window = settings.resolve_rules(model, None, None).window
        if configured_window and server_window and configured_window > server_window:
            text = f"{model} has a window of {server_window:,} tokens, but `window` is {configured_window:,}."
            yield Finding("window", "warning", text, "Remove that setting.")
        elif configured_window:
            yield _check_window(model, configured_window, "setting")
        elif server_window:
            yield _check_window(model, server_window, "server")
        else:
            yield _check_window(model, *(get_catalogue_window(upstream, model) or (None, None)))


def _check_probe_status(result: ProbeResult) -> Finding:
    url = result.upstream.api_url
    if result.is_trimtab:
        text = f"{result.upstream.root_url} is itself Trimtab."
        return Finding("second trimmer", "error", text, "Set `upstream` to the provider.")
    match result.status:
        case None:
            fix = "Start it, or correct `upstream`. `trimtab setup` finds local servers."
            return Finding("upstream", "error", f"{url} does not respond.", fix)
        case HTTPStatus.OK:
            return Finding("upstream", "ok", f"{url} responds.")
        case HTTPStatus.BAD_REQUEST | HTTPStatus.UNAUTHORIZED | HTTPStatus.FORBIDDEN:
            return Finding("upstream", "ok", f"{url} responds. Clients must send their own API key.")
        case status:
            fix = "Check the URL's path. Some servers work although they have no model list."
            return Finding("upstream", "warning", f"{url}/models responds with status {status}.", fix)


def _check_window(model: str, window_tokens: int | None, window_source: str | None) -> Finding:
    if not window_tokens:
        fix = f'Set `window` under [models."{model}"]. Ollama reports it only while the model is loaded.'
        return Finding("window", "warning", f"The window of {model} is unknown until a call overflows it.", fix)
    size = f"{window_tokens:,} tokens"
    if window_source == "guess":
        text = f"{model} truncates or rejects prompts of more than about {size}, without reporting a limit."
        fix = f'Set `window` under [models."{model}"] to the real size, or raise the server\'s limit.'
        return Finding("second trimmer", "warning", text, fix)
    if window_source == "estimate":
        text = f"{model} is not in the catalogue. Its window is estimated at {size}, from a related model."
        return Finding("window", "ok", text)
    if window_tokens < MIN_USABLE_WINDOW:
        text = f"{model} has a window of only {size}, which an agent's own prompt may fill."
        fix = "Start the server with a larger one: OLLAMA_CONTEXT_LENGTH, llama-server -c, or vllm --max-model-len."
        return Finding("window", "warning", text, fix)
    return Finding("window", "ok", f"{model} has a window of {size}, according to the {window_source}.")


# The store


def _check_store(settings: Settings) -> Iterator[Finding]:
    if not parse_postgres_url(settings):
        path = get_local_path(settings)
        file_findings = list(_check_store_file(path))
        yield from file_findings
        if not path.exists() or any(finding.level == "error" for finding in file_findings):
            return
    try:
        with contextlib.closing(open_store(settings)) as database:
            if problems := find_integrity_problems(database):
                raise TrimtabError(f"{database.name} is corrupt: {'; '.join(problems)}.")
            yield Finding("store", "ok", f"{database.name} passed its integrity check.")
            yield _check_capacity(database, settings)
            yield from _check_recent_calls(database)
    except TrimtabError as error:
        fix = "Check `database`. If the store is corrupt, `trimtab store restore` copies a backup into a new one."
        yield Finding("store", "error", str(error), fix)


def _check_store_file(path: Path) -> Iterator[Finding]:
    directory = next(parent for parent in path.absolute().parents if parent.exists())
    if not os.access(path if path.exists() else directory, os.W_OK):
        yield Finding("store", "error", f"{path} is not writable.", "Change its owner, or set `data_dir`.")
        return
    if not path.exists():
        yield Finding("store", "ok", f"{path} will be created at the first start.")
    elif os.name == "posix" and path.stat().st_mode & 0o077:
        yield Finding("store", "warning", "Other users can read it.", f"chmod 600 {path}*")
    elif os.name == "nt" and not path.resolve().is_relative_to(Path.home().resolve()):
        text = "It is outside your user profile, so other users can read it unless Trimtab created its directory."
        fix = f'icacls "{directory}" /inheritance:r /grant:r "%USERNAME%:(OI)(CI)F"'
        yield Finding("store", "warning", text, fix)


def _check_capacity(database: Database, settings: Settings) -> Finding:
    capacity = measure_capacity(database, settings)
    text = f"The store has {capacity.format_summary()}."
    return Finding("disk", "warning", text, CAPACITY_ADVICE) if capacity.is_low else Finding("disk", "ok", text)


def _check_recent_calls(database: Database) -> Iterator[Finding]:
    call_filter = CallFilter(since=time.time() - RECENT_PERIOD_SECONDS, excludes_auxiliary=True)
    columns = ("model", "window_tokens", "window_source", "fault", "status")
    with database.read() as connection:
        calls = list_latest_values(connection, call_filter, MAX_RECENT_CALLS, *columns)
        misses = summarize_cache_misses(connection, call_filter)
        conversations = list_recent_conversations(connection, call_filter, MAX_RECENT_CONVERSATIONS)
        summary_calls = list_latest_summary_calls(connection, call_filter)

    for summary_call in summary_calls:
        if summary_call.outcome == "failed":
            text = f"The latest one by {summary_call.model} {summary_call.status}."
            yield Finding("summaries", "warning", text, 'If that persists, set `summariser` to another model or "off".')
    needs_own_compaction = any(summary_call.reason == NO_CONSENT_REASON for summary_call in summary_calls)

    latest_calls_by_model = {
        call["model"]: call for call in reversed(calls) if call["status"] < HTTPStatus.MULTIPLE_CHOICES
    }
    for model, call in latest_calls_by_model.items():
        yield _check_window(model, call["window_tokens"], call["window_source"])

    misses_by_cause = {miss["cause"]: miss for miss in misses if miss["calls"] >= MIN_REPORTED_MISSES}
    if miss := misses_by_cause.get("history"):
        text = f"The client changed its earlier messages in {miss['calls']:,} calls, and so missed the cache."
        fix = "Turn off the agent's own pruning, and any plugin or proxy that compacts."
        yield Finding("second trimmer", "warning", text, fix)
    compacted = next((row for row in conversations if row["continues"] and row["trims"]), None)
    if compacted and not needs_own_compaction:
        text = f"The agent seems to have compacted by itself before {compacted['conversation']}."
        yield Finding("second trimmer", "warning", text, "Start it with `trimtab run`, which turns that off.")
    for cause, fix in CACHE_MISS_FIXES.items():
        if miss := misses_by_cause.get(cause):
            text = f"{format_count(miss['calls'], 'call')} missed it, because {describe_miss(cause, miss['place'])}."
            yield Finding("cache", "warning", text, fix)
    if fallback_count := sum(1 for call in calls if call["fault"]):
        text = f"Trimtab fell back after an internal error in {format_count(fallback_count, 'call')}."
        yield Finding("proxy", "warning", text, "Please report it, with `trimtab bundle`.")


# Agents


class AgentConfigSpec(NamedTuple):
    """Where an agent keeps its configuration, and how that turns off its own compaction."""

    directory_variable: str
    default_directory: str  # relative to the home directory
    filenames: tuple[str, ...]
    variables: tuple[str, ...] = ()
    no_compaction_pattern: str = ""
    no_compaction_fix: str = ""


AGENT_CONFIG_SPECS = {
    "claude": AgentConfigSpec(
        "CLAUDE_CONFIG_DIR",
        ".claude",
        ("settings.json",),
        variables=("ANTHROPIC_BASE_URL", "DISABLE_AUTO_COMPACT"),
        no_compaction_pattern=r"DISABLE_AUTO_COMPACT\W+(?:1|true)",
        no_compaction_fix="Set DISABLE_AUTO_COMPACT=1",
    ),
    "codex": AgentConfigSpec("CODEX_HOME", ".codex", ("config.toml",)),
    "gemini": AgentConfigSpec(
        "GEMINI_CLI_HOME", "", (".gemini/.env",), variables=("GOOGLE_GEMINI_BASE_URL", "GOOGLE_VERTEX_BASE_URL")
    ),
    "opencode": AgentConfigSpec(
        "XDG_CONFIG_HOME",
        ".config",
        ("opencode/opencode.json", "opencode/opencode.jsonc"),
        no_compaction_pattern=r'"auto"\s*:\s*false',
        no_compaction_fix='Put "compaction": {"auto": false, "prune": false} in opencode.json',
    ),
    "pi": AgentConfigSpec("PI_CODING_AGENT_DIR", ".pi/agent", ("models.json", "settings.json")),
    "aider": AgentConfigSpec("HOME", "", (".aider.conf.yml",), variables=("OPENAI_API_BASE", "AIDER_OPENAI_API_BASE")),
}


def _check_agents(settings: Settings, proxy_port: int) -> Iterator[Finding]:
    """Check each installed agent. Its files may hold keys, so findings quote only a trimmer's name or a port."""
    installed_specs = {name: spec for name, spec in AGENT_CONFIG_SPECS.items() if shutil.which(name)}
    if not installed_specs:
        text = f"None of {', '.join(AGENT_CONFIG_SPECS)} is on the PATH. docs/clients.md covers others."
        yield Finding("agents", "ok", text)
    for name, spec in installed_specs.items():
        try:
            config_text = _read_agent_config(spec)
        except TrimtabError as error:
            yield Finding("agents", "warning", str(error), "Make it readable, and save it as UTF-8.")
            continue
        if trimmer := _OTHER_TRIMMER.search(config_text):
            fix = "Remove it. Two trimmers invalidate each other's cache, and what it removes cannot be recalled."
            yield Finding("second trimmer", "warning", f"{name} is configured with {trimmer[0].lower()}.", fix)
        yield _check_agent_url(settings, name, config_text, proxy_port)


def _read_agent_config(spec: AgentConfigSpec) -> str:
    """Return the agent's config files and variables as one text, without comment lines."""
    directory = Path(os.environ.get(spec.directory_variable) or Path.home() / spec.default_directory)
    texts = [read_optional_text(directory / filename) for filename in spec.filenames]
    texts += [f"{variable}={os.environ.get(variable, '')}" for variable in spec.variables]
    return _COMMENT_LINE.sub("", "\n".join(texts))


def _check_agent_url(settings: Settings, name: str, config_text: str, proxy_port: int) -> Finding:
    spec = AGENT_CONFIG_SPECS[name]
    paths_by_port = {int(match["port"]): match["path"] for match in _LOOPBACK_URL.finditer(config_text)}
    for port, path in paths_by_port.items():
        if port != proxy_port and path.startswith(f"/p/{KEY_PREFIX}"):
            text = f"{name} expects Trimtab on port {port}, but the port is {proxy_port}."
            return Finding("agents", "error", text, "Correct its base URL.")
    if proxy_port not in paths_by_port:
        return Finding("agents", "ok", f"{name} calls its provider directly. Start it with `trimtab run -- {name}`.")
    if not re.search(spec.no_compaction_pattern, config_text):
        text = f"{name} goes through Trimtab, and still compacts by itself."
        fix = f"{spec.no_compaction_fix}, or use `trimtab run`."
        if settings.summary_source == "auto" and not settings.subscription_summaries:
            fix += " With a subscription's login, leave it as it is."
        return Finding("second trimmer", "warning", text, fix)
    return Finding("agents", "ok", f"{name} goes through Trimtab.")
