use warpcell_core::{DType, Device, Result, Tensor, require};

use super::{Access, Arguments, Axes, FLOATS, bounded, expect_axes, expect_shape, float_format, plane};
use crate::MAX_VALUE_DIM;
use crate::problem::{Merge, Plane};

pub(crate) fn merge<'a>(
    device: Device,
    values: &Tensor<'a>,
    lses: &Tensor<'a>,
    out: &Tensor<'a>,
    lse: Option<&Tensor<'a>>,
) -> Result<Merge> {
    let mut arguments = Arguments::on(device);
    arguments.add_rows("values", values, &FLOATS, Access::Read)?;
    let [rows, parts, heads, dim] = expect_axes("values", values, "[rows, parts, heads, dim]")?;
    let supported = dim.is_multiple_of(8) && (8..=MAX_VALUE_DIM).contains(&dim);
    require!(
        supported,
        "values",
        "has head size {dim}, but it must be a multiple of 8 up to {MAX_VALUE_DIM}"
    );
    bounded("values", "rows", rows.max(1) * heads.max(1))?;
    arguments.add("lses", lses, &[DType::F32], Access::Read)?;
    expect_shape("lses", lses, &[rows, parts, heads], &[])?;
    arguments.add_rows("out", out, &[values.dtype()], Access::Write)?;
    expect_shape("out", out, &[rows, heads, dim], &[])?;
    if let Some(lse) = lse {
        arguments.add("lse", lse, &[DType::F32], Access::Write)?;
        expect_shape("lse", lse, &[rows, heads], &[])?;
    }
    arguments.refuse_overlaps()?;
    Ok(Merge {
        values: plane(values, Axes::All),
        lses: plane(lses, Axes::All),
        out: plane(out, Axes::NoToken),
        lse: lse.map_or(Plane::default(), |lse| plane(lse, Axes::NoToken)),
        rows: rows as u32,
        parts: bounded("values", "parts", parts)?,
        heads: heads as u32,
        dim: dim as u32,
        format: float_format(values),
        unused: 0,
    })
}
