"""The definition of every setting. Flags, environment variables and config file keys are derived from it.

A field with a description can be set by a flag or a variable. The other fields are tables. A field's key is the name
that users write, which `field(name=...)` gives if it differs from the field's name.
"""

import os
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal, TypedDict

import msgspec
import platformdirs
from msgspec import Meta, Struct, field

from trimtab.projects import OWNER_NAME_RULE, get_project, is_owner_name

ENV_PREFIX = "TRIMTAB_"
STORE_FILENAME = "trimtab.db"
SETTING_OFF_REASON = "`summariser` is off"
NO_CONSENT_REASON = (
    "the agent uses a subscription's login, whose terms may forbid a proxy's own calls. "
    "To allow them, set `subscription_summaries = true`"
)

Mode = Literal["auto", "manual", "shadow"]
Preset = Literal["balanced", "thrifty", "full"]
RecallMode = Literal["auto", "tool", "off"]
MemoryMode = Literal["auto", "saved", "off"]
SharingPolicy = Literal["upstream", "project", "owner"]
Strategy = Literal["ladder", "verbatim"]
CachingMode = Literal["auto", "breakpoints", "off"]
CompressionMode = Literal["auto", "off"]
ToolDeferralMode = Literal["auto", "off"]
MitigationMode = Literal["off", "auto"]
Effort = Literal["none", "minimal", "low", "medium", "high"]
Scorer = Literal["local", "jev", "clef"]
SummarySource = Literal["auto", "off", "named"]
LogFormat = Literal["text", "json"]

TokenCount = Annotated[int, Meta(ge=256, lt=2**31)]
Fraction = Annotated[float, Meta(ge=0.1, le=1)]
DollarsPerMillionTokens = Annotated[float, Meta(ge=0, le=1e6)]
Dollars = Annotated[float, Meta(ge=0, le=1e9)]
NonEmptyString = Annotated[str, Meta(min_length=1)]
StringList = tuple[NonEmptyString, ...] | None

_DEPRECATED = {"deprecated": True}  # accepted, and hidden from the help
_IgnoredSetting = Annotated[StringList, Meta(description="It has no effect.", extra_json_schema=_DEPRECATED)]


class Rates(Struct, forbid_unknown_fields=True, frozen=True, kw_only=True):
    input: DollarsPerMillionTokens
    output: DollarsPerMillionTokens
    cache_read: DollarsPerMillionTokens | None = None
    cache_write: DollarsPerMillionTokens | None = None
    cache_write_long: DollarsPerMillionTokens | None = None  # for a TTL of an hour or more


class Tier(Rates, frozen=True, kw_only=True):
    """Rates that replace the base rates for the whole of a call that meets every given condition."""

    threshold_tokens: Annotated[int, Meta(ge=0)] = field(default=0, name="above")  # which the prompt must exceed
    service: str = ""  # the service tier, as the response names it
    hours: frozenset[int] = frozenset()  # hours of the week, counted from Monday 00:00 UTC


class Price(Rates, frozen=True, kw_only=True):
    tiers: tuple[Tier, ...] = ()


