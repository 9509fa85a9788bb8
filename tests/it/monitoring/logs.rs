//! What a broker writes to standard error, and that it never waits for that.

use std::io::{self, BufRead, BufReader};
use std::process::{Command, Stdio};

use serde_json::Value;

use super::*;

fn serve(cluster: &mut Cluster, log: impl Into<Stdio>) -> Running {
    let mut command = Command::new(BINARY);
    command.arg("serve").arg("--config").arg(cluster.broker(BROKER).config_file());
    Running(command.env("MILLRACE_LOG", "info").env("MILLRACE_LOG_FORMAT", "JSON").stderr(log).spawn().unwrap())
}

fn use_as(cluster: &Cluster, group: &str) {
    cluster.wait_for_answer(BROKER, "/readyz", 200, "ready");
    let shell = Shell(cluster.bootstrap());
    shell.pipe("produce events", b"one\n").unwrap();
    assert_eq!(shell.text(&format!("consume events --group {group} --from start -n 1")), "one\n");
}

#[test]
fn in_json_every_line_is_an_object_up_to_the_last_whatever_clients_call_themselves() {
    let mut cluster = Cluster::prepare(1, QUICK_GROUPS);
    let mut broker = serve(&mut cluster, Stdio::piped());
    use_as(&cluster, "a\"}\n{\"level\":\"ERROR\"}");

    let mut rival = serve(&mut cluster, Stdio::piped());
    assert_eq!(rival.wait().code(), Some(1));
    let failure: Value = serde_json::from_str(&rival.errors()).unwrap();
    assert!(failure["level"] == "ERROR" && failure["message"].as_str().unwrap().contains("in use"), "{failure}");

    assert!(broker.stop().success());
    let log = broker.errors();
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.iter().all(|line| line["level"] != "ERROR" && line["time"].is_string()), "{log}");
    let thread_of =
        |words| &lines.iter().find(|line| line["message"].as_str().unwrap().contains(words)).unwrap()["thread"];
    assert!(thread_of("ERROR").as_str().unwrap().starts_with("shard-"), "{log}");
    assert_eq!([thread_of("stopping on SIGTERM"), thread_of("no longer the controller")], ["signals", "control"]);
}

#[test]
fn a_broker_serves_and_stops_although_nobody_reads_its_log() {
    let mut cluster = Cluster::prepare(1, QUICK_GROUPS);
    let (_unread, mut pipe) = io::pipe().unwrap();
    pipe.write_all(&vec![b'\n'; rustix::pipe::fcntl_getpipe_size(&pipe).unwrap()]).unwrap();
    let mut broker = serve(&mut cluster, pipe);
    use_as(&cluster, "readers");
    assert!(broker.stop().success());
}

#[test]
fn lines_that_are_lost_with_their_reader_are_counted() {
    let mut cluster = Cluster::prepare(1, &[]);
    let mut broker = serve(&mut cluster, Stdio::piped());
    let mut lines = BufReader::new(broker.0.stderr.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().contains("is ready")));
    drop(lines);
    let provoke = || {
        Connection::dial(&cluster.endpoints[0])?.send_bytes(b"GET ")?;
        Ok(cluster.scrape(&[BROKER])?.sum("millrace_logging_dropped_lines_total"))
    };
    wait_for("a dropped line", provoke, |&dropped| dropped > 0.0);
}

fn wait_for_line_of_any(cluster: &mut Cluster, words: &str) {
    let files: Vec<_> = cluster.ids().into_iter().map(|id| cluster.broker(id).log_file()).collect();
    let log = || Ok(files.iter().map(std::fs::read_to_string).collect::<io::Result<String>>()?);
    wait_for(words, log, |log| log.contains(words));
}

#[test]
fn a_new_controller_says_what_became_of_the_last() {
    let mut cluster = Cluster::start(3, &["shards=1"]);
    let first = cluster.controller();
    Shell(cluster.bootstrap()).text("cluster resign-controller");
    wait_for_line_of_any(&mut cluster, &format!(": broker {first} resigned"));
    let second = wait_for("a successor", || Ok(cluster.controller()), |&id| id != first);
    cluster.stop(second);
    wait_for_line_of_any(&mut cluster, &format!(": broker {second} is shutting down"));
}
