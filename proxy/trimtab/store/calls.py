"""The records of calls: those of agents, and those of auxiliary models with each model's status."""

import time
from dataclasses import asdict, dataclass
from typing import Any

import sqlalchemy as sql

from trimtab.errors import NotFoundError
from trimtab.formats.items import Usage
from trimtab.projects import DEFAULT_OWNER
from trimtab.store.access import list_named_owners
from trimtab.store.cost_parts import add_cost_parts
from trimtab.store.database import append_rows, upsert_rows
from trimtab.store.schema import calls, entries, helper_calls, helpers, keys, memories
from trimtab.text.display import format_timestamp

MAX_RELATED_CONVERSATIONS = 20  # for each relation

# The condition for an agent's own call with a history, as opposed to an auxiliary request such as for a title.
IS_MAIN_CALL = sql.and_(calls.c.kind != "aside", calls.c.link.is_not(None))

_SELECT_TIMINGS = sql.select(calls.c.time, calls.c.total_ms).where(
    calls.c.time.in_(sql.bindparam("times", expanding=True))
)
_TIMELINE_COLUMNS = (
    *("id", "time", "turn", "kind", "link", "action", "miss", "detour", "makeup"),
    *("tokens_sent", "tokens_received", "window_tokens", "window_source"),
)


@dataclass
class AuxiliaryModelStatus:
    """The outcome of the latest calls to a model for one job. The field names are column names and JSON keys."""

    job: str
    model: str
    problem: str | None = None  # the last error, if the last call failed
    failures: int = 0  # consecutive
    resting_until: float = 0  # the end of the cooldown
    in_use: bool = True  # the settings still name the model
    waiting_since: float | None = None  # the start of a slow request that has no response yet

    @property
    def status(self) -> str:
        if not self.in_use:
            return "no longer set"
        if self.waiting_since:
            return f"no response yet to the request of {format_timestamp(self.waiting_since)}"
        if not self.problem:
            return "working"
        if self.resting_until <= time.time():
            return f"failed: {self.problem}"
        cooldown_end = time.strftime("%H:%M:%S", time.localtime(self.resting_until))
        return f"failed, resting until {cooldown_end}: {self.problem}"


def add_calls(connection: sql.Connection, rows: list[dict[str, Any]]) -> None:
    """Insert the `rows` that are not stored yet. The writer repeats a batch if the connection fails during COMMIT.

    A row may have a list of `CostPart` under the key `cost_parts`.
    """
    stored_timings = set(map(tuple, connection.execute(_SELECT_TIMINGS, {"times": [row["time"] for row in rows]})))
    new_rows = [dict(row) for row in rows if (row["time"], row["total_ms"]) not in stored_timings]
    add_cost_parts(connection, [(row, row.pop("cost_parts")) for row in new_rows if "cost_parts" in row])
    append_rows(connection, calls, new_rows)


def load_call(connection: sql.Connection, call_id: int) -> Any:
    call = connection.execute(calls.select().where(calls.c.id == call_id)).first()
    if call is None:
        raise NotFoundError("There is no such call. It may have been deleted.")
    return call


def find_latest_call(connection: sql.Connection, scope: str | None, conversation: str | None) -> Any:
    """Return the latest main call in `scope` whose conversation starts with `conversation`. None matches any."""
    name_prefix = (conversation or "").strip().lower()
    query = calls.select().where(IS_MAIN_CALL, calls.c.conversation.startswith(name_prefix, autoescape=True))
    if scope is not None:
        query = query.where(calls.c.scope == scope)
    call = connection.execute(query.order_by(calls.c.id.desc()).limit(1)).first()
    if call is None:
        raise NotFoundError("There is no such conversation. `trimtab status` lists the latest.")
    return call


def get_received_hash(call: Any) -> bytes:
    """Return the last prefix hash of the history that the agent sent in `call`, before a fork or rewind applied."""
    prefix_hash: bytes = bytes.fromhex(call.detour["link"]) if call.detour else call.link
    return prefix_hash


def load_request_history(
    connection: sql.Connection, conversation: str, links: list[bytes]
) -> tuple[bytes | None, list[int]]:
    """Return an encoded fingerprint of `conversation`, and the turns that had a mitigation.

    The fingerprint is of the last request that ended at one of the prefix hashes `links`, or else of the last request.
    """
    in_conversation = calls.c.conversation == conversation
    prefix_query = sql.select(calls.c.prefix).where(in_conversation, calls.c.prefix.is_not(None))
    prefix_query = prefix_query.order_by(calls.c.id.desc()).limit(1)
    prefix = connection.scalar(prefix_query.where(calls.c.link.in_(links))) or connection.scalar(prefix_query)
    turns = connection.scalars(sql.select(calls.c.turn).where(in_conversation, calls.c.mitigation.is_not(None)))
    return prefix, list(turns)


def has_session_used_tools(connection: sql.Connection, scope: str, session: str) -> bool:
    has_agent_call = sql.exists().where(calls.c.session == session, calls.c.scope == scope, calls.c.kind == "agent")
    return bool(connection.scalar(sql.select(has_agent_call)))


def list_later_calls(connection: sql.Connection, call: Any) -> list[Any]:
    """Return the main calls that follow `call` in its conversation, newest first."""
    query = sql.select(calls.c.link, calls.c.detour, calls.c.action).where(
        calls.c.conversation == call.conversation, calls.c.id > call.id, IS_MAIN_CALL
    )
    return list(connection.execute(query.order_by(calls.c.id.desc())))


