"""Installs build/dev, moves the result, and builds separate projects against it without a CUDA toolkit."""

import re
import shutil

import pytest
from stranger import ROOT, environment, libraries_beyond_the_runtime, run

# Token 0 is half of expert 0's x2 and half of expert 1's x3. Token 1 goes to expert 1 alone.
ROUND_TRIP = ["rank 0 got 2 rows: 2.5 5 7.5, 12 15 18", "rank 1 got 4 rows: 2.5 5 7.5, 12 15 18"]

CATCHES_AN_ERROR = """
int main() {
  try {
    moeferry::Exchange(moeferry::Group::threads(1).front(), {.hidden = -1});
  } catch (const moeferry::InvalidArgument& error) {
    return error.status() == moeferry::Status::kInvalidArgument ? 0 : 1;
  }
  return 2;
}
"""


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    home = tmp_path_factory.mktemp("home")
    run("cmake", "--install", ROOT / "build/dev", "--prefix", home / "elsewhere", cwd=home)
    return (home / "elsewhere").rename(home / "moeferry")


@pytest.mark.parametrize("language", ["c", "cpp"])
def test_the_manuals_commands_build_an_example_that_makes_a_round_trip(prefix, tmp_path, language):
    shutil.copytree(ROOT / "examples" / language, tmp_path / "examples" / language)
    blocks = re.findall(r"^```(\w+)\n(.*?)^```", (ROOT / "docs/install.md").read_text(), re.M | re.S)
    (commands,) = (text for kind, text in blocks if kind == "sh" and f"-S examples/{language} " in text)
    output = run("bash", "-ec", commands, cwd=tmp_path, env=environment(toolkit=False, HOME=prefix.parent))
    assert sorted(re.findall(r"^rank .*", output, re.M)) == ROUND_TRIP


def test_each_header_stands_alone_and_errors_cross_the_library(prefix, tmp_path):
    headers = sorted(path.name for path in (ROOT / "include/moeferry").iterdir())
    for header in headers:
        (tmp_path / f"{header}.cpp").write_text(f"#include <moeferry/{header}>\n")
    with (tmp_path / "exchange.hpp.cpp").open("a") as file:
        file.write(CATCHES_AN_ERROR)
    (manual,) = re.findall(r"^```cmake\n(.*?)^```", (ROOT / "docs/install.md").read_text(), re.M | re.S)
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.22)
        project(headers LANGUAGES CXX)
        add_executable(my_program {" ".join(f"{header}.cpp" for header in headers)})
        {manual}
        set(MPI_CXX_SKIP_MPICXX ON)
        find_package(MPI REQUIRED)
        target_link_libraries(my_program PRIVATE MPI::MPI_CXX)
    """)
    env = environment(toolkit=False)
    run("cmake", "-G", "Ninja", "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=tmp_path, env=env)
    run("cmake", "--build", "build", cwd=tmp_path, env=env)
    run(tmp_path / "build/my_program", cwd=tmp_path)


def test_nothing_points_back_at_the_source_or_needs_more_than_the_runtime(prefix):
    for file in prefix.glob("lib*/cmake/moeferry/*"):
        assert str(ROOT) not in file.read_text()
    binaries = [prefix / "bin/moeferry", *prefix.glob("lib*/libmoeferry*.so")]
    assert len(binaries) == 3
    for binary in binaries:
        assert libraries_beyond_the_runtime(binary) == [], binary
        assert str(ROOT) not in run("readelf", "--dynamic", binary, cwd=prefix)
    versions = {
        run(prefix / "bin" / name, "--version", cwd=prefix) for name in ("moeferry", "moeferry-doctor")
    }
    assert len(versions) == 1


def test_the_moved_command_finds_its_module_for_mpi(prefix):
    settings = "rmaps_base_oversubscribe=1 plm=isolated pml=ob1 btl=self,tcp"
    settings += " btl_tcp_if_include=lo oob_tcp_if_include=lo"
    env = environment(OMPI_ALLOW_RUN_AS_ROOT=1, OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1)
    env |= dict(f"OMPI_MCA_{setting}".split("=") for setting in settings.split())
    command = [prefix / "bin/moeferry", "bench", "--device=cpu", "--tokens=1", "--hidden=8", "--samples=1"]
    assert "ranks 0-1" in run("mpirun", "-n", 2, *command, cwd=prefix, env=env)


def test_the_cxx_library_exports_only_its_namespace(prefix):
    (library,) = prefix.glob("lib*/libmoeferry_cxx.so")
    names = run("nm", "--dynamic", "--defined-only", "--format=just-symbols", library, cwd=prefix).split()
    assert names
    assert [name for name in names if not re.match(r"_Z(T[ISV])?NK?8moeferry", name)] == []
