//! Record batches in every codec, on each path that reads them: the leader's, the consumer's, the cleaner's and the
//! coordinators'.

use std::sync::LazyLock;
use std::time::Instant;

use bytes::Bytes;
use millrace::config::Config;
use millrace::group::{Coordinator, Now};
use millrace::txn;
use millrace_wire::batch::{self, BatchBuilder, BatchHeader, Compression, Origin, Record, Records, Rules};
use millrace_wire::kafka::{
    GroupKey, GroupTopic, GroupValue, MemberValue, OffsetKey, OffsetValue, TransactionKey, TransactionValue,
    encode_flexible, encode_versioned,
};

use super::Target;

pub const TARGET: Target = Target { seeds, check };

const LENGTH_AT: usize = 8;
const LENGTH_END: usize = 12;

fn seeds() -> Vec<Vec<u8>> {
    let offset = encode_versioned(1, &OffsetKey { group: "readers".into(), topic: "events".into(), partition: 2 });
    let group = encode_versioned(2, &GroupKey { group: "readers".into() });
    let member = MemberValue { member_id: "m".into(), session_timeout_ms: 6000, ..Default::default() };
    let state = GroupValue { leader: Some("m".into()), members: vec![member], ..Default::default() };
    let (committed, state) = (OffsetValue::default().encode(), encode_versioned(3, &state));
    let id = encode_versioned(0, &TransactionKey { transactional_id: "payments".into() });
    let topics = Some(vec![GroupTopic { name: "events".into(), partitions: vec![2] }]);
    let prepared = encode_flexible(1, &TransactionValue { status: 2, topics, ..Default::default() });
    let build = |codec| {
        let mut builder = BatchBuilder::new();
        builder.push(5, Some(&offset[..]), Some(&committed[..]), &[("name", Some(&[b'v'; 90][..])), ("null", None)]);
        builder.push(9, Some(&group[..]), Some(&state[..]), &[]);
        builder.push(7, Some(&offset[..]), None, &[]);
        builder.push(8, Some(&id[..]), Some(&prepared[..]), &[]);
        builder.finish(codec, Origin::NONE).to_vec()
    };
    Compression::ALL.map(build).into()
}

/// Gives each whole batch of a run the checksum that it should have.
pub fn reseal(mut run: &mut [u8]) {
    while let Ok(BatchHeader { size, producer_id, producer_epoch, base_sequence, .. }) = BatchHeader::parse_whole(run) {
        let (first, rest) = run.split_at_mut(size);
        batch::seal(first, Origin { producer_id, producer_epoch, base_sequence });
        run = rest;
    }
}

fn check(input: &[u8]) -> bool {
    batch::split(Bytes::copy_from_slice(input)).for_each(drop);
    let mut bytes = input.to_vec();
    if let Some(length) = bytes.get_mut(LENGTH_AT..LENGTH_END) {
        length.copy_from_slice(&((input.len() - LENGTH_END) as u32).to_be_bytes());
    }
    reseal(&mut bytes);
    let accepted = batch::validate(&mut bytes, Rules::default());
    let bytes = Bytes::from(bytes);
    let (records, mut keep) = (read(&bytes), false);
    let retained = batch::retain(&bytes, |_| {
        keep = !keep;
        keep
    });
    replay(bytes.clone());

    let Ok(header) = accepted else { return false };
    let (records, retained) = (records.expect("consumers can read what a leader accepts"), retained.unwrap());
    assert_eq!(batch::verify(&bytes), Ok(header));
    assert_eq!(records.len(), header.record_count as usize);
    assert_eq!(records.iter().map(|record| record.timestamp).max(), Some(header.max_timestamp));
    assert_eq!(batch::verify(&retained).unwrap().next_offset(), header.next_offset());
    assert_eq!(read(&retained), Some(records.into_iter().step_by(2).collect()));
    true
}

fn read(batch: &Bytes) -> Option<Vec<Record>> {
    let records: Vec<_> = Records::new(batch).ok()?.collect::<Result<_, _>>().ok()?;
    records.iter().flat_map(|record| record.headers.iter()).for_each(drop);
    Some(records)
}

fn replay(batch: Bytes) {
    static CONFIG: LazyLock<Config> = LazyLock::new(Config::default);
    let (mut groups, now) = (Coordinator::new(CONFIG.groups, 1 << 20, 0), Now { instant: Instant::now(), unix_ms: 1 });
    if groups.replay(batch.clone(), now).is_ok() {
        groups.start(now);
    }
    let mut transactions = txn::Coordinator::new(CONFIG.transactions, 1 << 20, Default::default());
    if transactions.replay(batch, now).is_ok() {
        transactions.start(now);
        transactions.handle_time(now);
        transactions.poll_markers(&|_| None, now);
    }
}
