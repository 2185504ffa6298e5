"""The responses that a later request may continue by their id."""

from alembic import op
from sqlalchemy import BigInteger, Boolean, Column, Integer, LargeBinary, Text

revision = "0011"
down_revision = "0010"


def upgrade() -> None:
    op.create_table(
        "chained_responses",
        Column("id", LargeBinary, primary_key=True),
        Column("scope", Text, nullable=False),
        Column("conversation", Text, nullable=False, index=True),
        Column("link", LargeBinary, nullable=False, index=True),
        Column("parent", LargeBinary),
        Column("system_ids", LargeBinary, nullable=False),
        Column("body", LargeBinary, nullable=False),
        Column("is_verbatim", Boolean, nullable=False),
        Column("upstream_byte_count", Integer),
        Column("upstream_checksum", BigInteger),
    )
