use std::io::{Read, Write};

use millrace_wire::frame::{GREETING_BYTES, Greeting, Port};
use millrace_wire::x509::Authority;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DistinguishedName, DnType, IsCa, KeyPair};

use super::*;

#[test]
fn fetches_over_tls_come_from_the_cache_or_are_copied_and_are_never_spliced() {
    let mut cluster = Cluster::secured(SecurityProtocol::SSL, 1, &[]);
    let mut topic = cluster.create("events", 2, 1, &[]);
    for (records, bytes) in [(1, 1), (3, 16 << 10), (9, 100_000), (500, 33), (9, 100_001)] {
        topic.append(&cluster, records, bytes);
    }
    topic.verify(&cluster);
    let paths = |cluster: &Cluster| {
        ["cache", "copy", "splice"].map(|path| cluster.counter(BROKER, &format!("fetch_bytes_{path}")))
    };
    wait_for("the bytes to be counted", || Ok(paths(&cluster)), |&[cache, _, splice]| cache > 3_600_000 && splice == 0);
    cluster.stop_all();
    cluster.start_all();
    topic.verify(&cluster);
    wait_for("the bytes to be counted", || Ok(paths(&cluster)), |&[_, copy, splice]| copy > 3_600_000 && splice == 0);
}

#[test]
fn a_tls_connection_moves_to_the_shard_that_it_names_with_what_it_has_sent() {
    let cluster = Cluster::secured(SecurityProtocol::SSL, 1, &[]);
    for shard in [0, 0, 1, 1] {
        let mut socket = Socket::dial(&cluster.endpoints[0], cluster.security.tls.as_ref()).unwrap();
        let request = millrace_wire::client::Request::Metadata(Default::default());
        let request = millrace_wire::frame::encode(7, &request, 0);
        // One record, so that the request has been decrypted before the move.
        socket.write_all(&[&Greeting::encode(Port::Client, Some(shard))[..], &request].concat()).unwrap();
        let (mut greeting, mut header) = ([0; GREETING_BYTES], [0; 16]);
        socket.read_exact(&mut greeting).and_then(|()| socket.read_exact(&mut header)).unwrap();
        assert_eq!((Greeting::decode(Port::Client, &greeting).unwrap().shard, header[8]), (Some(shard), 7));
    }
}

#[test]
fn a_clients_certificate_names_its_user_and_is_required_or_only_requested() {
    let mut cluster = Cluster::prepare_secured(SecurityProtocol::SSL, 1, &["authorizer.class.name=standard"]);
    let mut authority = CertificateParams::default();
    authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let authority = CertifiedIssuer::self_signed(authority, KeyPair::generate().unwrap()).unwrap();
    let (mut ann, key) = (CertificateParams::default(), KeyPair::generate().unwrap());
    ann.distinguished_name = DistinguishedName::new();
    ann.distinguished_name.push(DnType::OrganizationName, "Mill, Inc.");
    ann.distinguished_name.push(DnType::CommonName, "ann");
    let trusted = fs::read_to_string(cluster.path("security/ca.pem")).unwrap() + &authority.pem();
    fs::write(cluster.path("security/ca.pem"), trusted).unwrap();
    fs::write(cluster.path("ann.crt"), ann.signed_by(&key, &authority).unwrap().pem()).unwrap();
    fs::write(cluster.path("ann.key"), key.serialize_pem()).unwrap();
    fs::write(cluster.path("forged.pem"), Authority::new("Millrace local cluster").issue("admin", &[])).unwrap();

    let (shell, dir) = (Shell(cluster.bootstrap()), cluster.path("").display().to_string());
    let list = |options: &str| format!("user list --tls-ca {dir}security/ca.pem {options}").trim().to_owned();
    for (client_auth, without_certificate) in [("required", "CertificateRequired"), ("requested", "User:ANONYMOUS")] {
        cluster.launch(BROKER, &[&format!("ssl.client.auth={client_auth}")]);
        cluster.wait_until_ready();
        shell.text(&list(&format!("--tls-cert {dir}security/admin.pem")));
        shell.assert_fails(
            &list(&format!("--tls-cert {dir}ann.crt --tls-key {dir}ann.key")),
            b"",
            r"User:CN=ann,O=Mill\",
        );
        shell.assert_fails(&list(&format!("--tls-cert {dir}forged.pem")), b"", "TLS failed");
        shell.assert_fails(&list(""), b"", without_certificate);
        cluster.stop(BROKER);
    }
}