class Rules(Struct, forbid_unknown_fields=True, frozen=True, kw_only=True):
    """The settings that a model or a project may override. None means that a setting is not set."""

    window: Annotated[
        TokenCount | None, Meta(description="The context window, in tokens. Default: queried from the server.")
    ] = None
    preset: Annotated[
        Preset | None, Meta(description="How much of the window to use before trimming. Default: balanced.")
    ] = None
    budget: Annotated[TokenCount | None, Meta(description="Trim a prompt of more than this many tokens.")] = None
    threshold: Annotated[
        Fraction | None, Meta(description="Trim a prompt that fills more than this fraction of the usable window.")
    ] = None
    mode: Annotated[
        Mode | None, Meta(description="auto trims at the budget, manual only to fit, shadow never. Default: auto.")
    ] = None
    pin: Annotated[StringList, Meta(description="Never trim a message that contains this text.")] = None
    protect: Annotated[StringList, Meta(description="Never trim the results of this tool. * is a wildcard.")] = None
    recall: Annotated[
        RecallMode | None,
        Meta(description="auto inserts trimmed text when it is needed; tool only offers the tool. Default: auto."),
    ] = None
    memory: Annotated[
        MemoryMode | None,
        Meta(description="auto extracts memories from your messages; saved only uses existing ones. Default: auto."),
    ] = None
    sharing: Annotated[
        SharingPolicy | None,
        Meta(description="Where other conversations' text may be sent. Default: upstream, the one that received it."),
    ] = None
    strategy: Annotated[
        Strategy | None,
        Meta(description="verbatim trims only tool results, as long as the prompt then fits. Default: ladder."),
    ] = None
    caching: Annotated[
        CachingMode | None,
        Meta(description="auto adds cache breakpoints and refreshes the cache; breakpoints only adds. Default: auto."),
    ] = None
    compression: Annotated[
        CompressionMode | None,
        Meta(description="auto removes duplicate lines and colour codes from new tool results. Default: auto."),
    ] = None
    tool_deferral: Annotated[
        ToolDeferralMode | None,
        Meta(description="auto loads tools on demand if their definitions would fill the window. Default: auto."),
    ] = None
    cache_ttl: Annotated[
        Annotated[float, Meta(gt=0, le=1e9)] | None,
        Meta(description="How many seconds the provider caches a prompt. Default: the provider's known TTL."),
    ] = None
    mitigation: Annotated[
        MitigationMode | None,
        Meta(description="auto responds to a health alert with a trim or a new cache prefix. Default: off."),
    ] = None
    price: Price | None = None

    def merge(self, overrides: Rules) -> Rules:
        """Return these rules, with each value that `overrides` sets replaced."""
        values = {}
        for name in Rules.__struct_fields__:
            value = getattr(overrides, name)
            values[name] = getattr(self, name) if value is None else value
        return Rules(**values)


class Pruning(Struct, forbid_unknown_fields=True, frozen=True, kw_only=True):
    """The scorer that ranks tool results, and the limits of the verbatim strategy."""

    scorer: Scorer = "local"
    url: NonEmptyString | None = None
    model: NonEmptyString | None = None
    window: Annotated[int, Meta(ge=2000)] | None = None
    min_reduction: Annotated[float, Meta(ge=0, lt=1)] = field(default=0.25, name="least_reduction")
    cooldown_tokens: Annotated[int, Meta(ge=0)] = field(default=8000, name="cooldown")
    recent_message_count: Annotated[int, Meta(ge=0, le=1000)] = field(default=6, name="recent")


class OwnerLimits(Struct, forbid_unknown_fields=True, frozen=True, kw_only=True):
    """The limits on one owner's use of the server's API keys. None means that a limit is not set."""

    spending_cap: Dollars | None = None
    allowed_models: StringList = None


