//! SASL's messages for PLAIN (RFC 4616) and SCRAM (RFC 5802, without channel binding), at both ends.

use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use bytes::Bytes;

use crate::scram::{self, Credential, ITERATIONS};
use crate::secret::{Secret, same_secret};

/// One message of an exchange.
pub type Token = Secret<Bytes>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mechanism {
    Scram(scram::Mechanism),
    Plain,
}

impl Mechanism {
    pub const ALL: [Self; 3] =
        [Self::Scram(scram::Mechanism::Sha256), Self::Scram(scram::Mechanism::Sha512), Self::Plain];

    pub fn name(self) -> &'static str {
        match self {
            Self::Scram(mechanism) => mechanism.name(),
            Self::Plain => "PLAIN",
        }
    }
}

impl fmt::Display for Mechanism {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

impl FromStr for Mechanism {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let known = Self::ALL.into_iter().find(|known| known.name().eq_ignore_ascii_case(name));
        known.ok_or("give SCRAM-SHA-256, SCRAM-SHA-512 or PLAIN")
    }
}

/// What a listener asks of its clients, by Kafka's names.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SecurityProtocol {
    pub tls: bool,
    pub sasl: bool,
}

impl SecurityProtocol {
    pub const PLAINTEXT: Self = Self { tls: false, sasl: false };
    pub const SSL: Self = Self { tls: true, sasl: false };
    pub const SASL_PLAINTEXT: Self = Self { tls: false, sasl: true };
    pub const SASL_SSL: Self = Self { tls: true, sasl: true };
}

impl fmt::Display for SecurityProtocol {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}{}", if self.sasl { "SASL_" } else { "" }, if self.tls { "SSL" } else { "PLAINTEXT" })
    }
}

impl FromStr for SecurityProtocol {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        let all = [Self::PLAINTEXT, Self::SSL, Self::SASL_PLAINTEXT, Self::SASL_SSL];
        let known = all.into_iter().find(|known| known.to_string().eq_ignore_ascii_case(name));
        known.ok_or("give PLAINTEXT, SSL, SASL_PLAINTEXT or SASL_SSL")
    }
}

/// None repeats any part of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SaslError {
    #[error("a SASL message is malformed")]
    Malformed,
    #[error("a user cannot act as another")]
    OtherIdentity,
    #[error("channel binding is not supported")]
    ChannelBinding,
    #[error("a SCRAM message belongs to another exchange")]
    OtherExchange,
    #[error("the broker asks for {0} iterations, which is not from 4096 to 16384")]
    Iterations(u32),
    #[error("the proof is wrong")]
    WrongProof,
}

fn token(text: String) -> Token {
    Secret(text.into())
}

fn text(token: &Token) -> Result<&str, SaslError> {
    str::from_utf8(&token.0).map_err(|_| SaslError::Malformed)
}

fn decode(text: &str) -> Result<Vec<u8>, SaslError> {
    BASE64_STANDARD.decode(text).map_err(|_| SaslError::Malformed)
}

/// The values of a message's first attributes, which must have these names. Any others are extensions.
fn attributes<'a, const N: usize>(message: &'a str, names: [&str; N]) -> Result<[&'a str; N], SaslError> {
    let values: Vec<_> = message.split(',').zip(names).map_while(|(part, name)| part.strip_prefix(name)).collect();
    values.try_into().map_err(|_| SaslError::Malformed)
}

fn xor(one: &[u8], other: &[u8]) -> Vec<u8> {
    one.iter().zip(other).map(|(one, other)| one ^ other).collect()
}

pub fn random_nonce() -> String {
    String::from_utf8_lossy(&scram::random_salt()).into_owned()
}

pub fn write_plain(user: &str, password: &Secret) -> Token {
    token(format!("\0{user}\0{}", password.0))
}

/// The user and the password.
pub fn read_plain(message: &Token) -> Result<(String, Secret), SaslError> {
    match text(message)?.splitn(4, '\0').collect::<Vec<_>>()[..] {
        [acting_as, user, _] if !acting_as.is_empty() && acting_as != user => Err(SaslError::OtherIdentity),
        [_, user, password] if !user.is_empty() => Ok((user.to_owned(), Secret(password.to_owned()))),
        _ => Err(SaslError::Malformed),
    }
}

/// A client's first SCRAM message.
pub struct Claim {
    pub user: String,
    header: String,
    /// The message without its header.
    bare: String,
    nonce: String,
}

/// What a broker remembers while it waits for the proof.
pub struct Challenge {
    header: String,
    nonce: String,
    /// The start of what both sides sign.
    transcript: String,
    credential: Credential,
}

