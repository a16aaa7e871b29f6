"""IREE's three targets. A backend of your own may derive from any of them."""

from lockstep.backends.iree.targets import Interpreter, IreeBackend, LlvmCpu, Vulkan

__all__ = ["Interpreter", "IreeBackend", "LlvmCpu", "Vulkan"]
