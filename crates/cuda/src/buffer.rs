//! Device memory, for programs that have no allocator of their own.

use std::ptr;

use warpcell_core::{DType, Element, Result, Tensor, require};

use crate::Gpu;
use crate::driver::{Driver, Failure};
use crate::stream::DEFAULT;

/// Bytes of one GPU's memory. Each copy and fill waits for all the work queued on the GPU,
/// so none may be made while a stream is being captured. Offsets count bytes.
#[derive(Debug)]
pub struct Buffer {
    gpu: &'static Gpu,
    address: u64,
    bytes: usize,
}

impl Buffer {
    /// Allocates `bytes` of zeros.
    pub fn new(gpu: &'static Gpu, bytes: usize) -> Result<Self> {
        let buffer = Self::uncleared(gpu, bytes)?;
        buffer.fill(0)?;
        Ok(buffer)
    }

    /// Allocates `bytes` that hold whatever the device left there.
    pub fn uncleared(gpu: &'static Gpu, bytes: usize) -> Result<Self> {
        let mut address = 0;
        // SAFETY: it writes one address. The driver refuses a size of 0.
        unsafe { gpu.enter()?.cuMemAlloc_v2(&mut address, bytes.max(1)) }?;
        Ok(Self { gpu, address, bytes })
    }

    /// Allocates a copy of `data`.
    pub fn from_slice<T: Element>(gpu: &'static Gpu, data: &[T]) -> Result<Self> {
        let buffer = Self::new(gpu, size_of_val(data))?;
        buffer.upload(0, data)?;
        Ok(buffer)
    }

    /// The device address of the first byte.
    pub fn address(&self) -> u64 {
        self.address
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        self.bytes
    }

    /// Whether it has no bytes.
    pub fn is_empty(&self) -> bool {
        self.bytes == 0
    }

    /// Copies `data` in, starting at `offset`.
    pub fn upload<T: Element>(&self, offset: usize, data: &[T]) -> Result<()> {
        let bytes = size_of_val(data);
        // SAFETY: both ranges have `bytes`.
        self.access(offset, bytes, |driver, at| unsafe {
            driver.cuMemcpyHtoD_v2(at, data.as_ptr().cast(), bytes)
        })
    }

    /// Fills `data` from the bytes that start at `offset`.
    pub fn download<T: Element>(&self, offset: usize, data: &mut [T]) -> Result<()> {
        let (to, bytes) = (data.as_mut_ptr().cast(), size_of_val(data));
        // SAFETY: both ranges have `bytes`, and every bit pattern is an element.
        self.access(offset, bytes, |driver, at| unsafe { driver.cuMemcpyDtoH_v2(to, at, bytes) })
    }

    /// Every whole element, copied to the host.
    pub fn to_vec<T: Element>(&self) -> Result<Vec<T>> {
        let mut data = vec![T::default(); self.bytes / size_of::<T>()];
        self.download(0, &mut data)?;
        Ok(data)
    }

    /// Copies all of `source`, another buffer of this GPU, in at `offset`.
    pub fn copy_from(&self, offset: usize, source: &Self) -> Result<()> {
        require!(
            ptr::eq(self.gpu, source.gpu) && !ptr::eq(self, source),
            "source",
            "must be another buffer of {:?}",
            self.gpu
        );
        // SAFETY: both ranges have the source's size, and they are in different allocations.
        self.access(offset, source.bytes, |driver, at| unsafe {
            driver.cuMemcpyDtoD_v2(at, source.address, source.bytes)
        })
    }

    /// Sets every byte to `value`.
    pub fn fill(&self, value: u8) -> Result<()> {
        // SAFETY: the range is the buffer.
        self.access(0, self.bytes, |driver, at| unsafe {
            driver.cuMemsetD8Async(at, value, self.bytes, DEFAULT)
        })
    }

    /// A writable, row-major view that starts at the first byte.
    pub fn tensor(&self, dtype: DType, shape: &[usize]) -> Result<Tensor<'_>> {
        let data = ptr::with_exposed_provenance_mut(self.address as usize);
        // SAFETY: the view is returned only if it lies in the buffer, whose every bit pattern is a value, which no Rust
        // reference points into, and which is not freed before queued work has run.
        let view = unsafe { Tensor::from_raw(data, dtype, self.gpu.device(), shape, None, true) }?;
        let bytes = view.len() * dtype.size();
        require!(
            bytes <= self.bytes,
            "shape",
            "{shape:?} of {dtype} is {bytes} bytes; the buffer has {}",
            self.bytes
        );
        Ok(view)
    }

    fn access(
        &self,
        offset: usize,
        bytes: usize,
        call: impl FnOnce(&Driver, u64) -> Result<(), Failure>,
    ) -> Result<()> {
        let inside = offset.checked_add(bytes).is_some_and(|end| end <= self.bytes);
        require!(inside, "offset", "{bytes} bytes at {offset} pass the end of a buffer of {}", self.bytes);
        if bytes == 0 {
            return Ok(());
        }
        let driver = self.gpu.enter()?;
        self.gpu.synchronize()?;
        call(&driver, self.address + offset as u64)?;
        // Copies from pageable memory and fills return early, and other streams do not wait for them.
        self.gpu.synchronize()
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if let Ok(driver) = self.gpu.enter_relaxed() {
            // SAFETY: the allocation is ours, and the driver waits for queued work before it frees one.
            let _ = unsafe { driver.cuMemFree_v2(self.address) };
        }
    }
}
