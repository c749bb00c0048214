//! The CPU back end.
#![allow(dead_code)]

use warpcell_core::{Error, Result};

use crate::problem::{Append, Attention, Merge, Splitting};

fn absent() -> Result<()> {
    Err(Error::Unavailable("this build has no CPU back end".into()))
}

pub(crate) unsafe fn attention(_: &Attention, _: Splitting) -> Result<()> {
    absent()
}

pub(crate) unsafe fn append(_: &Append) -> Result<()> {
    absent()
}

pub(crate) unsafe fn merge(_: &Merge) -> Result<()> {
    absent()
}
