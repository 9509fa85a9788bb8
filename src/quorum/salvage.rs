//! What is left of a quorum that has lost its majority, and how a new one begins from that.

use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use millrace_wire::quorum::{OnDisk, RaftMember, SessionId, StoredRecord, TreeOp, pack, unpack};
use millrace_wire::{BrokerId, ClusterId, Endpoint, Revision};

use super::mirror::Mirror;
use super::{Op, OpError, Stored, Tree, is_within};
use crate::runtime::disk::{self, SmallFile};

const EXPORT: SmallFile = SmallFile { kind: "quorum-export", version: 1 };

pub(super) fn export(mirror: &Mirror, omitted: &str) -> Vec<u8> {
    let mut record = record(mirror, 1);
    record.snapshot.iter_mut().for_each(|snapshot| snapshot.nodes.retain(|node| !is_within(&node.path, omitted)));
    EXPORT.encode(&pack(&OnDisk::Record(record)))
}

fn record(mirror: &Mirror, raft_id: u64) -> StoredRecord {
    let (term, commit, snapshot) = (mirror.term, mirror.tree.revision().0, Some(mirror.to_snapshot()));
    StoredRecord { raft_id, term, commit, snapshot, first_index: commit + 1, ..StoredRecord::default() }
}

pub struct Salvage(Mirror);

impl Salvage {
    /// A cluster of which only the id is known.
    pub fn nothing(cluster_id: ClusterId) -> Self {
        let mut mirror = Mirror::default();
        mirror.cluster_id = cluster_id;
        Self(mirror)
    }

    /// Takes the whole log: the voters that are gone may have committed more of it than this one knew.
    pub fn from_stored(Stored(stored): Stored) -> Option<Self> {
        let mut mirror = Mirror::from_snapshot(stored.snapshot?);
        stored.entries.iter().for_each(|entry| _ = mirror.apply(entry));
        mirror.term = mirror.term.max(stored.term);
        Some(Self(mirror))
    }

    /// `path` is for the error.
    pub fn from_export(path: &Path, contents: &[u8]) -> io::Result<Self> {
        let damaged = |reason| disk::damaged(path, reason);
        let OnDisk::Record(record) = unpack(EXPORT.decode(path, contents)?).map_err(|_| damaged("it is malformed"))?;
        let mut stored = Stored::new(0);
        stored.apply(record).map_err(damaged)?;
        Self::from_stored(stored).ok_or_else(|| damaged("it holds no snapshot"))
    }

    pub fn cluster_id(&self) -> ClusterId {
        self.0.cluster_id
    }

    pub fn term(&self) -> u64 {
        self.0.term
    }

    pub fn tree(&self) -> &Tree {
        &self.0.tree
    }

    /// Where each broker that may be running was last known to be.
    pub fn peers(&self) -> BTreeMap<BrokerId, Endpoint> {
        let Mirror { strays, voters, sessions, .. } = &self.0;
        let running = sessions.iter().map(|(broker, session)| (broker, &session.opened_by.endpoint));
        strays.iter().chain(voters).chain(running).map(|(broker, endpoint)| (*broker, endpoint.clone())).collect()
    }

    /// The state of a quorum whose only voter is `survivor`, with no sessions, and with `ops` applied.
    ///
    /// `term` and `revision` must be beyond any that the old quorum reached. That is what makes its brokers give up
    /// their own state for this one.
    pub fn refound(
        self,
        (survivor, endpoint): (BrokerId, Endpoint),
        raft_id: u64,
        (term, revision): (u64, Revision),
        ops: Vec<Op>,
    ) -> Result<StoredRecord, OpError> {
        let mut mirror = self.0;
        (mirror.term, mirror.tree.revision) = (term, revision);
        mirror.strays.append(&mut mirror.voters);
        for (broker, session) in std::mem::take(&mut mirror.sessions) {
            mirror.tree.remove_ephemerals(session.id);
            mirror.strays.insert(broker, session.opened_by.endpoint);
        }
        mirror.strays.remove(&survivor);
        mirror.voters.insert(survivor, endpoint);
        mirror.members = vec![RaftMember { broker: survivor, raft_id, learner: false }];
        mirror.tree.write(ops.into_iter().map(TreeOp::from).collect(), SessionId::NONE).map_err(|(_, error)| error)?;
        Ok(record(&mirror, raft_id))
    }
}
