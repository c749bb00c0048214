//! The GPU that the simulator poses as, for each SM.

pub const MAX_THREADS: u32 = 1024;
pub const MAX_BLOCK: [u32; 3] = [1024, 1024, 64];
pub const MAX_GRID: [u32; 3] = [i32::MAX as u32, 65535, 65535];
/// Shared memory that a block may use without opting in.
pub const DEFAULT_SHARED_BYTES: u32 = 48 << 10;

#[derive(Clone, Copy)]
pub struct Chip {
    pub sm: u32,
    pub model: &'static str,
    pub multiprocessors: u32,
    pub threads_per_multiprocessor: u32,
    pub shared_per_multiprocessor: u32,
    pub shared_per_block: u32,
    pub l2_bytes: u32,
    pub memory_bytes: u64,
}

impl Chip {
    pub fn of(sm: u32) -> Option<Self> {
        let (model, multiprocessors, threads, shared_kib, block_kib, l2_kib, memory_gib) = match sm {
            60 => ("P100", 56, 2048, 64, 48, 4096, 16),
            61 => ("P40", 30, 2048, 96, 48, 3072, 24),
            70 => ("V100", 80, 2048, 96, 96, 6144, 32),
            75 => ("T4", 40, 1024, 64, 64, 4096, 16),
            80 => ("A100", 108, 2048, 164, 163, 40960, 80),
            86 => ("A40", 84, 1536, 100, 99, 6144, 48),
            89 => ("L40S", 142, 1536, 100, 99, 98304, 48),
            90 => ("H100", 132, 2048, 228, 227, 51200, 80),
            100 => ("B200", 148, 2048, 228, 227, 129_024, 180),
            120 => ("RTX 5090", 170, 1536, 100, 99, 98304, 32),
            121 => ("GB10", 48, 1536, 100, 99, 24576, 128),
            _ => return None,
        };
        Some(Self {
            sm,
            model,
            multiprocessors,
            threads_per_multiprocessor: threads,
            shared_per_multiprocessor: shared_kib << 10,
            shared_per_block: block_kib << 10,
            l2_bytes: l2_kib << 10,
            memory_bytes: memory_gib << 30,
        })
    }

    /// The value of a `CUdevice_attribute`.
    pub fn attribute(&self, attribute: u32) -> Option<u32> {
        Some(match attribute {
            1 => MAX_THREADS,
            2..=4 => MAX_BLOCK[attribute as usize - 2],
            5..=7 => MAX_GRID[attribute as usize - 5],
            8 => DEFAULT_SHARED_BYTES,
            10 => 32,
            16 => self.multiprocessors,
            38 => self.l2_bytes,
            39 => self.threads_per_multiprocessor,
            75 => self.sm / 10,
            76 => self.sm % 10,
            81 => self.shared_per_multiprocessor,
            97 => self.shared_per_block,
            _ => return None,
        })
    }
}
