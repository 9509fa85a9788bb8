//! A mutation for inputs that hold numbers as text, where changing bytes would hardly ever reach the extremes.

const EXTREMES: [i128; 8] = [0, 1, -1, i32::MAX as _, u32::MAX as _, i64::MAX as _, i64::MIN as _, u64::MAX as _];

/// Replaces one of the numbers, if there is any.
pub fn make_extreme(input: &mut Vec<u8>, random: &mut fastrand::Rng) {
    let is_first_digit = |&at: &usize| input[at].is_ascii_digit() && !input[at - 1].is_ascii_alphanumeric();
    let Some(start) = random.choice((1..input.len()).filter(is_first_digit).collect::<Vec<_>>()) else { return };
    let digits = input[start..].iter().take_while(|byte| byte.is_ascii_digit()).count();
    input.splice(start..start + digits, random.choice(EXTREMES).unwrap().to_string().into_bytes());
}

/// For the fuzzer, whose input is `buffer[..length]`. Gives the new length, or None to leave the turn to its own.
pub fn mutate(buffer: &mut [u8], length: usize, most: usize, seed: u32) -> Option<usize> {
    let mut random = fastrand::Rng::with_seed(seed.into());
    let mut input = (random.u8(..4) == 0).then(|| buffer[..length].to_vec())?;
    make_extreme(&mut input, &mut random);
    buffer[..most].get_mut(..input.len())?.copy_from_slice(&input);
    Some(input.len())
}
