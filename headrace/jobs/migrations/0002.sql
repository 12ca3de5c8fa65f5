-- This migration only adds, so workers, relays and applications of version 1 go on working after it.
-- They refuse a version in `migrations` that they do not know, so it is recorded here instead.
CREATE TABLE headrace_jobs.additions (
    version integer PRIMARY KEY,
    applied_at timestamptz NOT NULL DEFAULT now()
);

ALTER TABLE headrace_jobs.jobs
    ADD priority smallint NOT NULL DEFAULT 0,
    ADD headers json,
    ADD progress json,
    ADD frees_key boolean NOT NULL DEFAULT false,      -- once it has ended, a new job may take its key
    ADD is_cancelling boolean NOT NULL DEFAULT false,  -- it is running, and its worker is to stop it

    -- What keeps an unfinished job from starting; it then has neither `send_at` nor `sent_at`.
    -- A job with a concurrency key is held for 'time' until it is due, and then for the 'limit'.
    ADD hold text,                                     -- 'parents', 'time' or 'limit'

    ADD parents_left integer,                          -- those at later positions have completed
    ADD waits_for uuid,                                -- the parent at that position, once it is watched
    ADD is_watched boolean NOT NULL DEFAULT false,     -- a child's `waits_for` names this job

    ADD concurrency_key text,
    ADD concurrency_limit integer,
    ADD has_place boolean NOT NULL DEFAULT false;      -- it counts against its key's limit

CREATE INDEX jobs_of_queue ON headrace_jobs.jobs (queue, id);
CREATE INDEX jobs_due ON headrace_jobs.jobs (queue, priority DESC, run_at, id)
    WHERE outcome IS NULL AND hold IS NULL;
CREATE INDEX jobs_to_send_first ON headrace_jobs.jobs (queue, priority DESC, send_at)
    WHERE send_at IS NOT NULL AND priority > 0;
CREATE INDEX jobs_crashed ON headrace_jobs.jobs (crashes) WHERE crashes > 0 AND outcome IS NULL;
CREATE INDEX jobs_blocked ON headrace_jobs.jobs (waits_for) WHERE hold = 'parents';
CREATE INDEX jobs_early ON headrace_jobs.jobs (run_at) WHERE hold = 'time';
CREATE INDEX jobs_in_line ON headrace_jobs.jobs (queue, concurrency_key, priority DESC, run_at, id)
    WHERE hold = 'limit';
CREATE INDEX jobs_placed ON headrace_jobs.jobs (queue, concurrency_key) WHERE has_place;
CREATE INDEX jobs_to_review ON headrace_jobs.jobs (id)
    WHERE is_cancelling OR is_watched AND outcome = 'completed'
        OR has_place AND (outcome IS NOT NULL OR hold IS NOT NULL);

-- The parent's reference does not cascade, so nothing can delete a job from under its children.
CREATE TABLE headrace_jobs.dependencies (
    child uuid REFERENCES headrace_jobs.jobs ON DELETE CASCADE,
    position integer,  -- from 1
    parent uuid NOT NULL REFERENCES headrace_jobs.jobs,
    PRIMARY KEY (child, position)
);

CREATE INDEX dependencies_parent ON headrace_jobs.dependencies (parent);

-- Concurrency keys that may have both a free place and a job that waits for one.
CREATE TABLE headrace_jobs.changed_keys (
    queue text,
    concurrency_key text,
    PRIMARY KEY (queue, concurrency_key)
);

-- No worker claims a job of a queue that is listed here, until `ends_at` if that is set.
CREATE TABLE headrace_jobs.pauses (
    queue text PRIMARY KEY,
    paused_at timestamptz NOT NULL DEFAULT now(),
    ends_at timestamptz
);

-- One row with the latest count of jobs by state, so that a fleet counts once and not once a worker.
CREATE TABLE headrace_jobs.census (
    is_the_row boolean PRIMARY KEY DEFAULT true CHECK (is_the_row),
    counts json NOT NULL DEFAULT '[]',
    due_at timestamptz NOT NULL DEFAULT '-infinity'
);

-- Each worker's latest report on a queue that has no broker. After a crash they are written again.
CREATE UNLOGGED TABLE headrace_jobs.reports (
    writer uuid PRIMARY KEY,
    queue text NOT NULL,
    report bytea NOT NULL,
    written_at timestamptz NOT NULL
);

-- A login may do with the new tables what it may do with jobs. One that may change jobs runs them, and
-- gets the tables in which workers keep their books.
DO $$
DECLARE
    given record;
BEGIN
    FOR given IN
        SELECT privilege_type AS privilege, CASE WHEN grantee = 0 THEN 'PUBLIC' ELSE grantee::regrole::text END AS login
        FROM pg_class, aclexplode(coalesce(relacl, acldefault('r', relowner)))
        WHERE oid = 'headrace_jobs.jobs'::regclass AND privilege_type IN ('SELECT', 'INSERT', 'UPDATE', 'DELETE')
            AND grantee <> (SELECT relowner FROM pg_class WHERE oid = 'headrace_jobs.additions'::regclass)
    LOOP
        EXECUTE format(
            'GRANT %s ON headrace_jobs.additions, headrace_jobs.dependencies, headrace_jobs.pauses TO %s',
            given.privilege, given.login);
        EXECUTE format(
            'GRANT %s ON headrace_jobs.changed_keys, headrace_jobs.census, headrace_jobs.reports TO %s',
            CASE WHEN given.privilege = 'UPDATE' THEN 'INSERT, UPDATE, DELETE' ELSE given.privilege END, given.login);
    END LOOP;
END $$;
