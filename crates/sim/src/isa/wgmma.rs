//! `wgmma`. Each warp computes its 16 rows at once; its reads of shared memory stay open until it waits.

use super::matrix::{registers, transposed};
use super::minifloat::{Bf16, F16, Minifloat};
use super::product::Left;
use super::warp::warp_present;
use crate::fault::{Result, ensure, fault};
use crate::machine::clocks::Actor;
use crate::machine::lanes::{ALL, Flow, Lanes, Slot, Step, step, vector_step};
use crate::machine::{Block, SHARED_START, Warp};
use crate::ptx::decoder::{Decoder, low_slots, unsupported};
use crate::ptx::syntax::{Type, U32, U64};

/// A matrix in shared memory, as its descriptor lays it out.
struct Matrix {
    start: u32,
    leading: u32,
    stride: u32,
    /// The bytes in a swizzled row; 16 with no swizzle.
    width: u32,
    /// M or N, not K, is the contiguous dimension.
    transposed: bool,
}

impl Matrix {
    fn new(warp: &Warp, descriptor: &[Slot], transposed: bool) -> Result<Self> {
        let halves = warp.uniform(descriptor[0], ALL).zip(warp.uniform(descriptor[1], ALL));
        let (low, high) =
            halves.ok_or_else(|| fault!(IllegalInstruction, "the lanes give different descriptors"))?;
        ensure!(high >> 17 & 7 == 0, NotSupported, "a descriptor's base offset must be zero");
        let bytes = |field: u32| (field & 0x3fff) << 4;
        let width = [16, 128, 64, 32][high as usize >> 30];
        Ok(Self { start: bytes(low), leading: bytes(low >> 16), stride: bytes(high), width, transposed })
    }

    /// Rows `8 * tile` on of M or N, and `8 * depth` on of K.
    #[inline(always)]
    fn fragment(&self, warp: &Warp, block: &mut Block, tile: u32, depth: u32) -> Result<Lanes> {
        let chunks = self.width / 16;
        let corner = match (self.width, self.transposed) {
            (16, _) => tile * self.stride + depth * self.leading,
            (_, false) => tile * self.stride + depth * 16,
            (_, true) => {
                (tile >> chunks.trailing_zeros()) * self.leading
                    + (tile & (chunks - 1)) * 16
                    + depth * self.stride
            }
        };
        let view = block.clocks.view(warp.index);
        let stamp = block.clocks.stamp(Actor::Wgmma, warp.index, warp.step);
        let mut fragment = Lanes::default();
        for (row, words) in (0..).zip(fragment.0.as_chunks_mut::<4>().0) {
            let address = self.start + corner + row * self.width;
            let offset = (address ^ (address >> 7 & (chunks - 1)) << 4).wrapping_sub(SHARED_START) as usize;
            let Some(bytes) = block.shared.get(offset..offset + 16) else {
                let (offset, size) = (offset as i32, block.shared.len());
                return Err(fault!(
                    IllegalAddress,
                    "out-of-bounds shared access by wgmma at offset {offset} of {size}"
                ));
            };
            block.shadow.read(&view, offset, 16, 0, stamp)?;
            words
                .iter_mut()
                .zip(bytes.as_chunks().0)
                .for_each(|(word, &bytes)| *word = u32::from_le_bytes(bytes));
        }
        Ok(if self.transposed { transposed(&fragment) } else { fragment })
    }
}

#[derive(Clone, Copy)]
struct Form {
    tiles: usize,
    a_in_registers: bool,
    /// The sign bits to flip in each pair of A.
    negation: u32,
    transpose_a: bool,
    transpose_b: bool,
}

