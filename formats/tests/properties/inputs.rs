//! The decoders of syslog, lines, `_bulk` and OTLP.

use std::io::Write;

use roundhouse_formats::inputs::frames::{Framing, Splitter, split_datagram};
use roundhouse_formats::inputs::syslog::CategoryRule;
use roundhouse_formats::inputs::{Rejection, bulk, http, otlp};
use serde_json::{Value, json};

const LIMITS: bulk::Limits = bulk::Limits { document_bytes: 100, reply_bytes: 10_000 };

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn split(
    framing: Framing,
    mut bytes: &[u8],
    random: &mut fastrand::Rng,
) -> Result<Vec<Vec<u8>>, Rejection> {
    let (mut splitter, mut messages) = (Splitter::new(framing, 64), Vec::new());
    let mut keep = |message: &[u8]| messages.push(message.to_vec());
    while !bytes.is_empty() {
        let piece = &bytes[..random.usize(1..=bytes.len().min(40))];
        bytes = &bytes[splitter.feed(piece, &mut keep)?..];
    }
    splitter.finish(&mut keep).map(|()| messages)
}

fn keep(kept: &mut Vec<(String, String)>) -> impl FnMut(&[u8], &[u8]) -> Result<(), Rejection> {
    |category, message| {
        kept.push((
            String::from_utf8_lossy(category).into(),
            String::from_utf8_lossy(message).into(),
        ));
        Ok(())
    }
}

#[test]
fn messages_come_out_whole_however_they_are_framed_packed_and_cut() {
    for seed in 0..3000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let framing = random.choice([Framing::Lines, Framing::Syslog]).unwrap();
        let (mut bytes, mut messages) = (Vec::new(), Vec::new());
        for _ in 0..random.usize(..8) {
            let is_counted = framing == Framing::Syslog && random.bool();
            let letters = if is_counted { &b"1 <\xff\n\0"[..] } else { b"1 <\xff" };
            let mut message = b"<1>".to_vec();
            message
                .extend((0..random.usize(..=60)).map(|_| letters[random.usize(..letters.len())]));
            message.push(b'.');
            if is_counted {
                write!(bytes, "{} ", message.len()).unwrap();
            }
            bytes.extend(&message);
            if !is_counted {
                bytes.extend(random.choice(["\n", "\r\n"]).unwrap().bytes());
            }
            messages.push(message);
        }
        let bytes = if seed % 10 == 0 { gzip(&bytes) } else { bytes };
        assert_eq!(split(framing, &bytes, &mut random), Ok(messages), "{seed}");
    }
}

#[test]
fn where_a_stream_is_cut_never_changes_its_messages() {
    for seed in 0..5000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let bytes =
            Vec::from_iter((0..random.usize(..50)).map(|_| b"0129  <<\n\r\0a"[random.usize(..12)]));
        for framing in [Framing::Lines, Framing::Syslog] {
            let [first, second] = [(); 2].map(|()| split(framing, &bytes, &mut random).ok());
            assert_eq!(first, second, "{seed}");
        }
    }
}

#[test]
fn a_long_message_comes_in_pieces_and_costs_no_other() {
    for len in 60..200 {
        let mut random = fastrand::Rng::with_seed(len as u64);
        let long = String::from_iter("<1>9 <".chars().cycle().take(len));
        let expected =
            Vec::from_iter(long.as_bytes().chunks(64).chain([&b"<2>next"[..]]).map(Vec::from));
        for (framing, bytes) in [
            (Framing::Lines, format!("{long}\r\n<2>next")),
            (Framing::Syslog, format!("{long}\n7 <2>next")),
            (Framing::Syslog, format!("{len} {long}<2>next\n")),
        ] {
            assert_eq!(split(framing, bytes.as_bytes(), &mut random).unwrap(), expected, "{bytes}");
        }
    }
}

#[test]
fn limits_hold_after_gzip() {
    let is_too_large = |result| matches!(result, Err(Rejection::TooLarge { .. }));
    let bomb = gzip(&vec![b'x'; 1 << 20]);
    let mut unpacked = 0;
    Splitter::new(Framing::Lines, 64).feed(&bomb, &mut |piece| unpacked += piece.len()).unwrap();
    assert!((1..1 << 20).contains(&unpacked), "one step unpacks only a part");
    assert!(is_too_large(split_datagram(Framing::Syslog, &bomb, 64, &mut |_| {})));
    assert!(is_too_large(http::gunzip(&bomb, (1 << 20) - 1).map(drop)));
    assert!(http::gunzip(&bomb[..bomb.len() - 1], 1 << 20).is_err());
}

#[test]
fn a_syslog_header_of_either_rfc_gives_the_category() {
    let rule: CategoryRule = "{facility}.{severity} {host} {app}".parse().unwrap();
    for (message, category) in [
        ("<165>1 2024-01-31T10:00:00Z web1 nginx 12 - [a b=\"c\"] hi", "local4.notice web1 nginx"),
        ("<0>1 - - - - - -", "kern.emerg unknown unknown"),
        ("<38>Feb  5 10:00:00 web1 sshd[12]: hi", "auth.info web1 sshd"),
        ("<78>Feb 15 10:00:00 cron: hi", "cron.info unknown cron"),
        ("<14>2024-01-31T10:00:00+01:00 fe80::1 app: hi", "user.info fe80::1 app"),
        ("<14>just text", "user.info unknown unknown"),
        ("<192>app: no such priority", "user.notice unknown unknown"),
    ] {
        assert_eq!(
            rule.category(message.as_bytes(), &mut Vec::new()),
            category.as_bytes(),
            "{message}"
        );
    }
    assert!("{pid}".parse::<CategoryRule>().is_err());
}

