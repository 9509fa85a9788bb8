use millrace_wire::batch::Records;

use super::*;

#[test]
fn a_zombie_cannot_overwrite_offsets() {
    let mut desk = Desk::new();
    assert_eq!(desk.commit(&stranger(), "a", 1), Ok(()));
    let [mut member, zombie] = desk.form([stranger(), stranger()]);
    assert_eq!(desk.commit(&stranger(), "a", 0), Err(ErrorCode::UNKNOWN_MEMBER_ID));
    desk.pass_with(SESSION_MS, &[&member]);
    assert_eq!(desk.commit(&zombie, "a", 0), Err(ErrorCode::UNKNOWN_MEMBER_ID));

    // What a member has read is committed as it gives its partitions up.
    assert_eq!(desk.commit(&member, "a", 2), Ok(()));
    let (before, token) = (member.clone(), desk.join(&member));
    let listed = desk.joined(token, &mut member).members;
    assert_eq!(desk.commit(&before, "a", 0), Err(ErrorCode::ILLEGAL_GENERATION));
    assert_eq!(desk.commit(&member, "a", 0), Err(ErrorCode::REBALANCE_IN_PROGRESS));
    desk.sync(&member, &listed);
    desk.fail_over();
    assert_eq!(desk.commit(&zombie, "a", 0), Err(ErrorCode::UNKNOWN_MEMBER_ID));
    assert_eq!(desk.commit(&before, "a", 0), Err(ErrorCode::ILLEGAL_GENERATION));
    assert_eq!(desk.offset("a"), 2);
}

#[test]
fn a_deleted_topics_offsets_never_show_for_its_namesake() {
    for is_seen_live in [true, false] {
        let mut desk = Desk::new();
        assert_eq!([desk.commit(&stranger(), "a", 5), desk.commit(&stranger(), "b", 6)], [Ok(()); 2]);
        // No coordinator sees the time between the two topics.
        desk.topics.insert("a".into(), TopicId(9));
        if is_seen_live {
            desk.change_topics(|_| ())
        } else {
            desk.fail_over()
        }
        assert_eq!((desk.offset("a"), desk.offset("b")), (-1, 6));

        let mut late = commit(&stranger(), "a", 7);
        late.topics[0].id = TopicId(1);
        assert_eq!(desk.commit_with(late), Err(ErrorCode::UNKNOWN_TOPIC_ID));
        assert_eq!(desk.commit(&stranger(), "a", 1), Ok(()));
        desk.fail_over();
        assert_eq!(desk.offset("a"), 1);
    }
}

#[test]
fn offsets_in_use_never_expire_and_the_rest_count_from_when_the_group_emptied() {
    let mut desk = Desk::new();
    let [member] = desk.form([stranger()]);
    assert_eq!([desk.commit(&member, "a", 5), desk.commit(&member, "b", 6)], [Ok(()); 2]);
    desk.pass_with(RETENTION_MS, &[&member]);
    assert_eq!((desk.offset("a"), desk.offset("b")), (5, -1));

    desk.leave(&member);
    desk.pass(RETENTION_MS - 1000);
    desk.fail_over();
    assert_eq!(desk.offset("a"), 5);
    desk.pass(1000);
    desk.fail_over();
    assert_eq!((desk.offset("a"), desk.describe().state, desk.coordinator.memory_bytes()), (-1, "Dead".into(), 0));
}

#[test]
fn offsets_do_not_expire_during_a_rebalance() {
    let mut desk = Desk::new();
    let [member] = desk.form([stranger()]);
    assert_eq!(desk.commit(&member, "b", 6), Ok(()));
    desk.pass_with(RETENTION_MS - 5000, &[&member]);
    desk.join(&stranger());
    desk.pass_with(20_000, &[&member]);
    assert_eq!((desk.offset("b"), desk.describe().state), (6, "PreparingRebalance".into()));
}

#[test]
fn only_offsets_and_groups_that_are_not_in_use_can_be_deleted() {
    let mut desk = Desk::new();
    let [member] = desk.form([stranger()]);
    for (topic, code) in [("a", ErrorCode::GROUP_SUBSCRIBED_TO_TOPIC), ("b", ErrorCode::NONE)] {
        assert_eq!(desk.commit(&member, topic, 5), Ok(()));
        let request = Request::DeleteOffsets(OffsetDeleteRequest { group: GROUP.into(), topics: partition_0(topic) });
        assert_eq!(desk.call::<OffsetDeleteResponse>(request).unwrap().topics[0].partitions[0].code, code);
    }
    let delete = |desk: &mut Desk| desk.call::<DeleteGroupsResponse>(Request::Delete(GROUP.into())).unwrap().codes[0];
    assert_eq!((delete(&mut desk), desk.offset("a"), desk.offset("b")), (ErrorCode::NON_EMPTY_GROUP, 5, -1));
    desk.leave(&member);
    assert_eq!(delete(&mut desk), ErrorCode::NONE);
    desk.fail_over();
    assert_eq!((delete(&mut desk), desk.offset("a")), (ErrorCode::GROUP_ID_NOT_FOUND, -1));
}

#[test]
fn records_are_in_kafkas_encodings() {
    let mut desk = Desk::new();
    assert_eq!(desk.commit(&stranger(), "a", 5), Ok(()));
    let [member] = desk.form([stranger()]);
    desk.leave(&member);
    let record = |batch| Records::new(batch).unwrap().next().unwrap().unwrap();
    let (offset, group, time) = (record(&desk.log[0]), record(&desk.log[2]), desk.now.unix_ms.to_be_bytes());

    assert_eq!(offset.key.unwrap(), &b"\0\x01\0\x05group\0\x01a\0\0\0\0"[..]);
    let (start, tag) = (b"\0\x04\0\0\0\0\0\0\0\x05\0\0\0\x03\x01", b"\x01\0\x10");
    assert_eq!(offset.value.unwrap(), [&start[..], &time, tag, &1u128.to_be_bytes()].concat());
    assert_eq!(group.key.unwrap(), &b"\0\x02\0\x05group"[..]);
    let start = b"\0\x03\0\x08consumer\0\0\0\x02\xff\xff\xff\xff";
    assert_eq!(group.value.unwrap(), [&start[..], &time, &[0; 4]].concat());
}
