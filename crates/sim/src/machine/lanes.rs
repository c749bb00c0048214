//! Registers, and the adaptors that turn a function of one lane into a step of a whole warp.

use super::{Block, Warp};
use crate::fault::Result;

pub const ALL: u32 = u32::MAX;

/// An index into a warp's registers.
pub type Slot = u32;

/// One 32-bit register of every lane. A 64-bit register is two; a narrower one leaves its upper bits
/// undefined; a predicate is all zeros or all ones.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub struct Lanes(pub [u32; 32]);

const LANE_BITS: [u32; 32] = {
    let mut bits = [0; 32];
    let mut lane = 0;
    while lane < 32 {
        bits[lane] = 1 << lane;
        lane += 1;
    }
    bits
};

#[inline(always)]
pub fn has(mask: u32, lane: usize) -> bool {
    mask & LANE_BITS[lane] != 0
}

pub fn first(mask: u32) -> usize {
    mask.trailing_zeros() as usize % 32
}

/// The lanes of a mask, lowest first.
#[inline(always)]
pub fn each(mut mask: u32) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let lane = (mask != 0).then(|| first(mask));
        mask &= mask.wrapping_sub(1);
        lane
    })
}

impl Lanes {
    #[inline(always)]
    pub fn from_fn(mut value: impl FnMut(usize) -> u32) -> Self {
        let mut lanes = Self::default();
        for lane in 0..32 {
            lanes.0[lane] = value(lane);
        }
        lanes
    }

    /// The lanes in which a predicate holds.
    #[inline(always)]
    pub fn mask(&self) -> u32 {
        (0..32).fold(0, |mask, lane| mask | (self.0[lane] & LANE_BITS[lane]))
    }

    #[inline(never)]
    pub fn blend(&mut self, values: &Self, mask: u32) {
        for lane in 0..32 {
            let chosen = u32::from(has(mask, lane)).wrapping_neg();
            self.0[lane] = values.0[lane] & chosen | self.0[lane] & !chosen;
        }
    }
}

/// What the active lanes do after a step. It is as wide as a fault, so a step returns in registers.
#[repr(usize)]
pub enum Flow {
    Next,
    Jump,
    Exit,
    /// Nothing was done: try the step again once others have run.
    Wait,
    /// Go on to the next step, but let others run first.
    Yield,
}

/// The work of one instruction, or a part of it, given its operands' slots and the active lanes.
pub type Step = Box<dyn Fn(&mut Warp, &mut Block, &[Slot], u32) -> Result<Flow> + Send + Sync>;

pub fn step<F>(run: F) -> Step
where
    F: Fn(&mut Warp, &mut Block, &[Slot], u32) -> Result<Flow> + Send + Sync + 'static,
{
    Box::new(run)
}

#[cfg(target_arch = "x86_64")]
#[inline]
pub fn has_avx2() -> bool {
    is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c")
}

/// Like [`step`], compiled a second time for AVX2. Mark `run` `#[inline(always)]`.
pub fn vector_step<F>(run: F) -> Step
where
    F: Fn(&mut Warp, &mut Block, &[Slot], u32) -> Result<Flow> + Send + Sync + 'static,
{
    #[cfg(target_arch = "x86_64")]
    if has_avx2() {
        // A closure takes on the target features of the function that it is written in.
        #[target_feature(enable = "avx2,fma,f16c")]
        fn with_avx2<F>(run: F) -> Step
        where
            F: Fn(&mut Warp, &mut Block, &[Slot], u32) -> Result<Flow> + Send + Sync + 'static,
        {
            Box::new(move |warp, block, slots, mask| run(warp, block, slots, mask))
        }
        // SAFETY: the processor has the features.
        return unsafe { with_avx2(run) };
    }
    Box::new(run)
}

/// What one lane of a register can hold.
pub trait Value: Copy {
    const WIDE: bool = false;
    fn from_words(low: u32, high: u32) -> Self;
    fn words(self) -> u64;
}

