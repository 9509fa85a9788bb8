//! Values that are numbers on the wire, and names in the quorum and on the command line.

/// Open-ended, so that an unknown number is refused with its item and not with the whole request.
macro_rules! numbered {
    ($($(#[$meta:meta])* pub struct $name:ident { $($value:ident = $number:literal $text:literal,)* })*) => {$(
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(pub u8);

        newtype_field!($name(u8));

        impl $name {
            $(pub const $value: Self = Self($number);)*

            pub fn name(self) -> Option<&'static str> {
                match self.0 {
                    $($number => Some($text),)*
                    _ => None,
                }
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                match self.name() {
                    Some(name) => f.write_str(name),
                    None => write!(f, "{}", self.0),
                }
            }
        }

        /// Takes Kafka's spellings too, such as `DescribeConfigs` and `DESCRIBE_CONFIGS`.
        impl std::str::FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                let letters = |text: &str| text.trim().replace(['-', '_'], "").to_ascii_lowercase();
                let found = [$((Self::$value, $text),)*].into_iter().find(|(_, name)| letters(name) == letters(text));
                found.map(|(value, _)| value).ok_or_else(|| format!("{text:?} is none of {}", [$($text,)*].join(", ")))
            }
        }

        impl serde::Serialize for $name {
            fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                <String as serde::Deserialize>::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }

        impl $crate::kafka::Field for $name {
            fn read(reader: &mut $crate::kafka::Reader) -> Result<Self, $crate::kafka::Malformed> {
                <i8 as $crate::kafka::Field>::read(reader).map(|number| Self(number as u8))
            }

            fn write(&self, writer: &mut $crate::kafka::Writer) {
                $crate::kafka::Field::write(&(self.0 as i8), writer);
            }
        }
    )*};
}
