"""What follows from a config: the size of one worker, and the scaling of its fleet."""