class Settings(Rules, frozen=True, kw_only=True):
    upstream: Annotated[str | None, Meta(description="Where /v1 is forwarded: a URL, or the name of an upstream.")] = (
        None
    )
    host: Annotated[
        NonEmptyString, Meta(description="The address to listen on. Unless it is loopback, calls need a key.")
    ] = "127.0.0.1"
    port: Annotated[int, Meta(ge=0, le=65535, description="The port to listen on.")] = 8787
    data_dir: Annotated[
        NonEmptyString | None, Meta(description="The directory of the store. Default: your user data directory.")
    ] = None
    database: Annotated[
        str | None, Meta(description="A postgresql:// or sqlite:/// URL, used instead of the store in data_dir.")
    ] = None
    embedder: Annotated[
        NonEmptyString | None, Meta(description="The embedder for semantic search: trigrams, local, or SERVER#MODEL.")
    ] = None
    query_expander: Annotated[
        StringList, Meta(description="A SERVER#MODEL that expands queries with weak results. Repeat it for fallbacks.")
    ] = field(default=None, name="helper")
    observer: Annotated[
        StringList, Meta(description="The former name of `summariser`.", extra_json_schema=_DEPRECATED)
    ] = None
    reflector: _IgnoredSetting = None
    observation_pruner: _IgnoredSetting = field(default=None, name="dropper")
    summariser: Annotated[
        StringList,
        Meta(description="Who writes summaries: auto (the conversation's model), off, or SERVER#MODEL. Default: auto."),
    ] = None
    subscription_summaries: Annotated[
        bool | None, Meta(description="Whether Trimtab may request summaries with a subscription's login. Default: no.")
    ] = None
    summariser_thinking: Annotated[
        Effort | None, Meta(description="The summariser's reasoning effort. Default: the model's default.")
    ] = None
    allow_remote: Annotated[bool, Meta(description="Allow auxiliary models on hosts other than loopback.")] = False
    price_list: Annotated[
        NonEmptyString | None, Meta(description="The URL of a price list in OpenRouter's format, fetched every hour.")
    ] = None
    otlp_endpoint: Annotated[
        NonEmptyString | None, Meta(description="The URL of an OpenTelemetry collector to export traces to, over HTTP.")
    ] = None
    credential_upstreams: Annotated[
        StringList, Meta(description="An upstream whose API key, in TRIMTAB_KEY_NAME, is added to callers' requests.")
    ] = field(default=None, name="lend")
    spending_cap: Annotated[
        Dollars | None, Meta(description="Dollars that each owner may spend in a month with the keys in `lend`.")
    ] = None
    allowed_models: Annotated[
        StringList, Meta(description="A model that may be used with the keys in `lend`. * is a wildcard. Default: all.")
    ] = None
    rate_limit: Annotated[
        int, Meta(ge=1, description="Calls per minute for each named owner, and for callers that use `lend`.")
    ] = 6000
    cache_mb: Annotated[int, Meta(ge=1, description="Megabytes of memory for parsed histories and indexes.")] = 96
    retention_days: Annotated[
        Annotated[int, Meta(ge=1, le=36_500)] | None,
        Meta(description="Delete conversations that have been idle for this many days. Default: never."),
    ] = None
    max_store_gb: Annotated[
        Annotated[float, Meta(gt=0, le=1e9)] | None,
        Meta(description="Warn before the store reaches this many gigabytes. Default: SQLite's free disk space."),
    ] = None
    log_format: Annotated[LogFormat, Meta(description="The format of log lines.")] = "text"
    pruning: Pruning = Pruning()
    upstreams: dict[str, str] = {}
    models: dict[str, Rules] = {}
    projects: dict[str, Rules] = {}
    owners: dict[str, OwnerLimits] = {}

    def __post_init__(self) -> None:
        values = self.summariser or ()
        if len(values) > 1 and not {"auto", "off"}.isdisjoint(values):
            raise ValueError("`summariser` must be auto, off or a list of models, and cannot combine them.")
        for name in self.owners:
            if not is_owner_name(name.lower()):
                raise ValueError(f"`owners` has `{name}`, but an owner's name is {OWNER_NAME_RULE}")
            if name != name.lower():
                raise ValueError(f"An owner's name in `owners` must be in lower case: `{name.lower()}`, not `{name}`.")

    @property
    def data_directory(self) -> Path:
        if self.data_dir:
            return Path(self.data_dir).expanduser().absolute()
        return platformdirs.user_data_path("trimtab", appauthor=False).absolute()

    @property
    def database_url(self) -> str:
        return self.database or f"sqlite:///{self.data_directory / STORE_FILENAME}"

    @property
    def summary_source(self) -> SummarySource:
        """Who writes summaries: the conversation's own model, nobody, or the models in `summary_models`."""
        if self.summary_models:
            return "named"
        return "off" if self.summariser == ("off",) else "auto"

    @property
    def summary_models(self) -> tuple[str, ...]:
        """The named models that write summaries, in order of preference."""
        return () if self.summariser in (("auto",), ("off",)) else self.summariser or self.observer or ()

    def describe_ignored_settings(self) -> str | None:
        """Return a warning if a setting is set that has no effect."""
        keys = ("observer", "reflector", "dropper") if self.summariser else ("reflector", "dropper")
        warnings = []
        if names := self._format_set_keys(keys):
            warnings.append(f"Remove these settings, which have no effect: {names}. `summariser` replaces them.")
        if not self.credential_upstreams and (
            names := self._format_set_keys((*OwnerLimits.__struct_fields__, "owners"))
        ):
            warnings.append(f"These settings limit only the API keys in `lend`, which is not set: {names}.")
        return " ".join(warnings) or None

    def _format_set_keys(self, keys: Sequence[str]) -> str:
        return ", ".join(f"`{key}`" for key in keys if self.get_value(key) not in (None, {}))

    def get_value(self, key: str) -> Any:
        """Return the value of the setting that the config file calls `key`."""
        return getattr(self, _FIELD_NAMES_BY_KEY[key])

    def resolve_owner_limits(self, owner: str) -> OwnerLimits:
        """Return the general limits, with each one that `owners` sets for `owner` replaced."""
        limits = self.owners.get(owner) or OwnerLimits()
        return OwnerLimits(
            spending_cap=self.spending_cap if limits.spending_cap is None else limits.spending_cap,
            allowed_models=self.allowed_models if limits.allowed_models is None else limits.allowed_models,
        )

    def resolve_rules(self, model: str, scope: str | None, mode: Mode | None) -> Rules:
        """Return the rules for one call.

        The general settings are overridden by each pattern that matches `model`, in order, then by the rules of
        the project in `scope` for all owners and for its own, then by the call's own `mode`.
        """
        rules: Rules = self
        for pattern, model_rules in self.models.items():
            if fnmatchcase(model, pattern):
                rules = rules.merge(model_rules)
        project = get_project(scope or "")
        for name in (project, scope) if project else ():
            if name in self.projects:
                rules = rules.merge(self.projects[name])
        if mode:
            rules = rules.merge(Rules(mode=mode))
        return rules


