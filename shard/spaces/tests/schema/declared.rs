use roundhouse_formats::Result;
use roundhouse_formats::config::Config;
use roundhouse_formats::definition::FieldType;
use roundhouse_formats::msgpack::decode;
use roundhouse_spaces::schema::{Right, RowWrite};

use crate::store::Store;

const FILE: &str = r#"
    [[space]]
    name = "people"
    format = [{ name = "id", type = "unsigned" }, { name = "tag", type = "string" }]
    [[space.index]]
    name = "primary"
    parts = ["id"]
    auto_increment = true
    [[space.index]]
    name = "tag"
    parts = ["tag"]
    [[space.index]]
    name = "both"
    parts = ["tag", 1]

    [[space]]
    name = "cache"
    id = 512

    [[grant]]
    user = "app"
    rights = ["read", "write"]
    space = "people"
"#;

impl Store {
    fn steps(&self, file: &str) -> Result<Vec<RowWrite>> {
        self.schema.steps(&Config::parse(file).unwrap().declarations)
    }

    fn take(&mut self, steps: &[RowWrite]) {
        for step in steps {
            match step {
                RowWrite::Replace(space, row) => self.put(*space, decode(row).unwrap()),
                RowWrite::Delete(space, key) => self.delete(*space, decode(key).unwrap()).unwrap(),
            };
        }
    }

    /// Follows the file, checking that a crash before any write leads to the same schema.
    fn follow(&mut self, file: &str) {
        let (before, steps) = (self.clone(), self.steps(file).unwrap());
        self.take(&steps);
        assert_eq!(self.steps(file), Ok(vec![]));
        for cut in 0..steps.len() {
            let mut crashed = before.clone();
            crashed.take(&steps[..cut]);
            crashed.schema = crashed.reloaded(0);
            crashed.take(&crashed.steps(file).unwrap());
            assert!(crashed.schema == self.schema, "a crash before write {cut}");
        }
    }
}

#[test]
fn declarations_are_created_then_altered() {
    let mut store = Store::new();
    store.follow(FILE);
    let people = store.schema.space_named("people").unwrap().clone();
    let app = store.schema.user_named("app").unwrap().id;
    assert_eq!((people.id, people.indexes.len()), (513, 3));
    let sequence = store.schema.sequence(people.auto_increment.unwrap().sequence).unwrap();
    assert_eq!(store.schema.check_sequence(app, sequence), Ok(()));
    assert_eq!(store.schema.check_space(app, &people, Right::READ | Right::WRITE), Ok(()));

    store.follow(&FILE.replace("\"string\"", "\"boolean\"").replace(", \"write\"", ""));
    let people = store.schema.space_named("people").unwrap();
    assert_eq!(people.indexes[2].parts[0].kind, FieldType::Boolean);
    assert!(store.schema.check_space(app, people, Right::WRITE).is_err());

    store.follow(&FILE.replace("unsigned", "uuid").replace("auto_increment = true", ""));
    let people = store.schema.space_named("people").unwrap();
    assert_eq!((people.indexes[0].parts[0].kind, people.auto_increment), (FieldType::Uuid, None));
}

#[test]
fn nothing_that_holds_data_is_dropped() {
    let mut store = Store::new();
    store.follow(FILE);
    assert_eq!(store.steps(""), Ok(vec![]));
    assert_eq!(store.steps("[[space]]\nname = 'people'"), Ok(vec![]));
    for (from, to, cause) in [
        ("id = 512", "temporary = true", "would lose its tuples"),
        ("id = 512", "id = 600", "exists with the id 512"),
        ("\"cache\"", "\"renamed\"", "belongs to space 'cache'"),
        ("space = \"people\"", "space = \"peeple\"", "no space 'peeple'"),
    ] {
        let error = store.steps(&FILE.replace(from, to)).unwrap_err();
        assert!(error.message().contains(cause), "{error}");
    }
}
