"""The crates' own tests, and how their build finds the library."""

import shutil

import pytest

from cargo_runner import CRATES, SONAME, cargo, library, write_program

PRINT_LIBRARY = """
fn main() {
    assert_eq!(unsafe { stepfuse_sys::stepfuse_abi_major() }, stepfuse_sys::STEPFUSE_ABI_MAJOR);
    print!("{}", std::fs::read_to_string("/proc/self/maps").unwrap());
}
"""


def test_cargo_test(tmp_path):
    settings = {
        # Without this, a stable rustdoc accepts a compile_fail example whatever its error is.
        "RUSTC_BOOTSTRAP": 1,
        # Older versions of cargo do not set the loader's path for doctests.
        "RUSTDOCFLAGS": f"-Clink-arg=-Wl,-rpath,{tmp_path}",
    }
    (tmp_path / SONAME).symlink_to(library())
    output = cargo("test", CRATES, "--locked", **settings).stdout
    assert "Manual" in output
    assert "compile fail" in output


@pytest.fixture
def run_with_copy_of_sys_crate(tmp_path):
    """The copy's repository is `tmp_path`, and no installed library can be seen."""
    crate = shutil.copytree(CRATES / "stepfuse-sys", tmp_path / "bindings/rust/stepfuse-sys")
    program = write_program(tmp_path / "program", "program", PRINT_LIBRARY, crate)
    isolated = {
        "CARGO_TARGET_DIR": tmp_path / "target",
        "STEPFUSE_LIBRARY": None,
        "LD_LIBRARY_PATH": None,
        "PKG_CONFIG_PATH": None,
        "PKG_CONFIG_LIBDIR": tmp_path / "nothing",
    }
    return lambda **settings: cargo("run", program, check=False, **isolated | settings)


def test_takes_the_setting_then_pkg_config_then_the_repository(
    run_with_copy_of_sys_crate, tmp_path
):
    if not shutil.which("pkg-config"):
        pytest.skip("needs pkg-config")
    built, installed = tmp_path / "build/lib", tmp_path / "a prefix/lib"
    for folder in built, installed:
        folder.mkdir(parents=True)
        shutil.copy(library(), folder / SONAME)
    (installed / "stepfuse.pc").write_text(
        "libdir=${pcfiledir}\nName: stepfuse\nDescription:\nVersion: 0\n"
    )

    for expected, settings in [
        (built, {}),
        (installed, {"PKG_CONFIG_PATH": installed}),
        (library(), {"PKG_CONFIG_PATH": installed, "STEPFUSE_LIBRARY": library()}),
    ]:
        result = run_with_copy_of_sys_crate(**settings)
        assert result.returncode == 0, result.stderr
        assert str(expected) in result.stdout


def test_says_how_to_supply_a_library_that_it_cannot_find(run_with_copy_of_sys_crate, tmp_path):
    result = run_with_copy_of_sys_crate()
    assert result.returncode != 0
    assert f"cannot find {SONAME}. Set STEPFUSE_LIBRARY" in result.stderr

    result = run_with_copy_of_sys_crate(STEPFUSE_LIBRARY=tmp_path / "missing.so")
    assert result.returncode != 0
    assert f"STEPFUSE_LIBRARY is {tmp_path / 'missing.so'}, expected" in result.stderr
