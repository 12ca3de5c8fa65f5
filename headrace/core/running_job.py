"""What a job's handler and the worker that holds its lease tell each other."""

from dataclasses import dataclass, field
from uuid import UUID


@dataclass(eq=False)
class RunningJob:
    """One attempt at a job, attached to its message. A pool process gets a copy."""

    id: UUID
    lease: UUID
    has_parents: bool
    worker_pid: int
    conninfo: str = field(repr=False)
    """For a pool process, which stores its progress itself."""
    parent_results: list[str | None] | None = None
    """As JSON, in the order of `after`. None if they are too large to load."""
    progress: str | None = None
    """As JSON: the latest that the handler reported."""
    is_stopping: bool = False
    """It was cancelled, its lease was lost, or the attempt has failed."""
    is_recorded: bool = False
    """The end of this attempt is stored, or never will be because the lease was lost."""
