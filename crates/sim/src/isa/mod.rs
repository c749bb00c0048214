//! What each instruction does, one family a file.

mod asynchronous;
mod atomic;
mod compare;
mod convert;
mod float;
mod half;
mod integer;
mod logic;
mod matrix;
mod minifloat;
mod movement;
mod product;
mod synchronise;
mod warp;
mod wgmma;

use crate::fault::{Result, fault};
use crate::ptx::decoder::Decoder;
use crate::ptx::syntax::Type;

pub fn decode(decoder: &mut Decoder, opcode: &str) -> Result<()> {
    match opcode {
        "add" | "sub" | "mul" | "mad" | "fma" | "div" | "rem" | "min" | "max" | "abs" | "neg" | "rcp"
        | "sqrt" | "rsqrt" | "ex2" | "lg2" | "sin" | "cos" | "tanh" | "copysign" | "testp" | "mul24"
        | "mad24" => match decoder.ty()? {
            ty if ty.is_integer() => integer::arithmetic(decoder, opcode, ty),
            Type::F32 => float::single(decoder, opcode),
            Type::F64 => float::double(decoder, opcode),
            ty => half::arithmetic(decoder, opcode, ty),
        },
        "and" | "or" | "xor" | "not" | "selp" => logic::bitwise(decoder, opcode),
        "shl" | "shr" => logic::shift(decoder, opcode),
        "shf" => logic::funnel_shift(decoder),
        "lop3" => logic::lookup(decoder),
        "prmt" => logic::permute(decoder),
        "bfe" => logic::extract(decoder),
        "bfi" => logic::insert(decoder),
        "popc" | "clz" | "brev" | "bfind" => logic::count(decoder, opcode),
        "setp" | "set" => compare::decode(decoder, opcode),
        "cvt" => convert::decode(decoder),
        "mov" => movement::mov(decoder),
        "cvta" => movement::convert_address(decoder),
        "isspacep" => movement::is_space(decoder),
        "ld" | "ldu" => movement::load(decoder),
        "st" => movement::store(decoder),
        "prefetch" => movement::prefetch(decoder),
        "createpolicy" => movement::create_policy(decoder),
        "atom" | "red" => atomic::decode(decoder, opcode == "atom"),
        "shfl" => warp::shuffle(decoder),
        "vote" => warp::vote(decoder),
        "redux" => warp::reduce(decoder),
        "match" => warp::matching(decoder),
        "elect" => warp::elect(decoder),
        "activemask" => warp::active_mask(decoder),
        "bar" | "barrier" => synchronise::barrier(decoder),
        "fence" | "membar" => synchronise::fence(decoder, opcode),
        "griddepcontrol" | "setmaxnreg" | "nanosleep" => synchronise::schedule(decoder, opcode),
        "mbarrier" => asynchronous::mbarrier(decoder),
        "cp" => asynchronous::copy(decoder),
        "ldmatrix" | "stmatrix" => matrix::transfer(decoder, opcode == "ldmatrix"),
        "movmatrix" => matrix::transpose(decoder),
        "mma" => matrix::multiply(decoder),
        "wgmma" => wgmma::decode(decoder),
        _ => Err(fault!(InvalidPtx, "unknown instruction {opcode}")),
    }
}
