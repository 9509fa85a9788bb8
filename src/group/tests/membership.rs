use millrace_wire::consumer_protocol::{self, Assignment};

use super::*;

const REBALANCING: Result<(), ErrorCode> = Err(ErrorCode::REBALANCE_IN_PROGRESS);
const UNKNOWN: Result<(), ErrorCode> = Err(ErrorCode::UNKNOWN_MEMBER_ID);
const FENCED: Result<(), ErrorCode> = Err(ErrorCode::FENCED_INSTANCE_ID);

#[test]
fn the_first_member_leads_and_a_rebalance_ends_with_the_last_join() {
    let mut desk = Desk::new();
    let ([mut first], mut second) = (desk.form([stranger()]), stranger());
    let newcomer = desk.join(&second);
    assert!(desk.is_waiting(newcomer));
    assert_eq!(desk.heartbeat(&first), REBALANCING);

    let rejoined = desk.join(&first);
    let (led, followed) = (desk.joined(rejoined, &mut first), desk.joined(newcomer, &mut second));
    assert_eq!((&followed.leader, followed.generation), (&first.member_id, 2));
    assert_eq!((led.members.len(), followed.members.len()), (2, 0));
    let waiting = desk.sync(&second, &[]);
    assert!(desk.is_waiting(waiting));
    desk.sync(&first, &led.members);
    assert_eq!(desk.take::<SyncGroupResponse>(waiting).unwrap().assignment, second.member_id);
    assert_eq!(desk.describe().state, "Stable");
}

#[test]
fn an_empty_group_waits_for_newcomers_until_none_has_come_for_the_initial_delay() {
    let mut desk = Desk::with(|settings| settings.initial_rebalance_delay = Duration::from_secs(3));
    let first = desk.join(&stranger());
    desk.pass(2000);
    desk.join(&stranger());
    desk.pass(2999);
    assert!(desk.is_waiting(first));
    desk.pass(1);
    assert_eq!(desk.joined(first, &mut stranger()).members.len(), 2);
}

#[test]
fn a_member_that_leaves_or_falls_silent_starts_a_rebalance() {
    let mut desk = Desk::new();
    let mut members = desk.form([stranger(), stranger(), stranger()]);
    assert_eq!(desk.leave(&members[0]), ErrorCode::NONE);
    assert_eq!((desk.heartbeat(&members[0]), desk.heartbeat(&members[1])), (UNKNOWN, REBALANCING));
    desk.rebalance(&mut members[1..]);

    desk.pass(SESSION_MS - 1);
    assert_eq!(desk.heartbeat(&members[2]), Ok(()));
    desk.pass(1);
    assert_eq!((desk.heartbeat(&members[1]), desk.heartbeat(&members[2])), (UNKNOWN, REBALANCING));
}

#[test]
fn a_new_subscription_or_the_leaders_join_starts_a_rebalance_and_a_repeated_join_does_not() {
    let mut desk = Desk::new();
    let mut members = desk.form([stranger(), stranger()]);
    let repeated = desk.join(&members[1]);
    assert_eq!(desk.joined(repeated, &mut members[1]).generation, 2);
    assert_eq!(desk.heartbeat(&members[0]), Ok(()));

    let replaced = desk.join(&members[0]);
    assert_eq!(desk.heartbeat(&members[1]), REBALANCING);
    desk.join(&members[0]);
    assert_eq!(desk.take::<JoinGroupResponse>(replaced).map(drop), REBALANCING);

    let mut desk = Desk::new();
    let [leader, follower] = desk.form([stranger(), stranger()]);
    desk.send(join(&follower, |request| request.protocols = vec![protocol("range", "b")]));
    assert_eq!(desk.heartbeat(&leader), REBALANCING);
}

#[test]
fn abandoned_joiners_do_not_block_a_rebalance() {
    let mut desk = Desk::new();
    let mut members = desk.form([stranger()]);
    let invited: JoinGroupResponse = desk.call(ask_for_id()).unwrap();
    assert!(invited.member_id_required);
    desk.rebalance(&mut members);
    desk.pass_with(SESSION_MS, &[&members[0]]);
    let late = Membership { member_id: invited.member_id, ..stranger() };
    assert_eq!(desk.call::<JoinGroupResponse>(join(&late, |_| ())).map(drop), UNKNOWN);

    // This one joins, and is never heard from again.
    desk.join(&stranger());
    desk.rebalance(&mut members);
    assert_eq!(desk.describe().members.len(), 2);
    desk.pass_with(SESSION_MS, &[&members[0]]);
    desk.rebalance(&mut members);
    assert_eq!(desk.describe().members.len(), 1);
}

