"""Embedders: character trigrams, an ONNX model in this process, or the user's embedding server."""

import contextlib
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from trimtab.errors import AuxiliaryModelError, TrimtabError, describe_missing_extra
from trimtab.formats.jsonbytes import as_count, as_list, get_path
from trimtab.plugins.auxiliary_models import InvalidOutputError, ModelServer, parse_model_server
from trimtab.settings import Settings
from trimtab.text.similarity import Vectors, compute_trigram_vector, normalize_vectors
from trimtab.tls import get_tls_context

DEFAULT_ONNX_MODEL = "Xenova/all-MiniLM-L6-v2"
WEIGHT_FILENAMES = ("onnx/model_quantized.onnx", "onnx/model.onnx", "model_quantized.onnx", "model.onnx")
MAX_INPUT_TOKENS = 256
REQUEST_TIMEOUT_SECONDS = 60
MAX_ERROR_LENGTH = 200


class Embedder(Protocol):
    name: str  # stored vectors are recomputed when this changes

    def embed_texts(self, texts: list[str]) -> Vectors:
        """Return one unit vector for each of `texts`, or raise AuxiliaryModelError."""


def create_embedder(settings: Settings) -> Embedder | None:
    """Return the embedder that `settings.embedder` specifies, if any."""
    if not settings.embedder:
        return None
    kind, _, model = settings.embedder.partition("#")
    match kind.strip().lower():
        case "trigrams":
            return TrigramEmbedder()
        case "local":
            return OnnxEmbedder(model.strip() or DEFAULT_ONNX_MODEL)
        case _:
            return ServerEmbedder(parse_model_server(settings, "embedder", settings.embedder))


class TrigramEmbedder:
    name = "trigrams"

    def embed_texts(self, texts: list[str]) -> Vectors:
        return np.array([compute_trigram_vector(text) for text in texts])


class ServerEmbedder:
    """Uses OpenAI's format, which Ollama, llama.cpp and TEI also support, unless the URL names a native endpoint."""

    def __init__(self, server: ModelServer) -> None:
        self.name = server.name
        self._server = server

    def embed_texts(self, texts: list[str]) -> Vectors:
        rows = self._request_embeddings(texts)
        try:
            vectors = np.array(rows, np.float32)
        except ValueError, TypeError:
            vectors = np.zeros(0, np.float32)
        if vectors.ndim != 2 or len(vectors) != len(texts) or not vectors.size or not np.isfinite(vectors).all():
            raise InvalidOutputError("the response does not contain one vector for each text")
        return normalize_vectors(vectors)

    def _request_embeddings(self, texts: list[str]) -> Any:
        url = self._server.build_url("/embeddings", "/embed")
        model_field = self._server.model_field
        post_json = partial(self._server.request_json, url, timeout_seconds=REQUEST_TIMEOUT_SECONDS)
        if url.endswith("/api/embeddings"):  # Ollama's older endpoint
            return [get_path(post_json({"prompt": text, **model_field}), "embedding") for text in texts]
        if url.endswith("/api/embed"):  # Ollama
            return get_path(post_json({"input": texts, **model_field}), "embeddings")
        if url.endswith("/embed"):  # TEI
            return post_json({"inputs": texts, "truncate": True})
        entries = as_list(get_path(post_json({"input": texts, **model_field}), "data"))
        entries = sorted(entries, key=lambda entry: as_count(get_path(entry, "index")) or 0)
        return [get_path(entry, "embedding") for entry in entries]


class _OnnxModel(NamedTuple):
    tokenizer: Any
    session: Any

    def embed_text(self, text: str) -> Any:
        token_ids = np.array([self.tokenizer.encode(text).ids], np.int64)
        tensors = {
            "input_ids": token_ids,
            "attention_mask": np.ones_like(token_ids),
            "token_type_ids": np.zeros_like(token_ids),
        }
        inputs = {node.name: tensors[node.name] for node in self.session.get_inputs()}
        hidden_states = self.session.run(None, inputs)[0]
        return hidden_states[0].mean(axis=0)


