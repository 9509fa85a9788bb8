//! A well-formed value of every message, for fuzzers to start from. The macros that declare messages provide them.

use bytes::Bytes;

pub(crate) trait Sample {
    /// Every list and option is filled. `count` rises with each value, so that no two neighbours are equal.
    fn sample(count: &mut u8) -> Self;
}

macro_rules! integers {
    ($($name:ty),*) => {$(
        impl Sample for $name {
            fn sample(count: &mut u8) -> Self {
                *count = *count % 100 + 1;
                *count as Self
            }
        }
    )*};
}

integers!(i8, u8, i16, u16, i32, u32, i64, u64, u128);

impl Sample for bool {
    fn sample(count: &mut u8) -> Self {
        u8::sample(count) % 2 == 1
    }
}

impl Sample for String {
    fn sample(count: &mut u8) -> Self {
        format!("text{}", u8::sample(count))
    }
}

impl Sample for Bytes {
    fn sample(count: &mut u8) -> Self {
        String::sample(count).into()
    }
}

impl<T: Sample> Sample for Option<T> {
    fn sample(count: &mut u8) -> Self {
        Some(T::sample(count))
    }
}

impl<T: Sample> Sample for Vec<T> {
    fn sample(count: &mut u8) -> Self {
        vec![T::sample(count), T::sample(count)]
    }
}

/// For a wrapper of one value.
macro_rules! newtype_sample {
    ($name:ident) => {
        impl $crate::sample::Sample for $name {
            fn sample(count: &mut u8) -> Self {
                Self($crate::sample::Sample::sample(count))
            }
        }
    };
}
