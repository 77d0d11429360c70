use fastrand::Rng;
use roundhouse_formats::iproto::reply::{Reply, ReplyTo, pack_position};
use roundhouse_formats::iproto::request::{NamedRequest, SpaceRequest, space_of};
use roundhouse_formats::iproto::{Header, greeting, key, kind, split_frame};
use roundhouse_formats::msgpack::{Value, decode, encode};
use roundhouse_formats::{Code, tuple};

use crate::generate::{self, any_encoding, for_seeds, pick};

const SPACE_KINDS: [u64; 6] =
    [kind::SELECT, kind::INSERT, kind::REPLACE, kind::UPDATE, kind::DELETE, kind::UPSERT];

fn whole_frame(bytes: &[u8]) -> &[u8] {
    let (frame, rest) = split_frame(bytes).unwrap().unwrap();
    assert!(rest.is_empty());
    frame
}

fn random_array(rng: &mut Rng) -> Vec<u8> {
    encode(&generate::array(rng, 1, generate::scalar))
}

#[test]
fn a_frame_is_split_off_only_when_whole() {
    for_seeds(300, |rng| {
        let payload = vec![7; rng.usize(..300)];
        let frame = [any_encoding(rng, &payload.len().into()), payload.clone()].concat();
        for len in 0..frame.len() {
            assert_eq!(split_frame(&frame[..len]), Ok(None));
        }
        let followed = [&frame[..], b"next"].concat();
        assert_eq!(split_frame(&followed), Ok(Some((&payload[..], &b"next"[..]))));
    });
    for not_a_length in [&[0xff][..], &[0xc0], &[0xdb], &[0xd0, 0x80]] {
        assert!(split_frame(not_a_length).is_err());
    }
}

#[test]
fn requests_survive_encoding_and_damage_never_panics() {
    for_seeds(2000, |rng| {
        let (request_kind, sync) = (pick(rng, &SPACE_KINDS), rng.u64(..));
        let [key, tuple, ops, after_tuple] = std::array::from_fn(|_| random_array(rng));
        let [space, index, limit, offset, iterator, index_base] =
            std::array::from_fn(|_| pick(rng, &[0, 1, 512, u32::MAX]));
        let request = SpaceRequest {
            space,
            index,
            limit,
            offset,
            iterator,
            index_base,
            fetch_position: rng.bool(),
            key: &key,
            tuple: if request_kind == kind::UPDATE { &[] } else { &tuple },
            ops: &ops,
            after_position: pick(rng, &[&b""[..], b"position"]),
            after_tuple: pick(rng, &[&[][..], &after_tuple]),
        };
        let mut bytes = Vec::new();
        request.encode(request_kind, sync, &mut bytes);
        let (header, body) = Header::decode(whole_frame(&bytes)).unwrap();
        assert_eq!(header, Header { kind: request_kind, sync, ..Header::default() });
        assert_eq!(SpaceRequest::decode(request_kind, body), Ok(request));

        let mut body = body.to_vec();
        generate::damage(rng, &mut body);
        match SpaceRequest::decode(request_kind, &body) {
            Ok(_) => assert!(decode(&body).is_ok() && space_of(&body).is_some()),
            Err(error) => {
                assert!(
                    [Code::INVALID_MSGPACK, Code::MISSING_REQUEST_FIELD].contains(&error.code())
                );
            }
        }
    });
}

#[test]
fn keys_come_in_any_order_and_encoding() {
    for_seeds(1000, |rng| {
        let mut pairs: Vec<(Value, Value)> = vec![
            (key::SPACE.into(), 512.into()),
            (key::LIMIT.into(), u64::MAX.into()),
            (key::KEY.into(), tuple![1, "a"]),
            (1000.into(), generate::nested(rng, 2, generate::scalar)),
        ];
        rng.shuffle(&mut pairs);
        let body = any_encoding(rng, &Value::Map(pairs.clone()));
        let request = SpaceRequest::decode(kind::SELECT, &body).unwrap();
        assert_eq!((request.space, request.limit, space_of(&body)), (512, u32::MAX, Some(512)));
        assert_eq!(decode(request.key), Ok(tuple![1, "a"]));

        let dropped_a_required_key = pairs.pop().unwrap().0 != 1000.into();
        let error = SpaceRequest::decode(kind::SELECT, &encode(&Value::Map(pairs))).err();
        let expected = dropped_a_required_key.then_some(Code::MISSING_REQUEST_FIELD);
        assert_eq!(error.map(|error| error.code()), expected);
    });
}

#[test]
fn calls_survive_encoding() {
    for_seeds(100, |rng| {
        let call = NamedRequest { name: b"box.snapshot", arguments: &random_array(rng) };
        let mut body = Vec::new();
        call.encode_body(key::FUNCTION, &mut body);
        assert_eq!(NamedRequest::decode(key::FUNCTION, &body), Ok(call));
        let error = NamedRequest::decode(key::USER, &body).unwrap_err();
        assert_eq!(error.code(), Code::MISSING_REQUEST_FIELD);
    });
}

#[test]
fn replies_survive_encoding() {
    for_seeds(500, |rng| {
        let to = ReplyTo { sync: rng.u64(..), schema_version: rng.u32(..) };
        let (tuple, error) = (random_array(rng), Code(rng.u32(1..300)).because("why"));
        let [mut data, mut failure, mut page] = [vec![], vec![], tuple.clone()];
        to.data(Some(&tuple), &mut data);
        to.error(&error, &mut failure);
        pack_position(b"next", &mut page);
        let page = [&to.data_head(1, page.len(), true)[..], &page].concat();

        for (bytes, position) in [(&data, &b""[..]), (&page, b"next")] {
            let reply = Reply::decode(whole_frame(bytes)).unwrap();
            assert_eq!(reply.header.sync, to.sync);
            assert_eq!(reply.header.schema_version, u64::from(to.schema_version));
            assert_eq!((reply.error(), reply.position), (None, position));
            assert_eq!(encode(&decode(reply.data).unwrap())[1..], tuple);
        }
        assert_eq!(Reply::decode(whole_frame(&failure)).unwrap().error(), Some(error));
    });
}

#[test]
fn a_scramble_needs_the_right_password_and_salt() {
    for_seeds(50, |rng| {
        let [salt, other_salt] = [(); 2].map(|()| std::array::from_fn(|_| rng.u8(..)));
        let text = greeting::encode("00000000-0000-4000-8000-000000000000", &salt);
        assert_eq!(greeting::salt(&text.try_into().unwrap()), Some(salt));
        let stored = greeting::password_hash(b"secret");
        let matches = |password: &[u8], salt_used| {
            greeting::scramble_matches(&greeting::scramble(password, salt_used), &salt, &stored)
        };
        assert!(matches(b"secret", &salt));
        assert!(!matches(b"secreT", &salt) && !matches(b"secret", &other_salt));
    });
}
