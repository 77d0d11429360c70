//! Requests of memcached's binary protocol and of the 2011 protocol, as bytes.

use roundhouse_formats::legacy::{self, Fields};
use roundhouse_formats::memcached::Header;

/// Its parts are the extras, the key and the value.
pub fn packet(opcode: u8, opaque: u32, parts: [&[u8]; 3]) -> Vec<u8> {
    let mut packet = Vec::new();
    Header { opcode, opaque, ..Header::default() }.encode(parts, &mut packet);
    packet
}

pub fn words(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

pub fn field(bytes: &[u8]) -> Vec<u8> {
    let mut field = Vec::new();
    Fields::push(bytes, &mut field);
    field
}

pub fn old_tuple(fields: &[&[u8]]) -> Vec<u8> {
    let count = words(&[fields.len() as u32]);
    count.into_iter().chain(fields.iter().flat_map(|bytes| field(bytes))).collect()
}

pub fn old_request(kind: u32, id: u32, body: &[&[u8]]) -> Vec<u8> {
    let body = body.concat();
    [words(&[kind, body.len() as u32, id]), body].concat()
}

pub fn old_insert(id: u32, space: u32, fields: &[&[u8]]) -> Vec<u8> {
    old_request(legacy::kind::INSERT, id, &[&words(&[space, 0]), &old_tuple(fields)])
}

/// `range` is the offset and the limit.
pub fn old_select(id: u32, space: u32, range: [u32; 2], keys: &[&[&[u8]]]) -> Vec<u8> {
    let head = words(&[space, 0, range[0], range[1], keys.len() as u32]);
    let keys = Vec::from_iter(keys.iter().flat_map(|key| old_tuple(key)));
    old_request(legacy::kind::SELECT, id, &[&head, &keys])
}

/// The tuples in the body of a reply, or its return code.
pub fn old_tuples(body: &[u8]) -> Result<Vec<Vec<Vec<u8>>>, u32> {
    let (mut reader, mut tuples) = (legacy::Reader(body), Vec::new());
    let code = reader.word().unwrap();
    if code != 0 {
        return Err(code);
    }
    let count = reader.word().unwrap();
    while let Ok(size) = reader.word() {
        let tuple = reader.tuple().unwrap();
        assert_eq!(size as usize + 4, tuple.size());
        tuples.push(tuple.iter().map(Vec::from).collect());
    }
    assert!(tuples.is_empty() || tuples.len() == count as usize);
    Ok(tuples)
}
