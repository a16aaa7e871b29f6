from pathlib import Path

import pytest
import torch

from lockstep.backends.registry import BackendSpec, Options
from lockstep.settings import resolve


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def exporter():
    """Gives the backend `exported`, which is right unless it is told an op to spoil."""

    def spec(op="", factor=1.001):
        factory = f"{Path(__file__).with_name('spoiled_torch.py')}:Scaling"
        own = BackendSpec("exported", factory, options=Options({"op": op, "factor": factor}))
        return [own.with_settings(resolve())]

    return spec
