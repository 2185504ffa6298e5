"""The handlers of `/api/actions/NAME`. Each takes the fields of a form and returns a message for the user."""

from collections.abc import Callable
from functools import partial
from typing import Any, get_args

from trimtab.admin.actions import ConversationControl, describe_erasure
from trimtab.dashboard.context import DashboardContext, Parameters
from trimtab.dashboard.views.admin import save_settings
from trimtab.engine.retrieval import MAX_SENT_TEXT_RATIO
from trimtab.errors import NotFoundError, TrimtabError
from trimtab.memory.records import DURABLE_KINDS
from trimtab.plugins.topics import TopicIndex
from trimtab.settings import Mode
from trimtab.store.calls import list_scopes, load_call
from trimtab.store.controls import set_mode
from trimtab.store.erasure import delete_conversation, delete_project, prune_conversations
from trimtab.store.maintenance import create_backup, find_integrity_problems
from trimtab.store.memory_operations import (
    accept_suggestion,
    add_memory,
    dismiss_suggestion,
    edit_memory,
    forget_memories,
)
from trimtab.store.text_erasure import erase_text
from trimtab.text.display import format_count

type Action = Callable[[DashboardContext, Parameters], str]

ACTIONS: dict[str, Action] = {"settings": save_settings}


def _register_action(name: str) -> Callable[[Action], Action]:
    return lambda action: ACTIONS.setdefault(name, action)


def _load_control(context: DashboardContext, form: Parameters) -> ConversationControl:
    """Return the control for the conversation of the call that `form` names."""
    call = context.database.query(partial(load_call, call_id=form.get_integer("call")))
    return ConversationControl(context.database, call)


def _load_topic_index(context: DashboardContext, form: Parameters) -> TopicIndex:
    return TopicIndex.load(context.database, _get_scope(context, form), should_update=False)


def _get_scope(context: DashboardContext, form: Parameters) -> str:
    if form["project"] not in context.database.query(list_scopes):
        raise NotFoundError("There is no such project.")
    return form["project"]


def _get_choice(form: Parameters, name: str, choices: tuple[str, ...]) -> Any:
    """Return the field `name`, which must be one of `choices`, or None if it is empty."""
    if form[name] not in ("", *choices):
        raise TrimtabError(f"`{name}` must be one of: {', '.join(choices)}.")
    return form[name] or None


@_register_action("compact")
def _queue_compaction(context: DashboardContext, form: Parameters) -> str:
    _load_control(context, form).queue_compaction(form["focus"])
    return "The conversation will be trimmed to about half at its next call."


@_register_action("restore")
def _restore_message(context: DashboardContext, form: Parameters) -> str:
    _load_control(context, form).restore_message(form.get_hash("message"))
    return f"The original is sent with the next call, and may use up to {MAX_SENT_TEXT_RATIO:.0%} of the token budget."


@_register_action("pin")
def _pin_message(context: DashboardContext, form: Parameters) -> str:
    _load_control(context, form).pin_message(form.get_hash("message"))
    return "Each later trim keeps the whole message."


@_register_action("rewind")
def _rewind_conversation(context: DashboardContext, form: Parameters) -> str:
    _load_control(context, form).create_branch_override("rewind")
    return "From the next call, the model does not receive the later turns."


@_register_action("fork")
def _fork_conversation(context: DashboardContext, form: Parameters) -> str:
    _load_control(context, form).create_branch_override("fork")
    return "The next call continues from this turn, on a new branch."


@_register_action("switch")
def _switch_branch(context: DashboardContext, form: Parameters) -> str:
    _load_control(context, form).switch_branch(form["id"])
    return "The next call is on the other branch."


@_register_action("undo")
def _undo_action(context: DashboardContext, form: Parameters) -> str:
    _load_control(context, form).undo_action(form["id"])
    return "Undone."


@_register_action("mode")
def _set_mode(context: DashboardContext, form: Parameters) -> str:
    call = _load_control(context, form).call
    mode = _get_choice(form, "mode", get_args(Mode))
    with context.database.write_and_notify() as connection:
        set_mode(connection, call.scope, call.conversation, mode)
    return f"From the next call, the mode is {mode or 'the one in the settings'}."


@_register_action("save_memory")
def _add_memory(context: DashboardContext, form: Parameters) -> str:
    scope = _get_scope(context, form)
    if scope.endswith("/"):
        raise TrimtabError("Calls with no project key have no memory.")
    with context.database.write_and_notify() as connection:
        return add_memory(connection, scope, form["text"], _get_choice(form, "kind", DURABLE_KINDS))


@_register_action("edit_memory")
def _edit_memory(context: DashboardContext, form: Parameters) -> str:
    with context.database.write_and_notify() as connection:
        return edit_memory(connection, context.database.access_scope, form["id"], form["text"])


@_register_action("accept_memory")
def _accept_suggestion(context: DashboardContext, form: Parameters) -> str:
    with context.database.write_and_notify() as connection:
        return accept_suggestion(connection, context.database.access_scope, form["id"])


@_register_action("dismiss_memory")
def _dismiss_suggestion(context: DashboardContext, form: Parameters) -> str:
    with context.database.write_and_notify() as connection:
        return dismiss_suggestion(connection, context.database.access_scope, form["id"])


@_register_action("forget_memory")
def _forget_memory(context: DashboardContext, form: Parameters) -> str:
    (memory,) = forget_memories(context.database, context.database.access_scope, [form["id"]])
    return f"Forgot m:{memory.id}."


@_register_action("rename_topic")
def _rename_topic(context: DashboardContext, form: Parameters) -> str:
    _load_topic_index(context, form).rename_topic(form["topic"], form["name"])
    return "Renamed."


@_register_action("merge_topics")
def _merge_topics(context: DashboardContext, form: Parameters) -> str:
    _load_topic_index(context, form).merge_topics(form["topic"], [form["other"]])
    return "Merged."


@_register_action("split_topic")
def _split_topic(context: DashboardContext, form: Parameters) -> str:
    new_topic = _load_topic_index(context, form).split_topic(form["topic"])
    return f"Split off t:{new_topic.id}."


@_register_action("check")
def _check_integrity(context: DashboardContext, _form: Parameters) -> str:
    if problems := find_integrity_problems(context.database):
        raise TrimtabError(
            f"The store is damaged: {'; '.join(problems)}. Stop Trimtab and use `trimtab store restore`."
        )
    return "The store is sound."


@_register_action("backup")
def _create_backup(context: DashboardContext, _form: Parameters) -> str:
    return f"Copied to {create_backup(context.database)}."


@_register_action("prune")
def _prune_conversations(context: DashboardContext, form: Parameters) -> str:
    days = form.get_integer("days")
    if days < 1:
        raise TrimtabError(f"`days` must be at least 1, got {days}.")
    deleted_count = prune_conversations(context.database, days)
    if deleted_count and not context.database.owner:
        context.database.purge_deleted_pages(shrink=True)
    return f"Deleted {format_count(deleted_count, 'conversation')}."


@_register_action("delete_conversation")
def _delete_conversation(context: DashboardContext, form: Parameters) -> str:
    delete_conversation(context.database, form["id"].strip().lower())
    return "Deleted."


@_register_action("delete_project")
def _delete_project(context: DashboardContext, form: Parameters) -> str:
    delete_project(context.database, _get_scope(context, form))
    return "Deleted."


@_register_action("erase_text")
def _erase_text(context: DashboardContext, form: Parameters) -> str:
    text = form["text"].replace("\r\n", "\n")  # browsers submit each line break as CRLF
    return describe_erasure(erase_text(context.database, text))
