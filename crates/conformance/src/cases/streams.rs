//! Order on a stream, and calls from several streams, threads and devices at once.

use std::thread;

use warpcell::DType::{BF16, F16, F32, I8, I32};
use warpcell::cuda::Stream;
use warpcell::{Device, Executor, KvCache, NewKv, Sequences, append_kv};

use super::List;
use super::numerics::families;
use crate::context::expect_refusal;
use crate::spec::{Spacing, Spec};
use crate::staging::{Call, Role, Stage};
use crate::{Context, Outcome, Stop};

/// A call that needs scratch memory and counters.
pub(super) fn split_call(context: &Context) -> Spec {
    Spec::new(BF16, &[context.size(6000, 100), 20]).dim(64).heads(2, 1).splits(3)
}

pub(super) fn add(list: &mut List) {
    for (family, spec) in families(&[40, 9]) {
        let consumer = spec.clone();
        list.add(format!("streams/{family}-waits-for-its-queries"), move |context| {
            waits_for_queries(context, &consumer)
        });
        list.add(format!("streams/{family}-waits-for-appended-tokens"), move |context| {
            waits_for_tokens(context, &spec)
        });
    }
    list.add("streams/default-stream", |context| {
        let call = Call::new(context, &split_call(context))?;
        call.run(Executor::Cuda(Stream::default_of(context.stream()?.gpu())))?;
        call.check().map(drop)
    });
    list.add("streams/two-streams-interleaved", two_streams).quick();
    list.add("streams/waits-for-new-lengths-and-pages", waits_for_tables);
    list.add("streams/four-threads", |context| threads(context, false));
    list.add("streams/four-threads-on-one-stream", |context| threads(context, true));
    list.add("streams/second-device", second_device).exclusive();
    list.add("streams/scratch-left-by-other-shapes", scratch_is_reused);
}

/// A slow call writes what the next one takes as q, with no wait between them.
fn waits_for_queries(context: &Context, spec: &Spec) -> Outcome {
    let (mut consumer, mut stage) = (Call::new(context, spec)?, Stage::new(context.gpu()));
    let q = stage.array("q", Role::Output, spec.dtype, &consumer.q.shape, Spacing::Tight)?;
    q.set_all(&consumer.scene.q);
    stage.upload()?;
    let written = spec.cache.dims[1].min(128);
    let producer = Spec::new(spec.dtype, &[context.size(30_000, 20), 2]).heads(spec.heads, 1).dim(written);
    let producer = Call::seeded(context, &producer.splits(1), context.seed + 1)?;
    let (mut first, mut second) = (producer.arguments()?, consumer.arguments()?);
    (first.out, second.q) = (q.tensor().slice(2, 0..written)?, q.tensor());
    first.run(context.executor())?;
    second.run(context.executor())?;
    context.finish()?;
    consumer.scene.q = q.fetch()?.into_iter().map(|value| value as f32).collect();
    consumer.check().map(drop)
}

/// `append_kv` stores what the fused step would, and attention follows it with no wait.
fn waits_for_tokens(context: &Context, spec: &Spec) -> Outcome {
    let call = Call::new(context, &spec.clone().with(|spec| spec.fused = true))?;
    let slot = |(request, length): (usize, &usize)| {
        let [page, slot] = call.locate(request, length - 1);
        (page * call.cache.page_size + slot) as u32
    };
    let mut stage = Stage::new(context.gpu());
    let slots = stage.vector("slots", I32, &spec.lengths.iter().enumerate().map(slot).collect::<Vec<_>>())?;
    stage.upload()?;
    let mut arguments = call.arguments()?;
    let new: NewKv<'_> = arguments.options.new_kv.take().expect("the call is a fused step");
    append_kv(context.executor(), new, &arguments.cache, slots.tensor())?;
    arguments.run(context.executor())?;
    context.finish()?;
    call.check().map(drop)
}

