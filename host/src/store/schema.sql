CREATE TABLE runs (
    key INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    -- The agent's digest. A transcript has none.
    component TEXT,
    -- These six are for lists, and are masked. The run's first record has the originals.
    eval_case TEXT,
    agent TEXT NOT NULL,
    goal TEXT NOT NULL,
    tenant TEXT NOT NULL,
    task TEXT,
    user TEXT,
    started_us INTEGER NOT NULL,
    -- Null from the start of a stretch of work until its stop, and so also after a crash.
    stop_reason TEXT,
    -- The process that may write to this run.
    holder TEXT,
    records INTEGER NOT NULL DEFAULT 0,
    steps INTEGER NOT NULL DEFAULT 0,
    active_us INTEGER NOT NULL DEFAULT 0,
    cpu_us INTEGER NOT NULL DEFAULT 0
) STRICT;
CREATE INDEX held_runs ON runs (holder) WHERE holder IS NOT NULL;

-- The journal. The trace is a view of it, so that each payload is stored once.
CREATE TABLE records (
    run INTEGER NOT NULL REFERENCES runs ON DELETE CASCADE,
    seq INTEGER NOT NULL,
    step INTEGER NOT NULL,
    call INTEGER NOT NULL,
    type TEXT NOT NULL,
    at_us INTEGER NOT NULL,
    duration_us INTEGER,
    data TEXT NOT NULL,
    sealed BLOB,
    PRIMARY KEY (run, seq)
) STRICT;

CREATE TABLE components (digest TEXT PRIMARY KEY, wasm BLOB NOT NULL) STRICT;

CREATE TABLE entries (
    key INTEGER PRIMARY KEY AUTOINCREMENT,
    tenant TEXT NOT NULL,
    id TEXT NOT NULL,
    scope TEXT NOT NULL,
    tier TEXT NOT NULL,
    owner TEXT,
    thread TEXT,
    text TEXT NOT NULL,
    created_us INTEGER NOT NULL,
    expires_us INTEGER,
    origin TEXT NOT NULL,
    UNIQUE (tenant, id)
) STRICT;
CREATE INDEX entries_by_age ON entries (tenant, created_us);
CREATE INDEX working_entries ON entries (tenant, owner) WHERE tier = 'working';

CREATE VIRTUAL TABLE entry_words USING fts5 (
    text, content = entries, content_rowid = key, tokenize = 'porter unicode61 remove_diacritics 2'
);
CREATE TRIGGER entry_added AFTER INSERT ON entries BEGIN
    INSERT INTO entry_words (rowid, text) VALUES (new.key, new.text);
END;
CREATE TRIGGER entry_changed AFTER UPDATE OF text ON entries BEGIN
    INSERT INTO entry_words (entry_words, rowid, text) VALUES ('delete', old.key, old.text);
    INSERT INTO entry_words (rowid, text) VALUES (new.key, new.text);
END;
CREATE TRIGGER entry_removed AFTER DELETE ON entries BEGIN
    INSERT INTO entry_words (entry_words, rowid, text) VALUES ('delete', old.key, old.text);
END;

CREATE TABLE entry_reads (
    entry INTEGER NOT NULL REFERENCES entries ON DELETE CASCADE,
    run INTEGER NOT NULL REFERENCES runs ON DELETE CASCADE,
    PRIMARY KEY (entry, run)
) STRICT, WITHOUT ROWID;

-- The seed file that each tenant last loaded, so that an unchanged one is not parsed again.
CREATE TABLE seeds (tenant TEXT PRIMARY KEY, digest TEXT NOT NULL) STRICT;
