"""Nodes, as trees of the files that the kernel would show."""

import shutil

import pytest
from doctor_cli import doctor
from standins import efa_node, populate

PORT = "sys/class/infiniband/rdmap85s0/ports/1"
SMALL_LIMIT = {
    "proc/self/limits": "Max locked memory         8388608              unlimited            bytes\n"
}


def test_a_sound_node_is_described(tmp_path):
    report = doctor("node", "--root", efa_node(tmp_path), "--require", "efa-gda", "--strict")
    report.assert_passes()
    assert report["node"]["modules"]["efa"] == {"loaded": True, "version": "3.3.0g"}
    (port,) = report["node"]["ports"]
    assert (port["name"], port["driver"], port["state"]) == ("rdmap85s0:1", "efa", "ACTIVE")
    assert (report["node"]["gpudirect"], report["node"]["locked_memory_bytes"]) == (["efa-p2p"], -1)


@pytest.mark.parametrize(
    ("change", "finding", "where", "fails_unasked"),
    [
        ("sys/module/nvidia", "node.gpu-driver-missing", "host", False),
        ("dev/nvidiactl", "node.gpu-not-passed", "job", False),
        ("sys/class/infiniband/rdmap85s0/device/driver", "node.rdma-missing", "host", False),
        ({f"{PORT}/state": "1: DOWN\n"}, "node.port-down", "host", True),
        ("dev/infiniband", "node.verbs-not-passed", "job", True),
        ("sys/module/efa/version", "node.efa-driver-old", "host", False),
        ({"sys/module/efa/version": "2.17.3g\n"}, "node.efa-driver-old", "host", False),
        ("dev/gdrdrv", "node.gdrdrv-not-passed", "job", False),
        ({"sys/module/gdrdrv/version": "2.4\n"}, "node.gdrdrv-old", "host", False),
        ("sys/class/infiniband/rdmap85s0/device/p2p", "node.gpudirect-missing", "host", False),
        (SMALL_LIMIT, "node.memlock-limited", "job", True),
    ],
)
def test_each_defect_says_where_its_fix_belongs(tmp_path, change, finding, where, fails_unasked):
    root = efa_node(tmp_path)
    if isinstance(change, dict):
        populate(root, change)
    elif (root / change).is_dir():
        shutil.rmtree(root / change)
    else:
        (root / change).unlink()
    report = doctor(
        "node", "--root", root, "--require", "efa-gda", "--require", "gpu", "--require", "gpudirect"
    )
    report.assert_fails(finding)
    assert report.finding(finding)["where"] == where
    assert doctor("node", "--root", root).status == int(fails_unasked)


def test_user_space_libraries_belong_in_the_image(tmp_path):
    (efa_node(tmp_path) / "usr/lib").mkdir(parents=True)
    report = doctor("node", "--root", tmp_path, "--env", "NCCL_GIN_TYPE=5")
    report.assert_fails("node.verbs-library-missing", "node.gdrcopy-library-missing")
    assert {finding["where"] for finding in report["findings"]} == {"image"}


def test_driver_versions_compare_as_numbers(tmp_path):
    root = efa_node(tmp_path, driver="3.10.0g")
    doctor("node", "--root", root, "--min-efa-driver", "3.9").assert_passes()
    doctor("node", "--root", root, "--min-efa-driver", "3.10.1").assert_fails("node.efa-driver-old")


def test_one_idle_port_among_active_ones_is_a_warning(tmp_path):
    report = doctor("node", "--root", populate(efa_node(tmp_path), {PORT[:-1] + "2/state": "1: DOWN\n"}))
    assert (report.errors, report.warnings) == (set(), {"node.port-down"})


@pytest.mark.parametrize(("kernel", "mechanisms"), [("5.11.0", []), ("6.8.0-aws", ["dma-buf"])])
def test_dma_buf_stands_in_for_a_peer_memory_module(tmp_path, kernel, mechanisms):
    files = {
        "proc/driver/nvidia/version": "NVRM version: NVIDIA Open Kernel Module for x86_64  570.86.15",
        "proc/sys/kernel/osrelease": kernel,
    }
    node = doctor("node", "--root", populate(tmp_path, files))["node"]
    assert (node["gpudirect"], node["modules"]["nvidia"]["version"]) == (mechanisms, "570.86.15")


def test_the_capability_lifts_the_limit_except_in_a_user_namespace(tmp_path):
    root = populate(efa_node(tmp_path), SMALL_LIMIT | {"proc/self/status": "CapEff:\t0000000000004000\n"})
    doctor("node", "--root", root, "--strict").assert_passes()
    populate(root, {"proc/self/uid_map": "0 1000 1\n"})
    doctor("node", "--root", root).assert_fails("node.memlock-limited")
    shutil.rmtree(root / "proc")
    assert doctor("node", "--root", root).warnings == {"node.memlock-unknown"}
