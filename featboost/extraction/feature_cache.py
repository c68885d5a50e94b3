"""A per-process cache of features, keyed by extractor and image content."""

import sqlite3
import threading
from collections.abc import Sequence

import numpy as np

from featboost.store import Features

_MAX_BYTES = 4_000_000_000


class FeatureCache:
    """A bounded first-in, first-out cache that the clones in a parameter search share.

    SQLite keeps it in memory while it is small, and then in an anonymous temporary file.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.execute("PRAGMA cache_size = -100000")
        self._database.execute("CREATE TABLE cache (key TEXT UNIQUE, features BLOB)")

    def get(self, key: str) -> Features | None:
        with self._lock:
            row = self._database.execute(
                "SELECT features FROM cache WHERE key = ?", [key]
            ).fetchone()
        return None if row is None else np.frombuffer(row[0], np.float32)

    def put(self, keys: Sequence[str], features: Features) -> None:
        rows = zip(keys, (row.tobytes() for row in features), strict=True)
        with self._lock, self._database:
            self._database.executemany("INSERT OR IGNORE INTO cache VALUES (?, ?)", rows)
            self._database.execute(
                "DELETE FROM cache WHERE rowid < (SELECT max(rowid) FROM cache) - ?",
                [_MAX_BYTES // (4 * features.shape[1])],
            )
