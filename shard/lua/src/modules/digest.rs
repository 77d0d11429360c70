use aes::cipher::block_padding::Pkcs7;
use aes::cipher::{BlockDecryptMut, BlockEncryptMut, KeyIvInit};
use base64::Engine;
use base64::alphabet::STANDARD;
use base64::engine::{GeneralPurpose, general_purpose};
use roundhouse_formats::msgpack::Token;
use sha2::Digest;

use crate::state::Module;
use crate::{Options, Outcome, Stack, value};

/// The most bytes that `urandom` makes at once.
const RANDOM_BYTES_MAX: f64 = (1 << 26) as f64;
const DERIVED_BYTES_MAX: f64 = 128.0;
const WRONG_KEY: &str = "the key must have 32 bytes and the initial vector 16";

pub const MODULE: Module = Module {
    name: c"digest",
    source: include_str!("digest.lua"),
    exports: |stack| {
        stack.set_natives(&[
            (c"md4", hash::<md4::Md4>),
            (c"md5", hash::<md5::Md5>),
            (c"sha1", hash::<sha1::Sha1>),
            (c"sha224", hash::<sha2::Sha224>),
            (c"sha256", hash::<sha2::Sha256>),
            (c"sha384", hash::<sha2::Sha384>),
            (c"sha512", hash::<sha2::Sha512>),
            (c"pbkdf2", derive_key),
            (c"urandom", random),
            (c"guava", jump_hash),
            (c"encrypt", encrypt),
            (c"decrypt", decrypt),
            // Tarantool's CRC is the bare register, not inverted before or after.
            (c"crc32_update", |stack| {
                let register = stack.number_argument(1)? as i64 as u32;
                stack.return_number(!crc32c::crc32c_append(!register, stack.bytes_argument(2)?))
            }),
            (c"murmur", |stack| {
                let seed = stack.number_argument(2)? as i64 as u32;
                let hash = murmur3::murmur3_32(&mut stack.bytes_argument(1)?, seed);
                stack.return_number(hash.expect("reading a slice cannot fail"))
            }),
            (c"base64_encode", |stack| {
                stack.return_bytes(general_purpose::STANDARD.encode(stack.bytes_argument(1)?))
            }),
            (c"base64_decode", |stack| stack.return_bytes(decode_base64(stack.bytes_argument(1)?))),
        ]);
    },
};

fn hash<Algorithm: Digest>(stack: Stack) -> Outcome {
    stack.return_bytes(Algorithm::digest(stack.bytes_argument(1)?))
}

/// Reads either alphabet, and skips whatever is in neither.
pub fn decode_base64(text: &[u8]) -> Vec<u8> {
    const LENIENT: GeneralPurpose = GeneralPurpose::new(
        &STANDARD,
        general_purpose::NO_PAD.with_decode_allow_trailing_bits(true),
    );
    let mut symbols = Vec::from_iter(text.iter().filter_map(|byte| match byte {
        b'-' | b'+' => Some(b'+'),
        b'_' | b'/' => Some(b'/'),
        _ => byte.is_ascii_alphanumeric().then_some(*byte),
    }));
    symbols.truncate(symbols.len() - usize::from(symbols.len() % 4 == 1));
    LENIENT.decode(symbols).expect("only whole bytes of valid symbols are left")
}

pub fn fill_randomly(bytes: &mut [u8]) -> Outcome<()> {
    getrandom::fill(bytes).map_err(|error| format!("no random bytes: {error}").into())
}

fn zeroes(len: f64, len_max: f64) -> Outcome<Vec<u8>> {
    let fits = (0.0..=len_max).contains(&len);
    fits.then(|| vec![0; len as usize])
        .ok_or_else(|| format!("the size must be from 0 to {len_max}").into())
}

fn random(stack: Stack) -> Outcome {
    let mut bytes = zeroes(stack.number_argument(1)?, RANDOM_BYTES_MAX)?;
    fill_randomly(&mut bytes)?;
    stack.return_bytes(bytes)
}

fn derive_key(stack: Stack) -> Outcome {
    let (password, salt) = (stack.bytes_argument(1)?, stack.bytes_argument(2)?);
    let rounds = stack.number(3).unwrap_or(100_000.0) as u32;
    let mut key = zeroes(stack.number(4).unwrap_or(DERIVED_BYTES_MAX), DERIVED_BYTES_MAX)?;
    pbkdf2::pbkdf2_hmac::<sha2::Sha256>(password, salt, rounds, &mut key);
    stack.return_bytes(key)
}

/// Lamping and Veach's consistent hash, with the 32-bit arithmetic of Guava's version.
fn jump_hash(stack: Stack) -> Outcome {
    let key = value::scalar(stack, 1, &Options::DEFAULT).and_then(Token::integer);
    let mut state = key.ok_or_else(|| stack.wrong_argument(1, "an integer"))? as u64;
    let (buckets, mut bucket) = (stack.number_argument(2)? as i32, 0);
    loop {
        state = state.wrapping_mul(2_862_933_555_777_941_757).wrapping_add(1);
        let share = f64::from(((state >> 33) as i32).wrapping_add(1)) / f64::from(1u32 << 31);
        let next = (f64::from(bucket + 1) / share) as i32;
        if !(0..buckets).contains(&next) {
            return stack.return_number(bucket);
        }
        bucket = next;
    }
}

fn cipher<Cipher: KeyIvInit>(stack: Stack) -> Outcome<Cipher> {
    Ok(Cipher::new_from_slices(stack.bytes_argument(2)?, stack.bytes_argument(3)?)
        .or(Err(WRONG_KEY))?)
}

fn encrypt(stack: Stack) -> Outcome {
    let cipher: cbc::Encryptor<aes::Aes256> = cipher(stack)?;
    stack.return_bytes(cipher.encrypt_padded_vec_mut::<Pkcs7>(stack.bytes_argument(1)?))
}

fn decrypt(stack: Stack) -> Outcome {
    let cipher: cbc::Decryptor<aes::Aes256> = cipher(stack)?;
    let plain = cipher.decrypt_padded_vec_mut::<Pkcs7>(stack.bytes_argument(1)?);
    stack.return_bytes(plain.or(Err("the text is damaged or the key is wrong"))?)
}
