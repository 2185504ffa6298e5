"""The dashboard's child processes. Each reads its settings from stdin, because they may contain a password."""

import asyncio
import contextlib
import os
import signal
import sys

import msgspec

from trimtab.dashboard.app import serve_dashboard
from trimtab.dashboard.context import UPDATE_TOPICS_COMMAND, DashboardContext
from trimtab.plugins.topics import TopicIndex
from trimtab.settings import Settings
from trimtab.settings.source import SettingsSource
from trimtab.signals.logs import configure_logging
from trimtab.store.factory import open_store

NICE_INCREMENT = 10


async def serve_for_proxy() -> None:
    """Print the dashboard's port, and serve until the proxy that started this process closes stdin."""
    settings, source = msgspec.json.decode(sys.stdin.buffer.readline(), type=tuple[Settings, SettingsSource])
    configure_logging(settings.log_format == "json")
    async with serve_dashboard(DashboardContext(settings, source, open_store(settings)), "127.0.0.1", 0) as port:
        print(port, flush=True)
        await asyncio.to_thread(sys.stdin.buffer.read)


def update_topics() -> None:
    """Update the topics of one project, which can take minutes."""
    settings, scope = msgspec.json.decode(sys.stdin.buffer.read(), type=tuple[Settings, str])
    TopicIndex.load(open_store(settings), scope, reads_all=True)


def main() -> None:
    if sys.argv[1:] == [UPDATE_TOPICS_COMMAND]:
        update_topics()
        return
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is meant for the proxy, or for the agent that it runs
    with contextlib.suppress(AttributeError):  # Windows has no `nice`
        os.nice(NICE_INCREMENT)
    asyncio.run(serve_for_proxy())


if __name__ == "__main__":
    main()