class SettingsKeywords(TypedDict, total=False):
    """Settings as keyword arguments. Each has the name and the meaning of its config file key. None means not set."""

    config: str | os.PathLike[str] | None
    window: int | None
    preset: Preset | None
    budget: int | None
    threshold: float | None
    mode: Mode | None
    pin: Sequence[str] | None
    protect: Sequence[str] | None
    recall: RecallMode | None
    memory: MemoryMode | None
    sharing: SharingPolicy | None
    strategy: Strategy | None
    caching: CachingMode | None
    compression: CompressionMode | None
    tool_deferral: ToolDeferralMode | None
    cache_ttl: float | None
    mitigation: MitigationMode | None
    price: Price | Mapping[str, Any] | None
    data_dir: str | os.PathLike[str] | None
    database: str | None
    embedder: str | None
    helper: Sequence[str] | None
    observer: Sequence[str] | None
    reflector: Sequence[str] | None
    dropper: Sequence[str] | None
    summariser: Sequence[str] | None
    summariser_thinking: Effort | None
    subscription_summaries: bool | None
    allow_remote: bool | None
    price_list: str | None
    otlp_endpoint: str | None
    cache_mb: int | None
    retention_days: int | None
    max_store_gb: float | None
    pruning: Pruning | Mapping[str, Any] | None
    upstreams: Mapping[str, str] | None
    models: Mapping[str, Rules | Mapping[str, Any]] | None
    projects: Mapping[str, Rules | Mapping[str, Any]] | None


SETTING_KEYS = Settings.__struct_encode_fields__
# The others need a restart, and so does a change of `summary_models`.
RELOADABLE_SETTINGS = (
    *Rules.__struct_encode_fields__,
    *OwnerLimits.__struct_encode_fields__,
    *("summariser", "subscription_summaries", "models", "projects", "owners"),
)

_FIELD_NAMES_BY_KEY = dict(zip(SETTING_KEYS, Settings.__struct_fields__, strict=True))


@cache
def get_flag_schemas() -> dict[str, dict[str, Any]]:
    """Return the JSON schema of each setting that can be a flag or a variable, by key."""
    properties = msgspec.json.schema(Settings)["$defs"]["Settings"]["properties"]
    # An optional value's type and limits are in the first alternative of `anyOf`.
    return {key: schema | schema.get("anyOf", [{}])[0] for key, schema in properties.items() if "description" in schema}
