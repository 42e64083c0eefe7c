//! The C ABI of libstepfuse, under the names of its headers, which are the reference.
//!
//! The `stepfuse` crate is the safe way in. The build script takes the library from
//! `STEPFUSE_LIBRARY`, from pkg-config, or from the repository's `build/lib`, in that order.

#![allow(non_camel_case_types)]

#[rustfmt::skip]
mod generated;

pub use generated::*;
