//! Moves, loads, stores, address conversions and cache hints.

use super::convert::widen_into;
use crate::fault::{Result, ensure};
use crate::machine::access::{Address, Space, WINDOW_SHIFT};
use crate::machine::clocks::Actor;
use crate::machine::lanes::{Flow, Lanes, Slot, Step, each, first, map1, map2, vector_step};
use crate::ptx::decoder::{Decoder, Register, unsupported};
use crate::ptx::syntax::{Type, U64};

pub const SCOPES: &[&str] = &["cta", "gpu", "sys"];
const EVICTIONS: &[&str] =
    &["L1::evict_normal", "L1::evict_unchanged", "L1::evict_first", "L1::evict_last", "L1::no_allocate"];

fn halves(register: Register) -> [Register; 2] {
    [register.lower(), register.upper()]
}

pub fn mov(decoder: &mut Decoder) -> Result<()> {
    let ty = decoder.ty()?;
    let results = decoder.destinations()?;
    let values = decoder.sources(ty)?;
    let parts = results.len().max(values.len()) as u32;
    ensure!(
        matches!(parts, 1 | 2 | 4) && ty.bits() / parts >= 8,
        InvalidPtx,
        "a vector of {parts} does not fit the type"
    );
    let bits = ty.bits() / parts;
    let per_word = (32 / bits).max(1) as usize;
    match (&results[..], &values[..]) {
        (&[result], &[value]) => decoder.copy(result, value),
        (&[result], [_, ..]) => {
            for (word, values) in halves(result).into_iter().zip(values.chunks(per_word)) {
                // Each part goes in above those before it, and the next overwrites its undefined upper bits.
                let mut packed = values[0];
                for (index, &value) in (1..).zip(&values[1..]) {
                    let shift = index * bits;
                    let run = map2(move |low: u32, high: u32| low & !(u32::MAX << shift) | high << shift);
                    decoder.compute(run, word, &[packed, value]);
                    packed = word;
                }
                if values.len() == 1 {
                    decoder.copy(word, packed);
                }
            }
        }
        ([_, ..], &[value]) => {
            for (word, results) in halves(value).into_iter().zip(results.chunks(per_word)) {
                for (index, &result) in (0..).zip(results) {
                    let shift = index * bits;
                    decoder.compute(map1(move |word: u32| word >> shift), result, &[word]);
                }
            }
        }
        _ => return Err(unsupported()),
    }
    Ok(())
}

pub fn convert_address(decoder: &mut Decoder) -> Result<()> {
    let (from_generic, space) = (decoder.flag("to"), decoder.space());
    decoder.require(&["u64"])?;
    ensure!(space != Space::Generic, InvalidPtx, "expected a state space");
    let (result, address) = (decoder.destination()?, decoder.source(U64)?);
    let shift = decoder.constant(if from_generic { space.window().wrapping_neg() } else { space.window() });
    decoder.compute(map2(u64::wrapping_add), result, &[address, shift]);
    Ok(())
}

pub fn is_space(decoder: &mut Decoder) -> Result<()> {
    let space = decoder.space();
    ensure!(space != Space::Generic, InvalidPtx, "expected a state space");
    decoder.apply(map1(move |address: u64| address >> WINDOW_SHIFT == space as u64), &[U64])
}

pub fn prefetch_size(decoder: &mut Decoder) -> Result<()> {
    decoder.flag_from(75, &["L2::64B", "L2::128B"])?;
    decoder.flag_from(80, &["L2::256B"]).map(drop)
}

/// Takes the modifiers that order or cache an access. One warp runs at a time, so they change no result.
fn shape(decoder: &mut Decoder, ordering: &str, caches: &[&str]) -> Result<(Space, Type, usize)> {
    if decoder.flag_from(70, &["relaxed", ordering])? {
        decoder.choose(SCOPES)?;
    } else {
        decoder.one_of(&["weak", "volatile"]);
    }
    decoder.one_of(caches);
    decoder.flag_from(70, EVICTIONS)?;
    decoder.cache_policy()?;
    let count = match decoder.one_of(&["v2", "v4"]) {
        Some("v2") => 2,
        Some(_) => 4,
        None => 1,
    };
    let (space, ty) = (decoder.space(), decoder.ty()?);
    ensure!(
        ty != Type::Pred && ty.bits() as usize * count <= 128,
        InvalidPtx,
        "no access has this type and length"
    );
    Ok((space, ty, count))
}

/// The slots of a vector's elements, each of at most 32 bits.
fn element_slots(registers: &[Register], ty: Type, count: usize) -> Result<Vec<Slot>> {
    ensure!(registers.len() == count, InvalidPtx, "expected {count} registers");
    Ok(registers
        .iter()
        .flat_map(|register| register.slots().into_iter().take(ty.bits().div_ceil(32) as usize))
        .collect())
}

trait Element: Copy + PartialEq + Into<u32> + 'static {
    fn truncate(word: u32) -> Self;
}