#[test]
fn new_certificates_are_used_without_a_restart_and_bad_ones_are_not() {
    let mut cluster = Cluster::secured(SecurityProtocol::SASL_SSL, 1, &["peer.security.protocol=PLAINTEXT"]);
    let (mut established, keystore) = (cluster.connect(BROKER), cluster.path("security/broker.pem"));
    let next = Authority::new("next");
    let [identity, other] = [(); 2].map(|()| next.issue("broker", &["127.0.0.1"]));
    let certificate_at = |pem: &str| pem.find("-----BEGIN CERTIFICATE").unwrap();
    let mismatched = format!("{}{}", &other[..certificate_at(&other)], &identity[certificate_at(&identity)..]);
    for (text, words) in [(&identity[..identity.len() - 40], "is cut short"), (&mismatched, "not a usable pair")] {
        fs::write(&keystore, text).unwrap();
        cluster.wait_for_log_line(BROKER, words);
        cluster.try_connect(BROKER).unwrap();
    }

    fs::write(&keystore, identity.replace('\n', "\r\n")).unwrap();
    cluster.wait_for_log_line(BROKER, "new certificates are in use for the listener SASL_SSL");
    assert!(cluster.try_connect(BROKER).is_err_and(|error| error.to_string().contains("UnknownIssuer")));
    fs::write(cluster.path("next.pem"), next.certificate()).unwrap();
    cluster.security.tls = Some(Tls::new(Some(&cluster.path("next.pem")), None).unwrap());
    cluster.try_connect(BROKER).unwrap();
    established
        .call::<millrace_wire::client::MetadataResponse>(millrace_wire::client::MetadataRequest::default())
        .unwrap();
    assert_eq!(log(&mut cluster, BROKER).matches("the old certificates stay in use").count(), 2);
}

#[test]
fn tls_1_2_works_and_rubbish_or_the_wrong_host_does_not() {
    let cluster = Cluster::secured(
        SecurityProtocol::SSL,
        1,
        &["ssl.enabled.protocols=TLSv1.2", "connection.authentication.timeout.ms=600000"],
    );
    let mut topic = cluster.create("events", 1, 1, &[]);
    let endless = [&[0x16, 3, 3, 0x3f, 0xff, 1, 0, 0xff, 0][..], &[0; 0x3ffb]].concat().repeat(3);
    for bytes in [&b"GET / HTTP/1.1\r\n\r\n"[..], &[0x16, 3, 3, 0xff, 0xff], &[0x16, 3, 3, 0, 4, 1, 0, 0, 0], &endless]
    {
        let mut connection = Connection::dial(&cluster.endpoints[0]).unwrap();
        _ = connection.send_bytes(bytes);
        connection.expect_hang_up();
    }
    topic.append(&cluster, 3, 50_000);
    topic.verify(&cluster);

    let name = "elsewhere.example".try_into().unwrap();
    let mut tls = rustls::ClientConnection::new(cluster.security.tls.clone().unwrap().0, name).unwrap();
    let error = tls.complete_io(&mut std::net::TcpStream::connect(cluster.bootstrap()).unwrap()).unwrap_err();
    assert!(error.to_string().contains("not valid for name"), "{error}");
}

#[test]
fn a_broker_whose_files_are_unusable_names_them_and_does_not_start() {
    let mut cluster = Cluster::prepare_secured(SecurityProtocol::SSL, 1, &[]);
    let authority = cluster.path("security/ca.pem").display().to_string();
    for (setting, words) in [
        (format!("ssl.keystore.location={authority}"), "ca.pem holds no private key"),
        (format!("ssl.truststore.location={authority}.gone"), "cannot read the PEM file"),
        (format!("cluster.secret.file={authority}.gone"), "cannot read the cluster secret file"),
    ] {
        cluster.broker(BROKER).start_with(&[&setting]).unwrap();
        assert_eq!(eventually("its end", || cluster.broker(BROKER).poll_exit().ok_or("it runs")).code(), Some(1));
        cluster.wait_for_log_line(BROKER, words);
    }
}
