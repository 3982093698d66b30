"""DeepEP's import name, served by `moeferry.deep_ep`."""

from moeferry.deep_ep import *  # noqa: F403
from moeferry.deep_ep import __all__ as __all__

__version__ = "2.1.0"
