"""A backend that crashes while it looks for its device."""

import ctypes

from lockstep.backends.iree import Interpreter


class DiesAtStart(Interpreter):
    def probe(self):
        ctypes.string_at(0)
