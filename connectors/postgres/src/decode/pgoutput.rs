//! The messages of pgoutput's protocol 1, parsed without copying.

use crate::position::{Commit, Lsn};
use crate::wire::Fields;

pub(super) enum Message<'a> {
    Begin {
        commit: Commit,
        id: u32,
    },
    Commit {
        end_lsn: Lsn,
    },
    Relation(Relation),
    /// An insert, update or delete. Its tuples follow in `body`, each behind a letter that says what it is.
    Row {
        tag: u8,
        oid: u32,
        body: Fields<'a>,
    },
    Truncate {
        oids: Vec<u32>,
    },
    /// The name of a type or of a replication origin.
    Aside,
}

/// A table as it was when the following changes were made.
#[derive(Debug)]
pub(crate) struct Relation {
    pub oid: u32,
    pub namespace: String,
    pub name: String,
    pub replica_identity: u8,
    pub columns: Vec<RelationColumn>,
}

#[derive(Debug)]
pub(crate) struct RelationColumn {
    pub is_identity: bool,
    pub name: String,
    pub type_oid: u32,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Value<'a> {
    Null,
    /// A value stored out of line that the update left alone.
    Unchanged,
    Text(&'a [u8]),
    Binary(&'a [u8]),
}

/// `None` for a message that is cut short or of an unknown kind.
#[inline]
pub(super) fn parse(message: &[u8]) -> Option<Message<'_>> {
    let mut fields = Fields(message);
    Some(match fields.u8()? {
        tag @ (b'I' | b'U' | b'D') => Message::Row { tag, oid: fields.u32()?, body: fields },
        b'B' => {
            Message::Begin { commit: Commit { lsn: Lsn(fields.u64()?), time: fields.u64()? as i64 }, id: fields.u32()? }
        }
        b'C' => {
            let (_flags, _commit_lsn) = (fields.u8()?, fields.u64()?);
            Message::Commit { end_lsn: Lsn(fields.u64()?) }
        }
        b'R' => Message::Relation(relation(&mut fields)?),
        b'T' => {
            let (count, _options) = (fields.u32()?, fields.u8()?);
            Message::Truncate { oids: (0..count).map(|_| fields.u32()).collect::<Option<_>>()? }
        }
        b'Y' | b'O' => Message::Aside,
        _ => return None,
    })
}

fn relation(fields: &mut Fields<'_>) -> Option<Relation> {
    let string = |fields: &mut Fields<'_>| Some(String::from_utf8_lossy(fields.string()?).into_owned());
    let (oid, namespace, name, replica_identity) = (fields.u32()?, string(fields)?, string(fields)?, fields.u8()?);
    let columns = (0..fields.u16()?).map(|_| {
        let (flags, name, type_oid, _modifier) = (fields.u8()?, string(fields)?, fields.u32()?, fields.u32()?);
        Some(RelationColumn { is_identity: flags & 1 != 0, name, type_oid })
    });
    Some(Relation { oid, namespace, name, replica_identity, columns: columns.collect::<Option<_>>()? })
}

/// Starts a tuple, which must have that many values.
#[inline]
pub(super) fn tuple(fields: &mut Fields<'_>, columns: usize) -> Option<()> {
    (usize::from(fields.u16()?) == columns).then_some(())
}

/// The tuple's next value.
#[inline(always)]
pub(super) fn value<'a>(fields: &mut Fields<'a>) -> Option<Value<'a>> {
    Some(match fields.u8()? {
        b'b' => Value::Binary(fields.nullable()??),
        b't' => Value::Text(fields.nullable()??),
        b'n' => Value::Null,
        b'u' => Value::Unchanged,
        _ => return None,
    })
}
