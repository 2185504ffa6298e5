"""The errors that Trimtab raises deliberately. Any other exception is a bug."""

import os


class TrimtabError(Exception):
    """An error that the user can correct. The message names the cause."""


class NotFoundError(TrimtabError):
    """The requested object is not in the store."""


class StoreError(TrimtabError):
    """The database is temporarily unavailable for reading or writing."""


class StoreLockedError(StoreError):
    """Another connection held the database's write lock for longer than the lock timeout."""


class CallError(TrimtabError):
    """Ends a call with an error response in the provider's format."""

    def __init__(self, status: int, code: str, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.headers = headers


class AuxiliaryModelError(TrimtabError):
    """An auxiliary model returned no usable response."""

    def __init__(self, message: str, status: int = 0, body: bytes = b"", is_permanent: bool = False) -> None:
        super().__init__(message)
        self.status = status
        self.body = body  # it may quote a conversation, so it is never logged
        self.is_permanent = is_permanent or status in (401, 403)


def describe_missing_extra(feature: str, extra: str) -> str:
    """Return a message that `feature` needs `extra`, with the command that adds it to this kind of installation."""
    if os.environ.get("TRIMTAB_CONTAINER"):  # set by the Dockerfile
        advice = f"Build the image with `--build-arg EXTRAS={extra}`, or add it to EXTRAS in config/.env for Compose."
    else:
        advice = f"In Trimtab's directory, run: uv tool install '.[{extra}]'"
    return f"{feature} needs the `{extra}` extra. {advice}"
