//! A cluster that lives as long as its test.

use std::fs;
use std::path::PathBuf;
use std::sync::{Condvar, Mutex};

use anyhow::{Context, Result};
use millrace_client::{ClientConfig, Login, Security};
use millrace_loadgen::cluster::{self as local, Broker, Spec};
use millrace_wire::client::*;
use millrace_wire::sasl::SecurityProtocol;
use millrace_wire::{BrokerId, Endpoint, TopicState};

use super::{BINARY, Connection, PATIENCE, eventually, scratch_dir, wait_for};

/// Executors lock memory, of which a user has little, so a machine with many cores must not run every test at once.
const MOST_CLUSTERS: usize = 4;
static CLUSTERS: (Mutex<usize>, Condvar) = (Mutex::new(0), Condvar::new());

pub struct Turn;

impl Turn {
    pub fn wait() -> Self {
        *CLUSTERS.1.wait_while(CLUSTERS.0.lock().unwrap(), |running| *running == MOST_CLUSTERS).unwrap() += 1;
        Self
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        *CLUSTERS.0.lock().unwrap() -= 1;
        CLUSTERS.1.notify_one();
    }
}

/// Dropping it kills its brokers and removes their data. If the test is failing, it first prints their logs.
pub struct Cluster {
    /// By broker id.
    pub endpoints: Vec<Endpoint>,
    /// What its own methods connect with. If it is secured, that is the user `admin`.
    pub security: Security,
    local: local::Cluster,
    /// The brokers that should answer: started, and not since stopped or frozen.
    awake: Vec<BrokerId>,
    dir: tempfile::TempDir,
    _turn: Turn,
}

impl Cluster {
    /// Each broker has two shards unless `settings` say otherwise. A fourth broker does not vote, and five all do.
    pub fn start(brokers: usize, settings: &[&str]) -> Self {
        Self::secured(SecurityProtocol::PLAINTEXT, brokers, settings)
    }

    /// As `millrace cluster --security` makes it.
    pub fn secured(protocol: SecurityProtocol, brokers: usize, settings: &[&str]) -> Self {
        let mut cluster = Self::prepare_secured(protocol, brokers, settings);
        cluster.start_all();
        cluster
    }

    /// Writes the brokers' files, and starts none.
    pub fn prepare(brokers: usize, settings: &[&str]) -> Self {
        Self::prepare_secured(SecurityProtocol::PLAINTEXT, brokers, settings)
    }

    pub fn prepare_secured(security: SecurityProtocol, brokers: usize, settings: &[&str]) -> Self {
        let (turn, dir) = (Turn::wait(), scratch_dir());
        let defaults = ["shards=2", "cpus=none", "broker.session.timeout.ms=120000"];
        let settings = defaults.iter().chain(settings).map(|text| text.to_string()).collect();
        let local =
            local::Cluster::prepare(&Spec { settings, security, ..Spec::new(BINARY, dir.path(), brokers) }).unwrap();
        Self {
            endpoints: local.endpoints(),
            security: local.client_config().security,
            local,
            awake: Vec::new(),
            dir,
            _turn: turn,
        }
    }

    /// Of a file in its directory, such as `client.properties` or `security/ca.pem`.
    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// The cluster's own TLS, with another login or none.
    pub fn security_of(&self, login: Option<Login>) -> Security {
        Security { login, ..self.security.clone() }
    }

    /// With `security`, and all the patience of a test.
    pub fn client_config(&self) -> ClientConfig {
        let security = self.security.clone();
        ClientConfig { security, connect_timeout: PATIENCE, call_timeout: PATIENCE, ..self.local.client_config() }
    }

    pub fn ids(&self) -> Vec<BrokerId> {
        (0..self.endpoints.len() as i32).map(BrokerId).collect()
    }

    pub fn all_but(&self, id: BrokerId) -> Vec<BrokerId> {
        self.ids().into_iter().filter(|&other| other != id).collect()
    }

    /// The value for a command's `-b`.
    pub fn bootstrap(&self) -> String {
        self.endpoints.iter().map(Endpoint::to_string).collect::<Vec<_>>().join(",")
    }

    pub fn metrics_endpoint(&self, id: BrokerId) -> Endpoint {
        self.local.metrics_endpoint(id)
    }

    pub fn broker(&mut self, id: BrokerId) -> &mut Broker {
        self.local.broker(id)
    }

    /// Does not wait for it. `overrides` are `key=value`.
    pub fn launch(&mut self, id: BrokerId, overrides: &[&str]) {
        self.broker(id).start_with(overrides).unwrap();
        // It is still listed if it stopped by itself.
        self.awake.retain(|&other| other != id);
        self.awake.push(id);
    }

    /// Starts the brokers that are down, and waits until all have registered.
    pub fn start_all(&mut self) {
        for id in self.ids() {
            if self.broker(id).pid().is_none() {
                self.launch(id, &[]);
            }
        }
        self.wait_until_ready();
    }

