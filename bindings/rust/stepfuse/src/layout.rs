//! Shapes and strides, and the arithmetic that keeps a view inside its memory.

use std::ops::Range;

use crate::{sys, Error, Result};

const MAX_RANK: usize = sys::STEPFUSE_MAX_RANK as usize;
/// The library's own limit. Under it no offset overflows, in elements or in bytes.
const MAX_ELEMENTS: usize = 1 << 48;

/// A shape and strides whose count, strides and reach are all within [`MAX_ELEMENTS`].
#[derive(Clone, Copy, Debug)]
pub(crate) struct Layout {
    rank: usize,
    shape: [usize; MAX_RANK],
    strides: [usize; MAX_RANK],
}

impl Layout {
    pub fn dense(shape: &[usize]) -> Result<Self> {
        check_rank(shape)?;
        let mut strides = [1usize; MAX_RANK];
        for dim in (1..shape.len()).rev() {
            strides[dim - 1] = strides[dim].saturating_mul(shape[dim].max(1));
        }
        Self::strided(shape, &strides[..shape.len()])
    }

    pub fn strided(shape: &[usize], strides: &[usize]) -> Result<Self> {
        check_rank(shape)?;
        let rank = shape.len();
        if strides.len() != rank {
            return Err(Error::invalid(format!(
                "shape {shape:?} has strides {strides:?}, expected {rank} of them"
            )));
        }
        let mut layout = Self {
            rank,
            shape: [0; MAX_RANK],
            strides: [0; MAX_RANK],
        };
        layout.shape[..rank].copy_from_slice(shape);
        layout.strides[..rank].copy_from_slice(strides);

        let count = shape
            .iter()
            .fold(1usize, |count, &size| count.saturating_mul(size.max(1)));
        let widest = strides.iter().copied().max().unwrap_or(0);
        if count.max(widest).max(layout.last_offset()) > MAX_ELEMENTS {
            return Err(Error::unsupported(format!(
                "shape {shape:?} with strides {strides:?} is beyond the limit of 2^48 elements"
            )));
        }
        Ok(layout)
    }

    pub fn shape(&self) -> &[usize] {
        &self.shape[..self.rank]
    }

    pub fn strides(&self) -> &[usize] {
        &self.strides[..self.rank]
    }

    pub fn count(&self) -> usize {
        self.shape().iter().product()
    }

    /// The elements from the first to the last, gaps included.
    pub fn span(&self) -> usize {
        match self.count() {
            0 => 0,
            _ => self.last_offset() + 1,
        }
    }

    /// Whether the elements lie in row-major order with no gaps.
    pub fn is_dense(&self) -> bool {
        let mut expected = 1;
        let in_order = self.steps().rev().all(|(stride, size)| {
            let fits = stride == expected;
            expected *= size;
            fits
        });
        in_order || self.count() == 0
    }

    /// Whether each stride clears all the narrower ones, so that no two indices share an element.
    pub fn is_nested(&self) -> bool {
        let mut steps = [(usize::MAX, 1); MAX_RANK];
        for (slot, step) in steps.iter_mut().zip(self.steps()) {
            *slot = step;
        }
        steps.sort_unstable();
        let mut span = 1;
        let nested = steps.iter().all(|&(stride, size)| {
            let clears = stride >= span;
            span += (size - 1) * stride;
            clears
        });
        nested || self.count() == 0
    }

    /// The part that has `range` along `dim`, and the offset of its first element.
    pub fn narrow(mut self, dim: usize, range: Range<usize>) -> Result<(Self, usize)> {
        if range.start > range.end || range.end > self.size(dim)? {
            return Err(Error::invalid(format!(
                "{range:?} is not within dimension {dim} of shape {:?}",
                self.shape()
            )));
        }
        self.shape[dim] = range.len();
        let offset = match self.count() {
            0 => 0,
            _ => range.start * self.strides[dim],
        };
        Ok((self, offset))
    }

    pub fn transpose(mut self, first: usize, second: usize) -> Result<Self> {
        self.size(first.max(second))?;
        self.shape.swap(first, second);
        self.strides.swap(first, second);
        Ok(self)
    }

    pub fn size(&self, dim: usize) -> Result<usize> {
        self.shape().get(dim).copied().ok_or_else(|| {
            Error::invalid(format!("shape {:?} has no dimension {dim}", self.shape()))
        })
    }

    /// The stride and size of each dimension that is longer than 1.
    fn steps(&self) -> impl DoubleEndedIterator<Item = (usize, usize)> + '_ {
        let strides = self.strides().iter().copied();
        strides
            .zip(self.shape().iter().copied())
            .filter(|&(_, size)| size > 1)
    }

    fn last_offset(&self) -> usize {
        self.steps().fold(0, |offset: usize, (stride, size)| {
            offset.saturating_add(stride.saturating_mul(size - 1))
        })
    }
}

fn check_rank(shape: &[usize]) -> Result<()> {
    if shape.len() > MAX_RANK {
        return Err(Error::unsupported(format!(
            "shape {shape:?} has rank {}, expected at most {MAX_RANK}",
            shape.len()
        )));
    }
    Ok(())
}
