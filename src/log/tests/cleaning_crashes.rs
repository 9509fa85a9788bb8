//! Kills, power cuts and disk errors inside retention and compaction.

use super::cleaning::{Written, batches, compact, rest, seal};
use super::faults::{Machine, at_every_step};
use super::model::seeds;
use super::*;
use crate::runtime::Task;

async fn filled(machine: &mut Machine) -> (Log, Written) {
    let (log, mut written) = (machine.broker.compacted_log(1 << 20).await, Written::default());
    written.put_random(&log, 24, 16, &mut fastrand::Rng::with_seed(3));
    seal(&log).await.unwrap();
    (log, written)
}

async fn compact_fully(log: &Log) -> io::Result<()> {
    log.set_cleaned_everywhere(ANY);
    compact(log).await.map(drop)
}

#[test]
fn a_crash_at_any_step_of_compaction_keeps_the_latest_of_each_key() {
    at_every_step(100, async |machine, step| {
        let (log, written) = filled(machine).await;
        let died = machine.dies_in(step, compact_fully(&log)).await;
        let cleaned = log.cleaned_offset();
        machine.crash().await;

        let log = machine.broker.compacted_log(1 << 20).await;
        assert!(log.cleaned_offset() >= cleaned);
        assert_eq!(machine.broker.litter().await, [""; 0]);
        written.check(&log).await.unwrap();
        // An empty segment has no file, so the one before it is active again.
        seal(&log).await.unwrap();
        compact_fully(&log).await.unwrap();
        assert_eq!(written.check(&log).await.unwrap(), written.compacted(&log, false));
        assert!(written.compacted(&log, false) != written.compacted(&log, true));
        died
    });
}

#[test]
fn a_crash_at_any_step_of_retention_keeps_the_start_and_all_after_it() {
    at_every_step(25, async |machine, step| {
        let (log, written) = filled(machine).await;
        let starts = [log.end_offset().0 / 2, log.end_offset().0].map(Offset);
        let trim = async {
            for start in starts {
                log.advance_start(start);
                rest(&log).await?;
            }
            Ok(())
        };
        let died = machine.dies_in(step, trim).await;
        let promised = log.durable_start_offset();
        machine.crash().await;

        let log = machine.broker.log(0);
        rest(&log).await.unwrap();
        let start = log.start_offset();
        assert!(start >= promised && (start == Offset(0) || starts.contains(&start)));
        assert_eq!(written.check(&log).await.unwrap(), (start.0..log.end_offset().0).collect::<Vec<_>>());
        assert_eq!(machine.broker.litter().await, [""; 0]);
        died
    });
}

#[test]
fn a_crash_at_any_step_of_starting_afresh_and_copying_gaps_leaves_a_prefix() {
    at_every_step(40, async |machine, step| {
        machine.broker.topic.segment_bytes = 2500;
        let old = machine.broker.fill(0, 3, SMALL).await;
        let batch = |offset| make_batch(Offset(offset), LeaderEpoch(1), Origin::NONE, &[time_of(offset)], SMALL);
        let (new, log, mut promised) = ([12, 13, 20, 30, 31].map(batch), machine.broker.log(0), 0);
        let copy = async {
            log.restart_at(Offset(10));
            rest(&log).await?;
            for batch in &new {
                log.0.shard.check()?;
                log.append(batch.clone());
                machine.broker.settle(&log).await?;
                promised += 1;
            }
            Ok(())
        };
        let died = machine.dies_in(step, copy).await;
        machine.crash().await;

        let log = machine.broker.log(0);
        let found = batches(&log).await.unwrap();
        match log.start_offset().0 {
            10 => assert!(new.starts_with(&found) && found.len() >= promised),
            start => assert!(start == 0 && promised == 0 && old.starts_with(&found)),
        }
        died
    });
}

/// Appends, reads, truncations of what is not committed, and retention, all while passes run.
async fn work(
    broker: &Broker,
    written: &mut Written,
    promised: &mut Offset,
    random: &mut fastrand::Rng,
) -> io::Result<()> {
    let log = broker.log(0);
    for _ in 0..6 {
        let partition = log.0.clone();
        let pass = Task::spawn(async move { partition.compact().await });
        for _ in 0..random.u8(1..6) {
            log.0.shard.check()?;
            written.put_random(&log, random.usize(1..8), 40, random);
            broker.settle(&log).await?;
            *promised = log.end_offset();
            let open = written.headers.iter().map(|header| header.base_offset);
            let Some(boundary) = random.choice(open.filter(|&base| base >= log.high_watermark()).collect::<Vec<_>>())
            else {
                continue;
            };
            match random.u8(..10) {
                0 => {
                    *promised = boundary;
                    broker.truncate(&log, boundary).await?;
                    written.cut(boundary);
                }
                1 => log.advance_start(Offset(random.i64(0..=log.high_watermark().0))),
                2..4 => drop(written.check(&log).await?),
                _ => log.set_high_watermark(boundary),
            }
            log.set_cleaned_everywhere(log.cleaned_offset());
        }
        pass.await?;
    }
    Ok(())
}

#[test]
fn cleaning_amid_other_work_and_crashes_keeps_the_latest_of_each_key() {
    for seed in seeds(0..6) {
        eprintln!("seed {seed}");
        run(async {
            let (mut machine, mut written) = (Machine::new(seed).await, Written::default());
            let (random, mut promised) = (&mut fastrand::Rng::with_seed(!seed), Offset(0));
            for _ in 0..8 {
                let log = machine.broker.compacted_log(1 << random.u8(9..14)).await;
                assert!(log.end_offset() >= promised);
                written.cut(log.end_offset());
                written.check(&log).await.unwrap();
                log.set_high_watermark(log.end_offset());
                machine.dies_in(random.u32(..1500), work(&machine.broker, &mut written, &mut promised, random)).await;
                machine.cuts_power = random.bool();
                machine.crash().await;
            }
            machine.broker.kill().await;
        });
    }
}