/// The kernel ahead of the call writes its lengths and page table, which until then hold other, valid ones.
fn waits_for_tables(context: &Context) -> Outcome {
    let spec = Spec::new(BF16, &[128, 70, 1, 33, 90, 0, 17, 64]).with(|spec| spec.table_padding = None);
    let (call, mut stage) = (Call::new(context, &spec)?, Stage::new(context.gpu()));
    let fresh = [call.lengths.fetch()?, call.page_table.fetch()?].concat();
    // An append to an f32 cache copies a row of any 32-bit words.
    let (words, mut row) =
        (fresh.len(), |name, role| stage.array(name, role, I32, &[fresh.len()], Spacing::Tight));
    let (source, tables) = (row("k", Role::Input)?, row("tables", Role::Output)?);
    source.set_all(&fresh);
    tables.set_all(&vec![1; words]);
    let slots = stage.vector("slots", I32, &[0])?;
    stage.upload()?;
    let [source_row, cache_row] =
        [&source, &tables].map(|array| array.view(0, F32, &[1, 1, words], &[0, 0, 4]));
    let (seq_lens, page_table) = (tables.first_columns(8), tables.view(32, I32, &[8, 8], &[32, 4]));
    let mut arguments = call.arguments()?;
    arguments.sequences = Sequences::Paged { page_table: page_table.tensor(), seq_lens: seq_lens.tensor() };
    let cache = KvCache::new(cache_row.tensor(), cache_row.tensor());
    append_kv(context.executor(), NewKv { k: source_row.tensor(), v: None }, &cache, slots.tensor())?;
    arguments.run(context.executor())?;
    context.finish()?;
    call.check().map(drop)
}

fn two_streams(context: &Context) -> Outcome {
    context.stream()?;
    let (other, spec) = (context.on(context.gpu())?, split_call(context));
    let lanes =
        [(context, Call::new(context, &spec)?), (&other, Call::seeded(&other, &spec, context.seed + 1)?)];
    let serial = [context.complete(&lanes[0].1)?, other.complete(&lanes[1].1)?];
    lanes.iter().try_for_each(|(_, call)| call.erase_outputs())?;
    for _ in 0..context.size(100, 2) {
        lanes.iter().try_for_each(|(context, call)| call.run(context.executor()))?;
    }
    lanes.iter().zip(serial).try_for_each(|((context, call), serial)| {
        context.finish()?;
        serial.same_bits("interleaved", &call.check()?)
    })
}

/// Each thread is new, so it has no current device.
fn threads(context: &Context, share_the_stream: bool) -> Outcome {
    let work = |index: u64| {
        let own = context.on(context.gpu())?;
        let context = if share_the_stream { context } else { &own };
        let call = Call::seeded(context, &split_call(context), context.seed + index)?;
        (0..context.size(50, 1)).try_for_each(|_| call.run(context.executor()))?;
        call.check()?;
        call.erase_outputs()?;
        context.complete(&call).map(drop)
    };
    thread::scope(|scope| {
        let threads: Vec<_> = (0..4).map(|index| scope.spawn(move || work(index))).collect();
        threads
            .into_iter()
            .try_for_each(|thread| thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
    })
}

fn second_device(context: &Context) -> Outcome {
    let first = context.stream()?.gpu();
    let ordinal = (0..first.runtime().gpu_count()).find(|&ordinal| Device::Cuda(ordinal) != first.device());
    let second =
        ordinal.map(|ordinal| first.runtime().gpu(ordinal)).transpose()?.filter(|gpu| gpu.pack().is_ok());
    let there = context.on(Some(
        second.ok_or_else(|| Stop::Skipped("needs a second GPU that the cell has code for".into()))?,
    ))?;
    let spec = split_call(context);
    let (near, far) = (Call::new(context, &spec)?, Call::seeded(&there, &spec, context.seed + 1)?);
    let mut mixed = near.arguments()?;
    mixed.cache = far.cache.argument()?;
    expect_refusal(mixed.run(context.executor()), "k_cache: ")?;
    expect_refusal(near.run(there.executor()), "q: ")?;
    near.stage.verify()?;
    far.run(there.executor())?;
    context.complete(&near)?;
    there.finish()?;
    far.check().map(drop)
}

/// The library owns the scratch, so all that a caller can do to it is to leave other calls' contents there.
fn scratch_is_reused(context: &Context) -> Outcome {
    let infinite = Spec::new(F16, &[70, 30])
        .splits(4)
        .with(|spec| spec.draw_kv[1] = |_, _, row| row.fill(f32::INFINITY));
    let infinite = Call::new(context, &infinite)?;
    let shapes = [split_call(context), Spec::new(I8, &[2, 90, 0]).splits(7), Spec::new(F32, &[50]).splits(2)];
    let others = families(&[70]).into_iter().skip(2).map(|(_, spec)| spec.splits(2));
    shapes.into_iter().chain(others).try_for_each(|spec| {
        let call = Call::new(context, &spec)?;
        infinite.run(context.executor())?;
        context.complete(&call).map(drop)
    })
}
