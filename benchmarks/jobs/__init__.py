"""Jobs beside procrastinate: their rate, the time to start one, the cost of a claim, and a fan-in."""
