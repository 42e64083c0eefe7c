//! What shared and exclusive views have in common. No method reaches an element that the view
//! which it started from did not hold.

use std::ffi::c_void;
use std::ops::Range;

use crate::backend::Queue;
use crate::layout::Layout;
use crate::{sys, DType, Element, Error, Result};

#[derive(Clone, Copy, Debug)]
pub(crate) struct View {
    pub data: *mut c_void,
    pub dtype: DType,
    pub layout: Layout,
    pub queue: Queue,
}

// SAFETY: a view is only a description. `Tensor` and `TensorMut` add the rules of `&[T]` and
// `&mut [T]`, and every element type is `Send` and `Sync`.
unsafe impl Send for View {}
// SAFETY: as above.
unsafe impl Sync for View {}

impl View {
    /// A dense view of exactly `len` elements.
    pub fn dense<T: Element>(
        queue: Queue,
        data: *mut T,
        len: usize,
        shape: &[usize],
    ) -> Result<Self> {
        Ok(Self {
            data: data.cast(),
            dtype: T::DTYPE,
            layout: dense_layout(shape, len)?,
            queue,
        })
    }

    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        let layout = dense_layout(shape, self.dense_len()?)?;
        Ok(Self { layout, ..self })
    }

    pub fn restride(self, shape: &[usize], strides: &[usize]) -> Result<Self> {
        let (layout, len) = (Layout::strided(shape, strides)?, self.dense_len()?);
        if layout.span() > len {
            return Err(Error::invalid(format!(
                "shape {shape:?} with strides {strides:?} spans {} elements, but there are {len}",
                layout.span()
            )));
        }
        Ok(Self { layout, ..self })
    }

    pub fn narrow(self, dim: usize, range: Range<usize>) -> Result<Self> {
        let (layout, offset) = self.layout.narrow(dim, range)?;
        let bytes = offset * self.dtype.size();
        Ok(Self {
            data: self.data.cast::<u8>().wrapping_add(bytes).cast(),
            layout,
            ..self
        })
    }

    pub fn transpose(self, first: usize, second: usize) -> Result<Self> {
        let layout = self.layout.transpose(first, second)?;
        Ok(Self { layout, ..self })
    }

    pub fn to_raw(self) -> sys::stepfuse_tensor {
        sys::stepfuse_tensor {
            data: self.data,
            dtype: self.dtype as sys::stepfuse_dtype,
            rank: self.layout.shape().len() as i32,
            shape: padded(self.layout.shape()),
            strides: padded(self.layout.strides()),
            reserved: Default::default(),
        }
    }

    /// The gaps in a view may belong to another, so only a dense one can be laid out anew.
    pub fn dense_len(&self) -> Result<usize> {
        if !self.layout.is_dense() {
            return Err(Error::invalid(format!(
                "the view has shape {:?} and strides {:?}, expected it dense",
                self.layout.shape(),
                self.layout.strides()
            )));
        }
        Ok(self.layout.count())
    }
}

fn dense_layout(shape: &[usize], len: usize) -> Result<Layout> {
    let layout = Layout::dense(shape)?;
    if layout.count() != len {
        return Err(Error::invalid(format!(
            "shape {shape:?} holds {} elements, but there are {len}",
            layout.count()
        )));
    }
    Ok(layout)
}

fn padded<const N: usize>(values: &[usize]) -> [i64; N] {
    std::array::from_fn(|dim| values.get(dim).map_or(0, |&value| value as i64))
}

/// The methods that `Tensor` and `TensorMut` both have.
macro_rules! view_methods {
    () => {
        pub(crate) fn of(view: View) -> Self {
            Self {
                view,
                borrow: PhantomData,
            }
        }

        /// The type of the elements.
        pub fn dtype(&self) -> DType {
            self.view.dtype
        }

        /// The size of each dimension.
        pub fn shape(&self) -> &[usize] {
            self.view.layout.shape()
        }

        /// The stride of each dimension, in elements.
        pub fn strides(&self) -> &[usize] {
            self.view.layout.strides()
        }

        /// The elements of a dense view, in another shape.
        pub fn reshape(self, shape: &[usize]) -> Result<Self> {
            self.view.reshape(shape).map(Self::of)
        }

        /// The part that has `range` along `dim`.
        pub fn narrow(self, dim: usize, range: Range<usize>) -> Result<Self> {
            self.view.narrow(dim, range).map(Self::of)
        }

        /// The same elements with two dimensions exchanged.
        pub fn transpose(self, first: usize, second: usize) -> Result<Self> {
            self.view.transpose(first, second).map(Self::of)
        }
    };
}
pub(crate) use view_methods;
