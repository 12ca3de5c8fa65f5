"""Handlers, the pipeline and the scheduler. It knows no broker."""
