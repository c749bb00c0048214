//! What an instruction's decoder works with. It takes modifiers and operands one by one and emits steps;
//! whatever it leaves untaken is an error.

use std::collections::HashMap;

use super::body::Scope;
use super::registers::{NO_TARGET, SINK, ZERO};
use super::syntax::{Operand, Term, Type, U64};
use super::{Outline, Target};
use crate::fault::{Fault, Result, ensure, fault};
use crate::machine::Program;
use crate::machine::access::{Address, Space};
use crate::machine::lanes::{Slot, Step, map1, map2};
use crate::machine::program::{Guard, Op, Preset};

/// A register or constant. One of 32 bits or fewer has `ZERO` as its high half.
#[derive(Clone, Copy)]
pub struct Register {
    pub low: Slot,
    pub high: Slot,
}

impl Register {
    pub const ZERO: Self = Self::narrow(ZERO);
    pub const SINK: Self = Self::narrow(SINK);

    pub const fn narrow(low: Slot) -> Self {
        Self { low, high: ZERO }
    }

    fn declared(first: Slot, ty: Type) -> Self {
        Self { low: first, high: if ty.bits() == 64 { first + 1 } else { ZERO } }
    }

    pub fn lower(self) -> Self {
        Self::narrow(self.low)
    }

    pub fn upper(self) -> Self {
        Self::narrow(self.high)
    }

    pub fn is_wide(self) -> bool {
        self.high != ZERO
    }

    pub fn slots(self) -> [Slot; 2] {
        [self.low, self.high]
    }
}

pub fn low_slots(registers: &[Register]) -> Vec<Slot> {
    registers.iter().map(|register| register.low).collect()
}

#[derive(Clone, Copy)]
pub(super) enum Symbol {
    Register { first: Slot, ty: Type },
    Variable(Space, u64),
    DynamicShared,
}

pub(super) struct Named<'a> {
    pub name: &'a str,
    /// For `%r<count>`.
    pub count: Option<u32>,
    pub symbol: Symbol,
}

pub struct Decoder<'a> {
    pub(super) outline: &'a Outline<'a>,
    pub(super) program: Program,
    pub(super) symbols: Vec<Named<'a>>,
    pub(super) scopes: Vec<Scope<'a>>,
    pub(super) calls: u32,
    pub(super) temporaries: Vec<Slot>,
    presets: HashMap<Preset, Slot>,
    pub(super) line: u32,
    pub(super) guard: Option<Guard>,
    pub(super) modifiers: Vec<&'a str>,
    pub(super) operands: std::vec::IntoIter<Operand<'a>>,
}

pub fn unsupported() -> Fault {
    fault!(InvalidPtx, "unknown form of this instruction")
}

fn special_register(name: &str) -> Option<Preset> {
    let (name, axis) = name.split_once('.').unwrap_or((name, ""));
    Some(match (name, ["x", "y", "z"].iter().position(|&known| known == axis)) {
        ("%tid", Some(axis)) => Preset::Thread(axis),
        ("%ntid", Some(axis)) => Preset::BlockSize(axis),
        ("%ctaid", Some(axis)) => Preset::Block(axis),
        ("%nctaid", Some(axis)) => Preset::GridSize(axis),
        ("%laneid", None) => Preset::Lane,
        ("%lanemask_lt", None) => Preset::LanesBelow,
        ("%warpid", None) => Preset::Warp,
        ("%dynamic_smem_size", None) => Preset::DynamicSharedBytes,
        ("WARP_SZ", None) => Preset::Constant(32),
        _ => return None,
    })
}

impl<'a> Decoder<'a> {
    pub(super) fn new(outline: &'a Outline<'a>) -> Self {
        Self {
            outline,
            program: Program { registers: SINK as usize + 1, ..Program::default() },
            symbols: Vec::new(),
            scopes: Vec::new(),
            calls: 0,
            temporaries: Vec::new(),
            presets: HashMap::from([(Preset::Constant(0), ZERO)]),
            line: 1,
            guard: None,
            modifiers: Vec::new(),
            operands: Vec::new().into_iter(),
        }
    }

    pub fn target(&self) -> Target {
        self.outline.target
    }

    pub fn needs(&self, sm: u32) -> Result<()> {
        let target = self.target().sm;
        ensure!(target >= sm, InvalidPtx, "this instruction needs SM {sm}, but the target is SM {target}");
        Ok(())
    }

    pub fn needs_sm90a(&self) -> Result<()> {
        ensure!(self.target().sm == 90 && self.target().exact, InvalidPtx, "this instruction needs sm_90a");
        Ok(())
    }

    /// Takes the first modifier that `parse` accepts.
    pub fn modifier<T>(&mut self, parse: impl Fn(&'a str) -> Option<T>) -> Option<T> {
        let (index, value) =
            self.modifiers.iter().enumerate().find_map(|(at, name)| Some((at, parse(name)?)))?;
        self.modifiers.remove(index);
        Some(value)
    }

    pub fn one_of(&mut self, names: &[&str]) -> Option<&'a str> {
        self.modifier(|name| names.contains(&name).then_some(name))
    }

