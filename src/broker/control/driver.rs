//! Runs the [`ControlPlane`] on the control executor, with real links, a real disk and the real time.

mod files;
mod handle;
mod shards;

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use async_channel::{Receiver, Sender};
use futures_lite::{FutureExt, future};
use millrace_wire::{ClusterId, PartitionId};

use super::{ControlPlane, Identity, Message, Output, rival};
use crate::broker::data_dir::DataDir;
use crate::broker::link::{ControlResult, FromShard, ToShards};
use crate::broker::peers::{Connection, Links, Local, PeerEvent, dial};
use crate::config::Config;
use crate::quorum::{self, LinkEvent, Quorum};
use crate::runtime;
use crate::runtime::disk::Volume;
use crate::runtime::net::Listener;
use crate::runtime::process::random_seed;
use crate::runtime::usage::ExecutorUsage;
pub use files::ClearLossy;
use files::{Done, Files};
use handle::{Call, Enquiry};
pub use handle::{ControlHandle, ControlInbox};
pub use shards::Progress;
use shards::{CHECK_INTERVAL, Shard};

const MAX_OPEN_CALLS: usize = 4096;

/// The driver's ends of one shard's bounded channels. They close when the driver's executor ends.
pub struct ShardLink {
    pub commands: Sender<ToShards>,
    /// Peer connections whose greeting names this shard.
    pub connections: Sender<Connection>,
    pub progress: Arc<Progress>,
}

pub struct Setup {
    pub config: Config,
    /// The caller keeps a clone, and so the directory's lock, for as long as a shard may write.
    pub data_dir: Arc<Mutex<DataDir>>,
    pub volume: Arc<Volume>,
    /// Bound to `config.peer_listener`.
    pub listener: Listener,
    pub shards: Vec<ShardLink>,
    pub lossy: Vec<PartitionId>,
    pub clear_lossy: ClearLossy,
    pub inbox: ControlInbox,
}

/// Runs until [`ControlHandle::stop`], and then hands over this broker's roles. After an error the broker must stop.
pub async fn run(setup: Setup) -> Result<()> {
    let Setup { config, data_dir, volume, listener, shards, lossy, clear_lossy, inbox } = setup;
    let (files, stored) = Files::open(&config, data_dir, volume, clear_lossy).await?;
    let local = inbox.local.clone();
    let (directory, cluster_id) = files.ids();
    if let Some(cluster_id) = cluster_id {
        local.cluster_id.get_or_init(|| cluster_id);
    }
    let settings = quorum::Settings {
        broker: local.broker,
        incarnation: local.incarnation,
        directory,
        cluster_id: cluster_id.unwrap_or(ClusterId::NONE),
        endpoint: local.endpoint.clone(),
        voters: config.voters.clone(),
        bootstrap: config.bootstrap_servers.clone(),
        session_timeout: config.session_timeout,
        snapshot_entries: quorum::Settings::SNAPSHOT_ENTRIES,
    };
    let now = Instant::now();
    let identity = Identity { directory, shards: shards.len() as u16, lossy };
    let quorum = Quorum::new(settings, stored, random_seed(), now);
    let (links, peer_events) = Links::start(local, listener, shards.iter().map(|it| it.connections.clone()).collect());
    if config.peer_listener != inbox.local.endpoint {
        check_address_is_ours(&inbox.local).await?;
    }
    let driver = Driver {
        plane: ControlPlane::new(&config, &identity, quorum, random_seed(), now),
        links,
        peer_events,
        files,
        shards: shards.into_iter().map(|link| Shard::new(link.commands, link.progress)).collect(),
        inbox,
        calls: BTreeMap::new(),
        last_token: 0,
        check_at: now + CHECK_INTERVAL,
        stuck: false,
        stopping: false,
    };
    driver.run().await
}

/// A broker that binds one address and announces another may be a copy of a running broker, which its peers could not
/// tell from a restart.
async fn check_address_is_ours(local: &Local) -> Result<()> {
    /// Behind address translation a broker may be unable to reach itself.
    const PATIENCE: Duration = Duration::from_millis(300);
    let answer = runtime::timeout(PATIENCE, dial(local, local.broker, &local.endpoint, None)).await;
    if matches!(answer, Ok(Ok(connection)) if connection.hello.incarnation != local.incarnation) {
        bail!(rival::id_in_use(local.broker, &local.endpoint));
    }
    Ok(())
}

enum Event {
    Stop,
    Disk(Result<Done>),
    Peer(PeerEvent<Message>),
    Shard(FromShard),
    Enquiry(Enquiry),
    Call(Call),
}

struct Driver {
    plane: ControlPlane,
    links: Links<Message>,
    peer_events: Receiver<PeerEvent<Message>>,
    files: Files,
    shards: Vec<Shard>,
    inbox: ControlInbox,
    calls: BTreeMap<u64, Sender<ControlResult>>,
    last_token: u64,
    check_at: Instant,
    /// Withdrawn because of a shard or a disk.
    stuck: bool,
    stopping: bool,
}

