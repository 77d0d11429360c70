//! Where messages begin and end.

use std::time::Duration;

use crate::site::Site;

const TRACES: &[&str] = &["app.log", "--multiline-start", r"^\d"];

#[test]
fn half_a_line_waits_for_its_rest_across_a_restart() {
    let mut site = Site::new(&["app.log"]);
    site.append("app.log", "first\nsec");
    site.start();
    site.await_count(1);
    std::thread::sleep(Duration::from_millis(700));
    site.kill();
    site.run_once();
    assert!(site.log().contains("the last 3 bytes of"));
    site.append("app.log", "ond\n");
    site.finish_with(&["first", "second"]);
}

#[test]
fn a_long_line_arrives_whole_up_to_the_limit_and_in_pieces_beyond() {
    let mut site = Site::new(&["app.log"]);
    let (long, longest) = ("x".repeat(100_000), "y".repeat(1 << 20));
    site.append("app.log", format!("a\n{long}\nb\n{longest}\r\n{longest}z\nc\n"));
    site.finish_with(&["a", &long, "b", &longest, &longest, "z", "c"]);
}

#[test]
fn bytes_stay_bytes_without_a_bom_or_line_ends() {
    let mut site = Site::new(&["app.log"]);
    site.append("app.log", b"\xef\xbb");
    site.run_once();
    site.append("app.log", b"\xbfa\r\n\n\xff\0b\r\r\n\xef\xbb\xbfc\n");
    site.run_once();
    let found = Vec::from_iter(site.collector.state().messages.iter().map(|it| it.1.clone()));
    assert_eq!(found, [&b"a"[..], b"", b"\xff\0b\r", b"\xef\xbb\xbfc"]);
}

#[test]
fn an_encoding_is_converted() {
    let utf16 = |order: fn(u16) -> [u8; 2]| {
        "\u{feff}caf\u{e9}\r\n".encode_utf16().flat_map(order).collect()
    };
    let files: [(_, Vec<u8>); 3] = [
        ("utf-16", utf16(u16::to_le_bytes)),
        ("UTF-16", utf16(u16::to_be_bytes)),
        ("latin1", b"caf\xe9\n".into()),
    ];
    for (encoding, bytes) in files {
        let mut site = Site::new(&["app.log", "--encoding", encoding]);
        site.append("app.log", bytes);
        site.finish_with(&["caf\u{e9}"]);
    }
}

#[test]
fn a_stack_trace_that_ends_the_file_is_sent_after_a_pause() {
    for options in [TRACES, &["app.log", "--multiline-continue", r"^\s"]] {
        let mut site = Site::new(options);
        site.append("app.log", "1 fine\n2 failed\r\n  at a\r\n  at b\r\n3 unfini");
        site.start();
        site.finish_with(&["1 fine", "2 failed\n  at a\n  at b"]);
    }
}

#[test]
fn a_stack_trace_that_spans_rotations_is_one_message() {
    let mut site = Site::new(&[TRACES, &["--flush-after", "2s"]].concat());
    site.append("app.log", "1 fine\n2 failed\n  at a\n");
    site.start();
    site.await_count(1);
    site.rename("app.log", "app.log.1");
    site.append("app.log", "  at b\n");
    site.rename("app.log.1", "app.log.2");
    site.rename("app.log", "app.log.1");
    site.append("app.log", "  at c\n3 failed\n  at d\n");
    site.finish_with(&["1 fine", "2 failed\n  at a\n  at b\n  at c", "3 failed\n  at d"]);
}

#[test]
fn a_record_in_flight_keeps_its_bounds_and_number_through_a_crash() {
    let mut site = Site::new(TRACES);
    site.append("app.log.1", "1 failed\n  at a\n");
    site.append("app.log", "  at b\n2 failed\n");
    site.collector.state().is_down = true;
    site.start();
    std::thread::sleep(Duration::from_millis(800));
    let mut state = site.collector.state();
    (state.is_down, state.is_mute) = (false, true);
    drop(state);
    site.await_count(1);
    site.kill();
    site.gzip("app.log.1");
    site.append("app.log", "3 fine\n");
    site.collector.state().is_mute = false;
    site.finish_with(&["1 failed\n  at a\n  at b", "2 failed", "3 fine"]);
}
