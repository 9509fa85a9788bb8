//! SCRAM's arithmetic (RFC 5802 and 7677), and what a broker stores in place of a password.
//!
//! As in Kafka, a password is hashed as its UTF-8 bytes, without SASLprep.

use std::fmt;
use std::num::NonZeroU32;
use std::ops::RangeInclusive;
use std::str::FromStr;

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use ring::rand::SystemRandom;
use ring::{digest, hmac, pbkdf2};

use crate::secret::same_secret;

/// Kafka's bounds.
pub const ITERATIONS: RangeInclusive<u32> = 4096..=16384;
pub const DEFAULT_ITERATIONS: u32 = 4096;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Mechanism {
    Sha256 = 1,
    Sha512 = 2,
}

impl Mechanism {
    pub const ALL: [Self; 2] = [Self::Sha256, Self::Sha512];

    pub fn name(self) -> &'static str {
        match self {
            Self::Sha256 => "SCRAM-SHA-256",
            Self::Sha512 => "SCRAM-SHA-512",
        }
    }

    /// In either case.
    pub fn named(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|known| known.name().eq_ignore_ascii_case(name))
    }

    /// Its number in Kafka's requests about credentials.
    pub fn code(self) -> i8 {
        self as i8
    }

    pub fn from_code(code: i8) -> Option<Self> {
        Self::ALL.into_iter().find(|known| known.code() == code)
    }

    /// The length of a salted password, and of each key.
    pub fn key_bytes(self) -> usize {
        self.algorithms().0.digest_algorithm().output_len()
    }

    /// Takes milliseconds, which is its purpose.
    pub fn salt_password(self, password: &str, salt: &[u8], iterations: u32) -> Vec<u8> {
        let (mut salted, iterations) = (vec![0; self.key_bytes()], NonZeroU32::new(iterations));
        let iterations = iterations.unwrap_or(NonZeroU32::MIN);
        pbkdf2::derive(self.algorithms().1, iterations, salt, password.as_bytes(), &mut salted);
        salted
    }

    pub(crate) fn hmac(self, key: &[u8], message: &[u8]) -> Vec<u8> {
        hmac::sign(&hmac::Key::new(self.algorithms().0, key), message).as_ref().to_vec()
    }

    pub(crate) fn hash(self, bytes: &[u8]) -> Vec<u8> {
        digest::digest(self.algorithms().0.digest_algorithm(), bytes).as_ref().to_vec()
    }

    pub(crate) fn client_key(self, salted_password: &[u8]) -> Vec<u8> {
        self.hmac(salted_password, b"Client Key")
    }

    fn algorithms(self) -> (hmac::Algorithm, pbkdf2::Algorithm) {
        match self {
            Self::Sha256 => (hmac::HMAC_SHA256, pbkdf2::PBKDF2_HMAC_SHA256),
            Self::Sha512 => (hmac::HMAC_SHA512, pbkdf2::PBKDF2_HMAC_SHA512),
        }
    }
}

impl fmt::Display for Mechanism {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.name())
    }
}

/// Enough to check a password, and too little to log in with. Its text is that of RFC 5803, keys included.
#[derive(Clone, PartialEq, Eq)]
pub struct Credential {
    pub mechanism: Mechanism,
    pub iterations: u32,
    pub salt: Vec<u8>,
    pub stored_key: Vec<u8>,
    pub server_key: Vec<u8>,
}

impl Credential {
    /// With a new salt. As slow as `salt_password`.
    pub fn new(mechanism: Mechanism, password: &str, iterations: u32) -> Self {
        let salt = random_salt();
        let salted_password = mechanism.salt_password(password, &salt, iterations);
        Self::from_salted(mechanism, salt, iterations, &salted_password)
    }

    pub fn from_salted(mechanism: Mechanism, salt: Vec<u8>, iterations: u32, salted_password: &[u8]) -> Self {
        let stored_key = mechanism.hash(&mechanism.client_key(salted_password));
        Self { mechanism, iterations, salt, stored_key, server_key: mechanism.hmac(salted_password, b"Server Key") }
    }

