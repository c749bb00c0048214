//! `append_kv`: the cache must hold the reference quantiser's bytes in the named slots, and nothing else may change.

use fastrand::Rng;
use warpcell::DType::{self, BF16, F8E4M3, F16, F32, I8, I32, I64, U8};
use warpcell::{NewKv, Result, Tensor, append_kv};

use super::List;
use super::large::needs_memory;
use crate::context::expect_refusal;
use crate::reference::{Rows, cache_name, round_to};
use crate::spec::{CACHE_DTYPES, Draw, Fp8Scales, Layout, Spacing, Spec, ZERO};
use crate::staging::{Array, Role, Stage, StagedCache};
use crate::{Context, Outcome, Stop, ensure};

const PAGES: usize = 6;
const PAGE_SIZE: usize = 5;
pub(super) const CAPACITY: i64 = (PAGES * PAGE_SIZE) as i64;

pub(super) struct Append {
    pub stage: Stage,
    pub cache: StagedCache,
    new_kv: Vec<Array>,
    slots: Array,
    rows: [Rows; 2],
    /// The page and slot of each token that should be stored, and its first row.
    stored: Vec<([usize; 2], usize)>,
}

impl Append {
    /// Takes from `spec` the cache, and the new tokens' dtype, spacing and data. `slots` count from the cache's
    /// first page, and tokens whose slots are outside it hold NaN.
    pub fn new(context: &Context, spec: &Spec, slot_dtype: DType, slots: &[i64]) -> Result<Self, Stop> {
        let (cache, mut stage, mut rng) =
            (spec.cache, Stage::new(context.gpu()), Rng::with_seed(context.seed));
        let geometry =
            if cache.layout == Layout::Packed { [1, CAPACITY as usize] } else { [PAGES, PAGE_SIZE] };
        let ([pages, page_size], first) = (geometry, cache.first_page);
        let staged =
            StagedCache::new(&mut stage, cache, Role::Output, [first + pages, page_size], [2, PAGES / 2])?;
        staged.reset();
        let by_pointer = cache.layout == Layout::Pointers;
        let page_of = |entry: usize| first + if by_pointer { (entry * 5 + 2) % PAGES } else { entry };
        (0..PAGES).for_each(|entry| staged.point([entry / (PAGES / 2), entry % (PAGES / 2)], page_of(entry)));
        let slot_array = stage.array("slots", Role::Input, slot_dtype, &[slots.len()], Spacing::Tight)?;
        let mut stored = Vec::new();
        for (token, &slot) in slots.iter().enumerate() {
            let absolute = if slot < 0 { slot } else { slot + (first * page_size) as i64 };
            slot_array.write(&[token], &absolute.to_le_bytes()[..slot_dtype.size()]);
            if (0..CAPACITY).contains(&slot) {
                stored.push((
                    [page_of(slot as usize / page_size), slot as usize % page_size],
                    token * cache.heads,
                ));
            }
        }
        let (mut new_kv, mut rows) = (Vec::new(), cache.dims.map(|dim| Rows::new(cache.dtype, dim)));
        for (side, name) in ["k", "v"].into_iter().enumerate().take(cache.stored_sides()) {
            let shape = [slots.len(), cache.heads, cache.dims[side]];
            let mut values = vec![0.0; shape.iter().product()];
            for (row, head) in values.chunks_mut(cache.dims[side]).enumerate() {
                spec.draw_kv[side](&mut rng, row, head);
                round_to(spec.dtype, head);
                rows[side].push(head, cache.fp8_scale(side, row % cache.heads));
                if !(0..CAPACITY).contains(&slots[row / cache.heads]) {
                    head.fill(f32::NAN);
                }
            }
            new_kv.push(stage.array(name, Role::Input, spec.dtype, &shape, spec.spacing)?);
            new_kv[side].set_all(&values);
        }
        stage.upload()?;
        Ok(Self { stage, cache: staged, new_kv, slots: slot_array, rows, stored })
    }

    fn run_with(&self, context: &Context, slots: Tensor<'_>) -> Result<()> {
        let new = NewKv { k: self.new_kv[0].tensor(), v: self.new_kv.get(1).map(Array::tensor) };
        append_kv(context.executor(), new, &self.cache.argument()?, slots)
    }

    pub fn run(&self, context: &Context) -> Result<()> {
        self.run_with(context, self.slots.tensor())
    }

    /// For a call that was given a bad scale, whose tokens then mean nothing.
    pub fn check_all_but_its_slots(&self) -> Outcome {
        self.stored.iter().try_for_each(|&(place, _)| self.cache.accept(place))?;
        self.stage.verify()
    }

    pub fn check(&self) -> Outcome {
        self.stored.iter().for_each(|&(place, first_row)| self.cache.store(place, &self.rows, first_row));
        self.stage.verify()
    }
}

fn appended(context: &Context, spec: &Spec, slot_dtype: DType, slots: &[i64]) -> Result<Append, Stop> {
    let append = Append::new(context, spec, slot_dtype, slots)?;
    append.run(context)?;
    context.finish()?;
    append.check().map(|()| append)
}

