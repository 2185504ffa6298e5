"""Runs the engine's stages, and fetches the data that they request."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace

from trimtab.engine.draft import HintsRequest, PromptDraft, SearchRequest, create_draft, finish_draft
from trimtab.engine.stages import DRAFT_STAGES, SETUP_STAGES, Stage
from trimtab.engine.state import RequestState
from trimtab.engine.tool_deferral import select_tools
from trimtab.formats.client_tools import has_client_deferral
from trimtab.formats.listings import ModelListing
from trimtab.prompts.hints import TrimHints
from trimtab.prompts.prompt import Prompt
from trimtab.recall.injection import Retrieval
from trimtab.runtime.core import Runtime
from trimtab.signals.trace import CallTrace

MAX_INLINE_MEMORY_COUNT = 100  # more memories than this are ranked off the event loop


@dataclass
class StageRunner:
    """One call's stages. They run on the event loop, but whatever follows a data request runs in a worker thread."""

    runtime: Runtime
    trace: CallTrace
    has_searched: bool = False
    _trim_hints: TrimHints | None = None
    _last_search: tuple[Prompt, Retrieval | None] | None = None

    async def select_initial_tools(
        self, state: RequestState, get_listing: Callable[[], Awaitable[ModelListing]]
    ) -> RequestState:
        """Defer tools before anything else depends on the size of the static prefix."""
        with self.trace.error_boundary("trim"):
            if state.can_defer_tools and not state.call.is_subscription and has_client_deferral(state.history.tools):
                # Only llama.cpp, LM Studio and Ollama are sequential. Any other server may be a gateway.
                is_model_server = state.call.upstream.is_local_server or (await get_listing()).is_sequential
                state = replace(state, converts_client_deferral=is_model_server)
            return select_tools(state)
        return state

    async def run_setup_stages(self, state: RequestState) -> RequestState:
        with self.trace.error_boundary("memory"):
            state = replace(state, memory=await self.runtime.memories.load_snapshot(state))
        has_many_memories = state.memory and state.memory.memory_index.count_active() > MAX_INLINE_MEMORY_COUNT
        for stage in SETUP_STAGES:
            with self.trace.error_boundary(stage.category):
                state = await asyncio.to_thread(stage.apply, state) if has_many_memories else stage.apply(state)
        self.trace.end_step("memory")
        return state

    async def run_draft_stages(self, state: RequestState, *, allows_recall: bool) -> tuple[RequestState, Prompt]:
        draft = create_draft(state, allows_recall)
        self.trace.end_step("trim")
        for stage in DRAFT_STAGES:
            if stage.is_optional:
                with self.trace.error_boundary(stage.category):
                    draft = await self._run_stage(stage, draft)
            else:
                draft = await self._run_stage(stage, draft)
            self.trace.end_step(stage.category)
        return finish_draft(draft)

    def clear_trim_hints(self) -> None:
        """Make the next trim load its hints again, because a summary has arrived."""
        self._trim_hints = None

    async def _run_stage(
        self, stage: Stage[PromptDraft, PromptDraft | HintsRequest | SearchRequest], draft: PromptDraft
    ) -> PromptDraft:
        match stage.apply(draft):
            case HintsRequest() as hints_request:
                return await asyncio.to_thread(lambda: hints_request.resume(self._load_hints(hints_request.state)))
            case SearchRequest() as search_request:
                if not self.runtime.recall.is_search_ready(search_request):
                    return search_request.resume(None)
                self.has_searched = True
                return await asyncio.to_thread(lambda: search_request.resume(self._search_history(search_request)))
            case PromptDraft() as new_draft:
                return new_draft

    def _load_hints(self, state: RequestState) -> TrimHints:
        """Load the hints once per call, since a scorer may charge for each request."""
        if self._trim_hints is None:
            hints = TrimHints()
            with self.trace.error_boundary("memory"):
                hints = self.runtime.memories.load_trim_hints(state)
            self._trim_hints = replace(hints, pinned_indexes=self.runtime.controls.find_pinned_indexes(state.history))
        return self._trim_hints

    def _search_history(self, request: SearchRequest) -> Retrieval | None:
        """Search once per prompt. A later stage asks again, because a trim may have come in between."""
        if self._last_search is None or self._last_search[0] is not request.prompt:
            self._last_search = request.prompt, self.runtime.recall.search_history(request)
        return self._last_search[1]
