"""The team page: each owner's cost and spending, the keys, and the audit log. An owner sees only their own rows."""

from trimtab.dashboard.context import DashboardContext, PageData, Parameters
from trimtab.signals.owners import summarize_owners
from trimtab.store.access import export_keys
from trimtab.store.audit import list_reads

MAX_LISTED_READS = 50


def load_team(context: DashboardContext, parameters: Parameters) -> PageData:
    groups = context.load_groups(parameters.get_start_time())
    with context.database.read() as connection:
        return {
            "owners": summarize_owners(connection, context.load_current_settings(), groups, includes_idle=True),
            "access_keys": export_keys(connection)[::-1],
            "reads": list_reads(connection, MAX_LISTED_READS),
        }
