//! Transactions over spaces on different cores, side by side and through power cuts.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use fastrand::Rng;
use futures::future::{join, join_all};
use roundhouse_formats::iproto::request::{self, NamedRequest};
use roundhouse_formats::iproto::{Header, key, kind, split_frame, sql};
use roundhouse_formats::msgpack::{self, Pack, Value};
use roundhouse_formats::{Code, tuple};
use roundhouse_io::sim::{Machine, Plan, Stop};

use crate::count_up;
use crate::process::{Connection, Process};
use crate::rig::Script;
use crate::support::schema::{FIRST_USER_SPACE, Request, SPACES, call};
use crate::support::wire::tuples;
use crate::support::{OnFailure, seeds};

/// With four cores, each of these has another home.
const BANKS: [u32; 4] =
    [FIRST_USER_SPACE, FIRST_USER_SPACE + 1, FIRST_USER_SPACE + 2, FIRST_USER_SPACE + 3];
/// Holds how many transfers each teller has made, changed in the same transaction.
const RECEIPTS: u32 = FIRST_USER_SPACE + 5;
const ACCOUNTS: u32 = 3;
const OPENING_BALANCE: i64 = 100;
const TOTAL: i64 = OPENING_BALANCE * ACCOUNTS as i64 * BANKS.len() as i64;

const TRANSFER_IN_LUA: &str = "
    local from_bank, from, to_bank, to, amount, receipts, teller = ...
    box.begin()
    box.space[from_bank]:update(from, {{'-', 2, amount}})
    box.space[to_bank]:update(to, {{'+', 2, amount}})
    box.space[receipts]:update(teller, {{'+', 2, 1}})
    box.commit()";
const TOTAL_IN_LUA: &str = "
    local total = 0
    for _, bank in ipairs{...} do
        for _, account in box.space[bank]:pairs() do total = total + account[2] end
    end
    return total";
/// No transaction: only the absence of a yield keeps the read and the write together.
const COUNT_IN_LUA: &str = "
    local receipts, teller, bank = ...
    local count = box.space[receipts]:get(teller)[2]
    box.space[bank]:get(0)
    box.space[receipts]:replace{teller, count + 1, 0}";

#[derive(Clone, Copy, PartialEq)]
enum Teller {
    Stream,
    Sql,
    Lua,
    /// Those of this kind share one receipt, which they read and then write.
    Counter,
}

const TELLERS: [Teller; 8] = [
    Teller::Stream,
    Teller::Stream,
    Teller::Sql,
    Teller::Sql,
    Teller::Lua,
    Teller::Lua,
    Teller::Counter,
    Teller::Counter,
];

fn in_stream(frame: &[u8]) -> Vec<u8> {
    let (header, body) = Header::decode(split_frame(frame).unwrap().unwrap().0).unwrap();
    let mut content = Vec::new();
    content
        .pack_map(2)
        .pack_uint(key::KIND)
        .pack_uint(header.kind)
        .pack_uint(key::STREAM)
        .pack_uint(1)
        .pack_raw(body);
    Vec::new().pack_uint(content.len() as u64).pack_raw(&content).clone()
}

fn framed(kind: u64, write_body: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
    let mut frame = Vec::new();
    request::encode(kind, 0, &mut frame, write_body);
    frame
}

fn bare(kind: u64) -> Vec<u8> {
    in_stream(&framed(kind, |_| {}))
}

fn execute(text: &str) -> Vec<u8> {
    in_stream(&framed(kind::EXECUTE, |out| _ = out.pack_map(1).pack_uint(sql::TEXT).pack_str(text)))
}

fn eval(lua: &str, arguments: &Value) -> Vec<u8> {
    let body = NamedRequest { name: lua.as_bytes(), arguments: &msgpack::encode(arguments) };
    framed(kind::EVAL, |out| body.encode_body(key::EXPRESSION, out))
}

