import os
import re
from pathlib import Path

import msgspec
import pytest
from click.testing import CliRunner

from trimtab.cli import main
from trimtab.errors import TrimtabError
from trimtab.settings import Price, Pruning, Rules, Settings
from trimtab.settings.source import SettingsSource


@pytest.fixture
def config_path(tmp_path, monkeypatch):
    """An empty config file in `etc`, with `project` as the working directory and `home` as HOME."""
    for name in ("etc", "project"):
        (tmp_path / name).mkdir()
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.delenv("TRIMTAB_DATABASE", raising=False)
    path = tmp_path / "etc/config.toml"
    path.touch()
    return path


def test_flags_override_the_environment_which_overrides_the_file(config_path):
    config_path.write_text('port = 1\nwindow = 1000\nbudget = 1000\npin = ["a"]')
    environ = {"TRIMTAB_WINDOW": "2000", "TRIMTAB_BUDGET": "2000", "TRIMTAB_PROTECT": "a, b", "TRIMTAB_MODE": ""}
    settings = SettingsSource(str(config_path), {"budget": 3000, "pin": ()}).load(environ)
    assert settings == Settings(port=1, window=2000, budget=3000, pin=("a",), protect=("a", "b"))


def test_default_config_file_may_have_a_byte_order_mark_and_crlf(tmp_path):
    directory = tmp_path / "config/trimtab"
    directory.mkdir(parents=True)
    (directory / "config.toml").write_bytes(b"\xef\xbb\xbfport = 1\r\nwindow = 8_192\r\n")
    assert SettingsSource().load({}) == Settings(port=1, window=8192)


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        (b"windw = 8000", "Did you mean `window`?"),
        (b"window = 8", ">= 256 - at `window`"),
        (b'window = "32k"', "at `window`"),
        (b'preset = "cheap"', "Use one of: balanced, full, thrifty"),
        (b"threshold = 80", "<= 1.0 - at `threshold`"),
        (b'spending_cap = "$200"', "at `spending_cap`. Write a plain number"),
        (b'retention_days = "90d"', "at `retention_days`. Write a plain number"),
        (b"[owners.Ann]\nspending_cap = 5", "lower case: `ann`, not `Ann`"),
        (b'[owners."ann/shop"]\nspending_cap = 5', "`owners` has `ann/shop`, but an owner's name is"),
        (b'[owners."*"]\nspending_cap = 5', "`owners` has `*`"),
        (b"[owners.ann]\ncap = 5", "only `spending_cap` and `allowed_models`"),
        (b"port = ", "line 1"),
        (b"[models.gpt-4.1]\nwindow = 8000", "needs quotes"),
        (b"[models.m]\nport = 1", "above the first [table]"),
        (b"[pruning]\nrecent = -1", "at `pruning.recent`"),
        ("port = 1".encode("utf-16"), "not UTF-8"),
        (b'upstream = "localhost:8000"', "starts with http://"),
        (b'upstream = "http://me:secret@box"', "no query or password"),
        (b'[upstreams]\nv1 = "http://box"', "cannot name an upstream"),
        (b'database = "mysql://box"', "sqlite:///"),
        (b'data_dir = "postgresql://box/db"', "Put a URL in `database`"),
        (b'data_dir = "$UNSET_VARIABLE/store"', "$UNSET_VARIABLE, which is not set"),
        (b'data_dir = "~no-such-user/store"', "no user's home"),
        (rb'data_dir = "C:\Users\me"', "single quotes"),
        (rb'data_dir = "C:\trimtab"', "single quotes"),
        (b'[models.m]\npin = "a, b"', 'pin = ["a, b"] for one text, or pin = ["a", "b"] for several'),
    ],
)
def test_invalid_config_is_rejected_with_its_cause(config_path, content, expected_message):
    is_utf16 = b"\0" in content
    config_path.write_bytes(content if is_utf16 else content + b"\n")
    result = CliRunner().invoke(main, ["serve", "--config", str(config_path)], catch_exceptions=False)
    assert result.exit_code == 1
    assert expected_message in result.stderr


def test_keywords_override_the_environment_and_the_file(config_path):
    config_path.write_text("window = 1000\nbudget = 1000\ncache_mb = 1")
    environ = {"TRIMTAB_CONFIG": str(config_path), "TRIMTAB_WINDOW": "2000", "TRIMTAB_BUDGET": "2000"}
    keywords = {
        "window": 3000,
        "budget": None,
        "data_dir": Path("store"),
        "protect": ["skill"],
        "price": Price(input=1, output=2),
        "pruning": {"recent": 3},
        "models": {"a": Rules(window=4000), "b": {"pin": "text"}},
    }
    assert SettingsSource.from_keywords(keywords, environ).load(environ) == Settings(
        window=3000,
        budget=2000,
        cache_mb=1,
        data_dir=str(Path("store").absolute()),
        protect=("skill",),
        price=Price(input=1, output=2),
        pruning=Pruning(recent_message_count=3),
        models={"a": Rules(window=4000), "b": Rules(pin=("text",))},
    )


