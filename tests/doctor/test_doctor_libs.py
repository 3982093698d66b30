"""Identity, expectations and plugin rules."""

import base64
import hashlib

import pytest
from doctor_cli import doctor
from standins import (
    NEW_COMMIT,
    SITE,
    STOCK_COMMIT,
    aws_ofi,
    build,
    constants,
    efa_image,
    link,
    nccl,
    plugin,
    populate,
    rccl,
    rpath,
    write,
)

CORE = "usr/lib/libnccl.so.2"


def libs(root, files, *arguments, **variables):
    settings = [word for name, value in variables.items() for word in ("--env", f"{name}={value}")]
    return doctor("libs", "--root", populate(root, files), *arguments, *settings)


@pytest.mark.parametrize("style", ["gnu", "sysv"])
def test_a_copy_is_listed_with_its_identity(tmp_path, style):
    content = nccl("2.31.0a7", f"-Wl,--hash-style={style}", commit="v2.30.7-1-5-g1a2b3c4d-dirty")
    link(tmp_path / CORE, "/opt/nccl/libnccl.so.2.31.0")
    net = plugin(f"-Wl,--hash-style={style}", net=[9, 10])
    report = libs(tmp_path, {"opt/nccl/libnccl.so.2.31.0": content, "usr/lib/libnccl-net.so": net})
    found = report.libraries["/opt/nccl/libnccl.so.2.31.0"]
    assert (found["version"], found["toolkit"]) == ("2.31.0a7", "cuda12.9")
    assert (found["commit"], found["dirty"], found["links"]) == ("1a2b3c4d", True, ["/" + CORE])
    assert found["sha256"] == hashlib.sha256(content).hexdigest()
    assert found["abi"]["net"] == list(range(6, 13))
    assert report.libraries["/usr/lib/libnccl-net.so"]["abi"] == {"net": [9, 10]}


@pytest.mark.parametrize(
    ("texts", "version", "commit", "net"),
    [
        (["RCCL version 2.13.4+hip5.7", "Unknown ", "ncclNetPlugin_v6"], "2.13.4", None, [6]),
        (["RCCL version : 2.21.5", "%s:%d", "feature/x-1:9a0e6a1+"], "2.21.5", "9a0e6a1", [5, 6, 7, 8]),
    ],
)
def test_rccl_banners_and_the_table_of_abis(tmp_path, texts, version, commit, net):
    report = libs(tmp_path, {"usr/lib/librccl.so.1": build(constants(*texts), soname="librccl.so.1")})
    (found,) = report.libraries.values()
    assert (found["kind"], found["version"], found["commit"]) == ("rccl", version, commit)
    assert found["abi"]["net"] == net


def test_a_library_without_section_headers_is_identified(tmp_path):
    stripped = nccl()[:0x28] + bytes(8) + nccl()[0x30:0x3C] + bytes(4) + nccl()[0x40:]
    assert libs(tmp_path, {CORE: stripped}).libraries["/" + CORE]["version"] == "2.31.2"


def test_an_aarch64_image_is_read(tmp_path):
    folder = "usr/lib/aarch64-linux-gnu"
    files = {
        f"{folder}/libnccl.so.2": nccl(arm=True),
        f"{folder}/libnccl-net.so": aws_ofi(arm=True, needs=("libfabric.so.1",)),
        f"{folder}/libgdrapi.so": build("", arm=True),
    }
    libs(tmp_path, files).assert_fails("plugin.load-failed")
    report = libs(tmp_path, {f"{folder}/libfabric.so.1": build("", arm=True)}, "--require", "gin:14")
    report.assert_passes()
    assert {each["machine"] for each in report.libraries.values()} == {"aarch64"}


def test_an_expectation_must_hold_for_every_copy(tmp_path):
    digest = hashlib.sha256(nccl()).hexdigest()
    gate = ("--expect-version", "2.31", "--expect-commit", STOCK_COMMIT + "0123456789")
    gate += ("--expect-sha256", f"libnccl.so={digest.upper()}")
    libs(tmp_path, {CORE: nccl()}, *gate).assert_passes()
    report = libs(tmp_path, {"srv/old/libnccl.so.2.3.1.bak": nccl("2.3.1", commit=None)}, *gate)
    report.assert_fails("libs.version-mismatch", "libs.commit-mismatch", "libs.sha256-mismatch")
    assert "libs.builds-differ" in report.warnings
    libs(tmp_path, {}, *gate, "--exclude", "/srv").assert_passes()
    libs(tmp_path, {}, *gate, "--search", "/usr").assert_passes()
    libs(tmp_path, {}, "--expect-version", "2.3", "--search", "/usr").assert_fails("libs.version-mismatch")
    libs(tmp_path, {}, "--expect-sha256", f"librccl.so={digest}").assert_fails("libs.sha256-mismatch")


