use roundhouse_formats::definition::{FieldDef, FieldType, IndexDef, IndexKind, KeyPart, SpaceDef};
use roundhouse_formats::iproto::kind;
use roundhouse_formats::iproto::request::SpaceRequest;
use roundhouse_formats::msgpack::{Value, decode, encode};
use roundhouse_formats::tuple;
use roundhouse_spaces::data::Data;
use roundhouse_spaces::schema::{ids, rows};
use roundhouse_sql::Source;

use crate::Database;

#[test]
fn a_statement_changes_all_its_rows_or_none() {
    Database::new().check(
        "create table t (i int primary key, u int unique) => 1
        insert into t values (1, 1), (2, 2) => 2
        insert into t values (3, 3), (4, 1) => error 3
        update t set u = 7 => error 3
        update t set i = 5 => error 3
        update t set i = 3 - i => 2
        start transaction => 0
        insert into t select i + 10, u + 10 from t => 2
        insert into t values (5, 5), (5, 6) => error 3
        savepoint a => 0
        delete from t => 4
        savepoint b => 0
        rollback to a => 0
        release b => error 61
        drop table t => error 79
        commit => 0
        select * from t => [[1, 2], [2, 1], [11, 12], [12, 11]]",
    );
}

#[test]
fn a_table_that_fails_halfway_leaves_nothing() {
    let database = Database::new();
    let create = "create table t (i int primary key autoincrement, u int unique)";
    database.data.broken_space.set(ids::SPACE_SEQUENCE);
    assert_eq!(database.run(create), "error 40");
    assert!(database.data.schema().space_named("T").is_none());
    database.data.broken_space.set(0);
    for _ in 0..2 {
        assert_eq!(database.data.schema().sequences().count(), 0);
        database.check(&format!("{create} => 1\n truncate table t => 0\n drop table t => 1"));
    }
}

#[test]
fn spaces_made_without_sql_keep_their_other_fields() {
    let database = Database::new();
    let field = |name: &str, kind| FieldDef::new(name, kind, name != "id");
    let fields = vec![
        field("id", FieldType::Unsigned),
        field("a", FieldType::Any),
        field("b", FieldType::Integer),
    ];
    let space =
        SpaceDef { id: 512, name: "s".into(), owner: ids::ADMIN, fields, ..Default::default() };
    let parts = vec![KeyPart { field: 0, kind: FieldType::Unsigned, nullable: false }];
    let index = IndexDef { id: 0, name: "pk".into(), kind: IndexKind::Hash, unique: true, parts };
    let mut writes =
        vec![(ids::SPACE, rows::space(&space)), (ids::INDEX, rows::index(512, &index))];
    writes.push((512, encode(&tuple![0, tuple![1], 2, "extra"])));
    writes.extend((1..100).map(|id| (512, encode(&tuple![id]))));
    for (space, tuple) in &writes {
        let request = SpaceRequest { space: *space, tuple, ..Default::default() };
        database.data.write(kind::INSERT, &request, &mut Vec::new()).unwrap();
    }
    database.check(
        r#"update "s" set "b" = 5 where "id" < 2 => 2
        select * from "s" order by "id" limit 3 => [[0, [1], 5], [1, nil, 5], [2, nil, nil]]
        select sum("id"), max("id") from "s" => [[4950, 99]]
        select "id" from "s" where "id" in (3, 9, -1) order by 1 desc => [[9], [3]]
        select "id" from "s" order by "a" => error 171
        create table t (i int primary key) => 1"#,
    );
    let (key, mut found) = (&encode(&tuple![0]), Vec::new());
    let request = SpaceRequest { space: 512, key, limit: 1, ..Default::default() };
    database.data.select(&request, &mut found).unwrap();
    assert_eq!(decode(&found).unwrap(), tuple![0, tuple![1], 5, "extra"]);
}

#[test]
fn prepared_statements_belong_to_sessions_and_follow_the_schema() {
    let database = Database::new();
    database.check("create table t (i int primary key) => 1\n insert into t values (1) => 1");
    let text = "select *, :x from t where i = $2";
    let id = database.prepare(1, text).unwrap();
    let binds = tuple![Value::Map(vec![(":x".into(), 7.into())]), 1];
    let run = |session| database.execute(session, Source::Prepared(id), binds.clone());
    assert_eq!([run(1), run(2)], ["[[1, 7]]", "error 211"]);
    assert_eq!(database.prepare(2, text), Ok(id));
    database.run("drop table t");
    assert_eq!(run(1), "error 36");
    database.run("create table t (j int, i int primary key)");
    database.run("insert into t values (5, 1)");
    database.statements.unprepare(1, id).unwrap();
    assert!(database.statements.unprepare(1, id).is_err());
    assert_eq!([run(1), run(2)], ["error 211", "[[5, 1, 7]]"]);
    database.statements.end_session(2);
    assert_eq!(run(2), "error 211");
}

