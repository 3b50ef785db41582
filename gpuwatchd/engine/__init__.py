"""One round, as the commands and the daemon share it: sample, probe, judge and record."""