    /// Stands in for a user who does not exist. It matches no password, and its salt follows from `key` and the name.
    pub fn decoy(mechanism: Mechanism, key: &[u8], user: &str, iterations: u32) -> Self {
        let salt = base_36(*mechanism.hmac(key, user.as_bytes()).first_chunk().expect("a hash has 32 bytes or more"));
        let zeros = vec![0; mechanism.key_bytes()];
        Self { mechanism, iterations, salt, stored_key: zeros.clone(), server_key: zeros }
    }

    /// As slow as `salt_password`.
    pub fn accepts(&self, password: &str) -> bool {
        let salted_password = self.mechanism.salt_password(password, &self.salt, self.iterations);
        same_secret(&self.mechanism.hash(&self.mechanism.client_key(&salted_password)), &self.stored_key)
    }
}

impl fmt::Debug for Credential {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Credential({}, {} iterations)", self.mechanism, self.iterations)
    }
}

impl fmt::Display for Credential {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [salt, stored, server] =
            [&self.salt, &self.stored_key, &self.server_key].map(|bytes| BASE64_STANDARD.encode(bytes));
        write!(formatter, "{}${}:{salt}${stored}:{server}", self.mechanism, self.iterations)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("a credential is written as MECHANISM$ITERATIONS:SALT$STORED_KEY:SERVER_KEY")]
pub struct BadCredential;

impl FromStr for Credential {
    type Err = BadCredential;

    fn from_str(text: &str) -> Result<Self, BadCredential> {
        let parse = || {
            let [mechanism, iterations, salt, stored, server] = text.split(['$', ':']).collect::<Vec<_>>()[..] else {
                return None;
            };
            let (mechanism, decode) = (Mechanism::named(mechanism)?, |text| BASE64_STANDARD.decode(text).ok());
            let key = |text| decode(text).filter(|key| key.len() == mechanism.key_bytes());
            let iterations = iterations.parse().ok().filter(|count| ITERATIONS.contains(count))?;
            Some(Self {
                mechanism,
                iterations,
                salt: decode(salt)?,
                stored_key: key(stored)?,
                server_key: key(server)?,
            })
        };
        parse().ok_or(BadCredential)
    }
}

/// From the operating system.
pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    ring::rand::SecureRandom::fill(&SystemRandom::new(), &mut bytes).expect("the system has a source of randomness");
    bytes
}

pub fn random_salt() -> Vec<u8> {
    base_36(random_bytes())
}

/// Kafka's tools make salts of this form. So do ours, and so are decoys, so that a salt's form says nothing of its user.
fn base_36(mut number: [u8; 17]) -> Vec<u8> {
    // Of 130 bits.
    number[0] &= 3;
    let mut digits = Vec::new();
    while digits.is_empty() || number != [0; 17] {
        let remainder = number.iter_mut().fold(0, |carry, byte| {
            let value = carry << 8 | usize::from(*byte);
            *byte = (value / 36) as u8;
            value % 36
        });
        digits.insert(0, b"0123456789abcdefghijklmnopqrstuvwxyz"[remainder]);
    }
    digits
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_credential_survives_as_text_and_hides_its_keys_from_debug() {
        for mechanism in Mechanism::ALL {
            let credential = Credential::new(mechanism, "pencil", DEFAULT_ITERATIONS);
            let text = credential.to_string();
            assert_eq!(text.parse(), Ok(credential.clone()));
            assert_eq!(text[..text.len() - 4].parse::<Credential>(), Err(BadCredential));
            assert_eq!(format!("{credential:?}"), format!("Credential({mechanism}, 4096 iterations)"));
        }
    }

    #[test]
    fn a_salt_is_130_bits_in_base_36() {
        let mut number = [0; 17];
        number[15..].copy_from_slice(&(36 * 36 + 35u16).to_be_bytes());
        assert_eq!(base_36(number), b"10z");
        assert_eq!(base_36([0xff; 17]).len(), 26);
    }
}
