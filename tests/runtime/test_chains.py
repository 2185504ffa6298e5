"""Requests with `previous_response_id`, against a provider that stores its responses."""

import asyncio
import json
import os
import random

import pytest
import sqlalchemy as sql
from aiohttp import web

from tests.support.api_formats import RESPONSES
from tests.support.chains import (
    INSTRUCTIONS,
    PATH,
    TASK,
    ChainClient,
    ReadingModel,
    assert_no_rejections,
    is_chained,
    make_next_input,
)
from tests.support.histories import (
    generate_code,
    generate_random_session,
    list_request_histories,
    make_assistant_message,
    make_replay_model,
    make_session,
)
from tests.support.provider import make_error_response
from tests.support.recall import (
    FACT,
    RECALL_TOOL_NAME,
    SMALL_WINDOW,
    append_user_message,
    make_recall_message,
    make_session_with_fact,
)
from tests.support.runtime import open_runtime
from tests.support.stored_responses import enable_stored_responses
from tests.support.summaries import is_summary_request, list_summary_numbers
from trimtab.runtime.chains import ChainedCall
from trimtab.store import schema
from trimtab.store.erasure import delete_conversation, delete_project, prune_conversations
from trimtab.store.text_erasure import erase_text
from trimtab.types import Grant

CALL_COUNT = 20  # that together are about three times the window
SEED_COUNT = int(os.environ.get("PROPERTY_SEEDS", "12")) // 3

parametrize_streaming = pytest.mark.parametrize("stream", [False, True], ids=["whole", "stream"])


@pytest.fixture(autouse=True)
def stored_responses(monkeypatch):
    return enable_stored_responses(monkeypatch)


@pytest.fixture(autouse=True)
def model(provider):
    provider.model = ReadingModel()
    return provider.model


@pytest.fixture
async def proxy(start_runtime):
    return start_runtime(window=SMALL_WINDOW)


async def count_untrimmed_calls(proxy):
    await proxy.fetch_metrics()
    return sum(row["calls"] for row in json.loads(proxy.run_cli("status", "--json").stdout)["relayed"])


async def count_stored_responses(proxy):
    await proxy.fetch_metrics()
    query = sql.select(sql.func.count()).select_from(schema.chained_responses)
    return proxy.runtime.database.query(lambda connection: connection.scalar(query))


async def is_history_rebuilt(proxy, client, **fields):
    """Continue the latest response of `client` in a call that is not added to its chain."""
    untrimmed_count = await count_untrimmed_calls(proxy)
    await proxy.post(client.build_request(**fields), PATH, client.headers)
    return await count_untrimmed_calls(proxy) == untrimmed_count


@parametrize_streaming
async def test_a_chain_fits_and_restarts_only_at_a_trim(proxy, provider, stream):
    client = ChainClient(stream=stream)
    await client.send_requests(proxy, CALL_COUNT)
    assert_no_rejections(provider)
    assert client.actions.count("trim") >= 2
    assert [is_chained(request) for request in provider.calls[1:]] == [each != "trim" for each in client.actions[1:]]
    assert all(len(request.body["input"]) == 1 for request in provider.calls if is_chained(request))
    assert TASK in provider.last_request.text
    records = await proxy.fetch_records()
    assert {(record.conversation, record.fault) for record in records} == {(records[0].conversation, None)}
    assert records[-1].tokens_received > 2 * SMALL_WINDOW
    assert await count_untrimmed_calls(proxy) == 0


async def test_requests_before_the_first_trim_are_forwarded_byte_for_byte(proxy, provider):
    client = ChainClient()
    for _ in range(3):
        await client.send_request(proxy)
        assert provider.last_request.raw == client.last_body


async def test_a_chain_that_starts_with_a_whole_history_is_continued_byte_for_byte(proxy, provider):
    client = ChainClient()
    await client.send_request(proxy, input=RESPONSES.build_request(make_session(2))["input"])
    await client.send_request(proxy)
    assert provider.last_request.raw == client.last_body
    await client.send_until_trimmed(proxy)
    assert_no_rejections(provider)


async def test_instructions_are_not_inherited_but_system_messages_are(start_runtime, provider):
    client = ChainClient()
    first_input = [{"role": "developer", "content": "Answer in French."}, {"role": "user", "content": TASK}]
    await client.send_request(start_runtime(window=SMALL_WINDOW), input=first_input)
    del client.fields["instructions"]
    await client.send_until_trimmed(start_runtime(window=SMALL_WINDOW))
    assert INSTRUCTIONS not in provider.last_request.text
    assert provider.last_request.body["input"][0] == first_input[0]


