"""Opening the store that a configuration names."""

from gpuwatchd.config.loader import Configuration
from gpuwatchd.state.storage.database import Store


def open_store(configuration: Configuration) -> Store:
    return Store(configuration.state_dir, configuration.settings.history, configuration.named_history_limits)


def apply_history_limits(store: Store, configuration: Configuration) -> None:
    store.change_history_limits(configuration.settings.history, configuration.named_history_limits)