/// A broker's first message, as the client has read it.
pub struct Puzzle {
    pub salt: Vec<u8>,
    pub iterations: u32,
    /// The last message, before its proof.
    answer: String,
    transcript: String,
}

impl Claim {
    pub fn new(user: &str, nonce: String) -> Self {
        let bare = format!("n={},r={nonce}", user.replace('=', "=3D").replace(',', "=2C"));
        Self { user: user.to_owned(), header: "n,,".to_owned(), bare, nonce }
    }

    pub fn token(&self) -> Token {
        token(format!("{}{}", self.header, self.bare))
    }

    pub fn read(message: &Token) -> Result<Self, SaslError> {
        let [binding, acting_as, bare] = text(message)?.splitn(3, ',').collect::<Vec<_>>()[..] else {
            return Err(SaslError::Malformed);
        };
        if binding.starts_with("p=") {
            return Err(SaslError::ChannelBinding);
        }
        let [name, nonce] = attributes(bare, ["n=", "r="])?;
        let is_escaped = name.split('=').skip(1).all(|rest| rest.starts_with("2C") || rest.starts_with("3D"));
        if !matches!(binding, "n" | "y") || name.is_empty() || nonce.is_empty() || !is_escaped {
            return Err(SaslError::Malformed);
        }
        if !acting_as.is_empty() && acting_as.strip_prefix("a=") != Some(name) {
            return Err(SaslError::OtherIdentity);
        }
        let (user, header) = (name.replace("=2C", ",").replace("=3D", "="), format!("{binding},{acting_as},"));
        Ok(Self { user, header, bare: bare.to_owned(), nonce: nonce.to_owned() })
    }

    /// The broker's answer.
    pub fn challenge(self, credential: Credential, own_nonce: &str) -> (Challenge, Token) {
        let (nonce, salt) = (self.nonce + own_nonce, BASE64_STANDARD.encode(&credential.salt));
        let message = format!("r={nonce},s={salt},i={}", credential.iterations);
        let transcript = format!("{},{message}", self.bare);
        (Challenge { header: self.header, nonce, transcript, credential }, token(message))
    }

    /// Reads that answer. Few iterations would make a stolen proof cheap to crack, and many would stall the client.
    pub fn puzzle(&self, message: &Token) -> Result<Puzzle, SaslError> {
        let message = text(message)?;
        let [nonce, salt, iterations] = attributes(message, ["r=", "s=", "i="])?;
        let iterations = iterations.parse().map_err(|_| SaslError::Malformed)?;
        if nonce.strip_prefix(self.nonce.as_str()).is_none_or(str::is_empty) {
            return Err(SaslError::OtherExchange);
        } else if !ITERATIONS.contains(&iterations) {
            return Err(SaslError::Iterations(iterations));
        }
        let answer = format!("c={},r={nonce}", BASE64_STANDARD.encode(&self.header));
        Ok(Puzzle { salt: decode(salt)?, iterations, transcript: format!("{},{message},{answer}", self.bare), answer })
    }
}

impl Puzzle {
    /// The client's last message, and the one with which a broker that has its credential must reply.
    pub fn solve(&self, mechanism: scram::Mechanism, salted_password: &[u8]) -> (Token, Token) {
        let credential = Credential::from_salted(mechanism, Vec::new(), self.iterations, salted_password);
        let signature = mechanism.hmac(&credential.stored_key, self.transcript.as_bytes());
        let proof = BASE64_STANDARD.encode(xor(&mechanism.client_key(salted_password), &signature));
        (token(format!("{},p={proof}", self.answer)), verifier(&credential, &self.transcript))
    }
}

impl Challenge {
    /// Checks the client's last message, and gives the broker's.
    pub fn verify(&self, message: &Token) -> Result<Token, SaslError> {
        let (answer, proof) = text(message)?.rsplit_once(",p=").ok_or(SaslError::Malformed)?;
        let [header, nonce] = attributes(answer, ["c=", "r="])?;
        // Before 2.6.1, librdkafka puts its own nonce in front once more.
        if decode(header)? != self.header.as_bytes() || !nonce.ends_with(&self.nonce) {
            return Err(SaslError::OtherExchange);
        }
        let Credential { mechanism, stored_key, .. } = &self.credential;
        let (transcript, proof) = (format!("{},{answer}", self.transcript), decode(proof)?);
        let client_key = xor(&proof, &mechanism.hmac(stored_key, transcript.as_bytes()));
        if proof.len() == mechanism.key_bytes() && same_secret(&mechanism.hash(&client_key), stored_key) {
            Ok(verifier(&self.credential, &transcript))
        } else {
            Err(SaslError::WrongProof)
        }
    }
}

