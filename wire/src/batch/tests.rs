use bytes::BytesMut;

use super::*;
use crate::{LeaderEpoch, Offset, ProducerEpoch};

const ORIGIN: Origin = Origin { producer_id: ProducerId(7), producer_epoch: ProducerEpoch(1), base_sequence: 40 };

fn sample(compression: Compression) -> BytesMut {
    let mut builder = BatchBuilder::new();
    builder.push(1000, Some(b"key"), Some(&[b'v'; 300]), &[("a", Some(b"1")), ("a", None)]);
    builder.push(5000, None, None, &[]);
    builder.push(-1, Some(b""), Some(b""), &[]);
    builder.finish(compression, ORIGIN)
}

/// The sample with bytes replaced and the checksum made right again.
fn altered(position: usize, bytes: &[u8]) -> BytesMut {
    let mut batch = sample(Compression::None);
    batch[position..][..bytes.len()].copy_from_slice(bytes);
    seal(&mut batch, ORIGIN);
    batch
}

/// The sample's header before other compressed records.
fn with_zstd_records(stored: &[u8]) -> BytesMut {
    let mut batch = sample(Compression::Zstd).split_to(HEADER_BYTES);
    batch.extend_from_slice(stored);
    let length = batch.len() as i32 - 12;
    batch[8..12].copy_from_slice(&length.to_be_bytes());
    seal(&mut batch, ORIGIN);
    batch
}

#[test]
fn records_read_back_under_each_codec() {
    for compression in [Compression::None, Compression::Zstd] {
        let mut batch = sample(compression);
        stamp(&mut batch, Offset(10), LeaderEpoch(3));
        let header = validate(&batch).unwrap();
        assert_eq!(header.compression(), Ok(compression));
        assert_eq!((header.next_offset(), header.leader_epoch), (Offset(13), LeaderEpoch(3)));
        assert_eq!((header.producer_id, header.last_sequence(), header.max_timestamp), (ProducerId(7), 42, 5000));

        let records: Vec<_> = Records::new(&batch.freeze()).unwrap().map(Result::unwrap).collect();
        let seen: Vec<_> =
            records.iter().map(|r| (r.offset.0, r.timestamp, r.key.as_deref(), r.value.as_deref())).collect();
        let (key, value, empty) = (Some(&b"key"[..]), Some(&[b'v'; 300][..]), Some(&b""[..]));
        assert_eq!(seen, [(10, 1000, key, value), (11, 5000, None, None), (12, -1, empty, empty)]);
        assert_eq!(records[0].headers.iter().collect::<Vec<_>>(), [("a", Some(&b"1"[..])), ("a", None)]);
        assert_eq!(records[1].headers.iter().count(), 0);
    }
}

#[test]
fn the_layout_is_kafkas() {
    let mut builder = BatchBuilder::new();
    builder.push(258, None, Some(b"hi"), &[]);
    let batch = builder.finish(Compression::None, Origin::NONE);
    let time = [0, 0, 0, 0, 0, 0, 1, 2];
    let covered = [&[0; 6][..], &time, &time, &[0xff; 14], &[0, 0, 0, 1], &[16, 0, 0, 0, 1, 4, b'h', b'i', 0]].concat();
    let bitwise_crc32c = !covered
        .iter()
        .fold(!0u32, |sum, byte| (0..8).fold(sum ^ u32::from(*byte), |sum, _| (sum >> 1) ^ (0x82f6_3b78 * (sum & 1))));
    assert_eq!(batch, [&[0; 11][..], &[58], &[0xff; 4], &[2], &bitwise_crc32c.to_be_bytes(), &covered].concat());
}

#[test]
fn a_batch_with_a_valid_checksum_is_still_refused_for_each_fault() {
    let cases: [(usize, &[u8], &str); 10] = [
        (16, &[1], "format version 1"),
        (8, &[0, 0, 0, 1], "impossible length"),
        (8, &[0, 1, 0, 0], "cut short"),
        (22, &[0x20], "control"),
        (22, &[0x10], "transactions"),
        (22, &[0x08], "only a broker"),
        (22, &[0x01], "codec 1"),
        (26, &[5], "record count"),
        (42, &[0], "max timestamp"),
        (65, &[2], "not consecutive"),
    ];
    for (position, bytes, fault) in cases {
        let refusal = validate(&altered(position, bytes)).unwrap_err();
        assert!(refusal.message.contains(fault), "{refusal} should mention {fault}");
    }
    let two = [sample(Compression::None), sample(Compression::None)].concat();
    assert_eq!(validate(&two).unwrap_err().code, ErrorCode::INVALID_RECORD);
}

#[test]
fn a_flipped_byte_fails_the_checksum() {
    let batch = sample(Compression::None);
    for position in 17..batch.len() {
        let mut damaged = batch.clone();
        damaged[position] ^= 1;
        assert_eq!(verify(&damaged), Err(BatchError::BadChecksum), "byte {position}");
    }
}

#[test]
fn whatever_passes_validation_can_be_read() {
    let mut random = fastrand::Rng::with_seed(1);
    let mut refused = 0;
    for _ in 0..5000 {
        let mut batch = sample(if random.bool() { Compression::None } else { Compression::Zstd });
        let position = random.usize(..batch.len());
        batch[position] = random.u8(..);
        seal(&mut batch, ORIGIN);
        let read = Records::new(&batch.clone().freeze()).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        match validate(&batch) {
            Ok(header) => assert_eq!(read.unwrap().len(), header.record_count as usize),
            Err(_) => refused += 1,
        }
    }
    assert!(refused > 500);
}

#[test]
fn inflation_is_bounded_and_needs_no_declared_size() {
    let streamed = |records: &[u8]| with_zstd_records(&zstd::encode_all(records, 1).unwrap());
    assert_eq!(validate(&streamed(&sample(Compression::None)[HEADER_BYTES..])).unwrap().record_count, 3);
    assert_eq!(validate(&streamed(&vec![0; MAX_INFLATED_BYTES + 1])), Err(BatchError::BadCompression.into()));
}

#[test]
fn a_run_splits_into_batches_and_reports_a_torn_end() {
    let (first, second) = (sample(Compression::None), sample(Compression::Zstd));
    let run = Bytes::from([&first[..], &second[..], &first[..70]].concat());
    let batches: Vec<_> = split(run).map(|batch| batch.map(|(_, bytes)| bytes)).collect();
    let torn = BatchError::Truncated { needed: first.len(), present: 70 };
    assert_eq!(batches, [Ok(first.freeze()), Ok(second.freeze()), Err(torn)]);
}

#[test]
fn sequences_wrap_to_zero() {
    assert_eq!([1, 2, 3].map(|records| sequence_after(i32::MAX - 1, records)), [i32::MAX, 0, 1]);
}
