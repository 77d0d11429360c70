//! Expiry, eviction, memcached and the 2011 protocol in the built binary.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::path::Path;

use roundhouse_formats::legacy::{self, kind};
use roundhouse_formats::memcached::{Header, opcode, status};
use roundhouse_formats::tuple;

use crate::support::fronts::*;
use crate::support::server::*;

const PORTS: [&str; 6] =
    ["--memcached", "127.0.0.1:0", "--legacy", "127.0.0.1:0", "--legacy-user", "admin"];

fn start(data: &Path, cores: usize, options: &[&str]) -> Server {
    Server::start(data, cores, &[&PORTS, options].concat())
}

fn lua(server: &Server, code: &str) -> String {
    let results = server.admin().eval(code, &tuple![]).unwrap();
    results.first().map_or(String::new(), ToString::to_string)
}

struct Talk(BufReader<TcpStream>);

impl Talk {
    fn to(server: &Server, protocol: &str) -> Self {
        let stream = TcpStream::connect(&server.addresses[protocol]).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        Self(BufReader::new(stream))
    }

    fn send(&mut self, bytes: &[u8]) {
        self.0.get_mut().write_all(bytes).unwrap();
    }

    fn take(&mut self, count: usize) -> Vec<u8> {
        let mut bytes = vec![0; count];
        self.0.read_exact(&mut bytes).map(|()| bytes).unwrap()
    }

    /// Sends text commands, and returns the lines of their replies with `|` between them.
    fn text(&mut self, commands: &str) -> String {
        self.send(format!("{commands}\r\nversion\r\n").as_bytes());
        let lines = (&mut self.0).lines().map(Result::unwrap);
        Vec::from_iter(lines.take_while(|line| !line.starts_with("VERSION"))).join("|")
    }

    fn stat(&mut self, name: &str) -> u64 {
        let (stats, start) = (self.text("stats"), format!("STAT {name} "));
        stats.split('|').find_map(|line| line.strip_prefix(&start)).unwrap().parse().unwrap()
    }

    fn status(&mut self, packet: &[u8]) -> u16 {
        self.send(packet);
        let header = Header::decode(&self.take(24).try_into().unwrap());
        self.take(header.body_bytes as usize);
        header.status
    }

    fn old(&mut self, request: &[u8]) -> Result<Vec<Vec<Vec<u8>>>, u32> {
        self.send(request);
        let header = legacy::Header::decode(&self.take(legacy::HEADER_BYTES)).unwrap();
        let asked = legacy::Header::decode(request).unwrap();
        assert_eq!((header.kind, header.id), (asked.kind, asked.id));
        old_tuples(&self.take(header.body_bytes as usize))
    }
}

fn set(key: impl std::fmt::Display, bytes: usize) -> String {
    format!("set {key} 0 0 {bytes}\r\n{}", "v".repeat(bytes))
}

#[test]
fn programs_never_see_an_expired_tuple() {
    for shards in [1, 3] {
        let (folder, mut command) = (scratch(), roundhouse());
        command.current_dir(folder.path()).env("ROUNDHOUSE_CORES", core_list(shards));
        command.args(["run", concat!(env!("CARGO_MANIFEST_DIR"), "/tests/binary/expiry.lua")]);
        assert_succeeds(command.output().unwrap());
    }
}

#[test]
fn a_full_cache_refuses_items_unless_it_evicts() {
    let data = scratch();
    let server = start(data.path(), 2, &["--memory", "8MiB"]);
    let mut talk = Talk::to(&server, "memcached");
    let refusal = (0..).map(|key| talk.text(&set(key, 50_000))).find(|reply| reply != "STORED");
    assert_eq!(refusal.unwrap(), "SERVER_ERROR out of memory storing object");
    assert!(talk.text("get 0").starts_with("VALUE 0") && talk.stat("evictions") == 0);
    server.stop();

    let server = start(data.path(), 2, &["--memory", "8MiB", "--memcached-evict"]);
    let mut talk = Talk::to(&server, "memcached");
    talk.text(&set("hot", 1000));
    for round in 0..200 {
        let sets = (0..100).map(|key| set(format!("{round}:{key}"), 1000) + "\r\n");
        let replies = talk.text(&(String::from_iter(sets) + "touch hot 0"));
        assert_eq!(replies, "STORED|".repeat(100) + "TOUCHED", "round {round}");
    }
    let kept = talk.stat("curr_items");
    assert!((4000..8400).contains(&kept) && talk.stat("evictions") >= 20_000 - kept, "{kept}");
    // A space that does not evict gets its room from those that do.
    lua(&server, "box.schema.space.create('kept'):create_index('id')");
    lua(&server, "for id = 1, 100 do box.space.kept:insert{id, ('x'):rep(1000)} end");
}

