"""Builds the mock: one library, under the name of each that the CUDA provider loads."""

import os
import re
import subprocess
from collections import defaultdict
from pathlib import Path

HERE = Path(__file__).parent
PACKAGES = HERE.parents[2] / "build" / "cuda"  # `make cuda-packages` fills it
TOOLKIT = PACKAGES / "toolkit" / "nvidia" / "cu13"
PROVIDER = PACKAGES / "provider" / "onnxruntime" / "capi" / "libonnxruntime_providers_cuda.so"
RUNTIME = "libcudart.so.13"
UNVERSIONED = ("libcuda.so.1", "libcurand.so.10", "libcudnn.so", "libcudnn.so.9")

# Of the functions that have no hand-written mock, those that compute, and those that give a handle.
_LAUNCHES = re.compile(r"[gG]emm|geam|LtMatmul$|Transform$|Forward$|ReduceTensor$|AddTensor|Execute$")
_CREATES = re.compile(r"cudnnCreate|cublas\w*Create")


def build(directory):
    """Compile the mock into `directory`, and return that."""
    include = f"-I{TOOLKIT / 'include'}"
    _run("g++", "-std=c++20", "-O1", "-fPIC", "-Wall", "-c", include, *HERE.glob("*.cc"), cwd=directory)
    written = set(_run("nm", "--defined-only", "-j", *directory.glob("*.o")).split())
    imports = _imports()
    names = {name for symbols in imports.values() for name in symbols} - written
    (directory / "generated.c").write_text(
        "void mock_library_launch(const char*);\n" + "\n".join(map(_definition, sorted(names)))
    )
    versioned = {library: symbols for library, symbols in imports.items() if library}
    (directory / "versions.map").write_text(
        "\n".join(f"{library} {{ global: {'; '.join(symbols)}; }};" for library, symbols in versioned.items())
    )
    sources = [*directory.glob("*.o"), "-x", "c", "generated.c"]
    options = f"-Wl,-soname,{RUNTIME},--version-script=versions.map"
    _run("g++", "-shared", "-fPIC", *sources, options, "-o", RUNTIME, cwd=directory)
    for library in {*versioned, *UNVERSIONED} - {RUNTIME}:
        (directory / library).symlink_to(RUNTIME)
    return directory


def environment(directory, capability=90):
    """For a process that imports onnxruntime-gpu, and finds the mock that was built in `directory`."""
    return os.environ | {
        "PYTHONPATH": os.pathsep.join([str(PACKAGES / "provider"), str(HERE.parent)]),
        "LD_LIBRARY_PATH": str(directory),
        "MOCK_CUDA_CAPABILITY": str(capability),
        "ORT_ENABLE_CUDNN_FLASH_ATTENTION": "0",  # it would need results from a real cuDNN
    }


def _imports():
    """NVIDIA's functions that the provider calls, by the library that must define them, if it names one."""
    imports = defaultdict(list)
    for symbol in _run("nm", "--dynamic", "--undefined-only", "-j", PROVIDER).split():
        name, _, library = symbol.partition("@")
        if name.lstrip("_").startswith("cu"):
            imports[library].append(name)
    imports[RUNTIME].append("__cudaInitModule")  # qmoe's CUDA library calls it too
    # cuDNN is opened at run time, so its functions are only strings in the provider.
    imports[""] += _run("grep", "-aoP", r"(?<=\x00)cudnn[A-Z]\w+(?=\x00)", PROVIDER).split()
    return imports


def _definition(name):
    if _CREATES.match(name):
        return f"int {name}(void** handle) {{ *handle = handle; return 0; }}"
    if name.startswith("cudnnGetReduction"):
        return f"int {name}(void* a, void* b, void* c, void* d, long* bytes) {{ *bytes = 256; return 0; }}"
    launch = f'mock_library_launch("{name}");' if _LAUNCHES.search(name) else ""
    return f"int {name}() {{ {launch} return 0; }}"


def _run(*command, cwd=None):
    environment = os.environ | {"LC_ALL": "C"}
    return subprocess.run(
        command, cwd=cwd, env=environment, check=True, stdout=subprocess.PIPE, text=True
    ).stdout
