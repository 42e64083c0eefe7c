//! Owned memory on either back end.

use std::ptr;

use crate::error::check;
use crate::layout::Layout;
use crate::view::View;
use crate::{sys, Backend, Context, Cpu, DType, Element, Error, Result, Tensor, TensorMut};

/// A row-major tensor that owns its memory, on the device of the context that it was made with.
///
/// Pass `&buffer` as an input and `&mut buffer` as an output, to calls on that context's stream.
/// Dropping it waits for all work on the GPU, so make buffers once, outside the training loop.
#[derive(Debug)]
pub struct Buffer<B: Backend = Cpu> {
    /// Keeps the view's stream alive.
    context: Context<B>,
    view: View,
}

impl<B: Backend> Buffer<B> {
    /// Allocates zeros.
    pub fn zeros(context: &Context<B>, dtype: DType, shape: &[usize]) -> Result<Self> {
        let layout = Layout::dense(shape)?;
        let (bytes, mut data) = (layout.count() * dtype.size(), ptr::null_mut());
        // SAFETY: the context is live, and the result has a place.
        check(unsafe { sys::stepfuse_memory_allocate(context.as_raw(), bytes as u64, &mut data) })?;
        let view = View {
            data,
            dtype,
            layout,
            queue: context.queue,
        };
        let context = context.clone();
        Ok(Self { context, view })
    }

    /// Allocates a copy of `values`, which has exactly as many elements as `shape` holds.
    pub fn from_slice<T: Element>(
        context: &Context<B>,
        values: &[T],
        shape: &[usize],
    ) -> Result<Self> {
        let mut buffer = Self::zeros(context, T::DTYPE, shape)?;
        context.upload(values, buffer.view_mut())?;
        Ok(buffer)
    }

    /// Waits for the work on its stream, then copies the elements to the host. `T` is their type.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        self.context.download(self.view())
    }

    /// Waits for the work on its stream, then belongs to that of `context`, on the same device.
    pub fn move_to(&mut self, context: &Context<B>) -> Result<()> {
        let (from, to) = (self.view.queue.device, context.queue.device);
        if from != to {
            return Err(Error::invalid(format!(
                "the buffer is on GPU {from}, and cannot move to a stream of GPU {to}"
            )));
        }
        self.context.synchronize()?;
        self.context = context.clone();
        self.view.queue = context.queue;
        Ok(())
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.view.dtype
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[usize] {
        self.view.layout.shape()
    }

    /// A shared view, to reshape or narrow.
    pub fn view(&self) -> Tensor<'_, B> {
        Tensor::of(self.view)
    }

    /// An exclusive view, to reshape, narrow or split.
    pub fn view_mut(&mut self) -> TensorMut<'_, B> {
        TensorMut::of(self.view)
    }
}

impl<B: Backend> Drop for Buffer<B> {
    fn drop(&mut self) {
        // SAFETY: no view is left, and the library waits for work in flight. If it cannot, it
        // frees nothing.
        unsafe { sys::stepfuse_memory_free(self.context.as_raw(), self.view.data) };
    }
}

impl<'a, B: Backend> From<&'a Buffer<B>> for Tensor<'a, B> {
    fn from(buffer: &'a Buffer<B>) -> Self {
        buffer.view()
    }
}

impl<'a, B: Backend> From<&'a mut Buffer<B>> for TensorMut<'a, B> {
    fn from(buffer: &'a mut Buffer<B>) -> Self {
        buffer.view_mut()
    }
}
