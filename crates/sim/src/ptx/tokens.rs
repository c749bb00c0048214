//! Splits PTX into words and punctuation.

use crate::fault::{Result, ensure, fault};

#[derive(Clone, Copy)]
pub struct Token<'a> {
    pub text: &'a str,
    pub line: u32,
}

fn is_word(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || matches!(byte, b'_' | b'%' | b'$')
}

/// An opcode keeps its modifiers (`ld.shared::cta.u32`), but each directive is a token (`.reg`, `.b32`).
pub fn tokenise(source: &str) -> Vec<Token<'_>> {
    let bytes = source.as_bytes();
    let mut tokens = Vec::with_capacity(bytes.len() / 4);
    let (mut at, mut line) = (0, 1);
    let past = |from: usize, end: &str| {
        source[from..].find(end).map_or(source.len(), |found| from + found + end.len())
    };
    while let Some(&byte) = bytes.get(at) {
        let start = at;
        at += 1;
        match (byte, bytes.get(at)) {
            (b'\n', _) => line += 1,
            (b' ' | b'\t' | b'\r', _) => {}
            (b'/', Some(b'/')) => (at, line) = (past(at, "\n"), line + 1),
            (b'/', Some(b'*')) => {
                at = past(at + 1, "*/");
                line += source[start..at].matches('\n').count() as u32;
            }
            _ => {
                if byte == b'"' {
                    at = past(at, "\"");
                } else if byte == b'.' || is_word(byte) {
                    loop {
                        match bytes[at..] {
                            [next, ..] if is_word(next) || next == b'.' && byte != b'.' => at += 1,
                            [b':', b':', ..] => at += 2,
                            _ => break,
                        }
                    }
                }
                at = source.ceil_char_boundary(at);
                tokens.push(Token { text: &source[start..at], line });
            }
        }
    }
    tokens
}

#[derive(Clone, Copy)]
pub struct Cursor<'a> {
    rest: &'a [Token<'a>],
    /// The line of the last token taken.
    pub line: u32,
}

impl<'a> Cursor<'a> {
    pub fn new(tokens: &'a [Token<'a>]) -> Self {
        Self { rest: tokens, line: 1 }
    }

    /// Empty at the end of the text.
    pub fn peek(&self) -> &'a str {
        self.rest.first().map_or("", |token| token.text)
    }

    pub fn next(&mut self) -> Result<&'a str> {
        let (token, rest) =
            self.rest.split_first().ok_or_else(|| fault!(InvalidPtx, "the text ends too soon"))?;
        (self.rest, self.line) = (rest, token.line);
        Ok(token.text)
    }

    pub fn eat(&mut self, text: &str) -> bool {
        self.peek() == text && self.next().is_ok()
    }

    pub fn expect(&mut self, text: &str) -> Result<()> {
        let found = self.next()?;
        ensure!(found == text, InvalidPtx, "expected `{text}`, found `{found}`");
        Ok(())
    }

    pub fn skip_line(&mut self) {
        self.rest = &self.rest[self.rest.iter().take_while(|token| token.line == self.line).count()..];
    }

    pub fn skip_past(&mut self, text: &str) -> Result<()> {
        while self.next()? != text {}
        Ok(())
    }

    /// Skips to the end of a block whose opening brace has been taken.
    pub fn skip_block(&mut self) -> Result<()> {
        let mut depth = 1;
        while depth > 0 {
            match self.next()? {
                "{" => depth += 1,
                "}" => depth -= 1,
                _ => {}
            }
        }
        Ok(())
    }

    /// Items with commas between them, up to and including `end`.
    pub fn list<T>(&mut self, end: &str, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(end) {
            if !items.is_empty() {
                self.expect(",")?;
            }
            items.push(item(self)?);
        }
        Ok(items)
    }

    /// An integer, or the bits of a float written in hexadecimal.
    pub fn number(&mut self) -> Result<u64> {
        let negative = self.eat("-");
        let text = self.next()?;
        let value = match text.trim_end_matches('U').as_bytes() {
            [b'0', b'x' | b'X', digits @ ..] => u64::from_str_radix(&text[2..][..digits.len()], 16),
            [b'0', b'f' | b'F' | b'd' | b'D', ..] if !negative => u64::from_str_radix(&text[2..], 16),
            [b'0', b'b' | b'B', digits @ ..] => u64::from_str_radix(&text[2..][..digits.len()], 2),
            digits @ [b'0', ..] => u64::from_str_radix(&text[..digits.len()], 8),
            digits => text[..digits.len()].parse(),
        };
        let value = value.map_err(|_| fault!(InvalidPtx, "`{text}` is not a number"))?;
        Ok(if negative { value.wrapping_neg() } else { value })
    }

    /// A count or size, small enough that sums and products of two cannot overflow.
    pub fn size(&mut self) -> Result<u32> {
        let value = self.number()?;
        ensure!(value <= 1 << 24, InvalidPtx, "{value} is too large a size");
        Ok(value as u32)
    }
}
