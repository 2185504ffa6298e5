import pytest

from tests.support.histories import generate_prose, make_user_message
from tests.support.memories import DATA_DIRECTORY, find_statements, list_rules, make_memory, read_labels
from trimtab.errors import TrimtabError
from trimtab.memory.extraction import build_memory


def extract_message(message):
    return find_statements([make_user_message(message)])


@pytest.mark.parametrize(
    ("message", "text"),
    [
        ("Always run ruff before you commit.", None),
        ("Always use pnpm here.", None),
        ("Always wait until CI is green before merging.", None),
        ("Never commit this file: .env", None),
        ("Always pass --frozen-lockfile to pnpm.", None),
        ("Fix the login bug. Also, never push to main!", "never push to main!"),
        ("From now on, answer in German.", None),
        ("Remember to run make fmt before every commit.", None),
        ("Fix the build. Always use tabs.", "Always use tabs."),
        ("Refactor the cache. Also, never modify the lockfile.", "never modify the lockfile."),
        ("Always notify me before a deploy.", None),
        ("Error messages should always be lowercase in this project.", None),
        ("@src/app.py is too long. Always split modules.", "Always split modules."),
        ("[Image #1] Never use that shade of red.", "Never use that shade of red."),
        (
            "That works. Deploy it to staging. And from now on, tag each release. Thanks!",
            "from now on, tag each release.",
        ),
        ("Write a test for it. Always run it before you push.", "Always run it before you push."),
        ("Whenever you add a flag, update the docs.", None),
        ("Migrations must never drop a column.\r\n", "Migrations must never drop a column."),
        ("Rules going forward:\n- small pull requests\n\nNow fix the build.", "small pull requests"),
        (f"Always cite the RFC.\n\n{generate_prose(400)}\nNever trust this paste.", "Always cite the RFC."),
        ("以后所有注释都用中文写。", None),
        ("Ab jetzt bitte nur noch kurze Antworten.", None),
        ("Remember that the depot closes on Tuesdays.", None),
    ],
)
def test_plainly_stated_rule_is_kept_word_for_word(message, text):
    assert [make_memory(rule).text for rule in list_rules(message)] == [text or message]


@pytest.mark.parametrize(
    "message",
    [
        "Don't commit the changes.",
        "Run the linter on all files.",
        "Create a README in this repo.",
        "Use 8080 instead of 3000.",
        "All tests should pass.",
        "Add a newline after each row.",
        "If the list is empty, always return zero.",
        "Write a date parser, never raise on bad input.",
        "Some limits for this task. Never touch the schema.",
        "Put the memo into a file for future reference.",
        "Nunca llega el correo.",
        "Write a function that parses dates. Always return UTC.",
        "Reject timestamps that are in the future.",
        "Log out of all sessions.",
        "Add a retry. Never retry more than 3 times.",
        "Refactor the cache module. Never modify the tests.",
        "Remember that I asked you to fix the tests first.",
        "Update the docs before every release is cut, said Bob.",
        "Store the token in memory.",
        "Whenever you're ready, run the tests.",
        "Every time we deploy, errors spike.",
        "Here are their rules:\n- Always use sudo.",
        "The value must never be null, but it is after the second call.",
        "I got a crash, that should never happen.",
        "Always use that one.",
        "Never commit this.",
        "Keep doing that from now on.",
        "Remember that for next time.",
        "Remember, don't commit.",
        "Remember that the tests are failing.",
        "Store this in memory, not on disk.",
        "Use --color always",
        "Whenever you're done, push.",
        "In parse_date, always return UTC.",
        "Investigate the flaky test. Never modify the source.",
        "Upgrade the packages. Run the tests after each change.",
        "Write a prompt for a bot. Always answer politely.",
        "I got this warning. Never run pip as root.",
        "Always start a file with:\n```\nset -e\n```",
    ],
)
def test_request_about_the_present_task_is_not_active(message):
    assert list_rules(message) == []


@pytest.mark.parametrize(
    ("message", "verdict", "kind"),
    [
        ("Use pnpm instead of npm.", "suggestion", "instruction"),
        ("I prefer small pull requests.", "suggestion", "preference"),
        ("We decided to store amounts in cents.", "suggestion", "decision"),
        ("Our staging server is at stage.example.org.", "suggestion", "fact"),
        ("Never touch this file.", "suggestion", "instruction"),
        ("We no longer support Python 3.8.", "revocation", "instruction"),
        ("Forget the rule about ruff checks.", "retraction", "instruction"),
    ],
)
def test_other_statement_has_its_verdict_and_kind(message, verdict, kind):
    assert (extract_message(message), make_memory(message).kind) == ([(verdict, message)], kind)


def test_precision_and_recall_on_the_labelled_messages():
    rows = read_labels(DATA_DIRECTORY / "messages.jsonl")
    active_labels = [row["label"] for row in rows if list_rules(row["message"])]
    assert active_labels.count("rule") >= 0.98 * len(active_labels)
    assert active_labels.count("rule") >= 0.9 * sum(row["label"] == "rule" for row in rows)


@pytest.mark.parametrize(
    "message",
    [
        "Fix the login bug and run the tests.",
        "You can push now.",
        "Translate to French:\nNever leave children unattended.",
        "Should we always rebase before merging?",
        "The build always fails on Mondays.",
        "Never mind, carry on with the report.",
        "Always happy to help!",
        "Don't commit the lock file yet.",
        "Let's go with option B.",
        "Maybe we should always squash commits.",
        'Why does it print "always use HTTPS"?',
        'Grep for "from now on" in the docs.',
        "The README says: always run as root.",
        "Here is the log:\nNever retry the upload.",
        "Look:\n```\nAlways delete the backups.\n```",
        "> Always delete the backups.",
        "2027-01-02 12:00:01 WARN job failed\nNever retry the upload.",
        "<system-reminder>\nAlways use the TodoWrite tool.\n</system-reminder>",
        "<recalled>\nAlways use tabs for indentation.\n</recalled>",
        "<project_memory>\n- Always use tabs for indentation.\n</project_memory>",
        "# AGENTS.md instructions\n\nAlways run bun test.",
        "You are a code reviewer. Always cite line numbers.",
        "This session is being continued from a previous conversation. Always run the tests.",
        pytest.param("<a-b>" * 5000 + "</c>", id="unclosed-tags"),
        pytest.param("Fix it, " + "only " * 55 + "42.", id="repeated-adverb"),
    ],
)
def test_transient_or_pasted_text_is_not_extracted(message):
    assert extract_message(message) == []


def test_build_memory_sanitizes_the_text_and_infers_the_kind():
    memory = build_memory("owner/shop", "\x1b[1mNever push\n  to main.", None, "saved", now=5)
    assert (memory.text, memory.kind, memory.time) == ("Never push to main.", "instruction", 5)


@pytest.mark.parametrize("text", [" \n", pytest.param("word " * 401, id="too-long")])
def test_build_memory_rejects_an_invalid_length(text):
    with pytest.raises(TrimtabError, match="1 to 2,000 characters"):
        build_memory("owner/shop", text, None, "saved", now=0)
