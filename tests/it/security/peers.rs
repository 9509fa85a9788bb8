use super::*;

#[test]
fn a_secured_cluster_replicates_and_fails_over_and_a_broker_with_another_secret_stays_out() {
    let mut cluster = Cluster::secured(SecurityProtocol::SASL_SSL, 3, &[]);
    let mut topic = cluster.create("events", 3, 3, &[]);
    topic.append(&cluster, 5, 100_000);
    let victim = cluster.controller();
    cluster.kill(victim);
    topic.append(&cluster, 5, 100_000);

    cluster
        .broker(victim)
        .start_with(&["cluster.secret.file=", "cluster.secret=not the secret of this cluster"])
        .unwrap();
    for id in [victim, cluster.all_but(victim)[0]] {
        cluster.wait_for_log_line(id, "it has another cluster secret");
    }
    cluster.wait_until_ready();
    cluster.kill(victim);

    cluster.start_all();
    topic.audit(&mut cluster);
    let secret = fs::read_to_string(cluster.path("security/cluster.secret")).unwrap();
    for id in cluster.ids() {
        let log = log(&mut cluster, id);
        assert!(!log.contains(secret.trim()) && !log.contains("not the secret"), "{log}");
    }
}

#[test]
fn a_peer_port_beyond_loopback_needs_a_secret_or_an_explicit_setting() {
    let mut cluster = Cluster::prepare(1, &[]);
    let file = fs::read_to_string(cluster.broker(BROKER).config_file()).unwrap();
    let port = file.lines().find_map(|line| line.strip_prefix("controller.quorum.voters=0@127.0.0.1:")).unwrap();
    let exposed = format!("peer.listener=0.0.0.0:{port}");
    cluster.broker(BROKER).start_with(&[&exposed]).unwrap();
    assert_eq!(eventually("its end", || cluster.broker(BROKER).poll_exit().ok_or("it runs")).code(), Some(1));
    let error = cluster.broker(BROKER).log_tail();
    assert!(error.contains("cluster.secret.file") && error.contains("peer.allow.unauthenticated=true"), "{error}");

    for remedy in
        ["peer.allow.unauthenticated=true", &format!("cluster.secret={}", millrace_wire::sasl::random_nonce())]
    {
        cluster.launch(BROKER, &[&exposed, remedy]);
        cluster.wait_until_ready();
        cluster.stop(BROKER);
    }
}

#[test]
fn without_a_secret_no_authority_is_trusted_for_both_clients_and_brokers() {
    let mut cluster = Cluster::prepare_secured(SecurityProtocol::SSL, 1, &[]);
    let (of_clients, of_brokers) = (cluster.path("security/ca.pem"), cluster.path("brokers.pem"));
    let clients = fs::read_to_string(&of_clients).unwrap();
    let [brokers, third] = ["brokers", "third"].map(|name| millrace_wire::x509::Authority::new(name).certificate());
    let settings = ["cluster.secret.file=", &format!("peer.ssl.truststore.location={}", of_brokers.display())];

    fs::write(&of_brokers, format!("{brokers}{clients}")).unwrap();
    cluster.broker(BROKER).start_with(&settings).unwrap();
    assert_eq!(eventually("its end", || cluster.broker(BROKER).poll_exit().ok_or("it runs")).code(), Some(1));
    assert!(cluster.broker(BROKER).log_tail().contains("a client could pass for a broker"));

    fs::write(&of_brokers, &brokers).unwrap();
    cluster.launch(BROKER, &settings);
    cluster.wait_until_ready();
    fs::write(&of_clients, format!("{clients}{brokers}")).unwrap();
    cluster.wait_for_log_line(BROKER, "stay in use for the listener SSL: its truststore shares an authority");
    fs::write(&of_brokers, &clients).unwrap();
    cluster.wait_for_log_line(BROKER, "stay in use for other brokers: its truststore shares an authority");
    fs::write(&of_brokers, third).unwrap();
    cluster.wait_for_log_line(BROKER, "new certificates are in use for the listener SSL");
}
