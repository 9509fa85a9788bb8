//! What goes into each broker's `server.properties`.

use std::fmt::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::Ports;

/// Each broker needs its own value of these.
const RESERVED: [&str; 6] =
    ["broker.id", "listeners", "peer.listener", "controller.quorum.voters", "log.dirs", "metadata.log.dir"];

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
    pub brokers: usize,
    pub voters: usize,
    pub ports: &'a Ports,
    pub cores: Cores,
    /// The user's, as `key=value`.
    pub settings: &'a [String],
}

impl Plan<'_> {
    pub fn properties(&self, broker: usize, data_dir: &Path) -> Result<String> {
        let given = self.settings.iter().map(|text| crate::split_setting(text)).collect::<Result<Vec<_>>>()?;
        for (key, _) in &given {
            ensure!(!RESERVED.contains(key), "{key} cannot be set: each broker of a local cluster gets its own");
        }
        let value_of = |name| given.iter().rev().find(|(key, _)| *key == name).map(|(_, value)| *value);
        let voters: Vec<_> = (0..self.voters).map(|id| format!("{id}@127.0.0.1:{}", self.ports.peer(id))).collect();
        let data_dir = data_dir.to_str().with_context(|| format!("{} is not valid UTF-8", data_dir.display()))?;

        let mut lines = vec![
            ("broker.id", broker.to_string()),
            ("listeners", format!("PLAINTEXT://127.0.0.1:{}", self.ports.client(broker))),
            ("controller.quorum.voters", voters.join(",")),
            ("log.dirs", data_dir.to_owned()),
            ("delete.topic.enable", "true".to_owned()),
        ];
        if broker >= self.voters {
            lines.push(("peer.listener", format!("127.0.0.1:{}", self.ports.peer(broker))));
        }
        if value_of("cpus").is_none() {
            let fair_share = (self.cores.usable / self.brokers).max(1);
            let shards = value_of("shards").and_then(|text| text.parse().ok()).unwrap_or(fair_share);
            lines.push(("shards", shards.to_string()));
            lines.push(("cpus", self.cpus(broker, shards)));
        }
        for (key, value) in given {
            lines.retain(|(earlier, _)| *earlier != key);
            lines.push((key, value.to_owned()));
        }

        let mut text = String::from("# Written again each time the cluster starts.\n");
        for (key, value) in lines {
            let value = value.replace('\\', "\\\\").replace('\n', "\\n").replace('\r', "\\r");
            writeln!(text, "{key}={value}")?;
        }
        Ok(text)
    }

    /// Under a quota the mask is shared with strangers, so pinning would only stop the scheduler from avoiding them.
    fn cpus(&self, broker: usize, shards: usize) -> String {
        let Cores { ids, usable } = &self.cores;
        if shards == 0 || shards.saturating_mul(self.brokers) > *usable || *usable < ids.len() {
            return "none".to_owned();
        }
        ids.iter().skip(broker * shards).take(shards).map(usize::to_string).collect::<Vec<_>>().join(",")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn file(broker: usize, brokers: usize, cores: &[usize], settings: &[&str]) -> Result<String> {
        let settings: Vec<_> = settings.iter().map(|text| text.to_string()).collect();
        let (ports, cores) = (Ports::starting_at(9000)?, Cores { ids: cores.to_vec(), usable: cores.len() });
        Plan { brokers, voters: 3, ports: &ports, cores, settings: &settings }.properties(broker, Path::new("/d\\x"))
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
        assert!(text.contains("peer.listener=127.0.0.1:9035\n"), "{text}");
        assert!(text.contains("voters=0@127.0.0.1:9032,1@127.0.0.1:9033,2@127.0.0.1:9034\n"), "{text}");
        assert!(text.contains("log.dirs=/d\\\\x\n"), "{text}");
    }

    #[test]
    fn the_users_settings_replace_the_defaults_but_not_a_brokers_identity() {
        let text = file(0, 3, &[0], &["delete.topic.enable=false"]).unwrap();
        assert!(text.contains("delete.topic.enable=false") && !text.contains("=true"), "{text}");
        assert!(file(0, 3, &[0], &["log.dirs=/x"]).unwrap_err().to_string().contains("log.dirs cannot be set"));
        assert!(file(0, 3, &[0], &["shards"]).unwrap_err().to_string().contains("key=value"));
    }
}
