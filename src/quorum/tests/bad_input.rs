//! Messages that no correct peer sends. They may wreck the quorum's state, but must not bring a broker down.

use millrace_wire::quorum::{QuorumMessage, RaftMessage, pack, unpack};

use super::cluster::{Cluster, id};
use super::{ms, seeds, set};

/// Real messages of every kind, and a cluster that understands their Raft ids.
fn traffic(seed: u64) -> (Cluster, Vec<(usize, usize, QuorumMessage)>) {
    let mut cluster = Cluster::new(3, 4, seed);
    cluster.recorded = Some(Vec::new());
    cluster.start_all();
    cluster.wipe(0);
    cluster.start_all();
    for value in 0..25 {
        cluster.write(3, vec![set("/a", value)]).unwrap();
    }
    let recorded = cluster.recorded.take().unwrap();
    (cluster, recorded)
}

fn garble(message: &mut RaftMessage, random: &mut fastrand::Rng) {
    let RaftMessage { term, index, log_term, commit, reject_hint, read_round, entries, snapshot, .. } = message;
    let mut numbers = vec![term, index, log_term, commit, reject_hint, read_round];
    numbers.extend(entries.iter_mut().map(|entry| &mut entry.term));
    numbers.extend(snapshot.iter_mut().flat_map(|snapshot| [&mut snapshot.term, &mut snapshot.revision.0]));
    for number in numbers {
        *number = match random.u8(..24) {
            0 => 0,
            1 => u64::MAX,
            2 => random.u64(..60),
            3 | 4 => number.saturating_add(1),
            5 => number.saturating_sub(1),
            _ => *number,
        };
    }
    message.reject ^= random.u8(..8) == 0;
    if random.u8(..3) == 0 {
        message.kind = random.u8(..11);
    }
}

#[test]
fn no_message_makes_a_broker_panic() {
    for seed in seeds() {
        let (mut cluster, recorded) = traffic(seed);
        let mut random = fastrand::Rng::with_seed(seed);
        cluster.checks_agreement = false;
        let mut delivered = 0;
        for _ in 0..3000 {
            let (from, to, mut message) = random.choice(&recorded).unwrap().clone();
            if let (QuorumMessage::Raft(raft), true) = (&mut message, random.u8(..4) > 0) {
                raft.term = cluster.quorum(to).status().term;
                garble(raft, &mut random);
            } else {
                let mut bytes = pack(&message).to_vec();
                let position = random.usize(..bytes.len());
                bytes[position] ^= 1 << random.u8(..8);
                let Ok(damaged) = unpack(&bytes) else { continue };
                message = damaged;
            }
            let now = cluster.now;
            cluster.call(to, |quorum| quorum.handle_message(id(from), message, now));
            cluster.run_for(ms(random.u64(..3)));
            delivered += 1;
        }
        assert!(delivered > 1000);
    }
}

#[test]
fn a_heartbeat_that_commits_beyond_the_log_is_ignored() {
    let (mut cluster, recorded) = traffic(0);
    let heartbeat = recorded.into_iter().rev().find_map(|(from, to, message)| match message {
        QuorumMessage::Raft(raft) if raft.kind == 3 => Some((from, to, RaftMessage { commit: 1000, ..raft })),
        _ => None,
    });
    let ((from, to, heartbeat), now) = (heartbeat.unwrap(), cluster.now);
    cluster.call(to, |quorum| quorum.handle_message(id(from), heartbeat.into(), now));
    assert!(cluster.write(to, vec![set("/a", 0)]).unwrap().0 < 1000);
}
