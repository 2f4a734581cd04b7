-- Records as release 0.1.0 wrote them. Never edit this file.
PRAGMA application_id = 1381256773;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE studies (
    id INTEGER PRIMARY KEY,
    workload TEXT NOT NULL,
    device TEXT NOT NULL,      -- kind, name and driver; and the profile, if simulated
    threads INTEGER NOT NULL,
    report BLOB NOT NULL,      -- the Device message of tracker.proto
    UNIQUE (workload, device, threads)
);
INSERT INTO "studies" VALUES(1,'matmul a=64x64 b=64x64','opencl|Mali-T860|r18p0|4|simulated rk3399 on pthread-haswell-AMD EPYC',1,X'0A094D616C692D543836301207666C6F617433321207666C6F6174363418808080FE0E208080C0DF032A330A0C41524D20506C6174666F726D120572313870301801200428800232068002800280023880800240044900000000000014403A06726B333339394218707468726561642D68617377656C6C2D414D442045505943');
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
INSERT INTO "trials" VALUES(1,1,'matmul',1,'{"group_x": 4, "group_y": 8, "pack": 0, "tile_columns": 4, "tile_lines": 1, "tile_rows": 4, "unroll": 4}','ok',0.025628,'','[0.036759, 0.025628, 0.025287]',0,'c3b6a426aadf614a47f2a21d5cc8d1f211ffd404d75c779809aba826abc06043','vm',0.0,'',0.0,0,1.79823365304025173188e+09);
INSERT INTO "trials" VALUES(2,1,'matmul',1,'{"group_x": 8, "group_y": 4, "pack": 0, "tile_columns": 4, "tile_lines": 1, "tile_rows": 4, "unroll": 4}','ok',0.029175,'','[0.028844, 0.030558, 0.029175]',0,'a1a2200251869eaffa242fa688dfd409a0fe42ee7a18e4293ccd61a8e4d7a0b4','vm',0.0,'',0.0,0,1.798233653422555685e+09);
INSERT INTO "trials" VALUES(3,1,'matmul',1,'{"group_x": 2, "group_y": 16, "pack": 0, "tile_columns": 4, "tile_lines": 1, "tile_rows": 4, "unroll": 4}','ok',0.0263245,'','[0.029245, 0.02657, 0.024917, 0.030657, 0.036479, 0.034865, 0.035736, 0.026079, 0.024146, 0.023704, 0.024546, 0.025979]',0,'876c9959de03bd230c8b2e92d028d666da7452a18c1aa5c820dced4c260c82e8','vm',0.0,'',0.0,0,1.79823365368125128753e+09);
CREATE TABLE winners (
    study INTEGER PRIMARY KEY REFERENCES studies ON DELETE CASCADE,
    trial INTEGER NOT NULL REFERENCES trials ON DELETE CASCADE,
    newest_trial INTEGER NOT NULL,  -- later trials took no part
    samples_ms TEXT NOT NULL,
    default_samples_ms TEXT NOT NULL
);
INSERT INTO "winners" VALUES(1,2,3,'[0.020539, 0.020418, 0.02135, 0.022252, 0.023133, 0.022062, 0.019457, 0.021901, 0.020218, 0.019808, 0.022102, 0.020338, 0.022892, 0.019677, 0.020258, 0.020148, 0.019456, 0.019807, 0.022222, 0.022061, 0.02126, 0.02142, 0.021951, 0.024005, 0.023214, 0.0533, 0.028002, 0.029906, 0.035807, 0.03734, 0.020298, 0.024466, 0.020789, 0.020018, 0.019637, 0.021631, 0.020277, 0.021249, 0.024495, 0.02139, 0.023253]','[0.030347, 0.020489, 0.020599, 0.02128, 0.020118, 0.039524, 0.019667, 0.022422, 0.022261, 0.022582, 0.020058, 0.022071, 0.022552, 0.020207, 0.021691, 0.020939, 0.022432, 0.019807, 0.019957, 0.022282, 0.022722, 0.019987, 0.020348, 0.023585, 0.022763, 0.021039, 0.029775, 0.028603, 0.028604, 0.019646, 0.019997, 0.022833, 0.0268, 0.03711, 0.020048, 0.022011, 0.021431, 0.020137, 0.022151, 0.02146, 0.023133]');
CREATE INDEX trials_by_latency ON trials (study, latency_ms) WHERE latency_ms IS NOT NULL;
COMMIT;
