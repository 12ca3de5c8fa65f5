"""Jobs on PostgreSQL. A function takes your connection or session, and is awaited if that is async."""

from headrace.core.errors import needs_extra

with needs_extra("postgres", "headrace.jobs"):
    from headrace.jobs.client import cancel, enqueue, get, list_jobs, retry
    from headrace.jobs.effects import once
    from headrace.jobs.job import Job, JobError
    from headrace.jobs.schema import migrate

__all__ = ["Job", "JobError", "cancel", "enqueue", "get", "list_jobs", "migrate", "once", "retry"]