#[test]
fn indexes_bound_what_is_read() {
    let database = Database::new();
    database.run("create table t (i int primary key, a int, b int)");
    database.run("create index ab on t (a, b)");
    for i in 0..2000 {
        database.run(&format!("insert into t values ({i}, {}, {})", i % 50, i / 50));
    }
    for (query, expected, rows_max) in [
        ("i from t where i = 7", "[[7]]", 1),
        ("i from t where a = 3 and b in (2, 1)", "[[53], [103]]", 2),
        ("i from t where a = 3 and b > 38.5", "[[1953]]", 16),
        ("i from t where i between 100 and 101", "[[100], [101]]", 16),
        ("i from t order by a desc, b desc limit 1 offset 1", "[[1949]]", 2),
        ("max(b) from t where a = 9", "[[39]]", 1),
        ("count(*) from t", "[[2000]]", 0),
    ] {
        database.data.rows_read.set(0);
        assert_eq!(database.run(&format!("select {query}")), expected);
        assert!(database.data.rows_read.get() <= rows_max, "{query}");
    }
}

#[test]
fn an_index_never_changes_an_answer() {
    let (database, mut rng) = (Database::new(), fastrand::Rng::with_seed(1));
    database.run("create table t (i int primary key, a unsigned, b double, c scalar)");
    database.check("create index ab on t (a, b) => 1\n create index ca on t (c, a) => 1");
    let values = ["null", "0", "1", "2", "3", "-1", "1.5", "2.0", "'2'", "1e30", "-1e30"];
    for i in 0..300 {
        let [a, b, c] = [5, 8, 11].map(|end| values[rng.usize(..end)]);
        assert_eq!(database.run(&format!("insert into t values ({i}, {a}, {b}, {c})")), "1");
    }
    for _ in 0..2000 {
        let conditions = [(); 3].map(|()| {
            let column = rng.choice(["i", "a", "a", "b", "c"]).unwrap();
            let [x, y] = [(); 2].map(|()| rng.choice(values).unwrap());
            match rng.u8(..6) {
                0 => format!("{column} in ({x}, {y})"),
                1 => format!("{column} is null"),
                2 => format!("{column} = {x}"),
                _ => format!("{x} {} {column}", rng.choice(["<", "<=", ">", ">="]).unwrap()),
            }
        });
        let filter = conditions[..rng.usize(1..=3)].join(" and ");
        let order = rng.choice([
            "#i",
            "#a, #b, #i",
            "#b desc, #i desc",
            "#c desc, #a desc, #i desc",
            "#a, #i desc",
        ]);
        let [plain, hidden] = ["", "+"].map(|plus| order.unwrap().replace('#', plus));
        let indexed =
            database.run(&format!("select i from t where {filter} order by {plain} limit 90"));
        let scanned = database
            .run(&format!("select i from t where ({filter}) or false order by {hidden} limit 90"));
        assert!(
            indexed.starts_with('[') && indexed == scanned,
            "{filter} order by {plain}: {indexed}"
        );
    }
}

#[test]
fn what_is_missing_is_refused() {
    let database = Database::new();
    database.run("create table t (i int primary key)");
    for (text, named) in [
        ("select * from t left join t on true", "joins"),
        ("select * from t, t", "joins"),
        ("select 1 in (select 1)", "subqueries"),
        ("select 1 union select 2", "UNION"),
        ("select sum(i) over () from t", "window"),
        ("select i from t order by i nulls last", "NULLS"),
        ("delete from t limit 1", "LIMIT"),
        ("insert into t values (1) returning i", "RETURNING"),
        ("create view v as select 1", "views"),
        ("create table u (i int primary key default 1)", "DEFAULT"),
        ("create table u (i int primary key references t)", "foreign keys"),
        ("create index p on t (i) where i > 0", "WHERE"),
    ] {
        let error = database.prepare(1, text).unwrap_err();
        assert!(error.message().contains(named), "{text}: {error}");
    }
}

#[test]
fn answers_where_tarantool_is_wrong() {
    Database::new().check(
        "create table t (i int primary key autoincrement, u int unique) => 1
        insert into t values (1, 3.5) => error 171
        replace into t (u) values (1) => 1
        select 1 < 'a' => error 171
        select abs('a') => error 171
        select 1 << 63, 18446744073709551615 & 2 => [[9223372036854775808, 2]]
        \u{feff}select\r 0x10, x'10', /* note */ 2 -- note => [[16, [16], 2]]",
    );
}
