"""Runs the dashboard in Chromium, behind `trimtab serve`. Every name and message contains HTML markup."""

import re
import shutil
import tomllib
import zipfile

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from tests.support.histories import (
    generate_code,
    generate_prose,
    make_assistant_message,
    make_system_message,
    make_tool_round,
    make_user_message,
)
from tests.support.provider import MockPromptCache
from tests.support.proxy import serve_in_subprocess
from trimtab.dashboard.app import PAGES

pytestmark = pytest.mark.browser

MARKUP = """"'></pre></title></textarea><img src=x id=planted onerror=alert(1)><script>alert(2)</script>{{7*7}}"""
TOOLS = [{"type": "function", "function": {"name": MARKUP, "parameters": {"type": "object", "properties": {}}}}]
CONFIG = '# Mine.\nwindow = 8000\nrecall = "tool"\n\n[price]\ninput = 4\noutput = 20\ncache_read = 0.4\n'


def make_markup_session():
    messages = [make_system_message(MARKUP), make_user_message(f"Mend the report. {MARKUP}")]
    for index in range(60):
        text = generate_code(25, index) if index // 15 % 2 else generate_prose(250, index)
        messages += make_tool_round(f"call_{index:08}", MARKUP, {"path": f"part_{index}{MARKUP}"}, f"{MARKUP}\n{text}")
    return messages


def expect(locator):
    from playwright.async_api import expect

    return expect(locator)


@pytest.fixture
async def proxy(provider, http, tmp_path, get_project_headers):
    provider.window = 8000
    provider.cache = MockPromptCache()
    (config := tmp_path / "config.toml").write_text(CONFIG)
    async with serve_in_subprocess(
        tmp_path / "data", http, "--upstream", provider.url, "--config", str(config)
    ) as proxy:
        proxy.fields = {"headers": get_project_headers(proxy, "shop"), "model": MARKUP, "tools": TOOLS}
        yield proxy


@pytest.fixture
async def page(proxy):
    """Yield a signed-in page. The test fails on a console error, an alert, or a request to another host."""
    from playwright.async_api import async_playwright, expect

    async def accept_dialog(dialog):
        if dialog.type != "confirm":
            errors.append(dialog.message)
        await dialog.accept()

    def check_request(request):
        if not request.url.startswith(proxy.url):
            errors.append(request.url)

    errors = []
    expect.set_options(timeout=20_000)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = await (await browser.new_context(base_url=proxy.url)).new_page()
        page.on("console", lambda message: errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error.message))
        page.on("request", check_request)
        page.on("dialog", accept_dialog)
        page.errors = errors
        await page.goto(proxy.run_cli("dashboard", "--print-url").stdout.strip())
        yield page
        await browser.close()
    assert errors == []


@pytest.fixture
async def calls(proxy):
    await proxy.replay_session(make_markup_session(), **proxy.fields)
    return await proxy.fetch_records()


async def click_and_expect_notice(page, name, notice, within=None):
    await (within or page).get_by_role("button", name=name, exact=True).first.click()
    await expect(page.get_by_role("status")).to_contain_text(notice)


async def send_next_turn(proxy, provider, messages, text):
    messages += [make_assistant_message("Done."), make_user_message(text)]
    assert (await proxy.send_chat(messages, **proxy.fields)).status == 200
    return provider.last_request.text


async def test_each_page_escapes_markup_and_fits_a_mobile_viewport(proxy, page, calls):
    proxy.run_cli("memory", "save", f"Always write {MARKUP}", "--project", "shop")
    proxy.create_key("--owner", "ann", "--name", MARKUP[:100])
    ids = {"conversations": calls[-1].conversation, "calls": calls[-1].id, "messages": calls[-1].handle}
    paths_without_markup = set()
    for path in PAGES:
        assert (await page.goto("/dashboard" + path.format(id=ids.get(f"{path}/".split("/")[1])))).status == 200
        await expect(page.locator("#connection")).to_have_text("Live")
        await expect(page.locator("#empty")).to_have_count(0)
        for width in (360, 1400):
            await page.set_viewport_size({"width": width, "height": 800})
            assert await page.evaluate("document.documentElement.scrollWidth") <= width, path
        assert await page.locator("#planted, main script").count() == 0
        if "<img src=x" not in await page.locator("main").text_content():
            paths_without_markup.add(path)
    assert paths_without_markup <= {"/health", "/topics", "/settings", "/maintenance", "/performance"}


