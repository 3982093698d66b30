"""The doctor's predictions, held against what the real loader does with the same files."""

import itertools
import os
import platform
import re
import subprocess
import sys
from pathlib import Path

import pytest
from doctor_cli import BARE_ENVIRONMENT, doctor, tool
from standins import build, ldconfig, link, nccl, plugin, populate, rpath, runpath, write

MAIN = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
int main(int count, char** arguments) {
  void* (*open_plugin)(const char*) = dlsym(RTLD_DEFAULT, "open_plugin");
  void* plugin = count > 1 ? open_plugin(arguments[1]) : NULL;
  if (count > 1 && !plugin) return 1;
  Dl_info info;
  dladdr(plugin ? dlsym(plugin, "ncclNetPlugin_v10") : (void*)open_plugin, &info);
  puts(info.dli_fname);
}
"""
OPENER = "void* dlopen(const char*, int); void* open_plugin(const char* name) { return dlopen(name, 2); }"
TAGS = {"none": lambda folder: "-O0", "rpath": rpath, "runpath": runpath}
OTHER_MACHINE = 62 if platform.machine() == "aarch64" else 183


def library(*flags):
    return nccl("2.31.2", *flags, code=OPENER, needs=("libc.so.6",))


def program(*flags, needs=("libnccl.so.2",)):
    return build(MAIN, "-ldl", *flags, needs=needs, program=True)


def really_loaded(command, env, cwd=None):
    result = subprocess.run(command, env=BARE_ENVIRONMENT | env, cwd=cwd, capture_output=True, text=True)
    return result.stdout.strip() or None


def compare(folder, env=None, plugin_name=None):
    """The path that the loader takes, having checked that the doctor names the same."""
    env = {name: str(value) for name, value in (env or {}).items()}
    actual = really_loaded([folder / "bin/job", *([plugin_name] if plugin_name else [])], env, folder)
    actual = actual and os.path.realpath(folder / actual)
    report = doctor("libs", "--for", folder / "bin/job", "--search", folder, "--no-hash", env=env, cwd=folder)
    predicted = report.resolution["plugins"]["net"]["path"] if plugin_name else report.resolution["path"]
    if actual is None or actual.startswith(str(folder)):
        assert predicted == actual, report.json
    return actual and os.path.relpath(actual, folder)


@pytest.mark.parametrize(("program_tag", "framework_tag"), list(itertools.product(TAGS, TAGS)))
def test_every_order_of_rpath_runpath_and_library_path(tmp_path, program_tag, framework_tag):
    # A name of its own keeps any NCCL that is installed on this machine out of the search.
    name = "libnccl.so.77"
    framework = build("", TAGS[framework_tag]("$ORIGIN/../b"), soname="$ORIGIN/../fw/libfw.so", needs=(name,))
    write(tmp_path / "fw/libfw.so", framework)
    write(tmp_path / "bin/job", program(TAGS[program_tag]("$ORIGIN/../a"), needs=(framework,)))
    winners = set()
    for present in itertools.product((False, True), repeat=3):
        for folder, is_present in zip("abc", present, strict=True):
            copy = write(tmp_path / folder / name, nccl(code=OPENER, soname=name, needs=("libc.so.6",)))
            if not is_present:
                copy.unlink()
        winners.add(compare(tmp_path, {"LD_LIBRARY_PATH": tmp_path / "c"}))
    assert {None, f"c/{name}"} <= winners
    assert (f"a/{name}" in winners) == (program_tag == "rpath" and framework_tag != "runpath")
    assert (f"b/{name}" in winners) == (framework_tag != "none")


def test_a_preload_beats_rpath_and_a_missing_one_is_passed_over(tmp_path):
    files = {"a/libnccl.so.2": library(), "b/other.so": library(), "bin/job": program(rpath("$ORIGIN/../a"))}
    populate(tmp_path, files)
    assert compare(tmp_path, {"LD_PRELOAD": f"/absent.so {tmp_path}/b/other.so"}) == "b/other.so"
    assert compare(tmp_path, {"LD_PRELOAD": "/absent.so"}) == "a/libnccl.so.2"


def test_an_empty_element_means_the_working_folder(tmp_path):
    populate(tmp_path, {"libnccl.so.2": library(), "a/libnccl.so.2": library(), "bin/job": program()})
    assert compare(tmp_path, {"LD_LIBRARY_PATH": "/absent::a"}) == "libnccl.so.2"
    assert compare(tmp_path, {"LD_LIBRARY_PATH": "/absent;a"}) == "a/libnccl.so.2"


def test_another_machine_is_skipped_but_a_file_that_is_no_library_ends_the_search(tmp_path):
    foreign = library()[:18] + OTHER_MACHINE.to_bytes(2, "little") + library()[20:]
    populate(tmp_path, {"a/libnccl.so.2": foreign, "b/libnccl.so.2": library(), "bin/job": program()})
    assert compare(tmp_path, {"LD_LIBRARY_PATH": "a:b"}) == "b/libnccl.so.2"
    write(tmp_path / "a/libnccl.so.2", "not a library\n" * 100)
    assert compare(tmp_path, {"LD_LIBRARY_PATH": "a:b"}) is None


def test_hardware_capability_folders_come_first(tmp_path):
    variant = "a/glibc-hwcaps/x86-64-v2/libnccl.so.2"
    populate(tmp_path, {"a/libnccl.so.2": library(), variant: library(), "bin/job": program()})
    expected = variant if platform.machine() == "x86_64" else "a/libnccl.so.2"
    assert compare(tmp_path, {"LD_LIBRARY_PATH": "a"}) == expected


def test_the_origin_of_a_library_is_its_link_s_folder(tmp_path):
    net = plugin(net=[10])
    files = {"real/libnccl.so.2.31": library(rpath("$ORIGIN")), "bin/job": program()}
    populate(tmp_path, files | {"real/libnccl-net.so": net, "linked/libnccl-net.so": net})
    link(tmp_path / "linked/libnccl.so.2", "../real/libnccl.so.2.31")
    assert compare(tmp_path, {"LD_LIBRARY_PATH": "linked:real"}, "libnccl-net.so") == "linked/libnccl-net.so"


def test_a_plugin_is_searched_with_nccl_s_rpath_but_its_dependencies_are_not(tmp_path):
    files = {
        "bin/job": program(runpath("$ORIGIN/../a")),
        "a/libnccl.so.2": library(rpath("$ORIGIN")),
        "a/libnccl-net.so": plugin(net=[10], needs=("libwire.so.1",)),
        "a/libwire.so.1": build("", soname="libwire.so.1"),
        "b/libwire.so.1": build("", soname="libwire.so.1"),
        "b/libnccl-net.so": plugin(net=[10]),
    }
    populate(tmp_path, files)
    assert compare(tmp_path, {}, "libnccl-net.so") is None
    assert compare(tmp_path, {"LD_LIBRARY_PATH": "b"}, "libnccl-net.so") == "a/libnccl-net.so"


@pytest.mark.parametrize(
    ("symbol", "version", "loads"),
    [("wire", "WIRE_2", True), ("wire", "WIRE_1", False), ("other", "WIRE_2", False)],
)
def test_a_missing_symbol_or_version_rejects_a_plugin(tmp_path, symbol, version, loads):
    def wire(symbol, version):
        script = write(tmp_path / f"{version}.map", f"{version} {{ global: *; }};")
        return build(f"int {symbol};", f"-Wl,--version-script={script}", soname="libwire.so.1")

    net = plugin(net=[10], code="extern int wire; int* uses = &wire;", needs=(wire("wire", "WIRE_2"),))
    files = {"a/libnccl.so.2": library(), "a/libnccl-net.so": net, "a/libwire.so.1": wire(symbol, version)}
    populate(tmp_path, files | {"bin/job": program()})
    assert (compare(tmp_path, {"LD_LIBRARY_PATH": "a"}, "libnccl-net.so") is not None) == loads


@pytest.mark.parametrize("cache_format", ["new", "compat", "old"])
def test_the_cache_the_default_folders_and_ld_so_preload_in_a_chroot(tmp_path, cache_format):
    runtime = re.findall(r"(/\S+) \(0x", subprocess.check_output(["ldd", "/bin/true"], text=True))
    populate(tmp_path, {path[1:]: Path(path).read_bytes() for path in runtime})
    default = str(Path(next(path for path in runtime if "libc.so" in path)).with_name("libnccl.so.2"))
    copies = ["/opt/z/libnccl.so.2", "/opt/a/libnccl.so.2", default]
    populate(tmp_path, {path[1:]: library() for path in copies} | {"job": program()})
    write(tmp_path / "etc/ld.so.conf", "include ld.so.conf.d/*.conf\n")
    populate(tmp_path / "etc/ld.so.conf.d", {"1.conf": "/opt/z # first\n", "2.conf": "/opt/a\n"})
    enter = [tool("chroot"), tmp_path, "/job"]
    if os.geteuid() != 0:
        enter = [tool("unshare"), "--map-root-user", *enter]

    def check(expected, rule, stale):
        report = doctor("libs", "--root", tmp_path, "--for", "/job")
        assert report.resolution["path"] == really_loaded(enter, {}) == expected
        assert (report.resolution["rule"], "libs.cache-stale" in report.warnings) == (rule, stale)

    check(default, "default-folder", stale=True)
    ldconfig(tmp_path, "-c", cache_format)
    check(copies[0], "ld-so-cache", stale=False)
    (tmp_path / copies[0][1:]).unlink()
    check(default, "default-folder", stale=True)
    write(tmp_path / "etc/ld.so.preload", copies[1] + "\n")
    check(copies[1], "ld-so-preload", stale=True)


@pytest.mark.parametrize(("preloads", "winner"), [(True, "nvidia/nccl/lib"), (False, "elsewhere")])
def test_a_wheel_s_preload_beats_the_library_path_in_a_real_interpreter(tmp_path, preloads, winner):
    source = f"""
import ctypes, os
here = os.path.dirname(__file__)
preload = lambda: ctypes.CDLL(here + "/../nvidia/nccl/lib/libnccl.so.2")
_preload_cuda_deps = preload
{"_preload_cuda_deps()" if preloads else ""}
ctypes.CDLL(here + "/lib/libtorch_cuda.so")
print(*{{line.split()[-1] for line in open("/proc/self/maps") if "libnccl" in line}})
"""
    backend = build("", runpath("$ORIGIN/../../nvidia/nccl/lib"), needs=("libnccl.so.2",))
    files = {"nvidia/nccl/lib/libnccl.so.2": library(), "elsewhere/libnccl.so.2": library()}
    populate(tmp_path, files | {"torch/__init__.py": source, "torch/lib/libtorch_cuda.so": backend})
    script = write(tmp_path / "train.py", f"#!{sys.executable}\nimport torch\n")
    env = {"PYTHONPATH": str(tmp_path), "LD_LIBRARY_PATH": str(tmp_path / "elsewhere")}
    report = doctor("libs", "--for", script, "--search", tmp_path, "--no-hash", env=env)
    assert report.resolution["path"] == really_loaded([script], env) == f"{tmp_path}/{winner}/libnccl.so.2"
