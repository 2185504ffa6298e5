"""The protocols through which the runtime uses optional features, and the loading of the configured ones.

A feature's module is imported only if the settings enable it. Embedders have their protocol in `embedders`.
"""

import logging
from typing import NamedTuple, Protocol

from trimtab.formats.items import Item
from trimtab.memory.suggestions import SuggestionHandler
from trimtab.plugins.auxiliary_models import ChatClient, FallbackChain, UsageRecorder
from trimtab.plugins.branches import Branch
from trimtab.prompts.plan import PartLocation, Plan

log = logging.getLogger("trimtab")


class BranchSummarizer(Protocol):
    def run_step(self, branch: Branch, history_budget: float, on_suggestions: SuggestionHandler | None = None) -> bool:
        """Write the next summary of `branch` if it is due, and return whether more may remain. This blocks."""


class ResultScorer(Protocol):
    def score_results(self, items: list[Item], plan: Plan | None) -> dict[PartLocation, float]:
        """Return the probability that each tool result is needed again, or nothing on failure. This blocks."""


class Plugins(NamedTuple):
    summarizer: BranchSummarizer | None
    scorer: ResultScorer | None


def load_plugins(usage_recorder: UsageRecorder) -> Plugins:
    """Create the configured plugins. The store marks the models of earlier settings as no longer in use."""
    if warning := usage_recorder.settings.describe_ignored_settings():
        log.warning(warning)
    return Plugins(_load_summarizer(usage_recorder), _load_scorer(usage_recorder))


def _load_summarizer(usage_recorder: UsageRecorder) -> BranchSummarizer | None:
    client = ChatClient(usage_recorder, "summariser")
    if not client:
        return None
    from trimtab.plugins.summarizer import Summarizer

    return Summarizer(usage_recorder.database, client)


def _load_scorer(usage_recorder: UsageRecorder) -> ResultScorer | None:
    pruning = usage_recorder.settings.pruning
    if pruning.scorer == "local" and not (pruning.url or pruning.model or pruning.window):
        FallbackChain("scorer", [], usage_recorder.database)  # registers that the job has no model
        return None
    from trimtab.plugins.scorers import RemoteScorer

    return RemoteScorer(usage_recorder)
