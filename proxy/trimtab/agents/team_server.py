"""Runs an agent through a team's server, with no local proxy or store."""

import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path

import aiohttp
import msgspec

from trimtab.agents.adapters import configure_agent
from trimtab.agents.launch import CompactionPolicy, Launch
from trimtab.agents.process import require_program, run_process
from trimtab.errors import TrimtabError
from trimtab.formats.jsonbytes import as_text, get_path, parse_json_or_none
from trimtab.handles import redact_keys
from trimtab.memory.changes import MemoryStatus
from trimtab.projects import find_project_root
from trimtab.server.discovery import DISCOVERY_PATH, MEMORIES_PATH, ServerDescription, hash_api_url
from trimtab.text.display import replace_unprintable
from trimtab.text.redaction import redact_urls
from trimtab.tls import get_tls_context
from trimtab.upstreams import BUILTIN_UPSTREAMS, find_http_proxy

KEY_VARIABLE = "TRIMTAB_SERVER_KEY"
DISCOVERY_TIMEOUT_SECONDS = 15
PLACEHOLDER_API_KEY = "replaced-by-trimtab"  # an agent does not start without an API key
UNKNOWN_UPSTREAM = "_unknown"  # not a valid name, so the server answers 404 and lists the valid ones
API_KEY_VARIABLES = {"openai": ("OPENAI_API_KEY", "CODEX_API_KEY")}  # for other providers, NAME_API_KEY


class InvalidKeyError(TrimtabError):
    """The server rejected the project key."""


async def _fetch_document(server_url: str, path: str, key: str) -> tuple[int, bytes]:
    """Return the status and the body of the response."""
    connector = aiohttp.TCPConnector(ssl=get_tls_context())
    timeout = aiohttp.ClientTimeout(total=DISCOVERY_TIMEOUT_SECONDS)
    url, headers = server_url + path, {"x-trimtab-key": key}
    try:
        async with (
            aiohttp.ClientSession(connector=connector, timeout=timeout) as session,
            session.get(url, headers=headers, proxy=find_http_proxy(server_url), allow_redirects=False) as response,
        ):
            return response.status, await response.read()
    except (aiohttp.ClientError, TimeoutError) as error:
        raise TrimtabError(f"Cannot reach {server_url}: {redact_urls(str(error)) or 'timeout'}") from error


async def fetch_memory_statuses(server: TeamServer) -> list[MemoryStatus] | None:
    """Return None if the server does not answer, which must not fail the run."""
    try:
        _, body = await _fetch_document(server.url, MEMORIES_PATH, server.key)
        return msgspec.json.decode(body, type=list[MemoryStatus])
    except TrimtabError, msgspec.DecodeError:
        return None


async def fetch_description(server_url: str, key: str) -> ServerDescription:
    status, body = await _fetch_document(server_url, DISCOVERY_PATH, key)
    if status == HTTPStatus.UNAUTHORIZED:
        message = as_text(get_path(parse_json_or_none(body), "error", "message"))
        raise InvalidKeyError(f"{server_url} rejected the key. {replace_unprintable(message)}")
    try:
        return msgspec.json.decode(body, type=ServerDescription)
    except msgspec.DecodeError as error:
        raise TrimtabError(
            f"{server_url} answered with status {status}, and not as a Trimtab newer than 0.1.0 does."
        ) from error


@dataclass
class TeamServer:
    url: str
    key: str = field(repr=False)
    description: ServerDescription

    def find_upstream(self, api_url: str) -> str | None:
        """Return the name of the server's upstream that an agent's `api_url` stands for."""
        upstreams = self.description.upstreams
        # In order: the upstream's own URL, its URL on the server, and the provider that has its name.
        candidates = [
            *((name, upstream.url_hash) for name, upstream in upstreams.items()),
            *((name, hash_api_url(f"{self.url}/{name}")) for name in upstreams),
            *((name, hash_api_url(url)) for name, url in BUILTIN_UPSTREAMS.items() if name in upstreams),
        ]
        expected_hash = hash_api_url(api_url)
        return next((name for name, url_hash in candidates if url_hash == expected_hash), None)

    def list_key_variables(self, upstream_name: str | None) -> list[str]:
        """Return the API key variables whose values the server would replace with its own key."""
        names = [name for name, upstream in self.description.upstreams.items() if upstream.has_server_key]
        if upstream_name:
            names = ["anthropic", "openai"] if upstream_name in names else []
        return [
            variable
            for name in names
            if name in BUILTIN_UPSTREAMS
            for variable in API_KEY_VARIABLES.get(name, (f"{name.upper()}_API_KEY",))
        ]


async def run_agent_on_server(
    server: TeamServer, command: Sequence[str], upstream_name: str | None, should_disable_compaction: CompactionPolicy
) -> int:
    """Run `command` with its model calls redirected to `server`, and return its return code.

    A provider that the server lacks is redirected too, so that its calls fail instead of bypassing the server.
    """
    require_program(command[0])
    upstream_names = ", ".join(server.description.upstreams)
    if upstream_name and upstream_name not in server.description.upstreams:
        raise TrimtabError(f"With --server, --upstream must be one of: {upstream_names}.")
    upstreams_by_url: dict[str, str | None] = {}

    def create_proxy_url(api_url: str) -> str:
        upstreams_by_url[api_url] = server.find_upstream(api_url)
        return f"{server.url}/p/{server.key}/{upstreams_by_url[api_url] or UNKNOWN_UPSTREAM}"

    env = dict.fromkeys(server.list_key_variables(upstream_name), PLACEHOLDER_API_KEY) | dict(os.environ)
    env.pop(KEY_VARIABLE, None)
    with tempfile.TemporaryDirectory(prefix="trimtab-") as temporary_directory:
        launch = Launch(
            command=list(command),
            env=env,
            project_root=find_project_root(),
            temporary_directory=Path(temporary_directory),
            upstream_override=f"{server.url}/{upstream_name}/v1" if upstream_name else None,
            create_proxy_url=create_proxy_url,
            should_disable_compaction=should_disable_compaction,
        )
        with launch.cleanup:
            configure_agent(launch)
            if upstreams_by_url and not any(upstreams_by_url.values()):
                raise TrimtabError(
                    f"{server.url} has no upstream for {redact_keys(redact_urls(', '.join(upstreams_by_url)))}. "
                    f"With --upstream, name one of: {upstream_names}."
                )
            return await run_process(launch)
