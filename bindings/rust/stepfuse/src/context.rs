//! Contexts: a back end, a device and a stream.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ptr;
use std::sync::Arc;

use crate::backend::Queue;
use crate::call::with_defaults;
use crate::error::check;
use crate::{check_library, sys, Backend, Cpu, Cuda, Error, Result};

/// `cudaStreamPerThread`.
const PER_THREAD_STREAM: usize = 2;

/// Where calls run. It has a method that starts a call to each operator in [`ops`](crate::ops).
///
/// Any number of threads may share one, and clones share the library's handles.
#[derive(Clone, Debug)]
pub struct Context<B: Backend> {
    handle: Arc<Handle>,
    pub(crate) queue: Queue,
    /// The queue's stream, if this crate made it. While anything belongs to that queue, no later
    /// stream can take its address and pass for it.
    owned_stream: Option<Arc<Stream>>,
    backend: PhantomData<B>,
}

/// How to open a GPU.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct CudaOptions {
    /// The CUDA device number.
    pub device: u32,
    /// Use nothing newer than sm_80, whatever the GPU.
    pub portable_kernels: bool,
}

impl Context<Cpu> {
    /// A context for host memory.
    pub fn cpu() -> Result<Self> {
        Self::open(CudaOptions::default())
    }
}

impl Context<Cuda> {
    /// A context on a GPU's default stream. A GPU that cannot be used is an error that says why.
    pub fn cuda(device: u32) -> Result<Self> {
        Self::open(CudaOptions {
            device,
            ..CudaOptions::default()
        })
    }

    /// As [`cuda`](Self::cuda), with every option.
    pub fn cuda_with(options: CudaOptions) -> Result<Self> {
        Self::open(options)
    }

    /// A context that shares this one's GPU and handles, and enqueues its work on `stream`.
    ///
    /// `cudaStreamPerThread` is refused: it would not order the calls of different threads.
    ///
    /// # Safety
    ///
    /// `stream` is null, or a `cudaStream_t` or `CUstream` in the primary context of this GPU that
    /// outlasts every use of the result, of its clones, and of the buffers and workspaces made
    /// with them.
    pub unsafe fn on_stream(&self, stream: *mut c_void) -> Result<Self> {
        if stream as usize == PER_THREAD_STREAM {
            return Err(Error::unsupported(
                "stream is cudaStreamPerThread, expected one that is the same on every thread"
                    .into(),
            ));
        }
        let mut context = self.clone();
        context.queue.stream = stream as usize;
        Ok(context)
    }

    /// The CUDA device number.
    pub fn device(&self) -> u32 {
        self.queue.device
    }

    /// The stream that calls are enqueued on; null is the default stream.
    pub fn stream(&self) -> *mut c_void {
        self.queue.stream as *mut c_void
    }
}

impl<B: Backend> Context<B> {
    fn open(options: CudaOptions) -> Result<Self> {
        check_library()?;
        // SAFETY: this is the struct's own initializer.
        let mut raw = unsafe { with_defaults(sys::stepfuse_context_options_init) };
        raw.backend = B::RAW;
        raw.device = options.device.into();
        raw.portable_kernels = options.portable_kernels.into();
        let mut handle = ptr::null_mut();
        // SAFETY: both pointers are to live values of the declared types.
        check(unsafe { sys::stepfuse_context_create(&raw, &mut handle) })?;
        Ok(Self {
            handle: Arc::new(Handle(handle)),
            queue: Queue {
                device: options.device,
                stream: 0,
            },
            owned_stream: None,
            backend: PhantomData,
        })
    }

    /// A context that shares this one's device and handles, and has a new stream of its own, whose
    /// work is ordered with no other's. The CPU has no streams, so there it is a clone.
    pub fn on_new_stream(&self) -> Result<Self> {
        let mut address = ptr::null_mut();
        // SAFETY: the context is live, and the result has a place.
        check(unsafe { sys::stepfuse_stream_create(self.as_raw(), &mut address) })?;
        let mut context = self.clone();
        context.queue.stream = address as usize;
        context.owned_stream = Some(Arc::new(Stream {
            handle: self.handle.clone(),
            address: address as usize,
        }));
        Ok(context)
    }

    /// Waits for the work on this context's stream, and reports a failure of it.
    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the context and its stream are live.
        check(unsafe { sys::stepfuse_stream_synchronize(self.as_raw(), self.queue.stream as _) })
    }

    /// The library's context, for calls through [`sys`]. It lasts as long as `self`.
    pub fn as_raw(&self) -> *mut sys::stepfuse_context {
        self.handle.0
    }
}