async fn ask(connection: &mut Connection<'_>, frame: &[u8]) -> Result<Vec<Value>, Code> {
    let reply = connection.exchange(frame).await;
    match reply.error() {
        Some(error) => Err(error.code()),
        None if reply.data.is_empty() => Ok(Vec::new()),
        None => Ok(tuples(&reply)),
    }
}

fn number(value: &Value) -> i64 {
    value.as_i64().unwrap()
}

/// Returns `None` after a conflict, which is the only error allowed.
async fn attempt<T>(
    connection: &mut Connection<'_>,
    steps: impl AsyncFnOnce(&mut Connection<'_>) -> Result<T, Code>,
) -> Option<T> {
    ask(connection, &bare(kind::BEGIN)).await.unwrap();
    let result = steps(connection).await;
    let end =
        ask(connection, &bare(if result.is_ok() { kind::COMMIT } else { kind::ROLLBACK })).await;
    result
        .and_then(|output| end.map(|_| output))
        .inspect_err(|code| assert_eq!(*code, Code::TRANSACTION_CONFLICT))
        .ok()
}

/// Returns whether the transfer was made.
async fn transfer(connection: &mut Connection<'_>, teller: usize, random: &mut Rng) -> bool {
    let mut account = || (BANKS[random.usize(..BANKS.len())], random.u32(..ACCOUNTS));
    let ((from_bank, from), (to_bank, to), amount) = (account(), account(), random.i64(1..50));
    let legs = [(from_bank, from, -amount), (to_bank, to, amount), (RECEIPTS, teller as u32, 1)];
    let lua = match TELLERS[teller] {
        Teller::Lua => {
            eval(TRANSFER_IN_LUA, &tuple![from_bank, from, to_bank, to, amount, RECEIPTS, teller])
        }
        Teller::Counter => eval(COUNT_IN_LUA, &tuple![RECEIPTS, receipt_of(teller), from_bank]),
        kind => {
            let steps = async |connection: &mut Connection<'_>| {
                for (space, id, change) in legs {
                    let write = if kind == Teller::Sql {
                        execute(&format!(
                            "UPDATE s{space} SET amount = amount + {change} WHERE id = {id}"
                        ))
                    } else {
                        let found = ask(
                            connection,
                            &in_stream(&Request::select(space, 0, tuple![id]).frame(0)),
                        )
                        .await?;
                        in_stream(
                            &Request::replace(space, tuple![id, number(&found[0][1]) + change, 0])
                                .frame(0),
                        )
                    };
                    ask(connection, &write).await?;
                }
                Ok(())
            };
            return attempt(connection, steps).await.is_some();
        }
    };
    ask(connection, &lua).await.unwrap();
    true
}

fn receipt_of(teller: usize) -> usize {
    if TELLERS[teller] == Teller::Counter { TELLERS.len() - 1 } else { teller }
}

async fn total(connection: &mut Connection<'_>, way: usize) -> Option<i64> {
    if way == 0 {
        return Some(number(
            &ask(connection, &eval(TOTAL_IN_LUA, &BANKS.into_iter().collect())).await.unwrap()[0],
        ));
    }
    let sum = async |connection: &mut Connection<'_>| {
        let mut total = 0;
        for bank in BANKS {
            let frame = if way == 1 {
                in_stream(&Request::scan(bank, 0).frame(0))
            } else {
                execute(&format!("SELECT 0, SUM(amount) FROM s{bank}"))
            };
            total += ask(connection, &frame).await?.iter().map(|row| number(&row[1])).sum::<i64>();
        }
        Ok(total)
    };
    attempt(connection, sum).await
}