fn add_case(list: &mut List, name: &str, spec: Spec, slot_dtype: DType, slots: &[i64]) {
    let slots = slots.to_vec();
    let quick = name.ends_with("paged");
    list.add(format!("append/{name}"), move |context| appended(context, &spec, slot_dtype, &slots).map(drop))
        .quick_if(quick);
}

pub(super) fn add(list: &mut List) {
    const SLOTS: [i64; 9] = [7, 0, 29, -1, 4, 5, 18, 12, 25];
    let spacings = [Spacing::Tight, Spacing::Sliced, Spacing::Padded, Spacing::OddRows, Spacing::Shifted];
    let dims = [[128; 2], [64; 2], [72, 8], [256, 96], [512; 2]];
    let scales = [Fp8Scales::Constant([0.011, 0.3]), Fp8Scales::PerHead, Fp8Scales::OnDevice([0.7, 0.02])];
    for (row, cache) in CACHE_DTYPES.into_iter().enumerate() {
        let name = cache_name(cache);
        for (column, layout) in Layout::ALL.into_iter().enumerate() {
            let spec = Spec::new(cache, &[]).layout(layout).heads(3, 3).with(|spec| {
                (spec.spacing, spec.cache.spacing) =
                    (spacings[(row + 2 * column) % 5], spacings[(row + column) % 5]);
                (spec.cache.dims, spec.cache.heads_first) =
                    (dims[(2 * row + column) % 5], (row + column) % 2 == 1);
                spec.cache.fp8_scales = scales[column % 3];
                spec.dtype = if cache.size() == 1 { [BF16, F16, F32][column % 3] } else { cache };
            });
            add_case(list, &format!("{name}-{}", layout.name()), spec, [I32, I64][column % 2], &SLOTS);
        }
        add_case(list, &format!("{name}-mla"), Spec::new(cache, &[]).mla(1), I64, &SLOTS);
        add_case(
            list,
            &format!("{name}-negative-slots-are-skipped"),
            Spec::new(cache, &[]),
            I32,
            &[5, -1, -1],
        );
    }
    // Multiples of a quarter land on ties; the other rows make each term of the scale's maximum the largest.
    let awkward: Draw = |rng, row_number, row| match row_number % 6 {
        0 => row.fill_with(|| rng.i32(-15..=15) as f32 / 4.0),
        1 => row.iter_mut().enumerate().for_each(|(column, value)| *value = column as f32 * 2.0 + 0.5),
        2 => row.fill(-3.25),
        3 => row.fill_with(|| 1000.0 + rng.f32() / 64.0),
        4 => row.fill_with(|| (rng.f32() - 0.5) * 1e-25),
        _ => row.fill_with(|| (rng.f32() - 0.5) * 2f32.powi(rng.i32(-14..14))),
    };
    for cache in [F8E4M3, I8, U8] {
        let spec =
            Spec::new(cache, &[]).with(|spec| (spec.dtype, spec.cache.fp8_scales) = (F32, Fp8Scales::Absent));
        let (name, zeros) = (cache_name(cache), spec.clone().with(|spec| spec.draw_kv = [ZERO; 2]));
        add_case(
            list,
            &format!("{name}-ties-and-narrow-rows"),
            spec.with(|spec| spec.draw_kv = [awkward; 2]),
            I32,
            &SLOTS,
        );
        list.add(format!("append/{name}-zeros-stay-zeros"), move |context| {
            let mut values = Vec::new();
            appended(context, &zeros, I32, &[3])?.rows[0].dequantise(0, 128, 1.0, &mut values);
            ensure(values == [0.0; 128], format_args!("zeros came back as {values:?}"))
        });
    }
    list.add("append/fp8-saturates", |context| {
        let spec = Spec::new(F8E4M3, &[]).with(|spec| {
            spec.cache.fp8_scales = Fp8Scales::Absent;
            spec.draw_kv = [|_, _, row| row.fill(1000.0), |_, _, row| row.fill(f32::NEG_INFINITY)];
        });
        let mut stored = Vec::new();
        appended(context, &spec, I32, &[3])?
            .rows
            .iter()
            .for_each(|rows| rows.dequantise(0, 1, 1.0, &mut stored));
        ensure(stored == [448.0, -448.0], format_args!("1000 and -inf were stored as {stored:?}"))
    });
    add_case(list, "no-tokens", Spec::new(BF16, &[]), I32, &[]);
    list.add("append/fewer-slots-than-tokens-are-refused", |context| {
        let append = Append::new(context, &Spec::new(BF16, &[]), I32, &SLOTS)?;
        expect_refusal(append.run_with(context, append.slots.tensor().slice(0, 0..6)?), "slots")?;
        append.stage.verify()
    });
    list.add("append/slots-past-2^32-elements", |context| {
        needs_memory(context)?;
        let spec = Spec::new(I8, &[])
            .with(|spec| spec.cache.first_page = (1usize << 32).div_ceil(PAGE_SIZE * 2 * 128));
        appended(context, &spec, I64, &SLOTS).map(drop)
    })
    .exclusive();
}
