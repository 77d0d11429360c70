//! Which bucket a message belongs in. Bucket 0 takes those with no usable key.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Spread {
    KeyHash,
    KeyModulo,
    KeyRange(u64),
    Random,
    ContextLog,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Picker {
    pub spread: Spread,
    pub count: u32,
    pub delimiter: u8,
    pub removes_key: bool,
}

impl Picker {
    /// The bucket, and the message as that bucket stores it. A random bucket follows from the
    /// message's offset, so that all buckets agree on it, and agree again after a crash.
    pub fn pick<'a>(&self, message: &'a [u8], offset: u64) -> (u32, &'a [u8]) {
        let split = memchr::memchr(self.delimiter, message);
        let key = split.and_then(|at| message[..at].split(|&byte| byte == 0).next());
        let count = u64::from(self.count);
        let bucket = match (self.spread, key.filter(|key| !key.is_empty())) {
            (Spread::Random, _) => Some(scramble(offset) % count),
            (Spread::ContextLog, _) => {
                let rest = message.splitn(4, |&byte| byte == 1).nth(3);
                let id = rest.map(|rest| leading_decimal(rest) as u32).filter(|&id| id > 0);
                id.map(|id| u64::from(id) % count)
            }
            (_, None) | (Spread::KeyRange(0), _) => None,
            (Spread::KeyHash, Some(key)) => Some(u64::from(djb2(key)) % count),
            (Spread::KeyModulo, Some(key)) => Some(leading_decimal(key) % count),
            (Spread::KeyRange(range), Some(key)) => {
                let share = (leading_decimal(key) % range) as f64 / range as f64;
                Some(((share * count as f64) as u64).min(count - 1))
            }
        };
        let stored = split.filter(|_| self.removes_key).map_or(message, |at| &message[at + 1..]);
        (bucket.map_or(0, |bucket| bucket as u32 + 1), stored)
    }
}

/// With bytes taken as signed, as Scribe does on x86.
fn djb2(key: &[u8]) -> u32 {
    key.iter().fold(5381, |hash: u32, &byte| hash.wrapping_mul(33).wrapping_add(byte as i8 as u32))
}

/// As C's `atol`, with a negative number wrapped.
fn leading_decimal(text: &[u8]) -> u64 {
    let (sign, digits) = match text.trim_ascii_start() {
        [b'-', digits @ ..] => (-1, digits),
        [b'+', digits @ ..] | digits => (1, digits),
    };
    let digits = digits.iter().take_while(|byte| byte.is_ascii_digit());
    let add =
        |sum: i64, byte: &u8| sum.saturating_mul(10).saturating_add(sign * i64::from(byte - b'0'));
    digits.fold(0, add) as u64
}

/// A fixed function: a library's generator may change between versions.
fn scramble(offset: u64) -> u64 {
    let round = |bits: u64| (bits ^ bits >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    round(round(offset)) >> 32
}