@pytest.mark.parametrize(
    ("keywords", "expected_message"),
    [
        ({"windw": 8000}, "keyword argument `windw`.*Did you mean `window`"),
        ({"window": 8}, "keyword argument `window`.*>= 256"),
        ({"models": {"m": Rules(window=8)}}, "keyword argument `models`.*>= 256"),
        ({"pin": object()}, "keyword argument `pin` has the unsupported type object"),
        ({"config": 7}, "keyword argument `config` must be a path, got 7"),
        ({"config": Path("missing.toml")}, "Cannot read .*missing.toml"),
    ],
)
def test_invalid_keyword_is_named(config_path, keywords, expected_message):
    with pytest.raises(TrimtabError, match=expected_message):
        SettingsSource.from_keywords(keywords).load()


def test_loading_does_not_change_the_environment(config_path):
    config_path.write_text('data_dir = "$HOME/store"')
    Path(".env").write_text("TRIMTAB_WINDOW=1000")
    environ_before = dict(os.environ)
    assert SettingsSource.from_keywords({"config": config_path}).load().window is None
    assert os.environ == environ_before


def test_source_survives_serialization(config_path):
    source = SettingsSource(str(config_path), {"window": 1000}, {"budget": 500})
    decoded = msgspec.json.decode(msgspec.json.encode(source), type=SettingsSource)
    assert decoded.load() == source.load()
    assert not decoded.has_changed()


def test_creating_editing_replacing_and_deleting_the_file_are_each_detected_once():
    source = SettingsSource()
    assert not source.has_changed()

    def assert_reloads(expected_window):
        assert source.has_changed()
        assert source.load().window == expected_window
        assert not source.has_changed()

    source.path.parent.mkdir(parents=True)
    source.path.write_text("window = 1000")
    assert_reloads(1000)

    source.path.write_text("window = 20000")
    assert_reloads(20000)

    replacement = source.path.with_name("new.toml")
    replacement.write_text("window = 30000")  # the same size and time, so that only the inode differs
    os.utime(replacement, ns=(0, source.path.stat().st_mtime_ns))
    replacement.replace(source.path)
    assert_reloads(30000)

    source.path.unlink()
    assert_reloads(None)


def test_invalid_edit_is_reported_once(config_path):
    source = SettingsSource(str(config_path))
    config_path.write_text("window = ")
    with pytest.raises(TrimtabError, match="not valid TOML"):
        source.load()
    assert not source.has_changed()


def test_reload_keeps_the_settings_that_need_a_restart(monkeypatch, config_path):
    monkeypatch.delenv("TRIMTAB_SUMMARISER")
    source = SettingsSource(str(config_path), {"budget": 500})
    settings = source.load()
    config_path.write_text("port = 1\nwindow = 1000\nbudget = 1000\n[projects.shop]\nmode = 'shadow'")
    assert source.reload(settings) == Settings(window=1000, budget=500, projects={"shop": Rules(mode="shadow")})


@pytest.mark.parametrize(("key", "prefix"), [("data_dir", ""), ("database", "sqlite:///")])
@pytest.mark.parametrize("path_text", ["~/store", "$HOME/store", "${HOME}/store", "%HOME%/store", "./store"])
def test_path_is_expanded_in_the_file_a_variable_and_a_flag(config_path, tmp_path, key, prefix, path_text):
    def load_path(flags, variables):
        settings = SettingsSource(str(config_path), flags).load({"HOME": str(tmp_path / "home")} | variables)
        return str(Path(settings.get_value(key).removeprefix(prefix)).relative_to(tmp_path))

    value = prefix + path_text
    config_path.write_text(f'{key} = "{value}"')
    paths = [load_path({}, {}), load_path({}, {f"TRIMTAB_{key.upper()}": value}), load_path({key: value}, {})]
    assert paths == (["etc/store", "project/store", "project/store"] if path_text == "./store" else ["home/store"] * 3)


