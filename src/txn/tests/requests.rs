use super::*;
use crate::txn::coordinator::{MARKER_BYTES, MAX_WAIT};

const FENCED: ErrorCode = ErrorCode::PRODUCER_FENCED;
const WRONG_STATE: ErrorCode = ErrorCode::INVALID_TXN_STATE;

#[test]
fn a_new_producer_aborts_the_open_transaction_and_fences_the_old_one() {
    let mut desk = Desk::new();
    let old = desk.begin();
    let new = desk.renew(init(&Transactor::new(ID)));
    assert_eq!((desk.markers(), &new), (vec![(1, false, 1), (2, false, 1)], &in_epoch(&old, 2)));
    for zombie in [old.clone(), in_epoch(&old, 1)] {
        for request in [add(&zombie), verify(&zombie), init(&zombie), end(&zombie, false), old_end(&zombie, true)] {
            assert_eq!(desk.refusal(request), FENCED);
        }
    }
    desk.call(add(&new)).unwrap();
}

#[test]
fn a_bad_request_changes_nothing() {
    let mut desk = Desk::new();
    assert_eq!(desk.refusal(add(&in_epoch(&Transactor::new(ID), 0))), ErrorCode::INVALID_PRODUCER_ID_MAPPING);
    assert_eq!(desk.refusal(Request::Abort(Transactor::new(ID))), ErrorCode::TRANSACTIONAL_ID_NOT_FOUND);
    let idle = desk.renew(init(&Transactor::new(ID)));
    for request in [end(&idle, true), old_end(&idle, true), old_end(&idle, false), Request::Abort(Transactor::new(ID))]
    {
        assert_eq!(desk.refusal(request), WRONG_STATE);
    }
    let producer = desk.begin();
    for transaction_timeout_ms in [i32::MIN, 0, 900_001] {
        let request = InitTransactionsRequest { producer: Transactor::new(ID), transaction_timeout_ms };
        assert_eq!(desk.refusal(Request::Init(request)), ErrorCode::INVALID_TRANSACTION_TIMEOUT);
    }
    for bad in [Transactor::new(""), Transactor::new("x".repeat(32_768)), in_epoch(&producer, -1)] {
        assert_eq!(desk.refusal(init(&bad)), ErrorCode::INVALID_REQUEST);
    }
    let stranger = Transactor { producer_id: ProducerId(7), ..producer.clone() };
    assert_eq!(desk.refusal(end(&stranger, true)), ErrorCode::INVALID_PRODUCER_ID_MAPPING);
    assert_eq!(desk.refusal(init(&stranger)), FENCED);
    let adding = |last| Request::Add(producer.clone(), vec![partition("a", 1), last]);
    assert_eq!(desk.refusal(adding(partition("a", 10_000))), ErrorCode::UNKNOWN_TOPIC_OR_PARTITION);
    assert_eq!(desk.refusal(adding(partition(TRANSACTIONS_TOPIC, 0))), ErrorCode::INVALID_TOPIC_EXCEPTION);
}

#[test]
fn a_late_write_is_not_vouched_for_once_its_transaction_is_decided() {
    let mut desk = Desk::new();
    let producer = desk.begin();
    desk.call(verify(&producer)).unwrap();
    assert_eq!(desk.refusal(Request::Verify(producer.clone(), partition("a", 1))), ErrorCode::TRANSACTION_ABORTABLE);
    desk.holds_markers = true;
    desk.call(old_end(&producer, true)).unwrap();
    assert_eq!(desk.refusal(verify(&producer)), ErrorCode::TRANSACTION_ABORTABLE);
    desk.holds_markers = false;
    assert_eq!(desk.markers(), [(1, true, 0), (2, true, 0)]);
    assert_eq!(desk.refusal(verify(&producer)), ErrorCode::TRANSACTION_ABORTABLE);
}

#[test]
fn a_delayed_end_does_not_end_the_next_transaction() {
    let mut desk = Desk::new();
    let first = desk.begin();
    let second = desk.renew(end(&first, true));
    assert!(desk.written.iter().all(|ending| ending.bumped));
    assert_eq!(desk.markers(), [(1, true, 1), (2, true, 1)]);
    assert_eq!(desk.refusal(add(&first)), FENCED);
    desk.call(add(&second)).unwrap();
    for request in [end(&first, true), end(&first, false), init(&first)] {
        assert_eq!(desk.refusal(request), FENCED);
    }
    assert_eq!(desk.describe().state, "Ongoing");
}

#[test]
fn an_abort_of_nothing_takes_an_epoch_so_that_no_write_still_on_its_way_can_begin_it() {
    let mut desk = Desk::new();
    let first = desk.renew(init(&Transactor::new(ID)));
    assert_eq!(desk.renew(end(&first, false)), in_epoch(&first, 1));
    assert_eq!((desk.refusal(add(&first)), desk.markers()), (FENCED, vec![]));
}

