from collections.abc import Callable

from moeferry._native import Group

def run(
    arguments: list[str], connect: Callable[[float], Group], all_gather: Callable[[bytes], bytes], /
) -> int: ...
