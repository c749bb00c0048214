//! Allocations that exist twice: on the device, and on the host as what the device should hold.

use std::cell::RefCell;
use std::ops::Range;
use std::ptr;
use std::rc::Rc;

use memmap2::{MmapMut, MmapOptions};
use warpcell::cuda::{Buffer, Gpu};
use warpcell::{DType, Device, Result, Tensor};

use crate::compare::coordinates;
use crate::reference::{decode, encode};
use crate::spec::Spacing;
use crate::{Outcome, Stop};

/// Every bit set: NaN in each float format, and -1 as an integer.
const POISON: [u8; 2] = [0xff; 2];
const GUARD_BYTES: usize = 256;

/// Outputs lie between guards. Inputs have none, so that a memory checker sees a read past their end.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Role {
    Input,
    Output,
}

enum Memory {
    Host(MmapMut),
    Device(Buffer, Device),
}

struct Allocation {
    name: &'static str,
    image: RefCell<MmapMut>,
    memory: RefCell<Memory>,
    /// The parts in use. The rest is never touched, so it takes no host memory.
    live: Vec<Range<usize>>,
    guard: usize,
    poison: [u8; 2],
}

impl Allocation {
    fn fill_with_poison(&self) {
        let mut image = self.image.borrow_mut();
        for range in &self.live {
            let (poison, part) =
                ([0, 1].map(|byte| self.poison[(range.start + byte) % 2]), &mut image[range.clone()]);
            let (pairs, odd) = part.as_chunks_mut();
            pairs.fill(poison);
            odd.fill(poison[0]);
        }
    }

    fn upload(&self) -> Result<()> {
        let image = self.image.borrow();
        for range in &self.live {
            match &mut *self.memory.borrow_mut() {
                Memory::Host(bytes) => bytes[range.clone()].copy_from_slice(&image[range.clone()]),
                Memory::Device(buffer, _) => buffer.upload(range.start, &image[range.clone()])?,
            }
        }
        Ok(())
    }

    fn download(&self, range: Range<usize>) -> Result<Vec<u8>> {
        match &*self.memory.borrow() {
            Memory::Host(bytes) => Ok(bytes[range].to_vec()),
            Memory::Device(buffer, _) => {
                let mut bytes = vec![0; range.len()];
                buffer.download(range.start, &mut bytes).map(|()| bytes)
            }
        }
    }

    fn verify(&self) -> Outcome {
        for range in &self.live {
            let (actual, image) = (self.download(range.clone())?, self.image.borrow());
            let expected = &image[range.clone()];
            if actual == expected {
                continue;
            }
            let mut wrong = (0..actual.len()).filter(|&at| actual[at] != expected[at]);
            let first = wrong.next().unwrap_or_default();
            let (name, offset) = (self.name, (range.start + first) as isize - self.guard as isize);
            let shown = first..actual.len().min(first + 8);
            return Err(Stop::Failed(format!(
                "from byte {offset} of {name}'s {}, memory holds {:02x?}, but should hold {:02x?}; {} bytes differ",
                image.len() - 2 * self.guard,
                &actual[shown.clone()],
                &expected[shown],
                wrong.count() + 1,
            )));
        }
        Ok(())
    }
}

/// The allocations of one call.
pub(crate) struct Stage {
    gpu: Option<&'static Gpu>,
    allocations: Vec<Rc<Allocation>>,
}

impl Stage {
    pub fn new(gpu: Option<&'static Gpu>) -> Self {
        Self { gpu, allocations: Vec::new() }
    }