/// Slots: the accumulators twice, then B's descriptor, the scale of D, and A's descriptor or registers.
fn multiply_step<H: Minifloat>(form: Form) -> Step {
    vector_step(
        #[inline(always)]
        move |warp, block, slots, mask| {
            if !warp_present(warp, mask)? {
                return Ok(Flow::Wait);
            }
            let whole_group = (warp.index | 3) < block.clocks.warps();
            ensure!(whole_group, IllegalInstruction, "wgmma needs a whole group of four warps");
            let inputs = &slots[8 * form.tiles..];
            let mut a = [Lanes::default(); 4];
            for (index, a) in (0..).zip(&mut a) {
                let fragment = if form.a_in_registers {
                    Lanes(*warp.get(inputs[3 + index as usize]))
                } else {
                    let tile = warp.index as u32 % 4 * 2 + index % 2;
                    Matrix::new(warp, &inputs[3..], form.transpose_a)?.fragment(
                        warp,
                        block,
                        tile,
                        index / 2,
                    )?
                };
                *a = Lanes::from_fn(|lane| fragment.0[lane] ^ form.negation);
            }
            let a = Left::new::<H>(a.each_ref());
            let b = Matrix::new(warp, inputs, form.transpose_b)?;
            let adds = warp.get(inputs[2])[0] != 0;
            for (tile, results) in (0..).zip(slots[..4 * form.tiles].chunks(4)) {
                let b = [b.fragment(warp, block, tile, 0)?, b.fragment(warp, block, tile, 1)?];
                let mut sums = if adds { registers(warp, results) } else { Default::default() };
                a.accumulate::<H>(b.each_ref(), &mut sums);
                warp.set_all(results, &sums, ALL);
            }
            Ok(Flow::Next)
        },
    )
}

fn multiply(decoder: &mut Decoder) -> Result<()> {
    let columns =
        decoder.modifier(|name| name.strip_prefix("m64n")?.strip_suffix("k16")?.parse::<usize>().ok());
    let columns =
        columns.filter(|columns| (8..=256).contains(columns) && columns % 8 == 0).ok_or_else(unsupported)?;
    let types = [decoder.ty()?, decoder.ty()?, decoder.ty()?];
    let sums = low_slots(&decoder.destinations()?);
    let a_in_registers = decoder.at_list();
    let a =
        if a_in_registers { low_slots(&decoder.sources(U32)?) } else { decoder.source(U64)?.slots().into() };
    let fits = sums.len() == columns / 2 && (!a_in_registers || a.len() == 4);
    ensure!(fits, InvalidPtx, "wrong number of registers for the shape");
    let (b, adds) = (decoder.source(U64)?, decoder.source(Type::Pred)?);
    let scales = [decoder.literal()? as i64, decoder.literal()? as i64];
    ensure!(scales.iter().all(|scale| matches!(scale, 1 | -1)), InvalidPtx, "a scale must be 1 or -1");
    let form = Form {
        tiles: columns / 8,
        a_in_registers,
        negation: if scales[0] == scales[1] { 0 } else { 0x8000_8000 },
        transpose_a: !a_in_registers && decoder.literal()? != 0,
        transpose_b: decoder.literal()? != 0,
    };
    let run = match types {
        [Type::F32, Type::F16, Type::F16] => multiply_step::<F16>(form),
        [Type::F32, Type::Bf16, Type::Bf16] => multiply_step::<Bf16>(form),
        _ => return Err(unsupported()),
    };
    decoder.emit(run, &sums, &[&sums[..], &[b.low, b.high, adds.low], &a].concat());
    Ok(())
}

pub fn decode(decoder: &mut Decoder) -> Result<()> {
    decoder.needs_sm90a()?;
    decoder.require(&["sync", "aligned"])?;
    let keep = match decoder.choose(&["mma_async", "fence", "commit_group", "wait_group"])? {
        "mma_async" => return multiply(decoder),
        // It orders registers, which are always up to date here.
        "fence" => return Ok(()),
        "commit_group" => None,
        _ => Some(decoder.literal()? as usize),
    };
    let run = step(move |warp, block, _, mask| {
        if !warp_present(warp, mask)? {
            return Ok(Flow::Wait);
        }
        match keep {
            None => block.clocks.commit_wgmma(warp.index),
            Some(keep) => block.clocks.wait_for_wgmma(warp.index, keep),
        }
        Ok(Flow::Next)
    });
    decoder.emit(run, &[], &[]);
    Ok(())
}
