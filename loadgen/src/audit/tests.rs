use super::*;

/// Records 0 to 4 were acknowledged at offsets 0 to 4, 5 was refused, and the fate of 6 is unknown.
fn ledgers() -> [Ledger; 1] {
    let mut ledger = Ledger::new(1);
    (0..5).for_each(|sequence| ledger.acknowledged(0, sequence, Offset(sequence as i64)));
    ledger.not_written(0, 5);
    [ledger]
}

fn read(log: &[Option<u64>]) -> Reading {
    let mut reading = Reading::new(0, 1);
    for (offset, sequence) in (0..).zip(log) {
        let stamp = sequence.map(|sequence| Stamp { producer: 0, sequence, due_us: 0 });
        reading.record(Offset(offset), stamp, &ledgers());
    }
    reading
}

/// Lost, duplicated, reordered, phantom and misplaced.
fn audit(log: &[u64]) -> [u64; 5] {
    let found = conclude([read(&log.iter().copied().map(Some).collect::<Vec<_>>())], &ledgers(), true);
    assert_eq!(found.is_clean(), found.examples.is_empty());
    [found.lost, found.duplicated, found.reordered, found.phantom, found.misplaced]
}

#[test]
fn a_record_of_unknown_fate_may_be_there_or_not() {
    assert_eq!(audit(&[0, 1, 2, 3, 4]), [0; 5]);
    assert_eq!(audit(&[0, 1, 2, 3, 4, 6]), [0; 5]);
}

#[test]
fn each_kind_of_damage_is_counted_as_what_it_is() {
    assert_eq!(audit(&[0, 1, 3, 4]), [1, 0, 0, 0, 0]);
    assert_eq!(audit(&[0, 1, 2]), [2, 0, 0, 0, 0]);
    assert_eq!(audit(&[]), [5, 0, 0, 0, 0]);
    assert_eq!(audit(&[0, 1, 2, 3, 4, 3, 4]), [0, 2, 0, 0, 0]);
    assert_eq!(audit(&[0, 2, 1, 3, 4]), [0, 0, 1, 0, 1]);
    assert_eq!(audit(&[0, 1, 2, 3, 4, 5]), [0, 0, 0, 1, 0]);
}

#[test]
fn a_strangers_value_is_corrupt_and_moves_the_rest_from_their_offsets() {
    let found = conclude([read(&[Some(0), None, Some(1), Some(2), Some(3), Some(4)])], &ledgers(), true);
    assert_eq!((found.corrupt, found.misplaced, found.lost), (1, 1, 0));
}

#[test]
fn a_loss_that_two_subscriptions_see_counts_once() {
    let found = conclude([read(&[Some(0)]), read(&[Some(0), Some(1)])], &ledgers(), false);
    assert_eq!((found.lost, found.read), (4, 2));
}

#[test]
fn a_record_that_a_consumer_saw_and_the_log_lacks_is_lost_even_if_never_acknowledged() {
    let mut log = [read(&[0, 1, 2, 3].map(Some))];
    expect_again(&mut log, &[read(&[0, 1, 2, 3, 4, 6].map(Some)), read(&[0, 1, 2, 3, 4].map(Some))]);
    assert_eq!(conclude(log, &ledgers(), true).lost, 2);
}
