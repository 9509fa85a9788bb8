//! Java's properties format.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use super::ConfigError;
use super::values::{Entry, Origin};

const MOST_BYTES: u64 = 1 << 20;

pub(super) fn read(path: &Path) -> Result<Vec<Entry>, ConfigError> {
    let (name, mut bytes) = (path.display().to_string(), Vec::new());
    match File::open(path).and_then(|file| file.take(MOST_BYTES + 1).read_to_end(&mut bytes)) {
        Err(error) => Err(ConfigError(format!("cannot read the configuration file {name}: {error}"))),
        Ok(length) if length as u64 > MOST_BYTES => {
            Err(ConfigError(format!("{name} is too large to be a configuration file")))
        }
        Ok(_) => parse(&decode(&bytes), &name),
    }
}

/// Unlike a line of a file, it has no escapes.
pub(super) fn parse_override(text: &str) -> Result<Entry, ConfigError> {
    let (name, value) = text.split_once('=').ok_or_else(|| ConfigError(format!("write -X {text} as -X key=value")))?;
    Ok(Entry {
        name: name.trim().to_owned(),
        value: value.to_owned(),
        place: Some("-X".to_owned()),
        origin: Origin::CommandLine,
    })
}

/// UTF-16 as Windows saves it, else UTF-8, else Latin-1 as Java assumes.
fn decode(bytes: &[u8]) -> String {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    match bytes {
        [0xff, 0xfe, ..] | [1..=127, 0, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=127, ..] => utf16(u16::from_be_bytes),
        _ => str::from_utf8(bytes).map_or_else(|_| bytes.iter().copied().map(char::from).collect(), str::to_owned),
    }
}

fn parse(text: &str, file: &str) -> Result<Vec<Entry>, ConfigError> {
    let text = text.replace("\r\n", "\n").replace('\u{feff}', "");
    let mut lines = text.split(['\n', '\r']).map(str::trim).zip(1..);
    let mut entries = Vec::new();
    while let Some((first, number)) = lines.next() {
        if first.is_empty() || first.starts_with(['#', '!']) {
            continue;
        }
        let (mut line, mut last) = (first.to_owned(), first);
        while last.bytes().rev().take_while(|&byte| byte == b'\\').count() % 2 == 1 {
            line.pop();
            last = lines.next().map_or("", |(next, _)| next);
            line.push_str(last);
        }
        let name_end = line.find(|c: char| c == '=' || c == ':' || c.is_whitespace()).unwrap_or(line.len());
        let (name, rest) = (&line[..name_end], line[name_end..].trim_start());
        let place = format!("{file}, line {number}");
        let Some(value) = unescape(rest.strip_prefix(['=', ':']).unwrap_or(rest).trim_start()) else {
            return Err(ConfigError(format!(
                "{place}: follow \\u with four hexadecimal digits, or write \\\\ for a backslash"
            )));
        };
        entries.push(Entry { name: name.to_owned(), value, place: Some(place), origin: Origin::File });
    }
    Ok(entries)
}

fn unescape(text: &str) -> Option<String> {
    // In UTF-16, since Java escapes some characters as two halves.
    let (mut units, mut rest) = (Vec::new(), text.chars());
    while let Some(character) = rest.next() {
        let character = match (character == '\\').then(|| rest.next()).flatten() {
            None => character,
            Some('t') => '\t',
            Some('n') => '\n',
            Some('r') => '\r',
            Some('f') => '\x0c',
            Some('u') => {
                units.push((0..4).try_fold(0, |unit, _| Some(unit << 4 | rest.next()?.to_digit(16)? as u16))?);
                continue;
            }
            Some(other) => other,
        };
        units.extend_from_slice(character.encode_utf16(&mut [0; 2]));
    }
    String::from_utf16(&units).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pairs(bytes: &[u8]) -> Vec<String> {
        parse(&decode(bytes), "f").unwrap().iter().map(|entry| format!("{}={}", entry.name, entry.value)).collect()
    }

    #[test]
    fn separators_comments_continuations_and_escapes_are_javas() {
        let text = "# a \\\n! b\n\n a = 1 \nb:2\nc\t3\nd\ne=x,\\\n   y\nf=h\\://\\u00e9\\ud83d\\ude00\\\\\ng==1\\";
        assert_eq!(pairs(text.as_bytes()), ["a=1", "b=2", "c=3", "d=", "e=x,y", "f=h://é😀\\", "g==1"]);
        assert!(parse("a=1\r\nb=C:\\users", "f").unwrap_err().to_string().starts_with("f, line 2: "));
    }

    #[test]
    fn every_common_encoding_and_line_ending_reads_the_same() {
        for text in ["a=é\nb=2\n", "\u{feff}a=é\r\nb=2\r\n", "a=é\rb=2"] {
            let little: Vec<_> = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
            let big: Vec<_> = text.encode_utf16().flat_map(u16::to_be_bytes).collect();
            for bytes in [text.as_bytes(), &little, &big, b"a=\xe9\nb=2"] {
                assert_eq!(pairs(bytes), ["a=é", "b=2"]);
            }
        }
    }
}
