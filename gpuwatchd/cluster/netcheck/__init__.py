"""Finding the bad node of a job, by verified all-reduces between pairs of nodes."""
