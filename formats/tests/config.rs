//! The configuration file.

use std::time::Duration;

use roundhouse_formats::config::{Address, Addresses, Config, CoreList, Size, Time, WalMode};
use roundhouse_formats::definition::{FieldType, KeyPart};

/// The example in the manual.
fn example() -> &'static str {
    let manual = include_str!("../../docs/configuration.md");
    manual.split_once("```toml\n").unwrap().1.split_once("```").unwrap().0
}

#[test]
fn the_example_reads_as_it_says() {
    let config = Config::parse(example()).unwrap();
    assert_eq!(config.cores, Some(CoreList(vec![0, 1, 2, 3])));
    assert_eq!((config.memory, config.wal_mode), (Some(Size(8 << 30)), Some(WalMode::Fsync)));
    assert_eq!(config.snapshot.interval, Time(Duration::from_secs(1800)));
    let people = &config.declarations.spaces[0];
    assert!(people.auto_increment);
    assert_eq!(
        people.indexes[2].parts[0],
        KeyPart { field: 2, kind: FieldType::Integer, nullable: true }
    );
    assert_eq!(Config::parse(&format!("\u{feff}{}", example().replace('\n', "\r\n"))), Ok(config));
    assert_eq!(Config::parse(""), Ok(Config::default()));
}

#[test]
fn values_read_alike_in_flags_and_in_the_file() {
    let config =
        Config::parse("listen = [3301, '[::1]:1', '/a']\nhttp = 'OFF'\ncores = [0, 0, '2-3']");
    let config = config.unwrap();
    let tcp = |address: &str| Address::Tcp(address.into());
    let listen = Addresses(vec![tcp("127.0.0.1:3301"), tcp("[::1]:1"), Address::Unix("/a".into())]);
    assert_eq!("3301, [::1]:1,unix/:/a".parse(), Ok(listen.clone()));
    assert_eq!((config.listen, config.http), (Some(listen), Some(Addresses(vec![]))));
    assert_eq!(config.cores, "0,0,2-3".parse().ok());
    assert_eq!("0.25".parse(), Ok(Time(Duration::from_millis(250))));
    assert_eq!("2 kb".parse(), Ok(Size(2000)));
}

#[test]
fn a_mistake_is_one_line_with_its_place_and_cause() {
    let index = "[[space]]\nname = 'a'\n[[space.index]]\nname = 'i'\n";
    for (text, line, cause) in [
        ("\nwalmode = 'none'", 2, "`walmode`; the nearest known key here is `wal_mode`"),
        ("[snapshot]\nintervall = 1", 2, "`interval`"),
        ("wal_mode = 'fast'", 1, "fsync, write or none"),
        ("memory = -1", 1, "not a size"),
        ("memory = '99999999 PiB'", 1, "not a size"),
        ("wal_fsync_delay = nan", 1, "not a time"),
        ("max_tuple_size = '257MiB'", 1, "256 MiB"),
        ("max_connections = 0", 1, "above 0"),
        ("cores = 4", 1, "a count or a CPU"),
        ("cores = '0-99999999999'", 1, "not a list of CPUs"),
        ("listen = 'localhost'", 1, "not an address"),
        ("listen = 70000", 1, "not an address"),
        ("[[space]]\nname = 'a'\n[[space]]\nname = 'a'", 4, "declared twice"),
        ("\n[[grant]]\nuser = 'a'\nrights = []", 2, "either space"),
        (&format!("{index}parts = ['id']"), 5, "no field `id`"),
        (&format!("{index}parts = [0]"), 5, "count from 1"),
        (&format!("{index}parts = [{{ field = 1, typ = 'string' }}]"), 5, "`type`"),
        (&format!("{index}parts = [1]\ntype = 'rtree'"), 6, "tree, hash"),
    ] {
        let error = Config::parse(text).unwrap_err();
        assert!(error.line == line && error.message.contains(cause), "{text}: {error}");
    }
}

#[test]
fn a_damaged_file_is_read_or_refused_in_one_line() {
    let mut rng = fastrand::Rng::with_seed(1);
    for _ in 0..2000 {
        let mut bytes = example().as_bytes().to_vec();
        let at = rng.usize(..bytes.len());
        bytes[at] = rng.u8(..);
        let text = String::from_utf8_lossy(&bytes);
        if let Err(error) = Config::parse(&text) {
            assert!(!error.message.is_empty() && !error.message.contains('\n'), "{text}");
            assert!(error.line <= text.lines().count() + 1, "{text}");
        }
    }
}
