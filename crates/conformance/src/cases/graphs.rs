//! Calls captured in CUDA graphs. The capture mode is the strictest, so a hidden wait or copy fails it.

use warpcell::DType::{BF16, F32, U8};
use warpcell::cuda::Graph;

use super::List;
use super::numerics::families;
use super::streams::split_call;
use crate::spec::{Queries, Spacing, Spec};
use crate::staging::{Call, Role, Stage};
use crate::{Context, Outcome, Stop};

pub(super) fn add(list: &mut List) {
    let fused = ("fused-int4", Spec::new(U8, &[]).dim(64).fused_step());
    for (family, spec) in families(&[]).into_iter().chain([fused]) {
        list.add(format!("graphs/{family}-replay-reads-new-lengths"), move |context| {
            new_lengths(context, &spec)
        })
        .exclusive()
        .quick_if(family == "decode");
    }
    list.add("graphs/replay-reads-new-query-counts", new_query_counts).exclusive();
    list.add("graphs/capture-runs-nothing", capture_runs_nothing).exclusive();
    list.add("graphs/scratch-outlives-larger-calls", scratch_outlives_larger_calls).exclusive();
    list.add("graphs/each-call-keeps-its-own-arguments", own_arguments).exclusive();
    list.add("graphs/two-graphs-replay-at-once", two_graphs).exclusive();
}

fn capture(context: &Context, calls: &[&Call]) -> Result<Graph, Stop> {
    Ok(context.stream()?.capture(|| calls.iter().try_for_each(|call| call.run(context.executor())))?)
}

/// `calls` must be those that `graph` captured.
fn replay(context: &Context, graph: &Graph, calls: &[&Call]) -> Outcome {
    // SAFETY: the calls' memory is borrowed until the replay has finished.
    unsafe { context.stream()?.replay(graph) }?;
    context.finish()?;
    calls.iter().try_for_each(|call| call.check().map(drop))
}

/// Captures with the first spec's data in memory, then replays with each spec's. The last needs the most memory.
fn replay_each(context: &Context, specs: &[Spec]) -> Outcome {
    context.stream()?;
    let mut call = Call::new(context, &specs[specs.len() - 1])?;
    call.reload(&specs[0], context.seed)?;
    let graph = capture(context, &[&call])?;
    (0..).zip(specs).try_for_each(|(turn, spec)| {
        call.reload(spec, context.seed + turn)?;
        replay(context, &graph, &[&call]).map_err(|stop| stop.during(format!("lengths {:?}", spec.lengths)))
    })
}

fn new_lengths(context: &Context, spec: &Spec) -> Outcome {
    let long = context.size(5000, if spec.heads > 4 { 70 } else { 200 });
    replay_each(
        context,
        &[[16, 16], [0, 33], [long, 17]]
            .map(|lengths| spec.clone().with(|spec| spec.lengths = lengths.into())),
    )
}

fn new_query_counts(context: &Context) -> Outcome {
    let spec = Spec::new(BF16, &[50, 44, 60]).dim(64).heads(2, 1);
    let counts = [[7, 7, 7], [0, 21, 0], [1, 2, 18]];
    replay_each(
        context,
        &counts.map(|counts| spec.clone().with(|spec| spec.queries = Queries::Ragged(counts.into()))),
    )
}

/// Work that went to any other stream would run at once, and be missing from the replay.
fn capture_runs_nothing(context: &Context) -> Outcome {
    let shared = Spec::new(BF16, &[40, 35, 50]).dim(64).heads(12, 1).with(|spec| spec.shared_prefix = 32);
    let calls =
        [Call::new(context, &split_call(context).fused_step())?, Call::new(context, &shared.fused_step())?];
    let graph = capture(context, &calls.each_ref())?;
    calls.iter().try_for_each(|call| call.stage.verify())?;
    replay(context, &graph, &calls.each_ref())
}

fn scratch_outlives_larger_calls(context: &Context) -> Outcome {
    let small = Call::new(context, &split_call(context))?;
    let graph = capture(context, &[&small])?;
    let batch = vec![context.size(300, 9); context.size(256, 12)];
    context.attend(&Spec::new(BF16, &batch).heads(8, 1).splits(8))?;
    // Memory that the library had freed would be handed out again here.
    let mut canaries = Stage::new(context.gpu());
    for elements in (6..20).step_by(2) {
        canaries.array("a canary", Role::Output, F32, &[1 << elements], Spacing::Tight)?;
    }
    canaries.upload()?;
    replay(context, &graph, &[&small])?;
    canaries.verify()
}

fn own_arguments(context: &Context) -> Outcome {
    let other = split_call(context).with(|spec| (spec.lengths, spec.window) = (vec![3, 61], Some(40)));
    let calls = [Call::new(context, &split_call(context))?, Call::new(context, &other)?];
    replay(context, &capture(context, &calls.each_ref())?, &calls.each_ref())
}

/// Graphs captured on one stream may be replayed on two, so they must not share that stream's scratch.
fn two_graphs(context: &Context) -> Outcome {
    let (spec, other) = (split_call(context), context.on(context.gpu())?);
    let calls = [Call::new(context, &spec)?, Call::seeded(context, &spec, context.seed + 1)?];
    let graphs = [capture(context, &[&calls[0]])?, capture(context, &[&calls[1]])?];
    for _ in 0..context.size(100, 1) {
        // SAFETY: `calls` outlives the replays, which both contexts wait for below.
        unsafe { context.stream()?.replay(&graphs[0]).and(other.stream()?.replay(&graphs[1])) }?;
    }
    context.finish().and(other.finish())?;
    calls.iter().try_for_each(|call| call.check().map(drop))
}
