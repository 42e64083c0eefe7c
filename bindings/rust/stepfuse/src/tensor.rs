//! Shared views, for inputs.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ops::Range;

use crate::backend::Queue;
use crate::view::{view_methods, View};
use crate::{Backend, Context, Cpu, Cuda, DType, Element, Result};

/// A view for operators to read: a `&'a [T]` with a shape and strides.
///
/// The rank is at most 8, and a view spans at most 2^48 elements. Rank 0 is one element.
#[derive(Clone, Copy, Debug)]
pub struct Tensor<'a, B: Backend = Cpu> {
    pub(crate) view: View,
    borrow: PhantomData<(&'a [u8], B)>,
}

impl<'a> Tensor<'a, Cpu> {
    /// A row-major view of `data`, which has exactly as many elements as `shape` holds.
    pub fn new<T: Element>(data: &'a [T], shape: &[usize]) -> Result<Self> {
        View::dense(Queue::HOST, data.as_ptr() as *mut T, data.len(), shape).map(Self::of)
    }

    /// A view of `data` with any strides, in elements, that stay within it. Stride 0 repeats.
    pub fn strided<T: Element>(data: &'a [T], shape: &[usize], strides: &[usize]) -> Result<Self> {
        Self::new(data, &[data.len()])?.restride(shape, strides)
    }
}

impl<'a> Tensor<'a, Cuda> {
    /// A row-major view of `len` elements of device memory, for calls on `context`'s stream.
    ///
    /// # Safety
    ///
    /// `data` points to `len` elements, which no [`TensorMut`](crate::TensorMut) or
    /// [`Workspace`](crate::Workspace) uses during `'a`, and the rules for
    /// [asynchronous work](Cuda#asynchronous-work) hold.
    pub unsafe fn from_raw_parts<T: Element>(
        context: &'a Context<Cuda>,
        data: *const T,
        len: usize,
        shape: &[usize],
    ) -> Result<Self> {
        View::dense(context.queue, data as *mut T, len, shape).map(Self::of)
    }
}

impl<B: Backend> Tensor<'_, B> {
    view_methods!();

    /// The address of the first element.
    pub fn as_ptr(&self) -> *const c_void {
        self.view.data
    }

    /// The memory of a dense view, with any shape and strides that stay within it.
    pub fn restride(self, shape: &[usize], strides: &[usize]) -> Result<Self> {
        self.view.restride(shape, strides).map(Self::of)
    }
}

impl<'a, B: Backend> From<&Tensor<'a, B>> for Tensor<'a, B> {
    fn from(tensor: &Tensor<'a, B>) -> Self {
        *tensor
    }
}