    /// Allocates `bytes`, of which only the `live` parts are ever touched.
    pub fn bytes(
        &mut self,
        name: &'static str,
        role: Role,
        bytes: usize,
        live: &[Range<usize>],
        poison: [u8; 2],
    ) -> Result<Array, Stop> {
        let guard = if role == Role::Output { GUARD_BYTES } else { 0 };
        let total = bytes + 2 * guard;
        let map = || {
            let mapped = MmapOptions::new().len(total).no_reserve_swap().map_anon();
            mapped.map_err(|error| Stop::Failed(format!("cannot map {total} bytes for {name}: {error}")))
        };
        let memory = match self.gpu {
            Some(gpu) => Memory::Device(Buffer::uncleared(gpu, total)?, gpu.device()),
            None => Memory::Host(map()?),
        };
        let mut live: Vec<_> = live.iter().map(|range| range.start..range.end + 2 * guard).collect();
        live.dedup_by(|next, last| (next.start <= last.end).then(|| last.end = next.end).is_some());
        let allocation =
            Rc::new(Allocation { name, image: map()?.into(), memory: memory.into(), live, guard, poison });
        allocation.fill_with_poison();
        self.allocations.push(allocation.clone());
        Ok(Array { allocation, offset: guard, dtype: DType::U8, shape: vec![bytes], strides: vec![1] })
    }

    /// Allocates an array of poison.
    pub fn array(
        &mut self,
        name: &'static str,
        role: Role,
        dtype: DType,
        shape: &[usize],
        spacing: Spacing,
    ) -> Result<Array, Stop> {
        let (size, rank) = (dtype.size(), shape.len());
        let (mut strides, mut bytes) = (vec![0; rank], size);
        for axis in (0..rank).rev() {
            strides[axis] = bytes;
            bytes *= shape[axis];
            bytes += match (spacing, rank - axis) {
                (Spacing::Padded, 1) => 16,
                (Spacing::OddRows, 1) => size,
                (Spacing::Sliced, 2) => bytes.next_multiple_of(32) / 2,
                _ => 0,
            };
        }
        let start = if spacing == Spacing::Shifted { size } else { 0 };
        let whole = 0..start + bytes;
        Ok(self.bytes(name, role, whole.end, &[whole], POISON)?.view(start, dtype, shape, &strides))
    }

    /// Allocates a contiguous input that holds `values`.
    pub fn vector<T: Into<f64> + Copy>(
        &mut self,
        name: &'static str,
        dtype: DType,
        values: &[T],
    ) -> Result<Array, Stop> {
        let array = self.array(name, Role::Input, dtype, &[values.len()], Spacing::Tight)?;
        array.set_all(values);
        Ok(array)
    }

    /// Returns every host image to poison.
    pub fn clear(&self) {
        self.allocations.iter().for_each(|allocation| allocation.fill_with_poison());
    }

    /// Copies every host image to the device.
    pub fn upload(&self) -> Result<()> {
        self.allocations.iter().try_for_each(|allocation| allocation.upload())
    }

    /// Requires the device to hold what the host images do: guards, gaps, inputs, and outputs not yet fetched.
    pub fn verify(&self) -> Outcome {
        self.allocations.iter().try_for_each(|allocation| allocation.verify())
    }
}

/// A strided view of an allocation. Writes go to the host image.
#[derive(Clone)]
pub(crate) struct Array {
    allocation: Rc<Allocation>,
    offset: usize,
    dtype: DType,
    pub shape: Vec<usize>,
    /// In bytes.
    strides: Vec<usize>,
}

impl Array {
    /// Another view, from `offset` bytes after this one's start. `strides` count bytes.
    pub fn view(&self, offset: usize, dtype: DType, shape: &[usize], strides: &[usize]) -> Self {
        let (allocation, offset) = (self.allocation.clone(), self.offset + offset);
        let view = Self { allocation, offset, dtype, shape: shape.to_vec(), strides: strides.to_vec() };
        if let Some(last) = view.len().checked_sub(1) {
            let end = view.offset_of(&coordinates(last, shape)) + dtype.size();
            assert!(end <= self.allocation.image.borrow().len(), "a view passes the end of its allocation");
        }
        view
    }

    /// The first `columns` of the last axis.
    pub fn first_columns(&self, columns: usize) -> Self {
        self.view(0, self.dtype, &[&self.shape[..self.shape.len() - 1], &[columns]].concat(), &self.strides)
    }

