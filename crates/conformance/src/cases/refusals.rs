//! Bad arguments that the host can see. Each is refused by name, and nothing is written.

use warpcell::DType::{BF16, F8E4M3, F16, I8, I64};
use warpcell::{MAX_SPLITS, NewKv, Result, Scale, Sequences, Tensor, merge_states};

use super::List;
use super::merge::Merge;
use crate::context::expect_refusal;
use crate::spec::{Layout, Spacing, Spec};
use crate::staging::{Arguments, Array, Call, Role, Stage};
use crate::{Context, Outcome, Stop};

/// Tensors of the wrong dtype, with otherwise right shapes.
struct Spares {
    long_lengths: Array,
    half_out: Array,
}

type Spoil = for<'a> fn(&mut Arguments<'a>, &'a Spares) -> Result<()>;

/// A case's name, the argument that its error must name, a call, and how to spoil it.
fn refusals() -> Vec<(&'static str, &'static str, Spec, Spoil)> {
    fn set<T>(field: &mut T, value: T) -> Result<()> {
        *field = value;
        Ok(())
    }
    fn narrow(tensor: &mut Tensor<'_>, axis: usize, size: usize) -> Result<()> {
        set(tensor, tensor.slice(axis, 0..size)?)
    }
    let of = |cache| Spec::new(cache, &[3, 5]);
    let (plain, keep): (Spec, Spoil) = (of(BF16), |_, _| Ok(()));
    let but = |change: fn(&mut Spec)| plain.clone().with(change);
    vec![
        ("uneven-head-ratio", "q", plain.clone().heads(12, 4), |call, _| {
            narrow(&mut call.q, 1, 10).and(narrow(&mut call.out, 1, 10))
        }),
        ("head-size-of-12", "k_cache", plain.clone().dim(12), keep),
        ("head-size-past-the-limit", "k_cache", plain.clone().dim(584), keep),
        ("q-narrower-than-the-keys", "q", plain.clone(), |call, _| narrow(&mut call.q, 2, 64)),
        ("q-with-strided-columns", "q", plain.clone().heads(8, 2).dim(8), |call, _| {
            call.q.transpose(1, 2).and_then(|q| set(&mut call.q, q))
        }),
        ("int64-lengths", "seq_lens", plain.clone().layout(Layout::Dense), |call, spares| {
            set(&mut call.sequences, Sequences::Dense { seq_lens: spares.long_lengths.tensor() })
        }),
        ("cache-of-another-half-type", "k_cache", but(|spec| spec.dtype = F16), keep),
        ("out-of-another-half-type", "out", plain.clone(), |call, spares| {
            set(&mut call.out, spares.half_out.tensor())
        }),
        ("out-too-small", "out", plain.clone(), |call, _| narrow(&mut call.out, 0, 1)),
        ("read-only-out", "out", plain.clone(), |call, _| {
            call.out = call.q;
            Ok(())
        }),
        ("out-over-q", "out", plain.clone(), |call, _| {
            call.q = call.out;
            Ok(())
        }),
        ("mla-with-no-scale", "scale", plain.clone().mla(4).with(|spec| spec.scale = None), keep),
        ("nan-scale", "scale", but(|spec| spec.scale = Some(f32::NAN)), keep),
        ("empty-window", "window", plain.clone(), |call, _| set(&mut call.options.window, Some(0))),
        ("negative-soft-cap", "soft_cap", but(|spec| spec.soft_cap = Some(-1.0)), keep),
        ("too-many-splits", "splits", plain.clone().splits(MAX_SPLITS + 1), keep),
        ("prefix-with-no-pages", "shared_prefix", plain.clone().layout(Layout::Dense), |call, _| {
            set(&mut call.options.shared_prefix, 2)
        }),
        ("zero-fp8-scale", "k_scale", of(F8E4M3), |call, _| {
            set(&mut call.cache.k_scale, Some(Scale::Constant(0.0)))
        }),
        ("nan-fp8-scale", "v_scale", of(F8E4M3), |call, _| {
            set(&mut call.cache.v_scale, Some(Scale::Constant(f32::NAN)))
        }),
        ("int8-with-no-scales", "v_scale", of(I8), |call, _| set(&mut call.cache.v_scale, None)),
        ("scale-on-a-plain-cache", "k_scale", plain.clone(), |call, _| {
            set(&mut call.cache.k_scale, Some(Scale::Constant(2.0)))
        }),
        ("new-keys-with-no-values", "v", plain.clone().fused_step(), |call, _| {
            call.options.new_kv = call.options.new_kv.map(|new| NewKv { v: None, ..new });
            Ok(())
        }),
        ("rope-past-the-head", "cos_sin", plain.clone().fused_step(), |call, _| {
            call.options.rope.iter_mut().try_for_each(|rope| set(&mut rope.offset, 66))
        }),
    ]
}

