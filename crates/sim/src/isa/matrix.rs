//! Warp-wide matrix instructions.
//!
//! All are built from one fragment: an 8 x 8 matrix of halves in one register, where lane `4r + c` holds
//! columns `2c` and `2c + 1` of row `r`.

use super::minifloat::{Bf16, F16, Minifloat};
use super::product::Left;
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
    let moved = Lanes::from_fn(|lane| fragment.0[lane % 4 * 8 + lane / 4 % 2 * 4 + lane / 8]);
    let mut result = Lanes::default();
    for (result, pairs) in result.0.as_chunks_mut::<8>().0.iter_mut().zip(moved.0.as_chunks::<8>().0) {
        for index in 0..4 {
            result[index] = pairs[index] & 0xffff | pairs[4 + index] << 16;
            result[4 + index] = pairs[index] >> 16 | pairs[4 + index] & 0xffff_0000;
        }
    }
    result
}

#[inline(always)]
pub fn registers(warp: &Warp, slots: &[Slot]) -> [Lanes; 4] {
    let register = |index: usize| warp.registers[slots[index] as usize];
    [register(0), register(1), register(2), register(3)]
}

fn multiply_step<H: Minifloat>() -> Step {
    vector_step(
        #[inline(always)]
        |warp, _, slots, mask| {
            if !warp_present(warp, mask)? {
                return Ok(Flow::Wait);
            }
            let register = |index: usize| &warp.registers[slots[index] as usize];
            let mut sums = registers(warp, &slots[10..]);
            let a = Left::new::<H>([register(4), register(5), register(6), register(7)]);
            a.accumulate::<H>([register(8), register(9)], &mut sums);
            warp.set_all(slots, &sums, ALL);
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
