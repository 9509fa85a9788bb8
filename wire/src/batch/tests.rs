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

fn check(batch: &[u8]) -> Result<BatchHeader, Refusal> {
    validate(&mut batch.to_vec(), Rules::default())
}

fn read(batch: &Bytes) -> Vec<Record> {
    Records::new(batch).unwrap().map(Result::unwrap).collect()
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
    for compression in Compression::ALL {
        let mut batch = sample(compression);
        stamp(&mut batch, Offset(10), LeaderEpoch(3));
        let header = check(&batch).unwrap();
        assert_eq!(header.compression(), Ok(compression));
        assert_eq!((header.next_offset(), header.leader_epoch), (Offset(13), LeaderEpoch(3)));
        assert_eq!((header.producer_id, header.last_sequence(), header.max_timestamp), (ProducerId(7), 42, 5000));

        let records = read(&batch.freeze());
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
fn a_marker_has_kafkas_layout() {
    let (Origin { producer_id, producer_epoch, .. }, coordinator_epoch) = (ORIGIN, crate::CoordinatorEpoch(258));
    for committed in [false, true] {
        let marker = Marker { producer_id, producer_epoch, coordinator_epoch, committed };
        let batch = marker.batch(5);
        let header = verify(&batch).unwrap();
        assert_eq!((header.attributes, header.base_sequence, header.record_count), (0x30, -1, 1));
        assert_eq!(batch[HEADER_BYTES..], [32, 0, 0, 0, 8, 0, 0, 0, committed.into(), 12, 0, 0, 0, 0, 1, 2, 0]);
        assert_eq!(Marker::parse(&batch), Some(marker));
        assert!((0..batch.len()).all(|length| Marker::parse(&batch[..length]).is_none()));
    }
    assert_eq!((Marker::parse(&sample(Compression::None)), Marker::parse(&altered(22, &[0x30]))), (None, None));
}

#[test]
fn a_transactional_batch_needs_a_producer() {
    let mut batch = altered(22, &[0x10]);
    assert!(check(&batch).unwrap().is_transactional());
    seal(&mut batch, Origin::NONE);
    assert!(check(&batch).unwrap_err().to_string().contains("no producer id"));
}

#[test]
fn a_batch_with_a_valid_checksum_is_still_refused_for_each_fault() {
    let cases: [(usize, &[u8], &str); 10] = [
        (16, &[1], "format version 1"),
        (8, &[0, 0, 0, 1], "impossible length"),
        (8, &[0, 1, 0, 0], "cut short"),
        (22, &[0x20], "control"),
        (22, &[0x30], "control"),
        (22, &[0x08], "only a broker"),
        (22, &[0x05], "codec 5"),
        (26, &[5], "record count"),
        (22, &[0x01], "not valid gzip"),
        (65, &[2], "not consecutive"),
    ];
    for (position, bytes, fault) in cases {
        let refusal = check(&altered(position, bytes)).unwrap_err();
        assert!(refusal.message.contains(fault), "{refusal} should mention {fault}");
    }
    let two = [sample(Compression::None), sample(Compression::None)].concat();
    assert_eq!(check(&two).unwrap_err().code, ErrorCode::INVALID_RECORD);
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
        let mut batch = sample(random.choice(Compression::ALL).unwrap());
        let position = random.usize(..batch.len());
        batch[position] = random.u8(..);
        seal(&mut batch, ORIGIN);
        let read = Records::new(&batch.clone().freeze()).and_then(Iterator::collect::<Result<Vec<_>, _>>);
        match check(&batch) {
            Ok(header) => assert_eq!(read.unwrap().len(), header.record_count as usize),
            Err(_) => refused += 1,
        }
    }
    assert!(refused > 500);
}

#[test]
fn inflation_is_bounded_and_needs_no_declared_size() {
    let streamed = |records: &[u8]| with_zstd_records(&zstd::encode_all(records, 1).unwrap());
    assert_eq!(check(&streamed(&sample(Compression::None)[HEADER_BYTES..])).unwrap().record_count, 3);
    assert_eq!(
        check(&streamed(&vec![0; MAX_INFLATED_BYTES + 1])),
        Err(BatchError::BadCompression(Compression::Zstd).into())
    );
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

#[test]
fn a_wrong_max_timestamp_is_put_right() {
    let mut batch = altered(35, &(-1i64).to_be_bytes());
    let header = validate(&mut batch, Rules::default()).unwrap();
    assert_eq!((verify(&batch), header.max_timestamp), (Ok(header), 5000));
    assert_eq!(batch, sample(Compression::None));
}

#[test]
fn a_topics_rules_refuse_missing_keys_and_distant_timestamps() {
    for compression in Compression::ALL {
        let judge = |keys_required, timestamps| validate(&mut sample(compression), Rules { keys_required, timestamps });
        assert_eq!(judge(false, 1000..=5000).unwrap().record_count, 3);
        for (refused, code, cause) in [
            (judge(true, 1000..=5000), ErrorCode::INVALID_RECORD, "no key"),
            (judge(false, 1001..=5000), ErrorCode::INVALID_TIMESTAMP, "message.timestamp.before.max.ms"),
            (judge(false, 1000..=4999), ErrorCode::INVALID_TIMESTAMP, "message.timestamp.after.max.ms"),
        ] {
            let refusal = refused.unwrap_err();
            assert!(refusal.code == code && refusal.message.contains(cause), "{refusal}");
        }
    }
}

#[test]
fn the_append_time_is_every_records_timestamp() {
    for compression in Compression::ALL {
        let mut batch = sample(compression);
        stamp_append_time(&mut batch, 77);
        assert_eq!(verify(&batch).unwrap().compression(), Ok(compression));
        assert!(read(&batch.freeze()).iter().map(|record| record.timestamp).eq([77; 3]));
    }
}

#[test]
fn any_choice_of_records_can_be_retained() {
    for (compression, append_time) in Compression::ALL.into_iter().flat_map(|codec| [(codec, false), (codec, true)]) {
        let mut batch = sample(compression);
        stamp(&mut batch, Offset(8), LeaderEpoch(3));
        if append_time {
            stamp_append_time(&mut batch, 77);
        }
        let (old, batch) = (verify(&batch).unwrap(), batch.freeze());
        for choice in 0..8 {
            let keep = |record: &Record| choice >> (record.offset.0 - 8) & 1 == 1;
            let wanted: Vec<_> = read(&batch).into_iter().filter(keep).collect();
            let retained = retain(&batch, keep).unwrap();
            assert_eq!(read(&retained), wanted);
            let new = verify(&retained).unwrap();
            let expected = BatchHeader {
                size: retained.len(),
                checksum: new.checksum,
                attributes: if wanted.is_empty() { old.attributes & !7 } else { old.attributes },
                max_timestamp: wanted.iter().map(|record| record.timestamp).max().unwrap_or(old.max_timestamp),
                record_count: wanted.len() as i32,
                ..old
            };
            assert_eq!(new, expected);
            assert_eq!(retain(&retained, |_| false).unwrap().len(), HEADER_BYTES);
        }
    }
}
