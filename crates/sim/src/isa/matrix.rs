//! Warp-wide matrix instructions.
//!
//! All are built from one fragment: an 8 x 8 matrix of halves in one register, where lane `4r + c` holds
//! columns `2c` and `2c + 1` of row `r`.

use super::minifloat::{Bf16, F16, Minifloat};
use super::warp::warp_present;
use crate::fault::{Result, ensure};
use crate::machine::Warp;
use crate::machine::access::Space;
use crate::machine::clocks::Actor;
use crate::machine::lanes::{ALL, Flow, Lanes, Slot, Step, step, vector_step};
use crate::ptx::decoder::{Decoder, low_slots, unsupported};
use crate::ptx::syntax::{Type, U32};

#[inline(always)]
pub fn transposed(fragment: &Lanes) -> Lanes {
    let mut result = Lanes::default();
    for rows in 0..4 {
        for columns in 0..4 {
            let (upper, lower) = (fragment.0[8 * rows + columns], fragment.0[8 * rows + 4 + columns]);
            result.0[8 * columns + rows] = upper & 0xffff | lower << 16;
            result.0[8 * columns + 4 + rows] = upper >> 16 | lower & 0xffff_0000;
        }
    }
    result
}

/// The even and the odd columns of a fragment.
pub type Widened = [[f32; 32]; 2];

#[inline(always)]
pub fn widened<H: Minifloat>(fragment: &[u32; 32]) -> Widened {
    let mut columns = [[0.0; 32]; 2];
    for lane in 0..32 {
        (columns[0][lane], columns[1][lane]) = (H::widen(fragment[lane]), H::widen(fragment[lane] >> 16));
    }
    columns
}

/// Adds `a` (16 x 16) times the transpose of `b` (8 x 16) to a 16 x 8 accumulator, in `mma`'s register order.
#[inline(always)]
pub fn accumulate<H: Minifloat>(a: &[Widened; 4], b: [&[u32; 32]; 2], sums: &mut [Lanes; 4]) {
    // A row of the result is kept as its even columns and then its odd ones, as the registers hold it.
    let mut by_depth = [[0; 32]; 2];
    for (reordered, b) in by_depth.iter_mut().zip(b) {
        for pair in 0..4 {
            for place in 0..8 {
                reordered[8 * pair + place] = b[4 * (place % 4 * 2 + place / 4) + pair];
            }
        }
    }
    let b = [widened::<H>(&by_depth[0]), widened::<H>(&by_depth[1])];
    for half in 0..2 {
        let mut rows = [[0f32; 8]; 8];
        for depth in 0..4 {
            multiply_rows(&mut rows, &a[half + depth / 2 * 2][depth % 2], &b[depth / 2][depth % 2]);
        }
        for (odd, sum) in sums[2 * half..][..2].iter_mut().enumerate() {
            for lane in 0..32 {
                sum.0[lane] = (f32::from_bits(sum.0[lane]) + rows[lane / 4][4 * odd + lane % 4]).to_bits();
            }
        }
    }
}

/// A product of halves is exact in f32, so this needs no fused multiply.
#[inline(always)]
fn multiply_rows(rows: &mut [[f32; 8]; 8], a: &[f32; 32], b: &[f32; 32]) {
    for (row, sums) in rows.iter_mut().enumerate() {
        for (column, sum) in sums.iter_mut().enumerate() {
            let term = |pair: usize| a[4 * row + pair] * b[8 * pair + column];
            *sum += (term(0) + term(1)) + (term(2) + term(3));
        }
    }
}

#[inline(always)]
pub fn registers<const N: usize>(warp: &Warp, slots: &[Slot]) -> [Lanes; N] {
    std::array::from_fn(|index| Lanes(*warp.get(slots[index])))
}

fn multiply_step<H: Minifloat>() -> Step {
    vector_step(
        #[inline(always)]
        |warp, _, slots, mask| {
            if !warp_present(warp, mask)? {
                return Ok(Flow::Wait);
            }
            let mut a = [[[0.0; 32]; 2]; 4];
            for (a, &slot) in a.iter_mut().zip(&slots[4..8]) {
                *a = widened::<H>(warp.get(slot));
            }
            let mut sums = registers(warp, &slots[10..]);
            accumulate::<H>(&a, [warp.get(slots[8]), warp.get(slots[9])], &mut sums);
            slots.iter().zip(sums).for_each(|(&slot, sum)| warp.set(slot, sum, ALL));
            Ok(Flow::Next)
        },
    )
}

