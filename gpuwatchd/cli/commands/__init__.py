"""A module per command, with `add_options(parser)` and `execute(arguments)`, which returns the exit status.

`gpuwatchd.cli.parser.COMMANDS` lists them.
"""
