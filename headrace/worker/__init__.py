"""`Worker`, which joins the engine to each queue's source."""
