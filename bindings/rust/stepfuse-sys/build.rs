//! Finds libstepfuse and links to it.

use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::{env, fs, io};

#[allow(dead_code, non_camel_case_types)]
#[path = "src/generated.rs"]
#[rustfmt::skip]
mod sys;

const LINKER_NAME: &str = "libstepfuse.so";

fn main() {
    // Set for builds that only check or document, and so need no library.
    if setting("DOCS_RS").is_some() {
        return;
    }
    if let Err(message) = find().and_then(|library| link(&library)) {
        eprintln!("error: {message}");
        process::exit(1);
    }
}

fn setting(name: &str) -> Option<PathBuf> {
    println!("cargo:rerun-if-env-changed={name}");
    env::var_os(name)
        .filter(|value| !value.is_empty())
        .map(PathBuf::from)
}

fn soname() -> String {
    format!("{LINKER_NAME}.{}", sys::STEPFUSE_ABI_MAJOR)
}

fn find() -> Result<PathBuf, String> {
    if let Some(path) = setting("STEPFUSE_LIBRARY") {
        // Cargo runs this script in the crate's folder, not the one that a relative path meant.
        if path.is_absolute() && path.is_file() {
            return Ok(path);
        }
        return Err(format!(
            "STEPFUSE_LIBRARY is {}, expected the absolute path of an existing {LINKER_NAME}",
            path.display()
        ));
    }
    let built = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../build/lib");
    [installed_folder(), Some(built.clone())]
        .into_iter()
        .flatten()
        .map(|folder| folder.join(soname()))
        .find(|path| path.is_file())
        .ok_or_else(|| {
            format!(
                "cannot find {}. Set STEPFUSE_LIBRARY to its path, put the folder of an installed \
                 stepfuse.pc in PKG_CONFIG_PATH, or run `make` to build it in {}",
                soname(),
                built.display()
            )
        })
}

fn installed_folder() -> Option<PathBuf> {
    println!("cargo:rerun-if-env-changed=PKG_CONFIG_PATH");
    println!("cargo:rerun-if-env-changed=PKG_CONFIG_LIBDIR");
    let output = Command::new(setting("PKG_CONFIG").unwrap_or_else(|| "pkg-config".into()))
        .args(["--variable=libdir", "stepfuse"])
        .output()
        .ok()
        .filter(|output| output.status.success())?;
    let escaped = String::from_utf8(output.stdout).ok()?;
    Some(escaped.trim_end().replace("\\ ", " ").into())
}

/// Links through symbolic links in `OUT_DIR`. Cargo puts that folder on the loader's path for
/// `cargo run` and `cargo test`, in dependent crates too, which it does not do for outside ones.
fn link(library: &Path) -> Result<(), String> {
    let folder = PathBuf::from(env::var_os("OUT_DIR").ok_or("OUT_DIR is not set")?);
    for name in [LINKER_NAME, &soname()] {
        let link = folder.join(name);
        replace_symlink(library, &link)
            .map_err(|error| format!("cannot make {}: {error}", link.display()))?;
    }
    println!("cargo:rerun-if-changed={}", library.display());
    println!("cargo:rustc-link-search=native={}", folder.display());
    println!("cargo:rustc-link-lib=dylib=stepfuse");
    Ok(())
}

fn replace_symlink(target: &Path, link: &Path) -> io::Result<()> {
    if link.is_symlink() {
        fs::remove_file(link)?;
    }
    std::os::unix::fs::symlink(target, link)
}
