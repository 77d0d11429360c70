//! The entry point: prepared statements, and the cache of plans by their text.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use foldhash::{HashMap, HashSet};
use roundhouse_formats::{Code, Error, Result, refuse};
use roundhouse_spaces::data::Data;

use crate::Source;
use crate::limits::{CACHED_BYTES_MAX, PREPARED_BYTES_MAX};
use crate::plan::Plan;
use crate::run::{self, Savepoints, Scratch, reply};

/// What it takes to note that a session holds a statement.
const HOLD_BYTES: usize = 32;

/// All the SQL state of a server. No borrow lasts across a call to [`Data`], so other statements
/// may run while one waits. After an error, `out` is as it was.
#[derive(Default)]
pub struct Statements {
    prepared: RefCell<Registry>,
    cache: RefCell<Cache>,
    savepoints: Savepoints,
    scratch: Cell<Option<Box<Scratch>>>,
}

/// Plans for one version of the schema. It starts over when it is full.
#[derive(Default)]
struct Cache {
    schema_version: u32,
    plans: HashMap<Box<[u8]>, Rc<Plan>>,
    bytes: usize,
}

/// Sessions that prepare the same text share one statement.
#[derive(Default)]
struct Registry {
    statements: HashMap<u32, Prepared>,
    ids: HashMap<Rc<[u8]>, u32>,
    sessions: HashMap<u64, HashSet<u32>>,
    last_id: u32,
    bytes: usize,
}

struct Prepared {
    text: Rc<[u8]>,
    plan: Rc<Plan>,
    schema_version: u32,
    holders: usize,
}

impl Statements {
    /// Appends the body of the reply. `binds` is an array, in which a named value is a map of one
    /// pair.
    pub fn execute(
        &self,
        data: &dyn Data,
        session: u64,
        statement: Source<'_>,
        binds: &[u8],
        out: &mut Vec<u8>,
    ) -> Result<()> {
        let plan = match statement {
            Source::Text(text) => self.cached(data, text)?,
            Source::Prepared(id) => self.current(data, session, id)?,
        };
        let (start, mut scratch) = (out.len(), self.scratch.take().unwrap_or_default());
        let outcome =
            run::execute(&plan, data, (&self.savepoints, session), binds, &mut scratch, out);
        self.scratch.set(Some(scratch).filter(|scratch| scratch.is_worth_keeping()));
        outcome.inspect_err(|_| out.truncate(start))
    }

    /// Appends the body of the reply, which holds the statement's id.
    pub fn prepare(
        &self,
        data: &dyn Data,
        session: u64,
        text: &[u8],
        out: &mut Vec<u8>,
    ) -> Result<()> {
        let schema_version = data.schema_version();
        let plan = self.cached(data, text)?;
        let id = self.prepared.borrow_mut().hold(session, text, &plan, schema_version)?;
        reply::pack_prepared(id, &plan, out);
        Ok(())
    }

    pub fn unprepare(&self, session: u64, id: u32) -> Result<()> {
        let mut registry = self.prepared.borrow_mut();
        if !registry.sessions.get_mut(&session).is_some_and(|held| held.remove(&id)) {
            return Err(unknown_statement(id));
        }
        registry.release(id);
        Ok(())
    }

    pub fn end_session(&self, session: u64) {
        let mut registry = self.prepared.borrow_mut();
        for id in registry.sessions.remove(&session).unwrap_or_default() {
            registry.release(id);
        }
        self.savepoints.end_session(session);
    }

    fn cached(&self, data: &dyn Data, text: &[u8]) -> Result<Rc<Plan>> {
        let schema_version = data.schema_version();
        if let cache = self.cache.borrow()
            && cache.schema_version == schema_version
            && let Some(plan) = cache.plans.get(text)
        {
            return Ok(plan.clone());
        }
        let plan = Rc::new(Plan::new(text, &data.schema())?);
        if plan.bytes <= CACHED_BYTES_MAX / 16 {
            let mut cache = self.cache.borrow_mut();
            if cache.schema_version != schema_version || cache.bytes + plan.bytes > CACHED_BYTES_MAX
            {
                *cache = Cache { schema_version, ..Cache::default() };
            }
            cache.bytes += plan.bytes;
            cache.plans.insert(text.into(), plan.clone());
        }
        Ok(plan)
    }

    /// The plan of a prepared statement, made again if the schema has changed.
    #[inline]
    fn current(&self, data: &dyn Data, session: u64, id: u32) -> Result<Rc<Plan>> {
        let schema_version = data.schema_version();
        let text = {
            let registry = self.prepared.borrow();
            if !registry.is_held(session, id) {
                return Err(unknown_statement(id));
            }
            let statement = &registry.statements[&id];
            if statement.schema_version == schema_version {
                return Ok(statement.plan.clone());
            }
            statement.text.clone()
        };
        let plan = self.cached(data, &text)?;
        let Registry { statements, bytes, .. } = &mut *self.prepared.borrow_mut();
        if let Some(statement) = statements.get_mut(&id) {
            *bytes = within_limit(*bytes - statement.plan.bytes + plan.bytes)?;
            (statement.plan, statement.schema_version) = (plan.clone(), schema_version);
        }
        Ok(plan)
    }
}

impl Registry {
    #[inline]
    fn is_held(&self, session: u64, id: u32) -> bool {
        self.sessions.get(&session).is_some_and(|held| held.contains(&id))
    }

    fn hold(
        &mut self,
        session: u64,
        text: &[u8],
        plan: &Rc<Plan>,
        schema_version: u32,
    ) -> Result<u32> {
        let known = self.ids.get(text).copied();
        if let Some(id) = known.filter(|id| self.is_held(session, *id)) {
            return Ok(id);
        }
        self.bytes = within_limit(self.bytes + HOLD_BYTES + known.map_or(plan.bytes, |_| 0))?;
        let id = known.unwrap_or_else(|| self.free_id());
        let statement = self.statements.entry(id).or_insert_with(|| Prepared {
            text: text.into(),
            plan: plan.clone(),
            schema_version,
            holders: 0,
        });
        statement.holders += 1;
        self.ids.insert(statement.text.clone(), id);
        self.sessions.entry(session).or_default().insert(id);
        Ok(id)
    }

    fn free_id(&mut self) -> u32 {
        loop {
            self.last_id = self.last_id.checked_add(1).unwrap_or(1);
            if !self.statements.contains_key(&self.last_id) {
                return self.last_id;
            }
        }
    }

    fn release(&mut self, id: u32) {
        let statement = self.statements.get_mut(&id).expect("a statement outlives its holders");
        statement.holders -= 1;
        self.bytes -= HOLD_BYTES;
        if statement.holders == 0 {
            self.bytes -= statement.plan.bytes;
            self.ids.remove(&statement.text);
            self.statements.remove(&id);
        }
    }
}

fn within_limit(bytes: usize) -> Result<usize> {
    if bytes > PREPARED_BYTES_MAX {
        refuse!(
            SQL_PREPARE,
            "Prepared statements would take over {PREPARED_BYTES_MAX} bytes: unprepare some"
        );
    }
    Ok(bytes)
}

#[cold]
fn unknown_statement(id: u32) -> Error {
    Code::WRONG_QUERY_ID.because(format!("This session has no prepared statement {id}"))
}
