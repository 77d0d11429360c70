use roundhouse_formats::msgpack::{
    DEPTH_MAX, Malformed, Pack, Reader, Token, Value, decode, encode,
};

use crate::generate::{self, any_encoding, for_seeds};

fn rebuild(reader: &mut Reader) -> Value {
    match reader.token().unwrap() {
        Token::Nil => Value::Nil,
        Token::Bool(value) => value.into(),
        Token::Uint(value) => value.into(),
        Token::Negative(value @ ..0) => value.into(),
        Token::Negative(value) => panic!("{value} is not negative"),
        Token::F32(value) => value.into(),
        Token::F64(value) => value.into(),
        Token::Str(text) => str::from_utf8(text).unwrap().into(),
        Token::Bin(bytes) => bytes.into(),
        Token::Ext(kind, payload) => Value::Ext(kind, payload.into()),
        Token::Array(items) => (0..items).map(|_| rebuild(reader)).collect(),
        Token::Map(pairs) => {
            Value::Map((0..pairs).map(|_| (rebuild(reader), rebuild(reader))).collect())
        }
    }
}

#[test]
fn every_encoding_reads_as_the_value_it_encodes() {
    for_seeds(3000, |rng| {
        let value = generate::nested(rng, 2, generate::scalar);
        let bytes = any_encoding(rng, &value);
        // Compared as bytes, since NaN differs from itself.
        assert_eq!(encode(&rebuild(&mut Reader::new(&bytes))), encode(&value));
        assert_eq!(encode(&decode(&bytes).unwrap()), encode(&value));

        let followed = [&bytes[..], b"rest"].concat();
        let reader = Reader::new(&followed);
        assert_eq!({ reader }.value(), Ok(&bytes[..]));
        assert_eq!({ reader }.uint().ok(), value.as_u64());
        assert_eq!({ reader }.str().ok(), value.as_str().map(str::as_bytes));
        assert_eq!({ reader }.array().ok(), value.as_array().map(|items| items.len() as u32));
        assert_eq!({ reader }.map().ok(), value.as_map().map(|pairs| pairs.len() as u32));
        let mut stepped = reader;
        stepped.step().unwrap();
        assert_eq!(stepped.rest(), b"rest");

        let cut = &bytes[..rng.usize(..bytes.len())];
        assert_eq!(Reader::new(cut).value(), Err(Malformed::Truncated));
    });
}

#[test]
fn damaged_input_ends_where_rmpv_says_it_does() {
    for_seeds(5000, |rng| {
        let mut bytes = encode(&generate::array(rng, 1, generate::scalar));
        generate::damage(rng, &mut bytes);
        let mut rest = &bytes[..];
        let theirs = rmpv::decode::read_value_ref(&mut rest).is_ok();
        match Reader::new(&bytes).value() {
            Ok(value) => assert!(theirs && value.len() + rest.len() == bytes.len()),
            // rmpv reads the reserved marker as nil.
            Err(Malformed::WrongType) => assert!(bytes.contains(&0xc1)),
            Err(_) => assert!(!theirs),
        }
    });
}

#[test]
fn packing_is_as_short_as_rmpv() {
    for_seeds(2000, |rng| {
        let number = generate::integer(rng);
        if let Some(value) = number.as_u64() {
            assert_eq!(*Vec::new().pack_uint(value), encode(&number));
        }
        if let Some(value) = number.as_i64() {
            assert_eq!(*Vec::new().pack_int(value), encode(&number));
        }
        let text = "x".repeat(rng.usize(..300));
        assert_eq!(*Vec::new().pack_str(&text), encode(&text.into()));
    });
}

#[test]
fn nesting_is_limited_in_first_and_last_items_alike() {
    for (head, tail) in [(&[0x91][..], &[][..]), (&[0x92], &[0]), (&[0x81, 0], &[])] {
        let nest = |depth: usize| [head.repeat(depth), vec![0], tail.repeat(depth)].concat();
        assert!(Reader::new(&nest(DEPTH_MAX as usize)).value().is_ok());
        for depth in [DEPTH_MAX as usize + 1, 100_000] {
            assert_eq!(Reader::new(&nest(depth)).value(), Err(Malformed::TooDeep));
        }
    }
}
