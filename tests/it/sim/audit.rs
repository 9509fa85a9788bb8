//! The end of a run: once faults stop, the cluster must recover in full and hold all that it has acknowledged or shown.

use std::collections::{BTreeMap, BTreeSet};

use millrace::broker::metadata::Metadata;
use millrace::replication::{MemoryLog, ReplicaLog};
use millrace_wire::{BrokerId, PartitionId};

use super::checks::History;
use super::consumer::Consumer;
use super::events::ms;
use super::machine::Machine;
use super::member::{GROUPS, fetch};
use super::producer::{Producer, RECORDS_PER_BATCH, label_of};
use super::transactor::{NAMES, look, offset_in};
use super::world::World;

impl World {
    /// Every broker is live and has the same metadata, in which every partition has a leader and a full ISR.
    pub fn is_whole(&self) -> bool {
        let newest = self.metadata();
        let informed = |machine: &Machine| {
            machine.running().is_some_and(|process| {
                process.metadata.brokers.len() == self.machines.len() && process.metadata.topics == newest.topics
            })
        };
        let mut states = newest.topics.values().flat_map(|topic| &topic.partitions);
        self.machines.iter().all(informed)
            && states.all(|state| state.isr == state.replicas && state.adding.is_empty() && state.removing.is_empty())
    }

    pub fn audit(&mut self) {
        self.heal();
        if !self.members.is_empty() {
            self.audit_groups();
        }
        if !self.transactors.is_empty() {
            self.audit_transactions();
        }
        let before: Vec<_> = self.producers.iter().map(|producer| producer.acknowledged.len()).collect();
        self.run_until("every partition takes writes", |world| {
            let has_written = |(it, &before): (&Producer, _)| it.acknowledged.len() > before || !world.has_topic(it);
            world.producers.iter().zip(&before).all(has_written)
        });
        self.drain();
        self.run_until("every deleted replica is gone, and every damaged one made whole", |world| {
            let is_tidy = |Machine { config, disk, .. }: &Machine| {
                let state = |&id| world.metadata().partition(id);
                let belongs = |id| state(id).is_some_and(|state| state.replicas.contains(&config.broker_id));
                disk.logs.iter().all(|(id, log)| belongs(id) && !log.is_damaged())
            };
            world.is_whole() && world.machines.iter().all(is_tidy)
        });
        self.audit_records();
        self.audit_consumers();
    }

    fn audit_groups(&mut self) {
        let before = self.history.groups.progress();
        self.run_until("every group is stable, and commits for every partition", |world| {
            let is_stable = |group| {
                let members = || world.members.iter().filter(move |it| it.is_running && it.identity.group == group);
                let generations: BTreeSet<_> = members().map(|it| it.share().map(|_| it.identity.generation)).collect();
                generations.len() == 1 && !generations.contains(&None)
            };
            let has_committed = world.history.groups.progress().iter().zip(&before).all(|(now, before)| now > before);
            has_committed && GROUPS.into_iter().all(is_stable)
        });
        GROUPS.into_iter().for_each(|group| _ = self.ask_coordinator(fetch(group)).unwrap());
    }

    /// Every id commits again. Then its producers stop wherever they are, and nothing may stay open.
    fn audit_transactions(&mut self) {
        let last = |world: &Self| NAMES.map(|(name, _)| world.history.transactions.last_committed(name));
        let before = last(self);
        for (index, client) in self.transactors.iter_mut().enumerate() {
            (client.is_running, client.paused_until) = (index < NAMES.len(), self.schedule.now);
        }
        self.run_until("every id commits", |world| last(world).iter().zip(&before).all(|(now, then)| now > then));
        self.transactors.iter_mut().for_each(|client| client.is_running = false);
        // So that what they have sent arrives.
        self.run_for(ms(100));
        self.run_until("every last stable offset reaches its high watermark", |world| {
            let mut logs = world.machines.iter().flat_map(|machine| machine.disk.logs.values());
            !world.history.transactions.is_any_open()
                && logs.all(|log| log.last_stable_offset() == log.high_watermark())
        });
        for (name, _) in NAMES {
            let shown = offset_in(&self.ask_coordinator(look(name, true)).unwrap());
            assert_eq!(shown, self.history.transactions.last_committed(name), "the offset of the group {name}");
        }
    }

