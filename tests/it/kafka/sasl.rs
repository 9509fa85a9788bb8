//! Logging in, and what can be done before.

use anyhow::{Result, ensure};
use millrace_client::{Login, Mechanism};
use millrace_wire::ErrorCode;
use millrace_wire::sasl::SecurityProtocol;
use millrace_wire::secret::Secret;

use super::*;
use crate::harness::{Shell, eventually, log_in};

impl Kafka {
    fn choose(&mut self, version: i16, mechanism: impl ToString) -> SaslHandshakeResponse {
        self.call(version, &SaslHandshakeRequest { mechanism: mechanism.to_string() })
    }

    /// `version` is SaslAuthenticate's. Returns the login's lifetime.
    pub fn log_in(&mut self, version: i16, login: &Login) -> Result<i64> {
        assert_eq!(self.choose(1, login.mechanism).code, ErrorCode::NONE);
        let mut lifetime = 0;
        log_in(login, |token| {
            let response = self.call(version, &SaslAuthenticateRequest { token });
            ensure!(response.code.is_ok(), response.code.because(response.message.unwrap()));
            lifetime = response.session_lifetime_ms;
            Ok(response.token)
        })?;
        Ok(lifetime)
    }

    fn log_in_without_requests(&mut self, login: &Login) -> Result<()> {
        assert_eq!(self.choose(0, login.mechanism).code, ErrorCode::NONE);
        log_in(login, |Secret(token)| {
            self.send_bytes(&[&(token.len() as u32).to_be_bytes()[..], &token].concat());
            Ok(Secret(self.frame()?.freeze()))
        })
    }

    fn is_served(&mut self) -> bool {
        self.send(1, &MetadataRequest::default());
        !self.is_closed()
    }
}

fn admin(cluster: &Cluster) -> Login {
    cluster.security.login.clone().unwrap()
}

#[test]
fn every_mechanism_logs_in_at_every_version_with_the_right_password_alone() {
    let cluster = Cluster::secured(SecurityProtocol::SASL_SSL, 1, &["connection.failed.authentication.delay.ms=0"]);
    let mut topic = cluster.create("events", 1, 1, &[]);
    for mechanism in Mechanism::ALL {
        let (right, wrong) = (admin(&cluster).with(mechanism), Login::new("admin", "guess").with(mechanism));
        for version in [None, Some(0), Some(1), Some(2)] {
            let attempt = |login| {
                let mut kafka = Kafka::to(&cluster, BROKER);
                assert!(kafka.call(3, &ApiVersionsRequest::default()).apis.contains(&ApiVersion {
                    key: 17,
                    min: 0,
                    max: 1
                }));
                let outcome = match version {
                    Some(version) => kafka.log_in(version, login).map(|lifetime| assert_eq!(lifetime, 0)),
                    None => kafka.log_in_without_requests(login),
                };
                (kafka, outcome.is_ok())
            };
            let (mut refused, is_in) = attempt(&wrong);
            assert!(!is_in && refused.is_closed(), "{mechanism} {version:?}");
            let (mut kafka, is_in) = attempt(&right);
            assert!(is_in && kafka.produce(9, "events", 0, &one("x")).code.is_ok(), "{mechanism} {version:?}");
            topic.acknowledged[0].push("x".into());
            assert_eq!(kafka.choose(1, mechanism).code, ErrorCode::ILLEGAL_SASL_STATE);
        }
    }
    topic.verify(&cluster);
    assert_eq!(cluster.counter(BROKER, "failed_logins"), 12);
    cluster.wait_for_sums(&[BROKER], &[("millrace_failed_logins_total", 12)]);
}

