//! The plain model: tables as sorted lists of rows, and a log of what was done to them.

use frazil::connector::Op;
use rand::Rng;
use rand::rngs::StdRng;

/// The last has no key.
pub const TABLES: [&str; 3] = ["busy", "quiet", "bag"];
pub const BAG: usize = 2;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Row {
    pub id: i64,
    pub cells: [Option<String>; 2],
}

#[derive(Debug, Clone)]
pub enum Change {
    /// Rows that stay in one batch, each with its unchanged cells.
    Rows(Vec<(Op, Row, [bool; 2])>),
    Truncate,
}

pub struct Database {
    /// Position N is the end of the first N transactions.
    pub log: Vec<Vec<(usize, Change)>>,
    /// The tables at each position.
    pub states: Vec<[Vec<Row>; 3]>,
    /// The log before this is gone.
    pub acknowledged: usize,
    pub was_copied_needlessly: bool,
    /// How often a resumed copy has read rows again by key.
    pub lookups: usize,
}

impl Default for Database {
    fn default() -> Self {
        Self {
            log: vec![],
            states: vec![Default::default()],
            acknowledged: 0,
            was_copied_needlessly: false,
            lookups: 0,
        }
    }
}

impl Database {
    pub fn transact(&mut self, random: &mut StdRng) {
        let mut tables = self.states.last().unwrap().clone();
        let changes = (0..random.random_range(1..8)).map(|_| {
            let table = [0, 0, 0, 0, 0, 0, 1, BAG, BAG, BAG][random.random_range(0..10)];
            (table, change(&mut tables[table], table == BAG, random))
        });
        self.log.push(changes.collect());
        tables.iter_mut().for_each(|rows| rows.sort());
        self.states.push(tables);
    }
}

fn change(rows: &mut Vec<Row>, is_bag: bool, random: &mut StdRng) -> Change {
    if random.random_ratio(1, 150) {
        rows.clear();
        return Change::Truncate;
    }
    // Few values make duplicates in the bag, and few keys make long histories in the others.
    let (ids, values) = if is_bag { (3, 2) } else { (25, 1000) };
    let cells = [(); 2].map(|()| random.random_bool(0.8).then(|| random.random_range(0..values).to_string()));
    let mut new = Row { id: random.random_range(0..ids), cells };
    let is_free = is_bag || rows.iter().all(|row| row.id != new.id);
    if rows.is_empty() || (is_free && random.random_bool(0.4)) {
        rows.push(new.clone());
        return Change::Rows(vec![(Op::Insert, new, [false; 2])]);
    }

    let old = rows.swap_remove(random.random_range(0..rows.len()));
    let named = if is_bag { old.clone() } else { Row { id: old.id, cells: [None, None] } };
    if random.random_bool(0.25) {
        return Change::Rows(vec![(Op::Delete, named, [false; 2])]);
    }
    if !is_free || random.random_bool(0.5) {
        new.id = old.id;
    }
    let unchanged = [(); 2].map(|()| !is_bag && random.random_bool(0.5));
    for column in (0..2).filter(|&column| unchanged[column]) {
        new.cells[column].clone_from(&old.cells[column]);
    }
    rows.push(new.clone());
    let from = (is_bag || new.id != old.id || random.random_bool(0.2)).then_some((Op::UpdateFrom, named, [false; 2]));
    Change::Rows(from.into_iter().chain([(Op::Update, new, unchanged)]).collect())
}
