//! memcached's `flush_all`, which truncates the items' spaces now or at a time that is stored.

use std::rc::Rc;
use std::time::Duration;

use roundhouse_formats::memcached::item::FLUSH_SETTING;
use roundhouse_formats::msgpack::encode;
use roundhouse_formats::{Result, tuple};
use roundhouse_io::Fault;
use roundhouse_spaces::schema::{RowWrite, ids};

use crate::Core;

const LOOK_EVERY: Duration = Duration::from_millis(100);

impl Core {
    /// On the first core. It takes the place of any flush that is waiting for its time.
    pub async fn flush_items(self: &Rc<Self>, at_ms: u64) -> Result<()> {
        if at_ms > self.shared.now_ms() {
            let row = encode(&tuple![FLUSH_SETTING, at_ms]);
            return self.write_schema(ids::ADMIN, &RowWrite::Replace(ids::SCHEMA, row)).await;
        }
        for id in self.catalog().schema.item_spaces().into_iter().flatten() {
            let row = encode(&tuple![id, self.shared.now_ms() / 1000]);
            self.write_schema(ids::ADMIN, &RowWrite::Replace(ids::TRUNCATE, row)).await?;
        }
        let key = encode(&tuple![FLUSH_SETTING]);
        self.write_schema(ids::ADMIN, &RowWrite::Delete(ids::SCHEMA, key)).await
    }

    /// A flush that fails, as on a read-only server, stays due.
    pub(crate) async fn flush_items_if_due(self: &Rc<Self>) {
        if self.catalog().schema.item_flush_ms().is_some_and(|at| at <= self.shared.now_ms()) {
            drop(self.flush_items(0).await);
        }
    }

    pub(crate) async fn flush_items_when_due(self: Rc<Self>) -> Result<(), Fault> {
        loop {
            self.until(|state| state.catalog.schema.item_flush_ms()).await;
            self.io.sleep(LOOK_EVERY).await;
            self.flush_items_if_due().await;
        }
    }
}
