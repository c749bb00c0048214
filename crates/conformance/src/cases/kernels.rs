//! A plain case for each kernel, long enough to go round its pipeline.

use fastrand::Rng;
use warpcell::DType;

use super::List;
use super::numerics::families;
use crate::reference::cache_name;
use crate::spec::{CACHE_DTYPES, Queries, Spec};
use crate::staging::Stage;
use crate::{Context, Outcome, Reader, ensure};

pub(super) const HALVES: [DType; 2] = [DType::F16, DType::BF16];

pub(super) fn add(list: &mut List) {
    for cache in CACHE_DTYPES {
        for dim in [64, 96, 128, 256] {
            let spec = Spec::new(cache, &[40000 / dim, 1, 70]).dim(dim);
            list.attend(format!("decode/{}-d{dim}", cache_name(cache)), spec).quick_if(dim == 128);
        }
    }
    for dtype in HALVES {
        let quick = dtype == DType::BF16;
        for dim in [64, 128, 256] {
            let spec = Spec::new(dtype, &[20000 / dim, 11]).dim(dim).heads(4, 1).tokens(9);
            list.attend(format!("wide/{dtype}-d{dim}"), spec).quick_if(quick && dim == 64);
        }
        for heads in [1, 16, 40, 128] {
            let spec = Spec::new(dtype, &[if heads > 16 { 70 } else { 200 }, 3]).mla(heads);
            list.attend(format!("mla/{dtype}-{heads}-heads"), spec).quick_if(quick && heads == 16);
        }
    }
    let unsplit = [
        ("decode", Spec::new(DType::BF16, &[1500]).heads(2, 1)),
        ("wide", Spec::new(DType::F16, &[600]).dim(64).heads(4, 1).tokens(9)),
        ("mla", Spec::new(DType::BF16, &[400]).mla(4)),
    ];
    for (family, spec) in unsplit {
        list.attend(format!("{family}/one-long-part"), spec.splits(1));
    }
    list.attend("mla/many-heads-one-long-part", Spec::new(DType::BF16, &[260]).mla(24).splits(1));
    list.attend("wide/causal-prompt", Spec::new(DType::BF16, &[140]).dim(64).heads(2, 1).tokens(140));
    let chunk = Spec::new(DType::F16, &[330]).dim(64).heads(1, 1).tokens(150).fused_step();
    list.attend("wide/chunk-of-a-prompt-in-a-window", chunk.with(|spec| spec.window = Some(100)));
    let mixed = Spec::new(DType::BF16, &[90, 150, 7, 40]).dim(64).heads(2, 1).fused_step();
    list.attend(
        "wide/prompts-among-decodes",
        mixed.with(|spec| spec.queries = Queries::Ragged(vec![1, 100, 0, 2])),
    );
    for (family, spec) in families(&[1030, 1027, 1060]).into_iter().take(4) {
        let spec = if family == "wide" { spec.heads(11, 1) } else { spec.heads(1, 1) };
        list.attend(format!("prefix/{family}-of-1024-tokens"), spec.with(|spec| spec.shared_prefix = 1024));
    }
    let many: Vec<_> = (0..600).map(|request| request * 7 % 13).collect();
    let many = Spec::new(DType::F16, &many).dim(64).heads(1, 1);
    list.attend("decode/600-requests", many.clone());
    let counts = (0..600).map(|request| if request % 9 == 0 { 2 } else { 0 }).collect();
    list.attend(
        "decode/600-ragged-requests",
        many.fused_step().with(|spec| spec.queries = Queries::Ragged(counts)),
    );
    let whole_chip = [
        ("decode/whole-chip-one-request", Spec::new(DType::BF16, &[4096]).dim(64).heads(2, 1)),
        ("decode/whole-chip-ragged", Spec::new(DType::F8E4M3, &[900, 0, 30, 301, 1]).dim(64)),
        ("mla/whole-chip", Spec::new(DType::BF16, &[500]).mla(2)),
    ];
    for (name, spec) in whole_chip {
        list.add(name, move |context| context.on(context.target.whole_chip()?)?.attend(&spec).map(drop));
    }
    list.add("read/every-word-once", read_every_word).quick();
}

fn read_every_word(context: &Context) -> Outcome {
    let (stream, mut rng) = (context.stream()?, Rng::with_seed(context.seed));
    let words: Vec<_> = (0..4 * 5003).map(|_| rng.i32(..)).collect();
    let mut stage = Stage::new(context.gpu());
    let data = stage.vector("data", DType::I32, &words)?;
    stage.upload()?;
    let checksum = Reader::new(stream.gpu(), 2)?.checksum(stream, data.tensor())?;
    let expected = words.iter().fold(0, |all, word| all ^ word);
    ensure(checksum == expected, format_args!("the checksum is {checksum:#x}, but should be {expected:#x}"))
}
