use std::time::{Duration, Instant};

use millrace_client::Mechanism;
use millrace_wire::client::{MetadataRequest, MetadataResponse};
use millrace_wire::frame::{self, Greeting, Port};
use millrace_wire::login::{AuthenticateRequest, AuthenticateResponse};
use millrace_wire::sasl::Claim;
use millrace_wire::{ErrorCode, Refusal};

use super::*;

fn stranger(cluster: &Cluster, broker: usize) -> Connection {
    Connection::open_as(&cluster.endpoints[broker], None, &cluster.security_of(None)).unwrap()
}

#[test]
fn an_unknown_user_looks_like_one_with_a_wrong_password_and_no_password_is_logged() {
    let mut cluster = Cluster::secured(SecurityProtocol::SASL_SSL, 2, &[]);
    for mechanism in Mechanism::ALL {
        let refusal = |user| {
            let (mut connection, start) = (stranger(&cluster, 0), Instant::now());
            let error = connection.log_in(&Login::new(user, "hunter2").with(mechanism)).unwrap_err();
            assert!(start.elapsed() >= Duration::from_millis(100), "the answer is not delayed");
            connection.expect_hang_up();
            error.downcast::<Refusal>().unwrap()
        };
        assert_eq!(refusal("admin"), refusal("hunter2"));
        assert_eq!(refusal("admin").code, ErrorCode::SASL_AUTHENTICATION_FAILED);
    }

    let challenge = |cluster: &Cluster, broker, user| {
        let claim = Claim::new(user, "nonce".to_owned());
        let request = AuthenticateRequest { mechanism: Some("SCRAM-SHA-256".into()), token: claim.token() };
        let puzzle =
            claim.puzzle(&stranger(cluster, broker).call::<AuthenticateResponse>(request).unwrap().token).unwrap();
        assert!(puzzle.iterations == 4096 && (20..=26).contains(&puzzle.salt.len()) && puzzle.salt.is_ascii());
        puzzle.salt
    };
    let salts = ["admin", "nobody", "no one"].map(|user| challenge(&cluster, 0, user));
    assert_ne!(salts[1], salts[2]);
    assert_eq!(["admin", "nobody", "no one"].map(|user| challenge(&cluster, 1, user)), salts);

    cluster.stop_all();
    let (log, password) = (log(&mut cluster, BROKER), cluster.security.login.as_ref().unwrap().password());
    assert!(log.contains("the password of \"admin\" is wrong") && log.contains("there is no such user"), "{log}");
    assert!(!log.contains("hunter2") && !log.contains(&password.0), "{log}");
}

#[test]
fn before_a_login_a_request_is_refused_and_a_large_frame_is_not_awaited() {
    let cluster =
        Cluster::secured(SecurityProtocol::SASL_PLAINTEXT, 1, &["connection.authentication.timeout.ms=600000"]);
    let mut connection = stranger(&cluster, 0);
    let refusal = connection.call::<MetadataResponse>(MetadataRequest::default()).unwrap_err();
    assert_eq!(refusal.downcast::<Refusal>().unwrap().code, ErrorCode::SASL_AUTHENTICATION_FAILED);
    connection.expect_hang_up();

    let mut connection = stranger(&cluster, 0);
    connection.send_bytes(&[&16_385u32.to_le_bytes()[..], &[0; frame::HEADER_BYTES - 4]].concat()).unwrap();
    connection.expect_hang_up();

    let plain = cluster.security.login.clone().unwrap().with(Mechanism::Plain);
    let refusal = stranger(&cluster, 0).log_in(&plain).unwrap_err();
    assert_eq!(refusal.downcast::<Refusal>().unwrap().code, ErrorCode::UNSUPPORTED_SASL_MECHANISM);
}