    /// The view at an index of the first axes.
    pub fn at(&self, index: &[usize]) -> Self {
        self.view(
            self.offset_of(index) - self.offset,
            self.dtype,
            &self.shape[index.len()..],
            &self.strides[index.len()..],
        )
    }

    fn len(&self) -> usize {
        self.shape.iter().product()
    }

    /// Indices left off the end of `index` are 0.
    fn offset_of(&self, index: &[usize]) -> usize {
        self.offset + index.iter().zip(&self.strides).map(|(at, stride)| at * stride).sum::<usize>()
    }

    /// The bytes of each run along the last axis, which is contiguous, in row-major order.
    fn rows(&self) -> impl Iterator<Item = Range<usize>> {
        let (leading, bytes) = (&self.shape[..self.shape.len() - 1], self.columns() * self.dtype.size());
        let count = self.len().checked_div(self.columns()).unwrap_or(0);
        (0..count)
            .map(|row| self.offset_of(&coordinates(row, leading)))
            .map(move |start| start..start + bytes)
    }

    fn columns(&self) -> usize {
        self.shape[self.shape.len() - 1]
    }

    pub fn write(&self, index: &[usize], bytes: &[u8]) {
        self.allocation.image.borrow_mut()[self.offset_of(index)..][..bytes.len()].copy_from_slice(bytes);
    }

    pub fn set(&self, index: &[usize], value: f64) {
        encode(self.dtype, [value], &mut self.allocation.image.borrow_mut()[self.offset_of(index)..]);
    }

    /// Sets the first elements, in row-major order.
    pub fn set_all<T: Into<f64> + Copy>(&self, values: &[T]) {
        let mut image = self.allocation.image.borrow_mut();
        for (bytes, row) in self.rows().zip(values.chunks(self.columns().max(1))) {
            encode(self.dtype, row.iter().map(|&value| value.into()), &mut image[bytes]);
        }
    }

    /// Returns the whole allocation to poison, on the device too.
    pub fn erase(&self) -> Result<()> {
        self.allocation.fill_with_poison();
        self.allocation.upload()
    }

    /// Reads the elements from the device, and accepts them into the host image.
    pub fn fetch(&self) -> Result<Vec<f64>> {
        let end = self.rows().map(|row| row.end).max().unwrap_or(self.offset);
        let (bytes, mut values) =
            (self.allocation.download(self.offset..end)?, Vec::with_capacity(self.len()));
        let mut image = self.allocation.image.borrow_mut();
        for row in self.rows() {
            let fetched = &bytes[row.start - self.offset..row.end - self.offset];
            image[row].copy_from_slice(fetched);
            decode(self.dtype, fetched, &mut values);
        }
        Ok(values)
    }

    /// The device address of an element.
    pub fn address(&self, index: &[usize]) -> usize {
        self.offset_of(index)
            + match &mut *self.allocation.memory.borrow_mut() {
                Memory::Host(bytes) => bytes.as_mut_ptr().expose_provenance(),
                Memory::Device(buffer, _) => buffer.address() as usize,
            }
    }

    /// The view of the device's copy. Only outputs are writable.
    pub fn tensor(&self) -> Tensor<'_> {
        let device = match &*self.allocation.memory.borrow() {
            Memory::Host(_) => Device::Cpu,
            Memory::Device(_, device) => *device,
        };
        let strides: Vec<_> = self.strides.iter().map(|stride| stride / self.dtype.size()).collect();
        let (data, writable) =
            (ptr::with_exposed_provenance_mut(self.address(&[])), self.allocation.guard != 0);
        // SAFETY: `view` proved that the elements lie in the allocation, which `self` keeps alive and on this thread.
        // References into it last only for a copy.
        let tensor =
            unsafe { Tensor::from_raw(data, self.dtype, device, &self.shape, Some(&strides), writable) };
        tensor.expect("staged arrays are aligned and of modest rank")
    }
}
