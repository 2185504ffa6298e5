"""The wording of savings and of relayed calls, which the status, `trimtab run` and the dashboard share."""

from collections.abc import Iterable, Mapping
from typing import Any

from trimtab.text.display import format_count, format_dollars

BASELINE_NAME = "the agent alone (modelled)"


def describe_saving(totals: Mapping[str, Any]) -> str:
    """Return the net saving or loss in `totals` as a phrase, which is empty if it is unknown or zero."""
    saving = round(totals["saved"] or 0, 4)
    if not saving:
        return ""
    amount = format_dollars(abs(saving), totals["calls_with_estimated_cost"])
    text = f"{amount} {'less' if saving > 0 else 'more'} than {BASELINE_NAME}"
    shared_cost = totals.get("shared_helper_cost")
    return f"{text}, before up to {format_dollars(shared_cost)} for auxiliary models" if shared_cost else text


def describe_relayed_calls(rows: Iterable[Mapping[str, Any]]) -> str:
    """Return the `rows` of `count_relayed_calls` as a phrase, which is empty if there are none."""
    counts = ", ".join(f"{format_count(row['calls'], 'call')} to {row['upstream']} {row['endpoint']}" for row in rows)
    return counts and f"not trimmed: {counts}"


def describe_refreshes(totals: Mapping[str, Any]) -> str:
    """Return what the cache refreshes in `totals` spent and saved, which is empty if there were none."""
    if not (totals["refreshes"] or totals["refresh_cost"]):
        return ""
    count = f"{totals['refreshes']:,} {'refresh' if totals['refreshes'] == 1 else 'refreshes'}"
    if totals["refresh_cost"] is None:
        return f"{count}, at an unknown price"
    cost, saving = totals["refresh_cost"], totals["refresh_saving"] or 0
    return (
        f"{count} cost {format_dollars(cost)} and prevented {format_dollars(saving)} of cache misses, "
        f"a net {'saving' if saving >= cost else 'loss'} of {format_dollars(abs(saving - cost))}"
    )