    /// Waits until each broker that is awake knows that exactly those are, and that one of them is the controller.
    #[track_caller]
    pub fn wait_until_ready(&mut self) {
        let awake = self.awake.clone();
        let is_complete = |view: &MetadataResponse| {
            let listed = view.brokers.iter().all(|broker| awake.contains(&broker.id));
            listed && view.brokers.len() == awake.len() && awake.contains(&view.controller)
        };
        for &id in &awake {
            let look = || {
                self.local.check_running().unwrap();
                self.metadata(id)
            };
            wait_for(&format!("broker {id} to see {awake:?}"), look, is_complete);
        }
    }

    pub fn kill(&mut self, id: BrokerId) {
        self.broker(id).kill().unwrap();
        self.awake.retain(|&other| other != id);
    }

    /// Freezes them all first, so that none sees another die.
    pub fn kill_all(&mut self) {
        let running = self.awake.clone();
        running.iter().for_each(|&id| self.freeze(id));
        running.iter().for_each(|&id| self.kill(id));
    }

    /// SIGTERM, after which it must exit with 0.
    pub fn stop(&mut self, id: BrokerId) {
        assert!(self.broker(id).stop().unwrap().success());
        self.awake.retain(|&other| other != id);
    }

    /// SIGTERM, after which each must exit with 0.
    pub fn stop_all(&mut self) {
        self.local.check_running().unwrap();
        self.local.stop().unwrap();
        self.awake.clear();
    }

    /// Returns once every thread has stopped.
    pub fn freeze(&mut self, id: BrokerId) {
        self.broker(id).freeze().unwrap();
        self.awake.retain(|&other| other != id);
        let threads = format!("/proc/{}/task", self.broker(id).pid().unwrap());
        let states =
            || fs::read_dir(&threads)?.map(|thread| Ok(fs::read_to_string(thread?.path().join("stat"))?)).collect();
        wait_for("SIGSTOP to land", states, |states: &Vec<String>| states.iter().all(|state| state.contains(") T ")));
    }

    pub fn thaw(&mut self, id: BrokerId) {
        self.broker(id).thaw().unwrap();
        self.awake.push(id);
    }

    pub fn wait_for_log_line(&mut self, id: BrokerId, words: &str) {
        wait_for(
            &format!("broker {id} to log {words:?}"),
            || Ok(self.broker(id).log_tail()),
            |log| log.contains(words),
        );
    }

    pub fn try_connect(&self, id: BrokerId) -> Result<Connection> {
        anyhow::ensure!(self.awake.contains(&id), "broker {id} is not awake");
        Connection::open_as(&self.endpoints[id.0 as usize], None, &self.security)
    }

    #[track_caller]
    pub fn connect(&self, id: BrokerId) -> Connection {
        eventually("a connection", || self.try_connect(id))
    }

    /// Sends a request to the broker that has been awake longest.
    pub fn call<T: TryFrom<Response, Error = Response>>(&self, request: impl Into<Request>) -> Result<T> {
        self.try_connect(self.awake[0])?.call(request)
    }

    pub fn metadata(&self, id: BrokerId) -> Result<MetadataResponse> {
        self.try_connect(id)?.call(MetadataRequest { all_topics: true, ..Default::default() })
    }

    /// The topic as each broker that is awake sees it.
    pub fn views_of(&self, topic: &str) -> Result<Vec<TopicState>> {
        let view = |&id| {
            let state = self.metadata(id)?.topics.into_iter().find(|state| state.name == topic);
            state.with_context(|| format!("broker {id} does not know the topic {topic}"))
        };
        self.awake.iter().map(view).collect()
    }

    pub fn controller(&self) -> BrokerId {
        let view =
            wait_for("a controller", || self.metadata(self.awake[0]), |view| self.awake.contains(&view.controller));
        view.controller
    }

    pub fn quorum_status(&self) -> Result<QuorumStatusResponse> {
        self.quorum_status_of(self.awake[0])
    }

    pub fn quorum_status_of(&self, id: BrokerId) -> Result<QuorumStatusResponse> {
        self.try_connect(id)?.call(QuorumStatusRequest { timeout_ms: 5000 })
    }

    /// The JSON of a node in the quorum's tree.
    #[track_caller]
    pub fn node(&self, path: &str) -> serde_json::Value {
        let read = || self.call::<QuorumReadResponse>(QuorumReadRequest { path: path.to_owned(), timeout_ms: 5000 });
        serde_json::from_str(&eventually(path, read).value.unwrap()).unwrap()
    }

    pub fn status(&self, id: BrokerId) -> Result<BrokerStatusResponse> {
        self.try_connect(id)?.call(BrokerStatusRequest { with_replicas: true })
    }

    pub fn counter(&self, id: BrokerId, name: &str) -> u64 {
        self.status(id).unwrap().counters.iter().find(|counter| counter.name == name).unwrap().value
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for (id, broker) in self.local.brokers().iter().enumerate() {
                let log = fs::read_to_string(broker.log_file()).unwrap_or_default();
                let lines: Vec<_> = log.lines().collect();
                eprintln!("---- broker {id} ----\n{}", lines[lines.len().saturating_sub(60)..].join("\n"));
            }
        }
    }
}
