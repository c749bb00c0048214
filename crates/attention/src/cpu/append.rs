//! Storing new tokens in the cache.

use std::slice;

use warpcell_core::{Result, require};
use warpcell_cpu::{Float, for_each, quantise, threads};

use super::batch::Batch;
use super::memory::{Slot, float, pointer, read, write};
use crate::MAX_KEY_DIM;
use crate::problem::{Append, Cache, Format, Plane, Rotation};

/// Rows worth waking a thread for.
const ROWS_PER_TASK: usize = 256;
/// Slots are dealt to threads in runs, so that two seldom write one cache line.
const SLOTS_PER_RUN: usize = 16;

struct Token {
    slot: Slot,
    /// The address of its first head in each plane of new rows.
    rows: [usize; 2],
    position: usize,
}

struct Writer<'a> {
    cache: &'a Cache,
    new_kv: &'a [Plane; 2],
    float: Float,
    rotation: Rotation,
}

/// # Safety
/// `problem` must have been validated from live host memory.
pub(crate) unsafe fn append(problem: &Append) -> Result<()> {
    let Append { cache, new_kv, .. } = problem;
    let page_size = cache.page_size as usize;
    let capacity = cache.pages as usize * page_size;
    let mut tokens = Vec::with_capacity(problem.tokens as usize);
    // SAFETY: `slots` has an entry for each token, and pages are used only once they are known to be in the cache.
    unsafe {
        cache.check_fp8_scales()?;
        for token in 0..problem.tokens as usize {
            let address = problem.slots as usize + token * problem.slot_bytes as usize;
            let slot: i64 = if problem.slot_bytes == 4 { read::<i32>(address).into() } else { read(address) };
            let Ok(slot) = usize::try_from(slot) else { continue };
            require!(
                slot < capacity,
                "slots",
                "gives token {token} slot {slot}, but the cache has {capacity} slots"
            );
            let slot = Slot { page: slot / page_size, token: slot % page_size };
            cache.check_page_pointers(slot.page)?;
            tokens.push(Token { slot, rows: new_kv.map(|plane| plane.at(0, token, 0)), position: 0 });
        }
        Writer { cache, new_kv, float: float(problem.format), rotation: Rotation::default() }
            .store_all(&tokens);
    }
    Ok(())
}

/// Stores the query tokens' own keys and values, if the call has them.
pub(super) fn append_queries(batch: &Batch<'_>) {
    let problem = batch.problem;
    let new_kv = &problem.new_kv;
    if new_kv[0].base == 0 {
        return;
    }
    let tokens = batch.queries.iter().filter_map(|query| {
        let position = query.position()?;
        // SAFETY: a query sees its own key, which is past any shared prefix.
        let (slot, _) = unsafe { batch.slot(query.request, position) };
        Some(Token { slot, rows: new_kv.map(|plane| query.address(&plane, 0)), position })
    });
    let writer =
        Writer { cache: &problem.cache, new_kv, float: float(problem.format), rotation: problem.rotation };
    // SAFETY: the batch has checked these slots, and their positions against RoPE's table.
    unsafe { writer.store_all(&tokens.collect::<Vec<_>>()) }
}

impl Writer<'_> {
    /// # Safety
    /// Each token's slot, rows and position must be valid for this writer's live, writable cache.
    unsafe fn store_all(&self, tokens: &[Token]) {
        let rows = tokens.len() * self.cache.kv_heads as usize * self.cache.stored_sides();
        let tasks = rows.div_ceil(ROWS_PER_TASK).min(threads());
        // Dealing by slot keeps even a repeated slot on one thread.
        let owner = |slot: Slot| (slot.page + slot.token / SLOTS_PER_RUN) % tasks;
        for_each(tasks, |task| {
            let mut row = [0.0; MAX_KEY_DIM];
            for token in tokens.iter().filter(|token| owner(token.slot) == task) {
                for side in 0..self.cache.stored_sides() {
                    // SAFETY: the caller's promise, and the slot is this task's.
                    unsafe { self.store(token, side, &mut row[..self.cache.sides[side].dim as usize]) };
                }
            }
        });
    }

    /// # Safety
    /// As for [`Self::store_all`], and no other thread may be using the slot.
    unsafe fn store(&self, token: &Token, side: usize, row: &mut [f32]) {
        let (cache, stored) = (self.cache, &self.cache.sides[side]);
        // SAFETY: the caller's promise; `row` and `codes` have the side's width.
        unsafe {
            let place = cache.place(side, token.slot);
            for head in 0..cache.kv_heads as usize {
                self.float.read(pointer(token.rows[side] + head * self.new_kv[side].head as usize), row);
                if side == 0 {
                    self.rotation.apply(row, token.position, self.float);
                }
                let target = pointer(place.data + head * stored.data.head as usize);
                let codes = || slice::from_raw_parts_mut(target, cache.bytes_in_row(side));
                let pair = place.scales + head * stored.scales.head as usize;
                match cache.format {
                    Format::F32 | Format::F16 | Format::Bf16 => self.float.write(row, target),
                    Format::Fp8 => quantise::fp8(row, stored.fp8_scale(head), codes()),
                    Format::Int8 => write(pair, quantise::int8(row, codes())),
                    Format::Int4 => write(pair, quantise::int4(row, codes())),
                }
            }
        }
    }
}
