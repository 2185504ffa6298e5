"""Validating settings as a server start would, and editing the config file without losing a comment."""

import codecs
import contextlib
import errno
import os
import re
import socket
import tempfile
import threading
import tomllib
from collections import Counter
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple

import tomlkit
from tomlkit.exceptions import TOMLKitError
from tomlkit.items import Array

from trimtab.errors import TrimtabError
from trimtab.plugins.auxiliary_models import check_server_allowed, parse_model_server
from trimtab.plugins.embedders import create_embedder
from trimtab.plugins.scorers import parse_scorer_model
from trimtab.server.presence import find_running_server
from trimtab.server.upstream_policy import CredentialInjector
from trimtab.settings import ENV_PREFIX, Settings
from trimtab.settings.source import SettingsSource, read_toml
from trimtab.signals.spans import load_exporter
from trimtab.store.factory import check_store, get_local_path
from trimtab.text.redaction import redact_urls
from trimtab.upstreams import load_upstreams, parse_price_list_url

STRING_OR_COMMENT = re.compile(
    r'''"""(?:\\[\s\S]|[^\\])*?"{3,5}|'{3}[\s\S]*?'{3,5}|"(?:\\.|[^"\\\n])*"|'[^'\n]*'|#.*'''
)


_write_lock = threading.Lock()


def validate_settings(settings: Settings) -> None:
    """Raise the TrimtabError that starting a server with `settings` would raise, without any network access."""
    CredentialInjector(settings, load_upstreams(settings))
    get_local_path(settings)
    create_embedder(settings)
    load_exporter(settings)
    if settings.price_list:
        parse_price_list_url(settings.price_list)
    if scorer := parse_scorer_model(settings.pruning):
        check_server_allowed(settings, "scorer", scorer.server)
    for key, model_specs in (("helper", settings.query_expander), ("summariser", settings.summary_models)):
        for model_spec in model_specs or ():
            parse_model_server(settings, key, model_spec)


def read_config_text(path: Path) -> str:
    """Return valid TOML with LF line endings, which is empty if the file at `path` does not exist."""
    if not path.exists():
        return ""
    read_toml(path)  # for its error messages
    return path.read_text("utf-8-sig")


def save_config(source: SettingsSource, changes: Mapping[str, Any]) -> None:
    """Set the top-level values in `changes`. None removes a setting."""

    def apply_changes(text: str) -> str:
        for name, value in changes.items():
            text = set_value(text, name, value)
        return text

    edit_config(source, apply_changes)


def edit_config(source: SettingsSource, edit: Callable[[str], str]) -> None:
    """Replace the file's text with `edit(text)`, if a start would accept that both with and without overrides."""
    path = source.path.resolve()
    with _write_lock:
        try:
            old_text = read_config_text(path)
            new_text = edit(old_text)
            _validate_edit(source, tomllib.loads(old_text), tomllib.loads(new_text))
            if read_config_text(path) != old_text:  # the checks can take seconds
                raise TrimtabError(f"Another program changed {path} meanwhile. Try again.")
            write_file_atomically(path, new_text)
        except TrimtabError as error:
            raise TrimtabError(f"Not saved: {redact_urls(str(error))}") from error


def write_file_atomically(path: Path, text: str) -> None:
    """Write `text` to `path`, keeping the existing file's byte order mark, line endings and permissions."""
    try:
        old_content = path.read_bytes() if path.exists() else b""
        encoding = "utf-8-sig" if old_content.startswith(codecs.BOM_UTF8) else "utf-8"
        content = (text.replace("\n", "\r\n") if b"\r\n" in old_content else text).encode(encoding)
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as temporary_directory:
            temporary_path = Path(temporary_directory, path.name)
            temporary_path.write_bytes(content)
            temporary_path.chmod(path.stat().st_mode if path.exists() else 0o600)
            temporary_path.replace(path)
    except OSError as error:
        raise TrimtabError(f"Cannot write {path}: {error.strerror}") from error


# Checks that the next start could listen and open its store. They leave no socket, file or table behind.


