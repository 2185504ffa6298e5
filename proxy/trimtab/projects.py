"""Project names and scopes. A scope is OWNER/NAME, and NAME is empty for calls with no key."""

import re
from pathlib import Path

DEFAULT_OWNER = "local"  # of calls with no key, and of keys that name no other owner
MAX_PROJECT_LENGTH = 200
OWNER_NAME_RULE = "up to 100 letters, digits and the characters _ . @ + -"


def is_owner_name(name: str) -> bool:
    """Return whether `name` is an owner's name in its stored form, which is in lower case."""
    return re.fullmatch(r"[a-z0-9][a-z0-9_.@+-]{0,99}", name) is not None


def format_scope(scope: str) -> str:
    return scope.removeprefix(f"{DEFAULT_OWNER}/")


def get_owner(scope: str) -> str:
    return scope.partition("/")[0]


def get_project(scope: str) -> str:
    return scope.partition("/")[2]


def find_project_root() -> Path:
    """Return the root of the git repository that contains the working directory, or else that directory."""
    working_directory = Path.cwd()
    directories = (working_directory, *working_directory.parents)
    return next((directory for directory in directories if (directory / ".git").exists()), working_directory)


def get_project_name(root: Path) -> str:
    return str(root)[-MAX_PROJECT_LENGTH:]
