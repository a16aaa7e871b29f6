"""Input generators and seeding, under the names of IREE's current test API."""

from lockstep.sources.opening import set_random_seed
from lockstep.testing.traced import ndarange, uniform

__all__ = ["ndarange", "set_random_seed", "uniform"]