#[test]
fn a_member_that_heartbeats_but_never_joins_or_syncs_goes_at_the_rebalance_timeout() {
    let mut desk = Desk::new();
    let ([stuck], mut second) = (desk.form([stranger()]), stranger());
    let waiting = desk.join(&second);
    desk.pass_with(REBALANCE_MS - 1000, &[&stuck]);
    assert!(desk.is_waiting(waiting));
    desk.pass(1000);
    assert_eq!(desk.joined(waiting, &mut second).members.len(), 1);
    assert_eq!(desk.heartbeat(&stuck), UNKNOWN);

    desk.pass_with(REBALANCE_MS, &[&second]);
    assert_eq!((desk.heartbeat(&second), desk.describe().members.len()), (UNKNOWN, 0));
}

#[test]
fn the_protocol_is_the_favourite_among_those_that_all_support() {
    let mut desk = Desk::with(|settings| settings.initial_rebalance_delay = Duration::from_secs(1));
    let offer = |names: &[&str]| {
        join(&stranger(), |request| request.protocols = names.iter().map(|name| protocol(name, "a")).collect())
    };
    let tokens = [&["x", "y", "z"][..], &["x", "z", "y"], &["z", "y"]].map(|names| desk.send(offer(names)));
    let inconsistent = Err(ErrorCode::INCONSISTENT_GROUP_PROTOCOL);
    assert_eq!(desk.call::<JoinGroupResponse>(offer(&["x"])), inconsistent);
    assert_eq!(desk.call(join(&stranger(), |request| request.protocol_type = "connect".into())), inconsistent);
    desk.pass(1000);
    assert_eq!(desk.joined(tokens[0], &mut stranger()).protocol, "z");
}

#[test]
fn a_static_member_comes_back_to_its_assignment_and_fences_its_last_life() {
    let mut desk = Desk::new();
    let old = desk.form([instance("one"), instance("two")]);
    for (old, is_leader) in old.iter().zip([true, false]) {
        let mut new = Membership { member_id: String::new(), ..old.clone() };
        let token = desk.join(&new);
        assert_eq!((desk.joined(token, &mut new).skip_assignment, new.generation), (is_leader, 2));
        let token = desk.sync(&new, &[]);
        assert_eq!(desk.take::<SyncGroupResponse>(token).unwrap().assignment, old.member_id);
        desk.fail_over();
        assert_eq!((desk.heartbeat(&new), desk.heartbeat(old), desk.commit(old, "a", 1)), (Ok(()), FENCED, FENCED));
    }
    assert_eq!(desk.leave(&instance("two")), ErrorCode::NONE);
    assert_eq!(desk.describe().state, "PreparingRebalance");
}

#[test]
fn a_static_member_that_comes_back_for_other_topics_starts_a_rebalance() {
    let mut desk = Desk::new();
    let [leader, _] = desk.form([instance("one"), instance("two")]);
    desk.send(join(&instance("two"), |request| request.protocols = vec![protocol("range", "b")]));
    assert_eq!(desk.heartbeat(&leader), REBALANCING);
}

#[test]
fn a_static_member_that_comes_back_to_partitions_without_an_owner_starts_a_rebalance() {
    for (assignor, partitions, generation) in
        [("cooperative-sticky", vec![0, 1, 2, 3], 1), ("cooperative-sticky", vec![0, 1, 3], 2), ("own", vec![0], 1)]
    {
        let (mut desk, mut member) = (Desk::new(), instance("one"));
        let start = || join(&instance("one"), |request| request.protocols = vec![protocol(assignor, "a")]);
        let token = desk.send(start());
        desk.joined(token, &mut member);
        let partitions = vec![consumer_protocol::TopicPartitions { topic: "a".into(), partitions }];
        let assignment = Assignment { partitions, user_data: None }.encode();
        let assignments = vec![MemberAssignment { member_id: member.member_id.clone(), assignment }];
        let request = SyncGroupRequest { member, assignments, ..Default::default() };
        desk.call::<SyncGroupResponse>(Request::Sync(request)).unwrap();

        let joined: JoinGroupResponse = desk.call(start()).unwrap();
        assert_eq!((joined.generation, joined.skip_assignment), (generation, generation == 1), "{assignor}");
    }
}