async def test_the_cost_page_shows_a_tools_name_as_text(page, calls):
    await page.goto("/dashboard/cost")
    await expect(page.get_by_role("region", name="Tools and MCP servers").get_by_role("cell").first).to_have_text(
        MARKUP
    )
    await expect(page.locator("#recommendation")).to_contain_text(f"Halve the results of `{MARKUP}`")


async def test_live_updates_show_new_calls_and_preserve_typed_text(proxy, page, provider):
    await expect(page.get_by_text("No calls yet")).to_be_visible()
    await proxy.send_chat(messages := [make_user_message("Count the crates.")], **proxy.fields)
    await page.get_by_role("link", name="Count the crates.").click()
    await page.get_by_label("Topic to prioritize").fill("half a thought")
    await send_next_turn(proxy, provider, messages, "Again.")
    await expect(page.get_by_role("link", name="Turn 2", exact=True)).to_be_visible()
    await expect(page.get_by_label("Topic to prioritize")).to_have_value("half a thought")


async def test_a_compacted_message_can_be_viewed_restored_and_pinned(proxy, page, calls, provider):
    await page.goto(f"/dashboard/conversations/{calls[-1].conversation}")
    assert await page.locator("svg .marker.trim").count() == sum(record.action == "trim" for record in calls) > 1
    await page.get_by_role("link", name="What the model last saw").click()
    await page.get_by_role("link", name="Changes only").click()
    summary = await page.locator("details", has_text="The summary of messages").locator(".sent pre").last.text_content()
    assert len(summary) > 500
    assert summary in provider.last_request.text

    await page.locator(".omitted a").click()
    messages, restored, pinned = make_markup_session(), page.locator("#m4"), page.locator("#m6")
    assert [message["content"] in provider.last_request.text for message in messages[5:8:2]] == [False, False]
    for row, name, notice in ((restored, "Restore", "next call"), (pinned, "Pin", "keeps the whole message")):
        await row.locator("summary").click()
        await click_and_expect_notice(page, name, notice, row)
    await expect(pinned.locator("summary")).to_contain_text("pinned")
    assert messages[5]["content"] in await send_next_turn(proxy, provider, messages, "Go on.")

    await page.goto(f"/dashboard/conversations/{calls[-1].conversation}")
    await click_and_expect_notice(page, "Compact now", "next call")
    await expect(page.get_by_text("A trim is waiting")).to_be_visible()
    assert messages[7]["content"] in await send_next_turn(proxy, provider, messages, "And on.")
    assert (await proxy.fetch_records())[-1].action == "trim"
    await click_and_expect_notice(page, "Unpin", "Undone")
    await page.get_by_label("Mode").select_option("shadow")
    await click_and_expect_notice(page, "Set the mode", "shadow")
    assert (
        await proxy.send_chat([*messages, make_assistant_message("Done."), make_user_message("End.")], **proxy.fields)
    ).action == "shadow"


async def test_a_fork_and_a_rewind_show_a_banner_while_they_change_the_prompt(proxy, page, provider):
    async def send_question(text):
        return "".join(re.findall(r"Ask (\w)\.", await send_next_turn(proxy, provider, messages, text)))

    messages = [make_user_message("Begin.")]
    for name in "abc":
        await send_question(f"Ask {name}.")
    first = (await proxy.fetch_records())[0]
    await page.goto(f"/dashboard/calls/{first.id}")
    await click_and_expect_notice(page, "Fork here", "a new branch")
    assert await send_question("Ask d.") == "ad"
    await page.goto("/dashboard")
    await page.locator(".tile", has=page.get_by_text("fork", exact=True)).click()
    await expect(page.locator("#banners")).to_contain_text("its files are not rewound")
    await click_and_expect_notice(page, "Go to the original branch", "other branch")
    assert await send_question("Ask e.") == "abce"
    await click_and_expect_notice(page, "Undo the fork", "Undone")
    await expect(page.locator("#banners")).to_be_empty()

    await page.goto(f"/dashboard/calls/{first.id}")
    await click_and_expect_notice(page, "Rewind to here", "later turns")
    assert await send_question("Ask f.") == "af"
    await click_and_expect_notice(page, "Undo the rewind", "Undone")
    assert await send_question("Ask g.") == "abcdefg"


