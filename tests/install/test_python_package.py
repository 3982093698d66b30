"""Builds from a copy of the tree, and installs into empty environments. It needs a package index."""

import json
import os
import shutil
import sys
import sysconfig
import zipfile
from dataclasses import dataclass
from pathlib import Path

import pytest
from stranger import HAS_NVCC, ROOT, environment, libraries_beyond_the_runtime, run

PIP = [sys.executable, "-m", "pip", "--quiet"]


@dataclass
class Installation:
    folder: Path
    has_cuda: bool

    def install(self, *arguments, env=None):
        run(
            *PIP,
            "--python",
            self.folder / "bin/python",
            "install",
            "--no-compile",
            *arguments,
            cwd=self.folder,
            env=env,
        )

    def run(self, program, *arguments, **options):
        return run(self.folder / "bin" / program, *arguments, cwd=self.folder, **options)

    @property
    def packages(self):
        return next(self.folder.glob("lib/python*/site-packages"))


def empty_environment(python, folder, has_cuda):
    run(python, "-m", "venv", "--without-pip", folder, cwd=folder)
    return Installation(folder, has_cuda)


def building_under(folder, toolkit):
    """With the compiler, flags and relative paths of build/dev, ccache has most objects already."""
    variables = {"CC": "cc", "CXX": "c++", "CMAKE_ARGS": os.environ.get("CMAKE_FLAGS", "")}
    variables |= {"TMPDIR": folder, "CCACHE_BASEDIR": folder, "SKBUILD_BUILD_DIR": "build/wheel"}
    variables |= {
        "CMAKE_CXX_COMPILER_LAUNCHER": "ccache",
        "CMAKE_CUDA_COMPILER_LAUNCHER": "env;CCACHE_DEPEND=1;ccache",
    }
    return environment(toolkit, **variables)


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree, with what is not committed yet, as a repository of its own."""
    copy = tmp_path_factory.mktemp("repository")
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).splitlines():
        if (ROOT / name).exists():
            (copy / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy2(ROOT / name, copy / name)
    git = [
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
        "-c",
        "commit.gpgsign=false",
    ]
    for command in (["init"], ["add", "--all"], ["commit", "--message=Copy"]):
        run(*git, *command, cwd=copy)
    return copy


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    env = building_under(repository, toolkit=True)
    # CI's headers for GIN. ccache compares nvcc's -isystem= as written, so CMAKE_ARGS names the original. But
    # it looks for the files by their relative paths.
    if (ROOT / "build/nccl").exists():
        shutil.copytree(ROOT / "build/nccl", repository / "build/nccl")
    run(*PIP, "wheel", "--no-deps", "--no-build-isolation", "--wheel-dir=dist", ".", cwd=repository, env=env)
    return next(repository.glob("dist/moeferry-*.whl"))


@pytest.fixture(scope="module")
def from_wheel(wheel, tmp_path_factory):
    installation = empty_environment(sys.executable, tmp_path_factory.mktemp("from_wheel"), HAS_NVCC)
    installation.install(wheel)
    return installation


@pytest.fixture(scope="module")
def from_git_without_toolkit(repository, tmp_path_factory):
    env = building_under(tmp_path_factory.mktemp("pip"), toolkit=False)
    if shutil.which("nvcc", path=env["PATH"]):
        env["CMAKE_ARGS"] += " -DMOEFERRY_CUDA=OFF"
    installation = empty_environment("python3", tmp_path_factory.mktemp("from_git"), has_cuda=False)
    installation.install(f"git+{repository.as_uri()}", env=env)
    return installation


@pytest.fixture(params=["from_wheel", "from_git_without_toolkit"])
def installed(request):
    return request.getfixturevalue(request.param)


def test_the_example_runs_with_numpy_alone(installed):
    assert {path.name.split("-")[0] for path in installed.packages.glob("*.dist-info")} == {
        "moeferry",
        "numpy",
    }
    assert installed.run("python", ROOT / "examples/quick_start.py").count("the output matches") == 2


def test_it_has_cuda_if_the_toolkit_was_there(installed):
    answer = installed.run("python", "-c", "import moeferry; print(moeferry.built_with_cuda())")
    assert answer == f"{installed.has_cuda}\n"


def test_the_selftest_passes(installed):
    report = json.loads(installed.run("moeferry", "selftest", "--ranks=2", "--json"))
    assert report["verdict"] == "ok" and report["checks"]


def test_the_commands_run_as_a_module_too(installed):
    assert installed.run("python", "-m", "moeferry", "--version") == installed.run("moeferry", "--version")
    installed.run("python", "-c", "import moeferry._commands")


def test_the_doctor_examines_this_machine(installed):
    """In its two halves, because the whole searches every disk."""
    for half, *options in (["libs", "--search", installed.folder], ["node"]):
        report = json.loads(installed.run("moeferry", "doctor", half, *options, "--json", statuses=(0, 1)))
        assert report["verdict"] in ("pass", "fail") and report[half]


def test_nothing_links_pytorch_nccl_mpi_or_the_driver(installed):
    binaries = [installed.folder / "bin/moeferry", *installed.packages.glob("moeferry/**/*.so")]
    assert len(binaries) > 1
    for binary in binaries:
        assert libraries_beyond_the_runtime(binary) == [], binary


def test_the_wheel_has_every_module_and_its_types_and_nothing_of_the_build(wheel, repository):
    names = {name for name in zipfile.ZipFile(wheel).namelist() if not name.endswith("/")}
    tracked = set(run("git", "ls-files", "moeferry", cwd=repository / "python").splitlines())
    assert {"moeferry/py.typed", "moeferry/_native.pyi"} <= tracked <= names
    plugin = set(run("git", "ls-files", cwd=repository / "packages/plugin").splitlines())
    for name in run("git", "ls-files", "deep_ep/*.py", cwd=repository / "packages/deep_ep").splitlines():
        plugin.add(f"_moeferry_plugin/{name}")
    assert plugin <= names
    built = {name for name in names - tracked - plugin if ".dist-info/" not in name}
    assert all(name.endswith((".so", "/scripts/moeferry")) for name in built), built


def test_the_wheel_has_the_notices_of_the_libraries_in_it(wheel):
    archive = zipfile.ZipFile(wheel)
    notices = {}
    for name in archive.namelist():
        if ".dist-info/licenses/" in name and not name.endswith("/"):
            library = name.split("/")[2]
            notices[library] = notices.get(library, "") + archive.read(name).decode(errors="replace")
    from_packages = (
        "cli11",
        "dlpack",
        "fmt",
        "icu",
        "json",
        "nanobind",
        "openssl",
        "robin_map",
        "yaml",
        "zlib",
    )
    for library in from_packages:
        assert "copyright" in notices[library].lower(), library
    # Where these were not installed by a package manager, the wheel may only be able to say so.
    for library in ["tree_sitter", "bash_grammar", *(["cuda"] if HAS_NVCC else [])]:
        assert library in notices or library in notices["NOT-FOUND.txt"]


def test_the_wheel_has_the_stable_abi_where_python_allows_it(wheel):
    stable = sys.version_info >= (3, 12) and not sysconfig.get_config_var("Py_GIL_DISABLED")
    assert ("-cp312-abi3-" in wheel.name) == stable
    modules = [name for name in zipfile.ZipFile(wheel).namelist() if name.endswith(".so")]
    assert {name.endswith(".abi3.so") for name in modules} == {stable}


def test_one_variable_chooses_its_deep_ep_over_another(from_wheel, tmp_path):
    """PyTorch comes from this interpreter's folder, which saves downloading it."""
    (tmp_path / "deep_ep.py").write_text("class Buffer: pass")
    program = f"import sys; sys.path += [{str(tmp_path)!r}, {sysconfig.get_path('platlib')!r}];"
    program += "import deep_ep; print(deep_ep.Buffer.__module__.split('.')[0])"
    assert from_wheel.run("python", "-c", program) == "deep_ep\n"
    assert from_wheel.run("python", "-c", program, env=environment(MOEFERRY_DEEP_EP=1)) == "moeferry\n"


def test_the_deep_ep_name_installs_beside_it(wheel, repository, tmp_path):
    """Into a folder for this interpreter, which saves downloading PyTorch."""
    packages = [wheel, repository / "packages/deep_ep"]
    run(
        *PIP,
        "install",
        "--no-deps",
        "--no-build-isolation",
        "--no-compile",
        "--target",
        tmp_path,
        *packages,
        cwd=tmp_path,
    )
    program = "import deep_ep, deep_ep.buffers.elastic, deep_ep.utils.envs, inspect;"
    program += "print(deep_ep.__file__, inspect.getfile(deep_ep.Buffer))"
    files = run(sys.executable, "-c", program, cwd=tmp_path).split()
    assert [Path(file).relative_to(tmp_path).parts[0] for file in files] == ["deep_ep", "moeferry"]