impl Driver {
    async fn run(mut self) -> Result<()> {
        loop {
            while let Some(output) = self.plane.poll_output() {
                self.carry_out(output)?;
            }
            self.inbox.set_sessions_expired(self.plane.sessions_expired());
            if self.plane.has_stopped() {
                return Ok(());
            }
            runtime::yield_if_needed().await;

            let deadline = self.plane.next_deadline().min(self.check_at);
            if let Ok(event) = runtime::timeout_at(deadline, self.next_event()).await {
                self.handle(event, Instant::now())?;
            }
            // Also after an event, or a steady stream of them would stop the timers.
            let now = Instant::now();
            if self.plane.next_deadline() <= now {
                self.plane.handle_tick(now);
            }
            if self.check_at <= now {
                self.check_shards(now);
            }
        }
    }

    /// In order of urgency: clients can wait, and sessions cannot.
    async fn next_event(&self) -> Event {
        async fn from<T>(channel: &Receiver<T>, wanted: bool, event: fn(T) -> Event) -> Event {
            if wanted && let Ok(item) = channel.recv().await {
                return event(item);
            }
            future::pending().await
        }

        from(&self.inbox.stop, !self.stopping, |()| Event::Stop)
            .or(from(&self.files.done, true, Event::Disk))
            .or(from(&self.peer_events, true, Event::Peer))
            .or(from(&self.inbox.from_shards, true, Event::Shard))
            .or(from(&self.inbox.enquiries, true, Event::Enquiry))
            .or(from(&self.inbox.calls, self.calls.len() < MAX_OPEN_CALLS, Event::Call))
            .await
    }

    fn handle(&mut self, event: Event, now: Instant) -> Result<()> {
        match event {
            Event::Stop => {
                self.stopping = true;
                self.plane.shut_down(now);
            }
            Event::Disk(done) => match done? {
                Done::Stored(id) => self.plane.handle_stored(id, now),
                // No record is written to a directory that does not yet say which cluster it belongs to.
                Done::Joined => self.shards.iter_mut().for_each(Shard::release),
            },
            Event::Peer(PeerEvent::Message(from, message)) => self.plane.handle_message(from, message, now),
            Event::Peer(PeerEvent::Link(peer, event)) => {
                if let LinkEvent::Up { incarnation, .. } = event {
                    self.links.note_up(peer, incarnation);
                }
                self.plane.handle_link(peer, event, now);
            }
            Event::Shard(message) => self.plane.handle_shard(message, now),
            Event::Enquiry(reply) => _ = reply.try_send((self.plane.report(now), ExecutorUsage::now())),
            Event::Call(Call { request, deadline, reply }) => {
                self.last_token += 1;
                self.calls.insert(self.last_token, reply);
                self.plane.handle_request(self.last_token, request, deadline, now);
            }
        }
        Ok(())
    }

    fn carry_out(&mut self, output: Output) -> Result<()> {
        match output {
            Output::Send { to, message } => {
                if let Some(endpoint) = self.plane.quorum().endpoint(to) {
                    self.links.send(to, endpoint, &message);
                }
            }
            Output::SendOnce { to, endpoint, message } => self.links.send_once(to, endpoint, &message),
            Output::Probe(peer) => {
                if let Some(endpoint) = self.plane.quorum().probe_endpoint(peer) {
                    self.links.probe(peer, endpoint);
                }
            }
            Output::Discover(endpoint) => self.links.discover(endpoint),
            Output::Store(store) => self.files.store(store),
            Output::ToShards(command) => self.shards.iter().for_each(|shard| shard.send(command.clone())),
            Output::Reply(token, result) => {
                // The client may have gone.
                _ = self.calls.remove(&token).map(|reply| reply.try_send(result));
            }
            Output::Joined(cluster_id) => {
                self.files.join_cluster(cluster_id);
                self.inbox.local.cluster_id.get_or_init(|| cluster_id);
            }
            Output::LossesNoted => self.files.clear_lossy(),
            Output::Fatal(reason) => bail!(reason),
        }
        Ok(())
    }

    fn check_shards(&mut self, now: Instant) {
        self.check_at = now + CHECK_INTERVAL;
        if self.stopping {
            return;
        }
        let verdicts: Vec<bool> = self.shards.iter_mut().map(Shard::check).collect();
        let stuck_shard = verdicts.iter().position(|stuck| *stuck).map(|shard| format!("shard {shard} or its disk"));
        let stuck = stuck_shard.or(self.files.check().then(|| "the disk of the quorum's log".to_owned()));
        match (std::mem::replace(&mut self.stuck, stuck.is_some()), stuck) {
            (false, Some(part)) => {
                tracing::warn!("{part} has stalled: leaving this broker's partitions to the others");
                self.plane.withdraw(now);
            }
            (true, None) => {
                tracing::info!("nothing is stalled any more: registering anew");
                self.plane.restore(now);
            }
            _ => {}
        }
    }
}
