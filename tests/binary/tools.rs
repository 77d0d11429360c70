//! The operator's commands, and the stored folder of each format version.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::{Output, Stdio};

use roundhouse_formats::msgpack::Value;
use roundhouse_formats::tuple;
use roundhouse_spaces::schema::ids;
use serde_json::{Value as Json, json};

use crate::support::schema::*;
use crate::support::server::{Server, assert_succeeds, roundhouse, run, scratch, stored_files};

const TREE: u32 = 512;
const HASH: u32 = 513;

fn send(server: &Server, requests: impl IntoIterator<Item = Request>) -> Vec<Value> {
    let mut client = server.admin();
    requests.into_iter().flat_map(|request| client.exchange(&request.frame(0)).unwrap()).collect()
}

fn odd_tuple() -> Value {
    let map = Value::Map(vec![(1.into(), f64::NAN.into())]);
    let tagged = Value::Map(vec![("$bin".into(), 1.0.into())]);
    tuple![7, vec![0u8, 255], Value::Ext(9, vec![1]), map, tagged]
}

/// Two generations of snapshots, and then a log with every kind of entry.
fn write_sample(data: &Path) {
    let server = Server::start(data, 2, &[]);
    create_space(&mut server.admin(), TREE, "tree");
    create_space(&mut server.admin(), HASH, "hash");
    let append = |tag: u32| Request::insert(TREE, tuple![Value::Nil, tag]);
    send(
        &server,
        [
            Request::create_index(TREE, 1, "tree", true),
            Request::insert(SEQUENCES, tuple![1, ADMIN, "ids", 1, 1, 1000, 1, 0, false]),
            Request::insert(SPACE_SEQUENCES, tuple![TREE, 1, false, 0, ""]),
            append(10),
            Request::insert(HASH, tuple![1]),
        ],
    );
    assert_succeeds(run("snapshot", data, None));
    send(&server, [append(20), append(30)]);
    assert_succeeds(run("snapshot", data, None));
    create_space(&mut server.admin(), 514, "tree");
    send(
        &server,
        [
            Request::delete(INDEXES, tuple![514, 0]),
            Request::delete(SPACES, tuple![514]),
            Request::truncate(HASH),
            Request::insert(HASH, odd_tuple()),
            Request::delete(TREE, tuple![1]),
            append(10),
            append(50),
        ],
    );
    server.stop();
}

fn assert_holds_sample(data: &Path) {
    assert_succeeds(run("check", data, None));
    let server = Server::start(data, 3, &[]);
    let by_tag = [tuple![4, 10], tuple![2, 20], tuple![3, 30], tuple![5, 50]];
    assert_eq!(send(&server, [Request::scan(TREE, 1)]), by_tag);
    assert_eq!(
        format!("{:?}", send(&server, [Request::scan(HASH, 0)])),
        format!("{:?}", [odd_tuple()])
    );
    assert_eq!(send(&server, [Request::insert(TREE, tuple![Value::Nil, 0])]), [tuple![6, 0]]);
    create_space(&mut server.admin(), 514, "tree");
    server.stop();
    assert_succeeds(run("check", data, None));
}

fn copy_format_1(to: &Path) {
    let stored = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/data/format-1");
    for (path, bytes) in stored_files(&stored) {
        fs::create_dir_all(to.join(&path).parent().unwrap()).unwrap();
        fs::write(to.join(path), bytes).unwrap();
    }
}

fn lines(output: Output) -> Vec<Json> {
    let text = String::from_utf8(output.stdout).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn command(arguments: &[&str], data: &Path) -> Output {
    roundhouse().args(arguments).arg("--data").arg(data).output().unwrap()
}

fn file_of(record: &Json) -> PathBuf {
    record["file"].as_str().unwrap().into()
}

/// Flips a byte in the frame that holds `record`.
fn spoil(record: &Json) {
    let mut bytes = fs::read(file_of(record)).unwrap();
    bytes[record["offset"].as_u64().unwrap() as usize + 20] ^= 1;
    fs::write(file_of(record), bytes).unwrap();
}

fn last(records: &[Json], kind: &str, tuple: Json) -> Json {
    records
        .iter()
        .rfind(|record| record["type"] == kind && record["tuple"] == tuple)
        .unwrap()
        .clone()
}

/// Damages a copy of the sample, and passes the report and the salvaged folder to `judge`.
fn salvage(damage: impl FnOnce(&Path, &[Json]), judge: impl FnOnce(&Json, &Path)) {
    let scratch = scratch();
    let [data, saved] = ["data", "saved"].map(|name| scratch.path().join(name));
    copy_format_1(&data);
    damage(&data, &lines(run("inspect", &data, None)));
    let before = stored_files(&data);
    let checked = run("check", &data, None);
    assert!(
        !checked.status.success() && String::from_utf8_lossy(&checked.stderr).contains("--salvage")
    );
    let output = command(&["check", "--json", "--salvage", saved.to_str().unwrap()], &data);
    assert!(output.status.success(), "{output:?}");
    assert!(stored_files(&data) == before);
    judge(&lines(output)[0], &saved);
}

fn space_in<'a>(report: &'a Json, name: &str) -> &'a Json {
    report["spaces"].as_array().unwrap().iter().find(|space| space["name"] == name).unwrap()
}

/// `SAMPLE_FOLDER` keeps the folder, which is how those in `tests/data` are made.
#[test]
fn a_new_sample_is_read_back() {
    let scratch = scratch();
    write_sample(scratch.path());
    if let Some(kept) = std::env::var_os("SAMPLE_FOLDER").map(PathBuf::from) {
        for (path, bytes) in stored_files(scratch.path()) {
            fs::create_dir_all(kept.join(&path).parent().unwrap()).unwrap();
            fs::write(kept.join(path), bytes).unwrap();
        }
    }
    assert_holds_sample(scratch.path());
}