#[test]
fn a_delayed_flush_and_the_number_of_spaces_outlast_a_restart() {
    let (data, config) = (scratch(), tempfile::NamedTempFile::new().unwrap());
    let server = start(data.path(), 3, &[]);
    let counter = "set n 0 0 20\r\n18446744073709551615\r\nincr n 3\r\ndecr n 9";
    assert_eq!(Talk::to(&server, "memcached").text(counter), "STORED|2|0");
    assert_eq!(
        Talk::to(&server, "memcached").text("flush_all 3600\r\nget n"),
        "OK|VALUE n 0 1|0|END"
    );
    server.kill();

    std::fs::write(&config, "[memcached]\nspaces = 4\n").unwrap();
    let options = [&PORTS[..], &["--config", config.path().to_str().unwrap()]].concat();
    let refusal = Server::try_start(data.path(), 1, &options).err().unwrap();
    assert!(refusal.contains("in 18 spaces, which cannot become 4"), "{refusal}");

    let server = start(data.path(), 2, &[]);
    assert_eq!(Talk::to(&server, "memcached").text("get n\r\nflush_all 1"), "VALUE n 0 1|0|END|OK");
    server.kill();
    let server = start(data.path(), 1, &[]);
    let mut talk = Talk::to(&server, "memcached");
    wait_until("the flush is over", || {
        lua(&server, "return #box.space._schema:select('memcached_flush_ms')") == "0"
    });
    assert_eq!(talk.text("get n"), "END");
}

#[test]
fn bad_input_is_refused_and_the_connection_goes_on() {
    let data = scratch();
    let server = start(data.path(), 2, &[]);
    let mut talk = Talk::to(&server, "memcached");
    assert_eq!(talk.text(&set("k".repeat(250), 1 << 20)), "STORED");
    assert_eq!(talk.text(&format!("append {} 0 0 1\r\nx", "k".repeat(250))), "NOT_STORED");
    assert_eq!(talk.text(&set("k", 50 << 20)), "SERVER_ERROR object too large for cache");
    let hidden = format!("set {} 0 0 9\r\nflush_all", "k".repeat(251));
    assert_eq!(talk.text(&hidden), "CLIENT_ERROR bad command line format");
    assert_eq!(talk.text(&"get ".repeat(5 << 20)), "CLIENT_ERROR line too long");
    assert_eq!(talk.stat("curr_items"), 1);

    let mut talk = Talk::to(&server, "memcached");
    let large = vec![0; (1 << 20) + 1];
    assert_eq!(talk.status(&packet(opcode::SET, 0, [&[0; 8], b"k", &large])), status::TOO_LARGE);
    assert_eq!(talk.status(&packet(opcode::SET, 0, [&[0; 3], b"k", b"v"])), status::INVALID);
    assert_eq!(talk.status(&packet(opcode::GET, 0, [b"", &large[..251], b""])), status::INVALID);
    assert_eq!(talk.status(&packet(0x77, 0, [b"", b"k", &large])), status::UNKNOWN_COMMAND);
    assert_eq!(talk.status(&packet(opcode::NOOP, 0, [b""; 3])), status::OK);
    talk.send(b"not a packet");
    assert_eq!(talk.0.read(&mut [0]).unwrap(), 0);

    let mut talk = Talk::to(&server, "legacy");
    lua(&server, "box.schema.space.create('s', {id = 3}):create_index('id')");
    for (request, code) in [
        (old_request(99, 1, &[b"anything"]), 0x0a02),
        (old_request(kind::INSERT, 2, &[&words(&[3, 0, u32::MAX])]), 0x0202),
        (old_request(kind::SELECT, 3, &[b"ab"]), 0x0202),
        (old_insert(4, 3, &[b"odd"]), 0x2802),
        (old_insert(5, 3, &[b"four", &vec![0; 20 << 20]]), 0x2b02),
        (old_insert(6, 272, &[b"max_id", b"four"]), 0x3902),
        (old_select(7, 3, [0, 1], &[&[b"odd"]]), 0x2602),
        (old_select(8, 3, [0, 1], &[&[b"four", b"four"]]), 0x2f02),
        (old_request(kind::CALL, 9, &[&words(&[0]), &field(b"nothing"), &words(&[0])]), 0x3202),
    ] {
        assert_eq!(talk.old(&request), Err(code));
    }
    talk.send(&old_request(kind::PING, 10, &[]));
    assert_eq!(talk.take(12), old_request(kind::PING, 10, &[]));
}

#[test]
fn an_old_select_may_be_long_and_have_many_keys() {
    let data = scratch();
    let server = start(data.path(), 2, &[]);
    let fill = "local s = box.schema.space.create('s', {id = 1}) s:create_index('id')
        box.atomic(function() for id = 1, 20000 do s:insert{id, ('x'):rep(id % 60)} end end)";
    lua(&server, fill);
    let mut talk = Talk::to(&server, "legacy");
    let mut ids = |range, keys: &[&[&[u8]]]| {
        let tuples = talk.old(&old_select(1, 1, range, keys)).unwrap();
        Vec::from_iter(
            tuples.iter().map(|tuple| u32::from_le_bytes(tuple[0][..].try_into().unwrap())),
        )
    };
    assert!(ids([5, u32::MAX], &[&[]]).into_iter().eq(6..=20_000));
    assert!(ids([19_000, 3000], &[&[], &[]]).into_iter().eq((19_001..=20_000).chain(1..=2000)));
    let keys = Vec::from_iter((15_000..25_000u32).rev().map(u32::to_le_bytes));
    let keys = Vec::from_iter(keys.iter().map(|key| [&key[..]]));
    let keys = Vec::from_iter(keys.iter().map(|key| &key[..]));
    assert!(ids([1, u32::MAX], &keys).into_iter().eq((15_000..20_000).rev()));
    assert!(ids([0, 0], &keys).is_empty());
}

