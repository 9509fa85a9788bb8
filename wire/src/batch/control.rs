//! The markers that end transactions, and which batches they hide from a reader.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use bytes::{Buf, BufMut, BytesMut};

use super::record::RawRecord;
use super::{BatchBuilder, BatchHeader, Compression, HEADER_BYTES, Origin, header};
use crate::client::AbortedTransaction;
use crate::{CoordinatorEpoch, ProducerEpoch, ProducerId};

const VERSION: i16 = 0;
const ABORT: i16 = 0;
const COMMIT: i16 = 1;

/// Ends a producer's transaction on one partition. It is a control batch of one record, and takes up an offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Marker {
    pub producer_id: ProducerId,
    pub producer_epoch: ProducerEpoch,
    pub coordinator_epoch: CoordinatorEpoch,
    pub committed: bool,
}

impl Marker {
    pub fn batch(self, timestamp: i64) -> BytesMut {
        let Self { producer_id, producer_epoch, coordinator_epoch, committed } = self;
        let (mut key, mut value) = (Vec::new(), Vec::new());
        key.put_i16(VERSION);
        key.put_i16(if committed { COMMIT } else { ABORT });
        value.put_i16(VERSION);
        value.put_i32(coordinator_epoch.0);
        let mut builder = BatchBuilder::new();
        builder.push(timestamp, Some(&key), Some(&value), &[]);
        header::set_control(builder.header());
        builder.finish(Compression::None, Origin { producer_id, producer_epoch, ..Origin::NONE })
    }

    /// None for any other batch, and for a marker that compaction has emptied.
    pub fn parse(batch: &[u8]) -> Option<Self> {
        let header = BatchHeader::parse_whole(batch).ok().filter(BatchHeader::is_control)?;
        let record = RawRecord::read(&mut &batch[HEADER_BYTES..header.size])?;
        // Each starts with a version. Later ones only add fields.
        let (mut key, mut value) = (record.key?.get(2..)?, record.value?.get(2..)?);
        let kind = key.try_get_i16().ok().filter(|kind| [ABORT, COMMIT].contains(kind))?;
        Some(Self {
            producer_id: header.producer_id,
            producer_epoch: header.producer_epoch,
            coordinator_epoch: CoordinatorEpoch(value.try_get_i32().ok()?),
            committed: kind == COMMIT,
        })
    }
}

/// Picks the batches of one fetch that its reader may see.
#[derive(Clone, Debug, Default)]
pub struct Visibility {
    /// Those that start after the batches so far, the next one last.
    ahead: Vec<AbortedTransaction>,
    aborting: BTreeSet<ProducerId>,
}

impl Visibility {
    pub fn new(mut aborted: Vec<AbortedTransaction>) -> Self {
        aborted.sort_unstable_by_key(|transaction| Reverse(transaction.first_offset));
        Self { ahead: aborted, aborting: BTreeSet::new() }
    }

    /// Must be asked about every batch, in order. Control batches and aborted records are hidden.
    pub fn shows(&mut self, header: &BatchHeader, batch: &[u8]) -> bool {
        while let Some(begun) = self.ahead.pop_if(|next| next.first_offset <= header.last_offset()) {
            self.aborting.insert(begun.producer_id);
        }
        if header.is_control() {
            if Marker::parse(batch).is_some_and(|marker| !marker.committed) {
                self.aborting.remove(&header.producer_id);
            }
            return false;
        }
        !(header.is_transactional() && self.aborting.contains(&header.producer_id))
    }
}
