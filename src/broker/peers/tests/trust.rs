use std::path::Path;

use bytes::Bytes;
use futures_lite::future::{or, zip};
use millrace_wire::Message;
use millrace_wire::frame;
use millrace_wire::peer::{Handshake, PeerChallenge, PeerHello};
use millrace_wire::x509::Authority;

use super::*;
use crate::broker::peers::handshake::accept;
use crate::broker::peers::trust::LIMITS;
use crate::config::Config;
use crate::runtime::framed::FrameReader;
use crate::runtime::net::Stream;

const OLD: &str = "the old secret of the cluster";
const NEW: &str = "the new secret of the cluster";

/// With these lines in its secret file, and a certificate for the host from the first authority if there is a second
/// to trust.
fn trust(dir: &Path, secrets: &[&str], tls: Option<(&Authority, &str, &Authority)>) -> Trust {
    let file = |setting: &str, text: String| {
        let path = dir.join(fastrand::u64(..).to_string());
        std::fs::write(&path, text).unwrap();
        format!("{setting}={}", path.display())
    };
    let mut settings = Vec::new();
    settings.extend((!secrets.is_empty()).then(|| file("cluster.secret.file", secrets.join("\n"))));
    if let Some((issuer, host, trusted)) = tls {
        settings.push("peer.security.protocol=SSL".to_owned());
        settings.push(file("ssl.keystore.location", issuer.issue("broker", &[host])));
        settings.push(file("peer.ssl.truststore.location", trusted.certificate()));
    }
    Trust::load(&Config::load(None, &settings).unwrap(), &Default::default()).unwrap()
}

fn local(id: i32, trust: Trust) -> Local {
    let (endpoint, cluster_id) = Default::default();
    Local { broker: BrokerId(id), incarnation: Incarnation(id as u64), endpoint, cluster_id, trust }
}

/// What the dialler and the acceptor each make of one handshake.
async fn meet(dialler: &Trust, acceptor: &Trust) -> [String; 2] {
    let ((listener, endpoint), dialler, acceptor) = (listen(), local(0, dialler.clone()), local(1, acceptor.clone()));
    let accepting = async { accept(&acceptor, listener.accept().await, 1).await };
    let outcomes = zip(dial(&dialler, BrokerId(1), &endpoint, None), accepting).await;
    <[_; 2]>::from(outcomes).map(|outcome| outcome.map_or_else(|error| error.to_string(), |_| "linked".to_owned()))
}

/// Passes on a greeting and up to `frames` frames, and returns them.
async fn relay(from: &Stream, to: &Stream, frames: usize) -> Vec<Bytes> {
    let mut passed = vec![Bytes::from(from.read_array::<{ frame::GREETING_BYTES }>().await.unwrap().to_vec())];
    to.write_all(&passed[0]).await.unwrap();
    let mut reader = FrameReader::exact(from.clone(), LIMITS);
    while passed.len() <= frames
        && let Ok(Some(frame)) = reader.frame().await
    {
        passed.push(frame::encode(0, &Handshake::decode(frame.header.kind, &frame.body).unwrap(), 0));
        to.write_all(passed.last().unwrap()).await.unwrap();
    }
    passed
}

#[test]
fn brokers_link_only_if_each_proves_what_the_other_demands_and_both_say_why_not() {
    let (dir, ours, theirs) = (tempfile::tempdir().unwrap(), Authority::new("ours"), Authority::new("theirs"));
    let secret = |secrets| trust(dir.path(), secrets, None);
    let tls = |secrets, issuer, host| trust(dir.path(), secrets, Some((issuer, host, &ours)));
    let (old, new, certified) = (secret(&[OLD]), secret(&[NEW]), tls(&[], &ours, "127.0.0.1"));
    let (both, foreign) = (tls(&[OLD], &ours, "127.0.0.1"), tls(&[], &theirs, "127.0.0.1"));
    let cases = [
        (&old, &old, "linked"),
        (&certified, &certified, "linked"),
        (&both, &both, "linked"),
        (&secret(&[OLD, NEW]), &secret(&[NEW, OLD]), "linked"),
        (&old, &new, "another cluster secret"),
        (&both, &tls(&[NEW], &ours, "127.0.0.1"), "another cluster secret"),
        (&Trust::default(), &old, "neither TLS nor a secret"),
        (&old, &Trust::default(), "neither TLS nor a secret"),
        (&certified, &both, "TLS without a secret"),
        (&foreign, &certified, "TLS failed"),
        (&certified, &foreign, "TLS failed"),
        (&certified, &tls(&[], &ours, "elsewhere.example"), "TLS failed"),
    ];
    run(async {
        for (number, (dialler, acceptor, words)) in cases.into_iter().enumerate() {
            let outcomes = meet(dialler, acceptor).await;
            assert!(outcomes.iter().all(|outcome| outcome.contains(words)), "case {number}: {outcomes:?}");
        }
        let [dialler, _] = meet(&old, &secret(&[NEW, OLD])).await;
        assert!(dialler.contains("another cluster secret"), "the acceptor must prove itself too: {dialler}");
    });
}

