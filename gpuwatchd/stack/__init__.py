"""The stack checks: `readers` and `worker.stack` read drivers and environments, and `checks` judges them."""
