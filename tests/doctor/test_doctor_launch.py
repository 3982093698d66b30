"""Batch geometry, settings and manifests."""

import json

import pytest
from doctor_cli import doctor, run
from hypothesis import given, settings
from hypothesis import strategies as st

JOB = ("launch", "--nodes", 3, "--gpus-per-node", 8)
SETTINGS = {"NCCL_NET_PLUGIN": "librccl-anp.so", "NCCL_IB_TC": "41", "LD_PRELOAD": "/opt/rccl/lib/librccl.so"}
DOTENV = "".join(f"{name}={value}\n" for name, value in SETTINGS.items())
MANIFESTS = {
    "plain": DOTENV,
    "shell": """#!/bin/bash
set -euo pipefail
export RCCL=/opt/rccl  # the candidate
export NCCL_NET_PLUGIN='librccl-anp.so' NCCL_IB_TC="${NCCL_IB_TC:-41}";
LD_PRELOAD = "$RCCL/lib/librccl.so"
GREETING=it's a secret
""",
    "flat": json.dumps(SETTINGS | {"NCCL_IB_TC": 41}),
    "nested": json.dumps({"image": "x", "deployment": {"env_vars": SETTINGS}}, indent=2),
    "kubernetes": json.dumps({"env": [{"name": name, "value": value} for name, value in SETTINGS.items()]}),
    "docker": json.dumps([{"Config": {"Env": DOTENV.split()}}]),
}


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    sizes=st.tuples(*[st.sampled_from([1, 2, 3])] * 5),
    batch=st.integers(1, 400),
    extra=st.sampled_from([None, 0, 1, 3]),
)
def test_the_nearest_batches_are_those_that_a_search_finds(sizes, batch, extra):
    tensor, pipeline, context, data, micro = sizes
    group = None if extra is None else pipeline + extra

    def is_valid(candidate):
        count, rest = divmod(candidate, micro * data)
        return rest == 0 and (not group or (count >= group and not 0 < count % group < pipeline))

    arguments = ["--nodes", data * pipeline, "--gpus-per-node", tensor * context, "--micro-batch", micro]
    arguments += ["--tp", tensor, "--pp", pipeline, "--cp", context, "--global-batch", batch]
    report = doctor("launch", *arguments, *(["--interleave-group", group] if group else []))
    assert report["launch"]["valid_below"] == next(filter(is_valid, range(batch, 0, -1)), None)
    assert report["launch"]["valid_above"] == next(filter(is_valid, range(batch, 1000)))
    assert report.status == (0 if is_valid(batch) else 1)


def test_expert_parallelism_does_not_enter_the_batch():
    report = doctor(*JOB, "--micro-batch", 4, "--global-batch", 96, "--ep", 8, "--experts", 64)
    report.assert_passes()
    assert report["launch"]["data_parallel"] == 24


@pytest.mark.parametrize(
    ("arguments", "finding"),
    [
        (["--tensor-parallel", 16], "launch.world-indivisible"),
        (["--tp", 2, "--ep", 8], "launch.expert-parallel-indivisible"),
        (["--tp", 2, "--etp", 1, "--ep", 8, "--experts", 60], "launch.experts-indivisible"),
        (["--pp", 4, "--micro-batch", 1, "--interleave-group", 2], "launch.interleave-group-small"),
    ],
)
def test_sizes_that_do_not_fit(arguments, finding):
    doctor(*JOB, *arguments).assert_fails(finding)


@pytest.mark.parametrize(
    ("arguments", "status", "output"),
    [
        (["--global-batch", "0512"], 0, b"576\n"),
        (["--global-batch", 576], 0, b"576\n"),
        (["--global-batch", 512, "--tp", 2], 0, b"528\n"),
        (["--global-batch", 512, "--tp", 16], 1, b""),
    ],
)
def test_the_rounded_batch_is_printed_alone(arguments, status, output):
    result = run(*JOB, "--micro-batch", 4, "--print-global-batch", *arguments)
    assert (result.returncode, result.stdout) == (status, output)