async def test_a_memory_is_found_traced_edited_and_forgotten(proxy, page, provider):
    await proxy.send_chat([make_user_message("Always count in cents.")], **proxy.fields)
    await page.get_by_role("link", name="Memory", exact=True).click()
    await page.locator("article a.id").click()
    await expect(page.locator("pre")).to_have_text("Always count in cents.")
    await page.go_back()
    await page.get_by_label("Something to remember").fill("The depot closes at noon.")
    await click_and_expect_notice(page, "Remember", "m:")
    await page.get_by_label("Search the memories").fill("cents")
    await page.keyboard.press("Enter")
    await expect(page.locator("article")).to_have_count(1)
    await page.get_by_text("Edit", exact=True).click()
    await page.get_by_label("Text", exact=True).fill("Always count in whole cents.")
    await click_and_expect_notice(page, "Save", "Saved as")
    assert "whole cents" in await send_next_turn(proxy, provider, [make_user_message("A second.")], "Yes.")
    await click_and_expect_notice(page, "Forget", "Forgot")
    assert "cents" not in await send_next_turn(proxy, provider, [make_user_message("A third.")], "Yes.")


async def test_a_suggestion_is_accepted_or_dismissed_with_one_click(proxy, page, provider):
    await proxy.send_chat([make_user_message("I prefer whole cents. We use RabbitMQ for mail.")], **proxy.fields)
    await page.get_by_role("link", name="Memory", exact=True).click()
    suggestions = page.locator("#suggestions article")
    await click_and_expect_notice(page, "Accept", "Accepted", suggestions.filter(has_text="cents"))
    await expect(page.locator("#memories")).to_contain_text("gets 1 of 1 active memory")
    await click_and_expect_notice(page, "Dismiss", "Dismissed", suggestions.filter(has_text="RabbitMQ"))
    await expect(suggestions).to_have_count(0)
    prompt_text = await send_next_turn(proxy, provider, [make_user_message("A second.")], "Yes.")
    assert "whole cents" in prompt_text
    assert "RabbitMQ" not in prompt_text


async def test_topics_are_renamed_split_and_merged(proxy, page, calls):
    await page.goto("/dashboard/topics")
    topics = page.get_by_role("navigation", name="Topics").get_by_role("link")
    await expect(page.get_by_text("Reading the latest")).to_have_count(0)
    await page.get_by_label("A new name").fill(name := MARKUP[:60])
    await click_and_expect_notice(page, "Rename", "Renamed")
    assert name in proxy.run_cli("memory", "topics", "list", "--project", "shop").stdout
    await topics.filter(has_text=name).click()
    count = await topics.count()
    await click_and_expect_notice(page, "Split in two", "Split off")
    await expect(topics).to_have_count(count + 1)
    await click_and_expect_notice(page, "Merge into this", "Merged")
    await expect(topics).to_have_count(count)
    await page.get_by_role("link", name="Graph").click()
    await page.locator("a:has(.node-topic)").first.click()
    await expect(page.get_by_role("heading", name="Growth")).to_be_visible()
    await page.goto(f"/dashboard/conversations/{calls[0].conversation}/tree")
    while await page.locator("a.node").count():
        await page.goto(await page.locator("a.node").first.get_attribute("href"))
    await expect(page.locator("details").first).to_be_visible()


async def test_settings_are_changed_with_the_keyboard_alone(proxy, page, tmp_path):
    async def focus_with_tab_key(name):
        for _ in range(100):
            await page.keyboard.press("Tab")
            if (
                await (focused := page.locator(":focus")).evaluate("element => element.id || element.textContent")
                == name
            ):
                assert await focused.evaluate("element => getComputedStyle(element).outlineStyle") != "none"
                return
        pytest.fail(f"The Tab key does not reach {name}.")

    await focus_with_tab_key("Settings")
    await page.keyboard.press("Enter")
    await page.wait_for_url("**/settings")
    await focus_with_tab_key("budget")
    for text, notice in (("lots", "at `budget`"), ("3000", "from the next call")):
        await page.keyboard.press("Control+A")
        await page.keyboard.type(f"{text}\n")
        await expect(page.get_by_role("status")).to_contain_text(notice)
    assert "400 (Bad Request)" in page.errors.pop()
    await expect(page.locator("#budget")).to_be_focused()
    assert re.match(r"# Mine.*budget = 3000", (tmp_path / "config.toml").read_text(), re.DOTALL)
    assert (await proxy.send_chat(make_markup_session()[:24], **proxy.fields)).action == "trim"


