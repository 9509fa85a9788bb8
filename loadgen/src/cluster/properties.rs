//! What goes into each broker's `server.properties`.

use std::fmt::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::security::Keys;
use super::{Broker, Ports, Spec};

/// Each broker needs its own value of these.
const RESERVED: [&str; 7] = [
    "broker.id",
    "listeners",
    "peer.listener",
    "metrics.listener",
    "controller.quorum.voters",
    "log.dirs",
    "metadata.log.dir",
];
/// And of these, behind a proxy.
const RESERVED_FOR_PROXY: [&str; 2] = ["advertised.listeners", "controller.listener.names"];
const DISK_FAULT_FILE: &str = "disk.fault.file";
const TRANSACTION_FAULT_FILE: &str = "transaction.fault.file";

/// Whether this `key=value` could suit only one of a cluster's brokers.
pub fn is_per_broker(setting: &str) -> bool {
    crate::split_setting(setting).is_ok_and(|(key, _)| RESERVED.contains(&key) || RESERVED_FOR_PROXY.contains(&key))
}

/// Names and values.
pub(super) type Lines<'a> = Vec<(&'a str, String)>;

/// The cores that this process may use.
pub(super) struct Cores {
    /// The affinity mask.
    pub ids: Vec<usize>,
    /// Less than the mask holds, where a cgroup sets a quota.
    pub usable: usize,
}

impl Cores {
    pub fn detect() -> Self {
        use rustix::thread::{CpuSet, sched_getaffinity};
        let mask = sched_getaffinity(None).unwrap_or_default();
        let ids = (0..CpuSet::MAX_CPU).filter(|&id| mask.is_set(id)).collect();
        Self { ids, usable: std::thread::available_parallelism().map_or(1, usize::from) }
    }
}

pub(super) struct Plan<'a> {
    pub spec: &'a Spec,
    pub voters: usize,
    pub ports: &'a Ports,
    pub keys: &'a Keys,
    pub cores: Cores,
}

impl Plan<'_> {
    pub fn properties(&self, broker: usize, files: &Broker) -> Result<String> {
        let Spec { brokers, ref settings, proxied, faulty_disks, faulty_coordinators, .. } = *self.spec;
        let given = settings.iter().map(|text| crate::split_setting(text)).collect::<Result<Vec<_>>>()?;
        for (key, _) in &given {
            let is_reserved = RESERVED.contains(key)
                || proxied && RESERVED_FOR_PROXY.contains(key)
                || faulty_disks && *key == DISK_FAULT_FILE
                || faulty_coordinators && *key == TRANSACTION_FAULT_FILE;
            ensure!(!is_reserved, "{key} cannot be set: each broker of a local cluster gets its own");
        }
        let value_of = |name| given.iter().rev().find(|(key, _)| *key == name).map(|(_, value)| *value);
        let voters: Vec<_> = (0..self.voters).map(|id| format!("{id}@127.0.0.1:{}", self.ports.peer(id))).collect();
        let mut listeners = format!("{}://127.0.0.1:{}", self.keys.protocol, self.ports.client(broker));
        if proxied {
            write!(listeners, ",PEER://127.0.0.1:{}", self.ports.behind_proxy(broker))?;
        }

        let mut lines = vec![
            ("broker.id", broker.to_string()),
            ("listeners", listeners),
            ("controller.quorum.voters", voters.join(",")),
            ("metrics.listener", format!("127.0.0.1:{}", self.ports.metrics(broker))),
            ("log.dirs", path_text(&files.data_dir())?),
            ("delete.topic.enable", "true".to_owned()),
        ];
        lines.extend(self.keys.broker_settings(value_of("authorizer.class.name").is_some())?);
        if faulty_disks {
            lines.push((DISK_FAULT_FILE, path_text(&files.disk_fault_file())?));
        }
        if faulty_coordinators {
            lines.push((TRANSACTION_FAULT_FILE, path_text(&files.transaction_fault_file())?));
        }
        if proxied {
            lines.push(("controller.listener.names", "PEER".to_owned()));
            lines.push(("advertised.listeners", format!("PEER://127.0.0.1:{}", self.ports.peer(broker))));
        } else if broker >= self.voters {
            lines.push(("peer.listener", format!("127.0.0.1:{}", self.ports.peer(broker))));
        }
        if value_of("cpus").is_none() {
            let fair_share = (self.cores.usable / brokers).max(1);
            let shards = value_of("shards").and_then(|text| text.parse().ok()).unwrap_or(fair_share);
            lines.push(("shards", shards.to_string()));
            lines.push(("cpus", self.cpus(broker, shards)));
        }
        for (key, value) in given {
            lines.retain(|(earlier, _)| *earlier != key);
            lines.push((key, value.to_owned()));
        }
        Ok(render(lines))
    }

    /// Under a quota the mask is shared with strangers, so pinning would only stop the scheduler from avoiding them.
    fn cpus(&self, broker: usize, shards: usize) -> String {
        let Cores { ids, usable } = &self.cores;
        if shards == 0 || shards.saturating_mul(self.spec.brokers) > *usable || *usable < ids.len() {
            return "none".to_owned();
        }
        ids.iter().skip(broker * shards).take(shards).map(usize::to_string).collect::<Vec<_>>().join(",")
    }
}

