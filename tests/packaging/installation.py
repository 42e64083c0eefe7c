"""Installs the build under test, and builds programs against it as another project would."""

import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest

REPOSITORY = Path(__file__).resolve().parents[2]
LIBRARY = Path(os.environ.get("STEPFUSE_LIBRARY", REPOSITORY / "build/lib/libstepfuse.so"))
TRAINER = Path(os.environ.get("STEPFUSE_TRAIN", REPOSITORY / "build/bin/stepfuse-train"))
BUILD = LIBRARY.absolute().parents[1]

STRICT = ["-Wall", "-Wextra", "-Werror", "-pedantic-errors"]

# Whatever could lead a program back to the checkout.
_LEADS = ("STEPFUSE_", "PYTHON", "LD_LIBRARY_PATH", "CMAKE_ARGS")


def attempt(*command, cwd, **variables):
    clean = {name: value for name, value in os.environ.items() if not name.startswith(_LEADS)}
    environment = clean | {"OMP_NUM_THREADS": "2", "OMP_WAIT_POLICY": "passive"} | variables
    return subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, check=False
    )


def run(*command, cwd, **variables):
    """The output of a command that must succeed."""
    result = attempt(*command, cwd=cwd, **variables)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def install(folder):
    """Returns the prefix, moved after installing so that no absolute path can work."""
    if not (BUILD / "cmake_install.cmake").exists():
        pytest.skip(f"{LIBRARY} is not in a CMake build folder")
    run("cmake", "--install", BUILD, "--prefix", folder / "installed", cwd=folder)
    return (folder / "installed").rename(folder / "moved")


def build_with_cmake(project, prefix, folder):
    """Returns the build folder."""
    shutil.copytree(project, folder / "source")
    flags = [f"-DCMAKE_{language}_FLAGS={shlex.join(STRICT)}" for language in ("C", "CXX")]
    run(
        "cmake",
        "-GNinja",
        "-Ssource",
        "-Bbuild",
        f"-DCMAKE_PREFIX_PATH={prefix}",
        *flags,
        cwd=folder,
    )
    run("cmake", "--build", "build", cwd=folder)
    return folder / "build"


def pkg_config(prefix, *options):
    if not shutil.which("pkg-config"):
        pytest.skip("there is no pkg-config")
    [description] = prefix.rglob("stepfuse.pc")
    path = str(description.parent)
    return shlex.split(run("pkg-config", *options, "stepfuse", cwd=prefix, PKG_CONFIG_PATH=path))


def build_with_pkg_config(source, prefix, folder):
    """Returns the program."""
    compiler = ["cc", "-std=c99"] if source.suffix == ".c" else ["c++", "-std=c++11"]
    flags = pkg_config(prefix, "--cflags", "--libs")
    [libdir] = pkg_config(prefix, "--variable=libdir")
    run(*compiler, *STRICT, source, *flags, f"-Wl,-rpath,{libdir}", "-o", "program", cwd=folder)
    return folder / "program"


def loaded_libraries(program):
    """Where the dynamic linker finds each library that the program needs in order to start."""
    lines = map(str.split, run("ldd", program, cwd=program.parent).splitlines())
    return {words[0]: Path(words[2]).resolve() for words in lines if words[1] == "=>"}
