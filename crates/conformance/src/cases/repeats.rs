//! Results that must have the same bits.

use warpcell::DType::{BF16, F8E4M3, U8};

use super::List;
use super::numerics::families;
use crate::spec::{Queries, Spec};
use crate::staging::{Call, Results};
use crate::{Context, Outcome, Stop};

pub(super) fn add(list: &mut List) {
    let others = [
        ("fp8", Spec::new(F8E4M3, &[])),
        ("int4", Spec::new(U8, &[]).dim(64)),
        ("one-head", Spec::new(BF16, &[]).dim(64).heads(1, 1)),
    ];
    for (family, spec) in families(&[]).into_iter().chain(others) {
        let repeated = spec.clone();
        list.add(format!("repeats/{family}-same-bits"), move |context| repeats(context, &repeated));
        list.add(format!("repeats/{family}-batch-invariant"), move |context| {
            ignores_batch_mates(context, &spec)
        })
        .exclusive();
    }
    list.add("repeats/batch-invariant-beside-a-prompt", ignores_other_queries);
    list.add("repeats/batch-invariant-with-a-shared-prefix", ignores_sharing);
    list.add("repeats/prefix-same-bits", |context| {
        let spec = Spec::new(BF16, &[150, 131, 129, 140, 133]).dim(64).heads(8, 1);
        same_bits_each_time(context, &spec.with(|spec| spec.shared_prefix = 128))
    });
}

/// A length that makes a few tiles, at a cost that suits the simulator.
fn modest_length(spec: &Spec) -> usize {
    if spec.heads > 4 || spec.cache.v_in_k { 70 } else { 300 }
}

fn repeats(context: &Context, spec: &Spec) -> Outcome {
    let lengths = vec![context.size(5000, modest_length(spec)), 9];
    same_bits_each_time(context, &spec.clone().with(|spec| spec.lengths = lengths))
}

fn same_bits_each_time(context: &Context, spec: &Spec) -> Outcome {
    let call = Call::new(context, spec)?;
    let first = context.complete(&call)?;
    for repeat in 1..context.size(20, 3) {
        call.erase_outputs()?;
        call.run(context.executor())?;
        first.same_bits(&format!("repeat {repeat}"), &call.fetch()?)?;
    }
    Ok(())
}

/// One request alone, among 32 short ones, and beside a long one; on a GPU, also replayed from a graph.
fn ignores_batch_mates(context: &Context, spec: &Spec) -> Outcome {
    let length = context.size(if spec.heads > 4 { 700 } else { 3000 }, modest_length(spec));
    let crowd = (0..context.size(32, 4)).map(|mate| mate % 5).chain([length]).collect();
    let long = context.size(if spec.heads == 1 { 100_000 } else { 2 * length }, 2 * length);
    let mut alone: Option<Results> = None;
    for lengths in [vec![length], crowd, vec![long, length]] {
        let batch = lengths.len();
        let call = Call::new(
            context,
            &spec.clone().with(|spec| (spec.lengths, spec.batch_invariant) = (lengths, true)),
        )?;
        match context.stream() {
            Ok(stream) if batch == 2 => {
                let graph = stream.capture(|| call.run(context.executor()))?;
                // SAFETY: `call` outlives the replay, which `finish` waits for.
                unsafe { stream.replay(&graph) }?;
            }
            _ => call.run(context.executor())?,
        }
        context.finish()?;
        let Results { out, lse } = call.check()?;
        let last = |values: Vec<f64>| values[values.len() / batch * (batch - 1)..].to_vec();
        let own = Results { out: last(out), lse: last(lse) };
        alone.get_or_insert_with(|| own.clone()).same_bits(&format!("in a batch of {batch}"), &own)?;
    }
    Ok(())
}

/// The first request has one query token in both specs.
fn first_request_agrees(context: &Context, specs: [Spec; 2]) -> Outcome {
    let first_request = |spec: Spec| {
        let (heads, dim) = (spec.heads, spec.cache.dims[1]);
        let Results { out, lse } = context.attend(&spec.with(|spec| spec.batch_invariant = true))?;
        Ok::<_, Stop>(Results { out: out[..heads * dim].into(), lse: lse[..heads].into() })
    };
    let [alone, together] = specs.map(first_request);
    alone?.same_bits("in a batch", &together?)
}

fn ignores_other_queries(context: &Context) -> Outcome {
    let alone = Spec::new(BF16, &[context.size(3000, 700)]).dim(64).heads(2, 1);
    let together = alone.clone().with(|spec| {
        spec.lengths.push(50);
        spec.queries = Queries::Ragged(vec![1, 50]);
    });
    first_request_agrees(context, [alone, together])
}

fn ignores_sharing(context: &Context) -> Outcome {
    let alone = Spec::new(BF16, &[600]).dim(64).heads(2, 1).with(|spec| spec.shared_prefix = 512);
    first_request_agrees(context, [alone.clone(), alone.with(|spec| spec.lengths.push(513))])
}
