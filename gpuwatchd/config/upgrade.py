"""The settings of snapshots, comparisons and the daemon's baselines."""

from typing import Annotated

from msgspec import Meta

from gpuwatchd.config.durations import Duration
from gpuwatchd.config.section import Section


class UpgradeSettings(Section, frozen=True, kw_only=True):
    """The [upgrade] table: how snapshots and baselines are measured and compared."""

    baselines: bool = True
    # Fresh processes that time the throughput cases.
    workers: Annotated[int, Meta(ge=8, le=200)] = 12
    # The smallest change of speed that is reported, as a fraction.
    threshold: Annotated[float, Meta(gt=0, lt=1)] = 0.05
    # With no change of stack: how far a GPU may fall behind its own baseline, and behind identical GPUs.
    drop_threshold: Annotated[float, Meta(gt=0, lt=1)] = 0.1
    peer_threshold: Annotated[float, Meta(gt=0, lt=1)] = 0.15
    # How long `snapshot` and `compare` wait for a busy GPU.
    wait: Duration = Duration(300)
