//! Turns the source's changes into writes to the target.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use roundhouse_formats::definition::is_system_space;
use roundhouse_formats::iproto::kind;
use roundhouse_formats::iproto::replication::SYNCHRONOUS_ROLLBACK;
use roundhouse_formats::iproto::request::SpaceRequest;
use roundhouse_formats::msgpack::{Reader, Value, decode, encode};
use roundhouse_formats::stored::change::SequenceState;
use roundhouse_formats::{Code, tuple};
use roundhouse_spaces::Sequence;
use roundhouse_spaces::schema::{
    Schema,
    ids::{SEQUENCE, SEQUENCE_DATA},
};

use crate::filter::{Filter, describe, is_sql_space, key_of, number};
use crate::plan::rehearse;
use crate::progress::Progress;
use crate::target::{Target, schema_of};

pub struct Changes {
    target: Target,
    filter: Filter,
    /// The target's, read when first needed after a change to it.
    schema: Option<Schema>,
    /// Sequences that were set since the last commit. Setting one cannot be part of a transaction
    /// on the target, so only its last value is written, after the commit.
    sequences: BTreeMap<u32, Sequence>,
}

impl Changes {
    pub fn new(target: Target, filter: Filter) -> Self {
        Self { target, filter, schema: None, sequences: BTreeMap::new() }
    }

    pub fn apply(&mut self, row_kind: u64, body: &[u8], progress: &Progress) -> Result<()> {
        match row_kind {
            kind::INSERT..=kind::DELETE | kind::UPSERT => {}
            SYNCHRONOUS_ROLLBACK => {
                bail!("the source took back transactions that were copied already")
            }
            _ => return Ok(()),
        }
        let request = SpaceRequest::decode(row_kind, body)?;
        if is_system_space(request.space) {
            return self.apply_system_row(row_kind, request, progress);
        }
        if !self.filter.takes_tuples(request.space) {
            return Ok(());
        }
        if matches!(row_kind, kind::INSERT | kind::REPLACE) {
            self.move_sequence_past(&request);
        }
        self.target.change(row_kind, request.space, body)
    }

    pub fn commit(&mut self) -> Result<()> {
        self.target.commit()?;
        for (id, sequence) in std::mem::take(&mut self.sequences) {
            let value = sequence.state().value;
            let (key, tuple) = (&encode(&tuple![id]), &encode(&tuple![id, value.unwrap_or(0)]));
            let request = SpaceRequest { space: SEQUENCE_DATA, key, tuple, ..Default::default() };
            let request_kind = if value.is_some() { kind::REPLACE } else { kind::DELETE };
            let written = self.target.change_schema(request_kind, &request)?;
            written.with_context(|| format!("the target refused to set sequence {id}"))?;
        }
        Ok(())
    }

    fn schema(&mut self) -> Result<&Schema> {
        let schema = match self.schema.take() {
            Some(schema) => schema,
            None => schema_of(&self.target.system_rows()?)?,
        };
        Ok(self.schema.insert(schema))
    }

    /// Does to a value that waits in `sequences` what this tuple did to it on the source.
    fn move_sequence_past(&self, request: &SpaceRequest<'_>) -> Option<SequenceState> {
        let auto = self.schema.as_ref()?.space(request.space)?.auto_increment?;
        let (sequence, mut fields) =
            (self.sequences.get(&auto.sequence)?, Reader::new(request.tuple));
        fields.array().and_then(|_| fields.skip(auto.field.into())).ok()?;
        Some(sequence.observe(fields.token().ok()?.integer()?.try_into().ok()?))
    }

    fn set_sequence(&mut self, key: &Value, value: Option<i64>) -> Result<()> {
        let def = self.schema()?.sequence(number(&key[0]).unwrap_or(u32::MAX)).cloned();
        let def = def.with_context(|| format!("the target has no sequence {}", key[0]))?;
        let state = SequenceState { id: def.id, version: 0, value };
        self.sequences.insert(def.id, Sequence::new(def, state));
        Ok(())
    }

    fn apply_system_row(
        &mut self,
        row_kind: u64,
        request: SpaceRequest<'_>,
        progress: &Progress,
    ) -> Result<()> {
        let space = request.space;
        let (key, row) = if request.tuple.is_empty() {
            let key = decode(request.key)?;
            let taken = self.filter.takes(space, &key) && !is_sql_space(space);
            if row_kind == kind::DELETE {
                self.filter.forget(space, &key);
            }
            if !taken {
                return Ok(());
            }
            (key, None)
        } else {
            let Some(row) = self.filter.translate(space, decode(request.tuple)?) else {
                return Ok(());
            };
            (key_of(space, &row), Some(row))
        };
        if space == SEQUENCE_DATA && !matches!(row_kind, kind::UPDATE | kind::UPSERT) {
            return self.set_sequence(&key, row.and_then(|row| row[1].as_i64()));
        }
        if (space, row_kind) == (SEQUENCE, kind::DELETE) {
            // The source has no row to delete for a value that only auto-increment has moved.
            self.set_sequence(&key, None)?;
        }

        self.commit()?;
        let written = match &row {
            Some(row) if is_sql_space(space) => rehearse(self.schema()?, space, row).map(drop),
            _ => {
                let tuple = &row.as_ref().map(encode).unwrap_or_default();
                self.target.change_schema(row_kind, &SpaceRequest { tuple, ..request })?
            }
        };
        let Err(error) = written else {
            self.schema = None;
            return Ok(());
        };
        let what = match &row {
            Some(row) => describe(space, row, self.schema()?),
            None => format!("a change to row {key} of system space {space}"),
        };
        // Without an alteration, what the target holds already would come to mean something else.
        let skippable = row_kind == kind::INSERT && error.code() == Code::UNSUPPORTED;
        if !(skippable && self.filter.options.skip_unsupported) {
            bail!("the target refused {what}: {error}");
        }
        progress.note(&format!("skipping {what}: {error}"));
        self.filter.omit(space, &key);
        Ok(())
    }
}
