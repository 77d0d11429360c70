//! Tuples that follow from their key, so that checking one needs no copy of the data.
//!
//! A tuple is `[key, stamp, text]`. The stamp holds a version, which each write chooses, and a
//! check on that version and the key. Every field has a fixed width.

use roundhouse_formats::msgpack::{Malformed, Reader};

/// Keys start here, where five bytes are their shortest encoding: Tarantool 2.6 hashes any other
/// encoding wrongly.
pub const KEY_MIN: u32 = 1 << 16;
pub const TUPLE_BYTES_MIN: usize = 20;
pub const TUPLE_BYTES_MAX: usize = 1_000_000;

/// The array's marker, the key and the stamp.
const NUMBERS_BYTES: usize = 11;
const SCRAMBLE: u64 = 0x9e37_79b9_7f4a_7c15;

/// The top bit keeps the stamp five bytes long, however the server encodes it.
#[inline(always)]
pub fn stamp(key: u32, version: u16) -> u32 {
    let version = u32::from(version | 0x8000);
    version << 16 | (key ^ version).wrapping_mul(SCRAMBLE as u32) >> 16
}

/// The text of a tuple, eight printable characters at a time. It compresses about as badly as
/// identifiers do, which keeps snapshots honest.
#[inline(always)]
fn words(key: u32) -> impl Iterator<Item = [u8; 8]> {
    let mut state = u64::from(key);
    std::iter::repeat_with(move || {
        state = state.wrapping_mul(SCRAMBLE).wrapping_add(SCRAMBLE);
        (((state ^ state >> 29) & 0x3f3f_3f3f_3f3f_3f3f) + 0x3030_3030_3030_3030).to_le_bytes()
    })
}

#[derive(Clone, Debug)]
pub struct Tuples {
    /// A tuple whose key, stamp and words are yet to be filled in.
    blank: Vec<u8>,
    /// Between the stamp and here lie the text's marker and the padding before its whole words.
    words_at: usize,
}

impl Tuples {
    pub fn of_size(tuple_bytes: usize) -> Self {
        let mut blank = b"\x93\xce....\xce....".to_vec();
        let field_bytes = tuple_bytes - NUMBERS_BYTES;
        match field_bytes {
            ..=32 => blank.push(0xa0 | (field_bytes - 1) as u8),
            33..=257 => blank.extend([0xd9, (field_bytes - 2) as u8]),
            258..=65538 => {
                blank.extend([0xda].into_iter().chain(((field_bytes - 3) as u16).to_be_bytes()))
            }
            _ => blank.extend([0xdb].into_iter().chain((field_bytes as u32 - 5).to_be_bytes())),
        }
        let words_at = blank.len() + (tuple_bytes - blank.len()) % 8;
        blank.resize(tuple_bytes, b'-');
        Self { blank, words_at }
    }

    pub fn blank(&self) -> &[u8] {
        &self.blank
    }

    /// Completes a copy of [`Tuples::blank`].
    #[inline(always)]
    pub fn fill(&self, tuple: &mut [u8], key: u32, version: u16) {
        tuple[2..6].copy_from_slice(&key.to_be_bytes());
        tuple[7..NUMBERS_BYTES].copy_from_slice(&stamp(key, version).to_be_bytes());
        for (place, word) in tuple[self.words_at..].as_chunks_mut().0.iter_mut().zip(words(key)) {
            *place = word;
        }
    }

    /// Whether every byte is right for `key`, at `version` or, without one, at any version.
    #[inline(always)]
    pub fn matches(&self, tuple: &[u8], key: u32, version: Option<u16>) -> bool {
        let Some(&[0x93, 0xce, k0, k1, k2, k3, 0xce, s0, s1, s2, s3]) = tuple.first_chunk() else {
            return false;
        };
        let version = version.unwrap_or(u16::from_be_bytes([s0, s1]));
        let padding = NUMBERS_BYTES..self.words_at;
        tuple.len() == self.blank.len()
            && u32::from_be_bytes([k0, k1, k2, k3]) == key
            && u32::from_be_bytes([s0, s1, s2, s3]) == stamp(key, version)
            && tuple[padding.clone()].iter().zip(&self.blank[padding]).all(|(got, due)| got == due)
            && (tuple[self.words_at..].as_chunks().0.iter().zip(words(key)))
                .all(|(got, due)| *got == due)
    }

    /// Whether the next value is a tuple of `key`, however it is encoded.
    #[inline(always)]
    pub fn matches_by_value(&self, tuple: &mut Reader<'_>, key: u32) -> Result<bool, Malformed> {
        let (fields, got_key, got_stamp) = (tuple.array()?, tuple.uint()?, tuple.uint()?);
        let (text, blank) = (tuple.str()?, Reader::new(&self.blank[NUMBERS_BYTES..]).str()?);
        let (padding, got_words) = text.as_rchunks();
        Ok((fields, got_key, text.len()) == (3, key.into(), blank.len())
            && got_stamp == u64::from(stamp(key, (got_stamp >> 16) as u16))
            && blank.starts_with(padding)
            && got_words.iter().zip(words(key)).all(|(got, due)| *got == due))
    }
}

#[cfg(test)]
mod tests {
    use roundhouse_formats::msgpack;

    use super::*;

    #[test]
    fn every_size_is_one_valid_tuple_that_fits_only_its_key_and_version() {
        let mut random = fastrand::Rng::with_seed(1);
        for size in (TUPLE_BYTES_MIN..300).chain([TUPLE_BYTES_MAX]) {
            let (tuples, key) = (Tuples::of_size(size), random.u32(KEY_MIN..u32::MAX));
            let mut tuple = tuples.blank().to_vec();
            tuples.fill(&mut tuple, key, 7);
            assert_eq!(Reader::new(&tuple).value().unwrap().len(), size);
            let decoded = msgpack::decode(&tuple).unwrap();
            assert_eq!(decoded[0].as_u64(), Some(key.into()));
            assert!(decoded[2].as_str().is_some());
            assert!(tuples.matches(&tuple, key, Some(7)) && tuples.matches(&tuple, key, None));
            assert!(!tuples.matches(&tuple, key, Some(8)));
            assert!(!tuples.matches(&tuple, key + 1, None));
            for at in 0..if size < 300 { size } else { 20 } {
                let mut damaged = tuple.clone();
                damaged[at] ^= 1 << random.u8(..8);
                assert!(!tuples.matches(&damaged, key, None), "size {size}, byte {at}");
            }
        }
    }
}
