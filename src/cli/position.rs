//! A place in each partition of a topic, as the commands name it.

use std::str::FromStr;
use std::time::{SystemTime, UNIX_EPOCH};

use millrace_client::{Admin, Error, Offset, Position};
use millrace_loadgen::units;

pub const FORMS: &str = "start|end|N|-N|@MS|-AGE";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    At(Position),
    /// This many offsets before the end, or the start if there are fewer.
    Last(i64),
}

impl FromStr for Place {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let number = |text: &str| text.parse().ok().filter(|number| *number >= 0);
        let ago = |age| {
            let now = SystemTime::now().duration_since(UNIX_EPOCH).ok()?;
            Some(Self::At(Position::Time(now.saturating_sub(units::duration(age).ok()?).as_millis() as i64)))
        };
        let place = match (text.to_ascii_lowercase().as_str(), text.split_at_checked(1)) {
            ("start", _) => Some(Self::At(Position::Start)),
            ("end", _) => Some(Self::At(Position::End)),
            (_, Some(("@", time))) => number(time).map(|time| Self::At(Position::Time(time))),
            (_, Some(("-", back))) => number(back).map(Self::Last).or_else(|| ago(back)),
            _ => number(text).map(|offset| Self::At(Position::Offset(Offset(offset)))),
        };
        place.ok_or(
            "use start, end, an offset, -N for the last N, @ and milliseconds since 1970, or an age such as -10m",
        )
    }
}

impl Place {
    /// Its offset in each of these partitions, in their order.
    pub async fn offsets(self, admin: &Admin, topic: &str, partitions: &[i32]) -> Result<Vec<Offset>, Error> {
        let list = |position| admin.offsets_in(topic, partitions, position);
        match self {
            Self::At(position) => list(position).await,
            Self::Last(count) => {
                let (ends, starts) = (list(Position::End).await?, list(Position::Start).await?);
                Ok(ends.into_iter().zip(starts).map(|(end, start)| start.max(end + -count)).collect())
            }
        }
    }
}

/// The one given, or all that the topic has.
pub async fn partitions(admin: &Admin, topic: &str, only: Option<i32>) -> Result<Vec<i32>, Error> {
    let count = admin.describe_topic(topic).await?.partitions.len() as i32;
    Ok(only.map_or_else(|| (0..count).collect(), |only| vec![only]))
}