    pub fn flag(&mut self, name: &str) -> bool {
        self.one_of(&[name]).is_some()
    }

    /// Takes a modifier that only SM `sm` and later have.
    pub fn flag_from(&mut self, sm: u32, names: &[&str]) -> Result<bool> {
        self.one_of(names).map_or(Ok(false), |_| self.needs(sm).map(|()| true))
    }

    pub fn choose(&mut self, names: &[&str]) -> Result<&'a str> {
        self.one_of(names).ok_or_else(|| fault!(InvalidPtx, "expected one of the modifiers {names:?}"))
    }

    pub fn require(&mut self, names: &[&str]) -> Result<()> {
        names.iter().try_for_each(|name| self.choose(&[name]).map(drop))
    }

    pub fn ty(&mut self) -> Result<Type> {
        self.modifier(Type::parse).ok_or_else(|| fault!(InvalidPtx, "expected a known type"))
    }

    pub fn space(&mut self) -> Space {
        let space = self.modifier(|name| match name {
            "global" | "const" => Some(Space::Global),
            // With no clusters, a cluster's shared memory is the block's.
            "shared" | "shared::cta" | "shared::cluster" => Some(Space::Shared),
            "local" => Some(Space::Local),
            "param" | "param::entry" | "param::func" => Some(Space::Parameter),
            _ => None,
        });
        space.unwrap_or(Space::Generic)
    }

    fn new_slot(&mut self) -> Slot {
        self.program.registers += 1;
        self.program.registers as Slot - 1
    }

    fn preset(&mut self, preset: Preset) -> Slot {
        self.presets.get(&preset).copied().unwrap_or_else(|| {
            let slot = self.new_slot();
            self.presets.insert(preset, slot);
            self.program.presets.push((slot, preset));
            slot
        })
    }

    pub fn constant(&mut self, value: u64) -> Register {
        let [low, high] = [value, value >> 32].map(|word| self.preset(Preset::Constant(word as u32)));
        Register { low, high }
    }

    pub(super) fn symbol(&self, name: &str) -> Option<Symbol> {
        self.symbols.iter().rev().find_map(|named| match (named.count, named.symbol) {
            (Some(count), Symbol::Register { first, ty }) => {
                let index =
                    name.strip_prefix(named.name)?.parse::<u32>().ok().filter(|&index| index < count)?;
                Some(Symbol::Register { first: first + index * ty.bits().div_ceil(32), ty })
            }
            (_, symbol) => (named.name == name).then_some(symbol),
        })
    }

    /// A name's value, and its space if it is a variable.
    fn named(&mut self, name: &str) -> Result<(Register, Option<Space>)> {
        Ok(match self.symbol(name) {
            Some(Symbol::Register { first, ty }) => (Register::declared(first, ty), None),
            Some(Symbol::Variable(space, address)) => (self.constant(address), Some(space)),
            Some(Symbol::DynamicShared) => {
                (Register::narrow(self.preset(Preset::DynamicSharedStart)), Some(Space::Shared))
            }
            None => {
                let preset =
                    special_register(name).ok_or_else(|| fault!(InvalidPtx, "unknown name {name}"))?;
                (Register::narrow(self.preset(preset)), None)
            }
        })
    }

    pub(super) fn value(&mut self, term: Term, ty: Type) -> Result<Register> {
        Ok(match term {
            Term::Name(name, 0) => self.named(name)?.0,
            Term::Name(name, offset) => {
                let inputs = [self.named(name)?.0, self.constant(offset)];
                self.derive(map2(u64::wrapping_add), &inputs)
            }
            Term::Not(name) => {
                let predicate = self.named(name)?.0;
                self.derive(map1(|a: u32| !a), &[predicate])
            }
            Term::Bits(bits) if ty == Type::Pred => {
                self.constant(if bits == 0 { 0 } else { u32::MAX.into() })
            }
            Term::Bits(bits) => self.constant(bits & u64::MAX >> (64 - ty.bits())),
            Term::Decimal(value) if ty == Type::F32 => self.constant((value as f32).to_bits().into()),
            Term::Decimal(value) if ty == Type::F64 => self.constant(value.to_bits()),
            Term::Decimal(_) => return Err(unsupported()),
        })
    }

    pub fn has_operand(&self) -> bool {
        self.operands.len() > 0
    }

    pub fn operands_left(&self) -> usize {
        self.operands.len()
    }

    pub fn at_list(&self) -> bool {
        matches!(self.operands.as_slice().first(), Some(Operand::List(_)))
    }

    pub fn at_predicate(&self) -> bool {
        match self.operands.as_slice().first() {
            Some(Operand::Single(Term::Name(name, _) | Term::Not(name))) => {
                matches!(self.symbol(name), Some(Symbol::Register { ty: Type::Pred, .. }))
            }
            _ => false,
        }
    }

    fn term(&mut self) -> Result<Term<'a>> {
        match self.operands.next() {
            Some(Operand::Single(term)) => Ok(term),
            _ => Err(fault!(InvalidPtx, "expected a register or a constant")),
        }
    }

    pub(super) fn terms(&mut self) -> Result<Vec<Term<'a>>> {
        match self.operands.next() {
            Some(Operand::Single(term)) => Ok(vec![term]),
            Some(Operand::List(terms)) => Ok(terms),
            _ => Err(fault!(InvalidPtx, "expected registers")),
        }
    }

    pub fn source(&mut self, ty: Type) -> Result<Register> {
        self.term().and_then(|term| self.value(term, ty))
    }

    pub fn sources(&mut self, ty: Type) -> Result<Vec<Register>> {
        self.terms()?.into_iter().map(|term| self.value(term, ty)).collect()
    }

    pub fn literal(&mut self) -> Result<u64> {
        match self.term()? {
            Term::Bits(value) => Ok(value),
            _ => Err(fault!(InvalidPtx, "expected an integer constant")),
        }
    }

    fn writable(&self, term: Term) -> Result<Register> {
        match (term, if let Term::Name(name, 0) = term { self.symbol(name) } else { None }) {
            (Term::Name("_", 0), _) => Ok(Register::SINK),
            (_, Some(Symbol::Register { first, ty })) => Ok(Register::declared(first, ty)),
            _ => Err(fault!(InvalidPtx, "expected a declared register to write")),
        }
    }

    pub fn destination(&mut self) -> Result<Register> {
        self.term().and_then(|term| self.writable(term))
    }

    pub fn destinations(&mut self) -> Result<Vec<Register>> {
        self.terms()?.into_iter().map(|term| self.writable(term)).collect()
    }

    /// `d` or `d|p`.
    pub fn destination_pair(&mut self) -> Result<(Register, Option<Register>)> {
        match self.destinations()?[..] {
            [only] => Ok((only, None)),
            [first, second] => Ok((first, Some(second))),
            _ => Err(unsupported()),
        }
    }

    /// `[base + offset]`. A variable as the base brings its own space.
    pub fn address(&mut self, space: Space) -> Result<(Address, Register)> {
        match self.operands.next() {
            Some(Operand::Address(Term::Name(name, offset))) => {
                if let Some(Symbol::Variable(space, start)) = self.symbol(name) {
                    return Ok((Address { space, offset: start.wrapping_add(offset) }, Register::ZERO));
                }
                let (base, own) = self.named(name)?;
                Ok((Address { space: own.unwrap_or(space), offset }, base))
            }
            Some(Operand::Address(Term::Bits(offset))) => Ok((Address { space, offset }, Register::ZERO)),
            _ => Err(fault!(InvalidPtx, "expected an address")),
        }
    }

    /// Takes `.L2::cache_hint` and its policy, which is the last operand and changes no result.
    pub fn cache_policy(&mut self) -> Result<()> {
        if self.flag_from(80, &["L2::cache_hint"])? {
            let Some(Operand::Single(policy)) = self.operands.next_back() else { return Err(unsupported()) };
            self.value(policy, U64)?;
        }
        Ok(())
    }

    pub fn emit(&mut self, run: Step, writes: &[Slot], reads: &[Slot]) {
        let slots = &mut self.program.slots;
        let start = slots.len() as u32;
        slots.extend(writes.iter().map(|&slot| if slot == ZERO { SINK } else { slot }));
        slots.extend_from_slice(reads);
        let (slots, writes) = (start..slots.len() as u32, writes.len() as u32);
        self.program.ops.push(Op {
            run,
            guard: self.guard,
            slots,
            writes,
            target: NO_TARGET,
            line: self.line,
        });
    }

    /// Emits a step made by `map3` or its kin.
    pub fn compute(&mut self, run: Step, result: Register, inputs: &[Register]) {
        let mut reads = [ZERO; 6];
        reads.chunks_mut(2).zip(inputs).for_each(|(pair, input)| pair.copy_from_slice(&input.slots()));
        self.emit(run, &result.slots(), &reads);
    }

    /// A register that lives for one instruction.
    pub fn temporary(&mut self) -> Register {
        let register = Register { low: self.new_slot(), high: self.new_slot() };
        self.temporaries.extend(register.slots());
        register
    }

    /// Like `compute`, into a temporary.
    pub fn derive(&mut self, run: Step, inputs: &[Register]) -> Register {
        let result = self.temporary();
        self.compute(run, result, inputs);
        result
    }

    /// Takes a destination and a source of each type, and emits `run` on them.
    pub fn apply(&mut self, run: Step, types: &[Type]) -> Result<()> {
        let result = self.destination()?;
        let mut inputs = [Register::ZERO; 3];
        for (input, &ty) in inputs.iter_mut().zip(types) {
            *input = self.source(ty)?;
        }
        self.compute(run, result, &inputs);
        Ok(())
    }

    pub fn copy(&mut self, to: Register, from: Register) {
        self.compute(map1(|a: u32| a), to.lower(), &[from.lower()]);
        if to.is_wide() {
            self.compute(map1(|a: u32| a), to.upper(), &[from.upper()]);
        }
    }
}