fn verifier(credential: &Credential, transcript: &str) -> Token {
    let signature = credential.mechanism.hmac(&credential.server_key, transcript.as_bytes());
    token(format!("v={}", BASE64_STANDARD.encode(signature)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::scram::Mechanism::{Sha256, Sha512};

    fn message(text: &str) -> Token {
        token(text.to_owned())
    }

    /// The client's last message, and the challenge that it answers.
    fn exchange(credential: &Credential, password: &str) -> (Token, Challenge) {
        let claim = Claim::new("a,b=2C", random_nonce());
        let read = Claim::read(&claim.token()).unwrap();
        assert_eq!(read.user, "a,b=2C");
        let (challenge, first) = read.challenge(credential.clone(), &random_nonce());
        let (puzzle, mechanism) = (claim.puzzle(&first).unwrap(), credential.mechanism);
        (puzzle.solve(mechanism, &mechanism.salt_password(password, &puzzle.salt, puzzle.iterations)).0, challenge)
    }

    #[test]
    fn both_ends_give_the_example_of_rfc_7677() {
        let (salt, nonce) = (decode("W22ZaJ0SNY7soEsUEjb6gQ==").unwrap(), "%hvYDpWUa2RaTCAfuxFIlj)hNlF$k0");
        let salted = Sha256.salt_password("pencil", &salt, 4096);
        let claim = Claim::new("user", "rOprNGfwEbeRWgbNEkqO".to_owned());
        let credential = Credential::from_salted(Sha256, salt, 4096, &salted);
        let (challenge, first) = Claim::read(&claim.token()).unwrap().challenge(credential, nonce);
        let (last, expected) = claim.puzzle(&first).unwrap().solve(Sha256, &salted);
        assert!(last.0.ends_with(b",p=dHzbZapWIk4jUhN+Ute9ytag9zjfMHgsqmmiz7AndVQ="));
        assert_eq!(expected.0, "v=6rriTRBi23WpRR/wtup+mMhUZUn/dB5nLTJRsjl95G4=");
        assert_eq!(challenge.verify(&last), Ok(expected));
    }

    #[test]
    fn a_proof_is_good_only_with_the_password_and_only_once() {
        let credential = Credential::new(Sha512, "pencil", 4096);
        let ((right, first), (wrong, second)) = (exchange(&credential, "pencil"), exchange(&credential, "pen"));
        assert!(first.verify(&right).is_ok());
        assert_eq!(second.verify(&wrong), Err(SaslError::WrongProof));
        assert_eq!(second.verify(&right), Err(SaslError::OtherExchange));
        assert!((0..right.0.len()).all(|length| first.verify(&Secret(right.0.slice(..length))).is_err()));
    }

    #[test]
    fn a_first_message_is_refused_with_its_cause() {
        for (text, fault) in [
            ("", SaslError::Malformed),
            ("n,,n=,r=x", SaslError::Malformed),
            ("n,,n=a=b,r=x", SaslError::Malformed),
            ("n,,m=must,n=a,r=x", SaslError::Malformed),
            ("p=tls-unique,,n=a,r=x", SaslError::ChannelBinding),
            ("n,a=root,n=a,r=x", SaslError::OtherIdentity),
        ] {
            assert_eq!(Claim::read(&message(text)).err(), Some(fault), "{text}");
        }
        assert!(Claim::read(&message("y,a=a,n=a,r=x,extension=1")).is_ok());
        assert_eq!(read_plain(&message("root\0a\0b")), Err(SaslError::OtherIdentity));
        assert_eq!(read_plain(&message("\0a\0b\0")), Err(SaslError::Malformed));
        assert_eq!(read_plain(&message("a\0a\0b")), Ok(("a".to_owned(), Secret("b".to_owned()))));
    }

    #[test]
    fn a_client_refuses_a_weak_or_foreign_challenge() {
        let read = |text| Claim::new("a", "x".to_owned()).puzzle(&message(text)).err();
        assert_eq!(read("r=xy,s=AA==,i=1"), Some(SaslError::Iterations(1)));
        assert_eq!(read("r=xy,s=AA==,i=4000000000"), Some(SaslError::Iterations(4_000_000_000)));
        assert_eq!([read("r=x,s=AA==,i=4096"), read("r=zy,s=AA==,i=4096")], [Some(SaslError::OtherExchange); 2]);
    }
}
