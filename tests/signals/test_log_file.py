"""Rotation of the log that several runs share."""

import logging

from trimtab.signals.log_file import SharedLogHandler


def test_two_writers_rotate_one_private_file_and_lose_no_recent_line(tmp_path, monkeypatch):
    monkeypatch.setattr("trimtab.signals.log_file.MAX_LOG_BYTES", 100)
    path, previous_path = tmp_path / "trimtab.log", tmp_path / "trimtab.log.1"
    handlers = [SharedLogHandler(path), SharedLogHandler(path)]
    lines = [f"line {index:04}" for index in range(50)]
    for index, line in enumerate(lines):
        handlers[index % 2].handle(logging.makeLogRecord({"msg": line}))
    assert (previous_path.read_text() + path.read_text()).splitlines() == lines[33:]
    assert {file.stat().st_mode & 0o777 for file in tmp_path.iterdir()} == {0o600}
