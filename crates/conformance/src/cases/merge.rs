//! `merge_states`.

use fastrand::Rng;
use warpcell::DType::{self, BF16, F16, F32};
use warpcell::{Result, Sequences, merge_states};

use super::List;
use crate::compare::{Expected, compare};
use crate::reference::{merge, round_to};
use crate::spec::{Layout, Spacing, Spec, draw_random};
use crate::staging::{Array, Call, Role, Stage};
use crate::{Context, Outcome, Stop};

type DrawLse = fn(&mut Rng) -> f32;

pub(super) struct Merge {
    pub stage: Stage,
    pub values: Array,
    pub lses: Array,
    pub out: Array,
    lse: Array,
}

impl Merge {
    pub fn new(context: &Context, dtype: DType, shape: [usize; 4], spacing: Spacing) -> Result<Self, Stop> {
        let ([rows, _, heads, dim], mut stage) = (shape, Stage::new(context.gpu()));
        // The parts are marked as outputs, so that attention can write them.
        let merge = Self {
            values: stage.array("values", Role::Output, dtype, &shape, spacing)?,
            lses: stage.array("lses", Role::Output, F32, &shape[..3], spacing)?,
            out: stage.array("out", Role::Output, dtype, &[rows, heads, dim], spacing)?,
            lse: stage.array("lse", Role::Output, F32, &[rows, heads], spacing)?,
            stage,
        };
        merge.stage.upload()?;
        Ok(merge)
    }

    fn run(&self, context: &Context, with_lse: bool) -> Result<()> {
        let lse = with_lse.then(|| self.lse.tensor());
        merge_states(context.executor(), self.values.tensor(), self.lses.tensor(), self.out.tensor(), lse)?;
        context.finish()
    }
}

/// Parts whose log-sum-exp is -inf hold NaN.
fn merges(
    context: &Context,
    dtype: DType,
    shape: [usize; 4],
    spacing: Spacing,
    draw_lse: DrawLse,
) -> Outcome {
    let ([rows, parts, heads, dim], mut rng) = (shape, Rng::with_seed(context.seed));
    let lses: Vec<_> = (0..rows * parts * heads).map(|_| f64::from(draw_lse(&mut rng))).collect();
    let mut values = vec![f32::NAN; lses.len() * dim];
    for (row, _) in values.chunks_mut(dim).zip(&lses).filter(|(_, lse)| lse.is_finite()) {
        draw_random(&mut rng, 0, row);
        round_to(dtype, row);
    }
    let values: Vec<_> = values.into_iter().map(f64::from).collect();
    let staged = Merge::new(context, dtype, shape, spacing)?;
    staged.values.set_all(&values);
    staged.lses.set_all(&lses);
    staged.stage.upload()?;
    let with_lse = spacing != Spacing::Padded;
    staged.run(context, with_lse)?;
    let expect = |index: usize| {
        let states = (0..parts).map(|part| (index / heads * parts + part) * heads + index % heads);
        merge(states.map(|state| (lses[state], &values[state * dim..][..dim])), dim, dtype)
    };
    let (out, lse): (Vec<_>, Vec<_>) = (0..rows * heads).map(expect).map(|row| (row.out, row.lse)).unzip();
    compare("out", &staged.out.shape, &staged.out.fetch()?, &out.concat())?;
    if with_lse {
        compare("lse", &staged.lse.shape, &staged.lse.fetch()?, &lse)?;
    }
    staged.stage.verify()
}

/// Attends to each half of a packed cache by moving its bounds, and merges the two.
fn halves_equal_the_whole(context: &Context, dtype: DType) -> Outcome {
    let spec = Spec::new(dtype, &[90]).layout(Layout::Packed).with(|spec| spec.scale = Some(0.2));
    let (call, mut stage) = (Call::new(context, &spec)?, Stage::new(context.gpu()));
    let bounds = stage.vector("cu_seq_lens", DType::I32, &[0, 41, 90])?;
    stage.upload()?;
    let halves = Merge::new(context, dtype, [1, 2, spec.heads, 128], Spacing::Tight)?;
    for half in 0..2 {
        let mut arguments = call.arguments()?;
        arguments.sequences = Sequences::Packed { cu_seq_lens: bounds.tensor().slice(0, half..half + 2)? };
        arguments.out = halves.values.tensor().select(1, half)?;
        arguments.options.lse = Some(halves.lses.tensor().select(1, half)?);
        arguments.run(context.executor())?;
    }
    halves.run(context, true)?;
    let [mut out, lse] = call.scene.expected(context.executor().device());
    // Each half was rounded to the dtype, at a size that the whole's own value does not bound.
    let rounding = halves.values.fetch()?.iter().fold(0.0, |most: f64, value| most.max(value.abs()));
    let rounding = rounding * if dtype == F32 { 2f64.powi(-23) } else { 2f64.powi(-8) };
    out.iter_mut().for_each(|expected: &mut Expected| expected.tolerance += rounding);
    compare("out", &halves.out.shape, &halves.out.fetch()?, &out)?;
    compare("lse", &halves.lse.shape, &halves.lse.fetch()?, &lse)
}

pub(super) fn add(list: &mut List) {
    let ordinary: DrawLse = |rng| 6.0 * rng.f32() - 3.0;
    let some_empty: DrawLse = |rng| if rng.bool() { f32::NEG_INFINITY } else { rng.f32() };
    let kinds = [
        ("two-parts", [5, 2, 3, 128], Spacing::Tight, ordinary),
        ("one-part", [2, 1, 2, 8], Spacing::Sliced, ordinary),
        ("many-parts", [2, 70, 2, 72], Spacing::Padded, ordinary),
        ("unaligned-rows", [3, 3, 2, 512], Spacing::OddRows, ordinary),
        ("empty-parts-are-neutral", [9, 2, 4, 64], Spacing::Shifted, some_empty),
        ("empty-with-empty", [2, 2, 2, 64], Spacing::Tight, |_| f32::NEG_INFINITY),
        ("very-negative-lses", [2, 3, 2, 64], Spacing::Tight, |rng| -2000.0 - 4.0 * rng.f32()),
        ("no-parts", [2, 0, 2, 64], Spacing::Tight, ordinary),
    ];
    for dtype in [F16, BF16, F32] {
        for (kind, shape, spacing, draw_lse) in kinds {
            list.add(format!("merge/{dtype}-{kind}"), move |context| {
                merges(context, dtype, shape, spacing, draw_lse)
            })
            .quick_if(kind == "two-parts");
        }
    }
    for dtype in [BF16, F32] {
        list.add(format!("merge/{dtype}-halves-equal-the-whole"), move |context| {
            halves_equal_the_whole(context, dtype)
        });
    }
}