#[test]
fn before_a_login_anything_out_of_turn_or_large_ends_the_connection() {
    // So that no connection is ended by the deadline.
    let cluster =
        Cluster::secured(SecurityProtocol::SASL_PLAINTEXT, 1, &["connection.authentication.timeout.ms=600000"]);
    assert!(!Kafka::to(&cluster, BROKER).is_served());

    let mut kafka = Kafka::to(&cluster, BROKER);
    let unknown = kafka.send(99, &ApiVersionsRequest::default());
    assert_eq!(
        kafka.receive::<ApiVersionsResponse>(Exchange { version: 0, ..unknown }).code,
        ErrorCode::UNSUPPORTED_VERSION
    );
    assert_eq!(kafka.choose(1, "SCRAM-SHA-512").code, ErrorCode::NONE);
    assert!(kafka.call(2, &SaslAuthenticateRequest { token: Secret("n,,n=admin,r=abc".into()) }).code.is_ok());
    assert!(!kafka.is_served(), "half a login is none");

    for mechanism in ["PLAIN", "GSSAPI"] {
        let mut kafka = Kafka::to(&cluster, BROKER);
        let SaslHandshakeResponse { code, mechanisms } = kafka.choose(1, mechanism);
        assert_eq!(
            (code, mechanisms.join(" ").as_str()),
            (ErrorCode::UNSUPPORTED_SASL_MECHANISM, "SCRAM-SHA-256 SCRAM-SHA-512")
        );
        assert!(kafka.is_closed());
    }

    let mut kafka = Kafka::to(&cluster, BROKER);
    assert_eq!(kafka.call(2, &SaslAuthenticateRequest::default()).code, ErrorCode::ILLEGAL_SASL_STATE);
    assert!(kafka.is_closed());

    for start in [&16_385u32.to_be_bytes()[..], &[0; 4], &[0, 0, 0, 8, 0, 17, 0, 9, 0, 0, 0, 1]] {
        let mut kafka = Kafka::to(&cluster, BROKER);
        kafka.send_bytes(start);
        assert!(kafka.is_closed());
    }
}

#[test]
fn a_login_is_renewed_by_the_same_user_or_else_expires() {
    let cluster = Cluster::secured(SecurityProtocol::SASL_PLAINTEXT, 1, &["connections.max.reauth.ms=1500"]);
    let set = format!("user set ann --command-config {}", cluster.path("client.properties").display());
    Shell(cluster.bootstrap()).pipe(&set, b"pencil\n").unwrap();
    let [mut renewing, mut lapsing, mut changing] = [(); 3].map(|()| Kafka::to(&cluster, BROKER));
    for kafka in [&mut changing, &mut renewing, &mut lapsing] {
        assert_eq!(kafka.log_in(1, &admin(&cluster)).unwrap(), 1500);
    }
    let error = changing.log_in(1, &Login::new("ann", "pencil")).unwrap_err().to_string();
    assert!(error.contains("cannot change its user") && !changing.is_served(), "{error}");

    eventually("a login to expire", || if lapsing.is_served() { Err("it is still served") } else { Ok(()) });
    renewing.log_in(2, &admin(&cluster)).unwrap();
    assert!(renewing.is_served());
}

#[test]
fn a_listener_without_sasl_says_so_and_no_secret_is_described() {
    let cluster = Cluster::start(1, &["cluster.secret=correct horse battery"]);
    let mut kafka = Kafka::to(&cluster, BROKER);
    assert_eq!(kafka.choose(1, "PLAIN").code, ErrorCode::ILLEGAL_SASL_STATE);
    let resources = vec![ConfigResource { resource_type: BROKER_RESOURCE, name: "0".into(), keys: None }];
    let described = kafka.call(4, &DescribeConfigsRequest { resources, include_synonyms: true, ..Default::default() });
    let secret = described.resources[0].configs.iter().find(|config| config.name == "cluster.secret").unwrap();
    assert_eq!((secret.is_sensitive, secret.is_default, &secret.value), (true, false, &None));
    assert!(!format!("{described:?}{}", Shell(cluster.bootstrap()).text("broker settings 0")).contains("horse"));
}
