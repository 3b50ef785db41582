"""Putting the engine's parts together."""

from gpuwatchd.config.loader import Configuration
from gpuwatchd.diagnosis.logs import Classifier
from gpuwatchd.engine.host_watcher import HostWatcher
from gpuwatchd.engine.round_runner import RoundRunner
from gpuwatchd.probing.driver_access import DriverAccess
from gpuwatchd.probing.leases import Leases
from gpuwatchd.state.storage.database import Store


class Engine:
    """The parts that sample and probe one host under one configuration.

    Code that directs a whole task, such as a snapshot, takes this. Anything smaller takes the part it uses.
    """

    def __init__(self, configuration: Configuration, store: Store, classifier: Classifier) -> None:
        self.configuration = configuration
        self.store = store
        self.classifier = classifier
        driver = DriverAccess(configuration, store)
        self.leases = Leases(configuration, store, driver)
        self.host = HostWatcher(configuration, store, classifier, driver, self.leases)
        self.rounds = RoundRunner(configuration, store, classifier, self.host, self.leases)

    def close(self) -> None:
        self.host.close()