#[test]
fn the_next_transaction_waits_for_the_markers_and_shares_a_write_with_their_end() {
    let mut desk = Desk::new();
    let first = desk.begin();
    desk.holds_markers = true;
    let second = desk.renew(end(&first, true));
    let impatient = desk.send(add(&second));
    desk.pass(MAX_WAIT.as_millis() as u64 - 1);
    let (patient, writes) = (desk.send(add(&second)), desk.log.len());
    assert_eq!(desk.answer(impatient), None);
    desk.pass(1);
    assert_eq!((desk.answer(impatient), desk.answer(patient)), (Some(Err(ErrorCode::CONCURRENT_TRANSACTIONS)), None));
    desk.holds_markers = false;
    assert!(matches!(desk.answer(patient), Some(Ok(_))));
    assert_eq!((desk.log.len(), desk.describe().topics.len()), (writes + 1, 1));
}

#[test]
fn a_transaction_times_out_from_its_start_and_its_producer_may_go_on() {
    let mut desk = Desk::new();
    let producer = desk.begin();
    desk.pass(TIMEOUT_MS / 2);
    desk.call(Request::Add(producer.clone(), vec![partition("a", 1)])).unwrap();
    desk.fail_over();
    desk.pass(TIMEOUT_MS / 2 - 1);
    assert_eq!(desk.markers(), []);
    desk.pass(1);
    assert_eq!(desk.markers(), [(1, false, 1), (1, false, 1), (2, false, 1)]);
    assert_eq!(desk.coordinator.take_tally(), Tally { aborted: 1, timed_out: 1, ..Tally::default() });
    assert_eq!(desk.refusal(end(&producer, true)), ErrorCode::INVALID_PRODUCER_EPOCH);
    assert_eq!(desk.refusal(old_end(&producer, true)), FENCED);
    assert_eq!(desk.renew(end(&producer, false)), in_epoch(&producer, 1));
}

#[test]
fn an_operators_abort_fences_the_producer() {
    let mut desk = Desk::new();
    let producer = desk.begin();
    desk.call(Request::Abort(Transactor::new(ID))).unwrap();
    assert_eq!(desk.markers(), [(1, false, 1), (2, false, 1)]);
    assert_eq!([end(&producer, false), init(&producer)].map(|request| desk.refusal(request)), [FENCED; 2]);
}

#[test]
fn only_idle_ids_expire_and_they_come_back_with_a_new_producer_id() {
    let mut desk = Desk::new();
    let producer = desk.begin();
    desk.holds_markers = true;
    let producer = desk.renew(end(&producer, true));
    desk.pass(2 * EXPIRATION_MS);
    desk.holds_markers = false;
    assert_eq!(desk.markers().len(), 2);
    desk.pass(EXPIRATION_MS - 1);
    assert_eq!(desk.describe().state, "CompleteCommit");
    desk.pass(60_000);
    assert_eq!(desk.coordinator.memory_bytes(), 0);
    desk.fail_over();
    assert_eq!(desk.refusal(add(&producer)), ErrorCode::INVALID_PRODUCER_ID_MAPPING);
    assert_ne!(desk.renew(init(&producer)).producer_id, producer.producer_id);
}

#[test]
fn memory_that_is_short_stops_new_ids_and_large_transactions_but_no_small_one() {
    let mut desk = Desk::new();
    let producer = desk.renew(init(&Transactor::new(ID)));
    let many = |count| Request::Add(producer.clone(), (0..count).map(|index| partition("a", index)).collect());
    assert_eq!(desk.refusal(many(10_000)), ErrorCode::INVALID_REQUEST, "it would not fit in a batch");
    desk.coordinator.set_full(true);
    for request in [init(&Transactor::new("other")), many(500)] {
        assert_eq!(desk.refusal(request), ErrorCode::COORDINATOR_NOT_AVAILABLE);
    }
    desk.call(many(50)).unwrap();
    desk.renew(end(&producer, true));
    assert_eq!(desk.markers().len(), 50);
}

#[test]
fn no_id_is_made_up_while_the_quorum_gives_none() {
    let mut desk = Desk::new();
    desk.has_producer_ids = false;
    assert_eq!(desk.refusal(init(&Transactor::new(ID))), ErrorCode::COORDINATOR_NOT_AVAILABLE);
    desk.has_producer_ids = true;
    let [one, other] = ["one", "other"].map(|id| desk.renew(init(&Transactor::new(id))).producer_id);
    assert_ne!(one, other);
}

#[test]
fn markers_count_as_memory_until_they_are_stored() {
    let mut desk = Desk::new();
    let (producer, idle) = (desk.begin(), desk.coordinator.memory_bytes());
    desk.holds_markers = true;
    desk.renew(end(&producer, true));
    assert_eq!(desk.coordinator.memory_bytes(), idle + 2 * MARKER_BYTES);
    desk.holds_markers = false;
    assert_eq!((desk.markers().len(), desk.coordinator.memory_bytes()), (2, idle));
}

#[test]
fn an_operators_abort_may_be_repeated_and_spares_the_next_producer() {
    let mut desk = Desk::new();
    let abort = Request::Abort(desk.begin());
    desk.holds_markers = true;
    desk.call(abort.clone()).unwrap();
    desk.call(abort.clone()).unwrap();
    desk.holds_markers = false;
    assert_eq!(desk.markers().len(), 2);
    desk.fail_over();
    desk.call(abort.clone()).unwrap();
    let next = desk.begin();
    assert_eq!(desk.refusal(abort), FENCED);
    desk.renew(end(&next, true));
    for target in [in_epoch(&next, i16::MAX), next] {
        assert_eq!(desk.refusal(Request::Abort(target)), FENCED);
    }
}
