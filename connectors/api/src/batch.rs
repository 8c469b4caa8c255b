//! A run of changes to one table.

use arrow_array::RecordBatch;
use arrow_buffer::BooleanBuffer;

/// What a row of a batch does.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Op {
    /// A new row. In a table with a key it replaces any row of that key, so a repeated message does no harm.
    Insert,
    /// The old key of the [`Op::Update`] in the next row of the same batch. It is needed only when the key changed.
    /// In a table without a key it is the whole old row, and always needed.
    UpdateFrom,
    /// The new version of a row.
    Update,
    /// The key of a row that is gone, or the whole row in a table without a key.
    Delete,
}

impl Op {
    /// Whether the row is a version to be stored, rather than the name of one that is gone.
    pub fn is_version(self) -> bool {
        matches!(self, Self::Insert | Self::Update)
    }
}

/// Why a cell does not hold the source's value.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Flaw {
    /// The column's type has no such value. The cell is NULL.
    Unrepresentable,
    /// The value is an infinite date or time. The cell holds the first or last day that every engine reads.
    Clamped,
}

/// A cell that does not hold the source's value.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct BadCell {
    /// The row in its batch.
    pub row: usize,
    /// The column's index.
    pub column: usize,
    /// What is wrong.
    pub flaw: Flaw,
    /// The value as the source spells it.
    pub text: String,
}

/// Changes to one table, in log order. A batch may span transactions, but never a boundary.
#[derive(Debug, Clone)]
pub struct ChangeBatch {
    /// One row for each entry of `ops`.
    pub rows: RecordBatch,
    /// What each row does.
    pub ops: Vec<Op>,
    /// For each column, the rows whose cell is *unchanged*: it reads as NULL here, and its value is that of the row's
    /// previous version. `None` where a column has no such cell. Key cells are never unchanged.
    pub unchanged: Vec<Option<BooleanBuffer>>,
    /// The cells that do not hold the source's value.
    pub bad_cells: Vec<BadCell>,
}

impl ChangeBatch {
    /// The memory that the batch holds.
    pub fn size_bytes(&self) -> usize {
        let bad_cells: usize = self.bad_cells.iter().map(|cell| size_of::<BadCell>() + cell.text.len()).sum();
        self.rows.get_array_memory_size() + self.ops.capacity() + size_of_val(&self.unchanged[..]) + bad_cells
    }

    /// Whether that cell keeps the value of the row's previous version.
    pub fn is_unchanged(&self, row: usize, column: usize) -> bool {
        self.unchanged[column].as_ref().is_some_and(|rows| rows.value(row))
    }
}
