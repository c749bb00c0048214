//! Each vector primitive against its scalar definition, at every level that the machine has.

use std::marker::PhantomData;

use warpcell_core::{F8E4M3, bf16, f16};
use warpcell_cpu::simd::prelude::*;
use warpcell_cpu::simd::{Bf16, Encoding, F16, F32, Fp8, Int4, Int8, Lanes, exp, tanh};
use warpcell_cpu::{Kernel, Level};

struct Decode<'a, E>(&'a [u8], PhantomData<E>);

impl<E: Encoding> Kernel for Decode<'_, E> {
    type Output = Vec<f32>;

    #[inline(always)]
    fn run<S: Lanes>(self, simd: S) -> Vec<f32> {
        let mut values = Vec::new();
        for bytes in self.0.chunks_exact(2 * S::LANES * E::BITS / 8) {
            // SAFETY: `bytes` holds two vectors' elements.
            let [first, second] = unsafe { E::load(simd, bytes.as_ptr()) };
            for vector in if E::EVENS_FIRST { first.interleave(second).into() } else { [first, second] } {
                values.extend_from_slice((vector * E::UNIT).as_slice());
            }
        }
        values
    }
}

fn assert_decodes<E: Encoding>(bytes: &[u8], expected: impl Iterator<Item = f32> + Clone) {
    let bits = |value: f32| (!value.is_nan()).then_some(value.to_bits());
    let misaligned = [&[0], bytes].concat();
    for level in Level::available() {
        let values = level.dispatch(Decode::<E>(&misaligned[1..], PhantomData));
        assert!(values.into_iter().map(bits).eq(expected.clone().map(bits)), "{level}");
    }
}

#[test]
fn every_code_loads_exactly() {
    let (bytes, words) = (0..=u8::MAX, 0..=u16::MAX);
    let all_bytes: Vec<u8> = bytes.clone().collect();
    let all_words: Vec<u8> = words.clone().flat_map(u16::to_le_bytes).collect();
    let floats = all_words.as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes));
    assert_decodes::<F32>(&all_words, floats);
    assert_decodes::<F16>(&all_words, words.clone().map(|bits| f16::from_bits(bits).to_f32()));
    assert_decodes::<Bf16>(&all_words, words.map(|bits| bf16::from_bits(bits).to_f32()));
    assert_decodes::<Fp8>(&all_bytes, bytes.clone().map(|code| F8E4M3(code).to_f32()));
    assert_decodes::<Int8>(&all_bytes, bytes.clone().map(|code| f32::from(code as i8)));
    assert_decodes::<Int4>(&all_bytes, bytes.flat_map(|codes| [codes & 15, codes >> 4]).map(f32::from));
}

/// `exp(x)` and `tanh(x)`.
struct Functions(f32);

impl Kernel for Functions {
    type Output = [f32; 2];

    #[inline(always)]
    fn run<S: Lanes>(self, simd: S) -> [f32; 2] {
        let x = S::f32s::splat(simd, self.0);
        [exp(simd, x)[0], tanh(simd, x)[0]]
    }
}

#[test]
fn exp_and_tanh_keep_their_stated_accuracy() {
    let mut rng = fastrand::Rng::with_seed(3);
    for level in Level::available() {
        for _ in 0..50_000 {
            let x = (rng.f32() - 0.5) * 174.0 * 0.5f32.powi(rng.i32(0..24));
            let ([exp, tanh], exact) = (level.dispatch(Functions(x)).map(f64::from), f64::from(x));
            assert!((exp / exact.exp() - 1.0).abs() < 3e-7, "{level}: exp at {x}");
            assert!((tanh - exact.tanh()).abs() <= 5e-7 * exact.tanh().abs(), "{level}: tanh at {x}");
        }
        for (x, expected) in
            [(0.0, [1.0, 0.0]), (-88.0, [0.0, -1.0]), (-1e30, [0.0, -1.0]), (f32::NEG_INFINITY, [0.0, -1.0])]
        {
            assert_eq!(level.dispatch(Functions(x)), expected, "{level}");
        }
        assert!(level.dispatch(Functions(f32::NAN)).iter().all(|value| value.is_nan()), "{level}");
    }
}

struct SumEach;

impl Kernel for SumEach {
    type Output = ();

    #[inline(always)]
    fn run<S: Lanes>(self, simd: S) {
        let odd_numbers = || (1..).step_by(2).take(S::LANES);
        let vectors =
            odd_numbers().flat_map(|factor: u32| (0..S::LANES).map(move |lane| (factor << lane) as f32));
        let expected = odd_numbers().map(|factor| (factor * ((1 << S::LANES) - 1)) as f32);
        assert_eq!(simd.sum_each(&vectors.collect::<Vec<_>>()).as_slice(), expected.collect::<Vec<_>>());
    }
}

#[test]
fn sums_take_every_lane_and_keep_their_order() {
    Level::available().for_each(|level| level.dispatch(SumEach));
}
