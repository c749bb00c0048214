//! Writing reports, in which a user's text stays text.

use std::fs::File;
use std::io::{self, Write};
use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;

pub fn print_json(value: &impl Serialize) -> Result<()> {
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string_pretty(value)?)?)
}

/// Opens a report's file before the work that fills it, so that a bad path costs no run.
pub fn create(path: Option<&Path>) -> Result<Option<File>> {
    path.map(|path| File::create(path).with_context(|| format!("cannot write {}", path.display())))
        .transpose()
}

/// Text for an XML element or a quoted attribute. Characters that XML cannot hold become U+FFFD.
pub fn xml(text: &str) -> String {
    let escape = |character: char| match character {
        '&' | '<' | '>' | '"' | '\'' | '\n' | '\t' | '\r' => format!("&#{};", u32::from(character)),
        '\0'..' ' | '\u{fffe}' | '\u{ffff}' => char::REPLACEMENT_CHARACTER.into(),
        _ => character.into(),
    };
    text.chars().map(escape).collect()
}

/// One word of a shell command.
pub fn shell_word(text: &str) -> String {
    let plain =
        text.chars().all(|character| character.is_ascii_alphanumeric() || "/._-:".contains(character));
    if plain && !text.is_empty() { text.into() } else { format!("'{}'", text.replace('\'', r"'\''")) }
}

#[cfg(test)]
mod tests {
    use super::{shell_word, xml};

    #[test]
    fn markup_and_shell_syntax_stay_text() {
        assert_eq!(xml("<a b=\"&\">\u{1}é"), "&#60;a b=&#34;&#38;&#34;&#62;\u{fffd}é");
        assert_eq!(shell_word("mix/decode-f16"), "mix/decode-f16");
        assert_eq!(shell_word("it's $HOME"), r"'it'\''s $HOME'");
    }
}
