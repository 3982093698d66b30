"""Faults that cost teams days. Each test fails the broken stack, and passes the mended one."""

import sample_logs
from doctor_cli import doctor
from standins import (
    NEW_COMMIT,
    SITE,
    aws_ofi,
    build,
    efa_image,
    efa_node,
    ldconfig,
    nccl,
    plugin,
    populate,
    rccl,
    rocm_image,
    write,
)

USE_OFI = ("--env", "NCCL_NET_PLUGIN=ofi")


def test_pytorch_maps_a_third_stock_copy(tmp_path):
    root = rocm_image(tmp_path, system=rccl(NEW_COMMIT), bundled=rccl(NEW_COMMIT), wheel=rccl())
    stock = f"/{SITE}/_rocm_sdk_libraries/lib/librccl.so.1"
    doctor("libs", "--root", root).assert_fails("libs.shadowed")
    broken = doctor("libs", "--root", root, "--expect-commit", NEW_COMMIT)
    broken.assert_fails("libs.shadowed", "libs.commit-mismatch")
    assert (broken.resolution["path"], broken.resolution["rule"]) == (stock, "wheel-preload")
    assert stock in broken.evidence("libs.commit-mismatch")

    write(root / stock[1:], rccl(NEW_COMMIT))
    doctor("libs", "--root", root, "--expect-commit", NEW_COMMIT, "--strict").assert_passes()


def test_the_preset_anp_plugin_meets_a_replaced_rccl(tmp_path):
    anp = plugin(texts=["RCCL-ANP"], net=[10])
    root = populate(tmp_path / "image", {"usr/lib/librccl.so.1": rccl(), "usr/lib/librccl-anp.so": anp})
    preset = ("--root", root, "--env", "NCCL_NET_PLUGIN=librccl-anp.so")
    doctor("libs", *preset).assert_passes()

    candidate = write(tmp_path / "librccl.so.1", rccl(NEW_COMMIT))
    doctor("overlay", candidate, "--apply", *preset).assert_fails("env.anp-with-replaced-rccl")
    broken = doctor("libs", *preset)
    broken.assert_fails("env.anp-with-replaced-rccl")
    assert broken.resolution["plugins"]["net"]["abi"] == 10, "matching symbols are no proof"
    doctor("launch", *preset).assert_fails("env.anp-with-replaced-rccl")

    doctor("libs", "--root", root, "--env", "NCCL_NET_PLUGIN=none", "--strict").assert_passes()


def test_the_global_batch_does_not_divide():
    job = ("launch", "--nodes", 3, "--gpus-per-node", 8, "--micro-batch", 4, "--global-batch")
    broken = doctor(*job, 512)
    broken.assert_fails("launch.batch-indivisible")
    assert (broken["launch"]["valid_below"], broken["launch"]["valid_above"]) == (480, 576)

    doctor(*job, 576).assert_passes()


def test_the_plugin_lacks_gin_14(tmp_path):
    gate = ("libs", "--root", tmp_path, *USE_OFI, "--require", "gin:14")
    efa_image(tmp_path, aws_ofi("1.20.0"))
    broken = doctor(*gate)
    broken.assert_fails("plugin.requirement-unmet")
    assert broken.resolution["plugins"]["gin"]["abi"] == 13

    efa_image(tmp_path, aws_ofi("1.21.1"))
    mended = doctor(*gate, "--strict")
    mended.assert_passes()
    assert [mended.resolution["plugins"][kind]["abi"] for kind in ("net", "gin", "tuner")] == [12, 14, 6]


def test_the_plugin_has_gin_14_but_no_net_abi_in_range(tmp_path):
    efa_image(tmp_path, aws_ofi("1.21.1", net=(4, 5, 13)))
    broken = doctor("libs", "--root", tmp_path, *USE_OFI, "--require", "gin:14")
    broken.assert_fails("plugin.abi-mismatch", "plugin.requirement-unmet")
    assert "exports net v4-5, 13" in broken.evidence("plugin.abi-mismatch")
    assert "probes net v6-12" in broken.evidence("plugin.abi-mismatch")


