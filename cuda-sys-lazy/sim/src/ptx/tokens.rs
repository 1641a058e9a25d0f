//! PTX as words and punctuation, without comments.

use super::{Parsed, SyntaxError};

#[derive(Clone, Copy)]
pub(super) struct Token<'a> {
    pub text: &'a str,
    pub line: usize,
}

/// The length of the token that `rest` starts with; `None` for a comment or string with no end.
fn token_length(rest: &str) -> Option<usize> {
    let first = rest.chars().next()?;
    let until = |end: fn(char) -> bool| rest[1..].find(end).map_or(rest.len(), |it| it + 1);
    Some(match first {
        _ if rest.starts_with("/*") => rest[2..].find("*/")? + 4,
        _ if rest.starts_with("//") || first == '#' => until(|c| c == '\n'),
        '"' => rest[1..].find('"')? + 2,
        '0'..='9' => until(|c| !is_word(c) && c != '.'),
        _ if first == '.' || is_word(first) => until(|c| !is_word(c)),
        _ => first.len_utf8(),
    })
}

fn is_word(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '_' | '$' | '%')
}

/// Also checks that brackets of all kinds are balanced.
pub(super) fn tokenize(mut rest: &str) -> Parsed<Vec<Token<'_>>> {
    let (mut tokens, mut open, mut line) = (Vec::new(), Vec::new(), 1);
    while !rest.is_empty() {
        let length = token_length(rest)
            .ok_or_else(|| SyntaxError::new(line, "a comment or string has no end"))?;
        let text;
        (text, rest) = rest.split_at(length);
        let token = Token { text, line };
        match text {
            "{" | "(" | "[" => open.push(token),
            "}" | ")" | "]" => {
                let pair = (open.pop().map_or("", |it| it.text), text);
                if !matches!(pair, ("{", "}") | ("(", ")") | ("[", "]")) {
                    return Err(SyntaxError::new(line, format!("unexpected '{text}'")));
                }
            }
            _ => {}
        }
        if !(text.trim().is_empty() || ["//", "/*", "#"].iter().any(|it| text.starts_with(it))) {
            tokens.push(token);
        }
        line += text.matches('\n').count();
    }
    match open.pop() {
        Some(Token { text, line }) => {
            Err(SyntaxError::new(line, format!("'{text}' is never closed")))
        }
        None => Ok(tokens),
    }
}

pub(super) fn integer(text: &str) -> Option<u64> {
    let text = text.strip_suffix('U').unwrap_or(text);
    let (digits, radix) = match text.split_at_checked(2) {
        Some(("0x" | "0X", digits)) => (digits, 16),
        Some(("0b" | "0B", digits)) => (digits, 2),
        _ if text.starts_with('0') => (text, 8),
        _ => (text, 10),
    };
    u64::from_str_radix(digits, radix).ok()
}

/// The tokens that are still to be read.
#[derive(Clone, Copy)]
pub(super) struct Cursor<'a> {
    pub rest: &'a [Token<'a>],
    /// Of the token last read.
    line: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(rest: &'a [Token<'a>]) -> Self {
        Self { rest, line: 1 }
    }

    /// The next token, which is empty at the end.
    pub fn peek(&self) -> &'a str {
        self.rest.first().map_or("", |token| token.text)
    }

    pub fn take(&mut self) -> &'a str {
        let Some((token, rest)) = self.rest.split_first() else {
            return "";
        };
        (self.rest, self.line) = (rest, token.line);
        token.text
    }

    pub fn take_if(&mut self, text: &str) -> bool {
        self.peek() == text && !self.take().is_empty()
    }

    pub fn skip_line(&mut self) {
        while self.rest.first().is_some_and(|it| it.line == self.line) {
            self.take();
        }
    }

    /// An error at the token last read.
    pub fn error(&self, message: impl Into<String>) -> SyntaxError {
        SyntaxError::new(self.line, message)
    }

    /// An error at the next token.
    pub fn expected(&self, what: &str) -> SyntaxError {
        match self.rest.first() {
            Some(Token { text, line }) => {
                SyntaxError::new(*line, format!("expected {what}, found '{text}'"))
            }
            None => self.error(format!("expected {what}")),
        }
    }

    /// Takes the next token if `parse` accepts it.
    pub fn parse<T>(&mut self, what: &str, parse: impl FnOnce(&'a str) -> Option<T>) -> Parsed<T> {
        let value = parse(self.peek()).ok_or_else(|| self.expected(what))?;
        self.take();
        Ok(value)
    }

    pub fn expect(&mut self, text: &str) -> Parsed<()> {
        self.parse(&format!("'{text}'"), |it| (it == text).then_some(()))
    }

    pub fn name(&mut self) -> Parsed<&'a str> {
        self.parse("a name", |it| it.starts_with(is_word).then_some(it))
    }

    pub fn number(&mut self) -> Parsed<u32> {
        self.parse("a number", |it| integer(it)?.try_into().ok())
    }

    /// Takes the tokens up to the first of `ends` that is outside all brackets.
    pub fn until(&mut self, ends: &[&str]) -> Self {
        let (start, mut depth) = (*self, 0);
        while !self.rest.is_empty() && (depth > 0 || !ends.contains(&self.peek())) {
            match self.take() {
                "{" | "(" | "[" => depth += 1,
                "}" | ")" | "]" => depth -= 1,
                _ => {}
            }
        }
        Self {
            rest: &start.rest[..start.rest.len() - self.rest.len()],
            ..start
        }
    }

    /// Takes a pair of brackets, if `open` is next, and gives what is between them.
    pub fn group(&mut self, open: &str, close: &str) -> Option<Self> {
        self.take_if(open).then(|| {
            let inside = self.until(&[close]);
            self.take();
            inside
        })
    }
}
