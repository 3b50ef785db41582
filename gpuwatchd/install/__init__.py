"""Installing, upgrading and removing the systemd service."""
