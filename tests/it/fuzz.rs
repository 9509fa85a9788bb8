//! The fuzz targets, on valid inputs and on seeded mutations of them. `fuzz/run` searches much further.

#[path = "../../fuzz/harness/mod.rs"]
#[expect(dead_code, reason = "some of it is only for the fuzzer")]
mod targets;

use std::panic::catch_unwind;

use targets::Target;

fn mutate(input: &mut Vec<u8>, donor: &[u8], random: &mut fastrand::Rng) {
    let start = random.usize(..=input.len());
    let span = start..input.len().min(start + (1 << random.u8(..4)));
    match random.u8(..12) {
        0 => input.truncate(start),
        1 => drop(input.drain(span)),
        2 => drop(input.splice(start..start, donor.iter().copied().skip(random.usize(..=donor.len())).take(24))),
        3..6 => input[span].fill(random.choice([0, 1, 0x7f, 0x80, 0xff]).unwrap()),
        // Numbers in text stay numbers.
        6 => targets::numbers::make_extreme(input, random),
        7..9 => input[start..].iter_mut().filter(|byte| byte.is_ascii_digit()).take(1).for_each(|digit| {
            *digit = random.u8(b'0'..=b'9');
        }),
        _ => input[span].iter_mut().take(1).for_each(|byte| *byte ^= 1 << random.u8(..8)),
    }
}

/// Some mutants must be accepted and some refused, or they did not get past a checksum, or were not looked at.
fn withstands(target: &Target, mutants: usize) {
    let check = |input: &[u8]| {
        let outcome = catch_unwind(|| (target.check)(input));
        outcome.unwrap_or_else(|_| panic!("the input was b\"{}\"", input.escape_ascii()))
    };
    let (seeds, mut random) = ((target.seeds)(), fastrand::Rng::with_seed(1));
    seeds.iter().for_each(|seed| assert!(check(seed), "a valid input was refused: {}", seed.escape_ascii()));
    let mut outcomes = [0; 2];
    for seed in seeds.iter().cycle().take(mutants) {
        let mut input = seed.clone();
        for _ in 0..random.u8(1..4) {
            mutate(&mut input, random.choice(&seeds).unwrap(), &mut random);
        }
        if input != *seed {
            outcomes[usize::from(check(&input))] += 1;
        }
    }
    assert!(outcomes.iter().all(|&count| count > mutants / 25), "refused and accepted: {outcomes:?}");
}

#[test]
fn a_native_frame_is_refused_or_reads_back() {
    withstands(&targets::native::TARGET, 20_000);
}

#[test]
fn a_kafka_request_is_refused_or_reads_back() {
    withstands(&targets::kafka::TARGET, 20_000);
}

#[test]
fn a_batch_that_a_leader_accepts_can_be_read_and_compacted() {
    withstands(&targets::batch::TARGET, 10_000);
}

#[test]
fn a_data_directory_with_any_one_file_changed_is_refused_or_served() {
    withstands(&targets::log::TARGET, 1000);
}

#[test]
fn a_summary_that_ends_before_its_segment_begins_is_rebuilt() {
    let Target { seeds, check } = targets::log::TARGET;
    let summaries: Vec<_> = seeds().into_iter().filter(|seed| seed[1..].starts_with(b"millrace summary")).collect();
    assert!(summaries.len() > 1);
    for summary in summaries {
        let text = str::from_utf8(&summary).unwrap().replacen("\"next_offset\":", "\"next_offset\":-", 1);
        assert!(check(text.as_bytes()), "{text}");
    }
}

#[test]
fn the_quorum_runs_on_from_whatever_it_accepts() {
    withstands(&targets::quorum::TARGET, 500);
}

#[test]
fn settings_are_refused_or_can_be_used() {
    withstands(&targets::config::TARGET, 1000);
}
