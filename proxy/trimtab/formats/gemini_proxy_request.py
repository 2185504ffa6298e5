"""The request for a summary in Gemini's API format."""

from trimtab.formats import jsonbytes
from trimtab.formats.content import SEPARATOR_TEXT
from trimtab.formats.gemini_parts import (
    CALLING_MODES,
    MODALITIES,
    create_message,
    create_text_part,
    find_key,
    get_enum_name,
    get_field,
    set_parts,
    split_parts,
    split_repeated,
)
from trimtab.formats.jsonbytes import as_count, as_dict, as_list
from trimtab.formats.proxy_request import ProxyRequest

SCHEMA_FIELDS = ("responseSchema", "responseJsonSchema")  # of `generationConfig`

_CONSTRAINING_FIELDS = (*SCHEMA_FIELDS, "responseMimeType", "stopSequences", "candidateCount")
_CLIENT_TOOL_FIELDS = ("functionDeclarations", "computerUse")  # the server runs any other kind of tool


def edit_gemini_request(request: ProxyRequest, instruction: str) -> bool:
    """Implement `ApiFormat.edit_summary_request`."""
    config_field = find_key(request.fields, "generationConfig")
    config = as_dict(request.get_value(config_field))
    modalities = as_list(get_field(config, "responseModalities"))
    if request.items[-1].calls or any(get_enum_name(each, MODALITIES) != "TEXT" for each in modalities):
        return False
    for name in _CONSTRAINING_FIELDS:
        request.remove_member(config_field, find_key(config, name))
    request.remove_fields(find_key(request.fields, "continuationToken"))
    _disable_tools(request)
    _append_instruction(request, instruction)
    return True


def set_gemini_output_limit(request: ProxyRequest, output_limit: int) -> None:
    """Implement `ApiFormat.limit_summary_output`, as `ProxyRequest.set_output_limit` does for a top-level field."""
    config_field = find_key(request.fields, "generationConfig")
    config = request.get_value(config_field)
    if client_limit := as_count(get_field(config, "maxOutputTokens")):
        budget = as_count(get_field(config, "thinkingConfig", "thinkingBudget")) or 0
        limit = {find_key(config, "maxOutputTokens"): max(output_limit, min(budget + output_limit, client_limit))}
        request.fields[config_field] = jsonbytes.update_members(request.fields[config_field], (), limit)


def _disable_tools(request: ProxyRequest) -> None:
    """Remove the built-in tools, which no mode disables, and any mode that forces a function call."""
    tools = split_repeated(request.fields.get("tools", b""))
    client_tools = list(filter(None, map(_remove_built_in_tools, tools)))
    config_field = find_key(request.fields, "toolConfig")
    if not client_tools:
        request.remove_fields("tools", config_field)
        return
    if client_tools != tools:
        request.fields["tools"] = jsonbytes.join_array(client_tools)
    mode = get_field(request.get_value(config_field), "functionCallingConfig", "mode")
    if get_enum_name(mode, CALLING_MODES) == "ANY":
        request.set_value(config_field, {"functionCallingConfig": {"mode": "NONE"}})


def _remove_built_in_tools(tool: bytes) -> bytes:
    """Return an element of `tools` with only what the client runs, or no bytes if that leaves nothing."""
    members = jsonbytes.split_object(tool)
    client_keys = [find_key(members, name) for name in _CLIENT_TOOL_FIELDS]
    client_members = {key: value for key, value in members.items() if key in client_keys}
    if not client_members:
        return b""
    return tool if client_members == members else jsonbytes.join_object(client_members)


def _append_instruction(request: ProxyRequest, instruction: str) -> None:
    part = create_text_part(instruction)
    last_role = request.items[-1].role
    if last_role == "user":
        request.elements[-1] = set_parts(request.elements[-1], [*split_parts(request.elements[-1]), part])
        return
    if last_role == "tool":
        request.elements.append(create_message("model", [create_text_part(SEPARATOR_TEXT)]))
    request.elements.append(create_message("user", [part]))
