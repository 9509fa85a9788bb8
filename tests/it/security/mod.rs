//! TLS, logins and the brokers' own authentication, through the native protocol and the commands.

mod logins;
mod peers;
mod tls;

use std::fs;

use millrace_client::{Login, Tls};
use millrace_wire::BrokerId;
use millrace_wire::sasl::SecurityProtocol;

use crate::harness::*;

const BROKER: BrokerId = BrokerId(0);

fn log(cluster: &mut Cluster, id: BrokerId) -> String {
    fs::read_to_string(cluster.broker(id).log_file()).unwrap()
}

/// The options with which a command is the user `admin`.
fn as_admin(cluster: &Cluster) -> String {
    format!("--command-config {}", cluster.path("client.properties").display())
}
