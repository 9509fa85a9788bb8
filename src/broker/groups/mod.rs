//! Groups and committed offsets: the operations that both protocols call, and the coordinators behind them.
//!
//! A group's coordinator runs on the shard that leads its partition of `__consumer_offsets`.

mod driver;
mod surroundings;
mod tenure;
mod topic;

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use millrace_wire::group::*;
use millrace_wire::{ErrorCode, PartitionId, PartitionState, Refusal};
use rustc_hash::FxHashMap;

use self::driver::Driver;
use self::surroundings::not_coordinator;
pub use self::surroundings::{Surroundings, Term};
pub use self::tenure::{Tenure, Work};
use super::shard::{Interest, Shard};
use crate::config::Share;
use crate::group::{self, Answer, Coordinator, Now, Request};
use crate::log::{self, Log};
use crate::runtime::Task;

const WARNING_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Groups {
    /// By partition. Each belongs to its task.
    drivers: RefCell<FxHashMap<i32, Weak<Driver>>>,
    warned_at: Cell<Option<Instant>>,
}

impl Groups {
    /// Kafka's protocol carries no reasons for these errors, so the log must.
    fn warn(&self, message: impl FnOnce() -> String) {
        if self.warned_at.get().is_none_or(|at| at.elapsed() > WARNING_INTERVAL) {
            self.warned_at.set(Some(Instant::now()));
            tracing::warn!("{}", message());
        }
    }

    fn is_full(&self, shard: &Shard) -> bool {
        let limit = shard.common.config.memory.bytes(Share::GROUPS);
        let bytes: usize = self.drivers.borrow().values().filter_map(Weak::upgrade).map(|it| it.memory_bytes()).sum();
        if bytes > limit {
            self.warn(|| format!("a shard's groups take {bytes} bytes: refusing new members and offsets"));
        }
        bytes > limit
    }
}

impl Shard {
    /// Returns once the request has its place behind earlier ones. The inner future gives its answer.
    pub async fn coordinate(self: &Rc<Self>, request: Request) -> impl Future<Output = Answer> + use<> {
        // A bad id is refused by any broker, so that its client does not search for a coordinator.
        let home = request.check_group_id().and_then(|()| self.home_of(request.group()).ok_or_else(not_coordinator));
        let submitted = match home.map(|(partition, state)| (partition, self.owner(state.placement))) {
            Ok((partition, owner)) => {
                let start = move |shard: Rc<Shard>| {
                    let answer = shard.driver(partition).map(|driver| driver.ask(&shard, request));
                    async move { answer?.recv().await.map_err(|_| not_coordinator())? }
                };
                Ok(self.submit(owner, start).await)
            }
            Err(refusal) => Err(refusal),
        };
        async move { submitted?.result().await }
    }

    /// The groups that this broker coordinates. It fails rather than leave any out.
    pub async fn list_groups(self: &Rc<Self>) -> Result<Vec<GroupListing>, Refusal> {
        let mut groups = Vec::new();
        for index in 0..self.common.router.shards() {
            let list = |shard: Rc<Shard>| async move { shard.list_groups_here() };
            groups.extend(self.submit(index, list).await.result().await?);
        }
        groups.sort_by(|one, other| one.group.cmp(&other.group));
        Ok(groups)
    }

    fn list_groups_here(&self) -> Result<Vec<GroupListing>, Refusal> {
        if !self.replicas.borrow().has_lease(Instant::now()) {
            let cause = "this broker is not in touch with the quorum, and cannot tell which groups are its own";
            return Err(ErrorCode::COORDINATOR_NOT_AVAILABLE.because(cause));
        }
        let mut groups = Vec::new();
        for (partition, _) in self.terms() {
            let listed = self.driver(partition).ok().and_then(|driver| driver.drive(self, Tenure::list));
            let cause = || self.look_around(|around| around.refusal(partition)).message;
            groups.extend(listed.ok_or_else(|| ErrorCode::COORDINATOR_LOAD_IN_PROGRESS.because(cause()))?);
        }
        Ok(groups)
    }

    /// Those of this shard that may answer now.
    pub(super) fn visit_coordinators(&self, mut visit: impl FnMut(&Coordinator)) {
        for driver in self.terms().into_iter().filter_map(|(partition, _)| self.driver(partition).ok()) {
            driver.drive(self, |tenure, around| tenure.inspect(around).into_iter().for_each(&mut visit));
        }
    }

    /// Keeps a coordinator for each partition that the metadata gives to this shard.
    pub(super) async fn run_coordinators(self: Rc<Self>) {
        let watch = self.watchers.watch(vec![Interest::Metadata]);
        let mut tasks = FxHashMap::default();
        loop {
            let terms = self.terms();
            tasks.retain(|term, _| terms.contains(term));
            for term in terms {
                let (driver, _) = tasks.entry(term).or_insert_with(|| {
                    let driver = Rc::new(Driver::new(term));
                    self.groups.drivers.borrow_mut().insert(term.0.index, Rc::downgrade(&driver));
                    (driver.clone(), Task::spawn(driver.run(self.clone())))
                });
                driver.drive(&self, Tenure::handle_change);
            }
            watch.changed().await;
        }
    }

    fn terms(&self) -> Vec<Term> {
        self.look_around(|around| around.terms(|placement| self.owner(placement) == self.index))
    }

    fn home_of(&self, group: &str) -> Option<(PartitionId, PartitionState)> {
        let metadata = self.metadata();
        let topic = metadata.topic_named(OFFSETS_TOPIC)?;
        let state = &topic.partitions[group::partition_for(group, topic.partitions.len())];
        Some((PartitionId { topic: topic.id, index: state.index }, state.clone()))
    }

    fn driver(&self, partition: PartitionId) -> Result<Rc<Driver>, Refusal> {
        let driver = self.groups.drivers.borrow().get(&partition.index).and_then(Weak::upgrade);
        driver.ok_or_else(|| self.look_around(|around| around.refusal(partition)))
    }

    fn look_around<R>(&self, look: impl FnOnce(&Surroundings<Log>) -> R) -> R {
        let (replicas, metadata, config) = (self.replicas.borrow(), self.metadata(), self.config());
        let now = Now { instant: Instant::now(), unix_ms: log::now_ms() };
        look(&Surroundings { replicas: &replicas, metadata: &metadata, config: &config, now })
    }
}
