//! Declarations of variables and parameters.

use super::Parsed;
use super::tokens::{Cursor, integer};

pub(crate) struct Variable {
    pub name: String,
    pub size: u64,
    pub alignment: u64,
    pub is_managed: bool,
    /// Its first bytes, with zeros after them; `None` if the initialiser is more than a list of numbers.
    pub initial: Option<Vec<u8>>,
}

/// The size of a type such as `.u32` or `.f16x2`.
fn type_size(name: &str) -> Option<u64> {
    let bits = match name {
        ".f16x2" | ".bf16x2" => 32,
        ".bf16" => 16,
        ".texref" | ".samplerref" | ".surfref" => 64,
        _ => name
            .strip_prefix('.')?
            .strip_prefix(['b', 'u', 's', 'f'])?
            .parse()
            .ok()?,
    };
    matches!(bits, 8 | 16 | 32 | 64 | 128).then_some(bits / 8)
}

/// The bits of one element of an initialiser.
fn literal(text: &str, is_negative: bool, element: &str) -> Option<i128> {
    let sign = if is_negative { -1 } else { 1 };
    let real = match (text.split_at_checked(2), element) {
        (Some(("0f" | "0F", bits)), ".f32" | ".b32")
        | (Some(("0d" | "0D", bits)), ".f64" | ".b64") => {
            return i128::from_str_radix(bits, 16).ok().filter(|_| !is_negative);
        }
        (_, ".f32" | ".f64") => text.parse::<f64>().ok()? * f64::from(sign),
        _ => return Some(i128::from(integer(text)?) * i128::from(sign)),
    };
    Some(match element {
        ".f32" => (real as f32).to_bits().into(),
        _ => real.to_bits().into(),
    })
}

/// The bytes of an initialiser, and whether it has inner lists.
fn initializer(mut tokens: Cursor<'_>, element: &str) -> Option<(Vec<u8>, bool)> {
    let (size, mut bytes, mut lists) = (type_size(element)? as usize, Vec::new(), 0);
    while !tokens.rest.is_empty() {
        let is_negative = tokens.take_if("-");
        match tokens.take() {
            "{" => lists += 1,
            "}" | "," => {}
            text if matches!(tokens.peek(), "" | "," | "}") => {
                bytes.extend(&literal(text, is_negative, element)?.to_le_bytes()[..size]);
            }
            _ => return None,
        }
    }
    Some((bytes, lists > 1))
}

/// Reads what follows a state space such as `.global`, up to the end of its last name.
pub(super) fn declaration(tokens: &mut Cursor<'_>) -> Parsed<Vec<Variable>> {
    let (mut element, mut lanes, mut alignment) = (None, 1, None);
    let (mut is_managed, mut is_pointer) = (false, false);
    while tokens.peek().starts_with('.') {
        match tokens.take() {
            // After `.ptr` it is the alignment of what is pointed to.
            ".align" if is_pointer => _ = tokens.number()?,
            ".align" => alignment = Some(tokens.number()?.max(1).into()),
            ".ptr" => is_pointer = true,
            ".v2" => lanes = 2,
            ".v4" => lanes = 4,
            ".attribute" => {
                is_managed = tokens
                    .group("(", ")")
                    .is_some_and(|it| it.peek() == ".managed")
            }
            other => element = element.or(type_size(other).map(|size| (other, size))),
        }
    }
    let (element, element_size) = element.ok_or_else(|| tokens.expected("a type"))?;
    let mut variables = Vec::new();
    loop {
        let name = tokens.name()?.to_owned();
        let mut size = element_size * lanes;
        while let Some(mut length) = tokens.group("[", "]") {
            size = match length.peek() {
                "" => 0,
                _ => size.saturating_mul(length.parse("a length", integer)?),
            };
        }
        let parsed = match tokens.take_if("=") {
            true => initializer(tokens.until(&[",", ";"]), element),
            false => Some((Vec::new(), false)),
        };
        if size == 0 {
            size = parsed.as_ref().map_or(0, |it| it.0.len() as u64);
        }
        // An inner list may be short, which moves what follows it.
        let fits = |(bytes, is_nested): &(Vec<u8>, bool)| match is_nested {
            true => bytes.len() as u64 == size,
            false => bytes.len() as u64 <= size,
        };
        variables.push(Variable {
            name,
            size,
            alignment: alignment.unwrap_or(element_size * lanes),
            is_managed,
            initial: parsed.filter(fits).map(|it| it.0),
        });
        if !tokens.take_if(",") || tokens.peek() == ".param" {
            return Ok(variables);
        }
    }
}

/// The offset and size of each variable when they are laid out in order.
pub(super) fn layout<'a>(variables: impl IntoIterator<Item = &'a Variable>) -> Vec<(u64, u64)> {
    let mut end = 0_u64;
    let place = |variable: &Variable| {
        let offset = end
            .checked_next_multiple_of(variable.alignment)
            .unwrap_or(u64::MAX);
        end = offset.saturating_add(variable.size);
        (offset, variable.size)
    };
    variables.into_iter().map(place).collect()
}

pub(super) fn total_size<'a>(variables: impl IntoIterator<Item = &'a Variable>) -> u64 {
    (layout(variables).pop()).map_or(0, |(offset, size)| offset.saturating_add(size))
}
