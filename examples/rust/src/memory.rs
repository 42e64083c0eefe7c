//! What the training loop needs from a device, and the CPU's answer.

use stepfuse::{Backend, Context, Cpu, Element, Tensor, TensorMut, Workspace};

use crate::Result;

/// Memory that lasts until the program ends.
pub trait Memory<B: Backend> {
    fn context(&self) -> &Context<B>;
    fn workspace(&self, bytes: usize) -> Result<Workspace<'_, B>>;
    fn upload<T: Element>(&self, values: &[T], shape: &[usize]) -> Result<TensorMut<'_, B>>;
    /// The elements of a dense `f32` vector, once the work before has finished.
    fn download(&self, vector: Tensor<'_, B>) -> Result<Vec<f32>>;
}

pub struct Host(pub Context<Cpu>);

impl Memory<Cpu> for Host {
    fn context(&self) -> &Context<Cpu> {
        &self.0
    }

    fn workspace(&self, bytes: usize) -> Result<Workspace<'_>> {
        Ok(Workspace::new(bytes)?)
    }

    fn upload<T: Element>(&self, values: &[T], shape: &[usize]) -> Result<TensorMut<'_>> {
        Ok(TensorMut::new(values.to_vec().leak(), shape)?)
    }

    fn download(&self, vector: Tensor<'_>) -> Result<Vec<f32>> {
        let mut values = vec![0.0; vector.shape()[0]];
        let out = TensorMut::new(&mut values, vector.shape())?;
        self.0.copy().x(vector).out(out).run()?;
        Ok(values)
    }
}
