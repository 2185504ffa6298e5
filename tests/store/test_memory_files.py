import time

from trimtab.store.memory_files import import_memories


def test_import_accepts_the_maximum_date_in_a_time_zone_east_of_utc(database, monkeypatch):
    document = '{"memories": [{"text": "Use tabs.", "time": "9999-12-31T23:59:59"}]}'
    try:
        with monkeypatch.context() as patch, database.write() as connection:
            patch.setenv("TZ", "JST-9")
            time.tzset()
            assert import_memories(connection, "scope", document) == (1, 0, 0)
    finally:
        time.tzset()
