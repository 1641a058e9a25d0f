//! What a PTX module declares. Its instructions are neither checked nor run.

mod tokens;
mod variable;

use std::fmt;

use tokens::{Cursor, tokenize};
pub(crate) use variable::Variable;
use variable::{declaration, layout, total_size};

/// The most bytes of parameters that a kernel can have.
const MOST_PARAMETER_BYTES: u64 = 32764;

pub(crate) struct SyntaxError {
    line: usize,
    message: String,
}

impl SyntaxError {
    fn new(line: usize, message: impl Into<String>) -> Self {
        Self {
            line,
            message: message.into(),
        }
    }
}

impl fmt::Display for SyntaxError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "line {}; error: {}", self.line, self.message)
    }
}

type Parsed<T> = Result<T, SyntaxError>;

/// A kernel.
#[derive(Default)]
pub(crate) struct Entry {
    pub name: String,
    /// The offset and size of each.
    pub parameters: Vec<(u64, u64)>,
    pub shared_bytes: u64,
    pub local_bytes: u64,
    /// From `.maxntid`.
    pub largest_block: Option<[u32; 3]>,
    /// From `.reqntid`.
    pub required_block: Option<[u32; 3]>,
    /// From `.reqnctapercluster`.
    pub required_cluster: Option<[u32; 3]>,
    /// From `.explicitcluster`.
    pub needs_cluster: bool,
}

#[derive(Default)]
pub(crate) struct Ptx {
    pub major_version: u32,
    /// 90 for `sm_90`.
    pub target: u32,
    pub entries: Vec<Entry>,
    /// Those of `.global` and `.const`.
    pub variables: Vec<Variable>,
    pub constant_bytes: u64,
}

pub(crate) fn parse(text: &str) -> Parsed<Ptx> {
    let tokens = tokenize(text)?;
    let tokens = &mut Cursor::new(&tokens);
    let mut ptx = header(tokens)?;
    let (mut shared, mut constants) = (Vec::new(), Vec::new());
    while !tokens.rest.is_empty() {
        let is_directive = |it: &&str| it.starts_with(['.', '@']);
        match tokens.parse("a directive", |it| Some(it).filter(is_directive))? {
            ".visible" | ".extern" | ".weak" | ".common" => {}
            ".address_size" => _ = tokens.number()?,
            ".file" | ".loc" | "@" => tokens.skip_line(),
            ".entry" => ptx.entries.extend(entry(tokens, &shared)?),
            space @ (".global" | ".const" | ".shared") => {
                let list = match space {
                    ".global" => &mut ptx.variables,
                    ".const" => &mut constants,
                    _ => &mut shared,
                };
                list.extend(declaration(tokens)?);
                tokens.expect(";")?;
            }
            ".func" | ".section" | ".pragma" | ".alias" | ".local" | ".tex" => {
                tokens.until(&["{", ";"]);
                if tokens.group("{", "}").is_none() {
                    tokens.expect(";")?;
                }
            }
            unknown => return Err(tokens.error(format!("unknown directive '{unknown}'"))),
        }
    }
    ptx.constant_bytes = total_size(&constants);
    ptx.variables.extend(constants);
    Ok(ptx)
}

fn header(tokens: &mut Cursor<'_>) -> Parsed<Ptx> {
    tokens.expect(".version")?;
    let major_version = tokens.parse("a version", |it| it.split_once('.')?.0.parse().ok())?;
    tokens.expect(".target")?;
    let mut target = None;
    loop {
        let number = tokens
            .name()?
            .split_once('_')
            .filter(|it| matches!(it.0, "sm" | "compute"));
        target = target.or(number.and_then(|it| it.1.trim_end_matches(['a', 'f']).parse().ok()));
        if !tokens.take_if(",") {
            break;
        }
    }
    let target = target.ok_or_else(|| tokens.error("the target names no architecture"))?;
    Ok(Ptx {
        major_version,
        target,
        ..Ptx::default()
    })
}

