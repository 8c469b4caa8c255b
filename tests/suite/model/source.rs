//! The model database as a connector. It batches at random, drops its connection, and discards what is acknowledged.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use async_trait::async_trait;
use frazil::connector::*;
use futures::StreamExt;
use futures::stream::BoxStream;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::database::{BAG, Change, Database, Row, TABLES};

pub struct ModelSource {
    database: Arc<Mutex<Database>>,
    fault_rate: f64,
    random: Mutex<StdRng>,
}

impl ModelSource {
    pub fn new(database: Arc<Mutex<Database>>, fault_rate: f64, seed: u64) -> Self {
        Self { database, fault_rate, random: Mutex::new(StdRng::seed_from_u64(seed)) }
    }
}

fn schema(table: usize) -> Arc<TableSchema> {
    let columns = [("id", ColumnType::Long), ("a", ColumnType::String), ("b", ColumnType::String)];
    Arc::new(TableSchema {
        name: TableName::new("model", TABLES[table]),
        columns: columns.map(|(name, column_type)| Column { name: name.into(), column_type }).to_vec(),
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

fn events(database: &Database, request: &FollowRequest, random: &mut StdRng) -> Vec<Event> {
    let from = number(request.from.as_ref().unwrap());
    let mut events = vec![Event::Boundary(boundary(from))];
    let mut builders = BTreeMap::<usize, BatchBuilder>::new();
    let flush = |builders: &mut BTreeMap<usize, BatchBuilder>, events: &mut Vec<Event>| {
        let batches = std::mem::take(builders).into_iter();
        events.extend(
            batches.map(|(table, mut rows)| Event::Changes(schema(table).name.clone(), rows.finish().unwrap())),
        );
    };
    for (start, transaction) in database.log.iter().enumerate().skip(from) {
        for (table, change) in transaction {
            let name = schema(*table).name.clone();
            match change {
                _ if start < number(request.tables[&name].after.as_ref().unwrap()) => {}
                Change::Rows(rows) => {
                    let builder = builders.entry(*table).or_insert_with(|| BatchBuilder::new(&schema(*table)));
                    rows.iter().for_each(|(op, row, unchanged)| push(builder, *op, row, *unchanged));
                }
                Change::Truncate => {
                    flush(&mut builders, &mut events);
                    events.push(Event::Truncate(name));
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

    async fn probe(&self) -> Result<()> {
        Ok(())
    }

    async fn attach(&self, _: &PipelineId, floor: Option<&Position>) -> Result<Attachment> {
        if floor.map_or(0, number) < self.database.lock().unwrap().acknowledged {
            return Err(Error::gap("more was acknowledged than sealed"));
        }
        Ok(Attachment { tables: Some((0..TABLES.len()).map(schema).collect()), holds_log: None })
    }

    async fn detach(&self, _: &PipelineId) -> Result<Vec<String>> {
        Ok(vec![])
    }

    async fn snapshot(&self, _: &[Arc<TableSchema>]) -> Result<Box<dyn Snapshot>> {
        let mut database = self.database.lock().unwrap();
        database.was_copied_after_acknowledging |= database.acknowledged > 0;
        Ok(Box::new(ModelSnapshot(boundary(database.log.len()), database.states.last().unwrap().clone())))
    }

    async fn follow(&self, _: &PipelineId, request: FollowRequest, feed: FeedWriter) -> Result<()> {
        let mut random = StdRng::from_rng(&mut *self.random.lock().unwrap());
        let events = events(&self.database.lock().unwrap(), &request, &mut random);
        let (database, fault_rate) = (self.database.clone(), self.fault_rate);
        tokio::spawn(async move {
            let mut events = events.into_iter();
            loop {
                let is_closed = feed.is_closed();
                let acknowledged = feed.acknowledged().as_ref().map_or(0, number);
                database
                    .lock()
                    .map(|mut database| database.acknowledged = database.acknowledged.max(acknowledged))
                    .unwrap();
                match events.next() {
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

    async fn confirm(&self) -> Result<()> {
        Ok(())
    }

    async fn head(&self) -> Result<Boundary> {
        Ok(boundary(self.database.lock().unwrap().log.len()))
    }

    fn covers(&self, position: &Position, other: &Position) -> bool {
        number(position) >= number(other)
    }
}

struct ModelSnapshot(Boundary, [Vec<Row>; 3]);

const CHUNKS: usize = 3;

#[async_trait]
impl Snapshot for ModelSnapshot {
    fn boundary(&self) -> &Boundary {
        &self.0
    }

    async fn chunks(&self, _: &TableName) -> Result<Vec<Chunk>> {
        Ok((0..CHUNKS).map(|chunk| Chunk { range: chunk.into(), estimated_rows: 0 }).collect())
    }

    fn read(&self, table: &TableName, chunk: &Chunk) -> BoxStream<'static, Result<ChangeBatch>> {
        let table = TABLES.iter().position(|name| *name == table.name).unwrap();
        let mut builder = BatchBuilder::new(&schema(table));
        let rows = self.1[table].iter().skip(chunk.range.as_u64().unwrap() as usize).step_by(CHUNKS);
        rows.for_each(|row| push(&mut builder, Op::Insert, row, [false; 2]));
        futures::stream::iter((!builder.is_empty()).then(|| builder.finish())).boxed()
    }
}
