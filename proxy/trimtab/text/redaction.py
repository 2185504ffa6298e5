"""Redacts keys, passwords and URL credentials from text that is logged, stored as a memory or sent to another model."""

import re
from collections.abc import Callable

SECRET_PLACEHOLDER = "[secret]"
REDACTED = "[redacted]"  # replaces a component of a URL
MIN_TOKEN_LENGTH = 6  # characters of a value after one of `_AMBIGUOUS_LABELS`

_KEY_PREFIXES = "sk|pk|rk|ttk|gh[pousr]|github_pat|glpat|hf|npm|pypi|gsk|xai|xox[a-z]"
_HYPHENATED_WORDS = r"(?:[a-z]{1,12}\d?[-_]){2,12}[a-z]{1,12}\d?(?![\w-])"  # as in the name of a package
# PEM keys, prefixed API keys, AWS, Google and JWT tokens, credentials in URLs, headers and command options, and long
# random strings.
_SECRET_FORMAT = re.compile(
    r"-----BEGIN [A-Z ]{0,30}PRIVATE KEY-----.*?(?:-----END [A-Z ]{0,30}-----|\Z)"
    rf"|(?<![\w-])(?:{_KEY_PREFIXES})[-_](?!{_HYPHENATED_WORDS})(?=[\w-]{{0,80}}\d|[A-Za-z]{{24}})[\w-]{{16,}}"
    r"|\b(?:AKIA|ASIA)[0-9A-Z]{16}\b|(?<![\w-])(?:AIza[\w-]{30,}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]*)"
    r"|(?<=://)[^\s/:@]{0,100}:[^\s/]{1,200}(?=@)|(?<= -u )(?!\d+:\d+\b|origin:)[\w.@-]{1,100}:\S+|(?<=: Basic )\S+"
    r"|(?<= -p)(?!\d+:\d|ython)(?=\S{0,40}\d)(?=\S{0,40}[A-Za-z])\S{6,}"
    r"|(?<![\w/+-])(?=(?:[A-Za-z+]{0,30}\d){4})(?=\w{0,60}[a-z])(?=\w{0,60}[A-Z])[A-Za-z0-9+]{28,}={0,2}",
    re.DOTALL,
)
# A value after a word such as "password" or "token", in code or in prose.
_LABELED_VALUE = re.compile(
    r"(?P<label>pass(?:word|wd|phrase|code)|(?<![a-z])(?:pass|pwd|pin|key|bearer)\b|secret|token|apikey"
    r"|passwort|contraseña|mot de passe|пароль|密码|パスワード)"
    r"(?P<separator>[\"']?\s{0,3}[:=：是は]\s{0,3}|'s |(?: (?:for|of|to|on)(?: [\w.-]{1,40}){1,4}?)?"
    r" (?:is|was|will be|ist|es|est):?(?: (?:now|set to|always|still|just))? | )"
    r"(?P<value>\"[^\"\n]{1,200}\"|'[^'\n]{1,200}'|`[^`\n]{1,200}`|\S{1,200}?(?=[.,;!)]?(?:\s|\Z)))"
    r"(?P<following_words>(?: [^\s.,;]{1,40}){0,8})",
    re.IGNORECASE,
)
_NON_SECRET_VALUE = re.compile(
    r"in|on|at|an?|the|not|never|kept|set|true|false|none|null|empty|optional|mandatory|missing|wrong|invalid|too"
    r"|(?:file|field|column|hash|manager|policy|prompt|form|page|reset|store)s?"
    r"|\w{3,}ed|(?-i:\$\{?[A-Z_]+\}?)|\$\(.*|<[a-z_-]+>|\[secret\]|--[a-z][a-z-]*",
    re.IGNORECASE,
)
_AMBIGUOUS_LABELS = ("key", "token", "pass", "bearer")  # these also have meanings that are not secret
_ORDINARY_VALUE = re.compile(r"[A-Za-z][a-z]{0,14}|\d{1,5}|[A-Za-z_.]*[_./][\w./]*|\W+")
# A word, a short number or a technical term. Options, paths, versions and expressions consist of these.
_ORDINARY_SEGMENT = re.compile(
    r"[A-Z]?[a-z]{1,15}(?:[A-Z][a-z]{2,14})*(?:Id|At)?|[A-Z]{1,15}|[A-Za-z]{0,2}\d{1,5}[a-z]{0,2}"
    r"|(?i:sha|utf|base|oauth|ipv|u?int|float|python|node|rsa|aes|http|arm|amd)\d{1,4}"
)
_SEGMENT = re.compile(r"[^\W_]+")
_OBJECT_PREPOSITION = re.compile(r" (?:to|as|into|through)\b")
_LABEL_QUALIFIER = re.compile(r"(?:api|access|secret|private|license)[ _-]?$", re.IGNORECASE)
_MAX_QUALIFIER_LENGTH = 9