macro_rules! elements {
    ($($ty:ty)*) => {$(
        impl Element for $ty {
            fn truncate(word: u32) -> Self {
                word as Self
            }
        }
    )*};
}

elements!(u8 u16 u32);

/// Picks the instance of a step for a vector's shape.
macro_rules! by_shape {
    ($step:ident, $ty:expr, $slots:expr, $address:expr) => {
        match ($ty.bits(), $slots.len()) {
            (8, 1) => $step::<u8, 1>($address),
            (8, 2) => $step::<u8, 2>($address),
            (8, _) => $step::<u8, 4>($address),
            (16, 1) => $step::<u16, 1>($address),
            (16, 2) => $step::<u16, 2>($address),
            (16, _) => $step::<u16, 4>($address),
            (_, 1) => $step::<u32, 1>($address),
            (_, 2) => $step::<u32, 2>($address),
            _ => $step::<u32, 4>($address),
        }
    };
}

fn load_step<E: Element, const N: usize>(address: Address) -> Step {
    vector_step(
        #[inline(always)]
        move |warp, block, slots, mask| {
            let (results, base) = slots.split_at(N);
            let mut values = [Lanes::default(); N];
            if address.space == Space::Parameter
                && (base == Register::ZERO.slots() || warp.is_uniform(base, mask))
            {
                let bytes = size_of::<[E; N]>();
                let (_, pointer) = block.locate_lane(warp, first(mask), address, base, bytes, bytes)?;
                // SAFETY: `locate_lane` checked that these bytes can be reached.
                values = unsafe { pointer.cast::<[E; N]>().read_unaligned() }
                    .map(|element| Lanes([element.into(); 32]));
            } else {
                let places = block.locate(warp, address, base, size_of::<[E; N]>(), mask)?;
                block.note_reads(warp, &places, size_of::<[E; N]>())?;
                for lane in each(mask) {
                    // SAFETY: `locate` checked that each active lane can reach these bytes.
                    let elements = unsafe { places.at::<[E; N]>(lane).read_unaligned() };
                    values
                        .iter_mut()
                        .zip(elements)
                        .for_each(|(values, element)| values.0[lane] = element.into());
                }
                if warp.early & mask & !places.shared != 0 {
                    block.make_stale(&places, warp.early & mask, size_of::<E>(), &mut values);
                }
            }
            warp.set_all(results, &values, mask);
            Ok(Flow::Next)
        },
    )
}

fn store_step<E: Element, const N: usize>(address: Address) -> Step {
    vector_step(
        #[inline(always)]
        move |warp, block, slots, mask| {
            let places = block.locate(warp, address, &slots[N..], size_of::<[E; N]>(), mask)?;
            let values: [&[u32; 32]; N] = std::array::from_fn(|index| warp.get(slots[index]));
            block.store(warp, &places, (Actor::Thread, mask), |lane| {
                values.map(|values| E::truncate(values[lane]))
            })?;
            Ok(Flow::Next)
        },
    )
}

pub fn load(decoder: &mut Decoder) -> Result<()> {
    decoder.flag("nc");
    prefetch_size(decoder)?;
    let (space, ty, count) = shape(decoder, "acquire", &["ca", "cg", "cs", "lu", "cv"])?;
    let results = decoder.destinations()?;
    let (address, base) = decoder.address(space)?;
    let slots = element_slots(&results, ty, count)?;
    decoder.emit(by_shape!(load_step, ty, slots, address), &slots, &base.slots());
    for result in results {
        if ty.bits() < 32 && ty.is_signed() || ty.bits() < 64 && result.is_wide() {
            widen_into(decoder, result, result, ty);
        }
    }
    Ok(())
}

pub fn store(decoder: &mut Decoder) -> Result<()> {
    let (space, ty, count) = shape(decoder, "release", &["wb", "cg", "cs", "wt"])?;
    let (address, base) = decoder.address(space)?;
    let slots = element_slots(&decoder.sources(ty)?, ty, count)?;
    decoder.emit(by_shape!(store_step, ty, slots, address), &[], &[&slots[..], &base.slots()].concat());
    Ok(())
}

/// A prefetch of any address is harmless, so it takes no step.
pub fn prefetch(decoder: &mut Decoder) -> Result<()> {
    let space = decoder.space();
    if !decoder.flag_from(80, &["L2::evict_last", "L2::evict_normal"])? {
        decoder.choose(&["L1", "L2"])?;
    }
    decoder.address(space).map(drop)
}

/// A policy is opaque, and changes no result.
pub fn create_policy(decoder: &mut Decoder) -> Result<()> {
    decoder.needs(80)?;
    decoder.require(&["fractional", "b64"])?;
    decoder.choose(&["L2::evict_last", "L2::evict_normal", "L2::evict_first", "L2::evict_unchanged"])?;
    decoder.one_of(&["L2::evict_first", "L2::evict_unchanged"]);
    let policy = decoder.destination()?;
    if decoder.has_operand() {
        decoder.source(Type::F32)?;
    }
    decoder.copy(policy, Register::ZERO);
    Ok(())
}
