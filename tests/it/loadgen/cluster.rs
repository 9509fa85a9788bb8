//! `millrace cluster`.

use std::net::TcpListener;

use millrace_loadgen::cluster::{Broker, Ports};

use super::*;

fn start<'a>(bench: &'a Bench, ports: &Ports) -> Running<'a> {
    let options = "-X shards=1 -X cpus=none -X num.partitions=5";
    let cluster = bench.spawn(&format!("cluster --brokers 3 --dir c --port {} {options}", ports.client(0)), &[]);
    cluster.wait_for_output("stdout", "\n");
    assert!(bench.read("stdout").starts_with("ready"));
    cluster
}

fn ask(ports: &Ports, broker: usize, words: &str) -> Finished {
    Bench::new().run(&format!("{words} -b 127.0.0.1:{}", ports.client(broker)))
}

#[test]
fn a_cluster_is_ready_when_it_says_so_stops_on_sigterm_and_reopens_its_directory() {
    let (_turn, bench, ports) = (Turn::wait(), Bench::new(), Ports::claim().unwrap());
    let cluster = start(&bench, &ports);
    ask(&ports, 2, "topic create kept -r 3").expect(0);
    assert_eq!(ask(&ports, 1, "quorum ls /brokers/ids").expect(0).stdout, "0\n1\n2\n");
    assert!(bench.path("c/broker-2/data").is_dir());

    let second = format!("cluster --dir {} --port {}", bench.path("c").display(), ports.client(0));
    Bench::new().run(&second).expect_error(1, "another cluster is running");
    let pids = bench.pids();
    assert_eq!(pids.len(), 3);
    cluster.signal(Signal::TERM);
    cluster.finish().expect(0);
    wait_until_ended(&pids);

    bench.run(&format!("cluster --brokers 1 --dir c --port {}", ports.client(0))).expect_error(1, "has 3 voters");
    let _cluster = start(&bench, &ports);
    assert_eq!(ask(&ports, 0, "quorum ls /brokers/topics/kept/partitions").expect(0).stdout.lines().count(), 5);
}

#[test]
fn a_broker_that_dies_stays_down_until_it_is_served_from_its_file() {
    let (_turn, bench, ports) = (Turn::wait(), Bench::new(), Ports::claim().unwrap());
    let cluster = start(&bench, &ports);
    let [first, second, third] = bench.pids().try_into().unwrap();
    kill_process(Pid::from_raw(second).unwrap(), Signal::KILL).unwrap();
    cluster.wait_for_output("stderr", "broker 1 ended");
    let registered = || Ok(ask(&ports, 0, "quorum ls /brokers/ids").stdout);
    wait_for("broker 1 to leave", registered, |ids| ids == "0\n2\n");

    let mut by_hand = Broker::new(Path::new(BINARY), &bench.path("c/broker-1"));
    by_hand.start().unwrap();
    wait_for("broker 1 to return", registered, |ids| ids == "0\n1\n2\n");

    kill_process(Pid::from_raw(third).unwrap(), Signal::STOP).unwrap();
    cluster.signal(Signal::INT);
    cluster.finish().expect(0);
    wait_until_ended(&[first, third]);
    assert_eq!(by_hand.poll_exit(), None, "the cluster stopped a broker that it had not started");
}

#[test]
fn brokers_do_not_outlive_a_cluster_that_is_killed_even_if_they_are_frozen() {
    let (_turn, bench, ports) = (Turn::wait(), Bench::new(), Ports::claim().unwrap());
    let cluster = start(&bench, &ports);
    let pids = bench.pids();
    kill_process(Pid::from_raw(pids[0]).unwrap(), Signal::STOP).unwrap();
    cluster.signal(Signal::KILL);
    wait_until_ended(&pids);
}

#[test]
fn a_cluster_that_cannot_start_says_why() {
    let (bench, ports) = (Bench::new(), Ports::claim().unwrap());
    let cluster = |options: &str| bench.run(&format!("cluster --dir c --port {} {options}", ports.client(0)));
    cluster("-X num.partitions=many").expect_error(1, "num.partitions");
    wait_until_ended(&bench.pids());
    cluster("--brokers 0").expect_error(1, "1 to 24 brokers");
    let _taken = TcpListener::bind(("127.0.0.1", ports.client(1))).unwrap();
    cluster("").expect_error(1, &format!("cannot listen on 127.0.0.1:{}", ports.client(1)));
}
