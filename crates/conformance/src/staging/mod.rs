//! Puts a case's data in a device's memory, among poison, and checks afterwards that only outputs changed.

mod array;
mod cache;
mod call;

pub(crate) use array::{Array, Role, Stage};
pub(crate) use cache::StagedCache;
pub(crate) use call::{Arguments, Call, Results};
