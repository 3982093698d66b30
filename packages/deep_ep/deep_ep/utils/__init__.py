"""Events, which Megatron-LM imports from here, and the modules that DeepEP's test scripts use."""

from .event import EventHandle, EventOverlap

__all__ = ["EventHandle", "EventOverlap"]
