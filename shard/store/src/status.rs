//! A description of the running store.

use roundhouse_formats::definition::is_system_space;
use roundhouse_formats::msgpack::Value;
use roundhouse_io::folder::{Kind, listed_files};

use crate::Core;
use crate::placement::Place;

fn map<const N: usize>(pairs: [(&str, Value); N]) -> Value {
    Value::Map(pairs.into_iter().map(|(name, value)| (name.into(), value)).collect())
}

impl Core {
    /// Named values that cover all cores.
    pub async fn status(&self) -> Vec<(&'static str, Value)> {
        let (cores, spaces): (Vec<_>, Vec<_>) =
            self.call_all(async |core| core.own_status().await).await.into_iter().unzip();
        let mut spaces = spaces.concat();
        spaces.sort_by_key(|(id, _)| *id);
        let manifest = self.shared.folder.manifest().await;
        let bytes_of = |wanted| {
            listed_files(&manifest)
                .filter(|(kind, ..)| *kind == wanted)
                .map(|(.., bytes)| bytes)
                .sum::<u64>()
        };
        let memory = &self.shared.limits.memory;
        vec![
            ("schema_version", self.catalog().version.into()),
            ("memory_used", memory.used().into()),
            ("memory_limit", memory.limit().into()),
            ("wal_bytes", bytes_of(Kind::Segment).into()),
            ("snapshot_bytes", bytes_of(Kind::Snapshot).into()),
            ("cores", cores.into()),
            ("spaces", spaces.into_iter().map(|(_, space)| space).collect()),
        ]
    }

    async fn own_status(&self) -> (Value, Vec<(u32, Value)>) {
        let (core, spaces) = {
            let state = &mut *self.state.borrow_mut();
            let here = state
                .places
                .values_mut()
                .filter_map(Place::space)
                .filter(|space| !is_system_space(space.def().id));
            let spaces = here.map(|space| {
                let described = map([
                    ("id", space.def().id.into()),
                    ("name", space.def().name.as_str().into()),
                    ("core", self.id().into()),
                    ("tuples", space.count().into()),
                    ("tuple_bytes", space.tuple_bytes().into()),
                    ("memory_bytes", space.memory_bytes().into()),
                ]);
                (space.def().id, described)
            });
            let core = map([
                ("core", self.id().into()),
                ("requests", state.requests_served.into()),
                ("wal_batches", state.log.writer.committed().position().into()),
                ("wal_written_bytes", state.log.writer.written_bytes().into()),
                ("slice_max_us", (self.slice_max.take().as_micros() as u64).into()),
            ]);
            (core, spaces.collect())
        };
        self.settled().await;
        (core, spaces)
    }
}
