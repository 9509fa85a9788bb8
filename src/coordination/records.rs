//! Reading the records of an internal topic, whose keys and values begin with their versions.

use millrace_wire::batch::BatchError;
use millrace_wire::kafka::Malformed;

#[derive(Debug, thiserror::Error)]
pub enum BadRecord {
    #[error(transparent)]
    Batch(#[from] BatchError),
    #[error("a record is malformed: {0}")]
    Malformed(#[from] Malformed),
    #[error("a record's value has version {0}, which this broker cannot read")]
    Version(i16),
    #[error("a transaction has the state {0}, which this broker does not know")]
    Status(i8),
}

pub fn split_version(bytes: &[u8]) -> Result<(i16, &[u8]), Malformed> {
    let (version, rest) = bytes.split_first_chunk().ok_or(Malformed::Short)?;
    Ok((i16::from_be_bytes(*version), rest))
}

/// To skip a value that cannot be read would bring back the one before it.
pub fn read_value<T>(
    value: Option<&[u8]>,
    known: i16,
    decode: impl Fn(&[u8]) -> Result<T, Malformed>,
) -> Result<Option<T>, BadRecord> {
    match value.map(split_version).transpose()? {
        None => Ok(None),
        Some((version, rest)) if version == known => Ok(Some(decode(rest)?)),
        Some((version, _)) => Err(BadRecord::Version(version)),
    }
}
