//! A KV cache in any of its layouts.

use warpcell::{DType, KvCache, Result, Scale, Tensor};

use super::{Array, Role, Stage};
use crate::Stop;
use crate::reference::{Rows, is_integer, row_bytes};
use crate::spec::{CacheSpec, Fp8Scales, Layout, Spacing};

const PAIR_BYTES: usize = 2 * size_of::<f32>();

pub(crate) struct StagedCache {
    spec: CacheSpec,
    pub pages: usize,
    pub page_size: usize,
    /// K and V, each `[pages, page_size, heads, _]` whatever the order in memory.
    data: Vec<Array>,
    /// For each stored side: integers' pairs, shaped as the data; or fp8's scales, if they are on the device.
    pub scales: Vec<Array>,
    /// For each stored side, with [`Layout::Pointers`].
    pub pointers: Vec<Array>,
}

impl StagedCache {
    /// `table` is the shape of the tables of page pointers, if the layout has them.
    pub fn new(
        stage: &mut Stage,
        spec: CacheSpec,
        role: Role,
        [pages, page_size]: [usize; 2],
        table: [usize; 2],
    ) -> Result<Self, Stop> {
        let mut cache =
            Self { spec, pages, page_size, data: Vec::new(), scales: Vec::new(), pointers: Vec::new() };
        cache.allocate_pages(stage, role)?;
        if spec.v_in_k {
            cache.data.push(cache.data[0].first_columns(cache.columns(1)));
        }
        for side in 0..spec.stored_sides() {
            if let count @ 1.. = cache.device_scales() {
                let name = ["k_scale", "v_scale"][side];
                cache.scales.push(stage.array(name, Role::Input, DType::F32, &[count], Spacing::Tight)?);
            }
            if spec.layout == Layout::Pointers {
                let name = ["k_pages", "v_pages"][side];
                cache.pointers.push(stage.array(name, Role::Input, DType::I64, &table, spec.spacing)?);
            }
        }
        Ok(cache)
    }

    fn columns(&self, side: usize) -> usize {
        row_bytes(self.spec.dtype, self.spec.dims[side]) / self.spec.dtype.size()
    }

    /// How many fp8 scales a side has on the device.
    fn device_scales(&self) -> usize {
        match (self.spec.dtype, self.spec.fp8_scales) {
            (DType::F8E4M3, Fp8Scales::OnDevice(_)) => 1,
            (DType::F8E4M3, Fp8Scales::PerHead) => self.spec.heads,
            _ => 0,
        }
    }

    fn allocate_pages(&mut self, stage: &mut Stage, role: Role) -> Result<(), Stop> {
        let CacheSpec { dtype, heads, spacing, layout, .. } = self.spec;
        let (sides, by_pointer) = (self.spec.stored_sides(), layout == Layout::Pointers);
        let pitch = |bytes: usize| match spacing {
            Spacing::Padded => (bytes + PAIR_BYTES).next_multiple_of(16),
            Spacing::OddRows => bytes + dtype.size(),
            _ => bytes,
        };
        // Each part has a name, a dtype, columns, and the bytes from one row to the next.
        let data_part = |side: usize| {
            (
                ["k_cache", "v_cache"][side],
                dtype,
                self.columns(side),
                pitch(self.columns(side) * dtype.size()),
            )
        };
        let mut parts: Vec<_> = (0..sides).map(data_part).collect();
        let pairs_follow_rows = spacing == Spacing::Padded;
        if is_integer(dtype) && !pairs_follow_rows {
            parts.extend((0..sides).map(|side| (["k_scale", "v_scale"][side], DType::F32, 2, PAIR_BYTES)));
        }
        // Page pointers need the scales at a fixed distance from their page.
        let together = spacing == Spacing::Sliced || by_pointer;
        let (rows, mut arrays) = (self.page_size * heads, Vec::new());
        for group in parts.chunks(if together { parts.len() } else { 1 }) {
            let part_bytes = |pitch: usize| (rows * pitch).next_multiple_of(if together { 16 } else { 1 });
            let page_bytes: usize = group.iter().map(|&(.., pitch)| part_bytes(pitch)).sum();
            let stride = page_bytes.max(self.spec.page_stride);
            let mut start = if spacing == Spacing::Shifted && !by_pointer { group[0].1.size() } else { 0 };
            let extent = |page: usize| page * stride..start + page * stride + page_bytes;
            let live: Vec<_> = (self.spec.first_page..self.pages).map(extent).collect();
            let bytes = live.last().map_or(0, |page| page.end);
            let whole = stage.bytes(group[0].0, role, bytes, &live, self.spec.poison)?;
            for &(_, dtype, columns, pitch) in group {
                let [token, head] = if self.spec.heads_first { [1, self.page_size] } else { [heads, 1] };
                let view = |offset: usize, dtype: DType, columns: usize| {
                    let strides = [stride, token * pitch, head * pitch, dtype.size()];
                    whole.view(start + offset, dtype, &[self.pages, self.page_size, heads, columns], &strides)
                };
                arrays.push(view(0, dtype, columns));
                if is_integer(dtype) && pairs_follow_rows {
                    self.scales.push(view(columns, DType::F32, 2));
                }
                start += part_bytes(pitch);
            }
        }
        self.scales.extend(arrays.split_off(sides));
        self.data = arrays;
        Ok(())
    }

