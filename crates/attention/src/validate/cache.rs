use warpcell_core::{DType, Error, Result, Tensor, require};

use super::{
    Access, Arguments, Axes, address, bounded, byte_stride, expect_axes, expect_shape, plane, table,
};
use crate::problem::{Cache, Format, Plane, Side};
use crate::{KvCache, MAX_HEADS, MAX_KEY_DIM, MAX_VALUE_DIM, NewKv, Scale};

/// One side's argument names and size limit.
struct Role {
    cache: &'static str,
    scale: &'static str,
    pages: &'static str,
    max_dim: usize,
}

const KEYS: Role = Role { cache: "k_cache", scale: "k_scale", pages: "k_pages", max_dim: MAX_KEY_DIM };
const VALUES: Role = Role { cache: "v_cache", scale: "v_scale", pages: "v_pages", max_dim: MAX_VALUE_DIM };

impl<'t, 'a> Arguments<'t, 'a> {
    /// `dtype` is that of the queries or new tokens. A cache with three axes is packed.
    pub(super) fn add_cache(&mut self, args: &'t KvCache<'a>, dtype: DType, access: Access) -> Result<Cache> {
        let KvCache { k, v, .. } = args;
        let (axes, pages, page_size, kv_heads) = match *k.shape() {
            [tokens, heads, _] => (Axes::NoOuter, 1, tokens, heads),
            [pages, page_size, heads, _] => (Axes::All, pages, page_size, heads),
            ref shape => {
                let reason = format!("has shape {shape:?}, but must be [pages, page_size, kv_heads, dim]");
                return Err(Error::argument("k_cache", reason));
            }
        };
        require!(
            (1..=MAX_HEADS).contains(&kv_heads),
            "k_cache",
            "has {kv_heads} heads, outside 1 to {MAX_HEADS}"
        );
        self.add_rows("k_cache", k, &[dtype, DType::F8E4M3, DType::I8, DType::U8], access)?;
        let leading = &k.shape()[..k.shape().len() - 1];
        expect_shape("v_cache", v, leading, &[v.shape().last().copied().unwrap_or(0)])?;
        let v_in_k = !k.is_empty()
            && plane(k, axes) == plane(v, axes)
            && v.shape().last() <= k.shape().last()
            && args
                .page_pointers
                .as_ref()
                .is_none_or(|[k, v]| (k.data(), k.strides()) == (v.data(), v.strides()));
        // A view of the keys is not a second output, so its overlap with them is not an error.
        let mut apart = Arguments::on(self.device);
        (if v_in_k { &mut apart } else { &mut *self }).add_rows("v_cache", v, &[k.dtype()], access)?;

        let mut cache = Cache {
            sides: [Side::default(); 2],
            format: Format::of(k.dtype()).unwrap_or_default(),
            kv_heads: kv_heads as u32,
            pages: if page_size == 0 { 0 } else { bounded("k_cache", "pages", pages)? },
            page_size: bounded("k_cache", "tokens in a page", page_size.max(1))?,
            pages_per_request: 1,
            v_in_k: v_in_k.into(),
        };
        cache.sides[0] = self.add_side(&KEYS, k, args.k_scale.as_ref(), axes, access)?;
        let v_scale = args.v_scale.as_ref().or(args.k_scale.as_ref().filter(|_| v_in_k));
        cache.sides[1] =
            (if v_in_k { &mut apart } else { &mut *self }).add_side(&VALUES, v, v_scale, axes, access)?;
        let [keys, values] = &cache.sides;
        let one_scale = !v_in_k || (keys.scales, keys.scale) == (values.scales, values.scale);
        require!(one_scale, "v_scale", "must be k_scale or absent, because v_cache is a view of k_cache");
        if let Some(pointers) = &args.page_pointers {
            require!(
                cache.pages == 1,
                "k_cache",
                "has {} pages, but page pointers need it to be one",
                cache.pages
            );
            self.add_page_pointers(pointers, &mut cache)?;
        }
        Ok(cache)
    }

