-- Takes a store from format 1 to format 2. `migrate.rs` does what SQL alone can't.

-- `secret` keys the digests of names, `sealing` is a value that only the sealing key opens, `health` is what a health
-- check writes, `was_format_1` marks a store that may have threads of that format, and `needs_vacuum` one
-- whose free space is not yet wiped.
CREATE TABLE settings (name TEXT PRIMARY KEY, value ANY) STRICT, WITHOUT ROWID;
INSERT INTO settings VALUES ('health', NULL);
INSERT INTO settings SELECT 'was_format_1', x'01' WHERE EXISTS (SELECT 1 FROM runs) OR EXISTS (SELECT 1 FROM entries);
INSERT INTO settings SELECT 'needs_vacuum', 1 FROM settings WHERE name = 'was_format_1';

-- When it first stopped because its model was down, if it has come to no other stop since.
ALTER TABLE runs ADD COLUMN outage_us INTEGER;
-- How often in a row it was resumed with no person asking, and came to no stop of its own.
ALTER TABLE runs ADD COLUMN tries INTEGER NOT NULL DEFAULT 0;
-- Whether it went on after a later turn of its thread had begun.
ALTER TABLE runs ADD COLUMN overtaken INTEGER NOT NULL DEFAULT 0;

CREATE INDEX unfinished_runs ON runs (key) WHERE served AND coalesce(stop_reason, 'interrupted') = 'interrupted';
CREATE INDEX runs_in_an_outage ON runs (outage_us) WHERE outage_us IS NOT NULL;

-- These let an erasure find what it erases without reading the rest.
CREATE INDEX eval_runs ON runs (key) WHERE eval_case IS NOT NULL;
CREATE INDEX entries_by_author ON entries (author) WHERE author IS NOT NULL;
CREATE INDEX entries_by_writer ON entries (origin ->> 'runId') WHERE origin ->> 'runId' IS NOT NULL;
CREATE INDEX departed_by_name ON departed (name);
CREATE INDEX results_by_run ON eval_results (run_id);

-- These are null in a result of format 1.
ALTER TABLE eval_results ADD COLUMN blocking INTEGER;
ALTER TABLE eval_results ADD COLUMN passes INTEGER;
ALTER TABLE eval_results ADD COLUMN tries INTEGER;
ALTER TABLE eval_results ADD COLUMN severity TEXT;
ALTER TABLE eval_results ADD COLUMN owner TEXT;

CREATE TRIGGER quotes_go_with_their_run AFTER DELETE ON runs WHEN old.eval_case IS NOT NULL BEGIN
    UPDATE eval_results SET reasons = NULL WHERE run_id = old.id AND reasons IS NOT NULL;
END;

-- The entries that are seen or unseen together.
ALTER TABLE shelves RENAME TO partitions;
ALTER TABLE entries RENAME COLUMN shelf TO partition;
DROP INDEX shelves_by_owner;
CREATE INDEX partitions_by_owner ON partitions (tenant, owner);

-- An import that is too large for one transaction. Its new entries go in partitions of its own, which
-- nobody sees until it is committed.
CREATE TABLE imports (
    key INTEGER PRIMARY KEY AUTOINCREMENT,
    tenant TEXT NOT NULL UNIQUE,
    holder TEXT NOT NULL,
    -- Its entries up to this key are in the index.
    indexed INTEGER NOT NULL DEFAULT 0,
    committed INTEGER NOT NULL DEFAULT 0
) STRICT;

ALTER TABLE partitions ADD COLUMN import INTEGER;
CREATE INDEX partitions_by_import ON partitions (import) WHERE import IS NOT NULL;

-- The entries that take the place of stored ones once their import is committed, as JSON.
CREATE TABLE replacements (
    entry INTEGER PRIMARY KEY REFERENCES entries ON DELETE CASCADE,
    import INTEGER NOT NULL,
    replacement TEXT NOT NULL,
    -- If not, the entry keeps the state that it has by then.
    has_state INTEGER NOT NULL
) STRICT;

