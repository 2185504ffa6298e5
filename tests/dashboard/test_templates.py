"""An undefined attribute raises only if a page reads it, so this renders every attribute read in every template."""

import jinja2
import pytest
from jinja2.compiler import CodeGenerator

from tests.support.histories import (
    TOOLS,
    generate_code,
    generate_prose,
    make_assistant_message,
    make_read_rounds,
    make_session,
    make_tool_round,
    make_user_message,
)
from tests.support.provider import make_error_response
from trimtab.dashboard import rendering
from trimtab.dashboard.app import PAGES
from trimtab.formats.items import Usage
from trimtab.plugins.topics import TopicIndex
from trimtab.store.calls import add_auxiliary_call, register_auxiliary_models
from trimtab.store.proxy_calls import ProxyCall, save_proxy_calls
from trimtab.store.relayed_calls import RelayedCall, save_relayed_calls
from trimtab.store.spending import AccountState, get_current_month, save_account_states


@pytest.fixture
def unread_attributes(monkeypatch):
    """Return the set of `(template, line, attribute)` that have not yet been read with a defined value."""
    unread_attributes = set()
    environment = rendering.get_environment.__wrapped__()

    class TracingCodeGenerator(CodeGenerator):
        def visit_Getattr(self, node, frame):  # noqa: N802
            unread_attributes.add((self.name, node.lineno, node.attr))
            self.write(f"environment.trace_attribute({self.name!r}, {node.lineno}, {node.attr!r}, ")
            self.visit(node.node, frame)
            self.write(")")

    def trace_attribute(template_name, line_number, attribute, target):
        value = environment.getattr(target, attribute)
        if not isinstance(value, jinja2.Undefined):
            unread_attributes.discard((template_name, line_number, attribute))
        return value

    environment.code_generator_class = TracingCodeGenerator
    environment.trace_attribute = trace_attribute
    for template_name in environment.list_templates():
        environment.get_template(template_name)
    monkeypatch.setattr(rendering, "get_environment", lambda: environment)
    return unread_attributes


def test_an_undefined_attribute_is_an_error():
    with pytest.raises(jinja2.UndefinedError):
        rendering.get_environment().from_string("{{ call.renamed }}").render(call={})


