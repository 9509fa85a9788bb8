//! The coordinators of groups and of transactions, and the operations on them that both protocols call.
//!
//! A coordinator runs on the shard that leads its partition of `__consumer_offsets` or `__transaction_state`.

mod coordinator;
mod courier;
mod delivery;
mod driver;
mod gate;
mod surroundings;
mod tenure;
mod topic;
mod transactions;

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::time::{Duration, Instant};

use millrace_wire::group::{GroupListing, OFFSETS_TOPIC};
use millrace_wire::txn::TRANSACTIONS_TOPIC;
use millrace_wire::{ErrorCode, PartitionId, Refusal};
use rustc_hash::FxHashMap;

pub use self::coordinator::Request;
pub use self::courier::{Courier, Dispatch};
pub use self::delivery::Delivery;
use self::driver::Driver;
use self::surroundings::not_coordinator;
pub use self::surroundings::{Surroundings, Term, home_of};
pub use self::tenure::{Tenure, Work};
use self::transactions::Verifier;
use super::shard::{Interest, Shard};
use crate::config::Share;
use crate::coordination::{Answer, Now};
use crate::log::{self, Log};
use crate::runtime::Task;
use crate::{group, txn};

const WARNING_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Coordinators {
    /// Each belongs to its task.
    drivers: RefCell<FxHashMap<PartitionId, Weak<Driver>>>,
    verifier: Verifier,
    warned_at: Cell<Option<Instant>>,
}

impl Coordinators {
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
            self.warn(|| {
                format!("a shard's groups and transactions take {bytes} bytes: refusing new members, offsets and ids")
            });
        }
        bytes > limit
    }
}

impl Shard {
    /// Returns once the request has its place behind earlier ones. The inner future gives its answer.
    pub(super) async fn coordinate(self: &Rc<Self>, request: Request) -> impl Future<Output = Answer> + use<> {
        let submitted = match self.home_for(&request) {
            Ok((partition, owner)) => Ok(self.submit(owner, move |shard| shard.ask_driver(partition, request)).await),
            Err(refusal) => Err(refusal),
        };
        async move { submitted?.result().await }
    }

    /// With its shard. A bad id is refused by any broker, so that its client does not search for a coordinator.
    fn home_for(&self, request: &Request) -> Result<(PartitionId, u16), Refusal> {
        let metadata = self.metadata();
        let home = match request {
            Request::Group(it) => it.check_group_id().map(|()| home_of(&metadata, OFFSETS_TOPIC, it.group()))?,
            Request::Transaction(it) => {
                txn::check_id(it.id()).map(|()| home_of(&metadata, TRANSACTIONS_TOPIC, it.id()))?
            }
            Request::Marker(ending) => Some(ending.partition),
        };
        home.and_then(|home| Some((home, self.owner(metadata.partition(home)?.placement)))).ok_or_else(not_coordinator)
    }

    fn ask_driver(&self, partition: PartitionId, request: Request) -> impl Future<Output = Answer> + use<> {
        let answer = self.driver(partition).map(|driver| driver.ask(self, request));
        async move { answer?.recv().await.map_err(|_| not_coordinator())? }
    }

    pub(super) async fn list_groups(self: &Rc<Self>) -> Result<Vec<GroupListing>, Refusal> {
        let mut groups =
            self.list_all(OFFSETS_TOPIC, |tenure, around| Some(tenure.groups(around)?.list().collect())).await?;
        groups.sort_by(|one, other| one.group.cmp(&other.group));
        Ok(groups)
    }

    /// What this broker's coordinators in a topic list. It fails rather than leave any out.
    async fn list_all<T: Send + 'static>(
        self: &Rc<Self>,
        topic: &'static str,
        list: fn(&mut Tenure, &Surroundings<Log>) -> Option<Vec<T>>,
    ) -> Result<Vec<T>, Refusal> {
        let mut all = Vec::new();
        for index in 0..self.common.router.shards() {
            let here = move |shard: Rc<Shard>| async move { shard.list_here(topic, list) };
            all.extend(self.submit(index, here).await.result().await?);
        }
        Ok(all)
    }

    fn list_here<T>(
        &self,
        topic: &str,
        list: fn(&mut Tenure, &Surroundings<Log>) -> Option<Vec<T>>,
    ) -> Result<Vec<T>, Refusal> {
        if !self.replicas.borrow().has_lease(Instant::now()) {
            let cause = "this broker is not in touch with the quorum, and cannot tell what it coordinates";
            return Err(ErrorCode::COORDINATOR_NOT_AVAILABLE.because(cause));
        }
        let (mut all, topic) = (Vec::new(), self.metadata().topic_ids.get(topic).copied());
        for (partition, _) in self.terms().into_iter().filter(|(partition, _)| Some(partition.topic) == topic) {
            let listed = self.driver(partition).ok().and_then(|driver| driver.drive(self, list));
            let cause = || self.look_around(|around| around.refusal(partition)).message;
            all.extend(listed.ok_or_else(|| ErrorCode::COORDINATOR_LOAD_IN_PROGRESS.because(cause()))?);
        }
        Ok(all)
    }

    /// The group coordinators of this shard that may answer now.
    pub(super) fn visit_coordinators(&self, mut visit: impl FnMut(&group::Coordinator)) {
        self.visit_tenures(|tenure, around| tenure.groups(around).into_iter().for_each(&mut visit));
    }

    fn visit_tenures(&self, mut visit: impl FnMut(&mut Tenure, &Surroundings<Log>)) {
        for driver in self.terms().into_iter().filter_map(|(partition, _)| self.driver(partition).ok()) {
            driver.drive(self, &mut visit);
        }
    }

    /// Keeps a coordinator for each partition that the metadata gives to this shard.
    pub(super) async fn run_coordinators(self: Rc<Self>) {
        let _verifier = Task::spawn(self.clone().time_verifications());
        let watch = self.watchers.watch(vec![Interest::Metadata]);
        let mut tasks = FxHashMap::default();
        loop {
            let terms = self.terms();
            tasks.retain(|term, _| terms.contains(term));
            for term in terms {
                let (driver, _) = tasks.entry(term).or_insert_with(|| {
                    let driver = Rc::new(Driver::new(term));
                    self.coordinators.drivers.borrow_mut().insert(term.0, Rc::downgrade(&driver));
                    (driver.clone(), Task::spawn(driver.run(self.clone())))
                });
                driver.drive(&self, Tenure::handle_change);
            }
            self.drive_verifier(Courier::advance);
            watch.changed().await;
        }
    }

    fn terms(&self) -> Vec<Term> {
        self.look_around(|around| around.terms(|placement| self.owner(placement) == self.index))
    }

    fn driver(&self, partition: PartitionId) -> Result<Rc<Driver>, Refusal> {
        let driver = self.coordinators.drivers.borrow().get(&partition).and_then(Weak::upgrade);
        driver.ok_or_else(|| self.look_around(|around| around.refusal(partition)))
    }

    fn look_around<R>(&self, look: impl FnOnce(&Surroundings<Log>) -> R) -> R {
        let (replicas, metadata, config) = (self.replicas.borrow(), self.metadata(), self.config());
        let now = Now { instant: Instant::now(), unix_ms: log::now_ms() };
        look(&Surroundings { replicas: &replicas, metadata: &metadata, config: &config, now })
    }
}