-- What each model makes of one fixed sentence. A name would not tell two apart. `prefix` stands before each text.
CREATE TABLE embedding_models (key INTEGER PRIMARY KEY, probe BLOB NOT NULL, prefix TEXT NOT NULL) STRICT;
INSERT INTO embedding_models SELECT 1, probe, '' FROM embedding_model LIMIT 1;
DROP TABLE embedding_model;

ALTER TABLE vectors RENAME TO old_vectors;
CREATE TABLE vectors (
    entry INTEGER NOT NULL REFERENCES entries ON DELETE CASCADE,
    model INTEGER NOT NULL,
    -- Empty where the endpoint refused the text.
    vector BLOB NOT NULL,
    PRIMARY KEY (entry, model)
) STRICT;
INSERT INTO vectors SELECT entry, 1, vector FROM old_vectors;
DROP TABLE old_vectors;

-- A graph of some of a partition's vectors, in which the nearest are found without reading all. It never changes.
CREATE TABLE segments (
    key INTEGER PRIMARY KEY AUTOINCREMENT,
    partition INTEGER NOT NULL,
    model INTEGER NOT NULL,
    members INTEGER NOT NULL,
    -- The sum of their vectors.
    total BLOB NOT NULL,
    graph BLOB NOT NULL
) STRICT;
CREATE INDEX segments_by_partition ON segments (partition, model);

-- The segment that each vector is in, if any. A vector that changes or moves gets a new row.
CREATE TABLE vector_places (
    key INTEGER PRIMARY KEY AUTOINCREMENT,
    entry INTEGER NOT NULL,
    model INTEGER NOT NULL,
    partition INTEGER NOT NULL,
    segment INTEGER REFERENCES segments ON DELETE SET NULL,
    UNIQUE (entry, model),
    FOREIGN KEY (entry, model) REFERENCES vectors ON DELETE CASCADE
) STRICT;
CREATE INDEX places_by_partition ON vector_places (partition, model, segment);
CREATE INDEX places_by_segment ON vector_places (segment) WHERE segment IS NOT NULL;
INSERT INTO vector_places (entry, model, partition) SELECT entry, model, partition FROM vectors JOIN entries ON key = entry;

-- A graph has a copy of each vector, which must not outlive its entry.
CREATE TRIGGER segments_go_with_any_vector AFTER DELETE ON vector_places WHEN old.segment IS NOT NULL BEGIN
    DELETE FROM segments WHERE key = old.segment;
END;

-- The language that an entry names, which all of its partition share, and the one that they are indexed in.
ALTER TABLE entries ADD COLUMN language TEXT;
ALTER TABLE entries ADD COLUMN reviewed_by TEXT;
ALTER TABLE partitions ADD COLUMN language TEXT;
ALTER TABLE partitions ADD COLUMN indexed_in TEXT NOT NULL DEFAULT 'en';
-- That of a tenant's entries that name none, where it is not English.
CREATE TABLE languages (tenant TEXT PRIMARY KEY, language TEXT NOT NULL) STRICT;

-- Each file of a folder of documents as it was last read, and the ids of its passages as JSON.
CREATE TABLE documents (
    folder TEXT NOT NULL,
    file TEXT NOT NULL,
    digest TEXT NOT NULL,
    passages TEXT NOT NULL,
    PRIMARY KEY (folder, file)
) STRICT;

-- A correction belongs to whoever wrote what it corrects.
WITH RECURSIVE authored (tenant, next, author) AS (
    SELECT tenant, superseded_by, author FROM entries WHERE author IS NOT NULL AND superseded_by IS NOT NULL
    UNION
    SELECT entries.tenant, superseded_by, authored.author FROM authored JOIN entries ON entries.tenant = authored.tenant AND id = next
)
UPDATE entries SET author = authored.author FROM authored
WHERE entries.tenant = authored.tenant AND id = next AND entries.author IS NULL;