    /// Every replica has exactly what was acknowledged.
    fn audit_records(&self) {
        let mut expected = BTreeMap::<_, BTreeSet<_>>::new();
        for Producer { index, partition, acknowledged, .. } in self.producers.iter().filter(|it| self.has_topic(it)) {
            let batches = acknowledged.iter().zip(0..).map(|(&offset, number)| (offset, (*index, number)));
            expected.entry(*partition).or_default().extend(batches);
        }
        for (id, expected) in expected {
            for (broker, log) in self.replicas(id) {
                let stored = log.batches().into_iter().map(|(it, _)| (it.base_offset, label_of(&it)));
                assert!(
                    stored.eq(expected.iter().copied()),
                    "{id}: broker {broker} differs from what was acknowledged"
                );
            }
        }
    }

    fn audit_consumers(&mut self) {
        self.run_until("every consumer reaches the end", |world| {
            let is_done = |it: &Consumer| world.replicas(it.partition).any(|(_, log)| it.position >= log.end_offset());
            world.is_whole() && world.consumers.iter().all(is_done)
        });
        for Consumer { partition, seen, .. } in &self.consumers {
            for (broker, log) in self.replicas(*partition) {
                let stored = log.batches().into_iter().map(|(_, batch)| batch);
                assert!(stored.eq(seen.iter().cloned()), "{partition}: broker {broker} lacks what a consumer has seen");
            }
        }
    }

    fn replicas(&self, id: PartitionId) -> impl Iterator<Item = (BrokerId, &MemoryLog)> {
        let replicas = &self.metadata().partition(id).expect("the topic exists").replicas;
        replicas.iter().map(move |&broker| (broker, &self.machines[broker.0 as usize].disk.logs[&id]))
    }

    /// How much the checks have had to judge.
    pub fn counts(&self) -> Vec<(&'static str, u64)> {
        let History { logs, quorum, register, groups, transactions } = &self.history;
        vec![
            ("acknowledged offset commits", groups.commits),
            ("acknowledged records", self.acknowledged() as u64 * RECORDS_PER_BATCH as u64),
            ("assignments of a partition to a member", groups.assignments),
            ("commits from former owners", groups.zombies),
            ("consumed batches", self.consumers.iter().map(|consumer| consumer.seen.len() as u64).sum()),
            ("elections of a controller", quorum.controllers.len().saturating_sub(1) as u64),
            ("elections of a partition's leader", logs.elections),
            ("elections of the quorum's leader", quorum.leaders.len().saturating_sub(1) as u64),
            ("queries for log ends", logs.surveys),
            ("quorum reads", register.reads),
            ("quorum writes", register.writes),
            ("removed replicas", logs.removals),
            ("repairs of a damaged log", logs.repairs),
            ("sessions that timed out", quorum.timed_out.len() as u64),
            ("transactional producers that were fenced", transactions.fenced),
            ("transactions aborted", transactions.count(false)),
            ("transactions committed", transactions.count(true)),
            ("transactions that a later coordinator finished", transactions.tally.resumed),
            ("transactions that timed out", transactions.tally.timed_out),
            ("truncations", logs.truncations),
            ("virtual seconds", (self.schedule.now - self.schedule.start).as_secs()),
        ]
    }

    pub fn describe(&self) -> String {
        let mut lines = Vec::new();
        for (broker, Machine { process, disk, .. }) in self.machines.iter().enumerate() {
            let Some(process) = process else { continue };
            let (status, Metadata { controller, revision, brokers, .. }) =
                (process.plane.quorum().status(), &*process.metadata);
            lines.push(format!(
                "broker {broker}: {status:?}, controller {controller:?} at {revision}, {:?}",
                brokers.keys()
            ));
            for (&id, log) in &disk.logs {
                let (watermark, end, state) = (log.high_watermark(), log.end_offset(), process.metadata.partition(id));
                lines.push(format!("  {id}: committed {watermark} of {end}, {state:?}"));
            }
        }
        lines.join("\n")
    }
}
