//! The launcher of `kernels/read.cu`.

use warpcell::cuda::{Buffer, Gpu, Kernel, Launch, Stream, interface_hash};
use warpcell::{Error, Result, Tensor};

const INTERFACE: u64 = interface_hash(include_bytes!("../kernels/interface.h"));
const VECTOR_BYTES: usize = 16;

#[repr(C)]
#[derive(Clone, Copy)]
struct Read {
    data: u64,
    vectors: u64,
    checksums: u64,
    wants_checksums: u64,
}

/// A kernel that only reads. It is an ordinary launch, so it starts after earlier work has ended.
#[derive(Debug)]
pub struct Reader {
    kernel: &'static Kernel,
    launch: Launch,
    checksums: Buffer,
}

impl Reader {
    /// A reader with a grid of `blocks`.
    pub fn new(gpu: &'static Gpu, blocks: u32) -> Result<Self> {
        let missing =
            || Error::Unavailable("the pack has no kernel read_memory: build the whole cell".into());
        let kernel = gpu.kernel("read_memory", INTERFACE)?.ok_or_else(missing)?;
        let threads = kernel.define("THREADS").ok_or_else(missing)? as u32;
        let checksums = Buffer::new(gpu, blocks as usize * threads as usize * size_of::<u32>())?;
        Ok(Self { kernel, launch: Launch { blocks, threads, shared_bytes: 0, dependent: false }, checksums })
    }

    /// Queues a read of the whole 16-byte vectors in `bytes`, which has one contiguous axis.
    pub fn read(&self, stream: Stream, bytes: Tensor<'_>) -> Result<()> {
        self.queue(stream, bytes, false)
    }

    /// Reads `bytes`, and gives the exclusive or of its words.
    pub(crate) fn checksum(&self, stream: Stream, bytes: Tensor<'_>) -> Result<i32> {
        self.queue(stream, bytes, true)?;
        Ok(self.checksums.to_vec::<i32>()?.iter().fold(0, |all, word| all ^ word))
    }

    fn queue(&self, stream: Stream, bytes: Tensor<'_>, wants_checksums: bool) -> Result<()> {
        let data = bytes.data().expose_provenance();
        if bytes.device() != stream.gpu().device()
            || bytes.strides() != [1]
            || !data.is_multiple_of(VECTOR_BYTES)
        {
            return Err(Error::argument(
                "bytes",
                "must be one contiguous axis, aligned to 16 bytes, on the stream's GPU",
            ));
        }
        let read = Read {
            data: data as u64,
            vectors: (bytes.len() * bytes.dtype().size() / VECTOR_BYTES) as u64,
            checksums: self.checksums.address(),
            wants_checksums: wants_checksums.into(),
        };
        // SAFETY: `Read` is the header's struct, the vectors lie in a live view, and each thread has a checksum.
        unsafe { stream.launch(self.kernel, self.launch, &read) }
    }
}
