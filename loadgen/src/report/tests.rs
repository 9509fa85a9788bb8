use super::*;

/// A run of 1,000 records a second, whose p99.9 is twice its p99 and whose one fault cost ten times that.
pub(crate) fn report(p99: f64) -> Report {
    let ack = Percentiles { count: 9, p50: 1.0, p90: 1.0, p99, p999: 2.0 * p99, max: 3.0 * p99 };
    let fault = FaultReport {
        kind: FaultKind::KillLeader,
        at_s: 8.0,
        victim: Some(Victim { broker: 2, roles: vec!["controller".into()], ..Victim::default() }),
        consumer: None,
        dropped_bytes: None,
        resumed_transactions: None,
        unavailable_ms: 10.0 * p99,
        unavailable_from_ms: 0.0,
        anatomy: Anatomy { detection_ms: Some(21.0), ..Anatomy::default() },
        latency_ms: Phases::default(),
    };
    Report {
        schema_version: SCHEMA_VERSION,
        throughput: Throughput { records_per_s: 1000.0, ..Throughput::default() },
        latency_ms: Latencies { ack, end_to_end: ack },
        faults: vec![fault],
        ..Report::default()
    }
}

fn load(text: &str) -> Result<Report> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(file.path(), text)?;
    Report::load(file.path())
}

#[test]
fn a_result_reads_back_even_with_fields_from_a_later_release() {
    let mut json = serde_json::to_value(report(4.0)).unwrap();
    json["records"]["novelty"] = 1.into();
    assert_eq!(load(&format!("\u{feff}{json}")).unwrap(), report(4.0));
}

#[test]
fn other_files_and_other_versions_are_refused() {
    for text in ["", "[]", "{}", r#"{"schema_version": 1}"#] {
        assert!(load(text).unwrap_err().to_string().contains("is not a result"), "{text}");
    }
    assert!(load(r#"{"schema_version": 2, "records": {}}"#).unwrap_err().to_string().contains("schema version 2"));
}

#[test]
fn the_summary_names_the_victim_the_outage_and_the_problem() {
    let mut run = report(4.0);
    run.fail(Outcome::Broken, "it rained".into());
    let text = run.summary().text();
    for expected in ["broker 2 (controller)", "unavailable for 40.0 ms", "detected 21", "was broken", "it rained"] {
        assert!(text.contains(expected), "{expected}: {text}");
    }
}
