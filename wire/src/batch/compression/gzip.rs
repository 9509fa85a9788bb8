//! One or more gzip members.

use std::io::{Read, Write};

use flate2::bufread::MultiGzDecoder;
use flate2::write::GzEncoder;

use super::MAX_INFLATED_BYTES;

pub fn deflate(records: &[u8], output: &mut Vec<u8>) {
    let mut encoder = GzEncoder::new(output, flate2::Compression::default());
    encoder.write_all(records).and_then(|()| encoder.try_finish()).expect("writing to memory cannot fail");
}

pub fn inflate(stored: &[u8]) -> Option<Vec<u8>> {
    let (mut decoder, mut records) = (MultiGzDecoder::new(stored), Vec::new());
    decoder.by_ref().take(MAX_INFLATED_BYTES as u64).read_to_end(&mut records).ok()?;
    (decoder.read(&mut [0]).ok()? == 0).then_some(records)
}
