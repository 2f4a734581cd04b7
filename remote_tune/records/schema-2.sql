-- Version 2: how sure each timing is, and what a whole model chose. Never edit this file.

-- Whether other work or throttling slowed the board. A cleaner timing replaces such a one.
ALTER TABLE trials ADD COLUMN disturbed INTEGER NOT NULL DEFAULT 0;
UPDATE trials SET disturbed = 1 WHERE throttled;

-- Whether it was timed as in a model, with its weights out of the caches.
ALTER TABLE trials ADD COLUMN cold INTEGER NOT NULL DEFAULT 0;

-- JSON: value, low, high, disturbed. null where it must be worked out from the samples.
ALTER TABLE winners ADD COLUMN speedup TEXT NOT NULL DEFAULT 'null';

-- What was fastest when the whole model was timed. Each column is JSON.
CREATE TABLE model_choices (
    study INTEGER PRIMARY KEY REFERENCES studies ON DELETE CASCADE,
    schedules TEXT NOT NULL,   -- by workload: [template, revision, config]
    forms TEXT NOT NULL,       -- names of the graph's own choices
    latency_ms TEXT NOT NULL,
    default_ms TEXT NOT NULL,  -- null if the defaults were not timed
    speedup TEXT NOT NULL,
    layers TEXT NOT NULL       -- [layer, ms before, ms after, share of peak arithmetic, of memory]
);