/// Gives the call's own result, once memory is known to be unchanged.
fn attempt(context: &Context, spec: &Spec, spoil: Spoil) -> Result<Result<()>, Stop> {
    let (call, mut stage) = (Call::new(context, spec)?, Stage::new(context.gpu()));
    let spares = Spares {
        long_lengths: stage.vector("seq_lens", I64, &[3, 5])?,
        half_out: stage.array("out", Role::Output, F16, &call.out.shape, Spacing::Tight)?,
    };
    stage.upload()?;
    let mut arguments = call.arguments()?;
    spoil(&mut arguments, &spares)?;
    let result = arguments.run(context.executor());
    context.finish()?;
    call.stage.verify().and(stage.verify()).map(|()| result)
}

fn merge_in_place(context: &Context) -> Outcome {
    let merge = Merge::new(context, BF16, [2, 2, 2, 64], Spacing::Tight)?;
    let values = merge.values.tensor();
    expect_refusal(
        merge_states(context.executor(), values, merge.lses.tensor(), values.select(1, 0)?, None),
        "out: ",
    )?;
    merge.stage.verify()
}

pub(super) fn add(list: &mut List) {
    for (name, argument, spec, spoil) in refusals() {
        list.add(format!("refusals/{name}"), move |context| {
            expect_refusal(attempt(context, &spec, spoil)?, &format!("{argument}: "))
        })
        .quick_if(name == "uneven-head-ratio");
    }
    list.add("refusals/merge-over-its-own-input", merge_in_place);
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::Target;

    #[test]
    fn messages_name_the_argument_and_the_cure() {
        let target = Target::cpu();
        let context = Context::new(&target, 0, false).unwrap();
        let message = |(name, _, spec, spoil)| {
            format!("{name}\n  {}\n", attempt(&context, &spec, spoil).unwrap().unwrap_err())
        };
        insta::assert_snapshot!(refusals().into_iter().map(message).collect::<String>());
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn an_argument_cut_short_on_any_axis_is_refused(argument in 0..6usize, axis in 0..4usize, cut in 1..3usize) {
            let target = Target::cpu();
            let context = Context::new(&target, 0, false)?;
            let call = Call::new(&context, &Spec::new(I8, &[9, 20]).tokens(2).fused_step())?;
            let mut arguments = call.arguments()?;
            let (Some(lse), Some(new), Some(Scale::Tensor(pairs))) =
                (&mut arguments.options.lse, &mut arguments.options.new_kv, &mut arguments.cache.k_scale)
            else {
                panic!("the call has all three");
            };
            let tensors = [&mut arguments.q, &mut arguments.out, &mut arguments.cache.v, lse, &mut new.k, pairs];
            let tensor = tensors.into_iter().nth(argument).unwrap();
            let axis = axis % tensor.shape().len();
            *tensor = tensor.slice(axis, 0..tensor.shape()[axis] - cut)?;
            prop_assert_eq!(expect_refusal(arguments.run(context.executor()), ""), Ok(()));
            prop_assert_eq!(call.stage.verify(), Ok(()));
        }
    }
}
