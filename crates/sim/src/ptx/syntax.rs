//! The grammar of types, operands and declarations.

use super::tokens::Cursor;
use crate::fault::{Result, ensure, fault};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    Pred,
    /// `.bN` or `.uN`, which behave alike.
    Unsigned(u32),
    Signed(u32),
    F32,
    F64,
    F16,
    Bf16,
    F16x2,
    Bf16x2,
    E4m3x2,
    E5m2x2,
}

pub const U32: Type = Type::Unsigned(32);
pub const U64: Type = Type::Unsigned(64);

impl Type {
    pub fn parse(name: &str) -> Option<Self> {
        Some(match name {
            "pred" => Self::Pred,
            "b8" | "u8" => Self::Unsigned(8),
            "b16" | "u16" => Self::Unsigned(16),
            "b32" | "u32" => U32,
            "b64" | "u64" => U64,
            "s8" => Self::Signed(8),
            "s16" => Self::Signed(16),
            "s32" => Self::Signed(32),
            "s64" => Self::Signed(64),
            "f32" => Self::F32,
            "f64" => Self::F64,
            "f16" => Self::F16,
            "bf16" => Self::Bf16,
            "f16x2" => Self::F16x2,
            "bf16x2" => Self::Bf16x2,
            "e4m3x2" => Self::E4m3x2,
            "e5m2x2" => Self::E5m2x2,
            _ => return None,
        })
    }

    pub fn bits(self) -> u32 {
        match self {
            Self::Unsigned(bits) | Self::Signed(bits) => bits,
            Self::F16 | Self::Bf16 | Self::E4m3x2 | Self::E5m2x2 => 16,
            Self::Pred | Self::F32 | Self::F16x2 | Self::Bf16x2 => 32,
            Self::F64 => 64,
        }
    }

    pub fn is_signed(self) -> bool {
        matches!(self, Self::Signed(_))
    }

    pub fn is_integer(self) -> bool {
        matches!(self, Self::Unsigned(_) | Self::Signed(_))
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Term<'a> {
    /// A register, variable or label, plus an offset.
    Name(&'a str, u64),
    Not(&'a str),
    Bits(u64),
    Decimal(f64),
}

#[derive(Debug)]
pub enum Operand<'a> {
    Single(Term<'a>),
    /// `{a, b}`, `(a, b)` or `a|b`.
    List(Vec<Term<'a>>),
    /// `[a]`
    Address(Term<'a>),
}

fn term<'a>(cursor: &mut Cursor<'a>) -> Result<Term<'a>> {
    if cursor.eat("!") {
        return Ok(Term::Not(cursor.next()?));
    }
    if cursor.peek().starts_with(|first: char| first == '-' || first.is_ascii_digit()) {
        let mut ahead = *cursor;
        let sign = if ahead.eat("-") { -1.0 } else { 1.0 };
        if let Some(value) =
            Some(ahead.next()?).filter(|text| text.contains('.')).and_then(|text| text.parse::<f64>().ok())
        {
            *cursor = ahead;
            return Ok(Term::Decimal(sign * value));
        }
        return Ok(Term::Bits(cursor.number()?));
    }
    let (name, mut offset) = (cursor.next()?, 0u64);
    while cursor.eat("+") || cursor.peek() == "-" {
        offset = offset.wrapping_add(cursor.number()?);
    }
    Ok(Term::Name(name, offset))
}

pub fn operand<'a>(cursor: &mut Cursor<'a>) -> Result<Operand<'a>> {
    if cursor.eat("{") {
        return Ok(Operand::List(cursor.list("}", term)?));
    } else if cursor.eat("(") {
        return Ok(Operand::List(cursor.list(")", term)?));
    } else if cursor.eat("[") {
        let address = term(cursor)?;
        cursor.expect("]")?;
        return Ok(Operand::Address(address));
    }
    let first = term(cursor)?;
    Ok(if cursor.eat("|") { Operand::List(vec![first, term(cursor)?]) } else { Operand::Single(first) })
}

/// A variable or parameter, as declared after its state space.
#[derive(Clone)]
pub struct Variable<'a> {
    pub name: &'a str,
    pub alignment: u32,
    pub bytes: u32,
    pub initial: Vec<u8>,
}

pub fn variable<'a>(cursor: &mut Cursor<'a>) -> Result<Variable<'a>> {
    let (mut alignment, mut element, mut pointer) = (1, None, false);
    while cursor.peek().starts_with('.') {
        match &cursor.next()?[1..] {
            // After `.ptr`, a space and an alignment describe what is pointed to.
            "ptr" => pointer = true,
            "global" | "shared" | "const" | "local" if pointer => {}
            "align" if pointer => _ = cursor.size()?,
            "align" => alignment = cursor.size()?,
            name => {
                element =
                    Some(Type::parse(name).ok_or_else(|| fault!(InvalidPtx, "unknown attribute .{name}"))?)
            }
        }
    }
    let element = element.ok_or_else(|| fault!(InvalidPtx, "a variable needs a type"))?.bits() / 8;
    ensure!(alignment.is_power_of_two(), InvalidPtx, "an alignment must be a power of two");
    let name = cursor.next()?;
    let count =
        if cursor.eat("[") { cursor.list("]", Cursor::size)?.first().copied().unwrap_or(0) } else { 1 };
    let mut initial = Vec::new();
    if cursor.eat("=") {
        let values = if cursor.eat("{") { cursor.list("}", Cursor::number)? } else { vec![cursor.number()?] };
        ensure!(values.len() <= count as usize, InvalidPtx, "{name} has more values than elements");
        initial
            .extend(values.iter().flat_map(|value| value.to_le_bytes().into_iter().take(element as usize)));
    }
    Ok(Variable { name, alignment: alignment.max(element), bytes: element * count, initial })
}

pub fn parameters<'a>(cursor: &mut Cursor<'a>) -> Result<Vec<Variable<'a>>> {
    if !cursor.eat("(") {
        return Ok(Vec::new());
    }
    cursor.list(")", |cursor| cursor.expect(".param").and_then(|()| variable(cursor)))
}
