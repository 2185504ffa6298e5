"""The command line and environment of an agent that is about to start, and readers for its config files."""

import json
import os
import re
import subprocess
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from trimtab.agents.windows import resolve_windows_command
from trimtab.errors import TrimtabError

QUERY_TIMEOUT_SECONDS = 60

_STRING_COMMENT_OR_TRAILING_COMMA = re.compile(r'("(?:[^"\\]|\\.)*")|//[^\n]*|/\*(?s:.*?)\*/|,(?=\s*[}\]])')

type CredentialKind = Literal["api_key", "login", "unknown"]
# Decides whether to switch off the agent's own compaction. It calls its argument only if the credential matters.
type CompactionPolicy = Callable[[Callable[[], CredentialKind]], bool]


@dataclass
class Launch:
    """An agent's `command` and `env`, which an adapter edits in place."""

    command: list[str]
    env: dict[str, str]
    project_root: Path
    temporary_directory: Path  # private, and removed when the run ends
    upstream_override: str | None  # the API URL that --upstream names
    # Takes an API URL, and returns a proxy URL with a key whose /v1 is forwarded to that API only.
    create_proxy_url: Callable[[str], str]
    should_disable_compaction: CompactionPolicy
    cleanup: ExitStack = field(default_factory=ExitStack)  # closed when the command has exited

    def redirect_openai_url(self, original_url: str) -> str:
        """Return the replacement for `original_url`, a base URL that includes the API version."""
        return f"{self.create_proxy_url(self.upstream_override or original_url)}/v1"

    def redirect_anthropic_url(self, original_url: str) -> str:
        """Return the replacement for `original_url`, a base URL to which the client appends /v1."""
        return self.create_proxy_url(self.upstream_override or f"{original_url.rstrip('/')}/v1")

    def get_directory(self, variable: str, default: str) -> Path:
        """Return the directory that the environment `variable` names, or else `default` under the home directory."""
        return Path(self.env.get(variable) or Path.home() / default)

    def pop_option(self, *names: str) -> list[str]:
        """Remove every occurrence of the option that has these `names` from the command, and return its values."""
        values = []
        remaining = self.command[:1]
        arguments = iter(self.command[1:])
        for argument in arguments:
            name, separator, value = argument.partition("=")
            if argument == "--":
                remaining += [argument, *arguments]
            elif name in names:
                values.append(value if separator else next(arguments, ""))
            elif argument[:2] in names and " " not in name:  # -pVALUE
                values.append(argument[2:])
            else:
                remaining.append(argument)
        self.command = remaining
        return values

    def insert_options(self, *arguments: str) -> None:
        """Insert `arguments` directly after the program's name."""
        self.command[1:1] = arguments

    def write_temporary_file(self, name: str, text: str) -> str:
        """Write `text` to a private file that lasts as long as the run, and return its path."""
        path = self.temporary_directory / name
        path.write_text(text, "utf-8")
        return str(path)

    def query_agent(self, *arguments: str, directory: Path | None = None) -> subprocess.CompletedProcess[str]:
        """Run the agent with `arguments` that make it print its configuration, in `directory` if given."""
        command = [self.command[0], *arguments]
        if directory and os.sep in command[0]:
            command[0] = str(Path(command[0]).absolute())
        try:
            return subprocess.run(
                resolve_command(command),
                cwd=directory,
                env=self.env,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                encoding="utf-8",
                timeout=QUERY_TIMEOUT_SECONDS,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise TrimtabError(f"Cannot run `{' '.join(command)}` to find its provider: {error}") from error

    def reject_project_url(self, variable: str, path: Path) -> None:
        """Raise because the project's file at `path` sets the base URL `variable`, unless --upstream overrides it.

        Whether the agent would trust that file is unknown, and a wrong guess sends the user's key to the wrong host.
        """
        if not self.upstream_override:
            raise TrimtabError(f"{path} sets {variable}. Name the upstream: trimtab run --upstream URL -- …")


def resolve_command(command: list[str]) -> list[str]:
    return resolve_windows_command(command) if os.name == "nt" else command


def read_optional_text(path: Path) -> str:
    """Return the text of the file at `path`, or an empty string if there is no such file."""
    try:
        return path.read_text("utf-8-sig") if path.is_file() else ""
    except OSError as error:
        raise TrimtabError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise TrimtabError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error


def remove_json_comments(text: str) -> str:
    """Return `text` without the comments and trailing commas that some agents allow in JSON."""
    return _STRING_COMMENT_OR_TRAILING_COMMA.sub(lambda match: match[1] or "", text)


def parse_json_object(text: str, source: str | Path) -> dict[str, Any]:
    """Parse `text`, and return an empty dict if it is not an object. `source` names it in error messages."""
    try:
        value = json.loads(text)
    except ValueError as error:
        raise TrimtabError(f"{source} is not valid JSON: {error}") from error
    return value if isinstance(value, dict) else {}


def read_json_object(path: Path) -> dict[str, Any]:
    """Return the JSON object in the file at `path`, or an empty dict if the file is missing or blank."""
    return parse_json_object(read_optional_text(path).strip() or "{}", path)
