//! The model database as a connector. It batches at random, drops its connection, and discards what is acknowledged.

use std::collections::{BTreeMap, VecDeque};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use frazil::connector::*;
use futures::StreamExt;
use futures::stream::BoxStream;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};
use tokio_util::sync::CancellationToken;

use super::database::{BAG, Change, Database, Row, TABLES};

#[derive(Clone)]
pub struct ModelSource {
    database: Arc<Mutex<Database>>,
    fault_rate: f64,
    random: Arc<Mutex<StdRng>>,
    /// A copy of one of these would hide a fault by mending it.
    pub must_resume: Vec<String>,
    pub crash: CancellationToken,
}

impl ModelSource {
    pub fn new(database: Arc<Mutex<Database>>, fault_rate: f64, seed: u64) -> Self {
        Self {
            database,
            fault_rate,
            random: Arc::new(Mutex::new(StdRng::seed_from_u64(seed))),
            must_resume: vec![],
            crash: CancellationToken::new(),
        }
    }
}

fn schema(table: usize) -> Arc<TableSchema> {
    let columns = [("id", ColumnType::Long), ("a", ColumnType::String), ("b", ColumnType::String)];
    Arc::new(TableSchema {
        name: TableName::new("model", TABLES[table]),
        columns: columns.map(|(name, column_type)| Column::new(name, column_type)).to_vec(),
        key: if table == BAG { vec![] } else { vec![0] },
        lineage: String::new(),
    })
}

fn boundary(at: usize) -> Boundary {
    Boundary { position: Position::encode(&at).unwrap(), time: None }
}

fn number(position: &Position) -> usize {
    position.decode().unwrap()
}

fn push(builder: &mut BatchBuilder, op: Op, row: &Row, unchanged: [bool; 2]) {
    builder.push(0, Cell::Long(row.id));
    for (column, cell) in row.cells.iter().enumerate() {
        let value = cell.as_ref().map_or(Cell::Null, |text| Cell::Bytes(text.as_bytes()));
        builder.push(column + 1, if unchanged[column] { Cell::Unchanged } else { value });
    }
    builder.end_row(op);
}

/// The events of the transactions from `from` on. `after` is where each table starts.
fn events(database: &Database, from: usize, after: &[usize], random: &mut StdRng) -> Vec<Event> {
    let mut events = Vec::new();
    let mut builders = BTreeMap::<usize, BatchBuilder>::new();
    let flush = |builders: &mut BTreeMap<usize, BatchBuilder>, events: &mut Vec<Event>| {
        let batches = std::mem::take(builders).into_iter();
        events.extend(
            batches.map(|(table, mut rows)| Event::Changes(schema(table).name.clone(), rows.finish().unwrap())),
        );
    };
    for (start, transaction) in database.log.iter().enumerate().skip(from) {
        for (nth, (table, change)) in transaction.iter().enumerate() {
            let mark = Mark { place: Place(start as u64, 2 + 2 * nth as u64), time: None };
            match change {
                _ if start < after[*table] => {}
                Change::Rows(rows) => {
                    let builder = builders.entry(*table).or_insert_with(|| BatchBuilder::new(&schema(*table)));
                    builder.mark(mark);
                    rows.iter().for_each(|(op, row, unchanged)| push(builder, *op, row, *unchanged));
                }
                Change::Truncate => {
                    flush(&mut builders, &mut events);
                    events.push(Event::Truncate(schema(*table).name.clone(), mark));
                }
            }
            if random.random_bool(0.15) {
                flush(&mut builders, &mut events);
            }
        }
        if start + 1 == database.log.len() || random.random_bool(0.4) {
            flush(&mut builders, &mut events);
            events.push(Event::Boundary(boundary(start + 1)));
        }
    }
    events
}

#[async_trait]
impl Source for ModelSource {
    fn default_name(&self) -> String {
        "model".into()
    }

    async fn probe(&self, _: Purpose) -> Result<()> {
        Ok(())
    }

    async fn check(&self, _: &PipelineId, _: Option<&Position>, _: &[Arc<TableSchema>]) -> Result<Checkup> {
        Ok(Checkup::default())
    }

    async fn attach(&self, _: &PipelineId, floor: Option<&Position>, purpose: Purpose) -> Result<Attachment> {
        if purpose == Purpose::Follow && floor.map_or(0, number) < self.database.lock().unwrap().acknowledged {
            return Err(Error::gap("more was acknowledged than sealed"));
        }
        Ok(Attachment { tables: Some((0..TABLES.len()).map(schema).collect()), holds_log: None })
    }

    async fn detach(&self, _: &PipelineId) -> Result<Vec<String>> {
        Ok(vec![])
    }