async def test_every_attribute_that_a_template_reads_is_defined(
    unread_attributes, start_proxy, provider, admin, http, get_project_headers
):
    async def render_page(path, status=200):
        async with http.get(f"{admin.url}/dashboard{path}", headers=admin.headers) as response:
            assert response.status == status, path

    async def send_chat(messages, headers=None, **fields):
        await proxy.send_chat(messages, headers=session_headers | (headers or {}), tools=TOOLS, **fields)
        record = (await proxy.fetch_records())[-1]
        await render_page(f"/calls/{record.id}")
        await render_page(f"/conversations/{record.conversation}")
        return record

    for path in PAGES:
        if "{id}" not in path:
            await render_page(path)
    await render_page("/calls/1", status=404)

    price = {"input": 4, "output": 20, "cache_read": 0.4}
    proxy = await start_proxy(models={"m": {"window": 8000, "price": price}})
    await proxy.post(b"{")
    await render_page(f"/calls/{(await proxy.fetch_records())[0].id}")
    session_headers = get_project_headers(proxy, "shop") | {"x-claude-code-session-id": "parent"}
    await send_chat([make_user_message("Always count in cents. I prefer round sums.")], model="unpriced")
    await render_page("/cost")
    await send_chat([make_user_message("Always count in pence.")], user="ann")
    await send_chat([make_user_message(generate_prose(1200))], headers={"x-claude-code-agent-id": "child"})

    # A conversation in which a trim omits duplicate results.
    messages = [make_user_message("Compare the copies."), *make_read_rounds(16)]
    for index in range(6):
        messages += make_tool_round(f"d{index}", "read", {"path": f"copy_{index}.py"}, generate_code(25, 99))
    await send_chat(messages)

    # A conversation with two topics, a trim, a cache miss and alerts.
    messages = make_session(40)
    for index in range(40):
        messages += make_tool_round(f"p{index}", "shell", {"command": f"cat {index}"}, generate_prose(60, index))
    first_record = await send_chat(messages[:20])
    trim_record = await send_chat(messages, stream=True)
    await render_page(f"/conversations/{trim_record.conversation}/tree")
    provider.cache.clear()
    provider.model = lambda _request: make_assistant_message("Let me check the file again. " * 20)
    for _ in range(2):
        messages += [make_assistant_message("Done."), make_user_message("Continue.")]
        await send_chat(messages)
    provider.model = lambda _request: make_error_response(500, "Failed.")
    await send_chat([*messages[:22], make_assistant_message("Halfway."), make_user_message("Stop there.")])
    provider.model = None
    await render_page(f"/calls/{trim_record.id}?from=1&to=3")

    # Each state of an override, and a pending command.
    conversation_path = f"conversations/{first_record.conversation}"
    last_message = (await admin.get(f"calls/{trim_record.id}"))["rows"][-1]["received"][0]
    await admin.post_action("pin", call=trim_record.id, message=last_message["link"])
    await admin.post_action("fork", call=first_record.id)
    (fork,) = [override for override in (await admin.get(conversation_path))["steers"] if override["kind"] == "fork"]
    for action in ("switch", "rewind", "compact"):
        messages += [make_assistant_message("Done."), make_user_message("Continue.")]
        await send_chat(messages)
        await admin.post_action(action, call=first_record.id, id=fork["id"])
        await admin.get(conversation_path)
    await send_chat(messages[:4])
    await send_chat([make_user_message("<system-reminder>No title.</system-reminder>")])
    await render_page(f"/calls/{trim_record.id}")

    # Memories, topics, auxiliary models, and a backup.
    await admin.post_action("save_memory", project="local/shop", text="The depot closes at noon.")
    memories = (await admin.get("memory"))["memories"]
    (memory_id,) = [memory["id"] for memory in memories if "noon" in memory["text"]]
    await admin.post_action("edit_memory", id=memory_id, text="The depot closes at one.")
    database = admin.context.database
    topic_index = TopicIndex.load(database, "local/shop")
    topic_id = max(topic_index.compute_labels(), key=lambda topic_id: len(topic_index.list_episodes(topic_id)))
    await admin.post_action("split_topic", project="local/shop", topic=topic_id)
    with database.write() as connection:
        call_fields = {"conversation": trim_record.conversation, "scope": "local/shop", "upstream": "default"}
        summary_call = ProxyCall(
            **call_fields, time=trim_record.time, model="m", purpose="summary", outcome="succeeded", total_ms=1, cost=1
        )
        save_proxy_calls(connection, [summary_call])
        save_relayed_calls(connection, [RelayedCall(summary_call.time, summary_call.scope, None, "default", "/chat")])
        for job in ("helper", "embedder"):
            register_auxiliary_models(connection, job, [f"{provider.url}#small"])
            add_auxiliary_call(connection, job, f"{provider.url}#small", Usage(10, 0, 1), cost=0.01)
        save_account_states(connection, [AccountState("ann", get_current_month(), "account", 5, 0, 0)])
    admin.context.settings_source.path.write_text("[owners.ann]\nspending_cap = 5\n")
    proxy.create_key("--dashboard", "--owner", "ann")
    await admin.post_action("backup")

    ids = {"conversations": first_record.conversation, "calls": trim_record.id, "messages": trim_record.handle}
    for path in PAGES:
        await render_page(path.format(id=ids.get(f"{path}/".split("/")[1])))
    for topic in (await admin.get("topics"))["topics"]:
        await render_page(f"/topics?topic={topic['id']}")
    for path in ("/memory?history=on", "/memory?q=absent", "/cost?days=1", f"/{conversation_path}/tree?from=1&to=3"):
        await render_page(path)
    assert not unread_attributes, "\n".join(map(str, sorted(unread_attributes)))
