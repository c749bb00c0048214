//! Known ways for a softmax to go wrong, most with an answer that can be worked out by hand.

use std::f64::consts::LN_2;

use warpcell::DType::{self, BF16, F8E4M3, F16, F32, I8, U8};

use super::{List, expect_values};
use crate::reference::cache_name;
use crate::spec::{CACHE_DTYPES, Draw, Fp8Scales, ONE, Queries, Spec, draw_random};
use crate::staging::Call;
use crate::{Context, Outcome};

const POSITION: Draw = |_, position, row| row.fill(position as f32);

/// The same single-token problem, shaped for each family of kernels.
pub(super) fn families(lengths: &[usize]) -> [(&'static str, Spec); 5] {
    [
        ("decode", Spec::new(BF16, lengths)),
        ("f32", Spec::new(F32, lengths).dim(64)),
        ("wide", Spec::new(F16, lengths).dim(64).heads(33, 1)),
        ("mla", Spec::new(BF16, lengths).mla(2)),
        ("mla-many-heads", Spec::new(BF16, lengths).mla(17)),
    ]
}

/// Gives each family's problem a zero q and these values. MLA's values are its keys.
fn means(lengths: &[usize], values: Draw) -> [(&'static str, Spec); 5] {
    families(lengths).map(|(family, spec)| {
        let stored = spec.cache.stored_sides() - 1;
        (family, spec.mean_of(values).with(|spec| spec.draw_kv[stored] = values))
    })
}

/// A case whose outputs, split evenly, are `answers`.
fn add_answer(list: &mut List, name: String, spec: Spec, answers: &'static [f64]) {
    list.add(name, move |context| expect_values("out", &context.attend(&spec)?.out, answers, 1e-3));
}

pub(super) fn add(list: &mut List) {
    for (family, spec) in families(&[5, 0, 17]) {
        list.attend(format!("numerics/{family}-empty-request-gives-zeros"), spec)
            .quick_if(family == "decode");
    }
    for (family, spec) in families(&[0; 16]) {
        add_answer(list, format!("numerics/{family}-no-keys-and-no-table"), spec, &[0.0]);
    }
    let garbage = CACHE_DTYPES.map(|cache| (cache_name(cache), Spec::new(cache, &[13])));
    for (name, spec) in garbage.into_iter().chain(families(&[13]).into_iter().skip(2)) {
        let spec = spec.page_size(4);
        list.add(format!("numerics/{name}-garbage-past-the-end"), move |context| {
            ignores_garbage(context, &spec)
        });
    }
    for (family, spec) in means(&[4], |_, position, row| row.fill(position as f32 + 1.0)) {
        if !spec.cache.v_in_k {
            let spec = spec.dim(128).with(|spec| {
                spec.draw_q = |_, _, row| row.fill(256.0);
                spec.draw_kv[0] = |_, _, row| row.fill(-256.0);
            });
            add_answer(list, format!("numerics/{family}-very-negative-scores"), spec, &[2.5]);
        }
    }
    for (family, spec) in families(&[1, 0]) {
        list.add(format!("numerics/{family}-empty-parts-are-neutral"), move |context| {
            let long = context.size(8192, if spec.heads > 4 { 70 } else { 600 });
            context.attend(&spec.clone().splits(16).with(|spec| spec.lengths[1] = long)).map(drop)
        });
    }
    for (family, spec) in means(&[8], draw_random) {
        list.add(format!("numerics/{family}-lse-is-a-natural-log"), move |context| {
            expect_values("lse", &context.attend(&spec)?.lse, &[3.0 * LN_2], 1e-5)?;
            expect_values(
                "lse of 3 parts",
                &context.attend(&spec.clone().splits(3))?.lse,
                &[3.0 * LN_2],
                1e-5,
            )
        });
    }
    for (family, spec) in means(&[10], POSITION) {
        let spec = spec.with(|spec| spec.window = Some(4));
        add_answer(list, format!("numerics/{family}-window-counts-the-current-token"), spec, &[7.5]);
    }
    let fp8 = Spec::new(F8E4M3, &[3]).mean_of(ONE).with(|spec| spec.cache.fp8_scales = Fp8Scales::Absent);
    for (family, spec) in means(&[3], ONE).into_iter().chain([("fp8", fp8)]) {
        list.add(format!("numerics/{family}-sink-counts-once"), move |context| {
            counts_the_sink_once(context, &spec)
        });
    }
    for (family, spec) in means(&[5], POSITION) {
        add_answer(
            list,
            format!("numerics/{family}-queries-are-the-last-tokens"),
            spec.tokens(3),
            &[1.0, 1.5, 2.0],
        );
    }
    for (family, spec) in families(&[6, 4, 20]) {
        let ragged = spec.clone().with(|spec| spec.queries = Queries::Ragged(vec![3, 0, 1]));
        list.attend(format!("numerics/{family}-request-with-no-queries"), ragged);
        let padded = spec.clone().with(|spec| spec.queries = Queries::Ragged(vec![2, 1, 3]));
        list.add(format!("numerics/{family}-rows-that-no-request-owns"), move |context| {
            allows_padding_rows(context, &padded)
        });
        let short = spec.tokens(3).fused_step().with(|spec| spec.lengths = vec![2, 0]);
        list.attend(format!("numerics/{family}-more-queries-than-keys"), short);
    }
    let batch = Spec::new(F16, &[19; 64]).dim(64).heads(2, 1).tokens(2).splits(2);
    list.attend("numerics/scratch-is-sized-by-query-rows", batch);
    // Each tile raises the running maximum, or each lies far below it.
    let (rising, falling): (Draw, Draw) = (
        |rng, position, row| scaled(rng, row, 0.1, position as f32 / 40.0),
        |rng, position, row| scaled(rng, row, 0.1, -(position as f32) / 8.0),
    );
    for (trend, keys) in [("rising", rising), ("falling", falling)] {
        for (family, spec) in families(&[150]) {
            let spec = spec.splits(1).with(|spec| (spec.draw_q, spec.draw_kv[0]) = (ONE, keys));
            list.attend(format!("numerics/{family}-{trend}-scores"), spec);
        }
    }
    add_scales(list);
    add_extremes(list);
}

fn add_scales(list: &mut List) {
    // Values of 1 at a scale of 0.5 are stored as 2.
    let scales =
        [("constant", Fp8Scales::Constant([0.25, 0.5])), ("device", Fp8Scales::OnDevice([0.25, 0.5]))];
    for (kind, scales) in scales {
        let spec = Spec::new(F8E4M3, &[21]).mean_of(ONE).with(|spec| spec.cache.fp8_scales = scales);
        add_answer(list, format!("numerics/fp8-{kind}-scales-apply"), spec, &[1.0]);
    }
    let per_head =
        Spec::new(F8E4M3, &[40, 7]).heads(6, 3).with(|spec| spec.cache.fp8_scales = Fp8Scales::PerHead);
    list.attend("numerics/fp8-scales-for-each-head", per_head.clone());
    list.attend("numerics/fp8-writer-and-reader-agree", per_head.tokens(4).fused_step());
    list.attend("numerics/mla-uses-the-callers-scale", Spec::new(BF16, &[2, 9]).mla(8));
    for (name, scale) in [("negative", -0.2), ("zero", 0.0), ("large", 3.0)] {
        for (family, spec) in families(&[37]) {
            list.attend(
                format!("numerics/{family}-{name}-scale"),
                spec.with(|spec| spec.scale = Some(scale)),
            );
        }
    }
}

/// Fills a head with random values times `gain`, plus `shift`.
fn scaled(rng: &mut fastrand::Rng, row: &mut [f32], gain: f32, shift: f32) {
    draw_random(rng, 0, row);
    row.iter_mut().for_each(|value| *value = *value * gain + shift);
}

/// Real activations are not of unit size: bf16 reaches past f16's range, and some columns are outliers.
fn add_extremes(list: &mut List) {
    let (huge, tiny): (Draw, Draw) =
        (|rng, _, row| scaled(rng, row, 1e6, 0.0), |rng, _, row| scaled(rng, row, 1e-6, 0.0));
    let outlier: Draw = |rng, _, row| {
        scaled(rng, row, 0.5, 0.0);
        row[5] += 20.0;
    };
    let off_centre: Draw = |rng, _, row| scaled(rng, row, 0.1, 30.0);
    let kinds = [
        ("huge-queries", tiny, [1e-8, 0.02], huge, draw_random as Draw),
        ("tiny-queries-and-values", huge, [1e4, 1e-8], tiny, tiny),
        ("huge-values", draw_random, [0.02, 1e4], draw_random, huge),
        ("outlier-column", outlier, [0.05, 0.05], draw_random, outlier),
        ("off-centre-values", draw_random, [0.02, 0.1], draw_random, off_centre),
    ];
    for cache in [BF16, F8E4M3, I8, U8] {
        for (kind, keys, scales, q, values) in kinds {
            let spec = Spec::new(cache, &[70]).dim(64).with(|spec| {
                (spec.draw_q, spec.draw_kv, spec.cache.fp8_scales) =
                    (q, [keys, values], Fp8Scales::Constant(scales));
            });
            list.attend(format!("numerics/{}-{kind}", cache_name(cache)), spec);
        }
    }
}

fn ignores_garbage(context: &Context, spec: &Spec) -> Outcome {
    let with_poison = |poison| context.attend(&spec.clone().with(|spec| spec.cache.poison = poison));
    let clean = with_poison([0; 2])?;
    let infinity = if spec.cache.dtype == DType::F16 { [0, 0x7c] } else { [0x80, 0x7f] };
    for poison in [[0xff; 2], [0x7f; 2], infinity] {
        clean.same_bits(&format!("with {poison:02x?} past the end"), &with_poison(poison)?)?;
    }
    Ok(())
}

/// A graph's q is padded to a fixed size. Here the last request gives up its rows.
fn allows_padding_rows(context: &Context, spec: &Spec) -> Outcome {
    let (call, last) = (Call::new(context, spec)?, spec.lengths.len() - 1);
    call.query_starts.set(&[last + 1], call.scene.requests[last].queries.start as f64);
    call.stage.upload()?;
    call.run(context.executor())?;
    context.finish()?;
    call.check_except(Some(last)).map(drop)
}

fn counts_the_sink_once(context: &Context, spec: &Spec) -> Outcome {
    for (splits, soft_cap) in [(1, None), (4, None), (1, Some(5.0)), (4, Some(5.0))] {
        let spec = spec.clone().splits(splits).with(|spec| {
            spec.sinks = Some(|_| 0.0);
            spec.soft_cap = soft_cap;
        });
        expect_values(&format!("out of {splits} parts"), &context.attend(&spec)?.out, &[0.75], 1e-3)?;
    }
    Ok(())
}
