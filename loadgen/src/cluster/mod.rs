//! A cluster of `millrace serve` processes on loopback, for `millrace cluster`, `loadgen --local` and the tests.

mod broker;
mod child;
mod ports;
mod properties;
mod proxy;
mod security;

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use millrace_client::{Admin, ClientConfig, Security};
use millrace_wire::client::{MetadataRequest, MetadataResponse};
use millrace_wire::sasl::SecurityProtocol;
use millrace_wire::{BrokerId, Endpoint};

pub use broker::Broker;
pub use ports::{MAX_BROKERS, Ports};
pub use properties::is_per_broker;
use properties::{Cores, Plan};
pub use proxy::Proxy;
use proxy::Route;
use security::{Keys, write_private};

/// Long enough to recover large logs on a busy machine.
const READY_LIMIT: Duration = Duration::from_secs(120);
/// A killed process can hold its ports and locks a moment longer.
const RELEASE_LIMIT: Duration = Duration::from_secs(2);

#[derive(Clone, Debug)]
pub struct Spec {
    /// The `millrace` executable.
    pub binary: PathBuf,
    /// Made if it is missing, reopened if it holds a cluster, and never removed.
    pub dir: PathBuf,
    pub brokers: usize,
    /// The first of a hundred ports. None claims a free block.
    pub port: Option<u16>,
    /// `key=value`, for every broker.
    pub settings: Vec<String>,
    /// The brokers reach each other through a `Proxy`.
    pub proxied: bool,
    /// Each broker's disk obeys its `disk_fault_file`.
    pub faulty_disks: bool,
    /// Each broker's transaction coordinators obey its `transaction_fault_file`.
    pub faulty_coordinators: bool,
    /// Of the clients' listener. The brokers are secured to match.
    pub security: SecurityProtocol,
}

impl Spec {
    pub fn new(binary: impl Into<PathBuf>, dir: impl Into<PathBuf>, brokers: usize) -> Self {
        let (binary, dir) = (binary.into(), dir.into());
        Self {
            binary,
            dir,
            brokers,
            port: None,
            settings: Vec::new(),
            proxied: false,
            faulty_disks: false,
            faulty_coordinators: false,
            security: SecurityProtocol::PLAINTEXT,
        }
    }
}

/// Dropping it kills its brokers.
#[derive(Debug)]
pub struct Cluster {
    brokers: Vec<Broker>,
    proxy: Option<Proxy>,
    ports: Ports,
    security: Security,
    client_file: Option<PathBuf>,
    _lock: File,
}

impl Cluster {
    /// Starts every broker, and returns when topics can be created.
    pub async fn start(spec: &Spec) -> Result<Self> {
        let mut cluster = Self::prepare(spec)?;
        cluster.brokers.iter_mut().try_for_each(Broker::start)?;
        cluster.wait_until_ready().await?;
        Ok(cluster)
    }

    /// Writes the brokers' files, and starts none of them.
    pub fn prepare(spec: &Spec) -> Result<Self> {
        ensure!((1..=MAX_BROKERS).contains(&spec.brokers), "a local cluster has 1 to {MAX_BROKERS} brokers");
        let ports = spec.port.map_or_else(Ports::claim, Ports::starting_at)?;
        let dir = std::path::absolute(&spec.dir).context("the cluster's directory has no usable name")?;
        let home = |id| dir.join(format!("broker-{id}"));
        let brokers: Vec<_> = (0..spec.brokers).map(|id| Broker::new(&spec.binary, &home(id))).collect();
        let voters = voters_among(spec.brokers);
        let keys = Keys { protocol: spec.security, dir: dir.clone() };
        let plan = Plan { spec, voters, ports: &ports, keys: &keys, cores: Cores::detect() };
        let files = brokers.iter().enumerate().map(|(id, broker)| plan.properties(id, broker));
        let files = files.collect::<Result<Vec<_>>>()?;

        let lock = lock(&dir)?;
        if let Some(earlier) = stored_voters(&brokers[0]).filter(|&earlier| earlier != voters) {
            let dir = dir.display();
            bail!("the cluster in {dir} has {earlier} voters, not {voters}: give its old number of brokers");
        }
        (0..spec.brokers)
            .flat_map(|id| [ports.client(id), ports.peer(id), ports.metrics(id)])
            .try_for_each(wait_until_free)?;
        brokers.iter().zip(files).try_for_each(|(broker, text)| write_private(&broker.config_file(), &text))?;
        let (security, client_file) = (keys.prepare()?, keys.client_file());
        let route = |id| Route { broker: BrokerId(id as i32), dialled: ports.peer(id), bound: ports.behind_proxy(id) };
        let proxy = spec.proxied.then(|| Proxy::start((0..spec.brokers).map(route)));
        let proxy = proxy.transpose().context("cannot start the proxy between the brokers")?;
        Ok(Self { brokers, proxy, ports, security, client_file, _lock: lock })
    }

    /// Fails unless the cluster is `proxied`.
    pub fn proxy(&self) -> Result<&Proxy> {
        self.proxy.as_ref().context("the cluster was started without a proxy")
    }

    /// Indexed by broker id.
    pub fn brokers(&mut self) -> &mut [Broker] {
        &mut self.brokers
    }

    /// Panics if the cluster has no such broker.
    pub fn broker(&mut self, id: BrokerId) -> &mut Broker {
        &mut self.brokers[id.0 as usize]
    }

