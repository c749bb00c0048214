//! Reads a PTX module and decodes each of its kernels.

mod body;
pub mod decoder;
mod registers;
pub mod syntax;
mod tokens;

use std::sync::Arc;

use self::syntax::Variable;
use self::tokens::Cursor;
use crate::fault::{Fault, Result, ensure, fault};
use crate::machine::Program;
use crate::machine::program::quote;
use crate::memory::Allocation;

#[derive(Clone, Copy, Default)]
pub struct Target {
    pub sm: u32,
    /// The `a` of `sm_90a`: code for this SM alone.
    pub exact: bool,
}

pub struct Module {
    pub kernels: Vec<Arc<Program>>,
    /// Its `.global` and `.const` variables.
    pub data: Vec<Arc<Allocation>>,
}

struct Function<'a> {
    name: &'a str,
    is_kernel: bool,
    results: Vec<Variable<'a>>,
    parameters: Vec<Variable<'a>>,
    max_threads: Option<u32>,
    required_block: Option<[u32; 3]>,
    /// Just past the opening brace.
    body: Cursor<'a>,
}

/// What a module declares outside its functions' bodies.
#[derive(Default)]
struct Outline<'a> {
    target: Target,
    functions: Vec<Function<'a>>,
    static_shared: Vec<Variable<'a>>,
    dynamic_shared: Vec<Variable<'a>>,
    globals: Vec<(&'a str, Arc<Allocation>)>,
}

impl Module {
    pub fn load(source: &str, sm: u32, device: u32) -> Result<Self> {
        let tokens = tokens::tokenise(source);
        let at_line = |mut fault: Fault, line| {
            fault.message = format!("{}: {}", quote(source, line), fault.message);
            fault
        };
        let mut cursor = Cursor::new(&tokens);
        let outline = Outline::read(&mut cursor, sm, device).map_err(|fault| at_line(fault, cursor.line))?;
        let text: Arc<str> = source.into();
        let mut kernels = Vec::new();
        for function in outline.functions.iter().filter(|function| function.is_kernel) {
            let mut decoder = decoder::Decoder::new(&outline);
            let mut program = decoder.kernel(function).map_err(|fault| {
                let mut fault = at_line(fault, decoder.line);
                fault.message = format!("kernel {}, {}", function.name, fault.message);
                fault
            })?;
            program.source = text.clone();
            kernels.push(Arc::new(program));
        }
        Ok(Self { kernels, data: outline.globals.into_iter().map(|(_, allocation)| allocation).collect() })
    }
}

impl<'a> Outline<'a> {
    fn read(cursor: &mut Cursor<'a>, sm: u32, device: u32) -> Result<Self> {
        let mut outline = Self::default();
        while !cursor.peek().is_empty() {
            let external = cursor.eat(".extern");
            match cursor.next()? {
                ".version" | ".file" => cursor.skip_line(),
                ".address_size" => cursor.expect("64")?,
                ".target" => outline.target = target(cursor, sm)?,
                ".visible" | ".weak" | ";" => {}
                ".pragma" => cursor.skip_past(";")?,
                ".section" => cursor.skip_past("{").and_then(|()| cursor.skip_block())?,
                ".shared" if external => outline.dynamic_shared.push(syntax::variable(cursor)?),
                ".shared" => outline.static_shared.push(syntax::variable(cursor)?),
                ".global" | ".const" => {
                    let Variable { name, bytes, mut initial, .. } = syntax::variable(cursor)?;
                    initial.resize(bytes as usize, 0);
                    let mut allocation = Allocation::new(initial.len(), Some(device))?;
                    allocation.in_module = true;
                    // SAFETY: the allocation is new, and as long as `initial`.
                    unsafe { initial.as_ptr().copy_to(allocation.start as *mut u8, initial.len()) };
                    outline.globals.push((name, Arc::new(allocation)));
                }
                kind @ (".entry" | ".func") => outline.functions.extend(function(cursor, kind == ".entry")?),
                other => return Err(fault!(InvalidPtx, "unknown directive `{other}`")),
            }
        }
        ensure!(outline.target.sm != 0, InvalidPtx, "the module has no .target");
        Ok(outline)
    }
}

/// PTX stands in for the cubin that came with it, so it loads only where that cubin would.
fn target(cursor: &mut Cursor, device_sm: u32) -> Result<Target> {
    let name = cursor.next()?;
    let number = name.strip_prefix("sm_").and_then(|rest| rest.trim_end_matches(['a', 'f']).parse().ok());
    let sm: u32 = number.ok_or_else(|| fault!(InvalidPtx, "unknown target {name}"))?;
    let exact = name.ends_with('a');
    let runs = if exact { sm == device_sm } else { sm / 10 == device_sm / 10 && sm <= device_sm };
    ensure!(runs, NoBinaryForGpu, "code for {name} does not run on SM {device_sm}");
    cursor.skip_line();
    Ok(Target { sm, exact })
}

/// None for a declaration with no body.
fn function<'a>(cursor: &mut Cursor<'a>, is_kernel: bool) -> Result<Option<Function<'a>>> {
    let results = syntax::parameters(cursor)?;
    let name = cursor.next()?;
    let parameters = syntax::parameters(cursor)?;
    let (mut max_threads, mut required_block) = (None, None);
    let shape = |cursor: &mut Cursor| -> Result<[u32; 3]> {
        let mut shape = [cursor.size()?, 1, 1];
        for size in &mut shape[1..] {
            *size = if cursor.eat(",") { cursor.size()? } else { 1 };
        }
        Ok(shape)
    };
    loop {
        match cursor.next()? {
            ".maxntid" => max_threads = Some(shape(cursor)?.into_iter().fold(1, u32::saturating_mul)),
            ".reqntid" => required_block = Some(shape(cursor)?),
            ".minnctapersm" | ".maxnreg" => _ = cursor.size()?,
            ".noreturn" => {}
            ".pragma" => cursor.skip_past(";")?,
            ";" => return Ok(None),
            "{" => break,
            other => return Err(fault!(InvalidPtx, "unknown directive `{other}`")),
        }
    }
    let body = *cursor;
    cursor.skip_block()?;
    Ok(Some(Function { name, is_kernel, results, parameters, max_threads, required_block, body }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_instruction_is_refused_before_the_sm_that_has_it() {
        for (instruction, before, since) in [
            ("tanh.approx.f32 r, r", 70, 75),
            ("cp.async.wait_all", 75, 80),
            ("cvt.rn.bf16x2.f32 r, r, r", 75, 80),
            ("redux.sync.add.s32 r, r, -1", 75, 80),
            ("cvt.rn.f16x2.e4m3x2 r, r", 86, 89),
            ("mul.bf16x2 r, r, r", 89, 90),
            ("griddepcontrol.wait", 89, 90),
        ] {
            let load = |sm| {
                Module::load(&format!(".target sm_{sm}\n.entry k {{ .reg .b32 r; {instruction}; }}"), sm, 0)
            };
            assert!(load(since).is_ok(), "{instruction}");
            assert!(load(before).is_err_and(|fault| fault.message.contains(&format!("needs SM {since}"))));
        }
    }
}
