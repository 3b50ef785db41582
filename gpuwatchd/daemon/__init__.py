"""The long-running process: its schedule, working threads, reloads, log and link to systemd."""