    /// Where each broker takes clients, indexed by broker id.
    pub fn endpoints(&self) -> Vec<Endpoint> {
        (0..self.brokers.len()).map(|id| Endpoint { host: "127.0.0.1".into(), port: self.ports.client(id) }).collect()
    }

    /// Where a broker serves `/metrics`, `/healthz` and `/readyz`.
    pub fn metrics_endpoint(&self, id: BrokerId) -> Endpoint {
        Endpoint { host: "127.0.0.1".into(), port: self.ports.metrics(id.0 as usize) }
    }

    /// If the cluster is secured, it is that of the user `admin`.
    pub fn client_config(&self) -> ClientConfig {
        ClientConfig { security: self.security.clone(), ..ClientConfig::new(self.endpoints()) }
    }

    /// The same for a command's `--command-config`, if the cluster is secured.
    pub fn client_file(&self) -> Option<&Path> {
        self.client_file.as_deref()
    }

    /// The value for a command's `-b`.
    pub fn bootstrap(&self) -> String {
        self.endpoints().iter().map(Endpoint::to_string).collect::<Vec<_>>().join(",")
    }

    /// Waits until each running broker knows of a controller and of all the others. None may be frozen.
    pub async fn wait_until_ready(&mut self) -> Result<()> {
        let deadline = Instant::now() + READY_LIMIT;
        let running: Vec<_> = (0..self.brokers.len()).filter(|&id| self.brokers[id].pid().is_some()).collect();
        let endpoints = self.endpoints();
        let is_complete = |view: MetadataResponse| {
            let is_listed = |&id: &usize| view.brokers.iter().any(|broker| broker.id.0 as usize == id);
            running.contains(&(view.controller.0 as usize)) && running.iter().all(is_listed)
        };
        for &id in &running {
            loop {
                self.check_running()?;
                let view =
                    tokio::time::timeout(Duration::from_millis(500), metadata(&endpoints[id], &self.security)).await;
                if view.is_ok_and(|view| view.is_ok_and(is_complete)) {
                    break;
                }
                if Instant::now() >= deadline {
                    bail!("broker {id} was not ready within {READY_LIMIT:?}:\n{}", self.brokers[id].log_tail());
                }
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        }
        self.check_running()
    }

    /// Fails, with its last words, if a broker has ended by itself since the last call.
    pub fn check_running(&mut self) -> Result<()> {
        self.check_running_except(|_| false)
    }

    pub(crate) fn check_running_except(&mut self, was_killed: impl Fn(BrokerId) -> bool) -> Result<()> {
        for (id, broker) in self.brokers.iter_mut().enumerate() {
            if let Some(status) = broker.poll_exit().filter(|_| !was_killed(BrokerId(id as i32))) {
                bail!("broker {id} ended ({status}). From {}:\n{}", broker.log_file().display(), broker.log_tail());
            }
        }
        Ok(())
    }

    /// Stops the running brokers together with SIGTERM, and fails unless each exits with 0.
    pub fn stop(&mut self) -> Result<()> {
        let asked: Vec<_> = (0..self.brokers.len()).filter(|&id| self.brokers[id].ask_to_stop().is_ok()).collect();
        let mut outcome = Ok(());
        for id in asked {
            let broker = &mut self.brokers[id];
            outcome = outcome.and(broker.wait_for_exit().and_then(|status| {
                ensure!(status.success(), "broker {id} did not stop cleanly ({status}):\n{}", broker.log_tail());
                Ok(())
            }));
        }
        outcome
    }
}

fn voters_among(brokers: usize) -> usize {
    match brokers {
        ..3 => 1,
        3..5 => 3,
        5.. => 5,
    }
}

/// How many voters the broker's data was written with.
fn stored_voters(broker: &Broker) -> Option<usize> {
    let text = fs::read_to_string(broker.config_file()).ok().filter(|_| broker.data_dir().exists())?;
    Some(text.lines().find(|line| line.starts_with("controller.quorum.voters"))?.matches('@').count())
}

fn lock(dir: &Path) -> Result<File> {
    let file = fs::create_dir_all(dir).and_then(|()| File::open(dir));
    let file = file.with_context(|| format!("cannot open the directory {}", dir.display()))?;
    let locked = once_released(|| Ok(file.try_lock()?));
    let is_taken = locked.is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
    ensure!(!is_taken, "another cluster is running in {}: stop it, or choose another directory", dir.display());
    Ok(file)
}

/// Checked here as well as by the broker, or a stranger on that port could pass for a broker that is ready.
fn wait_until_free(port: u16) -> Result<()> {
    once_released(|| ports::listen(port).map(drop))
        .map_err(|error| anyhow!("cannot listen on 127.0.0.1:{port}: {error}. Choose other ports with --port"))
}

fn once_released(take: impl Fn() -> io::Result<()>) -> io::Result<()> {
    let deadline = Instant::now() + RELEASE_LIMIT;
    loop {
        match take() {
            Err(error) if Instant::now() < deadline && error.kind() != ErrorKind::PermissionDenied => {
                std::thread::sleep(Duration::from_millis(20));
            }
            outcome => return outcome,
        }
    }
}

async fn metadata(endpoint: &Endpoint, security: &Security) -> Result<MetadataResponse> {
    let config = ClientConfig { security: security.clone(), ..ClientConfig::new(vec![endpoint.clone()]) };
    let admin = Admin::connect(&config).await?;
    Ok(admin.ask_broker(endpoint, MetadataRequest::default()).await?)
}