-- Format 1 left out a tool whose every call had arguments that were rejected.
UPDATE runs SET tools = tools || (
    SELECT coalesce(group_concat(tool, ' ') || ' ', '') FROM (
        SELECT DISTINCT data ->> 'tool' AS tool FROM records WHERE run = runs.key AND type = 'arguments_rejected'
    ) WHERE NOT instr(tools, ' ' || tool || ' ')
) WHERE tool_errors > 0 OR stop_reason IS NOT 'success';

-- Each write that is yet to start, has begun, or has happened and still counts. A row outlives its run, so
-- that pruning frees no allowance. Once its user is forgotten, it has only a tenant, a time and amounts.
CREATE TABLE ledger (
    key INTEGER PRIMARY KEY,
    run_id TEXT,
    call_id TEXT,
    tool TEXT NOT NULL,
    tenant_key BLOB NOT NULL,
    user_key BLOB,
    thread_key BLOB,
    -- `queued`, `held`, `begun` or `done`.
    stage TEXT NOT NULL,
    at_us INTEGER NOT NULL,
    -- When a held call expires.
    expires_us INTEGER,
    -- Until when a rule counts it. Null if none does, and it goes as soon as it has a result.
    counts_until_us INTEGER,
    -- Each argument that a total adds up, as a JSON object.
    amounts TEXT NOT NULL,
    UNIQUE (run_id, call_id)
) STRICT;
CREATE INDEX open_writes ON ledger (run_id) WHERE stage = 'begun';
CREATE INDEX ledger_by_tenant ON ledger (tenant_key, tool, at_us);
CREATE INDEX ledger_by_user ON ledger (tenant_key, user_key, tool, at_us);

-- Two calls are the same if they share one of these digests.
CREATE TABLE fingerprints (
    fingerprint BLOB NOT NULL,
    call INTEGER NOT NULL REFERENCES ledger ON DELETE CASCADE,
    PRIMARY KEY (fingerprint, call)
) STRICT, WITHOUT ROWID;
CREATE INDEX fingerprints_by_call ON fingerprints (call);

-- The open runs of format 1 whose calls are not in the ledger yet. That takes the sealing key.
CREATE TABLE before_the_ledger (run INTEGER PRIMARY KEY REFERENCES runs ON DELETE CASCADE) STRICT;
INSERT INTO before_the_ledger SELECT key FROM runs
WHERE coalesce(stop_reason, 'blocked') IN ('blocked', 'interrupted') AND eval_case IS NULL;

-- When the first of the calls that a blocked run waits for expires.
ALTER TABLE runs ADD COLUMN expires_us INTEGER;
CREATE INDEX expiring_runs ON runs (expires_us) WHERE expires_us IS NOT NULL;

-- What counts against budgets, in slots of a hundredth of a window. A tenant's own rows have an empty `user_key`.
CREATE TABLE spending (
    tenant_key BLOB NOT NULL,
    user_key BLOB NOT NULL,
    slot_us INTEGER NOT NULL,
    -- The time of the slot's last use, and of the end of its window.
    last_us INTEGER NOT NULL,
    counts_until_us INTEGER NOT NULL,
    runs INTEGER NOT NULL,
    tokens INTEGER NOT NULL,
    cost REAL NOT NULL,
    PRIMARY KEY (tenant_key, user_key, slot_us)
) STRICT, WITHOUT ROWID;

-- What a webhook's receiver has yet to take.
CREATE TABLE notices (
    id TEXT PRIMARY KEY,
    run INTEGER NOT NULL REFERENCES runs ON DELETE CASCADE,
    receiver TEXT NOT NULL,
    topic TEXT NOT NULL,
    at_us INTEGER NOT NULL,
    -- Masked JSON.
    data TEXT NOT NULL,
    tries INTEGER NOT NULL DEFAULT 0,
    due_us INTEGER NOT NULL
) STRICT;
CREATE INDEX due_notices ON notices (receiver, due_us);
CREATE INDEX notices_by_run ON notices (run);