@parametrize_streaming
async def test_an_internal_tool_round_stays_in_the_providers_chain(proxy, provider, model, stream):
    client = ChainClient(stream=stream)
    await client.send_requests(proxy, CALL_COUNT)
    await client.send_until_trimmed(proxy)
    assert FACT not in provider.last_request.text
    model.queued_messages = [make_recall_message(query="/KESTREL/"), make_assistant_message("Found.")]
    response = await client.send_request(proxy)
    assert RECALL_TOOL_NAME not in json.dumps(response)
    await client.send_request(proxy)
    assert [len(request.body["input"]) for request in provider.calls[-3:]] == [1, 1, 1]
    assert FACT in provider.last_request.text
    await client.send_until_trimmed(proxy)
    assert_no_rejections(provider)


async def test_a_stream_that_calls_the_tool_after_its_answer_has_begun_can_be_continued(proxy, provider, model):
    client = ChainClient(stream=True)
    await client.send_until_trimmed(proxy)
    model.queued_messages = [make_recall_message(text="Looking. " * 60, query="bay"), make_assistant_message("Found.")]
    await client.send_requests(proxy, 2)
    assert provider.last_request.body["previous_response_id"] != client.responses[-2]["id"]
    assert "Found." in provider.last_request.text
    assert_no_rejections(provider)


async def test_the_model_is_asked_for_a_summary_that_enters_the_chain(start_runtime, provider):
    proxy = start_runtime(window=12_000, summariser=["auto"])
    provider.model = ReadingModel(word_count=250)
    client = ChainClient()
    async with asyncio.timeout(120):
        while not any(list_summary_numbers(request) for request in provider.calls[-2:] if is_chained(request)):
            await client.send_request(proxy)
    summary_requests = list(filter(is_summary_request, provider.calls))
    assert summary_requests
    assert not any(map(is_chained, summary_requests))
    assert_no_rejections(provider)


async def test_a_rule_in_a_chain_is_remembered_in_the_next_one(proxy, provider, model):
    proxy.grant = Grant(project="depot")
    model.queued_messages = [make_assistant_message("Done.")]
    client = ChainClient()
    await client.send_request(proxy)
    await client.send_request(proxy, input="Always use tabs for indentation.")
    await proxy.fetch_metrics()
    next_client = ChainClient()
    await next_client.send_request(proxy, input="Format the report.")
    await next_client.send_request(proxy)
    assert is_chained(provider.last_request)
    assert provider.last_request.text.count("Always use tabs") == 1


async def test_an_overflow_is_retried_as_a_new_chain(start_runtime, provider):
    proxy = start_runtime()
    provider.window = SMALL_WINDOW
    await ChainClient().send_requests(proxy, CALL_COUNT)
    assert provider.overflow_count == 1


async def test_a_branch_from_an_older_response_has_only_its_own_history(proxy, provider):
    client = ChainClient()
    await client.send_requests(proxy, CALL_COUNT)
    for index in (1, 12, CALL_COUNT - 2):
        await client.send_request(proxy, client.responses[index])
        assert f"call_read{index + 1:04}" in json.dumps(provider.last_request.messages)
        assert f"call_read{index + 2:04}" not in json.dumps(provider.last_request.messages)
    await client.send_until_trimmed(proxy)
    assert await count_untrimmed_calls(proxy) == 0
    assert_no_rejections(provider)


async def test_a_failed_call_can_be_retried(proxy, provider):
    client = ChainClient()
    await client.send_until_trimmed(proxy)
    provider.queue_error(500, "Try again.")
    assert (await proxy.post(client.build_request(), PATH)).status == 500
    await client.send_request(proxy)
    assert provider.calls[-1].raw == provider.calls[-2].raw


async def test_a_response_that_the_provider_has_deleted_is_not_restored(proxy, provider):
    client = ChainClient()
    await client.send_requests(proxy, 2)
    provider.reject_when(lambda _request: make_error_response(400, "Not found.", code="previous_response_not_found"))
    response = await proxy.post(client.build_request(), PATH)
    assert response.json["error"]["code"] == "previous_response_not_found"
    assert all(map(is_chained, provider.calls[1:]))


async def test_a_restart_before_each_call_changes_no_chain(start_runtime, provider):
    client = ChainClient()
    for _ in range(12):
        await client.send_request(start_runtime(window=SMALL_WINDOW))
    assert {"pass", "trim", "reuse"} == set(client.actions)
    assert [is_chained(request) for request in provider.calls[1:]] == [each != "trim" for each in client.actions[1:]]
    assert_no_rejections(provider)