def test_a_requirement_must_hold_for_every_copy(tmp_path):
    efa_image(tmp_path, aws_ofi())
    old = {"srv/libnccl.so.2": nccl("2.29.3", probes={"net": [11], "gin": [11]})}
    report = libs(tmp_path, old, "--require", "gin:14", NCCL_NET_PLUGIN="ofi")
    report.assert_fails("plugin.requirement-unmet")
    assert "/srv/libnccl.so.2" in report.evidence("plugin.requirement-unmet")


def test_asking_for_efa_gda_implies_its_requirements(tmp_path):
    gda = {"NCCL_NET_PLUGIN": "ofi", "NCCL_GIN_TYPE": 5, "NCCL_SYM_GIN_KERNELS_ENABLE": 0}
    libs(efa_image(tmp_path, aws_ofi("1.20.0")), {}, **gda).assert_fails("plugin.requirement-unmet")
    libs(efa_image(tmp_path, aws_ofi()), {}, **gda).assert_passes()
    (tmp_path / "usr/lib/libgdrapi.so").unlink()
    libs(tmp_path, {}, **gda).assert_fails("plugin.gdrcopy-missing")


@pytest.mark.parametrize(
    ("version", "accepted"),
    [
        ("2.20.5", {"x"}),
        ("2.26.2", {"x", "libnccl-net-x.so", "/usr/lib/libnccl-net-x.so"}),
        ("2.27.3", {"x", "libnccl-net-x.so", "absent,x"}),
        ("2.27.5", {"x", "libnccl-net-x.so", "/usr/lib/libnccl-net-x.so", "absent,x"}),
    ],
)
def test_each_release_turns_the_variable_into_file_names_its_own_way(tmp_path, version, accepted):
    files = {CORE: nccl(version, probes={"net": [8]}), "usr/lib/libnccl-net-x.so": plugin(net=[8])}
    for value in ("x", "libnccl-net-x.so", "/usr/lib/libnccl-net-x.so", "absent,x"):
        report = libs(tmp_path, files, NCCL_NET_PLUGIN=value)
        assert report.errors == (set() if value in accepted else {"plugin.not-found"}), value


def test_the_variable_replaces_the_default_file_and_beats_the_configuration_files(tmp_path):
    def chosen(files, **variables):
        return libs(tmp_path, files, **variables).resolution["plugins"]["net"]["path"]

    plugins = {f"usr/lib/libnccl-net{name}.so": plugin(net=[10]) for name in ("", "-a", "-b", "-c", "-d")}
    assert chosen({CORE: nccl(), **plugins}) == "/usr/lib/libnccl-net.so"
    assert (
        chosen({"etc/nccl.conf": "# x\nNCCL_NET_PLUGIN=a\nNCCL_NET_PLUGIN=b\n"})
        == "/usr/lib/libnccl-net-a.so"
    )
    assert chosen({"root/.nccl.conf": "NCCL_NET_PLUGIN=b\n"}) == "/usr/lib/libnccl-net-b.so"
    assert (
        chosen({"job.conf": "NCCL_NET_PLUGIN=c"}, NCCL_CONF_FILE="/job.conf") == "/usr/lib/libnccl-net-c.so"
    )
    assert chosen({}, NCCL_NET_PLUGIN="d") == "/usr/lib/libnccl-net-d.so"
    assert chosen({}, NCCL_NET_PLUGIN="None") is None


def test_nccl_conf_with_windows_line_ends_is_as_broken_as_nccl_finds_it(tmp_path):
    report = libs(efa_image(tmp_path, aws_ofi()), {"etc/nccl.conf": "NCCL_NET_PLUGIN=ofi\r\n"})
    report.assert_fails("plugin.not-found")
    assert "env.stray-whitespace" in report.warnings


def test_a_bare_name_takes_the_tuner_to_another_copy(tmp_path):
    net = plugin(texts=["NET/OFI Initializing aws-ofi-nccl 1.21.1"], net=[12], tuner=[6])
    files = {CORE: nccl(), "opt/new/libnccl-net-ofi.so": net, "usr/lib/libnccl-net-ofi.so": aws_ofi("1.20.0")}
    report = libs(tmp_path, files, NCCL_NET_PLUGIN="/opt/new/libnccl-net-ofi.so,none")
    assert "plugin.duplicate" in report.errors
    assert report.resolution["plugins"]["net"]["path"] == "/opt/new/libnccl-net-ofi.so"
    assert report.resolution["plugins"]["tuner"]["path"] == "/usr/lib/libnccl-net-ofi.so"