#[derive(Debug)]
struct Handle(*mut sys::stepfuse_context);

// SAFETY: core.h ties a context to no thread.
unsafe impl Send for Handle {}
// SAFETY: core.h lets any number of threads call on one context at once.
unsafe impl Sync for Handle {}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: every call borrows a context, so none is left, and their work has then finished.
        // Where waiting fails, the context is leaked.
        unsafe {
            if sys::stepfuse_device_synchronize(self.0) == sys::STEPFUSE_OK {
                sys::stepfuse_context_destroy(self.0);
            }
        }
    }
}

#[derive(Debug)]
struct Stream {
    handle: Arc<Handle>,
    address: usize,
}

impl Drop for Stream {
    fn drop(&mut self) {
        // SAFETY: no context is left to use the stream, and the work already on it still runs.
        unsafe { sys::stepfuse_stream_destroy(self.handle.0, self.address as _) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Buffer, ErrorKind, Tensor, TensorMut, Workspace};

    /// Has the type and the checks of a GPU's context but runs on the host, ignoring the stream.
    fn pretend_gpu(device: u32, stream: usize) -> Context<Cuda> {
        let context = Context::<Cuda> {
            handle: Context::cpu().unwrap().handle,
            queue: Queue { device, stream: 0 },
            owned_stream: None,
            backend: PhantomData,
        };
        // SAFETY: the CPU back end never looks at the stream.
        unsafe { context.on_stream(stream as *mut c_void) }.unwrap()
    }

    #[test]
    fn memory_serves_only_the_gpu_and_stream_that_it_was_given_with() {
        let own = pretend_gpu(0, 0x10);
        for (other, place) in [
            (pretend_gpu(0, 0x20), "stream 0x20 of GPU 0"),
            (pretend_gpu(1, 0x10), "stream 0x10 of GPU 1"),
        ] {
            for stranger in ["x", "alpha", "out", "the workspace", "nothing"] {
                let of = |name| if name == stranger { &other } else { &own };
                let mut out = [0.0f32];
                // SAFETY: these contexts run on the host, and finish before they return.
                let result = unsafe {
                    let mut workspace =
                        Workspace::from_raw_parts(of("the workspace"), ptr::null_mut(), 0);
                    own.scale_add()
                        .x(Tensor::from_raw_parts(of("x"), &3.0f32, 1, &[1]).unwrap())
                        .alpha(Tensor::from_raw_parts(of("alpha"), &2.0f32, 1, &[]).unwrap())
                        .out(TensorMut::from_raw_parts(of("out"), &mut out[0], 1, &[1]).unwrap())
                        .run_with(&mut workspace)
                };
                if stranger == "nothing" {
                    assert_eq!((result, out), (Ok(()), [6.0]));
                    continue;
                }
                let message = format!(
                    "stepfuse_scale_add: {stranger} belongs to {place}, \
                     but the call is on stream 0x10 of GPU 0"
                );
                assert_eq!((result, out), (Err(Error::invalid(message)), [0.0]));
            }
        }
    }

    #[test]
    fn a_buffer_serves_only_its_own_stream_until_it_is_moved() {
        let (first, second) = (pretend_gpu(0, 0x10), pretend_gpu(0, 0x20));
        let mut buffer = Buffer::from_slice(&first, &[7i32], &[1]).unwrap();
        let place = "belongs to stream 0x10 of GPU 0, but the call is on stream 0x20 of GPU 0";
        assert_eq!(
            second.download::<i32>(buffer.view()),
            Err(Error::invalid(format!("download: the view {place}")))
        );
        assert_eq!(
            second.upload(&[8i32], buffer.view_mut()),
            Err(Error::invalid(format!("upload: the view {place}")))
        );

        let error = buffer.move_to(&pretend_gpu(1, 0x20)).unwrap_err();
        assert_eq!(
            error.to_string(),
            "the buffer is on GPU 0, and cannot move to a stream of GPU 1"
        );
        buffer.move_to(&second).unwrap();
        assert_eq!(second.download(buffer.view()), Ok(vec![7i32]));
        assert!(first.download::<i32>(buffer.view()).is_err());
    }

    #[test]
    fn refuses_the_per_thread_stream() {
        // SAFETY: the handle is valid on every GPU.
        let result = unsafe { pretend_gpu(0, 0).on_stream(PER_THREAD_STREAM as *mut c_void) };
        assert_eq!(result.unwrap_err().kind(), ErrorKind::Unsupported);
    }
}
