//! Fused kernels for the LLM training step, on the CPU and on CUDA.
//!
//! A [`Context`] starts a call to any operator in [`ops`]. The call takes its inputs as
//! [`Tensor`]s and its outputs as [`TensorMut`]s, and has a setter for every field of the C struct.
//!
//! ```
//! use stepfuse::{Context, Tensor, TensorMut};
//!
//! let cpu = Context::cpu()?;
//! let mut y = [0.0f32; 4];
//! cpu.softmax_forward()
//!     .x(Tensor::new(&[7.0f32; 4], &[2, 2])?)
//!     .y(TensorMut::new(&mut y, &[2, 2])?)
//!     .run()?;
//! assert_eq!(y, [0.5; 4]);
//! # Ok::<(), stepfuse::Error>(())
//! ```
//!
//! A [`Buffer`] owns memory on either back end, so a program can use a GPU with no `unsafe`. Only
//! handing over a CUDA stream or a device pointer of your own needs it. [`Cuda`] has the contract.

#![warn(missing_docs, missing_debug_implementations, unsafe_op_in_unsafe_fn)]
#![warn(clippy::undocumented_unsafe_blocks)]

#[macro_use]
mod macros;

mod backend;
mod buffer;
mod call;
mod context;
mod element;
mod error;
mod layout;
mod library;
#[rustfmt::skip]
pub mod ops;
mod plan;
mod scalar;
mod tensor;
mod tensor_mut;
mod transfer;
mod view;
mod workspace;

pub use backend::{Backend, Cpu, Cuda};
pub use buffer::Buffer;
pub use context::{Context, CudaOptions};
pub use element::{Bf16, DType, E4m3, E5m2, Element, F16};
pub use error::{Error, ErrorKind, Result};
pub use library::{check_library, has_backend, Version};
pub use plan::SdpaPlan;
pub use scalar::Scalar;
pub use stepfuse_sys as sys;
pub use tensor::Tensor;
pub use tensor_mut::TensorMut;
pub use workspace::{Workspace, WorkspaceSize};

/// Keeps other crates from implementing the traits that the safety of this one rests on.
mod sealed {
    pub trait Sealed {}
}

#[cfg(doctest)]
#[doc = include_str!("../../../../docs/rust.md")]
struct Manual;

#[cfg(doctest)]
#[doc = include_str!("../tests/does_not_compile.md")]
struct DoesNotCompile;
