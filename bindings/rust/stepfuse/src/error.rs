//! Errors, from the library and from this crate's own checks.

use std::ffi::CStr;
use std::fmt;

use crate::sys;

/// The result of anything in this crate that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What sort of thing went wrong. After any but `BackendFailure`, nothing was written or enqueued.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The request makes no sense.
    InvalidArgument,
    /// It makes sense, but not in this layout, size or build.
    Unsupported,
    /// The workspace has less than the least size.
    WorkspaceTooSmall,
    /// CUDA, cuBLASLt or the host failed.
    BackendFailure,
    /// The loaded library has another ABI, or is older than this crate.
    IncompatibleLibrary,
}

/// A failure, with a message that names its cause.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    field: Option<String>,
    fault: sys::stepfuse_error_kind,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: String) -> Self {
        Self {
            kind,
            message,
            field: None,
            fault: sys::STEPFUSE_ERROR_OTHER,
        }
    }

    pub(crate) fn invalid(message: String) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    pub(crate) fn unsupported(message: String) -> Self {
        Self::new(ErrorKind::Unsupported, message)
    }

    /// What sort of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The argument struct's field at fault, if the library named one.
    pub fn field(&self) -> Option<&str> {
        self.field.as_deref()
    }

    /// What was wrong with it: the library's kind of error, a `sys::STEPFUSE_ERROR_*` constant.
    pub fn fault(&self) -> sys::stepfuse_error_kind {
        self.fault
    }
}

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Reads the status that a call on this thread has just returned.
pub(crate) fn check(status: sys::stepfuse_status) -> Result<()> {
    let kind = match status {
        sys::STEPFUSE_OK => return Ok(()),
        sys::STEPFUSE_INVALID_ARGUMENT => ErrorKind::InvalidArgument,
        sys::STEPFUSE_UNSUPPORTED => ErrorKind::Unsupported,
        sys::STEPFUSE_WORKSPACE_TOO_SMALL => ErrorKind::WorkspaceTooSmall,
        _ => ErrorKind::BackendFailure,
    };
    // SAFETY: the strings are never null, and are copied before this thread can fail again.
    let (message, field, fault) = unsafe {
        (
            CStr::from_ptr(sys::stepfuse_last_error()).to_string_lossy(),
            CStr::from_ptr(sys::stepfuse_last_error_field()).to_string_lossy(),
            sys::stepfuse_last_error_kind(),
        )
    };
    Err(Error {
        kind,
        message: message.into_owned(),
        field: (!field.is_empty()).then(|| field.into_owned()),
        fault,
    })
}
