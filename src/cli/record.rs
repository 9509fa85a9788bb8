//! A record as a line of JSON. Keys and values are strings, `{"hex": "..."}` if they are not UTF-8, or null.

use std::fmt::Write;

use anyhow::{Context, Result, anyhow, bail, ensure};
use millrace_client::{Headers, Offset};
use serde_json::{Value, json};

/// A line of input.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Parsed {
    pub partition: Option<i32>,
    pub timestamp: Option<i64>,
    pub key: Option<Vec<u8>>,
    pub value: Option<Vec<u8>>,
    pub headers: Vec<(String, Option<Vec<u8>>)>,
}

pub fn to_json(offset: Offset, timestamp: i64, key: Option<&[u8]>, value: Option<&[u8]>, headers: &Headers) -> Value {
    let headers: Value = headers.iter().map(|(key, value)| json!({ "key": key, "value": encode(value) })).collect();
    json!({ "offset": offset, "timestamp": timestamp, "key": encode(key), "value": encode(value), "headers": headers })
}

/// Takes what `to_json` gives, with or without a topic and partition.
pub fn parse(line: &[u8]) -> Result<Parsed> {
    let line = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(line);
    let fields =
        serde_json::from_slice(line).map_err(|error| anyhow!("it is not JSON, from column {}", error.column()))?;
    let Value::Object(fields) = fields else { bail!("give an object, such as {{\"key\": \"k\", \"value\": \"v\"}}") };
    // A slip must not delete a key.
    ensure!(fields.contains_key("value"), "it has no \"value\": give a string, or null for a tombstone");
    let mut record = Parsed::default();
    for (name, field) in fields {
        let number = || field.as_i64().with_context(|| format!("{name:?} must be a whole number"));
        match name.as_str() {
            "key" | "value" | "headers" | "partition" | "timestamp" if field.is_null() => {}
            "key" => record.key = decode(field, "the key")?,
            "value" => record.value = decode(field, "the value")?,
            "headers" => record.headers = parse_headers(field)?,
            "partition" => record.partition = Some(number()?.try_into().context("the partition is too large")?),
            "timestamp" => record.timestamp = Some(number()?),
            "offset" | "topic" => {}
            _ => bail!("{name:?} is none of key, value, headers, partition and timestamp"),
        }
    }
    Ok(record)
}

fn parse_headers(headers: Value) -> Result<Vec<(String, Option<Vec<u8>>)>> {
    const FORM: &str = "give the headers as [{\"key\": \"k\", \"value\": \"v\"}] or {\"k\": \"v\"}";
    let pair = |mut header: Value| Some((header.get("key")?.as_str()?.to_owned(), header.get_mut("value")?.take()));
    let pairs: Vec<_> = match headers {
        Value::Object(fields) => fields.into_iter().collect(),
        Value::Array(headers) => headers.into_iter().map(pair).collect::<Option<_>>().context(FORM)?,
        _ => bail!(FORM),
    };
    pairs.into_iter().map(|(name, value)| Ok((name, decode(value, "a header's value")?))).collect()
}

fn encode(bytes: Option<&[u8]>) -> Value {
    let Some(bytes) = bytes else { return Value::Null };
    str::from_utf8(bytes).map(Value::from).unwrap_or_else(|_| {
        let mut hex = String::with_capacity(2 * bytes.len());
        bytes.iter().for_each(|byte| write!(hex, "{byte:02x}").expect("a string takes any text"));
        json!({ "hex": hex })
    })
}

fn decode(field: Value, what: &str) -> Result<Option<Vec<u8>>> {
    let digit = |byte: &u8| char::from(*byte).to_digit(16);
    let byte = |pair: &[u8]| Some((digit(pair.first()?)? << 4 | digit(pair.get(1)?)?) as u8);
    let bytes = match field {
        Value::Null => return Ok(None),
        Value::String(text) => Some(text.into_bytes()),
        Value::Object(fields) if fields.len() == 1 => {
            fields.get("hex").and_then(Value::as_str).and_then(|hex| hex.as_bytes().chunks(2).map(byte).collect())
        }
        _ => None,
    };
    bytes.map(Some).with_context(|| format!("{what} must be a string, null, or {{\"hex\": \"00ff\"}}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_bytes_come_back() {
        for bytes in [None, Some(&b""[..]), Some("é\n\"".as_bytes()), Some(b"\0\xff\x80")] {
            let line = to_json(Offset(3), 9, bytes, bytes, &Headers::default()).to_string();
            let (key, value) = (bytes.map(Vec::from), bytes.map(Vec::from));
            assert_eq!(parse(line.as_bytes()).unwrap(), Parsed { timestamp: Some(9), key, value, ..Parsed::default() });
        }
    }

    #[test]
    fn a_bad_line_is_told_what_to_give() {
        for (line, advice) in [
            ("a:b", "not JSON"),
            ("[1]", "give an object"),
            (r#"{"key": "k"}"#, "null for a tombstone"),
            (r#"{"value": "v", "kye": "k"}"#, "\"kye\" is none of"),
            (r#"{"value": {"a": 1}}"#, "the value must be a string"),
            (r#"{"value": {"hex": "abc"}}"#, "the value must be a string"),
            (r#"{"value": "v", "key": 7}"#, "the key must be a string"),
            (r#"{"value": "v", "headers": [1]}"#, "give the headers as"),
            (r#"{"value": "v", "timestamp": "noon"}"#, "whole number"),
            (r#"{"value": "v", "partition": 4294967296}"#, "too large"),
        ] {
            let error = parse(line.as_bytes()).unwrap_err().to_string();
            assert!(error.contains(advice), "{line}: {error}");
        }
    }
}
