//! What the operators should give, from their definitions. Nothing here calls the library's arithmetic.

mod attention;
mod numbers;
mod rope;
mod rows;

pub use attention::{ExpectedRow, History, Precision, Scoring, attend, merge, standard_slope};
pub use numbers::{cache_name, decode, encode, is_integer, is_quantised, round_to, row_bytes};
pub use rope::Rotation;
pub use rows::Rows;
