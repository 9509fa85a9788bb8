//! Java's properties format, and text as editors save it.

pub struct Property {
    pub name: String,
    pub value: String,
    /// From 1.
    pub line: usize,
}

#[derive(Debug, thiserror::Error)]
#[error("line {0}: follow \\u with four hexadecimal digits, or write \\\\ for a backslash")]
pub struct BadEscape(usize);

/// UTF-16 as Windows saves it, else UTF-8, else Latin-1 as Java assumes. Lines end in `\n`, and there is no BOM.
pub fn decode(bytes: &[u8]) -> String {
    let utf16 = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16_lossy(&bytes.as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    let text = match bytes {
        [0xff, 0xfe, ..] | [1..=127, 0, ..] => utf16(u16::from_le_bytes),
        [0xfe, 0xff, ..] | [0, 1..=127, ..] => utf16(u16::from_be_bytes),
        _ => str::from_utf8(bytes).map_or_else(|_| bytes.iter().copied().map(char::from).collect(), str::to_owned),
    };
    text.replace("\r\n", "\n").replace('\r', "\n").replace('\u{feff}', "")
}

pub fn parse(bytes: &[u8]) -> Result<Vec<Property>, BadEscape> {
    let text = decode(bytes);
    let mut lines = text.split('\n').map(str::trim).zip(1..);
    let mut properties = Vec::new();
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
        let value = unescape(rest.strip_prefix(['=', ':']).unwrap_or(rest).trim_start()).ok_or(BadEscape(number))?;
        properties.push(Property { name: name.to_owned(), value, line: number });
    }
    Ok(properties)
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
        parse(bytes).unwrap().iter().map(|entry| format!("{}={}", entry.name, entry.value)).collect()
    }

    #[test]
    fn separators_comments_continuations_and_escapes_are_javas() {
        let text = "# a \\\n! b\n\n a = 1 \nb:2\nc\t3\nd\ne=x,\\\n   y\nf=h\\://\\u00e9\\ud83d\\ude00\\\\\ng==1\\";
        assert_eq!(pairs(text.as_bytes()), ["a=1", "b=2", "c=3", "d=", "e=x,y", "f=h://é😀\\", "g==1"]);
        assert!(parse(b"a=1\r\nb=C:\\users").is_err_and(|error| error.to_string().starts_with("line 2: ")));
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
