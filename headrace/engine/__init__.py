"""Handlers, the pipeline and the scheduler. Nothing here knows of a broker or a database.

A source offers a `Delivery` to its queue's `Scheduler`. When the message may start, the scheduler runs
the `Pipeline`, and passes the outcome back to the delivery, which settles itself.
"""
