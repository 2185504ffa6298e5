"""The current schema. `migrations/` upgrades an older store to it, and a test checks that the two agree.

Table and column names are part of the stored format, and some predate the terms that the code uses:

    link      prefix hash         point     checkpoint        addition   injection
    order     pending command     steer     override          helper     auxiliary model
    dialect   API format          frame     static prefix     detour     branch view

Conversation text is stored as bytes, because it may contain NUL and lone surrogates.
"""

from sqlalchemy import (
    JSON,
    BigInteger,
    Boolean,
    Column,
    Double,
    Index,
    Integer,
    LargeBinary,
    MetaData,
    Table,
    Text,
    text,
)

REVISION = "0011"
HASH_BYTES = 32  # the length of a prefix hash, a message id and a plan id
STAGES = ("read", "ledger", "memory", "trim", "recall", "commit", "relay")  # each has a column of its duration
SCORES = ("drift", "output", "error", "cache", "poisoning")

metadata = MetaData()

messages = Table(
    "messages",
    metadata,
    Column("id", LargeBinary, primary_key=True),  # hash of the project and the message
    Column("scope", Text, nullable=False, index=True),
    Column("dialect", Text, nullable=False),
    Column("body", LargeBinary, nullable=False),  # the message as it was sent, in zstd
    Column("created", Double, nullable=False),
)

links = Table(  # the tree of histories, by prefix hash; a node is stored only with all its ancestors
    "links",
    metadata,
    Column("id", LargeBinary, primary_key=True),
    Column("parent", LargeBinary, index=True),
    Column("position", Integer, nullable=False),
    Column("message", LargeBinary, nullable=False),
    Column("slot", LargeBinary, index=True),  # see trimtab.history.hashing
)

plans = Table(
    "plans",
    metadata,
    Column("id", LargeBinary, primary_key=True),
    Column("scope", Text, nullable=False),
    Column("body", LargeBinary, nullable=False),  # JSON, in zstd
    Column("created", Double, nullable=False),
)

points = Table(  # the checkpoint that a call left at this prefix hash
    "points",
    metadata,
    Column("link", LargeBinary, primary_key=True),
    Column("plan", LargeBinary),
    Column("model", Text),  # this and the next three columns are a ReportedUsage
    Column("size", LargeBinary),
    Column("tokens", Integer),
    Column("counted_plan", LargeBinary),
    Column("cramped", Boolean, nullable=False),  # the context window truncated the last response
    Column("added", LargeBinary),  # concatenated injection ids
)

additions = Table(  # injections
    "additions",
    metadata,
    Column("id", LargeBinary, primary_key=True),
    Column("scope", Text, nullable=False),
    Column("body", LargeBinary, nullable=False),  # MessagePack, in zstd
    Column("created", Double, nullable=False),
)

_IS_UNINDEXED = text("passages IS NULL")
entries = Table(  # the search index; a row is inserted with its node, after its parent's, and completed later
    "entries",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("link", LargeBinary, nullable=False, unique=True),
    Column("scope", Text, nullable=False),
    Column("upstream", Text),  # the URL to which the message was first sent
    Column("passages", LargeBinary),  # this and the next column are a trimtab.recall.index.IndexEntry
    Column("terms", LargeBinary),
    Column("end_user", Text),  # of the request that first contained the message
    Index("ix_entries_scope", "scope", "id"),
    Index("ix_entries_waiting", "id", sqlite_where=_IS_UNINDEXED, postgresql_where=_IS_UNINDEXED),
)

vectors = Table(
    "vectors",
    metadata,
    Column("link", LargeBinary, primary_key=True),
    Column("embedder", Text, nullable=False),
    Column("body", LargeBinary, nullable=False),  # a row of 16-bit floats for each passage
)

repeats = Table(  # the audit log of omitted duplicates
    "repeats",
    metadata,
    Column("link", LargeBinary, primary_key=True),
    Column("place", Integer, primary_key=True),  # the index of a superseded part, or the offset of a passage
    Column("use", Text, primary_key=True),  # trim or search
    Column("scope", Text, nullable=False),
    Column("time", Double, nullable=False),
    Column("tier", Text, nullable=False),
    Column("score", Double, nullable=False),
    Column("match", LargeBinary, nullable=False),
    Column("saved", Integer, nullable=False),  # characters
)