#[test]
fn triggers_and_read_only_hold_for_both_protocols() {
    let data = scratch();
    let server = start(data.path(), 3, &[]);
    let (mut talk, mut old) = (Talk::to(&server, "memcached"), Talk::to(&server, "legacy"));
    let program =
        "box.schema.space.create('s', {id = 1}):create_index('id', {parts = {1, 'string'}})
        fired = 0
        for name, space in pairs(box.space) do
            if name == 's' or tostring(name):find('^memcached') then
                space:on_replace(function(_, new)
                    assert(not new or new[2] ~= 'bad', 'not\\nthat') fired = fired + 1
                end)
            end
        end";
    lua(&server, program);
    let commands = "set a 0 0 1\r\n1\r\nincr a 2\r\nget a\r\nset b 0 0 1 noreply\r\n2\r\ndelete b";
    assert_eq!(talk.text(commands), "STORED|3|VALUE a 0 1|3|END|DELETED");
    let refused = talk.text("set a 0 0 3\r\nbad\r\nget a");
    assert!(refused.starts_with("SERVER_ERROR") && refused.ends_with("not that|VALUE a 0 1|3|END"));
    assert_eq!(old.old(&old_insert(1, 1, &[b"k", b"good"])), Ok(vec![]));
    assert_eq!(old.old(&old_insert(2, 1, &[b"k", b"bad"])), Err(0x3302));
    assert_eq!(lua(&server, "return fired"), "5");

    lua(&server, "box.cfg{read_only = true}");
    for write in ["delete a", "flush_all"] {
        assert!(talk.text(write).starts_with("SERVER_ERROR Cannot write"), "{write}");
    }
    assert_eq!(talk.text("get a"), "VALUE a 0 1|3|END");
    assert_eq!(old.old(&old_insert(3, 1, &[b"k", b"later"])), Err(0x0102));
}

#[test]
fn a_replica_hides_what_has_expired_and_leaves_deleting_to_its_leader() {
    let data = [scratch(), scratch()];
    let leader = start(data[0].path(), 1, &[]);
    let replica = start(data[1].path(), 2, &["--replica-of", &leader.address]);
    let [mut first, mut second] = [&leader, &replica].map(|it| Talk::to(it, "memcached"));
    first.text("set brief 0 1 1\r\nb\r\nset lasting 0 0 1\r\nl");
    lua(&leader, "box.cfg{read_only = true}");
    let wanted = "VALUE lasting 0 1|l|END";
    wait_until("one is left to see", || second.text("get brief lasting") == wanted);
    assert!(second.text("delete lasting").starts_with("SERVER_ERROR"));
    let write = old_insert(1, 512, &[b"key", b"value"]);
    assert_eq!(Talk::to(&replica, "legacy").old(&write), Err(0x0102));
    let later = second.stat("time") + 2;
    wait_until("it could have deleted", || second.stat("time") >= later);
    assert_eq!(second.stat("reclaimed"), 0);

    lua(&leader, "box.cfg{read_only = false}");
    wait_until("the leader's delete arrives", || second.stat("curr_items") == 1);
}

#[test]
fn a_client_that_does_not_read_is_paused() {
    let data = scratch();
    let server = start(data.path(), 3, &[]);
    let (mut talk, mut other) = (Talk::to(&server, "memcached"), Talk::to(&server, "memcached"));
    (0..10).for_each(|key| assert_eq!(talk.text(&set(key, 500_000)), "STORED"));
    talk.send("get 0 1 2 3 4 5 6 7 8 9\r\n".repeat(1000).as_bytes());
    wait_until("some are answered", || other.stat("get_hits") > 0);
    (0..50).for_each(|_| assert!(other.stat("get_hits") < 200));
    for key in (0..10).cycle().take(300) {
        assert_eq!(talk.take(18), format!("VALUE {key} 0 500000\r\n").as_bytes());
        talk.take(500_002 + if key == 9 { 5 } else { 0 });
    }
}

#[test]
fn a_port_with_no_login_needs_allowed_networks_and_a_user() {
    let data = scratch();
    for flag in ["--memcached", "--legacy"] {
        let refusal = Server::try_start(data.path(), 1, &[flag, "0.0.0.0:0"]).err().unwrap();
        assert!(refusal.contains("has no login"), "{refusal}");
    }
    let server =
        Server::start(data.path(), 1, &["--legacy", "127.0.0.1:0", "--legacy-user", "ann"]);
    let mut said = Vec::new();
    Talk::to(&server, "legacy").0.read_to_end(&mut said).unwrap();
    assert!(String::from_utf8_lossy(&said).contains("'ann' of the 2011 protocol does not exist"));
}
