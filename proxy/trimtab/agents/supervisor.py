"""The lifecycle of one run: its proxy, its temporary keys, and the agent's process, which keeps the terminal."""

import asyncio
import contextlib
import os
import tempfile
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import sqlalchemy as sql

from trimtab.agents.adapters import configure_agent, find_aws_signing_env
from trimtab.agents.launch import CompactionPolicy, Launch
from trimtab.agents.process import require_program, run_process
from trimtab.errors import StoreError
from trimtab.handles import KEY_PREFIX
from trimtab.projects import DEFAULT_OWNER, find_project_root, get_project_name
from trimtab.runtime.aws_signing import AwsCredentials
from trimtab.server.presence import find_running_server
from trimtab.settings import Settings
from trimtab.settings.source import SettingsSource
from trimtab.store.access import KEY_LEASE_SECONDS, compute_run_id, create_key, delete_keys, renew_keys
from trimtab.store.calls import split_project_name
from trimtab.store.database import Database
from trimtab.store.memory_report import describe_memory_changes, load_memory_statuses
from trimtab.store.relayed_calls import count_relayed_calls
from trimtab.store.statistics import CallFilter, compute_totals
from trimtab.store.writer import BATCH_INTERVAL_SECONDS
from trimtab.types import AccessScope, Grant
from trimtab.upstreams import (
    DEFAULT_UPSTREAM,
    build_proxy_url,
    create_exact_upstream,
    get_connect_address,
    load_upstreams,
)

KEY_RENEWAL_SECONDS = KEY_LEASE_SECONDS / 10
RENEWAL_POLL_SECONDS = 0.5  # short, so that keys are renewed as soon as a suspended machine resumes

type Address = tuple[str, int]


class RunResult(NamedTuple):
    return_code: int  # -N if signal N ended the agent
    totals: dict[str, Any]  # of the run's calls
    relayed_calls: list[dict[str, Any]]
    memory_changes: list[str]  # lines for the user


async def run_agent(
    settings: Settings,
    source: SettingsSource,
    database: Database,
    command: Sequence[str],
    project: str | None,
    can_reuse_server: bool,
    should_disable_compaction: CompactionPolicy,
) -> RunResult:
    """Run `command` until it exits, with its model calls redirected through a proxy and recorded under `project`.

    With `can_reuse_server`, a `trimtab serve` that is running on the same store is that proxy, unless the agent
    signs with AWS credentials.
    """
    require_program(command[0])
    project_root = find_project_root()
    upstream_override = load_upstreams(settings).get(DEFAULT_UPSTREAM)
    server_address = find_running_server(database.path)
    project = project or get_project_name(project_root)
    scope = Grant(project=project).scope
    old_statuses = database.query(lambda connection: load_memory_statuses(connection, AccessScope(scope)))

    async with contextlib.AsyncExitStack() as stack:
        keys = _RunKeys(database, project)

        def create_proxy_url(api_url: str) -> str:
            upstream = create_exact_upstream(api_url)
            if _is_proxy_url(api_url, server_address):
                return upstream.root_url
            return build_proxy_url(host, port, keys.get_or_create(api_url))

        launch = Launch(
            command=list(command),
            env=dict(os.environ),
            project_root=project_root,
            temporary_directory=Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="trimtab-"))),
            upstream_override=upstream_override.api_url if upstream_override else None,
            create_proxy_url=create_proxy_url,
            should_disable_compaction=should_disable_compaction,
        )
        # Only a proxy in this process has the agent's AWS environment, and may sign for the keys of this run.
        signing_env = find_aws_signing_env(launch)
        run_credentials: dict[str, AwsCredentials] = {}
        reusable_address = server_address if can_reuse_server and signing_env is None else None
        host, port = await stack.enter_async_context(
            _open_proxy(settings, source, database, reusable_address, run_credentials)
        )
        stack.callback(keys.delete_all)

        if (settings.data_dir or settings.database) and not database.is_shared:
            launch.env["TRIMTAB_DATABASE"] = settings.database_url  # so that `trimtab show` works in the agent's shell
        _add_to_no_proxy(launch.env, get_connect_address(host))
        stack.enter_context(launch.cleanup)
        configure_agent(launch)
        if signing_env is not None:
            run_credentials |= dict.fromkeys(keys.list_run_ids(), AwsCredentials(signing_env))

        stack.callback(asyncio.create_task(keys.renew_periodically()).cancel)
        return_code = await run_process(launch)

    with database.read() as connection:
        call_filter = CallFilter(runs=keys.list_run_ids())
        return RunResult(
            return_code,
            compute_totals(connection, call_filter),
            count_relayed_calls(connection, call_filter),
            describe_memory_changes(connection, scope, old_statuses),
        )


