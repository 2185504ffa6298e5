"""AWS Signature Version 4, through botocore. A signature covers the host and the body, so Trimtab must replace it.

This module signs and verifies. `server/signing_policy.py` and `client/signing.py` decide for whom.
"""

import asyncio
import hashlib
import hmac
import math
import re
import threading
import time
from collections.abc import Mapping
from datetime import datetime
from importlib.util import find_spec
from typing import Any, NamedTuple

from multidict import CIMultiDict

from trimtab.errors import CallError, describe_missing_extra

ALGORITHM = "AWS4-HMAC-SHA256"
MISSING_EXTRA_MESSAGE = describe_missing_extra("Signing requests with AWS credentials", "bedrock")
MAX_SIGNATURE_AGE_SECONDS = 300  # as at AWS
RELOAD_SECONDS = 5  # for static credentials, which a login tool may replace in their file

_AUTHORIZATION = re.compile(
    rf"{ALGORITHM} Credential=(?P<access_key_id>[^/\s]+)/\d{{8}}/(?P<region>[a-z0-9-]+)/"
    r"(?P<service>bedrock|bedrock-mantle)/aws4_request, ?"
    r"SignedHeaders=(?P<header_names>[^,\s]+), ?Signature=(?P<digest>[0-9a-f]{64})",
    re.ASCII,
)
_SIGNATURE_HEADERS = ("authorization", "date", "x-amz-date", "x-amz-security-token", "x-amz-content-sha256")
_SESSION_SETTINGS = {  # botocore's names, by environment variable
    "AWS_PROFILE": "profile",
    "AWS_CONFIG_FILE": "config_file",
    "AWS_SHARED_CREDENTIALS_FILE": "credentials_file",
}


class Signature(NamedTuple):
    """The fields of a caller's Authorization header."""

    access_key_id: str
    region: str
    service: str
    header_names: str  # separated by semicolons
    digest: str


class SignedRequest(NamedTuple):
    """A request as its caller sent it."""

    method: str
    target: str  # the undecoded path and query
    headers: Mapping[str, str]  # case-insensitive, and including Host
    body: bytes
    signature: Signature


def parse_signature(headers: Mapping[str, str]) -> Signature | None:
    """Return the signature in the case-insensitive `headers`, or None if they have none for Bedrock."""
    match = _AUTHORIZATION.fullmatch(headers.get("Authorization", ""))
    return Signature(**match.groupdict()) if match else None


def is_botocore_installed() -> bool:
    return find_spec("botocore") is not None


class AwsCredentials:
    """The credentials that botocore finds. It looks for them at the first use, and renews temporary ones."""

    def __init__(self, env: Mapping[str, str] | None = None) -> None:
        """The profile, the files and the keys that `env` names override those of this process's environment."""
        self._env = env or {}
        self._lock = threading.Lock()
        self._credentials: Any = None
        self._reload_time = -math.inf

    def verify_request(self, request: SignedRequest) -> bool:
        """Return whether `request` was recently signed with these credentials. It may block, as `load_keys` does."""
        try:
            return _is_signed_with(self.load_keys(), request)
        except CallError:
            return False

    def load_keys(self) -> Any:
        """Return botocore's `ReadOnlyCredentials`, or raise `CallError`. This may block on a file or the network."""
        if not is_botocore_installed():
            raise CallError(403, "trimtab_aws_credentials", MISSING_EXTRA_MESSAGE)
        from botocore.credentials import RefreshableCredentials
        from botocore.exceptions import BotoCoreError, ClientError

        try:
            with self._lock:
                if time.monotonic() >= self._reload_time:
                    self._credentials = self._find_credentials()
                    is_refreshable = isinstance(self._credentials, RefreshableCredentials)
                    self._reload_time = math.inf if is_refreshable else time.monotonic() + RELOAD_SECONDS
                if self._credentials:
                    return self._credentials.get_frozen_credentials()
            cause = "botocore found none"
        except (BotoCoreError, ClientError, OSError, RuntimeError, ValueError) as error:
            cause = type(error).__name__  # its message may quote the output of a credential process
        raise CallError(403, "trimtab_aws_credentials", f"Trimtab cannot load its AWS credentials: {cause}.")

    def _find_credentials(self) -> Any:
        from botocore.session import Session

        session = Session()
        for variable, name in _SESSION_SETTINGS.items():
            if value := self._env.get(variable):
                session.set_config_variable(name, value)
        keys = [self._env.get(f"AWS_{name}") for name in ("ACCESS_KEY_ID", "SECRET_ACCESS_KEY", "SESSION_TOKEN")]
        if all(keys[:2]) and not self._env.get("AWS_PROFILE"):  # as in Claude Code, a profile takes precedence
            session.set_credentials(*keys)
        return session.get_credentials()


class AwsSigner(NamedTuple):
    """The `RequestSigner` for one region and service."""

    credentials: AwsCredentials
    region: str
    service: str = "bedrock"

    async def sign_request(self, method: str, url: str, headers: CIMultiDict[str], body: bytes) -> CIMultiDict[str]:
        return await asyncio.to_thread(self._replace_signature, method, url, headers, body)

    def _replace_signature(self, method: str, url: str, headers: CIMultiDict[str], body: bytes) -> CIMultiDict[str]:
        keys = self.credentials.load_keys()
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest

        new_headers = CIMultiDict(item for item in headers.items() if item[0].lower() not in _SIGNATURE_HEADERS)
        # AWS requires its own headers to be signed. An HTTP client or proxy may rewrite the others.
        aws_headers = {name: value for name, value in new_headers.items() if name.lower().startswith("x-amz")}
        request = AWSRequest(method, url, aws_headers, body)
        SigV4Auth(keys, self.service, self.region).add_auth(request)
        new_headers.update(dict(request.headers.items()))
        return new_headers


def _is_signed_with(keys: Any, request: SignedRequest) -> bool:
    from botocore.auth import SigV4Auth
    from botocore.awsrequest import AWSRequest

    signature = request.signature
    headers = {name: request.headers.get(name, "") for name in signature.header_names.split(";")}
    timestamp = headers.get("x-amz-date", "")
    if signature.access_key_id != keys.access_key or "host" not in headers or not _is_recent(timestamp):
        return False
    # botocore trusts this header instead of hashing the body.
    body_hash = headers.get("x-amz-content-sha256")
    if body_hash is not None and body_hash != hashlib.sha256(request.body).hexdigest():
        return False
    aws_request = AWSRequest(request.method, f"http://host{request.target}", headers, request.body)
    aws_request.context["timestamp"] = timestamp
    auth = SigV4Auth(keys, signature.service, signature.region)
    try:
        string_to_sign = auth.string_to_sign(aws_request, auth.canonical_request(aws_request))
    except UnicodeError:
        return False
    return hmac.compare_digest(auth.signature(string_to_sign, aws_request), signature.digest)


def _is_recent(timestamp: str) -> bool:
    try:
        return abs(datetime.fromisoformat(timestamp).timestamp() - time.time()) <= MAX_SIGNATURE_AGE_SECONDS
    except ValueError:
        return False
