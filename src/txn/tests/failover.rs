use millrace_wire::batch::{BatchBuilder, Compression, Origin};

use super::*;
use crate::coordination::BadRecord;
use crate::txn::records;
use crate::txn::state::State;

fn batch_of(key: &[u8], value: Option<&[u8]>) -> Bytes {
    let mut builder = BatchBuilder::new();
    builder.push(0, Some(key), value, &[]);
    builder.finish(Compression::None, Origin::NONE).freeze()
}

/// With a producer in the last epoch that any may have.
fn worn_out() -> (Desk, Transactor) {
    let (mut desk, producer_id, producer_epoch) = (Desk::new(), ProducerId(7), ProducerEpoch(i16::MAX - 1));
    let state = State::empty((producer_id, producer_epoch), None, TIMEOUT_MS as i32, desk.now.unix_ms);
    let (key, value) = records::encode(ID, Some(&state));
    desk.log.push(batch_of(&key, value.as_deref()));
    desk.fail_over();
    let producer = Transactor { transactional_id: ID.into(), producer_id, producer_epoch };
    desk.call(add(&producer)).unwrap();
    (desk, producer)
}

#[test]
fn nothing_shows_and_no_marker_goes_until_the_log_has_committed() {
    let mut desk = Desk::new();
    let (producer, other) = (desk.begin(), desk.renew(init(&Transactor::new("other"))));
    desk.is_slow = true;
    let shown = [end(&producer, true), end(&producer, false), Request::Describe(ID.into())].map(|it| desk.send(it));
    assert_eq!((shown.map(|token| desk.answer(token)), desk.markers()), ([None, None, None], vec![]));
    assert_eq!(desk.call(verify(&other)), Err(ErrorCode::TRANSACTION_ABORTABLE), "another id does not wait");
    desk.is_slow = false;
    desk.fail_over();
    desk.renew(end(&producer, false));
    assert_eq!(desk.markers(), [(1, false, 1), (2, false, 1)]);
}

#[test]
fn a_failover_between_decision_and_markers_finishes_the_commit_and_a_repeat_succeeds() {
    for end in [end, old_end] {
        let mut desk = Desk::new();
        let producer = desk.begin();
        desk.holds_markers = true;
        let next = desk.renew(end(&producer, true));
        let first = desk.unwritten[0].1;
        desk.fail_over();
        assert_eq!((desk.renew(end(&producer, true)), desk.coordinator.unfinished()), (next.clone(), (0, 1)));
        assert_eq!(desk.refusal(end(&producer, false)), ErrorCode::INVALID_TXN_STATE);
        let again = desk.unwritten[0].1;
        assert!(again.marker.coordinator_epoch > first.marker.coordinator_epoch && again.bumped == first.bumped);

        desk.holds_markers = false;
        assert_eq!(desk.markers(), [1, 2].map(|topic| (topic, true, next.producer_epoch.0)));
        assert_eq!(desk.coordinator.take_tally(), Tally { committed: 1, resumed: 1, ..Tally::default() });
        desk.fail_over();
        assert_eq!((desk.renew(end(&producer, true)), desk.markers()), (next, vec![]));
    }
}

#[test]
fn a_repeated_init_gets_the_same_epoch_from_the_next_coordinator() {
    let mut desk = Desk::new();
    let old = desk.begin();
    let new = desk.renew(init(&old));
    assert_eq!((desk.markers(), &new), (vec![(1, false, 1), (2, false, 1)], &in_epoch(&old, 1)));
    desk.fail_over();
    assert_eq!(desk.renew(init(&old)), new);
    desk.renew(init(&Transactor::new(ID)));
    assert_eq!(desk.refusal(init(&old)), ErrorCode::PRODUCER_FENCED);
}

#[test]
fn a_producer_that_runs_out_of_epochs_gets_a_new_id_and_a_repeat_gets_the_same() {
    let (mut desk, old) = worn_out();
    desk.holds_markers = true;
    let new = desk.renew(end(&old, true));
    assert!(new.producer_id != old.producer_id && new.producer_epoch == ProducerEpoch(0));
    desk.fail_over();
    assert_eq!((desk.renew(end(&old, true)), desk.unwritten[0].1.marker.producer_id), (new.clone(), old.producer_id));
    desk.holds_markers = false;
    assert_eq!(desk.markers(), [(1, true, i16::MAX)]);
    desk.fail_over();
    assert_eq!(desk.renew(end(&old, true)), new);
    desk.call(add(&new)).unwrap();
}

