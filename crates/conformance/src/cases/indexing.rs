//! Tables, head ratios, sizes and strides off the beaten path.

use warpcell::DType::{BF16, F8E4M3, F16, I8};

use super::List;
use super::numerics::families;
use crate::reference::cache_name;
use crate::spec::{Bias, CACHE_DTYPES, Layout, Spacing, Spec};

pub(super) fn add(list: &mut List) {
    for (family, spec) in families(&[20, 64]) {
        for (name, padding) in [("null-page", None), ("negative-padding", Some(-1))] {
            let spec = spec.clone().page_size(16).with(|spec| spec.table_padding = padding);
            list.attend(format!("indexing/{family}-{name}-is-not-followed"), spec);
        }
        let spec = spec.page_size(16).with(|spec| (spec.lengths, spec.window) = (vec![100], Some(16)));
        list.attend(format!("indexing/{family}-pages-behind-the-window-are-not-read"), spec);
    }
    for (heads, kv_heads) in [(40, 8), (24, 4), (28, 4), (64, 4), (64, 1), (17, 1), (32, 1), (12, 12)] {
        let spec = Spec::new(BF16, &[21, 3])
            .dim(64)
            .heads(heads, kv_heads)
            .with(|spec| spec.bias = Bias::StandardAlibi);
        list.attend(format!("indexing/{heads}-heads-on-{kv_heads}"), spec);
    }
    for cache in [BF16, F8E4M3, I8] {
        let spec =
            Spec::new(cache, &[300]).heads(8, 1).fused_step().with(|spec| spec.bias = Bias::StandardAlibi);
        list.attend(format!("indexing/{cache}-one-query-on-one-kv-head"), spec);
    }
    for heads in [4, 8] {
        list.attend(format!("indexing/mla-with-{heads}-heads"), Spec::new(F16, &[33]).mla(heads));
    }
    let apart = Spec::new(BF16, &[33]).mla(3).with(|spec| spec.cache.v_in_k = false);
    list.attend("indexing/mla-with-values-of-their-own", apart);
    let inside = Spec::new(F16, &[33]).fused_step().with(|spec| {
        (spec.cache.dims, spec.cache.v_in_k, spec.scale) = ([128, 96], true, Some(0.1));
    });
    list.attend("indexing/small-values-inside-their-keys", inside);
    let sizes =
        [[8; 2], [32; 2], [72; 2], [80; 2], [96; 2], [224; 2], [264; 2], [512; 2], [192, 128], [64, 256]];
    for dims in sizes {
        list.add(format!("indexing/head-sizes-{}-{}", dims[0], dims[1]), move |context| {
            CACHE_DTYPES.into_iter().try_for_each(|cache| {
                let spec = Spec::new(cache, &[19]).with(|spec| (spec.cache.dims, spec.fused) = (dims, true));
                context.attend(&spec).map(drop).map_err(|stop| stop.during(cache_name(cache)))
            })
        });
    }
    for page_size in [1, 3, 19, 768] {
        let spec = Spec::new(F16, &[page_size + 70, page_size]).dim(64).heads(2, 1).page_size(page_size);
        list.attend(format!("indexing/page-size-{page_size}"), spec);
    }
    list.add("indexing/q-sliced-from-a-fused-projection", |context| {
        let packed = Spec::new(BF16, &[9, 5, 12, 3]).heads(32, 8);
        let expected = context.attend(&packed)?;
        expected.same_bits("sliced q", &context.attend(&packed.with(|spec| spec.spacing = Spacing::Sliced))?)
    });
    for cache in CACHE_DTYPES {
        let (name, packed) = (cache_name(cache), Spec::new(cache, &[37, 16]).dim(64).fused_step());
        list.add(format!("indexing/{name}-strided-cache-equals-packed"), move |context| {
            let expected = context.attend(&packed)?;
            [Spacing::Sliced, Spacing::Padded].into_iter().try_for_each(|spacing| {
                let strided = context.attend(&packed.clone().with(|spec| spec.cache.spacing = spacing))?;
                expected.same_bits(&format!("{spacing:?}"), &strided)
            })
        });
    }
    let caches = CACHE_DTYPES.map(|cache| (cache_name(cache), Spec::new(cache, &[18, 2]).dim(64)));
    for (row, (name, spec)) in caches.into_iter().chain(families(&[18]).into_iter().skip(2)).enumerate() {
        let spec = spec.layout(Layout::ALL[row % 4]).fused_step();
        list.add(format!("indexing/{name}-unaligned-rows"), move |context| {
            let (tight, odd, shifted) = (Spacing::Tight, Spacing::OddRows, Spacing::Shifted);
            [(odd, tight), (shifted, tight), (tight, odd), (tight, shifted)].into_iter().try_for_each(
                |spacings| {
                    let spec = spec.clone().with(|spec| (spec.spacing, spec.cache.spacing) = spacings);
                    context
                        .attend(&spec)
                        .map(drop)
                        .map_err(|stop| stop.during(format!("q and cache {spacings:?}")))
                },
            )
        });
    }
    list.attend("indexing/empty-batch", Spec::new(BF16, &[]));
    list.attend(
        "indexing/most-splits",
        Spec::new(BF16, &[300]).dim(64).heads(2, 1).splits(warpcell::MAX_SPLITS),
    );
}
