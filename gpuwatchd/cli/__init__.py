"""The command line. `commands/` has a module per command, and the modules here are what several share."""