@pytest.mark.parametrize(
    ("variables", "finding", "severity"),
    [
        ({"NCCL_NET_PLUGIN": "anp"}, "env.anp-selected", "warning"),
        ({"RCCL_AINIC_ROCE": 1, "NCCL_NET_PLUGIN": "none"}, "env.ainic-overridden", "warning"),
        ({"NCCL_GIN_TYPE": 5}, "env.efa-gda-symmetric-kernels", "error"),
        ({"NCCL_GIN_TYPE": 3, "NCCL_GIN_ENABLE": 0}, "env.gin-disabled", "error"),
        ({"NCCL_NET": "Libfabric", "NCCL_NET_PLUGIN": "none"}, "env.network-disabled", "error"),
        ({"FI_PROVIDER": "efa", "NCCL_NET_PLUGIN": "none"}, "env.network-disabled", "warning"),
        ({"NCCL_NET": "libnccl-net.so"}, "env.network-is-file", "error"),
        ({"NCCL_IB_DISABLE": 1}, "env.sockets-between-nodes", "warning"),
        ({"NCCL_SOCKET_IFNAME": "lo"}, "env.loopback-between-nodes", "error"),
        ({"HIP_VISIBLE_DEVICES": "0,1,2,3"}, "env.too-few-gpus", "error"),
        ({"NCCL_IB_HCA": "mlx5_0, mlx5_1"}, "env.stray-whitespace", "warning"),
    ],
)
def test_known_bad_settings_in_the_shell(variables, finding, severity):
    report = doctor(*JOB, env=variables)
    assert [(each["id"], each["severity"]) for each in report["findings"]] == [(finding, severity)]


def test_sound_settings_draw_no_finding():
    sound = {
        "NCCL_NET_PLUGIN": "ofi",
        "NCCL_GIN_TYPE": 5,
        "NCCL_SYM_GIN_KERNELS_ENABLE": 0,
        "NCCL_IB_DISABLE": 1,
    }
    assert doctor(*JOB, env=sound | {"NCCL_SOCKET_IFNAME": "^lo,docker"})["findings"] == []
    assert (
        doctor("launch", "--nodes", 1, env={"NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket"})["findings"]
        == []
    )


def test_the_user_can_say_that_rccl_is_replaced():
    doctor("launch", "--replaced-rccl", env={"NCCL_NET_PLUGIN": "anp"}).assert_fails(
        "env.anp-with-replaced-rccl"
    )


@pytest.mark.parametrize("form", MANIFESTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_manifests_as_people_save_them(tmp_path, form, encoding, line_end):
    manifest = tmp_path / "job"
    manifest.write_bytes(MANIFESTS[form].replace("\n", line_end).encode(encoding))
    report = doctor(*JOB, "--env-file", manifest, env={"NCCL_GIN_TYPE": 5})
    report.assert_fails("env.anp-with-replaced-rccl")
    assert report["launch"]["settings"] == SETTINGS
    assert "secret" not in json.dumps(report.json)


def test_a_process_s_own_environment_can_be_asked_for(tmp_path):
    env = {"A": "x\ny", "NCCL_IB_HCA": "'$mlx5"}
    report = doctor("launch", "--root", tmp_path, "--env-file", "/proc/self/environ", env=env)
    assert report["launch"]["settings"] == {"NCCL_IB_HCA": "'$mlx5"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "it sets no environment variable"),
        ('{"image": "x"}', "it sets no environment variable"),
        ("A=1\nenv:\n  NCCL_NET: IB\n", "standard input:2: expected NAME=VALUE"),
        ('A=1\n\nNCCL_NET="IB\n', "standard input:3: a quote is never closed"),
        ("NCCL_NET=\u201cIB\u201d\n", "typographic quote"),
        ('{"NCCL_NET": "I', "invalid JSON: parse error at line"),
        ('{"a": {"NCCL_NET": "IB"}, "b": {"NCCL_NET": "Socket"}}', "ambiguous"),
        ("[" * 5000 + "]" * 5000, "nested too deeply"),
    ],
    ids=lambda value: value[:20],
)
def test_a_manifest_that_cannot_be_trusted_is_refused(text, message):
    doctor("launch", "--env-file", "-", stdin=text.encode()).assert_unusable(message)
