//! `millrace cluster info`: each broker's state, roles and load.

use std::collections::BTreeMap;
use std::io::Write;

use anyhow::Result;
use millrace_client::{Admin, BrokerId};
use millrace_loadgen::units::show_bytes;
use serde::Serialize;
use serde_json::json;

use crate::cli::client::{Format, Output, write_json};
use crate::cli::table::{or_dash, write_table};

#[derive(Default, Serialize)]
struct Broker {
    id: BrokerId,
    state: &'static str,
    address: Option<String>,
    rack: Option<String>,
    shards: Option<u16>,
    holds_partitions: Option<bool>,
    quorum: Option<&'static str>,
    leaders: usize,
    replicas: usize,
    size_bytes: Option<u64>,
}

fn entry(brokers: &mut BTreeMap<BrokerId, Broker>, id: BrokerId) -> &mut Broker {
    brokers.entry(id).or_insert_with(|| Broker { id, state: "down", ..Default::default() })
}

/// A broker that is down is listed while it votes or holds a replica.
pub async fn run(admin: &Admin, format: Format, output: &mut Output) -> Result<()> {
    let (view, quorum) = (admin.metadata().await?, admin.quorum_status().await?);
    let (logs, mut brokers) = (admin.logs(&view.brokers).await, BTreeMap::new());
    for live in view.brokers {
        let size_bytes = logs.size_bytes(live.id);
        let state = match size_bytes {
            None => "not answering",
            _ if live.shutting_down => "shutting down",
            _ if live.id == view.controller => "running as controller",
            _ => "running",
        };
        *entry(&mut brokers, live.id) = Broker {
            id: live.id,
            state,
            address: Some(live.endpoint.to_string()),
            rack: live.rack,
            shards: Some(live.shards),
            holds_partitions: Some(live.holds_partitions),
            quorum: Some("observer"),
            size_bytes,
            ..Default::default()
        };
    }
    for member in &quorum.members {
        let role = if member.learner {
            "learner"
        } else if member.broker == quorum.leader {
            "leader"
        } else {
            "voter"
        };
        entry(&mut brokers, member.broker).quorum = Some(role);
    }
    for state in view.topics.iter().flat_map(|topic| &topic.partitions) {
        for &id in &state.replicas {
            let broker = entry(&mut brokers, id);
            broker.replicas += 1;
            broker.leaders += usize::from(id == state.leader);
        }
    }

    if format == Format::Json {
        let brokers: Vec<_> = brokers.into_values().collect();
        let info = json!({ "cluster_id": view.cluster_id, "controller": view.controller, "brokers": brokers });
        return Ok(write_json(output, &info)?);
    }
    writeln!(output, "cluster {}", view.cluster_id)?;
    let row = |it: Broker| {
        [
            it.id.to_string(),
            it.state.to_owned(),
            or_dash(it.address),
            or_dash(it.rack),
            or_dash(it.shards),
            or_dash(it.quorum),
            it.leaders.to_string(),
            it.replicas.to_string(),
            or_dash(it.size_bytes.map(show_bytes)),
        ]
    };
    let headings = ["broker", "state", "address", "rack", "shards", "quorum", "leaders", "replicas", "size"];
    Ok(write_table(output, headings, brokers.into_values().map(row))?)
}
