-- Version 1. To change it, add a step to MIGRATIONS in records.py; never edit this file.

-- One workload on one kind of device.
CREATE TABLE studies (
    id INTEGER PRIMARY KEY,
    workload TEXT NOT NULL,
    device TEXT NOT NULL,      -- kind, name and driver; and the profile, if simulated
    threads INTEGER NOT NULL,
    report BLOB NOT NULL,      -- the Device message of tracker.proto
    UNIQUE (workload, device, threads)
);

CREATE TABLE trials (
    id INTEGER PRIMARY KEY,
    study INTEGER NOT NULL REFERENCES studies ON DELETE CASCADE,
    template TEXT NOT NULL,
    revision INTEGER NOT NULL,
    config TEXT NOT NULL,      -- JSON, keys sorted
    outcome TEXT NOT NULL,
    latency_ms REAL,           -- the median sample; NULL unless the outcome is ok
    message TEXT NOT NULL,
    samples_ms TEXT NOT NULL,  -- JSON
    group_limit INTEGER NOT NULL,  -- the work-group size that the driver held it to, or 0
    program TEXT NOT NULL,     -- SHA-256
    board TEXT NOT NULL,
    clock_mhz REAL NOT NULL,   -- 0 or empty where the board does not tell
    governor TEXT NOT NULL,
    temperature_c REAL NOT NULL,
    throttled INTEGER NOT NULL,
    recorded_at REAL NOT NULL, -- seconds since 1970
    UNIQUE (study, template, revision, config)
);
CREATE INDEX trials_by_latency ON trials (study, latency_ms) WHERE latency_ms IS NOT NULL;

-- The last interleaved re-measurement of a study's best trials and its default.
CREATE TABLE winners (
    study INTEGER PRIMARY KEY REFERENCES studies ON DELETE CASCADE,
    trial INTEGER NOT NULL REFERENCES trials ON DELETE CASCADE,
    newest_trial INTEGER NOT NULL,  -- later trials took no part
    samples_ms TEXT NOT NULL,
    default_samples_ms TEXT NOT NULL
);
