//! Whether views share memory. Both tests may say yes wrongly for exotic strides, but never no.

use crate::Tensor;

impl Tensor<'_> {
    /// Whether two elements of this view may have one address, as in a broadcast.
    pub fn may_overlap_itself(&self) -> bool {
        // Each axis must step over everything that the finer axes reach.
        let collides = |(axis, (_, step)): (usize, (usize, usize))| {
            let finer = self.steps().enumerate().filter(|&(other, (_, s))| other != axis && s <= step);
            step < self.dtype().size() + finer.map(|(_, (size, s))| (size - 1) * s).sum::<usize>()
        };
        !self.is_empty() && self.steps().enumerate().any(collides)
    }

    /// Whether the two views may share a byte. Interleaved slices of one buffer do not.
    pub fn may_overlap(&self, other: &Tensor<'_>) -> bool {
        if self.device() != other.device() || self.is_empty() || other.is_empty() {
            return false;
        }
        let (low, high) = if self.data() <= other.data() { (self, other) } else { (other, self) };
        let gap = high.data().addr() - low.data().addr();
        let interleaved = |(_, period): (usize, usize)| {
            period != 0 && low.reach(period) <= gap % period && gap % period + high.reach(period) <= period
        };
        gap < low.reach(usize::MAX) && !low.steps().any(interleaved)
    }

    /// The size and byte step of each axis that has more than one element.
    fn steps(&self) -> impl Iterator<Item = (usize, usize)> {
        let axes = self.shape().iter().zip(self.strides());
        axes.filter(|(size, _)| **size > 1).map(|(size, stride)| (*size, stride * self.dtype().size()))
    }

    /// The bytes that the view spans when addresses are taken modulo `period`.
    fn reach(&self, period: usize) -> usize {
        self.dtype().size() + self.steps().map(|(size, step)| (size - 1) * (step % period)).sum::<usize>()
    }
}

#[cfg(test)]
mod tests {
    use crate::{DType, Device, Result, Tensor};

    #[test]
    fn interleaved_halves_are_disjoint_and_shifted_slices_are_not() -> Result<()> {
        let data = [0f32; 48];
        let whole = Tensor::from_slice(&data, &[3, 2, 8])?;
        assert!(!whole.select(1, 0)?.may_overlap(&whole.select(1, 1)?));
        assert!(!whole.slice(2, 4..8)?.may_overlap(&whole.slice(2, 0..4)?));
        assert!(!whole.select(0, 0)?.may_overlap(&whole.select(0, 1)?));
        assert!(whole.slice(2, 3..8)?.may_overlap(&whole.slice(2, 0..4)?));
        assert!(whole.may_overlap(&whole.select(0, 2)?));
        Ok(())
    }

    #[test]
    fn broadcasts_and_short_strides_overlap_themselves() {
        let mut data = [0u8; 16];
        let mut overlaps = |strides: [usize; 2]| {
            // SAFETY: these strides stay inside `data`, and the view is never read.
            unsafe {
                Tensor::from_raw(data.as_mut_ptr(), DType::U8, Device::Cpu, &[2, 3], Some(&strides), true)
            }
            .unwrap()
            .may_overlap_itself()
        };
        assert_eq!(
            [[3, 1], [1, 2], [0, 1], [2, 1], [1, 1]].map(&mut overlaps),
            [false, false, true, true, true]
        );
    }
}
