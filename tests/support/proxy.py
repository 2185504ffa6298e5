"""Starts a proxy, in the test's process or in a subprocess, and provides a client for it."""

import asyncio
import contextlib
import json
import os
import re
import sys
import time
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import aiohttp
import msgspec
from click.testing import CliRunner

from tests.support.api_formats import build_call
from tests.support.histories import list_request_histories
from trimtab.cli import main
from trimtab.server.serve import start_server
from trimtab.settings import Settings
from trimtab.signals.record import export_record
from trimtab.store.factory import open_store
from trimtab.store.statistics import CallFilter, list_latest_calls

TRIMTAB_EXECUTABLE = str(Path(sys.executable).with_name("trimtab"))
CHAT_PATH = "/v1/chat/completions"
STARTUP_TIMEOUT_SECONDS = 60
NOTIFICATION_DELAY_SECONDS = 0.05  # for a PostgreSQL notification to reach another process
MIN_POLL_SECONDS = 0.005
MAX_POLL_SECONDS = 0.1
MAX_RECORDS = 10**6


@dataclass
class ProxyResponse:
    status: int
    headers: Mapping[str, str]
    raw: bytes

    @property
    def json(self):
        return json.loads(self.raw)

    @property
    def action(self):
        return self.headers["x-trimtab-action"]

    @property
    def error_message(self):
        return self.json["error"]["message"]


@dataclass
class ProxyClient:
    url: str
    data_directory: Path
    http: aiohttp.ClientSession
    process: asyncio.subprocess.Process | None = None
    banner: str = ""  # what a subprocess printed at startup

    async def post(self, body, path=CHAT_PATH, headers=None):
        data = body if isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"Content-Type": "application/json", **(headers or {})}
        async with self.http.post(self.url + path, data=data, headers=headers) as response:
            return ProxyResponse(response.status, response.headers, await response.read())

    async def send_chat(self, messages, path=CHAT_PATH, headers=None, **fields):
        return await self.post({"model": "m", "messages": messages, **fields}, path, headers)

    async def send_history(self, api_format, messages, headers=None, path=None, **fields):
        """Convert `messages` from Chat Completions to `api_format`, and send them."""
        default_path, body = build_call(api_format, messages, **fields)
        return await self.post(body, path or default_path, headers)

    async def replay_session(self, messages, **fields):
        """Send each request of the conversation `messages`, assert that all succeed, and return the responses."""
        responses = [await self.send_chat(history, **fields) for history in list_request_histories(messages)]
        assert [response.raw for response in responses if response.status != 200] == []
        return responses

    def run_cli(self, *arguments):
        """Run a `trimtab` command on this proxy's store, in the test's process."""
        result = CliRunner().invoke(main, [*arguments, "--data-dir", str(self.data_directory)], catch_exceptions=False)
        if self.process and "TRIMTAB_DATABASE" in os.environ:
            time.sleep(NOTIFICATION_DELAY_SECONDS)
        return result

    def create_key(self, *arguments):
        """Run `trimtab keys create`, and return the headers that carry the new key."""
        key = self.run_cli("keys", "create", *arguments).stdout.strip()
        return {"Authorization": f"Bearer {key}"}

    async def fetch_metrics(self):
        """Scrape `/metrics`, which first flushes the proxy's pending writes."""
        async with self.http.get(f"{self.url}/metrics") as response:
            return await response.text()

    async def wait_for_totals(self, call_count):
        """Return the output of `trimtab status --json` once it includes at least `call_count` calls."""

        def get_complete_totals():
            totals = json.loads(self.run_cli("status", "--json").stdout)
            return totals if totals["calls"] >= call_count else None

        with contextlib.suppress(aiohttp.ClientConnectionError):  # the proxy may have stopped
            await self.fetch_metrics()
        return await wait_until(get_complete_totals)

    def open_store(self):
        return contextlib.closing(open_store(build_settings(self.data_directory)))

    async def fetch_records(self):
        """Return the record of each call so far, oldest first."""
        await self.fetch_metrics()
        with self.open_store() as database, database.read() as connection:
            rows = list_latest_calls(connection, CallFilter(), MAX_RECORDS)
            return [SimpleNamespace(**export_record(row)) for row in reversed(rows)]


def build_settings(data_directory, **overrides):
    defaults = {"port": 0, "data_dir": str(data_directory), "database": os.environ.get("TRIMTAB_DATABASE")}
    if "observer" not in overrides:
        defaults["summariser"] = ["off"]  # a background request would make the provider's call list nondeterministic
    return msgspec.convert(defaults | overrides, Settings)


async def wait_until(predicate, timeout_seconds=20):
    """Poll `predicate` with exponential backoff, and return its first truthy result."""
    delay_seconds = MIN_POLL_SECONDS
    async with asyncio.timeout(timeout_seconds):
        while not (result := predicate()):
            await asyncio.sleep(delay_seconds)
            delay_seconds = min(2 * delay_seconds, MAX_POLL_SECONDS)
    return result


@contextlib.asynccontextmanager
async def serve_in_process(data_directory, http, settings_source=None, **overrides):
    settings = build_settings(data_directory, **overrides)
    with contextlib.closing(open_store(settings)) as database:
        async with start_server(settings, database, settings_source=settings_source) as port:
            yield ProxyClient(f"http://127.0.0.1:{port}", data_directory, http)


@contextlib.asynccontextmanager
async def serve_in_subprocess(data_directory, http, *flags, command=(TRIMTAB_EXECUTABLE,), **subprocess_options):
    """Run `trimtab serve` with `flags`. Its standard error goes to the file `log` beside `data_directory`."""
    arguments = [*command, "serve", "--port", "0", "--data-dir", str(data_directory), *flags]
    with (data_directory.parent / "log").open("ab") as log:
        process = await asyncio.create_subprocess_exec(
            *arguments, stdout=asyncio.subprocess.PIPE, stderr=log, **subprocess_options
        )
    try:
        banner = (await asyncio.wait_for(process.stdout.readuntil(b"stored in"), STARTUP_TIMEOUT_SECONDS)).decode()
        url = re.search(r"http://[\d.:]+", banner)[0]
        yield ProxyClient(url, data_directory, http, process=process, banner=banner)
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.terminate()
        await process.communicate()
