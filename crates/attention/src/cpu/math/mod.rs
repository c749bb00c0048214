//! The arithmetic on one head of one tile. It is compiled for each SIMD level and cache format, and reached
//! through [`Math`] so that nothing else is.

mod products;
mod softmax;

use std::marker::PhantomData;
use std::ops::Range;

pub(super) use softmax::Scoring;
use warpcell_cpu::simd::{Bf16, Encoding, F16, F32, Fp8, Int4, Int8, Lanes, MAX_LANES};
use warpcell_cpu::{Kernel, Level};

use super::prefetch::Prefetcher;
use super::state::{Matrix, States};
use super::tile::TILE;
use crate::problem::Format;

/// The most query rows that share one reading of a key or value.
pub(super) const BLOCK_ROWS: usize = 4;

#[derive(Clone, Copy)]
#[repr(align(64))]
struct Aligned<const LEN: usize>([f32; LEN]);

/// What passes between the stages, for a block of rows.
pub(super) struct Block {
    /// A vector for each key, whose lanes add up to its product with the query. Adding them in a later loop keeps
    /// that slow chain out of the way of the multiplications. The spare room is for keys scored past the end.
    products: [Aligned<{ (TILE + 3) * MAX_LANES }>; BLOCK_ROWS],
    weights: [Aligned<TILE>; BLOCK_ROWS],
}

impl Default for Block {
    fn default() -> Self {
        Self { products: [Aligned([0.0; _]); _], weights: [Aligned([0.0; _]); _] }
    }
}

/// How a row's columns are arranged.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Order {
    Natural,
    /// As the cache's rows come out of [`Encoding::load`]. Queries and sums are kept so.
    Loaded,
}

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

    /// Rearranges whole rows of a matrix, which must be in the other order.
    fn reorder(&self, rows: &mut [f32], to: Order);

    /// Writes each row to `tile` as f32, with finite numbers after it up to a whole step.
    ///
    /// # Safety
    /// `tokens` must be readable rows of this format.
    unsafe fn widen(&self, tokens: &Tokens<'_>, tile: &mut Matrix);

    /// Multiplies each key by a block's `rows` of `queries`.
    ///
    /// # Safety
    /// As for [`Self::widen`], and the columns must be whole steps.
    unsafe fn score(
        &self,
        keys: &Tokens<'_>,
        queries: &Matrix,
        rows: Range<usize>,
        block: &mut Block,
        prefetcher: &mut Prefetcher,
    );

    /// Turns products into weights and adds them to `rows` of `states`, rescaling those whose reference rises.
    fn weigh(&self, scoring: &Scoring<'_>, block: &mut Block, states: &mut States, rows: Range<usize>);

    /// Adds the weighted values to the same `rows` of `sums`.
    ///
    /// # Safety
    /// As for [`Self::score`].
    unsafe fn accumulate(
        &self,
        values: &Tokens<'_>,
        block: &Block,
        sums: &mut Matrix,
        rows: Range<usize>,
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

    fn reorder(&self, rows: &mut [f32], to: Order) {
        self.0.vectorize(
            #[inline(always)]
            || products::reorder::<S, E>(self.0, rows, to),
        );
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
        rows: Range<usize>,
        block: &mut Block,
        prefetcher: &mut Prefetcher,
    ) {
        // A block's sums take about half the registers.
        let score = match rows.len() {
            1 => products::score::<S, E, 1, 4>,
            2 => products::score::<S, E, 2, 4>,
            3 if const { S::REGISTERS < 32 } => products::score::<S, E, 3, 3>,
            3 => products::score::<S, E, 3, 4>,
            _ if const { S::REGISTERS < 32 } => products::score::<S, E, 4, 2>,
            _ => products::score::<S, E, 4, 4>,
        };
        // SAFETY: the caller's promise.
        unsafe { score(self.0, keys, queries.rows(rows.start, rows.len()), block, prefetcher) }
    }

    fn weigh(&self, scoring: &Scoring<'_>, block: &mut Block, states: &mut States, rows: Range<usize>) {
        let (stride, sums) = (states.values.stride(), states.values.rows_mut(rows.start, rows.len()));
        softmax::weigh(self.0, scoring, block, &mut states.weights[rows], sums, stride);
    }

    unsafe fn accumulate(
        &self,
        values: &Tokens<'_>,
        block: &Block,
        sums: &mut Matrix,
        rows: Range<usize>,
        prefetcher: &mut Prefetcher,
    ) {
        let accumulate = match rows.len() {
            1 => products::accumulate::<S, E, 1, 4>,
            2 => products::accumulate::<S, E, 2, 2>,
            3 if const { S::REGISTERS < 32 } => products::accumulate::<S, E, 3, 1>,
            3 => products::accumulate::<S, E, 3, 2>,
            _ if const { S::REGISTERS < 32 } => products::accumulate::<S, E, 4, 1>,
            _ => products::accumulate::<S, E, 4, 2>,
        };
        // SAFETY: the caller's promise.
        unsafe { accumulate(self.0, values, block, sums.rows_mut(rows.start, rows.len()), prefetcher) }
    }
}
