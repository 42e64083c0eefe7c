//! Copies between the host and a device. Each has finished when it returns, since its borrow of
//! the host's memory ends there.

use std::mem;

use crate::error::check;
use crate::view::View;
use crate::{sys, Backend, Context, Element, Error, ErrorKind, Result, Tensor, TensorMut};

impl<B: Backend> Context<B> {
    /// Waits for the work on the stream, then copies `values` to a dense view of as many `T`s.
    pub fn upload<T: Element>(&self, values: &[T], to: TensorMut<'_, B>) -> Result<()> {
        let len = self.len_to_copy::<T>("upload", to.view)?;
        if len != values.len() {
            return Err(Error::invalid(format!(
                "upload: shape {:?} holds {len} elements, but there are {}",
                to.shape(),
                values.len()
            )));
        }
        let (from, bytes) = (values.as_ptr().cast(), mem::size_of_val(values) as u64);
        let stream = self.queue.stream as _;
        // SAFETY: both sides have this size, and the view is exclusive and of this stream.
        check(unsafe {
            sys::stepfuse_memory_upload(self.as_raw(), stream, to.view.data, from, bytes)
        })
    }

    /// Waits for the work on the stream, then copies a dense view of `T`s to the host.
    pub fn download<T: Element>(&self, from: Tensor<'_, B>) -> Result<Vec<T>> {
        let len = self.len_to_copy::<T>("download", from.view)?;
        let mut values = Vec::new();
        values.try_reserve_exact(len).map_err(|error| {
            let message = format!("download: cannot allocate {len} elements on the host: {error}");
            Error::new(ErrorKind::BackendFailure, message)
        })?;
        values.resize(len, T::default());
        let bytes = mem::size_of_val(&values[..]) as u64;
        let (to, stream) = (values.as_mut_ptr().cast(), self.queue.stream as _);
        // SAFETY: both sides have this size, the view is of this stream, and any bits are a `T`.
        check(unsafe {
            sys::stepfuse_memory_download(self.as_raw(), stream, to, from.view.data, bytes)
        })?;
        Ok(values)
    }

    fn len_to_copy<T: Element>(&self, function: &str, view: View) -> Result<usize> {
        self.queue.admit(function, "the view", view.queue)?;
        if view.dtype != T::DTYPE {
            return Err(Error::invalid(format!(
                "{function}: the view holds {:?}, not {:?}; `copy` converts on the device",
                view.dtype,
                T::DTYPE
            )));
        }
        view.dense_len()
    }
}