async def test_the_store_is_checked_backed_up_and_emptied(proxy, page):
    for task in ("One.", "Two.", "Three."):
        await proxy.send_chat([make_user_message(task)], **proxy.fields)
    one, two, _ = await proxy.fetch_records()
    await page.goto(f"/dashboard/conversations/{one.conversation}")
    await page.get_by_role("button", name="Delete").click()
    await page.wait_for_url("**/conversations")
    await page.get_by_role("link", name="Maintenance").click()
    await click_and_expect_notice(page, "Check the store", "sound")
    await click_and_expect_notice(page, "Back up now", "Copied to")
    async with page.expect_download() as download:
        await page.get_by_role("link", name="Download the bundle").click()
    with zipfile.ZipFile(await (await download.value).path()) as bundle:
        assert (bundle.testzip(), bool(bundle.namelist())) == (None, True)
    await click_and_expect_notice(page, "Prune", "Deleted 0 conversations")
    await page.get_by_label("The conversation's id").fill(two.conversation)
    await click_and_expect_notice(page, "Delete the conversation", "Deleted.")
    assert len(await proxy.fetch_records()) == 1
    await page.get_by_label("Project").select_option(label="shop")
    await click_and_expect_notice(page, "Delete the project", "Deleted.")
    assert await proxy.fetch_records() == []


async def test_a_server_on_another_port_receives_nothing_that_opens_the_dashboard(proxy, page, http):
    received_headers = []

    async def record_request(request):
        received_headers.append(request.headers)
        return web.Response(text="<p>Another server</p>", content_type="text/html")

    assert page.url == f"{proxy.url}/dashboard"
    session_id = await page.evaluate("localStorage.getItem('trimtab-session')")
    assert session_id not in await page.content()
    async with RawTestServer(record_request) as other_server:
        tab = await page.context.new_page()
        await tab.goto("/dashboard/cost?days=7#main")
        await expect(tab.locator("#connection")).to_have_text("Live")
        assert tab.url == f"{proxy.url}/dashboard/cost?days=7#main"
        await tab.evaluate("url => { location.href = url }", other_url := str(other_server.make_url("/dashboard")))
        await tab.wait_for_url(other_url)
        for path in ("/", "/dashboard/", "/dashboard/~0/", "/dashboard/static/page.js", "/api", "/api/overview"):
            await tab.goto(str(other_server.make_url(path)))
            assert await tab.evaluate("[document.cookie, localStorage.length]") == ["", 0]
    assert session_id not in str(received_headers)
    assert {headers.get("Cookie") for headers in received_headers} == {None, "trimtab-signed-in=1"}
    for path in ("/dashboard", "/api/overview", f"/api/~{session_id}/overview"):
        async with http.get(proxy.url + path, headers={"Cookie": "trimtab-signed-in=1"}) as response:
            assert response.status == 401

    await page.get_by_role("link", name="Health", exact=True).click()
    await page.wait_for_url(f"{proxy.url}/dashboard/health")
    await page.reload()
    await expect(page.get_by_role("heading", name="Health", exact=True)).to_be_visible()
    await page.go_back()
    await expect(page.get_by_text("No calls yet")).to_be_visible()


async def test_a_stale_tab_overwrites_nothing_and_a_pin_hides_no_model(proxy, page, tmp_path):
    async def append_model(tab, name):
        field = tab.locator("#models")
        await field.fill(f"{await field.input_value()}\n[models.{name}]  # about {name}\npin = ['{name}']")

    config, stale_tab = tmp_path / "config.toml", await page.context.new_page()
    for tab in (page, stale_tab):
        await tab.goto("/dashboard/settings")
    for name in "ab":
        await append_model(page, name)
        await click_and_expect_notice(page, "Save", "Saved.")
    await append_model(stale_tab, "c")
    await click_and_expect_notice(stale_tab, "Save", "`models` changed in the file")
    await stale_tab.reload()
    await append_model(stale_tab, "c")
    await click_and_expect_notice(stale_tab, "Save", "Saved.")
    assert list(tomllib.loads(config.read_text())["models"]) == ["a", "b", "c"]
    assert re.findall("# (.*)", config.read_text()) == ["Mine.", "about a", "about b", "about c"]
