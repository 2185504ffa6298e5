"""The agent's process, which keeps the terminal."""

import asyncio
import contextlib
import os
import shutil
import signal
from pathlib import Path

from trimtab.agents.launch import Launch, resolve_command
from trimtab.errors import TrimtabError

FORWARDED_SIGNALS = ("SIGINT", "SIGQUIT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2")
KEYBOARD_SIGNALS = ("SIGINT", "SIGQUIT")


class AgentStartError(TrimtabError):
    """The agent's command is missing, or cannot be executed."""


def require_program(name: str) -> None:
    if os.name == "nt":  # it would otherwise prefer a program in the repository to the one on PATH
        os.environ["NODEFAULTCURRENTDIRECTORYINEXEPATH"] = "1"
    if not shutil.which(name):
        raise AgentStartError(f"There is no command `{name}`.")


async def run_process(launch: Launch) -> int:
    """Start the agent, forward signals to it, and return its return code."""
    received_signals = _capture_signals()
    try:
        process = await asyncio.create_subprocess_exec(
            *resolve_command(launch.command), env=launch.env, close_fds=False
        )
    except OSError as error:
        raise AgentStartError(f"Cannot start `{launch.command[0]}`: {error.strerror}") from error

    async def forward_signals() -> None:
        while True:
            received_signal = await received_signals.get()
            if received_signal.name in KEYBOARD_SIGNALS and _is_in_foreground():
                continue  # the terminal sent it to the agent too
            with contextlib.suppress(ProcessLookupError):
                process.send_signal(received_signal)

    forwarding_task = asyncio.create_task(forward_signals())
    return_code = await process.wait()
    forwarding_task.cancel()
    return return_code


def _capture_signals() -> asyncio.Queue[signal.Signals]:
    """Install handlers for FORWARDED_SIGNALS, and return the queue that they fill."""
    loop = asyncio.get_running_loop()
    queue: asyncio.Queue[signal.Signals] = asyncio.Queue()

    def handle_signal(number: int, _frame: object) -> None:
        loop.call_soon_threadsafe(queue.put_nowait, signal.Signals(number))

    for name in FORWARDED_SIGNALS:
        number = getattr(signal, name, None)  # Windows lacks most
        if number is None:
            continue
        if name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN:
            continue  # under nohup, the agent must inherit SIG_IGN
        signal.signal(number, handle_signal)
    return queue


def _is_in_foreground() -> bool:
    if os.name == "nt":
        return True
    with contextlib.suppress(OSError), Path("/dev/tty").open("rb", buffering=0) as terminal:
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
