//! Hashes of words. Stored indexes hold them, so they can never change.

use serde_json::Value;

pub type Term = u32;

/// Shorter numbers are in most blocks anyway, and would double an index.
const NUMBER_DIGITS_MIN: usize = 6;
const FNV_BASIS: u64 = 0xcbf2_9ce4_8422_2325;
const FNV_PRIME: u64 = 0x0100_0000_01b3;

/// Each byte of a word in lower case, and 0 for all others.
const FOLDED: [u8; 256] = {
    let (mut table, mut byte) = ([0; 256], 0u8);
    while byte < 128 {
        if byte.is_ascii_alphanumeric() || byte == b'_' {
            table[byte as usize] = byte.to_ascii_lowercase();
        }
        byte += 1;
    }
    table
};

pub(super) fn is_in_word(byte: u8) -> bool {
    FOLDED[usize::from(byte)] != 0
}

fn finish(hash: u64) -> Term {
    ((hash ^ hash >> 32).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) as Term
}

/// The terms of a text are among those of any text that holds it as whole words. They are its
/// words, and every four short numbers with dots between them, as in an IP address.
#[inline]
pub(super) fn text_terms(text: &[u8], each: &mut impl FnMut(Term)) {
    let (mut at, mut numbers, mut dotted, mut dot_at) = (0, [0u64; 4], 0, usize::MAX);
    while let Some(skipped) = text[at..].iter().position(|&byte| is_in_word(byte)) {
        let (start, mut hash, mut all_bits) = (at + skipped, FNV_BASIS, 0);
        at = start;
        while let Some(folded @ 1..) = text.get(at).map(|&byte| FOLDED[usize::from(byte)]) {
            hash = (hash ^ u64::from(folded)).wrapping_mul(FNV_PRIME);
            (at, all_bits) = (at + 1, all_bits | folded);
        }
        // Of a word's bytes, only digits are below 0x40.
        if all_bits >= 0x40 || at - start >= NUMBER_DIGITS_MIN {
            each(finish(hash));
            continue;
        }
        dotted = if start.wrapping_sub(1) == dot_at && start > 0 { dotted + 1 } else { 1 };
        dot_at = if text.get(at) == Some(&b'.') { at } else { usize::MAX };
        numbers = [numbers[1], numbers[2], numbers[3], hash];
        if dotted >= numbers.len() {
            each(finish(numbers.iter().fold(0, |all, it| (all ^ it).wrapping_mul(FNV_PRIME))));
        }
    }
}

/// Also gives the terms that JSON's escapes hide.
#[inline]
pub fn message_terms(message: &[u8], each: &mut impl FnMut(Term)) {
    fn of_strings(value: &Value, each: &mut impl FnMut(Term)) {
        match value {
            Value::String(text) => text_terms(text.as_bytes(), each),
            Value::Array(items) => items.iter().for_each(|item| of_strings(item, each)),
            Value::Object(fields) => fields.values().for_each(|field| of_strings(field, each)),
            _ => {}
        }
    }
    text_terms(message, each);
    if memchr::memchr(b'\\', message).is_some()
        && let Ok(value) = serde_json::from_slice(message)
    {
        of_strings(&value, each);
    }
}
