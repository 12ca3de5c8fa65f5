"""Messages, outcomes, errors and the small helpers that every other package uses."""
