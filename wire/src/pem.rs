//! Certificates and private keys in PEM files. Each error follows the file's name, and repeats nothing from it.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use crate::properties::decode;

pub const CERTIFICATE: &str = "CERTIFICATE";
pub const PRIVATE_KEY: &str = "PRIVATE KEY";

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum PemError {
    #[error("is not in PEM form: convert a JKS, PKCS #12 or DER file with keytool or openssl")]
    NotPem,
    #[error("is cut short or damaged")]
    Damaged,
    #[error("holds no certificate")]
    NoCertificate,
    #[error("holds no private key")]
    NoKey,
    #[error("holds an encrypted key: write it out with `openssl pkey`, and let only its user read it")]
    Encrypted,
}

/// In DER, and never empty.
pub fn certificates(file: &[u8]) -> Result<Vec<Vec<u8>>, PemError> {
    let found = sections(file, |label| label == CERTIFICATE)?;
    if found.is_empty() { Err(PemError::NoCertificate) } else { Ok(found) }
}

/// In DER: PKCS #8, PKCS #1 or SEC1.
pub fn private_key(file: &[u8]) -> Result<Vec<u8>, PemError> {
    sections(file, |label| label.ends_with(PRIVATE_KEY))?.into_iter().next().ok_or(PemError::NoKey)
}

pub fn encode(label: &str, der: &[u8]) -> String {
    let lines: String = der.chunks(48).map(|line| BASE64_STANDARD.encode(line) + "\n").collect();
    format!("-----BEGIN {label}-----\n{lines}-----END {label}-----\n")
}

/// Line breaks do not matter, since a value in a properties file has none.
fn sections(file: &[u8], is_wanted: impl Fn(&str) -> bool) -> Result<Vec<Vec<u8>>, PemError> {
    let text = decode(file);
    let (_, sections) = text.split_once("-----BEGIN ").ok_or(PemError::NotPem)?;
    let mut found = Vec::new();
    for section in sections.split("-----BEGIN ") {
        let (label, rest) = section.split_once("-----").ok_or(PemError::Damaged)?;
        let (body, _) = rest.split_once(&format!("-----END {label}-----")).ok_or(PemError::Damaged)?;
        if !is_wanted(label) {
            continue;
        } else if label.starts_with("ENCRYPTED") || body.contains("Proc-Type:") {
            return Err(PemError::Encrypted);
        }
        let digits: String = body.split_whitespace().collect();
        found.push(BASE64_STANDARD.decode(digits).map_err(|_| PemError::Damaged)?);
    }
    Ok(found)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let text = format!("Bag Attributes\n{}{}", encode("EC PRIVATE KEY", &[7; 99]), encode(CERTIFICATE, &[1; 99]));
        let utf16 = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
        for file in
            [format!("\u{feff}{}", text.replace('\n', "\r\n")).into_bytes(), text.replace('\n', " ").into(), utf16]
        {
            assert_eq!((certificates(&file), private_key(&file)), (Ok(vec![vec![1; 99]]), Ok(vec![7; 99])));
        }
    }

    #[test]
    fn what_cannot_be_used_is_told_apart() {
        let chain = encode(CERTIFICATE, &[1; 99]).repeat(2);
        assert_eq!(certificates(&chain.as_bytes()[..chain.len() - 40]), Err(PemError::Damaged));
        assert_eq!(certificates(b"\xfe\xed\xfe\xed"), Err(PemError::NotPem));
        assert_eq!(private_key(chain.as_bytes()), Err(PemError::NoKey));
        assert_eq!(private_key(encode("ENCRYPTED PRIVATE KEY", &[1]).as_bytes()), Err(PemError::Encrypted));
    }
}