async def test_two_replicas_take_turns(proxy, provider, tmp_path):
    client = ChainClient()
    with open_runtime(provider, tmp_path / "data", upstream=provider.url, window=SMALL_WINDOW) as other_proxy:
        for index in range(CALL_COUNT):
            replica = (proxy, other_proxy, other_proxy)[index % 3]
            await client.send_request(replica)
            if not replica.runtime.database.is_shared:
                await replica.fetch_metrics()
    assert [is_chained(request) for request in provider.calls[1:]] == [each != "trim" for each in client.actions[1:]]
    assert await count_untrimmed_calls(proxy) == 0
    assert_no_rejections(provider)


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(
    ("grant", "other_grant", "other_key", "other_user", "is_shared"),
    [
        (Grant(), Grant(), "sk-b", "ann", False),
        (Grant(), Grant(project="depot"), "sk-a", "ann", False),
        (Grant(project="depot"), Grant(project="harbor"), "sk-a", "ann", False),
        (Grant(owner="a", project="depot"), Grant(owner="b", project="depot"), "sk-a", "ann", False),
        (Grant(project="depot"), Grant(project="depot"), "sk-a", "bob", False),
        (Grant(project="depot"), Grant(project="depot"), "sk-renewed", "ann", True),
        (Grant(), Grant(), "sk-a", "ann", True),
    ],
)
async def test_an_id_gives_its_history_only_to_the_same_caller(
    start_runtime, proxy, provider, grant, other_grant, other_key, other_user, is_shared, restarts
):
    proxy.grant = grant
    client = ChainClient({"Authorization": "Bearer sk-a"}, user="ann")
    await client.send_requests(proxy, 2)
    proxy = start_runtime(window=SMALL_WINDOW) if restarts else proxy
    proxy.grant, client.headers = other_grant, {"Authorization": f"Bearer {other_key}"}
    new_input = [*make_next_input(client.responses[-1]), {"role": "user", "content": generate_code(400)}]
    await proxy.post(client.build_request(user=other_user, input=new_input), PATH, client.headers)
    assert (TASK.encode() in provider.last_request.raw) == is_shared


async def test_a_cleared_result_is_not_restored_from_another_callers_history(proxy, provider):
    history = RESPONSES.build_request(append_user_message(make_session_with_fact(round_count=0), "Go on."))["input"]
    await ChainClient({"Authorization": "Bearer sk-a"}).send_request(proxy, input=history)
    result = next(item for item in history if "output" in item)
    result["output"] = "[Old tool result content cleared]"
    client = ChainClient({"Authorization": "Bearer sk-b"})
    await client.send_request(proxy, input=history)
    assert not await is_history_rebuilt(proxy, client)


async def test_an_unknown_id_is_relayed_and_counted(proxy, provider):
    client = ChainClient()
    await client.send_request(proxy)
    client.headers = {"Authorization": "Bearer sk-other"}
    await client.send_requests(proxy, 2)
    assert provider.last_request.raw == client.last_body
    assert await count_untrimmed_calls(proxy) == 2


@pytest.mark.parametrize("fields", [{"conversation": "conv_1"}, {"input": 7}])
async def test_a_request_that_cannot_be_rebuilt_is_relayed(proxy, provider, fields):
    client = ChainClient()
    await client.send_until_trimmed(proxy)
    provider.queue_error(400, "Invalid.")
    body = json.dumps(client.build_request(**fields)).encode()
    assert (await proxy.post(body, PATH)).status == 400
    assert provider.last_request.raw == body


async def test_an_item_reference_continues_the_trimmed_chain(proxy, provider, stored_responses):
    client = ChainClient()
    await client.send_requests(proxy, CALL_COUNT)
    await client.send_until_trimmed(proxy)
    stored_responses.stored_items["msg_1"] = {"role": "user", "content": "Go on."}
    new_input = [*make_next_input(client.responses[-1]), {"type": "item_reference", "id": "msg_1"}]
    await client.send_request(proxy, input=new_input)
    assert provider.last_request.raw == client.last_body
    assert_no_rejections(provider)


async def test_shadow_mode_changes_no_request_and_the_chain_can_be_trimmed_later(proxy, provider):
    provider.window = 10**6
    client = ChainClient({"x-trimtab-mode": "shadow"})
    for _ in range(12):
        await client.send_request(proxy)
        assert provider.last_request.raw == client.last_body
    client.headers = None
    await client.send_request(proxy)
    assert client.actions[-1] == "trim"


