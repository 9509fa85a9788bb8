use millrace_wire::batch::{BatchBuilder, Compression, Origin};

use super::*;

#[test]
fn nothing_is_acknowledged_or_shown_before_it_is_committed() {
    let (mut desk, mut member) = (Desk::new(), stranger());
    let token = desk.join(&member);
    let listed = desk.joined(token, &mut member).members;
    desk.is_slow = true;
    let tokens =
        [desk.sync(&member, &listed), desk.send(Request::Commit(commit(&member, "a", 5))), desk.send(fetch("a"))];
    assert_eq!(tokens.map(|token| desk.is_waiting(token)), [true; 3]);
    assert_eq!(desk.heartbeat(&member), Ok(()));
    desk.commit_batches();
    assert_eq!((tokens.map(|token| desk.is_waiting(token)), desk.log.len()), ([false; 3], 1));
}

#[test]
fn a_log_that_cannot_commit_fails_requests_and_keeps_members() {
    let mut desk = Desk::new();
    let [member] = desk.form([stranger()]);
    desk.is_slow = true;
    let token = desk.send(Request::Commit(commit(&member, "a", 5)));
    desk.coordinator.handle_stalled("too few replicas");
    let unavailable = Err(ErrorCode::COORDINATOR_NOT_AVAILABLE);
    assert_eq!(desk.take::<OffsetCommitResponse>(token).map(drop), unavailable);
    assert_eq!(desk.call::<OffsetFetchResponse>(fetch("a")).map(drop), unavailable);
    assert_eq!((desk.commit(&member, "a", 6), desk.heartbeat(&member)), (unavailable, Ok(())));
    desk.commit_batches();
    assert_eq!(desk.offset("a"), 5);
}

#[test]
fn a_group_goes_on_under_a_new_coordinator_with_fresh_sessions() {
    let mut desk = Desk::new();
    let [survivor, _] = desk.form([stranger(), instance("two")]);
    let before = desk.describe();
    desk.pass(SESSION_MS - 1);
    desk.fail_over();
    desk.pass(SESSION_MS - 1);
    assert_eq!((desk.describe(), desk.heartbeat(&survivor)), (before, Ok(())));
    desk.pass(1);
    assert_eq!(desk.heartbeat(&survivor), Err(ErrorCode::REBALANCE_IN_PROGRESS));
}

#[test]
fn a_static_member_that_restarts_in_a_rebalance_is_not_fenced_by_the_next_coordinator() {
    let mut desk = Desk::new();
    let ([leader, _], mut new) = (desk.form([stranger(), instance("two")]), instance("two"));
    desk.join(&leader);
    let token = desk.join(&new);
    desk.joined(token, &mut new);
    desk.fail_over();
    assert_eq!(desk.heartbeat(&new), Err(ErrorCode::ILLEGAL_GENERATION));
}

#[test]
fn a_replay_skips_unknown_kinds_of_record_and_stops_at_one_that_it_cannot_read() {
    let replay = |key: &[u8], value: &[u8]| {
        let (mut builder, mut desk) = (BatchBuilder::new(), Desk::new());
        builder.push(0, Some(key), Some(value), &[]);
        desk.coordinator.replay(builder.finish(Compression::None, Origin::NONE).freeze(), desk.now)
    };
    assert!(replay(b"\0\x63", b"anything").is_ok());
    assert!(matches!(replay(b"\0\x02\0\x01g", b"\0\x63"), Err(BadRecord::Version(99))));
    assert!(matches!(replay(b"\0\x02\0\x01g", b"\0\x03\0"), Err(BadRecord::Malformed(_))));
}

/// Clients that do anything at any time, under a coordinator that is often replaced.
#[test]
fn live_state_and_replay_agree_and_every_request_is_answered() {
    let all = || {
        Request::Fetch(OffsetFetchRequest {
            group: GROUP.into(),
            topics: Vec::new(),
            all_topics: true,
            require_stable: false,
        })
    };
    let (mut commits, mut stable) = (0, 0);
    for seed in 0..40 {
        let (mut random, mut desk) = (fastrand::Rng::with_seed(seed), Desk::new());
        let fresh = [stranger(), stranger(), instance("one"), instance("one")];
        let (mut members, mut joins, mut awaited) = (fresh.clone(), BTreeMap::new(), Vec::new());
        for step in 0..400 {
            let (index, topic) = (random.usize(..members.len()), ["a", "b"][random.usize(..2)]);
            let member = members[index].clone();
            match random.u8(..32) {
                0..10 => _ = joins.insert(desk.join(&member), index),
                10..16 => awaited.push(desk.sync(&member, &[])),
                16..24 => commits += usize::from(desk.commit(&member, topic, step).is_ok()),
                24 => _ = desk.leave(&member),
                25 => members[index] = fresh[index].clone(),
                26 => awaited.push(desk.send(Request::Delete(GROUP.into()))),
                27 => desk.change_topics(|topics| _ = topics.insert(topic.into(), TopicId(10 + step as u128))),
                28..31 => desk.pass(random.u64(..SESSION_MS)),
                _ => {
                    let (offsets, group) = (desk.call::<OffsetFetchResponse>(all()), desk.describe());
                    desk.fail_over();
                    (joins, awaited) = Default::default();
                    assert_eq!(desk.call(all()), offsets, "seed {seed}");
                    stable += usize::from(group.state == "Stable");
                    assert!(group.state != "Stable" || desk.describe() == group, "seed {seed}");
                }
            }
            joins.retain(|token, &mut index| {
                match desk.answers.remove(token) {
                    None => return true,
                    Some(Ok(Response::JoinGroup(JoinGroupResponse { member_id, generation, .. }))) => {
                        members[index] = Membership { member_id, generation, ..fresh[index].clone() };
                    }
                    Some(_) => members[index] = fresh[index].clone(),
                }
                false
            });
        }
        desk.pass(2 * RETENTION_MS);
        assert!(joins.keys().chain(&awaited).all(|&token| !desk.is_waiting(token)), "seed {seed}");
        assert_eq!((desk.coordinator.list().count(), desk.coordinator.memory_bytes()), (0, 0), "seed {seed}");
    }
    assert!(commits > 200 && stable > 10, "{commits} commits, {stable} stable groups replayed");
}
