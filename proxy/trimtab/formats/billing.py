"""The fields of a request that decide which models run, and so what it may cost.

As in `trimtab.formats.references`, keys are compared without case and underscores, since a provider's parser may.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from trimtab.formats.base import ApiFormat
from trimtab.formats.envelope import Envelope
from trimtab.formats.jsonbytes import as_dict, as_list
from trimtab.formats.references import check_field_names, normalize_key

_MODEL_KEYS = ("model", "models")
_HISTORY_KEYS = ("previousresponseid", "conversation", "thread")
_DEFERRED_KEYS = ("background", "deferred")


class BillingFields(NamedTuple):
    models: list[str]  # each model that may write the response, including a gateway's fallbacks
    tool_models: list[str]  # those that hosted tools run, such as an advisor
    output_limit: int | None
    has_server_side_history: bool  # the prompt may be much longer than the body
    deferring_field: str | None  # it makes the provider respond before it has generated anything


def parse_billing_fields(envelope: Envelope, api_format: ApiFormat) -> BillingFields:
    """Raise `CallError` if a provider might read other fields in `envelope` than Trimtab does."""
    check_field_names(envelope, api_format)
    models: list[str] = []
    tool_models: list[str] = []
    has_server_side_history = False
    deferring_field = None
    for field in envelope.fields:
        key = normalize_key(field)
        if key in _MODEL_KEYS or key.endswith("fallbacks"):
            models += _list_model_names(envelope.get_value(field))
        elif key == "tools":
            tools = map(as_dict, as_list(envelope.get_value(field)))
            tool_models += _list_model_names([tool[name] for tool in tools for name in tool if name.lower() == "model"])
        elif key in _HISTORY_KEYS and envelope.get_value(field):
            has_server_side_history = True
        elif key in _DEFERRED_KEYS and envelope.get_value(field):
            deferring_field = field
    output_limit = api_format.parse_output_limit(envelope)
    return BillingFields(models, tool_models, output_limit, has_server_side_history, deferring_field)


def _list_model_names(value: Any) -> Iterator[str]:
    """Yield the names in a string, a list, an object with a `model`, or an object that has lists of names."""
    if isinstance(value, str):
        yield from filter(None, map(str.strip, value.split(",")))  # LiteLLM calls each model of such a list
    elif isinstance(value, list):
        for element in value:
            yield from _list_model_names(element)
    elif isinstance(value, dict):
        for key, member in value.items():
            if normalize_key(key) in _MODEL_KEYS or isinstance(member, list):
                yield from _list_model_names(member)