#[test]
fn a_connection_that_dawdles_at_any_step_is_closed_and_one_that_has_logged_in_is_not() {
    let cluster = Cluster::secured(SecurityProtocol::SASL_SSL, 1, &["connection.authentication.timeout.ms=2000"]);
    let (mut patient, endpoint) = (cluster.connect(BROKER), &cluster.endpoints[0]);
    let (silent, mut in_handshake) = (Connection::dial(endpoint).unwrap(), Connection::dial(endpoint).unwrap());
    in_handshake.send_bytes(&[0x16, 3, 1, 1, 0, 1]).unwrap();
    let greeted = stranger(&cluster, 0);
    let starts = [&[0][..], &[0, 0, 0, 99], &Greeting::encode(Port::Client, None)[..6]];
    let sockets = starts.map(|start| {
        let mut socket = Socket::dial(endpoint, cluster.security.tls.as_ref()).unwrap();
        std::io::Write::write_all(&mut socket, start).unwrap();
        socket
    });
    [silent, in_handshake, greeted].into_iter().for_each(Connection::expect_hang_up);
    sockets.into_iter().for_each(|socket| assert_eq!(std::io::read_to_string(socket).unwrap(), ""));
    patient.call::<MetadataResponse>(MetadataRequest::default()).unwrap();
}

#[test]
fn the_native_client_renews_its_login_in_time_and_a_connection_that_does_not_is_closed() {
    let cluster = Cluster::secured(SecurityProtocol::SASL_PLAINTEXT, 1, &["connections.max.reauth.ms=2000"]);
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        let admin = millrace_client::Admin::connect(&cluster.client_config()).await.unwrap();
        let ask = async || admin.broker_status(&cluster.endpoints[0], false).await;
        ask().await.unwrap();
        // Its login is later than the client's, and so is its expiry. The client's call is not one that is retried.
        let mut lapsing = cluster.connect(BROKER);
        let deadline = Instant::now() + PATIENCE;
        while lapsing.call::<MetadataResponse>(MetadataRequest::default()).is_ok() {
            assert!(Instant::now() < deadline, "the login never expired");
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        ask().await.unwrap();
    });
}

#[test]
fn commands_log_in_by_options_variables_or_a_file_and_say_what_is_wrong() {
    let cluster = Cluster::secured(SecurityProtocol::SASL_SSL, 1, &["authorizer.class.name=standard"]);
    let (shell, admin) = (Shell(cluster.bootstrap()), as_admin(&cluster));
    shell.pipe(&format!("produce events {admin}"), b"one\ntwo\n").unwrap();
    shell.pipe(&format!("user set ann {admin}"), b"pencil\n").unwrap();
    fs::write(cluster.path("ann"), "\u{feff}pencil\r\n").unwrap();
    let tls = format!("--tls-ca {}", cluster.path("security/ca.pem").display());
    let ann = format!("{tls} --sasl-user ann --sasl-password-file {}", cluster.path("ann").display());
    shell.assert_fails(&format!("user list {ann}"), b"", "User:ann");
    shell.text(&format!("acl add --user ann --operation read --topic events {admin}"));
    for mechanism in ["scram-sha-512", "PLAIN"] {
        let consume = format!("consume events --from start --exit-at-end {ann} --sasl-mechanism {mechanism}");
        assert_eq!(shell.text(&consume), "one\ntwo\n");
    }

    let with_password = |arguments: &str| {
        let mut command = shell.command(arguments);
        command.env("MILLRACE_SASL_USER", "ann").env("MILLRACE_SASL_PASSWORD", "pencil");
        String::from_utf8(command.env("MILLRACE_TLS_CA", cluster.path("security/ca.pem")).output().unwrap().stdout)
            .unwrap()
    };
    assert_eq!(with_password("topic list"), "events\n");
    let help = with_password("topic list --help");
    assert!(help.contains("MILLRACE_SASL_PASSWORD") && !help.contains("pencil"), "{help}");

    for (options, words) in [
        ("--timeout-ms 9000", "that listener uses TLS"),
        (&tls, "needs a SASL user and password"),
        (&format!("{admin} --sasl-password pencil"), "the user name or the password is wrong"),
        (&format!("{tls} --sasl-user ann"), "needs a password"),
        ("--sasl-user ann --sasl-password pencil --sasl-mechanism plain", "would show the password"),
        (&format!("--tls-ca {}", cluster.path("ann").display()), "is not in PEM form"),
    ] {
        shell.assert_fails(&format!("topic list {options}"), b"", words);
    }
}