#[test]
fn the_epoch_that_ends_a_worn_out_producers_transaction_is_given_to_nobody() {
    let (mut desk, old) = worn_out();
    desk.pass(TIMEOUT_MS);
    assert_eq!(desk.markers(), [(1, false, i16::MAX)]);
    for request in [add(&in_epoch(&old, i16::MAX)), end(&old, false), init(&in_epoch(&old, i16::MAX))] {
        assert_eq!(desk.refusal(request), ErrorCode::PRODUCER_FENCED);
    }
    assert_ne!(desk.renew(init(&Transactor::new(ID))).producer_id, old.producer_id);
}

#[test]
fn a_deleted_topic_needs_no_marker_and_its_namesake_is_added_only_once_it_is_known() {
    let mut desk = Desk::new();
    let producer = desk.begin();
    let namesake = Partition { topic: "a".into(), id: PartitionId { topic: TopicId(3), index: 0 } };
    for request in [Request::Add(producer.clone(), vec![namesake.clone()]), Request::Verify(producer.clone(), namesake)]
    {
        assert_eq!(desk.refusal(request), ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);
    }
    desk.topics = [("a".into(), TopicId(3))].into();
    desk.renew(end(&producer, true));
    assert_eq!((desk.markers(), desk.describe().state), (vec![(3, true, 1)], "CompleteCommit".into()));
}

#[test]
fn a_log_that_stalls_refuses_requests_and_keeps_the_decision() {
    let mut desk = Desk::new();
    let producer = desk.begin();
    desk.is_slow = true;
    let commit = desk.send(end(&producer, true));
    desk.coordinator.handle_stalled("too few replicas");
    assert_eq!(desk.answer(commit), Some(Err(ErrorCode::COORDINATOR_NOT_AVAILABLE)));
    assert_eq!((desk.call(end(&producer, false)), desk.markers()), (Err(ErrorCode::COORDINATOR_NOT_AVAILABLE), vec![]));
    desk.is_slow = false;
    assert_eq!((desk.markers().len(), desk.renew(end(&producer, true))), (2, in_epoch(&producer, 1)));
}

#[test]
fn a_replay_answers_as_the_live_coordinator_would_whatever_was_asked() {
    for seed in 0..20 {
        let (mut random, mut desks) = (fastrand::Rng::with_seed(seed), [Desk::new(), Desk::new()]);
        let mut producer = desks.each_mut().map(Desk::begin)[0].clone();
        for _ in 0..60 {
            let sender = in_epoch(&producer, producer.producer_epoch.0 - i16::from(random.u8(..4) == 0));
            let request = match random.u8(..10) {
                0 => init(&Transactor::new(ID)),
                1 => init(&sender),
                2 => Request::Abort(sender),
                3 => old_end(&sender, random.bool()),
                4 | 5 => end(&sender, random.bool()),
                _ => Request::Add(sender, vec![partition("a", random.i32(0..3))]),
            };
            let millis = random.u64(..TIMEOUT_MS / 2);
            desks[1].fail_over();
            let [live, replayed] = desks.each_mut().map(|desk| {
                desk.pass(millis);
                (desk.call(request.clone()), desk.markers(), desk.describe(), desk.coordinator.memory_bytes())
            });
            assert_eq!(live, replayed, "seed {seed}: {request:?}");
            producer = live.2.producer;
        }
    }
}

#[test]
fn records_have_kafkas_layout_and_one_that_cannot_be_read_stops_the_replay() {
    let state = State::empty((ProducerId(7), ProducerEpoch(1)), None, 9, 4).with([("t", 2)].into_iter(), 5);
    let (key, value) = records::encode("x", Some(&state));
    let expected: [&[u8]; 4] = [
        b"\0\x01\0\0\0\0\0\0\0\x07\0\x01\0\0\0\x09\x01",
        b"\x02\x02t\x02\0\0\0\x02\0",
        &[5i64.to_be_bytes(); 2].concat(),
        b"\0",
    ];
    let mut expected = expected.concat();
    assert_eq!((&key[..], value.as_deref()), (&b"\0\0\0\x01x"[..], Some(&expected[..])));

    let mut desk = Desk::new();
    let mut replay = |key: &[u8], value: &[u8]| desk.coordinator.replay(batch_of(key, Some(value)), desk.now);
    assert!(matches!(replay(&key, &expected[..20]), Err(BadRecord::Malformed(_))));
    assert!(matches!(replay(&key, b"\0\x63"), Err(BadRecord::Version(99))));
    expected[16] = 0xff;
    assert!(matches!(replay(&key, &expected), Err(BadRecord::Status(-1))));
    assert!(replay(b"\0\x09later", b"anything").is_ok());
}
