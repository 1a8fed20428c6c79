PRAGMA application_id = 1380667982;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE epochs (actor TEXT PRIMARY KEY, epoch INTEGER NOT NULL) WITHOUT ROWID;
INSERT INTO "epochs" VALUES('core',1);
INSERT INTO "epochs" VALUES('dispatcher',1);
INSERT INTO "epochs" VALUES('placeholder-manager',1);
INSERT INTO "epochs" VALUES('shim',2);
CREATE TABLE jobs (
    number INTEGER PRIMARY KEY, request TEXT NOT NULL UNIQUE, finished REAL,
    state TEXT, queue TEXT, user TEXT, name TEXT, body BLOB NOT NULL
);
INSERT INTO "jobs" VALUES(1,'d965eb70957543629d0c3c046b0698a7',1.79819596262407875066e+09,'succeeded','root.default','ines','true',CAST('{"number":1,"request":"d965eb70957543629d0c3c046b0698a7","spec":{"command":["true"],"resources":{"vcore":1000,"memory":134217728},"grace":30.0,"submitted_from":"/tmp"},"user":"ines","groups":[],"submitted":1798195962.5830839,"queue":"root.default","accepted":1798195962.5941317,"state":"succeeded","expanded":1,"results":{"succeeded":1},"started":1798195962.6113055,"finished":1798195962.6240788}' AS BLOB));
INSERT INTO "jobs" VALUES(2,'2508b3b6fdc2412c9d81febbc75ee01e',NULL,'running','root.ml','ines','sleep',CAST('{"number":2,"request":"2508b3b6fdc2412c9d81febbc75ee01e","spec":{"command":["sleep","600"],"resources":{"vcore":1000,"memory":134217728,"nvidia.com/gpu":1000},"queue":"ml","count":2,"gang":true,"grace":30.0,"time_limit":3600.0,"env":{"A":"b"},"submitted_from":"/tmp"},"user":"ines","groups":[],"submitted":1798195962.9663515,"queue":"root.ml","accepted":1798195962.973614,"expanded":2,"running":2,"address":["127.0.0.1",34943],"started":1798195964.7605124}' AS BLOB));
INSERT INTO "jobs" VALUES(3,'f4957444563b4b5a9264b747e12df816',NULL,'pending','root.default','ines','true',CAST('{"number":3,"request":"f4957444563b4b5a9264b747e12df816","spec":{"command":["true"],"resources":{"vcore":1000,"memory":134217728},"grace":30.0,"after":["job-2"],"submitted_from":"/tmp"},"user":"ines","groups":[],"submitted":1798195963.6977463,"queue":"root.default","accepted":1798195963.7141933,"waiting_for":["job-2"]}' AS BLOB));
CREATE TABLE meta (name TEXT PRIMARY KEY, body BLOB NOT NULL) WITHOUT ROWID;
INSERT INTO "meta" VALUES('cluster',CAST('"868520d8182d"' AS BLOB));
INSERT INTO "meta" VALUES('counters',CAST('{"job":3,"reservation":3}' AS BLOB));
INSERT INTO "meta" VALUES('settings',CAST('{"config":{"name":"default","queues":[{"path":"root","leaf":false,"properties":{"preemption.delay":"3s"},"submit_acl":{"everyone":true},"admin_acl":{}},{"path":"root.analytics","max":{"vcore":6000,"nvidia.com/gpu":0},"guaranteed":{"vcore":4000},"submit_acl":{},"admin_acl":{}},{"path":"root.ml","max":{"vcore":6000},"guaranteed":{"vcore":4000,"nvidia.com/gpu":4000},"submit_acl":{},"admin_acl":{}},{"path":"root.default","max":{"vcore":2000},"submit_acl":{},"admin_acl":{}}]},"text":"# Two teams share eight CPUs. Each is sure of four, and may borrow up to its maximum.\npartitions:\n  - name: default\n    queues:\n      - name: root\n        submitacl: \"*\"\n        properties:\n          preemption.delay: 3s # how long a team waits before it takes its guarantee back\n        queues:\n          - name: analytics\n            resources:\n              guaranteed: {vcore: 4}\n              max: {vcore: 6, nvidia.com/gpu: 0}\n          - name: ml\n            resources:\n              guaranteed: {vcore: 4, nvidia.com/gpu: 4}\n              max: {vcore: 6}\n          - name: default\n            resources:\n              max: {vcore: 2}\n","file_text":"# Two teams share eight CPUs. Each is sure of four, and may borrow up to its maximum.\npartitions:\n  - name: default\n    queues:\n      - name: root\n        submitacl: \"*\"\n        properties:\n          preemption.delay: 3s # how long a team waits before it takes its guarantee back\n        queues:\n          - name: analytics\n            resources:\n              guaranteed: {vcore: 4}\n              max: {vcore: 6, nvidia.com/gpu: 0}\n          - name: ml\n            resources:\n              guaranteed: {vcore: 4, nvidia.com/gpu: 4}\n              max: {vcore: 6}\n          - name: default\n            resources:\n              max: {vcore: 2}\n","drained":["b"]}' AS BLOB));
CREATE TABLE tasks (
    job INTEGER, idx INTEGER, live INTEGER NOT NULL, body BLOB NOT NULL, PRIMARY KEY (job, idx)
) WITHOUT ROWID;
INSERT INTO "tasks" VALUES(1,0,0,CAST('{"job":1,"index":0,"attempt":1,"stage":"done","since":1798195962.6240788,"runs":[[1,"a"]],"outcome":"succeeded","node":"a","generation":"8c75a8f8385a9a0ba3efc7eb8dbd9133267f51651c489b7d67b06f0f","started":1798195962.6113055,"finished":1798195962.6191242,"exit_code":0}' AS BLOB));
INSERT INTO "tasks" VALUES(2,0,1,CAST('{"job":2,"index":0,"attempt":1,"stage":"running","since":1798195964.770101,"runs":[[1,"a"]],"node":"a","generation":"8c75a8f8385a9a0ba3efc7eb8dbd9133267f51651c489b7d67b06f0f","devices":[0],"reservation":2,"started":1798195964.760412}' AS BLOB));
INSERT INTO "tasks" VALUES(2,1,1,CAST('{"job":2,"index":1,"attempt":1,"stage":"running","since":1798195964.7669022,"runs":[[1,"b"]],"node":"b","generation":"a96d175c0c2b2f577ffdcad65bf014d52db1aee4d587d8af5e5fbda5","devices":[0],"reservation":3,"started":1798195964.7605124}' AS BLOB));
CREATE TABLE usage (
    minute INTEGER, queue TEXT, user TEXT, resource TEXT, rise REAL, lateness REAL,
    PRIMARY KEY (minute, queue, user, resource)
) WITHOUT ROWID;
INSERT INTO "usage" VALUES(29969932,'root.default','root','vcore',0.0,-12.0);
CREATE INDEX jobs_by_end ON jobs (finished);
CREATE INDEX live_tasks ON tasks (job, idx) WHERE live;
COMMIT;
