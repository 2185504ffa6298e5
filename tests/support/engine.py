"""Runs the engine's stages on a list of messages, with no store, sockets or threads."""

import json
from dataclasses import replace
from typing import NamedTuple

import msgspec

from tests.support.api_formats import CHAT, build_call
from tests.support.histories import list_request_histories
from tests.support.provider import UpstreamRequest, count_prompt_tokens, find_pairing_error
from trimtab.engine.draft import HintsRequest, SearchRequest, create_draft, finish_draft
from trimtab.engine.responses import analyze_token_count
from trimtab.engine.stages import DRAFT_STAGES, SETUP_STAGES
from trimtab.engine.state import RequestState
from trimtab.formats.registry import find_endpoint
from trimtab.history.reader import HistoryCache, HistoryParser, RawRequest
from trimtab.prompts.hints import TrimHints
from trimtab.prompts.prompt import Call, Prompt
from trimtab.recall.injection import retrieve_hits
from trimtab.recall.ranking import Ranker
from trimtab.runtime.corpus_loader import CorpusLoader
from trimtab.settings import Settings
from trimtab.tokens.profile import Window
from trimtab.types import Grant
from trimtab.upstreams import parse_upstream

UPSTREAM = parse_upstream("default", "http://upstream.invalid")
CALL_TIME = 1_800_000_000
HISTORY_CACHE_BYTES = 1 << 28


class EngineResult(NamedTuple):
    state: RequestState
    prompt: Prompt
    request: UpstreamRequest  # `prompt` as the mock provider parses and counts it

    @property
    def action(self):
        return self.prompt.action


class EngineSession:
    """One linear conversation. Each call starts from the checkpoint and the model that the previous call left."""

    def __init__(self, api_format=CHAT, grant=None, upstream=UPSTREAM, **settings):
        self._api_format = api_format
        self._grant = grant or Grant()
        self._upstream = upstream
        self._settings = msgspec.convert(settings, Settings)
        self._parser = HistoryParser()
        self._cache = HistoryCache(HISTORY_CACHE_BYTES)
        self.state = None  # after the latest call

    def create_state(self, messages, /, **fields):
        """Return the state that the runtime would load for a request with `messages` and the body `fields`."""
        _, body = build_call(self._api_format, messages, **fields)
        api_format = find_endpoint(self._api_format.paths[0]).api_format
        call = Call(api_format, json.dumps(body).encode(), self._upstream, self._grant, CALL_TIME)
        request = RawRequest(api_format, call.grant.scope, call.body, call.upstream.api_url)
        history = self._parser.parse_history(request, self._cache.find_shared_prefix(request))
        self._cache.add_history(history)
        rules = self._settings.resolve_rules(body["model"], call.grant.scope, None)
        state = RequestState(
            call=call,
            history=history,
            rules=rules,
            pruning=self._settings.pruning,
            model_key=body["model"],
            known_window=Window(rules.window, "setting") if rules.window else None,
            output_limit=history.options.output_limit,
        )
        if previous := self.state:
            return replace(
                state, checkpoint=previous.checkpoint, profile=previous.profile, calibration=previous.calibration
            )
        return state

    def send_state(self, state):
        """Run the stages, assert that the mock provider would accept the prompt, and learn from its token count."""
        state, prompt = run_stages(state)
        request = UpstreamRequest("POST", self._api_format.paths[0], {}, prompt.body, api_format=self._api_format)
        assert self._api_format.find_request_error(request.body, False) is None
        assert find_pairing_error(request.messages) is None
        request.prompt_tokens = count_prompt_tokens(
            {"tools": request.body.get("tools", ""), "messages": request.messages}
        )
        assert state.known_window is None or request.prompt_tokens <= state.known_window.tokens
        self.state, _ = analyze_token_count(state, prompt, request.prompt_tokens)
        return EngineResult(self.state, prompt, request)

    def send_messages(self, messages, **fields):
        return self.send_state(self.create_state(messages, **fields))

    def replay_session(self, messages, **fields):
        """Send each request of the conversation `messages`, and return the results."""
        return [self.send_messages(history, **fields) for history in list_request_histories(messages)]


def run_stages(state):
    """Return the final state and the prompt. Unlike the runtime, this lets a stage's exception propagate."""
    for stage in SETUP_STAGES:
        state = stage.apply(state)
    draft = create_draft(state)
    for stage in DRAFT_STAGES:
        draft = apply_draft_stage(stage, draft)
    return finish_draft(draft)


def apply_draft_stage(stage, draft):
    """Apply `stage`, and answer its data request from the request's own messages."""
    match stage.apply(draft):
        case HintsRequest() as request:
            return request.resume(TrimHints())
        case SearchRequest() as request:
            return request.resume(_search_history(request))
        case new_draft:
            return new_draft


def _search_history(request):
    history = request.state.history
    corpus = CorpusLoader(database=None).load_request_corpus(  # only a cleared tool result is read from the store
        history.items, history.prefix_hashes, request.prompt.trimmed_length, has_project_key=False
    )
    return retrieve_hits(corpus, Ranker(), request.query, request.prompt, request.history_budget)
