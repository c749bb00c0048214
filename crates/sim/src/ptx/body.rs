//! The statements of a function: declarations, labels, scopes and control flow. Calls are inlined.

use std::collections::HashMap;

use super::decoder::{Decoder, Named, Symbol};
use super::syntax::{self, Operand, Term, Type, U32, Variable};
use super::tokens::Cursor;
use super::{Function, registers};
use crate::chip::DEFAULT_SHARED_BYTES;
use crate::fault::{Result, ensure, fault};
use crate::machine::access::Space;
use crate::machine::clocks::MAX_STEPS;
use crate::machine::lanes::{Flow, map2, step};
use crate::machine::program::Guard;
use crate::machine::{Program, SHARED_START};

const MAX_NESTING: usize = 64;
const MAX_LOCAL_BYTES: usize = 512 << 10;
const MAX_PARAMETER_BYTES: usize = 4096;
/// The label at the end of a function, which no PTX name can clash with.
const END: &str = "end of function";

/// The labels of one pair of braces, and the branches in it that have no target yet.
#[derive(Default)]
pub struct Scope<'a> {
    labels: HashMap<&'a str, u32>,
    branches: Vec<(usize, &'a str)>,
    tables: HashMap<&'a str, Vec<&'a str>>,
}

impl<'a> Decoder<'a> {
    pub(super) fn kernel(&mut self, function: &Function<'a>) -> Result<Program> {
        let outline = self.outline;
        for (name, allocation) in &outline.globals {
            self.name(name, Symbol::Variable(Space::Global, allocation.start));
        }
        outline.static_shared.iter().try_for_each(|variable| self.declare_shared(variable))?;
        outline.dynamic_shared.iter().for_each(|variable| self.name(variable.name, Symbol::DynamicShared));
        for parameter in &function.parameters {
            let end = self.program.parameters.last().map_or(0, |last| last.end);
            let start = end.next_multiple_of(parameter.alignment as usize);
            let end = start + parameter.bytes as usize;
            ensure!(
                end <= MAX_PARAMETER_BYTES,
                InvalidPtx,
                "parameters take over {MAX_PARAMETER_BYTES} bytes"
            );
            self.program.parameters.push(start..end);
            self.name(parameter.name, Symbol::Variable(Space::Parameter, start as u64));
        }
        self.function_body(function)?;
        self.emit(step(|_, _, _, _| Ok(Flow::Exit)), &[], &[]);

        let mut program = std::mem::take(&mut self.program);
        let alignment = outline.dynamic_shared.iter().map(|variable| variable.alignment).max().unwrap_or(1);
        program.static_shared_bytes = program.static_shared_bytes.next_multiple_of(alignment);
        program.local_bytes = program.local_bytes.next_multiple_of(16);
        program.name = function.name.into();
        (program.max_threads, program.required_block) = (function.max_threads, function.required_block);
        registers::allocate(&mut program, &self.temporaries);
        Ok(program)
    }

    fn name(&mut self, name: &'a str, symbol: Symbol) {
        self.symbols.push(Named { name, count: None, symbol });
    }

    fn function_body(&mut self, function: &Function<'a>) -> Result<()> {
        self.scopes.push(Scope::default());
        self.block(&mut function.body.clone())?;
        self.label(END);
        self.guard = None;
        if let Some(&(branch, label)) = self.close_scope().first() {
            self.line = self.program.ops[branch].line;
            return Err(fault!(InvalidPtx, "unknown label {label}"));
        }
        Ok(())
    }

