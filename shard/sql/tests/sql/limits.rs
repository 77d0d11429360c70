use roundhouse_formats::Code;

use crate::Database;

#[test]
fn the_largest_statements_fit_a_small_stack() {
    let nests = [
        ("(", ")"),
        ("abs(", ")"),
        ("- ", ""),
        ("not ", ""),
        ("cast(", " as int)"),
        ("case when true then ", " end"),
        ("1 in (", ")"),
        ("trim(", ")"),
        ("", " + 1"),
        ("", " is null"),
        ("", " || 'a'"),
        ("", " like 'a'"),
        ("", ".a"),
        ("", " = 1 or true"),
    ];
    let run = move || {
        let database = Database::new();
        for (open, close) in nests {
            for depth in [10, 14, 29, 31, 195, 660, 990, 5000, 30_000] {
                for (core, tail) in [("1", ""), ("a", ".1 ("), ("1 +", "")] {
                    let outcome = database.run(&format!(
                        "select {}{core}{}{tail}",
                        open.repeat(depth),
                        close.repeat(depth)
                    ));
                    assert!(depth < 200 || outcome.starts_with("error"), "{open}{close} {depth}");
                }
            }
        }
        assert_eq!(database.run(&format!("select 1{}", " + 1".repeat(195))), "[[196]]");
        assert_eq!(
            database.run(&format!("select {}1{}", "abs(".repeat(25), ")".repeat(25))),
            "[[1]]"
        );
        assert_eq!(database.run(&format!("select 2 in ({}2)", "1, ".repeat(20_000))), "[[true]]");
    };
    // A quarter of the stack is left to whatever calls SQL.
    std::thread::Builder::new().stack_size(768 << 10).spawn(run).unwrap().join().unwrap();
}

#[test]
fn memory_is_bounded() {
    let database = Database::new();
    assert_eq!(database.run(&format!("select '{}'", "a".repeat(1 << 20))), "error 191");
    assert_eq!(database.run("select zeroblob(100000000000)"), "error 159");
    assert_eq!(database.run(&format!("select {}1", "zeroblob(16000000), ".repeat(9))), "error 159");
    let prepare =
        |number| database.prepare(1, &format!("select {number} -- {}", "a".repeat(200_000)));
    let refusal = (0..1000).find_map(|number| prepare(number).err());
    assert_eq!(refusal.unwrap().code(), Code::SQL_PREPARE);
    database.statements.end_session(1);
    assert!(prepare(1000).is_ok());
}

#[test]
fn no_text_causes_a_panic() {
    let words = "select from t where i s ( ( ) ) , , . * + - || ? :a $1 $ @ ' \" 'é' x'f' 0x 1 1e 2.5 null \
        in not is like escape case when then end cast as int trim both max( substr( group by order limit ; ::";
    let words: Vec<_> = words.split(' ').collect();
    let (database, mut rng) = (Database::new(), fastrand::Rng::with_seed(1));
    database.run("create table t (i int primary key, s text)");
    database.run("insert into t values (1, 'a')");
    let answered = (0..50_000).filter(|_| {
        let text: Vec<_> = (0..rng.usize(1..8)).map(|_| words[rng.usize(..words.len())]).collect();
        database.run(&format!("select {} from t", text.join(" "))).starts_with('[')
    });
    assert!(answered.count() > 1000);
}
