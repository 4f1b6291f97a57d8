-- Takes a store from format 1 to format 2. `migrate.rs` does what SQL alone can't.

-- `secret` keys the digests of names, `health` is what a health check writes, `was_format_1` marks a
-- store that may have threads of that format, and `needs_vacuum` one whose free space is not yet wiped.
CREATE TABLE settings (name TEXT PRIMARY KEY, value ANY) STRICT, WITHOUT ROWID;
INSERT INTO settings VALUES ('health', NULL);
INSERT INTO settings SELECT 'was_format_1', 1 WHERE EXISTS (SELECT 1 FROM runs) OR EXISTS (SELECT 1 FROM entries);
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
CREATE INDEX quoting_results ON eval_results (run_id) WHERE reasons IS NOT NULL;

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

-- What each model makes of one fixed sentence. A name would not tell two apart.
CREATE TABLE embedding_models (key INTEGER PRIMARY KEY, probe BLOB NOT NULL) STRICT;
INSERT INTO embedding_models SELECT 1, probe FROM embedding_model LIMIT 1;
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
