//! memcached's items and the 2011 protocol, through power cuts, expiry and slow readers.

use std::cell::RefCell;
use std::time::Duration;

use fastrand::Rng;
use futures::future::{join, join_all};
use roundhouse_formats::config::{Declarations, ItemSpaces};
use roundhouse_formats::iproto::{kind, request, sql};
use roundhouse_formats::legacy;
use roundhouse_formats::memcached::item::space_number;
use roundhouse_formats::msgpack::Pack;
use roundhouse_formats::tuple;
use roundhouse_io::sim::{Machine, Plan, Stop};
use roundhouse_server::Front;

use crate::count_up;
use crate::process::{Connection, Process};
use crate::rig::{DATA, Script};
use crate::support::fronts::{old_insert, old_tuples};
use crate::support::schema::{ADMIN, FIRST_USER_SPACE, call};
use crate::support::{OnFailure, seeds};

const SPACES: u32 = 5;
const WRITERS: usize = 3;
const KEYS: usize = 12;
const TTL: Duration = Duration::from_secs(1);

pub fn memcached() -> Front {
    Front::memcached(256 << 10)
}

pub fn legacy() -> Front {
    Front::Legacy("admin".into())
}

pub async fn make_item_spaces(process: &Process<'_>) {
    let items = Some(ItemSpaces { count: None, usual_count: SPACES, evict: false });
    let declare = async move |core: std::rc::Rc<roundhouse_store::Core>| {
        let steps = core.catalog().schema.steps(&Declarations { items, ..Default::default() });
        for step in steps.unwrap() {
            core.write_schema(ADMIN, &step).await.unwrap();
        }
        Ok(())
    };
    process.on_first_core(declare).await;
}

