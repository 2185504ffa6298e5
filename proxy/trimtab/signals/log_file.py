"""The log file of `trimtab run`, which concurrent runs share."""

import contextlib
import logging
import os
from functools import partial
from pathlib import Path
from typing import override

MAX_LOG_BYTES = 10 << 20


class SharedLogHandler(logging.Handler):
    """Appends to a private file, and renames it to `.log.1` when it exceeds `MAX_LOG_BYTES`.

    It opens the file for each record. With `RotatingFileHandler`, the other processes would keep writing to the renamed
    file, and on Windows they would prevent the renaming.
    """

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._path = path

    @override
    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):
            if self._path.stat().st_size > MAX_LOG_BYTES:
                self._path.replace(self._path.with_suffix(".log.1"))
        try:
            with open(self._path, "ab", opener=partial(os.open, mode=0o600)) as file:
                file.write(f"{self.format(record)}\n".encode(errors="replace"))
        except Exception:  # noqa: BLE001
            self.handleError(record)
