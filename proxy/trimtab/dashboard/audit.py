"""Records an admin's pages that show other owners' text. A page counts unless it is listed here."""

from trimtab.dashboard.context import DashboardContext, PageData
from trimtab.projects import get_owner
from trimtab.store.access import Viewer
from trimtab.store.audit import record_read

PAGES_WITHOUT_TEXT = ("cost", "health", "performance", "team", "settings", "maintenance")
TITLE_LISTS = {"overview": "active", "conversations": "conversations"}  # for each page, its field that has titles


def audit_page(context: DashboardContext, viewer: Viewer, path: str, template_name: str, data: PageData) -> None:
    if viewer.owner or template_name in PAGES_WITHOUT_TEXT:
        return
    owners = None
    if template_name in TITLE_LISTS:
        owners = [get_owner(row["scope"]) for row in data[TITLE_LISTS[template_name]]]
    elif scope := data.get("scope") or data.get("project"):
        owners = [get_owner(scope)]
    record_read(context.database, viewer.name, path, owners)