def _validate_edit(source: SettingsSource, old_values: dict[str, Any], new_values: dict[str, Any]) -> None:
    # The next start may lack the flags and the TRIMTAB_* variables. Other variables are needed to expand paths.
    file_only_source = SettingsSource(source.config_file)
    file_only_environ = {name: value for name, value in os.environ.items() if not name.startswith(ENV_PREFIX)}
    server_port = None
    for candidate_source, environ in ((source, dict(os.environ)), (file_only_source, file_only_environ)):
        new_settings = candidate_source.resolve(new_values, environ)
        validate_settings(new_settings)
        try:
            old_settings = candidate_source.resolve(old_values, environ)
            store_path = get_local_path(old_settings)
        except TrimtabError:  # this edit repairs the file
            old_settings = Settings()
            store_path = get_local_path(old_settings)
        if candidate_source is source and (server_address := find_running_server(store_path)):
            _, server_port = server_address
        _check_startup(new_settings, old_settings, server_port)


def _check_startup(new: Settings, old: Settings, server_port: int | None) -> None:
    """Check only what differs from `old`, so that a database outage does not block an unrelated change.

    `server_port` is the running proxy's port, which is free again after a restart.
    """
    if (new.host, new.port) != (old.host, old.port):
        _check_address(new.host, 0 if new.port in (old.port, server_port) else new.port)
    if (new.data_directory, new.database_url) != (old.data_directory, old.database_url):
        try:
            check_store(new)
        except TrimtabError as error:
            key = "database" if new.database else "data_dir"
            raise TrimtabError(f"`{key}` is unusable. {error}") from error


def _check_address(host: str, port: int) -> None:
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)
    except (OSError, ValueError) as error:
        raise TrimtabError(
            "`host` does not resolve. It must be an IP address or a host name, with no scheme or port."
        ) from error
    errors = []
    for family, socket_type, protocol, _, address in addresses:
        try:
            with socket.socket(family, socket_type, protocol) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, os.name == "posix")  # as asyncio does
                probe.bind(address)
        except OSError as error:
            if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                raise TrimtabError(f"Cannot listen on `host` {host}, `port` {port}: {error.strerror}.") from error
            errors.append(error)
    if len(errors) == len(addresses):  # asyncio skips an unavailable address if another one binds
        raise TrimtabError(f"`host` {host} is not an address of this machine: {errors[0].strerror}.")


# Editing one top-level setting in TOML text. Other statements are copied verbatim.
# tomlkit attaches a comment to the preceding table and regroups split tables, so it only edits single statements here.


class Statement(NamedTuple):
    kind: Literal["blank", "comment", "root_pair", "header", "table_pair"]
    text: str
    setting: str | None = None  # the top-level key that it belongs to


def parse_statements(text: str) -> list[Statement]:
    """Split valid TOML with LF line endings. A comment belongs to a table if it is inside it or directly above it."""
    statements: list[Statement] = []
    table = None
    pending = ""
    for line in text.removesuffix("\n").split("\n") if text else ():
        pending += f"{line}\n"
        try:
            keys = list(tomllib.loads(pending))
        except tomllib.TOMLDecodeError:
            continue  # the value continues on the next line
        if not keys:
            statements.append(Statement("comment" if pending.strip() else "blank", pending))
        elif pending.lstrip().startswith("["):
            table = keys[0]
            statements.append(Statement("header", pending, table))
        else:
            statements.append(Statement("table_pair" if table else "root_pair", pending, table or keys[0]))
        pending = ""
    _assign_comments(statements)
    return statements


def _assign_comments(statements: list[Statement]) -> None:
    """Set `setting` on the comments and blank lines inside each table, and on the comments directly above it."""
    previous_index = None
    for index, statement in enumerate(statements):
        if statement.kind not in ("header", "table_pair"):
            continue
        if previous_index is not None and statements[previous_index].setting == statement.setting:
            start_index = previous_index + 1
        else:
            start_index = index
            while start_index and statements[start_index - 1].kind == "comment":
                start_index -= 1
        for comment_index in range(start_index, index):
            statements[comment_index] = statements[comment_index]._replace(setting=statement.setting)
        previous_index = index


def get_setting_text(text: str, name: str) -> str:
    """Return the statements of setting `name`, which are a TOML document by themselves."""
    return _join_statements([statement for statement in parse_statements(text) if statement.setting == name]).strip()


