//! What stops a broker from starting, and how it says so.

use std::fs;
use std::net::TcpListener;
use std::process::Command;

use millrace::config::Config;
use millrace_wire::BrokerId;

use crate::harness::*;

const BROKER: BrokerId = BrokerId(0);

#[track_caller]
fn assert_refuses(cluster: &mut Cluster, id: BrokerId, overrides: &[&str], words: &[&str]) {
    let broker = cluster.broker(id);
    broker.start_with(overrides).unwrap();
    let status = eventually("the broker to give up", || broker.poll_exit().ok_or("it is running"));
    let log = broker.log_tail();
    assert!(status.code() == Some(1) && words.iter().all(|word| log.contains(word)), "{status}: {log}");
}

#[test]
fn a_bad_setting_is_named_before_anything_is_written() {
    let mut cluster = Cluster::prepare(1, &[]);
    assert_refuses(&mut cluster, BROKER, &["num.partition=3"], &["num.partition\"", "num.partitions?"]);
    assert_refuses(&mut cluster, BROKER, &["shards=many"], &["shards", "many", "whole number"]);
    assert!(!cluster.broker(BROKER).data_dir().exists());
    assert_refuses(&mut cluster, BROKER, &["cpus=1023"], &["cpus", "1023"]);
    fs::remove_file(cluster.broker(BROKER).config_file()).unwrap();
    assert_refuses(&mut cluster, BROKER, &[], &["cannot read", "server.properties"]);
}

#[test]
fn a_port_in_use_is_named() {
    let mut cluster = Cluster::prepare(1, &[]);
    let config = Config::load(Some(&cluster.broker(BROKER).config_file()), &[]).unwrap();
    let addresses = [&config.listeners[0].address, &config.peer_listener, config.metrics_listener.as_ref().unwrap()];
    for address in addresses.map(|endpoint| endpoint.to_string()) {
        let _holder = TcpListener::bind(&address).unwrap();
        assert_refuses(&mut cluster, BROKER, &[], &[&address, "in use"]);
    }
}

#[test]
fn another_brokers_port_and_directory_are_refused() {
    let mut cluster = Cluster::prepare(2, &[]);
    cluster.launch(BROKER, &[]);
    cluster.wait_until_ready();
    let (second, address) = (BrokerId(1), cluster.endpoints[0].to_string());
    assert_refuses(&mut cluster, second, &[&format!("listeners=PLAINTEXT://{address}")], &[&address, "in use"]);

    let dir = cluster.broker(BROKER).data_dir().display().to_string();
    assert_refuses(&mut cluster, second, &[&format!("log.dirs={dir}")], &[&dir, "locked"]);
    cluster.stop_all();
    assert_refuses(&mut cluster, second, &[&format!("log.dirs={dir}")], &[&dir, "belongs to broker 0"]);
    cluster.start_all();
}

#[test]
fn a_running_brokers_id_is_refused_whether_it_votes_or_not() {
    let (mut cluster, spare) = (Cluster::start(4, &["shards=1"]), BrokerId(2));
    let listener = Config::load(Some(&cluster.broker(spare).config_file()), &[]).unwrap().peer_listener;
    cluster.stop(spare);
    for id in [0, 3] {
        let (dir, registration) = (scratch_dir(), format!("/brokers/admitted/{id}"));
        let before = cluster.node(&registration);
        let overrides = [
            format!("broker.id={id}"),
            format!("log.dirs={}", dir.path().display()),
            format!("peer.listener={listener}"),
        ];
        let overrides = overrides.each_ref().map(String::as_str);
        assert_refuses(&mut cluster, spare, &overrides, &[&format!("broker.id={id} is in use by the running broker")]);
        assert_eq!(cluster.node(&registration), before);
    }
}

#[test]
fn kafkas_directory_is_refused_and_left_untouched() {
    let mut cluster = Cluster::prepare(1, &[]);
    let dir = cluster.broker(BROKER).data_dir();
    let files = [dir.join("events-0/00000000000000000000.log"), dir.join("meta.properties")];
    fs::create_dir_all(dir.join("events-0")).unwrap();
    files.iter().for_each(|file| fs::write(file, "Kafka's").unwrap());
    let modified = fs::metadata(&dir).unwrap().modified().unwrap();

    assert_refuses(&mut cluster, BROKER, &[], &[&dir.display().to_string(), "not empty"]);
    assert_eq!((files_under(&dir), fs::metadata(&dir).unwrap().modified().unwrap()), (files.to_vec(), modified));
    assert!(files.iter().all(|file| fs::read(file).unwrap() == b"Kafka's"));
}

#[test]
fn a_broker_of_another_cluster_is_kept_out_and_keeps_its_data() {
    let mut cluster = Cluster::start(2, &[]);
    let mut topic = cluster.create("events", 1, 2, &[]);
    topic.append(&cluster, 100, 1000);
    cluster.stop_all();
    let stranger = BrokerId(1);
    let segments = topic.segments(&mut cluster, stranger, 0);
    fs::remove_dir_all(cluster.broker(BROKER).data_dir()).unwrap();
    cluster.launch(BROKER, &[]);
    cluster.wait_until_ready();

    cluster.broker(stranger).start().unwrap();
    cluster.wait_for_log_line(stranger, "belongs to");
    assert_eq!(cluster.metadata(BROKER).unwrap().brokers.len(), 1);
    assert_eq!(topic.segments(&mut cluster, stranger, 0), segments);
}

#[test]
fn the_quorums_log_can_have_a_directory_of_its_own_but_not_lose_it() {
    let (mut cluster, elsewhere) = (Cluster::prepare(1, &[]), scratch_dir());
    let setting = format!("metadata.log.dir={}", elsewhere.path().display());
    let restart = |cluster: &mut Cluster| {
        cluster.kill_all();
        cluster.launch(BROKER, &[&setting]);
        cluster.wait_until_ready();
    };
    restart(&mut cluster);
    let mut topic = cluster.create("events", 1, 1, &[]);
    topic.append(&cluster, 100, 1000);
    cluster.stop_all();

    // With a new, empty quorum, every stored topic would look deleted.
    assert_refuses(&mut cluster, BROKER, &[], &["metadata.log.dir"]);
    restart(&mut cluster);
    topic.audit(&mut cluster);
}

#[test]
fn too_little_locked_memory_is_named_with_its_fix() {
    let mut cluster = Cluster::prepare(1, &[]);
    let mut shell = Command::new("sh");
    shell.args(["-c", "ulimit -l 16 && exec timeout 60 \"$0\" serve --config \"$1\"", BINARY]);
    let output = shell.arg(cluster.broker(BROKER).config_file()).output().unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.code() == Some(1) && message.contains("ulimit -l"), "{}: {message}", output.status);
}
