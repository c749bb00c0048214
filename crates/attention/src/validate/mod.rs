//! Turns arguments into a [`crate::problem`], or an error that names the argument. It reads no tensor's contents.

mod append;
mod attention;
mod cache;
mod merge;

pub(crate) use append::append;
pub(crate) use attention::attention;
pub(crate) use merge::merge;
use warpcell_core::{DType, Device, Error, Result, Tensor, require};

use crate::MAX_LENGTH;
use crate::problem::{Format, Plane, Table};

const FLOATS: [DType; 3] = [DType::F16, DType::BF16, DType::F32];
const MAX_TENSORS: usize = 18;

#[derive(Clone, Copy, PartialEq)]
enum Access {
    Read,
    Write,
}

/// The tensors of one call, gathered so that outputs can be checked against all the others.
struct Arguments<'t, 'a> {
    device: Device,
    seen: [Option<(&'static str, &'t Tensor<'a>, Access)>; MAX_TENSORS],
    count: usize,
}

impl<'t, 'a> Arguments<'t, 'a> {
    fn on(device: Device) -> Self {
        Self { device, seen: [None; MAX_TENSORS], count: 0 }
    }

    /// Checks what holds for every tensor, and its dtype.
    fn add(
        &mut self,
        name: &'static str,
        tensor: &'t Tensor<'a>,
        dtypes: &[DType],
        access: Access,
    ) -> Result<()> {
        let (device, dtype) = (tensor.device(), tensor.dtype());
        require!(device == self.device, name, "is on {device}, but the call runs on {}", self.device);
        if !dtypes.contains(&dtype) {
            let expected: Vec<_> = dtypes.iter().map(|dtype| dtype.name()).collect();
            return Err(Error::argument(name, format!("is {dtype}, but must be {}", expected.join(" or "))));
        }
        if access == Access::Write {
            require!(tensor.is_writable(), name, "is read-only, but the call writes to it");
            require!(!tensor.may_overlap_itself(), name, "has strides that give two elements one address");
        }
        self.seen[self.count] = Some((name, tensor, access));
        self.count += 1;
        Ok(())
    }

    /// As [`Self::add`], for a tensor that is used a row at a time.
    fn add_rows(
        &mut self,
        name: &'static str,
        tensor: &'t Tensor<'a>,
        dtypes: &[DType],
        access: Access,
    ) -> Result<()> {
        if let (Some(&size), Some(&stride)) = (tensor.shape().last(), tensor.strides().last()) {
            let contiguous = size == 1 || stride == 1 || tensor.is_empty();
            require!(contiguous, name, "has a last stride of {stride}, but its last axis must be contiguous");
        }
        self.add(name, tensor, dtypes, access)
    }

    /// Adds a contiguous input of `len` elements, and gives its address.
    fn add_vector(
        &mut self,
        name: &'static str,
        tensor: &'t Tensor<'a>,
        dtype: DType,
        len: usize,
    ) -> Result<u64> {
        self.add_rows(name, tensor, &[dtype], Access::Read)?;
        expect_shape(name, tensor, &[len], &[])?;
        Ok(address(tensor))
    }

    fn refuse_overlaps(&self) -> Result<()> {
        let seen = || self.seen[..self.count].iter().flatten();
        for (name, output, _) in seen().filter(|(.., access)| *access == Access::Write) {
            for (other_name, other, _) in seen().filter(|(other_name, ..)| other_name != name) {
                require!(
                    !output.may_overlap(other),
                    name,
                    "overlaps {other_name}, but the call writes to it"
                );
            }
        }
        Ok(())
    }
}

fn expect_shape(
    name: &'static str,
    tensor: &Tensor<'_>,
    leading: &[usize],
    trailing: &[usize],
) -> Result<()> {
    let shape = tensor.shape();
    let matches = shape.strip_prefix(leading) == Some(trailing);
    require!(matches, name, "has shape {shape:?}, but must be {:?}", [leading, trailing].concat());
    Ok(())
}

fn expect_axes<const RANK: usize>(
    name: &'static str,
    tensor: &Tensor<'_>,
    axes: &str,
) -> Result<[usize; RANK]> {
    let shape = tensor.shape();
    shape.try_into().map_err(|_| Error::argument(name, format!("has shape {shape:?}, but must be {axes}")))
}

/// Keeps a count small enough that sums of two fit an i32 on the device.
fn bounded(name: &'static str, what: &str, count: usize) -> Result<u32> {
    require!(count <= MAX_LENGTH, name, "has {count} {what}; the limit is {MAX_LENGTH}");
    Ok(count as u32)
}

fn float_format(tensor: &Tensor<'_>) -> Format {
    Format::of(tensor.dtype()).unwrap_or_default()
}

fn address(tensor: &Tensor<'_>) -> u64 {
    tensor.data().expose_provenance() as u64
}

/// An axis of size 1 gets 0, so that its arbitrary stride does not look misaligned.
fn byte_stride(tensor: &Tensor<'_>, axis: usize) -> u64 {
    if tensor.shape()[axis] > 1 { (tensor.strides()[axis] * tensor.dtype().size()) as u64 } else { 0 }
}

/// Which of a plane's axes a tensor has; they come first in its shape.
#[derive(Clone, Copy)]
enum Axes {
    All,
    NoToken,
    NoOuter,
}

fn plane(tensor: &Tensor<'_>, axes: Axes) -> Plane {
    let stride = |axis| byte_stride(tensor, axis);
    let (outer, token, head) = match axes {
        Axes::All => (stride(0), stride(1), stride(2)),
        Axes::NoToken => (stride(0), 0, stride(1)),
        Axes::NoOuter => (0, stride(0), stride(1)),
    };
    Plane { base: address(tensor), outer, token, head }
}

fn table(tensor: &Tensor<'_>) -> Table {
    Table { base: address(tensor), row: byte_stride(tensor, 0) }
}
