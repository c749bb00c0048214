//! The arithmetic on one head of one tile. It is compiled for each SIMD level and cache format, and reached
//! through [`Math`] so that nothing else is.

mod products;
mod softmax;

use std::marker::PhantomData;
use std::ops::Range;

pub(super) use softmax::Row;
use warpcell_cpu::simd::{Bf16, Encoding, F16, F32, Fp8, Int4, Int8, Lanes};
use warpcell_cpu::{Kernel, Level};

use super::prefetch::Prefetcher;
use super::state::{Matrix, Weight};
use super::tile::TILE;
use crate::problem::Format;

/// The most query rows that share one reading of a key or value.
pub(super) const BLOCK_ROWS: usize = 4;

/// One row's scores for a tile, and later its weights.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
pub(super) struct Scores([f32; TILE]);

/// One head's keys or values for some tokens of a tile.
pub(super) struct Tokens<'a> {
    pub addresses: &'a [usize],
    /// Bytes from each address to its row.
    pub offset: usize,
    /// Subtracted from each row of integers.
    pub zeros: &'a [f32],
    pub columns: usize,
}

impl Tokens<'_> {
    pub fn part(&self, part: Range<usize>) -> Self {
        Self { addresses: &self.addresses[part.clone()], zeros: &self.zeros[part], ..*self }
    }
}

/// The addresses of a widened tile's rows.
pub(super) fn row_addresses(tile: &Matrix) -> [usize; TILE] {
    let first = tile.rows(0, TILE).as_ptr().expose_provenance();
    std::array::from_fn(|row| first + row * tile.stride() * size_of::<f32>())
}

/// A row's results do not depend on the other rows of its block, or on whether the tile was widened first.
pub(super) trait Math {
    /// The columns read at once.
    fn step(&self) -> usize;

    /// See [`Encoding::UNIT`].
    fn unit(&self) -> f32;

    /// Writes each row to `tile` as f32, with finite numbers after it up to a whole step.
    ///
    /// # Safety
    /// `tokens` must be readable rows of this format.
    unsafe fn widen(&self, tokens: &Tokens<'_>, tile: &mut Matrix);

    /// Multiplies each key by a block of `queries`, from row `first`.
    ///
    /// # Safety
    /// As for [`Self::widen`], and the columns must be whole steps.
    unsafe fn score(
        &self,
        keys: &Tokens<'_>,
        queries: &Matrix,
        first: usize,
        scores: &mut [Scores],
        prefetcher: &mut Prefetcher,
    );

    /// Turns products into weights and adds them to `weight`, rescaling `sums` if its maximum rises.
    fn weigh(&self, row: &Row<'_>, scores: &mut Scores, weight: &mut Weight, sums: &mut [f32]);

    /// Adds the weighted values to a block of `sums`, from row `first`.
    ///
    /// # Safety
    /// As for [`Self::score`].
    unsafe fn accumulate(
        &self,
        values: &Tokens<'_>,
        weights: &[Scores],
        sums: &mut Matrix,
        first: usize,
        prefetcher: &mut Prefetcher,
    );
}

type User<'a> = &'a mut dyn FnMut(&dyn Math, &dyn Math);

/// Calls `user` with the arithmetic for `format`, and that for f32.
pub(super) fn with_current_level(format: Format, user: User<'_>) {
    struct Choose<'a>(Format, User<'a>);

    impl Kernel for Choose<'_> {
        type Output = ();

        fn run<S: Lanes>(self, simd: S) {
            let (Self(format, user), f32_math) = (self, &For::<S, F32>(simd, PhantomData));
            let stored: &dyn Math = match format {
                Format::F32 => f32_math,
                Format::F16 => &For::<S, F16>(simd, PhantomData),
                Format::Bf16 => &For::<S, Bf16>(simd, PhantomData),
                Format::Fp8 => &For::<S, Fp8>(simd, PhantomData),
                Format::Int8 => &For::<S, Int8>(simd, PhantomData),
                Format::Int4 => &For::<S, Int4>(simd, PhantomData),
            };
            user(stored, f32_math);
        }
    }

    Level::current().dispatch(Choose(format, user));
}

struct For<S, E>(S, PhantomData<E>);

impl<S: Lanes, E: Encoding> Math for For<S, E> {
    fn step(&self) -> usize {
        2 * S::LANES
    }

    fn unit(&self) -> f32 {
        E::UNIT
    }

    unsafe fn widen(&self, tokens: &Tokens<'_>, tile: &mut Matrix) {
        self.0.vectorize(
            #[inline(always)]
            // SAFETY: the caller's promise.
            || unsafe { products::widen::<S, E>(self.0, tokens, tile) },
        );
    }

    unsafe fn score(
        &self,
        keys: &Tokens<'_>,
        queries: &Matrix,
        first: usize,
        scores: &mut [Scores],
        prefetcher: &mut Prefetcher,
    ) {
        // A block's sums take half the registers.
        let score = match scores.len() {
            1 => products::score::<S, E, 1, 4>,
            2 => products::score::<S, E, 2, 4>,
            3 if const { S::REGISTERS < 32 } => products::score::<S, E, 3, 2>,
            3 => products::score::<S, E, 3, 4>,
            _ if const { S::REGISTERS < 32 } => products::score::<S, E, 4, 2>,
            _ => products::score::<S, E, 4, 4>,
        };
        // SAFETY: the caller's promise.
        unsafe { score(self.0, keys, queries.rows(first, scores.len()), scores, prefetcher) }
    }

    fn weigh(&self, row: &Row<'_>, scores: &mut Scores, weight: &mut Weight, sums: &mut [f32]) {
        softmax::weigh(self.0, row, scores, weight, sums);
    }

    unsafe fn accumulate(
        &self,
        values: &Tokens<'_>,
        weights: &[Scores],
        sums: &mut Matrix,
        first: usize,
        prefetcher: &mut Prefetcher,
    ) {
        let accumulate = match weights.len() {
            1 => products::accumulate::<S, E, 1, 4>,
            2 => products::accumulate::<S, E, 2, 2>,
            3 if const { S::REGISTERS < 32 } => products::accumulate::<S, E, 3, 1>,
            3 => products::accumulate::<S, E, 3, 2>,
            _ if const { S::REGISTERS < 32 } => products::accumulate::<S, E, 4, 1>,
            _ => products::accumulate::<S, E, 4, 2>,
        };
        // SAFETY: the caller's promise.
        unsafe { accumulate(self.0, values, weights, sums.rows_mut(first, weights.len()), prefetcher) }
    }
}
