"""The compose file drops no setting."""

import re
from pathlib import Path

from trimtab.settings import ENV_PREFIX, get_flag_schemas
from trimtab.upstreams import BUILTIN_UPSTREAMS, get_key_variable

COMPOSE_PATH = Path(__file__).parents[1] / "config/compose.yaml"
FIXED_SETTINGS = ("host", "port", "data_dir", "database")


def test_every_setting_is_passed_from_the_shell():
    keys = [
        key for key, schema in get_flag_schemas().items() if not (schema.get("deprecated") or key in FIXED_SETTINGS)
    ]
    expected_variables = {ENV_PREFIX + key.upper() for key in keys} | set(map(get_key_variable, BUILTIN_UPSTREAMS))
    assert set(re.findall(r"^ +- (TRIMTAB_\w+)$", COMPOSE_PATH.read_text(), re.MULTILINE)) == expected_variables
