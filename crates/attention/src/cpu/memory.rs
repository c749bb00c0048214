//! Finding things in a validated problem, whose addresses are integers.

use std::{ptr, slice};

use warpcell_core::{Result, require};
use warpcell_cpu::Float;

use crate::problem::{Cache, Format, Plane, Rotation, Side, Table};

pub(super) fn pointer<T>(address: usize) -> *mut T {
    ptr::with_exposed_provenance_mut(address)
}

/// # Safety
/// A `T` must be at `address`, aligned.
pub(super) unsafe fn read<T: Copy>(address: usize) -> T {
    // SAFETY: the caller's promise.
    unsafe { pointer::<T>(address).read() }
}

/// # Safety
/// `address` must be aligned, and this thread's to write a `T` to.
pub(super) unsafe fn write<T: Copy>(address: usize, value: T) {
    // SAFETY: the caller's promise.
    unsafe { pointer::<T>(address).write(value) }
}

/// The float type of queries, outputs, or a cache that is not quantised.
pub(super) fn float(format: Format) -> Float {
    match format {
        Format::F16 => Float::F16,
        Format::Bf16 => Float::Bf16,
        _ => Float::F32,
    }
}

impl Plane {
    /// Wraps, because the base of a page's scales may be a negative offset.
    pub(super) fn at(&self, outer: usize, token: usize, head: usize) -> usize {
        let offset = outer * self.outer as usize + token * self.token as usize + head * self.head as usize;
        (self.base as usize).wrapping_add(offset)
    }
}

impl Table {
    /// # Safety
    /// The entry must be inside a table of `T`.
    pub(super) unsafe fn entry<T: Copy>(&self, row: usize, column: usize) -> T {
        // SAFETY: the caller's promise.
        unsafe { read(self.base as usize + row * self.row as usize + column * size_of::<T>()) }
    }
}

impl Side {
    /// # Safety
    /// The cache must be fp8, and `head` one of its heads.
    pub(super) unsafe fn fp8_scale(&self, head: usize) -> f32 {
        // SAFETY: the caller's promise.
        if self.scales.base == 0 { self.scale } else { unsafe { read(self.scales.at(0, 0, head)) } }
    }
}

/// A token's place in the cache.
#[derive(Debug, Clone, Copy)]
pub(super) struct Slot {
    pub page: usize,
    pub token: usize,
}

/// Where a token's first head is, on one side of the cache.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pub data: usize,
    /// Meaningful for integer caches alone.
    pub scales: usize,
}

impl Cache {
    /// How many sides have memory of their own.
    pub(super) fn stored_sides(&self) -> usize {
        if self.v_in_k != 0 { 1 } else { 2 }
    }

    pub(super) fn bytes_in_row(&self, side: usize) -> usize {
        (self.sides[side].dim * self.format.bits() / 8) as usize
    }

    /// # Safety
    /// `slot.page` must be below `self.pages`.
    pub(super) unsafe fn place(&self, side: usize, slot: Slot) -> Place {
        let Side { data, scales, .. } = &self.sides[side];
        // SAFETY: the caller's promise.
        let origin = unsafe { self.page_pointer(side, slot.page) }.unwrap_or(0);
        // With page pointers the planes describe one page, so their `outer` is 0.
        let [data, scales] =
            [data, scales].map(|plane| origin.wrapping_add(plane.at(slot.page, slot.token, 0)));
        Place { data, scales }
    }

    /// # Safety
    /// `page` must be below `self.pages`.
    unsafe fn page_pointer(&self, side: usize, page: usize) -> Option<usize> {
        let (table, width) = (&self.sides[side].pointers, self.pages_per_request as usize);
        // SAFETY: the table has an entry for each page.
        (table.base != 0).then(|| unsafe { table.entry(page / width, page % width) })
    }

    /// # Safety
    /// `page` must be below `self.pages`.
    pub(super) unsafe fn check_page_pointers(&self, page: usize) -> Result<()> {
        let width = self.pages_per_request as usize;
        for (side, name) in ["k_pages", "v_pages"].into_iter().enumerate() {
            // SAFETY: the caller's promise.
            if let Some(address) = unsafe { self.page_pointer(side, page) } {
                let usable = address != 0 && address.is_multiple_of(16);
                let entry = || [page / width, page % width];
                require!(
                    usable,
                    name,
                    "has {address:#x} at {:?}, which is null or not aligned to 16 bytes",
                    entry()
                );
            }
        }
        Ok(())
    }

    /// # Safety
    /// The cache must have been validated from live host memory.
    pub(super) unsafe fn check_fp8_scales(&self) -> Result<()> {
        if self.format == Format::Fp8 {
            for (side, name) in self.sides.iter().zip(["k_scale", "v_scale"]) {
                for head in 0..self.kv_heads as usize {
                    // SAFETY: the caller's promise.
                    let scale = unsafe { side.fp8_scale(head) };
                    let usable = scale.is_normal() && scale > 0.0;
                    require!(usable, name, "is {scale} for head {head}, but must be positive and finite");
                }
            }
        }
        Ok(())
    }
}

impl Rotation {
    /// Rotates `row` if the call has RoPE, and rounds the result to `float`.
    ///
    /// # Safety
    /// With RoPE, `position` must be a row of its table.
    pub(super) unsafe fn apply(&self, row: &mut [f32], position: usize, float: Float) {
        if self.pairs != 0 {
            let rotated = &mut row[self.offset as usize..][..2 * self.pairs as usize];
            let address = self.cos_sin.base as usize + position * self.cos_sin.row as usize;
            // SAFETY: the caller's promise, and a row has two numbers for each pair.
            let cos_sin = unsafe { slice::from_raw_parts(pointer(address), rotated.len()) };
            warpcell_cpu::rotate(rotated, cos_sin, self.interleaved != 0);
            float.round(rotated);
        }
    }
}