def list_conversation_calls(connection: sql.Connection, conversation: str) -> list[Any]:
    """Return the columns that a timeline needs for each call of `conversation`, oldest first."""
    query = sql.select(*calls.c[_TIMELINE_COLUMNS]).where(calls.c.conversation == conversation)
    return list(connection.execute(query.order_by(calls.c.id)))


def find_adjacent_calls(connection: sql.Connection, call: Any) -> dict[str, int | None]:
    """Return the ids of the calls before and after `call` in its conversation."""
    in_conversation = calls.c.conversation == call.conversation
    return {
        "before": connection.scalar(sql.select(sql.func.max(calls.c.id)).where(in_conversation, calls.c.id < call.id)),
        "after": connection.scalar(sql.select(sql.func.min(calls.c.id)).where(in_conversation, calls.c.id > call.id)),
    }


def list_related_conversations(connection: sql.Connection, call: Any) -> list[dict[str, Any]]:
    """Return the other conversations of the parent session of `call`, of its sub-agents, and of its own session."""
    latest_time = sql.func.max(calls.c.time).label("time")
    columns = (calls.c.conversation, sql.func.count().label("calls"), sql.func.min(calls.c.kind).label("kind"))
    related: list[dict[str, Any]] = []
    for relation, session_column, session in (
        ("parent", calls.c.session, call["parent_session"]),
        ("sub-agent", calls.c.parent_session, call["session"]),
        ("same session", calls.c.session, call["session"]),
    ):
        if not session:
            continue
        excluded_names = ["", call["conversation"], *(row["conversation"] for row in related)]
        query = (
            sql.select(*columns, latest_time)
            .where(session_column == session, calls.c.scope == call["scope"])
            .where(calls.c.conversation.not_in(excluded_names))
            .group_by(calls.c.conversation)
            .order_by(latest_time.desc())
            .limit(MAX_RELATED_CONVERSATIONS)
        )
        related += [row._asdict() | {"relation": relation} for row in connection.execute(query)]
    return related


def list_scopes(connection: sql.Connection) -> list[str]:
    """Return the scopes that have a message, a memory or a project key."""
    key_scopes = sql.select(keys.c.owner + "/" + keys.c.project).where(keys.c.role.is_(None))
    return sorted(connection.scalars(sql.union(sql.select(entries.c.scope), sql.select(memories.c.scope), key_scopes)))


def split_project_name(connection: sql.Connection, name: str, owner: str | None) -> tuple[str | None, str]:
    """Return the owner and the project of `name`, which may be OWNER/PROJECT as `format_scope` prints it.

    `owner` is the one that was named separately, if any. An existing project with the whole of `name` takes precedence.
    """
    prefix, _, project = name.partition("/")
    prefix = prefix.lower()
    has_owner_prefix = project and prefix in ([owner] if owner else list_named_owners(connection))
    if has_owner_prefix and f"{owner or DEFAULT_OWNER}/{name}" not in list_scopes(connection):
        return prefix, project
    return owner, name


def register_auxiliary_models(
    connection: sql.Connection, job: str, models: list[str]
) -> dict[str, AuxiliaryModelStatus]:
    """Mark `models`, and no others, as in use for `job`. Return their statuses, in the order of `models`."""
    update = helpers.update().where(helpers.c.job == job)
    connection.execute(update.values(in_use=helpers.c.model.in_(models), waiting_since=None))
    upsert_rows(connection, helpers, [asdict(AuxiliaryModelStatus(job, model)) for model in models], replace=False)
    statuses = {status.model: status for status in load_auxiliary_statuses(connection) if status.job == job}
    return {model: statuses[model] for model in models}


def save_auxiliary_status(connection: sql.Connection, status: AuxiliaryModelStatus) -> None:
    upsert_rows(connection, helpers, [asdict(status)], replace=True)


def load_auxiliary_statuses(connection: sql.Connection) -> list[AuxiliaryModelStatus]:
    rows = connection.execute(helpers.select().order_by(helpers.c.job)).mappings()
    return [AuxiliaryModelStatus(**row) for row in rows]


def add_auxiliary_call(connection: sql.Connection, job: str, model: str, usage: Usage, cost: float | None) -> None:
    row = {
        "time": time.time(),
        "job": job,
        "model": model,
        "prompt_tokens": usage.prompt_tokens,
        "output_tokens": usage.output_tokens,
        "cost": cost,
    }
    connection.execute(helper_calls.insert(), row)


def report_auxiliary_models(connection: sql.Connection) -> list[dict[str, Any]]:
    """Return the status and total usage of each auxiliary model that is in use or has been called."""
    sums = [sql.func.sum(helper_calls.c[name]).label(name) for name in ("prompt_tokens", "output_tokens", "cost")]
    query = sql.select(helper_calls.c.job, helper_calls.c.model, sql.func.count().label("calls"), *sums)
    usages = {(row.job, row.model): row._asdict() for row in connection.execute(query.group_by("job", "model"))}
    no_usage = {"calls": 0, "prompt_tokens": 0, "output_tokens": 0, "cost": None}
    statuses = {(job, model): AuxiliaryModelStatus(job, model, in_use=False) for job, model in usages}
    statuses |= {(status.job, status.model): status for status in load_auxiliary_statuses(connection) if status.in_use}
    return [asdict(status) | {"status": status.status} | usages.get(key, no_usage) for key, status in statuses.items()]
