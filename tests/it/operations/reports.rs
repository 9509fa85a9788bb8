//! What `health`, `info` and `describe` say, and a controller that resigns.

use super::*;

#[test]
fn health_fails_for_each_kind_of_trouble_and_names_it() {
    let mut cluster = Cluster::prepare(3, &STEADY);
    let waiting = cluster.begin("cluster health --wait 55s");
    cluster.start_all();
    Ended::of(waiting).well();
    place(&cluster, "events", &[&[0, 1, 2], &[1, 2, 0]], &[]);
    place(&cluster, "pair", &[&[0, 2]], &[("min.insync.replicas", "2")]);
    place(&cluster, "single", &[&[2]], &[]);
    let health = cluster.report("cluster health --wait 55s");
    assert_eq!([&health["healthy"], &health["partitions"]["total"]], [&json!(true), &json!(4)]);
    assert_eq!(health["controller"], cluster.controller().0);

    cluster.kill(BrokerId(2));
    cluster.wait_until_ready();
    let look = |cluster: &Cluster| {
        let ended = cluster.attempt("cluster health --format json");
        assert!(ended.status == 1 && ended.errors.contains("not healthy"), "{ended:#?}");
        ended.json()
    };
    let health = wait_for("a majority", || Ok(look(&cluster)), |health| health["quorum"]["has_majority"] == true);
    assert_eq!(health["brokers"], json!({ "up": 2, "down": [2] }));
    let expected = json!({
        "total": 4,
        "offline": ["single-0"],
        "below_min_isr": ["pair-0"],
        "under_replicated": ["events-0", "events-1", "pair-0", "single-0"],
        "moving": [],
    });
    assert_eq!(health["partitions"], expected);
    assert_eq!(cluster.report("cluster info")["brokers"][2]["state"], "down");

    cluster.kill(BrokerId(1));
    let health = look(&cluster);
    assert_eq!([&health["quorum"]["has_majority"], &health["controller"]], [&json!(false), &Value::Null]);
    cluster.recover();
}

#[test]
fn describe_gives_each_partitions_offsets_and_size() {
    let cluster = Cluster::start(2, &[]);
    let topic = place(&cluster, "events", &[&[1, 0]], &[]);
    topic.wait_until_in_sync(&cluster);
    let partition = cluster.report("topic describe events")["partitions"][0].clone();
    let fields = ["leader", "replicas", "isr", "start_offset", "high_watermark", "end_offset"];
    assert_eq!(Value::from_iter(fields.map(|field| partition[field].clone())), json!([1, [1, 0], [1, 0], 0, 30, 30]));
    let stored = cluster.connect(BrokerId(1)).fetch(topic.partition(0), 0).unwrap().1.len();
    assert_eq!(column(&partition["logs"], "size_bytes"), json!([stored, stored]));
    let text = cluster.command("topic describe events").output;
    let row: Vec<_> = text.lines().last().unwrap().split_whitespace().collect();
    assert_eq!(row[..9], ["0", "1", "0", "1,0", "1,0", "-", "0", "30", "30"]);
}

#[test]
fn a_controller_resigns_under_load_and_info_names_its_successor() {
    let cluster = Cluster::start(3, &STEADY);
    let topic = place(&cluster, "events", &[&[0, 1, 2]], &[]);
    let traffic = Traffic::start(&cluster, &topic);
    for _ in 0..2 {
        let old = cluster.controller();
        let new = BrokerId(cluster.command("cluster resign-controller").output.trim().parse().unwrap());
        assert_ne!(new, old);
        wait_for("the news", || Ok(cluster.controller()), |&known| known == new);
        let state = |id| if id == new { "running as controller" } else { "running" };
        let expected = Value::from_iter(cluster.ids().into_iter().map(state));
        let states = || Ok(column(&cluster.report("cluster info")["brokers"], "state"));
        wait_for("the brokers' states", states, |states| *states == expected);
        traffic.wait_for_progress();
    }
    assert_eq!(cluster.command("cluster info").output.matches("running as controller").count(), 1);
    assert_eq!(topic.state(&cluster, 0).leader_epoch.0, 0, "a resignation moved a leader");
    audit(cluster, topic, traffic);
}
