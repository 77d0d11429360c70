//! Thrift, the `Log` call, `scribe.conf`, and the names and records of Scribe's files.

use std::collections::HashMap;

use fastrand::Rng;
use roundhouse_formats::config::Config;
use roundhouse_formats::scribe::files::{Framing, number_in, numbered_name, path_name};
use roundhouse_formats::scribe::{Entry, LogCall, Origin, Reply, Sink, Stores, decode_entries};
use roundhouse_formats::thrift::{Malformed, Reader, Write, kind};

pub fn bytes_from(letters: &[u8], len_max: usize, random: &mut Rng) -> Vec<u8> {
    (0..random.usize(..=len_max)).map(|_| letters[random.usize(..letters.len())]).collect()
}

/// Changes, drops or repeats a few bytes.
pub fn mutate(bytes: &mut Vec<u8>, random: &mut Rng) {
    for _ in 0..random.usize(1..4) {
        let at = random.usize(..=bytes.len());
        match random.u8(..4) {
            0 => bytes.truncate(at),
            1 => bytes.insert(at, random.u8(..20)),
            _ => bytes.get_mut(at).into_iter().for_each(|byte| *byte = random.u8(..)),
        }
    }
}

fn conf(words: &str) -> Stores {
    Stores::parse_scribe_conf(&Vec::from_iter(words.split_whitespace()).join("\n")).unwrap()
}

#[test]
fn a_call_reads_back_and_no_mutant_of_it_panics() {
    for seed in 0..3000 {
        let mut random = Rng::with_seed(seed);
        let producer = random.bool().then(|| random.u128(..));
        let origin = Origin { producer, follows: producer.is_some() && random.bool() };
        let (mut call, mut sent, mut number) = (LogCall::new(origin), Vec::new(), 0);
        for _ in 0..random.usize(..6) {
            number += if producer.is_some() { random.u64(1..3) } else { 1 };
            let [category, message] = [3, 40].map(|len| bytes_from(b"a\0\xff", len, &mut random));
            call.push(Entry { category: &category, message: &message, number });
            sent.push((category, message, number));
        }
        let decode = |frame: &[u8]| {
            let (mut input, mut read) = (Reader(frame.get(4..).unwrap_or_default()), Vec::new());
            input.header()?;
            let keep =
                |it: Entry<'_>| read.push((it.category.into(), it.message.into(), it.number));
            decode_entries(input, keep).map(|origin| (origin, read))
        };
        let mut frame = call.finish();
        assert_eq!(decode(&frame), Ok((origin, sent)), "seed {seed}");
        mutate(&mut frame, &mut random);
        drop((decode(&frame), Reply::decode(&frame)));
    }
}

fn put_value(kind: u8, depth: u8, random: &mut Rng, out: &mut Vec<u8>) {
    let pick = |random: &mut Rng| {
        let kinds = [2, 3, 4, 6, 8, 10, 11, kind::STRUCT, kind::MAP, kind::SET, kind::LIST];
        kinds[random.usize(..if depth == 0 { 7 } else { kinds.len() })]
    };
    let (kinds, count) = ([pick(random), pick(random)], random.usize(..3));
    match kind {
        kind::STRING => out.put_string(&bytes_from(b"\0\x0c", 5, random)),
        kind::STRUCT => {
            for &kind in &kinds[..count] {
                out.put_field(kind, random.i16(..));
                put_value(kind, depth.saturating_sub(1), random, out);
            }
            out.push(kind::STOP);
        }
        kind::MAP | kind::SET | kind::LIST => {
            let kinds = &kinds[..if kind == kind::MAP { 2 } else { 1 }];
            out.extend(kinds);
            out.put_count(count);
            for kind in kinds.repeat(count) {
                put_value(kind, depth.saturating_sub(1), random, out);
            }
        }
        _ => {
            out.extend((0..[0, 0, 1, 1, 8, 0, 2, 0, 4, 0, 8][kind as usize]).map(|_| random.u8(..)))
        }
    }
}

#[test]
fn unknown_values_are_skipped_exactly_and_deep_ones_refused() {
    for seed in 0..3000 {
        let mut bytes = Vec::new();
        put_value(kind::STRUCT, 4, &mut Rng::with_seed(seed), &mut bytes);
        assert_eq!(Reader(&bytes[..bytes.len() - 1]).skip(kind::STRUCT), Err(Malformed::CutShort));
        bytes.push(77);
        let mut input = Reader(&bytes);
        assert_eq!((input.skip(kind::STRUCT), input.0), (Ok(()), &[77][..]), "seed {seed}");
    }
    assert_eq!(
        Reader(&[kind::STRUCT, 0, 1].repeat(100_000)).skip(kind::STRUCT),
        Err(Malformed::TooDeep)
    );
}

const WHOLE: &str = "port=1463 max_queue_size=9000 file::max_size=0x100
    <store> category=default type=buffer retry_interval=30
      <primary> type=network remote_host=localhost remote_port=1464 </primary>
      <secondary> type=file file_path=/spool </secondary> </store>
    <store> category=web* type=bucket num_buckets=2 bucket_type=key_hash bucket_subdir=b
      <bucket> type=file file_path=/logs rotate_period=2h add_newlines=1 </bucket> </store>
    <store> category=two type=multi <store0> type=null </store0>
      <store1> type=thriftfile file_path=/framed </store1> </store>";

fn routes(stores: &Stores) -> impl PartialEq + std::fmt::Debug + use<> {
    ["web1", "two", "other", ""].map(|name| stores.route(name.as_bytes(), "host"))
}

