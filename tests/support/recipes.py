"""The client recipes in docs/clients.md."""

import re
from pathlib import Path

MANUAL = Path(__file__).parents[2] / "docs/clients.md"


def read_recipe(title, proxy):
    """Return the code block that follows the bold `title` in the manual, with the URL of `proxy`."""
    block = re.search(rf"\*\*{title}\W.*?```\w+\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    return block.replace("http://127.0.0.1:8787", proxy.url)
