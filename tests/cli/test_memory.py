import json

import pytest

from tests.support.commands import run_command

CHINESE_FACT = "港口周二关门。👨\u200d🔬"


def list_memories(project, *flags):
    memories = json.loads(run_command("memory", "list", "--json", "--project", project, *flags).stdout)
    return [(memory["text"], memory["kind"], memory["state"], round(memory["time"], 3)) for memory in memories]


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n")])
def test_export_and_import_preserve_memories_and_their_history(tmp_path, encoding, newline):
    for text in ("Always use tabs.", "Always use spaces.", CHINESE_FACT):
        run_command("memory", "save", "--project", "shop", text)
    forgotten_id = run_command("memory", "save", "--project", "shop", "Forget me.").stdout.split()[1]
    run_command("memory", "forget", forgotten_id)
    path = tmp_path / "memories.json"
    path.write_text(run_command("memory", "export", "--project", "shop").stdout, encoding, newline=newline)

    assert run_command("memory", "import", "--project", "copy", path).stdout.startswith("Added 3")
    assert run_command("memory", "import", "--project", "copy", path).stdout.startswith("Added 0")
    assert list_memories("copy", "--history") == list_memories("shop", "--history")
    texts_and_kinds = [(text, kind) for text, kind, _, _ in list_memories("copy")]
    assert texts_and_kinds == [("Always use spaces.", "instruction"), (CHINESE_FACT, "fact")]
    assert "港口周二" in run_command("memory", "search", "--project", "copy", "港口").stdout


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"Always use tabs.", "not a file that"),
        (b'{"memories": [{"text": "Fine."}, {"text": "x", "kind": "wish"}]}', "memories[1].kind"),
        (b'{"memories": [{"text": "Fine."}, {"text": " "}]}', "number 2 has no text"),
        ('{"memories": []}'.encode("utf-16"), "not UTF-8"),
    ],
)
def test_invalid_file_imports_nothing(tmp_path, content, expected_message):
    run_command("url", "--project", "other")  # creates the store
    path = tmp_path / "memories.json"
    path.write_bytes(content)
    assert expected_message in run_command("memory", "import", "--project", "shop", path).stderr
    assert "no project `shop`" in run_command("memory", "list", "--project", "shop").stderr


def import_suggestions(tmp_path, *texts):
    entries = [
        {"text": text, "state": "suggested", "time": f"2020-01-0{9 - index}T00:00:00Z"}
        for index, text in enumerate(texts)
    ]
    (path := tmp_path / "memories.json").write_text(json.dumps({"version": 2, "memories": entries}))
    run_command("memory", "import", "--project", "shop", path)


def test_review_takes_one_key_for_each_suggestion(tmp_path, monkeypatch):
    import_suggestions(tmp_path, "Use tabs.", "Use sudo.", "Use ruff.", "Use mypy.")
    assert "Use mypy." in run_command("memory", "review", "--project", "shop").stdout
    monkeypatch.setattr("trimtab.cli.memory.can_show_menu", lambda: True)
    run_command("memory", "review", "--project", "shop", input="axdsq")
    states = {text: state for text, _, state, _ in list_memories("shop", "--history")}
    assert states == {
        "Use tabs.": "current",
        "Use sudo.": "dismissed",
        "Use ruff.": "suggested",
        "Use mypy.": "suggested",
    }


def test_history_calls_a_reversed_rule_retired():
    for text in ("Always use tabs.", "Always use spaces."):
        run_command("memory", "save", "--project", "shop", text)
    rows = run_command("memory", "list", "--project", "shop", "--history").stdout.splitlines()
    assert [row.endswith("Always use tabs.") for row in rows if "(retired)" in row] == [True]


def test_invalid_id_changes_no_memory(tmp_path):
    import_suggestions(tmp_path, "Use tabs.")
    active_id = run_command("memory", "save", "--project", "shop", "Use ruff.").stdout.split()[1]
    (suggestion,) = json.loads(run_command("memory", "review", "--project", "shop", "--json").stdout)
    assert "not a suggestion" in run_command("memory", "dismiss", suggestion["id"], active_id).stderr
    assert "No memory" in run_command("memory", "accept", suggestion["id"], "m:0000").stderr
    assert [state for _, _, state, _ in list_memories("shop", "--history")] == ["suggested", "current"]


def test_write_follows_a_link_and_rejects_another_encoding(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".git").mkdir()
    (target := tmp_path / "CLAUDE.md").write_text("# Mine\n")
    (tmp_path / "AGENTS.md").symlink_to(target)
    run_command("memory", "save", "Always use tabs.")
    assert run_command("memory", "write").stdout.startswith("+ Always use tabs.")
    assert target.read_text().startswith("# Mine\n")
    assert "- Always use tabs.\n" in target.read_text()

    target.write_text("# Mine\n", "utf-16")
    assert "not UTF-8" in run_command("memory", "write").stderr
    assert target.read_text("utf-16") == "# Mine\n"