pub(super) fn render(lines: Lines<'_>) -> String {
    let escape = |value: String| value.replace('\\', "\\\\").replace('\n', "\\n").replace('\r', "\\r");
    let lines: String = lines.into_iter().map(|(key, value)| format!("{key}={}\n", escape(value))).collect();
    format!("# Written again each time the cluster starts.\n{lines}")
}

pub(super) fn path_text(path: &Path) -> Result<String> {
    path.to_str().map(str::to_owned).with_context(|| format!("{} is not valid UTF-8", path.display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(broker: usize, brokers: usize, cores: &[usize], settings: &[&str]) -> Result<String> {
        let settings = settings.iter().map(|text| text.to_string()).collect();
        file_of(broker, &Spec { settings, ..Spec::new("", "", brokers) }, cores)
    }

    fn file_of(broker: usize, spec: &Spec, cores: &[usize]) -> Result<String> {
        let (ports, cores) = (Ports::starting_at(9000)?, Cores { ids: cores.to_vec(), usable: cores.len() });
        let files = Broker::new(&spec.binary, Path::new("/d\\x"));
        let keys = Keys { protocol: spec.security, dir: spec.dir.clone() };
        Plan { spec, voters: 3, ports: &ports, keys: &keys, cores }.properties(broker, &files)
    }

    #[test]
    fn brokers_get_disjoint_cores_when_there_are_enough() {
        let cores = [0, 1, 4, 5, 8, 9, 12];
        for (broker, cpus) in ["0,1", "4,5", "8,9"].into_iter().enumerate() {
            assert!(file(broker, 3, &cores, &[]).unwrap().ends_with(&format!("shards=2\ncpus={cpus}\n")));
        }
    }

    #[test]
    fn brokers_are_unpinned_when_cores_are_short() {
        assert!(file(0, 3, &[0, 1], &[]).unwrap().ends_with("shards=1\ncpus=none\n"));
        assert!(file(0, 3, &[0, 1, 2], &["shards=2"]).unwrap().ends_with("cpus=none\nshards=2\n"));
    }

    #[test]
    fn only_a_broker_that_is_no_voter_names_its_peer_port() {
        assert!(!file(2, 4, &[0], &[]).unwrap().contains("peer.listener"));
        let text = file(3, 4, &[0], &[]).unwrap();
        assert!(text.contains("listeners=PLAINTEXT://127.0.0.1:9003\n"), "{text}");
        assert!(text.contains("peer.listener=127.0.0.1:9027\n"), "{text}");
        assert!(text.contains("voters=0@127.0.0.1:9024,1@127.0.0.1:9025,2@127.0.0.1:9026\n"), "{text}");
        assert!(text.contains("log.dirs=/d\\\\x/data\n"), "{text}");
    }

    #[test]
    fn behind_a_proxy_a_voter_and_an_observer_alike_advertise_its_port() {
        for broker in [2, 3] {
            let text = file_of(broker, &Spec { proxied: true, ..Spec::new("", "", 4) }, &[0]).unwrap();
            assert!(text.contains(&format!(",PEER://127.0.0.1:{}\n", 9048 + broker)), "{text}");
            assert!(text.contains(&format!("advertised.listeners=PEER://127.0.0.1:{}\n", 9024 + broker)), "{text}");
            assert!(!text.contains("peer.listener"), "{text}");
        }
    }

    #[test]
    fn no_setting_can_lead_around_the_proxy_or_the_faulty_disk() {
        for setting in ["advertised.listeners=a:1", "controller.listener.names=A", "disk.fault.file=/x"] {
            let spec = Spec { settings: vec![setting.to_owned()], ..Spec::new("", "", 3) };
            assert!(file_of(0, &spec, &[0]).is_ok());
            let refusal = file_of(0, &Spec { proxied: true, faulty_disks: true, ..spec }, &[0]).unwrap_err();
            assert!(refusal.to_string().contains("cannot be set"), "{refusal}");
        }
    }

    #[test]
    fn the_users_settings_replace_the_defaults_but_not_a_brokers_identity() {
        let text = file(0, 3, &[0], &["delete.topic.enable=false"]).unwrap();
        assert!(text.contains("delete.topic.enable=false") && !text.contains("=true"), "{text}");
        assert!(file(0, 3, &[0], &["log.dirs=/x"]).unwrap_err().to_string().contains("log.dirs cannot be set"));
        assert!(file(0, 3, &[0], &["shards"]).unwrap_err().to_string().contains("key=value"));
    }
}
