use super::*;

fn refusal(desk: &mut Desk, change: impl FnOnce(&mut JoinGroupRequest)) -> ErrorCode {
    desk.call::<JoinGroupResponse>(join(&stranger(), change)).unwrap_err()
}

#[test]
fn a_bad_join_is_refused_and_leaves_nothing_behind() {
    let desk = &mut Desk::new();
    assert_eq!(refusal(desk, |it| it.member.group.clear()), ErrorCode::INVALID_GROUP_ID);
    assert_eq!(refusal(desk, |it| it.member.group = "g".repeat(40_000)), ErrorCode::INVALID_GROUP_ID);
    assert_eq!(refusal(desk, |it| it.member.member_id = "made-up".into()), ErrorCode::UNKNOWN_MEMBER_ID);
    assert_eq!(refusal(desk, |it| it.member.instance_id = Some("i".repeat(256))), ErrorCode::INVALID_REQUEST);
    assert_eq!(refusal(desk, |it| it.protocols.clear()), ErrorCode::INCONSISTENT_GROUP_PROTOCOL);
    for millis in [-1, 999, i32::MAX] {
        assert_eq!(refusal(desk, |it| it.session_timeout_ms = millis), ErrorCode::INVALID_SESSION_TIMEOUT);
    }
    let huge = vec![0; BATCH_BYTES].into();
    assert_eq!(refusal(desk, |it| it.protocols[0].subscription = huge), ErrorCode::GROUP_MAX_SIZE_REACHED);
    assert_eq!((desk.coordinator.memory_bytes(), desk.log.len()), (0, 0));
}

#[test]
fn a_full_group_turns_newcomers_away_and_keeps_its_members() {
    let mut desk = Desk::with(|settings| settings.max_size = 2);
    let [first, _] = desk.form([stranger(), instance("two")]);
    assert_eq!(refusal(&mut desk, |_| ()), ErrorCode::GROUP_MAX_SIZE_REACHED);
    assert!(desk.call::<JoinGroupResponse>(join(&instance("two"), |_| ())).is_ok());
    assert_eq!(desk.heartbeat(&first), Ok(()));
}

#[test]
fn ids_that_are_never_used_are_bounded_and_lapse() {
    let mut desk = Desk::new();
    assert_eq!((0..5000).take_while(|_| desk.call::<JoinGroupResponse>(ask_for_id()).is_ok()).count(), 1024);
    desk.pass(SESSION_MS);
    assert_eq!(desk.coordinator.memory_bytes(), 0);
}

#[test]
fn without_memory_groups_go_on_and_nothing_grows() {
    let mut desk = Desk::new();
    let mut members = desk.form([stranger()]);
    assert_eq!(desk.commit(&members[0], "a", 1), Ok(()));
    desk.coordinator.set_full(true);
    assert_eq!(refusal(&mut desk, |_| ()), ErrorCode::COORDINATOR_NOT_AVAILABLE);
    assert_eq!(desk.commit(&members[0], "b", 1), Err(ErrorCode::COORDINATOR_NOT_AVAILABLE));
    desk.rebalance(&mut members);
    assert_eq!(desk.commit(&members[0], "a", 2), Ok(()));
}

#[test]
fn a_bad_commit_is_refused_and_a_large_one_is_split_into_batches() {
    let mut desk = Desk::new();
    let mut attempt = |change: fn(&mut TopicOffsets)| {
        let mut request = commit(&stranger(), "a", 1);
        change(&mut request.topics[0]);
        desk.commit_with(request)
    };
    assert_eq!(attempt(|it| it.topic.push('x')), Err(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION));
    assert_eq!(attempt(|it| it.partitions[0].index = -1), Err(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION));
    assert_eq!(attempt(|it| it.partitions[0].metadata = "m".repeat(101)), Err(ErrorCode::OFFSET_METADATA_TOO_LARGE));
    let too_many = attempt(|it| it.partitions = vec![it.partitions[0].clone(); 120_000]);
    assert_eq!(too_many, Err(ErrorCode::INVALID_COMMIT_OFFSET_SIZE));
    assert_eq!(attempt(|it| it.partitions = vec![it.partitions[0].clone(); 20_000]), Ok(()));
    assert_eq!(desk.log.len(), 2);
}