class _RunKeys:
    """The keys of one run. Each is bound to one API, and expires unless it is renewed."""

    def __init__(self, database: Database, project: str) -> None:
        self._database = database
        owner, self._project = database.query(lambda connection: split_project_name(connection, project, None))
        self._owner = owner or DEFAULT_OWNER
        self._keys_by_url: dict[str, str] = {}

    def get_or_create(self, api_url: str) -> str:
        if api_url not in self._keys_by_url:
            with self._database.write() as connection:
                self._keys_by_url[api_url] = create_key(connection, self._project, url=api_url, owner=self._owner)
        return self._keys_by_url[api_url]

    def list_run_ids(self) -> list[str]:
        return [compute_run_id(key) for key in self._keys_by_url.values()]

    def delete_all(self) -> None:
        self._try_update(delete_keys)  # a key that is left behind expires

    async def renew_periodically(self) -> None:
        renewal_time = time.time()
        while True:
            await asyncio.sleep(RENEWAL_POLL_SECONDS)
            is_due = time.time() - renewal_time > KEY_RENEWAL_SECONDS
            if is_due and await asyncio.to_thread(self._try_update, renew_keys):
                renewal_time = time.time()

    def _try_update(self, update: Callable[[sql.Connection, list[str]], object]) -> bool:
        """Call `update` with the keys, and return whether the store was available."""
        try:
            with self._database.write() as connection:
                update(connection, list(self._keys_by_url.values()))
        except StoreError:
            return False
        return True


@contextlib.asynccontextmanager
async def _open_proxy(
    settings: Settings,
    source: SettingsSource,
    database: Database,
    reusable_address: Address | None,
    run_credentials: Mapping[str, AwsCredentials],
) -> AsyncIterator[Address]:
    """Yield `reusable_address`, or else the address of a new proxy that is private, so that no run needs another."""
    if reusable_address and settings.port in (0, reusable_address[1]):
        yield reusable_address
        await asyncio.sleep(2 * BATCH_INTERVAL_SECONDS)  # for that server to record the last call
        return

    from trimtab.server.serve import start_logging, start_server, tune_process

    start_logging(settings, database.path.with_suffix(".log"))
    async with start_server(settings, database, settings_source=source, run_credentials=run_credentials) as port:
        tune_process()
        yield settings.host, port


def _is_proxy_url(url: str, server_address: Address | None) -> bool:
    """Return whether `url` has a project key, or points to the running server at `server_address`."""
    if f"/p/{KEY_PREFIX}" in url:
        return True
    return server_address is not None and f"{url}/".startswith(f"{build_proxy_url(*server_address)}/")


def _add_to_no_proxy(env: dict[str, str], host: str) -> None:
    """Exempt `host` from any HTTP proxy in `env`, which would otherwise receive the agent's calls to Trimtab."""
    if not any(name.upper() in ("HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY") for name in env):
        return
    exempt_hosts = env.get("no_proxy") or env.get("NO_PROXY")
    if exempt_hosts != "*":
        exempt_hosts = f"{exempt_hosts},{host}" if exempt_hosts else host
    env["no_proxy"] = env["NO_PROXY"] = exempt_hosts