#[test]
fn a_scribe_conf_means_the_same_however_it_is_spaced_and_no_mutant_of_it_panics() {
    for seed in 0..1000 {
        let mut random = Rng::with_seed(seed);
        let mut text = String::from(if random.bool() { "\u{feff}" } else { "" });
        for word in WHOLE.split_whitespace() {
            let mut any = |choices: [&'static str; 3]| choices[random.usize(..3)];
            let (indent, equals) = (any(["", "  ", "\t"]), any(["=", " = ", "\t="]));
            let end = any(["\n", "\r\n\r\n", " # <store>\n"]);
            text += &format!("{indent}{}{end}", word.replace('=', equals));
        }
        let stores = Stores::parse_scribe_conf(&text).unwrap();
        assert_eq!(routes(&stores), routes(&conf(WHOLE)), "seed {seed}");
        let mut bytes = text.into_bytes();
        mutate(&mut bytes, &mut random);
        drop(Stores::parse_scribe_conf(&String::from_utf8_lossy(&bytes)).map(|it| routes(&it)));
    }
}

#[test]
fn toml_expresses_the_same_stores() {
    let toml = Config::parse(
        "[[logs.store]]\ncategory = 'web*'\ntype = 'bucket'\nnum_buckets = 2\nbucket_type = 'key_hash'\n\
         bucket_subdir = 'b'\nmax_write_interval = '1s'\n\
         bucket = { type = 'file', file_path = '/logs', rotate_period = '2h', add_newlines = true, max_size = '256B' }\n",
    );
    let route = |stores: &Stores| stores.route(b"web1", "host");
    let scribe = conf(&WHOLE.replace("max_queue_size=9000", ""));
    assert_eq!(route(&toml.unwrap().logs.stores), route(&scribe));
}

#[test]
fn the_exact_name_wins_then_the_shortest_prefix_then_default() {
    let store =
        |name: &str| format!("<store> category={name} type=file file_path=/{name} </store> ");
    let stores = conf(&["ab*", "default", "a*", "abc"].map(store).concat());
    let folder = |name: &str| match &stores.route(name.as_bytes(), "").leaves[0].sinks[0] {
        Sink::File(file) => file.folder.display().to_string(),
        other => panic!("{other:?}"),
    };
    assert_eq!(["abc", "abd", "x"].map(folder), ["/abc", "/a*/abd", "/default/x"]);
}

#[test]
fn every_message_falls_in_exactly_one_bucket_and_keys_in_scribes() {
    let bucket_of = |kind: &str| {
        let stores = conf(&format!(
            "<store> category=c type=bucket num_buckets=7 bucket_range=100 bucket_type={kind} bucket_subdir=b
             <bucket> type=file </bucket> </store>"
        ));
        let leaves = stores.route(b"c", "").leaves;
        move |offset: u64, message: &[u8]| {
            let takers =
                Vec::from_iter((0..8).filter(|&at| leaves[at].takes(offset, 0, message).is_some()));
            assert_eq!(takers.len(), 1, "{message:?}");
            takers[0]
        }
    };
    let known: [(&str, &[u8], usize); 9] = [
        ("key_hash", b"a:", 177670 % 7 + 1),
        ("key_hash", b"user42\0x:", 556066410 % 7 + 1),
        ("key_hash", b"\xc3\xa9:", 5857809 % 7 + 1),
        ("key_hash", b":no key", 0),
        ("key_modulo", b"23x:", 3),
        ("key_modulo", b"-1:", (u64::MAX % 7) as usize + 1),
        ("key_range", b"199:", 7),
        ("context_log", b"a\x01b\x01c\x0115\x01", 2),
        ("context_log", b"a\x01b\x0115", 0),
    ];
    known
        .into_iter()
        .for_each(|(kind, message, bucket)| assert_eq!(bucket_of(kind)(0, message), bucket));
    for kind in ["key_hash", "key_modulo", "key_range", "context_log", "random"] {
        let (bucket, mut random, mut counts) = (bucket_of(kind), Rng::with_seed(1), [0; 8]);
        for offset in 0..2000 {
            counts
                [bucket(offset, &bytes_from(b"0123456789-:\x01\x01\x01\xff", 30, &mut random))] +=
                1;
        }
        assert!(counts[1..].iter().all(|&count| count > 0), "{kind}: {counts:?}");
    }
}

#[test]
fn names_become_distinct_single_components_of_a_path() {
    let (mut random, mut seen) = (Rng::with_seed(1), HashMap::new());
    for round in 0..30_000 {
        let name =
            bytes_from(b"./%2FE5\0\xc3\xa9", if round % 50 == 0 { 400 } else { 5 }, &mut random);
        let path = path_name(&name);
        assert!(
            !path.contains(['/', '\0']) && !path.starts_with('.') && path.len() < 230,
            "{path}"
        );
        assert_eq!(number_in(&numbered_name(&path, round), &path), Some(round));
        assert_eq!(seen.entry(path).or_insert(name.clone()), &name);
    }
    assert_eq!(path_name("web-1.prod_\u{e9} 100%".as_bytes()), "web-1.prod_\u{e9} 100%");
}

#[test]
fn no_record_straddles_a_chunk_of_its_file() {
    for seed in 0..300 {
        let (mut random, mut file) = (Rng::with_seed(seed), Vec::new());
        for _ in 0..30 {
            let (mut out, message) = (Vec::new(), bytes_from(b"m", 28, &mut random));
            let is_written = Framing::Thrift { chunk_bytes: 32 }.append(
                &mut out,
                file.len() as u64,
                b"",
                &message,
            );
            file.extend(out);
            assert_eq!(is_written, !message.is_empty());
            assert!(!is_written || (file.len() - 4 - message.len()) / 32 == (file.len() - 1) / 32);
        }
    }
}