async fn open_accounts(process: &Process<'_>) {
    let mut connection = process.connect();
    let field = |name: &str, kind: &str| {
        Value::Map(vec![("name".into(), name.into()), ("type".into(), kind.into())])
    };
    for space in BANKS.into_iter().chain([RECEIPTS]) {
        let format =
            tuple![field("ID", "unsigned"), field("AMOUNT", "integer"), field("NOTE", "integer")];
        let row = tuple![space, 1, format!("S{space}"), "memtx", 0, Value::Map(Vec::new()), format];
        let (count, amount) =
            if space == RECEIPTS { (TELLERS.len() as u32, 0) } else { (ACCOUNTS, OPENING_BALANCE) };
        let rows = (0..count).map(|id| Request::insert(space, tuple![id, amount, 0]));
        let index =
            Request::create_index(space, 0, if space % 2 == 0 { "tree" } else { "hash" }, true);
        for request in [Request::insert(SPACES, row), index].into_iter().chain(rows) {
            ask(&mut connection, &request.frame(0)).await.unwrap();
        }
    }
}

/// For each receipt, the transfers that were acknowledged, and those whose outcome is not known.
type Ledger = RefCell<[(i64, i64); TELLERS.len()]>;

async fn audit(process: &Process<'_>, ledger: &Ledger) {
    let mut connection = process.connect();
    assert_eq!(total(&mut connection, 1).await, Some(TOTAL));
    for row in ask(&mut connection, &Request::scan(RECEIPTS, 0).frame(0)).await.unwrap() {
        let (made, entry) = (number(&row[1]), &mut ledger.borrow_mut()[number(&row[0]) as usize]);
        assert!((entry.0..=entry.0 + entry.1).contains(&made), "receipt {row} for {entry:?}");
        *entry = (made, 0);
    }
}

async fn do_business(
    process: &Process<'_>,
    machine: &Machine,
    ledger: &Ledger,
    seed: u64,
    audits: &Cell<u64>,
) {
    let pause = async |random: &mut Rng| {
        // Now and then, long enough for borrowed spaces to go home.
        let micros = if random.u8(..12) == 0 { random.u64(..400_000) } else { random.u64(..500) };
        machine.io().sleep(Duration::from_micros(micros)).await;
    };
    let client = async |client: usize| {
        let (mut connection, mut random) =
            (process.connect(), Rng::with_seed(seed << 8 | client as u64));
        for _ in 0..12 {
            pause(&mut random).await;
            if client < TELLERS.len() {
                ledger.borrow_mut()[receipt_of(client)].1 += 1;
                let made = transfer(&mut connection, client, &mut random).await;
                let entry = &mut ledger.borrow_mut()[receipt_of(client)];
                *entry = (entry.0 + i64::from(made), entry.1 - 1);
            } else if client == TELLERS.len() {
                let note = Request::update(
                    BANKS[random.usize(..4)],
                    tuple![random.u32(..ACCOUNTS)],
                    tuple![tuple!["+", 2, 1]],
                );
                ask(&mut connection, &note.frame(0)).await.unwrap();
            } else if let Some(total) = total(&mut connection, client % 3).await {
                assert_eq!(total, TOTAL);
                audits.update(|audits| audits + 1);
            }
        }
    };
    let operator = async {
        let (mut connection, mut random) = (process.connect(), Rng::with_seed(seed));
        pause(&mut random).await;
        ask(&mut connection, &call("box.snapshot", &tuple![], 0)).await.unwrap();
    };
    join(join_all((0..TELLERS.len() + 4).map(client)), operator).await;
}

#[test]
fn transfers_conserve_the_total_at_every_read_and_through_power_cuts() {
    let seeds = seeds(40);
    count_up(seeds.start, |seed| {
        let _failure = OnFailure(format!("RIG_SEED={seed} RIG_ROUNDS=1"));
        let (machine, mut random) = (Machine::new(seed), Rng::with_seed(seed));
        let (ledger, audits) = (Ledger::default(), Cell::new(0));
        let settings = || Script { cores: 4, ..Script::default() }.settings("/data");
        assert!(matches!(
            Process::run(&machine, Plan::default(), settings(), open_accounts),
            Stop::Finished
        ));
        for plan in [
            Plan::stop_at(random.u64(100..500)),
            Plan::stop_at(random.u64(100..500)),
            Plan::default(),
        ] {
            machine.cut_power();
            let stop = Process::run_with_lua(&machine, plan, settings(), async |process| {
                audit(process, &ledger).await;
                do_business(process, &machine, &ledger, random.u64(..1 << 50), &audits).await;
                audit(process, &ledger).await;
            });
            assert!(matches!(stop, Stop::Finished | Stop::Interrupted), "{stop:?}");
        }
        assert!(
            audits.get() >= 12 && ledger.borrow().iter().map(|(made, _)| made).sum::<i64>() >= 48
        );
        seed + 1 < seeds.end
    });
}

