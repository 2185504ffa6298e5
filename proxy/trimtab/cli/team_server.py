"""`trimtab run --server`: obtaining the member's key without a command line that contains it."""

import asyncio
import hashlib
import os
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import click

from trimtab.admin.config import write_file_atomically
from trimtab.agents.launch import read_optional_text
from trimtab.agents.team_server import (
    KEY_VARIABLE,
    InvalidKeyError,
    TeamServer,
    fetch_description,
    fetch_memory_statuses,
    run_agent_on_server,
)
from trimtab.cli.consent import is_interactive, should_disable_compaction
from trimtab.errors import TrimtabError
from trimtab.handles import KEY_PREFIX
from trimtab.memory.changes import describe_changes
from trimtab.settings import Settings
from trimtab.settings.source import SettingsSource
from trimtab.text.display import replace_unprintable
from trimtab.upstreams import is_loopback, parse_http_url

KEY_DIRECTORY_NAME = "server-keys"

_KEY = re.compile(rf"{KEY_PREFIX}[0-9a-f]+")


def run_on_server(server_url: str, source: SettingsSource, command: Sequence[str], project: str | None) -> int:
    """Return the return code of `command`. The server's settings apply, and none of the member's."""
    flags = source.flags | {"project": project, "upstream": None}
    if name := next((name for name, value in flags.items() if value), None):
        raise click.UsageError(f"--{name.replace('_', '-')} has no effect with --server, whose settings apply.")
    server = _connect_to_server(_validate_url(server_url))
    description = server.description
    settings = Settings(
        mode=description.mode,
        summariser=None if description.summarizes_with_caller_key else ("off",),
        subscription_summaries=description.subscription_summaries,
    )
    policy = partial(should_disable_compaction, settings, source)
    old_statuses = asyncio.run(fetch_memory_statuses(server))
    return_code = asyncio.run(run_agent_on_server(server, command, source.flags["upstream"], policy))
    statuses = asyncio.run(fetch_memory_statuses(server))
    if old_statuses is not None and statuses:
        for line in describe_changes(old_statuses, statuses, "The dashboard"):
            click.echo(f"trimtab: {replace_unprintable(line)}", err=True)
    return return_code


def _validate_url(url: str) -> str:
    """Return the server's root URL. `url` may also be the base URL for agents, or a page of the dashboard."""
    if KEY_PREFIX in url:
        raise TrimtabError("--server takes a URL without a key, since other users can read a command line.")
    parts = parse_http_url(url, "--server")
    if parts.query or parts.fragment or "@" in parts.netloc:
        raise TrimtabError("--server takes a URL without a query or a password.")
    if parts.scheme == "http" and not is_loopback(parts.hostname):
        click.echo(f"trimtab: {url} has no TLS, so keys and prompts cross the network unencrypted.", err=True)
    root_path = re.sub(r"/v1$|/dashboard(?:/.*)?$", "", parts.path.rstrip("/"))
    return parts._replace(path=root_path).geturl()


def _connect_to_server(url: str) -> TeamServer:
    """Use the key in `KEY_VARIABLE`, or the one saved for `url`, or else ask for one and save it."""
    if key := os.environ.get(KEY_VARIABLE):
        return _authenticate_key(url, key)
    path = _get_key_path(url)
    if key := read_optional_text(path):
        try:
            return _authenticate_key(url, key)
        except InvalidKeyError as error:
            if not is_interactive():
                raise
            click.echo(f"trimtab: {error}", err=True)
    if not is_interactive():
        raise TrimtabError(f"No key is saved for {url}. Run this in a terminal once, or set {KEY_VARIABLE}.")
    server = _authenticate_key(url, click.prompt(f"Your Trimtab key for {url}", hide_input=True, err=True))
    try:
        write_file_atomically(path, server.key)
        click.echo(f"trimtab: saved the key in {path}.", err=True)
    except TrimtabError as error:
        click.echo(f"trimtab: {error}", err=True)
    return server


def _authenticate_key(url: str, text: str) -> TeamServer:
    """`text` may be the key or the URL that `trimtab url` prints. Another secret is never sent."""
    match = _KEY.search(text)
    if not match:
        raise InvalidKeyError(f"A Trimtab key starts with {KEY_PREFIX}. The server's admin creates one.")
    return TeamServer(url, match[0], asyncio.run(fetch_description(url, match[0])))


def _get_key_path(url: str) -> Path:
    """The file is in the data directory, since people publish their config directories."""
    return Settings().data_directory / KEY_DIRECTORY_NAME / hashlib.sha256(url.encode()).hexdigest()[:32]
