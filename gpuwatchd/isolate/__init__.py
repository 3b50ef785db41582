"""Narrowing a failure by experiment: trials, their verdict, workarounds and a reproducer."""
