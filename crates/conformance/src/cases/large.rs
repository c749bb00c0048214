//! Sizes at which indices wrap and sums lose precision. Sparse cases touch little memory, and run everywhere.

use warpcell::DType::{BF16, F8E4M3, F16, F32, I8};

use super::List;
use super::numerics::families;
use crate::spec::{Draw, Fp8Scales, Layout, ONE, Spacing, Spec, draw_random};
use crate::staging::Call;
use crate::{Context, Outcome, Stop};

const MILLION: usize = 1 << 20;
const NEEDLE: usize = 777;

pub(super) fn add(list: &mut List) {
    list.add("large/million-tokens", |context| {
        full_size_only(context)?;
        context.attend(&Spec::new(BF16, &[MILLION + 5, 3]).dim(32).heads(2, 1)).map(drop)
    });
    list.add("large/long-causal-prompt", |context| {
        full_size_only(context)?;
        context.attend(&Spec::new(BF16, &[2048]).heads(2, 1).tokens(2048)).map(drop)
    });
    list.add("large/precision-at-131072-keys", |context| {
        full_size_only(context)?;
        keeps_precision(context, 131_072)
    });
    list.add("large/precision-at-4096-keys", |context| keeps_precision(context, 4096));
    let serving: Vec<_> = (0..96).map(|request| 40 + request * 611 % 700).chain([9000]).collect();
    let shared: Vec<_> = (0..64).map(|request| 1025 + request * 5).collect();
    let batches = [
        ("serving-batch", Spec::new(BF16, &serving).heads(8, 2).fused_step()),
        ("serving-batch-int8-speculative", Spec::new(I8, &serving).heads(4, 1).tokens(4)),
        ("serving-batch-mla", Spec::new(BF16, &serving[..24]).mla(16)),
        ("serving-batch-mla-128-heads", Spec::new(BF16, &serving[..6]).mla(128)),
        (
            "serving-batch-shared-prefix",
            Spec::new(BF16, &shared).heads(8, 2).with(|spec| spec.shared_prefix = 1024),
        ),
        ("seventy-thousand-requests", Spec::new(F16, &[2; 70_000]).dim(16).heads(1, 1).page_size(2)),
    ];
    for (name, spec) in batches {
        list.add(format!("large/{name}"), move |context| {
            full_size_only(context)?;
            context.attend(&spec).map(drop)
        });
    }
    let window = Spec::new(F16, &[MILLION + 5]).page_size(256).with(|spec| spec.window = Some(300));
    list.attend("large/million-token-window", window);

    // K and V share an allocation, and f32 queries read an fp8 cache, so that each case fits the smallest GPU.
    for (family, spec) in families(&[40]) {
        let page_size = if spec.cache.v_in_k { 480 } else { 16 };
        let page_elements = spec.cache.stored_sides() * page_size * spec.cache.heads * spec.cache.dims[0];
        let spec = spec.page_size(page_size).fused_step().with(|spec| {
            (spec.cache.spacing, spec.cache.first_page) =
                (Spacing::Sliced, (1usize << 32).div_ceil(page_elements));
            spec.cache.dtype = if spec.dtype == F32 { F8E4M3 } else { spec.dtype };
        });
        list.add(format!("large/{family}-pages-past-2^32-elements"), move |context| sparse(context, &spec))
            .exclusive();
    }
    let apart =
        Spec::new(F8E4M3, &[40]).heads(8, 8).fused_step().with(|spec| spec.cache.first_page = 1 << 18);
    list.add("large/fp8-pages-past-2^32-elements", move |context| sparse(context, &apart)).exclusive();
    let dense = Spec::new(F16, &[3, 0, 9, 1, 20]).layout(Layout::Dense).fused_step();
    let dense =
        dense.with(|spec| (spec.cache.spacing, spec.cache.page_stride) = (Spacing::Sliced, F16.size() << 30));
    list.add("large/dense-rows-2^30-elements-apart", move |context| sparse(context, &dense)).exclusive();
}

fn full_size_only(context: &Context) -> Outcome {
    context.size(Ok(()), Err(Stop::Skipped("too slow for anything but a real GPU without --small".into())))
}

/// Skips a case with a sparse cache, of up to 8 GiB, on a real GPU that has little more than that.
pub(super) fn needs_memory(context: &Context) -> Outcome {
    const GIB: usize = 12;
    let real = context.gpu().filter(|_| !context.target.is_simulator());
    if real.is_some_and(|gpu| !context.full_size || gpu.properties().memory_bytes >> 30 < GIB) {
        return Err(Stop::Skipped(format!("needs {GIB} GiB of GPU memory and no --small")));
    }
    Ok(())
}

fn sparse(context: &Context, spec: &Spec) -> Outcome {
    needs_memory(context)?;
    context.attend(spec).map(drop)
}

/// Values near 1 make every term of a running sum push the same way, and one key holds much of the weight.
fn keeps_precision(context: &Context, length: usize) -> Outcome {
    let keys: Draw =
        |rng, position, row| if position == NEEDLE { row.fill(1.25) } else { draw_random(rng, 0, row) };
    let values: Draw =
        |rng, position, row| row.fill_with(|| if position == NEEDLE { -3.0 } else { 0.8 + 0.4 * rng.f32() });
    let spec = Spec::new(F8E4M3, &[length]).dim(64).heads(1, 1).with(|spec| {
        (spec.dtype, spec.cache.fp8_scales) = (F16, Fp8Scales::Absent);
        (spec.draw_q, spec.draw_kv) = (ONE, [keys, values]);
    });
    let mut call = Call::new(context, &spec)?;
    [1, 64].into_iter().try_for_each(|splits| {
        call.scene.spec.splits = Some(splits);
        call.erase_outputs()?;
        context.complete(&call).map(drop).map_err(|stop| stop.during(format!("{splits} parts")))
    })
}
