"""Small compiled libraries that carry the strings and symbols of the real ones."""

import functools
import json
import subprocess
import tempfile
from pathlib import Path

from doctor_cli import tool

SYMBOLS = {
    "net": "ncclNetPlugin_v",
    "gin": "ncclGinPlugin_v",
    "rma": "ncclRmaPlugin_v",
    "tuner": "ncclTunerPlugin_v",
    "profiler": "ncclProfiler_v",
}
STOCK_COMMIT = "aaaaaaa"
NEW_COMMIT = "bf3ebf5"
SITE = "opt/venv/lib/python3.12/site-packages"


@functools.cache
def build(source, *flags, soname=None, needs=(), program=False, arm=False):
    """The bytes of `source`, compiled. Each of `needs` is a soname, or the bytes of a library."""
    compiler = [tool("cc")]
    if arm:
        compiler = [tool("clang-22", "clang"), "--target=aarch64-linux-gnu", f"--ld-path={tool('ld.lld')}"]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        inputs = [write(folder / "source.c", source)]
        for index, need in enumerate(needs):
            content = build("", soname=need, arm=arm) if isinstance(need, str) else need
            inputs.append(write(folder / f"need{index}.so", content))
        kind = ["-Wl,--allow-shlib-undefined"] if program else ["-shared", "-fPIC", "-nostdlib"]
        naming = [f"-Wl,-soname,{soname}"] if soname else []
        command = [*compiler, *kind, *naming, "-Wl,--no-as-needed", *inputs, *flags, "-o", folder / "out"]
        subprocess.run(command, check=True)
        return (folder / "out").read_bytes()


def rpath(folders):
    return f"-Wl,--disable-new-dtags,-rpath,{folders}"


def runpath(folders):
    return f"-Wl,--enable-new-dtags,-rpath,{folders}"


def constants(*texts):
    return "".join(f"const char* text{i} = {json.dumps(text)};\n" for i, text in enumerate(texts))


def abi_names(abis):
    return [f"{SYMBOLS[kind]}{version}" for kind, versions in abis.items() for version in versions]


def nccl(
    version="2.31.2", *flags, commit=STOCK_COMMIT, probes=None, code="", soname="libnccl.so.2", **options
):
    if probes is None:
        probes = {"net": range(6, 13), "gin": (13, 14), "tuner": range(2, 7), "profiler": range(1, 7)}
    texts = ["NCCL version mismatch with %s", f"NCCL version {version}+cuda12.9"]
    texts += [f"NCCL git version main {commit}"] if commit else []
    texts += ["NET/Plugin: Failed to find ncclNetPlugin_v99 symbol.", *abi_names(probes)]
    return build(constants(*texts) + code, *flags, soname=soname, **options)


def rccl(commit=STOCK_COMMIT, *flags, code="", **options):
    probes = abi_names({"net": range(6, 11), "tuner": range(2, 5)})
    texts = ["RCCL version : 2.27.7", f"HEAD:{commit}" if commit else "Unknown ", *probes]
    return build(constants(*texts) + code, *flags, soname="librccl.so.1", **options)


def plugin(*flags, texts=(), code="", soname=None, needs=(), arm=False, **abis):
    tables = "".join(f"char {name}[8] = {{1}};\n" for name in abi_names(abis))
    return build(tables + constants(*texts) + code, *flags, soname=soname, needs=needs, arm=arm)


def aws_ofi(version="1.21.1", net=range(4, 13), **options):
    gin = (11, 13) if version < "1.21" else (11, 13, 14)
    texts = [f"NET/OFI Initializing aws-ofi-nccl {version}", "libgdrapi.so"]
    return plugin(texts=texts, net=net, gin=gin, tuner=(2, 3, 6), soname="libnccl-net-ofi.so", **options)


def write(path, content=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    path.chmod(0o755)
    return path


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)


def populate(root, files):
    for path, content in files.items():
        write(root / path, content)
    return root


def ldconfig(root, *flags):
    (root / "etc").mkdir(exist_ok=True)
    subprocess.run([tool("ldconfig"), "-r", root, *flags], check=True, capture_output=True)


def efa_image(root, net_plugin):
    files = {"usr/lib/libnccl.so.2": nccl(), "usr/lib/libnccl-net-ofi.so": net_plugin}
    return populate(root, files | {"usr/lib/libgdrapi.so": build("", soname="libgdrapi.so.2")})


def rocm_image(root, system, bundled, wheel):
    """PyTorch on the ROCm runtime wheels: three copies of RCCL, of which the wheel's is preloaded."""
    backend = build("", rpath("$ORIGIN"), soname="libtorch_hip.so", needs=("librccl.so.1",))
    files = {
        "opt/rocm/lib/librccl.so.1.0": system,
        f"{SITE}/torch/__init__.py": "from . import _rocm_init\n",
        f"{SITE}/torch/_rocm_init.py": "rocm_sdk.initialize_process(preload_shortnames=['rccl'])\n",
        f"{SITE}/torch/lib/libtorch_hip.so": backend,
        f"{SITE}/torch/lib/librccl.so.1": bundled,
        f"{SITE}/_rocm_sdk_libraries/lib/librccl.so.1": wheel,
    }
    link(root / "opt/rocm/lib/librccl.so.1", "librccl.so.1.0")
    return populate(root, files)


def efa_node(root, driver="3.3.0g", gdrdrv="2.5"):
    device = "sys/class/infiniband/rdmap85s0"
    link(root / device / "device/driver", "../../../bus/pci/drivers/efa")
    files = {
        "sys/module/nvidia/version": "580.65.06\n",
        "sys/module/efa/version": driver + "\n",
        f"{device}/device/p2p": "NVIDIA\n",
        f"{device}/ports/1/state": "4: ACTIVE\n",
        f"{device}/ports/1/phys_state": "5: LinkUp\n",
        f"{device}/ports/1/hw_counters/tx_bytes": "1000\n",
        f"{device}/ports/1/hw_counters/rx_bytes": "2000\n",
        f"{device}/ports/1/hw_counters/rx_drops": "7\n",
        "sys/class/infiniband_verbs/uverbs0/ibdev": "rdmap85s0\n",
        "dev/infiniband/uverbs0": "",
        "dev/nvidiactl": "",
        "proc/self/limits": "Max locked memory         unlimited            unlimited            bytes\n",
    }
    if gdrdrv:
        files |= {"sys/module/gdrdrv/version": gdrdrv + "\n", "dev/gdrdrv": ""}
    return populate(root, files)
