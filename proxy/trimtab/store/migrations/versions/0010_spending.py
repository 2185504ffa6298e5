"""Spending, counters, the audit log, and the name and last use of a key."""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, Text

revision = "0010"
down_revision = "0009"


def upgrade() -> None:
    op.create_table(
        "spending",
        *(Column(name, Text, primary_key=True) for name in ("owner", "month", "account_id")),
        *(Column(name, Double, nullable=False) for name in ("spent_dollars", "reserved_dollars", "updated")),
    )
    op.create_table(
        "counters",
        *(Column(name, Text, primary_key=True) for name in ("owner", "upstream", "model", "statistic", "label")),
        Column("value", Double, nullable=False),
    )
    op.create_table(
        "counter_watermarks",
        Column("table_name", Text, primary_key=True),
        Column("last_id", BigInteger, nullable=False),
    )
    op.create_table(
        "audit_log",
        Column("time", Double, primary_key=True),
        *(Column(name, Text, primary_key=True) for name in ("reader", "resource", "owner")),
    )
    op.add_column("keys", Column("name", Text))
    op.add_column("keys", Column("last_used", Double))