-- Users' tokens, by a digest of each. What one allows is masked and sealed as a record is.
CREATE TABLE tokens (
    digest BLOB PRIMARY KEY,
    tenant_key BLOB NOT NULL,
    user_key BLOB NOT NULL,
    expires_us INTEGER NOT NULL,
    data TEXT NOT NULL,
    sealed BLOB,
    credentials BLOB
) STRICT;
CREATE INDEX tokens_by_user ON tokens (user_key, tenant_key);
CREATE INDEX tokens_by_expiry ON tokens (expires_us);

CREATE INDEX tainted_threads ON runs (thread_key, user_key, tenant_key) WHERE untrusted AND thread_key IS NOT NULL;
CREATE INDEX tainted_calls ON runs (user_key, tenant_key) WHERE untrusted AND thread_key IS NULL AND component IS NULL;

-- Whether it may have read a stranger's text where the host could not see. That matters only to `planned`.
ALTER TABLE runs ADD COLUMN unvetted INTEGER NOT NULL DEFAULT 0;

-- Its user's own, sealed, for as long as it may go on.
ALTER TABLE runs ADD COLUMN credentials BLOB;

-- At the prices that its models had then. Null where they had none.
ALTER TABLE runs ADD COLUMN cost REAL;

-- Of a child run: the run that started it, and the first run of its tree.
ALTER TABLE runs ADD COLUMN parent TEXT;
ALTER TABLE runs ADD COLUMN root TEXT REFERENCES runs (id) ON DELETE CASCADE;
CREATE INDEX runs_by_root ON runs (root) WHERE root IS NOT NULL;

-- The end of a run's first record, which many runs share: its tools and versions. A run of format 1 has none.
CREATE TABLE setups (digest TEXT PRIMARY KEY, data TEXT NOT NULL, sealed BLOB) STRICT;
ALTER TABLE runs ADD COLUMN setup TEXT;
CREATE VIEW whole_records AS
SELECT records.*, digest AS setup, setups.data AS setup_data, setups.sealed AS setup_sealed
FROM records LEFT JOIN setups ON digest = CASE WHEN seq = 0 THEN (SELECT setup FROM runs WHERE key = run) END;

-- The idempotency keys of chat messages that answered a run's question, and so started none.
CREATE TABLE answer_keys (
    request_key BLOB PRIMARY KEY,
    request BLOB NOT NULL,
    run INTEGER NOT NULL REFERENCES runs ON DELETE CASCADE
) STRICT;
CREATE INDEX answer_keys_by_run ON answer_keys (run);

-- Each use of a plan's entry, and the plans that a gateway's calls share. Both go with the token that
-- brought the plan, or else with the run.
CREATE TABLE plan_uses (
    entry BLOB NOT NULL,
    run INTEGER REFERENCES runs ON DELETE CASCADE,
    token BLOB REFERENCES tokens ON DELETE CASCADE
) STRICT;
CREATE INDEX uses_by_entry ON plan_uses (entry);
CREATE INDEX uses_by_run ON plan_uses (run) WHERE run IS NOT NULL;
CREATE INDEX uses_by_token ON plan_uses (token) WHERE token IS NOT NULL;

CREATE TABLE shared_plans (
    request BLOB PRIMARY KEY,
    run INTEGER REFERENCES runs ON DELETE CASCADE,
    token BLOB REFERENCES tokens ON DELETE CASCADE,
    data TEXT NOT NULL,
    sealed BLOB
) STRICT;
CREATE INDEX plans_by_run ON shared_plans (run) WHERE run IS NOT NULL;
CREATE INDEX plans_by_token ON shared_plans (token) WHERE token IS NOT NULL;
