"""Refusals, by name, of what DeepEP and its forks offer and moeferry does not."""

from collections.abc import Mapping
from typing import NoReturn


def refuse(name: str) -> NoReturn:
    raise NotImplementedError(f"moeferry does not implement DeepEP's {name}")


class Unsupported:
    """Stands for a method, static or not."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        refuse(self._name)


def refuse_extras(
    given: Mapping[str, object], features: tuple[str, ...], tuning: tuple[str, ...] = ()
) -> None:
    """Checks the keywords that forks of DeepEP add. A feature that is switched off is no obstacle."""
    for name, value in given.items():
        if name not in features and name not in tuning:
            raise TypeError(f"unexpected keyword argument {name!r}")
        if name in features and value is not None and not (isinstance(value, int) and value == 0):
            refuse(name)
