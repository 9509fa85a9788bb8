//! What the metrics show, and that the manual, the alerts and the dashboard agree with them.

use std::collections::BTreeSet;
use std::fs;

use millrace_client::{Producer, ProducerConfig, Record};
use millrace_wire::client::FetchRequest;

use super::*;

fn manual(name: &str) -> String {
    fs::read_to_string(format!("{}/docs/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

fn names_in(text: &str) -> impl Iterator<Item = &str> {
    let words = text.split(|character: char| !character.is_ascii_alphanumeric() && character != '_');
    words.filter(|word| word.starts_with("millrace_") || word.starts_with("process_"))
}

#[test]
fn the_manual_lists_every_metric_and_the_alerts_and_the_dashboard_use_no_other() {
    let Scrape(page) = Cluster::start(1, &[]).wait_for_sums(&[BROKER], &[("millrace_ready", 1)]);
    let served: BTreeSet<_> = page.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.split_once(' ')).collect();
    let text = manual("metrics.md");
    let rows = text.lines().filter_map(|row| row.strip_prefix("| `")?.split_once("` | "));
    let listed = rows.filter_map(|(series, rest)| Some((names_in(series).next()?, rest.split(' ').next()?)));
    assert_eq!(listed.collect::<BTreeSet<_>>(), served);

    let endings = |kind| if kind == "histogram" { &["", "_bucket", "_sum", "_count"][..] } else { &[""] };
    let series = served.iter().flat_map(|&(name, kind)| endings(kind).iter().map(move |end| format!("{name}{end}")));
    let series: BTreeSet<_> = series.collect();
    for file in ["metrics.md", "monitoring/alerts.yml", "monitoring/dashboard.json"] {
        let text = manual(file);
        assert!(names_in(&text).count() > 10);
        names_in(&text).for_each(|name| assert!(series.contains(name), "{file} uses {name}"));
    }
    for alert in manual("monitoring/alerts.yml").lines().filter_map(|line| line.trim().strip_prefix("- alert: ")) {
        assert!(text.contains(&format!("`{alert}`")), "the manual lacks {alert}");
    }
}

#[test]
fn requests_syncs_and_the_paths_of_fetches_are_counted() {
    let mut cluster = Cluster::start(1, &[]);
    let mut topic = cluster.create("events", 1, 1, &[]);
    let data_syncs = r#"millrace_sync_duration_seconds_count{log="data""#;
    let before = cluster.wait_for_sums(&[BROKER], &[("millrace_shard_responsive", 2), ("millrace_leaders", 1)]);
    topic.append(&cluster, 200, 1000);
    crate::kafka::fetch_once(&cluster, &topic, 0);
    let bytes = cluster.counter(BROKER, "appended_bytes") as u32;
    let after = cluster.wait_for_sums(
        &[BROKER],
        &[
            (r#"millrace_request_duration_seconds_count{protocol="native",request="Produce""#, 1),
            (r#"millrace_request_duration_seconds_bucket{protocol="kafka",request="Fetch",le="+Inf""#, 1),
            (r#"millrace_request_duration_seconds_count{protocol="kafka""#, 1),
            ("millrace_appended_bytes_total", bytes),
            ("millrace_stored_bytes", bytes),
            (r#"millrace_fetched_bytes_total{path="cache""#, bytes),
            ("millrace_cache_hits_total", 1),
            ("millrace_cache_misses_total", 0),
            ("millrace_connections", 0),
            ("millrace_ready", 1),
        ],
    );
    for rising in [data_syncs, "millrace_shard_busy_seconds_total", "millrace_request_duration_seconds_sum"] {
        assert!(after.sum(rising) > before.sum(rising), "{rising}");
    }
    assert!(after.sum(r#"millrace_sync_duration_seconds_count{log="quorum""#) > 0.0);
    assert!((1.0..after.sum("millrace_disk_size_bytes")).contains(&after.sum("millrace_disk_free_bytes")));
    assert!((1e6..after.sum("millrace_memory_limit_bytes")).contains(&after.sum("process_resident_memory_bytes")));

    cluster.stop_all();
    cluster.start_all();
    topic.verify(&cluster);
    let cold =
        [("millrace_cache_hits_total", 0), ("millrace_cache_misses_total", 1), ("millrace_fetched_bytes_total", bytes)];
    assert!(cluster.wait_for_sums(&[BROKER], &cold).sum(r#"millrace_fetched_bytes_total{path="splice""#) > 0.0);
}

#[test]
fn a_request_is_counted_although_its_client_hangs_up() {
    let cluster = Cluster::start(1, &[]);
    let topic = cluster.create("events", 1, 1, &[]);
    let mut consumer = cluster.connect(BROKER);
    consumer.send(FetchRequest { max_wait_ms: 600_000, ..fetch_request(&[topic.partition(0)], 0) }, &[]).unwrap();
    // Requests start in order, so this answer shows that the fetch is waiting.
    consumer.list_offset(topic.partition(0), -1).unwrap();
    drop(consumer);
    let fetches = r#"millrace_request_duration_seconds_count{protocol="native",request="Fetch""#;
    cluster.wait_for_sums(&[BROKER], &[(fetches, 1)]);
}

#[test]
fn a_failover_moves_the_metrics_and_logs_one_line_for_each_partition_where_traffic_logs_none() {
    const PARTITIONS: u32 = 150;
    let mut cluster = Cluster::start(3, &["shards=1", "replica.lag.time.max.ms=120000"]);
    let (mut topic, all) = (cluster.create("events", PARTITIONS as i32, 3, &[]), cluster.ids());
    cluster.create("lonely", 3, 1, &[]);
    let healthy = [
        ("millrace_ready", 3),
        ("millrace_controller_active", 1),
        (r#"millrace_quorum_state{state="leader""#, 1),
        ("millrace_quorum_live_voters", 9),
        ("millrace_leaders", PARTITIONS + 3),
        ("millrace_offline_partitions", 0),
        ("millrace_under_replicated_partitions", 0),
    ];
    cluster.wait_for_sums(&all, &[&healthy[..], &[("millrace_leader_elections_total", 0)]].concat());
    let files: Vec<_> = all.iter().map(|&id| cluster.broker(id).log_file()).collect();
    let log = || files.iter().map(|file| fs::read_to_string(file).unwrap()).collect::<String>();
    let quiet = wait_for("the topic's line", || Ok(log()), |log| log.contains("lonely"));
    topic.append(&cluster, 1, 100);
    topic.verify(&cluster);
    assert_eq!(log(), quiet);

    let victim = cluster.controller();
    cluster.kill(victim);
    let failed_over = [
        ("millrace_controller_active", 1),
        ("millrace_live_brokers", 4),
        ("millrace_quorum_live_voters", 4),
        ("millrace_offline_partitions", 1),
        ("millrace_under_replicated_partitions", PARTITIONS),
        ("millrace_under_min_isr_partitions", 0),
        (r#"millrace_leader_elections_total{cause="failure""#, PARTITIONS / 3),
        (r#"millrace_isr_changes_total{change="shrink""#, PARTITIONS + 1),
    ];
    cluster.wait_for_sums(&cluster.all_but(victim), &failed_over);
    let causes =
        ["its leader is down", "a follower is down", "no live replica", &format!("broker {victim} lost its session")];
    let lines = || Ok(causes.map(|cause| log().matches(cause).count() as u32));
    wait_for("a line for each change", lines, |lines| *lines == [PARTITIONS / 3, PARTITIONS / 3 * 2, 1, 1]);

    cluster.start_all();
    let rejoined = (r#"millrace_isr_changes_total{change="expand""#, PARTITIONS + 1);
    let recovered = (r#"millrace_leader_elections_total{cause="recovery""#, 1);
    cluster.wait_for_sums(&all, &[&healthy[..], &[rejoined, recovered]].concat());
}

#[test]
fn a_groups_lag_spans_the_brokers_that_lead_its_partitions_and_is_left_out_without_one_of_them() {
    let mut cluster = Cluster::start(3, QUICK_GROUPS);
    let mut topic = cluster.create("events", 6, 1, &[]);
    topic.append(&cluster, 10, 20);
    Shell(cluster.bootstrap()).pipe("consume events --group a\"b\\c\nd --from start -n 60", b"").unwrap();
    let lag = r#"millrace_group_lag_records{group="a\"b\\c\nd",topic="events"}"#;
    topic.append(&cluster, 7, 20);
    cluster.wait_for_sums(&cluster.ids(), &[(lag, 42), ("millrace_group_lag_omitted_series", 0)]);

    cluster.kill(BROKER);
    let omitted = (r#"millrace_group_lag_omitted_series{reason="unanswered""#, 1);
    cluster.wait_for_sums(&cluster.all_but(BROKER), &[(lag, 0), omitted]);
}

#[test]
fn groups_beyond_the_limit_are_counted_and_not_shown() {
    let cluster = Cluster::start(1, &[QUICK_GROUPS, &["metrics.max.group.series=2"]].concat());
    cluster.create("events", 1, 1, &[]).append(&cluster, 5, 20);
    for group in 0..5 {
        Shell(cluster.bootstrap()).pipe(&format!("consume events --group {group} --from start -n 4"), b"").unwrap();
    }
    let omitted = (r#"millrace_group_lag_omitted_series{reason="limit""#, 3);
    cluster.wait_for_sums(&[BROKER], &[("millrace_group_lag_records", 2), omitted]);
}

#[test]
fn a_transaction_shows_while_it_is_open_and_is_counted_by_how_it_ends() {
    let cluster = Cluster::start(1, &["transaction.state.log.num.partitions=2"]);
    cluster.create("events", 1, 1, &[]);
    let open = r#"millrace_unfinished_transactions{state="open""#;
    crate::client::run(async {
        let config = ProducerConfig { transactional_id: Some("app".into()), ..Default::default() };
        let producer = Producer::connect(&cluster.client_config(), config).await.unwrap();
        for commits in [true, false, true] {
            producer.begin_transaction().unwrap();
            producer.send(Record::to("events").value("x")).await.unwrap().await.unwrap();
            let scrape = cluster.wait_for_sums(&[BROKER], &[(open, 1), ("millrace_unstable_records", 1)]);
            assert!(scrape.sum("millrace_oldest_transaction_seconds") < 2.0 * PATIENCE.as_secs_f64());
            for age in ["millrace_oldest_transaction_seconds", "millrace_idlest_transaction_seconds"] {
                wait_for(age, || Ok(cluster.scrape(&[BROKER])?.sum(age)), |&seconds| seconds > 0.0);
            }
            if commits { producer.commit_transaction().await } else { producer.abort_transaction().await }.unwrap();
        }
    });
    let ended = [
        (r#"millrace_transactions_ended_total{outcome="committed""#, 2),
        (r#"millrace_transactions_ended_total{outcome="aborted""#, 1),
        ("millrace_unfinished_transactions", 0),
        ("millrace_oldest_transaction_seconds", 0),
        ("millrace_idlest_transaction_seconds", 0),
        ("millrace_unstable_records", 0),
    ];
    cluster.wait_for_sums(&[BROKER], &ended);
}