    /// Writes the fp8 scales, and makes every page pointer null.
    pub fn reset(&self) {
        for (side, scales) in self.scales.iter().enumerate() {
            (0..self.device_scales())
                .for_each(|head| scales.set(&[head], self.spec.fp8_scale(side, head).into()));
        }
        for pointers in &self.pointers {
            pointers.set_all(&vec![0; pointers.shape.iter().product()]);
        }
    }

    /// With pointers, a page of V is not where its page of K is.
    fn place_of(&self, side: usize, page: usize) -> usize {
        if side == 1 && !self.pointers.is_empty() {
            self.spec.first_page + self.pages - 1 - page
        } else {
            page
        }
    }

    /// Points an entry of the pointer tables at a page.
    pub fn point(&self, entry: [usize; 2], page: usize) {
        for (side, pointers) in self.pointers.iter().enumerate() {
            pointers.write(&entry, &self.data[side].address(&[self.place_of(side, page)]).to_le_bytes());
        }
    }

    /// Stores a token whose first head is row `first_row` of `rows`.
    pub fn store(&self, [page, slot]: [usize; 2], rows: &[Rows; 2], first_row: usize) {
        for (side, rows) in rows.iter().enumerate().take(self.spec.stored_sides()) {
            for head in 0..self.spec.heads {
                let index = [self.place_of(side, page), slot, head];
                self.data[side].write(&index, rows.codes_of(first_row + head));
                if is_integer(self.spec.dtype) {
                    self.scales[side].write(&index, rows.pair_of(first_row + head));
                }
            }
        }
    }

    /// Takes whatever codes the device holds for a token as right.
    pub fn accept(&self, [page, slot]: [usize; 2]) -> Result<()> {
        (0..self.spec.stored_sides())
            .try_for_each(|side| self.data[side].at(&[self.place_of(side, page), slot]).fetch().map(drop))
    }

    /// An array of pages, as a caller with this layout holds it.
    fn as_held<'a>(&self, array: &'a Array) -> Result<Tensor<'a>> {
        let tensor = if self.spec.heads_first { array.tensor().transpose(1, 2)? } else { array.tensor() };
        match self.spec.layout {
            Layout::Packed => tensor.select(0, 0),
            Layout::Pointers => tensor.slice(0, self.pages - 1..self.pages),
            Layout::Paged | Layout::Dense => Ok(tensor),
        }
    }

    pub fn argument(&self) -> Result<KvCache<'_>> {
        let scale = |side: usize| match (self.scales.get(side), self.spec.dtype, self.spec.fp8_scales) {
            (Some(pairs), DType::I8 | DType::U8, _) => {
                self.as_held(pairs).map(|pairs| Some(Scale::Tensor(pairs)))
            }
            (Some(scales), ..) => Ok(Some(Scale::Tensor(scales.tensor()))),
            (None, DType::F8E4M3, Fp8Scales::Constant(scales)) if side < self.spec.stored_sides() => {
                Ok(Some(Scale::Constant(scales[side])))
            }
            _ => Ok(None),
        };
        let mut cache = KvCache::new(self.as_held(&self.data[0])?, self.as_held(&self.data[1])?);
        (cache.k_scale, cache.v_scale) = (scale(0)?, scale(1)?);
        if self.spec.heads_first {
            cache = cache.heads_first()?;
        }
        if let (Some(k_pages), Some(v_pages)) = (self.pointers.first(), self.pointers.last()) {
            // SAFETY: every entry is null, misaligned on purpose, or a page of this cache.
            cache = unsafe { cache.with_page_pointers(k_pages.tensor(), v_pages.tensor()) };
        }
        Ok(cache)
    }
}
