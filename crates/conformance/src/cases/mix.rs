//! Every pair of a feature, a cache type and a layout, with the other choices drawn from fixed seeds.

use fastrand::Rng;
use warpcell::DType;

use super::List;
use super::kernels::HALVES;
use crate::reference::{Rotation, cache_name, is_quantised};
use crate::spec::{Bias, CACHE_DTYPES, Fp8Scales, Layout, Queries, Spacing, Spec};

type Feature = fn(&mut Spec, &mut Rng);

/// The shared prefix comes last, because it lengthens requests by their query tokens.
const FEATURES: [(&str, Feature); 12] = [
    ("window", |spec, rng| spec.window = Some(rng.usize(1..spec.lengths[0].max(2)))),
    ("soft-cap", |spec, rng| spec.soft_cap = Some(pick(rng, &[1.5, 30.0]))),
    ("alibi", |spec, _| spec.bias = Bias::StandardAlibi),
    ("slopes", |spec, _| spec.bias = Bias::Slopes),
    ("sinks", |spec, _| spec.sinks = Some(|rng| 8.0 * rng.f32() - 2.0)),
    ("tokens", |spec, rng| spec.queries = Queries::Each(spec.query_tokens(0) + rng.usize(1..4))),
    ("ragged-tokens", |spec, rng| {
        let (most, others) = (spec.query_tokens(0) + rng.usize(1..4), 1..spec.lengths.len());
        spec.queries = Queries::Ragged([most].into_iter().chain(others.map(|_| rng.usize(..most))).collect());
    }),
    ("append", |spec, _| spec.fused = true),
    ("rope-and-append", |spec, rng| (spec.fused, spec.rope) = (true, Some(draw_rotation(spec, rng)))),
    ("batch-invariant", |spec, _| spec.batch_invariant = true),
    ("splits", |spec, rng| spec.splits = Some(pick(rng, &[2, 3, 7]))),
    ("shared-prefix", share_a_prefix),
];

/// The kinds of problem that different kernels serve.
#[derive(Clone, Copy)]
enum Family {
    Decode,
    Wide,
    Mla,
    MlaManyHeads,
}

fn pick<T: Copy>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())]
}

fn draw_rotation(spec: &Spec, rng: &mut Rng) -> Rotation {
    let dim = spec.cache.dims[0];
    let columns = pick(rng, &[dim, dim / 2, 6]);
    Rotation { columns, offset: pick(rng, &[0, dim - columns]), interleaved: rng.bool() }
}

fn share_a_prefix(spec: &mut Spec, rng: &mut Rng) {
    spec.cache.layout = match spec.cache.layout {
        Layout::Paged | Layout::Dense => Layout::Paged,
        Layout::Pointers | Layout::Packed => Layout::Pointers,
    };
    spec.shared_prefix = pick(rng, &[32, 45, 64]);
    for request in 0..spec.lengths.len() {
        let own = spec.lengths[request] / 2 + spec.query_tokens(request);
        if request == 0 || spec.lengths[request] > 0 {
            spec.lengths[request] = spec.shared_prefix + own;
        }
    }
}

fn draw(family: Family, cache: DType, layout: Layout, feature: usize, rng: &mut Rng) -> Spec {
    let longest = if matches!(family, Family::Decode) { rng.usize(70..180) } else { rng.usize(40..90) };
    let spec = Spec::new(cache, &[longest, rng.usize(0..3), rng.usize(3..34)]).layout(layout);
    let mut spec = match family {
        Family::Decode => {
            let (heads, kv_heads) = pick(rng, &[(2, 2), (3, 1), (4, 2), (6, 2), (5, 1), (8, 1)]);
            let dims =
                pick(rng, &[[64; 2], [64; 2], [128; 2], [128; 2], [96; 2], [256; 2], [32, 64], [192, 128]]);
            spec.heads(heads, kv_heads).with(|spec| spec.cache.dims = dims)
        }
        Family::Wide => {
            let (heads, kv_heads, tokens) = pick(rng, &[(3, 1, 11), (7, 1, 5), (2, 2, 33), (34, 1, 1)]);
            spec.heads(heads, kv_heads).tokens(tokens).dim(pick(rng, &[64, 64, 64, 96, 128]))
        }
        Family::Mla => spec.mla(rng.usize(1..5)),
        Family::MlaManyHeads => spec.mla(17).with(|spec| spec.lengths.truncate(2)),
    };
    let aligned = [Spacing::Tight, Spacing::Sliced, Spacing::Padded];
    (spec.spacing, spec.cache.spacing) = (pick(rng, &aligned), pick(rng, &aligned));
    (spec.cache.heads_first, spec.cache.page_size) = (rng.bool(), pick(rng, &[1, 5, 16, 16, 32, 64]));
    let scales =
        [spec.cache.fp8_scales, Fp8Scales::Absent, Fp8Scales::OnDevice([0.7, 0.02]), Fp8Scales::PerHead];
    spec.cache.fp8_scales = pick(rng, &scales);
    spec.table_padding = pick(rng, &[None, Some(-1), Some(i32::MAX)]);
    spec.scale = spec.scale.or(pick(rng, &[None, Some(0.19)]));
    spec.lse = rng.usize(..4) != 0;
    if is_quantised(cache) {
        spec.dtype = pick(rng, &HALVES);
    }
    for (index, (_, apply)) in FEATURES.iter().enumerate() {
        // Only a case about the prefix may have its layout changed for it.
        let fits = index + 1 < FEATURES.len() || layout.has_pages();
        if index == feature || (fits && rng.usize(..7) == 0) {
            apply(&mut spec, rng);
        }
    }
    spec
}

