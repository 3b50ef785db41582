"""A module per probe, each with `SPEC = ProbeSpec(...)`. Modules that start with `_` hold shared code.

The daemon imports all of them, so none may import torch. `templates` has the longer reproducers' code,
which only the daemon reads.
"""
