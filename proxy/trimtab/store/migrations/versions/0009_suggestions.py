"""Suggested memories, and each project's token budget for memories. `store/memory_upgrade.py` reviews the old rows."""

from alembic import op
from sqlalchemy import Column, Integer, Text

revision = "0009"
down_revision = "0008"


def upgrade() -> None:
    op.add_column("memories", Column("quote", Text))
    op.add_column("memories", Column("revision", Integer))
    op.create_index("ix_memories_state", "memories", ["state"])
    op.create_index("ix_memories_scope_revision", "memories", ["scope", "revision"])
    op.create_table(
        "memory_budgets",
        Column("scope", Text, primary_key=True),
        Column("model", Text, nullable=False),
        Column("upstream", Text),
        Column("tokens", Integer, nullable=False),
    )
