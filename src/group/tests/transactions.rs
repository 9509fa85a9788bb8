use millrace_wire::batch::Marker;
use millrace_wire::txn::{Transactor, TxnOffsetCommitResponse};
use millrace_wire::{CoordinatorEpoch, ProducerEpoch, ProducerId};

use super::*;

impl Desk {
    /// For partition 0 of the topic `a`.
    #[track_caller]
    fn stage(&mut self, producer: i64, member: &Membership, offset: i64) -> Result<(), ErrorCode> {
        let OffsetCommitRequest { member, topics } = commit(member, "a", offset);
        let producer = Transactor { producer_id: ProducerId(producer), ..Default::default() };
        let request = Request::Stage { request: TxnOffsetCommitRequest { producer, member, topics }, adds: true };
        assert!(self.call::<TxnOffsetCommitResponse>(request)?.topics[0].partitions[0].code.is_ok());
        Ok(())
    }

    fn end(&mut self, producer: i64, committed: bool) {
        let (producer_epoch, coordinator_epoch) = (ProducerEpoch(0), CoordinatorEpoch(0));
        let marker = Marker { producer_id: ProducerId(producer), producer_epoch, coordinator_epoch, committed };
        self.tokens += 1;
        self.coordinator.handle_marker(self.tokens, marker, self.now);
        self.settle();
    }

    /// The offset, and whether it is stable, on which a replay must agree.
    #[track_caller]
    fn standing(&mut self) -> (i64, bool) {
        let look = |desk: &mut Self| {
            let all =
                OffsetFetchRequest { group: GROUP.into(), topics: Vec::new(), all_topics: true, require_stable: true };
            let topics = desk.call::<OffsetFetchResponse>(Request::Fetch(all)).unwrap().topics;
            let is_stable = topics.iter().all(|topic| topic.partitions[0].offset != UNSTABLE);
            ((desk.offset("a"), is_stable), desk.coordinator.memory_bytes())
        };
        let live = look(self);
        self.fail_over();
        assert_eq!(look(self), live);
        live.0
    }
}

#[test]
fn a_transactions_offsets_are_unstable_until_its_marker_and_count_only_if_it_commits() {
    let mut desk = Desk::new();
    desk.stage(1, &stranger(), 5).unwrap();
    assert_eq!(desk.standing(), (-1, false));
    desk.end(2, true);
    assert_eq!(desk.standing(), (-1, false));
    desk.stage(1, &stranger(), 6).unwrap();
    desk.end(1, true);
    assert_eq!(desk.standing(), (6, true));
    desk.stage(1, &stranger(), 7).unwrap();
    assert_eq!(desk.standing(), (6, false));
    desk.end(1, false);
    desk.end(1, true);
    assert_eq!(desk.standing(), (6, true));
}

#[test]
fn the_offset_that_is_later_in_the_log_wins_whichever_commits_first() {
    let mut desk = Desk::new();
    desk.stage(1, &stranger(), 10).unwrap();
    desk.commit(&stranger(), "a", 3).unwrap();
    desk.end(1, true);
    assert_eq!(desk.standing(), (3, true));
    (1..=3).for_each(|producer| desk.stage(producer, &stranger(), 10 * producer).unwrap());
    desk.end(2, true);
    desk.end(1, true);
    assert_eq!(desk.standing(), (20, false));
    desk.end(3, false);
    assert_eq!(desk.standing(), (20, true));
}

#[test]
fn a_zombie_consumer_cannot_put_offsets_in_a_transaction() {
    let mut desk = Desk::new();
    assert_eq!(desk.stage(1, &Membership { generation: 1, ..stranger() }, 1), Err(ErrorCode::ILLEGAL_GENERATION));
    let [member] = desk.form([instance("one")]);
    let zombies = [
        (Membership { generation: member.generation - 1, ..member.clone() }, ErrorCode::ILLEGAL_GENERATION),
        (Membership { member_id: "gone".into(), instance_id: None, ..member.clone() }, ErrorCode::UNKNOWN_MEMBER_ID),
        (Membership { member_id: "replaced".into(), ..member.clone() }, ErrorCode::FENCED_INSTANCE_ID),
    ];
    let batches = desk.log.len();
    zombies.iter().for_each(|(zombie, code)| assert_eq!(desk.stage(1, zombie, 1), Err(*code)));
    assert_eq!(desk.log.len(), batches);
    assert_eq!((desk.stage(1, &member, 2), desk.stage(1, &stranger(), 3)), (Ok(()), Ok(())));
}

#[test]
fn nothing_expires_while_an_offset_is_staged_on_it() {
    let mut desk = Desk::new();
    desk.commit(&stranger(), "a", 3).unwrap();
    desk.stage(1, &stranger(), 5).unwrap();
    desk.pass(2 * RETENTION_MS);
    assert_eq!(desk.standing(), (3, false));
    desk.end(1, false);
    desk.pass(2000);
    assert_eq!((desk.standing(), desk.coordinator.memory_bytes()), ((-1, true), 0));
}

#[test]
fn a_commit_brings_back_no_offset_of_a_deleted_topic_or_group() {
    let mut desk = Desk::new();
    desk.stage(1, &stranger(), 5).unwrap();
    desk.change_topics(|topics| _ = topics.insert("a".into(), TopicId(9)));
    desk.end(1, true);
    assert_eq!(desk.standing(), (-1, true));
    desk.stage(1, &stranger(), 6).unwrap();
    assert_eq!(desk.call::<DeleteGroupsResponse>(Request::Delete(GROUP.into())).unwrap().codes, [ErrorCode::NONE]);
    desk.end(1, true);
    assert_eq!(desk.standing(), (-1, true));
}
