//! Rows of `_sequence`, `_sequence_data` and `_space_sequence`.

use roundhouse_formats::definition::{AutoIncrement, FieldType, IndexDef, SequenceDef, SpaceDef};
use roundhouse_formats::{Code, Result, refuse};

use super::decode::{Row, unsupported};
use super::spaces::{check_not_builtin, check_unused};
use super::{Change, Effect, Object, ObjectKind, Right, Schema};

impl Schema {
    pub fn existing_sequence(&self, id: u32) -> Result<&SequenceDef> {
        self.sequence(id)
            .ok_or_else(|| Code::NO_SUCH_SEQUENCE.because(format!("There is no sequence {id}")))
    }

    /// For each space that uses the sequence, whether the sequence was made for it alone.
    fn uses_of(&self, sequence: u32) -> impl Iterator<Item = bool> {
        self.bindings.range((sequence, 0)..=(sequence, u32::MAX)).map(|(_, generated)| *generated)
    }

    /// Whether `user` may draw from the space's sequence. One that was made for the space comes with it.
    pub fn check_auto_increment(&self, user: u32, space: &SpaceDef) -> Result<()> {
        let shared =
            |auto: &AutoIncrement| self.bindings.get(&(auto.sequence, space.id)) == Some(&false);
        let sequence =
            space.auto_increment.filter(shared).and_then(|auto| self.sequence(auto.sequence));
        sequence.map_or(Ok(()), |sequence| self.check_sequence(user, sequence))
    }

    pub(super) fn load_sequence(&mut self, row: &Row) -> Result<()> {
        self.sequences.put(decode_sequence(row, Code::CREATE_SEQUENCE)?)
    }

    pub(super) fn write_sequence(&mut self, change: &Change) -> Result<Effect> {
        let id = change.row.u32(0)?;
        if change.deletes {
            let old = self.existing_sequence(id)?;
            self.check_change(change.user, ObjectKind::Sequence, old, Right::DROP)?;
            let uses = [
                (self.started.contains(&id), "a row in _sequence_data"),
                (self.uses_of(id).next().is_some(), "a space that uses it"),
                (self.grants.any_on(Object::one(ObjectKind::Sequence, id)), "grants"),
            ];
            check_unused(Code::DROP_SEQUENCE, &old.name, &uses)?;
            self.sequences.remove(id);
            return Ok(Effect::Sequence(id));
        }
        let old = self.sequence(id);
        let (code, right) = match old {
            Some(_) => (Code::ALTER_SEQUENCE, Right::ALTER),
            None => (Code::CREATE_SEQUENCE, Right::CREATE),
        };
        let new = decode_sequence(&change.row, code)?;
        self.check_change(change.user, ObjectKind::Sequence, old.unwrap_or(&new), right)?;
        self.sequences.put(new)?;
        Ok(Effect::Sequence(id))
    }

    pub(super) fn load_sequence_value(&mut self, row: &Row) -> Result<()> {
        self.started.insert(row.u32(0)?);
        Ok(())
    }

    pub(super) fn write_sequence_value(&mut self, change: &Change) -> Result<Effect> {
        let id = self.existing_sequence(change.row.u32(0)?)?.id;
        if change.deletes {
            self.started.remove(&id);
            return Ok(Effect::SequenceValue(id, None));
        }
        self.load_sequence_value(&change.row)?;
        Ok(Effect::SequenceValue(id, Some(change.row.i64(1)?)))
    }

    pub(super) fn load_binding(&mut self, row: &Row) -> Result<()> {
        let (space, sequence) = (row.u32(0)?, row.u32(1)?);
        self.space_mut(space)?.auto_increment =
            Some(AutoIncrement { sequence, field: row.u32(3)? });
        self.bindings.insert((sequence, space), row.bool(2)?);
        Ok(())
    }

    pub(super) fn write_binding(&mut self, change: &Change) -> Result<Effect> {
        let Change { user, row, deletes } = change;
        let space = self.existing_space(row.u32(0)?)?.clone();
        let sequence = self.existing_sequence(row.u32(1)?)?;
        let right = match (deletes, space.auto_increment) {
            (true, _) => Right::DROP,
            (false, Some(_)) => return unsupported("changing a row of _space_sequence: delete it"),
            (false, None) if row.bool(2)? => Right::CREATE,
            (false, None) => Right::READ | Right::WRITE,
        };
        self.check_change(*user, ObjectKind::Sequence, sequence, right)?;
        self.check_change(*user, ObjectKind::Space, &space, Right::ALTER)?;
        check_not_builtin(&space, Code::ALTER_SPACE)?;
        if *deletes {
            self.bindings.remove(&(row.u32(1)?, space.id));
            self.space_mut(space.id)?.auto_increment = None;
            return Ok(Effect::Space(space.id));
        }
        let Some(primary) = space.indexes.first() else {
            refuse!(NO_SUCH_INDEX_ID, "Space '{}' has no primary index", space.name)
        };
        if !row.str(4)?.is_empty() {
            return unsupported("a sequence on a JSON path");
        }
        check_field(&space, primary, row.u32(3)?)?;
        if self.uses_of(sequence.id).any(|generated| generated) {
            refuse!(ALTER_SPACE, "Sequence '{}' was made for another space", sequence.name);
        }
        self.load_binding(row)?;
        Ok(Effect::Space(space.id))
    }
}

pub(super) fn check_field(space: &SpaceDef, primary: &IndexDef, field: u32) -> Result<()> {
    match primary.parts.iter().find(|part| part.field == field).map(|part| part.kind) {
        Some(FieldType::Unsigned | FieldType::Integer) => Ok(()),
        _ => refuse!(
            MODIFY_INDEX,
            "The sequence of '{}' must fill an unsigned or integer part of its primary index",
            space.name
        ),
    }
}

fn decode_sequence(row: &Row, code: Code) -> Result<SequenceDef> {
    let sequence = SequenceDef {
        name: row.name(2, code)?,
        id: row.u32(0)?,
        owner: row.u32(1)?,
        step: row.i64(3)?,
        min: row.i64(4)?,
        max: row.i64(5)?,
        start: row.i64(6)?,
        cycle: row.bool(8)?,
    };
    let rule = if sequence.step == 0 {
        "a step other than 0"
    } else if !(sequence.min..=sequence.max).contains(&sequence.start) {
        "min <= start <= max"
    } else {
        return Ok(sequence);
    };
    Err(code.because(format!("Sequence '{}' needs {rule}", sequence.name)))
}