/// An f32 whose subnormals read and write as zero, as with `.ftz`.
#[derive(Clone, Copy)]
pub struct Flushed(pub f32);

#[inline(always)]
pub fn flush(bits: u32) -> u32 {
    if bits & 0x7f80_0000 == 0 { bits & 0x8000_0000 } else { bits }
}

macro_rules! values {
    ($($ty:ty, $wide:literal, |$bits:ident| $decode:expr, |$value:ident| $encode:expr;)*) => {$(
        impl Value for $ty {
            const WIDE: bool = $wide;

            #[inline(always)]
            fn from_words(low: u32, high: u32) -> Self {
                let $bits = u64::from(low) | u64::from(high) << 32;
                $decode
            }

            #[inline(always)]
            fn words(self) -> u64 {
                let $value = self;
                $encode
            }
        }
    )*};
}

values! {
    u32, false, |bits| bits as u32, |value| value.into();
    i32, false, |bits| bits as i32, |value| (value as u32).into();
    u64, true, |bits| bits, |value| value;
    i64, true, |bits| bits as i64, |value| value as u64;
    bool, false, |bits| bits as u32 != 0, |value| u32::from(value).wrapping_neg().into();
    // The GPU's arithmetic gives one NaN, whatever went in.
    f32, false, |bits| f32::from_bits(bits as u32),
        |value| u64::from(if value.is_nan() { 0x7fff_ffff } else { value.to_bits() });
    f64, true, |bits| f64::from_bits(bits), |value| value.to_bits();
    Flushed, false, |bits| Flushed(f32::from_bits(flush(bits as u32))),
        |value| flush(value.0.words() as u32).into();
}

/// A step over the slots that `Decoder::compute` lays out: low and high of the result, then of three inputs.
pub fn map3<D: Value, A: Value, B: Value, C: Value>(
    f: impl Fn(A, B, C) -> D + Send + Sync + 'static,
) -> Step {
    vector_step(
        #[inline(always)]
        move |warp, _, slots, mask| {
            let slots = &slots[..8];
            let (a, a_high) = warp.planes::<A>(slots[2], slots[3]);
            let (b, b_high) = warp.planes::<B>(slots[4], slots[5]);
            let (c, c_high) = warp.planes::<C>(slots[6], slots[7]);
            let (mut low, mut high) = (Lanes::default(), Lanes::default());
            for lane in 0..32 {
                let result = f(
                    A::from_words(a[lane], a_high[lane]),
                    B::from_words(b[lane], b_high[lane]),
                    C::from_words(c[lane], c_high[lane]),
                );
                low.0[lane] = result.words() as u32;
                high.0[lane] = (result.words() >> 32) as u32;
            }
            warp.set(slots[0], low, mask);
            if D::WIDE {
                warp.set(slots[1], high, mask);
            }
            Ok(Flow::Next)
        },
    )
}

pub fn map2<D: Value, A: Value, B: Value>(f: impl Fn(A, B) -> D + Send + Sync + 'static) -> Step {
    map3(
        #[inline(always)]
        move |a, b, _: u32| f(a, b),
    )
}

pub fn map1<D: Value, A: Value>(f: impl Fn(A) -> D + Send + Sync + 'static) -> Step {
    map3(
        #[inline(always)]
        move |a, _: u32, _: u32| f(a),
    )
}

/// Like [`map3`] on raw bits, one active lane at a time: slower to run and far quicker to compile.
pub fn scalar(f: impl Fn(u64, u64, u64) -> u64 + Send + Sync + 'static) -> Step {
    fn boxed(f: Box<dyn Fn(u64, u64, u64) -> u64 + Send + Sync>) -> Step {
        step(move |warp, _, slots, mask| {
            for lane in each(mask) {
                let [a, b, c] = [2, 4, 6].map(|at| warp.wide(&slots[at..], lane));
                warp.set_wide(slots, lane, f(a, b, c));
            }
            Ok(Flow::Next)
        })
    }
    boxed(Box::new(f))
}