orders = Table(  # pending commands, each for the next call whose history contains its prefix hash
    "orders",
    metadata,
    Column("id", Text, primary_key=True),
    Column("kind", Text, nullable=False),
    Column("scope", Text, nullable=False),
    Column("link", LargeBinary, nullable=False),
    Column("position", Integer, nullable=False),
    Column("body", LargeBinary, nullable=False),
    Column("created", Double, nullable=False),
    Column("conversation", Text),  # NULL in rows from before revision 0007, which match any conversation
)

conversation_claims = Table(  # see trimtab.history.conversations
    "conversation_claims",
    metadata,
    Column("link", LargeBinary, primary_key=True),
    Column("scope", Text, nullable=False),
    Column("body", LargeBinary, nullable=False),  # a JSON array of claims
)

agent_summaries = Table(  # see trimtab.history.agent_summaries
    "agent_summaries",
    metadata,
    Column("link", LargeBinary, primary_key=True),  # the last prefix hash of the request for the summary
    Column("caller_hash", LargeBinary, primary_key=True, index=True),
    Column("scope", Text, nullable=False),
    Column("session", Text),
    Column("fingerprint", LargeBinary, nullable=False),  # concatenated hashes of the summary's sentences
    Column("time", Double, nullable=False),
)

chained_responses = Table(  # see trimtab.store.chained_responses
    "chained_responses",
    metadata,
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

helpers = Table(  # the status of each auxiliary model
    "helpers",
    metadata,
    Column("job", Text, primary_key=True),
    Column("model", Text, primary_key=True),
    Column("problem", Text),
    Column("failures", Integer, nullable=False),
    Column("resting_until", Double, nullable=False),
    Column("in_use", Boolean, nullable=False),
    Column("waiting_since", Double),
)

helper_calls = Table(
    "helper_calls",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("time", Double, nullable=False),
    Column("job", Text, nullable=False),
    Column("model", Text, nullable=False),
    Column("prompt_tokens", Integer, nullable=False),
    Column("output_tokens", Integer, nullable=False),
    Column("cost", Double),
)

proxy_calls = Table(  # see trimtab.store.proxy_calls.ProxyCall
    "proxy_calls",
    metadata,
    Column("conversation", Text, primary_key=True),
    Column("time", Double, primary_key=True),
    Column("purpose", Text, primary_key=True),
    Column("scope", Text, nullable=False, index=True),
    Column("run", Text),
    Column("session", Text),
    Column("upstream", Text, nullable=False),
    Column("model", Text, nullable=False),
    Column("outcome", Text, nullable=False),
    Column("reason", Text),
    *(Column(name, Integer) for name in ("prompt_tokens", "cached_tokens", "written_tokens", "output_tokens")),
    *(Column(name, Double) for name in ("retry_time", "total_ms", "cost", "saving")),
    Column("is_cost_estimated", Boolean, nullable=False),
)

relayed_calls = Table(  # see trimtab.store.relayed_calls
    "relayed_calls",
    metadata,
    Column("time", Double, primary_key=True),
    Column("scope", Text, primary_key=True),
    Column("run", Text),
    Column("upstream", Text, nullable=False),
    Column("endpoint", Text, nullable=False),
)

cost_parts = Table(  # see trimtab.store.cost_parts
    "cost_parts",
    metadata,
    Column("conversation", Text, primary_key=True),
    Column("time", Double, primary_key=True),  # the start of an hour
    Column("session", Text, primary_key=True),  # empty if there is none
    Column("kind", Text, primary_key=True),
    Column("name", Text, primary_key=True),
    Column("scope", Text, nullable=False),
    Column("cost", Double, nullable=False),
    Column("call_count", Integer, nullable=False),
)

memories = Table(  # see trimtab.memory.records.Memory
    "memories",
    metadata,
    Column("id", Text, primary_key=True),
    Column("scope", Text, nullable=False, index=True),
    Column("kind", Text, nullable=False),
    Column("text", Text, nullable=False),
    Column("time", Double, nullable=False),
    Column("origin", Text, nullable=False),
    Column("sources", LargeBinary, nullable=False),  # concatenated prefix hashes
    Column("upstreams", Text, nullable=False),  # one per line
    Column("state", Text, nullable=False, index=True),
    Column("successor", Text),
    Column("conversation", Text, index=True),
    Column("link", LargeBinary),
    Column("position", Integer),
    Column("weight", Integer, nullable=False),
    Column("end_user", Text),
    Column("quote", Text),
    Column("revision", Integer),  # increases with each write in its scope; NULL if an older Trimtab wrote the row
    Index("ix_memories_scope_revision", "scope", "revision"),
)

memory_budgets = Table(  # see trimtab.memory.selection.MemoryBudget
    "memory_budgets",
    metadata,
    Column("scope", Text, primary_key=True),
    Column("model", Text, nullable=False),
    Column("upstream", Text),
    Column("tokens", Integer, nullable=False),
)

modes = Table(
    "modes",
    metadata,
    Column("scope", Text, primary_key=True),
    Column("conversation", Text, primary_key=True),  # empty for the whole project
    Column("mode", Text, nullable=False),
)

steers = Table(  # overrides
    "steers",
    metadata,
    Column("id", Text, primary_key=True),
    Column("kind", Text, nullable=False),
    Column("scope", Text, nullable=False),
    Column("conversation", Text, nullable=False),
    Column("call", Integer, nullable=False),
    Column("body", LargeBinary, nullable=False),  # a trimtab.types.Override, in MessagePack
    Column("created", Double, nullable=False),
)

episodes = Table(  # see trimtab.store.memories.Episode
    "episodes",
    metadata,
    Column("first", LargeBinary, primary_key=True),  # this and the next column are prefix hashes
    Column("last", LargeBinary, nullable=False),
    Column("scope", Text, nullable=False, index=True),
    Column("upstream", Text),
    Column("conversation", Text, nullable=False),
    Column("messages", Integer, nullable=False),
    Column("time", Double, nullable=False),
    Column("body", LargeBinary, nullable=False),  # JSON, in zstd: line, words and handles
    Column("topic", Text),
    Column("end_user", Text),
)

topics = Table(  # see trimtab.store.memories.Topic
    "topics",
    metadata,
    Column("id", Text, primary_key=True),
    Column("scope", Text, nullable=False, index=True),
    Column("name", Text),
    Column("curated", Boolean, nullable=False),
    Column("history", Text, nullable=False),  # JSON
)

models = Table(  # model profiles
    "models",
    metadata,
    Column("name", Text, primary_key=True),  # the upstream's URL and the model
    Column("state", LargeBinary, nullable=False),
)

keys = Table(
    "keys",
    metadata,
    Column("id", Text, primary_key=True),  # SHA-256 of the key
    Column("owner", Text, nullable=False),
    Column("project", Text, nullable=False),
    Column("upstream", Text),
    Column("created", Double, nullable=False),
    Column("revoked", Double),
    Column("url", Text),  # set on the key of one run
    Column("expires", Double),
    Column("role", Text),  # viewer or admin on a dashboard key; NULL on a project key
    Column("name", Text),
    Column("last_used", Double),
)

spending = Table(  # see trimtab.store.spending
    "spending",
    metadata,
    Column("owner", Text, primary_key=True),
    Column("month", Text, primary_key=True),
    Column("account_id", Text, primary_key=True),
    Column("spent_dollars", Double, nullable=False),
    Column("reserved_dollars", Double, nullable=False),
    Column("updated", Double, nullable=False),
)

counters = Table(  # see trimtab.store.counters
    "counters",
    metadata,
    *(Column(name, Text, primary_key=True) for name in ("owner", "upstream", "model", "statistic", "label")),
    Column("value", Double, nullable=False),
)

counter_watermarks = Table(  # for each table of records, the highest id that `counters` includes
    "counter_watermarks",
    metadata,
    Column("table_name", Text, primary_key=True),
    Column("last_id", BigInteger, nullable=False),
)

audit_log = Table(  # see trimtab.store.audit
    "audit_log",
    metadata,
    Column("time", Double, primary_key=True),
    *(Column(name, Text, primary_key=True) for name in ("reader", "resource", "owner")),
)

erased = Table(  # erased owners whose calls may still be in flight
    "erased",
    metadata,
    Column("owner", Text, primary_key=True),
    Column("time", Double, nullable=False),
)

upstream_objects = Table(  # the ids that each owner has received from an upstream under the server's API key
    "upstream_objects",
    metadata,
    Column("id", LargeBinary, primary_key=True),  # hash of the owner, the upstream and the object's id
    Column("owner", Text, nullable=False),
    Column("created", Double, nullable=False),
)

deletions = Table(  # see trimtab.store.tombstones
    "deletions",
    metadata,
    Column("scope_hash", Text, primary_key=True),  # hashed, since the name of a deleted project is deleted too
    Column("conversation", Text, primary_key=True),  # empty for the whole project
    Column("time", Double, nullable=False),
)

erased_texts = Table(  # see trimtab.text.masking.TextFingerprint
    "erased_texts",
    metadata,
    Column("digest", LargeBinary, primary_key=True),
    Column("salt", LargeBinary, nullable=False),
    Column("length", Integer, nullable=False),
    Column("checksum", Integer, nullable=False),
)

backups = Table(  # a row is written before its backup is made, so each backup names its own source
    "backups",
    metadata,
    Column("path", Text, primary_key=True),
    Column("source", Text, nullable=False),  # the name of the store that was copied
    Column("created", Double, nullable=False),
)

replies = Table(  # a project's recent responses, on a shared store; see trimtab.formats.registry.RawResponse
    "replies",
    metadata,
    Column("scope", Text, primary_key=True),
    Column("slot", Integer, primary_key=True),
    Column("conversation", Text, nullable=False),
    Column("dialect", Text, nullable=False),
    Column("streamed", Boolean, nullable=False),
    Column("packed", LargeBinary, nullable=False),
)

calls = Table(  # see the record of a call in trimtab.signals
    "calls",
    metadata,
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("time", Double, nullable=False, index=True),
    Column("scope", Text, nullable=False, index=True),
    Column("conversation", Text, nullable=False, index=True),
    Column("run", Text, index=True),
    Column("session", Text, index=True),
    Column("kind", Text, nullable=False),  # agent, chat or aside (an auxiliary request)
    Column("link", LargeBinary, index=True),
    Column("plan", LargeBinary),
    Column("upstream", Text, nullable=False),
    Column("model", Text, nullable=False),
    Column("status", Integer, nullable=False),
    Column("action", Text, nullable=False),
    Column("window_tokens", Integer),
    Column("window_source", Text),
    Column("tokens_received", Integer, nullable=False),
    Column("tokens_sent", Integer, nullable=False),
    Column("prompt_tokens", Integer),
    Column("cached_tokens", Integer),
    Column("output_tokens", Integer),
    Column("retries", Integer, nullable=False),
    Column("finish", Text, nullable=False),
    Column("fault", Text),
    Column("proxy_ms", Double, nullable=False),
    Column("total_ms", Double, nullable=False),
    Column("tokens_recalled", Integer, nullable=False, server_default="0"),
    Column("recall_calls", Integer, nullable=False, server_default="0"),
    *(Column(name, Integer) for name in ("turn", "written_tokens", "expected_tokens", "missed_tokens")),
    *(Column(name, Integer) for name in ("untrimmed_tokens", "untrimmed_cached_tokens")),
    *(Column(name, Double) for name in ("pressure", "cost", "untrimmed_cost", "first_token_ms", "generating_ms")),
    *(Column(f"{stage}_ms", Double) for stage in STAGES),
    *(Column(name, Double) for name in ("health", *(f"{score}_score" for score in SCORES))),
    *(Column(name, Text) for name in ("miss", "miss_place", "timing", "mitigation")),
    Column("alerts", JSON(none_as_null=True)),
    Column("prefix", LargeBinary),
    Column("parent_session", Text, index=True),
    Column("searched", Boolean),
    Column("is_cost_estimated", Boolean),  # the price is that of a related model
    Column("recall_misses", Integer),
    *(Column(name, LargeBinary) for name in ("frame", "added", "cleared")),
    *(Column(name, JSON(none_as_null=True)) for name in ("makeup", "detour")),
    # These are NULL in rows from before revision 0008.
    *(Column(name, Integer) for name in ("baseline_tokens", "baseline_cached_tokens", "baseline_compactions")),
    Column("baseline_cost", Double),
)