#[test]
fn a_recorded_handshake_opens_no_second_connection_in_either_direction() {
    let dir = tempfile::tempdir().unwrap();
    let [a, b] = [0, 1].map(|id| local(id, trust(dir.path(), &[OLD], None)));
    run(async {
        let (listener, endpoint) = listen();
        let pair = async || (connect(&endpoint).await.unwrap(), listener.accept().await);
        let (to_b, at_b) = pair().await;
        let recording = async {
            let from_a = listener.accept().await;
            zip(relay(&from_a, &to_b, 3), relay(&to_b, &from_a, 3)).await
        };
        let handshake = zip(dial(&a, b.broker, &endpoint, None), accept(&b, at_b, 1));
        let ((dialled, accepted), (of_a, of_b)) = zip(handshake, recording).await;
        assert!(dialled.is_ok() && accepted.is_ok());

        let (to_b, at_b) = pair().await;
        to_b.write_all(&of_a.concat()).await.unwrap();
        assert!(matches!(accept(&b, at_b, 1).await, Err(HandshakeError::WrongSecret)));

        let replay = async {
            let from_a = listener.accept().await;
            from_a.write_all(&of_b.concat()).await.unwrap();
            from_a
        };
        assert!(matches!(zip(dial(&a, b.broker, &endpoint, None), replay).await.0, Err(HandshakeError::WrongSecret)));
    });
}

#[test]
fn a_broker_does_not_take_its_own_proof_back() {
    let dir = tempfile::tempdir().unwrap();
    let a = local(0, trust(dir.path(), &[OLD], None));
    run(async {
        let (listener, endpoint) = listen();
        let mirror = async {
            let stream = listener.accept().await;
            relay(&stream, &stream, 3).await;
            std::future::pending().await
        };
        assert!(matches!(or(dial(&a, a.broker, &endpoint, None), mirror).await, Err(HandshakeError::WrongSecret)));
    });
}

#[test]
fn a_call_for_another_broker_is_answered_and_carries_nothing() {
    let dir = tempfile::tempdir().unwrap();
    let [a, b] = [0, 1].map(|id| local(id, trust(dir.path(), &[OLD], None)));
    run(async {
        let (listener, endpoint) = listen();
        let accepting = async { accept(&b, listener.accept().await, 1).await };
        let outcomes = zip(dial(&a, BrokerId(2), &endpoint, None), accepting).await;
        assert!(matches!(outcomes, (Err(HandshakeError::WrongBroker(BrokerId(1))), Err(HandshakeError::NotWanted))));
    });
}

#[test]
fn a_stranger_learns_nothing_and_is_not_heard_while_secured_links_work() {
    let (dir, authority) = (tempfile::tempdir().unwrap(), Authority::new("ours"));
    for tls in [None, Some((&authority, "127.0.0.1", &authority))] {
        let trust = trust(dir.path(), &[OLD], tls);
        run(async {
            let (mut a, b) = (Peer::trusting(trust.clone(), 0, Some(7)), Peer::trusting(trust, 1, Some(7)));
            let challenge =
                PeerChallenge { wanted: BrokerId(1), uses_tls: tls.is_some(), uses_secret: true, ..Default::default() };
            let hello = frame::encode(0, &Handshake::from(PeerHello { broker: BrokerId(2), ..Default::default() }), 0);
            for first in [
                frame::encode(0, &Handshake::from(challenge), 0),
                Bytes::new(),
                frame::encode(0, &Handshake::from(PeerChallenge::default()), 0),
            ] {
                let stranger = connect(&b.local.endpoint).await.unwrap();
                let message = frame::encode(0, &numbered(9), 0);
                stranger
                    .write_all(&[&Greeting::encode(Port::Peer, None)[..], &first, &hello, &message].concat())
                    .await
                    .unwrap();
                stranger.read_array::<{ frame::GREETING_BYTES }>().await.unwrap();
                let mut reader = FrameReader::exact(stranger, LIMITS);
                while let Ok(Some(frame)) = reader.frame().await {
                    assert!(matches!(Handshake::decode(frame.header.kind, &frame.body), Ok(Handshake::Challenge(_))));
                }
            }
            a.links.discover(b.local.endpoint.clone());
            a.expect(b.up()).await;
            a.send(&b.local, 1);
            b.expect(a.up()).await;
            b.expect(PeerEvent::Message(BrokerId(0), numbered(1))).await;
        });
    }
}
