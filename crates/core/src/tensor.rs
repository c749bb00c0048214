use std::fmt;
use std::marker::PhantomData;
use std::ops::Range;

use crate::{DType, Element, Result, require};

/// The most axes that a tensor may have.
pub const MAX_RANK: usize = 6;

/// Where a tensor's memory is.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Device {
    /// Host memory.
    Cpu,
    /// The memory of the CUDA device with this ordinal.
    Cuda(u32),
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}

/// A borrowed, strided view of host or device memory.
///
/// Views are `Copy` and, like `&[Cell<T>]`, stay on one thread, so several writable views of one
/// buffer can exist. Operators refuse an output that overlaps another argument.
#[derive(Debug, Clone, Copy)]
pub struct Tensor<'a> {
    data: *mut u8,
    dtype: DType,
    device: Device,
    writable: bool,
    rank: u8,
    shape: [usize; MAX_RANK],
    strides: [usize; MAX_RANK],
    borrow: PhantomData<&'a [u8]>,
}

impl<'a> Tensor<'a> {
    /// A read-only, row-major view of all of `data`.
    pub fn from_slice<T: Element>(data: &'a [T], shape: &[usize]) -> Result<Self> {
        // SAFETY: the borrow keeps `data` alive and unchanged, and the view is not writable.
        unsafe { Self::from_host(data.as_ptr().cast_mut(), data.len(), shape, false) }
    }

    /// A writable, row-major view of all of `data`.
    pub fn from_mut_slice<T: Element>(data: &'a mut [T], shape: &[usize]) -> Result<Self> {
        // SAFETY: the exclusive borrow keeps `data` alive and ours.
        unsafe { Self::from_host(data.as_mut_ptr(), data.len(), shape, true) }
    }

    unsafe fn from_host<T: Element>(
        data: *mut T,
        len: usize,
        shape: &[usize],
        writable: bool,
    ) -> Result<Self> {
        // SAFETY: the caller vouches for `len` elements, and the view is returned only if it has that many.
        let view = unsafe { Self::from_raw(data.cast(), T::DTYPE, Device::Cpu, shape, None, writable) }?;
        require!(
            view.len() == len,
            "shape",
            "{shape:?} has {} elements, but the slice has {len}",
            view.len()
        );
        Ok(view)
    }

    /// A view of memory that something else owns. `strides` count elements; `None` means row-major.
    ///
    /// # Safety
    /// Every element that the shape and strides reach must be initialised memory of `device`, valid
    /// for `'a` and until work queued on it has run. If `writable`, it must be valid to write, and no
    /// Rust reference to it may be live. No other thread may change it during a call that uses the view.
    pub unsafe fn from_raw(
        data: *mut u8,
        dtype: DType,
        device: Device,
        shape: &[usize],
        strides: Option<&[usize]>,
        writable: bool,
    ) -> Result<Self> {
        let rank = shape.len();
        require!(rank <= MAX_RANK, "shape", "has {rank} axes; the limit is {MAX_RANK}");
        require!(
            strides.is_none_or(|s| s.len() == rank),
            "strides",
            "must have one entry for each of {rank} axes"
        );
        let mut view = Self {
            data,
            dtype,
            device,
            writable,
            rank: rank as u8,
            shape: [1; MAX_RANK],
            strides: [0; MAX_RANK],
            borrow: PhantomData,
        };
        let (mut count, mut reach) = (1usize, 1usize);
        for axis in (0..rank).rev() {
            let stride = strides.map_or(count, |strides| strides[axis]);
            (view.shape[axis], view.strides[axis]) = (shape[axis], stride);
            count = count.saturating_mul(shape[axis].max(1));
            reach = reach.saturating_add(stride.saturating_mul(shape[axis].max(1)));
        }
        let limit = isize::MAX as usize / dtype.size();
        require!(
            count <= limit && reach <= limit,
            "shape",
            "{shape:?} and its strides overflow the address space"
        );
        let usable = !data.is_null() && data.addr().is_multiple_of(dtype.size());
        require!(usable || view.is_empty(), "data", "is null or not aligned for {dtype}");
        Ok(view)
    }

    /// The address of the first element.
    pub fn data(&self) -> *mut u8 {
        self.data
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// Where the memory is.
    pub fn device(&self) -> Device {
        self.device
    }

    /// Whether an operator may write to it.
    pub fn is_writable(&self) -> bool {
        self.writable
    }

    /// The size of each axis.
    pub fn shape(&self) -> &[usize] {
        &self.shape[..usize::from(self.rank)]
    }

    /// The step of each axis, in elements.
    pub fn strides(&self) -> &[usize] {
        &self.strides[..usize::from(self.rank)]
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.shape().iter().product()
    }

    /// Whether any axis has size 0.
    pub fn is_empty(&self) -> bool {
        self.shape().contains(&0)
    }

    /// The part of the view where `axis` is in `range`.
    pub fn slice(mut self, axis: usize, range: Range<usize>) -> Result<Self> {
        let size = self.size_of(axis)?;
        require!(range.start <= range.end && range.end <= size, "range", "{range:?} is outside 0..{size}");
        self.data = self.data.wrapping_add(range.start * self.strides[axis] * self.dtype.size());
        self.shape[axis] = range.len();
        Ok(self)
    }

    /// The view at `index` of `axis`, without that axis.
    pub fn select(self, axis: usize, index: usize) -> Result<Self> {
        let mut view = self.slice(axis, index..index.saturating_add(1))?;
        view.shape.copy_within(axis + 1.., axis);
        view.strides.copy_within(axis + 1.., axis);
        view.rank -= 1;
        Ok(view)
    }

    /// The view with a new axis of size 1 at `axis`.
    pub fn unsqueeze(mut self, axis: usize) -> Result<Self> {
        let rank = usize::from(self.rank);
        require!(axis <= rank && rank < MAX_RANK, "axis", "cannot add axis {axis} to {rank} axes");
        self.shape.copy_within(axis..rank, axis + 1);
        self.strides.copy_within(axis..rank, axis + 1);
        (self.shape[axis], self.strides[axis]) = (1, 0);
        self.rank += 1;
        Ok(self)
    }

    /// The view with two axes exchanged.
    pub fn transpose(mut self, first: usize, second: usize) -> Result<Self> {
        self.size_of(first.max(second))?;
        self.shape.swap(first, second);
        self.strides.swap(first, second);
        Ok(self)
    }

    fn size_of(&self, axis: usize) -> Result<usize> {
        require!(axis < usize::from(self.rank), "axis", "{axis} is past the last of {} axes", self.rank);
        Ok(self.shape[axis])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn views_move_the_address_and_keep_the_strides() -> Result<()> {
        let data = [0f32; 24];
        let whole = Tensor::from_slice(&data, &[2, 3, 4])?;
        let view = whole.select(0, 1)?.slice(1, 1..3)?.transpose(0, 1)?.unsqueeze(0)?;
        assert_eq!((view.shape(), view.strides()), (&[1, 2, 3][..], &[0, 1, 4][..]));
        assert_eq!(view.data().addr() - whole.data().addr(), 13 * 4);
        assert!(!view.is_writable());
        Ok(())
    }

    #[test]
    fn views_outside_the_data_are_refused() {
        let data = [0f32; 6];
        assert!(Tensor::from_slice(&data, &[7]).is_err());
        assert!(Tensor::from_slice(&data, &[usize::MAX, 2, 3]).is_err());
        let whole = Tensor::from_slice(&data, &[2, 3]).unwrap();
        assert!(
            whole.slice(1, 2..4).is_err() && whole.select(0, 2).is_err() && whole.transpose(0, 2).is_err()
        );
    }
}