    fn add_side(
        &mut self,
        role: &Role,
        data: &Tensor<'a>,
        scale: Option<&'t Scale<'a>>,
        axes: Axes,
        access: Access,
    ) -> Result<Side> {
        let format = Format::of(data.dtype()).unwrap_or_default();
        let (leading, columns) = data.shape().split_at(data.shape().len() - 1);
        let (dim, limit) = (columns[0] << u32::from(format == Format::Int4), role.max_dim);
        let supported = dim.is_multiple_of(8) && (8..=limit).contains(&dim);
        require!(supported, role.cache, "has head size {dim}, but it must be a multiple of 8 up to {limit}");
        let mut side = Side { data: plane(data, axes), scale: 1.0, dim: dim as u32, ..Side::default() };
        match scale {
            Some(Scale::Tensor(pairs)) if format.is_integer() => {
                self.add_rows(role.scale, pairs, &[DType::F32], access)?;
                expect_shape(role.scale, pairs, leading, &[2])?;
                side.scales = plane(pairs, axes);
            }
            _ if format.is_integer() => {
                let reason =
                    format!("{} caches need a tensor of (zero, scale) for each token and head", data.dtype());
                return Err(Error::argument(role.scale, reason));
            }
            None => {}
            Some(_) if format != Format::Fp8 => {
                return Err(Error::argument(
                    role.scale,
                    format!("is given, but {} caches have no scales", data.dtype()),
                ));
            }
            Some(&Scale::Constant(scale)) => {
                require!(
                    scale.is_normal() && scale > 0.0,
                    role.scale,
                    "is {scale}, but must be positive and finite"
                );
                side.scale = scale;
            }
            Some(Scale::Tensor(scales)) => {
                self.add(role.scale, scales, &[DType::F32], Access::Read)?;
                side.scales.base = address(scales);
                if scales.len() != 1 {
                    expect_shape(role.scale, scales, &leading[leading.len() - 1..], &[])?;
                    side.scales.head = byte_stride(scales, 0);
                }
            }
        }
        Ok(side)
    }

    fn add_page_pointers(&mut self, pointers: &'t [Tensor<'a>; 2], cache: &mut Cache) -> Result<()> {
        let [rows, width] = expect_axes("k_pages", &pointers[0], "[batch, pages]")?;
        cache.pages = bounded("k_pages", "entries", rows * width)?;
        cache.pages_per_request = bounded("k_pages", "columns", width)?;
        for ((role, pointers), side) in [KEYS, VALUES].iter().zip(pointers).zip(&mut cache.sides) {
            self.add_rows(role.pages, pointers, &[DType::I64], Access::Read)?;
            expect_shape(role.pages, pointers, &[rows, width], &[])?;
            if cache.format.is_integer() {
                side.scales.base = side.scales.base.wrapping_sub(side.data.base);
                require!(
                    side.scales.base.is_multiple_of(4),
                    role.scale,
                    "must be a multiple of 4 bytes from its page"
                );
            }
            (side.pointers, side.data.base) = (table(pointers), 0);
        }
        Ok(())
    }

    /// `leading` is the shape before `[kv_heads, dim]`.
    pub(super) fn add_new_kv(
        &mut self,
        new: &'t NewKv<'a>,
        cache: &Cache,
        dtype: DType,
        leading: &[usize],
        axes: Axes,
    ) -> Result<[Plane; 2]> {
        match (&new.v, cache.v_in_k != 0) {
            (Some(_), true) => {
                return Err(Error::argument("v", "must be absent, because v_cache is a view of k_cache"));
            }
            (None, false) => return Err(Error::argument("v", "is missing, but k is given")),
            _ => {}
        }
        let mut planes = [Plane::default(); 2];
        for (index, (name, tensor)) in [("k", Some(&new.k)), ("v", new.v.as_ref())].into_iter().enumerate() {
            if let Some(tensor) = tensor {
                self.add_rows(name, tensor, &[dtype], Access::Read)?;
                expect_shape(
                    name,
                    tensor,
                    leading,
                    &[cache.kv_heads as usize, cache.sides[index].dim as usize],
                )?;
                planes[index] = plane(tensor, axes);
            }
        }
        Ok(planes)
    }
}
