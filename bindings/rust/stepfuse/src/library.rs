//! Whether the library that was loaded is one that this crate can use.

use std::fmt;

use crate::{sys, Backend, Error, ErrorKind, Result};

/// A version of libstepfuse.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[allow(missing_docs)]
pub struct Version {
    pub major: i32,
    pub minor: i32,
    pub patch: i32,
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}.{}.{}", self.major, self.minor, self.patch)
    }
}

/// A patch release adds nothing to the ABI.
const OLDEST: Version = Version {
    major: sys::STEPFUSE_VERSION_MAJOR,
    minor: sys::STEPFUSE_VERSION_MINOR,
    patch: 0,
};

/// The loaded library's version, if it has this crate's ABI and is not older than the crate.
///
/// Creating a [`Context`](crate::Context) checks this, and no operator is reached without one.
pub fn check_library() -> Result<Version> {
    let incompatible = |message| Err(Error::new(ErrorKind::IncompatibleLibrary, message));
    // SAFETY: this function is the same in every ABI.
    let abi = unsafe { sys::stepfuse_abi_major() };
    if abi != sys::STEPFUSE_ABI_MAJOR {
        return incompatible(format!(
            "libstepfuse has ABI {abi}, but this program needs ABI {}",
            sys::STEPFUSE_ABI_MAJOR
        ));
    }
    // SAFETY: the ABI is the declared one.
    let number = unsafe { sys::stepfuse_version() };
    let version = Version {
        major: number / 10000,
        minor: number / 100 % 100,
        patch: number % 100,
    };
    if version < OLDEST {
        return incompatible(format!(
            "libstepfuse is version {version}, but this program needs {OLDEST} or later"
        ));
    }
    Ok(version)
}

/// Whether the library was built with a back end. Says nothing of whether a GPU is present.
pub fn has_backend<B: Backend>() -> Result<bool> {
    check_library()?;
    // SAFETY: the ABI is the declared one.
    Ok(unsafe { sys::stepfuse_has_backend(B::RAW) } != 0)
}
