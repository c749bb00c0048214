use warpcell_core::{DType, Device, Result, Tensor, require};

use super::{Access, Arguments, Axes, FLOATS, address, bounded, expect_axes, expect_shape, float_format};
use crate::problem::Append;
use crate::{KvCache, NewKv};

pub(crate) fn append<'a>(
    device: Device,
    new: &NewKv<'a>,
    kv: &KvCache<'a>,
    slots: &Tensor<'a>,
) -> Result<Append> {
    let dtype = new.k.dtype();
    require!(FLOATS.contains(&dtype), "k", "is {dtype}, but must be f16, bf16 or f32");
    let [tokens, heads, _] = expect_axes("k", &new.k, "[tokens, kv_heads, dim]")?;
    bounded("k", "rows", tokens * heads)?;
    let mut arguments = Arguments::on(device);
    let cache = arguments.add_cache(kv, dtype, Access::Write)?;
    let new_kv = arguments.add_new_kv(new, &cache, dtype, &[tokens], Axes::NoOuter)?;
    arguments.add_rows("slots", slots, &[DType::I32, DType::I64], Access::Read)?;
    expect_shape("slots", slots, &[tokens], &[])?;
    arguments.refuse_overlaps()?;
    Ok(Append {
        cache,
        new_kv,
        slots: address(slots),
        slot_bytes: slots.dtype().size() as u32,
        tokens: tokens as u32,
        format: float_format(&new.k),
        unused: 0,
    })
}
