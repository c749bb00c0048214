//! What CPU operators are built from: SIMD chosen at run time, row conversions, and a thread pool.

mod bandwidth;
mod level;
mod pool;
pub mod quantise;
mod row;
pub mod simd;

pub use bandwidth::read_bytes;
pub use level::{Kernel, Level};
pub use pool::{MAX_THREADS, for_each, set_threads, threads};
pub use row::{Float, rotate};