fn random_request(random: &mut Rng) -> impl Fn(u32) -> Request + use<> {
    let (choice, index, iterator, limit) =
        (random.u8(..9), random.u32(..3), random.u32(..7), random.u32(..6));
    let [id, unique, group] = [random.u8(..12), random.u8(..16), random.u8(..3)];
    move |space| match choice {
        0 => Request::insert(space, tuple![id, unique, group]),
        1 => Request::replace(space, tuple![id, unique, group]),
        2 => Request {
            index: index % 2,
            ..Request::update(space, tuple![id], tuple![tuple!["=", 1, unique]])
        },
        3 => Request::upsert(space, tuple![id, unique, group], tuple![tuple!["+", 1, 1]]),
        4 | 5 => Request { index: index % 2, ..Request::delete(space, tuple![id]) },
        _ => Request {
            iterator,
            limit,
            ..Request::select(space, index, tuple![if index == 2 { group } else { id }])
        },
    }
}

#[test]
fn a_transaction_sees_what_plain_requests_would_and_no_one_else_does() {
    let (private, public) = (BANKS[1], BANKS[2]);
    let clients = async |process: &Process<'_>| {
        let (mut connection, mut random) = (process.connect(), Rng::with_seed(1));
        for space in [private, public] {
            let indexes =
                (0..3).map(|index| Request::create_index(space, index, "tree", index < 2));
            for request in
                [Request::create_space(space, &format!("s{space}"))].into_iter().chain(indexes)
            {
                ask(&mut connection, &request.frame(0)).await.unwrap();
            }
        }
        for _ in 0..300 {
            let before = ask(&mut connection, &Request::scan(private, 0).frame(0)).await;
            assert_eq!(before, ask(&mut connection, &Request::scan(public, 0).frame(0)).await);
            ask(&mut connection, &bare(kind::BEGIN)).await.unwrap();
            for _ in 0..random.u8(..25) {
                let request = random_request(&mut random);
                let expected = ask(&mut connection, &request(public).frame(0)).await;
                assert_eq!(
                    ask(&mut connection, &in_stream(&request(private).frame(0))).await,
                    expected
                );
            }
            assert_eq!(before, ask(&mut connection, &Request::scan(private, 0).frame(0)).await);
            ask(&mut connection, &bare(kind::COMMIT)).await.unwrap();
        }
    };
    let settings = Script { cores: 4, ..Script::default() }.settings("/data");
    assert!(matches!(
        Process::run(&Machine::new(1), Plan::default(), settings, clients),
        Stop::Finished
    ));
}

#[test]
fn an_abandoned_transaction_times_out() {
    let machine = Machine::new(2);
    let clients = async |process: &Process<'_>| {
        open_accounts(process).await;
        let mut connection = process.connect();
        let begin = framed(kind::BEGIN, |out| {
            _ = out.pack_map(1).pack_uint(key::TIMEOUT).pack_value(&0.25.into())
        });
        ask(&mut connection, &in_stream(&begin)).await.unwrap();
        ask(&mut connection, &in_stream(&Request::delete(BANKS[1], tuple![0]).frame(0)))
            .await
            .unwrap();
        machine.io().sleep(Duration::from_millis(300)).await;
        assert_eq!(ask(&mut connection, &bare(kind::COMMIT)).await, Err(Code::TRANSACTION_TIMEOUT));
        assert_eq!(total(&mut connection, 1).await, Some(TOTAL));
    };
    assert!(matches!(
        Process::run(&machine, Plan::default(), Script::default().settings("/data"), clients),
        Stop::Finished
    ));
}