pub fn multiply(decoder: &mut Decoder) -> Result<()> {
    decoder.require(&["sync", "aligned", "row", "col"])?;
    let depth = if decoder.choose(&["m16n8k8", "m16n8k16"])? == "m16n8k8" { 1 } else { 2 };
    let (sm, run) = match [decoder.ty()?, decoder.ty()?, decoder.ty()?, decoder.ty()?] {
        [Type::F32, Type::F16, Type::F16, Type::F32] => {
            (if depth == 1 { 75 } else { 80 }, multiply_step::<F16>())
        }
        [Type::F32, Type::Bf16, Type::Bf16, Type::F32] => (80, multiply_step::<Bf16>()),
        _ => return Err(unsupported()),
    };
    decoder.needs(sm)?;
    let results = decoder.destinations()?;
    let (mut a, mut b, c) = (decoder.sources(U32)?, decoder.sources(U32)?, decoder.sources(Type::F32)?);
    let counts = [results.len(), a.len(), b.len(), c.len()];
    ensure!(counts == [4, 2 * depth, depth, 4], InvalidPtx, "wrong number of registers for the shape");
    let zero = decoder.constant(0);
    a.resize(4, zero);
    b.resize(2, zero);
    decoder.emit(run, &low_slots(&results), &low_slots(&[a, b, c].concat()));
    Ok(())
}

/// `ldmatrix` and `stmatrix`: lane `8m + r` gives the address of row `r` of matrix `m`.
pub fn transfer(decoder: &mut Decoder, loads: bool) -> Result<()> {
    decoder.needs(if loads { 75 } else { 90 })?;
    decoder.require(&["sync", "aligned", "m8n8", "b16"])?;
    let count = decoder.modifier(|name| ["x1", "x2", "x4"].iter().position(|&known| known == name));
    let (count, transposes, space) =
        (1 << count.ok_or_else(unsupported)?, decoder.flag("trans"), decoder.space());
    ensure!(matches!(space, Space::Shared | Space::Generic), InvalidPtx, "matrices live in shared memory");
    let results = if loads { decoder.destinations()? } else { Vec::new() };
    let (address, base) = decoder.address(space)?;
    let values = if loads { Vec::new() } else { decoder.sources(U32)? };
    ensure!(results.len() + values.len() == count, InvalidPtx, "expected {count} registers");
    let rows = ALL >> (32 - 8 * count);
    let run = vector_step(
        #[inline(always)]
        move |warp, block, slots, mask| {
            if !warp_present(warp, mask)? {
                return Ok(Flow::Wait);
            }
            let places = block.locate(warp, address, &slots[count..], 16, rows)?;
            ensure!(places.shared == rows, IllegalAddress, "a matrix row is not in shared memory");
            let oriented = |fragment: Lanes| if transposes { transposed(&fragment) } else { fragment };
            if loads {
                block.note_reads(warp, &places, 16)?;
                for (matrix, &slot) in slots[..count].iter().enumerate() {
                    let mut fragment = Lanes::default();
                    for (row, words) in fragment.0.as_chunks_mut().0.iter_mut().enumerate() {
                        // SAFETY: `locate` checked that the lane of each row can reach 16 bytes.
                        *words = unsafe { places.at::<[u32; 4]>(8 * matrix + row).read_unaligned() };
                    }
                    warp.set(slot, oriented(fragment), ALL);
                }
            } else {
                let fragments: Vec<Lanes> =
                    slots[..count].iter().map(|&slot| oriented(Lanes(*warp.get(slot)))).collect();
                block.store(warp, &places, (Actor::Thread, rows), |lane| {
                    fragments[lane / 8].0.as_chunks::<4>().0[lane % 8]
                })?;
            }
            Ok(Flow::Next)
        },
    );
    decoder.emit(run, &low_slots(&results), &[&low_slots(&values)[..], &base.slots()].concat());
    Ok(())
}

pub fn transpose(decoder: &mut Decoder) -> Result<()> {
    decoder.needs(75)?;
    decoder.require(&["sync", "aligned", "m8n8", "trans", "b16"])?;
    let (result, fragment) = (decoder.destination()?, decoder.source(U32)?);
    let run = step(|warp, _, slots, mask| {
        if !warp_present(warp, mask)? {
            return Ok(Flow::Wait);
        }
        warp.set(slots[0], transposed(&Lanes(*warp.get(slots[1]))), ALL);
        Ok(Flow::Next)
    });
    decoder.emit(run, &[result.low], &[fragment.low]);
    Ok(())
}
