//! Numbers that may change from step to step.

use crate::{Backend, Cpu, Tensor};

/// A number, or a tensor that holds it. Setters take an `f64` or a view directly.
#[derive(Clone, Copy, Debug)]
pub enum Scalar<'a, B: Backend = Cpu> {
    /// Known on the host.
    Value(f64),
    /// One element of any dtype, read on the device when the operator runs.
    Tensor(Tensor<'a, B>),
}

impl<B: Backend> From<f64> for Scalar<'_, B> {
    fn from(value: f64) -> Self {
        Self::Value(value)
    }
}

impl<'a, B: Backend, T: Into<Tensor<'a, B>>> From<T> for Scalar<'a, B> {
    fn from(tensor: T) -> Self {
        Self::Tensor(tensor.into())
    }
}
