//! The schema as all cores share it, with where each space lives.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use foldhash::HashMap;
use roundhouse_formats::definition::{SpaceDef, is_system_space};
use roundhouse_formats::iproto::Header;
use roundhouse_formats::iproto::reply::ReplyTo;
use roundhouse_formats::{Result, refuse};
use roundhouse_spaces::Sequence;
use roundhouse_spaces::schema::{Right, Schema};

use crate::core::FIRST;
use crate::{Core, Role, Shared};

/// Immutable once published.
#[derive(Clone)]
pub struct Catalog {
    pub schema: Schema,
    pub version: u32,
    cores: usize,
    is_read_only: bool,
    role: Arc<Role>,
    /// A space's home is fixed until it is dropped or the server restarts, which keeps one
    /// connection's requests to it in order.
    pinned: HashMap<u32, usize>,
    pub(crate) sequences: HashMap<u32, Arc<Sequence>>,
}

impl Catalog {
    pub(crate) fn builtin(shared: &Shared) -> Self {
        Self::new(Schema::builtin(), 1, shared)
    }

    pub(crate) fn new(schema: Schema, version: u32, shared: &Shared) -> Self {
        let mut catalog = Self {
            schema: schema.clone(),
            version,
            cores: shared.settings.cores,
            is_read_only: false,
            role: shared.role.clone(),
            pinned: HashMap::default(),
            sequences: HashMap::default(),
        };
        schema.spaces().for_each(|def| catalog.place(def));
        catalog
    }

    /// Chooses the home of a space that has none yet.
    pub(crate) fn place(&mut self, def: &SpaceDef) {
        match def.core {
            Some(core) => self.pinned.insert(def.id, core as usize % self.cores),
            None => self.pinned.remove(&def.id),
        };
    }

    #[inline]
    pub fn home(&self, space: u32) -> usize {
        match self.pinned.get(&space) {
            Some(&core) => core,
            None if is_system_space(space) => FIRST,
            None => space as usize % self.cores,
        }
    }

    pub(crate) fn sequence_of(&self, def: &SpaceDef) -> Option<Arc<Sequence>> {
        self.sequences.get(&def.auto_increment?.sequence).cloned()
    }

    /// `view` is the system view through which the space is read.
    #[inline]
    pub(crate) fn check_read(&self, user: u32, def: &SpaceDef, view: Option<u32>) -> Result<()> {
        self.schema.check_space(
            user,
            view.and_then(|view| self.schema.space(view)).map_or(def, |view| view),
            Right::READ,
        )
    }

    #[inline]
    pub(crate) fn check_write(&self, user: u32, def: &SpaceDef) -> Result<()> {
        self.schema.check_space(user, def, Right::WRITE)?;
        self.check_writable(def)?;
        self.schema.check_auto_increment(user, def)
    }

    #[inline]
    pub(crate) fn check_writable(&self, def: &SpaceDef) -> Result<()> {
        if self.is_read_only && !def.temporary {
            refuse!(READONLY, "Cannot write to '{}': the server is read-only", def.name);
        }
        if def.temporary { Ok(()) } else { self.role.check() }
    }

    #[inline]
    pub fn reply_to(&self, header: &Header) -> ReplyTo {
        ReplyTo { sync: header.sync, schema_version: self.version }
    }

    /// A client may know a newer version than this core, from another core's reply.
    #[inline]
    pub fn check_version(&self, header: &Header, shared: &Shared) -> Result<()> {
        let (given, own) = (header.schema_version, u64::from(self.version));
        if given != 0
            && given != own
            && !(own..=shared.schema_version.load(Ordering::SeqCst).into()).contains(&given)
        {
            refuse!(
                WRONG_SCHEMA_VERSION,
                "Wrong schema version, current: {own}, in request: {given}"
            );
        }
        Ok(())
    }
}

impl Core {
    /// On the first core. Returns once every core obeys.
    pub async fn set_read_only(&self, is_read_only: bool) {
        let _exclusive = self.schema_lock.lock().await;
        if self.catalog().is_read_only != is_read_only {
            self.publish(Catalog { is_read_only, ..Catalog::clone(&self.catalog()) }).await;
        }
    }

    /// Returns once every core has `catalog`.
    pub(crate) async fn publish(&self, catalog: Catalog) {
        let catalog = Arc::new(catalog);
        self.shared.schema_version.store(catalog.version, Ordering::SeqCst);
        self.call_all(async move |core| core.state.borrow_mut().catalog = catalog).await;
    }
}
