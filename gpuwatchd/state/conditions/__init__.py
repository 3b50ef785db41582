"""The state machine that raises, escalates and clears every condition.

Other packages describe what happened with a type from `evidence`, and pass it to `machine.advance`. The other
modules here are private to it. docs/health.md states the rules that it keeps.
"""