def test_two_plugins_of_one_name_are_in_ld_so_conf(tmp_path):
    installer, source = (
        "/opt/amazon/ofi-nccl/lib/libnccl-net-ofi.so",
        "/opt/aws-ofi-nccl/lib/libnccl-net-ofi.so",
    )
    files = {
        "usr/lib/libnccl.so.2": nccl(),
        "usr/lib/libgdrapi.so": build(""),
        installer[1:]: aws_ofi("1.20.0"),
        source[1:]: aws_ofi("1.21.1"),
        "etc/ld.so.conf": "include /etc/ld.so.conf.d/*.conf\n",
        "etc/ld.so.conf.d/100_ofinccl.conf": "/opt/amazon/ofi-nccl/lib\n",
        "etc/ld.so.conf.d/aws-ofi-nccl.conf": "/opt/aws-ofi-nccl/lib\n",
    }
    ldconfig(populate(tmp_path, files))
    by_path = doctor("libs", "--root", tmp_path, "--env", f"NCCL_NET_PLUGIN={source}")
    by_path.assert_fails("plugin.duplicate")
    assert installer in by_path.evidence("plugin.duplicate")
    by_name = doctor("libs", "--root", tmp_path, *USE_OFI)
    by_name.assert_fails("plugin.duplicate")
    assert [by_name.resolution["plugins"][kind]["path"] for kind in ("net", "tuner")] == [installer] * 2

    (tmp_path / installer[1:]).unlink()
    ldconfig(tmp_path)
    mended = doctor("libs", "--root", tmp_path, *USE_OFI, "--strict")
    mended.assert_passes()
    assert mended.resolution["plugins"]["tuner"]["path"] == source


def test_the_image_is_right_but_the_node_is_not(tmp_path):
    def check(name, **node):
        root = efa_image(efa_node(tmp_path / name, **node), aws_ofi())
        write(root / "usr/lib/libibverbs.so.1", build("", soname="libibverbs.so.1"))
        doctor("libs", "--root", root, *USE_OFI, "--require", "gin:14").assert_passes()
        return doctor("node", "--root", root, "--require", "efa-gda", "--strict")

    broken = check("broken", driver="3.1.0g", gdrdrv=None)
    broken.assert_fails("node.efa-driver-old", "node.gdrdrv-missing")
    assert {finding["where"] for finding in broken["findings"]} == {"host"}

    check("mended").assert_passes()


def test_a_plugin_fails_quietly_and_the_job_runs_over_tcp(tmp_path):
    efa_image(tmp_path, aws_ofi(needs=("libfabric.so.1",)))
    image = doctor("libs", "--root", tmp_path, *USE_OFI)
    image.assert_fails("plugin.load-failed")
    assert "needs libfabric.so.1, which is not found" in image.evidence("plugin.load-failed")
    log = sample_logs.read(sample_logs.plugin_fell_back())
    log.assert_fails("log.plugin-failed", "log.socket-fallback")
    assert "libfabric.so.1" in log.evidence("log.plugin-failed")

    write(tmp_path / "usr/lib/libfabric.so.1", build("", soname="libfabric.so.1"))
    doctor("libs", "--root", tmp_path, *USE_OFI, "--strict").assert_passes()
    sample_logs.read(sample_logs.healthy(), "--strict").assert_passes()


def test_ranks_finalize_in_different_orders():
    broken = sample_logs.read(sample_logs.teardown(grouped=False))
    broken.assert_fails("log.teardown-deadlock")
    assert [(wait["waiting"], wait["waited_for"]) for wait in broken["log"]["waits"]] == [
        (["rank 0 (gpu-0:400)"], ["rank 1 (gpu-0:401)"]),
        (["rank 1 (gpu-0:401)"], ["rank 0 (gpu-0:400)"]),
    ]

    sample_logs.read(sample_logs.teardown(grouped=True), "--complete", "--strict").assert_passes()