#[test]
fn format_1_is_still_read_and_status_describes_it() {
    let data = scratch();
    copy_format_1(data.path());
    let verdict = &lines(command(&["check", "--json"], data.path()))[0];
    assert_eq!((&verdict["spaces"], &verdict["tuples"]), (&json!(2), &json!(5)));
    let server = Server::start(data.path(), 2, &[]);
    let status = &lines(command(&["status", "--json"], data.path()))[0];
    assert_eq!(space_in(status, "space512")["tuples"], 4);
    server.stop();
    assert!(!run("status", data.path(), None).status.success());
    assert_holds_sample(data.path());
}

#[test]
fn inspect_prints_every_kind_of_record_and_hides_passwords() {
    let data = scratch();
    copy_format_1(data.path());
    let records = lines(run("inspect", data.path(), None));
    for kind in
        "manifest snapshot chunk tuple segment batch put delete define truncate drop sequence"
            .split(' ')
    {
        assert!(records.iter().any(|record| record["type"] == kind), "{kind}");
    }
    let odd = json!([7, {"$bin": "00ff"}, {"$ext": [9, "01"]}, {"$map": [[1, {"$f64": "NaN"}]]}, {"$map": [["$bin", 1.0]]}]);
    let odd = last(&records, "put", odd);
    let has_hash =
        |records: &[Json]| records.iter().any(|record| record["tuple"][4]["chap-sha1"].is_string());
    assert!(!has_hash(&records));
    assert!(has_hash(&lines(command(&["inspect", "--show-password-hashes"], data.path()))));

    records
        .iter()
        .filter(|record| record["type"] == "snapshot" && record["space"] == ids::USER)
        .for_each(spoil);
    spoil(&odd);
    assert!(!has_hash(&lines(run("inspect", data.path(), None))));
    let one_file = lines(run("inspect", data.path(), Some(&file_of(&odd))));
    let bad = one_file.iter().position(|record| record["type"] == "unreadable").unwrap();
    assert_eq!(one_file[bad]["offset"], odd["offset"]);
    assert_eq!(one_file[bad + 1]["type"], "batch");

    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut unread = roundhouse();
    assert_succeeds(
        unread.arg("inspect").arg(data.path()).stdout(Stdio::from(writer)).output().unwrap(),
    );
}

#[test]
fn salvage_falls_back_to_the_older_snapshot_and_loses_nothing() {
    let judge = |report: &Json, saved: &Path| {
        assert_eq!(report["complete"], true, "{report}");
        assert_holds_sample(saved);
    };
    salvage(|_, records| spoil(&last(records, "tuple", json!([3, 30]))), judge);
    salvage(
        |_, records| fs::remove_file(file_of(&last(records, "tuple", json!([3, 30])))).unwrap(),
        judge,
    );
}

#[test]
fn salvage_needs_no_manifest() {
    salvage(
        |data, _| fs::remove_file(data.join("manifest")).unwrap(),
        |report, saved| {
            assert_eq!(report["ends_unknown"], true);
            assert_holds_sample(saved);
        },
    );
}

#[test]
fn salvage_reads_past_a_lost_delete_and_sets_the_duplicate_aside() {
    let lost = std::cell::RefCell::new(Json::Null);
    let damage = |_: &Path, records: &[Json]| {
        let delete = records.iter().find(|record| record["key"] == json!([1])).unwrap();
        spoil(delete);
        lost.replace(delete["number"].clone());
    };
    salvage(damage, |report, saved| {
        let (space, lost) = (space_in(report, "space512"), lost.take());
        assert_eq!(space["lost_changes"], json!([[lost, lost]]));
        assert_eq!(space["set_aside"][0]["tuple"], json!([4, 10]));
        let found = send(&Server::start(saved, 1, &[]), [Request::scan(TREE, 0)]);
        assert_eq!(found, [tuple![1, 10], tuple![2, 20], tuple![3, 30], tuple![5, 50]]);
    });
}

#[test]
fn salvage_serves_a_space_whose_definition_is_lost() {
    let damage = |_: &Path, records: &[Json]| {
        let definitions =
            |record: &&Json| record["type"] == "snapshot" && record["space"] == SPACES;
        records
            .iter()
            .filter(definitions)
            .for_each(|record| fs::remove_file(file_of(record)).unwrap());
        let created = |record: &&Json| record["space"] == SPACES && record["tuple"][0] == TREE;
        records.iter().filter(created).filter(|record| record["type"] == "put").for_each(spoil);
    };
    salvage(damage, |report, saved| {
        assert_eq!(space_in(report, "salvaged_512")["tuples"], 4);
        assert_holds_sample(saved);
    });
}

#[test]
fn check_goes_on_past_the_first_damage_in_a_log() {
    let data = scratch();
    copy_format_1(data.path());
    let records = lines(run("inspect", data.path(), None));
    let spoiled = [json!([3, 30]), json!([5, 50])].map(|tuple| last(&records, "put", tuple));
    spoiled.iter().for_each(spoil);
    let verdict = &lines(command(&["check", "--json"], data.path()))[0];
    let offsets: Vec<_> =
        verdict["damage"].as_array().unwrap().iter().map(|found| &found["offset"]).collect();
    assert_eq!(offsets, spoiled.each_ref().map(|record| &record["offset"]));
}
