"""Each owner's calls, cost and spending, for the status and the dashboard."""

from collections.abc import Iterable

import sqlalchemy as sql

from trimtab.projects import get_owner
from trimtab.settings import Settings
from trimtab.store.spending import load_spending_by_owner
from trimtab.store.statistics import OWNER_STATISTICS, Statistics, partition_groups, sum_groups


def summarize_owners(
    connection: sql.Connection, settings: Settings, groups: Iterable[Statistics], *, includes_idle: bool
) -> list[Statistics]:
    """Sum `groups` by the owner of their `scope`, most expensive first, and add this month's spending and its cap.

    With `includes_idle`, an owner who has spent something is listed even without a group.
    """
    spending = load_spending_by_owner(connection)
    partitions = partition_groups((group | {"owner": get_owner(group["scope"])} for group in groups), "owner")
    owners = {owner for (owner,) in partitions}.union(spending if includes_idle else ())
    rows = [
        {"owner": owner}
        | sum_groups(partitions.get((owner,), []), OWNER_STATISTICS)
        | {"spent": spending.get(owner, 0), "spending_cap": settings.resolve_owner_limits(owner).spending_cap}
        for owner in sorted(owners)
    ]
    return sorted(rows, key=lambda row: -(row["cost"] or 0))
