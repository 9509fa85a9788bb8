//! The HTTP port: `/metrics`, `/healthz` and `/readyz`. `docs/metrics.md` describes them.
//!
//! Shards count in memory of their own. An executor apart from them and from the control plane asks each for a copy,
//! so a slow HTTP client holds up neither, and a stuck shard does not hold up a scrape.

mod catalogue;
mod collector;
mod http;
mod lag;
mod page;
mod requests;

use std::rc::Rc;
use std::sync::{Arc, OnceLock};

use anyhow::{Context, Result};

use self::collector::Collector;
use self::http::Response;
pub use self::requests::{RequestType, Requests};
use super::shard::Common;
use crate::config::Config;
use crate::runtime;
use crate::runtime::net::Listener;

/// Empty while the broker recovers its logs.
pub(super) type Watched = Arc<OnceLock<Arc<Common>>>;

/// Answers on `metrics.listener`, if that is set, until the process ends.
pub(super) fn serve(config: &Config) -> Result<Watched> {
    let watched = Watched::default();
    if let Some(address) = &config.metrics_listener {
        let listener = Listener::bind(address).context("cannot serve metrics (see the setting metrics.listener)")?;
        let broker = watched.clone();
        runtime::spawn_executor("metrics", None, async move || {
            let collector = Rc::new(Collector::new(broker));
            http::serve(listener, move |path| answer(collector.clone(), path)).await;
        })?;
    }
    Ok(watched)
}

async fn answer(collector: Rc<Collector>, path: String) -> Response {
    match path.as_str() {
        "/metrics" => Response { status: http::OK, content_type: page::CONTENT_TYPE, body: collector.page().await },
        "/healthz" => Response::text(http::OK, "ok"),
        "/readyz" => match collector.unready().await {
            None => Response::text(http::OK, "ready"),
            Some(reason) => Response::text("503 Service Unavailable", &format!("not ready: {reason}")),
        },
        _ => Response::text("404 Not Found", "this port serves /metrics, /healthz and /readyz"),
    }
}
