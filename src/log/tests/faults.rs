//! A fault in each disk operation in turn.

use super::cleaning::{batches, rest};
use super::model::seeds;
use super::*;
use crate::runtime::Task;
use crate::runtime::disk::memory::{Fault, MemoryDisk};

pub struct Machine {
    disk: Rc<MemoryDisk>,
    pub broker: Broker,
    /// Without one, the process is killed.
    fault: Option<Fault>,
    pub cuts_power: bool,
    random: fastrand::Rng,
    _watcher: Task<()>,
}

impl Machine {
    pub async fn new(seed: u64) -> Self {
        fastrand::seed(seed);
        let disk = Rc::new(MemoryDisk::default());
        let (patient, _watcher) = disk.patient();
        let mut broker = Broker::new(patient, Path::new("/")).await;
        broker.topic.delete_retention = Duration::ZERO;
        Self { disk, broker, fault: None, cuts_power: false, random: fastrand::Rng::with_seed(seed), _watcher }
    }

    /// Recovery may be interrupted too, and the power may fail after it.
    pub async fn crash(&mut self) {
        let Self { disk, broker, random, cuts_power, .. } = self;
        loop {
            broker.kill().await;
            if *cuts_power {
                disk.cut_power(random);
                broker.boot += 1;
            }
            *cuts_power = random.bool();
            match broker.try_start(random.bool().then(|| random.u32(..40))).await {
                Ok(()) if random.u8(..4) > 0 => break,
                Ok(()) => {}
                Err(error) => assert!(broker.process.is_dead(), "{error}"),
            }
        }
        broker.process.0.fuse.set(None);
        while broker.disk.is_full() {
            crate::runtime::sleep(Duration::from_millis(1)).await;
        }
        assert!(broker.lossy.is_empty() && !broker.all_lossy);
    }

    /// Runs `work`, with a fault in its disk operation number `step`. Says whether it got that far.
    pub async fn dies_in(&self, step: u32, work: impl Future<Output = io::Result<()>>) -> bool {
        let process = &self.broker.process;
        match self.fault {
            Some(fault) => self.disk.fail_after(step, fault),
            None => process.0.fuse.set(Some(step)),
        }
        let outcome = work.await;
        let has_struck = self.disk.mend() || process.is_dead();
        if let Err(error) = outcome {
            assert!(has_struck && self.fault != Some(Fault::NoSpace), "{error}");
        }
        has_struck
    }
}

/// Tries each step with a kill, a power cut, EIO and ENOSPC, until `attempt` says that its work ended before that step.
pub fn at_every_step(least_steps: u32, attempt: impl AsyncFn(&mut Machine, u32) -> bool) {
    let faults = [(None, false), (None, true), (Some(Fault::Io), false), (Some(Fault::NoSpace), true)];
    for seed in seeds(0..1) {
        let steps = faults.map(|(fault, cuts_power)| {
            let strikes = |&step: &u32| {
                eprintln!("seed {seed}, step {step}, {fault:?}, power cut: {cuts_power}");
                let mut has_struck = false;
                run(async {
                    let mut machine = Machine::new(seed << 32 | u64::from(step)).await;
                    (machine.fault, machine.cuts_power) = (fault, cuts_power);
                    has_struck = attempt(&mut machine, step).await;
                    machine.broker.kill().await;
                });
                has_struck
            };
            (0..).take_while(strikes).count() as u32
        });
        // The disk's own faults pass over what changes nothing.
        assert!(steps[0] >= least_steps && steps.iter().all(|&count| count >= least_steps / 4), "{steps:?}");
    }
}

#[test]
fn a_fault_at_any_step_of_appending_rolling_and_truncating_keeps_what_was_durable() {
    at_every_step(80, async |machine, step| {
        machine.broker.topic.segment_bytes = 150_000;
        let (broker, mut written, mut promised) = (&machine.broker, Vec::new(), 0);
        let log = broker.log(0);
        let work = async {
            for (sizes, kept) in [(&[SMALL, SMALL, LARGE, SMALL, LARGE, SMALL][..], 3), (&[LARGE, SMALL, SMALL], 5)] {
                for &size in sizes {
                    written.push(append(&log, size));
                    broker.settle(&log).await?;
                    // A store that has failed ignores the append.
                    promised = log.durable_offset().0 as usize;
                }
                promised = promised.min(kept);
                broker.truncate(&log, Offset(kept as i64)).await?;
                written.truncate(kept);
            }
            rest(&log).await
        };
        let has_struck = machine.dies_in(step, work).await;
        machine.crash().await;
        let found = batches(&machine.broker.log(0)).await.unwrap();
        assert!(written.starts_with(&found) && found.len() >= promised, "{} of {promised}", found.len());
        has_struck
    });
}

#[test]
fn a_fault_at_any_step_of_discarding_damage_leaves_a_prefix_and_every_file() {
    at_every_step(20, async |machine, step| {
        machine.broker.topic.segment_bytes = 2500;
        let (written, log) = (machine.broker.fill(0, 6, SMALL).await, machine.broker.log(0));
        log.set_high_watermark(ANY);
        log.0.report_damage(Offset(2), Offset(3), "a test says so");
        let discard = async {
            log.discard_damage();
            rest(&log).await
        };
        let has_struck = machine.dies_in(step, discard).await;
        machine.crash().await;
        let (log, disk) = (machine.broker.log(0), &*machine.broker.disk);
        let found = batches(&log).await.unwrap();
        assert!(written.starts_with(&found) && found.len() >= 2);
        for base in [2, 4].into_iter().filter(|&base| base >= found.len()) {
            let kept = disk::read_file(disk, &machine.broker.file(0, base as i64, "log.damaged"), 1 << 20).await;
            assert!(kept.unwrap().unwrap().starts_with(&written[base..base + 2].concat()));
        }
        has_struck
    });
}
