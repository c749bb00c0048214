use std::sync::atomic::{AtomicU32, Ordering};

use fearless_simd::prelude::*;

use crate::simd::Lanes;
use crate::{Kernel, Level, for_each};

/// Long enough for hardware prefetch to settle, short enough to balance.
const TASK_BYTES: usize = 1 << 20;
/// One sequential stream leaves some of a core's outstanding misses unused.
const STREAMS: usize = 4;

/// Reads all of `data` on the pool, and gives the XOR of its bytes. Timing it gives the machine's read limit.
pub fn read_bytes(data: &[u8]) -> u8 {
    let total = AtomicU32::new(0);
    for_each(data.len().div_ceil(TASK_BYTES), |task| {
        let part = &data[task * TASK_BYTES..data.len().min((task + 1) * TASK_BYTES)];
        total.fetch_xor(Level::current().dispatch(Read(part)).into(), Ordering::Relaxed);
    });
    total.into_inner() as u8
}

struct Read<'a>(&'a [u8]);

impl Kernel for Read<'_> {
    type Output = u8;

    #[inline(always)]
    fn run<S: Lanes>(self, simd: S) -> u8 {
        let width = S::u8s::LEN;
        let stream = self.0.len() / (STREAMS * width) * width;
        let mut total = S::u8s::splat(simd, 0);
        for at in (0..stream).step_by(width) {
            for index in 0..STREAMS {
                total ^= S::u8s::from_slice(simd, &self.0[index * stream + at..][..width]);
            }
        }
        total.as_slice().iter().chain(&self.0[STREAMS * stream..]).fold(0, |total, byte| total ^ byte)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_is_read() {
        let mut data = vec![0; 2 * TASK_BYTES + 777];
        fastrand::Rng::with_seed(1).fill(&mut data);
        for level in Level::available() {
            for part in [&data[..0], &data[..63], &data[1..5000], &data[..]] {
                assert_eq!(level.force(|| read_bytes(part)), part.iter().fold(0, |a, b| a ^ b), "{level}");
            }
        }
    }
}
