"""Options that several commands share, and the settings, store, project and conversation that they select."""

import contextlib
import os
from collections.abc import Callable, Iterable, Iterator
from functools import wraps
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from trimtab.errors import TrimtabError
from trimtab.projects import DEFAULT_OWNER, find_project_root, format_scope, get_project_name
from trimtab.settings import Settings, get_flag_schemas
from trimtab.settings.source import CONFIG_VARIABLE, SettingsSource, resolve_config_file

if TYPE_CHECKING:
    from trimtab.store.database import Database

type Callback = Callable[..., None]

STORE_FLAGS = ("data_dir", "database")
OWNER_STORE_FLAGS = (*STORE_FLAGS, "owner")
SEARCH_MODEL_FLAGS = ("embedder", "helper", "allow_remote")

_PYTHON_TYPES = {"boolean": bool, "integer": int, "number": float}  # by JSON schema type


def _mark_default_project(context: click.Context, _parameter: click.Parameter, project: str | None) -> str | None:
    context.meta["has_default_project"] = True
    return project


json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
project_option = click.option(
    "--project", callback=_mark_default_project, help="Default: the project that `trimtab run` uses in this directory."
)
conversation_option = click.option(
    "--conversation", metavar="ID", help="A conversation id from `trimtab status`. Default: the latest."
)
_owner_option = click.option("--owner", metavar="NAME", help="Act as this owner, and see only their data.")
_config_option = click.option(
    "--config", type=click.Path(dir_okay=False, path_type=Path), envvar=CONFIG_VARIABLE, help="A TOML file of settings."
)


def pass_settings(*keys: str) -> Callable[[Callback], Callback]:
    """Add flags as `add_settings_flags` does, and pass the loaded `Settings` as the command's first argument."""

    def decorate(callback: Callback) -> Callback:
        @wraps(callback)
        def invoke_with_settings(**parameters: Any) -> None:
            settings = get_settings_source().load(on_notice=lambda notice: click.echo(notice, err=True))
            callback(settings, **parameters)

        return add_settings_flags(*keys)(invoke_with_settings)

    return decorate


def add_settings_flags(*keys: str) -> Callable[[Callback], Callback]:
    """Add --config, and a flag for each setting in `keys`, or for every setting if `keys` is empty.

    The command reads them through `get_settings_source`. The key "owner" adds --owner, which `open_database` applies.
    """
    schemas = {key: schema for key, schema in get_flag_schemas().items() if not keys or key in keys}

    def decorate(callback: Callback) -> Callback:
        @wraps(callback)
        def invoke_with_source(config: Path | None, **parameters: Any) -> None:
            flags = {key: parameters.pop(key) for key in schemas}
            config_file = resolve_config_file(config, os.environ, f"--config or {CONFIG_VARIABLE}")
            meta = click.get_current_context().meta
            if "owner" in keys:
                meta["owner"] = parameters.pop("owner")
            meta["settings_source"] = SettingsSource(config_file, flags)
            callback(**parameters)

        options = [_create_setting_option(key, schema) for key, schema in schemas.items()]
        if "owner" in keys:
            options.append(_owner_option)
        for option in reversed([*options, _config_option]):
            option(invoke_with_source)
        return invoke_with_source

    return decorate


def _create_setting_option(key: str, schema: dict[str, Any]) -> Callable[[Callback], Callback]:
    schema_type = schema.get("type", "string")
    default_text = f" Default: {schema['default']}." if schema["default"] else ""
    return click.option(
        f"--{key.replace('_', '-')}",
        type=click.Choice(schema["enum"]) if "enum" in schema else _PYTHON_TYPES.get(schema_type, str),
        is_flag=True if schema_type == "boolean" else None,
        default=None,  # so that an absent flag does not override the file
        multiple=schema_type == "array",
        hidden=schema.get("deprecated", False),
        help=schema["description"] + default_text,
    )


def get_settings_source() -> SettingsSource:
    """Return the source of the running command's settings."""
    source: SettingsSource = click.get_current_context().meta["settings_source"]
    return source


@contextlib.contextmanager
def open_database(settings: Settings, create: bool = False) -> Iterator[Database]:
    """Open the store, restricted to the owner that the running command names in --owner or --project, if any."""
    from trimtab.cli.audit import audit_command
    from trimtab.store.access import list_named_owners
    from trimtab.store.calls import split_project_name
    from trimtab.store.database import validate_owner
    from trimtab.store.factory import open_store

    context = click.get_current_context()
    owner, project = context.meta.get("owner"), context.params.get("project")
    with contextlib.ExitStack() as stack:
        database = stack.enter_context(contextlib.closing(open_store(settings, create)))
        if owner is None and project and "owner" in context.meta:
            owner, _ = database.query(lambda connection: split_project_name(connection, project, None))
        if owner is not None:
            owner = validate_owner(owner)
            if not create and owner not in (DEFAULT_OWNER, *database.query(list_named_owners)):
                click.echo(f"The store has no owner `{owner}`. `trimtab keys list` shows the owners.", err=True)
            database = stack.enter_context(contextlib.closing(database.restrict_to_owner(owner)))
        audit_command(database, context)
        yield database


def resolve_project(database: Database, project: str) -> str:
    """Return `project` without the OWNER/ that `open_database` has applied."""
    from trimtab.store.calls import split_project_name

    if database.owner is None:
        return project
    return database.query(lambda connection: split_project_name(connection, project, database.owner))[1]


def resolve_scope(database: Database, project: str | None, must_exist: bool = True) -> str:
    """Return the scope of `project`, or if that is None, of the working directory's project.

    An unknown project is more likely a mistake than a new one. Even without `must_exist`, it is accepted only if the
    user named it, or if there is no project yet.
    """
    from trimtab.store.access import validate_project
    from trimtab.store.calls import list_scopes
    from trimtab.types import Grant

    name = resolve_project(database, project) if project else get_project_name(find_project_root())
    validate_project(name)
    scope = Grant(database.owner or DEFAULT_OWNER, name).scope
    known_scopes = database.query(list_scopes)
    if scope in known_scopes:
        return scope

    owner_prefix = scope.removesuffix(name)
    known_projects = [
        format_scope(known_scope).removeprefix(owner_prefix)
        for known_scope in known_scopes
        if not known_scope.endswith("/")
    ]
    if not must_exist and (project or not known_projects):
        return scope
    if known_projects:
        hint = f"With --project, name one of: {', '.join(known_projects)}"
    else:
        hint = "`trimtab run` or `trimtab url` creates one"
    raise TrimtabError(f"The store has no project `{name}`. {hint}.")


def resolve_latest_call(database: Database, project: str | None, conversation: str | None) -> Any:
    """Return the record of the latest call, within `project` and `conversation` if they are given."""
    from trimtab.store.calls import find_latest_call

    scope = resolve_scope(database, project) if project else None
    return database.query(lambda connection: find_latest_call(connection, scope, conversation))


def join_arguments(arguments: Iterable[str]) -> str:
    """Join `arguments` with spaces, replacing the lone surrogates of bytes that were not UTF-8."""
    return " ".join(arguments).encode(errors="replace").decode()
