"""A meta-step of any config, as work to be timed."""

from collections.abc import Mapping

from benchmarks.sides.work import Work
from disco._src.meta.run.discovery_run import DiscoveryRun


class MetaStep:
    def __init__(self, config: str, overrides: Mapping[str, str]):
        self._run = DiscoveryRun(config, overrides)

    def meta_step(self) -> Work:
        work = Work(self._run.discovery.compile, None)
        work.state = self._run.initial_state()
        return work