/// Reads what follows `.entry`; `None` if it only declares a kernel. `shared` is the module's shared memory.
fn entry(tokens: &mut Cursor<'_>, shared: &[Variable]) -> Parsed<Option<Entry>> {
    let mut entry = Entry {
        name: tokens.name()?.to_owned(),
        ..Entry::default()
    };
    let mut parameters = Vec::new();
    if let Some(mut list) = tokens.group("(", ")") {
        while !list.rest.is_empty() {
            list.expect(".param")?;
            parameters.extend(declaration(&mut list)?);
        }
    }
    if total_size(&parameters) > MOST_PARAMETER_BYTES {
        return Err(tokens.error("the parameters are too large"));
    }
    entry.parameters = layout(&parameters);
    let mut body = loop {
        if let Some(body) = tokens.group("{", "}") {
            break body;
        }
        match tokens.take() {
            ".maxntid" => entry.largest_block = Some(dimensions(tokens)?),
            ".reqntid" => entry.required_block = Some(dimensions(tokens)?),
            ".reqnctapercluster" => entry.required_cluster = Some(dimensions(tokens)?),
            ".explicitcluster" => entry.needs_cluster = true,
            ".pragma" => _ = (tokens.until(&[";"]), tokens.take()),
            ";" => return Ok(None),
            "" => return Err(tokens.expected("a body")),
            _ => {}
        }
    };
    let all = body.rest;
    let (mut own_shared, mut local, mut previous) = (Vec::new(), Vec::new(), ";");
    while !body.rest.is_empty() {
        // Anywhere but at the start of a statement, a state space is part of an instruction.
        match (std::mem::replace(&mut previous, body.take()), previous) {
            (";" | "{" | "}", ".shared") => own_shared.extend(declaration(&mut body)?),
            (";" | "{" | "}", ".local") => local.extend(declaration(&mut body)?),
            _ => {}
        }
    }
    let is_used = |variable: &&Variable| all.iter().any(|token| token.text == variable.name);
    let is_static = |variable: &&Variable| variable.size > 0;
    entry.shared_bytes = total_size(
        shared
            .iter()
            .filter(is_static)
            .filter(is_used)
            .chain(&own_shared),
    );
    entry.local_bytes = total_size(&local);
    Ok(Some(entry))
}

fn dimensions(tokens: &mut Cursor<'_>) -> Parsed<[u32; 3]> {
    let mut sizes = [tokens.number()?, 1, 1];
    for size in &mut sizes[1..] {
        if tokens.take_if(",") {
            *size = tokens.number()?;
        }
    }
    Ok(sizes)
}

#[cfg(test)]
mod tests {
    use super::parse;

    const HEADER: &str = ".version 8.0\n.target sm_90a, debug\n.address_size 64\n";

    #[test]
    fn initialisers_are_evaluated_or_given_up() {
        let cases: [(&str, u64, Option<&[u8]>); 8] = [
            (".u16 x[3] = {0x102, -1}", 6, Some(&[2, 1, 255, 255])),
            (".b8 x[] = {010, 0b11}", 2, Some(&[8, 3])),
            (".f32 x = 0f3F800000", 4, Some(&[0, 0, 0x80, 0x3F])),
            (".f32 x = -2.0", 4, Some(&[0, 0, 0, 0xC0])),
            (".v2 .u8 x[2] = {{1, 2}, {3, 4}}", 4, Some(&[1, 2, 3, 4])),
            (".u8 x[2][2] = {{1}, {3}}", 4, None),
            (".u64 x = generic(y)", 8, None),
            (".u8 x = 2 - 1", 1, None),
        ];
        for (text, size, initial) in cases {
            let ptx = parse(&format!("{HEADER}.global {text};")).ok().unwrap();
            let variable = &ptx.variables[0];
            assert_eq!(
                (variable.size, variable.initial.as_deref()),
                (size, initial),
                "{text}"
            );
        }
    }

    #[test]
    fn only_declarations_count() {
        let text = r#"
            .file 1 "a{.cu" /* .entry hidden( */
            .shared .u32 used[2], unused[9];
            .extern .func (.param .b32 r) f(.param .b32 a); // }
            .entry k(.param .u8 a, .param .u64 .ptr .global .align 16 b) {
                .shared .align 16 .b8 own[4];
                ld.shared.u32 %r, [used];
            }"#;
        let ptx = parse(&format!("{HEADER}{text}")).ok().unwrap();
        assert_eq!((ptx.target, ptx.entries.len()), (90, 1));
        assert_eq!(ptx.entries[0].parameters, [(0, 1), (8, 8)]);
        assert_eq!(ptx.entries[0].shared_bytes, 20);
    }

    #[test]
    fn a_cut_text_is_whole_or_an_error_on_one_of_its_lines() {
        let text = format!(
            "{HEADER}.const .u8 t[2] = {{1, 2}}; /* é */\n.entry k(.param .u8 a) .maxntid 1, 2 {{ ret; }}"
        );
        for (end, _) in text.char_indices() {
            match parse(&text[..end]) {
                Ok(ptx) => assert!(ptx.entries.is_empty()),
                Err(error) => assert!((1..=5).contains(&error.line)),
            }
        }
    }
}
