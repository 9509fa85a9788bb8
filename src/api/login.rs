//! Who a connection's client is: the subject of its certificate, or the user that it has proved to be by SASL.
//!
//! An unknown user is given a decoy credential, and fails at the same step, in the same words and after the same time as
//! one with a wrong password.

use std::io;
use std::mem;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use millrace_wire::sasl::{self, Challenge, Claim, Mechanism, SaslError, Token};
use millrace_wire::scram::{self, Credential, DEFAULT_ITERATIONS};
use millrace_wire::{ErrorCode, Refusal, x509};

use super::connection::invalid;
use crate::broker::caller::ANONYMOUS;
use crate::broker::shard::Shard;
use crate::config::Sasl;
use crate::runtime;
use crate::runtime::net::Stream;

/// The credentials whose iteration counts a decoy goes by.
const SAMPLED_CREDENTIALS: usize = 64;

pub struct Login {
    /// None on a listener without SASL.
    rules: Option<Sasl>,
    address: SocketAddr,
    /// For the first login.
    pub deadline: Instant,
    /// None until that is made. It never changes afterwards.
    user: Option<String>,
    expiry: Option<Instant>,
    step: Step,
}

enum Step {
    Idle,
    Chosen(Mechanism),
    Challenged(Box<(Candidate, Challenge)>),
    /// The connection is good for nothing more.
    Failed,
}

/// A user who has yet to prove it.
struct Candidate {
    name: String,
    exists: bool,
}

/// The answer to one of the client's messages.
#[derive(Default)]
pub struct Progress {
    pub token: Token,
    pub is_done: bool,
    /// Zero is no limit.
    pub lifetime: Duration,
}

enum Failure {
    Password(Candidate),
    /// The client may be told.
    Other(String),
}

impl From<SaslError> for Failure {
    fn from(error: SaslError) -> Self {
        Self::Other(error.to_string())
    }
}

impl Login {
    /// Makes the TLS handshake, if the listener has one. The box keeps a connection's futures small.
    pub async fn begin(shard: &Shard, stream: &Stream, listener: &str) -> io::Result<Box<Self>> {
        let deadline = Instant::now() + shard.common.config.security.login_timeout;
        runtime::timeout_at(deadline, shard.common.doors.secure(listener, stream)).await??;
        let rules = shard.common.config.listeners.iter().find(|it| it.name == listener).and_then(|it| it.sasl.clone());
        let user = match stream.certificate() {
            _ if rules.is_some() => None,
            Some(der) => Some(x509::subject(&der).ok_or_else(|| invalid("its certificate's subject is malformed"))?),
            None => Some(ANONYMOUS.to_owned()),
        };
        Ok(Box::new(Self { rules, address: stream.peer_addr(), deadline, user, expiry: None, step: Step::Idle }))
    }

    /// While the client has yet to log in: the most that a frame may have.
    pub fn frame_limit(&self) -> Option<usize> {
        self.rules.as_ref().filter(|_| self.user.is_none()).map(|rules| rules.max_bytes)
    }

    /// When a wait ends: at the deadline if the client has yet to log in, and else after `patience`.
    pub fn limit(&self, patience: Duration) -> Instant {
        if self.user.is_none() { self.deadline } else { Instant::now() + patience }
    }

    pub fn user(&self) -> &str {
        self.user.as_deref().expect("requests are served only after the login")
    }

    pub fn mechanisms(&self) -> Vec<String> {
        self.rules.iter().flat_map(|rules| &rules.mechanisms).map(Mechanism::to_string).collect()
    }

    /// Before each request. One that is `for_login` may come after the last login has expired.
    pub fn check(&self, for_login: bool) -> io::Result<()> {
        let cause = match (&self.step, self.expiry) {
            (Step::Failed, _) => "its login failed",
            (_, Some(expiry)) if !for_login && expiry <= Instant::now() => "its login expired",
            _ => return Ok(()),
        };
        Err(io::Error::new(io::ErrorKind::PermissionDenied, cause))
    }

    /// Begins an exchange.
    pub fn choose(&mut self, shard: &Shard, name: &str) -> Result<(), Refusal> {
        let rules = self.open_rules()?;
        let offered = name.parse::<Mechanism>().ok().filter(|mechanism| rules.mechanisms.contains(mechanism));
        let (code, cause) = match (&self.step, offered) {
            (Step::Idle, Some(mechanism)) => {
                self.step = Step::Chosen(mechanism);
                return Ok(());
            }
            (Step::Idle, None) => {
                let cause = format!("this listener offers only the mechanisms {}", self.mechanisms().join(", "));
                (ErrorCode::UNSUPPORTED_SASL_MECHANISM, cause)
            }
            _ => (ErrorCode::ILLEGAL_SASL_STATE, "a mechanism has been chosen already".to_owned()),
        };
        self.fail(shard, &cause);
        Err(code.because(cause))
    }

