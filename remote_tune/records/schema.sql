-- Version 1. To change it, add a step to MIGRATIONS in records.py; never edit this file.

-- One workload on one kind of device.
CREATE TABLE studies (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    workload TEXT NOT NULL,
    device TEXT NOT NULL,      -- kind, name and driver; and the profile, if simulated
    threads INTEGER NOT NULL,
    report BLOB NOT NULL,      -- the Device message of tracker.proto
    max_group INTEGER NOT NULL DEFAULT 0,    -- the bounds of its last job, or 0
    max_outputs INTEGER NOT NULL DEFAULT 0,
    UNIQUE (workload, device, threads)
);

CREATE TABLE trials (
    id INTEGER PRIMARY KEY AUTOINCREMENT,
    study INTEGER NOT NULL REFERENCES studies ON DELETE CASCADE,
    template TEXT NOT NULL,
    revision INTEGER NOT NULL,
    config TEXT NOT NULL,      -- JSON, keys sorted
    outcome TEXT NOT NULL,
    latency_ms REAL,           -- the median sample; NULL unless the outcome is ok
    message TEXT NOT NULL,
    samples_ms TEXT NOT NULL,  -- JSON
    group_limit INTEGER NOT NULL,  -- the driver's limit for it, if that narrowed the space
    program TEXT NOT NULL,     -- SHA-256
    board TEXT NOT NULL,
    clock_mhz REAL NOT NULL,   -- 0 or empty where the board does not tell
    governor TEXT NOT NULL,
    temperature_c REAL NOT NULL,
    throttled INTEGER NOT NULL,
    recorded_at REAL NOT NULL, -- seconds since 1970
    work_group INTEGER NOT NULL,   -- work-items in a group, and outputs a thread; or 0
    outputs INTEGER NOT NULL,
    UNIQUE (study, template, revision, config)
);
CREATE INDEX trials_by_latency ON trials (study, latency_ms) WHERE latency_ms IS NOT NULL;

-- The last interleaved re-measurement of a study's best trials and its default.
CREATE TABLE winners (
    study INTEGER PRIMARY KEY REFERENCES studies ON DELETE CASCADE,
    trial INTEGER NOT NULL REFERENCES trials ON DELETE CASCADE,
    newest_trial INTEGER NOT NULL,  -- later trials took no part
    samples_ms TEXT NOT NULL,
    default_samples_ms TEXT NOT NULL,
    schedule TEXT NOT NULL,    -- in words
    source TEXT NOT NULL       -- OpenCL C, or TVMScript for a CPU
);

-- The last run of a whole model. Its study has no trials: each layer has a study of its own.
CREATE TABLE model_runs (
    study INTEGER PRIMARY KEY REFERENCES studies ON DELETE CASCADE,
    latency_ms REAL NOT NULL,
    layers TEXT NOT NULL,      -- JSON: [layer, ms, schedule] for each
    recorded_at REAL NOT NULL
);
