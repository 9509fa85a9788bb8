//! What replicas do about a disk that is full, and about damage in a log.

use millrace_wire::group::OFFSETS_TOPIC;
use millrace_wire::peer::IsrProposal;
use millrace_wire::txn::TRANSACTIONS_TOPIC;
use millrace_wire::{BrokerId, PartitionId};

use super::replicas::{Replica, Replicas};
use super::{Output, ReplicaLog};

/// Nobody can read on unless coordinators write a little, so their topics live on what a full disk has left.
pub(super) fn needs_room(topic: &str) -> bool {
    topic != OFFSETS_TOPIC && topic != TRANSACTIONS_TOPIC
}

impl<L: ReplicaLog> Replica<L> {
    /// Whether it may give up records: the controller cannot elect it, and no leader can propose it on the strength of
    /// what it has reported, since it has not followed in this epoch.
    pub(super) fn may_discard(&self, me: BrokerId) -> bool {
        let state = &self.state;
        state.leader != BrokerId::NONE
            && state.leader_epoch > self.served_epoch
            && !state.isr.contains(&me)
            && !state.elr.contains(&me)
    }
}

impl<L: ReplicaLog> Replicas<L> {
    /// While the disk is full, leaders refuse batches and followers drop them, and so fall out of the ISR. Followers
    /// go on listening, because they free space by deleting what their leader has.
    pub fn handle_disk_full(&mut self, is_full: bool) {
        if std::mem::replace(&mut self.disk_full, is_full) && !is_full {
            let behind = self.sources.iter().filter(|(_, source)| source.has_dropped).map(|(&stream, _)| stream);
            for stream in behind.collect::<Vec<_>>() {
                self.outputs.push_back(Output::Close(stream));
                self.redial_source(stream);
            }
        }
    }

    /// The replica asks to be left out, if another is in sync. It serves until then, and for good if none ever is.
    pub fn handle_damaged(&mut self, id: PartitionId) {
        if let Some(Replica { state, log, truncating: false, .. }) = self.replicas.get(&id)
            && log.is_damaged()
            && self.has_other_in_sync(id)
        {
            let (leader_epoch, partition_epoch) = (state.leader_epoch, state.partition_epoch);
            let resignation = IsrProposal { partition: id, leader_epoch, partition_epoch, isr: Vec::new() };
            self.outputs.push_back(Output::ProposeIsr(resignation));
        }
    }

    /// Its log is about to be shorter than it looks.
    pub fn is_truncating(&self, id: PartitionId) -> bool {
        self.replicas.get(&id).is_some_and(|replica| replica.truncating)
    }
}
