//! Calls and prepared statements, and the check on each reply. Servers encode such replies as they
//! please, so these are compared by value.

use anyhow::{Result, bail};
use roundhouse_formats::iproto::request::{self, NamedRequest};
use roundhouse_formats::iproto::{key, kind, sql};
use roundhouse_formats::msgpack::{self, Malformed, Pack, Reader};

use super::requests::{Answer, Dialect, Request, append_frame, split_data};
use super::tuples::Tuples;

/// How many items the example programs keep for a user. Every list starts full.
pub const ITEMS_KEPT: u32 = 10;
/// An item is its user's key times this, plus the version that the push chose.
pub const ITEM_VERSIONS: u64 = 1 << 16;

const BLANK_KEY: &[u8] = b"\x91\xce....";
const BLANK_KEY_AND_ITEM: &[u8] = b"\x92\xce....\xcf........";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Call {
    /// `bench_get(key)` returns the table's tuple.
    Get,
    /// The prepared statement of this id returns the table's tuple.
    Execute(u64),
    /// `fifo_push(user, item)` returns the user's list.
    FifoPush,
    /// `notify_push(user, item)` returns the user's list and unread count.
    NotifyPush,
}

pub struct Calls {
    call: Call,
    template: Vec<u8>,
    tuples: Tuples,
}

impl Calls {
    pub fn new(call: Call, tuple_bytes: usize) -> Self {
        let mut template = Vec::new();
        let mut named = |name: &[u8], arguments| {
            request::encode(kind::CALL, u64::MAX, &mut template, |out| {
                NamedRequest { name, arguments }.encode_body(key::FUNCTION, out);
            });
        };
        match call {
            Call::Get => named(b"bench_get", BLANK_KEY),
            Call::FifoPush => named(b"fifo_push", BLANK_KEY_AND_ITEM),
            Call::NotifyPush => named(b"notify_push", BLANK_KEY_AND_ITEM),
            Call::Execute(id) => request::encode(kind::EXECUTE, u64::MAX, &mut template, |out| {
                out.pack_map(2).pack_uint(sql::STATEMENT_ID).pack_uint(id);
                out.pack_uint(sql::BINDS).pack_raw(BLANK_KEY);
            }),
        }
        Self { call, template, tuples: Tuples::of_size(tuple_bytes) }
    }

    #[inline(always)]
    fn is_right(&self, request: Request, data: &mut Reader<'_>) -> Result<bool, Malformed> {
        Ok(match self.call {
            Call::Get | Call::Execute(_) => {
                data.array()? == 1 && self.tuples.matches_by_value(data, request.key)?
            }
            Call::FifoPush => data.array()? == 1 && is_list_after(request, data)?,
            Call::NotifyPush => {
                data.array()? == 2 && is_list_after(request, data)? && data.uint()? > 0
            }
        })
    }
}

impl Dialect for Calls {
    #[inline(always)]
    fn append(&self, request: Request, sync: u64, out: &mut Vec<u8>) {
        let frame = append_frame(&self.template, sync, out);
        let mut key_end = frame.len();
        if matches!(self.call, Call::FifoPush | Call::NotifyPush) {
            frame[key_end - 8..].copy_from_slice(&item(request).to_be_bytes());
            key_end -= 9;
        }
        frame[key_end - 4..key_end].copy_from_slice(&request.key.to_be_bytes());
    }

    #[inline(always)]
    fn split_answer<'a>(&self, input: &'a [u8]) -> Result<Option<(Answer<'a>, &'a [u8])>> {
        split_data(input)
    }

    #[inline(always)]
    fn check(&self, request: Request, data: &[u8]) -> Result<()> {
        if self.is_right(request, &mut Reader::new(data)) != Ok(true) {
            let got = msgpack::decode(data).map_or("nothing".into(), |data| data.to_string());
            bail!("wrong reply: {:?} of key {} returned {got:.200}", self.call, request.key);
        }
        Ok(())
    }
}

fn item(request: Request) -> u64 {
    u64::from(request.key) * ITEM_VERSIONS + u64::from(request.version)
}

/// The list is full and starts with this push. Other pushes decide the rest, but all of it must be
/// this user's.
#[inline(always)]
fn is_list_after(push: Request, list: &mut Reader<'_>) -> Result<bool, Malformed> {
    let user = u64::from(push.key);
    let mut is_right =
        list.array()? == 1 + ITEMS_KEPT && list.uint()? == user && list.uint()? == item(push);
    for _ in 1..ITEMS_KEPT {
        is_right &= list.uint()? / ITEM_VERSIONS == user;
    }
    Ok(is_right)
}

#[cfg(test)]
mod tests {
    use roundhouse_formats::iproto::{Header, split_frame};
    use roundhouse_formats::msgpack::Value;
    use roundhouse_formats::tuple;

    use super::*;
    use crate::generator::{KEY_MIN, Operation, TUPLE_BYTES_MIN};

    const REQUEST: Request = Request { operation: Operation::Select, key: KEY_MIN + 5, version: 9 };

    fn passes(calls: &Calls, data: Value) -> bool {
        calls.check(REQUEST, &msgpack::encode(&data)).is_ok()
    }

    #[test]
    fn a_push_carries_its_sync_user_and_item() {
        let mut out = Vec::new();
        Calls::new(Call::FifoPush, 40).append(REQUEST, 77, &mut out);
        let (header, body) = Header::decode(split_frame(&out).unwrap().unwrap().0).unwrap();
        let arguments = NamedRequest::decode(key::FUNCTION, body).unwrap().arguments;
        assert_eq!(header.sync, 77);
        assert_eq!(msgpack::decode(arguments).unwrap(), tuple![REQUEST.key, item(REQUEST)]);
    }

    #[test]
    fn a_list_must_be_full_and_the_users_own_and_start_with_the_push() {
        let [fifo, notify] = [Call::FifoPush, Call::NotifyPush].map(|call| Calls::new(call, 40));
        let mut list = vec![REQUEST.key.into(), item(REQUEST)];
        list.resize(1 + ITEMS_KEPT as usize, item(REQUEST) + 1);
        let value = |list: &[u64]| list.iter().copied().collect::<Value>();
        assert!(passes(&fifo, tuple![value(&list)]) && passes(&notify, tuple![value(&list), 3]));
        assert!(!passes(&notify, tuple![value(&list), 0]));
        assert!(!passes(&notify, tuple![value(&list)]));
        assert!(!passes(&fifo, tuple![value(&list[..list.len() - 1])]));
        for at in 0..list.len() {
            let mut wrong = list.clone();
            wrong[at] += if at < 2 { 1 } else { ITEM_VERSIONS };
            assert!(!passes(&fifo, tuple![value(&wrong)]), "field {at}");
        }
    }

    #[test]
    fn a_row_of_any_size_may_be_encoded_anew_but_not_changed() {
        for size in TUPLE_BYTES_MIN..300 {
            let calls = Calls::new(Call::Execute(1), size);
            let mut stored = calls.tuples.blank().to_vec();
            calls.tuples.fill(&mut stored, REQUEST.key, 3);
            assert!(passes(&calls, tuple![msgpack::decode(&stored).unwrap()]), "size {size}");
            for at in [5, 10, size - 1] {
                let mut damaged = stored.clone();
                damaged[at] ^= 1;
                assert!(!passes(&calls, tuple![msgpack::decode(&damaged).unwrap()]), "byte {at}");
            }
            assert!(!passes(&calls, tuple![]));
        }
    }
}
