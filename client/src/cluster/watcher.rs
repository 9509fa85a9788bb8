//! Long-polls metadata. A dead or frozen leader sends no error, so this is how a client learns of its successor.

use std::sync::Arc;
use std::time::Duration;

use millrace_wire::client::{MetadataRequest, MetadataResponse};
use millrace_wire::{Endpoint, Revision};
use tokio::time::sleep;

use super::Cluster;
use crate::connection::{Connection, Route};
use crate::{Error, backoff, lock, millis};

/// Each is on another broker, since any one may be the broker that has failed.
pub(super) const WATCHERS: usize = 2;
const MAX_WAIT: Duration = Duration::from_secs(1);
const PATIENCE: Duration = Duration::from_secs(2);

pub(super) async fn run(cluster: Arc<Cluster>, slot: usize) {
    let _ = cluster.followed.subscribe().wait_for(|followed| !followed.is_empty()).await;
    let mut turn = fastrand::usize(..1 << 16);
    let mut failures = 0;
    loop {
        turn += 1;
        // While live brokers fail to answer, the view may be out of date and any address is worth a try.
        let Some(endpoint) = claim(&cluster, slot, turn, failures < 2) else {
            let _ = tokio::time::timeout(MAX_WAIT, cluster.changed(cluster.view())).await;
            continue;
        };
        let error = tokio::select! {
            Err(error) = poll_metadata(&cluster, &endpoint, &mut failures) => error,
            error = departure(&cluster, &endpoint) => error,
        };
        tracing::debug!("watching another broker's metadata: {error}");
        failures += 1;
        sleep(backoff(failures)).await;
    }
}

/// Chooses a broker that the other watcher is not on.
fn claim(cluster: &Cluster, slot: usize, turn: usize, live_only: bool) -> Option<Endpoint> {
    let view = cluster.view();
    let mut watched = lock(&cluster.watched);
    watched[slot] = None;
    let mut free = cluster.endpoints();
    free.retain(|endpoint| !watched.iter().flatten().any(|taken| taken == endpoint));
    if live_only && free.iter().any(|endpoint| view.is_live(endpoint)) {
        free.retain(|endpoint| view.is_live(endpoint));
    }
    watched[slot] = free.get(turn.checked_rem(free.len())?).cloned();
    watched[slot].clone()
}

/// Returns only with an error. The connection is its own, so that no answer queues behind records.
async fn poll_metadata(cluster: &Cluster, endpoint: &Endpoint, failures: &mut u32) -> Result<(), Error> {
    let connection = Connection::open(Route { endpoint: endpoint.clone(), shard: None }, &cluster.config);
    let mut followed = cluster.followed.subscribe();
    let mut known_revision = Revision(0);
    loop {
        let newest = cluster.view().revision;
        let topics = followed.borrow_and_update().iter().cloned().collect();
        let request = MetadataRequest { topics, known_revision, max_wait_ms: millis(MAX_WAIT), ..Default::default() };
        let response: MetadataResponse = tokio::select! {
            response = connection.call(request, PATIENCE) => response?,
            _ = followed.changed() => {
                known_revision = Revision(0);
                continue;
            }
        };
        cluster.absorb(&response)?;
        if response.revision <= known_revision && response.revision < newest {
            return Err(Error::Connection(format!("{endpoint} has fallen behind")));
        }
        known_revision = response.revision;
        *failures = 0;
    }
}

/// Resolves when the cluster drops a broker that it had listed.
pub(super) async fn departure(cluster: &Cluster, endpoint: &Endpoint) -> Error {
    let mut views = cluster.view.subscribe();
    let _ = views.wait_for(|view| view.is_live(endpoint)).await;
    let _ = views.wait_for(|view| !view.is_live(endpoint)).await;
    Error::Connection(format!("{endpoint} has left the cluster"))
}