impl Connection<'_> {
    async fn line(&mut self) -> String {
        let mut line = Vec::new();
        while !line.ends_with(b"\r\n") {
            line.extend(self.take(1).await);
        }
        String::from_utf8(line).unwrap().trim_end().into()
    }

    /// The keys and values that answer a text retrieval.
    async fn values(&mut self) -> Vec<(String, String)> {
        let mut values = Vec::new();
        while let ["VALUE", key, _, bytes] = self.line().await.split(' ').collect::<Vec<_>>()[..] {
            let value = self.take(bytes.parse::<usize>().unwrap() + 2).await;
            values.push((key.into(), String::from_utf8(value).unwrap().trim_end().into()));
        }
        values
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Write {
    Set,
    /// With the time when it was sent.
    SetBriefly(Duration),
    Delete,
}

/// One client writes a key. Each value is the number of its write.
#[derive(Clone, Debug)]
struct Key {
    writes: Vec<Write>,
    /// The last write that some client has been told of.
    known: usize,
}

impl Key {
    /// Takes note of a read that was sent when `known` was as given, and has returned at `now`.
    fn observe(&mut self, known: usize, value: Option<usize>, now: Duration) {
        let explains = |&at: &usize| match (self.writes[at], value) {
            (Write::Delete, None) => true,
            (Write::SetBriefly(sent), None) => sent + TTL <= now + Duration::from_millis(1),
            (Write::Set | Write::SetBriefly(_), Some(value)) => value == at,
            _ => false,
        };
        let at = (known..self.writes.len()).find(explains);
        self.known = self.known.max(at.unwrap_or_else(|| panic!("{value:?} at {now:?}: {self:?}")));
    }
}

struct Cache {
    machine: Machine,
    keys: RefCell<Vec<Key>>,
}

impl Cache {
    fn new(seed: u64) -> Self {
        let keys = vec![Key { writes: vec![Write::Delete], known: 0 }; KEYS].into();
        let cache = Self { machine: Machine::new(seed), keys };
        assert!(cache.live(1, Plan::default(), make_item_spaces));
        cache
    }

    /// Returns whether it ran to its end.
    fn live(&self, cores: usize, plan: Plan, clients: impl AsyncFnOnce(&Process<'_>)) -> bool {
        let settings = Script { cores, ..Script::default() }.settings(DATA);
        match Process::run(&self.machine, plan, settings, clients) {
            Stop::Finished => true,
            Stop::Interrupted => false,
            other => panic!("{other:?}"),
        }
    }

    fn plan(&self, key: usize, write: Write) -> usize {
        let writes = &mut self.keys.borrow_mut()[key].writes;
        writes.push(write);
        writes.len() - 1
    }

    fn acknowledge(&self, key: usize, write: usize) {
        let known = &mut self.keys.borrow_mut()[key].known;
        *known = write.max(*known);
    }

    async fn pause(&self, random: &mut Rng) {
        let longest = if random.u8(..4) == 0 { 900_000 } else { 300 };
        self.machine.io().sleep(Duration::from_micros(random.u64(..longest))).await;
    }

    /// Some writes are `noreply`, and a later reply vouches for those.
    async fn write(&self, process: &Process<'_>, writer: usize, mut random: Rng) {
        let mut connection = process.connect_to(memcached());
        for _ in 0..8 {
            let (mut commands, mut sent) = (String::new(), Vec::new());
            for left in (0..random.u8(1..6)).rev() {
                let key = writer + WRITERS * random.usize(..KEYS / WRITERS);
                let write = [Write::Set, Write::SetBriefly(self.machine.now()), Write::Delete];
                let (write, is_quiet) = (write[random.usize(..3)], left > 0 && random.bool());
                let (number, end) = (self.plan(key, write), if is_quiet { " noreply" } else { "" });
                let seconds = if write == Write::Set { 0 } else { TTL.as_secs() };
                commands += &match write {
                    Write::Delete => format!("delete {key}{end}\r\n"),
                    _ => format!("set {key} 0 {seconds} 4{end}\r\n{number:04}\r\n"),
                };
                sent.push((key, number, write, is_quiet));
            }
            connection.send(commands.as_bytes());
            for answered in sent.split_inclusive(|(.., is_quiet)| !is_quiet) {
                let (line, (.., write, _)) = (connection.line().await, answered.last().unwrap());
                assert_eq!(line == "STORED", *write != Write::Delete, "{line}");
                answered.iter().for_each(|&(key, number, ..)| self.acknowledge(key, number));
            }
            self.pause(&mut random).await;
        }
    }

    async fn write_as_of_2011(&self, process: &Process<'_>, writer: usize, mut random: Rng) {
        let mut connection = process.connect_to(legacy());
        for _ in 0..8 {
            let key = writer + WRITERS * random.usize(..KEYS / WRITERS);
            let (number, name) = (self.plan(key, Write::Set), key.to_string());
            let space = FIRST_USER_SPACE + space_number(name.as_bytes(), SPACES);
            connection.send(&old_insert(
                7,
                space,
                &[name.as_bytes(), number.to_string().as_bytes()],
            ));
            let header =
                legacy::Header::decode(&connection.take(legacy::HEADER_BYTES).await).unwrap();
            assert_eq!(old_tuples(&connection.take(header.body_bytes as usize).await), Ok(vec![]));
            self.acknowledge(key, number);
            self.pause(&mut random).await;
        }
    }

    /// Returns how many keys have a value.
    async fn read_all(&self, connection: &mut Connection<'_>) -> usize {
        let known = Vec::from_iter(self.keys.borrow().iter().map(|key| key.known));
        let names = Vec::from_iter((0..KEYS).map(|key| key.to_string()));
        connection.send(format!("get {}\r\n", names.join(" ")).as_bytes());
        let values = connection.values().await;
        for ((key, known), name) in self.keys.borrow_mut().iter_mut().zip(known).zip(names) {
            let value = values.iter().find(|(found, _)| *found == name);
            key.observe(known, value.map(|(_, value)| value.parse().unwrap()), self.machine.now());
        }
        values.len()
    }

    fn work(&self, cores: usize, plan: Plan, mut random: Rng) -> bool {
        self.live(cores, plan, async |process| {
            let [first, second, third, mut own] = std::array::from_fn(|_| random.fork());
            let writers = join_all([self.write(process, 0, first), self.write(process, 1, second)]);
            let reader = async {
                let (mut connection, mut admin) =
                    (process.connect_to(memcached()), process.connect());
                for round in 0..16 {
                    self.read_all(&mut connection).await;
                    if round == 8 {
                        assert_eq!(
                            admin.exchange(&call("box.snapshot", &tuple![], 0)).await.error(),
                            None
                        );
                    }
                    self.pause(&mut own).await;
                }
            };
            join(join(writers, self.write_as_of_2011(process, 2, third)), reader).await;
        })
    }

    /// What was brief is gone by then, and not only hidden.
    fn verify(&self, cores: usize) {
        assert!(self.live(cores, Plan::default(), async |process| {
            let mut connection = process.connect_to(memcached());
            self.read_all(&mut connection).await;
            self.machine.io().sleep(3 * TTL).await;
            let wanted = format!("STAT curr_items {}", self.read_all(&mut connection).await);
            connection.send(b"stats\r\n");
            let stats = String::from_utf8(connection.finish().await).unwrap();
            assert!(stats.lines().any(|line| line == wanted), "{wanted}, in {stats}");
        }));
    }
}

#[test]
fn a_power_cut_at_every_step_loses_no_item_and_takes_back_no_read() {
    count_up(0, |step| {
        let (_failure, cache) = (OnFailure(format!("step {step}")), Cache::new(1));
        let has_finished = cache.work(2, Plan::stop_at(step), Rng::with_seed(1));
        cache.machine.cut_power();
        cache.verify(1 + step as usize % 3);
        !has_finished
    });
}

#[test]
fn seeded_schedules_lose_no_item() {
    let seeds = seeds(150);
    count_up(seeds.start, |seed| {
        let _failure = OnFailure(format!("RIG_SEED={seed} RIG_ROUNDS=1"));
        let (cache, mut random) = (Cache::new(seed), Rng::with_seed(seed));
        for _ in 0..3 {
            cache.work(random.usize(1..=4), Plan::stop_at(random.u64(..200)), random.fork());
            cache.machine.cut_power();
        }
        cache.verify(random.usize(1..=4));
        seed + 1 < seeds.end
    });
}

/// Replies from one core fill the backlog while those before them are still due from another, and
/// SQL keeps taking the spaces to the first core.
#[test]
fn large_replies_from_many_cores_arrive_in_order() {
    let seeds = seeds(12);
    count_up(seeds.start, |seed| {
        let _failure = OnFailure(format!("RIG_SEED={seed} RIG_ROUNDS=1"));
        let (cache, mut random) = (Cache::new(seed), Rng::with_seed(seed));
        let value =
            |key: usize| key.to_string().repeat(if key.is_multiple_of(3) { 10 } else { 100_000 });
        assert!(cache.live(random.usize(2..=4), Plan::default(), async |process| {
            let mut connection = process.connect_to(memcached());
            let keys = Vec::from_iter((0..150).map(|_| random.usize(..KEYS)));
            let set = |key| format!("set {key} 0 0 {}\r\n{}\r\n", value(key).len(), value(key));
            let gets = keys.chunks(10).map(|keys| {
                let names = Vec::from_iter(keys.iter().map(usize::to_string));
                format!("touch {} 0 noreply\r\nget {}\r\n", keys[0], names.join(" "))
            });
            connection.send(String::from_iter((0..KEYS).map(set).chain(gets)).as_bytes());
            let read = async {
                for _ in 0..KEYS {
                    assert_eq!(connection.line().await, "STORED");
                }
                for keys in keys.chunks(10) {
                    cache.machine.io().sleep(Duration::from_millis(40)).await;
                    let wanted = keys.iter().map(|&key| (key.to_string(), value(key)));
                    assert!(connection.values().await.into_iter().eq(wanted));
                }
            };
            let borrow = async {
                let mut admin = process.connect();
                for _ in 0..10 {
                    let count =
                        format!("SELECT COUNT(*) FROM \"memcached_{}\"", random.u32(..SPACES));
                    assert_eq!(admin.exchange(&statement(&count)).await.error(), None);
                    cache.machine.io().sleep(Duration::from_millis(random.u64(..120))).await;
                }
            };
            join(read, borrow).await;
        }));
        seed + 1 < seeds.end
    });
}

fn statement(text: &str) -> Vec<u8> {
    let mut frame = Vec::new();
    request::encode(kind::EXECUTE, 0, &mut frame, |out| {
        _ = out.pack_map(1).pack_uint(sql::TEXT).pack_str(text)
    });
    frame
}
