//! Scratch memory.

use std::ffi::c_void;
use std::marker::PhantomData;

use crate::backend::Queue;
use crate::{Backend, Buffer, Context, Cpu, Cuda, DType, Error, ErrorKind, Result};

/// The scratch that a call needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct WorkspaceSize {
    /// Any size from this one up works.
    pub least_bytes: usize,
    /// More than this gains little.
    pub preferred_bytes: usize,
}

/// Scratch for one call at a time. Its size can pick an operator's plan.
#[derive(Debug)]
pub struct Workspace<'a, B: Backend = Cpu> {
    memory: Memory<B>,
    bytes: usize,
    pub(crate) queue: Queue,
    borrow: PhantomData<(&'a mut [u8], B)>,
}

#[derive(Debug)]
enum Memory<B: Backend> {
    /// The spare capacity, which is never initialised or read here.
    Owned(Vec<u8>),
    Buffer(Box<Buffer<B>>),
    Device(usize),
}

impl Workspace<'static, Cpu> {
    /// Allocates host memory.
    pub fn new(bytes: usize) -> Result<Self> {
        let mut buffer = Vec::new();
        buffer.try_reserve_exact(bytes).map_err(|error| {
            let message = format!("cannot allocate a workspace of {bytes} bytes: {error}");
            Error::new(ErrorKind::BackendFailure, message)
        })?;
        Ok(Self::of(Memory::Owned(buffer), bytes, Queue::HOST))
    }
}

impl<B: Backend> Workspace<'static, B> {
    /// Allocates memory on `context`'s device, for calls on its stream, as a [`Buffer`] does.
    pub fn allocate(context: &Context<B>, bytes: usize) -> Result<Self> {
        let buffer = Box::new(Buffer::zeros(context, DType::U8, &[bytes])?);
        Ok(Self::of(Memory::Buffer(buffer), bytes, context.queue))
    }
}

impl<'a> Workspace<'a, Cuda> {
    /// Device memory of any alignment and contents, for calls on `context`'s stream.
    ///
    /// # Safety
    ///
    /// `data` points to `bytes` writable bytes (or may be null, for none), which no view or other
    /// workspace uses during `'a`, and the rules for [asynchronous work](Cuda#asynchronous-work)
    /// hold.
    pub unsafe fn from_raw_parts(
        context: &'a Context<Cuda>,
        data: *mut c_void,
        bytes: usize,
    ) -> Self {
        Self::of(Memory::Device(data as usize), bytes, context.queue)
    }
}

impl<B: Backend> Workspace<'_, B> {
    fn of(memory: Memory<B>, bytes: usize, queue: Queue) -> Self {
        Self {
            memory,
            bytes,
            queue,
            borrow: PhantomData,
        }
    }

    /// The size.
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub(crate) fn as_mut_ptr(&mut self) -> *mut c_void {
        match &mut self.memory {
            Memory::Owned(buffer) => buffer.as_mut_ptr().cast(),
            Memory::Buffer(buffer) => buffer.view_mut().as_mut_ptr(),
            Memory::Device(address) => *address as *mut c_void,
        }
    }
}
