//! A benchmark's memory, on the host or a GPU.

use std::ptr;

use anyhow::{Context, Result};
use memmap2::MmapMut;
use warpcell::cuda::{Buffer, Gpu};
use warpcell::{DType, Device, Tensor};
use warpcell_conformance::reference::encode;

/// How many times a block is repeated in each round of filling a GPU buffer.
const GROWTH: usize = 8;

pub enum Memory {
    /// The map, and its address.
    Host(MmapMut, usize),
    Device(Buffer, Device),
}

impl Memory {
    /// At least `bytes`, filled with copies of `block`. A GPU makes the copies itself.
    pub fn repeating(gpu: Option<&'static Gpu>, block: &[u8], bytes: usize) -> Result<Self> {
        let no_room = || format!("cannot allocate {} MiB", bytes >> 20);
        let Some(gpu) = gpu else {
            let mut map = MmapMut::map_anon(bytes).with_context(no_room)?;
            map.chunks_mut(block.len()).for_each(|part| part.copy_from_slice(&block[..part.len()]));
            let address = map.as_mut_ptr().expose_provenance();
            return Ok(Self::Host(map, address));
        };
        let mut filled = Buffer::from_slice(gpu, block)?;
        while filled.len() < bytes {
            let needed = bytes.div_ceil(filled.len());
            let times = if needed > GROWTH * GROWTH { GROWTH } else { needed };
            let larger = Buffer::uncleared(gpu, times * filled.len()).with_context(no_room)?;
            (0..times).try_for_each(|index| larger.copy_from(index * filled.len(), &filled))?;
            filled = larger;
        }
        Ok(Self::Device(filled, gpu.device()))
    }

    /// `count` elements of `dtype`, which go round `values`.
    pub fn of<T: Copy + Into<f64>>(
        gpu: Option<&'static Gpu>,
        dtype: DType,
        values: &[T],
        count: usize,
    ) -> Result<Self> {
        let mut block = vec![0; values.len() * dtype.size()];
        encode(dtype, values.iter().map(|&value| value.into()), &mut block);
        Self::repeating(gpu, &block, count * dtype.size())
    }

    /// The row-major array number `index` of those of this shape that lie end to end here.
    pub fn tensor(&self, dtype: DType, shape: &[usize], index: usize) -> warpcell::Result<Tensor<'_>> {
        let (address, length, device) = match self {
            Self::Host(map, address) => (*address, map.len(), Device::Cpu),
            Self::Device(buffer, device) => (buffer.address() as usize, buffer.len(), *device),
        };
        let bytes = shape.iter().product::<usize>() * dtype.size();
        assert!((index + 1) * bytes <= length, "a view passes the end of its memory");
        let data = ptr::with_exposed_provenance_mut(address + index * bytes);
        // SAFETY: the view lies in initialised memory that `self` keeps alive, and references into it last only for a read.
        unsafe { Tensor::from_raw(data, dtype, device, shape, None, true) }
    }

    pub fn read(&self, offset: usize, bytes: &mut [u8]) -> Result<()> {
        match self {
            Self::Host(map, _) => bytes.copy_from_slice(&map[offset..][..bytes.len()]),
            Self::Device(buffer, _) => buffer.download(offset, bytes)?,
        }
        Ok(())
    }
}
