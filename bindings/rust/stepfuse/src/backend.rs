//! Where memory lives and work runs: the back end is a type, the GPU and stream are values.

use std::fmt;

use crate::sealed::Sealed;
use crate::{sys, Error, Result};

/// [`Cpu`] or [`Cuda`]. Contexts, views and workspaces carry one, so the two cannot be mixed.
pub trait Backend: Sealed + Copy + fmt::Debug + Send + Sync + 'static {
    /// The back end's value in the C ABI.
    const RAW: sys::stepfuse_backend;
}

/// Host memory. A call returns when its work is done.
#[derive(Clone, Copy, Debug)]
pub enum Cpu {}

/// Device memory. A call only enqueues its work.
///
/// # Asynchronous work
///
/// A call's borrows end when it returns, which is before the GPU has finished with the memory. So
/// each view and workspace belongs to the GPU and stream of the context that it was made with, and
/// a call on any other is an error. A stream runs its work in order, so the order of the borrows
/// is the order of the accesses, and no sequence of safe calls can race.
///
/// Dropping a [`Buffer`](crate::Buffer), an allocated workspace, a plan or the last clone of a
/// context waits for the GPU, so none of them ends before its work. For memory of your own, the
/// rest is promised once, by whoever passes its pointer to a `from_raw_parts` function:
///
/// 1. The context's GPU can address the memory.
/// 2. The memory and the context last until the work enqueued with it has **finished**, which may
///    be after the view's lifetime. Synchronise before freeing, or free in the stream's order. Work
///    that was captured in a graph finishes with the graph's last replay.
/// 3. Until then, any other use of the memory (a copy, a kernel, the host, a view on another
///    stream) is ordered with that work: enqueued on the same stream between calls, or joined to it
///    by events or synchronisation. Only two reads need no order.
#[derive(Clone, Copy, Debug)]
pub enum Cuda {}

impl Sealed for Cpu {}
impl Backend for Cpu {
    const RAW: sys::stepfuse_backend = sys::STEPFUSE_BACKEND_CPU;
}

impl Sealed for Cuda {}
impl Backend for Cuda {
    const RAW: sys::stepfuse_backend = sys::STEPFUSE_BACKEND_CUDA;
}

/// A GPU and one of its streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Queue {
    pub device: u32,
    pub stream: usize,
}

impl Queue {
    /// The one value that everything on the CPU has.
    pub const HOST: Self = Self {
        device: 0,
        stream: 0,
    };

    /// Refuses `name`, which belongs to `other`, as an argument of `function` on this queue.
    pub fn admit(self, function: &str, name: &str, other: Self) -> Result<()> {
        if other != self {
            return Err(Error::invalid(format!(
                "{function}: {name} belongs to {other}, but the call is on {self}"
            )));
        }
        Ok(())
    }
}

impl fmt::Display for Queue {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            formatter,
            "stream {:#x} of GPU {}",
            self.stream, self.device
        )
    }
}
