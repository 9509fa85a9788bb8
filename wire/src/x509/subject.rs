//! A certificate's subject as Java writes it (RFC 2253), which is how Kafka names the principal.

use super::{COMMON_NAME, OID, SEQUENCE, SET, UTF8_STRING, VERSION};

/// Any other attribute is written as its number, with its encoded value in hexadecimal.
const KEYWORDS: [(&[u8], &str); 9] = [
    (COMMON_NAME, "CN"),
    (b"\x55\x04\x06", "C"),
    (b"\x55\x04\x07", "L"),
    (b"\x55\x04\x08", "ST"),
    (b"\x55\x04\x09", "STREET"),
    (b"\x55\x04\x0a", "O"),
    (b"\x55\x04\x0b", "OU"),
    (b"\x09\x92\x26\x89\x93\xf2\x2c\x64\x01\x01", "UID"),
    (b"\x09\x92\x26\x89\x93\xf2\x2c\x64\x01\x19", "DC"),
];
const PRINTABLE_STRING: u8 = 0x13;
const TELETEX_STRING: u8 = 0x14;
const IA5_STRING: u8 = 0x16;
const GENERAL_STRING: u8 = 0x1b;
const BMP_STRING: u8 = 0x1e;

/// None if the certificate, in DER, is malformed.
pub fn subject(mut certificate: &[u8]) -> Option<String> {
    let mut fields = expect(&mut expect(&mut certificate, SEQUENCE)?, SEQUENCE)?;
    // The serial number, the algorithm, the issuer and the validity come first.
    for _ in 0..4 + usize::from(fields.first() == Some(&VERSION)) {
        next(&mut fields)?;
    }
    let (mut name, mut parts) = (expect(&mut fields, SEQUENCE)?, Vec::new());
    while !name.is_empty() {
        let (mut set, mut attributes) = (expect(&mut name, SET)?, Vec::new());
        while !set.is_empty() {
            attributes.push(attribute(expect(&mut set, SEQUENCE)?)?);
        }
        parts.push(attributes.join("+"));
    }
    parts.reverse();
    Some(parts.join(","))
}

/// Takes an element off the front, and gives its tag and contents.
fn next<'a>(input: &mut &'a [u8]) -> Option<(u8, &'a [u8])> {
    let &[tag, first] = input.split_off(..2)? else { return None };
    let length = match first {
        ..=0x7f => usize::from(first),
        0x81..=0x83 => {
            input.split_off(..usize::from(first & 3))?.iter().fold(0, |sum, &byte| sum << 8 | usize::from(byte))
        }
        _ => return None,
    };
    Some((tag, input.split_off(..length)?))
}

fn expect<'a>(input: &mut &'a [u8], wanted: u8) -> Option<&'a [u8]> {
    next(input).filter(|&(tag, _)| tag == wanted).map(|(_, contents)| contents)
}

fn attribute(mut pair: &[u8]) -> Option<String> {
    let (oid, encoded) = (expect(&mut pair, OID)?, pair);
    let text = match next(&mut pair)? {
        (UTF8_STRING | PRINTABLE_STRING | IA5_STRING | GENERAL_STRING, bytes) => String::from_utf8(bytes.into()).ok(),
        (TELETEX_STRING, bytes) => Some(bytes.iter().copied().map(char::from).collect()),
        (BMP_STRING, bytes) => {
            char::decode_utf16(bytes.as_chunks().0.iter().copied().map(u16::from_be_bytes)).map(Result::ok).collect()
        }
        _ => None,
    };
    let hex = || encoded.iter().map(|byte| format!("{byte:02x}")).collect::<String>();
    Some(match (KEYWORDS.iter().find(|(known, _)| *known == oid), text) {
        (Some((_, keyword)), Some(text)) => format!("{keyword}={}", escape(&text)),
        (Some((_, keyword)), None) => format!("{keyword}=#{}", hex()),
        (None, _) => format!("{}=#{}", dotted(oid)?, hex()),
    })
}

fn escape(text: &str) -> String {
    let blank = [' ', '\r'];
    let inner = text.len() - text.trim_start_matches(blank).len()..text.trim_end_matches(blank).len();
    let escaped = |(position, character): (usize, char)| match character {
        '\0' => "\\00".to_owned(),
        _ if ",=+<>#;\"\\".contains(character) || !inner.contains(&position) => format!("\\{character}"),
        _ => character.to_string(),
    };
    text.char_indices().map(escaped).collect()
}

fn dotted(oid: &[u8]) -> Option<String> {
    let number =
        |bytes: &[u8]| bytes.iter().try_fold(0u128, |sum, byte| Some(sum.checked_mul(128)? | u128::from(byte & 127)));
    let mut numbers = oid.split_inclusive(|&byte| byte < 0x80).map(number);
    let both = numbers.next()??;
    let first = (both / 40).min(2);
    numbers.try_fold(format!("{first}.{}", both - 40 * first), |text, number| Some(format!("{text}.{}", number?)))
}

#[cfg(test)]
mod tests {
    use super::super::issue::element;
    use super::*;
    use crate::pem;
    use crate::x509::{Authority, INTEGER};

    /// An OID, a tag and a value.
    type Attribute<'a> = (&'a [u8], u8, &'a [u8]);

    fn certificate(parts: &[&[Attribute]]) -> Vec<u8> {
        let pair =
            |&(oid, tag, value): &Attribute| element(SEQUENCE, &[&element(OID, &[oid]), &element(tag, &[value])]);
        let sets = parts.iter().flat_map(|set| element(SET, &[&set.iter().flat_map(pair).collect::<Vec<_>>()]));
        let name = element(SEQUENCE, &[&sets.collect::<Vec<_>>()]);
        element(SEQUENCE, &[&element(SEQUENCE, &[&element(INTEGER, &[b"1"]).repeat(4), &name])])
    }

    #[test]
    fn a_subject_is_written_last_part_first_with_javas_escapes() {
        let written = subject(&certificate(&[
            &[(KEYWORDS[1].0, PRINTABLE_STRING, b"DE")],
            &[(KEYWORDS[5].0, UTF8_STRING, b" a,CN=b\0 ")],
            &[(COMMON_NAME, BMP_STRING, b"\0\xe9"), (KEYWORDS[7].0, TELETEX_STRING, b"\xe9")],
            &[(b"\x2a\x86\x48\x86\xf7\x0d\x01\x09\x01", IA5_STRING, b"a@b")],
        ]));
        assert_eq!(written.unwrap(), r"1.2.840.113549.1.9.1=#1603614062,CN=é+UID=é,O=\ a\,CN\=b\00\ ,C=DE");
    }

    #[test]
    fn a_damaged_certificate_causes_no_panic() {
        let whole = pem::certificates(Authority::new("ca").issue("admin", &[]).as_bytes()).unwrap().remove(0);
        assert_eq!(subject(&whole).unwrap(), "CN=admin");
        for position in 0..whole.len() {
            assert_eq!(subject(&whole[..position]), None);
            for byte in [0, 0x1e, 0x7f, 0x83, 0xff] {
                subject(&[&whole[..position], &[byte], &whole[position + 1..]].concat());
            }
        }
    }
}