def set_value(text: str, name: str, value: Any) -> str:
    """Set a scalar or an array. None removes the setting."""
    if value is None:
        return set_table(text, name, "")
    old_text = get_setting_text(text, name)
    new_text = _update_statement(old_text, name, value) or tomlkit.dumps({name: value})
    return _replace_setting(text, name, new_text, _find_missing_comments(old_text, new_text))


def set_table(text: str, name: str, new_text: str, allow_comment_edit: bool = False) -> str:
    """Replace the statements of `name`, and keep the comments that `new_text` lacks.

    With `allow_comment_edit`, a `new_text` that changes no value may remove or reword comments.
    """
    old_text = get_setting_text(text, name)
    is_comment_edit = allow_comment_edit and tomllib.loads(old_text) == tomllib.loads(new_text)
    return _replace_setting(text, name, new_text, [] if is_comment_edit else _find_missing_comments(old_text, new_text))


def _update_statement(statement_text: str, name: str, value: Any) -> str | None:
    """Edit in place, so that each comment stays beside its item. Return None if the result is not `value`."""
    with contextlib.suppress(TOMLKitError, tomllib.TOMLDecodeError):
        document = tomlkit.parse(f"{statement_text}\n" if statement_text else "")
        array = document.get(name)
        if isinstance(array, Array) and isinstance(value, list):
            for item in [item for item in array if item not in value]:
                array.remove(item)
            for index, item in enumerate(value):
                if item not in array:
                    array.insert(index, item)
        if document.unwrap().get(name) != value or not isinstance(array, Array):
            document[name] = value
        if tomllib.loads(new_text := tomlkit.dumps(document)) == {name: value}:
            return new_text
    return None


def _find_missing_comments(old_text: str, new_text: str) -> list[str]:
    """Return the comments of `old_text` that `new_text` lacks."""
    old_comments, new_comments = (
        Counter(token.rstrip() for token in STRING_OR_COMMENT.findall(text) if token.startswith("#"))
        for text in (old_text, new_text)
    )
    return list((old_comments - new_comments).elements())


def _replace_setting(text: str, name: str, new_text: str, kept_comments: list[str]) -> str:
    """Return `text` with the statements of `name` replaced by `kept_comments` and `new_text`."""
    statements = parse_statements(text)
    replacement = parse_statements("".join(f"{comment}\n" for comment in kept_comments) + new_text)
    # Dotted keys must stay above the first header, and a header must stay below all of them.
    split_index = max(
        (index + 1 for index, statement in enumerate(replacement) if statement.kind == "root_pair"), default=0
    )
    root_part, table_part = replacement[:split_index], replacement[split_index:]
    old_indexes = [index for index, statement in enumerate(statements) if statement.setting == name]
    root_index = next((index for index in old_indexes if statements[index].kind == "root_pair"), None)
    table_index = next((index for index in old_indexes if statements[index].kind != "root_pair"), None)
    if table_index is None and not any(statement.kind == "header" for statement in table_part):
        root_part, table_part = replacement, []
    if root_index is None:
        root_index = _find_root_insertion_index(statements, name)
    if table_index is None:
        table_index = len(statements)
        if table_part and statements and statements[-1].kind != "blank":
            table_part = [Statement("blank", "\n"), *table_part]

    texts = ["" if statement.setting == name else statement.text for statement in statements] + [""]
    texts[table_index] = _join_statements(table_part) + texts[table_index]
    texts[root_index] = _join_statements(root_part) + texts[root_index]
    return "".join(texts)


def _find_root_insertion_index(statements: list[Statement], name: str) -> int:
    """Return an index above the first header, even a commented-out one: after `#name = …` if there is such a line."""
    end_index = len(statements)
    for index, statement in enumerate(statements):
        if statement.kind == "comment" and re.match(rf"\s*#\s*{name}\s*=", statement.text) and not statement.setting:
            return index + 1
        is_table = statement.setting and statement.kind != "root_pair"
        if is_table or re.match(r"\s*#\s*\[\S+\]\s*$", statement.text):
            end_index = index
            break
    last_pair_indexes = [index + 1 for index in range(end_index) if statements[index].kind == "root_pair"]
    return max(last_pair_indexes, default=end_index)


def _join_statements(statements: list[Statement]) -> str:
    return "".join(statement.text for statement in statements)