def test_sibling_files_of_one_build_are_no_duplicates(tmp_path):
    siblings = {f"usr/lib/{name}": aws_ofi() for name in ("libnccl-net.so", "libnccl-tuner-ofi.so")}
    libs(efa_image(tmp_path, aws_ofi()), siblings, "--strict").assert_passes()


def test_an_installed_plugin_that_nothing_selects(tmp_path):
    assert libs(efa_image(tmp_path, aws_ofi()), {}).warnings == {"plugin.unused"}


def test_the_host_s_driver_is_not_missed_in_an_image(tmp_path):
    net = plugin(net=[10], needs=("libcuda.so.1",), code="int cuInit(); int start() { return cuInit(); }")
    libs(tmp_path, {CORE: nccl(), "usr/lib/libnccl-net.so": net}, "--require", "net").assert_passes()


def test_a_library_that_cannot_load_or_be_reached(tmp_path):
    assert libs(tmp_path, {"opt/libnccl.so.2": nccl()}).warnings == {"libs.unreachable"}
    job = {"job": build("", needs=("libnccl.so.2",))}
    libs(tmp_path, job, "--for", "/job").assert_fails("libs.not-loaded")
    libs(tmp_path, {CORE: nccl(needs=("libcudart.so.12",))}).assert_fails("libs.load-failed")
    assert "libs.unidentified" in libs(tmp_path, {CORE: build("", soname="libnccl.so.2")}).warnings


def test_pytorch_s_rpath_beats_the_library_path_and_a_preload_beats_both(tmp_path):
    wheel = f"{SITE}/nvidia/nccl/lib/libnccl.so.2"
    files = {
        "opt/venv/bin/python": build(""),
        f"{SITE}/torch/__init__.py": "",
        f"{SITE}/torch/lib/libtorch_cuda.so": build(
            "", rpath("$ORIGIN/../../nvidia/nccl/lib"), needs=(nccl(),)
        ),
        wheel: nccl(),
        "opt/new/libnccl.so.2": nccl(commit=NEW_COMMIT),
    }
    report = libs(tmp_path, files, "--for", "python", PATH="/opt/venv/bin", LD_LIBRARY_PATH="/opt/new")
    assert (report.resolution["path"], report.resolution["rule"]) == ("/" + wheel, "rpath")
    assert "libs.shadowed" in report.warnings
    preloading = {f"{SITE}/torch/__init__.py": "_preload_cuda_deps(required=False)"}
    report = libs(tmp_path, preloading, LD_PRELOAD="/opt/new/libnccl.so.2")
    assert (report.resolution["path"], report.resolution["also_mapped"]) == (
        "/opt/new/libnccl.so.2",
        ["/" + wheel],
    )
    assert "libs.two-copies-mapped" in report.warnings


def test_nccl_linked_into_pytorch_counts_as_a_copy(tmp_path):
    backend = f"{SITE}/torch/lib/libtorch_cuda.so"
    files = {backend: nccl("2.21.5", soname="libtorch_cuda.so"), CORE: nccl()}
    report = libs(tmp_path, files, "--expect-version", "2.31.2")
    report.assert_fails("libs.version-mismatch")
    assert (report.resolution["path"], report.resolution["rule"]) == ("/" + backend, "static")


def test_a_wheel_s_record_shows_that_rccl_was_copied_over(tmp_path):
    digest = base64.urlsafe_b64encode(hashlib.sha256(rccl()).digest()).rstrip(b"=").decode()
    files = {
        f"{SITE}/rocm/lib/librccl.so.1": rccl(),
        f"{SITE}/rocm/lib/librccl-net.so": plugin(texts=["RCCL-ANP"], net=[10]),
        f"{SITE}/rocm-7.dist-info/RECORD": f"rocm/lib/librccl.so.1,sha256={digest},{len(rccl())}\r\n",
    }
    stock = libs(tmp_path, files, LD_LIBRARY_PATH=f"/{SITE}/rocm/lib")
    assert (stock.errors, stock.warnings) == (set(), {"env.anp-selected"})
    write(tmp_path / SITE / "rocm/lib/librccl.so.1", rccl(NEW_COMMIT))
    libs(tmp_path, {}, LD_LIBRARY_PATH=f"/{SITE}/rocm/lib").assert_fails("env.anp-with-replaced-rccl")
    allowed = libs(tmp_path, {}, "--allow", "env.anp-with-replaced-rccl", LD_LIBRARY_PATH=f"/{SITE}/rocm/lib")
    allowed.assert_passes()