def test_bare_relative_path_in_a_variable_is_rejected_unless_its_store_exists(config_path):
    with pytest.raises(TrimtabError, match=r"TRIMTAB_DATA_DIR.*separate store in each working directory"):
        SettingsSource().load({"TRIMTAB_DATA_DIR": "store"})
    Path("store").mkdir()
    Path("store/trimtab.db").touch()
    assert SettingsSource().load({"TRIMTAB_DATA_DIR": "store"}).data_directory == Path("store").absolute()


@pytest.mark.parametrize(
    ("config_line", "store_file"),
    [
        ('data_dir = "store"', "store/trimtab.db"),
        ('data_dir = "$HOME/trimtab"', "$HOME/trimtab/trimtab.db"),
        ('data_dir = "$UNSET_VARIABLE/trimtab"', "$UNSET_VARIABLE/trimtab/trimtab.db"),
        ('database = "sqlite:///~/my.db"', "~/my.db"),
    ],
)
def test_store_at_the_literal_path_is_reported_with_a_working_fix(config_path, config_line, store_file):
    store_path = Path(store_file).absolute()
    store_path.parent.mkdir(parents=True)
    store_path.touch()
    config_path.write_text(config_line)
    with pytest.raises(TrimtabError, match="A store exists at") as error:
        SettingsSource(str(config_path)).load()
    key, value = re.search(r"set `(\w+)` to ('.*')", str(error.value)).groups()
    config_path.write_text(f"{key} = {value}")
    assert SettingsSource(str(config_path)).load().database_url == f"sqlite:///{store_path}"


def test_relative_data_dir_is_one_store_and_its_creation_is_announced(config_path, tmp_path, monkeypatch):
    config_path.write_text('data_dir = "store"')
    arguments = ["url", "--project", "shop", "--config", "~/../etc/config.toml"]
    (tmp_path / "home").mkdir()
    assert "which has no store yet" in CliRunner().invoke(main, arguments).stderr
    monkeypatch.chdir(tmp_path / "home")
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 0
    assert "no store yet" not in result.stderr
    assert list(tmp_path.rglob("trimtab.db")) == [tmp_path / "etc/store/trimtab.db"]


@pytest.mark.parametrize(
    "text", ["skill, todo", "skill,todo,", "skill todo", "skill; todo", '["skill", "todo"]', "[skill, todo]"]
)
def test_delimited_list_of_names_is_split_in_every_source(config_path, text):
    config_path.write_text(f"protect = '{text}'\n[models.m]\nprotect = '{text}'\n[projects.p]\nprotect = ['{text}']")
    settings = SettingsSource(str(config_path), {"lend": (text,)}).load({})
    variable_settings = SettingsSource().load({"TRIMTAB_PROTECT": text})
    for rules in (settings, settings.models["m"], settings.projects["p"], variable_settings):
        assert rules.protect == ("skill", "todo")
    assert settings.get_value("lend") == ("skill", "todo")


def test_comma_inside_an_item_is_kept(config_path):
    config_path.write_text('pin = ["a, b"]\nprotect = "tool_[a,b]"\nobserver = "ollama#my model, llamacpp"')
    settings = SettingsSource(str(config_path)).load({})
    assert settings.pin == ("a, b",)
    assert settings.protect == ("tool_[a,b]",)
    assert settings.observer == ("ollama#my model", "llamacpp")
    assert SettingsSource(None, {"pin": ("a, b",)}).load({}).pin == ("a, b",)
    assert SettingsSource().load({"TRIMTAB_PIN": '["a, b"]'}).pin == ("a, b",)


def test_summariser_is_a_string_in_every_source_and_rejects_a_mixed_list(config_path):
    config_path.write_text('summariser = "off"')
    assert SettingsSource(str(config_path)).load({}).summary_source == "off"
    assert SettingsSource(str(config_path)).load({"TRIMTAB_SUMMARISER": "auto"}).summary_source == "auto"
    assert SettingsSource.from_keywords({"summariser": "off"}, {}).load({}).summary_source == "off"
    for value in ("auto, ollama#small", "ollama#small, off", "auto, off"):
        with pytest.raises(TrimtabError, match="TRIMTAB_SUMMARISER: `summariser` must be auto, off or a list"):
            SettingsSource().load({"TRIMTAB_SUMMARISER": value})


def test_reload_applies_off_and_the_consent_but_no_named_summariser(config_path, monkeypatch):
    monkeypatch.delenv("TRIMTAB_SUMMARISER")
    config_path.write_text('summariser = "off"\nsubscription_summaries = true')
    source = SettingsSource(str(config_path))
    settings = source.reload(Settings())
    assert (settings.summary_source, settings.subscription_summaries) == ("off", True)
    config_path.write_text('summariser = "ollama#small"')
    assert source.reload(settings).summary_source == "off"
