"""Loading settings from the config file, environment variables, flags and keyword arguments.

Nothing here changes the environment or any other global state, because it also runs inside users' programs.
"""

import contextlib
import difflib
import json
import os
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self, get_args

import msgspec
import platformdirs

from trimtab.errors import TrimtabError
from trimtab.settings.model import (
    ENV_PREFIX,
    RELOADABLE_SETTINGS,
    SETTING_KEYS,
    STORE_FILENAME,
    OwnerLimits,
    Scorer,
    Settings,
    get_flag_schemas,
)

CONFIG_VARIABLE = "TRIMTAB_CONFIG"
SQLITE_PREFIX = "sqlite:///"

_FREE_TEXT_LIST = "pin"  # the only list setting whose items may contain a delimiter
_NAME_LISTS = ("protect", "lend", "allowed_models")  # list settings whose items contain no space
_DELIMITER = re.compile(r"[,;\n](?![^\[]*\])")  # unless it is inside a wildcard's [character class]
# $NAME, ${NAME} or %NAME%. Two characters between percent signs are a URL escape.
_PATH_VARIABLE = re.compile(r"\$([A-Za-z_]\w*)|\$\{([^}]*)\}|%([A-Za-z_]\w{2,})%", re.ASCII)


class Layer(NamedTuple):
    """The values that one file, variable, flag or keyword sets. `source` names it in messages."""

    source: str
    values: Mapping[str, Any]


class _FileVersion(NamedTuple):
    modified_ns: int
    size: int
    inode: int


class SettingsSource(msgspec.Struct, dict=True):
    """Where a process gets its settings. `keywords` and `flags` override the environment, which overrides the file.

    The fields are serializable, so that a child process can load the same settings.
    """

    config_file: str | None = None  # None selects the user's config file, which need not exist
    flags: dict[str, Any] = {}
    keywords: dict[str, Any] = {}

    def __post_init__(self) -> None:
        self._loaded_version = self._read_file_version()

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any], environ: Mapping[str, str] = os.environ) -> Self:
        """Create a source from `SettingsKeywords`. Its `config`, or else TRIMTAB_CONFIG, names the config file."""
        values = {key: _convert_keyword(key, value) for key, value in keywords.items() if value is not None}
        config_file = values.pop("config", None) or environ.get(CONFIG_VARIABLE)
        if not isinstance(config_file, str | None):
            raise TrimtabError(f"The keyword argument `config` must be a path, got {config_file!r}.")
        return cls(resolve_config_file(config_file, environ, f"`config` or {CONFIG_VARIABLE}"), keywords=values)

    @cached_property
    def path(self) -> Path:
        """The path of the config file."""
        if self.config_file:
            return Path(self.config_file)
        return platformdirs.user_config_path("trimtab", appauthor=False) / "config.toml"

    def load(
        self, environ: Mapping[str, str] = os.environ, on_notice: Callable[[str], object] | None = None
    ) -> Settings:
        """Read the config file and return the settings. `on_notice` receives each notice about the store's location."""
        # The version is recorded first: an edit during the read is then detected, and an invalid file is read once.
        self._loaded_version = self._read_file_version()
        file_values = read_toml(self.path) if self.config_file or self._loaded_version else {}
        return self.resolve(file_values, environ, on_notice)

    def has_changed(self) -> bool:
        """Return whether the config file was edited, replaced, created or deleted since the last `load` or `reload`.

        This costs one stat call, so it can be called for every request.
        """
        return self._read_file_version() != self._loaded_version

    def reload(self, current: Settings) -> Settings:
        """Return `current` with the latest values of the settings that apply without a restart."""
        latest = self.load()
        reloaded = msgspec.structs.replace(current, **{key: latest.get_value(key) for key in RELOADABLE_SETTINGS})
        if reloaded.summary_models != current.summary_models:  # named models are loaded only at startup
            return msgspec.structs.replace(reloaded, summariser=current.summariser)
        return reloaded

    def resolve(
        self,
        file_values: Mapping[str, Any],
        environ: Mapping[str, str] = os.environ,
        on_notice: Callable[[str], object] | None = None,
    ) -> Settings:
        """Return the settings that apply if the config file contains `file_values`, with absolute store paths."""
        overrides = list_overrides(self.flags, environ)
        overrides += [Layer(f"The keyword argument `{key}`", {key: value}) for key, value in self.keywords.items()]
        settings = merge_layers([Layer(str(self.path), file_values), *overrides])

        resolved_values = {}
        for store_path in self._list_store_paths(settings, overrides):
            resolved_values[store_path.key] = resolved_value = store_path.resolve(environ)
            if on_notice and (notice := store_path.describe_new_store(resolved_value)):
                on_notice(notice)
        return msgspec.structs.replace(settings, **resolved_values)

    def _read_file_version(self) -> _FileVersion | None:
        try:
            status = self.path.stat()
        except OSError, ValueError:
            return None
        return _FileVersion(status.st_mtime_ns, status.st_size, status.st_ino)

    def _list_store_paths(self, settings: Settings, overrides: list[Layer]) -> list[_StorePath]:
        override_sources = {key: layer.source for layer in overrides for key in layer.values}
        return [
            _StorePath(
                key,
                value,
                source=override_sources.get(key, str(self.path)),
                config_directory=None if key in override_sources else self.path.absolute().parent,
                locates_store=key == "database" or not settings.database,
            )
            for key in get_args(_StoreKey)
            if (value := settings.get_value(key))
        ]


