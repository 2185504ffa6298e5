"""Starting an agent on Windows, where npm installs each program as a batch file."""

import re
import shutil
from collections.abc import Sequence
from pathlib import Path

from trimtab.errors import TrimtabError

BATCH_SUFFIXES = (".cmd", ".bat")

_NPM_SHIM_COMMAND = re.compile(r'(?:^|(?P<interpreter>"%_prog%") +)"%dp0%\\(?P<target>[^"%]+)" +%\*$', re.MULTILINE)
_CMD_METACHARACTER = re.compile(r'["%!^&|<>()\r\n]')


def resolve_windows_command(command: Sequence[str]) -> list[str]:
    """Return a command that `CreateProcess` can start, and that passes each argument of `command` unchanged.

    `CreateProcess` finds only `.exe` files, and runs a batch file through cmd.exe, which executes parts of arguments.
    """
    name, *arguments = command
    path = Path(shutil.which(name) or name)
    if path.suffix.lower() not in BATCH_SUFFIXES:
        return [str(path), *arguments]
    if target_command := _read_npm_shim(path):
        return [*target_command, *arguments]
    if match := _CMD_METACHARACTER.search("".join(arguments)):
        raise TrimtabError(
            f"{path} is a batch file, so cmd.exe would interpret the {match[0]!r} in its arguments. "
            "Remove that character, or install the agent with npm or as an .exe file."
        )
    return [str(path), *arguments]


def _read_npm_shim(path: Path) -> list[str] | None:
    """Return the command that the batch file at `path` runs, or None unless npm generated it."""
    text = path.read_text("utf-8", "replace")
    match = _NPM_SHIM_COMMAND.search(text)
    if not match or "@SET " in text:  # such a line sets a variable for the program
        return None
    target = path.parent.joinpath(*match["target"].split("\\"))
    if not match["interpreter"]:
        return [str(target)] if target.suffix.lower() == ".exe" else None
    node = shutil.which(path.with_name("node.exe")) or shutil.which("node.exe")
    return [node, str(target)] if node and 'SET "_prog=node"' in text else None