pub(super) fn add(list: &mut List) {
    let mut rng = Rng::with_seed(0x006d_6978);
    for (feature, (feature_name, _)) in FEATURES.iter().enumerate() {
        let decode = CACHE_DTYPES.map(|cache| ("decode", Family::Decode, cache));
        let others = [
            ("wide", Family::Wide, HALVES[feature % 2]),
            ("mla", Family::Mla, HALVES[feature % 2]),
            ("mla", Family::Mla, CACHE_DTYPES[2 + feature % 4]),
            ("mla-many-heads", Family::MlaManyHeads, HALVES[1 - feature % 2]),
        ];
        for (row, (family_name, family, cache)) in decode.into_iter().chain(others).enumerate() {
            let spec = draw(family, cache, Layout::ALL[(feature + row) % 4], feature, &mut rng);
            let (cache, layout) = (cache_name(cache), spec.cache.layout.name());
            let name = format!("mix/{family_name}-{cache}-{layout}-{feature_name}");
            list.attend(name, spec).quick_if(row == feature % 6 && feature % 2 == 0);
        }
    }
    for (row, cache) in CACHE_DTYPES.into_iter().enumerate() {
        let name = cache_name(cache);
        let rotated =
            Spec::new(cache, &[50, 2]).dim(64).tokens(3).fused_step().with(|spec| spec.fused = false);
        list.attend(format!("mix/decode-{name}-rope-alone"), rotated);
        let mut all =
            Spec::new(cache, &[120, 0, 30]).dim(64).layout([Layout::Paged, Layout::Pointers][row % 2]);
        FEATURES.iter().for_each(|(_, apply)| apply(&mut all, &mut rng));
        list.attend(format!("mix/decode-{name}-every-feature"), all);
        // More than 32 query rows in all, which is when reading the prefix once takes another kernel.
        let batch = Spec::new(cache, &[75, 65, 0, 90, 66, 70, 81, 67, 65, 72]).dim(64).heads(4, 1);
        let batch = batch.with(|spec| (spec.shared_prefix, spec.fused) = (64, row % 2 == 1));
        list.attend(format!("mix/decode-{name}-prefix-of-many-requests"), batch);
        if is_quantised(cache) {
            let single = Spec::new(cache, &[50, 9]).fused_step().with(|spec| spec.dtype = DType::F32);
            list.attend(format!("mix/decode-{name}-f32-queries"), single);
            list.attend(
                format!("mix/decode-{name}-many-rows"),
                Spec::new(cache, &[50]).dim(64).heads(4, 1).tokens(10),
            );
        }
    }
    for (feature, (feature_name, apply)) in FEATURES.iter().enumerate().take(FEATURES.len() - 1) {
        let mut spec = Spec::new(HALVES[feature % 2], &[40, 0, 9, 2, 1, 20]).dim(64).heads(6, 1);
        apply(&mut spec, &mut rng);
        share_a_prefix(&mut spec, &mut rng);
        list.attend(format!("mix/prefix-of-many-requests-{feature_name}"), spec);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::{Context, Target};

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 200,
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn the_cpu_matches_the_reference_on_any_mix(
            family in 0..4usize,
            cache in 0..CACHE_DTYPES.len(),
            layout in 0..Layout::ALL.len(),
            feature in 0..FEATURES.len(),
            seed: u64,
        ) {
            let family = [Family::Decode, Family::Wide, Family::Mla, Family::MlaManyHeads][family];
            let spec = draw(family, CACHE_DTYPES[cache], Layout::ALL[layout], feature, &mut fastrand::Rng::with_seed(seed));
            let outcome = Context::new(&Target::cpu(), seed, false)?.attend(&spec).map(drop);
            prop_assert_eq!(outcome, Ok(()), "{:?}", spec);
        }
    }
}