_URL_END = r"[.,:;)`'\"]*(?:\s|\Z)"  # trailing punctuation belongs to the sentence
_URL = re.compile(rf"(?<![\w+])(?P<scheme>[\w+]+://)(?!{_URL_END})(?P<address>\S+?)(?={_URL_END})")
_URL_COMPONENTS = re.compile(
    r"(?:(?P<userinfo>[^/?#]*)@)?(?P<host>\[[0-9A-Fa-f:.]+\](?::\d+)?|[\w.*-]*(?::\d+)?)"
    r"(?P<path>/[^?#@]*)?(?:\?(?P<query>[^#@]*))?(?:#(?P<fragment>[^@]*))?"
)
_PUBLIC_SEGMENT = re.compile(
    r"|v\d{1,2}(?:alpha|beta)?\d?|api|openai|anthropic|backend-api|codex|deployments"
    r"|models|chat|completions|messages|responses|embed|embeddings|rerank"
)
_MODEL_NAME = re.compile(r"[\w.:/-]*")


def redact_secrets(text: str) -> str:
    """Replace each string in `text` that has the format of a secret, or is labeled as one, with a placeholder."""
    text = _SECRET_FORMAT.sub(SECRET_PLACEHOLDER, text)
    pieces = []
    copied_end = search_start = 0
    while match := _LABELED_VALUE.search(text, search_start):
        search_start = match.start("value")
        if _is_secret(match):
            pieces += [text[copied_end:search_start], SECRET_PLACEHOLDER]
            is_passphrase = match["label"].lower() == "passphrase"
            copied_end = search_start = match.end("following_words" if is_passphrase else "value")
    return "".join([*pieces, text[copied_end:]])


def _is_secret(match: re.Match[str]) -> bool:
    """Return whether a match of `_LABELED_VALUE` holds a secret.

    After "password is", any word may be one. After "key" or "token", only a value that is not an ordinary word is.
    """
    label = match["label"].lower()
    separator, value = match.group("separator", "value")
    if _NON_SECRET_VALUE.fullmatch(value):
        return False
    preceding_text = match.string[max(match.start() - _MAX_QUALIFIER_LENGTH, 0) : match.start()]
    if _is_ordinary_use(match, preceding_text):
        return False
    if label not in _AMBIGUOUS_LABELS and separator != " ":
        return True
    if label == "password" and preceding_text.endswith("the ") and not match["following_words"]:
        return True
    if len(value) >= MIN_TOKEN_LENGTH and not _ORDINARY_VALUE.fullmatch(value.strip("\"'`")):
        return True
    is_assignment = ":" in separator or "=" in separator
    return is_assignment and bool(_LABEL_QUALIFIER.search(preceding_text))


def _is_ordinary_use(match: re.Match[str], preceding_text: str) -> bool:
    """Return whether the label is a verb or a common noun, and the value is code: "pass --frozen-lockfile"."""
    label = match["label"].lower()
    separator, value = match.group("separator", "value")
    if preceding_text[-1:] in ("-", "_") or _LABEL_QUALIFIER.search(preceding_text):  # an option or a variable
        return False
    if separator == " " and label == "pin":
        return not value.isdigit()
    if separator == " " and label == "pass" and _OBJECT_PREPOSITION.match(match["following_words"]):
        return True
    is_prose = separator == " " or (label in ("key", "pass") and "=" not in separator and preceding_text[-1:] == " ")
    return (
        is_prose
        and label in (*_AMBIGUOUS_LABELS, "secret")
        and all(map(_ORDINARY_SEGMENT.fullmatch, _SEGMENT.findall(value)))
    )


def redact_urls(text: str, mask: Callable[[str], str] = lambda _secret: REDACTED) -> str:
    """Replace each URL's userinfo, query and non-standard path segments with `mask(component)`.

    A token in a URL has no recognizable format, so only components that are known to be safe are kept.
    """
    return _URL.sub(lambda match: match["scheme"] + redact_address(match["scheme"], match["address"], mask), text)


def redact_address(scheme: str, address: str, mask: Callable[[str], str] = lambda _secret: REDACTED) -> str:
    """Redact what follows `scheme`. An ambiguous `address`, such as one with `/` in its password, is masked whole."""
    if not (parts := _URL_COMPONENTS.fullmatch(address)):
        return mask(address)
    redacted = "" if parts["userinfo"] is None else f"{mask(parts['userinfo'])}@"
    path = parts["path"] or ""
    if not scheme.startswith(("sqlite", "postgres")):  # their path is a file or a database name
        segments = path.split("/")
        path = "/".join(segment if _PUBLIC_SEGMENT.fullmatch(segment) else mask(segment) for segment in segments)
    redacted += parts["host"] + path
    if parts["query"] is not None:
        redacted += f"?{mask(parts['query'])}"
    if (fragment := parts["fragment"]) is not None:  # SERVER#MODEL
        redacted += f"#{fragment if _MODEL_NAME.fullmatch(fragment) else mask(fragment)}"
    return redacted
