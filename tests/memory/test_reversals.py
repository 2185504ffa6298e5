import pytest

from tests.support.memories import DATA_DIRECTORY, is_retired_by, read_labels
from trimtab.memory.reversals import is_superseding


@pytest.mark.parametrize(
    ("old_text", "new_text", "expected"),
    [
        ("Always use tabs for indentation.", "From now on, use spaces for indentation.", True),
        ("Always use tabs.", "Actually, always use spaces.", True),
        ("Always indent with tabs.", "Always indent with four spaces, never tabs.", True),
        ("Always run ruff before committing.", "Never run ruff before committing.", True),
        ("Never add type hints to tests.", "From now on always add type hints to tests.", True),
        ("Always use npm.", "Use pnpm instead of npm.", True),
        ("We use Redis for the queue.", "Stop using Redis for the queue.", True),
        ("Let's use Redis for the queue.", "Let's use RabbitMQ for the queue.", False),
        ("Always answer in French.", "From now on, answer in German.", True),
        ("Remember that the staging port is 5432.", "Remember that the staging port is 6543.", True),
        ("Always sign commits with the blue key.", "Always sign commits with the green key instead.", True),
        ("Always run ruff before committing.", "Always run mypy before committing.", False),
        ("总是用中文回答。", "总是在提交前运行测试。", False),
        ("Always use tabs in Go.", "Always use spaces in YAML.", False),
        ("Always run ruff before committing.", "From now on, run mypy before committing.", False),
        ("Always use pytest for tests.", "Always use factories for tests.", False),
        ("Always use pnpm.", "Always use bun for scripts.", False),
        ("Always use C++ for plugins.", "Never use C for plugins.", False),
        ("Never use force push.", "Always push.", False),
        ("Never push to main.", "Never push to release.", False),
        ("Always use pytest for tests.", "Always use ruff for linting.", False),
        ("Always use tabs in Makefiles.", "Always use spaces in Python.", False),
        ("Always write tests first.", "Never skip tests.", False),
        ("Always run the tests.", "Never run the migrations.", False),
        ("Remember that the staging port is 5432.", "Remember that the production port is 5432.", False),
        ("Always log requests in production.", "Never log passwords in production.", False),
        ("Never edit src/a.py by hand.", "Never edit src/b.py by hand.", False),
        ("Always put spaces around operators.", "Always use tabs.", False),
        ("Always use spaces around operators.", "From now on, use tabs.", False),
        ("Always publish releases to the npm registry.", "Always use pnpm in this repo", False),
        ("Always publish to npm.", "Always use pnpm, never npm.", False),
        ("Always use tabs in Go.", "Always use spaces in YAML, never tabs.", False),
        ("Always use tabs in Go.", "In YAML, never use tabs.", False),
        ("Always use tabs in Go.", "From now on, use tabs in Makefiles.", False),
        ("Always run the tests before committing.", "Always run the tests after committing.", False),
        ("Always run the tests before committing.", "Never commit before running the tests.", False),
        ("Always run the tests before pushing.", "Never push without running the tests.", False),
        ("Always run ruff, and always run mypy.", "Never run ruff.", False),
        ("Always write tests for new code.", "From now on, write docs for new code.", False),
        ("Always test on postgres.", "Always test on mysql.", False),
    ],
)
def test_statement_supersedes_only_one_that_it_contradicts(old_text, new_text, expected):
    assert is_superseding(new_text, old_text) is expected


@pytest.mark.parametrize(
    ("rule", "message", "expected"),
    [
        ("Never edit the firewall config.", "Delete the firewall rule.", False),
        ("Always ask before changing the retry policy.", "Remove the retry policy.", False),
        ("Always use the cache.", "The cache no longer applies.", False),
        ("Never edit the firewall config.", "Delete the rule about the firewall.", True),
        ("Never edit the firewall config.", "Forget the firewall rule.", True),
    ],
)
def test_task_that_names_a_rule_of_a_program_retires_nothing(rule, message, expected):
    assert is_retired_by(rule, message) is expected


def test_no_labelled_rule_is_retired_wrongly_and_most_reversals_are_found():
    rows = read_labels(DATA_DIRECTORY / "reversals.jsonl")
    retired_rows = [row for row in rows if is_retired_by(row["earlier"], row["later"])]
    assert [row for row in retired_rows if not row["retires"]] == []
    assert len(retired_rows) > sum(row["retires"] for row in rows) / 2
