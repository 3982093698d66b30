"""Everything that may go into a report. A field that is not named here stays out."""

import os
import re
from collections.abc import Callable
from typing import Any, TypeAlias

from moeferry.report.words import in_own_words

#: A rule for each field of an object, one rule for all items of an array, or what to make of a value.
Rule: TypeAlias = dict[str, "Rule"] | list["Rule"] | Callable[[Any], Any]


def select(rule: Rule, value: Any) -> Any:
    """What ``rule`` allows of ``value``. A value of another form than the rule's becomes None."""
    if isinstance(rule, dict):
        if not isinstance(value, dict):
            return None
        return {name: select(inner, value[name]) for name, inner in rule.items() if name in value}
    if isinstance(rule, list):
        return [select(rule[0], item) for item in value] if isinstance(value, list) else None
    return rule(value)


def _number(value: Any) -> Any:
    return value if isinstance(value, int | float) else None


def _name(value: Any) -> str | None:
    """For text that moeferry or a driver chooses, and that no user can set."""
    return value if isinstance(value, str) else None


def _message(value: Any) -> str | None:
    return in_own_words(value) if isinstance(value, str) else None


def version(value: Any) -> str | None:
    """Only the numbers: the suffix of a private build may name its owner."""
    found = re.match(r"\d+(\.\d+)*", value) if isinstance(value, str) else None
    return found[0] if found else None


def _fields(rule: Rule, names: str) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


_SETTING: dict[str, Rule] = {
    **_fields(_name, "hardware device launcher"),
    "error": _message,
    "ranks": _number,
    "topology": {"nodes": [{"ranks": [_number]}], "between_nodes": _name},
}
_SHAPE = {
    **_fields(_name, "name set_up device layout output payload combine_wire timing part library"),
    **_fields(_number, "ranks nodes experts top_k hidden tokens skew sms weighted"),
}
_TIMES = _fields(_number, "dispatch_us combine_us lead floor_multiple forward_us step_us")
_MODULE: Rule = {"loaded": _number, "version": version}

SELFTEST: Rule = {
    **_SETTING,
    "soak_round_trips": _number,
    "checks": [{"name": _name, "ranks_are": _name, "seconds": _number, "failure": _message}],
}
#: Of either benchmark.
BENCHMARK: Rule = {
    **_SETTING,
    **_fields(_name, "device_name network"),
    "torch_version": version,
    "rows": [{**_SHAPE, **_TIMES, "failure": _message}],
    "training": [{**_SHAPE, **_TIMES}],
    "skipped": [{"library": _name, "reason": _message}],
    "failed": [{**_SHAPE, "reason": _message}],
}
DOCTOR: Rule = {
    "error": _message,
    "findings": [_fields(_name, "id severity where")],
    "libs": {
        "libraries": [{"kind": _name, "version": version, "sha256": _name}],
        "resolutions": [
            {"rule": _name, "sha256": _name, "plugins": {"net": {"abi": _number}, "gin": {"abi": _number}}}
        ],
    },
    "node": {
        "kernel": version,
        "modules": _fields(_MODULE, "nvidia amdgpu efa gdrdrv"),
        "ports": [{**_fields(_name, "driver state link_layer rate"), "can_open": _number}],
        "gpudirect": [_name],
        "locked_memory_bytes": _number,
    },
}

#: The variables that choose a path, a size or the timeout, and the values that they can take.
_VARIABLES = {
    "MOEFERRY_BULK_COPIES": "[01]",
    "MOEFERRY_CPU_ISA": "portable|avx2|avx512",
    "MOEFERRY_LOCAL_SMS": "[0-9]{1,3}",
    "MOEFERRY_LOW_LATENCY_REDUCTION": "per_rank|at_home",
    "MOEFERRY_PEER_ACCESS": "[01]",
    "MOEFERRY_POOL_BYTES": "[0-9]{1,11}",
    "MOEFERRY_TIMEOUT": r"[0-9]{1,6}(\.[0-9]{1,3})?",
    "MOEFERRY_TRANSPORT": "auto|memory|nccl|gin|host",
    "NCCL_P2P_DISABLE": "[01]",
}


def settings() -> dict[str, str]:
    return {
        name: os.environ[name] if re.fullmatch(values, os.environ[name]) else "*"
        for name, values in _VARIABLES.items()
        if name in os.environ
    }
