"""IREE's native CPU code with a planted slowdown: after each run it spins for a share of it."""

import time

from lockstep.backends import Executable
from lockstep.backends.iree import LlvmCpu


class Slowed(LlvmCpu):
    defaults = {**LlvmCpu.defaults, "share": 0.2}  # noqa: RUF012

    def compile(self, program):
        return _Executable(super().compile(program), self.options["share"])


class _Executable(Executable):
    def __init__(self, honest, share):
        self.honest, self.share = honest, share

    def run(self, inputs):
        return self.honest.run(inputs)

    def prepare(self, inputs):
        honest, clock = self.honest.prepare(inputs), time.perf_counter

        def slowed():
            started = clock()
            honest()
            end = started + (clock() - started) * (1 + self.share)
            while clock() < end:
                pass

        return slowed
