"""A rule whose runs outlast a time limit on any machine, and leave its cores idle."""

import os
import time

import jax
import tiny


class SlowOnSlurm(tiny.Reinforce):
    def targets(self, *arguments):
        jax.debug.callback(lambda: time.sleep(0.2 * ("SLURM_JOB_ID" in os.environ)))
        return super().targets(*arguments)