async def test_a_response_that_is_not_stored_is_not_recorded(proxy):
    client = ChainClient()
    await client.send_request(proxy)
    await client.send_request(proxy, store=False)
    assert await count_stored_responses(proxy) == 1
    assert (await proxy.post(client.build_request(), PATH)).error_message == "Previous response not found"


@pytest.mark.parametrize("restarts", [False, True])
async def test_a_background_response_is_fetched_when_it_is_continued(start_runtime, proxy, provider, restarts):
    complete = provider.complete

    async def complete_in_background(http_request, request):
        response = await complete(http_request, request)
        assert response.status == 200
        document = json.loads(response.body)
        provider.routes[f"{PATH}/{document['id']}"] = document
        return web.json_response(document | {"status": "queued", "output": [], "usage": None})

    provider.complete = complete_in_background
    client = ChainClient(background=True)
    for _ in range(12):
        proxy = start_runtime(window=SMALL_WINDOW) if restarts else proxy
        response = await client.send_request(proxy)
        client.responses[-1] = provider.routes[f"{PATH}/{response['id']}"]
    assert "trim" in client.actions
    assert [is_chained(request) for request in provider.calls[1:]] == [each != "trim" for each in client.actions[1:]]
    assert_no_rejections(provider)


async def test_a_token_count_covers_the_trimmed_chain(proxy):
    client = ChainClient()
    await client.send_requests(proxy, CALL_COUNT)
    response = await proxy.post(client.build_request(), f"{PATH}/input_tokens")
    assert response.json["input_tokens"] == (await client.send_request(proxy))["usage"]["input_tokens"]


@pytest.mark.parametrize("deletion", ["conversation", "project", "prune"])
async def test_a_deleted_chain_is_relayed(start_runtime, proxy, deletion):
    client = ChainClient()
    await client.send_requests(proxy, 3)
    (record, *_), database = await proxy.fetch_records(), proxy.runtime.database
    if deletion == "conversation":
        delete_conversation(database, record.conversation)
    elif deletion == "project":
        delete_project(database, proxy.grant.scope)
    else:
        prune_conversations(database, days=-1)
        proxy = start_runtime(window=SMALL_WINDOW)
    assert await count_stored_responses(proxy) == 0
    assert not await is_history_rebuilt(proxy, client)


async def test_an_erased_text_is_masked_in_the_next_chain(proxy, provider, model):
    secret = "hunter2-KESTREL-secret"
    model.queued_messages = [make_assistant_message(f"It is {secret}.")]
    client = ChainClient()
    await client.send_request(proxy)
    await proxy.fetch_metrics()
    assert erase_text(proxy.runtime.database, secret).counts == {"responses": 1}
    await client.send_until_trimmed(proxy)
    assert secret not in provider.last_request.text
    assert f"It is {'*' * len(secret)}." in provider.last_request.text


@pytest.mark.parametrize("method_name", ["rebuild_history", "shorten_prompt", "read_client_data"])
async def test_an_internal_error_does_not_fail_the_call(proxy, monkeypatch, method_name):
    client = ChainClient()
    await client.send_request(proxy)
    monkeypatch.setattr(ChainedCall, method_name, lambda *_arguments, **_keywords: 1 / 0)
    await client.send_request(proxy)
    assert (await proxy.fetch_records())[-1].fault == "chain"


@pytest.mark.parametrize("seed", range(SEED_COUNT))
async def test_a_random_chain_fits_with_retries_and_restarts(start_runtime, provider, seed):
    rng = random.Random(seed)
    window = rng.choice((6000, 16_000))
    messages = generate_random_session(seed, window)
    client = ChainClient(instructions=messages[0]["content"])
    proxy, known_count = start_runtime(window=window), 1
    for history in list_request_histories(messages):
        provider.model = make_replay_model(messages, history)
        new_items = [item for message in history[known_count:] for item in RESPONSES.convert_message(message)]
        previous_response = next(reversed(client.responses), None)
        for _ in range(2 if previous_response and rng.random() < 0.2 else 1):
            proxy = start_runtime(window=window) if rng.random() < 0.15 else proxy
            await client.send_request(proxy, previous_response, input=new_items, stream=rng.random() < 0.5)
        known_count = len(history) + 1
    assert [request.validation_error for request in provider.calls if request.validation_error] == []
    assert await count_untrimmed_calls(proxy) == 0
    assert {record.fault for record in await proxy.fetch_records()} == {None}