    fn scope(&mut self) -> &mut Scope<'a> {
        self.scopes.last_mut().expect("statements lie in a scope")
    }

    fn label(&mut self, name: &'a str) {
        let step = self.program.ops.len() as u32;
        self.scope().labels.insert(name, step);
    }

    /// Returns the branches whose labels lie further out.
    fn close_scope(&mut self) -> Vec<(usize, &'a str)> {
        let Scope { labels, mut branches, .. } = self.scopes.pop().unwrap_or_default();
        branches.retain(|&(branch, label)| {
            labels.get(label).inspect(|&&target| self.program.ops[branch].target = target).is_none()
        });
        branches
    }

    /// Decodes up to the closing brace.
    fn block(&mut self, cursor: &mut Cursor<'a>) -> Result<()> {
        ensure!(self.scopes.len() < MAX_NESTING, InvalidPtx, "blocks or calls are nested too deeply");
        let outer_symbols = self.symbols.len();
        self.scopes.push(Scope::default());
        while !cursor.eat("}") {
            self.statement(cursor)?;
            ensure!(self.program.ops.len() < MAX_STEPS, InvalidPtx, "the kernel has over {MAX_STEPS} steps");
        }
        self.symbols.truncate(outer_symbols);
        let branches = self.close_scope();
        self.scope().branches.extend(branches);
        Ok(())
    }

    fn statement(&mut self, cursor: &mut Cursor<'a>) -> Result<()> {
        let word = cursor.next()?;
        self.line = cursor.line;
        match word {
            "{" => self.block(cursor)?,
            ";" => {}
            ".loc" => cursor.skip_line(),
            ".pragma" => cursor.skip_past(";")?,
            ".reg" => self.declare_registers(cursor)?,
            ".shared" => self.declare_shared(&syntax::variable(cursor)?)?,
            // A call's arguments live in local memory, where the inlined callee finds them.
            ".local" | ".param" => self.declare_local(&syntax::variable(cursor)?)?,
            "@" => {
                let invert = u32::from(cursor.eat("!")).wrapping_neg();
                let slot = self.value(Term::Name(cursor.next()?, 0), Type::Pred)?.low;
                self.instruction(Some(Guard { slot, invert }), cursor.next()?, cursor)?;
            }
            _ if cursor.eat(":") => {
                if cursor.eat(".branchtargets") {
                    let labels = cursor.list(";", Cursor::next)?;
                    self.scope().tables.insert(word, labels);
                }
                self.label(word);
            }
            _ => self.instruction(None, word, cursor)?,
        }
        Ok(())
    }

    fn declare_registers(&mut self, cursor: &mut Cursor<'a>) -> Result<()> {
        let type_name = cursor.next()?;
        let ty = type_name.strip_prefix('.').and_then(Type::parse);
        let ty = ty.ok_or_else(|| fault!(InvalidPtx, "unknown register type {type_name}"))?;
        cursor.list(";", |cursor| {
            let name = cursor.next()?;
            let count = if cursor.eat("<") { cursor.list(">", Cursor::size)?.pop() } else { None };
            let first = self.program.registers as u32;
            self.program.registers += (count.unwrap_or(1) * ty.bits().div_ceil(32)) as usize;
            ensure!(self.program.registers < MAX_STEPS, InvalidPtx, "the kernel has too many registers");
            self.symbols.push(Named { name, count, symbol: Symbol::Register { first, ty } });
            Ok(())
        })?;
        Ok(())
    }

    fn declare_shared(&mut self, variable: &Variable<'a>) -> Result<()> {
        let start = self.program.static_shared_bytes.next_multiple_of(variable.alignment);
        self.program.static_shared_bytes = start + variable.bytes;
        let fits = self.program.static_shared_bytes <= DEFAULT_SHARED_BYTES;
        ensure!(fits, InvalidPtx, "static shared memory takes over {DEFAULT_SHARED_BYTES} bytes");
        self.name(variable.name, Symbol::Variable(Space::Shared, (SHARED_START + start).into()));
        Ok(())
    }

    fn declare_local(&mut self, variable: &Variable<'a>) -> Result<()> {
        let start = self.program.local_bytes.next_multiple_of(variable.alignment as usize);
        self.program.local_bytes = start + variable.bytes as usize;
        let fits = self.program.local_bytes <= MAX_LOCAL_BYTES;
        ensure!(fits, InvalidPtx, "local memory takes over {MAX_LOCAL_BYTES} bytes");
        self.name(variable.name, Symbol::Variable(Space::Local, start as u64));
        Ok(())
    }

    fn instruction(&mut self, guard: Option<Guard>, word: &'a str, cursor: &mut Cursor<'a>) -> Result<()> {
        self.modifiers.clear();
        self.modifiers.extend(word.split('.'));
        let opcode = self.modifiers.remove(0);
        self.operands = cursor.list(";", syntax::operand)?.into_iter();
        self.guard = guard;
        match opcode {
            "bra" | "ret" | "brx" | "call" => {
                self.flag("uni");
                match opcode {
                    "bra" => self.label_operand().map(|label| self.branch(label))?,
                    "ret" if self.calls > 0 => self.branch(END),
                    "ret" => self.emit(step(|_, _, _, _| Ok(Flow::Exit)), &[], &[]),
                    "brx" => self.indexed_branch()?,
                    _ => self.call()?,
                }
            }
            "exit" => self.emit(step(|_, _, _, _| Ok(Flow::Exit)), &[], &[]),
            "trap" => self.emit(step(|_, _, _, _| Err(fault!(LaunchFailed, "the kernel trapped"))), &[], &[]),
            _ => crate::isa::decode(self, opcode)?,
        }
        if let Some(modifier) = self.modifiers.first() {
            return Err(fault!(InvalidPtx, "unknown modifier .{modifier}"));
        }
        ensure!(!self.has_operand(), InvalidPtx, "too many operands");
        Ok(())
    }

    fn label_operand(&mut self) -> Result<&'a str> {
        match self.operands.next() {
            Some(Operand::Single(Term::Name(name, 0))) => Ok(name),
            _ => Err(fault!(InvalidPtx, "expected a name")),
        }
    }

    fn branch(&mut self, label: &'a str) {
        let branch = self.program.ops.len();
        self.scope().branches.push((branch, label));
        self.emit(step(|_, _, _, _| Ok(Flow::Jump)), &[], &[]);
    }

    /// `brx.idx`, as a chain of comparisons.
    fn indexed_branch(&mut self) -> Result<()> {
        self.require(&["idx"])?;
        ensure!(self.guard.is_none(), InvalidPtx, "a guarded brx is not supported");
        let (index, table) = (self.source(U32)?, self.label_operand()?);
        let labels = self.scopes.iter().rev().find_map(|scope| scope.tables.get(table)).cloned();
        for (case, label) in
            labels.ok_or_else(|| fault!(InvalidPtx, "unknown table {table}"))?.into_iter().enumerate()
        {
            let case = self.constant(case as u64);
            let taken = self.derive(map2(|a: u32, b: u32| a == b), &[index, case]);
            self.guard = Some(Guard { slot: taken.low, invert: 0 });
            self.branch(label);
            self.guard = None;
        }
        self.emit(
            step(|_, _, _, _| Err(fault!(IllegalInstruction, "the index is past the table"))),
            &[],
            &[],
        );
        Ok(())
    }

    fn call(&mut self) -> Result<()> {
        ensure!(self.guard.is_none(), InvalidPtx, "a guarded call is not supported");
        let has_results = matches!(self.operands.as_slice().first(), Some(Operand::List(_)));
        let mut actual = if has_results { self.terms()? } else { Vec::new() };
        let name = self.label_operand()?;
        if self.has_operand() {
            actual.extend(self.terms()?);
        }
        let callee = self.outline.functions.iter().find(|function| function.name == name);
        let callee = callee.ok_or_else(|| fault!(InvalidPtx, "the module has no body for {name}"))?;
        let formal: Vec<_> = callee.results.iter().chain(&callee.parameters).collect();
        ensure!(formal.len() == actual.len(), InvalidPtx, "wrong number of arguments for {name}");
        let outer_symbols = self.symbols.len();
        for (formal, actual) in formal.into_iter().zip(actual) {
            let Term::Name(actual, 0) = actual else {
                return Err(fault!(InvalidPtx, "expected a parameter"));
            };
            let symbol = self.symbol(actual).ok_or_else(|| fault!(InvalidPtx, "unknown name {actual}"))?;
            self.name(formal.name, symbol);
        }
        ensure!(self.modifiers.is_empty() && !self.has_operand(), InvalidPtx, "unknown form of call");
        self.calls += 1;
        self.function_body(callee)?;
        self.calls -= 1;
        self.symbols.truncate(outer_symbols);
        Ok(())
    }
}