#[test]
fn ndjson_skips_blank_lines_and_names_a_bad_one() {
    let mut kept = Vec::new();
    http::decode_ndjson("\u{feff}{\"a\": 1}\r\n\r\n[2]".as_bytes(), b"c", keep(&mut kept)).unwrap();
    assert_eq!(Vec::from_iter(kept.iter().map(|it| &*it.1)), ["{\"a\": 1}", "[2]"]);
    let refusal = http::decode_ndjson(b"1\n\n{\"a\":}\n", b"c", keep(&mut kept)).unwrap_err();
    assert_eq!(refusal.to_string(), "line 3 is not JSON: expected value at column 6");
}

#[test]
fn a_bad_bulk_item_fails_alone() {
    let body = r#"{"index":{}}
        {"a":1}
        {"delete":{"_index":"x","_id":"1"}}
        {"create":{"_index":"q\"","_id":7,"_type":"events"}}
        {"b":2}
        {"index":{}}
        {"c":
        {"update":{"_id":"1"}}
        {"doc":{}}"#;
    let mut kept = Vec::new();
    let reply = bulk::decode(body.as_bytes(), "web", LIMITS, keep(&mut kept)).unwrap().reply;
    assert_eq!(kept, [("web".into(), r#"{"a":1}"#.into()), ("q\"".into(), r#"{"b":2}"#.into())]);
    let reply: Value = serde_json::from_slice(&reply).unwrap();
    let items =
        reply["items"].as_array().unwrap().iter().flat_map(|item| item.as_object().unwrap());
    let statuses = Vec::from_iter(items.map(|(verb, item)| format!("{verb} {}", item["status"])));
    assert_eq!(statuses, ["index 201", "delete 400", "create 201", "index 400", "update 400"]);
    assert_eq!(
        (&reply["errors"], &reply["items"][2]["create"]["_id"]),
        (&json!(true), &json!("7"))
    );
    for bad in ["", "{\"index\":{}}\n", "{\"a\":1}\n{}\n"] {
        assert!(bulk::decode(bad.as_bytes(), "web", LIMITS, keep(&mut kept)).is_err(), "{bad}");
    }
}

fn otlp_sample() -> Vec<u8> {
    let pair = |key: &str, value: Value| json!({"key": key, "value": value});
    let values = json!([{"boolValue": true}, {"doubleValue": 1}, {"doubleValue": "NaN"}, {}]);
    let record = json!({
        "timeUnixNano": "1706695200000000042", "severityNumber": "SEVERITY_NUMBER_WARN2",
        "body": {"stringValue": "caf\u{e9} \"quoted\"\n"}, "traceId": "0AF7", "unknown": [1],
        "attributes": [
            pair("n", json!({"intValue": "-5"})),
            pair("list", json!({"arrayValue": {"values": values}})),
            pair("map", json!({"kvlistValue": {"values": [pair("b", json!({"bytesValue": "AAE="}))]}})),
        ],
    });
    let resource = json!({"attributes": [pair("service.name", json!({"stringValue": "shop"}))]});
    let request = json!({"resourceLogs": [
        {"scopeLogs": [{"scope": {"name": "db"}, "logRecords": [record]}], "resource": resource},
        {"scope_logs": [{"log_records": [{}]}]},
    ]});
    request.to_string().into()
}

#[test]
fn an_otlp_record_keeps_its_time_and_every_field() {
    let mut kept = Vec::new();
    otlp::decode(&otlp::to_protobuf(&otlp_sample()).unwrap(), keep(&mut kept)).unwrap();
    let expected = json!({
        "time": "2024-01-31T10:00:00.000000042Z", "severity_number": 14, "trace_id": "0af7",
        "body": "caf\u{e9} \"quoted\"\n", "scope": "db", "resource": {"service.name": "shop"},
        "attributes": {"n": -5, "list": [true, 1.0, "NaN", null], "map": {"b": "AAE="}},
    });
    assert_eq!(
        (&*kept[0].0, serde_json::from_str::<Value>(&kept[0].1).unwrap()),
        ("shop", expected)
    );
    assert_eq!(kept[1..], [("otlp".into(), "{}".into())]);
}

#[test]
fn damaged_otlp_is_refused_or_gives_json() {
    let (json, mut accepted) = (otlp_sample(), 0);
    let protobuf = otlp::to_protobuf(&json).unwrap();
    for seed in 0..20_000 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut bytes = if seed % 2 == 0 { protobuf.clone() } else { json.clone() };
        for _ in 0..random.usize(1..3) {
            let at = random.usize(..bytes.len());
            bytes[at] = random.u8(..);
        }
        let bytes = if seed % 2 == 0 { Ok(bytes) } else { otlp::to_protobuf(&bytes) };
        let check = |_: &[u8], message: &[u8]| {
            assert!(serde_json::from_slice::<Value>(message).is_ok(), "{seed}");
            Ok(())
        };
        accepted += usize::from(bytes.and_then(|bytes| otlp::decode(&bytes, check)).is_ok());
    }
    assert!((1000..19_000).contains(&accepted), "{accepted}");
}