class OnnxEmbedder:
    """A sentence-transformers model in ONNX format, with mean pooling. It is loaded on first use.

    `model` is a Hugging Face repository or a directory.
    """

    def __init__(self, model: str) -> None:
        if not all(map(find_spec, ("onnxruntime", "tokenizers", "huggingface_hub"))):
            raise TrimtabError(describe_missing_extra("The local embedder", "embed"))
        self.name = f"local#{model}"
        self._model_name = model
        self._model: _OnnxModel | None = None
        self._lock = threading.Lock()

    def embed_texts(self, texts: list[str]) -> Vectors:
        try:
            with self._lock:
                if self._model is None:
                    self._model = _load_onnx_model(self._model_name)
            # No batching: padding would waste work, and a quantized model's output depends on its batch.
            return normalize_vectors(np.array([self._model.embed_text(text) for text in texts]))
        except Exception as error:  # these libraries raise `Exception` itself
            raise AuxiliaryModelError(f"cannot run {self._model_name} ({_summarize_error(error)})") from error


def _load_onnx_model(model: str) -> _OnnxModel:
    from tokenizers import Tokenizer, Truncation

    tokenizer = Tokenizer.from_file(_resolve_model_file(model, "tokenizer.json"))
    tokenizer.truncation = Truncation(MAX_INPUT_TOKENS)
    tokenizer.padding = None
    weights_path = _resolve_model_file(model, *WEIGHT_FILENAMES)
    with _disable_onnx_telemetry():
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(weights_path, options, ["CPUExecutionProvider"])
    return _OnnxModel(tokenizer.compile(), session)


@contextlib.contextmanager
def _disable_onnx_telemetry() -> Iterator[None]:
    """Set ORT_DISABLE_TELEMETRY while ONNX Runtime initializes, unless the user has set it.

    The library has no other way to suppress its initialization event. The variable is removed afterwards, because the
    environment may belong to a host program.
    """
    if "ORT_DISABLE_TELEMETRY" in os.environ:
        yield
        return
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    try:
        yield
    finally:
        os.environ.pop("ORT_DISABLE_TELEMETRY", None)


def _resolve_model_file(model: str, *filenames: str) -> str:
    """Return the path of the first of `filenames` that `model` has. Download it only if none is cached."""
    from huggingface_hub import try_to_load_from_cache

    directory = Path(model).expanduser()
    if directory.is_dir():
        for filename in filenames:
            if (directory / filename).exists():
                return str(directory / filename)
        raise FileNotFoundError(f"the directory has no {filenames[0]}")
    for filename in filenames:
        cached_path = try_to_load_from_cache(model, filename)
        if isinstance(cached_path, str):
            return cached_path
    return _download_in_subprocess(model, filenames)


def _download_in_subprocess(model: str, filenames: tuple[str, ...]) -> str:
    """Run `_download_model_file` in a child process, since the hub's telemetry and TLS settings are global."""
    process = subprocess.run(
        [sys.executable, "-P", "-m", __name__, model, *filenames],
        env=os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )
    if process.returncode:
        raise OSError(process.stderr.strip().rpartition("\n")[2])
    return process.stdout.strip().rpartition("\n")[2]


def _download_model_file(model: str, *filenames: str) -> str:
    import httpx2
    from huggingface_hub import errors, get_session, hf_hub_download, set_client_factory

    if "SSL_CERT_FILE" in os.environ or "SSL_CERT_DIR" in os.environ:  # verify these CAs as other connections do
        hooks = get_session().event_hooks  # these implement HF_HUB_OFFLINE
        set_client_factory(
            lambda: httpx2.Client(verify=get_tls_context(), event_hooks=hooks, follow_redirects=True, timeout=None)
        )
    for filename in filenames:
        with contextlib.suppress(errors.RemoteEntryNotFoundError):
            return str(hf_hub_download(model, filename))
    raise FileNotFoundError(f"the repository has no {filenames[0]}")


def _summarize_error(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:MAX_ERROR_LENGTH] or type(error).__name__


if __name__ == "__main__":
    try:
        print(_download_model_file(*sys.argv[1:]))
    except Exception as download_error:  # noqa: BLE001  the parent process reports it
        sys.exit(_summarize_error(download_error))
