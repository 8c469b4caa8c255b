//! Finds the rows that equality deletes name.
//!
//! Delete files with the same columns and the same partition make one hash table, from each key to the newest delete
//! of it. A row is deleted if that is newer than its file, so each row costs one probe however many files there are.
//! When the keys outgrow the memory, the data files' key columns are searched for those so far, and then for the next.

use std::collections::HashMap;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::Int64Type;
use frazil_connector_api::Result;
use futures::stream::BoxStream;
use futures::{StreamExt, TryStreamExt};
use iceberg::metadata_columns::pos_field;
use itertools::Itertools;

use super::reach::scope;
use super::{LiveFile, Reach};
use crate::lake::Listed;
use crate::reader::file::OpenFile;
use crate::reader::filter::Filter;
use crate::reader::hash::{KeyHash, KeyHasher, KeyMap};
use crate::reader::parallel::ahead;
use crate::reader::projection::{Path, values_of};
use crate::reader::request::Request;
use crate::reader::{Projection, Reader, Rows, read_file};

/// What a key takes in a table that is about to double, or has just done so.
const BYTES_PER_KEY: usize = 64;

/// The columns that some delete files name rows by.
struct Columns {
    paths: Vec<Path>,
    hasher: KeyHasher,
    of_deletes: Arc<Projection>,
    /// With the position after them.
    of_data: Arc<Request>,
}

/// For each group of delete files, its columns and its keys so far.
type Tables = Vec<(Arc<Columns>, KeyMap<i64>)>;

impl Reader {
    /// Adds the rows that those files delete.
    pub(super) async fn apply_equality(
        &self,
        reach: &Reach<'_>,
        mut files: Vec<LiveFile>,
        deletes: Vec<Arc<Listed>>,
        filter: Option<Arc<Filter>>,
    ) -> Result<BoxStream<'static, Result<LiveFile>>> {
        let (mut tables, mut groups, mut known) = (Tables::new(), HashMap::new(), HashMap::new());
        let (mut groups_of, mut reads) = (vec![Vec::new(); files.len()], Vec::new());
        for delete in deletes {
            let ids: Vec<_> = delete.file.equality_ids().into_iter().flatten().sorted().dedup().collect();
            if !known.contains_key(&ids) {
                known.insert(ids.clone(), self.columns(&ids, &delete, filter.clone())?);
            }
            let columns = known[&ids].clone();
            let group = *groups.entry((ids, scope(&delete))).or_insert_with(|| {
                tables.push((columns.clone(), KeyMap::default()));
                tables.len() - 1
            });
            for at in reach.targets(&delete).filter(|&at| !groups_of[at].contains(&group)).collect::<Vec<_>>() {
                groups_of[at].push(group);
            }
            reads.push(self.read_keys(&delete, columns).map_ok(move |keys| (group, delete.sequence_number, keys)));
        }

        let cores = self.workers.cores();
        let mut batches = ahead(&self.workers, cores, futures::stream::iter(reads).flatten_unordered(cores).boxed());
        let mut count = 0;
        while let Some((group, sequence_number, keys)) = batches.try_next().await? {
            if count >= self.memory_bytes / 2 / BYTES_PER_KEY {
                let empty = tables.iter().map(|(columns, _)| (columns.clone(), KeyMap::default())).collect();
                files = self
                    .search_all(files, groups_of.clone(), std::mem::replace(&mut tables, empty))
                    .try_collect()
                    .await?;
                count = 0;
            }
            let enter = move || {
                let table = &mut tables[group].1;
                let before = table.len();
                for key in keys {
                    let newest = table.entry(key).or_insert(sequence_number);
                    *newest = sequence_number.max(*newest);
                }
                Ok((count + table.len() - before, tables))
            };
            (count, tables) = self.workers.run(enter).await?;
        }
        Ok(self.search_all(files, groups_of, tables))
    }

    fn columns(&self, ids: &[i32], delete: &Listed, filter: Option<Arc<Filter>>) -> Result<Arc<Columns>> {
        let path = |id: &i32| Path::find(self.table.schema_with(*id)?, *id);
        let paths = ids.iter().map(path).collect::<Option<Vec<_>>>().filter(|paths| !paths.is_empty());
        let paths = paths.ok_or_else(|| {
            self.table
                .unreadable(format_args!("equality deletes by a field that is no column, {}", delete.file.file_path()))
        })?;
        let roots: Vec<_> = paths.iter().map(|path| path.root.clone()).collect();
        let of_deletes = Projection { insists: true, ..Projection::of_table(&self.table, roots.clone())? };
        // Rows that the filter rejects need not be looked up.
        let of_data = Request::new(&self.table, [roots, vec![pos_field().clone()]].concat(), filter)?;
        let hasher = KeyHasher::new(&rand::random(), ids.to_vec());
        Ok(Arc::new(Columns { paths, hasher, of_deletes: Arc::new(of_deletes), of_data }))
    }

    fn read_keys(&self, delete: &Listed, columns: Arc<Columns>) -> BoxStream<'static, Result<Vec<KeyHash>>> {
        let (reader, file, workers, projection) =
            (self.clone(), delete.into(), self.workers.clone(), columns.of_deletes.clone());
        let open = async move { read_file(&reader.storage, &reader.workers, &file, &projection, Rows::All).await };
        let hash = move |batch: arrow_array::RecordBatch| {
            let (workers, columns) = (workers.clone(), columns.clone());
            async move { workers.run(move || columns.hasher.hashes(&values_of(&columns.paths, batch.columns())?)).await }
        };
        futures::stream::once(open).try_flatten().and_then(hash).boxed()
    }

    fn search_all(
        &self,
        files: Vec<LiveFile>,
        groups_of: Vec<Vec<usize>>,
        tables: Tables,
    ) -> BoxStream<'static, Result<LiveFile>> {
        let (reader, tables) = (self.clone(), Arc::new(tables));
        let searches = futures::stream::iter(files.into_iter().zip(groups_of)).map(move |(mut live, groups)| {
            let (own, tables) = (reader.clone(), tables.clone());
            reader.workers.spawn(async move {
                for group in groups.into_iter().filter(|&group| !tables[group].1.is_empty()) {
                    live = own.search(live, &tables, group).await?;
                }
                Ok(live)
            })
        });
        searches.buffered(self.workers.cores()).boxed()
    }

    async fn search(&self, mut live: LiveFile, tables: &Arc<Tables>, group: usize) -> Result<LiveFile> {
        self.count(|reads| reads.key_searches += 1);
        let request = &tables[group].0.of_data;
        let file = OpenFile::open(&self.storage, &self.workers, &live.file, request, Rows::All).await?;
        let mut batches = file.read(request.filter.as_deref());
        while let Some(batch) = batches.try_next().await? {
            let tables = tables.clone();
            let probe = move || {
                let (columns, table) = &tables[group];
                let keys = columns.hasher.hashes(&values_of(&columns.paths, batch.columns())?)?;
                let positions = batch.column(columns.paths.len()).as_primitive::<Int64Type>().values();
                let rows =
                    keys.iter().zip(positions).filter(|(key, _)| table.get(key).copied() > live.file.sequence_number);
                let rows: Vec<_> = rows.map(|(_, position)| *position as u32).collect();
                live.deleted.extend(rows);
                Ok(live)
            };
            live = self.workers.run(probe).await?;
        }
        Ok(live)
    }
}