def resolve_config_file(value: str | Path | None, environ: Mapping[str, str], label: str) -> str | None:
    """Return the absolute path of the config file that `value` names, if any. `label` names it in error messages."""
    if not value:
        return None
    path = Path(value)
    if not path.is_file():  # no shell expands a variable's value or an MCP client's arguments
        path = expand_path(str(value), environ, label)
    return str(path.absolute())


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise TrimtabError(f"Cannot read {path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise TrimtabError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except tomllib.TOMLDecodeError as error:
        is_escape_error = re.search(r"Unescaped '\\'|Invalid hex value", str(error))
        hint = ". Put a Windows path in single quotes." if is_escape_error else ""
        raise TrimtabError(f"{path} is not valid TOML: {error}{hint}") from error


def list_overrides(flags: Mapping[str, Any], environ: Mapping[str, str] = os.environ) -> list[Layer]:
    """Return a layer for each variable in `environ` and each of `flags` that is set, in increasing precedence."""
    layers = []
    for key in get_flag_schemas():
        variable = ENV_PREFIX + key.upper()
        if text := environ.get(variable):
            layers.append(Layer(variable, {key: _parse_list_variable(key, text) if _is_list_setting(key) else text}))
        if flags.get(key) not in (None, (), []):
            layers.append(Layer(f"--{key.replace('_', '-')}", {key: flags[key]}))
    return layers


def merge_layers(layers: Iterable[tuple[str, Mapping[str, Any]]]) -> Settings:
    """Combine `layers`, of which later ones take precedence. Each is validated alone, so an error names its source."""
    merged_values: dict[str, Any] = {}
    for source, values in layers:
        normalized_values = _normalize_lists(source, values)
        _convert_settings(source, normalized_values)
        merged_values |= normalized_values
    return _convert_settings("settings", merged_values)


def _convert_keyword(key: str, value: object) -> Any:
    """Convert `value` to the types that a config file would yield."""

    def convert_object(item: Any) -> Any:
        return dict(item) if isinstance(item, Mapping) else os.fspath(item)

    try:
        return msgspec.to_builtins(value, enc_hook=convert_object)
    except TypeError as error:
        raise TrimtabError(f"The keyword argument `{key}` has the unsupported type {type(value).__name__}.") from error


def _convert_settings(source: str, values: Mapping[str, Any]) -> Settings:
    try:
        return msgspec.convert(values, Settings, strict=False)
    except msgspec.ValidationError as error:
        message = str(error).replace("$.", "").replace("Object contains unknown field", "Unknown setting")
        raise TrimtabError(f"{source}: {message}{_suggest_fix(message)}") from error


def _suggest_fix(message: str) -> str:
    """Return a suffix for the validation error `message`, which is empty if there is no suggestion."""
    if re.match(r"Expected `(?:int|float)\b[^`]*`, got `str`", message):
        return ". Write a plain number, with no unit, currency symbol or comma."
    if match := re.match(r"Unknown setting `(.*?)`", message):
        if message.endswith("`owners[...]`"):
            keys = " and ".join(f"`{key}`" for key in OwnerLimits.__struct_fields__)
            return f'. An owner has only {keys}. A name with a dot needs quotes: [owners."ann.lee"].'
        similar_keys = difflib.get_close_matches(match[1].lower(), SETTING_KEYS, n=1)
        if not similar_keys:
            return '. A name with a dot needs quotes: [models."gpt-4.1"].'
        if similar_keys[0] == match[1]:
            return ". It belongs above the first [table]."
        return f". Did you mean `{similar_keys[0]}`?"
    if match := re.match(r"Invalid enum value .*\b(\w+)`$", message):
        schema = get_flag_schemas().get(match[1])
        return f". Use one of: {', '.join(schema['enum'] if schema else get_args(Scorer))}."
    return ""


# List settings, which may be given as one delimited string


def _is_list_setting(key: str) -> bool:
    return get_flag_schemas().get(key, {}).get("type") == "array"


def _normalize_lists(source: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` with every list setting split into its items, including those in tables."""
    normalized_values = dict(values)
    for key, value in values.items():
        if _is_list_setting(key):
            normalized_values[key] = _normalize_list(source, key, value)
        elif key in ("models", "projects", "owners") and isinstance(value, dict):
            normalized_values[key] = {
                name: _normalize_lists(f"{source}, [{key}.{name}]", rules) if isinstance(rules, dict) else rules
                for name, rules in value.items()
            }
    return normalized_values


def _normalize_list(source: str, key: str, value: Any) -> Any:
    """Return `value` with one item per element. A value of another type is returned as is, to fail validation."""
    elements = [value] if isinstance(value, str) else value
    if key == _FREE_TEXT_LIST:
        if isinstance(value, str) and "," in value:
            single_item = json.dumps([value], ensure_ascii=False)
            several_items = json.dumps(_parse_list_variable(key, value), ensure_ascii=False)
            raise TrimtabError(
                f"{source}: `{key}` is a string with a comma, which is ambiguous. "
                f"Write {key} = {single_item} for one text, or {key} = {several_items} for several."
            )
        return elements
    if isinstance(elements, list | tuple) and all(isinstance(element, str) for element in elements):
        return [item for element in elements for item in _parse_array(element) or _split_names(key, element)]
    return value


def _parse_list_variable(key: str, text: str) -> list[str]:
    """Parse the value of an environment variable: a TOML array, or comma-separated items."""
    if (items := _parse_array(text)) is not None:
        return items
    if key == _FREE_TEXT_LIST:
        return [item.strip() for item in text.split(",") if item.strip()]
    return _split_names(key, text)


def _parse_array(text: str) -> list[str] | None:
    """Parse `text` as a TOML array of strings. Return None if it is not one."""
    with contextlib.suppress(tomllib.TOMLDecodeError):
        items = tomllib.loads(f"items = {text}")["items"]
        if isinstance(items, list) and all(isinstance(item, str) for item in items):
            return items
    return None


def _split_names(key: str, text: str) -> list[str]:
    if unquoted_array := re.fullmatch(r"\s*\[([^\[\]]*,[^\[\]]*)\]\s*", text):
        text = unquoted_array[1]
    items = _DELIMITER.split(text)
    if key in _NAME_LISTS:
        items = [name for item in items for name in item.split()]
    return [name for item in items if (name := item.strip().strip("\"'"))]


# Store paths

_StoreKey = Literal["data_dir", "database"]


def expand_path(text: str, environ: Mapping[str, str], label: str) -> Path:
    """Expand `~` and environment variables in `text`. `label` names the setting in error messages."""

    def get_variable(match: re.Match[str]) -> str:
        if not (value := environ.get(match[1] or match[2] or match[3] or "")):
            raise TrimtabError(f"{label} uses the variable {match[0]}, which is not set.")
        return value

    if not text.strip() or re.search(r"[\x00-\x1f]", text):
        raise TrimtabError(
            f"{label} is blank or contains a control character: {text!r}. Put a Windows path in single quotes."
        )
    try:
        return Path(_PATH_VARIABLE.sub(get_variable, text.strip())).expanduser()
    except RuntimeError as error:
        raise TrimtabError(f"{label} starts with `{Path(text).parts[0]}`, which is no user's home.") from error


@dataclass(frozen=True)
class _StorePath:
    """The value of `data_dir` or `database`, with its source.

    Version 0.1.0 expanded only the `~` of a `data_dir`, and resolved the rest against the working directory. That
    result is called the literal path here. A store at the literal path is never abandoned silently.
    """

    key: _StoreKey
    value: str
    source: str
    config_directory: Path | None  # None unless the source is the config file
    locates_store: bool  # False for a `data_dir` that `database` overrides

    @property
    def _prefix(self) -> str:
        return SQLITE_PREFIX if self.key == "database" else ""

    @property
    def _path_text(self) -> str:
        return self.value.removeprefix(self._prefix)

    @property
    def _label(self) -> str:
        return f"{self.source}: `{self.key}`"

    @property
    def _is_home_relative(self) -> bool:
        return self.key == "data_dir" and self._path_text.startswith("~")

    @property
    def _is_literal_path_absolute(self) -> bool:
        return Path(self._path_text).is_absolute() or self._is_home_relative

    @property
    def _literal_path(self) -> Path:
        # Unlike Path.expanduser, os.path.expanduser does not raise for an unknown user.
        text = os.path.expanduser(self._path_text) if self._is_home_relative else self._path_text  # noqa: PTH111
        return Path(text).absolute()

    def resolve(self, environ: Mapping[str, str]) -> str:
        """Return the value with an absolute path. Raise if that would abandon a store at the literal path."""
        if not self.value.startswith(self._prefix) or self._path_text in ("", ":memory:"):
            return self.value  # the store validates other URLs
        if self.key == "data_dir" and "://" in self.value:
            raise TrimtabError(f"{self._label} must be a directory. Put a URL in `database`.")
        has_literal_store = self._has_store(self._literal_path)
        if has_literal_store and self._is_literal_path_absolute:
            return f"{self._prefix}{self._literal_path}"
        try:
            path = self._expand_path(environ, has_literal_store)
        except TrimtabError as error:
            if not has_literal_store:
                raise
            raise TrimtabError(f"{error} {self._describe_literal_store()}") from error
        if has_literal_store and path.resolve() != self._literal_path.resolve():
            raise TrimtabError(
                f"{self._label} resolves to {path}. {self._describe_literal_store()} Or move it to the resolved path."
            )
        return f"{self._prefix}{path}"

    def describe_new_store(self, resolved_value: str) -> str | None:
        """Return a notice if no store exists yet, and version 0.1.0 may have created one in another directory."""
        path = Path(resolved_value.removeprefix(self._prefix))
        is_reinterpreted = (
            self.value != resolved_value and not self._is_literal_path_absolute and path != self._literal_path
        )
        if not (self.locates_store and is_reinterpreted) or self._has_store(path):
            return None
        return (
            f"{self._label} resolves to {path}, which has no store yet. Trimtab 0.1.0 used `{self._path_text}` "
            "literally, under each working directory. To keep such a store, move it there or set its absolute path."
        )

    def _expand_path(self, environ: Mapping[str, str], has_literal_store: bool) -> Path:
        path = expand_path(self._path_text, environ, self._label)
        is_from_variable = not self.config_directory and self.source.startswith(ENV_PREFIX)
        is_explicit = path.is_absolute() or re.match(r"\.\.?(?:[/\\]|$)", self._path_text)
        if is_from_variable and self.locates_store and not (is_explicit or has_literal_store):
            raise TrimtabError(
                f"{self._label} is the relative path `{self._path_text}`, which would be a separate store in each "
                f"working directory. Use an absolute path, or `{self._prefix}./{self._path_text}` if that is intended."
            )
        return (self.config_directory or Path()).joinpath(path).absolute()

    def _has_store(self, path: Path) -> bool:
        store_file = path / STORE_FILENAME if self.key == "data_dir" else path
        return self.locates_store and store_file.is_file()

    def _describe_literal_store(self) -> str:
        path = self._literal_path
        return f"A store exists at {path}. To keep it, set `{self.key}` to '{self._prefix}{path}'."
