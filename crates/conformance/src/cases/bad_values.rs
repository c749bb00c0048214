//! Bad lengths, pages, slots and scales, which only the device sees.
//!
//! The CPU refuses the call and writes nothing. A GPU reports the fault later, makes no stray access, and still
//! serves the other requests.

use warpcell::DType::{BF16, F8E4M3, I8, I32, I64};

use super::List;
use super::append::{Append, CAPACITY};
use super::numerics::families;
use crate::spec::{Fp8Scales, Layout, Queries, Spec};
use crate::staging::Call;
use crate::{Context, Outcome};

/// The request that is spoilt: the last, so that its bounds are no other request's.
const VICTIM: usize = 1;

type Spoil = fn(&Call);

#[derive(Clone, Copy, PartialEq)]
enum Harm {
    OneRequest,
    WholeBatch,
}

fn reports(context: &Context, spec: &Spec, argument: &str, harm: Harm, spoil: Spoil) -> Outcome {
    let mut call = Call::new(context, spec)?;
    spoil(&call);
    call.stage.upload()?;
    context.expect_fault(call.run(context.executor()), argument)?;
    match (context.gpu(), harm) {
        (None, _) => call.stage.verify()?,
        (Some(_), Harm::OneRequest) => drop(call.check_except(Some(VICTIM))?),
        (Some(_), Harm::WholeBatch) => call.fetch().map(|_| call.stage.verify())??,
    }
    call.reset()?;
    context.complete(&call).map(drop).map_err(|stop| stop.during("the next call"))
}

fn add_case(list: &mut List, name: &str, spec: Spec, argument: &'static str, harm: Harm, spoil: Spoil) {
    list.add(format!("bad-values/{name}"), move |context| reports(context, &spec, argument, harm, spoil))
        .exclusive()
        .quick_if(name == "decode-length-past-the-table");
}

pub(super) fn add(list: &mut List) {
    use Harm::{OneRequest, WholeBatch};
    let lengths: [(&str, Spoil); 3] = [
        ("length-past-the-table", |call| call.lengths.set(&[VICTIM], 33.0)),
        ("negative-length", |call| call.lengths.set(&[VICTIM], -1.0)),
        ("huge-length", |call| call.lengths.set(&[VICTIM], i32::MAX.into())),
    ];
    let pages: [(&str, Spoil); 2] = [
        ("page-past-the-cache", |call| call.page_table.set(&[VICTIM, 1], call.cache.pages as f64)),
        ("negative-page", |call| call.page_table.set(&[VICTIM, 0], -1.0)),
    ];
    for (family, spec) in families(&[7, 32]).into_iter().chain([("int8", Spec::new(I8, &[7, 32]))]) {
        let spec = spec.page_size(16);
        for (argument, kinds) in [("seq_lens", &lengths[..]), ("page", &pages)] {
            for &(kind, spoil) in kinds {
                add_case(list, &format!("{family}-{kind}"), spec.clone(), argument, OneRequest, spoil);
            }
        }
    }
    let plain = Spec::new(BF16, &[7, 32]).dim(64);
    let of = |layout| plain.clone().layout(layout);
    add_case(list, "length-past-a-dense-row", of(Layout::Dense), "seq_lens", OneRequest, |call| {
        call.lengths.set(&[VICTIM], call.cache.page_size as f64 + 1.0);
    });
    add_case(list, "packed-end-past-the-cache", of(Layout::Packed), "seq_lens", OneRequest, |call| {
        call.lengths.set(&[VICTIM + 1], call.cache.page_size as f64 + 1.0);
    });
    add_case(list, "packed-end-before-its-start", of(Layout::Packed), "seq_lens", OneRequest, |call| {
        call.lengths.set(&[VICTIM + 1], 6.0);
    });
    add_case(list, "null-page-pointer", of(Layout::Pointers), "page", OneRequest, |call| {
        call.cache.pointers[1].set(&[VICTIM, 1], 0.0);
    });
    add_case(list, "misaligned-page-pointer", of(Layout::Pointers), "page", OneRequest, |call| {
        call.cache.pointers[0].set(&[VICTIM, 0], 8.0);
    });
    let ragged = plain.clone().with(|spec| spec.queries = Queries::Ragged(vec![2, 3]));
    add_case(list, "queries-past-q", ragged.clone(), "cu_q_lens", OneRequest, |call| {
        call.query_starts.set(&[VICTIM + 1], 6.0);
    });
    add_case(list, "queries-in-reverse", ragged, "cu_q_lens", OneRequest, |call| {
        call.query_starts.set(&[VICTIM + 1], 1.0)
    });
    let overlapping =
        Spec::new(BF16, &[40; 5]).dim(64).with(|spec| spec.queries = Queries::Ragged(vec![5; 5]));
    add_case(list, "queries-claimed-twice", overlapping, "cu_q_lens", WholeBatch, |call| {
        call.query_starts.set_all(&[0, 25, 0, 25, 0, 25])
    });
    let rotated = Spec::new(BF16, &[7, 20]).fused_step().with(|spec| spec.fused = false);
    add_case(list, "position-past-the-rope-table", rotated, "seq_lens", OneRequest, |call| {
        call.lengths.set(&[VICTIM], 21.0);
    });
    let shared = Spec::new(BF16, &[40, 35]).dim(64).heads(17, 1).with(|spec| spec.shared_prefix = 32);
    add_case(list, "request-shorter-than-the-prefix", shared.clone(), "seq_lens", OneRequest, |call| {
        call.lengths.set(&[VICTIM], 20.0);
    });
    add_case(list, "bad-page-in-the-prefix", shared, "page", WholeBatch, |call| {
        (0..2).for_each(|request| call.page_table.set(&[request, 1], 1e6));
    });
    // One request, so that no good one's token is stored.
    let full = Spec::new(BF16, &[128]).with(|spec| spec.fused = true);
    add_case(list, "fused-step-on-a-full-cache", full.clone(), "seq_lens", WholeBatch, |call| {
        call.lengths.set(&[0], 129.0)
    });
    add_case(list, "fused-step-into-a-bad-page", full, "page", WholeBatch, |call| {
        call.page_table.set(&[0, 7], -2.0)
    });
    let fp8 = Spec::new(F8E4M3, &[7, 32]).with(|spec| spec.cache.fp8_scales = Fp8Scales::PerHead);
    add_case(list, "zero-fp8-scale", fp8.clone(), "scale", WholeBatch, |call| {
        call.cache.scales[0].set(&[1], 0.0)
    });
    add_case(list, "nan-fp8-scale", fp8, "scale", WholeBatch, |call| {
        call.cache.scales[1].set(&[0], f64::NAN)
    });

    for (name, dtype, slot) in [("at-the-capacity", I32, CAPACITY), ("past-2^32", I64, (1 << 32) + 3)] {
        list.add(format!("bad-values/slot-{name}"), move |context| {
            let append = Append::new(context, &Spec::new(I8, &[]), dtype, &[5, slot, 9])?;
            context.expect_fault(append.run(context), "slots")?;
            if context.gpu().is_some() { append.check() } else { append.stage.verify() }
        })
        .exclusive();
    }
    list.add("bad-values/append-with-a-zero-fp8-scale", |context| {
        let spec = Spec::new(F8E4M3, &[]).with(|spec| spec.cache.fp8_scales = Fp8Scales::OnDevice([0.0; 2]));
        let append = Append::new(context, &spec, I32, &[5])?;
        context.expect_fault(append.run(context), "scale")?;
        if context.gpu().is_some() { append.check_all_but_its_slots() } else { append.stage.verify() }
    })
    .exclusive();
}
