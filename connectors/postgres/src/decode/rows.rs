//! Reads the tuples of inserts, updates and deletes into a table's batch.

use frazil_connector_api::{BatchBuilder, Cell, Error, Op, Result, TableSchema};

use super::pgoutput::{self, Value};
use super::{Form, binary, text, undecodable};
use crate::wire::Fields;

pub(super) fn malformed() -> Error {
    Error::bug("the server sent a pgoutput message that cannot be read")
}

/// How the log's tuples fit the table's schema.
pub(super) struct Layout {
    /// For each value of a tuple, the column that it goes to, if any.
    pub targets: Vec<Option<(usize, Form)>>,
    /// The columns that were added after these tuples were written, with the text of what their rows came to show.
    pub absent: Vec<(usize, Form, Option<Vec<u8>>)>,
}

pub(super) struct Rows<'a> {
    pub schema: &'a TableSchema,
    pub layout: &'a Layout,
    pub builder: &'a mut BatchBuilder,
}

impl Rows<'_> {
    /// Returns how many rows that made.
    #[inline]
    pub fn push(&mut self, tag: u8, mut body: Fields<'_>) -> Result<usize> {
        match (tag, body.u8().ok_or_else(malformed)?) {
            (b'I', b'N') => self.push_tuple(Op::Insert, &mut body).map(|()| 1),
            (b'D', b'K' | b'O') => self.push_tuple(Op::Delete, &mut body).map(|()| 1),
            (b'U', b'N') => self.push_tuple(Op::Update, &mut body).map(|()| 1),
            (b'U', b'K' | b'O') => self.push_update_with_old_row(body).map(|()| 2),
            _ => Err(malformed()),
        }
    }

    #[inline]
    fn push_tuple(&mut self, op: Op, fields: &mut Fields<'_>) -> Result<()> {
        pgoutput::tuple(fields, self.layout.targets.len()).ok_or_else(malformed)?;
        for target in &self.layout.targets {
            self.push_value(*target, pgoutput::value(fields).ok_or_else(malformed)?)?;
        }
        self.end_row(op)
    }

    /// The old row has the key when that changed or is stored out of line, and all values under REPLICA IDENTITY FULL.
    /// Where it has the value of an unchanged cell, the writer need not look for it.
    fn push_update_with_old_row(&mut self, mut body: Fields<'_>) -> Result<()> {
        let mut old = body;
        self.push_tuple(Op::UpdateFrom, &mut body)?;
        let columns = self.layout.targets.len();
        let starts = body.u8() == Some(b'N') && pgoutput::tuple(&mut body, columns).is_some();
        pgoutput::tuple(&mut old, columns).filter(|()| starts).ok_or_else(malformed)?;
        for target in &self.layout.targets {
            let value = match pgoutput::value(&mut body).zip(pgoutput::value(&mut old)).ok_or_else(malformed)? {
                (Value::Unchanged, old @ (Value::Text(_) | Value::Binary(_))) => old,
                (new, _) => new,
            };
            self.push_value(*target, value)?;
        }
        self.end_row(Op::Update)
    }

    #[inline]
    pub fn end_row(&mut self, op: Op) -> Result<()> {
        for (column, form, default) in &self.layout.absent {
            self.push_value(Some((*column, *form)), default.as_deref().map_or(Value::Null, Value::Text))?;
        }
        self.builder.end_row(op);
        Ok(())
    }

    #[inline(always)]
    fn push_value(&mut self, target: Option<(usize, Form)>, value: Value<'_>) -> Result<()> {
        let Some((column, form)) = target else { return Ok(()) };
        let pushed = match value {
            Value::Binary(bytes) => binary::push(self.builder, column, form.pg_type, bytes),
            Value::Text(bytes) => text::push(self.builder, column, form, bytes),
            Value::Null | Value::Unchanged => {
                self.builder.push(column, if value == Value::Null { Cell::Null } else { Cell::Unchanged });
                Some(())
            }
        };
        pushed.ok_or_else(|| undecodable(self.schema, column))
    }
}