    /// Takes the client's next message.
    pub async fn answer(&mut self, shard: &Shard, token: Token) -> Result<Progress, Refusal> {
        let max_bytes = self.open_rules()?.max_bytes;
        if let Step::Idle | Step::Failed = self.step {
            let cause = "no mechanism has been chosen";
            self.fail(shard, cause);
            return Err(ErrorCode::ILLEGAL_SASL_STATE.because(cause));
        }
        let refuse_at = Instant::now() + shard.common.config.security.failure_delay;
        let outcome = match token.0.len() > max_bytes {
            true => Err(Failure::Other(format!("a SASL message has more than {max_bytes} bytes"))),
            false => self.advance(shard, token).await,
        };
        let (logged, told) = match outcome {
            Ok(progress) => return Ok(progress),
            Err(Failure::Other(cause)) => (cause.clone(), cause),
            // A name that is nobody's may be a password in the wrong place.
            Err(Failure::Password(Candidate { name, exists })) => (
                if exists { format!("the password of {name:?} is wrong") } else { "there is no such user".to_owned() },
                "the user name or the password is wrong".to_owned(),
            ),
        };
        self.fail(shard, &logged);
        runtime::sleep_until(refuse_at).await;
        Err(ErrorCode::SASL_AUTHENTICATION_FAILED.because(format!("authentication failed: {told}")))
    }

    /// The listener's rules, if a login can be made now.
    fn open_rules(&self) -> Result<&Sasl, Refusal> {
        let cause = match &self.rules {
            None => "this listener takes no SASL login: connect without one, or to another listener",
            Some(Sasl { lifetime: None, .. }) if self.user.is_some() => "this connection has logged in already",
            Some(rules) => return Ok(rules),
        };
        Err(ErrorCode::ILLEGAL_SASL_STATE.because(cause))
    }

    async fn advance(&mut self, shard: &Shard, token: Token) -> Result<Progress, Failure> {
        let (candidate, token) = match mem::replace(&mut self.step, Step::Failed) {
            Step::Chosen(Mechanism::Scram(mechanism)) => {
                let claim = Claim::read(&token)?;
                let (candidate, credential) = look_up(shard, &claim.user, &[mechanism]).await;
                let (challenge, token) = claim.challenge(credential, &sasl::random_nonce());
                self.step = Step::Challenged(Box::new((candidate, challenge)));
                return Ok(Progress { token, ..Progress::default() });
            }
            Step::Challenged(pending) => match pending.1.verify(&token) {
                Err(SaslError::WrongProof) => (pending.0, None),
                verified => (pending.0, Some(verified?)),
            },
            Step::Chosen(Mechanism::Plain) => {
                let (name, password) = sasl::read_plain(&token)?;
                let (candidate, credential) = look_up(shard, &name, &scram::Mechanism::ALL).await;
                let is_right = shard.common.doors.hashing.run(move || credential.accepts(&password.0)).await;
                (candidate, is_right.map_err(|error| Failure::Other(error.to_string()))?.then(Token::default))
            }
            Step::Idle | Step::Failed => unreachable!("`answer` refuses these"),
        };
        let Some(token) = token.filter(|_| candidate.exists) else { return Err(Failure::Password(candidate)) };
        if *self.user.get_or_insert_with(|| candidate.name.clone()) != candidate.name {
            return Err(Failure::Other("a connection cannot change its user".to_owned()));
        }
        let lifetime = self.rules.as_ref().and_then(|rules| rules.lifetime);
        (self.step, self.expiry) = (Step::Idle, lifetime.and_then(|lifetime| Instant::now().checked_add(lifetime)));
        Ok(Progress { token, is_done: true, lifetime: lifetime.unwrap_or_default() })
    }

    fn fail(&mut self, shard: &Shard, cause: &str) {
        self.step = Step::Failed;
        shard.count(|counters| counters.failed_logins += 1);
        tracing::warn!("a login from {} failed: {cause}", self.address);
    }
}

/// The user's credential for the first of `mechanisms` that it has one for, or a decoy.
async fn look_up(shard: &Shard, name: &str, mechanisms: &[scram::Mechanism]) -> (Candidate, Credential) {
    shard.until_users_are_loaded().await;
    let metadata = shard.metadata();
    let others = metadata.access.credentials().map(|(_, it)| it).take(SAMPLED_CREDENTIALS);
    let counts: Vec<_> = others.filter(|it| it.mechanism == mechanisms[0]).map(|it| it.iterations).collect();
    let usual = counts.iter().max_by_key(|&count| counts.iter().filter(|&other| other == count).count());
    // It is made for a user who exists too, so that both take as long.
    let decoy =
        Credential::decoy(mechanisms[0], metadata.access.decoy_key(), name, *usual.unwrap_or(&DEFAULT_ITERATIONS));
    let real = mechanisms.iter().find_map(|&mechanism| metadata.access.credential(name, mechanism));
    (Candidate { name: name.to_owned(), exists: real.is_some() }, real.cloned().unwrap_or(decoy))
}
