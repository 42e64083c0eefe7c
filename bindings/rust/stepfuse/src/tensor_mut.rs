//! Exclusive views, for outputs.

use std::ffi::c_void;
use std::marker::PhantomData;
use std::ops::Range;

use crate::backend::Queue;
use crate::view::{view_methods, View};
use crate::{Backend, Context, Cpu, Cuda, DType, Element, Error, Result, Tensor};

/// A view for operators to write: a `&'a mut [T]` with a shape and strides.
///
/// No two of its indices share an element. Pass `&mut view` as an output or `&view` as an input to
/// keep it for later calls. The limits are those of [`Tensor`].
#[derive(Debug)]
pub struct TensorMut<'a, B: Backend = Cpu> {
    pub(crate) view: View,
    borrow: PhantomData<(&'a mut [u8], B)>,
}

impl<'a> TensorMut<'a, Cpu> {
    /// A row-major view of `data`, which has exactly as many elements as `shape` holds.
    pub fn new<T: Element>(data: &'a mut [T], shape: &[usize]) -> Result<Self> {
        let len = data.len();
        View::dense(Queue::HOST, data.as_mut_ptr(), len, shape).map(Self::of)
    }

    /// A view of `data` with strides, in elements, as [`restride`](Self::restride) takes them.
    pub fn strided<T: Element>(
        data: &'a mut [T],
        shape: &[usize],
        strides: &[usize],
    ) -> Result<Self> {
        let len = data.len();
        Self::new(data, &[len])?.restride(shape, strides)
    }
}

impl<'a> TensorMut<'a, Cuda> {
    /// A row-major view of `len` elements of device memory, for calls on `context`'s stream.
    ///
    /// # Safety
    ///
    /// `data` points to `len` writable elements, which no other view or
    /// [`Workspace`](crate::Workspace) uses during `'a`, and the rules for
    /// [asynchronous work](Cuda#asynchronous-work) hold.
    pub unsafe fn from_raw_parts<T: Element>(
        context: &'a Context<Cuda>,
        data: *mut T,
        len: usize,
        shape: &[usize],
    ) -> Result<Self> {
        View::dense(context.queue, data, len, shape).map(Self::of)
    }
}

impl<B: Backend> TensorMut<'_, B> {
    view_methods!();

    /// The address of the first element.
    pub fn as_mut_ptr(&mut self) -> *mut c_void {
        self.view.data
    }

    /// A shared view of the same elements.
    pub fn view(&self) -> Tensor<'_, B> {
        Tensor::of(self.view)
    }

    /// A shorter-lived exclusive view of the same elements, for the methods that consume one.
    pub fn view_mut(&mut self) -> TensorMut<'_, B> {
        TensorMut::of(self.view)
    }

    /// The memory of a dense view, with a shape and strides that stay within it. Each stride must
    /// step over all that the narrower ones span, so that no elements overlap.
    pub fn restride(self, shape: &[usize], strides: &[usize]) -> Result<Self> {
        let view = self.view.restride(shape, strides)?;
        if !view.layout.is_nested() {
            return Err(Error::unsupported(format!(
                "shape {shape:?} has strides {strides:?}, so the elements of an output may overlap"
            )));
        }
        Ok(Self::of(view))
    }

    /// The parts before `index` and from it on, along `dim`. They share no element even where their
    /// rows interleave, as those of packed Q, K and V do.
    pub fn split_at(self, dim: usize, index: usize) -> Result<(Self, Self)> {
        let before = self.view.narrow(dim, 0..index)?;
        let after = self.view.narrow(dim, index..self.view.layout.size(dim)?)?;
        Ok((Self::of(before), Self::of(after)))
    }
}

impl<'a, B: Backend> From<&'a mut TensorMut<'_, B>> for TensorMut<'a, B> {
    fn from(tensor: &'a mut TensorMut<'_, B>) -> Self {
        tensor.view_mut()
    }
}

impl<'a, B: Backend> From<&'a TensorMut<'_, B>> for Tensor<'a, B> {
    fn from(tensor: &'a TensorMut<'_, B>) -> Self {
        tensor.view()
    }
}

impl<'a, B: Backend> From<TensorMut<'a, B>> for Tensor<'a, B> {
    fn from(tensor: TensorMut<'a, B>) -> Self {
        Tensor::of(tensor.view)
    }
}
