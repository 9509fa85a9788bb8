//! The HTTP port and the log. `tests/python/test_monitoring.py` puts a real Prometheus in front of the same port.

mod http;
mod logs;
mod metrics;

use std::io::{Read, Write};
use std::net::TcpStream;

use anyhow::{Context, Result, ensure};
use millrace_wire::BrokerId;

use crate::harness::*;

const BROKER: BrokerId = BrokerId(0);

#[derive(Debug)]
pub struct Scrape(String);

impl Scrape {
    /// Of the series that begin so, with their names whole.
    pub fn sum(&self, start: &str) -> f64 {
        let rests = self.0.lines().filter_map(|line| line.strip_prefix(start));
        let rests = rests.filter(|rest| start.contains('{') || rest.starts_with([' ', '{']));
        rests.map(|rest| rest.rsplit_once(' ').unwrap().1.parse::<f64>().unwrap()).sum()
    }
}

impl Cluster {
    fn dial_http(&self, id: BrokerId) -> Result<TcpStream> {
        let socket = TcpStream::connect(self.metrics_endpoint(id).to_string())?;
        socket.set_read_timeout(Some(PATIENCE))?;
        Ok(socket)
    }

    /// The status and the body.
    fn get(&self, id: BrokerId, path: &str) -> Result<(u16, String)> {
        let mut socket = self.dial_http(id)?;
        socket.write_all(format!("GET {path} HTTP/1.1\r\nHost: broker\r\n\r\n").as_bytes())?;
        response(socket)
    }

    fn wait_for_answer(&self, id: BrokerId, path: &str, status: u16, words: &str) {
        wait_for(path, || self.get(id, path), |answer| answer.0 == status && answer.1.contains(words));
    }

    /// The brokers' pages, one after another.
    pub fn scrape(&self, ids: &[BrokerId]) -> Result<Scrape> {
        let page = |&id| {
            let (status, body) = self.get(id, "/metrics")?;
            ensure!(status == 200, "{status}: {body}");
            Ok(body)
        };
        ids.iter().map(page).collect::<Result<_>>().map(Scrape)
    }

    /// Waits until each of these sums over `ids` is as given.
    #[track_caller]
    pub fn wait_for_sums(&self, ids: &[BrokerId], wanted: &[(&str, u32)]) -> Scrape {
        eventually("the metrics", || {
            let scrape = self.scrape(ids)?;
            for &(series, value) in wanted {
                ensure!(scrape.sum(series) == f64::from(value), "{series} is {}, not {value}", scrape.sum(series));
            }
            Ok(scrape)
        })
    }
}

fn response(mut socket: TcpStream) -> Result<(u16, String)> {
    let mut text = Vec::new();
    // A refusal that leaves some of the request unread ends with a reset.
    _ = socket.read_to_end(&mut text);
    let text = String::from_utf8(text)?;
    let (head, body) = text.split_once("\r\n\r\n").context("there was no response")?;
    Ok((head["HTTP/1.1 ".len()..][..3].parse()?, body.to_owned()))
}
