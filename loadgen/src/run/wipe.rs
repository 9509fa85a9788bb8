//! When a cluster can spare a broker's disk, and when it has made up for one.

use std::time::Duration;

use millrace_client::Admin;

use super::victim::partitions;

/// A wiped broker that is slower than this to fetch its records again counts as stuck.
const SLOWEST_BYTES_PER_S: u64 = 5_000_000;

pub(super) fn time_to_refill(bytes: u64) -> Duration {
    Duration::from_secs(bytes / SLOWEST_BYTES_PER_S)
}

/// Whether every copy is in place: of the internal topics too, and of the quorum's log. `lost_raft_id` went with a
/// wiped disk, and looks like any other voter until the leader replaces it.
pub(super) async fn are_all_copies_whole(admin: &Admin, lost_raft_id: Option<u64>) -> bool {
    let (Ok(view), Ok(quorum)) = (admin.metadata().await, admin.describe_quorum().await) else { return false };
    partitions(&view).all(|it| it.isr.len() == it.replicas.len())
        && quorum.members.iter().all(|member| !member.learner && Some(member.raft_id) != lost_raft_id)
}
