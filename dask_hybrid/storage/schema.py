"""The tables of the index. A change to them needs a new `folder.FORMAT`."""

from __future__ import annotations

# States of an entry. WRITING has one writer and dies with it; PARTIAL has a map of its blocks,
# and anyone may add to it; DOOMED has lost its key and waits for its last reader to leave.
WRITING, PARTIAL, COMPLETE, DOOMED = range(4)

# Kinds of entry.
FILE, BLOB = range(2)

SCHEMA = f"""
CREATE TABLE totals (
    boot TEXT, seen REAL DEFAULT 0,     -- the boot and the time of its last use
    applied INTEGER DEFAULT 0,          -- bytes of the journal of reads that have been applied
    bytes INTEGER DEFAULT 0, entries INTEGER DEFAULT 0, evictions INTEGER DEFAULT 0,
    hits INTEGER DEFAULT 0, misses INTEGER DEFAULT 0, fetched INTEGER DEFAULT 0
);
CREATE TABLE entries (
    id INTEGER PRIMARY KEY AUTOINCREMENT,   -- in hexadecimal, the name of its file
    key BLOB UNIQUE, kind INTEGER, state INTEGER,
    size INTEGER, charged INTEGER,      -- of the object, and of the disk that is set aside for it
    tag TEXT, checked REAL,             -- its version, and when the source last confirmed that
    written REAL, used REAL,
    prior REAL, horizon REAL,           -- see eviction.py
    wanted INTEGER, held INTEGER DEFAULT 0
);
CREATE INDEX spare ON entries (used) WHERE wanted = 0 AND held = 0;
CREATE INDEX loose ON entries (state) WHERE state IN ({WRITING}, {DOOMED});
CREATE TABLE ghosts (id INTEGER PRIMARY KEY, key BLOB UNIQUE, used REAL, prior REAL);
CREATE TABLE owners (
    id INTEGER PRIMARY KEY, active REAL,
    overtaken INTEGER DEFAULT 0, reached INTEGER DEFAULT 0      -- see wants.py
);
CREATE TABLE wants (
    owner INTEGER, rank INTEGER, key BLOB, ready INTEGER DEFAULT 0, PRIMARY KEY (owner, rank)
) WITHOUT ROWID;
CREATE INDEX wants_by_key ON wants (key);
CREATE TABLE holds (owner INTEGER, entry INTEGER, PRIMARY KEY (owner, entry)) WITHOUT ROWID;

CREATE TRIGGER added AFTER INSERT ON entries BEGIN
    UPDATE totals SET bytes = bytes + new.charged, entries = entries + 1, seen = new.written;
END;
CREATE TRIGGER grown AFTER UPDATE OF charged ON entries BEGIN
    UPDATE totals SET bytes = bytes + new.charged - old.charged;
END;
CREATE TRIGGER removed AFTER DELETE ON entries BEGIN
    UPDATE totals SET bytes = bytes - old.charged, entries = entries - 1;
END;
CREATE TRIGGER want AFTER INSERT ON wants BEGIN
    UPDATE entries SET wanted = wanted + 1 WHERE key = new.key;
END;
CREATE TRIGGER unwant AFTER DELETE ON wants BEGIN
    UPDATE entries SET wanted = wanted - 1 WHERE key = old.key;
END;
CREATE TRIGGER hold AFTER INSERT ON holds BEGIN
    UPDATE entries SET held = held + 1 WHERE id = new.entry;
END;
CREATE TRIGGER unhold AFTER DELETE ON holds BEGIN
    UPDATE entries SET held = held - 1 WHERE id = old.entry;
END;
"""
