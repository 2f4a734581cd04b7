-- Records as release 0.1.0 wrote them. Never edit this file.
PRAGMA application_id = 1381256773;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE model_runs (
    study INTEGER PRIMARY KEY REFERENCES studies ON DELETE CASCADE,
    latency_ms REAL NOT NULL,
    layers TEXT NOT NULL,      -- JSON: [layer, ms, schedule] for each
    recorded_at REAL NOT NULL
);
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
INSERT INTO "studies" VALUES(1,'matmul a=64x64 b=64x64','opencl|Mali-T860|r18p0|4|simulated rk3399 on pthread-skylake-avx512-AMD EPYC',1,X'0A094D616C692D543836301207666C6F617433321207666C6F6174363418808080FE0E208080C0DF032A330A0C41524D20506C6174666F726D120572313870301801200428800232068002800280023880800240044900000000000014403A06726B33333939421F707468726561642D736B796C616B652D6176783531322D414D442045505943',256,32);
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
INSERT INTO "trials" VALUES(1,1,'matmul',1,'{"group_x": 4, "group_y": 8, "pack": 0, "tile_columns": 4, "tile_lines": 1, "tile_rows": 4, "unroll": 4}','ok',0.017301,'','[0.021622, 0.02712, 0.01997, 0.017476, 0.017336, 0.017065, 0.022293, 0.017266, 0.016785, 0.016965, 0.017095, 0.015964]',128,'c3b6a426aadf614a47f2a21d5cc8d1f211ffd404d75c779809aba826abc06043','vm',0.0,'',0.0,0,1.79824120136348438261e+09,32,16);
INSERT INTO "trials" VALUES(2,1,'matmul',1,'{"group_x": 8, "group_y": 4, "pack": 0, "tile_columns": 4, "tile_lines": 1, "tile_rows": 4, "unroll": 4}','ok',0.016795,'','[0.017957, 0.016164, 0.016525, 0.017016, 0.016785, 0.016805]',128,'a1a2200251869eaffa242fa688dfd409a0fe42ee7a18e4293ccd61a8e4d7a0b4','vm',0.0,'',0.0,0,1.79824120144047832486e+09,32,16);
INSERT INTO "trials" VALUES(3,1,'matmul',1,'{"group_x": 2, "group_y": 16, "pack": 0, "tile_columns": 4, "tile_lines": 1, "tile_rows": 4, "unroll": 4}','ok',0.021522,'','[0.022163, 0.020881, 0.019679, 0.019489, 0.023976, 0.019258, 0.016324, 0.019358, 0.024967, 0.026359, 0.022724, 0.022964]',128,'876c9959de03bd230c8b2e92d028d666da7452a18c1aa5c820dced4c260c82e8','vm',0.0,'',0.0,0,1.79824120155212926865e+09,32,16);
CREATE TABLE winners (
    study INTEGER PRIMARY KEY REFERENCES studies ON DELETE CASCADE,
    trial INTEGER NOT NULL REFERENCES trials ON DELETE CASCADE,
    newest_trial INTEGER NOT NULL,  -- later trials took no part
    samples_ms TEXT NOT NULL,
    default_samples_ms TEXT NOT NULL,
    schedule TEXT NOT NULL,    -- in words
    source TEXT NOT NULL       -- OpenCL C, or TVMScript for a CPU
);
INSERT INTO "winners" VALUES(1,1,3,'[0.018898, 0.016144, 0.018227, 0.018358, 0.019088, 0.028212, 0.015463, 0.016164, 0.027411, 0.016575, 0.021943, 0.032278, 0.030145, 0.016675, 0.017016, 0.016785, 0.026499, 0.02716, 0.024526, 0.02075, 0.019569, 0.019629, 0.022003, 0.021001, 0.022573, 0.015903, 0.021111, 0.030274, 0.018347, 0.019549, 0.021602, 0.017346, 0.017025, 0.017876, 0.022213, 0.019068, 0.018287, 0.019188, 0.056834, 0.017421, 0.014291]','[0.018898, 0.016144, 0.018227, 0.018358, 0.019088, 0.028212, 0.015463, 0.016164, 0.027411, 0.016575, 0.021943, 0.032278, 0.030145, 0.016675, 0.017016, 0.016785, 0.026499, 0.02716, 0.024526, 0.02075, 0.019569, 0.019629, 0.022003, 0.021001, 0.022573, 0.015903, 0.021111, 0.030274, 0.018347, 0.019549, 0.021602, 0.017346, 0.017025, 0.017876, 0.022213, 0.019068, 0.018287, 0.019188, 0.056834, 0.017421, 0.014291]','matmul: each work-item computes 4 rows x 4 columns, unrolled 4 deep; the vector operand is read in place; work-groups of 4 x 8','__kernel void matmul_6b019473(__global float* restrict a_ptr, __global float* restrict b_ptr, __global float* restrict output_ptr) {
  if (get_global_id(0) >= 16 || get_global_id(1) >= 16 || get_global_id(2) >= 1) return;
  int v1 = (convert_int(get_global_id(0)));
  int v2 = (convert_int(get_global_id(1)));
  int v3 = (v2 * 4);
  int v4 = (v1 * 4);
  int v5 = (v3 * 64);
  int v6 = ((v3 * 64) + v4);
  int v7 = v4;
  float4 sum8_ptr[1];
  float4 sum9_ptr[1];
  float4 sum10_ptr[1];
  float4 sum11_ptr[1];
  sum8_ptr[0] = ((float4)(0.000000e+00f, 0.000000e+00f, 0.000000e+00f, 0.000000e+00f));
  sum9_ptr[0] = ((float4)(0.000000e+00f, 0.000000e+00f, 0.000000e+00f, 0.000000e+00f));
  sum10_ptr[0] = ((float4)(0.000000e+00f, 0.000000e+00f, 0.000000e+00f, 0.000000e+00f));
  sum11_ptr[0] = ((float4)(0.000000e+00f, 0.000000e+00f, 0.000000e+00f, 0.000000e+00f));
  for (int i12 = 0; i12 < 16; ++i12) {
    int v13 = (v5 + (i12 * 4));
    int v14 = (v7 + ((i12 * 4) * 64));
    float4 v15 = *(__global const float4*)(((__global float *)b_ptr + v14));
    float4 v16 = *(__global const float4*)(((__global float *)a_ptr + v13));
    sum8_ptr[0] = ((((float4)((v16).s0, (v16).s0, (v16).s0, (v16).s0)) * v15) + sum8_ptr[0]);
    float4 v17 = *(__global const float4*)(((__global float *)a_ptr + (v13 + 64)));
    sum9_ptr[0] = ((((float4)((v17).s0, (v17).s0, (v17).s0, (v17).s0)) * v15) + sum9_ptr[0]);
    float4 v18 = *(__global const float4*)(((__global float *)a_ptr + (v13 + 128)));
    sum10_ptr[0] = ((((float4)((v18).s0, (v18).s0, (v18).s0, (v18).s0)) * v15) + sum10_ptr[0]);
    float4 v19 = *(__global const float4*)(((__global float *)a_ptr + (v13 + 192)));
    sum11_ptr[0] = ((((float4)((v19).s0, (v19).s0, (v19).s0, (v19).s0)) * v15) + sum11_ptr[0]);
    float4 v20 = *(__global const float4*)(((__global float *)b_ptr + (v14 + 64)));
    sum8_ptr[0] = ((((float4)((v16).s1, (v16).s1, (v16).s1, (v16).s1)) * v20) + sum8_ptr[0]);
    sum9_ptr[0] = ((((float4)((v17).s1, (v17).s1, (v17).s1, (v17).s1)) * v20) + sum9_ptr[0]);
    sum10_ptr[0] = ((((float4)((v18).s1, (v18).s1, (v18).s1, (v18).s1)) * v20) + sum10_ptr[0]);
    sum11_ptr[0] = ((((float4)((v19).s1, (v19).s1, (v19).s1, (v19).s1)) * v20) + sum11_ptr[0]);
    float4 v21 = *(__global const float4*)(((__global float *)b_ptr + (v14 + 128)));
    sum8_ptr[0] = ((((float4)((v16).s2, (v16).s2, (v16).s2, (v16).s2)) * v21) + sum8_ptr[0]);
    sum9_ptr[0] = ((((float4)((v17).s2, (v17).s2, (v17).s2, (v17).s2)) * v21) + sum9_ptr[0]);
    sum10_ptr[0] = ((((float4)((v18).s2, (v18).s2, (v18).s2, (v18).s2)) * v21) + sum10_ptr[0]);
    sum11_ptr[0] = ((((float4)((v19).s2, (v19).s2, (v19).s2, (v19).s2)) * v21) + sum11_ptr[0]);
    float4 v22 = *(__global const float4*)(((__global float *)b_ptr + (v14 + 192)));
    sum8_ptr[0] = ((((float4)((v16).s3, (v16).s3, (v16).s3, (v16).s3)) * v22) + sum8_ptr[0]);
    sum9_ptr[0] = ((((float4)((v17).s3, (v17).s3, (v17).s3, (v17).s3)) * v22) + sum9_ptr[0]);
    sum10_ptr[0] = ((((float4)((v18).s3, (v18).s3, (v18).s3, (v18).s3)) * v22) + sum10_ptr[0]);
    sum11_ptr[0] = ((((float4)((v19).s3, (v19).s3, (v19).s3, (v19).s3)) * v22) + sum11_ptr[0]);
  }
  float4 v23 = sum8_ptr[0];
  vstore4(v23, 0, output_ptr + v6);
  float4 v24 = sum9_ptr[0];
  vstore4(v24, 0, output_ptr + (v6 + 64));
  float4 v25 = sum10_ptr[0];
  vstore4(v25, 0, output_ptr + (v6 + 128));
  float4 v26 = sum11_ptr[0];
  vstore4(v26, 0, output_ptr + (v6 + 192));
}
');
CREATE INDEX trials_by_latency ON trials (study, latency_ms) WHERE latency_ms IS NOT NULL;
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('studies',1);
INSERT INTO "sqlite_sequence" VALUES('trials',3);
COMMIT;