    async fn snapshot(&self, tables: &[Arc<TableSchema>]) -> Result<Box<dyn Snapshot>> {
        let mut database = self.database.lock().unwrap();
        database.was_copied_needlessly |= tables.iter().any(|table| self.must_resume.contains(&table.name.name));
        let (at, rows) = (database.log.len(), database.states.last().unwrap().clone());
        Ok(Box::new(ModelSnapshot { source: self.clone(), at, boundary: boundary(at), rows }))
    }

    async fn follow(&self, _: &PipelineId, request: FollowRequest, feed: FeedWriter) -> Result<()> {
        let mut random = StdRng::from_rng(&mut *self.random.lock().unwrap());
        let (database, fault_rate) = (self.database.clone(), self.fault_rate);
        let mut read = request.from.as_ref().map_or(database.lock().unwrap().log.len(), number);
        let resume =
            |table| request.tables.get(&schema(table).name).map(|resume| number(resume.after.as_ref().unwrap()));
        let after: Vec<_> = (0..TABLES.len()).map(|table| resume(table).unwrap_or(read)).collect();
        let copies = (0..TABLES.len()).filter(|&table| resume(table).is_none());
        let mut queue: VecDeque<_> = copies.map(|table| Event::Copy { schema: schema(table), reason: None }).collect();
        queue.push_back(Event::Boundary(boundary(read)));
        tokio::spawn(async move {
            loop {
                let is_closed = feed.is_closed();
                {
                    let mut database = database.lock().unwrap();
                    database.acknowledged = database.acknowledged.max(feed.acknowledged().as_ref().map_or(0, number));
                    queue.extend(events(&database, read, &after, &mut random));
                    read = database.log.len();
                }
                match queue.pop_front() {
                    _ if is_closed => return,
                    Some(_) if random.random_bool(fault_rate) => {
                        return feed.fail(Error::new(ErrorKind::Unavailable, "cut off"));
                    }
                    Some(event) => drop(feed.send(event).await),
                    None => {}
                }
                tokio::time::sleep(Duration::from_millis(random.random_range(0..3))).await;
            }
        });
        Ok(())
    }

    async fn head(&self) -> Result<Boundary> {
        Ok(boundary(self.database.lock().unwrap().log.len()))
    }

    fn covers(&self, position: &Position, other: &Position) -> bool {
        number(position) >= number(other)
    }
}

struct ModelSnapshot {
    source: ModelSource,
    at: usize,
    boundary: Boundary,
    rows: [Vec<Row>; 3],
}

const CHUNKS: u64 = 8;

impl ModelSnapshot {
    /// Slowly, and while the database goes on, unless the source is to be flawless.
    fn rows(&self, table: &TableName, is_wanted: impl Fn(&Row) -> bool) -> BoxStream<'static, Result<ChangeBatch>> {
        let table = TABLES.iter().position(|name| *name == table.name).unwrap();
        let mut builder = BatchBuilder::new(&schema(table));
        self.rows[table]
            .iter()
            .filter(|row| is_wanted(row))
            .for_each(|row| push(&mut builder, Op::Insert, row, [false; 2]));
        let mut batches: Vec<_> = (!builder.is_empty()).then(|| builder.finish()).into_iter().collect();
        let (random, mut pause) = (&mut *self.source.random.lock().unwrap(), 0);
        if self.source.fault_rate > 0.0 {
            if random.random_bool(0.4) {
                self.source.database.lock().unwrap().transact(random);
            }
            match random.random_range(0..48) {
                0..3 => self.source.crash.cancel(),
                3 => batches.push(Err(Error::new(ErrorKind::Yielded, "wanted"))),
                _ => pause = random.random_range(0..40),
            }
        }
        let pause = futures::stream::once(tokio::time::sleep(Duration::from_millis(pause)));
        pause.filter_map(|()| async { None }).chain(futures::stream::iter(batches)).boxed()
    }
}

#[async_trait]
impl Snapshot for ModelSnapshot {
    fn boundary(&self) -> &Boundary {
        &self.boundary
    }

    fn place(&self) -> Place {
        Place(self.at as u64, 0)
    }

    async fn chunks(&self, _: &TableName) -> Result<Vec<Chunk>> {
        Ok((0..CHUNKS).map(|chunk| Chunk { range: chunk.into(), estimated_rows: 0 }).collect())
    }

    /// As on a page, a row that changes is then in another chunk.
    fn read(&self, table: &TableName, chunk: &Chunk) -> BoxStream<'static, Result<ChangeBatch>> {
        let page = |row: &Row| BuildHasherDefault::<DefaultHasher>::new().hash_one(format!("{row:?}")) % CHUNKS;
        self.rows(table, |row| Some(page(row)) == chunk.range.as_u64())
    }

    fn lookup(&self, table: &TableName, keys: Vec<Vec<String>>) -> BoxStream<'static, Result<ChangeBatch>> {
        self.source.database.lock().unwrap().lookups += 1;
        self.rows(table, |row| keys.contains(&vec![row.id.to_string()]))
    }
}
