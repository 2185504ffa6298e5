import re
from pathlib import Path

from trimtab.settings import SETTING_KEYS, OwnerLimits, Rules, Settings, SettingsKeywords, get_flag_schemas
from trimtab.settings.source import SettingsSource
from trimtab.upstreams import load_upstreams

REPOSITORY = Path(__file__).parents[2]


def test_example_config_is_valid_with_and_without_its_commented_lines(tmp_path):
    example_path = REPOSITORY / "config/trimtab.example.toml"
    assert SettingsSource(str(example_path)).load({}) == Settings()

    config_path = tmp_path / "config.toml"
    config_path.write_text(re.sub(r"^#(?=\S)", "", example_path.read_text(), flags=re.MULTILINE))
    settings = SettingsSource(str(config_path)).load({})
    assert [key for key in SETTING_KEYS if settings.get_value(key) is None] == ["observer", "reflector", "dropper"]
    assert "azure" in load_upstreams(settings)


def test_every_setting_is_documented():
    page = (REPOSITORY / "docs/configuration.md").read_text()
    assert [key for key in get_flag_schemas() if f"| `{key}` |" not in page] == ["observer", "reflector", "dropper"]


def test_every_setting_is_a_typed_keyword_unless_only_a_server_uses_it():
    server_keys = {
        "upstream",
        "host",
        "port",
        "lend",
        "rate_limit",
        "log_format",
        "spending_cap",
        "allowed_models",
        "owners",
    }
    assert SettingsKeywords.__optional_keys__ == {"config", *SETTING_KEYS} - server_keys


def test_rules_are_overridden_by_model_patterns_then_the_project_then_the_call():
    settings = Settings(
        window=1000,
        budget=1000,
        preset="full",
        models={"qwen*": Rules(window=2000, budget=2000, mode="manual"), "*": Rules(window=3000)},
        projects={"shop": Rules(budget=4000)},
    )
    assert settings.resolve_rules("qwen3", None, None) == Rules(window=3000, budget=2000, preset="full", mode="manual")
    assert settings.resolve_rules("qwen3", "local/shop", "shadow") == Rules(
        window=3000, budget=4000, preset="full", mode="shadow"
    )


def test_one_owners_project_overrides_that_of_all_owners():
    settings = Settings(projects={"ann/shop": Rules(budget=5000), "shop": Rules(budget=4000, window=9000)})
    assert settings.resolve_rules("m", "ann/shop", None) == Rules(budget=5000, window=9000)
    assert settings.resolve_rules("m", "bob/shop", None) == Rules(budget=4000, window=9000)


def test_owner_limits_without_a_server_key_get_a_warning():
    limits = {"spending_cap": 0, "allowed_models": ("m",), "owners": {"ann": OwnerLimits(spending_cap=5)}}
    for key, value in limits.items():
        assert f"`lend`, which is not set: `{key}`." in Settings(**{key: value}).describe_ignored_settings()
    assert Settings(**limits, credential_upstreams=("openai",)).describe_ignored_settings() is None
    assert Settings().describe_ignored_settings() is None
