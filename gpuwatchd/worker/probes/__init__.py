"""A module per probe, each with `run(case, device, seed) -> Measurement`, and their helpers.

The module of the same name in `specs` lists its cases.
"""
